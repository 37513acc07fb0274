//! One member's use of the modelled log: writes, catching up, and its authority lease.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use fabric_control_core::Context;
use fabric_control_core::state::{Outcome, Proposal, Run, State};
use fabric_control_methods::runtime::Replica;
use fabric_schemas::ids::IdSource;
use fabric_schemas::{Code, EndpointId, MhsError, Name, ReceiptId, StopId, Timestamp};
use futures::future::join_all;
use send_wrapper::SendWrapper;

use super::executor::Process;
use super::log::Log;
use super::network::{Connection, Lane};
use super::store::Store;
use super::world::World;
use crate::facility::Host;

const AUTHORITY_LEASE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_millis(100);
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// For one attempt at the leader, or for another member to apply an entry.
const ASK_WITHIN: Duration = Duration::from_secs(2);
const WRITE_WITHIN: Duration = Duration::from_secs(8);
const COMMIT_LATENCY: Duration = Duration::from_millis(4);

fn no_quorum() -> MhsError {
    MhsError::new(Code::Unavailable, "no leader with a majority answers").reason("no_quorum")
}

pub struct Cluster {
    pub world: Rc<World>,
    pub host: Host,
    pub process: Process,
    pub peers: RefCell<BTreeMap<Host, Connection>>,
    /// The term in which this member last knew itself to lead. It may be over.
    pub leads: Cell<Option<u64>>,
    log: Rc<Log>,
    /// When the latest successful catch-up began.
    caught_up: Cell<Option<Instant>>,
    time_ahead: Cell<Duration>,
}

impl Cluster {
    pub fn start(world: &Rc<World>, log: &Rc<Log>, host: Host) -> Rc<Self> {
        log.store(host).reopen();
        let cluster = Rc::new(Self {
            world: world.clone(),
            host,
            process: world.boot(host),
            peers: RefCell::default(),
            leads: Cell::default(),
            log: log.clone(),
            caught_up: Cell::default(),
            time_ahead: Cell::default(),
        });
        let renewing = cluster.clone();
        cluster.process.spawn(async move {
            loop {
                let _tried_again_soon = renewing.catch_up().await;
                renewing.world.sleep(RENEW_EVERY).await;
            }
        });
        cluster
    }

    pub fn store(&self) -> &Store {
        self.log.store(self.host)
    }

    pub fn state(&self) -> State {
        self.store().state()
    }

    /// The leader's time, as far as this member has heard of it.
    pub fn time(&self) -> Timestamp {
        let heard = self.world.true_time().plus(self.time_ahead.get());
        heard.max(self.state().time)
    }

    pub fn authority(&self) -> Result<(), MhsError> {
        let is_fresh = |at| self.world.now() - at < AUTHORITY_LEASE;
        let holds = self.caught_up.get().is_some_and(is_fresh) && self.log.takes_part(self.host);
        holds.then_some(()).ok_or_else(no_quorum)
    }

    pub fn with_context<T>(&self, decide: impl FnOnce(Context) -> T) -> T {
        decide(Context {
            state: &self.state(),
            now: self.world.now(),
            wall: self.time(),
            leader_time: self.time(),
            has_authority: self.authority().is_ok(),
        })
    }

    /// Has `member`, which may be this one, do `work`.
    pub async fn ask<T: 'static>(
        &self,
        member: Host,
        lane: Lane,
        deadline: Instant,
        work: impl Future<Output = Result<T, MhsError>> + 'static,
    ) -> Result<T, MhsError> {
        if member == self.host {
            return work.await;
        }
        let connection = self.peers.borrow().get(&member).cloned();
        let connection = connection.ok_or_else(no_quorum)?;
        let answer = connection.call(self.host, lane, deadline, work).await;
        answer.map_err(|_| no_quorum())?
    }

    /// Applies everything that was committed before the call.
    pub async fn catch_up(&self) -> Result<(), MhsError> {
        let (asked, (leader, term)) = (self.world.now(), self.log.leader());
        let log = self.log.clone();
        let confirm = async move { Ok((log.confirm(leader).ok_or_else(no_quorum)?, log.len())) };
        let (ahead, count) = self
            .ask(leader, Lane::Calls, asked + ASK_WITHIN, confirm)
            .await?;
        self.log
            .takes_part(self.host)
            .then_some(())
            .ok_or_else(no_quorum)?;
        self.log.apply(self.host, count);
        self.time_ahead.update(|known| known.max(ahead));
        self.caught_up.update(|known| known.max(Some(asked)));
        self.leads.set((leader == self.host).then_some(term));
        Ok(())
    }

    /// Returns once this member has applied it. The others hear of it a moment later.
    pub async fn write(self: &Rc<Self>, proposal: &Proposal) -> Result<Outcome, MhsError> {
        let (count, outcome) = self.commit(proposal).await?;
        let cluster = self.clone();
        self.process
            .spawn(async move { cluster.replicate(count).await });
        outcome
    }

    /// Returns once every member in touch has applied it.
    pub async fn write_everywhere(&self, proposal: &Proposal) -> Result<Outcome, MhsError> {
        let (count, outcome) = self.commit(proposal).await?;
        self.replicate(count).await;
        outcome
    }

    /// Sends the proposal until an answer comes, so the log may get it more than once.
    async fn commit(
        &self,
        proposal: &Proposal,
    ) -> Result<(usize, Result<Outcome, MhsError>), MhsError> {
        let give_up = self.world.now() + WRITE_WITHIN;
        while self.world.now() < give_up && self.log.takes_part(self.host) {
            let (leader, _) = self.log.leader();
            let (world, log, proposal) = (self.world.clone(), self.log.clone(), proposal.clone());
            let append = async move {
                world.sleep(world.latency(COMMIT_LATENCY)).await;
                log.confirm(leader).ok_or_else(no_quorum)?;
                let outcome = log.append(leader, proposal);
                let count = log.len();
                world.sleep(world.latency(COMMIT_LATENCY)).await;
                Ok((count, outcome))
            };
            let deadline = self.world.now() + ASK_WITHIN;
            if let Ok((count, outcome)) = self.ask(leader, Lane::Calls, deadline, append).await {
                self.log.apply(self.host, count);
                return Ok(match outcome {
                    Outcome::Refused(refusal) => (count, Err(refusal)),
                    outcome => (count, Ok(outcome)),
                });
            }
            self.world.sleep(RETRY_AFTER).await;
        }
        Err(no_quorum())
    }

    async fn replicate(&self, count: usize) {
        let deadline = self.world.now() + ASK_WITHIN;
        let tell = |member| {
            let log = self.log.clone();
            let apply = async move { Ok(log.takes_part(member).then(|| log.apply(member, count))) };
            self.ask(member, Lane::Calls, deadline, apply)
        };
        join_all(self.world.size.members().into_iter().map(tell)).await;
    }

    /// Whether this member's copy came to meet `condition` by `deadline`.
    pub async fn until(&self, deadline: Instant, condition: impl Fn(&State) -> bool) -> bool {
        let met = async {
            while !condition(&self.state()) {
                self.world.sleep(LOOK_EVERY).await;
            }
        };
        self.world.timeout_at(deadline, met).await.is_some()
    }

    pub fn shared(self: &Rc<Self>) -> Arc<dyn Replica> {
        Arc::new(Shared(SendWrapper::new(self.clone())))
    }
}

/// The cluster as the real handlers see it. [`super::runtime`] says why it is wrapped.
struct Shared(SendWrapper<Rc<Cluster>>);

#[async_trait]
impl Replica for Shared {
    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }

    fn name(&self) -> Name {
        self.0.host.name()
    }

    fn endpoint_id(&self) -> &EndpointId {
        &self.0.world.endpoint
    }

    fn state(&self) -> State {
        self.0.state()
    }

    fn now(&self) -> Timestamp {
        self.0.time()
    }

    fn wall(&self) -> Timestamp {
        self.0.time()
    }

    fn id_source(&self) -> IdSource {
        self.0.world.id_source()
    }

    async fn catch_up(&self) -> Result<(), MhsError> {
        SendWrapper::new(async { self.0.catch_up().await }).await
    }

    async fn until(
        &self,
        deadline: Instant,
        condition: &(dyn for<'a> Fn(&'a State) -> bool + Sync),
    ) {
        SendWrapper::new(async { self.0.until(deadline, condition).await }).await;
    }

    async fn write(&self, proposal: &Proposal) -> Result<Outcome, MhsError> {
        SendWrapper::new(async { self.0.write(proposal).await }).await
    }

    async fn write_everywhere(&self, proposal: &Proposal) -> Result<Outcome, MhsError> {
        SendWrapper::new(async { self.0.write_everywhere(proposal).await }).await
    }

    async fn find_receipt(&self, id: ReceiptId) -> Result<Option<(Run, usize)>, MhsError> {
        let find = |run: &Run| {
            let place = run.receipts.iter().position(|(held, _)| *held == id)?;
            Some((run.clone(), place))
        };
        Ok(self.0.store().record().iter().rev().find_map(find))
    }

    async fn seq_of_stop(&self, stop: StopId) -> Result<Option<u64>, MhsError> {
        let record = self.0.store().record();
        let run = record.iter().rfind(|run| run.stop_id == Some(stop));
        Ok(run.map(|run| run.end.seq))
    }
}
