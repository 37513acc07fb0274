//! What a bench is asked in a preflight, and what it finds.

use fabric_plan::{Pace, Plan, Position};
use fabric_schemas::{DeviceId, MhsError};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bench::Actor;

/// Of one step in a loop, the first few problems say all that there is to say.
const MAX_PROBLEMS_OF_STEP: usize = 3;

/// One device's part in a plan. The bench goes through the plan's loops itself, so this is no
/// larger than the plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preflight {
    pub by: Actor,
    pub device_id: DeviceId,
    pub plan: Plan,
    pub pace: Pace,
    /// The places of the steps that the member has found fault with already.
    pub left_out: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepFinding {
    /// Its place in the plan.
    pub step: usize,
    /// With the passes in which it was found.
    pub path: String,
    pub finding: Finding,
}

/// It keeps a step's first few problems of each code, and its first note of each kind.
#[derive(Default)]
pub struct Findings {
    pub all: Vec<StepFinding>,
}

impl Findings {
    pub fn add(&mut self, plan: &Plan, at: &Position, finding: Finding) {
        let own = self.all.iter().filter(|it| it.step == at.step);
        let alike = own.filter(|earlier| match (&earlier.finding, &finding) {
            (Finding::Problem(earlier), Finding::Problem(error)) => earlier.code == error.code,
            (Finding::Note(earlier, _), Finding::Note(kind, _)) => earlier == kind,
            _ => false,
        });
        let most = match finding {
            Finding::Problem(_) => MAX_PROBLEMS_OF_STEP,
            Finding::Note(..) if at.passes.is_empty() => MAX_PROBLEMS_OF_STEP,
            Finding::Note(..) => 1,
        };
        if alike.count() < most {
            let (step, path) = (at.step, plan.path(at));
            self.all.push(StepFinding {
                step,
                path,
                finding,
            });
        }
    }
}

/// Whether a longer pause before the step could put it right.
pub fn is_too_soon(error: &MhsError) -> bool {
    let kind = error.details.get("kind").and_then(Value::as_str);
    matches!(kind, Some("slew" | "rate"))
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
