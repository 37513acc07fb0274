//! The runtime of the [`Coordinator`]: this member's links to benches, and the stops that it holds.
//!
//! Whoever has an event hands it to the coordinator under one lock, so a stop waits in no queue.
//! Each action that needs I/O runs in a task of its own, whose result is the next event.

mod actions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_control_core::coordinator::{
    Action, Answer, CallId, Coordinator, Event, HeldStop, LinkId, unstored_stop,
};
use fabric_control_core::state::{PublicKey, bench_offline};
use fabric_control_methods::runtime::BenchLinks;
use fabric_facade::despite_damage;
use fabric_link::BenchLink;
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::reply::BenchReply;
use fabric_proto::{Hello, Tail, Welcome};
use fabric_schemas::alarm::Alarm;
use fabric_schemas::ids::IdSource;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, Digest, MhsError, Name, RawJson};
use fabric_trust::Peer;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

use self::actions::ActionRunner;
use super::recorder::{Recorder, with_context};
use super::tasks::Tasks;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::store::{LogStore, StoreError};

const ASK_FOR_ALARMS_EVERY: Duration = Duration::from_secs(1);
/// Of one bench.
const MAX_ALARMS: usize = 128;

const READ_CLOCK_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Linked {
    pub link: BenchLink,
    /// The genesis digest of the chain that the bench keeps.
    pub chain: Digest,
}

#[derive(Clone)]
pub struct Benches(Arc<Shared>);

struct Shared {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    tasks: Tasks,
    performer: ActionRunner,
    inner: Mutex<Inner>,
}

struct Inner {
    coordinator: Coordinator,
    links: BTreeMap<LinkId, Linked>,
    /// As each bench last gave them. They outlast its link: a bench that is away has not recovered.
    alarms: BTreeMap<Name, Vec<Alarm>>,
    callers: BTreeMap<CallId, oneshot::Sender<Result<Answer, MhsError>>>,
    last_number: u64,
}

impl Inner {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

fn unexpected_answer() -> MhsError {
    MhsError::new(Code::Internal, "a call got the answer of another kind")
}

impl Benches {
    pub fn start(cluster: Arc<Cluster>, log: LogStore, tasks: Tasks) -> Result<Self, StoreError> {
        let endpoint = cluster.endpoint_id.clone();
        let inner = Inner {
            coordinator: Coordinator::new(
                &cluster.name,
                endpoint,
                IdSource::random(),
                log.stops()?,
            ),
            links: BTreeMap::new(),
            alarms: BTreeMap::new(),
            callers: BTreeMap::new(),
            last_number: 0,
        };
        let benches = Self(Arc::new(Shared {
            recorder: Recorder::new(cluster.clone()),
            performer: ActionRunner::new(cluster.clone(), log),
            inner: Mutex::new(inner),
            tasks: tasks.clone(),
            cluster,
        }));
        tasks.spawn(benches.clone().follow_cluster());
        Ok(benches)
    }

    async fn follow_cluster(self) {
        let mut views = self.0.cluster.synced_views();
        let mut peers = self.0.cluster.peers.linked();
        peers.mark_changed();
        loop {
            self.handle(tokio::select! {
                Ok(()) = peers.changed() => Event::PeersChanged(peers.borrow_and_update().clone()),
                Ok(()) = views.changed() => Event::StateChanged,
                else => return,
            });
        }
    }

    fn handle(&self, event: Event) {
        // The context is taken under the lock, so that no event gets an older one than the last.
        let mut inner = self.0.inner.lock();
        let actions = with_context(&self.0.cluster, |cx| inner.coordinator.handle(event, cx));
        for action in actions {
            if let Action::Answer(call, answer) = action {
                // A caller that has hung up needs no answer.
                let _ = inner.callers.remove(&call).map(|it| it.send(answer));
                continue;
            }
            let benches = self.clone();
            let link = action.link().and_then(|id| inner.links.get(id));
            let link = link.map(|linked| linked.link.clone());
            self.0.tasks.spawn(async move {
                if let Some(event) = benches.0.performer.perform(action, link).await {
                    benches.handle(event);
                }
            });
        }
    }

    /// The event is handled at once. Its work goes on even if the answer is never awaited.
    fn ask(
        &self,
        event: impl FnOnce(CallId) -> Event,
    ) -> impl Future<Output = Result<Answer, MhsError>> {
        let (sender, answer) = oneshot::channel();
        let call = {
            let mut inner = self.0.inner.lock();
            let call = CallId(inner.next_number());
            inner.callers.insert(call, sender);
            call
        };
        self.handle(event(call));
        async {
            let answer = self.0.tasks.unless_shut_down(answer).await;
            answer.and_then(Result::ok).unwrap_or_else(|| {
                let message = "this member shut down during the call";
                Err(MhsError::new(Code::Unavailable, message))
            })
        }
    }

    pub async fn welcome(&self, link: BenchLink, hello: Hello) -> Result<Welcome, MhsError> {
        let id = {
            let mut inner = self.0.inner.lock();
            let id = LinkId {
                bench: link.name().clone(),
                serial: inner.next_number(),
            };
            let linked = Linked {
                link: link.clone(),
                chain: hello.genesis.digest(),
            };
            inner.links.insert(id.clone(), linked);
            id
        };
        self.note_clock(&link);
        let answer = self.ask(|call| Event::Hello {
            call,
            link: id.clone(),
            key: PublicKey::from(&link.peer().key),
            hello: Box::new(hello),
        });
        let following = self.clone().follow_link(id.clone(), link.clone());
        self.0.tasks.spawn(following);
        match answer.await? {
            Answer::Welcome(welcome) => Ok(welcome),
            _ => Err(unexpected_answer()),
        }
    }

    async fn follow_link(self, id: LinkId, link: BenchLink) {
        if link.ready().await {
            self.handle(Event::LinkReady(id.clone()));
        }
        let follow_alarms = async {
            loop {
                self.ask_for_alarms(&link).await;
                tokio::time::sleep(ASK_FOR_ALARMS_EVERY).await;
            }
        };
        let follow_clock = async {
            loop {
                tokio::time::sleep(READ_CLOCK_EVERY).await;
                self.note_clock(&link);
            }
        };
        tokio::select! {
            biased;
            _ = link.closed() => {}
            _ = follow_clock => {}
            _ = follow_alarms => {}
        }
        self.handle(Event::LinkClosed(id.clone()));
        self.0.inner.lock().links.remove(&id);
    }

    async fn ask_for_alarms(&self, link: &BenchLink) {
        let now = Instant::now();
        let deadline = now + ASK_FOR_ALARMS_EVERY;
        let answer = link.call(&BenchCall::Alarms, Origin::unasked(now), deadline);
        if let Ok(mut alarms) = answer.await.and_then(Vec::<Alarm>::try_from) {
            alarms.retain(|alarm| alarm.process == *link.name());
            alarms.truncate(MAX_ALARMS);
            (self.0.inner.lock().alarms).insert(link.name().clone(), alarms);
        }
    }

    /// Those of the benches that have not been retired.
    pub fn alarms(&self) -> Vec<Alarm> {
        let state = self.0.cluster.state();
        let mut inner = self.0.inner.lock();
        (inner.alarms).retain(|name, _| state.benches.contains_key(name));
        inner.alarms.values().flatten().cloned().collect()
    }

    fn note_clock(&self, link: &BenchLink) {
        let (cluster, key) = (&self.0.cluster, PublicKey::from(&link.peer().key));
        if cluster.state().registered(link.name(), key).is_ok() {
            cluster.note_clock(link.name(), link.host_time());
        }
    }

    /// Acts as if the link had closed. It stays open, so the bench does not dial again.
    #[cfg(test)]
    pub fn forget_link(&self, bench: &Name) {
        let link = self.0.inner.lock().coordinator.link_to(bench).cloned();
        self.handle(Event::LinkClosed(link.unwrap()));
    }

    pub fn link_to(&self, bench: &Name) -> Result<Linked, MhsError> {
        let inner = self.0.inner.lock();
        let id = inner.coordinator.link_to(bench);
        let linked = id.and_then(|id| inner.links.get(id));
        linked.cloned().ok_or_else(|| bench_offline(bench))
    }

    /// Every open link, whether or not it is ready.
    pub fn links(&self) -> Vec<BenchLink> {
        let inner = self.0.inner.lock();
        inner.links.values().map(|it| it.link.clone()).collect()
    }

    /// The benches that this member can pass commands to.
    pub fn ready(&self) -> BTreeSet<Name> {
        let state = self.0.cluster.state();
        self.0.inner.lock().coordinator.ready_benches(&state)
    }

    /// The link, once it has carried all that must precede a command.
    async fn cleared(&self, bench: &Name, deadline: Instant) -> Result<Linked, MhsError> {
        let at_once = {
            let inner = self.0.inner.lock();
            with_context(&self.0.cluster, |cx| {
                inner.coordinator.cleared(bench, cx).cloned()
            })
        };
        let id = match at_once {
            Some(id) => id,
            None => {
                let answer = self.ask(|call| Event::Clear {
                    call,
                    bench: bench.clone(),
                });
                let answer = timeout_at(deadline, answer).await;
                match answer.map_err(|_| bench_offline(bench))?? {
                    Answer::Cleared(id) => id,
                    _ => return Err(unexpected_answer()),
                }
            }
        };
        let linked = self.0.inner.lock().links.get(&id).cloned();
        linked.ok_or_else(|| bench_offline(bench))
    }

    /// A call of this member's own.
    pub async fn call(
        &self,
        bench: &Name,
        call: &BenchCall,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError> {
        let origin = Origin::unasked(Instant::now());
        self.call_for(origin, bench, call, deadline).await
    }

    pub async fn call_for(
        &self,
        origin: Origin,
        bench: &Name,
        call: &BenchCall,
        deadline: Instant,
    ) -> Result<BenchReply, MhsError> {
        // A member that cannot trust its copy cannot clear a link, and must not hold back a switch-off.
        let is_past_clearing =
            despite_damage::serves_call(call) && self.0.cluster.check_copy().is_err();
        let linked = match call.may_actuate() && !call.is_urgent() && !is_past_clearing {
            true => self.cleared(bench, deadline).await?,
            false => self.link_to(bench)?,
        };
        let answer = linked.link.call(call, origin, deadline).await;
        if matches!(call, BenchCall::Recover(_)) {
            // Its operator is about to look at the status.
            self.ask_for_alarms(&linked.link).await;
        }
        answer
    }

    pub async fn stop_facility(
        &self,
        order: StopOrder,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        let deadline = deadline.into_std();
        let answer = self.ask(|call| Event::StopFacility {
            call,
            order,
            deadline,
        });
        match answer.await? {
            Answer::Summary(receipt) => Ok(receipt),
            _ => Err(unexpected_answer()),
        }
    }

    /// For another member, which cannot reach the bench.
    pub async fn relay_stop(
        &self,
        bench: Name,
        order: StopOrder,
    ) -> Result<Vec<DeviceStop>, MhsError> {
        match self
            .ask(|call| Event::RelayStop { call, bench, order })
            .await?
        {
            Answer::Stopped(devices) => Ok(devices),
            _ => Err(unexpected_answer()),
        }
    }

    /// Has the cluster keep a stop of one device, unless its bench has stored it.
    pub async fn keep_unless_stored(
        &self,
        stop: &BenchCall,
        answer: &Result<BenchReply, MhsError>,
    ) {
        if let Some(order) = unstored_stop(stop, answer) {
            let _kept_or_shut_down = self.ask(|call| Event::KeepStop { call, order }).await;
        }
    }

    pub fn hold(&self, bench: &Peer, tail: Tail) {
        let (bench, key) = (bench.name.clone(), PublicKey::from(&bench.key));
        self.handle(Event::Tail { bench, key, tail });
    }

    /// Puts the receipts that benches have sent this member, and not shipped, into the record.
    pub async fn record_tails(&self) -> Result<(), MhsError> {
        if !self.0.inner.lock().coordinator.holds_tails() {
            return Ok(());
        }
        // So that no call waits in the coordinator for as long as there is no quorum.
        self.0.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let recorded = self.ask(|call| Event::RecordTails { call });
        let recorded = timeout(CATCH_UP_WITHIN, recorded).await.map_err(|_| {
            let message = "the benches' last receipts were not recorded in time";
            MhsError::new(Code::Unavailable, message)
        });
        recorded?.map(drop)
    }

    pub async fn take_offer(&self, stop: HeldStop) {
        let recorded = self.0.recorder.find_stop(stop.id(), stop.order.id).await;
        self.handle(Event::Offered {
            stop: Arc::new(stop),
            recorded: recorded.unwrap_or_default(),
        });
    }
}

#[async_trait]
impl BenchLinks for Benches {
    fn ready(&self) -> BTreeSet<Name> {
        Benches::ready(self)
    }

    async fn call(
        &self,
        bench: &Name,
        call: BenchCall,
        within: Duration,
    ) -> Result<BenchReply, MhsError> {
        Benches::call(self, bench, &call, Instant::now() + within).await
    }
}
