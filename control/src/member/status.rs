//! `x-fabric.status`: who is in the cluster, and who is online.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_access::{Caller, rights};
use fabric_control_core::state::Feature;
use fabric_facade::methods::{BenchStatus, ClusterStatus, ForkStatus, MemberStatus};
use fabric_schemas::Name;
use futures::future::join_all;

use super::benches::Benches;
use crate::cluster::Cluster;
use crate::peer::{self, Request};

/// How long `x-fabric.status` waits for another member's list of benches.
const ASK_MEMBER_WITHIN: Duration = Duration::from_millis(500);

/// Those that any member is linked to.
pub async fn online_benches(cluster: &Cluster, benches: &Benches) -> BTreeSet<Name> {
    let members = cluster.peers.linked().borrow().clone();
    let mut online = benches.ready();
    if online.len() < cluster.state().benches.len() {
        let asked = members.iter().map(|member| {
            let (peers, request) = (&cluster.peers, &Request::Benches);
            peer::ask::<BTreeSet<Name>>(peers, member, request, ASK_MEMBER_WITHIN)
        });
        online.extend(join_all(asked).await.into_iter().flatten().flatten());
    }
    online
}

/// The server adds the alarms.
pub async fn cluster_status(
    cluster: &Cluster,
    benches: &Benches,
    caller: &Caller,
) -> ClusterStatus {
    let state = cluster.state();
    let (linked, online) = (benches.ready(), online_benches(cluster, benches).await);
    let controls = state.roster.members.iter().map(|(name, key)| MemberStatus {
        name: name.clone(),
        online: cluster.is_online(name),
        version: state.versions.of(name),
        agreed_at: cluster.agreed_at(name),
        urls: state.roster.api_urls_of(key).to_vec(),
        voter: state.roster.noted_voters.contains(&key.node_id()),
    });
    let benches = state.benches.iter().map(|(name, bench)| {
        let ids = state.devices_of(name).map(|held| held.device_id.clone());
        let (devices, hidden): (Vec<_>, Vec<_>) = ids.partition(|id| caller.may_read(id));
        let read_only = devices
            .iter()
            .filter(|id| rights::admit_reset(caller, id).is_err());
        BenchStatus {
            name: name.clone(),
            fork: bench.fork.as_ref().map(|fork| ForkStatus {
                found_at: fork.found_at,
                reason: fork.reason.clone(),
            }),
            online: online.contains(name),
            version: state.versions.of(name),
            linked: linked.contains(name),
            read_only: read_only.cloned().collect(),
            hidden_devices: caller.principal.is_operator().then_some(hidden.len()),
            devices,
        }
    });
    let refusals = Feature::ALL.map(|feature| state.require(feature).err());
    let leader = cluster.leader();
    ClusterStatus {
        leader: leader.filter(|leader| cluster.is_online(leader) && cluster.authority().is_ok()),
        cluster_version: state.versions.cluster(),
        unavailable_features: refusals.into_iter().flatten().collect(),
        restored_at: state.facility.as_ref().and_then(|it| it.restored_at),
        controls: controls.collect(),
        benches: benches.collect(),
        alarms: Vec::new(),
    }
}
