//! A simulated facility as the subject of a trial.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabric_control_methods::sessions::Sessions;
use fabric_drivers::simulated::{Actuation, Switcher, Switching};
use fabric_evidence::{Bundle, PageNotes};
use fabric_facade::clearance::live_session;
use fabric_fault_points::{DiskState, Order};
use fabric_proto::Role;

use fabric_node_core::Continuity;
use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::{Code, MhsError, Object, SessionId, Timestamp};
use fabric_trust::Authority;
use fastrand::Rng;
use futures::channel::oneshot;
use serde_json::Value;

use super::bench::{Bench, Hardware};
use super::cluster::Cluster;
use super::executor::Process;
use super::instrument::Instrument;
use super::local::Local;
use super::log::Log;
use super::member::{Member, Members};
use super::received::{Received, Served, patience};
use super::runtime::runtime;
use super::uplink::Uplink;
use super::world::World;
use super::{api, export, founding, leader, lineage, runbook};
use crate::facility::{Change, Device, Host, Kind, Size};
use crate::faults::Step;
use crate::history::Event;
use crate::request::Request;
use crate::testbed::{Aftermath, Clock, Holder, Procedure, Reply, Testbed};

const TEND_EVERY: Duration = Duration::from_millis(100);
const CALLER_LATENCY: Duration = Duration::from_millis(1);
/// How much longer than its deadline a caller waits for an answer.
const CALLER_GRACE: Duration = Duration::from_secs(5);
/// A process that is to crash does so within this many steps of its tasks.
const CRASH_WITHIN_STEPS: u32 = 300;

pub struct Simulated {
    processes: Rc<Processes>,
    world: Rc<World>,
    authority: Authority,
    job_every: Duration,
}

/// Starts processes, and knows the latest of each machine.
struct Processes {
    world: Rc<World>,
    log: Rc<Log>,
    members: Members,
    hardware: BTreeMap<Host, Rc<Hardware>>,
    benches: RefCell<BTreeMap<Host, Rc<Local>>>,
    uplinks: RefCell<BTreeMap<Host, Rc<Uplink>>>,
}

impl Processes {
    /// As a service manager would.
    async fn tend(self: Rc<Self>) {
        let world = &self.world;
        loop {
            for host in world.size.hosts() {
                let machine = world.machine(host);
                let may_start = machine.is_wanted.get() && !machine.awaits_token.get();
                if may_start && machine.process().is_dead() {
                    world.note(Event::Process(host, Change::Started));
                    self.start(host);
                }
            }
            world.sleep(TEND_EVERY).await;
        }
    }

    fn start(&self, host: Host) {
        if host.is_member() {
            let member = Member::start(Cluster::start(&self.world, &self.log, host), &self.members);
            let process = &member.cluster.process;
            process.spawn(leader::run_plans(member.clone()));
            process.spawn(runbook::repair(member.clone()));
        } else {
            let bench = Bench::start(&self.world, &self.hardware[&host]);
            let uplink = Uplink::start(&bench, &self.members);
            bench.process.spawn(lineage::inherit(uplink.clone()));
            self.uplinks.borrow_mut().insert(host, uplink);
            self.benches
                .borrow_mut()
                .insert(host, Rc::new(Local::new(bench)));
        }
    }

    fn member(&self, host: Host) -> Option<Rc<Member>> {
        self.members[&host].member()
    }

    fn is_listening(&self, host: Host) -> bool {
        let benches = self.benches.borrow();
        let is_ready = benches
            .get(&host)
            .is_none_or(|it| it.bench.started.is_cancelled());
        is_ready && !self.world.machine(host).process().is_dead()
    }

    async fn serve(
        &self,
        via: Host,
        holder: Holder,
        session: Option<SessionId>,
        request: Request,
    ) -> Served {
        let params = match request.wire().1 {
            Value::Object(params) => params,
            _ => Object::new(),
        };
        if !via.is_member() {
            let local = self.benches.borrow()[&via].clone();
            return local.serve(session, request, params).await;
        }
        let member = self.member(via).expect("its process runs this");
        let (sessions, arrived) = (Sessions::new(&runtime(&member)), self.world.now());
        let caller = sessions.authenticate(founding::token(holder)).await?;
        let session = match session {
            Some(id) => {
                let found = sessions.find(&id).await?;
                Some(live_session(&caller, found, member.cluster.time())?)
            }
            None => None,
        };
        api::serve(
            &member,
            &Received {
                caller,
                session,
                request,
                params,
                arrived,
            },
        )
        .await
    }
}

impl Simulated {
    pub fn start(world: &Rc<World>, job_every: Duration) -> anyhow::Result<Self> {
        let log = Log::new(world);
        let authority = founding::found(world, &log)?;
        let members = world
            .size
            .members()
            .into_iter()
            .map(|host| (host, Default::default()));
        let hardware = world
            .size
            .benches()
            .into_iter()
            .map(|host| (host, Hardware::new(world, host)));
        let processes = Rc::new(Processes {
            world: world.clone(),
            log: log.clone(),
            members: Rc::new(members.collect()),
            hardware: hardware.collect(),
            benches: RefCell::default(),
            uplinks: RefCell::default(),
        });
        let outside = Process::new(&world.executor, "the testbed");
        outside.spawn(log.hold_elections());
        outside.spawn(processes.clone().tend());
        Ok(Self {
            processes,
            world: world.clone(),
            authority,
            job_every,
        })
    }

    fn instrument(&self, device: Device) -> &Instrument {
        let place = Kind::ALL.iter().position(|kind| *kind == device.kind);
        &self.processes.hardware[&device.host()].instruments[place.expect("every kind is listed")]
    }
}

impl Clock for Simulated {
    fn now(&self) -> Instant {
        self.world.now()
    }

    async fn sleep(&self, length: Duration) {
        self.world.sleep(length).await;
    }
}

impl Testbed for Simulated {
    fn job_every(&self) -> Duration {
        self.job_every
    }

    fn size(&self) -> Size {
        self.world.size
    }

    fn true_time(&self) -> Timestamp {
        self.world.true_time()
    }

    async fn send(
        &self,
        via: Host,
        holder: Holder,
        session: Option<&SessionId>,
        request: &Request,
    ) -> Reply {
        let world = &self.world;
        let give_up = world.now() + patience(request) + CALLER_GRACE;
        world.sleep(world.latency(CALLER_LATENCY)).await;
        if !self.processes.is_listening(via) {
            let answer = Err(MhsError::new(
                Code::Unavailable,
                "the connection was refused",
            ));
            return Reply {
                answer,
                arrived: None,
            };
        }
        let arrived = Rc::new(Cell::new(None));
        let (answer, answered) = oneshot::channel();
        let (processes, arrival) = (self.processes.clone(), arrived.clone());
        let (session, request) = (session.cloned(), request.clone());
        world.machine(via).process().spawn(async move {
            arrival.set(Some(processes.world.now()));
            drop(answer.send(processes.serve(via, holder, session, request).await));
        });
        let answer = world
            .timeout_at(give_up, answered)
            .await
            .and_then(Result::ok);
        world.sleep(world.latency(CALLER_LATENCY)).await;
        Reply {
            answer: answer
                .unwrap_or_else(|| Err(MhsError::new(Code::OutcomeUnknown, "no answer came"))),
            arrived: arrived.get(),
        }
    }

    fn apply(&self, step: Step) {
        let (world, machine) = (&self.world, |host| self.world.machine(host));
        match step {
            Step::Kill(host) | Step::CutPower(host) | Step::Tell(host, Order::PowerCut) => {
                machine(host).is_wanted.set(false);
                machine(host).process().kill();
            }
            Step::Start(host) => machine(host).is_wanted.set(true),
            Step::Wipe(host) => {
                machine(host).awaits_token.set(true);
                machine(host).process().kill();
                if let Some(member) = self.processes.members.get(&host) {
                    member.wipe();
                    self.processes.log.store(host).wipe();
                }
            }
            Step::Freeze(host) => machine(host).process().freeze(),
            Step::Thaw(host) => machine(host).process().thaw(),
            Step::Tell(host, Order::Clock(offset_ms)) => {
                machine(host).clock_offset_ms.set(offset_ms)
            }
            Step::Tell(host, Order::Disk(state)) => {
                machine(host).disk.set(state);
                machine(host)
                    .has_had_bad_disk
                    .update(|had| had || state != DiskState::Sound);
            }
            // A real process crashes at a named point. A simulated one can at any step.
            Step::Tell(host, Order::Crash(point)) => {
                let steps = point.map(|_| world.rng().u32(..CRASH_WITHIN_STEPS));
                machine(host).process().crash_after(steps);
            }
            Step::Wire(from, to, flow) => world.network.set(from, to, flow),
            Step::CutLinks(one, other) => world.network.cut(one, other),
            // Every crash of a simulated bench tears what it was syncing.
            Step::Tell(_, Order::Tear) | Step::Instrument(..) => {}
        }
    }

    fn has_had_bad_disk(&self, host: Host) -> bool {
        self.world.machine(host).has_had_bad_disk.get()
    }

    fn flip_bits(&self, host: Host, _: &mut Rng) -> anyhow::Result<String> {
        match self.processes.hardware.get(&host) {
            Some(bench) => bench.disk.borrow_mut().has_flipped_bit = true,
            None => self.world.machine(host).is_damaged.set(true),
        }
        Ok("its log".to_owned())
    }

    async fn follow(&self, via: Host, procedure: Procedure) -> anyhow::Result<()> {
        let process = self.world.machine(via).process();
        let member = self.processes.member(via).filter(|_| process.is_running());
        let member = member.with_context(|| format!("{via} is down"))?;
        let (authority, (answer, answered)) = (self.authority.clone(), oneshot::channel());
        let processes = self.processes.clone();
        process.spawn(async move {
            let uplink_of = |bench| processes.uplinks.borrow()[&bench].clone();
            drop(answer.send(runbook::follow(&member, &authority, uplink_of, procedure).await));
        });
        Ok(answered.await.with_context(|| format!("{via} died"))??)
    }

    fn awaits_token(&self, host: Host) -> bool {
        self.world.machine(host).awaits_token.get()
    }

    async fn alarms(&self, host: Host) -> anyhow::Result<Vec<Alarm>> {
        ensure!(self.processes.is_listening(host), "{host} is down");
        let bench = self.processes.hardware.get(&host);
        let is_damaged = self.world.machine(host).is_damaged.get()
            || bench.is_some_and(|it| it.disk.borrow().is_damaged());
        Ok(Vec::from_iter(is_damaged.then(|| Alarm {
            kind: AlarmKind::Damage,
            part: String::new(),
            process: host.name(),
            message: "its log is damaged".to_owned(),
            remedy: "Follow the runbook.".to_owned(),
        })))
    }

    async fn serves(&self, host: Host) -> bool {
        let Processes { hardware, log, .. } = &*self.processes;
        let is_ready = match hardware.get(&host) {
            Some(bench) => bench.disk.borrow().continuity() == Continuity::Whole,
            None => log.votes(host),
        };
        is_ready && self.processes.is_listening(host)
    }

    fn log(&self, device: Device) -> Vec<Actuation> {
        self.instrument(device).logs.borrow().actuations.clone()
    }

    fn switchings(&self, device: Device) -> Vec<Switching> {
        self.instrument(device).logs.borrow().switchings.clone()
    }

    fn switch_on_by_hand(&self, device: Device) {
        self.instrument(device).switch(true, Switcher::Itself);
    }

    async fn whole(&self) -> anyhow::Result<Host> {
        let size = self.size();
        for host in size.members() {
            let member = self
                .processes
                .member(host)
                .with_context(|| format!("{host} is down"))?;
            let cluster = &member.cluster;
            cluster
                .catch_up()
                .await
                .with_context(|| format!("{host}"))?;
            let benches = member.ready_benches();
            let counts = (cluster.peers.borrow().len() + 1, benches.len());
            ensure!(
                counts == (size.members.into(), size.benches.into()) && member.is_linked_afresh(),
                "{host} is in touch with only {counts:?} members and benches"
            );
        }
        Ok(self.processes.log.leader().0)
    }

    async fn export(&self, host: Host) -> anyhow::Result<Vec<Bundle>> {
        let now = self.world.true_time();
        if let Some(hardware) = self.processes.hardware.get(&host) {
            let (genesis, disk) = (&hardware.genesis(), &hardware.disk);
            let (receipts, end) = (disk.borrow().receipts(), disk.borrow().head().digest);
            return Ok(vec![Bundle::page(
                genesis,
                genesis.head(),
                receipts,
                end,
                PageNotes::default(),
                now,
            )]);
        }
        let log = &self.processes.log;
        log.apply(host, log.len());
        let state = log.store(host).state();
        for (bench, hardware) in &self.processes.hardware {
            let recorded = state
                .bench(&bench.name())?
                .chain
                .as_ref()
                .map(|chain| chain.head);
            ensure!(
                recorded == Some(hardware.disk.borrow().head()),
                "it lacks receipts of {bench}"
            );
        }
        let key = &self.world.machine(host).key();
        let certificate =
            self.authority
                .issue(Role::Control, &host.name(), &key.verifying_key(), now)?;
        let mut pages = export::pages(log.store(host), now)?;
        pages
            .iter_mut()
            .for_each(|page| page.sign(key, &certificate, true));
        Ok(pages)
    }

    fn ca_pem(&self) -> anyhow::Result<String> {
        Ok(self.authority.ca_pem().to_owned())
    }

    fn shut_down(&self) -> Aftermath {
        let latchings = |device| {
            (
                device,
                self.instrument(device).logs.borrow().latchings.clone(),
            )
        };
        Aftermath {
            latchings: self.size().devices().into_iter().map(latchings).collect(),
            panics: self.world.panics(),
            struck: Vec::new(),
        }
    }
}
