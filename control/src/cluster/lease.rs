//! Catching up with the leader, and the authority that doing so confers.
//!
//! To catch up, a member asks the leader, which has a quorum acknowledge it and names the end of
//! its log; the member then applies up to there. Its lease counts from the moment that it *asked*,
//! on its own monotonic clock, so no delay in a socket or a paused process can stretch it.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_control_core::state::NodeId;
use fabric_schemas::{Code, MhsError, Name, Timestamp};
use futures::stream::{FuturesUnordered, StreamExt};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse};
use openraft::{LogIdOptionExt, ServerState};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{Cluster, RETRY_AFTER, no_quorum};
use crate::peer::{self, Request};
use crate::raft::{RaftCall, Vote};

pub const AUTHORITY_LEASE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_millis(500);
const ROUND_WITHIN: Duration = Duration::from_secs(3);

/// The leader's word that it still leads.
#[derive(Serialize, Deserialize)]
pub struct Confirmed {
    /// Everything committed so far is at or before this index.
    index: u64,
    leader_time: Timestamp,
}

impl Cluster {
    pub fn authority(&self) -> Result<(), MhsError> {
        if self.caught_up_within(AUTHORITY_LEASE) {
            return Ok(());
        }
        self.running()?;
        Err(no_quorum())
    }

    pub(super) fn caught_up_within(&self, age: Duration) -> bool {
        self.caught_up.borrow().is_some_and(|at| at.elapsed() < age)
    }

    /// Waits until this member's copy holds everything that was committed before the call.
    /// Callers share one round with the leader, however many they are.
    pub async fn catch_up(&self, within: Duration) -> Result<(), MhsError> {
        let (asked, mut caught_up) = (Instant::now(), self.caught_up.subscribe());
        self.catch_up_wanted.notify_one();
        let waited = timeout(within, caught_up.wait_for(|at| *at >= Some(asked))).await;
        waited.map(drop).map_err(|_| no_quorum())
    }

    /// Renews the lease for as long as raft runs. If a failed disk ends raft, the process stays
    /// up without authority, because it can still stop instruments.
    pub async fn keep_lease(&self) {
        let mut had_authority = false;
        let failure = loop {
            if let Err(failure) = self.running() {
                break failure;
            }
            let asked = Instant::now();
            if self.round(asked + ROUND_WITHIN).await.is_ok() {
                self.caught_up.send_replace(Some(asked));
                let _ = timeout(RENEW_EVERY, self.catch_up_wanted.notified()).await;
            } else {
                sleep(RETRY_AFTER).await;
            }
            match (had_authority, self.authority().is_ok()) {
                (false, true) => tracing::info!("in touch with a quorum; taking commands"),
                (true, false) => tracing::warn!("no quorum; serving only reads and stops"),
                _ => continue,
            }
            had_authority = !had_authority;
        };
        // It still answers the others, so they take it to be in touch, yet it applies nothing.
        self.caught_up.send_replace(None);
        tracing::error!("{}", failure.message);
    }

    async fn round(&self, deadline: Instant) -> Result<(), MhsError> {
        let asking = self.with_leader(async |leader| {
            if leader == self.name {
                return self.confirm().await;
            }
            peer::ask(&self.peers, &leader, &Request::Confirm, ROUND_WITHIN).await
        });
        let Confirmed { index, leader_time } = asking.await?;
        self.observe(leader_time);
        let applied = self.until(deadline, |view| view.applied >= index).await;
        applied.then_some(()).ok_or_else(no_quorum)
    }

    /// The leader's side of a catch-up.
    pub async fn confirm(&self) -> Result<Confirmed, MhsError> {
        let acknowledged = timeout(ROUND_WITHIN, self.acknowledged_commit()).await;
        let Ok(Some(committed)) = acknowledged else {
            return Err(no_quorum());
        };
        // A leader that restarts within its term has forgotten how much of its log is committed.
        let last = self.raft.metrics().borrow().last_log_index;
        Ok(Confirmed {
            index: committed.max(last.unwrap_or_default()),
            leader_time: self.lead_time(),
        })
    }

    /// The commit index, once a quorum has shown that this member still led when it was read.
    ///
    /// openraft's own check gives each voter one heartbeat interval, so over slow links or on a busy
    /// host it never passes, and every member would lose its authority under a working leader.
    async fn acknowledged_commit(&self) -> Option<u64> {
        let read = self.raft.with_raft_state(|state| {
            let membership = state.membership_state.effective().membership().clone();
            let leads = state.server_state == ServerState::Leader;
            leads.then(|| (*state.vote_ref(), state.committed, membership))
        });
        let (vote, committed, membership) = read.await.ok()??;
        let others = membership.voter_ids().filter(|id| *id != self.id);
        let mut answers: FuturesUnordered<_> = others
            .filter_map(|id| Some((id, membership.get_node(&id)?.parse().ok()?)))
            .map(|(id, name)| self.follows(id, name, vote))
            .collect();
        let mut followers = BTreeSet::from([self.id]);
        // While the voters change, it takes a majority of the old ones and of the new.
        for voters in membership.get_joint_config() {
            while voters.intersection(&followers).count() * 2 <= voters.len() {
                followers.extend(answers.next().await?);
            }
        }
        Some(committed.index().unwrap_or_default())
    }

    /// Sends a heartbeat that touches no log. The answer is `id` if that member accepts `vote`.
    async fn follows(&self, id: NodeId, name: Name, vote: Vote) -> Option<NodeId> {
        let call = RaftCall::Append(AppendEntriesRequest {
            vote,
            prev_log_id: None,
            entries: Vec::new(),
            leader_commit: None,
        });
        let request = Request::Raft { to: id, call };
        let answer = peer::ask(&self.peers, &name, &request, ROUND_WITHIN).await;
        matches!(answer, Ok(AppendEntriesResponse::<NodeId>::Success)).then_some(id)
    }

    fn running(&self) -> Result<(), MhsError> {
        let running = self.raft.metrics().borrow().running_state.clone();
        running.map_err(|cause| {
            let message = format!("this member has left the cluster until it restarts: {cause}");
            let error = MhsError::new(Code::Unavailable, message).reason("raft_ended");
            error.remedy("Use another member. Check this one's disk, and restart it.")
        })
    }
}
