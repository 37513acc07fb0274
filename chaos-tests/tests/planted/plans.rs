//! The leader dies while a plan's step runs, and then the bench loses its power.

use chaos_tests::check::Promise;
use chaos_tests::facility::Kind;
use chaos_tests::faults::Step;
use chaos_tests::plans::{self, Plan};
use chaos_tests::recovery::await_whole;
use chaos_tests::request::Request;

use crate::lab::{BENCH, Lab, MEMBER, device};

/// Returns once a dose that would last for minutes has begun, and its leader is dead.
async fn lose_the_leader_mid_step(lab: &Lab) -> Plan {
    let doser = device(Kind::Doser);
    let plan = Plan {
        flow_ul_per_s: 2.0,
        ..Plan::of(vec![(doser, 900.5), (doser, 0.5)])
    };
    let run = Request::Plan(plan.clone());
    lab.trial.callers.call(MEMBER, run).await;
    let has_begun = || !lab.trial.facility.instruments.log(doser).is_empty();
    lab.until("the dose", has_begun).await;
    lab.trial.apply(Step::Kill(MEMBER));
    plan
}

#[tokio::test]
async fn a_plan_outlives_its_leader_and_its_bench_and_repeats_nothing() {
    let lab = Lab::start(1).await;
    let plan = lose_the_leader_mid_step(&lab).await;
    lab.cut_the_power().await;
    lab.trial.heal();
    let ended = plans::finish(&lab.trial, &plan).await.unwrap();
    assert_eq!(ended.state, "completed");
    let verdict = lab.verdict().await;
    assert_eq!(verdict.breaches, []);
    assert_eq!(verdict.judged[&Promise::Plans], 5);
}

#[tokio::test]
async fn the_plan_rule_catches_a_step_that_a_new_leader_ran_again() {
    let (lab, doser) = (Lab::start(1).await, device(Kind::Doser));
    lab.make_the_disk_lie().await;
    let plan = lose_the_leader_mid_step(&lab).await;
    // It frees the pump. The bench forgets this stop together with the dose.
    let stop = Request::Stop(Some(doser));
    lab.trial.callers.call(BENCH, stop).await;
    lab.cut_the_power().await;
    lab.trial.heal();
    await_whole(&lab.trial).await.unwrap();
    let has_repeated = || lab.trial.facility.instruments.log(doser).len() == 2;
    lab.until("the second dose", has_repeated).await;
    let stop = Request::Stop(Some(doser));
    lab.trial.callers.call(MEMBER, stop).await;
    let saying = format!("step 0 of plan {}, 900.5 on b1/doser, ran 2 times", plan.id);
    lab.expect_breach(Promise::Plans, &saying).await;
}
