//! Who may see a plan, and what they are shown.

use std::sync::Arc;

use fabric_access::Caller;
use fabric_control_core::state::{Attempt, Phase, PlanEntry, State, unknown_plan};
use fabric_facade::methods::{PersonTask, PlanState, PlanView, StepView};
use fabric_plan::{Plan, PlanId, Position, Work};
use fabric_schemas::receipt::Status;
use fabric_schemas::{MhsError, Timestamp};

use super::question::{self, Settled};
use crate::runtime::Replica;

/// A long plan shows so many of the steps that have not begun.
const NEXT_STEPS: usize = 16;

fn pending_step(plan: &Plan, at: &Position) -> StepView {
    StepView {
        name: plan.path(at),
        state: "pending".to_owned(),
        device_id: plan.steps[at.step].device().cloned(),
        ..StepView::default()
    }
}

/// The test of a condition shows only if it failed, or had its step passed over.
fn attempted_step(plan: &Plan, attempt: &Attempt) -> Option<StepView> {
    let step = &plan.steps[attempt.at.step];
    let state = match (attempt.status, &step.work) {
        (status, _) if step.is_counted() => status.to_string(),
        (Status::Completed, Work::If { .. }) if !attempt.holds() => "skipped".to_owned(),
        (Status::Completed | Status::Running, _) => return None,
        (status, _) => status.to_string(),
    };
    Some(StepView {
        number: Some(attempt.number),
        undo: attempt.is_undo,
        state,
        command_id: attempt.command_id,
        receipt_id: attempt.receipt_id,
        output: attempt.output.clone().filter(|_| step.is_counted()),
        error: attempt.error.clone(),
        started_at: Some(attempt.started_at),
        ended_at: attempt.ended_at,
        ..pending_step(plan, &attempt.at)
    })
}

/// The steps that would follow if every condition held.
fn pending_steps(entry: &PlanEntry) -> Vec<StepView> {
    let (plan, progress) = (&entry.spec.plan, &entry.progress);
    let mut cursors = match progress.started_at {
        Some(_) => progress.cursors.clone(),
        None => plan.first_cursors(),
    };
    let ahead = std::iter::from_fn(|| {
        let at = cursors.first()?.clone();
        plan.advance(&mut cursors, &at, true);
        Some(at)
    });
    let is_pending = |at: &Position| {
        plan.steps[at.step].is_counted() && progress.attempts.iter().all(|it| it.at != *at)
    };
    let most = if plan.is_short() {
        usize::MAX
    } else {
        NEXT_STEPS
    };
    (ahead.filter(is_pending).take(most))
        .map(|at| pending_step(plan, &at))
        .collect()
}

fn tasks(entry: &PlanEntry) -> Vec<PersonTask> {
    let (plan, progress) = (&entry.spec.plan, &entry.progress);
    let task = |attempt: &Attempt| {
        let Work::Person { message, enter, .. } = &plan.steps[attempt.at.step].work else {
            return None;
        };
        Some(PersonTask {
            number: attempt.number,
            step: plan.path(&attempt.at),
            message: (progress.in_scope(plan, &attempt.at, false, |it| it.text(message))).ok()?,
            enter: enter.clone(),
        })
    };
    progress.awaiting_person(plan).filter_map(task).collect()
}

pub fn of(entry: &PlanEntry, state: &State, now: Timestamp) -> PlanView {
    let (spec, progress, plan) = (&entry.spec, &entry.progress, &entry.spec.plan);
    let approval = state.live_approvals(now).find(|it| {
        it.is_pending() && it.permit_request.subject.session_id.as_ref() == Some(&spec.session.id)
    });
    let (question, tasks) = (question::in_brief(entry), tasks(entry));
    let (status, error) = entry.outcome().unzip();
    let phase = match status {
        Some(_) if entry.is_live() => PlanState::Ending,
        Some(Status::Completed) => PlanState::Completed,
        Some(Status::Cancelled) => PlanState::Cancelled,
        Some(Status::Unknown) => PlanState::Unknown,
        Some(_) => PlanState::Failed,
        _ if question.is_some() => PlanState::AwaitingDecision,
        _ if approval.is_some() => PlanState::AwaitingApproval,
        _ if !tasks.is_empty() => PlanState::AwaitingPerson,
        _ if progress.paused.is_some() && progress.running().next().is_none() => PlanState::Paused,
        _ if entry.is_queued() => PlanState::Queued,
        _ if progress.phase == Phase::Compensating => PlanState::Compensating,
        _ if progress.phase == Phase::Finally => PlanState::Finalizing,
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
        steps_done: progress.steps_done,
        steps_total: plan.steps_total(),
        waits_for,
        approval_id: approval.map(|it| it.approval_id.clone()),
        paused: progress.paused.as_ref().map(|pause| pause.tag.clone()),
        question,
        error: error.flatten().or(progress.failure.clone()),
        tasks,
        results: Default::default(),
        steps: Vec::new(),
    }
}

/// `settled` is what its bench now says of the command that the open question is about.
pub fn with_steps(
    entry: &PlanEntry,
    state: &State,
    settled: Option<Settled>,
    now: Timestamp,
) -> PlanView {
    let plan = &entry.spec.plan;
    let attempts = entry.progress.attempts.iter();
    let attempted = attempts.filter_map(|attempt| attempted_step(plan, attempt));
    PlanView {
        question: question::in_full(entry, state, settled),
        results: entry.results(),
        steps: attempted.chain(pending_steps(entry)).collect(),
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
    Ok(with_steps(state.plan(id)?, &state, None, cluster.now()))
}
