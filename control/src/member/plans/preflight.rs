//! `x-fabric.plans.preflight`: each bench's findings about its own twins, put together.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::session::Session;
use fabric_control_core::state::{DECIDE_WITHIN, State, approvers_needed, find_binding};
use fabric_control_methods::plans::ResolvedPlan;
use fabric_facade::clearance::actor;
use fabric_facade::methods::{PlanNote, PlanProblem, PreflightPlan, PreflightReport};
use fabric_facade::{AdminRequest, Handler};
use fabric_plan::Work;
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::preflight::{Finding, NoteKind, Preflight, PreflightAction, PreflightStep};
use fabric_schemas::time::millis;
use fabric_schemas::{DeviceId, Digest, MhsError, SessionId};
use futures::future::join_all;
use serde_json::Value;
use tokio::time::Instant;

use crate::cluster::Cluster;
use crate::member::benches::Benches;

const ANSWER_WITHIN: Duration = Duration::from_secs(12);
/// As long as a plan may last.
const LONGEST_STEP_MS: u64 = 7 * 86_400_000;
const DISCLAIMER: &str = "Preflight models no physics. It applies each device's declared limits \
    and guards to its present readings; passing does not show that the plan is safe or will work.";

/// What the benches are asked, and what is known without them.
#[derive(Default)]
struct Script {
    steps: BTreeMap<DeviceId, Vec<PreflightStep>>,
    findings: Vec<(usize, Finding)>,
}

/// How long the steps are taken to last whose length nobody knows beforehand.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Fastest,
    Slowest,
}

/// Whether a longer pause before the step could put it right.
fn is_too_soon(finding: &Finding) -> bool {
    let Finding::Problem(error) = finding else {
        return false;
    };
    let kind = error.details.get("kind").and_then(Value::as_str);
    matches!(kind, Some("slew" | "rate"))
}

/// A slew or a rate is a problem only if it is one at the slowest pace too.
fn allow_for_pace(
    fastest: Vec<(usize, Finding)>,
    mut slowest: Vec<(usize, Finding)>,
) -> Vec<(usize, Finding)> {
    slowest.retain(|(_, finding)| is_too_soon(finding));
    let soften = |(step, finding): (usize, Finding)| match &finding {
        Finding::Problem(error) if is_too_soon(&finding) => {
            let message = format!("if the steps before it end quickly, {}", error.message);
            let note = (step, Finding::Note(NoteKind::Unchecked, message));
            slowest
                .iter()
                .all(|(certain, _)| *certain != step)
                .then_some(note)
        }
        _ => Some((step, finding)),
    };
    let mut findings: Vec<_> = fastest.into_iter().filter_map(soften).collect();
    findings.extend(slowest);
    findings.sort_by_key(|(step, _)| *step);
    findings
}

impl Script {
    fn of(resolved: &ResolvedPlan, caller: &Caller, state: &State, pace: Pace) -> Self {
        let (mut script, mut at_ms) = (Self::default(), 0_u64);
        let up_to = |longest_ms: u64| {
            if pace == Pace::Slowest {
                longest_ms.min(LONGEST_STEP_MS)
            } else {
                0
            }
        };
        for (place, step) in resolved.plan.steps.iter().enumerate() {
            at_ms += 1;
            if let Some(error) = resolved.problems.get(&place) {
                (script.findings).push((place, Finding::Problem(error.clone())));
                continue;
            }
            let (device_id, actions, longest_ms) = match &step.work {
                Work::DelayMs(delay_ms) => {
                    at_ms += delay_ms;
                    continue;
                }
                Work::Until {
                    device_id,
                    resource,
                    condition,
                } => (
                    device_id,
                    vec![(resource, PreflightAction::Until(condition.clone()))],
                    condition.timeout_ms,
                ),
                Work::Command {
                    device_id,
                    action,
                    undo,
                } => {
                    let device = &state.directory[device_id];
                    let bound =
                        find_binding(device, &action.capability_id, action.resource.as_ref());
                    let input = script.input(resolved, place, false);
                    if bound
                        .is_some_and(|it| approvers_needed(caller, device, it, input.as_ref()) > 0)
                    {
                        at_ms += up_to(millis(DECIDE_WITHIN));
                        script.note(place, NoteKind::Approval, "it will wait for approval");
                    }
                    let command = PreflightAction::Command(action.capability_id.clone(), input);
                    let mut actions = vec![(&action.resource, command)];
                    if let Some(undo) = undo
                        && let Some(input) = script.input(resolved, place, true)
                    {
                        let reverse = PreflightAction::Undo(undo.capability_id.clone(), input);
                        actions.push((&undo.resource, reverse));
                    }
                    let long = bound.filter(|it| it.constraints.long_running == Some(true));
                    let longest_ms = long.and_then(|it| it.constraints.max_duration_ms);
                    (device_id, actions, longest_ms.unwrap_or(0))
                }
            };
            let steps = actions.into_iter().filter_map(|(resource, action)| {
                Some(PreflightStep {
                    step: place,
                    at_ms,
                    resource: resource.clone()?,
                    action,
                })
            });
            let own = script.steps.entry(device_id.clone()).or_default();
            own.extend(steps);
            at_ms += up_to(longest_ms);
        }
        script
    }

    fn note(&mut self, step: usize, kind: NoteKind, message: impl Into<String>) {
        let note = Finding::Note(kind, message.into());
        self.findings.push((step, note));
    }

    fn input(&mut self, resolved: &ResolvedPlan, step: usize, is_undo: bool) -> Option<Value> {
        let input = resolved.plan.input_of(step, is_undo, |_| None);
        let whose = if is_undo { "its undo's" } else { "its" };
        let unchecked = |error: MhsError| {
            let message = format!("{whose} input is not checked: {} yet", error.message);
            self.note(step, NoteKind::Unchecked, message);
        };
        input.map_err(unchecked).ok()
    }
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

    /// All findings, in the order of their steps.
    async fn preflight(
        &self,
        script: Script,
        caller: &Caller,
        session: &Session,
    ) -> Result<Vec<(usize, Finding)>, MhsError> {
        let mut by = actor(session, self.cluster.now())?;
        // The plan will have a session, and so session budgets, of its own.
        by.session_id = SessionId::transient();
        let ask = async |device_id: DeviceId, steps: Vec<PreflightStep>| {
            let first = steps.first().map_or(0, |planned| planned.step);
            let Some(bench) = device_id.bench().filter(|_| caller.may_read(&device_id)) else {
                let message = format!("a twin of {} needs the right to read it", device_id.path());
                return vec![(first, Finding::Note(NoteKind::Unchecked, message))];
            };
            let call = BenchCall::Preflight(Box::new(Preflight {
                by: by.clone(),
                device_id,
                steps,
            }));
            let origin = Origin::of(caller, Instant::now());
            let answer = self
                .benches
                .call_for(origin, &bench, &call, Instant::now() + ANSWER_WITHIN)
                .await;
            (answer.and_then(TryInto::try_into))
                .unwrap_or_else(|error| vec![(first, Finding::Problem(error))])
        };
        let asked = script.steps.into_iter().map(|(id, steps)| ask(id, steps));
        let mut findings = script.findings;
        findings.extend(join_all(asked).await.into_iter().flatten());
        findings.sort_by_key(|(step, _)| *step);
        Ok(findings)
    }
}

impl Handler<PreflightPlan> for Preflights {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: PreflightPlan,
    ) -> Result<PreflightReport, MhsError> {
        let PreflightPlan { plan, inputs } = params;
        let session = request.session()?;
        let state = self.cluster.state();
        let mut report = PreflightReport {
            ok: false,
            composition_digest: Digest::of_json(&plan),
            steps_total: 0,
            problems: Vec::new(),
            notes: Vec::new(),
            disclaimer: DISCLAIMER.to_owned(),
        };
        let resolved = match ResolvedPlan::of(&plan, &inputs, request.caller, session, &state) {
            Ok(resolved) => resolved,
            Err(problems) => return Ok(PreflightReport { problems, ..report }),
        };
        let cover = state.topology.cover(&resolved.acted_on, &state.directory);
        if let Err(leased) = state.check_unleased(&cover, self.cluster.now()) {
            report.notes.push(PlanNote {
                step: None,
                kind: NoteKind::Queued,
                message: leased.message.clone(),
            });
        }
        let preflight = |pace| {
            let script = Script::of(&resolved, request.caller, &state, pace);
            self.preflight(script, request.caller, session)
        };
        let mut findings = preflight(Pace::Fastest).await?;
        if findings.iter().any(|(_, finding)| is_too_soon(finding)) {
            findings = allow_for_pace(findings, preflight(Pace::Slowest).await?);
        }
        for (place, finding) in findings {
            let step = resolved.plan.steps.get(place).map(|it| it.name.clone());
            match finding {
                Finding::Problem(error) => report.problems.push(PlanProblem { step, error }),
                Finding::Note(kind, message) => report.notes.push(PlanNote {
                    step,
                    kind,
                    message,
                }),
            }
        }
        (report.ok, report.steps_total) = (report.problems.is_empty(), resolved.plan.steps.len());
        Ok(report)
    }
}
