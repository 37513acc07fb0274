//! Work that outlasts its answer or its time.

use std::time::Duration;

use fabric_schemas::receipt::Status;
use serde_json::json;

use super::instrument::Next;
use super::rig::*;

#[test]
fn a_short_command_past_its_deadline_is_unknown_until_its_own_receipt_reconciles_it() {
    let rig = Rig::new(|_| {});
    let write = rig.write(1.0);
    rig.instrument.next(Next::Lingers);
    let interim = rig.try_send(&write, within(Duration::from_millis(200)));
    let interim = interim.unwrap();
    assert_eq!(verdict(&interim), (Status::Unknown, "deadline_exceeded"));
    let running = rig.current(&write);
    assert_eq!(
        running.vendor.other["unknown_receipt_id"],
        json!(interim.receipt_id)
    );
    rig.instrument.finish();
    let ended = rig.send(&write);
    assert_eq!(verdict(&ended), COMPLETED);
    assert_eq!(
        ended.vendor.reconciles.unwrap().receipt_id,
        interim.receipt_id
    );
}

#[test]
fn max_duration_cancels_to_the_safe_state() {
    let rig = Rig::new(|d| d["capabilities"][1]["constraints"]["max_duration_ms"] = 20.into());
    rig.instrument.next(Next::Lingers);
    let cancellation = rig.send(&rig.dose(1.0)).cancellation.unwrap();
    assert_eq!(cancellation.reason, "max_duration_ms exceeded");
    assert!(cancellation.safe_state_achieved);
}

#[test]
fn a_driver_that_ignores_its_cancellation_is_given_up_with_the_reason_for_that() {
    let rig = Rig::new(|d| d["capabilities"][1]["constraints"]["max_duration_ms"] = 20.into());
    rig.instrument.next(Next::Hangs);
    let overlong = rig.send(&rig.dose(1.0));
    assert_eq!(
        verdict(&overlong),
        (Status::Unknown, "max_duration_exceeded")
    );

    let rig = Rig::new(|_| {});
    let deaf = rig.start(&rig.dose(1.0), Next::Hangs);
    rig.stop();
    assert_eq!(verdict(&deaf.wait()), (Status::Unknown, "cancel_ignored"));
}
