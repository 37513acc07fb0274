//! What the handlers need of the member that runs them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use fabric_access::quota::{AuditEvent, Limit};
use fabric_control_core::state::{Outcome, Proposal, Run, State};
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::BenchReply;
use fabric_schemas::ids::{Generated, IdSource};
use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, EndpointId, MhsError, Name, ReceiptId, StopId, Timestamp};

#[derive(Clone)]
pub struct Runtime {
    pub cluster: Arc<dyn Replica>,
    pub benches: Arc<dyn BenchLinks>,
    pub notices: Arc<dyn NoticeLog>,
}

/// One member's copy of what raft agrees on, and its way to change that.
#[async_trait]
pub trait Replica: Send + Sync {
    fn name(&self) -> Name;

    fn endpoint_id(&self) -> &EndpointId;

    /// It may be behind the leader's.
    fn state(&self) -> State;

    /// The time that sessions, leases and permits expire by.
    fn now(&self) -> Timestamp;

    /// The time that receipts carry.
    fn wall(&self) -> Timestamp;

    fn id_source(&self) -> IdSource;

    /// Returns once the copy holds everything that was committed before the call.
    async fn catch_up(&self) -> Result<(), MhsError>;

    /// Returns once the copy meets `condition`, or at `deadline`.
    async fn until(
        &self,
        deadline: Instant,
        condition: &(dyn for<'a> Fn(&'a State) -> bool + Sync),
    );

    /// Returns once the proposal is committed, and this member has had time to apply it.
    async fn write(&self, proposal: &Proposal) -> Result<Outcome, MhsError>;

    /// As [`Self::write`], for every member in touch.
    async fn write_everywhere(&self, proposal: &Proposal) -> Result<Outcome, MhsError>;

    /// Runs work that may take seconds where it holds up no other call.
    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>);

    /// The run of the record that holds a receipt, and the receipt's place in it.
    async fn find_receipt(&self, id: ReceiptId) -> Result<Option<(Run, usize)>, MhsError>;

    /// The `seq` of the cluster's own receipt that names the stop.
    async fn seq_of_stop(&self, stop: StopId) -> Result<Option<u64>, MhsError>;
}

impl dyn Replica {
    pub fn new_id<T: Generated>(&self) -> T {
        self.id_source().next(self.wall())
    }

    /// The result of [`Replica::spawn_blocking`].
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, MhsError> {
        let (tell, result) = futures::channel::oneshot::channel();
        self.spawn_blocking(Box::new(move || drop(tell.send(work()))));
        let abandoned = |_| MhsError::new(Code::Internal, "the member gave up a computation");
        result.await.map_err(abandoned)
    }

    /// Looks in this member's copy, and on a miss once more after catching up.
    pub async fn look_up<T>(
        &self,
        find: impl Fn(&State) -> Option<T>,
    ) -> Result<Option<T>, MhsError> {
        if let Some(found) = find(&self.state()) {
            return Ok(Some(found));
        }
        self.catch_up().await?;
        Ok(find(&self.state()))
    }
}

/// A member's links to the benches.
#[async_trait]
pub trait BenchLinks: Send + Sync {
    /// The benches that it can pass commands to.
    fn ready(&self) -> BTreeSet<Name>;

    /// A call of the member's own, which no caller's token goes with.
    async fn call(
        &self,
        bench: &Name,
        call: BenchCall,
        within: Duration,
    ) -> Result<BenchReply, MhsError>;
}

/// Takes refusals and alerts for the record.
#[async_trait]
pub trait NoticeLog: Send + Sync {
    /// It does not wait.
    fn note(&self, by: &Principal, notice: AuditEvent);

    /// Waits, briefly, until what was noted would survive a crash.
    async fn stored(&self);
}

impl dyn NoticeLog {
    /// Notes an alert if `count` is past the principal's soft limit.
    pub fn check_soft_limit(&self, state: &State, by: &Principal, limit: Limit, count: usize) {
        let soft = state.access.quota(&by.id).threshold(limit).soft;
        if count > soft as usize {
            self.note(by, AuditEvent::Alert { limit, soft });
        }
    }
}
