//! What the sampler reads, when, and what it reports for the history.

use std::time::Duration;

use fabric_schemas::receipt::Status;
use serde_json::{Value, json};

use super::instrument::Next;
use super::rig::*;

const PERIOD: Duration = Duration::from_secs(5);
const BRIEFLY: Duration = Duration::from_millis(100);

/// The `level` in each sample that was reported since the last call. A gap is null.
fn levels(rig: &Rig) -> Value {
    let sampled = std::mem::take(&mut rig.world.borrow_mut().sampled).into_iter();
    let of_level = sampled.filter(|it| it.periods.contains_key("level"));
    of_level
        .map(|it| json!(it.sample.and_then(|it| it.state["level"].as_f64())))
        .collect()
}

#[test]
fn an_unplugged_instrument_is_noticed_with_nobody_watching_and_leaves_a_gap() {
    let rig = Rig::new(|_| {});
    rig.pass(PERIOD + BRIEFLY);
    rig.instrument.panel().offline = true;
    rig.pass(2 * PERIOD);
    assert!(
        rig.world
            .borrow()
            .bench
            .devices()
            .all(|it| it.is_unreachable)
    );
    rig.instrument.panel().offline = false;
    rig.instrument.panel().state["level"] = 2.into();
    rig.pass(PERIOD);
    assert_eq!(levels(&rig), json!([0.0, null, null, 2.0]));
}

#[test]
fn each_field_has_its_own_period_and_an_exempt_one_is_never_asked_for() {
    let rig = Rig::new(|device| {
        let own = json!({"period_ms": 0, "periods_ms": {"main": {"level": 1000, "ready": 1000}}});
        device["x-fabric"]["sampling"] = own;
        device["x-fabric"]["sampling"]["exempt"] = json!({"main": ["ready"]});
    });
    rig.pass(2 * PERIOD + BRIEFLY);
    assert_eq!(rig.instrument.panel().sampled, vec![vec!["level"]; 10]);
}

#[test]
fn a_device_with_no_history_is_left_alone() {
    let rig = Rig::new(|device| device["x-fabric"]["sampling"] = json!({"period_ms": 0}));
    rig.pass(10 * PERIOD);
    assert_eq!(rig.instrument.panel().sampled.len(), 0);
}

#[test]
fn a_sample_waits_for_a_command_and_takes_its_reading() {
    let rig = Rig::new(|_| {});
    rig.pass(PERIOD - BRIEFLY);
    let write = rig.start(&rig.write(3.0), Next::Lingers);
    rig.pass(2 * BRIEFLY);
    assert_eq!(levels(&rig), json!([]));
    rig.instrument.finish();
    assert_eq!(write.wait().status, Status::Completed);
    assert_eq!(levels(&rig), json!([3.0]));
    assert_eq!(rig.instrument.panel().sampled.len(), 0);
}

#[test]
fn a_sample_that_is_under_way_gives_way_to_a_command_and_leaves_no_gap() {
    let rig = Rig::new(|_| {});
    rig.pass(BRIEFLY);
    rig.instrument.panel().read_hangs = true;
    rig.pass(PERIOD);
    rig.instrument.panel().read_hangs = false;
    assert_eq!(rig.send(&rig.write(3.0)).status, Status::Completed);
    assert_eq!(rig.world.borrow().lingering_calls(), 0);
    // The write has read the sample's fields along with its own, once it had acted.
    assert_eq!(levels(&rig), json!([3.0]));
}

#[test]
fn a_long_operation_is_sampled_while_it_runs() {
    let rig = Rig::new(|device| {
        device["capabilities"][1]["constraints"]["long_running"] = true.into();
        device["capabilities"][1]["constraints"]["max_duration_ms"] = 60_000.into();
    });
    let _dose = rig.start(&rig.dose(1.0), Next::Lingers);
    rig.pass(3 * PERIOD + BRIEFLY);
    assert_eq!(levels(&rig), json!([0.0, 0.0, 0.0]));
}
