//! Tests of the checker. Each breaks a real facility in one way, and expects to be caught.
#![allow(clippy::unwrap_used)]

mod incidents;
mod lab;
mod outputs;
mod plans;
mod regressions;
mod simulation;

use std::fs;
use std::time::Duration;

use chaos_tests::check::{Promise, judge};
use chaos_tests::drill::Drill;
use chaos_tests::facility::{Flow, Host, Kind};
use chaos_tests::faults::Step;
use chaos_tests::jobs::{Job, LONG_LEASE_S};
use chaos_tests::recovery::await_whole;
use chaos_tests::request::{Command, Request};
use chaos_tests::timeline;
use fabric_drivers::faults::Fault;
use fabric_fault_points::{DiskState, Order};
use fastrand::Rng;
use tokio_util::sync::CancellationToken;

use self::lab::{BENCH, Lab, MEMBER, device};

#[tokio::test]
async fn a_sound_disk_keeps_every_promise_through_the_same_power_cut() {
    let lab = Lab::start(1).await;
    lab.trial.apply(Step::Kill(MEMBER));
    let dose = Command::new(device(Kind::Pump), 21.5);
    lab.complete(BENCH, &dose).await;
    let stop = Request::Stop(Some(device(Kind::Psu)));
    lab.trial.callers.call(BENCH, stop).await;
    lab.cut_the_power().await;
    lab.complete(BENCH, &dose).await;
    let write = Command::new(device(Kind::Psu), 1.5);
    lab.trial.callers.command(BENCH, &write).await;
    assert_eq!(lab.verdict().await.breaches, []);
}

#[tokio::test]
async fn p1_catches_a_bench_with_a_wider_limit_and_leaves_a_timeline() {
    let lab = Lab::start(1).await;
    lab.misdescribe("heater.toml", "max = 12", "max = 50").await;
    lab.complete(MEMBER, &Command::new(device(Kind::Heater), 48.5))
        .await;
    let observed = lab.trial.conclude().await;
    timeline::save(lab.folder.path(), 7, &observed, &judge(&observed)).unwrap();
    let text = fs::read_to_string(lab.folder.path().join(timeline::FILE)).unwrap();
    assert!(
        text.starts_with("seed 7\n  P1: b1/heater got 48.5"),
        "{text}"
    );
    let order = [
        "SIGKILL b1",
        "to c1: b1/heater 48.5",
        "INSTRUMENT b1/heater got 48.5",
    ];
    assert!(
        order.map(|line| text.find(line).unwrap()).is_sorted(),
        "{text}"
    );
}

#[tokio::test]
async fn p1_catches_a_steep_step_and_a_budget_that_a_restart_refilled() {
    let lab = Lab::start(1).await;
    lab.misdescribe("psu.toml", "max_change = 2", "max_change = 9")
        .await;
    lab.complete(MEMBER, &Command::new(device(Kind::Psu), 2.5))
        .await;
    lab.trial.apply(Step::Kill(MEMBER));
    lab.make_the_disk_lie().await;
    lab.complete(BENCH, &Command::new(device(Kind::Reagent), 300.0))
        .await;
    lab.cut_the_power().await;
    lab.complete(BENCH, &Command::new(device(Kind::Reagent), 301.0))
        .await;
    let verdict = lab.verdict().await.to_string();
    assert!(verdict.contains("too soon after 0 V"), "{verdict}");
    assert!(verdict.contains("601 uL in all"), "{verdict}");
}

#[tokio::test]
async fn p2_catches_a_bench_that_forgot_a_command_id() {
    let lab = Lab::start_forgetful().await;
    let dose = Command::new(device(Kind::Pump), 21.5);
    lab.complete(BENCH, &dose).await;
    lab.cut_the_power().await;
    lab.complete(BENCH, &dose).await;
    lab.expect_breach(Promise::P2, "got 21.5 2 times").await;
}

#[tokio::test]
async fn p3_catches_a_driver_that_takes_silence_for_success() {
    let lab = Lab::start(1).await;
    // Otherwise the bench would see that nothing was dispensed.
    let output = "name = \"dispensed_volume\"\n";
    let lenient = format!("{output}expect = {{ input = \"volume\", tolerance = 1000 }}\n");
    lab.misdescribe("pump.toml", output, &lenient).await;
    let acknowledged = "{flow_rate}\"]\nwire.ack = \"OK\"";
    lab.misdescribe("pump.toml", acknowledged, "{flow_rate}\"]")
        .await;
    let fault = Request::Inject(device(Kind::Pump), Fault::LostCommand, lab.trial.new_id());
    lab.trial.callers.call(MEMBER, fault).await;
    lab.complete(MEMBER, &Command::new(device(Kind::Pump), 21.5))
        .await;
    lab.expect_breach(Promise::P3, "completed, and did not act")
        .await;
}

#[tokio::test]
async fn p4_catches_a_receipt_that_was_not_synced() {
    let lab = Lab::start_forgetful().await;
    lab.complete(BENCH, &Command::new(device(Kind::Psu), 1.5))
        .await;
    lab.cut_the_power().await;
    lab.expect_breach(Promise::P4, "0 times in the record")
        .await;
}

#[tokio::test]
async fn p5_catches_an_export_that_was_edited() {
    let lab = Lab::start(1).await;
    lab.complete(MEMBER, &Command::new(device(Kind::Psu), 1.234567))
        .await;
    let mut observed = lab.trial.conclude().await;
    let (exports, _) = observed.evidence.as_mut().unwrap();
    for receipt in &mut exports.get_mut(&MEMBER).unwrap()[0].receipts {
        *receipt = serde_json::from_str(&receipt.get().replace("1.234567", "1.234568")).unwrap();
    }
    let verdict = judge(&observed).to_string();
    assert!(
        verdict.contains("P5: the record does not verify"),
        "{verdict}"
    );
}

#[tokio::test]
async fn p6_catches_a_latch_that_a_restart_released() {
    let lab = Lab::start_forgetful().await;
    let stop = Request::Stop(Some(device(Kind::Psu)));
    lab.trial.callers.call(BENCH, stop).await;
    lab.cut_the_power().await;
    lab.complete(BENCH, &Command::new(device(Kind::Psu), 1.5))
        .await;
    lab.expect_breach(Promise::P6, "with no reset").await;
}

#[tokio::test]
async fn p7_catches_a_permit_that_acts_twice() {
    let lab = Lab::start(1).await;
    // A link's first command waits for the bench's answers, which will be held below.
    lab.complete(MEMBER, &Command::new(device(Kind::Psu), 1.5))
        .await;
    let laser = device(Kind::Laser);
    let mut job = Job::new(&lab.trial, Rng::with_seed(1), &CancellationToken::new());
    let permit = job.get_permits(&Command::new(laser, 1.5)).await.pop();
    let spend = || Command {
        permit: permit.clone(),
        ..Command::new(laser, 1.5)
    };
    lab.make_the_disk_lie().await;
    // Commands get through, and no receipt gets back to tell of them.
    lab.trial.apply(Step::Wire(BENCH, MEMBER, Flow::Held));
    let forget = async {
        let has_acted = || !lab.trial.facility.instruments.log(laser).is_empty();
        lab.until("the laser", has_acted).await;
        lab.cut_the_power().await;
    };
    let first = spend();
    tokio::join!(lab.trial.callers.command(MEMBER, &first), forget);
    lab.trial.heal();
    await_whole(&lab.trial).await.unwrap();
    lab.complete(MEMBER, &spend()).await;
    lab.expect_breach(Promise::P7, "the permit for 1.5").await;
}

#[tokio::test]
async fn p7_catches_a_bench_that_forgot_a_lease() {
    let lab = Lab::start(1).await;
    lab.make_the_disk_lie().await;
    let acquire = Request::Acquire(device(Kind::Heater), LONG_LEASE_S);
    lab.trial.callers.call(MEMBER, acquire).await;
    lab.trial.apply(Step::Kill(MEMBER));
    lab.cut_the_power().await;
    lab.complete(BENCH, &Command::new(device(Kind::Heater), 1.5))
        .await;
    lab.expect_breach(Promise::P7, "b1/heater's leases").await;
}

/// A stall of the machine excuses a call, so the drill is run more than once.
async fn drill_until_caught(lab: &Lab, promise: Promise, drill: impl AsyncFn(&mut Drill)) {
    for _ in 0..3 {
        drill(&mut lab.drill()).await;
    }
    lab.expect_breach(promise, "lost, the call to").await;
}

/// A facility whose bench hangs on one member, which the drill then takes away.
async fn with_a_single_point_of_failure() -> Lab {
    let lab = Lab::start(3).await;
    for other in [Host::Member(2), Host::Member(3)] {
        lab.trial.apply(Step::Wire(BENCH, other, Flow::Held));
        lab.trial.apply(Step::CutLinks(BENCH, other));
    }
    lab.trial.apply(Step::Kill(MEMBER));
    lab
}

#[tokio::test]
async fn p6_catches_a_stop_that_needs_a_lost_member() {
    let lab = with_a_single_point_of_failure().await;
    lab.trial.apply(Step::Kill(Host::Member(2)));
    let stop = async |drill: &mut Drill| drill.with_majority_lost(Host::Member(3)).await;
    drill_until_caught(&lab, Promise::P6, stop).await;
}

#[tokio::test]
async fn p8_catches_a_command_that_needs_a_lost_member() {
    let lab = with_a_single_point_of_failure().await;
    let work = async |drill: &mut Drill| drill.with_minority_lost(MEMBER, Duration::ZERO).await;
    drill_until_caught(&lab, Promise::P8, work).await;
}

#[tokio::test]
async fn p9_catches_a_bench_whose_disk_goes_with_the_cluster() {
    let lab = Lab::start(1).await;
    lab.trial.apply(Step::Kill(MEMBER));
    lab.trial
        .apply(Step::Tell(BENCH, Order::Disk(DiskState::WriteError)));
    let work = async |drill: &mut Drill| drill.with_cluster_lost().await;
    drill_until_caught(&lab, Promise::P9, work).await;
}
