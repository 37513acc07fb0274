//! Owners who abandon an oven or have it cut, at a sound bench and at one that misjudges the oven.

use chaos_tests::check::Promise;
use chaos_tests::facility::Kind;
use chaos_tests::shifts::{self, Cut, Ending};
use fastrand::Rng;

use crate::lab::{Lab, device};

const PROFILE: &str = "oven.toml";

async fn work(lab: &Lab, ending: Ending, cut: Option<Cut>) {
    // Nothing else is wrong, so a shift's patience runs from now.
    lab.trial.declare_calm();
    let (trial, oven) = (&*lab.trial, device(Kind::Oven));
    shifts::work(trial, oven, ending, cut, Rng::with_seed(1)).await;
}

/// The profile calls a setpoint of 0 V safe, and it always is 0. So the bench never sees the oven on.
async fn with_a_blind_bench() -> Lab {
    let lab = Lab::start(1).await;
    lab.misdescribe(PROFILE, "safe = false\n", "").await;
    lab.misdescribe(PROFILE, "unit = \"V\"\n", "unit = \"V\"\nsafe = 0\n")
        .await;
    lab
}

#[tokio::test]
async fn a_sound_bench_keeps_its_promises_however_an_owner_ends() {
    let lab = Lab::start(1).await;
    for ending in Ending::ALL {
        work(&lab, ending, None).await;
    }
    for cut in [Cut::Safe, Cut::Stop, Cut::StopAndTamper] {
        work(&lab, Ending::SessionIsAbandoned, Some(cut)).await;
    }
    let verdict = lab.verdict().await;
    assert_eq!(verdict.breaches, []);
    let judged = [Promise::P10, Promise::P11, Promise::P12].map(|it| verdict.judged[&it]);
    assert!(
        judged[0] >= 8 && judged[1] >= 3 && judged[2] >= 5,
        "{judged:?}"
    );
}

#[tokio::test]
async fn p10_catches_an_output_that_outlives_its_owner() {
    let lab = Lab::start(1).await;
    let held = "risk = \"R1\"\nwhen_abandoned = \"hold\"";
    lab.misdescribe(PROFILE, "risk = \"R1\"", held).await;
    work(&lab, Ending::SessionIsAbandoned, None).await;
    let verdict = lab.verdict().await.to_string();
    assert!(verdict.contains("outlived its owner"), "{verdict}");
    assert!(verdict.contains("said otherwise"), "{verdict}");
}

#[tokio::test]
async fn p10_catches_an_output_that_goes_off_after_an_orderly_end() {
    let lab = Lab::start(1).await;
    let hasty = "risk = \"R1\"\nwatchdog_ms = 100";
    lab.misdescribe(PROFILE, "risk = \"R1\"", hasty).await;
    work(&lab, Ending::SessionCloses, None).await;
    lab.expect_breach(Promise::P10, "though its owner ended in order")
        .await;
}

#[tokio::test]
async fn p11_catches_an_owner_who_is_not_told_of_a_cut() {
    let lab = with_a_blind_bench().await;
    work(&lab, Ending::SessionCloses, Some(Cut::Safe)).await;
    lab.expect_breach(Promise::P11, "untold").await;
}

#[tokio::test]
async fn p12_catches_a_latched_output_that_comes_on_and_stays_on() {
    let lab = with_a_blind_bench().await;
    work(&lab, Ending::SessionCloses, Some(Cut::StopAndTamper)).await;
    lab.expect_breach(Promise::P12, "while latched, and stayed on")
        .await;
}

#[tokio::test]
async fn p12_catches_a_stop_that_is_confirmed_with_the_output_on() {
    let lab = with_a_blind_bench().await;
    lab.misdescribe(PROFILE, ":ABOR;", "").await;
    work(&lab, Ending::SessionCloses, Some(Cut::Stop)).await;
    lab.expect_breach(Promise::P12, "had not gone off").await;
}
