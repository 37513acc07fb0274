//! What an instrument switches off by itself, told apart from what a command switched off.

use fabric_proto::bench::Command;
use fabric_schemas::CapabilityId;
use fabric_schemas::owner::OutputState;
use serde_json::{Value, json};

use super::instrument::Next;
use super::rig::*;

/// Beside `on`, it has the switch `stirring`, and `hot`, which only shows.
async fn hotplate() -> Rig {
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
    .await
}

fn set(rig: &Rig, fields: Value) -> Command {
    rig.command(CapabilityId::CONFIGURE, fields)
}

fn by_itself(rig: &Rig, field: &str, to: bool) {
    rig.instrument.panel.lock().state[field] = to.into();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_is_told_when_one_of_two_outputs_goes_off() {
    for is_trip in [true, false] {
        let rig = hotplate().await;
        rig.send(&set(&rig, json!({"on": true, "stirring": true})))
            .await;
        match is_trip {
            true => by_itself(&rig, "on", false),
            false => drop(rig.send(&rig.another().switch(false)).await),
        }
        assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), INTERRUPTED);
        assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), COMPLETED);
        assert_eq!(rig.status().await.output.unwrap().state, OutputState::Owned);
        // The stirrer runs, so nothing may claim the safe state.
        assert!(rig.recorded(CapabilityId::SAFE_STATE).await.is_empty());
        assert_eq!(
            rig.recorded(CapabilityId::ALERT).await.len(),
            usize::from(is_trip)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trip_is_told_if_an_action_switched_the_output_on_or_came_between() {
    for action_switches_on in [true, false] {
        let rig = hotplate().await;
        match action_switches_on {
            true => rig.instrument.next(Next::AlsoSets("on", true.into())),
            false => drop(rig.send(&rig.switch(true)).await),
        }
        assert_eq!(verdict(&rig.send(&rig.dose(1.0)).await), COMPLETED);
        by_itself(&rig, "on", false);
        assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), INTERRUPTED);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trip_during_a_write_or_during_long_work_is_told() {
    for is_write in [true, false] {
        let rig = hotplate().await;
        rig.send(&rig.switch(true)).await;
        rig.instrument.next(Next::AlsoSets("on", false.into()));
        rig.send(&if is_write {
            rig.write(9.0)
        } else {
            rig.dose(1.0)
        })
        .await;
        assert!(rig.status().await.output.is_none());
        assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), INTERRUPTED);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_action_may_end_what_an_action_began() {
    let rig = hotplate().await;
    for is_hot in [true, false] {
        rig.instrument.next(Next::AlsoSets("hot", is_hot.into()));
        assert_eq!(verdict(&rig.send(&rig.dose(1.0)).await), COMPLETED);
    }
    assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), COMPLETED);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_output_that_was_slow_to_come_on_is_watched() {
    let rig = hotplate().await;
    rig.instrument.next(Next::Ignored);
    rig.send(&rig.switch(true)).await;
    by_itself(&rig, "on", true);
    rig.bench.devices()[0].refresh().await;
    by_itself(&rig, "on", false);
    assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), INTERRUPTED);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_indicator_that_lags_behind_its_owners_switch_off_is_no_trip() {
    let rig = hotplate().await;
    rig.instrument.next(Next::AlsoSets("hot", true.into()));
    rig.send(&rig.switch(true)).await;
    rig.send(&rig.switch(false)).await;
    rig.send(&rig.write(1.0)).await;
    assert!(rig.status().await.output.is_some());
    by_itself(&rig, "hot", false);
    assert_eq!(verdict(&rig.send(&rig.write(2.0)).await), COMPLETED);
    let status = rig.status().await;
    assert!(status.output.is_none() && status.last_cut.is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_of_the_command_that_was_told_of_a_cut_is_told_again_and_does_not_act() {
    let rig = hotplate().await;
    rig.send(&rig.switch(true)).await;
    by_itself(&rig, "on", false);
    let next = rig.write(1.0);
    assert_eq!(verdict(&rig.send(&next).await), INTERRUPTED);
    let rig = rig.after_power_cut().await;
    assert_eq!(verdict(&rig.send(&next).await), INTERRUPTED);
    assert_eq!(rig.instrument.actuations(), 1);
    assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), COMPLETED);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_was_switched_on_at_the_panel_of_an_idle_device_shows_and_goes_off_with_its_bench() {
    let rig = hotplate().await;
    by_itself(&rig, "on", true);
    let state = async || rig.status().await.output.map(|it| it.state);
    eventually(async || state().await == Some(OutputState::Unowned)).await;

    let rig = hotplate().await;
    assert!(rig.status().await.output.is_none());
    by_itself(&rig, "on", true);
    rig.bench.refit(Vec::new()).await.unwrap();
    assert!(!rig.is_on());
}
