//! The bench's drivers, and the calls that the core has for them.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Instant;

use fabric_drivers::{Driver, DriverError, Execution, Place};
use fabric_fault_points::{CrashPoint, reach};
use fabric_node_core::{self as core, DeviceConfig, DriverCall, DriverId, DriverReply};
use fabric_node_core::{DriverRequest, Event, RequestId};
use fabric_schemas::Digest;
use futures::future::{BoxFuture, pending};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::device_setup::DeviceSetup;

#[derive(Default)]
pub struct Drivers {
    slots: HashMap<DriverId, Slot>,
    made: u64,
    /// How to cancel each command that is being executed, and to tell it when it is given up.
    executions: HashMap<RequestId, (CancellationToken, oneshot::Sender<Instant>)>,
}

pub struct Slot {
    driver: Arc<dyn Driver>,
    wiring: Digest,
    /// Once the slot is dropped, its reads are too, so that the driver lets go of its port.
    retired: CancellationToken,
    _retire: DropGuard,
}

impl Drivers {
    /// The device as the core needs it. If `former` has a driver that will still do, that one is
    /// kept: its connection stays open, and a simulated device keeps its state.
    pub fn adopt(
        &mut self,
        setup: DeviceSetup,
        aliases: Vec<Place>,
        former: Option<&DeviceConfig>,
    ) -> DeviceConfig {
        let configuration = setup.configuration;
        let kept = former.filter(|former| {
            self.slots.get(&former.driver).is_some_and(|slot| {
                let is_same =
                    former.digest == configuration.digest || slot.wiring == configuration.wiring;
                is_same && !slot.driver.is_quarantined()
            })
        });
        let driver = match kept {
            Some(former) => former.driver,
            None => self.add(setup.driver, configuration.wiring),
        };
        let recording = self.slots[&driver].driver.recording();
        DeviceConfig {
            name: setup.name,
            rules: Arc::new(setup.rules),
            driver,
            files: configuration.files,
            digest: configuration.digest,
            place: configuration.place,
            aliases,
            recorded_revision: recording.map(|it| it.keys().next_back().copied().unwrap_or(0)),
        }
    }

    fn add(&mut self, driver: Arc<dyn Driver>, wiring: Digest) -> DriverId {
        self.made += 1;
        let (id, retired) = (DriverId(self.made), CancellationToken::new());
        let slot = Slot {
            driver,
            wiring,
            _retire: retired.clone().drop_guard(),
            retired,
        };
        self.slots.insert(id, slot);
        id
    }

    pub fn get(&self, id: DriverId) -> Option<Arc<dyn Driver>> {
        Some(self.slots.get(&id)?.driver.clone())
    }

    pub fn take(&mut self, id: DriverId) -> Option<Slot> {
        self.slots.remove(&id)
    }

    /// Those that a refused reload has left behind.
    pub fn take_unused(&mut self, core: &core::Bench) -> Vec<Slot> {
        let is_used = |id: &DriverId| core.devices().any(|it| it.installed.config.driver == *id);
        let unused = self.slots.extract_if(|id, _| !is_used(id));
        unused.map(|(_, slot)| slot).collect()
    }

    /// From here on an `Execute` or a `Sample` can be cancelled, even if its job has not begun. Its progress goes
    /// to `submit`.
    pub fn prepare(
        &mut self,
        request: DriverRequest,
        submit: impl Fn(Event) + Send + Sync + 'static,
    ) -> Job {
        let id = request.id;
        let is_cancellable = matches!(request.call, DriverCall::Execute(_) | DriverCall::Sample(_));
        let execution = is_cancellable.then(|| {
            let (cancel, (tell, given_up)) = (CancellationToken::new(), oneshot::channel());
            self.executions.insert(id, (cancel.clone(), tell));
            let report = move |progress| submit(Event::Progress(id, progress));
            (Execution::new(cancel, report), given_up)
        });
        let slot = self.slots.get(&request.driver);
        Job {
            driver: slot.map(|it| (it.driver.clone(), it.retired.clone())),
            request,
            execution,
        }
    }

    pub fn cancel(&mut self, request: RequestId, deadline: Instant) {
        if let Some((cancel, give_up)) = self.executions.remove(&request) {
            cancel.cancel();
            let _unless_it_has_ended = give_up.send(deadline);
        }
    }

    pub fn note_ended(&mut self, request: RequestId) {
        self.executions.remove(&request);
    }
}

/// One call of a driver.
pub struct Job {
    request: DriverRequest,
    /// Absent if its device has been removed.
    driver: Option<(Arc<dyn Driver>, CancellationToken)>,
    execution: Option<(Execution, oneshot::Receiver<Instant>)>,
}

impl Job {
    pub fn driver(&self) -> DriverId {
        self.request.driver
    }

    pub fn is_stop(&self) -> bool {
        let call = &self.request.call;
        matches!(call, DriverCall::Stop | DriverCall::SafeStateAction(_))
    }

    /// The driver's future has been dropped when this returns, so it can no longer act.
    pub async fn run(self) -> Event {
        let DriverRequest {
            id,
            call,
            deadline,
            binding,
            ..
        } = self.request;
        let Some((driver, retired)) = self.driver else {
            return Event::Driver(id, reply_when_retired(&call));
        };
        let (execution, given_up) = self.execution.unzip();
        let expiry = async {
            let deadline = match (deadline, given_up) {
                (None, Some(given_up)) => given_up.await.ok(),
                (deadline, _) => deadline,
            };
            match deadline {
                Some(deadline) => sleep_until(deadline.into()).await,
                None => pending().await,
            }
        };
        let is_read = matches!(
            call,
            DriverCall::Read(_) | DriverCall::Sample(_) | DriverCall::Interlocks
        );
        let mut reply = tokio::select! {
            biased;
            reply = make_call(&*driver, &call, execution) => reply,
            () = expiry => DriverReply::TimedOut,
            () = retired.cancelled(), if is_read => reply_when_retired(&call),
        };
        if let (DriverReply::Executed(Ok(output)), Some(binding)) = (&mut reply, binding) {
            output.check(&binding);
        }
        Event::Driver(id, reply)
    }
}

fn reply_when_retired(call: &DriverCall) -> DriverReply {
    match call {
        DriverCall::Read(_) | DriverCall::Sample(_) => {
            let why = "a reload has taken its driver out of service".to_owned();
            DriverReply::Sample(Err(DriverError::Unreachable(why)))
        }
        _ => DriverReply::TimedOut,
    }
}

async fn make_call(
    driver: &dyn Driver,
    call: &DriverCall,
    execution: Option<Execution>,
) -> DriverReply {
    let execution = || execution.clone().unwrap_or_else(Execution::unattended);
    let execute =
        async |command| contained(async { driver.execute(command, &execution()).await }).await;
    match call {
        DriverCall::Read(read) => DriverReply::Sample(match &read.needed {
            Some(needed) => {
                contained(driver.read_briefly(&read.resource, needed, read.only.as_ref())).await
            }
            None => contained(driver.read(&read.resource)).await,
        }),
        DriverCall::Sample(read) => {
            DriverReply::Sample(contained(driver.sample(read, &execution())).await)
        }
        DriverCall::Interlocks => {
            let states = contained(driver.interlocks().map(Ok)).await;
            DriverReply::Interlocks(states.unwrap_or_default())
        }
        DriverCall::Execute(command) => {
            let output = execute(command).await;
            reach(CrashPoint::AfterActuation);
            DriverReply::Executed(output.map(Into::into))
        }
        DriverCall::OutputsSoFar(command) => {
            let outputs = contained(driver.outputs_so_far(command).map(Ok)).await;
            DriverReply::Outputs(outputs.unwrap_or_default())
        }
        DriverCall::Stop => DriverReply::Done(contained(driver.stop()).await),
        DriverCall::SafeStateAction(action) => DriverReply::Done(execute(action).await.map(drop)),
        DriverCall::Release => DriverReply::Done(contained(driver.release()).await),
        DriverCall::Restore(state) => DriverReply::Done(contained(driver.restore(state)).await),
    }
}

/// Runs a driver's future. A panic in it leaves open what the instrument did.
pub async fn contained<T>(
    call: impl Future<Output = Result<T, DriverError>>,
) -> Result<T, DriverError> {
    let crashed = |_| Err(DriverError::Unknown("the driver crashed".to_owned()));
    (AssertUnwindSafe(call).catch_unwind().await).unwrap_or_else(crashed)
}

/// Polls the stop path's driver calls, so that they wait behind no command in the runtime's queues.
/// The core bounds how many there are.
pub struct StopThread(mpsc::UnboundedSender<BoxFuture<'static, ()>>);

impl StopThread {
    pub fn start() -> Self {
        let (sender, mut calls) = mpsc::unbounded_channel::<BoxFuture<'static, ()>>();
        // The runtime's timers and sockets must not be polled once it has shut down.
        let (is_alive, mut has_ended) = oneshot::channel::<()>();
        tokio::spawn(async move {
            let mut is_alive = is_alive;
            is_alive.closed().await;
        });
        let serve = async move {
            let mut running = FuturesUnordered::new();
            loop {
                tokio::select! {
                    biased;
                    _ = &mut has_ended => return,
                    call = calls.recv() => match call {
                        Some(call) => running.push(call),
                        None => return,
                    },
                    Some(()) = running.next() => {}
                }
            }
        };
        let runtime = Handle::current();
        std::thread::spawn(move || runtime.block_on(serve));
        Self(sender)
    }

    pub fn run(&self, call: impl Future<Output = ()> + Send + 'static) {
        let _unless_shut_down = self.0.send(call.boxed());
    }
}
