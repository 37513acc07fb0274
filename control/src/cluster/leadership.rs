//! Who leads, and handing leadership over so that a planned departure needs no election timeout.

use std::time::Duration;

use fabric_control_core::state::NodeId;
use fabric_schemas::{MhsError, Name};
use openraft::async_runtime::WatchReceiver;

use super::{CATCH_UP_WITHIN, Cluster, no_quorum};
use crate::raft::Vote;

const CATCH_UP_AGAIN_AFTER: Duration = Duration::from_millis(200);
const HAND_OVER_WITHIN: Duration = Duration::from_secs(2);

/// This member's view of who leads.
#[derive(Clone, Copy, PartialEq)]
pub struct Leadership {
    vote: Vote,
    is_own: bool,
}

impl Leadership {
    /// The term in which this member leads, if it does.
    pub fn own_term(&self) -> Option<u64> {
        self.is_own.then_some(self.vote.leader_id.term)
    }
}

impl Cluster {
    /// The member that this one last knew to lead.
    pub fn leader(&self) -> Option<Name> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let name = metrics.membership_config.get_node(&metrics.current_leader?);
        name?.parse().ok()
    }

    pub fn leadership(&self) -> Leadership {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        Leadership {
            vote: metrics.vote,
            is_own: metrics.state.is_leader(),
        }
    }

    /// Waits until the leadership differs from `known`. False if raft ended first.
    pub async fn leadership_changed(&self, known: Leadership) -> bool {
        let mut metrics = self.raft.server_metrics();
        while self.leadership() == known {
            if metrics.changed().await.is_err() {
                return false;
            }
        }
        true
    }

    /// Runs `lead` for each term in which this member leads, once it has caught up, and drops it
    /// when that term ends. It returns when raft does.
    pub async fn whenever_leading<F: Future<Output = ()>>(&self, lead: impl Fn(u64) -> F) {
        loop {
            let leadership = self.leadership();
            let leading = async {
                if let Some(term) = leadership.own_term() {
                    while self.catch_up(CATCH_UP_WITHIN).await.is_err() {
                        tokio::time::sleep(CATCH_UP_AGAIN_AFTER).await;
                    }
                    lead(term).await;
                }
                std::future::pending().await
            };
            tokio::select! {
                raft_runs = self.leadership_changed(leadership) => if !raft_runs { return },
                () = leading => {}
            }
        }
    }

    /// Runs `attempt` on the present leader, and gives it up as soon as that changes.
    pub(super) async fn with_leader<T, F>(
        &self,
        attempt: impl FnOnce(Name) -> F,
    ) -> Result<T, MhsError>
    where
        F: Future<Output = Result<T, MhsError>>,
    {
        let leadership = self.leadership();
        let leader = self.leader().ok_or_else(no_quorum)?;
        tokio::select! {
            biased;
            answer = attempt(leader) => answer,
            _ = self.leadership_changed(leadership) => Err(no_quorum()),
        }
    }

    /// For a member that is shutting down: it stands for no further election, and hands over.
    pub async fn resign(&self) {
        *self.has_resigned.lock() = true;
        self.allow_elections(false);
        self.hand_over().await;
    }

    /// Sets whether this member stands for election. One that has resigned never does.
    pub(super) fn allow_elections(&self, may_stand: bool) {
        let has_resigned = self.has_resigned.lock();
        self.raft
            .runtime_config()
            .elect(may_stand && !*has_resigned);
    }

    /// Whether this member led, and another now does. If not, an ordinary election follows its exit.
    pub(super) async fn hand_over(&self) -> bool {
        let Some((id, name)) = self.successor() else {
            return false;
        };
        if self.raft.trigger().transfer_leader(id).await.is_err() {
            return false;
        }
        let wait = self.raft.wait(Some(HAND_OVER_WITHIN));
        let succeeded = wait.metrics(
            |now| now.current_leader.is_some_and(|leader| leader != self.id),
            "another member leads",
        );
        // When a whole facility shuts down, the successor is about to leave too.
        let mut linked = self.peers.linked();
        let successor_left = async { drop(linked.wait_for(|all| !all.contains(&name)).await) };
        let is_handed_over = tokio::select! {
            succeeded = succeeded => succeeded.is_ok(),
            () = successor_left => false,
        };
        if is_handed_over {
            tracing::info!(to = %name, "handed over the leadership");
        }
        is_handed_over
    }

    /// Of the linked voters that stay, the one with most of the log, and then the one that answered
    /// last. One that has an alarm is the last choice.
    /// None unless this member leads.
    fn successor(&self) -> Option<(NodeId, Name)> {
        let metrics = self.metrics();
        let matched = metrics.replication.as_ref()?;
        let answered = metrics.heartbeat.as_ref()?;
        let voters = metrics.membership_config.membership().get_joint_config();
        let roster = self.state().roster;
        let alarms = [self.divergence_alarms(), self.damage_alarms()].concat();
        let members = roster.members.iter();
        members
            .map(|(name, key)| (key.node_id(), name.clone()))
            .filter(|(id, name)| *id != self.id && self.is_online(name))
            .filter(|(id, _)| voters.iter().all(|config| config.contains(id)))
            .max_by_key(|(id, name)| {
                let has_alarm = alarms.iter().any(|alarm| alarm.process == *name);
                let answered_at = answered.get(id).and_then(|at| at.as_deref());
                (!has_alarm, matched.get(id), answered_at)
            })
    }
}
