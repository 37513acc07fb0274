//! P12: a stop is confirmed by the instrument, and stays so until the reset.

use fabric_proto::bench::BenchCall;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CapabilityId, CommandId};

use super::instrument::Next;
use super::rig::*;

async fn stop_for(rig: &Rig, order: StopOrder) -> Receipt {
    let device_id = rig.device_id();
    let stop = BenchCall::Stop { device_id, order };
    rig.receipt(stop, within(PATIENCE)).await.unwrap()
}

async fn reset_at(rig: &Rig, epoch: u64) -> Receipt {
    let reset = BenchCall::Reset {
        device_id: rig.device_id(),
        by: rig.actor(operator()),
        command_id: CommandId::generate(),
        epoch: Some(epoch),
    };
    rig.receipt(reset, within(PATIENCE)).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restarted_bench_stops_a_latched_instrument_again_and_confirms_it() {
    let rig = Rig::new(as_heater).await;
    rig.stop().await;
    rig.instrument.panel.lock().state["on"] = true.into();
    let rig = rig.after_power_cut().await;
    eventually(async || rig.status().await.estop.confirmed).await;
    assert!(!rig.is_on());

    rig.instrument.panel.lock().offline = true;
    let rig = rig.after_power_cut().await;
    assert!(!rig.status().await.estop.confirmed);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_stop_is_shown_and_a_reset_releases_only_those_that_it_showed() {
    let rig = Rig::new(|_| {}).await;
    rig.stop().await;
    let shown = rig.status().await.estop.epoch;
    let spill = StopOrder {
        reason: "acid spill".into(),
        ..order()
    };
    let receipt = stop_for(&rig, spill.clone()).await;
    assert_eq!(stop_for(&rig, spill).await.receipt_id, receipt.receipt_id);
    let unseen = reset_at(&rig, shown).await;
    assert_eq!(verdict(&unseen), (Status::Rejected, "estop_during_reset"));

    let rig = rig.after_power_cut().await;
    let estop = rig.status().await.estop;
    let reasons = estop.stops.iter().map(|stop| stop.reason.as_str());
    assert!(reasons.eq(["a test", "acid spill"]));
    let reset = reset_at(&rig, estop.epoch).await;
    assert_eq!(reset.output.unwrap()["released"][1]["reason"], "acid spill");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_that_meets_the_release_after_a_cancel_is_sent_again_behind_it() {
    let rig = Rig::new(|_| {}).await;
    rig.instrument.panel.lock().release_lingers = true;
    let device = rig.bench.device(&rig.device_id()).unwrap();
    drop(device.update(|live| device.secure_now(live, &device.unasked("a cancel"))));
    eventually(async || rig.instrument.panel.lock().releases == 1).await;

    let stopping = tokio::spawn({
        let rig = rig.clone();
        async move { rig.stop().await }
    });
    eventually(async || rig.instrument.stops() >= 2).await;
    rig.instrument.finish();
    assert_eq!(verdict(&stopping.await.unwrap()), COMPLETED);
    assert!(rig.instrument.panel.lock().is_latched);
    assert_eq!(rig.instrument.stops(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_instrument_that_leaves_its_safe_state_while_latched_is_stopped_again_with_an_alarm() {
    let rig = Rig::new(as_heater).await;
    assert_eq!(verdict(&rig.stop().await), COMPLETED);
    rig.instrument.panel.lock().state["on"] = true.into();
    let receipt = rig.made_safe(1).await;
    assert!(reason(&receipt).ends_with("after a stop: on reads true, not false"));
    let estop = rig.status().await.estop;
    assert!(!rig.is_on() && estop.confirmed && estop.escapes == 1);
    assert_eq!(rig.recorded(CapabilityId::ALERT).await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_command_that_arrives_after_a_safe_state_is_undone_too() {
    let rig = Rig::new(as_heater).await;
    rig.instrument.next(Next::ActsUnheard);
    assert_eq!(rig.send(&rig.dose(1.0)).await.status, Status::Unknown);
    rig.instrument.panel.lock().state["on"] = true.into();
    rig.made_safe(1).await;
    assert!(!rig.is_on());
}
