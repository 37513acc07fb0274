//! A plan: steps across benches, with its routines written out and its mistakes ruled out.

mod compile;
mod document;
mod placeholder;
mod step;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;

use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, MhsError, Name, Object, ResourceId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::compile::PlanMistake;
pub use self::document::{read, schema};

/// The version of a plan's format.
pub const VERSION: u32 = 1;
/// The class of a plan's own receipt.
pub const CLASS: &str = "cap.internal.composition_run.v1";

/// The largest plan, in canonical form and with the inputs of its run.
const MAX_DOCUMENT_BYTES: usize = 64 * 1024;
/// Of all steps with their routines written out, and of one step's input with its values filled in.
const MAX_EXPANDED_BYTES: usize = 256 * 1024;
const MAX_STEPS: usize = 256;
const MAX_NESTING: usize = 4;
const MAX_WAIT_MS: u64 = 86_400_000;
const MIN_EVERY_MS: u64 = 10;
/// How often a condition is read, if its step does not say.
pub const DEFAULT_EVERY_MS: u64 = 200;
/// What a placeholder calls the plan's inputs.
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
    /// With the routines that it stands in: `fill/2/dose`.
    pub name: String,
    pub work: Work,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Command {
        device_id: DeviceId,
        action: Action,
        undo: Option<Action>,
    },
    Until {
        device_id: DeviceId,
        resource: Option<ResourceId>,
        condition: Condition,
    },
    DelayMs(u64),
}

/// A command whose input may hold placeholders. A write is a command of the configure class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Action {
    pub capability_id: CapabilityId,
    pub resource: Option<ResourceId>,
    pub input: Value,
    /// Its binding says that it may be repeated, so it does not count on what came before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_idempotent: bool,
}

/// A placeholder that stands for a part of a step's output.
pub struct OutputUse<'a> {
    pub text: &'a str,
    pub of: &'a Step,
    pub path: Vec<&'a str>,
}

/// A reading to wait for: one that equals a value, or lies within `min` and `max`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    pub field: String,
    pub equals: Option<Value>,
    pub min: Option<f64>,
    pub max: Option<f64>,
    #[schemars(range(min = 1, max = MAX_WAIT_MS))]
    pub timeout_ms: u64,
    #[schemars(range(min = MIN_EVERY_MS, max = MAX_WAIT_MS), extend("default" = DEFAULT_EVERY_MS))]
    pub every_ms: Option<u64>,
}

impl Condition {
    pub fn holds(&self, value: &Value) -> bool {
        let number = value.as_f64();
        let is_same = |wanted: &Value| match wanted.as_f64() {
            Some(wanted) => number == Some(wanted),
            None => wanted == value,
        };
        self.equals.as_ref().is_none_or(is_same)
            && self.min.is_none_or(|min| number.is_some_and(|n| n >= min))
            && self.max.is_none_or(|max| number.is_some_and(|n| n <= max))
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bounds = [
            self.equals.as_ref().map(|wanted| format!("is {wanted}")),
            self.min.map(|min| format!("is at least {min}")),
            self.max.map(|max| format!("is at most {max}")),
        ];
        let bounds: Vec<_> = bounds.into_iter().flatten().collect();
        write!(f, "{} {}", self.field, bounds.join(" and "))
    }
}

impl Step {
    /// Its name in the file, which placeholders use.
    fn own_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    pub fn device(&self) -> Option<&DeviceId> {
        match &self.work {
            Work::Command { device_id, .. } | Work::Until { device_id, .. } => Some(device_id),
            Work::DelayMs(_) => None,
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
}

impl Plan {
    pub fn devices(&self) -> BTreeSet<&DeviceId> {
        self.steps.iter().filter_map(Step::device).collect()
    }

    /// The place of the step that a placeholder in a step's command or undo means by `name`.
    fn source(&self, step: usize, is_undo: bool, name: &str) -> Option<usize> {
        let earlier = self.steps.get(..step + usize::from(is_undo))?;
        earlier.iter().rposition(|it| it.own_name() == name)
    }

    /// What a step's command or undo takes from outputs.
    pub fn uses(&self, step: usize, is_undo: bool) -> Vec<OutputUse<'_>> {
        let action = self.steps.get(step).and_then(|it| it.action(is_undo));
        let all = action
            .into_iter()
            .flat_map(|it| placeholder::all(&it.input));
        let uses = all.filter_map(|(text, parsed)| {
            let parsed = parsed.ok()?;
            let of = &self.steps[self.source(step, is_undo, parsed.source)?];
            let path = parsed.path();
            Some(OutputUse { text, of, path })
        });
        uses.collect()
    }

    /// The input of a step's command or undo. `output` gives that of a step that has completed.
    pub fn input_of<'a>(
        &'a self,
        step: usize,
        is_undo: bool,
        output: impl Fn(usize) -> Option<&'a Value>,
    ) -> Result<Value, MhsError> {
        let action = self.steps.get(step).and_then(|it| it.action(is_undo));
        let template = action.map_or(&Value::Null, |action| &action.input);
        let look_up = |source: &str, member: &str| {
            if source == INPUTS {
                return self.inputs.get(member);
            }
            output(self.source(step, is_undo, source)?)?.get(member)
        };
        placeholder::fill(template, look_up)
            .map_err(|why| MhsError::new(Code::InputInvalid, why).reason("placeholder_unfilled"))
    }
}
