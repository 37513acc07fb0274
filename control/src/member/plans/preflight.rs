//! `x-fabric.plans.preflight`: each bench's findings about its own twins, put together.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::session::Session;
use fabric_control_core::state::{DECIDE_WITHIN, PlanSpec, State, approvers_needed, find_binding};
use fabric_control_methods::plans::{ResolvedPlan, add_approval};
use fabric_facade::clearance::actor;
use fabric_facade::methods::{PlanNote, PlanProblem, PreflightPlan, PreflightReport};
use fabric_facade::{AdminRequest, Handler};
use fabric_plan::{Pace, Plan, PlanId, Position, Scope, Unfilled, Work};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::preflight::{Finding, Findings, NoteKind, Preflight, StepFinding, is_too_soon};
use fabric_schemas::ids::IdSource;
use fabric_schemas::time::millis;
use fabric_schemas::{Code, DeviceId, Digest, MhsError, SessionId};
use futures::future::join_all;
use tokio::time::Instant;

use crate::cluster::Cluster;
use crate::member::benches::Benches;

const ANSWER_WITHIN: Duration = Duration::from_secs(12);
/// What a step is taken to last at most, if nothing says how long it may.
const A_DAY_MS: u64 = 86_400_000;
const DISCLAIMER: &str = "Preflight models no physics. It applies each device's declared limits \
    and guards to its present readings; passing does not show that the plan is safe or will work.";

fn is_hurried(found: &StepFinding) -> bool {
    matches!(&found.finding, Finding::Problem(error) if is_too_soon(error))
}

/// A slew or a rate is a problem only if it is one at the slowest pace too.
fn allow_for_pace(
    mut fastest: Vec<StepFinding>,
    mut slowest: Vec<StepFinding>,
) -> Vec<StepFinding> {
    slowest.retain(is_hurried);
    let mut told: Vec<_> = slowest.iter().map(|it| it.step).collect();
    fastest.retain_mut(|found| match &found.finding {
        Finding::Problem(error) if is_too_soon(error) => {
            let message = format!("if the steps before it end quickly, {}", error.message);
            found.finding = Finding::Note(NoteKind::Unchecked, message);
            let is_new = !told.contains(&found.step);
            told.push(found.step);
            is_new
        }
        _ => true,
    });
    fastest.extend(slowest);
    fastest
}

/// A step's first position.
fn first_position(plan: &Plan, step: usize) -> Position {
    plan.positions(step).next().unwrap_or_default()
}

/// Notes each step that needs an approval, and gives the longest that each step can take.
fn slowest_pace(spec: &PlanSpec, caller: &Caller, state: &State, findings: &mut Findings) -> Pace {
    let (plan, mut pace) = (&spec.plan, Pace::default());
    for (place, step) in plan.steps.iter().enumerate() {
        let (mut waits_ms, mut lasts_ms) = (0, 0);
        match &step.work {
            Work::Until { condition, .. } => lasts_ms = condition.timeout_ms,
            Work::Person { timeout_ms, .. } => lasts_ms = timeout_ms.unwrap_or(A_DAY_MS),
            Work::DelayMs(_) => lasts_ms = A_DAY_MS,
            Work::Command {
                device_id, action, ..
            } if let Some(device) = state.directory.get(device_id)
                && let Some(binding) =
                    find_binding(device, &action.capability_id, action.resource.as_ref()) =>
            {
                let at = first_position(plan, place);
                let input = Scope::new(plan, &at, None).input(action).ok();
                let input = input.filter(|_| plan.is_fixed(&action.input));
                let note = |message: &str| Finding::Note(NoteKind::Approval, message.to_owned());
                if action.is_in_approval {
                    findings.add(
                        plan,
                        &at,
                        note("an operator approves it, with the plan, before that starts"),
                    );
                } else if approvers_needed(caller, device, binding, input.as_ref()) > 0 {
                    waits_ms = millis(DECIDE_WITHIN);
                    let message =
                        "it will wait for an approval each time, unless `within` gives its range";
                    findings.add(plan, &at, note(message));
                }
                let limits = &binding.constraints;
                let longest_ms = limits
                    .max_duration_ms
                    .filter(|_| limits.long_running == Some(true));
                lasts_ms = action.ramp.map(|_| A_DAY_MS).or(longest_ms).unwrap_or(0);
            }
            _ => {}
        }
        pace.waits_ms.push(waits_ms);
        pace.lasts_ms.push(lasts_ms);
    }
    pace
}

/// Computes what no bench does, at every position. It gives the time of the last step.
fn check_expressions(plan: &Plan, pace: &Pace, findings: &mut Findings) -> Duration {
    let (mut latest_ms, deadline) = (0, Instant::now() + ANSWER_WITHIN);
    plan.walk(pace, &mut |visit| {
        let scope = || Scope::new(plan, visit.at, None);
        let place = visit.at.step;
        let (unfilled, own_ms) = match &plan.steps[place].work {
            Work::DelayMs(delay) => {
                let delay_ms = scope().delay_ms(delay);
                (delay_ms.clone().err(), delay_ms.unwrap_or(0))
            }
            Work::Person { message, .. } => (scope().text(message).err(), pace.lasts_ms[place]),
            Work::If { condition, .. }
            | Work::Next {
                until: Some(condition),
                ..
            } => (scope().holds(condition).err(), 0),
            _ => (None, pace.lasts_ms[place]),
        };
        latest_ms = latest_ms.max(visit.at_ms.saturating_add(own_ms));
        if let Some(failed @ Unfilled::Failed(_)) = unfilled {
            findings.add(plan, visit.at, Finding::Problem(failed.into()));
        }
        if Instant::now() < deadline {
            return ControlFlow::Continue(());
        }
        let message = "the plan is too long to check in time: its steps from here on were not";
        findings.add(
            plan,
            visit.at,
            Finding::Note(NoteKind::Unchecked, message.to_owned()),
        );
        ControlFlow::Break(())
    });
    Duration::from_millis(latest_ms)
}

pub struct Preflights {
    cluster: Arc<Cluster>,
    benches: Benches,
}

impl Preflights {
    pub fn new(cluster: &Arc<Cluster>, benches: &Benches) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
        }
    }

    async fn ask_twins(
        &self,
        plan: &Plan,
        pace: &Pace,
        left_out: &[usize],
        caller: &Caller,
        session: &Session,
    ) -> Result<Vec<StepFinding>, MhsError> {
        let mut by = actor(session, self.cluster.now())?;
        // The plan will have a session, and so session budgets, of its own.
        by.session_id = SessionId::transient();
        let ask = async |device_id: &DeviceId| {
            let is_own = |place: &usize| plan.steps[*place].device() == Some(device_id);
            let guards = plan.guards.iter().filter(|it| it.device_id == *device_id);
            let places = (0..plan.steps.len())
                .filter(is_own)
                .chain(guards.map(|it| it.steps.start));
            let Some(step) = places.filter(|it| !left_out.contains(it)).min() else {
                return Vec::new();
            };
            let path = plan.path(&first_position(plan, step));
            let only = |finding| {
                vec![StepFinding {
                    step,
                    path,
                    finding,
                }]
            };
            let Some(bench) = device_id.bench().filter(|_| caller.may_read(device_id)) else {
                let message = format!("a twin of {} needs the right to read it", device_id.path());
                return only(Finding::Note(NoteKind::Unchecked, message));
            };
            let call = BenchCall::Preflight(Box::new(Preflight {
                by: by.clone(),
                device_id: device_id.clone(),
                plan: plan.clone(),
                pace: pace.clone(),
                left_out: left_out.to_vec(),
            }));
            let origin = Origin::of(caller, Instant::now());
            let answer = self
                .benches
                .call_for(origin, &bench, &call, Instant::now() + ANSWER_WITHIN)
                .await;
            (answer.and_then(TryInto::try_into))
                .unwrap_or_else(|error| only(Finding::Problem(error)))
        };
        let mut asked = Vec::new();
        for device_id in plan.devices() {
            asked.push(ask(device_id));
        }
        Ok(join_all(asked).await.into_iter().flatten().collect())
    }
}

impl Handler<PreflightPlan> for Preflights {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: PreflightPlan,
    ) -> Result<PreflightReport, MhsError> {
        let PreflightPlan { plan, inputs } = params;
        let (session, caller) = (request.session()?, request.caller);
        let (state, now) = (self.cluster.state(), self.cluster.now());
        let mut report = PreflightReport {
            ok: false,
            composition_digest: Digest::of_json(&plan),
            steps_total: 0,
            problems: Vec::new(),
            notes: Vec::new(),
            disclaimer: DISCLAIMER.to_owned(),
        };
        let resolved = match ResolvedPlan::of(&plan, &inputs, caller, session, &state, now) {
            Ok(resolved) => resolved,
            Err(problems) => return Ok(PreflightReport { problems, ..report }),
        };
        let mut note = |kind, message| {
            report.notes.push(PlanNote {
                step: None,
                kind,
                message,
            })
        };
        let cover = state.topology.cover(&resolved.acted_on, &state.directory);
        if let Err(leased) = state.check_unleased(&cover, now) {
            note(NoteKind::Queued, leased.message.clone());
        }
        let (mut findings, left_out) = (
            Findings::default(),
            Vec::from_iter(resolved.problems.keys().copied()),
        );
        for (place, error) in &resolved.problems {
            let at = first_position(&resolved.plan, *place);
            findings.add(&resolved.plan, &at, Finding::Problem(error.clone()));
        }
        let mut spec = resolved.spec(
            PlanId::generate(),
            &plan,
            caller,
            now,
            &mut IdSource::random(),
        );
        let (own_caller, own_state) = (caller.clone(), state.clone());
        // A long plan takes seconds.
        let walked = tokio::task::spawn_blocking(move || {
            add_approval(&mut spec, &own_caller, &own_state);
            let slowest = slowest_pace(&spec, &own_caller, &own_state, &mut findings);
            let longest = check_expressions(&spec.plan, &slowest, &mut findings);
            (spec.plan, slowest, longest, findings.all)
        });
        let (plan, slowest, longest, mut findings) =
            (walked.await).map_err(|error| MhsError::new(Code::Internal, error.to_string()))?;
        if let Some(at) = caller
            .credential()
            .expires_at
            .filter(|at| at.since(now) <= longest)
        {
            note(
                NoteKind::Unchecked,
                format!("the plan ends with its token at {at}, and may need longer"),
            );
        }
        let mut of_twins =
            (self.ask_twins(&plan, &Pace::default(), &left_out, caller, session)).await?;
        if of_twins.iter().any(is_hurried) {
            let unhurried = self.ask_twins(&plan, &slowest, &left_out, caller, session);
            of_twins = allow_for_pace(of_twins, unhurried.await?);
        }
        findings.extend(of_twins);
        findings.sort_by_key(|it| it.step);
        for StepFinding { path, finding, .. } in findings {
            let step = Some(path);
            match finding {
                Finding::Problem(error) => report.problems.push(PlanProblem { step, error }),
                Finding::Note(kind, message) => report.notes.push(PlanNote {
                    step,
                    kind,
                    message,
                }),
            }
        }
        (report.ok, report.steps_total) = (report.problems.is_empty(), plan.steps_total());
        Ok(report)
    }
}
