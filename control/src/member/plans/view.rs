//! A plan as its owner is shown it.

use fabric_control_core::state::{Attempt, PlanEntry, QuestionKind, State, Verdict};
use fabric_plan::{Plan, PlanId};
use fabric_schemas::custody::Tag;
use fabric_schemas::receipt::Status;
use fabric_schemas::{ApprovalId, Code, CommandId, DeviceId, Digest, MhsError, Name};
use fabric_schemas::{ReceiptId, Timestamp};
use serde::Serialize;
use serde_json::Value;

#[derive(Serialize)]
pub struct View<'a> {
    #[serde(skip)]
    held: &'a PlanEntry,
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
    kind: QuestionKind,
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

    fn of(plan: &'a Plan, attempt: &'a Attempt) -> Self {
        Self {
            undo: attempt.is_undo,
            state: attempt.status.to_string(),
            command_id: attempt.command_id,
            receipt_id: attempt.receipt_id,
            output: attempt.output.as_ref(),
            error: attempt.error.as_ref(),
            started_at: Some(attempt.started_at),
            ended_at: attempt.ended_at,
            ..Self::pending(plan, attempt.step)
        }
    }
}

/// How a plan that has its verdict ends. While a step's outcome is unknown, so is the plan's (P3).
pub fn outcome(held: &PlanEntry) -> Option<(Status, Option<MhsError>)> {
    let (verdict, attempts) = (held.progress.verdict.as_ref()?, &held.progress.attempts);
    if let Some(attempt) = attempts.iter().find(|it| it.status == Status::Unknown) {
        let name = &held.spec.plan.steps[attempt.step].name;
        let message = format!("the plan has ended, and the outcome of step `{name}` is unknown");
        let error = MhsError::new(Code::OutcomeUnknown, message)
            .detail("step", name)
            .detail("command_id", attempt.command_id);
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

pub fn of<'a>(held: &'a PlanEntry, state: &'a State, now: Timestamp) -> View<'a> {
    let (spec, progress, plan) = (&held.spec, &held.progress, &held.spec.plan);
    let approval = state.live_approvals(now).find(|it| {
        it.is_pending() && it.petition.subject.session_id.as_ref() == Some(&spec.session.id)
    });
    let question = progress.question.zip(progress.attempts.last());
    let (status, error) = outcome(held).unzip();
    let phase = match status {
        Some(_) if held.is_live() => "ending",
        _ if question.is_some() => "awaiting_decision",
        _ if approval.is_some() => "awaiting_approval",
        _ if progress.paused.is_some() && progress.running().is_none() => "paused",
        _ if held.is_queued() => "queued",
        _ if progress.is_compensating => "compensating",
        _ => "running",
    };
    let waits_for = (phase == "queued" && held.is_live()).then(|| {
        let cover = state.topology.cover(&spec.acted_on, &state.directory);
        let otherwise = || "it starts as soon as the leader reaches all of its benches".to_owned();
        state.obstacle(held, &cover, now).unwrap_or_else(otherwise)
    });
    let is_done = |attempt: &&Attempt| !attempt.is_undo && attempt.status == Status::Completed;
    View {
        held,
        plan_id: spec.id,
        name: &plan.name,
        revision: &plan.revision,
        composition_digest: spec.digest,
        principal: &spec.session.principal.id,
        priority: spec.priority,
        device_ids: spec.session.devices.keys().collect(),
        state: (status.filter(|_| !held.is_live())).map_or(phase.to_owned(), |it| it.to_string()),
        submitted_at: spec.submitted_at,
        started_at: progress.started_at,
        ended_at: progress.ended_at,
        steps_done: progress.attempts.iter().filter(is_done).count(),
        steps_total: plan.steps.len(),
        waits_for,
        approval_id: approval.map(|it| &it.approval_id),
        paused: progress.paused.as_ref().map(|pause| &pause.tag),
        question: question.map(|(kind, attempt)| Question {
            number: progress.question_number(),
            step: &plan.steps[attempt.step].name,
            kind,
        }),
        error: error.flatten().or(progress.failure.clone()),
        steps: Vec::new(),
    }
}

impl View<'_> {
    pub fn with_steps(mut self) -> Self {
        let (plan, attempts) = (&self.held.spec.plan, &self.held.progress.attempts);
        let begun = attempts
            .iter()
            .map(|attempt| attempt.step + 1)
            .max()
            .unwrap_or(0);
        (self.steps).extend(attempts.iter().map(|attempt| Entry::of(plan, attempt)));
        (self.steps).extend((begun..plan.steps.len()).map(|step| Entry::pending(plan, step)));
        self
    }
}
