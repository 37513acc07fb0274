//! Signed exports and checkpoints of the record.

use std::sync::Arc;

use fabric_evidence::{Bundle, ExportQuery, Statement};
use fabric_facade::methods::{TakeCheckpoint, TakenCheckpoint};
use fabric_facade::{AdminRequest, Handler};
use fabric_schemas::{Code, MhsError};
use fabric_trust::Identity;

use super::collector::Collector;
use super::pages::Pager;
use crate::cluster::Cluster;
use crate::store::Record;

pub struct Exports {
    cluster: Arc<Cluster>,
    collector: Collector,
    identity: Identity,
}

impl Exports {
    pub fn new(cluster: &Arc<Cluster>, collector: &Collector, identity: &Identity) -> Self {
        Self {
            cluster: cluster.clone(),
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
        let (state, now) = (self.cluster.state(), self.cluster.wall());
        let pager = Pager::of(state, bench.as_ref())?;
        let paging =
            move |record: &Record| pager.page(record, query.since_receipt, query.limit, now);
        let mut page = self.cluster.with_record(paging).await?.ok_or_else(|| {
            let message = "`since_receipt` names no receipt of this chain";
            MhsError::new(Code::EvidenceUnknown, message)
        })?;
        page.fabric.pending = pending;
        let own = &self.identity;
        page.sign(own.signing_key(), &own.certificate_pem(), query.sign);
        Ok(page)
    }
}

impl Handler<TakeCheckpoint> for Exports {
    async fn handle(
        &self,
        _: &AdminRequest<'_>,
        _: TakeCheckpoint,
    ) -> Result<TakenCheckpoint, MhsError> {
        let pending = self.collector.collect_from(None).await?;
        let (state, own) = (self.cluster.state(), &self.identity);
        let facility = state.facility()?;
        let (endpoint, chain) = (
            facility.genesis.endpoint_id.clone(),
            facility.genesis.digest(),
        );
        let statement = Statement::new(endpoint, chain, facility.head, self.cluster.now());
        let checkpoint = statement.sign(own.signing_key(), own.certificate_pem());
        Ok(TakenCheckpoint {
            checkpoint,
            pending,
        })
    }
}
