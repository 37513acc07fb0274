//! One member's use of the modelled log: writes, catching up, and its authority lease.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fabric_control_core::Context;
use fabric_control_core::acts::ClusterAct;
use fabric_control_core::coordinator::Recorded;
use fabric_control_core::state::{Change, Outcome, Proposal, State};
use fabric_schemas::chain::Link;
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, MhsError, ReceiptId, StopId, Timestamp};
use futures::future::join_all;
use serde_json::Value;

use super::executor::Process;
use super::log::{Log, Replica};
use super::network::{Connection, Lane};
use super::world::World;
use crate::facility::Host;

const AUTHORITY_LEASE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// For one attempt at the leader, or for another member to apply an entry.
const ASK_WITHIN: Duration = Duration::from_secs(2);
const WRITE_WITHIN: Duration = Duration::from_secs(8);
const COMMIT_LATENCY: Duration = Duration::from_millis(4);

pub fn no_quorum() -> MhsError {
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

    pub fn replica(&self) -> &Replica {
        self.log.replica(self.host)
    }

    pub fn state(&self) -> State {
        self.replica().state()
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

    pub fn receipt(&self, by: &Principal, class: &'static str, input: Value) -> Receipt {
        self.receipt_of(ClusterAct::of(class, input), by)
    }

    pub fn receipt_of(&self, act: ClusterAct, by: &Principal) -> Receipt {
        let (endpoint, ids) = (&self.world.endpoint, &mut self.world.id_source());
        act.receipt(endpoint, &self.state(), by.clone(), self.time(), ids)
    }

    /// Applies a change everywhere, and records it if it changed anything.
    pub async fn enact(&self, change: Change, receipt: &Receipt) -> Result<Outcome, MhsError> {
        self.write_everywhere(&Proposal::recorded(change, receipt))
            .await
    }

    /// The place of one of the cluster's own receipts, if this member has applied it.
    pub fn link_of(&self, id: ReceiptId) -> Option<Link> {
        let record = self.replica().record();
        let run = record
            .iter()
            .rfind(|run| run.bench.is_none() && run.receipts[0].0 == id)?;
        Some(Link {
            seq: run.end.seq,
            prev_digest: run.after.digest,
            digest: run.end.digest,
        })
    }

    pub fn has_stop(&self, stop: StopId) -> bool {
        let record = self.replica().record();
        record.iter().rev().any(|run| run.stop_id == Some(stop))
    }

    pub fn find_stop(&self, receipt: ReceiptId, stop: StopId) -> Recorded {
        Recorded {
            has_stop: self.has_stop(stop),
            link: self.link_of(receipt),
        }
    }
}
