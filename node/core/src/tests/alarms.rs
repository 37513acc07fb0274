//! Alarms, judged and acted on by a bench that has no cluster.

use std::time::Duration;

use fabric_envelope::instrument::Place;
use fabric_proto::bench::BenchCall;
use fabric_schemas::alarm::{AlarmChange, AlarmKind, AlarmOrder, AlarmState, AlarmStatus};
use fabric_schemas::manifest::Quality;
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, MhsError};
use serde_json::{Value, json};

use super::rig::*;
use AlarmState::{Acknowledged, Active, NoData, Unacknowledged};

const OK: AlarmState = AlarmState::Ok;
const ALARM_ACTIVE: (Status, &str) = (Status::Rejected, "alarm_active");

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl Rig {
    fn order_alarm(&self, order: AlarmOrder) -> Result<AlarmStatus, MhsError> {
        self.ask(BenchCall::OrderAlarm {
            device_id: self.device_id(),
            by: operator(),
            id: "high".to_owned(),
            order,
        })
    }

    /// Sets the alarm `high`, by default on `level`.
    fn set_alarm(&self, mut rule: Value) -> Result<AlarmStatus, MhsError> {
        rule["id"] = "high".into();
        rule["field"] = rule.get("field").cloned().unwrap_or("level".into());
        self.order_alarm(AlarmOrder::Set(serde_json::from_value(rule).unwrap()))
    }

    fn acknowledge(&self) -> AlarmState {
        let order = AlarmOrder::Acknowledge(Reason::default());
        self.order_alarm(order).unwrap().state
    }

    fn shelve(&self, for_ms: u64, suspends_action: bool) {
        let order = AlarmOrder::Shelve {
            for_ms,
            suspends_action,
            reason: Reason::default(),
        };
        self.order_alarm(order).unwrap();
    }

    fn alarms(&self) -> Vec<AlarmStatus> {
        self.ask(BenchCall::ListAlarms).unwrap()
    }

    /// The first alarm's state, after the instrument has shown `level` for a time.
    fn after(&self, level: f64, time_s: u64) -> AlarmState {
        self.instrument.panel().state["level"] = level.into();
        self.pass(seconds(time_s));
        self.alarms()[0].state
    }

    fn alarm_events(&self) -> Vec<String> {
        let receipts = self.recorded(AlarmChange::CLASS).into_iter();
        let events = receipts.map(|it| it.vendor.fabric.input["event"].as_str().unwrap().into());
        events.collect()
    }
}

fn watching(rule: Value) -> Rig {
    let rig = Rig::new(as_heater);
    rig.submit(Event::Linked(false));
    rig.set_alarm(rule).unwrap();
    rig
}

#[test]
fn an_alarm_latches_until_it_is_acknowledged_and_every_change_is_a_receipt() {
    let rig = watching(json!({ "min": -1, "max": 5 }));
    assert_eq!(rig.after(5.0, 3), OK);
    assert_eq!(rig.after(5.1, 2), Active);
    assert_eq!(rig.after(0.0, 2), Unacknowledged);

    let rig = rig.after_power_cut();
    assert_eq!(rig.after(0.0, 3), Unacknowledged);
    assert_eq!(rig.acknowledge(), OK);
    assert_eq!(rig.after(-2.0, 2), Active);
    assert_eq!([rig.acknowledge(), rig.acknowledge()], [Acknowledged; 2]);
    assert_eq!(rig.after(0.0, 2), OK);
    rig.order_alarm(AlarmOrder::Remove).unwrap();
    assert_eq!(rig.alarms(), []);

    let events = "set raised cleared acknowledged raised acknowledged cleared removed";
    assert_eq!(rig.alarm_events().join(" "), events);
    let receipts = rig.recorded(AlarmChange::CLASS);
    let by = |at: usize| receipts[at].principal.clone().unwrap().id;
    assert_eq!([by(1), by(3)], ["service:bench/b1", "operator:o"]);
}

#[test]
fn a_delay_passes_over_a_blip_and_hysteresis_over_a_wobble() {
    let rig = watching(json!({ "max": 5, "for_ms": 5000, "hysteresis": 1, "latch": false }));
    assert_eq!([rig.after(9.0, 4), rig.after(4.5, 2)], [OK, OK]);
    assert_eq!([rig.after(9.0, 4), rig.after(9.0, 3)], [OK, Active]);
    assert_eq!(rig.after(4.5, 20), Active);

    // A restart begins the delay anew, which must not pass for a return to order.
    let rig = rig.after_power_cut();
    assert_eq!([rig.after(9.0, 2), rig.after(4.0, 2)], [Active, OK]);
    assert_eq!(rig.alarm_events(), ["set", "raised", "cleared"]);
}

#[test]
fn a_rate_is_taken_over_its_window_in_both_directions() {
    let rig = watching(json!({ "max_rate": 0.5, "rate_window_ms": 10_000, "latch": false }));
    for step in 0..30 {
        let noise = f64::from(step % 2) * 2.0;
        assert_eq!(rig.after(f64::from(step) * 0.2 + noise, 1), OK);
    }
    assert_eq!(rig.after(-5.0, 2), Active);
    assert_eq!(rig.after(-5.0, 12), OK);
}

#[test]
fn a_step_counts_in_full_though_samples_come_a_little_early() {
    let rig = watching(json!({ "max_rate": 1, "rate_window_ms": 1050 }));
    assert_eq!([rig.after(0.0, 5), rig.after(1.5, 5)], [OK, Unacknowledged]);
}

#[test]
fn the_time_that_a_read_hangs_counts_as_time_with_no_data() {
    let rig = watching(json!({ "no_data_ms": 5000 }));
    assert_eq!(rig.after(0.0, 3), OK);
    rig.instrument.panel().read_hangs = true;
    rig.pass(seconds(13));
    assert_eq!(rig.alarm_events(), ["set", "raised"]);
}

#[test]
fn a_sensor_that_keeps_failing_does_not_delay_a_broken_limit() {
    let rig = watching(json!({ "max": 5, "no_data_ms": 0 }));
    let set_quality = |it| rig.instrument.panel().quality.insert("level".into(), it);
    for quality in [Quality::Uncertain, Quality::Bad].repeat(10) {
        set_quality(quality);
        rig.after(0.0, 20);
    }
    assert_eq!(rig.acknowledge(), NoData);
    set_quality(Quality::Uncertain);
    assert_eq!(rig.after(9.0, 2), Active);
}

#[test]
fn a_missing_reading_is_never_ok_and_soon_an_alarm_that_acts() {
    let rig = watching(json!({ "max": 5, "action": "safe" }));
    rig.send(&rig.switch(true));
    let set_quality = |it| rig.instrument.panel().quality.insert("level".into(), it);
    set_quality(Quality::Bad);
    assert_eq!((rig.after(0.0, 5), rig.is_on()), (NoData, true));
    set_quality(Quality::Uncertain);
    assert_eq!(rig.after(0.0, 2), OK);

    set_quality(Quality::Bad);
    assert_eq!((rig.after(0.0, 12), rig.is_on()), (NoData, false));
    assert_eq!(rig.acknowledge(), NoData);
    // What was acknowledged was a missing reading, and this is another matter.
    set_quality(Quality::Uncertain);
    assert_eq!(rig.after(9.0, 2), Active);
}

#[test]
fn a_safe_alarm_tells_the_owner_and_keeps_the_output_off_while_its_cause_lasts() {
    let rig = watching(json!({ "max": 5, "action": "safe" }));
    rig.send(&rig.switch(true));
    assert_eq!((rig.after(6.0, 2), rig.is_on()), (Active, false));
    assert!(reason(&rig.made_safe(1)).starts_with("alarm `high`: level is 6"));
    assert_eq!(verdict(&rig.send(&rig.switch(true))), INTERRUPTED);
    rig.acknowledge();
    assert_eq!(verdict(&rig.send(&rig.switch(true))), ALARM_ACTIVE);
    assert_eq!(verdict(&rig.send(&rig.switch(false))), COMPLETED);

    rig.instrument.panel().state["on"] = true.into();
    rig.made_safe(2);
    assert!(!rig.is_on());
    rig.pass(seconds(600));
    assert_eq!(rig.recorded(CapabilityId::SAFE_STATE).len(), 2);

    assert_eq!(rig.after(1.0, 2), OK);
    let rig = rig.another();
    assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);
}

#[test]
fn only_the_write_that_ends_an_alarm_on_a_setpoint_passes_it_and_is_not_cut() {
    let rig = watching(json!({ "max": 5, "hysteresis": 1, "action": "stop", "latch": false }));
    let write = |patch| rig.send(&rig.command(CapabilityId::CONFIGURE, patch));
    assert_eq!(rig.after(9.0, 2), Active);
    assert_eq!(verdict(&rig.reset()), COMPLETED);
    rig.pass(seconds(600));
    for patch in [
        json!({ "level": 6 }),
        json!({ "level": 4.5 }),
        json!({ "level": 3, "on": true }),
    ] {
        assert_eq!(verdict(&write(patch)), ALARM_ACTIVE);
    }
    assert_eq!(verdict(&write(json!({ "level": 3 }))), COMPLETED);
    rig.pass(seconds(3));
    assert_eq!(
        (rig.alarms()[0].state, rig.status().estop.engaged),
        (OK, false)
    );
    assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);
}

#[test]
fn no_write_passes_an_alarm_on_a_field_that_reads_as_a_measurement() {
    let rig = Rig::new(|device| {
        as_heater(device);
        device["resources"][0]["hash_exclusions"] = json!(["/level"]);
    });
    (rig.set_alarm(json!({ "max": 5, "action": "safe" }))).unwrap();
    assert_eq!(rig.after(9.0, 2), Active);
    let write = rig.command(CapabilityId::CONFIGURE, json!({ "level": 3 }));
    assert_eq!(verdict(&rig.send(&write)), ALARM_ACTIVE);
}

#[test]
fn a_shelf_holds_back_an_action_only_if_it_says_so_and_only_for_its_time() {
    let rig = watching(json!({ "max": 5, "action": "stop" }));
    rig.shelve(600_000, false);
    rig.after(6.0, 2);
    assert!(rig.status().estop.engaged);
    assert_eq!(verdict(&rig.reset()), COMPLETED);
    assert_eq!(verdict(&rig.send(&rig.switch(true))), ALARM_ACTIVE);

    rig.shelve(30_000, true);
    assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);
    assert_eq!((rig.after(6.0, 28), rig.is_on()), (Active, true));
    assert_eq!((rig.after(6.0, 4), rig.is_on()), (Active, false));
    assert!(rig.status().estop.engaged);
    assert_eq!(rig.alarm_events().last().unwrap(), "unshelved");
}

#[test]
fn a_chattering_value_cannot_flood_the_record_and_is_never_missed() {
    let rig = watching(json!({ "max": 5, "latch": false }));
    for period in (1..=40).flat_map(|period| [period; 4]) {
        assert_eq!(rig.after(6.0, 2), Active);
        rig.after(4.0, period);
    }
    let count = rig.alarm_events().len();
    assert!(count <= 20, "{count} receipts for 160 excursions");
    assert_eq!(rig.after(4.0, 1300), OK);
    assert_eq!([rig.after(6.0, 2), rig.after(4.0, 2)], [Active, OK]);
}

#[test]
fn a_rule_that_could_not_work_is_refused_with_its_cause() {
    let rig = Rig::new(|_| {});
    for (rule, cause) in [
        (json!({ "field": "levle" }), "it has `doses` in `main`"),
        (
            json!({ "resource": "other" }),
            "no field `level` in `other`",
        ),
        (json!({ "min": 5, "max": 1 }), "could never clear"),
        (
            json!({ "min": 1, "max": 2, "hysteresis": 1 }),
            "never clear",
        ),
        (json!({ "max_rate": -1 }), "negative"),
        (json!({ "max": 1e18 }), "holds exactly"),
    ] {
        let refusal = rig.set_alarm(rule).unwrap_err();
        assert!(refusal.message.contains(cause), "{refusal}");
    }
    assert_eq!(rig.alarms(), []);
}

#[test]
fn a_profiles_alarms_follow_the_profile_and_an_operators_follow_the_instrument() {
    let with_alarm = |device: &mut Value| {
        device["x-fabric"]["alarms"] = json!([{ "id": "low", "field": "level", "min": 1 }]);
    };
    let rig = Rig::new(with_alarm);
    assert_eq!(rig.after(0.0, 3), Active);
    let rig = rig.after_power_cut();
    rig.set_alarm(json!({ "max": 5 })).unwrap();
    rig.pass(seconds(3));
    assert_eq!(rig.alarm_events(), ["set", "raised", "set"]);

    let rig = rig.renamed("bath");
    rig.pass(seconds(3));
    let ids = |rig: &Rig| Vec::from_iter(rig.alarms().into_iter().map(|it| it.id));
    assert_eq!(ids(&rig), ["b1/bath:low", "high"]);
    assert_eq!(rig.alarms()[1].subject(), "b1/bath");

    let without = config("bath", describe(|_| {}));
    rig.reconfigure(vec![without]).unwrap();
    assert_eq!(rig.after(6.0, 3), Active);
    assert_eq!(ids(&rig), ["high"]);
}

#[test]
fn a_rule_stays_with_its_device_when_another_takes_that_ones_port() {
    let rig = watching(json!({ "max": 5 }));
    let [mut moved, other] = ["device", "other"].map(|name| config(name, describe(as_heater)));
    moved.place = Some(Place::new("tcp://instrument:2", []));
    rig.reconfigure(vec![moved, other]).unwrap();
    rig.pass(seconds(3));
    let alarms = rig.alarms();
    let subjects = Vec::from_iter(alarms.iter().map(AlarmStatus::subject));
    assert_eq!(subjects, ["b1/device"]);
}

#[test]
fn a_new_journal_takes_the_clusters_copy_and_keeps_what_it_knows_better() {
    let old = watching(json!({ "max": 5 }));
    old.after(6.0, 2);
    old.after(0.0, 2);
    let rig = Rig::new(as_heater);
    rig.submit(Event::InheritedAlarms(old.alarms()));
    rig.pass(seconds(2));
    let rig = rig.after_power_cut();
    assert_eq!(rig.after(0.0, 2), Unacknowledged);
    rig.acknowledge();
    rig.submit(Event::InheritedAlarms(old.alarms()));
    assert_eq!([rig.after(0.0, 2), rig.after(6.0, 2)], [OK, Active]);
}

#[test]
fn an_unconfirmed_stop_is_an_alarm_with_no_set_up_until_it_is_confirmed() {
    let rig = Rig::new(as_heater);
    rig.instrument.panel().stop_fails = true;
    rig.stop();
    rig.pass(seconds(120));
    let alarm = rig.alarms().remove(0);
    assert_eq!((alarm.kind, alarm.state), (AlarmKind::Stop, Active));

    rig.instrument.panel().stop_fails = false;
    rig.eventually(|| rig.alarms().is_empty());
    assert_eq!(rig.alarm_events(), ["raised", "cleared"]);
}

#[test]
fn an_instrument_that_is_on_and_silent_or_that_escapes_a_stop_is_an_alarm_with_no_set_up() {
    let rig = Rig::new(as_heater);
    let ids_after = |time_s| {
        rig.pass(seconds(time_s));
        Vec::from_iter(rig.alarms().into_iter().map(|it| it.id))
    };
    rig.instrument.panel().offline = true;
    assert!(ids_after(60).is_empty());
    rig.instrument.panel().offline = false;
    rig.send(&rig.switch(true));
    rig.instrument.panel().offline = true;
    assert_eq!(ids_after(60), ["b1/device:on.unreachable"]);
    rig.instrument.panel().offline = false;
    assert!(ids_after(10).is_empty());

    rig.stop();
    rig.instrument.panel().state["on"] = true.into();
    assert_eq!(ids_after(10), ["b1/device:stop.escaped"]);
    rig.reset();
    assert!(ids_after(1).is_empty());
}
