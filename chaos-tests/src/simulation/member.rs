//! The real coordinator of a member, run on simulated links and the modelled log.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_control_core::coordinator::{
    Action, Answer, CallId, Coordinator, Event, HeldStop, LinkId, ProposalPurpose,
};
use fabric_control_core::state::{State, bench_offline};
use fabric_control_methods::recorder::Recorder;
use fabric_facade::read_answer;
use fabric_fault_points::DiskState;
use fabric_node_core::{Arrival, Route};
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::BenchReply;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, MhsError, Name, ReceiptId};
use futures::channel::oneshot;
use futures::future::try_join_all;
use tokio_util::sync::CancellationToken;

use super::bench::Bench;
use super::cluster::Cluster;
use super::network::{Connection, Lane, Lost};
use crate::facility::Host;
use crate::history;

const DIAL_EVERY: Duration = Duration::from_millis(200);
const HANDSHAKE_WITHIN: Duration = Duration::from_secs(5);
const COLLECT_WITHIN: Duration = Duration::from_secs(2);
/// A bench answers by the deadline. This is the time that its answer gets to travel.
const GRACE: Duration = Duration::from_secs(1);
const SYNC_LATENCY: Duration = Duration::from_millis(3);

/// What outlasts a member's processes, besides its store.
#[derive(Default)]
pub struct MemberHost {
    stops_on_disk: RefCell<BTreeMap<ReceiptId, Arc<HeldStop>>>,
    running: RefCell<Weak<Member>>,
}

impl MemberHost {
    pub fn wipe(&self) {
        self.stops_on_disk.take();
    }

    pub fn member(&self) -> Option<Rc<Member>> {
        self.running.borrow().upgrade()
    }
}

pub type Members = Rc<BTreeMap<Host, MemberHost>>;

#[derive(Clone)]
struct Link {
    connection: Connection,
    bench: Rc<Bench>,
    welcomed: CancellationToken,
    /// The last `seq` of the tails that have arrived.
    carried: Rc<Cell<u64>>,
}

/// One run of a member's process.
pub struct Member {
    pub cluster: Rc<Cluster>,
    coordinator: RefCell<Coordinator>,
    members: Members,
    links: RefCell<BTreeMap<LinkId, Link>>,
    callers: RefCell<BTreeMap<CallId, oneshot::Sender<Result<Answer, MhsError>>>>,
}

impl Member {
    pub fn start(cluster: Rc<Cluster>, members: &Members) -> Rc<Self> {
        let (world, own) = (&cluster.world, &members[&cluster.host]);
        let stops = own.stops_on_disk.borrow().values().cloned().collect();
        let (name, endpoint) = (cluster.host.name(), world.endpoint.clone());
        let member = Rc::new(Self {
            coordinator: RefCell::new(Coordinator::new(&name, endpoint, world.id_source(), stops)),
            cluster: cluster.clone(),
            members: members.clone(),
            links: RefCell::default(),
            callers: RefCell::default(),
        });
        own.running.replace(Rc::downgrade(&member));
        let follower = member.clone();
        cluster.process.spawn(async move {
            loop {
                follower.handle(Event::StateChanged);
                follower.cluster.store().changed.notified().await;
            }
        });
        for other in members.keys().filter(|other| **other != cluster.host) {
            cluster.process.spawn(member.clone().keep_in_touch(*other));
        }
        member
    }

    async fn keep_in_touch(self: Rc<Self>, other: Host) {
        let Cluster {
            world, host, peers, ..
        } = &*self.cluster;
        let announce = || {
            let names = peers.borrow().keys().map(|it| it.name()).collect();
            self.handle(Event::PeersChanged(names));
        };
        loop {
            if let Some(connection) = world.connect(*host, other) {
                peers.borrow_mut().insert(other, connection.clone());
                announce();
                connection.closed().await;
                peers.borrow_mut().remove(&other);
                announce();
            }
            world.sleep(DIAL_EVERY).await;
        }
    }

    /// Serves a bench that has connected, until the connection ends.
    pub async fn serve(
        self: Rc<Self>,
        bench: Rc<Bench>,
        connection: Connection,
        welcomed: CancellationToken,
    ) {
        let id = LinkId {
            bench: bench.hardware.host.name(),
            serial: self.cluster.world.serial(),
        };
        let link = Link {
            connection,
            bench,
            welcomed,
            carried: Rc::default(),
        };
        self.links.borrow_mut().insert(id.clone(), link.clone());
        match self.shake_hands(&id, &link).await {
            Ok(()) => {
                link.welcomed.cancel();
                self.handle(Event::LinkReady(id.clone()));
                link.connection.closed().await;
            }
            Err(_) => link.connection.close(),
        }
        self.handle(Event::LinkClosed(id.clone()));
        self.links.borrow_mut().remove(&id);
    }

    async fn shake_hands(self: &Rc<Self>, id: &LinkId, link: &Link) -> Result<(), MhsError> {
        let (world, host) = (&self.cluster.world, link.bench.hardware.host);
        let within = || world.now() + HANDSHAKE_WITHIN;
        let hello = self.on_link(id, Lane::Calls, false, within(), async |bench| {
            Ok(bench.hello())
        });
        let hello = Box::new(hello.await?);
        world.note(history::Event::Linked(self.cluster.host, host));
        let answer = self.ask(|call| Event::Hello {
            call,
            link: id.clone(),
            key: world.machine(host).public_key(),
            hello,
        });
        let Answer::Welcome(welcome) = answer.await? else {
            panic!("a hello got the answer of another call");
        };
        let obey = async move |bench: Rc<Bench>| {
            let (stops, committed) = (welcome.stops, welcome.committed);
            bench.handle(fabric_node_core::Event::Welcome { stops, committed });
            Ok(())
        };
        self.on_link(id, Lane::Calls, false, within(), obey).await
    }

    pub fn ready_benches(&self) -> BTreeSet<Name> {
        let state = self.cluster.state();
        self.coordinator.borrow().ready_benches(&state)
    }

    /// Has every member put the receipts that it holds into the record, and catches up with that.
    pub async fn collect_tails(self: &Rc<Self>) -> Result<(), MhsError> {
        let (cluster, roster) = (&self.cluster, self.cluster.state().roster);
        let record = async |member: Rc<Self>| member.ask(|call| Event::RecordTails { call }).await;
        let deadline = cluster.world.now() + COLLECT_WITHIN;
        let members = roster.members.keys();
        try_join_all(members.map(|member| self.on_peer(member, deadline, record))).await?;
        cluster.catch_up().await
    }

    fn recorder(&self) -> Recorder {
        Recorder::new(self.cluster.shared())
    }

    /// Whether no link or connection is left over from a process that has died.
    pub fn is_linked_afresh(&self) -> bool {
        let (links, peers) = (self.links.borrow(), self.cluster.peers.borrow());
        let mut all = links
            .values()
            .map(|link| &link.connection)
            .chain(peers.values());
        !self.cluster.process.is_dead() && all.all(Connection::is_sound)
    }

    pub fn handle(self: &Rc<Self>, event: Event) {
        let cluster = &self.cluster;
        for action in cluster.with_context(|cx| self.coordinator.borrow_mut().handle(event, cx)) {
            let member = self.clone();
            cluster.process.spawn(async move {
                if let Some(event) = member.perform(action).await {
                    member.handle(event);
                }
            });
        }
    }

    pub async fn ask(
        self: &Rc<Self>,
        event: impl FnOnce(CallId) -> Event,
    ) -> Result<Answer, MhsError> {
        let call = CallId(self.cluster.world.serial());
        let (answer, answered) = oneshot::channel();
        self.callers.borrow_mut().insert(call, answer);
        self.handle(event(call));
        answered.await.expect("the member keeps every sender")
    }

    /// `arrived` is when this member first had the request that the call is made for.
    pub async fn call_bench(
        self: &Rc<Self>,
        bench: &Name,
        call: BenchCall,
        arrived: Instant,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError> {
        let link = if call.may_actuate() && !call.is_urgent() {
            let bench = bench.clone();
            let cleared = self.ask(|call| Event::Clear { call, bench });
            match self
                .cluster
                .world
                .timeout_at(deadline, cleared)
                .await
                .transpose()?
            {
                Some(Answer::Cleared(link)) => Some(link),
                _ => None,
            }
        } else {
            self.coordinator.borrow().link_to(bench).cloned()
        };
        let link = link.ok_or_else(|| bench_offline(bench))?;
        let awaits_quorum = !call.is_urgent() && self.cluster.state().awaits_quorum();
        let reply = self.call_on(&link, call, arrived, deadline).await?;
        if let (true, BenchReply::Receipt(receipt)) = (awaits_quorum, &reply) {
            self.await_quorum(bench, &read_answer(receipt)?, deadline)
                .await?;
        }
        Ok(reply)
    }

    async fn await_quorum(
        &self,
        bench: &Name,
        given: &Receipt,
        deadline: Instant,
    ) -> Result<(), MhsError> {
        let Some((link, chain)) = given.evidence.zip(given.vendor.fabric.chain) else {
            return Ok(());
        };
        let has_it = |state: &State| {
            (state.holder_of(bench, chain)).is_some_and(|(_, held)| held.head.seq >= link.seq)
        };
        match self.cluster.until(deadline, has_it).await {
            true => Ok(()),
            false => Err(MhsError::new(
                Code::OutcomeUnknown,
                "no quorum has the receipt",
            )),
        }
    }

    async fn call_on(
        self: &Rc<Self>,
        id: &LinkId,
        call: BenchCall,
        arrived: Instant,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError> {
        let world = &self.cluster.world;
        let arrival = Arrival {
            route: Route::Cluster,
            at_facility: arrived,
            sent: world.now(),
            deadline,
        };
        let welcomed = self.link(id)?.welcomed;
        if !welcomed.is_cancelled() {
            let waited = world.timeout_at(deadline, welcomed.cancelled()).await;
            waited.ok_or_else(|| bench_offline(&id.bench))?;
        }
        let lane = if call.is_urgent() {
            Lane::Stops
        } else {
            Lane::Calls
        };
        let may_actuate = call.may_actuate();
        let work = async move |bench: Rc<Bench>| bench.call(call, arrival).await;
        let tells = BenchReply::tells_of_receipts;
        self.on_link_with_tails(id, lane, may_actuate, deadline + GRACE, work, tells)
            .await
    }

    /// As [`Self::on_link`]. An answer that `tells_of_receipts` brings those that the record lacks.
    async fn on_link_with_tails<T: 'static>(
        self: &Rc<Self>,
        id: &LinkId,
        lane: Lane,
        may_actuate: bool,
        deadline: Instant,
        work: impl AsyncFnOnce(Rc<Bench>) -> Result<T, MhsError> + 'static,
        tells_of_receipts: fn(&T) -> bool,
    ) -> Result<T, MhsError> {
        let Link { carried, bench, .. } = self.link(id)?;
        let key = self.cluster.world.machine(bench.hardware.host).public_key();
        let known = carried.clone();
        let work = async move |bench: Rc<Bench>| {
            let answer = work(bench.clone()).await?;
            let tails = tells_of_receipts(&answer).then(|| bench.tails_after(known.get()));
            Ok((answer, tails.unwrap_or_default()))
        };
        let (answer, tails) = self.on_link(id, lane, may_actuate, deadline, work).await?;
        for tail in tails {
            carried.update(|seq| seq.max(tail.batch.end_seq()));
            let bench = id.bench.clone();
            self.handle(Event::Tail { bench, key, tail });
        }
        Ok(answer)
    }

    /// Has a bench do `work` that is no call to its core.
    pub async fn on_bench(
        &self,
        bench: &Name,
        work: impl AsyncFnOnce(Rc<Bench>) -> Result<(), MhsError> + 'static,
    ) -> Result<(), MhsError> {
        let link = self.coordinator.borrow().link_to(bench).cloned();
        let link = link.ok_or_else(|| bench_offline(bench))?;
        let deadline = self.cluster.world.now() + HANDSHAKE_WITHIN;
        self.on_link(&link, Lane::Calls, false, deadline, work)
            .await
    }

    fn link(&self, id: &LinkId) -> Result<Link, MhsError> {
        let link = self.links.borrow().get(id).cloned();
        link.ok_or_else(|| bench_offline(&id.bench))
    }

    async fn on_link<T: 'static>(
        &self,
        id: &LinkId,
        lane: Lane,
        may_actuate: bool,
        deadline: Instant,
        work: impl AsyncFnOnce(Rc<Bench>) -> Result<T, MhsError> + 'static,
    ) -> Result<T, MhsError> {
        let Link {
            connection, bench, ..
        } = self.link(id)?;
        let work = async move { work(bench).await };
        match connection
            .call(self.cluster.host, lane, deadline, work)
            .await
        {
            Ok(answer) => answer,
            Err(Lost::Unanswered) if may_actuate => Err(MhsError::new(
                Code::OutcomeUnknown,
                "the bench did not answer",
            )),
            Err(_) => Err(bench_offline(&id.bench)),
        }
    }

    pub async fn on_peer<T: 'static>(
        &self,
        name: &Name,
        deadline: Instant,
        work: impl AsyncFnOnce(Rc<Self>) -> Result<T, MhsError> + 'static,
    ) -> Result<T, MhsError> {
        let members = self.members.clone();
        let host = members.keys().copied().find(|it| it.name() == *name);
        let host = host.expect("the coordinator names only members");
        let work = async move { work(members[&host].member().expect("it runs this")).await };
        self.cluster.ask(host, Lane::Stops, deadline, work).await
    }

    /// The event that answers the action.
    async fn perform(self: &Rc<Self>, action: Action) -> Option<Event> {
        let (cluster, world) = (&self.cluster, &self.cluster.world);
        Some(match action {
            Action::Answer(call, answer) => {
                let caller = self.callers.borrow_mut().remove(&call);
                drop(caller.expect("a call is answered once").send(answer));
                return None;
            }
            Action::SetTimer(at, timer) => {
                world.sleep_until(at).await;
                Event::Timer(timer)
            }
            Action::StopBench {
                link,
                order,
                call,
                deadline,
            } => {
                let stop = order.id;
                let work = async move |bench: Rc<Bench>| bench.stop(order).await;
                let result = self
                    .on_link_with_tails(&link, Lane::Stops, true, deadline + GRACE, work, |_| true)
                    .await;
                Event::BenchStopped {
                    link,
                    stop,
                    call,
                    result,
                }
            }
            Action::CallBench {
                link,
                purpose,
                call,
                deadline,
            } => {
                let result = self.call_on(&link, *call, world.now(), deadline).await;
                Event::BenchAnswered {
                    link,
                    purpose,
                    result,
                }
            }
            Action::Probe { link, deadline } => {
                let probe = self.on_link(&link, Lane::Calls, false, deadline, async |_| Ok(()));
                let is_alive = probe.await.is_ok();
                Event::Probed { link, is_alive }
            }
            Action::RepeatHello { link, deadline } => {
                let hello = async |bench: Rc<Bench>| Ok(Box::new(bench.hello()));
                let result = self
                    .on_link(&link, Lane::Calls, false, deadline, hello)
                    .await;
                Event::HelloRepeated { link, result }
            }
            Action::CloseLink { link, .. } => {
                self.link(&link).ok()?.connection.close();
                return None;
            }
            Action::Relay {
                call,
                member,
                bench,
                order,
                deadline,
            } => {
                let named = bench.clone();
                let relay = async move |peer: Rc<Self>| match peer
                    .ask(|call| Event::RelayStop {
                        call,
                        bench: named,
                        order,
                    })
                    .await?
                {
                    Answer::Stopped(devices) => Ok(devices),
                    other => panic!("a relay was answered with {other:?}"),
                };
                let result = self.on_peer(&member, deadline, relay).await;
                Event::Relayed {
                    call,
                    bench,
                    result,
                }
            }
            Action::Offer {
                member,
                stop,
                deadline,
            } => {
                let id = stop.id();
                let offer = async move |peer: Rc<Self>| {
                    let recorded = peer.recorder().find_stop(id, stop.order.id).await?;
                    peer.handle(Event::Offered { stop, recorded });
                    Ok(())
                };
                let is_taken = self.on_peer(&member, deadline, offer).await.is_ok();
                Event::OfferAnswered {
                    member,
                    id,
                    is_taken,
                }
            }
            Action::Store { put, remove } => {
                world.sleep(world.latency(SYNC_LATENCY)).await;
                let is_durable = world.machine(cluster.host).disk.get() == DiskState::Sound;
                if is_durable {
                    let mut stored = self.members[&cluster.host].stops_on_disk.borrow_mut();
                    stored.extend(put.into_iter().map(|stop| (stop.id(), stop)));
                    stored.retain(|id, _| !remove.contains(id));
                }
                Event::Stored { is_durable }
            }
            Action::FindHeldStop { id, stop, catch_up } => Event::HeldStopFound {
                id,
                caught_up: catch_up && cluster.catch_up().await.is_ok(),
                result: self.recorder().find_stop(id, stop).await,
            },
            Action::LookUpCheckpoint { link, checkpoint } => {
                let caught_up = cluster.catch_up().await;
                Event::CheckpointLookedUp {
                    digest: caught_up.map(|()| cluster.store().digest_at(checkpoint.seq)),
                    link,
                    checkpoint,
                }
            }
            Action::SortBenchStops {
                link,
                stops,
                deadline,
            } => {
                let _caught_up_or_not = world.timeout_at(deadline, cluster.catch_up()).await;
                let (mut committed, mut uncommitted) = (Vec::new(), Vec::new());
                for stop in stops {
                    match self.recorder().has_stop(stop.id).await {
                        Ok(true) => committed.push(stop.id),
                        _ => uncommitted.push(stop),
                    }
                }
                Event::BenchStopsSorted {
                    link,
                    committed,
                    uncommitted,
                }
            }
            Action::Propose { purpose, proposal } => {
                let result = match purpose {
                    ProposalPurpose::Description(_) => cluster.write_everywhere(&proposal).await,
                    _ => cluster.write(&proposal).await,
                };
                Event::Proposed { purpose, result }
            }
        })
    }
}
