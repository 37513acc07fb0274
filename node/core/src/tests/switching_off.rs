//! Whatever keeps an output from going on, nothing keeps it from going off.

use fabric_schemas::CapabilityId;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::receipt::Status;
use serde_json::{Value, json};

use super::instrument::Next;
use super::orders::{leased, tell};
use super::rig::*;

fn at_level(rig: &Rig, level: f64, on: bool) -> fabric_proto::bench::Command {
    rig.command(CapabilityId::CONFIGURE, json!({ "level": level, "on": on }))
}

#[test]
fn switching_off_passes_every_guard_that_refuses_switching_on() {
    let rig = Rig::new(|device| {
        as_heater(device);
        let guards = &mut device["capabilities"][0]["x-fabric"];
        guards["idempotent"] = false.into();
        guards["rates"] = json!([{ "max_calls": 1, "per_ms": 3_600_000 }]);
        guards["preconditions"] = json!([{ "field": "ready", "equals": true, "max_age_ms": 60_000, "description": "ready" }]);
    });
    rig.instrument.next(Next::ActsUnheard);
    rig.instrument
        .panel()
        .quality
        .insert("on".into(), fabric_schemas::manifest::Quality::Bad);
    assert_eq!(rig.send(&rig.switch(true)).status, Status::Unknown);
    rig.instrument.panel().state["ready"] = false.into();
    rig.instrument.panel().quality.clear();

    let mut off = rig.switch(false);
    off.clearance.approvers = 2;
    assert_eq!(verdict(&rig.send(&off)), COMPLETED);
    assert!(!rig.is_on());

    rig.instrument.panel().door = Some(InterlockState::Open);
    rig.made_safe(1);
    assert_eq!(verdict(&rig.send(&rig.switch(false))), COMPLETED);
    assert_eq!(rig.send(&rig.switch(true)).status, Status::Rejected);
}

#[test]
fn a_safe_value_passes_a_slew_and_a_refusal_beside_it_says_that_the_output_is_still_on() {
    for level_has_safe_value in [true, false] {
        let rig = Rig::new(|device| {
            as_heater(device);
            let slew = json!({ "level": { "max_change": 2, "per_ms": 1000 } });
            device["capabilities"][0]["x-fabric"]["slew"] = slew;
            if level_has_safe_value {
                device["x-fabric"]["safe_values"]["main"]["level"] = 0.into();
            }
        });
        rig.instrument.panel().state["level"] = 5.into();
        rig.send(&rig.switch(true));
        let receipt = rig.send(&at_level(&rig, 0.0, false));
        assert_eq!(rig.is_on(), !level_has_safe_value);
        match receipt.error {
            None => assert!(level_has_safe_value),
            Some(refusal) => assert!(
                refusal
                    .message
                    .contains("the output is still on: `labfabric safe b1/device`"),
                "{refusal}"
            ),
        }
    }
}

#[test]
fn the_safe_state_on_request_ends_work_and_does_not_latch() {
    let rig = Rig::new(as_heater);
    rig.send(&rig.switch(true));
    let running = rig.start(&rig.dose(5.0), Next::Lingers);
    let receipt = rig.post_safe(agent()).wait();
    assert_eq!(verdict(&receipt), COMPLETED);
    assert_eq!(running.wait().status, Status::Cancelled);
    assert!(!rig.is_on() && !rig.status().estop.engaged);
    assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);

    rig.another().post_safe(operator()).wait();
    assert_eq!(verdict(&rig.send(&rig.switch(true))), INTERRUPTED);
}

#[test]
fn the_safe_state_respects_a_lease_and_is_not_claimed_without_the_instrument() {
    let rig = Rig::new(as_heater);
    tell(&rig, leased(&rig, 1, 3_600_000).0);
    rig.send(&rig.switch(true));
    assert_eq!(
        verdict(&rig.post_safe(operator()).wait()),
        (Status::Rejected, "leased")
    );
    rig.instrument.panel().stop_fails = true;
    let failed = rig.another().post_safe(agent()).wait();
    assert_eq!(verdict(&failed), (Status::Failed, "native_failed"));
    assert!(rig.status().output.is_some());
}

#[test]
fn a_limit_that_is_tightened_below_an_output_cuts_it_and_keeps_it_off() {
    for (max, is_cut) in [(40, true), (50, false)] {
        let rig = Rig::new(as_heater);
        rig.send(&at_level(&rig, 50.0, true));
        let tighter = |device: &mut Value| {
            as_heater(device);
            device["capabilities"][0]["limits"]["level"]["max"] = max.into();
        };
        let reloaded = config("device", describe(tighter));
        let changes = rig.reconfigure(vec![reloaded]).unwrap();
        assert_eq!(changes.sent_to_safe_state.len(), usize::from(is_cut));
        rig.eventually(|| !rig.ledger().0.limits_unchecked);
        assert_eq!(rig.is_on(), !is_cut);
        if is_cut {
            let expected = "a limit was tightened: level 50 V is above the limit of 40 V";
            assert_eq!(reason(&rig.made_safe(1)), expected);
            assert_eq!(verdict(&rig.send(&rig.switch(true))), INTERRUPTED);
            let refusal = rig.send(&rig.switch(true)).error.unwrap();
            assert_eq!(refusal.details["kind"], "setting");
            assert_eq!(verdict(&rig.send(&at_level(&rig, 40.0, true))), COMPLETED);
        }
    }
}
