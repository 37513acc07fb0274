//! A plan as its owner is shown it.

use fabric_plan::{Plan, PlanId};
use fabric_schemas::custody::Tag;
use fabric_schemas::receipt::Status;
use fabric_schemas::{ApprovalId, Code, CommandId, DeviceId, Digest, MhsError, Name};
use fabric_schemas::{ReceiptId, Timestamp};
use serde::Serialize;
use serde_json::Value;

use crate::state::{Doubt, HeldPlan, State, Turn, Verdict};

#[derive(Serialize)]
pub struct View<'a> {
    #[serde(skip)]
    held: &'a HeldPlan,
    plan_id: PlanId,
    name: &'a Name,
    revision: &'a str,
    composition_digest: Digest,
    principal: &'a str,
    priority: u8,
    device_ids: Vec<&'a DeviceId>,
    pub state: String,
    submitted_at: Timestamp,
    started_at: Option<Timestamp>,
    ended_at: Option<Timestamp>,
    pub steps_done: usize,
    pub steps_total: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits_for: Option<String>,
    approval_id: Option<&'a ApprovalId>,
    paused: Option<&'a Tag>,
    question: Option<Question<'a>>,
    error: Option<MhsError>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    steps: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Question<'a> {
    number: u32,
    step: &'a str,
    kind: Doubt,
}

#[derive(Default, Serialize)]
struct Entry<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    undo: bool,
    state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    device_id: Option<&'a DeviceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    command_id: Option<CommandId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    receipt_id: Option<ReceiptId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<&'a Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a MhsError>,
    #[serde(skip_serializing_if = "Option::is_none")]
    started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ended_at: Option<Timestamp>,
}

impl<'a> Entry<'a> {
    fn pending(plan: &'a Plan, step: usize) -> Self {
        Self {
            name: &plan.steps[step].name,
            state: "pending".to_owned(),
            device_id: plan.steps[step].device(),
            ..Self::default()
        }
    }

    fn of(plan: &'a Plan, turn: &'a Turn) -> Self {
        Self {
            undo: turn.is_undo,
            state: turn.status.to_string(),
            command_id: turn.command_id,
            receipt_id: turn.receipt_id,
            output: turn.output.as_ref(),
            error: turn.error.as_ref(),
            started_at: Some(turn.started_at),
            ended_at: turn.ended_at,
            ..Self::pending(plan, turn.step)
        }
    }
}

/// How a plan that has its verdict ends. While a step's outcome is unknown, so is the plan's (P3).
pub fn outcome(held: &HeldPlan) -> Option<(Status, Option<MhsError>)> {
    let (verdict, turns) = (held.course.verdict.as_ref()?, &held.course.turns);
    if let Some(turn) = turns.iter().find(|it| it.status == Status::Unknown) {
        let name = &held.charter.plan.steps[turn.step].name;
        let message = format!("the plan has ended, and the outcome of step `{name}` is unknown");
        let error = MhsError::new(Code::OutcomeUnknown, message)
            .detail("step", name)
            .detail("command_id", turn.command_id);
        return Some((Status::Unknown, Some(error)));
    }
    Some(match verdict {
        Verdict::Completed => (Status::Completed, None),
        Verdict::Failed(cause) => (Status::Failed, Some(cause.clone())),
        Verdict::Cancelled(tag) => {
            let error = MhsError::new(Code::OutcomeAborted, format!("it was cancelled {tag}"));
            (Status::Cancelled, Some(error.reason("cancelled")))
        }
    })
}

pub fn of<'a>(held: &'a HeldPlan, state: &'a State, now: Timestamp) -> View<'a> {
    let (charter, course, plan) = (&held.charter, &held.course, &held.charter.plan);
    let approval = state.live_approvals(now).find(|it| {
        it.is_pending() && it.petition.subject.session_id.as_ref() == Some(&charter.session.id)
    });
    let question = course.question.zip(course.turns.last());
    let (status, error) = outcome(held).unzip();
    let phase = match status {
        Some(_) if held.is_live() => "ending",
        _ if question.is_some() => "awaiting_decision",
        _ if approval.is_some() => "awaiting_approval",
        _ if course.paused.is_some() && course.running().is_none() => "paused",
        _ if held.is_queued() => "queued",
        _ if course.is_compensating => "compensating",
        _ => "running",
    };
    let waits_for = (phase == "queued" && held.is_live()).then(|| {
        let cover = state.topology.cover(&charter.acted_on, &state.directory);
        let otherwise = || "it starts as soon as the leader reaches all of its benches".to_owned();
        state.obstacle(held, &cover, now).unwrap_or_else(otherwise)
    });
    let is_done = |turn: &&Turn| !turn.is_undo && turn.status == Status::Completed;
    View {
        held,
        plan_id: charter.id,
        name: &plan.name,
        revision: &plan.revision,
        composition_digest: charter.digest,
        principal: &charter.session.principal.id,
        priority: charter.priority,
        device_ids: charter.session.devices.keys().collect(),
        state: (status.filter(|_| !held.is_live())).map_or(phase.to_owned(), |it| it.to_string()),
        submitted_at: charter.submitted_at,
        started_at: course.started_at,
        ended_at: course.ended_at,
        steps_done: course.turns.iter().filter(is_done).count(),
        steps_total: plan.steps.len(),
        waits_for,
        approval_id: approval.map(|it| &it.approval_id),
        paused: course.paused.as_ref().map(|pause| &pause.tag),
        question: question.map(|(kind, turn)| Question {
            number: course.question_number(),
            step: &plan.steps[turn.step].name,
            kind,
        }),
        error: error.flatten().or(course.failure.clone()),
        steps: Vec::new(),
    }
}

impl View<'_> {
    pub fn with_steps(mut self) -> Self {
        let (plan, turns) = (&self.held.charter.plan, &self.held.course.turns);
        let begun = turns.iter().map(|turn| turn.step + 1).max().unwrap_or(0);
        (self.steps).extend(turns.iter().map(|turn| Entry::of(plan, turn)));
        (self.steps).extend((begun..plan.steps.len()).map(|step| Entry::pending(plan, step)));
        self
    }
}
