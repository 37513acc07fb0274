//! What the bench reads, for how long, and what it makes of it.

use std::time::Duration;

use fabric_schemas::manifest::Quality;
use fabric_schemas::receipt::{Status, Verification};
use serde_json::json;

use super::instrument::Next;
use super::rig::*;

const BRIEFLY: Duration = Duration::from_millis(100);

fn with_hanging_reads() -> Rig {
    let rig = Rig::new(|_| {});
    rig.pass(BRIEFLY);
    rig.instrument.panel().read_hangs = true;
    rig
}

#[test]
fn a_read_ends_at_its_callers_deadline() {
    let rig = with_hanging_reads();
    let error = rig.post_read(within(BRIEFLY)).value().unwrap_err();
    assert!(error.has_reason("deadline_exceeded"), "{error}");
    assert_eq!(rig.world.borrow().lingering_calls(), 0);
    assert!(!rig.status().unreachable);
}

#[test]
fn a_read_that_gets_no_answer_at_all_marks_its_device_unreachable() {
    let rig = with_hanging_reads();
    assert!(rig.post_read(within(PATIENCE)).value().is_err());
    assert!(rig.status().unreachable);
}

#[test]
fn the_read_before_a_command_ends_at_the_commands_deadline() {
    let rig = with_hanging_reads();
    let refused = rig.try_send(&rig.write(1.0), within(BRIEFLY)).unwrap();
    assert_eq!(refused.status, Status::Rejected);
    assert_eq!(rig.world.borrow().lingering_calls(), 0);
    assert_eq!(rig.instrument.actuations(), 0);
}

#[test]
fn a_command_needs_only_the_fields_that_guard_and_confirm_it() {
    let rig = Rig::new(|device| {
        device["capabilities"][1]["x-fabric"]["preconditions"] = json!([{
            "field": "ready", "equals": true, "max_age_ms": 1000, "description": "it is ready"
        }]);
    });
    rig.pass(BRIEFLY);
    let needs = || std::mem::take(&mut rig.instrument.panel().needs).into_iter();
    let needed = || Vec::from_iter(needs().flat_map(Option::unwrap));
    (rig.instrument.panel().quality).insert("ready".into(), Quality::Bad);
    assert_eq!(rig.send(&rig.write(1.0)).status, Status::Completed);
    assert_eq!(needed(), ["level"]);
    assert_eq!(rig.send(&rig.dose(1.0)).status, Status::Rejected);
    assert_eq!(needed(), ["ready"]);
    rig.post_read(within(PATIENCE)).value().unwrap();
    assert_eq!(Vec::from_iter(needs()), [None]);
}

#[test]
fn a_state_published_before_the_acknowledgement_confirms_a_write_but_refutes_none() {
    for (shown, status, verification) in [
        (1.0, Status::Completed, Some(Verification::Verified)),
        (0.0, Status::Unknown, None),
    ] {
        let rig = Rig::new(|_| {});
        let write = rig.start(&rig.write(1.0), Next::Lingers);
        rig.pass(BRIEFLY);
        rig.instrument.panel().age = BRIEFLY / 2;
        rig.instrument.panel().state["level"] = shown.into();
        rig.instrument.finish();
        let receipt = write.wait();
        assert_eq!(receipt.status, status);
        assert_eq!(receipt.vendor.fabric.verification, verification);
    }
}

#[test]
fn a_rounded_write_is_verified_and_recorded_as_it_was_sent() {
    let rig = Rig::new(|device| {
        let steps = json!({"level": {"size": 0.5, "round": true}});
        device["capabilities"][0]["x-fabric"]["steps"] = steps;
    });
    let receipt = rig.send(&rig.write(20.3));
    assert_eq!(
        receipt.vendor.fabric.verification,
        Some(Verification::Verified)
    );
    assert_eq!(receipt.vendor.fabric.input, json!({"level": 20.3}));
    assert_eq!(*receipt.sent(), json!({"level": 20.5}));
    assert_eq!(rig.instrument.panel().actuations, [json!({"level": 20.5})]);
}

#[test]
fn a_device_that_only_measures_is_never_left_on_and_confirms_a_stop() {
    let rig = Rig::new(|device| {
        as_hardware(device);
        device["safety"]["estop"]
            .as_object_mut()
            .unwrap()
            .remove("native");
        device["x-fabric"]["only_measures"] = true.into();
    });
    assert_eq!(rig.send(&rig.write(1.0)).status, Status::Completed);
    assert!(!rig.ledger().0.output.may_be_on());
    assert_eq!(rig.stop().status, Status::Completed);
}
