//! The versions of this member and of the benches that link to it.

use fabric_control_core::state::PublicKey;
use fabric_link::BenchLink;
use fabric_proto::CLUSTER_VERSION;
use fabric_schemas::MhsError;

use super::Member;

impl Member {
    pub(super) async fn report_own_version(&self) {
        let key = PublicKey::from(&self.identity.signing_key().verifying_key());
        let reported = self
            .cluster
            .report_version(self.name(), key, CLUSTER_VERSION);
        if let Err(error) = reported.await {
            tracing::error!(%error, "the cluster refuses this member's version");
        }
    }

    /// Refuses a bench that is too old. This member's copy may be behind, so the link is also
    /// closed later if the cluster refuses the report.
    pub(super) fn accept_version(&self, link: &BenchLink, version: u32) -> Result<(), MhsError> {
        let key = PublicKey::from(&link.peer().key);
        let state = self.cluster.state();
        // A retired bench must hear that it is, because its successor may have its instruments.
        if state.is_revoked(link.name(), key) {
            return Ok(());
        }
        state.versions.check(link.name(), version)?;
        let link = link.clone();
        self.detach(|member| async move {
            tokio::select! {
                Err(refusal) = member.cluster.report_version(link.name(), key, version) => {
                    link.close(&refusal.message);
                }
                () = link.closed() => {}
            }
        });
        Ok(())
    }
}
