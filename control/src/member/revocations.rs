//! Getting revocations to benches.
//!
//! A member that has lost its quorum still serves reads, from a copy that may lack a revocation.
//! So every member tells every bench of each one, and the bench refuses the token itself.

use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::state::Access;
use fabric_proto::bench::{BenchCall, Revocations};
use fabric_schemas::{MhsError, Name, Timestamp, TokenId};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::Member;
use super::links::{Linked, RETRY_AFTER};

const STORE_WITHIN: Duration = Duration::from_secs(3);

fn revocations(access: &Access) -> Revocations {
    let tokens = access.tokens.values();
    (tokens.filter_map(|it| Some((it.token_id.clone(), it.revoked_at?)))).collect()
}

async fn tell(linked: &Linked, tokens: Revocations) -> Result<(), MhsError> {
    let deadline = Instant::now() + STORE_WITHIN;
    linked
        .tell(&BenchCall::Revoke(tokens), deadline)
        .await
        .map(drop)
}

impl Member {
    /// Tells a link of all revocations when it is new, and of each later one.
    pub(super) async fn keep_revocations_told(&self, linked: &Linked) {
        let (mut views, mut told) = (self.cluster.settled_views(), Revocations::new());
        while linked.link.ready().await {
            let access = views.borrow_and_update().state.access.clone();
            let all = revocations(&access);
            let mut news = all.clone();
            news.retain(|id, _| !told.contains_key(id));
            if !news.is_empty() && tell(linked, news).await.is_err() {
                sleep(RETRY_AFTER).await;
                continue;
            }
            told = all;
            let changed = views.wait_for(|it| !Arc::ptr_eq(&it.state.access, &access));
            if changed.await.is_err() {
                return;
            }
        }
    }

    /// Has every bench store a revocation. The result is those that are not known to have.
    pub(super) async fn spread_revocation(&self, token: &TokenId, at: Timestamp) -> Vec<Name> {
        let store = async |bench: &Name| {
            let has_it = match self.link_to(bench) {
                Some(linked) => tell(&linked, [(token.clone(), at)].into()).await.is_ok(),
                None => false,
            };
            (!has_it).then(|| bench.clone())
        };
        let benches = self.cluster.state().benches;
        let pending = join_all(benches.keys().map(store)).await;
        pending.into_iter().flatten().collect()
    }
}
