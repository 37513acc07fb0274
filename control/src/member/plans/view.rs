//! A plan as its owner is shown it.

use fabric_control_core::state::{Attempt, PlanEntry, QuestionKind, State, Verdict};
use fabric_facade::methods::{PlanQuestion, PlanState, PlanView, StepTrouble, StepView};
use fabric_plan::Plan;
use fabric_schemas::Timestamp;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError};

fn pending_step(plan: &Plan, step: usize) -> StepView {
    StepView {
        name: plan.steps[step].name.clone(),
        state: "pending".to_owned(),
        device_id: plan.steps[step].device().cloned(),
        ..StepView::default()
    }
}

fn attempted_step(plan: &Plan, attempt: &Attempt) -> StepView {
    StepView {
        undo: attempt.is_undo,
        state: attempt.status.to_string(),
        command_id: attempt.command_id,
        receipt_id: attempt.receipt_id,
        output: attempt.output.clone(),
        error: attempt.error.clone(),
        started_at: Some(attempt.started_at),
        ended_at: attempt.ended_at,
        ..pending_step(plan, attempt.step)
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

pub fn of(held: &PlanEntry, state: &State, now: Timestamp) -> PlanView {
    let (spec, progress, plan) = (&held.spec, &held.progress, &held.spec.plan);
    let approval = state.live_approvals(now).find(|it| {
        it.is_pending() && it.petition.subject.session_id.as_ref() == Some(&spec.session.id)
    });
    let question = progress.question.zip(progress.attempts.last());
    let (status, error) = outcome(held).unzip();
    let phase = match status {
        Some(_) if held.is_live() => PlanState::Ending,
        Some(Status::Completed) => PlanState::Completed,
        Some(Status::Cancelled) => PlanState::Cancelled,
        Some(Status::Unknown) => PlanState::Unknown,
        Some(_) => PlanState::Failed,
        _ if question.is_some() => PlanState::AwaitingDecision,
        _ if approval.is_some() => PlanState::AwaitingApproval,
        _ if progress.paused.is_some() && progress.running().is_none() => PlanState::Paused,
        _ if held.is_queued() => PlanState::Queued,
        _ if progress.is_compensating => PlanState::Compensating,
        _ => PlanState::Running,
    };
    let waits_for = (phase == PlanState::Queued && held.is_live()).then(|| {
        let cover = state.topology.cover(&spec.acted_on, &state.directory);
        let otherwise = || "it starts as soon as the leader reaches all of its benches".to_owned();
        state.obstacle(held, &cover, now).unwrap_or_else(otherwise)
    });
    let is_done = |attempt: &&Attempt| !attempt.is_undo && attempt.status == Status::Completed;
    PlanView {
        plan_id: spec.id,
        name: plan.name.clone(),
        revision: plan.revision.clone(),
        composition_digest: spec.digest,
        principal: spec.session.principal.id.clone(),
        priority: spec.priority,
        device_ids: spec.session.devices.keys().cloned().collect(),
        state: phase,
        submitted_at: spec.submitted_at,
        started_at: progress.started_at,
        ended_at: progress.ended_at,
        steps_done: progress.attempts.iter().filter(is_done).count(),
        steps_total: plan.steps.len(),
        waits_for,
        approval_id: approval.map(|it| it.approval_id.clone()),
        paused: progress.paused.as_ref().map(|pause| pause.tag.clone()),
        question: question.map(|(kind, attempt)| PlanQuestion {
            number: progress.question_number(),
            step: plan.steps[attempt.step].name.clone(),
            kind: match kind {
                QuestionKind::Failed => StepTrouble::Failed,
                QuestionKind::Unknown => StepTrouble::Unknown,
            },
        }),
        error: error.flatten().or(progress.failure.clone()),
        steps: Vec::new(),
    }
}

pub fn with_steps(held: &PlanEntry, state: &State, now: Timestamp) -> PlanView {
    let plan = &held.spec.plan;
    let attempts = held.progress.attempts.iter();
    let begun = attempts.clone().map(|attempt| attempt.step + 1).max();
    let attempted = attempts.map(|attempt| attempted_step(plan, attempt));
    let pending = (begun.unwrap_or(0)..plan.steps.len()).map(|step| pending_step(plan, step));
    PlanView {
        steps: attempted.chain(pending).collect(),
        ..of(held, state, now)
    }
}
