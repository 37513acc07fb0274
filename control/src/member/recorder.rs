//! This member's cluster, as the core's machines and the handlers see it.

use async_trait::async_trait;
use fabric_control_core::Context;
use fabric_control_core::state::{Outcome, Proposal, Run, State};
pub use fabric_control_methods::recorder::{Recorder, unexpected_outcome};
use fabric_control_methods::runtime::Replica;
use fabric_schemas::ids::IdSource;
use fabric_schemas::{EndpointId, MhsError, Name, ReceiptId, StopId, Timestamp};
use tokio::time::Instant;

use crate::cluster::{CATCH_UP_WITHIN, Cluster};

/// Runs `decide` with the member's present state and clocks.
pub fn with_context<T>(cluster: &Cluster, decide: impl FnOnce(Context) -> T) -> T {
    // Before the state, which is then at least as new as the authority says.
    let has_authority = cluster.authority().is_ok();
    decide(Context {
        state: &cluster.state(),
        now: Instant::now().into_std(),
        wall: cluster.wall(),
        leader_time: cluster.now(),
        has_authority,
    })
}

#[async_trait]
impl Replica for Cluster {
    fn name(&self) -> Name {
        self.name.clone()
    }

    fn endpoint_id(&self) -> &EndpointId {
        &self.endpoint_id
    }

    fn state(&self) -> State {
        Cluster::state(self)
    }

    fn now(&self) -> Timestamp {
        Cluster::now(self)
    }

    fn wall(&self) -> Timestamp {
        Cluster::wall(self)
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(work);
    }

    fn id_source(&self) -> IdSource {
        IdSource::random()
    }

    async fn catch_up(&self) -> Result<(), MhsError> {
        Cluster::catch_up(self, CATCH_UP_WITHIN).await
    }

    async fn until(
        &self,
        deadline: std::time::Instant,
        condition: &(dyn for<'a> Fn(&'a State) -> bool + Sync),
    ) {
        Cluster::until(self, deadline.into(), |view| condition(&view.state)).await;
    }

    async fn write(&self, proposal: &Proposal) -> Result<Outcome, MhsError> {
        Cluster::write(self, proposal).await
    }

    async fn write_everywhere(&self, proposal: &Proposal) -> Result<Outcome, MhsError> {
        Cluster::write_everywhere(self, proposal).await
    }

    async fn find_receipt(&self, id: ReceiptId) -> Result<Option<(Run, usize)>, MhsError> {
        self.with_record(move |record| record.find(id)).await
    }

    async fn seq_of_stop(&self, stop: StopId) -> Result<Option<u64>, MhsError> {
        self.with_record(move |record| record.seq_of_stop(stop))
            .await
    }
}
