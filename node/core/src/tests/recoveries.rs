//! What a recovery from damage makes of the receipts.

use std::time::Duration;

use fabric_proto::bench::BenchCall;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, Timestamp};
use serde_json::json;

use super::rig::*;
use crate::event::{Mending, Recovery};
use crate::journal::Intent;

fn recover(rig: &Rig, receipts: Vec<Receipt>, ended_at: Timestamp) {
    recover_with(rig, receipts, Vec::new(), ended_at);
}

fn recover_with(rig: &Rig, receipts: Vec<Receipt>, intents: Vec<Intent>, ended_at: Timestamp) {
    let mending = Mending {
        by: operator(),
        report: json!({}),
        settled: Vec::new(),
        intents,
    };
    for step in [
        Recovery::Damaged,
        Recovery::Begun,
        Recovery::Receipts { receipts, ended_at },
        Recovery::Recounted,
        Recovery::Mended(Box::new(mending)),
    ] {
        rig.submit(Event::Recovery(step));
    }
    rig.pass(Duration::from_secs(1));
}

#[test]
fn a_device_that_was_out_of_the_file_during_a_recovery_returns_latched() {
    let rig = Rig::new(|_| {});
    rig.reconfigure(Vec::new()).unwrap();
    recover(&rig, Vec::new(), Timestamp::default());

    let rig = rig.after_power_cut();
    let refusal = rig.send(&rig.dose(1.0)).error.unwrap();
    assert_eq!(refusal.code, Code::EstopEngaged);
    assert_eq!(verdict(&rig.reset()), COMPLETED);
    assert_eq!(verdict(&rig.send(&rig.dose(1.0))), COMPLETED);
}

#[test]
fn a_device_of_which_only_receipts_are_left_returns_latched() {
    let former = Rig::new(|_| {}).renamed("pump2");
    let dose = former.send(&former.dose(1.0));
    let (rig, ended_at) = (Rig::new(|_| {}), dose.accepted_at);
    recover(&rig, vec![dose], ended_at);
    assert_eq!(verdict(&rig.reset()), COMPLETED);

    let rig = rig.renamed("pump2");
    let refusal = rig.send(&rig.dose(1.0)).error.unwrap();
    assert_eq!(refusal.code, Code::EstopEngaged);
}

#[test]
fn an_unknown_outcome_never_has_the_id_of_a_receipt_that_was_lost() {
    let former = Rig::new(|_| {});
    let mut given = former.send(&former.dose(1.0));
    given.evidence = None;
    let intent = Intent {
        receipt: given.clone().into(),
        idempotent: false,
    };
    let rig = Rig::new(|_| {});
    recover_with(&rig, Vec::new(), vec![intent], given.accepted_at);
    let listed: Vec<Receipt> = rig.ask(BenchCall::ListUnsettled).unwrap();
    assert_eq!(listed[0].status, Status::Unknown);
    assert_eq!(listed[0].command_id, given.command_id);
    assert_ne!(listed[0].receipt_id, given.receipt_id);
}

#[test]
fn a_receipt_that_is_dated_years_ahead_frees_no_budget() {
    let rig = Rig::new(|device| {
        let budget = json!({ "volume": { "max": 50, "per": "rolling_24h" } });
        device["safety"]["envelope"][DOSE] = budget;
    });
    let dose = rig.send(&rig.dose(20.0));
    let mut ahead = dose.clone();
    ahead.accepted_at = dose.accepted_at.plus(Duration::from_secs(100_000_000));
    let ended_at = ahead.accepted_at;
    recover(&rig, vec![dose, ahead], ended_at);
    assert_eq!(rig.status().cumulative[0].used, 40.0);
}

#[test]
fn a_start_with_a_damaged_journal_never_lifts_an_instruments_own_latch() {
    let rig = Rig::new(|_| {});
    rig.world.borrow_mut().disk.lose_latches();
    let rig = rig.after_power_cut();
    rig.eventually(|| rig.ledger().0.latch.is_some() && !rig.ledger().0.owes_safe_state);
    assert_eq!(rig.instrument.panel().releases, 0);
}
