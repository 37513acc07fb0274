//! Writes: any member takes one, the leader orders it, and an election only delays it.

use std::time::Duration;

use bytes::Bytes;
use fabric_control_core::state::{Outcome, Proposal};
use fabric_schemas::{Code, MhsError};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{Cluster, backoff, no_quorum};
use crate::peer::{self, Committed, Request};
use crate::raft::{StampedProposal, encode_proposal};

pub(super) const MAX_OPEN_WRITES: usize = 2048;
/// Long enough for several elections.
const WRITE_WITHIN: Duration = Duration::from_secs(8);
/// A member that takes longer to apply an entry does not count as in touch.
const APPLY_WITHIN: Duration = Duration::from_secs(2);

impl Committed {
    fn into_result(self) -> Result<Outcome, MhsError> {
        match self.outcome {
            Outcome::Refused(refusal) => Err(refusal),
            outcome => Ok(outcome),
        }
    }
}

impl Cluster {
    /// Returns once the proposal is committed and this member has had time to apply it.
    pub async fn write(&self, proposal: &Proposal) -> Result<Outcome, MhsError> {
        let committed = self.commit(proposal).await?;
        self.await_applied(committed.index).await;
        committed.into_result()
    }

    /// Returns once every member in touch has applied the proposal, so that the caller can go on
    /// at any of them. For the others the authority lease bounds the delay.
    pub async fn write_everywhere(&self, proposal: &Proposal) -> Result<Outcome, MhsError> {
        let committed = self.commit(proposal).await?;
        let request = Request::AwaitApplied(committed.index);
        let linked = self.peers.linked().borrow().clone();
        let others = linked
            .iter()
            .map(|member| peer::ask::<()>(&self.peers, member, &request, APPLY_WITHIN));
        tokio::join!(self.await_applied(committed.index), join_all(others));
        committed.into_result()
    }

    pub async fn await_applied(&self, index: u64) {
        let deadline = Instant::now() + APPLY_WITHIN;
        self.until(deadline, |view| view.applied >= index).await;
    }

    /// An attempt that was given up may still commit. The request id makes the next one harmless.
    async fn commit(&self, proposal: &Proposal) -> Result<Committed, MhsError> {
        let _slot = self.write_slots.try_acquire().map_err(|_| {
            let message = format!("this member already has {MAX_OPEN_WRITES} writes under way");
            MhsError::new(Code::Overloaded, message)
        })?;
        let entry = encode_proposal(proposal)?;
        let attempts = async {
            let mut backoff = backoff();
            loop {
                let attempt = self.with_leader(async |leader| {
                    if leader == self.name {
                        return self.propose(entry.clone()).await;
                    }
                    let request = Request::Propose(entry.clone());
                    peer::ask(&self.peers, &leader, &request, WRITE_WITHIN).await
                });
                match attempt.await {
                    Err(error) if error.retryable => sleep(backoff.next_delay()).await,
                    answer => return answer,
                }
            }
        };
        let answer = timeout(WRITE_WITHIN, attempts).await;
        answer.unwrap_or_else(|_| Err(no_quorum()))
    }

    /// The leader's side of a write.
    pub async fn propose(&self, encoded: Bytes) -> Result<Committed, MhsError> {
        let (leader_time, _) = self.lead_time().await;
        let proposal = StampedProposal {
            leader_time,
            encoded,
        };
        let written = self.raft.client_write(proposal).await;
        let written = written.map_err(|_| no_quorum())?;
        Ok(Committed {
            index: written.log_id.index,
            outcome: written.data,
        })
    }
}
