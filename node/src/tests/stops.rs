//! P6, and everything else that takes a device to its safe state.

use fabric_link::BenchService;
use fabric_proto::Welcome;
use fabric_proto::bench::BenchCall;
use fabric_schemas::CapabilityId;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::receipt::Status;
use serde_json::json;
use tokio::time::Instant;

use super::instrument::Next;
use super::rig::*;

#[tokio::test]
async fn a_stop_cancels_running_work_and_stays_latched_until_it_is_reset() {
    let rig = Rig::new(|_| {}).await;
    let running = rig.start(&rig.dose(1.0), Next::Lingers).await;
    let stop = rig.stop().await;
    let cancelled = running.await.unwrap();
    assert_eq!(
        (verdict(&stop), cancelled.status),
        (COMPLETED, Status::Cancelled)
    );
    assert_eq!(
        stop.output.unwrap()["cancelled_operations"],
        json!([cancelled.operation_id])
    );
    assert!(cancelled.cancellation.unwrap().safe_state_achieved);

    let rig = rig.after_power_cut().await;
    let estop = rig.status().await.estop;
    assert!(estop.engaged && estop.restored);
    eventually(async || rig.status().await.estop.confirmed).await;
    assert_eq!(
        verdict(&rig.send(&rig.write(1.0)).await).1,
        "MHS.SAFETY.ESTOP_ENGAGED"
    );
    assert_eq!(verdict(&rig.reset().await), COMPLETED);
    let rig = rig.after_power_cut().await;
    assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), COMPLETED);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_in_the_instant_that_a_command_ends_leaves_a_receipt_and_can_be_reset() {
    let rig = Rig::new(|_| {}).await;
    let running = rig.start(&rig.dose(1.0), Next::EndsAsItIsCancelled).await;
    assert_eq!(verdict(&rig.stop().await), COMPLETED);
    assert_eq!(running.await.unwrap().status, Status::Cancelled);
    assert_eq!(verdict(&rig.reset().await), COMPLETED);
}

#[tokio::test]
async fn what_was_sent_before_a_stop_does_not_act_after_its_reset() {
    let rig = Rig::new(|_| {}).await;
    let early = within(PATIENCE);
    rig.stop().await;
    assert_eq!(
        verdict(&rig.reset_by(operator(), early).await).1,
        "estop_during_reset"
    );
    rig.reset().await;
    let late = rig.try_send(&rig.write(1.0), early).await.unwrap();
    assert_eq!(
        (verdict(&late).1, rig.instrument.actuations()),
        ("sent_before_stop", 0)
    );
}

#[tokio::test]
async fn a_command_that_waits_for_the_device_lock_never_follows_a_stop() {
    let rig =
        Rig::new(|d| d["capabilities"][0]["constraints"]["concurrency"] = "serialized".into())
            .await;
    rig.start(&rig.dose(1.0), Next::Lingers).await;
    let (write, device) = (rig.write(1.0), rig.bench.device(&rig.device_id()).unwrap());
    let stop = async {
        eventually(async || device.live().open.len() == 2).await;
        rig.stop().await
    };
    let (queued, _) = tokio::join!(rig.send(&write), stop);
    assert_eq!(
        verdict(&queued),
        (Status::Rejected, "MHS.SAFETY.ESTOP_ENGAGED")
    );
    assert_eq!(rig.instrument.actuations(), 1);
}

#[tokio::test]
async fn a_failed_stop_is_retried_until_a_receipt_confirms_it() {
    let rig = Rig::new(|_| {}).await;
    rig.instrument.panel.lock().stop_fails = true;
    let failed = rig.stop().await;
    assert_eq!(verdict(&failed), (Status::Failed, "native_failed"));
    eventually(async || rig.instrument.stops() >= 2).await;
    assert!(!rig.status().await.estop.confirmed);

    rig.instrument.panel.lock().stop_fails = false;
    eventually(async || rig.recorded(CapabilityId::ESTOP).await.len() == 2).await;
    let confirming = rig.recorded(CapabilityId::ESTOP).await.remove(1);
    assert_eq!(
        confirming.output.unwrap()["confirms"],
        json!(failed.receipt_id)
    );
    assert!(rig.status().await.estop.confirmed);
}

#[tokio::test]
async fn hardware_with_no_way_to_stop_never_claims_a_safe_state() {
    let rig = Rig::new(|device| {
        as_hardware(device);
        device["safety"]["estop"]["native"] = json!(null);
    })
    .await;
    assert_eq!(verdict(&rig.stop().await), (Status::Failed, "no_stop_path"));
}

#[tokio::test]
async fn a_reset_is_refused_for_each_reason_and_keeps_the_latch() {
    let rig = Rig::new(as_hardware).await;
    assert_eq!(
        verdict(&rig.reset().await),
        (Status::Rejected, "not_latched")
    );
    let deaf = rig.start(&rig.dose(1.0), Next::Hangs).await;
    rig.stop().await;
    assert_eq!(
        verdict(&rig.reset_by(agent(), within(PATIENCE)).await).1,
        "operator_required"
    );
    assert_eq!(verdict(&rig.reset().await).1, "operation_running");
    rig.instrument.finish();
    assert_ne!(deaf.await.unwrap().status, Status::Completed);
    rig.instrument.panel.lock().door = None;
    assert_eq!(verdict(&rig.reset().await).1, "interlock_open");
    assert!(rig.status().await.estop.engaged);
}

#[tokio::test]
async fn a_terminal_stop_is_reset_only_after_a_restart() {
    let rig = Rig::new(|d| d["safety"]["estop"]["terminal"] = "It cuts the power.".into()).await;
    rig.stop().await;
    assert_eq!(verdict(&rig.reset().await).1, "terminal_estop");
    assert_eq!(
        verdict(&rig.after_power_cut().await.reset().await),
        COMPLETED
    );
}

#[tokio::test]
async fn a_facility_stop_that_was_reset_does_not_latch_again() {
    let (rig, order) = (Rig::new(|_| {}).await, order());
    let (first, copy) = tokio::join!(rig.bench.stop(order.clone()), rig.bench.stop(order.clone()));
    assert_eq!((&first, first[0].status), (&copy, Status::Completed));
    assert_eq!(rig.instrument.stops(), 1);
    let rig = rig.after_power_cut().await;
    assert_eq!(rig.bench.hello().stops, std::slice::from_ref(&order));
    // A latched device is stopped again at each start.
    eventually(async || rig.status().await.estop.confirmed).await;
    assert_eq!(verdict(&rig.reset().await), COMPLETED);
    let rig = rig.after_power_cut().await;
    rig.bench
        .welcome(Welcome {
            is_retired: false,
            stops: vec![order],
            committed: Vec::new(),
        })
        .await;
    assert!(!rig.status().await.estop.engaged);
    assert_eq!(rig.instrument.stops(), 2);
}

#[tokio::test]
async fn an_interlock_that_opens_fails_the_running_operation() {
    let rig = Rig::new(|_| {}).await;
    let running = rig.start(&rig.dose(1.0), Next::Lingers).await;
    rig.instrument.panel.lock().door = Some(InterlockState::Open);
    let tripped = running.await.unwrap();
    assert_eq!(
        verdict(&tripped),
        (Status::Failed, "MHS.SAFETY.INTERLOCK_OPEN")
    );
    assert_eq!(rig.instrument.stops(), 1);
}

#[tokio::test]
async fn an_interlock_guards_an_output_that_was_left_on_across_a_restart() {
    let rig = Rig::new(|d| {
        d["safety"]["interlocks"][0]["required_for"] = json!([CapabilityId::CONFIGURE])
    })
    .await;
    rig.send(&rig.write(5.0)).await;
    let rig = rig.after_power_cut().await;
    rig.instrument.panel.lock().door = Some(InterlockState::Open);
    eventually(async || rig.recorded(CapabilityId::SAFE_STATE).await.len() == 1).await;
    assert!(!rig.status().await.estop.engaged);
}

#[tokio::test]
async fn a_watchdog_makes_a_forgotten_device_safe() {
    let rig = Rig::new(|device| device["watchdog_ms"] = 100.into()).await;
    rig.send(&rig.write(5.0)).await;
    eventually(async || !rig.recorded(CapabilityId::SAFE_STATE).await.is_empty()).await;
    let reason = rig
        .recorded(CapabilityId::SAFE_STATE)
        .await
        .remove(0)
        .vendor
        .fabric
        .input;
    assert!(
        reason["reason"].as_str().unwrap().starts_with("watchdog"),
        "{reason}"
    );
}

#[tokio::test]
async fn each_link_loss_policy_decides_what_outlives_the_cluster() {
    let lose_cluster = async |policy| {
        let rig = Rig::new(|device| device["x-fabric"]["link_loss"] = policy).await;
        let running = rig.start(&rig.dose(1.0), Next::Lingers).await;
        rig.bench
            .context
            .alone_since
            .send_replace(Some(Instant::now()));
        (rig, running)
    };
    let expire = |rig: &Rig| {
        rig.bench.context.sessions.correct(
            &rig.session,
            fabric_schemas::owner::SessionState::Expired,
            Instant::now(),
        )
    };
    let reason = |receipt: fabric_schemas::receipt::Receipt| receipt.cancellation.unwrap().reason;

    let (_rig, running) = lose_cluster(json!({ "stop_after_ms": 20 })).await;
    assert_eq!(
        reason(running.await.unwrap()),
        "the control cluster has been away for 20 ms"
    );

    let (rig, running) = lose_cluster(json!("until_session_ends")).await;
    expire(&rig);
    assert_eq!(reason(running.await.unwrap()), "its session expired");

    let (rig, running) = lose_cluster(json!("finish")).await;
    expire(&rig);
    // A round trip through the journal, which gives the expiry its chance to be noticed.
    rig.ask::<serde_json::Value>(BenchCall::ListOperations {
        session_id: rig.session.clone(),
    })
    .await
    .unwrap();
    rig.instrument.finish();
    assert_eq!(verdict(&running.await.unwrap()), COMPLETED);
}

#[tokio::test]
async fn a_device_that_cannot_confirm_its_safe_state_takes_no_command_until_it_does() {
    let rig = Rig::new(|_| {}).await;
    rig.start(&rig.dose(1.0), Next::Lingers).await;
    rig.instrument.panel.lock().stop_fails = true;
    let rig = rig.after_power_cut().await;
    assert_eq!(
        verdict(&rig.send(&rig.write(1.0)).await),
        (Status::Rejected, "safe_state_pending")
    );
    rig.instrument.panel.lock().stop_fails = false;
    eventually(async || verdict(&rig.send(&rig.write(1.0)).await) == COMPLETED).await;
}

#[tokio::test]
async fn a_shutdown_leaves_running_work_cancelled_and_recorded() {
    let rig = Rig::new(|_| {}).await;
    let dose = rig.dose(1.0);
    rig.start(&dose, Next::Lingers).await;
    rig.bench.shut_down().await;
    assert_eq!(rig.instrument.stops(), 1);
    assert_eq!(
        rig.after_power_cut().await.current(&dose).await.status,
        Status::Cancelled
    );
}
