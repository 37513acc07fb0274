//! P2 and P4 under power cuts and a failing disk.

use fabric_proto::bench::{BenchCall, Lineage};
use fabric_schemas::Digest;
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, Code};
use futures::future::join_all;
use serde_json::json;

use super::instrument::Next;
use super::rig::*;
use crate::journal::Record;
use crate::journal::test_disk::Health;

#[tokio::test]
async fn a_receipt_that_was_given_survives_a_power_cut_and_answers_its_retry() {
    let rig = Rig::new(|_| {}).await;
    let dose = rig.dose(1.0);
    let mut first = rig.send(&dose).await;
    let rig = rig.after_power_cut().await;
    first.replayed = true;
    assert_eq!(rig.send(&dose).await, first);
    assert_eq!(rig.instrument.actuations(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn simultaneous_copies_of_a_command_act_once() {
    let rig = Rig::new(|_| {}).await;
    let write = rig.write(1.0);
    let receipts = join_all((0..32).map(|_| rig.send(&write))).await;
    assert!(
        receipts
            .iter()
            .all(|r| r.receipt_id == receipts[0].receipt_id)
    );
    assert_eq!(receipts.iter().filter(|r| !r.replayed).count(), 1);
    assert_eq!(rig.instrument.actuations(), 1);
}

#[tokio::test]
async fn a_command_cut_off_by_a_power_cut_is_unknown_and_its_device_is_made_safe() {
    let rig = Rig::new(|_| {}).await;
    let dose = rig.dose(1.0);
    rig.start(&dose, Next::Lingers).await;
    let rig = rig.after_power_cut().await;
    assert_eq!(rig.instrument.stops(), 1);
    assert_eq!(
        verdict(&rig.send(&dose).await),
        (Status::Unknown, "endpoint_restarted")
    );
    let held = rig.after_power_cut().await.send(&rig.dose(1.0)).await;
    assert_eq!(verdict(&held), (Status::Rejected, "outcome_unresolved"));
    assert_eq!(rig.instrument.actuations(), 1);
}

#[tokio::test]
async fn no_revision_is_current_again_after_a_restart() {
    let mut rig = Rig::new(|_| {}).await;
    let mut highest = rig.send(&rig.write(1.0)).await.state_revision_after;
    for _ in 0..2 {
        rig = rig.after_power_cut().await;
        let revision = rig.send(&rig.write(1.0)).await.state_revision_before;
        assert!(revision > highest);
        highest = revision;
    }
}

#[tokio::test]
async fn a_restart_refills_no_budget_and_forgets_no_slew() {
    let rig = Rig::new(|device| {
        device["safety"]["envelope"][DOSE] =
            json!({ "volume": { "max": 60, "per": "rolling_1h" } });
        let slew = json!({ "level": { "max_change": 2, "per_ms": 3_600_000 } });
        device["capabilities"][0]["x-fabric"]["slew"] = slew;
    })
    .await;
    assert_eq!(verdict(&rig.send(&rig.dose(50.0)).await), COMPLETED);
    assert_eq!(verdict(&rig.send(&rig.write(2.0)).await), COMPLETED);
    let rig = rig.after_power_cut().await;
    assert_eq!(
        verdict(&rig.send(&rig.dose(11.0)).await).1,
        "MHS.SAFETY.CUMULATIVE_LIMIT"
    );
    assert_eq!(
        rig.send(&rig.write(3.0)).await.error.unwrap().details["kind"],
        "slew"
    );
}

#[tokio::test]
async fn an_instance_id_lasts_as_long_as_its_description() {
    let rig = Rig::new(|_| {}).await;
    let instance = |rig: &Rig| {
        (rig.bench).inspect(|core| {
            core.devices()
                .next()
                .unwrap()
                .installed
                .manifest
                .instance_id
        })
    };
    assert_eq!(instance(&rig), instance(&rig.after_power_cut().await));
    let renamed = rig
        .redescribed(|device| device["display_name"] = "Other".into())
        .await;
    assert_ne!(instance(&rig), instance(&renamed));
}

#[tokio::test]
async fn a_disk_that_fails_before_the_intent_refuses_the_command() {
    let rig = Rig::new(|_| {}).await;
    let write = rig.write(1.0);
    rig.disk.set(Health::Failing);
    let error = rig.try_send(&write, within(PATIENCE)).await.unwrap_err();
    assert_eq!(
        (&error.code, rig.instrument.actuations()),
        (&Code::Internal, 0)
    );
    assert!(error.has_reason("journal_write_failed"));

    rig.disk.set(Health::Sound);
    eventually(async || rig.bench.context.journal.is_healthy()).await;
    assert_eq!(verdict(&rig.send(&write).await), COMPLETED);
}

#[tokio::test]
async fn a_receipt_that_the_disk_refuses_is_withheld_and_then_recorded_once() {
    for health in [Health::Failing, Health::Lying] {
        let rig = Rig::new(|_| {}).await;
        let write = rig.write(1.0);
        rig.instrument.next(Next::Lingers);
        let spoil = async {
            eventually(async || rig.instrument.actuations() == 1).await;
            rig.disk.set(health);
            rig.instrument.finish();
        };
        let (answer, ()) = tokio::join!(rig.try_send(&write, within(PATIENCE)), spoil);
        assert_eq!(answer.unwrap_err().code, Code::OutcomeUnknown);
        assert!(rig.try_send(&write, within(PATIENCE)).await.is_err());

        rig.disk.set(Health::Sound);
        eventually(async || rig.try_send(&write, within(PATIENCE)).await.is_ok()).await;
        assert_eq!(
            rig.recorded(CapabilityId::CONFIGURE).await.len(),
            1,
            "{health:?}"
        );
        assert_eq!(rig.instrument.actuations(), 1);
    }
}

#[tokio::test]
async fn a_stop_waits_for_no_disk_and_is_recorded_when_the_disk_returns() {
    for health in [Health::Failing, Health::Hanging] {
        let rig = Rig::new(|_| {}).await;
        rig.disk.set(health);
        let stop = rig.stop().await;
        assert_eq!((verdict(&stop), rig.instrument.stops()), (COMPLETED, 1));
        assert_eq!(stop.output.unwrap()["latch_persisted"], false);
        assert_eq!(stop.evidence, None);

        rig.disk.set(Health::Sound);
        let mut head = rig.bench.context.journal.head();
        eventually(async || head.borrow_and_update().seq == 2).await;
        let rig = rig.after_power_cut().await;
        assert_eq!(
            rig.recorded(CapabilityId::ESTOP).await[0].receipt_id,
            stop.receipt_id
        );
        assert!(rig.status().await.estop.engaged);
    }
}

#[tokio::test]
async fn commands_that_wait_for_one_sync_share_the_next() {
    let rig = Rig::new(|_| {}).await;
    // Once the database knows the device, a new id needs no look-up.
    rig.chain().await;
    let writes: Vec<_> = (1..=64).map(|level| rig.write(level.into())).collect();
    let before = rig.disk.syncs();
    rig.disk.set(Health::Hanging);
    // While the first command keeps its turn, nothing follows the intents, so their syncs can be counted.
    rig.instrument.next(Next::Lingers);
    let count = async {
        let open = || (rig.bench).inspect(|core| core.devices().next().unwrap().open_commands);
        eventually(async || open() == writes.len()).await;
        rig.disk.set(Health::Sound);
        eventually(async || rig.instrument.actuations() == 1).await;
        let journal = &rig.bench.context.journal;
        journal.submit(Record::Checkpoint).await.unwrap();
        let syncs = rig.disk.syncs() - before;
        rig.instrument.finish();
        syncs
    };
    let (receipts, syncs) = tokio::join!(join_all(writes.iter().map(|w| rig.send(w))), count);
    assert!(syncs <= 8, "{syncs} syncs for 64 intents");
    let mut revisions: Vec<_> = receipts
        .iter()
        .filter_map(|r| r.state_revision_after)
        .collect();
    revisions.sort_unstable();
    assert_eq!(revisions, Vec::from_iter(1..=64));
}

#[tokio::test]
async fn a_facility_stop_that_the_disk_refused_is_not_reported_as_recorded() {
    let rig = Rig::new(|_| {}).await;
    let stop = async || rig.bench.stop_with_facility(order()).await.remove(0);
    assert!(stop().await.receipt_id.is_some());
    rig.disk.set(Health::Failing);
    let unrecorded = stop().await;
    assert!(unrecorded.safe_state_achieved && unrecorded.receipt_id.is_none());
}

#[tokio::test]
async fn a_bench_whose_chain_has_forked_stops_but_does_not_act() {
    let rig = Rig::new(|_| {}).await;
    let elsewhere = Lineage {
        chain: rig.bench.context.journal.chain(),
        head: Head {
            seq: 7,
            digest: Digest::of_bytes(b"a receipt that it lacks"),
        },
        is_forked: false,
    };
    assert_eq!(rig.ask(BenchCall::Compare(elsewhere)).await, Ok(false));
    assert!(rig.status().await.estop.engaged);
    let refused = rig.try_send(&rig.write(1.0), within(PATIENCE)).await;
    assert!(refused.unwrap_err().has_reason("fork"));
    assert_eq!(verdict(&rig.stop().await), COMPLETED);
    assert_eq!(rig.instrument.actuations(), 0);
}
