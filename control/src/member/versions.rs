//! The versions of this member and of the benches that link to it.

use std::sync::Arc;

use fabric_control_core::state::PublicKey;
use fabric_link::BenchLink;
use fabric_proto::CLUSTER_VERSION;
use fabric_schemas::MhsError;
use fabric_trust::Identity;

use super::tasks::Tasks;
use crate::cluster::Cluster;

pub async fn report_own_version(cluster: Arc<Cluster>, identity: Identity) {
    let key = PublicKey::from(&identity.signing_key().verifying_key());
    let reported = cluster.report_version(&cluster.name, key, CLUSTER_VERSION);
    if let Err(error) = reported.await {
        tracing::error!(%error, "the cluster refuses this member's version");
    }
}

/// Refuses a bench that is too old. This member's copy may be behind, so the link is also
/// closed later if the cluster refuses the report.
pub fn accept_version(
    cluster: &Arc<Cluster>,
    tasks: &Tasks,
    link: &BenchLink,
    version: u32,
) -> Result<(), MhsError> {
    let key = PublicKey::from(&link.peer().key);
    let state = cluster.state();
    // A retired bench must hear that it is, because its successor may have its instruments.
    if state.is_revoked(link.name(), key) {
        return Ok(());
    }
    state.versions.check(link.name(), version)?;
    let link = link.clone();
    let cluster = cluster.clone();
    tasks.spawn(async move {
        tokio::select! {
            Err(refusal) = cluster.report_version(link.name(), key, version) => {
                link.close(&refusal.message);
            }
            () = link.closed() => {}
        }
    });
    Ok(())
}
