//! Telling the cluster where this member serves the API, so that a console can fail over to it.

use fabric_control_core::state::{Change, Proposal, PublicKey, RequestId};
use fabric_proto::CLUSTER_VERSION;
use tokio::time::sleep;

use super::{Cluster, backoff};
use crate::store::View;

impl Cluster {
    /// Returns once the state has them.
    pub async fn publish_api_urls(&self, member: PublicKey, urls: Vec<String>) {
        // A member of the first release would stop at this entry.
        let is_understood = |view: &View| view.state.versions.cluster() >= CLUSTER_VERSION;
        let (mut views, mut backoff) = (self.synced_views(), backoff());
        while views.wait_for(is_understood).await.is_ok() {
            if self.authority().is_ok() {
                if self.state().roster.api_urls_of(&member) == urls {
                    return;
                }
                let urls = urls.clone();
                let change = Change::SetApiUrls { member, urls };
                match self
                    .write(&Proposal::new(RequestId::generate(), change))
                    .await
                {
                    Err(error) if error.retryable => {}
                    Err(error) => {
                        return tracing::warn!(%error, "the API's address is not published");
                    }
                    Ok(_) => return,
                }
            }
            sleep(backoff.next_delay()).await;
        }
    }
}
