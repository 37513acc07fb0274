//! Stops, shutdowns and panics, with real tasks and threads.

use fabric_link::BenchService;
use fabric_proto::Welcome;
use fabric_schemas::receipt::Status;

use super::instrument::Next;
use super::rig::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_in_the_instant_that_a_command_ends_leaves_a_receipt_and_can_be_reset() {
    let rig = Rig::new(|_| {}).await;
    let running = rig.start(&rig.dose(1.0), Next::EndsAsItIsCancelled).await;
    assert_eq!(verdict(&rig.stop().await), COMPLETED);
    assert_eq!(running.await.unwrap().status, Status::Cancelled);
    assert_eq!(verdict(&rig.reset().await), COMPLETED);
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

#[tokio::test]
async fn a_driver_that_panics_leaves_an_unknown_outcome_and_a_working_bench() {
    let rig = Rig::new(|_| {}).await;
    rig.instrument.next(Next::Panics);
    assert_eq!(rig.send(&rig.dose(1.0)).await.status, Status::Unknown);
    assert_eq!(rig.instrument.stops(), 1);
    assert_eq!(verdict(&rig.send(&rig.write(1.0)).await), COMPLETED);
}
