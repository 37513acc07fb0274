//! What the cluster reads in a bench's receipts. The rest of each is the bench's word.
//!
//! The member that proposes a batch reads it, and the summaries go into the log with it. Parsers
//! change between releases, so members that each parsed the receipts could disagree about them.

use fabric_evidence::{MAX_BATCH_RECEIPTS, SealedBatch};
use fabric_schemas::alarm::AlarmChange;
use fabric_schemas::owner::Cut;
use fabric_schemas::principal::WirePrincipal;
use fabric_schemas::receipt::{ArtifactRef, Receipt, Status};
use fabric_schemas::{Code, CommandId, DeviceId, Digest, EndpointId, MhsError, Name};
use fabric_schemas::{RawJson, ReceiptId, StopId, Timestamp, json};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

use super::AlarmUpdate;
use super::benches::is_of_bench;

#[derive(Clone)]
pub struct ReceiptSummary {
    pub(super) receipt_id: ReceiptId,
    pub(super) device_id: DeviceId,
    /// None if the command was rejected, which leaves its id free.
    pub(super) spent_command_id: Option<CommandId>,
    /// The stop order that it answers.
    pub(super) stop_id: Option<StopId>,
    pub(super) stopped: Option<DeviceStopped>,
    /// An output that was cut, if a client has yet to be told.
    pub(super) cut: Option<Cut>,
    pub(super) alarm: Option<AlarmUpdate>,
    pub(super) attachments: Vec<Attachment>,
}

#[derive(Clone)]
pub struct DeviceStopped {
    /// The device's stop epoch afterwards.
    pub epoch: u64,
    pub accepted_at: Option<Timestamp>,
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
        serde_json::from_str::<Body>(receipt.get()).map_or(Vec::new(), |body| body.attachments())
    }
}

impl ReceiptSummary {
    pub(super) fn of_batch(bench: &Name, batch: &SealedBatch) -> Result<Vec<Self>, MhsError> {
        let invalid = |message: String| MhsError::new(Code::EvidenceSchemaInvalid, message);
        if !(1..=MAX_BATCH_RECEIPTS).contains(&batch.bodies.len()) {
            let message = format!("a batch holds 1 to {MAX_BATCH_RECEIPTS} receipts");
            return Err(invalid(message));
        }
        let summaries = (1..).zip(&batch.bodies).map(|(position, body)| {
            Self::of(body, bench, batch.chain).map_err(|problem| {
                let seq = batch.after.seq.saturating_add(position);
                let problem = json::abridge(&problem, 300);
                invalid(format!(
                    "receipt {seq} of {bench} cannot be recorded: {problem}"
                ))
            })
        });
        summaries.collect()
    }

    fn of(text: &str, bench: &Name, chain: Digest) -> Result<Self, String> {
        // One body that verifiers would hash differently would break the chain for everyone.
        let not_canonical = || "it is not a receipt's canonical body".to_owned();
        if !text.starts_with('{') || !json::is_canonical(text) {
            return Err(not_canonical());
        }
        let body: Body = serde_json::from_str(text).map_err(|error| error.to_string())?;
        if body.has_link {
            return Err(not_canonical());
        }
        if body.vendor.fabric.bench != *bench || body.vendor.fabric.chain != chain {
            return Err("it names another bench or chain".to_owned());
        }
        if !is_of_bench(&body.device_id, &body.endpoint_id, bench) {
            return Err(format!("{} is not its device", body.device_id));
        }
        let is_untold = |cut: &Cut| {
            cut.device_id == body.device_id && cut.untold.iter().any(|it| it.client.is_some())
        };
        Ok(Self {
            receipt_id: body.receipt_id,
            spent_command_id: (body.status != Status::Rejected).then_some(body.command_id),
            stop_id: body.vendor.fabric.stop_id,
            stopped: body.vendor.stop_epoch.map(|epoch| DeviceStopped {
                epoch,
                accepted_at: body.accepted_at,
            }),
            alarm: body.alarm(text, bench),
            attachments: body.attachments(),
            cut: body.vendor.cut.filter(is_untold),
            device_id: body.device_id,
        })
    }
}

#[derive(Deserialize)]
struct Body {
    receipt_id: ReceiptId,
    endpoint_id: EndpointId,
    device_id: DeviceId,
    command_id: CommandId,
    status: Status,
    capability_id: Option<String>,
    accepted_at: Option<Timestamp>,
    principal: Option<WirePrincipal>,
    #[serde(default)]
    artifacts: Vec<ArtifactRef>,
    #[serde(rename = "x-vendor")]
    vendor: Vendor,
    #[serde(rename = "evidence", default, deserialize_with = "is_present")]
    has_link: bool,
}

#[derive(Deserialize)]
struct Vendor {
    fabric: Origin,
    stop_epoch: Option<u64>,
    cut: Option<Cut>,
}

#[derive(Deserialize)]
struct Origin {
    bench: Name,
    chain: Digest,
    stop_id: Option<StopId>,
}

fn is_present<'de, D: Deserializer<'de>>(member: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(member).map(|_| true)
}

impl Body {
    /// The change that it records, if that is to an alarm of its own device.
    fn alarm(&self, text: &str, bench: &Name) -> Option<AlarmUpdate> {
        let is_of_alarm = self.capability_id.as_deref() == Some(AlarmChange::CLASS);
        (is_of_alarm && self.status == Status::Completed).then_some(())?;
        let receipt: Receipt = serde_json::from_str(text).ok()?;
        let change = AlarmChange::deserialize(&receipt.vendor.fabric.input).ok()?;
        let alarm = &change.alarm;
        (alarm.process == *bench && alarm.device_id.as_ref() == Some(&self.device_id))
            .then(|| AlarmUpdate::from(&change))
    }

    fn attachments(&self) -> Vec<Attachment> {
        let owner = self.principal.as_ref().map_or("", |it| it.id.as_str());
        let attachment = |artifact: &ArtifactRef| Attachment {
            digest: artifact.digest,
            device_id: self.device_id.clone(),
            owner: owner.to_owned(),
            media_type: artifact.media_type.clone(),
        };
        self.artifacts.iter().map(attachment).collect()
    }
}
