//! Who may see a plan, and what they are shown.

use std::sync::Arc;

use fabric_access::Caller;
use fabric_control_core::state::{Attempt, PlanEntry, QuestionKind, State, unknown_plan};
use fabric_facade::methods::{PlanQuestion, PlanState, PlanView, StepTrouble, StepView};
use fabric_plan::{Plan, PlanId};
use fabric_schemas::receipt::Status;
use fabric_schemas::{MhsError, Timestamp};

use crate::runtime::Replica;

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

pub fn of(entry: &PlanEntry, state: &State, now: Timestamp) -> PlanView {
    let (spec, progress, plan) = (&entry.spec, &entry.progress, &entry.spec.plan);
    let approval = state.live_approvals(now).find(|it| {
        it.is_pending() && it.permit_request.subject.session_id.as_ref() == Some(&spec.session.id)
    });
    let question = progress.question.zip(progress.attempts.last());
    let (status, error) = entry.outcome().unzip();
    let phase = match status {
        Some(_) if entry.is_live() => PlanState::Ending,
        Some(Status::Completed) => PlanState::Completed,
        Some(Status::Cancelled) => PlanState::Cancelled,
        Some(Status::Unknown) => PlanState::Unknown,
        Some(_) => PlanState::Failed,
        _ if question.is_some() => PlanState::AwaitingDecision,
        _ if approval.is_some() => PlanState::AwaitingApproval,
        _ if progress.paused.is_some() && progress.running().is_none() => PlanState::Paused,
        _ if entry.is_queued() => PlanState::Queued,
        _ if progress.is_compensating => PlanState::Compensating,
        _ => PlanState::Running,
    };
    let waits_for = (phase == PlanState::Queued && entry.is_live()).then(|| {
        let cover = state.topology.cover(&spec.acted_on, &state.directory);
        let otherwise = || "it starts as soon as the leader reaches all of its benches".to_owned();
        state.obstacle(entry, &cover, now).unwrap_or_else(otherwise)
    });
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
        steps_done: entry.steps_done(),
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

fn with_steps(entry: &PlanEntry, state: &State, now: Timestamp) -> PlanView {
    let plan = &entry.spec.plan;
    let attempts = entry.progress.attempts.iter();
    let begun = attempts.clone().map(|attempt| attempt.step + 1).max();
    let attempted = attempts.map(|attempt| attempted_step(plan, attempt));
    let pending = (begun.unwrap_or(0)..plan.steps.len()).map(|step| pending_step(plan, step));
    PlanView {
        steps: attempted.chain(pending).collect(),
        ..of(entry, state, now)
    }
}

/// As with a session, a narrower token of the same principal may not see it.
pub fn may_see(caller: &Caller, entry: &PlanEntry) -> bool {
    let session = &entry.spec.session;
    caller.principal.is_operator()
        || session.principal.id == caller.principal.id
            && caller.credential().includes(&session.opened_with)
}

pub async fn find_plan(
    cluster: &Arc<dyn Replica>,
    caller: &Caller,
    id: PlanId,
) -> Result<PlanEntry, MhsError> {
    let entry = cluster
        .look_up(|state| state.plans.get(&id).cloned())
        .await?;
    (entry.filter(|entry| may_see(caller, entry))).ok_or_else(|| unknown_plan(id))
}

pub fn show_plan(cluster: &Arc<dyn Replica>, id: PlanId) -> Result<PlanView, MhsError> {
    let state = cluster.state();
    Ok(with_steps(state.plan(id)?, &state, cluster.now()))
}
