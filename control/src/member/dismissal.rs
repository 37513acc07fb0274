//! How a member learns that it no longer belongs to the facility.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_control_core::state::{DISMISSED, NodeId};
use fabric_schemas::{Code, MhsError, Name};
use fabric_trust::Identity;
use futures::future::join_all;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::peer::{self, Request};

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// A removed member is still answered until raft has dropped it, because it may be the leader.
pub fn check_not_dismissed(cluster: &Cluster, name: &Name, id: NodeId) -> Result<(), MhsError> {
    let roster = cluster.state().roster;
    if !roster.replaced.contains(&id) {
        return Ok(());
    }
    let in_raft = cluster
        .metrics()
        .membership_config
        .membership()
        .get_node(&id)
        .is_some();
    let message = match roster.members.contains_key(name) {
        true => format!("another process has since joined as {name}"),
        false if in_raft => return Ok(()),
        false => format!("an operator has removed {name}"),
    };
    Err(MhsError::new(Code::Forbidden, message).reason(DISMISSED))
}

/// Waits until this member is known to have lost its place, and says how.
/// A member that has asked for a new key expects to be refused under its old one.
pub async fn await_dismissal(
    cluster: &Cluster,
    identity: &Identity,
    has_new_key: impl Fn() -> bool,
) -> String {
    let removed = async {
        loop {
            sleep(CHECK_EVERY).await;
            if cluster.authority().is_ok() && !cluster.state().roster.replaced.contains(&cluster.id)
            {
                continue;
            }
            let others = cluster.peers.linked().borrow().clone();
            let ask = |other| {
                peer::ask::<BTreeSet<Name>>(&cluster.peers, other, &Request::Benches, CHECK_EVERY)
            };
            let mut refusals = join_all(others.iter().map(ask))
                .await
                .into_iter()
                .filter_map(Result::err);
            if let Some(refusal) = refusals.find(|refusal| refusal.has_reason(DISMISSED))
                && !has_new_key()
            {
                return refusal.message.clone();
            }
        }
    };
    tokio::select! {
        why = removed => why,
        at = identity.await_own_revocation() => {
            format!(
                "at {at} its issuing key was replaced without this member, or it was restored from \
                 a backup. If this member's record is newer than such a backup, save it with `labfabric backup --config`"
            )
        }
    }
}
