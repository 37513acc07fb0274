//! What is under way when a reload gives a device another driver.

use std::rc::Rc;
use std::time::Duration;

use fabric_proto::bench::BenchCall;
use fabric_schemas::receipt::Status;

use super::instrument::Instrument;
use super::rig::*;
use crate::{DriverId, Precheck, Prepared};

const SECOND: Duration = Duration::from_secs(1);

/// Begins a reload, and gives the new driver's instrument.
fn replace_driver(rig: &Rig) -> (Call, Rc<Instrument>) {
    let description = &rig.instrument.description;
    let mut reloaded = config("device", description.clone());
    reloaded.driver = DriverId(2);
    let successor = Rc::new(Instrument::new(description.clone()));
    (rig.world.borrow_mut().instruments).insert(reloaded.driver, successor.clone());
    (rig.post_reconfigure(vec![reloaded]), successor)
}

/// A heater that is on, and slow to answer the stop that a reload sends it.
fn slow_to_stop() -> Rig {
    let rig = Rig::new(as_heater);
    assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);
    rig.instrument.panel().stop_lingers = true;
    rig
}

#[test]
fn a_stop_that_outlasts_its_budget_ends_on_the_driver_that_it_began_on() {
    let rig = slow_to_stop();
    let (reload, successor) = replace_driver(&rig);
    let budget = rig.instrument.description.safety.estop.latency_ms;
    rig.pass(Duration::from_millis(budget) + SECOND);
    rig.instrument.finish();
    assert_eq!(reload.changes().unwrap().sent_to_safe_state.len(), 1);
    assert_eq!(rig.instrument.panel().releases, 1);
    assert_eq!(successor.panel().releases, 0);
}

#[test]
fn work_that_arrived_under_the_old_configuration_does_not_run_under_the_new() {
    let rig = slow_to_stop();
    let (reload, successor) = replace_driver(&rig);
    rig.pass(SECOND);
    rig.world.borrow_mut().are_queries_hanging = true;
    let write = rig.post(&rig.write(1.0));
    let reset = rig.post_reset(operator(), within(PATIENCE));
    rig.instrument.finish();
    rig.pass(SECOND);
    rig.world.borrow_mut().are_queries_hanging = false;
    reload.changes().unwrap();
    for call in [write, reset] {
        assert_eq!(verdict(&call.wait()), (Status::Rejected, "reconfigured"));
    }
    assert_eq!(successor.actuations(), 0);
}

#[test]
fn an_input_that_was_checked_before_a_reload_is_held_to_the_new_limits() {
    let rig = Rig::new(|_| {});
    let write = rig.write(80.0);
    let installed = rig
        .world
        .borrow()
        .bench
        .devices()
        .next()
        .unwrap()
        .installed
        .clone();
    let prepared = Prepared {
        precheck: Some(Box::new(Precheck::new(&write, &installed))),
        trace: None,
    };
    let narrower = describe(|it| it["capabilities"][0]["limits"]["level"]["max"] = 50.into());
    rig.reconfigure(vec![config("device", narrower)]).unwrap();

    let call = rig.call_prepared(
        BenchCall::Command(Box::new(write)),
        within(PATIENCE),
        prepared,
    );
    let refusal = call.wait().error.unwrap();
    assert!(
        refusal.message.contains("above the limit of 50"),
        "{refusal}"
    );
    assert_eq!(rig.instrument.actuations(), 0);
}

#[test]
fn a_read_that_the_old_driver_never_answers_fails_as_reconfigured() {
    let rig = Rig::new(|_| {});
    rig.instrument.panel().read_hangs = true;
    let read = rig.post_read(within(PATIENCE));
    replace_driver(&rig).0.changes().unwrap();
    assert!(read.value().unwrap_err().has_reason("reconfigured"));
    assert!(rig.post_read(within(PATIENCE)).value().is_ok());
}
