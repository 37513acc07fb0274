//! Runs the core, and carries out what it decides.
//!
//! Whoever has an event takes the core's lock and runs the loop in [`Bench::step`] itself: a call's
//! task, the journal's thread, a driver's task or the timer. So a stop waits for that lock and for
//! no queue. Nothing under the lock waits for a disk, a driver or a socket.

mod calls;
mod drivers;
mod lineage;
mod recovery;
mod reports;
mod software;
mod witness;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use fabric_facade::Directory;
use fabric_fault_points::{CrashPoint, reach};
use fabric_node_core::{
    self as core, Action, Answer, CallId, Changes, Entry, Event, Filing, Identity, Installed,
    JournalReply, Query, Report, RequestId, Write,
};
use fabric_schemas::ids::IdSource;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, json};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tokio::time::{timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use self::drivers::{Drivers, Job, StopThread};
#[cfg(test)]
pub use self::recovery::FacilityRecord;
use crate::context::Context;
use crate::device_setup::DeviceSetup;
use crate::journal::{Record, Recovered};
use crate::panics::abort_on_panic;

/// How long a shutdown waits for commands to end and devices to reach their safe state.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(8);
/// How long it then waits for the facility to take the last receipts. It outlasts an election.
const SHIPPING_PATIENCE: Duration = Duration::from_secs(5);

type Outcome = Result<Answer, MhsError>;

pub struct Bench {
    pub context: Context,
    me: Weak<Self>,
    runtime: Handle,
    state: Mutex<State>,
    directory: RwLock<Arc<Directory>>,
    /// The devices in service, for those who must not take the core's lock.
    installed: RwLock<HashMap<DeviceId, Arc<Installed>>>,
    stop_thread: StopThread,
    /// Wakes the timer, when the core's next deadline is earlier than the one it sleeps until.
    rearm: Arc<Notify>,
    /// Held for the whole of a reload.
    reloading: tokio::sync::Mutex<()>,
    recoveries: recovery::Orders,
    started: CancellationToken,
    drained: CancellationToken,
}

struct State {
    core: core::Bench,
    drivers: Drivers,
    callers: HashMap<CallId, oneshot::Sender<Outcome>>,
    calls: u64,
    timer_at: Instant,
}

/// What is left to do once the core's lock has been released.
#[derive(Default)]
struct Unlocked {
    jobs: Vec<Job>,
    reports: Vec<Report>,
    answers: Vec<(oneshot::Sender<Outcome>, Outcome)>,
    retired: Vec<drivers::Slot>,
    /// The journal had no room for them.
    lost: Vec<Arc<Receipt>>,
    has_intent: bool,
}

impl Bench {
    /// It returns once the devices can be called.
    pub async fn start(
        context: Context,
        recovered: Recovered,
        setups: Vec<DeviceSetup>,
    ) -> Arc<Self> {
        let mut recovered = recovered.bench;
        recovered.continuity = context.continuity.borrow().for_core();
        let places = Vec::from_iter(recovered.ledgers.values().filter_map(|it| it.place.clone()));
        let mut drivers = Drivers::default();
        let adapters = software::watches(&setups);
        let configs = setups.into_iter().map(|setup| {
            let aliases = setup.aliases(&places);
            drivers.adopt(setup, aliases, None)
        });
        let configs = configs.collect();
        let identity = Identity {
            name: context.name.clone(),
            endpoint_id: context.endpoint_id.clone(),
            chain: context.journal.chain(),
        };
        let now = context.read_clocks();
        let (core, actions) =
            core::Bench::start(identity, IdSource::random(), recovered, configs, now);
        let bench = Arc::new_cyclic(|me| Self {
            context,
            me: me.clone(),
            runtime: Handle::current(),
            state: Mutex::new(State {
                core,
                drivers,
                callers: HashMap::new(),
                calls: 0,
                timer_at: now.instant,
            }),
            directory: RwLock::default(),
            installed: RwLock::default(),
            stop_thread: StopThread::start(),
            rearm: Arc::default(),
            reloading: tokio::sync::Mutex::default(),
            recoveries: recovery::Orders::default(),
            started: CancellationToken::new(),
            drained: CancellationToken::new(),
        });
        let me = bench.me.clone();
        bench.context.journal.on_reply(move |request, reply| {
            if let Some(bench) = me.upgrade() {
                bench.submit(Event::Journal(request, reply));
            }
        });
        bench.spawn(bench.step(|state| {
            bench.list_devices(state);
            actions
        }));
        software::follow(&bench, adapters);
        tokio::spawn(keep_time(bench.me.clone(), bench.rearm.clone()));
        bench.started.cancelled().await;
        bench
    }

    pub fn directory(&self) -> Arc<Directory> {
        self.directory.read().clone()
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&core::Bench) -> T) -> T {
        look(&self.state.lock().core)
    }

    pub fn submit(&self, event: Event) {
        self.spawn(self.step(|state| self.handle(state, event)));
    }

    /// The core has the event when this returns. The future only waits for the answer.
    fn ask<F>(&self, event: F) -> impl Future<Output = Outcome> + use<F>
    where
        F: FnOnce(CallId) -> Event,
    {
        let (tell, answer) = oneshot::channel();
        let arrived = Instant::now();
        self.spawn(self.step(|state| {
            state.calls += 1;
            let id = CallId(state.calls);
            state.callers.insert(id, tell);
            (state.core).handle_queued(event(id), arrived, self.context.read_clocks())
        }));
        async { answer.await.unwrap_or_else(|_| Err(unanswered())) }
    }

    pub fn set_linked(&self, is_linked: bool) {
        self.submit(Event::Linked(is_linked));
        self.context.is_linked.send_replace(is_linked);
    }

    /// Touches only the devices whose configuration differs. If one of those is at work,
    /// nothing changes.
    pub async fn reconfigure(&self, setups: Vec<DeviceSetup>) -> Result<Changes, MhsError> {
        let _only_reload = self.reloading.lock().await;
        let places = self.inspect(core::Bench::places);
        let adapters = software::watches(&setups);
        let mut devices = Vec::new();
        for setup in setups {
            let aliases = setup.aliases(&places);
            let State { core, drivers, .. } = &mut *self.state.lock();
            let mut running = core.devices().map(|it| &it.installed.config);
            let former = running.find(|it| it.name == setup.name);
            devices.push(drivers.adopt(setup, aliases, former));
        }
        let answer = self.ask(|id| Event::Reconfigure { id, devices }).await;
        software::follow(self, adapters);
        let _unused = {
            let State { core, drivers, .. } = &mut *self.state.lock();
            drivers.take_unused(core)
        };
        match answer? {
            Answer::Changes(changes) => Ok(changes),
            _ => Err(unanswered()),
        }
    }

    /// Cancels running work to its safe state, records and ships that, and closes the journal.
    pub async fn shut_down(&self) {
        let context = &self.context;
        context.shutdown.cancel();
        self.submit(Event::Shutdown);
        if (timeout(SHUTDOWN_PATIENCE, self.drained.cancelled()).await).is_err() {
            tracing::warn!("some work has not ended; the next start will account for it");
        }
        if timeout(SHIPPING_PATIENCE, self.shipped()).await != Ok(true) {
            tracing::warn!("the facility's record lacks receipts; they follow at the next start");
        }
        context.parting.cancel();
        if let Some(history) = &context.history {
            let _synced_or_stuck = timeout(SHIPPING_PATIENCE, history.sync()).await;
        }
        if (timeout(SHUTDOWN_PATIENCE, context.journal.close()).await).is_err() {
            tracing::error!("the disk does not answer; the journal was not closed");
        }
    }

    /// True once the facility holds all that this bench has recorded; false if no member is linked.
    async fn shipped(&self) -> bool {
        let context = &self.context;
        if !context.journal.is_sound() {
            return false;
        }
        // It follows every receipt that still waits for the disk.
        let is_written = context.journal.submit(Record::Checkpoint).await.is_ok();
        let end = *context.journal.head().borrow();
        let mut recorded = context.recorded.subscribe();
        let mut is_linked = context.is_linked.subscribe();
        tokio::select! {
            biased;
            _ = recorded.wait_for(|head| head.seq >= end.seq) => is_written,
            _ = is_linked.wait_for(|is_linked| !is_linked) => false,
        }
    }

    fn handle(&self, state: &mut State, event: Event) -> Vec<Action> {
        if let Event::Driver(request, _) = &event {
            state.drivers.note_ended(*request);
        }
        state.core.handle(event, self.context.read_clocks())
    }

    /// Carries out the actions that `begin` gets from the core, and those that follow from any
    /// that have their result at once. It returns the driver calls, for its caller to run.
    fn step(&self, begin: impl FnOnce(&mut State) -> Vec<Action>) -> Vec<Job> {
        let mut after = Unlocked::default();
        let mut locked = self.state.lock();
        abort_on_panic("the bench's core", || {
            let state = &mut *locked;
            let mut actions = begin(state);
            let mut results = VecDeque::new();
            loop {
                for action in actions {
                    results.extend(self.perform(action, state, &mut after));
                }
                match results.pop_front() {
                    Some(event) => actions = self.handle(state, event),
                    None => break,
                }
            }
            let deadline = state.core.next_deadline();
            if deadline < state.timer_at {
                state.timer_at = deadline;
                self.rearm.notify_one();
            }
        });
        drop(locked);
        if after.has_intent {
            reach(CrashPoint::BeforeIntent);
        }
        abort_on_panic("the bench's reporting", || {
            for report in after.reports {
                reports::take(report, &self.context);
            }
        });
        for receipt in after.lost {
            let receipt = json::canonical(&receipt);
            tracing::error!(%receipt, "the journal is stuck or closed; this receipt is lost");
        }
        for (caller, answer) in after.answers {
            let _unless_it_has_left = caller.send(answer);
        }
        after.jobs
    }

    /// What must keep its order is done here, under the lock: writes, cancellations and events.
    fn perform(&self, action: Action, state: &mut State, after: &mut Unlocked) -> Option<Event> {
        match action {
            Action::Answer(call, answer) => {
                after.answers.push((state.callers.remove(&call)?, answer));
            }
            Action::Driver(request) => {
                let me = self.me.clone();
                let job = state
                    .drivers
                    .prepare(request, move |event| submit_to(&me, event));
                if job.is_stop() {
                    self.run_stop(job);
                } else {
                    after.jobs.push(job);
                }
            }
            Action::Cancel { request, deadline } => state.drivers.cancel(request, deadline),
            Action::DropDriver(driver) => after.retired.extend(state.drivers.take(driver)),
            Action::DevicesChanged => {
                self.list_devices(state);
                self.context.untold.send_replace(true);
            }
            Action::Write(write) => return self.write(write, after),
            Action::Query(request, query) => return self.query(request, query),
            Action::Publish(event) => self.context.events.publish(*event, None),
            Action::SubscriptionEnded(id) => drop(self.context.events.unwatch(&id)),
            Action::Report(report) => after.reports.push(report),
            Action::Started => self.started.cancel(),
            Action::Drained => self.drained.cancel(),
        }
        None
    }

    /// The result waits for the core's lock on a thread of its own. On the stop thread it would hold
    /// up other devices' stops, and in a task it would wait behind commands.
    fn run_stop(&self, job: Job) {
        let (me, runtime) = (self.me.clone(), self.runtime.clone());
        self.stop_thread.run(async move {
            let result = job.run().await;
            runtime.spawn_blocking(move || submit_to(&me, result));
        });
    }

    fn write(&self, write: Write, after: &mut Unlocked) -> Option<Event> {
        match &write.entry {
            Entry::Intent(_) => after.has_intent = true,
            // Other benches learn of a cut from the record.
            Entry::Receipt {
                receipt,
                filing: Filing::Note,
                ..
            } if receipt.capability_id == CapabilityId::SAFE_STATE => {
                self.context.ship_now.notify_one();
            }
            _ => {}
        }
        let request = write.request;
        let receipt = match &write.entry {
            Entry::Receipt { receipt, .. } => Some(receipt.clone()),
            _ => None,
        };
        if self.context.journal.write(write) {
            return None;
        }
        after.lost.extend(receipt);
        Some(Event::Journal(request?, JournalReply::WriteFailed))
    }

    /// A new command's id is known to be unseen without the disk, so it needs no task.
    fn query(&self, request: RequestId, query: Query) -> Option<Event> {
        if let Query::Outcome { devices, command } = &query
            && (devices.iter()).all(|device| self.context.journal.is_unseen(device, *command))
        {
            return Some(Event::Journal(request, JournalReply::Found(Ok(None))));
        }
        let bench = self.me.upgrade()?;
        self.runtime.spawn(async move {
            let reply = bench.context.journal.answer(query).await;
            bench.submit(Event::Journal(request, reply));
        });
        None
    }

    fn list_devices(&self, state: &State) {
        let installed = || state.core.devices().map(|it| it.installed);
        installed().for_each(|it| reports::start_series(it));
        let manifests = installed().map(|it| (it.id().clone(), it.manifest.clone()));
        *self.directory.write() = Arc::new(manifests.collect());
        *self.installed.write() = installed()
            .map(|it| (it.id().clone(), it.clone()))
            .collect();
    }

    /// One task for each driver, so that none waits for another.
    fn spawn(&self, mut jobs: Vec<Job>) {
        while let Some(driver) = jobs.first().map(Job::driver) {
            let own = jobs.extract_if(.., |job| job.driver() == driver).collect();
            if let Some(bench) = self.me.upgrade() {
                self.runtime.spawn(bench.drive(own));
            }
        }
    }

    /// Runs a driver's calls, and the calls that their results lead to. So one task takes a command
    /// from its read through its actuation to its readback.
    async fn drive(self: Arc<Self>, jobs: Vec<Job>) {
        let mut running: FuturesUnordered<_> = jobs.into_iter().map(Job::run).collect();
        while let Some(result) = running.next().await {
            let jobs = self.step(|state| self.handle(state, result));
            running.extend(jobs.into_iter().map(Job::run));
            // A simulated instrument never makes it wait.
            tokio::task::coop::consume_budget().await;
        }
    }
}

fn submit_to(bench: &Weak<Bench>, event: Event) {
    if let Some(bench) = bench.upgrade() {
        bench.submit(event);
    }
}

async fn keep_time(bench: Weak<Bench>, rearm: Arc<Notify>) {
    while let Some(bench) = bench.upgrade() {
        bench.submit(Event::Tick);
        let deadline = {
            let mut state = bench.state.lock();
            state.timer_at = state.core.next_deadline();
            state.timer_at
        };
        drop(bench);
        let _due_or_rearmed = timeout_at(deadline.into(), rearm.notified()).await;
    }
}

fn unanswered() -> MhsError {
    MhsError::new(
        Code::Internal,
        "the bench gave the call no answer of its kind",
    )
}
