//! Getting standing orders to benches.
//!
//! Every member tells every bench, on each new link, at each change and before any command. So
//! orders arrive even if the member that took them dies, and no command overtakes them.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use fabric_control_core::state::{Change, OrderChange};
use fabric_proto::bench::BenchCall;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{MhsError, Name};
use futures::future::join_all;
use tokio::time::Instant;

use super::links::{Linked, offline};
use super::{CATCH_UP_WITHIN, Member};

const STORE_WITHIN: Duration = Duration::from_secs(3);

impl Member {
    /// Unless `durably`, it sends only news, and does not wait for the bench's disk.
    pub(super) async fn tell_orders(
        &self,
        linked: &Linked,
        durably: bool,
        deadline: Instant,
    ) -> Result<(), MhsError> {
        let (state, name) = (self.cluster.state(), linked.link.name());
        // Until the bench has said which locks it knows of, orders could lift one.
        let bench = state
            .benches
            .get(name)
            .filter(|bench| bench.described.is_some());
        let version = bench.ok_or_else(|| offline(name))?.orders_version;
        if durably || version > linked.orders_version.load(Ordering::Acquire) {
            let orders = state.orders_for(name, self.cluster.now());
            linked
                .tell(&BenchCall::Orders { orders, durably }, deadline)
                .await?;
            linked.orders_version.fetch_max(version, Ordering::Release);
        }
        Ok(())
    }

    /// Commits a change and has `benches` store it. The result is those that are not known to have.
    pub(super) async fn order(
        &self,
        change: OrderChange,
        receipt: &Receipt,
        benches: BTreeSet<Name>,
    ) -> Result<Vec<Name>, MhsError> {
        self.enact(Change::Orders(change), receipt).await?;
        // The orders are read from this member's copy, so that must have the change.
        if self.link_of(receipt.receipt_id).await.is_none()
            && self.cluster.catch_up(CATCH_UP_WITHIN).await.is_err()
        {
            return Ok(benches.into_iter().collect());
        }
        let deadline = Instant::now() + STORE_WITHIN;
        let store = async |bench: Name| {
            let Some(linked) = self.link_to(&bench) else {
                return Some(bench);
            };
            self.tell_orders(&linked, true, deadline)
                .await
                .err()
                .map(|_| bench)
        };
        let pending = join_all(benches.into_iter().map(store)).await;
        Ok(pending.into_iter().flatten().collect())
    }
}
