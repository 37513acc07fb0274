//! What an instrument switches off by itself, told apart from what a command switched off.

use std::time::Duration;

use fabric_proto::bench::Command;
use fabric_schemas::CapabilityId;
use fabric_schemas::owner::OutputState;
use serde_json::{Value, json};

use super::instrument::Next;
use super::rig::*;

/// Beside `on`, it has the switch `stirring`, and `hot`, which only shows.
fn hotplate() -> Rig {
    Rig::new(|device| {
        as_heater(device);
        device["safety"]["interlocks"] = json!([]);
        let fields = &mut device["resources"][0]["state_schema"]["properties"];
        fields["stirring"] = json!({ "type": "boolean" });
        fields["hot"] = json!({ "type": "boolean", "readOnly": true });
        device["capabilities"][0]["x-fabric"]["readback"]["stirring"] = json!({});
        device["x-fabric"]["safe_values"] =
            json!({ "main": { "on": false, "stirring": false, "hot": false } });
    })
}

fn set(rig: &Rig, fields: Value) -> Command {
    rig.command(CapabilityId::CONFIGURE, fields)
}

fn by_itself(rig: &Rig, field: &str, to: bool) {
    rig.instrument.panel().state[field] = to.into();
}

#[test]
fn an_owner_is_told_when_one_of_two_outputs_goes_off() {
    for is_trip in [true, false] {
        let rig = hotplate();
        rig.send(&set(&rig, json!({"on": true, "stirring": true})));
        match is_trip {
            true => by_itself(&rig, "on", false),
            false => drop(rig.send(&rig.another().switch(false))),
        }
        assert_eq!(verdict(&rig.send(&rig.write(1.0))), INTERRUPTED);
        assert_eq!(verdict(&rig.send(&rig.write(1.0))), COMPLETED);
        assert_eq!(rig.status().output.unwrap().state, OutputState::Owned);
        // The stirrer runs, so nothing may claim the safe state.
        assert!(rig.recorded(CapabilityId::SAFE_STATE).is_empty());
        assert_eq!(
            rig.recorded(CapabilityId::ALERT).len(),
            usize::from(is_trip)
        );
    }
}

#[test]
fn a_trip_is_told_if_an_action_switched_the_output_on_or_came_between() {
    for action_switches_on in [true, false] {
        let rig = hotplate();
        match action_switches_on {
            true => rig.instrument.next(Next::AlsoSets("on", true.into())),
            false => drop(rig.send(&rig.switch(true))),
        }
        assert_eq!(verdict(&rig.send(&rig.dose(1.0))), COMPLETED);
        by_itself(&rig, "on", false);
        assert_eq!(verdict(&rig.send(&rig.write(1.0))), INTERRUPTED);
    }
}

#[test]
fn a_trip_during_a_write_or_during_long_work_is_told() {
    for is_write in [true, false] {
        let rig = hotplate();
        rig.send(&rig.switch(true));
        rig.instrument.next(Next::AlsoSets("on", false.into()));
        rig.send(&if is_write {
            rig.write(9.0)
        } else {
            rig.dose(1.0)
        });
        assert!(rig.status().output.is_none());
        assert_eq!(verdict(&rig.send(&rig.write(1.0))), INTERRUPTED);
    }
}

#[test]
fn an_action_may_end_what_an_action_began() {
    let rig = hotplate();
    for is_hot in [true, false] {
        rig.instrument.next(Next::AlsoSets("hot", is_hot.into()));
        assert_eq!(verdict(&rig.send(&rig.dose(1.0))), COMPLETED);
    }
    assert_eq!(verdict(&rig.send(&rig.write(1.0))), COMPLETED);
}

#[test]
fn an_output_that_was_slow_to_come_on_is_watched() {
    let rig = hotplate();
    rig.instrument.next(Next::Ignored);
    rig.send(&rig.switch(true));
    by_itself(&rig, "on", true);
    rig.pass(Duration::from_secs(6));
    by_itself(&rig, "on", false);
    assert_eq!(verdict(&rig.send(&rig.write(1.0))), INTERRUPTED);
}

#[test]
fn an_indicator_that_lags_behind_its_owners_switch_off_is_no_trip() {
    let rig = hotplate();
    rig.instrument.next(Next::AlsoSets("hot", true.into()));
    rig.send(&rig.switch(true));
    rig.send(&rig.switch(false));
    rig.send(&rig.write(1.0));
    assert!(rig.status().output.is_some());
    by_itself(&rig, "hot", false);
    assert_eq!(verdict(&rig.send(&rig.write(2.0))), COMPLETED);
    let status = rig.status();
    assert!(status.output.is_none() && status.last_cut.is_none());
}

#[test]
fn a_retry_of_the_command_that_was_told_of_a_cut_is_told_again_and_does_not_act() {
    let rig = hotplate();
    rig.send(&rig.switch(true));
    by_itself(&rig, "on", false);
    let next = rig.write(1.0);
    assert_eq!(verdict(&rig.send(&next)), INTERRUPTED);
    let rig = rig.after_power_cut();
    assert_eq!(verdict(&rig.send(&next)), INTERRUPTED);
    assert_eq!(rig.instrument.actuations(), 1);
    assert_eq!(verdict(&rig.send(&rig.write(1.0))), COMPLETED);
}

#[test]
fn what_was_switched_on_at_the_panel_of_an_idle_device_shows_and_goes_off_with_its_bench() {
    let rig = hotplate();
    by_itself(&rig, "on", true);
    let state = || rig.status().output.map(|it| it.state);
    rig.eventually(|| state() == Some(OutputState::Unowned));

    let rig = hotplate();
    assert!(rig.status().output.is_none());
    by_itself(&rig, "on", true);
    rig.reconfigure(Vec::new()).unwrap();
    assert!(!rig.is_on());
}
