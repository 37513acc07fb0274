//! Plans in the workload: doses on every bench, and an operator who decides by the pumps' logs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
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

/// The steps of a branching plan's doses: two passes of a loop, two branches, and `finally`.
const BRANCHING: [&str; 5] = [
    "loop/1/dose",
    "loop/2/dose",
    "both/left",
    "both/again/2/right",
    "last",
];
pub const FINALLY: usize = 4;
/// The place of the dose that runs beside the one before it.
pub const SECOND_BRANCH: usize = 3;
const SOAK_MS: u64 = 200;
const LOOK_EVERY: Duration = Duration::from_millis(400);

#[derive(Clone, Debug)]
pub struct Plan {
    pub id: PlanId,
    /// As with a command, the amount names the step in the pump's log.
    pub doses: Vec<(Device, f64)>,
    pub flow_ul_per_s: f64,
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Straight,
    Branching,
    /// Its caller cancels it midway, which leaves it only `finally`.
    BranchingAndCancelled,
}

/// What `x-fabric.plans.get` says.
#[derive(Deserialize)]
pub struct Shown {
    pub state: String,
    pub ended_at: Option<String>,
    steps_done: usize,
    question: Option<Question>,
    error: Option<MhsError>,
}

#[derive(Deserialize)]
struct Question {
    number: u32,
    step: String,
    /// Present once the bench has settled the outcome.
    finding: Option<Finding>,
}

#[derive(Deserialize)]
struct Finding {
    status: String,
}

impl Shown {
    /// Whether it waits for an operator's decision.
    pub fn asks(&self) -> bool {
        self.question.is_some()
    }
}

impl Plan {
    pub fn of(doses: Vec<(Device, f64)>) -> Self {
        Self {
            id: PlanId::generate(),
            doses,
            flow_ul_per_s: FLOW_UL_PER_S,
            shape: Shape::Straight,
        }
    }

    pub fn step_name(&self, place: usize) -> String {
        match self.shape {
            Shape::Straight => format!("dose-{place}"),
            _ => BRANCHING[place].to_owned(),
        }
    }

    fn dose_step(&self, name: &str, place: usize) -> Value {
        let (device, volume) = self.doses[place];
        let (class, input) = dose(volume, self.flow_ul_per_s);
        json!({"name": name, "device": device.to_string(), "call": class, "input": input})
    }

    pub(crate) fn document(&self) -> Value {
        let mut document =
            json!({"version": VERSION, "name": "doses", "revision": "1", "on_failure": "ask"});
        let soak = |name: &str| json!({"name": name, "delay_ms": SOAK_MS});
        if self.shape == Shape::Straight {
            let steps = (0..self.doses.len()).flat_map(|place| {
                [
                    self.dose_step(&self.step_name(place), place),
                    soak(&format!("soak-{place}")),
                ]
            });
            document["step"] = steps.collect();
            return document;
        }
        let (mut looped, mut right) = (
            self.dose_step("dose", 0),
            self.dose_step("right", SECOND_BRANCH),
        );
        looped["input"]["volume"] = "${volume}".into();
        right["if"] = "again.pass == 2".into();
        let volumes = json!({"name": "volume", "values": [self.doses[0].1, self.doses[1].1]});
        document["step"] = json!([
            {"name": "loop", "run": "pulse", "for": volumes},
            {"name": "both", "parallel": ["one", "other"]},
        ]);
        document["routine"] = json!({
            "pulse": [looped, soak("soak")],
            "one": [soak("before"), self.dose_step("left", 2), soak("after")],
            "other": [{"name": "again", "run": "turn", "repeat": {"until": "again.pass == 3", "max": 9}}],
            "turn": [right, soak("between")],
        });
        document["finally"] = json!([self.dose_step("last", FINALLY)]);
        document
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
            // The loop stays on one bench, and the branches are on two.
            let [looped, left, last] = [(); 3].map(|()| rng.u8(1..=size.benches));
            let benches = [looped, looped, left, left % size.benches + 1, last];
            let doses = benches.map(|bench| {
                let kind = Kind::Doser;
                let command = job.modest(Device { bench, kind });
                (command.device, command.amount)
            });
            let shape = match rng.u8(..4) {
                _ if size.benches < 2 => Shape::Straight,
                0 => Shape::BranchingAndCancelled,
                _ => Shape::Branching,
            };
            Plan {
                id: trial.new_id(),
                doses: doses.to_vec(),
                flow_ul_per_s: FLOW_UL_PER_S,
                shape,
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
    if let Some(Question {
        number,
        step,
        finding,
    }) = &shown.question
    {
        let place = (0..plan.doses.len()).find(|place| plan.step_name(*place) == *step);
        let place = place.with_context(|| format!("it asks about {step}"))?;
        let (device, amount) = plan.doses[place];
        let log = trial.facility.log(device);
        let repeats = !(log.iter()).any(|it| it.amount == amount && it.took_effect());
        let decision = Request::DecidePlan {
            plan: plan.id,
            question: *number,
            place,
            repeats,
            skips: finding.as_ref().is_some_and(|it| it.status != "completed"),
        };
        let decided = call(decision).await;
        if decided.answer.is_ok() && repeats {
            job.resolve_unknowns(via, device).await;
        }
        // A bench that has recovered from damage takes no step of a plan that is older than that.
        let is_too_old =
            |it: &MhsError| it.code == Code::OutcomeUnknown && it.has_reason(MhsError::DAMAGED);
        if decided.error().is_some_and(is_too_old) {
            call(Request::CancelPlan(plan.id)).await;
        }
    }
    if plan.shape == Shape::BranchingAndCancelled
        && shown.state == "running"
        && shown.steps_done >= 3
    {
        call(Request::CancelPlan(plan.id)).await;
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
