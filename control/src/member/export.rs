//! Signed exports and checkpoints of the record.

use std::sync::Arc;
use std::time::Duration;

use fabric_evidence::{Bundle, Checkpoint, ExportQuery, Statement};
use fabric_facade::methods::{TakeCheckpoint, TakenCheckpoint};
use fabric_facade::{AdminRequest, Handler};
use fabric_proto::bench::BenchCall;
use fabric_schemas::{Code, MhsError, Name};
use fabric_trust::Identity;
use futures::future::join_all;
use tokio::time::Instant;

use super::benches::Benches;
use super::collector::Collector;
use super::pages::Pager;
use crate::cluster::Cluster;
use crate::store::Record;

const ASK_BENCH_WITHIN: Duration = Duration::from_secs(1);

pub struct Exports {
    cluster: Arc<Cluster>,
    benches: Benches,
    collector: Collector,
    identity: Identity,
}

impl Exports {
    pub fn new(
        cluster: &Arc<Cluster>,
        benches: &Benches,
        collector: &Collector,
        identity: &Identity,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
            collector: collector.clone(),
            identity: identity.clone(),
        }
    }

    pub async fn export_page(&self, query: ExportQuery) -> Result<Bundle, MhsError> {
        let control = self.cluster.endpoint_id.control_device();
        let bench = match query.device_id.as_ref().filter(|id| **id != control) {
            None => None,
            Some(id) => Some(id.bench().ok_or_else(|| {
                MhsError::new(Code::DeviceUnknown, format!("{id} is no bench's device"))
            })?),
        };
        let pending = self.collector.collect_from(bench.as_ref()).await?;
        // Asked before the page is cut, so that they are not of later receipts.
        let mut checkpoints = match bench {
            None => self.checkpoints_of_benches(&pending).await,
            Some(_) => Vec::new(),
        };
        let (state, now) = (self.cluster.state(), self.cluster.wall());
        let pager = Pager::of(state, bench.as_ref())?;
        let paging =
            move |record: &Record| pager.page(record, query.since_receipt, query.limit, now);
        let mut page = self.cluster.with_record(paging).await?.ok_or_else(|| {
            let message = "`since_receipt` names no receipt of this chain";
            MhsError::new(Code::EvidenceUnknown, message)
        })?;
        page.fabric.pending = pending;
        checkpoints.retain(|it| page.passes(&it.statement));
        page.fabric.checkpoints = checkpoints;
        let (key, certificate) = self.identity.signer();
        page.sign(&key, &certificate, query.sign);
        Ok(page)
    }

    async fn checkpoints_of_benches(&self, pending: &[Name]) -> Vec<Checkpoint> {
        let (ready, deadline) = (self.benches.ready(), Instant::now() + ASK_BENCH_WITHIN);
        let asked = ready.iter().filter(|bench| !pending.contains(bench));
        let answers = join_all(asked.map(async |bench| {
            let reply = self
                .benches
                .call(bench, &BenchCall::SignCheckpoint, deadline);
            reply.await.and_then(Box::<Checkpoint>::try_from)
        }));
        answers.await.into_iter().flatten().map(|it| *it).collect()
    }
}

impl Handler<TakeCheckpoint> for Exports {
    async fn handle(
        &self,
        _: &AdminRequest<'_>,
        _: TakeCheckpoint,
    ) -> Result<TakenCheckpoint, MhsError> {
        let pending = self.collector.collect_from(None).await?;
        let state = self.cluster.state();
        let facility = state.facility()?;
        let (endpoint, chain) = (
            facility.genesis.endpoint_id.clone(),
            facility.genesis.digest(),
        );
        let statement = Statement::new(endpoint, chain, facility.head, self.cluster.now());
        let (key, certificate) = self.identity.signer();
        let checkpoint = statement.sign(&key, certificate);
        Ok(TakenCheckpoint {
            checkpoint,
            pending,
        })
    }
}
