//! Checking, running and steering plans.

use std::collections::BTreeMap;
use std::fmt;

use fabric_plan::PlanId;
use fabric_proto::preflight::NoteKind;
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Status;
use fabric_schemas::{
    ApprovalId, CapabilityId, CommandId, DeviceId, Digest, MhsError, Name, Object, ReceiptId,
    Timestamp,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Submits a plan, and waits for its end until the deadline.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunPlan {
    /// the plan's id
    pub command_id: PlanId,
    pub plan: Option<Value>,
    pub composition_ref: Option<Digest>,
    #[serde(default)]
    pub inputs: Object,
    /// 0, at most 100
    #[serde(default)]
    pub priority: u8,
}

/// Reads the text of a plan's file, in TOML or JSON, for a caller that has no parser. A mistake
/// is refused with its line.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadPlan {
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlanDocument {
    pub plan: Value,
    /// What the session that submits it must cover.
    pub device_ids: Vec<DeviceId>,
}

/// Checks a plan against the devices as they are now. Nothing acts.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PreflightPlan {
    pub plan: Value,
    #[serde(default)]
    pub inputs: Object,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PreflightReport {
    pub ok: bool,
    pub composition_digest: Digest,
    pub steps_total: usize,
    pub problems: Vec<PlanProblem>,
    pub notes: Vec<PlanNote>,
    pub disclaimer: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlanProblem {
    pub step: Option<String>,
    pub error: MhsError,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlanNote {
    pub step: Option<String>,
    pub kind: NoteKind,
    pub message: String,
}

/// Shows a plan and its steps.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetPlan {
    pub plan_id: PlanId,
}

/// Lists plans, newest first and without their `steps`: all for an operator, else the caller's.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListPlans {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlanList<T = PlanView> {
    pub plans: Vec<T>,
}

/// Lets the present step end, and begins no other.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PausePlan {
    pub plan_id: PlanId,
    pub reason: Option<Reason>,
}

/// Lets a paused plan go on. Only an operator lifts an operator's pause.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResumePlan {
    pub plan_id: PlanId,
    pub reason: Option<Reason>,
}

/// Ends a plan: it stops its running steps, runs its `finally`, and switches its outputs off.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CancelPlan {
    pub plan_id: PlanId,
    pub reason: Option<Reason>,
    /// false
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skip_finally: bool,
}

/// Says that a person has done the step that a plan waits for.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfirmStep {
    pub plan_id: PlanId,
    /// its `number`
    pub task: usize,
    /// a number for each name in its `enter`
    #[serde(default)]
    pub values: BTreeMap<String, f64>,
    pub note: Option<Reason>,
}

/// Says how a plan goes on after a failed step or an unknown outcome.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DecidePlan {
    pub plan_id: PlanId,
    /// its `number`
    pub question: u32,
    pub decision: PlanDecision,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PlanDecision {
    Continue,
    Skip,
    Retry,
    Compensate,
    Halt,
}

/// A plan as its owner is shown it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlanView {
    pub plan_id: PlanId,
    pub name: Name,
    pub revision: String,
    pub composition_digest: Digest,
    pub principal: String,
    pub priority: u8,
    pub device_ids: Vec<DeviceId>,
    pub state: PlanState,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub steps_done: usize,
    pub steps_total: usize,
    /// Why a queued plan has not begun.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits_for: Option<String>,
    pub approval_id: Option<ApprovalId>,
    pub paused: Option<OperatorNote>,
    pub question: Option<PlanQuestion>,
    /// The steps that wait for a person to do them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<PersonTask>,
    pub error: Option<MhsError>,
    /// The latest output of each step, by its name in the file.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub results: BTreeMap<String, Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepView>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PlanState {
    Queued,
    Running,
    Paused,
    AwaitingApproval,
    AwaitingDecision,
    AwaitingPerson,
    Compensating,
    Finalizing,
    Ending,
    Completed,
    Failed,
    Cancelled,
    Unknown,
}

impl fmt::Display for PlanState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A step that a person is asked to do.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PersonTask {
    pub number: usize,
    pub step: String,
    pub message: String,
    /// The numbers to enter, each with its unit.
    pub enter: BTreeMap<String, String>,
}

/// What an operator is asked to decide.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlanQuestion {
    pub number: u32,
    pub step: String,
    pub kind: StepTrouble,
    /// It is about the step's undo, and not the step itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undo: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command_id: Option<CommandId>,
    /// What `retry` would send. A list of plans leaves out this and what follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<PlannedCommand>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finding: Option<SettledOutcome>,
    /// The decisions that fit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub answers: Vec<PlanAnswer>,
}

/// How an unknown outcome has since been settled at its bench.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SettledOutcome {
    pub status: Status,
    pub message: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlanAnswer {
    pub decision: PlanDecision,
    pub effect: String,
    /// The first undos of `compensate`, in their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sends: Vec<PlannedCommand>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlannedCommand {
    pub step: String,
    pub device_id: DeviceId,
    pub capability_id: CapabilityId,
    pub input: Value,
    /// By the input's field.
    pub units: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepTrouble {
    Failed,
    Unknown,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct StepView {
    /// It rises with each attempt. A pending step has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<usize>,
    pub name: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undo: bool,
    /// `pending`, `skipped`, or the status of its receipt.
    pub state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_id: Option<DeviceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command_id: Option<CommandId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt_id: Option<ReceiptId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<MhsError>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Timestamp>,
}
