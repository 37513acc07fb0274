//! P6, and everything else that takes a device to its safe state.

use std::time::Duration;

use fabric_envelope::instrument::DriverError;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::owner::SessionState;
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, Code};
use serde_json::json;

use super::instrument::Next;
use super::rig::*;
use super::world::now;

#[test]
fn a_stop_cancels_running_work_and_stays_latched_until_it_is_reset() {
    let rig = Rig::new(|_| {});
    let running = rig.start(&rig.dose(1.0), Next::Lingers);
    let stop = rig.stop();
    let cancelled = running.wait();
    assert_eq!(
        (verdict(&stop), cancelled.status),
        (COMPLETED, Status::Cancelled)
    );
    assert_eq!(
        stop.output.unwrap()["cancelled_operations"],
        json!([cancelled.operation_id])
    );
    assert!(cancelled.cancellation.unwrap().safe_state_achieved);

    let rig = rig.after_power_cut();
    let estop = rig.status().estop;
    assert!(estop.engaged && estop.restored);
    rig.eventually(|| rig.status().estop.confirmed);
    assert_eq!(
        verdict(&rig.send(&rig.write(1.0))).1,
        "MHS.SAFETY.ESTOP_ENGAGED"
    );
    assert_eq!(verdict(&rig.reset()), COMPLETED);
    let rig = rig.after_power_cut();
    assert_eq!(verdict(&rig.send(&rig.write(1.0))), COMPLETED);
}

#[test]
fn what_was_sent_before_a_stop_does_not_act_after_its_reset() {
    let rig = Rig::new(|_| {});
    let early = within(PATIENCE);
    rig.stop();
    assert_eq!(
        verdict(&rig.reset_by(operator(), early)).1,
        "estop_during_reset"
    );
    rig.reset();
    let late = rig.try_send(&rig.write(1.0), early).unwrap();
    assert_eq!(
        (verdict(&late).1, rig.instrument.actuations()),
        ("sent_before_stop", 0)
    );
}

#[test]
fn a_command_that_waits_for_the_device_lock_never_follows_a_stop() {
    let rig =
        Rig::new(|d| d["capabilities"][0]["constraints"]["concurrency"] = "serialized".into());
    rig.start(&rig.dose(1.0), Next::Lingers);
    let queued = rig.post(&rig.write(1.0));
    rig.pass(Duration::from_secs(1));
    rig.stop();
    let queued = queued.wait();
    assert_eq!(
        verdict(&queued),
        (Status::Rejected, "MHS.SAFETY.ESTOP_ENGAGED")
    );
    assert_eq!(rig.instrument.actuations(), 1);
}

#[test]
fn a_failed_stop_is_retried_until_a_receipt_confirms_it() {
    let rig = Rig::new(|_| {});
    rig.instrument.panel().stop_fails = true;
    let failed = rig.stop();
    assert_eq!(verdict(&failed), (Status::Failed, "native_failed"));
    rig.eventually(|| rig.instrument.stops() >= 2);
    assert!(!rig.status().estop.confirmed);

    rig.instrument.panel().stop_fails = false;
    rig.eventually(|| rig.recorded(CapabilityId::ESTOP).len() == 2);
    let confirming = rig.recorded(CapabilityId::ESTOP).remove(1);
    assert_eq!(
        confirming.output.unwrap()["confirms"],
        json!(failed.receipt_id)
    );
    assert!(rig.status().estop.confirmed);
}

#[test]
fn hardware_with_no_way_to_stop_never_claims_a_safe_state() {
    let rig = Rig::new(|device| {
        as_hardware(device);
        device["safety"]["estop"]["native"] = json!(null);
    });
    assert_eq!(verdict(&rig.stop()), (Status::Failed, "no_stop_path"));
}

#[test]
fn a_reset_is_refused_for_each_reason_and_keeps_the_latch() {
    let rig = Rig::new(as_hardware);
    assert_eq!(verdict(&rig.reset()), (Status::Rejected, "not_latched"));
    let deaf = rig.start(&rig.dose(1.0), Next::Hangs);
    rig.stop();
    assert_eq!(
        verdict(&rig.reset_by(agent(), within(PATIENCE))).1,
        "operator_required"
    );
    assert_eq!(verdict(&rig.reset()).1, "operation_running");
    rig.instrument.finish();
    assert_ne!(deaf.wait().status, Status::Completed);
    rig.instrument.panel().door = None;
    assert_eq!(verdict(&rig.reset()).1, "interlock_open");
    assert!(rig.status().estop.engaged);
}

#[test]
fn a_terminal_stop_is_reset_only_after_a_restart() {
    let rig = Rig::new(|d| d["safety"]["estop"]["terminal"] = "It cuts the power.".into());
    rig.stop();
    assert_eq!(verdict(&rig.reset()).1, "terminal_estop");
    assert_eq!(verdict(&rig.after_power_cut().reset()), COMPLETED);
}

#[test]
fn an_interlock_that_opens_fails_the_running_operation() {
    let rig = Rig::new(|_| {});
    let running = rig.start(&rig.dose(1.0), Next::Lingers);
    rig.instrument.panel().door = Some(InterlockState::Open);
    let tripped = running.wait();
    assert_eq!(
        verdict(&tripped),
        (Status::Failed, "MHS.SAFETY.INTERLOCK_OPEN")
    );
    assert_eq!(rig.instrument.stops(), 1);
}

#[test]
fn an_interlock_guards_an_output_that_was_left_on_across_a_restart() {
    let rig = Rig::new(|d| {
        d["safety"]["interlocks"][0]["required_for"] = json!([CapabilityId::CONFIGURE])
    });
    rig.send(&rig.write(5.0));
    let rig = rig.after_power_cut();
    rig.instrument.panel().door = Some(InterlockState::Open);
    rig.eventually(|| rig.recorded(CapabilityId::SAFE_STATE).len() == 1);
    assert!(!rig.status().estop.engaged);
}

#[test]
fn long_work_that_goes_wrong_is_stopped_for_its_true_cause() {
    let stall = DriverError::Failed(Code::DeviceFailed, "it stalled".into());
    let silence = DriverError::Unknown("no reply".into());
    for (error, reason) in [
        (stall, "a running command failed: it stalled"),
        (silence, "the bench lost track of a running command"),
    ] {
        let rig = Rig::new(|_| {});
        rig.instrument.next(Next::Errs(error));
        let receipt = rig.send(&rig.dose(1.0));
        assert_eq!(receipt.cancellation.unwrap().reason, reason);
        assert_eq!(rig.instrument.stops(), 1);
    }
}

#[test]
fn a_shutdown_cancels_long_work_and_refuses_more() {
    let rig = Rig::new(|_| {});
    let running = rig.start(&rig.dose(1.0), Next::Lingers);
    rig.shut_down();
    let cancellation = running.wait().cancellation.unwrap();
    assert_eq!(cancellation.reason, "the bench is shutting down");
    assert!(rig.try_send(&rig.write(1.0), within(PATIENCE)).is_err());
    assert_eq!(
        (rig.instrument.actuations(), rig.instrument.stops()),
        (1, 1)
    );
}

#[test]
fn a_watchdog_makes_a_forgotten_device_safe() {
    let rig = Rig::new(|device| device["watchdog_ms"] = 100.into());
    rig.send(&rig.write(5.0));
    rig.eventually(|| !rig.recorded(CapabilityId::SAFE_STATE).is_empty());
    let reason = rig
        .recorded(CapabilityId::SAFE_STATE)
        .remove(0)
        .vendor
        .fabric
        .input;
    assert!(
        reason["reason"].as_str().unwrap().starts_with("watchdog"),
        "{reason}"
    );
}

#[test]
fn each_link_loss_policy_decides_what_outlives_the_cluster() {
    let lose_cluster = |policy| {
        let rig = Rig::new(|device| device["x-fabric"]["link_loss"] = policy);
        let running = rig.start(&rig.dose(1.0), Next::Lingers);
        rig.submit(Event::Linked(false));
        (rig, running)
    };
    let expire = |rig: &Rig| {
        rig.submit(Event::SessionStates {
            asked: now(),
            states: vec![(rig.session.clone(), SessionState::Expired)],
        });
    };
    let reason = |receipt: fabric_schemas::receipt::Receipt| receipt.cancellation.unwrap().reason;

    let (_rig, running) = lose_cluster(json!({ "stop_after_ms": 20 }));
    assert_eq!(
        reason(running.wait()),
        "the control cluster has been away for 20 ms"
    );

    let (rig, running) = lose_cluster(json!("until_session_ends"));
    expire(&rig);
    assert_eq!(reason(running.wait()), "its session expired");

    let (rig, running) = lose_cluster(json!("finish"));
    expire(&rig);
    rig.pass(Duration::from_secs(10));
    rig.instrument.finish();
    assert_eq!(verdict(&running.wait()), COMPLETED);
}

#[test]
fn a_device_that_cannot_confirm_its_safe_state_takes_no_command_until_it_does() {
    let rig = Rig::new(|_| {});
    rig.start(&rig.dose(1.0), Next::Lingers);
    rig.instrument.panel().stop_fails = true;
    let rig = rig.after_power_cut();
    assert_eq!(
        verdict(&rig.send(&rig.write(1.0))),
        (Status::Rejected, "safe_state_pending")
    );
    rig.instrument.panel().stop_fails = false;
    rig.eventually(|| verdict(&rig.send(&rig.write(1.0))) == COMPLETED);
}

#[test]
fn a_write_whose_intent_waits_for_the_disk_does_not_act_after_a_shutdown() {
    let rig = Rig::new(as_heater);
    rig.world.borrow_mut().is_disk_hanging = true;
    let write = rig.post(&rig.switch(true));
    rig.pass(Duration::from_millis(10));
    rig.submit(Event::Shutdown);
    rig.pass(Duration::from_millis(10));
    rig.world.borrow_mut().is_disk_hanging = false;
    assert_eq!(write.wait().status, Status::Rejected);
    assert!(rig.world.borrow().is_drained && !rig.is_on());
}

#[test]
fn a_stop_is_latched_at_once_and_its_receipt_counts_its_wait_for_the_bench() {
    let rig = Rig::new(|_| {});
    let stop = Event::FacilityStop {
        id: crate::CallId(u64::MAX),
        order: order(),
    };
    (rig.world.borrow_mut()).handle_after(Duration::from_millis(40), stop);
    assert!(rig.ledger().0.latch.is_some());
    assert!(rig.world.borrow().bench.next_deadline() <= now());
    rig.eventually(|| !rig.recorded(CapabilityId::ESTOP).is_empty());
    let output = rig.recorded(CapabilityId::ESTOP).remove(0).output.unwrap();
    assert_eq!(output["latch_latency_ms"], 40);
}

#[test]
fn a_facility_stop_that_a_crash_cut_off_gets_its_receipt_after_the_restart() {
    let (rig, order) = (Rig::new(|_| {}), order());
    let stop_id = order.id;
    rig.instrument.panel().stop_lingers = true;
    rig.submit(Event::FacilityStop {
        id: crate::CallId(u64::MAX),
        order,
    });
    rig.pass(Duration::from_millis(10));
    assert!(rig.recorded(CapabilityId::ESTOP).is_empty());

    rig.instrument.panel().stop_lingers = false;
    let rig = rig.after_power_cut();
    rig.pass(Duration::from_secs(1));
    let rig = rig.after_power_cut();
    rig.pass(Duration::from_secs(1));
    let receipts = rig.recorded(CapabilityId::ESTOP);
    let stops = Vec::from_iter(receipts.iter().map(|it| it.vendor.fabric.stop_id));
    assert_eq!(stops, [Some(stop_id)]);
}
