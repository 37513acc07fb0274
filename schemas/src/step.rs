//! Which step of a plan a receipt belongs to.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::CommandId;

/// Only the leader that runs a plan sets it, so no caller can pass its own work off as a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepMark {
    pub plan_id: CommandId,
    /// The step's name in the plan's file.
    pub name: String,
    /// With the routines and passes that it stands in: `points/17/measure`.
    pub path: String,
    /// Sorted as lists, positions give the order of the run, with branches one after another.
    pub position: Vec<u64>,
    /// Outermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub loops: Vec<LoopMark>,
    /// It rises through the run, so of two tries at one position the later has the higher.
    pub attempt: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undo: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LoopMark {
    /// The name of the step that loops.
    pub step: String,
    /// That of its variable, or else that of the step.
    pub name: String,
    /// From 1.
    pub pass: u64,
    /// That of its variable, or else the pass.
    pub value: Value,
}
