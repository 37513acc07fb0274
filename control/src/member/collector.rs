//! Brings this member's record up to the receipts that have been given, so that an export, a
//! search or a backup has what its caller has just done.

use std::sync::Arc;
use std::time::Duration;

use fabric_control_methods::orders::failing;
use fabric_schemas::{MhsError, Name};
use futures::future::join_all;
use tokio::time::Instant;

use super::benches::Benches;
use super::notices::Notices;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::peer::{self, Request};
use crate::store::Record;

/// How long it waits for benches to name their newest receipts and ship them.
const COLLECT_WITHIN: Duration = Duration::from_secs(5);
/// A member that takes longer records its tails all the same.
const ASK_MEMBER_WITHIN: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Collector {
    cluster: Arc<Cluster>,
    benches: Benches,
    notices: Arc<Notices>,
}

impl Collector {
    pub fn new(cluster: &Arc<Cluster>, benches: &Benches, notices: &Arc<Notices>) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
            notices: notices.clone(),
        }
    }

    /// Brings this member's record up to every receipt that has been given, by one bench or by
    /// all. The result is the benches for which that failed.
    pub async fn collect_from(&self, only: Option<&Name>) -> Result<Vec<Name>, MhsError> {
        // This member's own refusals come first. If there is no quorum for them, the catch-up fails too.
        let _recorded = tokio::time::timeout(CATCH_UP_WITHIN, self.notices.record_now()).await;
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let benches = self.cluster.state().benches;
        let asked = benches
            .keys()
            .filter(|name| only.is_none_or(|only| only == *name));
        let collected = asked.map(async |name| (!self.collect(name).await).then(|| name.clone()));
        let pending: Vec<_> = join_all(collected).await.into_iter().flatten().collect();
        if !pending.is_empty() {
            self.collect_from_members().await;
        }
        Ok(pending)
    }

    /// For a bench that cannot ship: brings this member's record up to the receipts that members
    /// have given. The result is the members that may hold more.
    pub async fn collect_from_members(&self) -> Vec<Name> {
        let (cluster, roster) = (&self.cluster, self.cluster.state().roster);
        let silent = failing(roster.members.keys(), async |member| {
            if *member == cluster.name {
                return self.benches.record_tails().await;
            }
            peer::ask(
                &cluster.peers,
                member,
                &Request::RecordTails,
                ASK_MEMBER_WITHIN,
            )
            .await
        });
        let silent = silent.await;
        let _caught_up_or_not = cluster.catch_up(CATCH_UP_WITHIN).await;
        silent
    }

    /// Whether this member's record came to hold every receipt that the bench has given.
    pub async fn collect(&self, bench: &Name) -> bool {
        let deadline = Instant::now() + COLLECT_WITHIN;
        let Ok(linked) = self.benches.link_to(bench) else {
            return false;
        };
        let Ok(newest) = linked.link.head(deadline).await else {
            return false;
        };
        let chain = linked.chain;
        let reached = self.cluster.until(deadline, |view| {
            let held = view.state.benches.get(bench);
            let held = held.and_then(|held| held.chain.as_ref());
            held.is_some_and(|held| held.id != chain || held.head.seq >= newest.seq)
        });
        let (is_reached, state) = (reached.await, self.cluster.state());
        let Some(recorded) = state
            .chain_of(bench)
            .filter(|it| is_reached && it.id == chain)
        else {
            return false;
        };
        // A bench that forked has receipts with these numbers, but not the recorded ones.
        let passes = move |record: &Record| record.passes(Some(chain), newest);
        newest.seq == 0
            || newest == recorded.head
            || self.cluster.with_record(passes).await == Ok(true)
    }
}
