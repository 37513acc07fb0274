//! P10 and P11: an output does not outlive its owner by accident, and its owner hears of a cut.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_drivers::{Driver, DriverError};
use fabric_proto::bench::{BenchCall, Command, SessionTally};
use fabric_proto::orders::Orders;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::owner::{Cause, End, EndedLease, OutputState};
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, Digest};
use serde_json::Value;

use super::instrument::{Instrument, Next};
use super::orders::{free, leased, tell};
use super::rig::*;

const HOUR_MS: u64 = 3_600_000;

async fn heating(edit: impl FnOnce(&mut Value)) -> Rig {
    let rig = Rig::new(|device| (as_heater(device), edit(device)).0).await;
    let mut on = rig.switch(true);
    on.by.labels = BTreeMap::from([("sample".into(), "A7".into())])
        .try_into()
        .unwrap();
    assert_eq!(verdict(&rig.send(&on).await), COMPLETED);
    rig
}

async fn close(rig: &Rig, end: End) -> SessionTally {
    let session_id = rig.session.clone();
    rig.ask(BenchCall::SessionClosed { session_id, end })
        .await
        .unwrap()
}

fn crashed() -> End {
    End::Abandoned(Cause::new("the script crashed"))
}

async fn state(rig: &Rig) -> Option<OutputState> {
    rig.status().await.output.map(|output| output.state)
}

async fn open_the_door_briefly(rig: &Rig) {
    rig.instrument.panel.lock().door = Some(InterlockState::Open);
    rig.made_safe(1).await;
    rig.instrument.panel.lock().door = Some(InterlockState::Closed);
}

fn for_a_second(rig: &Rig) -> Command {
    let mut on = rig.switch(true);
    on.by.session_remaining_ms = 1000;
    on
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expired_session_leaves_nothing_on_even_across_a_power_cut_with_no_cluster() {
    let rig = Rig::new(as_heater).await;
    assert_eq!(verdict(&rig.send(&for_a_second(&rig)).await), COMPLETED);
    let rig = rig.after_power_cut().await;
    let receipt = rig.made_safe(1).await;
    assert_eq!(
        reason(&receipt),
        "agent:a abandoned it: its session expired"
    );
    assert!(!rig.is_on() && state(&rig).await.is_none());
    assert_eq!(verdict(&rig.send(&rig.switch(true)).await), COMPLETED);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renewal_outlasts_a_power_cut() {
    let rig = Rig::new(as_heater).await;
    let mut on = rig.switch(true);
    on.by.session_remaining_ms = HOUR_MS / 60;
    rig.send(&on).await;
    let (session_id, remaining_ms) = (rig.session.clone(), HOUR_MS);
    rig.ask::<()>(BenchCall::SessionRenewed {
        session_id,
        remaining_ms,
    })
    .await
    .unwrap();
    eventually(async || {
        let output = rig.after_power_cut().await.status().await.output.unwrap();
        output.state == OutputState::Owned && output.remaining_ms > Some(HOUR_MS / 2)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_orderly_close_leaves_an_output_on_and_says_who_left_it() {
    let rig = heating(|_| {}).await;
    assert_eq!(state(&rig).await, Some(OutputState::Owned));
    close(&rig, End::InOrder).await;
    let output = rig.after_power_cut().await.status().await.output.unwrap();
    assert_eq!(
        (output.state, output.remaining_ms),
        (OutputState::LeftOn, None)
    );
    assert_eq!(output.principal.unwrap(), "agent:a");
    assert!(rig.is_on() && output.left_at >= Some(output.since));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_abandoning_close_answers_once_the_output_is_off_and_its_receipt_has_the_labels() {
    let rig = heating(|_| {}).await;
    assert!(close(&rig, crashed()).await.unconfirmed.is_empty() && !rig.is_on());
    let receipt = rig.made_safe(1).await;
    assert_eq!(reason(&receipt), "agent:a abandoned it: the script crashed");
    assert!(receipt.vendor.fabric.labels.iter().eq([("sample", "A7")]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_device_that_holds_stays_on_when_abandoned_and_when_its_bench_shuts_down() {
    let rig = heating(|device| {
        device["x-fabric"]["when_abandoned"] = "hold".into();
        device["safety"]["interlocks"] = Value::Array(Vec::new());
    })
    .await;
    close(&rig, crashed()).await;
    assert_eq!(state(&rig).await, Some(OutputState::Abandoned));
    eventually(async || !rig.recorded(CapabilityId::ALERT).await.is_empty()).await;
    let alert = rig.recorded(CapabilityId::ALERT).await.remove(0);
    assert!(reason(&alert).ends_with("the script crashed"));
    assert!(alert.vendor.fabric.labels.iter().eq([("sample", "A7")]));
    rig.bench
        .context
        .alone_since
        .send_replace(Some(tokio::time::Instant::now()));
    rig.bench.shut_down().await;
    assert!(rig.is_on());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bench_that_shuts_down_or_loses_the_device_switches_off_what_was_left_on() {
    for shuts_down in [true, false] {
        let rig = heating(|device| device["safety"]["interlocks"] = Value::Array(Vec::new())).await;
        close(&rig, End::InOrder).await;
        rig.bench
            .context
            .alone_since
            .send_replace(Some(tokio::time::Instant::now()));
        match shuts_down {
            true => rig.bench.shut_down().await,
            false => drop(rig.bench.refit(Vec::new()).await.unwrap()),
        }
        assert!(!rig.is_on());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_lease_that_was_released_leaves_its_output_on() {
    for (end, stays_on) in [
        (Some(End::InOrder), true),
        (Some(crashed()), false),
        (None, false),
    ] {
        let rig = Rig::new(as_heater).await;
        let (orders, _) = leased(&rig, 1, HOUR_MS);
        let lease = orders.leases[&rig.device_id()].0.lease.clone();
        tell(&rig, orders).await;
        rig.send(&rig.switch(true)).await;
        let ended = end.map(|end| (rig.device_id(), EndedLease { lease, end }));
        tell(
            &rig,
            Orders {
                ended: ended.into_iter().collect(),
                ..free(2)
            },
        )
        .await;
        if stays_on {
            close(&rig, crashed()).await;
            assert_eq!(state(&rig).await, Some(OutputState::LeftOn));
        } else {
            rig.made_safe(1).await;
            assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), INTERRUPTED);
        }
        assert_eq!(rig.is_on(), stays_on);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_that_was_taken_after_the_command_counts_only_if_it_is_lost() {
    for (end, after) in [(End::InOrder, Some(OutputState::Owned)), (crashed(), None)] {
        let rig = heating(|_| {}).await;
        let (orders, _) = leased(&rig, 1, HOUR_MS);
        let lease = orders.leases[&rig.device_id()].0.lease.clone();
        tell(&rig, orders).await;
        let ended = [(rig.device_id(), EndedLease { lease, end })].into();
        tell(&rig, Orders { ended, ..free(2) }).await;
        tell(&rig, free(3)).await;
        eventually(async || state(&rig).await == after).await;
        assert_eq!(rig.is_on(), after.is_some());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_last_command_that_acted_decides_the_owner() {
    let first = heating(|_| {}).await;
    let (refused, second) = (first.another(), first.another());
    first
        .instrument
        .next(Next::Errs(DriverError::Busy("not now".into())));
    assert_eq!(
        refused.send(&refused.write(1.0)).await.status,
        Status::Rejected
    );
    close(&refused, crashed()).await;
    assert!(first.is_on());
    second.send(&second.write(2.0)).await;
    close(&first, crashed()).await;
    assert!(first.is_on());
    close(&second, crashed()).await;
    assert!(!first.is_on());
}

#[tokio::test(flavor = "multi_thread")]
async fn everyone_who_counted_on_an_output_is_told_once_that_an_interlock_cut_it() {
    let first = heating(|_| {}).await;
    let (second, stranger) = (first.another(), first.another());
    second.send(&second.write(2.0)).await;
    open_the_door_briefly(&first).await;
    let cut = first.status().await.last_cut.unwrap();
    assert_eq!(cut.cause, "the interlock `door` is open");

    let restarted = first.after_power_cut().await;
    assert_eq!(
        verdict(&restarted.send(&stranger.write(1.0)).await),
        COMPLETED
    );
    for owner in [first, second] {
        assert_eq!(
            verdict(&restarted.send(&owner.switch(false)).await),
            COMPLETED
        );
        let told = restarted.send(&owner.write(3.0)).await;
        assert_eq!(verdict(&told), INTERRUPTED);
        assert_eq!(told.error.unwrap().details["cause"], cut.cause);
        assert_eq!(verdict(&restarted.send(&owner.write(3.0)).await), COMPLETED);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_door_that_opens_on_an_output_that_is_off_interrupts_nobody() {
    let rig = heating(|_| {}).await;
    rig.send(&rig.switch(false)).await;
    assert_eq!(state(&rig).await, None);
    open_the_door_briefly(&rig).await;
    assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), COMPLETED);
}

#[tokio::test(flavor = "multi_thread")]
async fn whoever_left_an_output_on_is_told_in_any_session() {
    let rig = heating(|_| {}).await;
    close(&rig, End::InOrder).await;
    open_the_door_briefly(&rig).await;
    let later = rig.another();
    assert_eq!(verdict(&later.send(&later.write(1.0)).await), INTERRUPTED);
    assert_eq!(verdict(&later.send(&later.write(1.0)).await), COMPLETED);
}

#[tokio::test(flavor = "multi_thread")]
async fn whoever_left_an_output_on_is_told_when_it_goes_off_under_a_later_owner() {
    let rig = heating(|_| {}).await;
    close(&rig, End::InOrder).await;
    let other = rig.another();
    let mut takeover = other.write(2.0);
    takeover.by.principal = operator();
    other.send(&takeover).await;
    close(&other, crashed()).await;
    let later = rig.another();
    assert_eq!(verdict(&later.send(&later.write(1.0)).await), INTERRUPTED);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_that_the_instrument_has_not_confirmed_is_not_called_off() {
    let rig = heating(|_| {}).await;
    rig.instrument.panel.lock().stop_fails = true;
    open_the_door_briefly(&rig).await;
    let status = rig.status().await;
    let output = status.output.unwrap();
    assert_eq!(
        (output.state, output.remaining_ms),
        (OutputState::SwitchingOff, None)
    );
    assert!(status.last_cut.unwrap().unconfirmed);
    assert!(rig.made_safe(1).await.vendor.cut.unwrap().unconfirmed);
    let told = rig.send(&rig.write(1.0)).await.error.unwrap();
    assert!(told.message.contains("may still be on"), "{told}");

    rig.instrument.panel.lock().stop_fails = false;
    let confirmed = rig.made_safe(2).await;
    assert!(confirmed.vendor.fabric.labels.iter().eq([("sample", "A7")]));
    assert!(!rig.is_on() && !rig.status().await.last_cut.unwrap().unconfirmed);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_device_that_holds_stays_on_through_a_change_of_its_profile_and_is_still_guarded() {
    let holds = |device: &mut Value| device["x-fabric"]["when_abandoned"] = "hold".into();
    let rig = heating(holds).await;
    let mut reloaded = fitting("device", rig.instrument.clone(), true);
    let (digest, wiring) = (Digest::of_bytes(b"new"), Digest::of_bytes(b"profile"));
    (reloaded.configuration.digest, reloaded.configuration.wiring) = (digest, wiring);
    reloaded.driver = Arc::new(Instrument::new(rig.instrument.description().clone()));
    let changes = rig.bench.refit(vec![reloaded]).await.unwrap();
    assert!(changes.changed.len() == 1 && changes.sent_to_safe_state.is_empty());
    assert!(rig.is_on());
    assert!(rig.bench.devices()[0].needs_its_bench().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn sessions_of_one_client_are_told_as_one() {
    let rig = Rig::new(as_heater).await;
    let of_host = |mut command: Command| {
        command.by.client = Some("host".to_owned());
        command
    };
    rig.send(&of_host(rig.switch(true))).await;
    open_the_door_briefly(&rig).await;
    let sibling = of_host(rig.another().write(1.0));
    assert_eq!(verdict(&rig.send(&sibling).await), INTERRUPTED);
    assert_eq!(
        verdict(&rig.send(&of_host(rig.write(1.0))).await),
        COMPLETED
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_is_told_of_a_watchdog_a_trip_a_stop_and_another_session() {
    for cause in ["watchdog", "by itself", "emergency stop", "switched it off"] {
        let rig = heating(|device| {
            if cause == "watchdog" {
                device["watchdog_ms"] = 1000.into();
            }
        })
        .await;
        match cause {
            "watchdog" => drop(rig.made_safe(1).await),
            "by itself" => rig.instrument.panel.lock().state["on"] = false.into(),
            "emergency stop" => drop((rig.stop().await, rig.reset().await)),
            _ => drop(rig.send(&rig.another().switch(false)).await),
        }
        let told = rig.send(&rig.write(1.0)).await;
        assert_eq!(verdict(&told), INTERRUPTED, "{cause}");
        assert!(told.error.unwrap().message.contains(cause), "{cause}");
        let chain = rig.chain().await;
        let cut = chain.iter().find(|it| it.vendor.cut.is_some()).unwrap();
        assert!(cut.vendor.fabric.labels.iter().eq([("sample", "A7")]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_who_met_the_latch_is_not_told_again() {
    let rig = heating(|_| {}).await;
    rig.stop().await;
    assert_eq!(rig.send(&rig.write(1.0)).await.status, Status::Rejected);
    rig.reset().await;
    assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), COMPLETED);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_output_that_somebody_set_by_hand_shows_as_unowned() {
    let rig = Rig::new(as_heater).await;
    rig.instrument.panel.lock().state["on"] = true.into();
    let rig = rig.after_power_cut().await;
    eventually(async || state(&rig).await == Some(OutputState::Unowned)).await;
    assert!(rig.recorded(CapabilityId::SAFE_STATE).await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn cancelled_work_says_what_it_did_and_who_ended_it_and_why() {
    let rig = Rig::new(|_| {}).await;
    let running = rig.start(&rig.dose(5.0), Next::Lingers).await;
    close(
        &rig,
        End::Abandoned(Cause::new("the tube burst").by("operator:o")),
    )
    .await;
    let receipt = running.await.unwrap();
    assert_eq!(receipt.status, Status::Cancelled);
    assert_eq!(receipt.output.unwrap()["dosed"], 2);
    let cancellation = receipt.cancellation.unwrap();
    assert_eq!(cancellation.requested_by, "operator:o");
    assert!(cancellation.reason.ends_with("the tube burst") && cancellation.safe_state_achieved);
}
