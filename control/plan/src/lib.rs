//! A plan: steps across benches, with its routines written out and its mistakes ruled out.
//!
//! The tree of a plan is kept as a list in the order of its file. A loop, a condition or a set of
//! branches is a few [`Work`]s around the steps that it governs, so no loop is ever unrolled, and
//! a [`Position`] says where a run is.

mod compile;
mod condition;
mod document;
mod expression;
mod flow;
mod references;
mod scope;
mod step;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fabric_schemas::manifest::Ramp;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Name, Object, ResourceId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::compile::PlanMistake;
pub use self::condition::{Condition, Quantity};
pub use self::document::{read, schema};
use self::expression::Expressions;
pub use self::flow::{Pace, Position, Visit};
pub use self::references::OutputUse;
pub use self::scope::{Outputs, Scope, Unfilled};

/// The version of a plan's format.
pub const VERSION: u32 = 1;
/// The class of a plan's own receipt.
pub const CLASS: &str = "cap.internal.composition_run.v1";
/// The whole language in brief, for a model.
pub const LANGUAGE: &str = include_str!("language.md");

/// The largest plan, in canonical form and with the inputs of its run.
const MAX_DOCUMENT_BYTES: usize = 64 * 1024;
/// Of all steps with their routines written out, and of one step's input with its values filled in.
const MAX_EXPANDED_BYTES: usize = 512 * 1024;
/// With routines written out, and each loop's steps counted once.
const MAX_STEPS: usize = 1024;
/// With every pass of every loop.
const MAX_RUN_STEPS: u64 = 10_000_000;
/// A run of up to this many steps remembers all of them, and a longer one can undo this many.
const MAX_REMEMBERED_STEPS: u64 = 256;
const MAX_BRANCHES: usize = 16;
const MAX_GUARDS: usize = 16;
const MAX_NESTING: usize = 8;
const DAY_S: u64 = 86_400;
const LIFE_S: u64 = 90 * DAY_S;
const MAX_WAIT_MS: u64 = LIFE_S * 1000;
const MIN_EVERY_MS: u64 = 10;
/// How often a condition is read, if its step does not say.
pub const DEFAULT_EVERY_MS: u64 = 200;
/// How long a guard may go without a good reading, if it does not say.
const DEFAULT_GUARD_TIMEOUT_MS: u64 = 10_000;
/// What an expression calls the plan's inputs.
const INPUTS: &str = "inputs";

/// The `command_id` of the call that submitted the plan.
pub type PlanId = CommandId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub name: Name,
    pub revision: String,
    pub on_failure: OnFailure,
    /// The defaults, with this run's values in their place.
    pub inputs: Object,
    pub steps: Vec<Step>,
    #[serde(default)]
    pub guards: Vec<Guard>,
    /// The devices that its author says are simulated.
    #[serde(default)]
    pub simulated: BTreeSet<DeviceId>,
    /// How long it may last, from its submission.
    #[serde(default = "life_s_of_first_release")]
    pub life_s: u64,
    #[serde(skip)]
    expressions: Expressions,
}

fn life_s_of_first_release() -> u64 {
    7 * DAY_S
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    #[default]
    Halt,
    Compensate,
    Ask,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// With the steps that run it: `fill/dose`.
    pub name: String,
    pub work: Work,
    /// The places of the loops around it, outermost first.
    #[serde(default)]
    pub loops: Vec<usize>,
}

/// A `usize` here is a place in [`Plan::steps`], and an `end` is the first place after a construct.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "most steps are commands")]
pub enum Work {
    Command {
        device_id: DeviceId,
        action: Action,
        undo: Option<Action>,
    },
    Read {
        device_id: DeviceId,
        resource: Option<ResourceId>,
    },
    Until {
        device_id: DeviceId,
        resource: Option<ResourceId>,
        condition: Condition<Quantity>,
    },
    DelayMs(Quantity),
    Person {
        message: String,
        /// The numbers that the person enters, each with its unit.
        enter: BTreeMap<String, String>,
        timeout_ms: Option<u64>,
    },
    /// The run goes on at `end` unless the condition holds.
    If {
        condition: String,
        end: usize,
    },
    Loop {
        passes: u64,
        variable: Option<Variable>,
        end: usize,
    },
    /// The last of a loop. With `until`, the loop ends once that holds, and fails if it never does.
    Next {
        start: usize,
        until: Option<String>,
    },
    /// Its branches begin at these places, and run side by side.
    Fork {
        branches: Vec<usize>,
        end: usize,
    },
    /// The last of a branch.
    Join {
        fork: usize,
    },
    /// What follows runs however the steps before it end.
    Finally,
}

/// A command whose input may hold expressions. A write is a command of the configure class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Action {
    pub capability_id: CapabilityId,
    /// What the document has in place of an id. Only the device can tell which is meant, and until
    /// that has been looked up, `capability_id` is one that no device binds.
    #[serde(skip)]
    pub short_name: Option<String>,
    pub resource: Option<ResourceId>,
    pub input: Value,
    /// Its binding says that it may be repeated, so it does not count on what came before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_idempotent: bool,
    /// It only measures, so it leaves nothing to undo.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_reads: bool,
    #[serde(default)]
    pub ramp: Option<Ramp>,
    /// Members of the input that must lie in these ranges, or the command is not sent.
    #[serde(default)]
    pub within: BTreeMap<String, Bounds>,
    /// The plan's own approval shows every input that it can have, and so stands for it.
    #[serde(default)]
    pub is_in_approval: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Bounds {
    pub min: f64,
    pub max: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variable {
    pub name: Name,
    pub values: Values,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Values {
    /// Evenly spaced, with both ends.
    Range(Quantity, Quantity),
    List(Vec<Value>),
}

/// A condition that must hold for as long as the run is among `steps`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Guard {
    pub device_id: DeviceId,
    pub resource: Option<ResourceId>,
    pub condition: Condition<Quantity>,
    pub steps: Range<usize>,
}

impl Step {
    /// Its name in the file, which expressions use.
    pub fn own_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    pub fn device(&self) -> Option<&DeviceId> {
        match &self.work {
            Work::Command { device_id, .. }
            | Work::Read { device_id, .. }
            | Work::Until { device_id, .. } => Some(device_id),
            _ => None,
        }
    }

    /// Its command, or the one that undoes it.
    pub fn action(&self, is_undo: bool) -> Option<&Action> {
        match &self.work {
            Work::Command { undo, .. } if is_undo => undo.as_ref(),
            Work::Command { action, .. } => Some(action),
            _ => None,
        }
    }

    pub fn has_output(&self) -> bool {
        self.device().is_some() || matches!(self.work, Work::Person { .. })
    }

    /// Whether its author would count it as a step. The others only steer the run.
    pub fn is_counted(&self) -> bool {
        self.has_output() || matches!(self.work, Work::DelayMs(_))
    }

    /// Whether the leader must carry it out. A run passes the others by itself.
    pub fn needs_leader(&self) -> bool {
        !matches!(
            self.work,
            Work::Loop { .. }
                | Work::Next { until: None, .. }
                | Work::Fork { .. }
                | Work::Join { .. }
        )
    }
}

impl Plan {
    pub fn devices(&self) -> BTreeSet<&DeviceId> {
        let guarded = self.guards.iter().map(|guard| &guard.device_id);
        (self.steps.iter().filter_map(Step::device).chain(guarded)).collect()
    }

    /// What the session that submits it must cover. A session has one mode, so that leaves out
    /// the simulated devices if there are others.
    pub fn session_devices(&self) -> BTreeSet<&DeviceId> {
        let mut devices = self.devices();
        if devices.iter().any(|id| !self.simulated.contains(*id)) {
            devices.retain(|id| !self.simulated.contains(*id));
        }
        devices
    }
}
