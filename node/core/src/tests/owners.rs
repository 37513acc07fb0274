//! P10 and P11: an output does not outlive its owner by accident, and its owner hears of a cut.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fabric_envelope::instrument::DriverError;
use fabric_proto::bench::{BenchCall, Command, SessionTally};
use fabric_proto::orders::Orders;
use fabric_schemas::CapabilityId;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::owner::{Cause, End, EndedLease, OutputState};
use fabric_schemas::receipt::Status;
use serde_json::Value;

use super::instrument::{Instrument, Next};
use super::orders::{free, leased, tell};
use super::rig::*;
use super::world::now;
use crate::DriverId;

const HOUR_MS: u64 = 3_600_000;

fn heating(edit: impl FnOnce(&mut Value)) -> Rig {
    let rig = Rig::new(|device| (as_heater(device), edit(device)).0);
    let mut on = rig.switch(true);
    on.by.labels = BTreeMap::from([("sample".into(), "A7".into())])
        .try_into()
        .unwrap();
    assert_eq!(verdict(&rig.send(&on)), COMPLETED);
    rig
}

fn close(rig: &Rig, end: End) -> SessionTally {
    let session_id = rig.session.clone();
    rig.ask(BenchCall::SessionClosed { session_id, end })
        .unwrap()
}

fn crashed() -> End {
    End::Abandoned(Cause::new("the script crashed"))
}

fn state(rig: &Rig) -> Option<OutputState> {
    rig.status().output.map(|output| output.state)
}

fn open_the_door_briefly(rig: &Rig) {
    rig.instrument.panel().door = Some(InterlockState::Open);
    rig.made_safe(1);
    rig.instrument.panel().door = Some(InterlockState::Closed);
}

fn for_a_second(rig: &Rig) -> Command {
    let mut on = rig.switch(true);
    on.by.session_remaining_ms = 1000;
    on
}

#[test]
fn an_expired_session_leaves_nothing_on_even_across_a_power_cut_with_no_cluster() {
    let rig = Rig::new(as_heater);
    assert_eq!(verdict(&rig.send(&for_a_second(&rig))), COMPLETED);
    let rig = rig.after_power_cut();
    let receipt = rig.made_safe(1);
    assert_eq!(
        reason(&receipt),
        "agent:a abandoned it: its session expired"
    );
    assert!(!rig.is_on() && state(&rig).is_none());
    assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);
}

#[test]
fn a_renewal_outlasts_a_power_cut() {
    let rig = Rig::new(as_heater);
    let mut on = rig.switch(true);
    on.by.session_remaining_ms = HOUR_MS / 60;
    rig.send(&on);
    let (session_id, remaining_ms) = (rig.session.clone(), HOUR_MS);
    rig.ask::<()>(BenchCall::SessionRenewed {
        session_id,
        remaining_ms,
    })
    .unwrap();
    let output = rig.after_power_cut().status().output.unwrap();
    assert!(output.state == OutputState::Owned && output.remaining_ms > Some(HOUR_MS / 2));
}

#[test]
fn an_orderly_close_leaves_an_output_on_and_says_who_left_it() {
    let rig = heating(|_| {});
    assert_eq!(state(&rig), Some(OutputState::Owned));
    close(&rig, End::InOrder);
    let output = rig.after_power_cut().status().output.unwrap();
    assert_eq!(
        (output.state, output.remaining_ms),
        (OutputState::LeftOn, None)
    );
    assert_eq!(output.principal.unwrap(), "agent:a");
    assert!(rig.is_on() && output.left_at >= Some(output.since));
}

#[test]
fn an_abandoning_close_answers_once_the_output_is_off_and_its_receipt_has_the_labels() {
    let rig = heating(|_| {});
    assert!(close(&rig, crashed()).unconfirmed.is_empty() && !rig.is_on());
    let receipt = rig.made_safe(1);
    assert_eq!(reason(&receipt), "agent:a abandoned it: the script crashed");
    assert!(receipt.vendor.fabric.labels.iter().eq([("sample", "A7")]));
}

#[test]
fn a_device_that_holds_stays_on_when_abandoned_and_when_its_bench_shuts_down() {
    let rig = heating(|device| {
        device["x-fabric"]["when_abandoned"] = "hold".into();
        device["safety"]["interlocks"] = Value::Array(Vec::new());
    });
    close(&rig, crashed());
    assert_eq!(state(&rig), Some(OutputState::Abandoned));
    rig.eventually(|| !rig.recorded(CapabilityId::ALERT).is_empty());
    let alert = rig.recorded(CapabilityId::ALERT).remove(0);
    assert!(reason(&alert).ends_with("the script crashed"));
    assert!(alert.vendor.fabric.labels.iter().eq([("sample", "A7")]));
    rig.submit(Event::Linked(false));
    rig.shut_down();
    assert!(rig.is_on());
}

#[test]
fn a_bench_that_shuts_down_or_loses_the_device_switches_off_what_was_left_on() {
    for shuts_down in [true, false] {
        let rig = heating(|device| device["safety"]["interlocks"] = Value::Array(Vec::new()));
        close(&rig, End::InOrder);
        rig.submit(Event::Linked(false));
        match shuts_down {
            true => rig.shut_down(),
            false => drop(rig.reconfigure(Vec::new()).unwrap()),
        }
        assert!(!rig.is_on());
    }
}

#[test]
fn only_a_lease_that_was_released_leaves_its_output_on() {
    for (end, stays_on) in [
        (Some(End::InOrder), true),
        (Some(crashed()), false),
        (None, false),
    ] {
        let rig = Rig::new(as_heater);
        let (orders, _) = leased(&rig, 1, HOUR_MS);
        let lease = orders.leases[&rig.device_id()].0.lease.clone();
        tell(&rig, orders);
        rig.send(&rig.switch(true));
        let ended = end.map(|end| (rig.device_id(), EndedLease { lease, end }));
        tell(
            &rig,
            Orders {
                ended: ended.into_iter().collect(),
                ..free(2)
            },
        );
        if stays_on {
            close(&rig, crashed());
            assert_eq!(state(&rig), Some(OutputState::LeftOn));
        } else {
            rig.made_safe(1);
            assert_eq!(verdict(&rig.send(&rig.write(1.0))), INTERRUPTED);
        }
        assert_eq!(rig.is_on(), stays_on);
    }
}

#[test]
fn a_lease_that_was_taken_after_the_command_counts_only_if_it_is_lost() {
    for (end, after) in [(End::InOrder, Some(OutputState::Owned)), (crashed(), None)] {
        let rig = heating(|_| {});
        let (orders, _) = leased(&rig, 1, HOUR_MS);
        let lease = orders.leases[&rig.device_id()].0.lease.clone();
        tell(&rig, orders);
        let ended = [(rig.device_id(), EndedLease { lease, end })].into();
        tell(&rig, Orders { ended, ..free(2) });
        tell(&rig, free(3));
        rig.eventually(|| state(&rig) == after);
        assert_eq!(rig.is_on(), after.is_some());
    }
}

#[test]
fn the_last_command_that_acted_decides_the_owner() {
    let first = heating(|_| {});
    let (refused, second) = (first.another(), first.another());
    first
        .instrument
        .next(Next::Errs(DriverError::Busy("not now".into())));
    assert_eq!(refused.send(&refused.write(1.0)).status, Status::Rejected);
    close(&refused, crashed());
    assert!(first.is_on());
    second.send(&second.write(2.0));
    close(&first, crashed());
    assert!(first.is_on());
    close(&second, crashed());
    assert!(!first.is_on());
}

#[test]
fn everyone_who_counted_on_an_output_is_told_once_that_an_interlock_cut_it() {
    let first = heating(|_| {});
    let (second, stranger) = (first.another(), first.another());
    second.send(&second.write(2.0));
    open_the_door_briefly(&first);
    let cut = first.status().last_cut.unwrap();
    assert_eq!(cut.cause, "the interlock `door` is open");

    let restarted = first.after_power_cut();
    assert_eq!(verdict(&restarted.send(&stranger.write(1.0))), COMPLETED);
    for owner in [first, second] {
        assert_eq!(verdict(&restarted.send(&owner.switch(false))), COMPLETED);
        let told = restarted.send(&owner.write(3.0));
        assert_eq!(verdict(&told), INTERRUPTED);
        assert_eq!(told.error.unwrap().details["cause"], cut.cause);
        assert_eq!(verdict(&restarted.send(&owner.write(3.0))), COMPLETED);
    }
}

#[test]
fn a_door_that_opens_on_an_output_that_is_off_interrupts_nobody() {
    let rig = heating(|_| {});
    rig.send(&rig.switch(false));
    assert_eq!(state(&rig), None);
    open_the_door_briefly(&rig);
    assert_eq!(verdict(&rig.send(&rig.write(1.0))), COMPLETED);
}

#[test]
fn whoever_left_an_output_on_is_told_in_any_session() {
    let rig = heating(|_| {});
    close(&rig, End::InOrder);
    open_the_door_briefly(&rig);
    let later = rig.another();
    assert_eq!(verdict(&later.send(&later.write(1.0))), INTERRUPTED);
    assert_eq!(verdict(&later.send(&later.write(1.0))), COMPLETED);
}

#[test]
fn whoever_left_an_output_on_is_told_when_it_goes_off_under_a_later_owner() {
    let rig = heating(|_| {});
    close(&rig, End::InOrder);
    let other = rig.another();
    let mut takeover = other.write(2.0);
    takeover.by.principal = operator();
    other.send(&takeover);
    close(&other, crashed());
    let later = rig.another();
    assert_eq!(verdict(&later.send(&later.write(1.0))), INTERRUPTED);
}

#[test]
fn a_cut_that_the_instrument_has_not_confirmed_is_not_called_off() {
    let rig = heating(|_| {});
    rig.instrument.panel().stop_fails = true;
    open_the_door_briefly(&rig);
    let status = rig.status();
    let output = status.output.unwrap();
    assert_eq!(
        (output.state, output.remaining_ms),
        (OutputState::SwitchingOff, None)
    );
    assert!(status.last_cut.unwrap().unconfirmed);
    assert!(rig.made_safe(1).vendor.cut.unwrap().unconfirmed);
    let told = rig.send(&rig.write(1.0)).error.unwrap();
    assert!(told.message.contains("may still be on"), "{told}");

    rig.instrument.panel().stop_fails = false;
    let confirmed = rig.made_safe(2);
    assert!(confirmed.vendor.fabric.labels.iter().eq([("sample", "A7")]));
    assert!(!rig.is_on() && !rig.status().last_cut.unwrap().unconfirmed);
}

#[test]
fn a_device_that_holds_stays_on_through_a_change_of_its_profile_and_is_still_guarded() {
    let holds = |device: &mut Value| device["x-fabric"]["when_abandoned"] = "hold".into();
    let rig = heating(holds);
    let description = &rig.instrument.description;
    let mut reloaded = config("device", description.clone());
    reloaded.driver = DriverId(2);
    let successor = Rc::new(Instrument::new(description.clone()));
    (rig.world.borrow_mut().instruments).insert(reloaded.driver, successor.clone());
    let changes = rig.reconfigure(vec![reloaded]).unwrap();
    assert!(changes.changed.len() == 1 && changes.sent_to_safe_state.is_empty());
    assert!(rig.is_on());
    rig.shut_down();
    assert_eq!(
        successor.stops(),
        1,
        "an interlock had to be watched for it"
    );
}

#[test]
fn sessions_of_one_client_are_told_as_one() {
    let rig = Rig::new(as_heater);
    let of_host = |mut command: Command| {
        command.by.client = Some("host".to_owned());
        command
    };
    rig.send(&of_host(rig.switch(true)));
    open_the_door_briefly(&rig);
    let sibling = of_host(rig.another().write(1.0));
    assert_eq!(verdict(&rig.send(&sibling)), INTERRUPTED);
    assert_eq!(verdict(&rig.send(&of_host(rig.write(1.0)))), COMPLETED);
}

#[test]
fn an_owner_is_told_of_a_watchdog_a_trip_a_stop_and_another_session() {
    for cause in ["watchdog", "by itself", "emergency stop", "switched it off"] {
        let rig = heating(|device| {
            if cause == "watchdog" {
                device["watchdog_ms"] = 1000.into();
            }
        });
        match cause {
            "watchdog" => drop(rig.made_safe(1)),
            "by itself" => rig.instrument.panel().state["on"] = false.into(),
            "emergency stop" => drop((rig.stop(), rig.reset())),
            _ => drop(rig.send(&rig.another().switch(false))),
        }
        let told = rig.send(&rig.write(1.0));
        assert_eq!(verdict(&told), INTERRUPTED, "{cause}");
        assert!(told.error.unwrap().message.contains(cause), "{cause}");
        let chain = rig.chain();
        let cut = chain.iter().find(|it| it.vendor.cut.is_some()).unwrap();
        assert!(cut.vendor.fabric.labels.iter().eq([("sample", "A7")]));
    }
}

#[test]
fn an_owner_who_met_the_latch_is_not_told_again() {
    let rig = heating(|_| {});
    rig.stop();
    assert_eq!(rig.send(&rig.write(1.0)).status, Status::Rejected);
    rig.reset();
    assert_eq!(verdict(&rig.send(&rig.write(1.0))), COMPLETED);
}

#[test]
fn an_output_that_somebody_set_by_hand_shows_as_unowned() {
    let rig = Rig::new(as_heater);
    rig.instrument.panel().state["on"] = true.into();
    let rig = rig.after_power_cut();
    rig.eventually(|| state(&rig) == Some(OutputState::Unowned));
    assert!(rig.recorded(CapabilityId::SAFE_STATE).is_empty());
}

#[test]
fn cancelled_work_says_what_it_did_and_who_ended_it_and_why() {
    let rig = Rig::new(|_| {});
    let running = rig.start(&rig.dose(5.0), Next::Lingers);
    close(
        &rig,
        End::Abandoned(Cause::new("the tube burst").by("operator:o")),
    );
    let receipt = running.wait();
    assert_eq!(receipt.status, Status::Cancelled);
    assert_eq!(receipt.output.unwrap()["dosed"], 2);
    let cancellation = receipt.cancellation.unwrap();
    assert_eq!(cancellation.requested_by, "operator:o");
    assert!(cancellation.reason.ends_with("the tube burst") && cancellation.safe_state_achieved);
}

#[test]
fn an_output_that_is_given_back_to_a_long_silent_owner_stays_on() {
    let first = heating(|device| device["safety"]["interlocks"] = Value::Array(Vec::new()));
    first.pass(Duration::from_secs(700));
    let second = first.another();
    first.instrument.next(Next::RefusedLater);
    let refused = second.post(&second.write(1.0));
    first.pass(Duration::from_secs(3));
    first.instrument.finish();
    assert_eq!(refused.wait().status, Status::Rejected);
    assert_eq!(state(&first), Some(OutputState::Owned));
    assert!(first.is_on());
}

#[test]
fn a_close_does_not_wait_for_a_receipt_that_the_disk_has_refused() {
    let rig = Rig::new(|_| {});
    rig.start(&rig.dose(1.0), Next::Lingers);
    rig.world.borrow_mut().is_disk_failing = true;
    let began = now();
    assert_eq!(close(&rig, crashed()).pending.len(), 1);
    assert!(now() - began < PATIENCE / 2);
}

#[test]
fn an_owner_hears_of_a_cut_even_if_the_disk_cannot_take_the_refusal() {
    let rig = heating(|_| {});
    open_the_door_briefly(&rig);
    rig.world.borrow_mut().is_disk_failing = true;
    let refusal = rig.post(&rig.switch(true)).receipt().unwrap_err();
    assert!(refusal.has_reason("interrupted"), "{refusal}");
    assert_eq!(refusal.details["receipt_recorded"], false);
    assert!(!rig.is_on());
}
