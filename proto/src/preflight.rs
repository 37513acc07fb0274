//! What a bench is asked in a preflight, and what it finds.

use fabric_plan::Condition;
use fabric_schemas::{CapabilityId, DeviceId, MhsError, ResourceId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bench::Actor;

/// One device's part in a plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preflight {
    pub by: Actor,
    pub device_id: DeviceId,
    pub steps: Vec<PreflightStep>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PreflightStep {
    /// Its place in the plan.
    pub step: usize,
    /// The least time that can have passed since the plan began.
    pub at_ms: u64,
    pub resource: ResourceId,
    pub action: PreflightAction,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PreflightAction {
    /// With no input if that depends on an earlier output.
    Command(CapabilityId, Option<Value>),
    /// Nobody knows in what state it would find the device, so only its input is checked.
    Undo(CapabilityId, Value),
    Until(Condition),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Problem(MhsError),
    Note(NoteKind, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NoteKind {
    Approval,
    Unchecked,
    Assumed,
    Queued,
}
