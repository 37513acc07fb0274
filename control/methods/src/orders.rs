//! Changes that a caller wants the benches to have stored before it is answered.
//!
//! A bench that misses one here still gets it from the coordinator, on any of its links.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::state::{Change, OrderChange};
use fabric_proto::bench::BenchCall;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{MhsError, Name, Timestamp, TokenId};
use futures::future::join_all;

use crate::recorder::Recorder;
use crate::runtime::{BenchLinks, Replica, Runtime};

const STORE_WITHIN: Duration = Duration::from_secs(3);

/// The processes for which `work` fails. It runs for all of them at once.
pub async fn failing<'a, T, F>(
    processes: impl IntoIterator<Item = &'a Name>,
    work: impl Fn(&'a Name) -> F,
) -> Vec<Name>
where
    F: Future<Output = Result<T, MhsError>>,
{
    let processes = Vec::from_iter(processes);
    let results = join_all(processes.iter().copied().map(work).collect::<Vec<_>>()).await;
    let failed = processes
        .into_iter()
        .zip(results)
        .filter(|(_, it)| it.is_err());
    failed.map(|(process, _)| process.clone()).collect()
}

#[derive(Clone)]
pub struct Orders {
    cluster: Arc<dyn Replica>,
    recorder: Recorder,
    benches: Arc<dyn BenchLinks>,
}

impl Orders {
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            cluster: runtime.cluster.clone(),
            recorder: Recorder::new(runtime.cluster.clone()),
            benches: runtime.benches.clone(),
        }
    }

    /// Commits a change and has `benches` store it. The result is those that are not known to have.
    pub async fn commit(
        &self,
        change: OrderChange,
        receipt: &Receipt,
        benches: BTreeSet<Name>,
    ) -> Result<Vec<Name>, MhsError> {
        self.recorder
            .commit(Change::Orders(change), receipt)
            .await?;
        // The orders are read from this member's copy, so that must have the change.
        if self.recorder.link_of(receipt.receipt_id).await.is_none()
            && self.cluster.catch_up().await.is_err()
        {
            return Ok(benches.into_iter().collect());
        }
        Ok(failing(&benches, |bench| self.store_orders(bench)).await)
    }

    async fn store_orders(&self, bench: &Name) -> Result<(), MhsError> {
        let state = self.cluster.state();
        state.orders_version(bench)?;
        let call = BenchCall::Orders {
            orders: state.orders_for(bench, self.cluster.now()),
            durably: true,
        };

        self.benches.call(bench, call, STORE_WITHIN).await.map(drop)
    }

    /// Has every bench store a revocation. The result is those that are not known to have.
    pub async fn spread_revocation(&self, token: &TokenId, at: Timestamp) -> Vec<Name> {
        let call = BenchCall::Revoke([(token.clone(), at)].into());

        let benches = self.cluster.state().benches;
        failing(benches.keys(), |bench| {
            self.benches.call(bench, call.clone(), STORE_WITHIN)
        })
        .await
    }
}
