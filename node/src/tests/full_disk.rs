//! A stop on a disk that has no room left, or takes no write at all.

use fabric_link::BenchService;
use fabric_node_core::{Entry, Filing};
use fabric_proto::Welcome;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CapabilityId, Code, DeviceId};

use super::rig::{COMPLETED, Rig, eventually, order, verdict};
use crate::journal::test_disk::Health;

/// Fills the disk, and then whatever room the journal's own files have for ordinary receipts.
async fn with_a_full_disk() -> Rig {
    let rig = Rig::new(|_| {}).await;
    let mut filler = rig.send(&rig.write(1.0)).await;
    filler.evidence = None;
    rig.disk.set(Health::Full);
    for kilobytes in [100, 1] {
        filler.output = Some("x".repeat(kilobytes * 1024).into());
        let file = || {
            let entry = Entry::receipt(filler.clone(), Filing::Note);
            rig.bench.context.journal.submit(entry.into())
        };
        while file().await.is_ok() {}
    }
    rig
}

#[tokio::test]
async fn a_stop_on_a_full_disk_is_latched_and_recorded_after_a_restart() {
    let rig = with_a_full_disk().await;
    let stop = rig.stop().await;
    assert!(stop.evidence.is_some());
    assert_eq!(stop.output.as_ref().unwrap()["latch_persisted"], true);

    let rig = rig.after_power_cut().await;
    assert!(rig.status().await.estop.engaged);
    let recorded = rig.recorded(CapabilityId::ESTOP).await;
    assert_eq!(recorded.first(), Some(&stop));
}

#[tokio::test]
async fn a_bench_starts_on_a_full_disk_keeps_its_latch_and_works_once_there_is_room() {
    let rig = with_a_full_disk().await;
    let first = rig.stop().await;
    let rig = rig.after_power_cut_on(Health::Full).await;
    assert!(rig.status().await.estop.engaged);
    assert!(rig.bench.context.readiness().is_err());
    let second = rig.stop().await;
    assert!(second.evidence.is_some());

    let rig = rig.after_power_cut_on(Health::Full).await;
    rig.disk.set(Health::Sound);
    eventually(async || rig.bench.context.readiness().is_ok()).await;
    let recorded = rig.recorded(CapabilityId::ESTOP).await;
    assert!(recorded.contains(&first) && recorded.contains(&second));
    let refused = rig.send(&rig.write(2.0)).await;
    assert_eq!(refused.error.unwrap().code, Code::EstopEngaged);
    eventually(async || verdict(&rig.reset().await) == COMPLETED).await;
}

#[tokio::test]
async fn a_stop_that_the_cluster_kept_latches_once_and_is_not_offered_back() {
    for named in ["mhs://lab/b1/device", "mhs://lab/b1/its-former-name"] {
        let rig = Rig::new(|_| {}).await;
        let kept = StopOrder {
            only: Some(named.parse::<DeviceId>().unwrap()),
            ..order()
        };
        let stops = vec![kept.clone()];
        let welcome = Welcome {
            stops,
            ..Welcome::default()
        };
        rig.bench.welcome(welcome).await;
        rig.bench.stop(kept).await;
        assert_eq!(rig.status().await.estop.epoch, 1);
        assert_eq!(rig.bench.hello().stops, []);
    }
}
