//! Telling the cluster which version a process has.

use fabric_control_core::state::{Change, Proposal, PublicKey, RequestId};
use fabric_schemas::{MhsError, Name};
use tokio::time::sleep;

use super::{CATCH_UP_WITHIN, Cluster, backoff};

impl Cluster {
    /// Returns once the state has the version, or the cluster has refused it as too old. With no
    /// quorum it goes on trying.
    pub async fn report_version(
        &self,
        process: &Name,
        key: PublicKey,
        version: u32,
    ) -> Result<(), MhsError> {
        let attempt = async || {
            self.catch_up(CATCH_UP_WITHIN).await?;
            let versions = self.state().versions;
            versions.check(process, version)?;
            if versions.of(process) != version {
                let report = Change::ReportVersion {
                    process: process.clone(),
                    key,
                    version,
                };
                self.write(&Proposal::new(RequestId::generate(), report))
                    .await?;
            }
            Ok::<(), MhsError>(())
        };
        let mut backoff = backoff();
        loop {
            match attempt().await {
                Err(error) if error.retryable => sleep(backoff.next_delay()).await,
                answer => return answer,
            }
        }
    }
}
