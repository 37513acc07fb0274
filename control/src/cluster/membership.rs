//! Brings raft's membership into line with the roster, one step at a time.
//!
//! The next step follows from the present state alone, so any leader resumes where another died.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fabric_control_core::acts::{self, ClusterAct};
use fabric_control_core::state::{Change, NodeId, Proposal, Roster};
use fabric_proto::Role;
use fabric_schemas::ids::IdSource;
use openraft::ChangeMembers;
use tokio::time::{sleep, timeout};

use super::Cluster;
use crate::raft::Membership;

const CHECK_EVERY: Duration = Duration::from_millis(100);
const STEP_WITHIN: Duration = Duration::from_secs(10);
/// A learner may vote once it lacks no more than this many entries.
const MAX_LEARNER_LAG: u64 = 64;

#[derive(Debug, PartialEq)]
enum Step {
    Change(ChangeMembers<NodeId, String>),
    NoteVoters(BTreeSet<NodeId>),
    HandOver,
}

fn next_step(
    leader: NodeId,
    roster: &Roster,
    membership: &Membership,
    is_close_behind: impl Fn(NodeId) -> bool,
) -> Option<Step> {
    let wanted = roster.members.iter();
    let wanted: BTreeMap<_, _> = wanted.map(|(name, key)| (key.node_id(), name)).collect();
    let voters: BTreeSet<_> = membership.voter_ids().collect();
    let nodes = membership.nodes().map(|(id, _)| *id);
    let leaving: BTreeSet<_> = nodes.filter(|id| roster.replaced.contains(id)).collect();
    let mut absent = wanted
        .iter()
        .filter(|(id, _)| membership.get_node(id).is_none());
    let mut learners = membership.non_write_voter_ids();

    let change = if let [_, goal] = membership.get_joint_config().as_slice() {
        ChangeMembers::ReplaceAllVoters(goal.clone())
    } else if voters != roster.noted_voters {
        return Some(Step::NoteVoters(voters));
    } else if leaving.contains(&leader) {
        // Its successor removes it. Followers stop listening to a member as soon as they receive
        // the entry that removes it, so it could not hand over afterwards.
        return Some(Step::HandOver);
    } else if !leaving.is_disjoint(&voters) {
        // All go in one change. A removal is allowed because those who stay have a quorum. If a
        // live member left before a dead one, the voters in between could lack it for good.
        ChangeMembers::RemoveVoters(&leaving & &voters)
    } else if !leaving.is_empty() {
        ChangeMembers::RemoveNodes(leaving)
    } else if let Some((id, name)) = absent.next() {
        ChangeMembers::AddNodes([(*id, name.to_string())].into())
    } else {
        ChangeMembers::AddVoterIds([learners.find(|id| is_close_behind(*id))?].into())
    };
    Some(Step::Change(change))
}

impl Cluster {
    pub async fn reconcile_membership(&self) {
        loop {
            let is_leader = self.leadership().own_term().is_some();
            let stepped = is_leader
                && self.authority().is_ok()
                && timeout(STEP_WITHIN, self.take_step()).await == Ok(true);
            if !stepped {
                sleep(CHECK_EVERY).await;
            }
        }
    }

    async fn take_step(&self) -> bool {
        let (metrics, state) = (self.metrics(), self.state());
        let membership = metrics.membership_config.membership();
        if *metrics.membership_config.log_id() > metrics.last_applied {
            return false;
        }
        let linked = self.peers.linked().borrow().clone();
        let is_close_behind = |id| {
            // A voter that is away from the start could cost a small cluster its quorum.
            let name = membership.get_node(&id);
            let is_online = name.is_some_and(|name| linked.contains(name.as_str()));
            let matched = metrics.replication.as_ref().and_then(|all| *all.get(&id)?);
            is_online
                && matched
                    .is_some_and(|at| Some(at.index + MAX_LEARNER_LAG) >= metrics.last_log_index)
        };
        match next_step(self.id, &state.roster, membership, is_close_behind) {
            None => false,
            Some(Step::HandOver) => self.hand_over().await,
            Some(Step::Change(change)) => self.raft.change_membership(change, false).await.is_ok(),
            Some(Step::NoteVoters(ids)) => {
                let names = ids.iter().filter_map(|id| membership.get_node(id));
                let mut voters: Vec<&str> = names.map(String::as_str).collect();
                voters.sort_unstable();
                tracing::info!(?voters, "the cluster's voters have changed");
                let by = acts::process(Role::Control, &self.name);
                let act = ClusterAct::VotersChanged { voters };
                let receipt = act.receipt(
                    &self.endpoint_id,
                    &state,
                    by,
                    self.wall(),
                    &mut IdSource::random(),
                );
                let proposal = Proposal::recorded(Change::NoteVoters(ids), &receipt);
                self.write(&proposal).await.is_ok()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fabric_control_core::fixtures::{key, name};

    fn roster(members: &[(&str, u8)], voters: &[u8]) -> Roster {
        let mut roster = Roster::default();
        let members = members.iter();
        roster.members = members
            .map(|(text, seed)| (name(text), key(*seed)))
            .collect();
        roster.noted_voters = ids(voters);
        roster
    }

    fn ids(seeds: &[u8]) -> BTreeSet<NodeId> {
        seeds.iter().map(|seed| key(*seed).node_id()).collect()
    }

    fn id(seed: u8) -> NodeId {
        key(seed).node_id()
    }

    #[test]
    fn a_learner_votes_only_once_it_is_close_behind() {
        let roster = roster(&[("c1", 1), ("c2", 2)], &[1]);
        let membership = Membership::new_with_defaults(vec![ids(&[1])], ids(&[1, 2]));
        assert_eq!(next_step(id(1), &roster, &membership, |_| false), None);
        let promotion = Step::Change(ChangeMembers::AddVoterIds(ids(&[2])));
        assert_eq!(
            next_step(id(1), &roster, &membership, |_| true),
            Some(promotion)
        );
    }

    #[test]
    fn members_that_were_removed_in_quick_succession_leave_together_under_a_leader_that_stays() {
        let mut roster = roster(&[("c2", 2)], &[1, 2, 3]);
        roster.replaced = ids(&[1, 3]);
        let membership = Membership::new_with_defaults(vec![ids(&[1, 2, 3])], []);
        let removal = Step::Change(ChangeMembers::RemoveVoters(ids(&[1, 3])));
        assert_eq!(
            next_step(id(2), &roster, &membership, |_| true),
            Some(removal)
        );
        let at_a_leaver = next_step(id(1), &roster, &membership, |_| true);
        assert_eq!(at_a_leaver, Some(Step::HandOver));
    }

    #[test]
    fn a_new_leader_finishes_a_change_that_was_left_halfway() {
        let roster = roster(&[("c1", 1), ("c2", 2)], &[1]);
        let joint = Membership::new_with_defaults(vec![ids(&[1]), ids(&[1, 2])], []);
        let finish = Step::Change(ChangeMembers::ReplaceAllVoters(ids(&[1, 2])));
        assert_eq!(next_step(id(1), &roster, &joint, |_| false), Some(finish));
    }
}
