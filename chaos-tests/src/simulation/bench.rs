//! The real bench core, run on a simulated disk and simulated instruments.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use fabric_drivers::Profile;
use fabric_envelope::contract::Contract;
use fabric_evidence::{Genesis, MAX_BATCH_RECEIPTS, SealedBatch, Signature, key_id};
use fabric_fault_points::DiskState;
use fabric_node_core::Bench as Core;
use fabric_node_core::{Action, Answer, Arrival, CallId, DriverReply, DriverRequest, Event};
use fabric_node_core::{Continuity, DeviceConfig, DriverId, Identity, Now, RequestId, Rules};
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::BenchReply;
use fabric_proto::{CLUSTER_VERSION, Hello, Tail};
use fabric_schemas::chain::Head;
use fabric_schemas::manifest::Mode;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::time::millis;
use fabric_schemas::{Digest, InstanceId, MhsError, Name};
use fabric_source::Source;
use futures::channel::oneshot;
use futures::future::{Either, pending, select};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::disk::Disk;
use super::executor::Process;
use super::instrument::Instrument;
use super::world::World;
use crate::facility::{Host, Kind};
use crate::history;

const SYNC_LATENCY: Duration = Duration::from_millis(3);
const READ_LATENCY: Duration = Duration::from_micros(200);
const RETRY_WRITES_AFTER: Duration = Duration::from_millis(200);

/// From the profiles that real fault runs use. A driver's id is its place in [`Kind::ALL`].
static DEVICES: LazyLock<Vec<DeviceConfig>> = LazyLock::new(|| {
    let configure = |(kind, driver): (Kind, u64)| {
        let text = kind.profile()?;
        let profile = Profile::parse(&Source::new(kind.name(), &text))?;
        let description = profile.description(Mode::Simulated)?;
        let contract = Contract::compile(description, &Default::default())?;
        anyhow::Ok(DeviceConfig {
            name: Name::literal(kind.name()),
            rules: Arc::new(Rules::new(contract, true)),
            driver: DriverId(driver),
            files: kind.name().into(),
            digest: Digest::of_bytes(text.as_bytes()),
            place: None,
            aliases: Vec::new(),
            recorded_revision: None,
        })
    };
    let devices = Kind::ALL.into_iter().zip(0..).map(configure);
    devices
        .collect::<Result<_, _>>()
        .expect("the bundled profiles are sound")
});

/// What outlasts a bench's processes.
pub struct Hardware {
    pub host: Host,

    pub disk: RefCell<Disk>,
    /// In the order of [`Kind::ALL`].
    pub instruments: [Instrument; Kind::ALL.len()],
}

impl Hardware {
    pub fn new(world: &World, host: Host) -> Rc<Self> {
        Rc::new(Self {
            host,
            disk: RefCell::new(Disk::new(new_chain(world, host), Continuity::Whole)),
            instruments: Kind::ALL.map(|kind| Instrument::new(&world.executor, kind)),
        })
    }

    pub fn genesis(&self) -> Genesis {
        self.disk.borrow().genesis.clone()
    }
}

fn new_chain(world: &World, host: Host) -> Genesis {
    let key = key_id(&world.machine(host).key().verifying_key());
    Genesis {
        instance_salt: "0".repeat(32),
        ..Genesis::of_bench(world.endpoint.clone(), world.true_time(), host.name(), key)
    }
}

/// One run of a bench's process.
pub struct Bench {
    pub world: Rc<World>,
    pub hardware: Rc<Hardware>,
    pub process: Process,
    /// Cancelled once it takes calls.
    pub started: CancellationToken,
    pub core: RefCell<Core>,
    /// The end of its chain in the record, as last heard.
    pub recorded: Cell<Head>,
    run: InstanceId,
    clock: Clock,
    callers: RefCell<BTreeMap<CallId, oneshot::Sender<Result<Answer, MhsError>>>>,
    /// For each driver call under way: how to cancel it, with the time at which it is given up.
    cancels: RefCell<BTreeMap<RequestId, (CancellationToken, oneshot::Sender<Instant>)>>,
    has_writes: Notify,
    next_tick: Cell<Instant>,
    tick_is_sooner: Notify,
}

struct Clock {
    host: Host,
    booted: Instant,
    /// The running time of earlier runs.
    earlier_ms: u64,
}

impl Clock {
    fn now(&self, world: &World) -> Now {
        Now {
            instant: world.now(),
            running_ms: self.earlier_ms + millis(world.now() - self.booted),
            wall: world.time_at(self.host).max(world.true_time()),
            is_synchronised: true,
            record_seq: 0,
        }
    }
}

impl Bench {
    pub fn start(world: &Rc<World>, hardware: &Rc<Hardware>) -> Rc<Self> {
        // A bench gets a new key only with a new disk.
        let genesis = new_chain(world, hardware.host);
        if genesis.key_id != hardware.genesis().key_id {
            hardware
                .disk
                .replace(Disk::new(genesis, Continuity::Inheriting));
        }
        let recovered = hardware
            .disk
            .borrow_mut()
            .reopen(&mut world.rng(), world.true_time());
        let clock = Clock {
            host: hardware.host,
            booted: world.now(),
            earlier_ms: hardware.disk.borrow().running_ms,
        };
        let identity = Identity {
            name: hardware.host.name(),
            endpoint_id: world.endpoint.clone(),
            chain: hardware.genesis().digest(),
        };

        let (ids, now) = (world.id_source(), clock.now(world));
        let (core, actions) = Core::start(identity, ids, recovered, DEVICES.clone(), now);
        let bench = Rc::new(Self {
            world: world.clone(),
            hardware: hardware.clone(),
            process: world.boot(hardware.host),
            started: CancellationToken::new(),
            next_tick: Cell::new(core.next_deadline()),
            core: RefCell::new(core),
            recorded: Cell::new(hardware.genesis().head()),
            run: world.new_id(),
            clock,
            callers: RefCell::default(),
            cancels: RefCell::default(),
            has_writes: Notify::new(),
            tick_is_sooner: Notify::new(),
        });
        actions.into_iter().for_each(|action| bench.perform(action));
        bench.process.spawn(bench.clone().keep_syncing());
        bench.process.spawn(bench.clone().keep_ticking());
        bench
    }

    pub fn now(&self) -> Now {
        self.clock.now(&self.world)
    }

    pub fn handle(self: &Rc<Self>, event: Event) {
        let actions = self.core.borrow_mut().handle(event, self.now());
        actions.into_iter().for_each(|action| self.perform(action));
        let deadline = self.core.borrow().next_deadline();
        if deadline < self.next_tick.replace(deadline) {
            self.tick_is_sooner.notify_one();
        }
    }

    pub async fn call(
        self: Rc<Self>,
        call: BenchCall,
        arrival: Arrival,
    ) -> Result<BenchReply, MhsError> {
        if let BenchCall::Compare(lineage) = &call {
            // Its recovery will make it continue the record.
            if self.hardware.disk.borrow().is_damaged() {
                return Ok(BenchReply::Continues(true));
            }
            let own = self.hardware.disk.borrow().head_at(lineage.head.seq);
            if own == Some(lineage.head) && lineage.head.seq > self.recorded.get().seq {
                self.recorded.set(lineage.head);
            }
            return Ok(BenchReply::Continues(own == Some(lineage.head)));
        }
        let prepared = Default::default();
        match self
            .ask(|id| Event::Call {
                id,
                call,
                arrival,
                prepared,
            })
            .await?
        {
            Answer::Reply(reply) => {
                if let BenchReply::Witnessed(kept) = &*reply
                    && let Some(alarm) = kept.alarm(&self.hardware.host.name())
                {
                    self.world.note(history::Event::Alarm(alarm));
                }
                Ok(*reply)
            }
            other => panic!("a call was answered with {other:?}"),
        }
    }

    pub async fn stop(self: Rc<Self>, order: StopOrder) -> Result<Vec<DeviceStop>, MhsError> {
        match self.ask(|id| Event::FacilityStop { id, order }).await? {
            Answer::Stopped(devices) => Ok(devices),
            other => panic!("a stop was answered with {other:?}"),
        }
    }

    pub fn seal_after(&self, seq: u64) -> Option<SealedBatch> {
        let hardware = &self.hardware;
        let disk = hardware.disk.borrow();
        if disk.is_damaged() {
            return None;
        }
        let bodies = disk.bodies_after(seq).take(MAX_BATCH_RECEIPTS);
        let bodies: Vec<_> = bodies.cloned().collect();
        let (after, end) = (disk.head_at(seq)?, disk.head_at(seq + bodies.len() as u64)?);
        let key = &self.world.machine(hardware.host).key();
        (end != after).then(|| SealedBatch {
            chain: disk.genesis.digest(),
            signature: Signature::sign(key, &end.digest),
            after,
            bodies,
        })
    }

    /// What goes ahead of an answer, on a link that has carried the receipts up to `carried`.
    pub fn tails_after(&self, carried: u64) -> Vec<Tail> {
        let recorded = self.recorded.get().seq;
        let first = self.seal_after(carried.max(recorded));
        let batches = std::iter::successors(first, |batch| self.seal_after(batch.end_seq()));
        batches.map(|batch| Tail { batch, recorded }).collect()
    }

    pub fn hello(&self) -> Hello {
        let core = self.core.borrow();
        let custody = core.devices().map(|device| {
            let custody = device.ledger.standing.custody.clone();
            (device.installed.id().clone(), custody)
        });
        Hello {
            version: CLUSTER_VERSION,
            genesis: self.hardware.genesis(),
            manifests: core
                .devices()
                .map(|it| (*it.installed.manifest).clone())
                .collect(),
            stops: core.uncommitted_stops(),
            custody: custody.collect(),
            run: self.run,
            is_untold: false,
        }
    }

    async fn ask(self: &Rc<Self>, event: impl FnOnce(CallId) -> Event) -> Result<Answer, MhsError> {
        let id = CallId(self.world.serial());
        let (answer, answered) = oneshot::channel();
        self.callers.borrow_mut().insert(id, answer);
        self.handle(event(id));
        answered.await.expect("the bench keeps every sender")
    }

    fn perform(self: &Rc<Self>, action: Action) {
        match action {
            Action::Answer(id, answer) => {
                let caller = self.callers.borrow_mut().remove(&id);
                drop(caller.expect("a call is answered once").send(answer));
            }
            Action::Driver(request) => self.drive(request),
            Action::Cancel { request, deadline } => {
                if let Some((cancel, give_up)) = self.cancels.borrow_mut().remove(&request) {
                    cancel.cancel();
                    let _may_have_ended = give_up.send(deadline);
                }
            }
            Action::Write(write) => {
                self.hardware.disk.borrow_mut().write(write);
                self.has_writes.notify_one();
            }
            Action::Query(id, query) => {
                let bench = self.clone();
                self.process.spawn(async move {
                    let reply = bench.hardware.disk.borrow().query(&query);
                    bench.world.sleep(bench.world.latency(READ_LATENCY)).await;
                    bench.handle(Event::Journal(id, reply));
                });
            }
            Action::Started => self.started.cancel(),
            _ => {}
        }
    }

    fn drive(self: &Rc<Self>, request: DriverRequest) {
        let DriverRequest {
            id,
            driver,
            call,
            deadline,
            ..
        } = request;
        let cancel = CancellationToken::new();
        let (give_up, given_up) = oneshot::channel();
        self.cancels
            .borrow_mut()
            .insert(id, (cancel.clone(), give_up));
        let bench = self.clone();
        self.process.spawn(async move {
            let overdue = Box::pin(async {
                let deadline = match deadline {
                    None => given_up.await.ok(),
                    known => known,
                };
                match deadline {
                    Some(deadline) => bench.world.sleep_until(deadline).await,
                    None => pending().await,
                }
            });
            let instrument = &bench.hardware.instruments[driver.0 as usize];
            let reply = match select(overdue, Box::pin(instrument.serve(call, &cancel))).await {
                Either::Left(_) => DriverReply::TimedOut,
                Either::Right((reply, _)) => reply,
            };
            bench.cancels.borrow_mut().remove(&id);
            bench.handle(Event::Driver(id, reply));
        });
    }

    async fn keep_ticking(self: Rc<Self>) {
        loop {
            let sooner = self.tick_is_sooner.notified();
            if self
                .world
                .timeout_at(self.next_tick.get(), sooner)
                .await
                .is_none()
            {
                self.handle(Event::Tick);
            }
        }
    }

    async fn keep_syncing(self: Rc<Self>) {
        let (world, disk) = (&self.world, &self.hardware.disk);
        let mut was_sound = true;
        loop {
            if !disk.borrow_mut().begin_sync() && was_sound {
                self.has_writes.notified().await;
                continue;
            }
            world.sleep(world.latency(SYNC_LATENCY)).await;
            let is_sound = world.machine(self.hardware.host).disk.get() == DiskState::Sound;
            if is_sound != std::mem::replace(&mut was_sound, is_sound) {
                self.handle(Event::JournalHealth(is_sound));
            }
            let replies = match is_sound {
                true => disk.borrow_mut().finish_sync(self.now().running_ms),
                false => disk.borrow_mut().fail_sync(),
            };
            // The process may die between a sync and the news of it.
            world.sleep(world.latency(READ_LATENCY)).await;
            for (id, reply) in replies {
                self.handle(Event::Journal(id, reply));
            }
            if !is_sound {
                world.sleep(RETRY_WRITES_AFTER).await;
            }
        }
    }
}
