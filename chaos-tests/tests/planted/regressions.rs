//! Faults of the product that take real links to show.

use std::fs;
use std::time::Duration;

use chaos_tests::facility::{Flow, Kind};
use chaos_tests::faults::Step;
use chaos_tests::recovery::await_whole;
use chaos_tests::request::{Command, Request};
use fabric_fault_points::{DiskState, Order};
use fabric_schemas::Code;

use crate::lab::{BENCH, Lab, MEMBER, device};

#[tokio::test]
async fn members_renew_their_authority_over_links_slower_than_a_heartbeat() {
    let lab = Lab::start(3).await;
    let (members, slow) = (
        lab.trial.facility.size.members(),
        Duration::from_millis(130),
    );
    for from in &members {
        for to in &members {
            lab.trial.apply(Step::Wire(*from, *to, Flow::Delayed(slow)));
        }
    }
    await_whole(&lab.trial).await.unwrap();
    lab.complete(MEMBER, &Command::new(device(Kind::Psu), 1.5))
        .await;
}

#[tokio::test]
async fn the_cluster_keeps_the_stop_of_a_device_whose_disk_takes_no_write() {
    let (lab, psu) = (Lab::start(1).await, device(Kind::Psu));
    let failure = Order::Disk(DiskState::WriteError);
    lab.trial.apply(Step::Tell(BENCH, failure));
    let bench = lab.trial.facility.process(BENCH);
    while !bench.struck().contains(&failure) {
        let probe = Command::new(device(Kind::Pump), 20.0 + fastrand::f64());
        lab.trial.callers.command(MEMBER, &probe).await;
    }
    let stop = lab.trial.callers.call(MEMBER, Request::Stop(Some(psu)));
    let stop = stop.await.receipt.clone().unwrap();
    assert_eq!(stop.evidence, None);
    for step in [Step::Kill, Step::Start] {
        lab.trial.apply(step(BENCH));
        lab.trial.apply(step(MEMBER));
    }
    await_whole(&lab.trial).await.unwrap();

    let write = Command::new(psu, 1.5);
    let refused = lab.trial.callers.command(MEMBER, &write).await;
    assert!(
        refused.failed_with(Code::EstopEngaged),
        "{}",
        refused.outcome()
    );
    lab.complete(MEMBER, &Command::new(device(Kind::Heater), 1.5))
        .await;
    // P6 looks for the device's own receipt of the stop.
    assert_eq!(lab.verdict().await.breaches, []);
}

#[tokio::test]
async fn a_member_whose_command_line_names_no_token_that_exists_starts_from_its_spare_identity() {
    let lab = Lab::start(1).await;
    let data = lab.trial.facility.folder_of(MEMBER).join("data");
    let has_spare = || data.join("spare/identity.json").exists();
    lab.until("the spare copy", has_spare).await;
    lab.trial.apply(Step::Kill(MEMBER));
    fs::write(data.join("identity.json"), "{").unwrap();
    assert_eq!(lab.verdict().await.breaches, []);
}
