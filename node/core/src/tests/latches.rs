//! P12: a stop is confirmed by the instrument, and stays so until the reset.

use fabric_proto::bench::BenchCall;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CapabilityId, CommandId};

use super::instrument::Next;
use super::rig::*;

fn stop_for(rig: &Rig, order: StopOrder) -> Receipt {
    let device_id = rig.device_id();
    let stop = BenchCall::Stop { device_id, order };
    rig.receipt(stop, within(PATIENCE)).unwrap()
}

fn reset_at(rig: &Rig, epoch: u64) -> Receipt {
    let reset = BenchCall::Reset {
        device_id: rig.device_id(),
        by: rig.actor(operator()),
        command_id: CommandId::generate(),
        epoch: Some(epoch),
    };
    rig.receipt(reset, within(PATIENCE)).unwrap()
}

#[test]
fn a_restarted_bench_stops_a_latched_instrument_again_and_confirms_it() {
    let rig = Rig::new(as_heater);
    rig.stop();
    rig.instrument.panel().state["on"] = true.into();
    let rig = rig.after_power_cut();
    rig.eventually(|| rig.status().estop.confirmed);
    assert!(!rig.is_on());

    rig.instrument.panel().offline = true;
    let rig = rig.after_power_cut();
    assert!(!rig.status().estop.confirmed);
}

#[test]
fn every_stop_is_shown_and_a_reset_releases_only_those_that_it_showed() {
    let rig = Rig::new(|_| {});
    rig.stop();
    let shown = rig.status().estop.epoch;
    let spill = StopOrder {
        reason: "acid spill".into(),
        ..order()
    };
    let receipt = stop_for(&rig, spill.clone());
    assert_eq!(stop_for(&rig, spill).receipt_id, receipt.receipt_id);
    let unseen = reset_at(&rig, shown);
    assert_eq!(verdict(&unseen), (Status::Rejected, "estop_during_reset"));

    let rig = rig.after_power_cut();
    let estop = rig.status().estop;
    let reasons = estop.stops.iter().map(|stop| stop.reason.as_str());
    assert!(reasons.eq(["a test", "acid spill"]));
    let reset = reset_at(&rig, estop.epoch);
    assert_eq!(reset.output.unwrap()["released"][1]["reason"], "acid spill");
}

#[test]
fn a_stop_that_meets_the_release_after_a_cancel_is_sent_again_behind_it() {
    let rig = Rig::new(|_| {});
    rig.instrument.panel().release_lingers = true;
    let _cancel = rig.post_safe(agent());
    rig.eventually(|| rig.instrument.panel().releases == 1);

    let stopping = rig.post_stop();
    rig.eventually(|| rig.instrument.stops() >= 2);
    rig.instrument.finish();
    assert_eq!(verdict(&stopping.wait()), COMPLETED);
    assert!(rig.instrument.panel().is_latched);
    assert_eq!(rig.instrument.stops(), 3);
}

#[test]
fn an_instrument_that_leaves_its_safe_state_while_latched_is_stopped_again_with_an_alarm() {
    let rig = Rig::new(as_heater);
    assert_eq!(verdict(&rig.stop()), COMPLETED);
    rig.instrument.panel().state["on"] = true.into();
    let receipt = rig.made_safe(1);
    assert!(reason(&receipt).ends_with("after a stop: on reads true, not false"));
    let estop = rig.status().estop;
    assert!(!rig.is_on() && estop.confirmed && estop.escapes == 1);
    assert_eq!(rig.recorded(CapabilityId::ALERT).len(), 1);
}

#[test]
fn a_lost_command_that_arrives_after_a_safe_state_is_undone_too() {
    let rig = Rig::new(as_heater);
    rig.instrument.next(Next::ActsUnheard);
    assert_eq!(rig.send(&rig.dose(1.0)).status, Status::Unknown);
    rig.instrument.panel().state["on"] = true.into();
    rig.made_safe(1);
    assert!(!rig.is_on());
}
