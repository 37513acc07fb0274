//! The facility chain: what may join it, and in which form it is kept.

use std::sync::Arc;

use fabric_access::permit::Subject;
use fabric_evidence::{MAX_BATCH_RECEIPTS, SealedBatch, Signature};
use fabric_schemas::chain::Head;
use fabric_schemas::owner::Cut;
use fabric_schemas::principal::WirePrincipal;
use fabric_schemas::receipt::{ArtifactRef, Status};
use fabric_schemas::{Code, CommandId, DeviceId, Digest, EndpointId, MhsError, Name};
use fabric_schemas::{RawJson, ReceiptId, StopId, Timestamp, json};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

use super::benches::{is_of_bench, push_bounded};
use super::plans::stopped;
use super::{ClusterReceipt, Effects, Outcome, RowKey, State};

/// An owner whose cut has made way is still told by that cut's own bench.
const MAX_CUTS: usize = 256;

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

/// An artifact that a receipt names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub digest: Digest,
    pub device_id: DeviceId,
    /// The id of the principal whose command produced it.
    pub owner: String,
    pub media_type: String,
}

impl Attachment {
    /// Those of a receipt that has been in the record.
    pub fn all_of(receipt: &RawJson) -> Vec<Self> {
        serde_json::from_str::<Claims>(receipt.get()).map_or(Vec::new(), |it| it.attachments())
    }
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

/// The members of a body that the cluster checks. The rest is the bench's word.
#[derive(Deserialize)]
struct Claims {
    receipt_id: ReceiptId,
    endpoint_id: EndpointId,
    device_id: DeviceId,
    command_id: CommandId,
    status: Status,
    accepted_at: Option<Timestamp>,
    principal: Option<WirePrincipal>,
    #[serde(default)]
    artifacts: Vec<ArtifactRef>,
    #[serde(rename = "x-vendor")]
    vendor: VendorClaims,
    #[serde(rename = "evidence", default, deserialize_with = "is_present")]
    has_link: bool,
}

fn is_present<'de, D: Deserializer<'de>>(member: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(member).map(|_| true)
}

#[derive(Deserialize)]
struct VendorClaims {
    fabric: OriginClaims,
    /// That of the device after the stop which the receipt records.
    stop_epoch: Option<u64>,
    cut: Option<Cut>,
}

#[derive(Deserialize)]
struct OriginClaims {
    bench: Name,
    chain: Digest,
    stop_id: Option<StopId>,
}

impl Claims {
    fn attachments(&self) -> Vec<Attachment> {
        let attachment = |artifact: &ArtifactRef| Attachment {
            digest: artifact.digest,
            device_id: self.device_id.clone(),
            owner: self
                .principal
                .as_ref()
                .map(|it| it.id.clone())
                .unwrap_or_default(),
            media_type: artifact.media_type.clone(),
        };
        self.artifacts.iter().map(attachment).collect()
    }

    /// One body that verifiers would hash differently would break the chain for everyone.
    fn of(body: &str, endpoint: &EndpointId, bench: &Name, chain: Digest) -> Result<Self, String> {
        if !body.starts_with('{') || !json::is_canonical(body) {
            return Err("it is not a receipt's canonical body".to_owned());
        }
        let claims: Self = serde_json::from_str(body).map_err(|error| error.to_string())?;
        if claims.has_link {
            return Err("it is not a receipt's canonical body".to_owned());
        }
        let origin = &claims.vendor.fabric;
        if (&claims.endpoint_id, &origin.bench, origin.chain) != (endpoint, bench, chain) {
            return Err("it names another facility, bench or chain".to_owned());
        }
        if !is_of_bench(&claims.device_id, endpoint, bench) {
            return Err(format!("{} is not its device", claims.device_id));
        }
        Ok(claims)
    }
}

impl State {
    pub(super) fn append(
        &mut self,
        name: &Name,
        batch: SealedBatch,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let bench = self.bench(name)?;
        let chain = bench.chain.as_ref().ok_or_else(|| {
            let message = format!("the cluster has not yet registered the chain of {name}");
            MhsError::new(Code::Unavailable, message)
        })?;
        let head = chain.head;
        if !(1..=MAX_BATCH_RECEIPTS).contains(&batch.bodies.len()) {
            let message = format!("a batch holds 1 to {MAX_BATCH_RECEIPTS} receipts");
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

        let endpoint = &self.facility()?.genesis.endpoint_id;
        let (mut receipts, mut stops, mut claimed) = (Vec::new(), Vec::new(), Vec::new());
        let mut attachments = Vec::new();
        for (seq, body) in (head.seq + 1..).zip(batch.bodies.into_iter().skip(known as usize)) {
            let claims = Claims::of(&body, endpoint, name, batch.chain).map_err(|problem| {
                let problem = json::abridge(&problem, 300);
                let message = format!("receipt {seq} of {name} cannot be recorded: {problem}");
                MhsError::new(Code::EvidenceSchemaInvalid, message)
            })?;
            stops.extend(claims.vendor.fabric.stop_id);
            attachments.extend(claims.attachments());
            receipts.push((claims.receipt_id, body));
            claimed.push(claims);
        }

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
            attachments,
            ..run
        });
        self.alter_bench(name, effects, |bench| {
            if let Some(chain) = &mut bench.chain {
                (chain.head, chain.heard_at) = (end, now);
            }
            stops.into_iter().for_each(|stop| bench.note_served(stop));
        });
        for claims in &claimed {
            self.follow(claims, effects);
        }
        Ok(Outcome::Recorded(end))
    }

    /// Takes note of what a bench's receipt shows to be void, cut or spent.
    fn follow(&mut self, claims: &Claims, effects: &mut Effects) {
        let device = &claims.device_id;
        if let Some(epoch) = claims.vendor.stop_epoch {
            let is_stopped = |it: &Subject| it.device_id == *device && it.stop_epoch < epoch;
            self.void_approvals(is_stopped, effects);
            let cause = stopped(device.path());
            self.halt_plans(|id| id == device, claims.accepted_at, &cause, effects);
        }
        if let Some(cut) = &claims.vendor.cut
            && cut.device_id == *device
            && cut.untold.iter().any(|owner| owner.client.is_some())
        {
            push_bounded(Arc::make_mut(&mut self.cuts), cut.clone(), MAX_CUTS);
            effects.changed.insert(RowKey::Cuts);
        }
        if claims.status != Status::Rejected {
            self.spend_override(device, claims.command_id, effects);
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
