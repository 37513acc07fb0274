//! Stops, resets, permits, arming and lockouts.

use std::num::NonZeroU64;

use fabric_schemas::chain::Link;
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::manifest::{EstopKind, RiskClass, SafeState};
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::ApprovalEntry;
use fabric_schemas::status::{InterlockStatus, PermitStatus, SafetyStatus};
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Digest, Name, PermitId, ResourceId};
use fabric_schemas::{SessionId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{CommandAdditions, Coverage, SendCommand};
use crate::params::or_absent;
use crate::request::{IntoRequest, Request};

/// Gives the safety state of one device, of those of `session_id`, or of all. `unreachable` is of
/// the latest read. `estop` has its `stops`, `escapes`, and an `epoch` that rises with each stop.
/// See [`output` and `last_cut`](outputs.md#seeing-what-is-on).
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct GetSafetyStatus {
    pub device_id: Option<DeviceId>,
}

impl GetSafetyStatus {
    pub fn of(device: &DeviceId) -> Request<SafetyStatus> {
        let device_id = Some(device.clone());
        Self { device_id }.read_as()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum SafetyReport {
    /// The call covered exactly one device.
    One(Box<SafetyStatus>),
    Several(SafetyOverview),
}

impl SafetyReport {
    /// The status of each device whose bench answered.
    pub fn into_statuses(self) -> Vec<SafetyStatus> {
        match self {
            Self::One(status) => vec![*status],
            Self::Several(overview) => overview.devices,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SafetyOverview {
    #[serde(flatten)]
    pub context: SafetyContext,
    pub safe_state: SafeState,
    pub devices: Vec<SafetyStatus>,
}

/// The worst case over several devices.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SafetyContext {
    pub risk_class: RiskClass,
    pub estop: LatchSummary,
    pub interlocks: Vec<DeviceInterlock>,
    pub permits: Vec<PermitStatus>,
    #[serde(rename = "x-fabric", default)]
    pub coverage: Coverage,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LatchSummary {
    /// Whether any device is latched. Null if none is known to be and some could not be asked.
    pub engaged: Option<bool>,
    pub latching: bool,
    pub kind: EstopKind,
    pub latency_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeviceInterlock {
    pub device_id: DeviceId,
    #[serde(flatten)]
    pub status: InterlockStatus,
}

/// Asks for a [permit](access.md#approvals-and-permits), and gives it once it is approved.
// `approvals` is no parameter: a caller's claim of an approval counts for nothing.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RequestPermit {
    pub device_id: Option<DeviceId>,
    pub capability_id: CapabilityId,
    pub resource: Option<ResourceId>,
    pub input: Option<Value>,
    pub input_digest: Option<Digest>,
    /// 120
    pub ttl_s: Option<NonZeroU64>,
}

impl From<&SendCommand> for RequestPermit {
    fn from(command: &SendCommand) -> Self {
        Self {
            device_id: command.device_id.clone(),
            capability_id: command.capability_id.clone(),
            resource: command.resource.clone(),
            input: command.input.clone(),
            input_digest: None,
            ttl_s: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GrantedPermit {
    pub permit_id: PermitId,
    #[serde(flatten)]
    pub terms: PermitTerms,
    pub scope: PermitScope,
    pub approvals: Vec<ApprovalEntry>,
    pub evidence: Option<Link>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PermitTerms {
    pub capability_id: CapabilityId,
    pub resource: ResourceId,
    pub input_digest: Digest,
    pub expires_at: Timestamp,
    pub single_use: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PermitScope {
    #[serde(flatten)]
    pub terms: PermitTerms,
    pub device_id: DeviceId,
    pub principal: String,
    pub session_id: SessionId,
}

/// Stops devices, and latches. It needs no grant and no session. For several devices, the receipt's
/// `x-vendor.estop.devices` lists each.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct EmergencyStop {
    pub device_id: Option<DeviceId>,
    #[serde(default, deserialize_with = "or_absent")]
    pub reason: Option<String>,
    #[serde(default, deserialize_with = "or_absent")]
    pub command_id: Option<CommandId>,
    /// Of a stop that was sent as a command. It may hold the `reason`.
    #[schemars(skip)]
    pub input: Option<Value>,
}

/// Releases a latched stop; on hardware, only in an operator's session. Nothing resumes. It is
/// refused if a stop has come since `epoch`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResetStop {
    pub device_id: Option<DeviceId>,
    pub command_id: Option<CommandId>,
    #[serde(rename = "x-fabric", default)]
    pub additions: Option<ResetAdditions>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ResetAdditions {
    pub epoch: Option<u64>,
}

/// Takes a device to its [safe state](outputs.md#switching-off), with no latch.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MakeSafe {
    pub device_id: Option<DeviceId>,
    pub command_id: Option<CommandId>,
    #[serde(
        rename = "x-fabric",
        default,
        skip_serializing_if = "CommandAdditions::is_empty"
    )]
    pub additions: CommandAdditions,
}

/// Arms or disarms a device.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ArmDevice {
    pub device_id: DeviceId,
    pub armed: bool,
    pub reason: Reason,
}

/// Puts the caller's lock on a device, or lifts a lock.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LockOutDevice {
    pub device_id: DeviceId,
    pub locked: bool,
    pub reason: Reason,
    /// whose lock to lift, if not the caller's own
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CustodyChanged {
    pub device_id: DeviceId,
    pub lockouts: Vec<OperatorNote>,
    /// Benches that have yet to hear.
    pub pending: Vec<Name>,
}
