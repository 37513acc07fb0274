//! Plans in the workload: doses on every bench, and an operator who decides by the pumps' logs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use fabric_node_core::DAMAGED;
use fabric_plan::{PlanId, VERSION};
use fabric_schemas::{Code, MhsError};
use fastrand::Rng;
use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::facility::{Device, Host, Kind};
use crate::history::Call;
use crate::jobs::Job;
use crate::request::{FLOW_UL_PER_S, Request, dose};
use crate::testbed::{Clock, Testbed, persist};
use crate::trial::Trial;

const DOSES: usize = 5;
const SOAK_MS: u64 = 200;
const LOOK_EVERY: Duration = Duration::from_millis(400);

#[derive(Clone, Debug)]
pub struct Plan {
    pub id: PlanId,
    /// As with a command, the amount names the step in the pump's log.
    pub doses: Vec<(Device, f64)>,
    pub flow_ul_per_s: f64,
}

/// What `x-fabric.plans.get` says.
#[derive(Deserialize)]
pub struct Shown {
    pub state: String,
    pub ended_at: Option<String>,
    question: Option<Question>,
    error: Option<MhsError>,
}

#[derive(Deserialize)]
struct Question {
    number: u32,
    step: String,
}

impl Shown {
    /// Whether it waits for an operator's decision.
    pub fn asks(&self) -> bool {
        self.question.is_some()
    }
}

pub fn step_name(place: usize) -> String {
    format!("dose-{place}")
}

impl Plan {
    pub fn of(doses: Vec<(Device, f64)>) -> Self {
        Self {
            id: PlanId::generate(),
            doses,
            flow_ul_per_s: FLOW_UL_PER_S,
        }
    }

    pub(crate) fn document(&self) -> Value {
        let steps = self.doses.iter().enumerate().flat_map(|(place, (device, volume))| {
            let (class, input) = dose(*volume, self.flow_ul_per_s);
            let name = step_name(place);
            [
                json!({"name": name, "device": device.to_string(), "call": class, "input": input}),
                json!({"name": format!("soak-{place}"), "delay_ms": SOAK_MS}),
            ]
        });
        let steps: Vec<_> = steps.collect();
        json!({"version": VERSION, "name": "doses", "revision": "1", "on_failure": "ask", "step": steps})
    }
}

/// The plans that callers have tried to submit, each with its first call.
pub fn submitted(calls: &[Arc<Call>]) -> Vec<(&Plan, &Call)> {
    let all = calls
        .iter()
        .filter_map(|call| Some((call.plan()?, &**call)));
    let mut plans: Vec<_> = all.collect();
    plans.sort_by_key(|(plan, call)| (plan.id, call.began));
    plans.dedup_by_key(|(plan, _)| plan.id);
    plans
}

/// Keeps one plan under way until `over`. One that is unfinished then goes on by itself.
pub async fn keep_planning(trial: &Trial<impl Testbed>, mut rng: Rng, over: &CancellationToken) {
    let size = trial.size();
    let mut job = Job::new(trial, rng.fork(), over);
    let calls = trial.history.calls();
    let mut unfinished = submitted(&calls).pop().map(|(plan, _)| plan.clone());
    while !over.is_cancelled() {
        let plan = unfinished.take().unwrap_or_else(|| {
            let mut dose = || {
                let (bench, kind) = (rng.u8(1..=size.benches), Kind::Doser);
                let command = job.modest(Device { bench, kind });
                (command.device, command.amount)
            };
            Plan {
                id: trial.new_id(),
                doses: (0..DOSES).map(|_| dose()).collect(),
                flow_ul_per_s: FLOW_UL_PER_S,
            }
        });
        let via = Host::Member(rng.u8(1..=size.members));
        unfinished = tend(trial, &plan, via).await.err().map(|_| plan);
        (over.run_until_cancelled(trial.sleep(LOOK_EVERY))).await;
    }
}

/// Submits the plan, perhaps again, and does what it waits for. It fails until the plan has ended.
async fn tend(trial: &Trial<impl Testbed>, plan: &Plan, via: Host) -> anyhow::Result<Shown> {
    let call = |request| trial.callers.call(via, request);
    let run = call(Request::Plan(plan.clone())).await;
    ensure!(run.receipt.is_some(), "{}", run.outcome());
    let got = call(Request::GetPlan(plan.id)).await;
    let shown: Shown = got.result().with_context(|| got.outcome())?;
    let job = Job::new(trial, trial.new_rng(), &CancellationToken::new());
    if let Some(Question { number, step }) = &shown.question {
        let place = (0..plan.doses.len()).find(|place| step_name(*place) == *step);
        let place = place.with_context(|| format!("it asks about {step}"))?;
        let (device, amount) = plan.doses[place];
        let log = trial.facility.log(device);
        let repeats = !(log.iter()).any(|it| it.amount == amount && it.took_effect());
        let decision = Request::DecidePlan {
            plan: plan.id,
            question: *number,
            place,
            repeats,
        };
        let decided = call(decision).await;
        if decided.answer.is_ok() && repeats {
            job.resolve_unknowns(via, device).await;
        }
        // A bench that has recovered from damage takes no step of a plan that is older than that.
        let is_too_old = |it: &MhsError| it.code == Code::OutcomeUnknown && it.has_reason(DAMAGED);
        if decided.error().is_some_and(is_too_old) {
            call(Request::CancelPlan(plan.id)).await;
        }
    }
    ensure!(shown.ended_at.is_some(), "it is {}", shown.state);
    let is_stopped =
        |error: &MhsError| matches!(error.code, Code::EstopEngaged | Code::OutcomeUnknown);
    if shown.error.as_ref().is_some_and(is_stopped) {
        for bench in 1..=trial.size().benches {
            let kind = Kind::Doser;
            call(Request::Reset(Device { bench, kind }, trial.new_id())).await;
        }
    }
    Ok(shown)
}

/// Sees a plan to its end.
pub async fn finish(trial: &Trial<impl Testbed>, plan: &Plan) -> anyhow::Result<Shown> {
    let ended = persist(trial, || tend(trial, plan, Host::Member(1))).await;
    ended.with_context(|| format!("the plan {} did not end", plan.id))
}

/// Every plan that a caller has not seen end.
pub async fn finish_all(trial: &Trial<impl Testbed>) -> anyhow::Result<()> {
    let calls = trial.history.calls();
    let has_ended = |plan: &Plan| {
        let own = calls
            .iter()
            .filter(|it| matches!(it.request, Request::GetPlan(id) if id == plan.id));
        own.filter_map(|call| call.result::<Shown>())
            .any(|it| it.ended_at.is_some())
    };
    let open = submitted(&calls)
        .into_iter()
        .filter(|(plan, _)| !has_ended(plan));
    let ended = join_all(open.map(|(plan, _)| finish(trial, plan))).await;
    ended.into_iter().try_for_each(|ended| ended.map(drop))
}
