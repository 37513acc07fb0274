//! Records the cluster's own acts, and finds them again.

use std::sync::Arc;

use fabric_access::Caller;

use fabric_control_core::acts::{self, ClusterAct};
use fabric_control_core::coordinator::Recorded;
use fabric_control_core::state::{Change, Outcome, PlanSpec, Proposal};
use fabric_proto::Role;
use fabric_schemas::chain::Link;
use fabric_schemas::custody::OperatorNote;

use fabric_schemas::principal::Principal;
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, MhsError, ReceiptId, StopId};
use serde::Serialize;
use serde_json::Value;

use crate::runtime::Replica;

/// For an outcome that the state machine does not give to that kind of change.
pub fn unexpected_outcome() -> MhsError {
    let message = "the cluster answered a write with the outcome of another kind";
    MhsError::new(Code::Internal, message)
}

#[derive(Clone)]
pub struct Recorder {
    cluster: Arc<dyn Replica>,
}

impl Recorder {
    pub fn new(cluster: Arc<dyn Replica>) -> Self {
        Self { cluster }
    }

    /// Who acts when nobody asked.
    pub fn own_principal(&self) -> Principal {
        acts::process(Role::Control, &self.cluster.name())
    }

    pub fn receipt_of(&self, act: ClusterAct, by: Principal) -> Receipt {
        let cluster = &self.cluster;
        let (endpoint, ids) = (cluster.endpoint_id(), &mut cluster.id_source());
        act.receipt(endpoint, &cluster.state(), by, cluster.wall(), ids)
    }

    /// The receipt of something that `by` does, which `input` describes.
    pub fn receipt(&self, by: &Principal, class: &'static str, input: impl Serialize) -> Receipt {
        self.receipt_of(ClusterAct::of(class, input), by.clone())
    }

    /// Applies a change at every member in touch, and records it if it changed anything.
    pub async fn commit(&self, change: Change, receipt: &Receipt) -> Result<Outcome, MhsError> {
        let proposal = Proposal::recorded(change, receipt);
        self.cluster.write_everywhere(&proposal).await
    }

    /// As [`Self::commit`], with the receipt of what `by` does.
    pub async fn record(
        &self,
        by: &Principal,
        change: Change,
        class: &'static str,
        input: impl Serialize,
    ) -> Result<Outcome, MhsError> {
        self.commit(change, &self.receipt(by, class, input)).await
    }

    /// The receipt of something that `by` does to a plan. It has the plan's labels.
    pub fn receipt_on_plan(
        &self,
        spec: &PlanSpec,
        by: &Principal,
        class: &'static str,
        input: Value,
    ) -> Receipt {
        let mut receipt = self.receipt_of(spec.act_on(class, input), by.clone());
        receipt.vendor.fabric.labels = spec.session.labels.clone();
        receipt.mode = spec.session.mode;
        receipt
    }

    /// Who did something just now, and why.
    pub fn tag(&self, caller: &Caller, reason: Reason) -> OperatorNote {
        OperatorNote {
            by: caller.principal.id.clone(),
            at: self.cluster.now(),
            reason,
        }
    }

    /// The place of one of the cluster's own receipts, if this member has applied it.
    pub async fn link_of(&self, id: ReceiptId) -> Option<Link> {
        let applied = self.cluster.state().facility?.head.seq;
        let (run, _) = self.cluster.find_receipt(id).await.ok()??;
        (run.bench.is_none() && run.end.seq <= applied).then_some(Link {
            seq: run.end.seq,
            prev_digest: run.after.digest,
            digest: run.end.digest,
        })
    }

    /// Whether one of the cluster's own receipts names the stop.
    pub async fn has_stop(&self, stop: StopId) -> Result<bool, MhsError> {
        let Some(seq) = self.cluster.seq_of_stop(stop).await? else {
            return Ok(false);
        };
        // The record is written a moment before the state is published.
        if seq > self.cluster.state().facility()?.head.seq {
            return Err(MhsError::new(
                Code::Unavailable,
                "the stop is being applied",
            ));
        }
        Ok(true)
    }

    pub async fn find_stop(&self, receipt: ReceiptId, stop: StopId) -> Result<Recorded, MhsError> {
        Ok(Recorded {
            has_stop: self.has_stop(stop).await?,
            link: self.link_of(receipt).await,
        })
    }
}
