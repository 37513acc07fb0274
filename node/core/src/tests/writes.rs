//! What a write asks of its instrument, and what its receipt says of the rest.

use std::time::Duration;

use fabric_schemas::receipt::{Receipt, Verification};
use serde_json::{Value, json};

use super::instrument::Next;
use super::rig::*;

const BRIEFLY: Duration = Duration::from_millis(100);
const SAMPLE_PERIOD: Duration = Duration::from_secs(5);

/// A heater behind a door, whose `warmth` drifts. It has `spare` more settings.
fn oven(spare: usize, edit: impl FnOnce(&mut Value)) -> Rig {
    let spare = || (0..spare).map(|number| format!("spare{number}"));
    let rig = Rig::new(|device| {
        as_heater(device);
        device["capabilities"][0]["constraints"]["concurrency"] = "exclusive".into();
        device["resources"][0]["hash_exclusions"] = json!(["/warmth"]);
        let fields = &mut device["resources"][0]["state_schema"]["properties"];
        fields["warmth"] = json!({"type": "number", "x-mhs-unit": "Cel", "readOnly": true});
        for name in spare() {
            fields[name] = json!({"type": "boolean"});
        }
        edit(device);
    });
    let mut panel = rig.instrument.panel();
    panel.state.insert("warmth".into(), 20.into());
    panel.state.extend(spare().map(|name| (name, false.into())));
    drop(panel);
    rig.pass(SAMPLE_PERIOD + BRIEFLY);
    rig
}

/// A write's receipt, and its lines.
fn write(rig: &Rig, level: f64) -> (Receipt, String) {
    rig.instrument.panel().heard.clear();
    let receipt = rig.send(&rig.write(level));
    (receipt, rig.instrument.panel().heard.join(" "))
}

fn advance(receipt: &Receipt) -> u64 {
    receipt.state_revision_after.unwrap() - receipt.state_revision_before.unwrap()
}

#[test]
fn a_verified_write_is_three_lines_however_many_fields_there_are() {
    for spare in [0, 30] {
        let rig = oven(spare, |_| {});
        for level in [1.0, 2.0, 3.0] {
            let (receipt, lines) = write(&rig, level);
            assert_eq!(lines, "door? set level?");
            let verification = receipt.vendor.fabric.verification;
            assert_eq!(verification, Some(Verification::Verified));
            assert_eq!(advance(&receipt), 1);
        }
    }
}

#[test]
fn a_receipt_tells_what_was_read_from_what_was_carried_and_hashes_both() {
    let rig = oven(0, |_| {});
    rig.pass(Duration::from_secs(2));
    rig.instrument.panel().state["doses"] = 7.into();
    let (receipt, _) = write(&rig, 1.0);
    let origin = receipt.vendor.fabric;
    assert_eq!(json!(origin.state), json!({"main": {"level": 1}}));
    let carried = origin.carried.unwrap();
    let rest = json!({"main": {"doses": 0, "on": false, "ready": true}});
    assert_eq!(json!(carried.state), rest);
    assert_eq!(receipt.accepted_at.since(carried.read_at).as_secs(), 2);

    let whole = json!({"main": {"doses": 0, "level": 1.0, "on": false, "ready": true}});
    let hash = fabric_schemas::Digest::of_json(&whole);
    assert_eq!(receipt.state_hash_after, Some(hash));
}

#[test]
fn a_write_that_seems_to_change_nothing_asks_whether_it_does() {
    let rig = oven(0, |_| {});
    write(&rig, 1.0);
    let (same, lines) = write(&rig, 1.0);
    assert_eq!((advance(&same), &*lines), (0, "level? door? set level?"));
    rig.instrument.panel().state["level"] = 9.0.into();
    assert_eq!(advance(&write(&rig, 1.0).0), 1);
}

#[test]
fn an_output_that_is_on_is_watched_for_a_trip_before_and_after() {
    let rig = oven(30, |_| {});
    rig.instrument.panel().heard.clear();
    assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);
    // The stored level is held to its limit before it is put to work.
    assert_eq!(
        rig.instrument.panel().heard,
        ["level?", "door?", "set", "on?"]
    );
    rig.instrument.next(Next::AlsoSets("on", false.into()));
    let (receipt, lines) = write(&rig, 1.0);
    assert_eq!(lines, "on? door? set level? on?");
    assert_eq!(verdict(&receipt), COMPLETED);
    assert_eq!(verdict(&write(&rig, 2.0).0), INTERRUPTED);
}

#[test]
fn readings_that_are_old_or_from_before_an_outage_are_not_carried() {
    for is_outage in [false, true] {
        let rig = oven(0, |device| {
            device["x-fabric"]["sampling"] = json!({"period_ms": 0});
        });
        rig.post_read(within(PATIENCE)).value().unwrap();
        if is_outage {
            rig.instrument.panel().offline = true;
            rig.post_read(within(PATIENCE)).value().unwrap_err();
            rig.instrument.panel().offline = false;
        } else {
            rig.pass(Duration::from_secs(61));
        }
        rig.instrument.panel().state["doses"] = 7.into();
        let carried = write(&rig, 1.0).0.vendor.fabric.carried;
        assert_eq!(json!(carried)["state"]["main"]["doses"], 7);
    }
}

#[test]
fn writes_without_a_pause_leave_whole_fresh_samples_and_no_gap() {
    let rig = oven(0, |_| {});
    rig.world.borrow_mut().sampled.clear();
    for second in 1..=20 {
        rig.instrument.panel().state["warmth"] = second.into();
        let write = rig.start(&rig.write(second.into()), Next::Lingers);
        rig.pass(Duration::from_secs(1));
        rig.instrument.finish();
        assert_eq!(verdict(&write.wait()), COMPLETED);
    }
    let sampled = std::mem::take(&mut rig.world.borrow_mut().sampled);
    let seen = sampled.iter().map(|it| {
        let state = &it.sample.as_ref().unwrap().state;
        assert!(it.periods.keys().all(|field| state.contains_key(field)));
        assert_eq!(state["warmth"].as_f64(), state["level"].as_f64());
        state["warmth"].as_u64().unwrap()
    });
    assert_eq!(Vec::from_iter(seen), [5, 10, 15, 20]);
}

#[test]
fn a_commands_reading_of_an_open_door_does_not_put_off_the_guard() {
    let rig = oven(0, |_| {});
    rig.send(&rig.switch(true));
    rig.instrument.panel().door = Some(fabric_schemas::manifest::InterlockState::Open);
    for _ in 0..6 {
        write(&rig, 1.0);
        rig.pass(BRIEFLY / 10);
    }
    assert!(!rig.is_on());
}
