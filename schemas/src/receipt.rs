//! The record of one act (`receipt.schema.json`).

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::PermitId;
use crate::chain::Link;
use crate::data::{Turn, Units};
use crate::extension::ExtensionRef;
use crate::manifest::{DeviceState, Mode, RiskClass};
use crate::owner::Cut;
use crate::principal::{Principal, WirePrincipal};
use crate::step::StepMark;
use crate::{
    CapabilityId, CommandId, DeviceId, Digest, EndpointId, Labels, MhsError, Name, Object,
    OperationId, ReceiptId, ResourceId, SessionId, StopId, Timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Accepted,
    Running,
    Completed,
    Failed,
    Rejected,
    Cancelled,
    Unknown,
}

impl Status {
    pub fn is_in_progress(self) -> bool {
        matches!(self, Self::Accepted | Self::Running)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Receipt {
    pub receipt_id: ReceiptId,
    pub command_id: CommandId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operation_id: Option<OperationId>,
    pub session_id: SessionId,
    pub endpoint_id: EndpointId,
    pub device_id: DeviceId,
    pub capability_id: CapabilityId,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resource_ids: Vec<ResourceId>,
    pub input_digest: Digest,
    pub status: Status,
    pub mode: Mode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub principal: Option<WirePrincipal>,
    /// Who approved the permit that the command spent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approvals: Vec<ApprovalEntry>,
    pub accepted_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_revision_before: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_revision_after: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_hash_after: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub effects: Vec<Effect>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub artifacts: Vec<ArtifactRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<MhsError>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cancellation: Option<Cancellation>,
    /// False in the chain. Only the copy that answers a retry says true.
    #[serde(default)]
    pub replayed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    /// Absent from the body that a chain hashes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<Link>,
    #[serde(rename = "x-vendor", default)]
    pub vendor: VendorFields,
}

/// Who asked for what: the part of a receipt that is known before anything happens.
#[derive(Clone, Debug)]
pub struct ReceiptSubject {
    pub endpoint_id: EndpointId,
    pub device_id: DeviceId,
    pub mode: Mode,
    pub principal: Principal,
    pub session_id: SessionId,
    pub labels: Labels,
    pub command_id: CommandId,
    pub capability_id: CapabilityId,
    pub resource: Option<ResourceId>,
    pub input: Value,
}

impl ReceiptSubject {
    pub fn input_digest(&self) -> Digest {
        input_digest(&self.capability_id, self.resource.as_ref(), &self.input)
    }
}

/// The member of `x-vendor` that holds an input whose numbers were put on the instrument's steps.
pub const SENT: &str = "sent";

impl Receipt {
    /// The input as the instrument got it.
    pub fn sent(&self) -> &Value {
        (self.vendor.other.get(SENT)).unwrap_or(&self.vendor.fabric.input)
    }

    /// An `accepted` receipt for `act`, for the writer to fill in.
    pub fn begin(receipt_id: ReceiptId, act: ReceiptSubject, accepted_at: Timestamp) -> Self {
        let digest = act.input_digest();
        Self::begin_hashed(receipt_id, act, digest, accepted_at)
    }

    /// For a caller that has the input's digest already.
    pub fn begin_hashed(
        receipt_id: ReceiptId,
        act: ReceiptSubject,
        input_digest: Digest,
        accepted_at: Timestamp,
    ) -> Self {
        Self {
            receipt_id,
            command_id: act.command_id,
            operation_id: None,
            session_id: act.session_id,
            endpoint_id: act.endpoint_id,
            device_id: act.device_id,
            input_digest,
            capability_id: act.capability_id,
            resource_ids: act.resource.into_iter().collect(),
            status: Status::Accepted,
            mode: act.mode,
            principal: Some((&act.principal).into()),
            approvals: Vec::new(),
            accepted_at,
            started_at: None,
            ended_at: None,
            state_revision_before: None,
            state_revision_after: None,
            state_hash_after: None,
            output: None,
            effects: Vec::new(),
            progress: None,
            artifacts: Vec::new(),
            error: None,
            cancellation: None,
            replayed: false,
            seed: None,
            evidence: None,
            vendor: VendorFields {
                fabric: Origin {
                    input: act.input,
                    labels: act.labels,
                    ..Origin::default()
                },
                ..VendorFields::default()
            },
        }
    }
}

/// An entry of a permit's or a receipt's `approvals`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalEntry {
    pub permit_id: PermitId,
    pub principal: String,
    pub method: ConsentMethod,
    pub approved_at: Timestamp,
    /// The id of the receipt that records the decision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence_ref: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConsentMethod {
    HumanClick,
    DualControl,
    PolicyRule,
}

/// What binds a retry or a permit to one exact command (PROTO-036).
pub fn input_digest(
    capability: &CapabilityId,
    resource: Option<&ResourceId>,
    input: &Value,
) -> Digest {
    Digest::of_bytes(input_document(capability, resource, input).as_bytes())
}

/// The canonical text that [`input_digest`] hashes.
pub fn input_document(
    capability: &CapabilityId,
    resource: Option<&ResourceId>,
    input: &Value,
) -> String {
    #[derive(Serialize)]
    struct Document<'a> {
        capability_id: &'a CapabilityId,
        resource: Option<&'a ResourceId>,
        input: &'a Value,
    }
    crate::json::canonical(&Document {
        capability_id: capability,
        resource,
        input,
    })
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Effect {
    pub kind: String,
    pub summary: String,
    #[serde(default)]
    pub reversible: bool,
    #[serde(default)]
    pub severity: RiskClass,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub irreversible_reason: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Progress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub percent: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ticks: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Cancellation {
    pub requested_at: Timestamp,
    pub requested_by: String,
    pub reason: String,
    pub safe_state_achieved: bool,
}

/// An output that is stored beside its receipt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArtifactRef {
    pub name: String,
    pub digest: Digest,
    pub media_type: String,
    pub size_bytes: u64,
}

/// A receipt's `x-vendor`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct VendorFields {
    pub fabric: Origin,
    /// The `unknown` receipt that this one settles.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reconciles: Option<Reconciles>,
    /// The operator's word that settled it, if no reading did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resolution: Option<Resolution>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estop: Option<StopSummary>,
    /// The act switched off an output that somebody owned, or had left on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut: Option<Cut>,
    /// Members that the specification names for single cases, such as `max_duration_ms`.
    #[serde(flatten)]
    pub other: Object,
}

/// Fields as the bench had last read them before a write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Carried {
    /// When the oldest of them was read.
    pub read_at: Timestamp,
    pub state: DeviceState,
}

/// `x-vendor.fabric`: what lets the record be read without its caller.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Origin {
    pub input: Value,
    /// Those of its call, and of the session in which that was made.
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The step of a plan that made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<Arc<StepMark>>,
    /// Where a labelled call of no plan stands among its caller's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<Turn>,
    /// Of a labelled call or a cut: the facility's record had at least so many receipts when it
    /// began. That puts it after receipts of other benches, with no clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_seq: Option<u64>,
    /// Of the call's values. For a write, `input` also holds for what was `applied`.
    #[serde(skip_serializing_if = "Units::is_empty")]
    pub units: Units,
    /// The command's `x-extensions`, as they were sent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<ExtensionRef>,
    /// The bench that wrote the receipt. Absent from the cluster's own receipts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bench: Option<Name>,
    /// The genesis digest of that bench's chain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chain: Option<Digest>,
    /// Of the device's configuration, whose files an earlier receipt holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub configuration: Option<Digest>,
    /// The stop that this receipt records.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_id: Option<StopId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verification: Option<Verification>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
    /// What was read of the device after the act, if the revision advanced or something is `carried`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<DeviceState>,
    /// The rest of what `state_hash_after` covers, which a write does not read again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub carried: Option<Carried>,
    /// The caller's, or else that of the command's trace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    /// That of the command's trace, where the caller's `trace_id` is another text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub w3c_trace_id: Option<String>,
    /// The bench's clock disagreed with the facility's, so the receipt's times are not to be trusted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub clock_unsynchronised: bool,
}

/// How the bench knows what a command did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verification {
    /// Every value that was sent was read back.
    Verified,
    /// The reading disagreed.
    Mismatch,
    /// There is only the instrument's acknowledgement.
    Unverifiable,
    /// An operator said so.
    Attested,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    pub step: StepKind,
    /// Since `accepted_at`, on a monotonic clock.
    pub at_us: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    Checked,
    Journalled,
    Dispatched,
    Answered,
    ReadBack,
    SafeState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reconciles {
    pub receipt_id: ReceiptId,
    pub status: Status,
    pub mhs_code: crate::Code,
}

impl Reconciles {
    pub fn of(unknown: &Receipt) -> Self {
        let code = unknown.error.as_ref().map(|error| error.code.clone());
        Self {
            receipt_id: unknown.receipt_id,
            status: unknown.status,
            mhs_code: code.unwrap_or(crate::Code::OutcomeUnknown),
        }
    }
}

/// What an operator found of an unknown outcome. The receipt's `ended_at` says when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resolution {
    pub by: String,
    pub applied: bool,
    pub reason: String,
}

impl fmt::Display for Resolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { by, reason, .. } = self;
        let found = match self.applied {
            true => "took effect",
            false => "did not take effect",
        };
        write!(f, "{by} found that the command {found}: {reason}")
    }
}

/// The reason of the error of a command that an operator found not to have taken effect.
pub const NOT_APPLIED: &str = "resolved_not_applied";

/// `x-vendor.estop`: what a stop of several devices did to each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StopSummary {
    pub scope: String,
    pub devices: Vec<DeviceStop>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeviceStop {
    pub device_id: DeviceId,
    pub status: Status,
    /// Absent if the bench could not be reached, or its disk has not taken the receipt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt_id: Option<ReceiptId>,
    #[serde(default)]
    pub safe_state_achieved: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<MhsError>,
}
