//! What holds a device now: its latch, interlocks, permits, lease and budgets.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::custody::DeviceControls;
use crate::manifest::{
    EstopKind, InterlockSource, InterlockState, Mode, RiskClass, SafeState, Window,
};
use crate::owner::{Cut, OutputState, OutputStatus};
use crate::receipt::Progress;
use crate::{CapabilityId, CommandId, DeviceId, Object, OperationId, PermitId, Timestamp};

/// The result of `mhs.safety.status` for one device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SafetyStatus {
    pub device_id: DeviceId,
    pub mode: Mode,
    pub risk_class: RiskClass,
    pub armed: bool,
    /// The latest read, by anybody, did not reach the instrument.
    #[serde(default)]
    pub unreachable: bool,
    pub estop: EstopStatus,
    /// Null while the device is in its safe state.
    #[serde(default)]
    pub output: Option<OutputStatus>,
    /// It is shown until the next command acts.
    #[serde(default)]
    pub last_cut: Option<Cut>,
    pub interlocks: Vec<InterlockStatus>,
    pub permits: Vec<PermitStatus>,
    pub safe_state: SafeState,
    pub cumulative: Vec<BudgetStatus>,
    /// Commands whose outcome is unknown and still open.
    pub unsettled: Vec<CommandId>,
    #[serde(flatten)]
    pub custody: DeviceControls,
    #[serde(default)]
    pub lease: Option<LeaseStatus>,
    /// The day on which its calibration ran out, if it has.
    #[serde(default)]
    pub calibration_overdue: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub main_reading: Option<MainReading>,
    /// An operator sees every operation, and anybody else their own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub running: Vec<RunningOperation>,
}

/// The number that says most about a device, from its bench's latest read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MainReading {
    pub field: String,
    /// Null if its quality was not `GOOD`.
    pub value: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    pub age_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RunningOperation {
    pub operation_id: OperationId,
    pub command_id: CommandId,
    pub capability_id: CapabilityId,
    pub principal: String,
    /// Only its numbers, flags and short texts.
    pub input: Object,
    /// The plan whose step it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan_id: Option<CommandId>,
    pub elapsed_ms: u64,
    pub progress: Progress,
    pub cancellable: bool,
    /// Who has asked it to end. The instrument has yet to confirm that it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cancelled_by: Option<String>,
}

impl SafetyStatus {
    /// Whether its bench has ordered the safe state, and the instrument has not confirmed it.
    pub fn may_still_be_on(&self) -> bool {
        let state = self.output.as_ref().map(|on| on.state);
        state == Some(OutputState::SwitchingOff) || self.estop.engaged && !self.estop.confirmed
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PermitStatus {
    pub permit_id: PermitId,
    pub capability_id: CapabilityId,
    pub expires_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LeaseStatus {
    pub principal: String,
    pub epoch: u64,
    pub remaining_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EstopStatus {
    pub engaged: bool,
    pub latching: bool,
    pub kind: EstopKind,
    pub latency_ms: u64,
    /// The stop path has succeeded since this latch was set or restored.
    pub confirmed: bool,
    pub persisted: bool,
    /// The latch was set before the bench last started.
    pub restored: bool,
    pub terminated: bool,
    /// It rises with every stop, also with one that finds the device latched.
    #[serde(default)]
    pub epoch: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engaged_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engaged_at: Option<Timestamp>,
    /// Each stop since the last reset, oldest first. The three members above are the first one's.
    #[serde(default)]
    pub stops: Vec<ActiveStop>,
    /// How often the instrument has been found out of its safe state under this latch.
    #[serde(default)]
    pub escapes: u64,
}

/// One of the stops that hold a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ActiveStop {
    pub reason: String,
    pub engaged_by: String,
    pub engaged_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InterlockStatus {
    pub id: String,
    pub state: InterlockState,
    pub description: String,
    pub source: InterlockSource,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BudgetStatus {
    pub capability_id: CapabilityId,
    pub path: String,
    pub window: Window,
    pub used: f64,
    pub limit: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
}
