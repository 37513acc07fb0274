//! The checks that a binding declares beyond the specification's limits.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Steps;
use crate::ResourceId;
use crate::extension::ExtensionRef;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Guards {
    /// Whether doing it twice is the same as doing it once. If absent, only writes are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotent: Option<bool>,
    /// By input field.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub slew: BTreeMap<String, Slew>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rates: Vec<Rate>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub preconditions: Vec<Precondition>,
    /// By input field.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub readback: BTreeMap<String, Readback>,
    /// By input field.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub steps: BTreeMap<String, Steps>,
    /// The extension profile that gives the command its meaning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extension: Option<ExtensionRef>,
}

/// Within any `per_ms`, no two values of the field lie more than `max_change` apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Slew {
    pub max_change: f64,
    pub per_ms: u64,
    /// The state field that shows the present value, if it is named unlike the input's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_field: Option<String>,
}

/// Asks that a write reach its values in small steps, as one long operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ramp {
    /// It takes at least this long. Without it, it goes as fast as the slew limit lets it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub over_ms: Option<u64>,
}

/// At most `max_calls` are dispatched within any `per_ms`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rate {
    pub max_calls: u32,
    pub per_ms: u64,
    /// Counts only the calls that set this input field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when_set: Option<String>,
}

/// A `GOOD` reading, no older than `max_age_ms`, must satisfy every test given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Precondition {
    /// The binding's own resource if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource: Option<ResourceId>,
    pub field: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub equals: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
    pub max_age_ms: u64,
    /// What must be true, in words: "the protection has not tripped".
    pub description: String,
    /// Applies only to the calls that set this input field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when_set: Option<String>,
}

/// After `settle_ms` the state must show the value that was sent, by `timeout_ms` at the latest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Readback {
    /// The state field to read, if it is named unlike the input's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_field: Option<String>,
    pub tolerance: f64,
    pub settle_ms: u64,
    pub timeout_ms: u64,
}

/// What a device does while its bench cannot reach the control cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LinkLoss {
    /// Running work goes on until it or its session ends.
    #[default]
    UntilSessionEnds,
    /// The device goes to its safe state once the cluster has been away this many milliseconds.
    StopAfterMs(u64),
    /// Running work outlives its session, within its `max_duration_ms`.
    Finish,
}
