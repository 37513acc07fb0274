//! A device's safety declarations.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::LimitMap;
use crate::CapabilityId;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum RiskClass {
    #[default]
    R0,
    R1,
    R2,
    R3,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Safety {
    pub risk_class: RiskClass,
    /// Limits by capability id or pattern.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub envelope: BTreeMap<String, LimitMap>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interlocks: Vec<Interlock>,
    /// Capability ids or patterns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires_permit: Vec<String>,
    pub estop: Estop,
    pub safe_state: SafeState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Estop {
    pub kind: EstopKind,
    pub latching: bool,
    /// What the driver's `stop` does, or None if it has nothing to send.
    #[serde(default)]
    pub native: Option<String>,
    /// How long a stop may take before it is reported as failed.
    #[serde(default = "Estop::default_latency_ms")]
    pub latency_ms: u64,
    /// Where the independent physical stop is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub physical_ref: Option<String>,
    /// The command that enables the device again after a reset (CORE-086).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reenable: Option<CapabilityId>,
    /// Why a stop cannot be undone until the bench restarts (CORE-087).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terminal: Option<String>,
}

impl Estop {
    pub fn software(native: Option<&str>) -> Self {
        Self {
            kind: EstopKind::Software,
            latching: true,
            native: native.map(str::to_owned),
            latency_ms: Self::default_latency_ms(),
            physical_ref: None,
            reenable: None,
            terminal: None,
        }
    }

    fn default_latency_ms() -> u64 {
        1000
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EstopKind {
    Hardware,
    Software,
    Both,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SafeState {
    pub description: String,
    /// Actions that the stop path calls, with empty input, after the native stop.
    #[serde(default)]
    pub achieved_by: Vec<CapabilityId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interlock {
    pub id: String,
    pub description: String,
    pub source: InterlockSource,
    /// The capability ids or patterns that it gates. Without any it only informs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required_for: Vec<String>,
    #[serde(default)]
    pub reset_exempt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum InterlockSource {
    Hardware,
    Software,
    Operator,
    Simulated,
}

/// Only `Closed` permits actuation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum InterlockState {
    Closed,
    Open,
    #[default]
    Unknown,
}

/// An interlock as an error names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InterlockReading {
    pub id: String,
    pub state: InterlockState,
    #[serde(default)]
    pub description: String,
}
