//! The facility chain: what may join it, and in which form it is kept.

use std::sync::Arc;

use fabric_access::permit::PermitSubject;
use fabric_evidence::{SealedBatch, Signature};
use fabric_schemas::chain::Head;
use fabric_schemas::{Code, Digest, MhsError, Name, ReceiptId, StopId, Timestamp};
use serde::{Deserialize, Serialize};

use super::benches::{is_of_bench, push_bounded};
use super::limits::MAX_CUTS;
use super::plans::stopped;
use super::{Attachment, Bench, ClusterReceipt, Effects, Outcome, ReceiptSummary, RowKey, State};

/// Consecutive receipts of the facility chain: a bench's batch, or one act of the cluster.
/// A run never changes, and is the same on every member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The facility chain before and after it.
    pub after: Head,
    pub end: Head,
    /// The leader's time when it was recorded.
    pub at: Timestamp,
    /// Each receipt's id and canonical body.
    pub receipts: Vec<(ReceiptId, String)>,
    pub bench: Option<BenchSpan>,
    /// The facility stop that a run of the cluster's own records.
    pub stop_id: Option<StopId>,
    pub attachments: Vec<Attachment>,
}

impl Run {
    /// The head that it follows in the facility chain, or in its bench's `chain`.
    pub fn start(&self, chain: Option<Digest>) -> Head {
        let span = self.bench.as_ref().filter(|_| chain.is_some());
        span.map_or(self.after, |span| span.after)
    }
}

/// A run's place in its bench's chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BenchSpan {
    pub name: Name,
    pub chain: Digest,
    pub after: Head,
    pub end: Head,
    /// Over `end`.
    pub signature: Signature,
}

impl State {
    /// It continues a retired chain too. The retired bench itself is not heard: such a batch comes
    /// from a member that held it, or from the bench's successor.
    pub(super) fn append(
        &mut self,
        name: &Name,
        batch: SealedBatch,
        summaries: Vec<ReceiptSummary>,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let bench = match self.holder_of(name, batch.chain) {
            Some((holder, _)) => holder,
            None => self.bench(name)?,
        };
        let chain = bench.chain.as_ref().ok_or_else(|| {
            let message = format!("the cluster has not yet registered the chain of {name}");
            MhsError::new(Code::Unavailable, message)
        })?;
        let (head, holder) = (chain.head, bench.key);
        let endpoint = &self.facility()?.genesis.endpoint_id;
        let is_own = |receipt: &ReceiptSummary| is_of_bench(&receipt.device_id, endpoint, name);
        if summaries.len() != batch.bodies.len() || !summaries.iter().all(is_own) {
            let message = format!("the batch does not hold receipts of {name} in this facility");
            return Err(MhsError::new(Code::EvidenceSchemaInvalid, message));
        }
        if batch.chain != chain.id {
            return Ok(Outcome::Fork(head));
        }
        let Some(known) = head.seq.checked_sub(batch.after.seq) else {
            return Ok(Outcome::Gap(head));
        };

        let mut end = batch.after;
        let mut continues = end == head;
        for body in &batch.bodies {
            end.append(body);
            continues |= end == head;
        }
        let key = bench.key.verifying_key();
        if !key.is_some_and(|key| batch.signature.verifies(&key, &end.digest)) {
            let message = format!("the seal of this batch is not {name}'s over these receipts");
            return Err(MhsError::new(Code::SignatureInvalid, message));
        }
        if end.seq < head.seq {
            return Ok(Outcome::Earlier { end, head });
        }
        if !continues {
            return Ok(Outcome::Fork(head));
        }
        if end == head {
            return Ok(Outcome::Recorded(head));
        }

        let added = &summaries[known as usize..];
        let ids = added.iter().map(|receipt| receipt.receipt_id);
        let bodies = batch.bodies.into_iter().skip(known as usize);
        let receipts = ids.zip(bodies).collect();
        let attachments = added.iter().flat_map(|receipt| &receipt.attachments);
        let span = BenchSpan {
            name: name.clone(),
            chain: batch.chain,
            after: head,
            end,
            signature: batch.signature,
        };
        let (run, now) = (self.extend_chain(receipts, effects)?, self.time);
        effects.runs.push(Run {
            bench: Some(span),
            attachments: attachments.cloned().collect(),
            ..run
        });
        let move_head = |bench: &mut Bench| {
            if let Some(chain) = &mut bench.chain {
                (chain.head, chain.heard_at) = (end, now);
            }
        };
        if self.chain_of(name).is_none_or(|it| it.id != batch.chain) {
            // Its stops and cuts say nothing about its successor's devices.
            self.alter_holder(name, holder, effects, move_head);
            return Ok(Outcome::Recorded(end));
        }
        self.alter_bench(name, effects, |bench| {
            move_head(bench);
            for stop in added.iter().filter_map(|receipt| receipt.stop_id) {
                bench.note_served(stop);
            }
        });
        for receipt in added {
            self.follow(receipt, effects);
        }
        Ok(Outcome::Recorded(end))
    }

    /// Takes note of what a bench's receipt shows to be void, cut or spent.
    fn follow(&mut self, receipt: &ReceiptSummary, effects: &mut Effects) {
        let device = &receipt.device_id;
        if let Some(stop) = &receipt.stopped {
            let is_stopped =
                |it: &PermitSubject| it.device_id == *device && it.stop_epoch < stop.epoch;
            self.void_approvals(is_stopped, effects);
            let cause = stopped(device.path());
            self.halt_plans(|id| id == device, stop.accepted_at, &cause, effects);
        }
        if let Some(update) = &receipt.alarm {
            self.keep_alarm(update.clone(), effects);
        }
        if let Some(cut) = &receipt.cut {
            push_bounded(Arc::make_mut(&mut self.cuts), cut.clone(), MAX_CUTS);
            effects.changed.insert(RowKey::Cuts);
        }
        if let Some(command_id) = receipt.spent_command_id {
            self.spend_override(device, command_id, effects);
        }
    }

    pub(super) fn record_own(
        &mut self,
        receipt: ClusterReceipt,
        effects: &mut Effects,
    ) -> Result<(), MhsError> {
        let run = self.extend_chain(vec![(receipt.id, receipt.body)], effects)?;
        let stop_id = receipt.stop_id;
        effects.runs.push(Run { stop_id, ..run });
        Ok(())
    }

    fn extend_chain(
        &mut self,
        receipts: Vec<(ReceiptId, String)>,
        effects: &mut Effects,
    ) -> Result<Run, MhsError> {
        let at = self.time;
        let facility = self.alter_facility(effects)?;
        let after = facility.head;
        for (_, body) in &receipts {
            facility.head.append(body);
        }
        Ok(Run {
            after,
            end: facility.head,
            at,
            receipts,
            bench: None,
            stop_id: None,
            attachments: Vec::new(),
        })
    }
}
