//! Whole members, as benches and the API meet them.

mod artifacts;
mod cuts;
mod damage;
mod facility;
pub(crate) mod harm;
mod heads;
mod owed;
mod partition;
mod repair;
mod restoring;
mod tails;

use std::io::Write;
use std::sync::Arc;

use fabric_control_core::fixtures::{name, open_session, stop_order};
use fabric_control_core::state::{Change, Proposal, RequestId};
use fabric_evidence::{ExportQuery, SealedBatch};
use fabric_facade::Endpoint;
use fabric_link::LinkError;
use fabric_proto::bench::BenchCall;
use fabric_proto::{Appended, Role};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, StopId};
use serde_json::json;

use self::facility::{Facility, deadline, eventually, patiently, receipt, whole_chain};
use crate::ControlError;
use crate::cluster::CATCH_UP_WITHIN;
use crate::cluster::compaction::COMPACT_EVERY_BYTES;
use crate::member::Member;
use crate::peer::{self, Committed, Request};
use crate::store::View;

fn records_of(history: &[Receipt], stop: StopId) -> Vec<&Receipt> {
    let receipts = history.iter();
    receipts
        .filter(|receipt| receipt.vendor.fabric.stop_id == Some(stop))
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_outlast_the_leader_and_a_member_returns_on_another_port() {
    let mut lab = Facility::of(&["c1", "c2", "c3"]).await;
    let leader = lab.leader().await;
    lab.stop(leader).await;
    let session = patiently(async || lab.any().api.change_session(open_session()).await);
    let session = session.await.unwrap();
    lab.start(leader, None).await.unwrap();
    for member in lab.members.values() {
        let found = patiently(async || member.api.session(&session.id).await).await;
        assert_eq!(found, Ok(Some(session.clone())));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_refuses_a_proposal_that_it_does_not_understand() {
    let lab = Facility::of(&["c1", "c2"]).await;
    let leader = lab.leader().await;
    let follower = &lab.members[if leader == "c1" { "c2" } else { "c1" }];
    let known = Proposal::new(RequestId::generate(), Change::Note).encode();
    // Field 15, with the value 1.
    let request = Request::Propose([&known[..], &[15 << 3, 1]].concat().into());
    let (peers, leader) = (&follower.cluster.peers, name(leader));
    let answer =
        patiently(async || peer::ask::<Committed>(peers, &leader, &request, CATCH_UP_WITHIN).await);
    let refusal = answer.await.err().unwrap();
    assert!(refusal.has_reason("feature_unavailable"), "{refusal}");
    let next = patiently(async || follower.api.change_session(open_session()).await);
    next.await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_joiner_gets_a_snapshot_and_the_whole_record() {
    let mut lab = Facility::of(&["c1"]).await;
    let bench = lab.add_bench("b1").await;
    let (uplink, _linked) = lab.link(&bench).await;
    // More than one message of a backfill holds.
    let padding = json!("x".repeat(200_000));
    for end in 1..=6 {
        let batch = {
            let mut journal = bench.journal.lock();
            journal.write(|receipt| receipt.output = Some(json!({ "padding": padding })));
            journal.batch(end - 1, end)
        };
        patiently(async || uplink.append(batch.clone()).await)
            .await
            .unwrap();
    }
    let session = lab.any().api.change_session(open_session()).await.unwrap();

    let raft = lab.any().cluster.raft.clone();
    raft.trigger().snapshot().await.unwrap();
    let compacted = eventually(async || lab.any().cluster.metrics().snapshot).await;
    raft.trigger().purge_log(compacted.index).await.unwrap();
    eventually(async || lab.any().cluster.metrics().purged).await;

    lab.add_member("c2").await;
    assert_eq!(
        lab.members["c2"].cluster.metrics().snapshot,
        Some(compacted)
    );
    lab.stop("c2").await;
    lab.start("c2", None).await.unwrap();
    assert!(
        lab.members["c2"]
            .cluster
            .state()
            .sessions
            .get(&session.id)
            .is_some()
    );
    let (_, verified) = lab.export("c2", whole_chain(1000)).await;
    assert_eq!(verified.sealed["b1"], 6);
    assert_eq!(lab.history("c2").await, lab.history("c1").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_few_large_entries_compact_the_log_and_the_record_keeps_them() {
    const EACH_BYTES: usize = 512 * 1024;
    let mut lab = Facility::of(&["c1"]).await;
    let bench = lab.add_bench("b1").await;
    let (uplink, _linked) = lab.link(&bench).await;
    let (mut random, count) = (
        fastrand::Rng::with_seed(1),
        3 * COMPACT_EVERY_BYTES / EACH_BYTES as u64,
    );
    for end in 1..=count {
        let noise = String::from_iter((0..EACH_BYTES).map(|_| random.alphanumeric()));
        let batch = {
            let mut journal = bench.journal.lock();
            journal.write(|receipt| receipt.output = Some(json!({ "noise": noise })));
            journal.batch(end as usize - 1, end as usize)
        };
        let appended = patiently(async || uplink.append(batch.clone()).await).await;
        assert!(matches!(appended, Ok(Appended::Recorded(head)) if head.seq == end));
    }
    eventually(async || {
        let metrics = lab.any().cluster.metrics();
        let kept = metrics.last_log_index? - metrics.purged?.index;
        (kept * EACH_BYTES as u64 <= 2 * COMPACT_EVERY_BYTES).then_some(())
    })
    .await;
    lab.add_member("c2").await;
    let (_, verified) = lab.export("c2", whole_chain(1000)).await;
    assert_eq!(verified.sealed["b1"], count);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_backup_of_a_crashed_member_has_the_evidence_that_only_its_log_kept() {
    let mut lab = Facility::of(&["c1"]).await;
    let bench = lab.add_bench("b1").await;
    let (uplink, _linked) = lab.link(&bench).await;
    let ship = async |end: usize| {
        bench.journal.lock().write(|_| ());
        let batch = bench.journal.lock().batch(end - 1, end);
        patiently(async || uplink.append(batch.clone()).await)
            .await
            .unwrap();
    };
    ship(1).await;
    assert!(lab.any().cluster.sync().await);
    let (folder, scratch) = (lab.folder("c1"), tempfile::tempdir().unwrap());
    let (state, earlier) = (folder.join("state.redb"), scratch.path().join("state.redb"));
    std::fs::copy(&state, &earlier).unwrap();
    ship(2).await;
    let head = lab.any().cluster.state().facility().unwrap().head;
    lab.stop("c1").await;
    std::fs::rename(earlier, state).unwrap();

    let mut backup = Vec::new();
    // The last tasks of the member may still hold its files.
    eventually(async || crate::back_up(&folder, |part| backup.write_all(&part)).ok()).await;
    let (restored, by) = (
        scratch.path().join("restored"),
        fabric_control_core::acts::process(Role::Control, &name("c1")),
    );
    let restored = crate::restore(
        &restored,
        vec![std::io::Cursor::new(backup)],
        Some(&lab.root_key()),
        &name("c1"),
        by,
    )
    .unwrap();
    assert_eq!(restored.contents.head, head);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_token_works_once_and_leaves_no_secret_in_the_record() {
    let lab = Facility::of(&["c1"]).await;
    let token = lab.join_token("bench", "b1").await;
    lab.join("first", &token).await.unwrap();
    let second = lab.join("second", &token).await;
    assert!(matches!(second, Err(LinkError::Refused(why)) if why.has_reason("join_token_used")));

    let history = lab.history("c1").await;
    let acts: Vec<_> = history
        .iter()
        .map(|act| act.capability_id.to_string())
        .collect();
    let expected = ["founded", "join_token_created", "joined"];
    assert_eq!(
        acts,
        expected.map(|act| format!("x-cap.labfabric.{act}.v1"))
    );
    let text = serde_json::to_string(&history).unwrap();
    let hash = token.secret_digest().to_string();
    for secret in [&token.to_string(), &hash, &lab.founded.tokens[0].1] {
        assert!(!text.contains(secret));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_never_saved_its_admission_joins_with_a_new_token() {
    let mut lab = Facility::of(&["c1"]).await;
    let token = lab.join_token("control", "c2").await;
    lab.join("c2", &token).await.unwrap();
    std::fs::remove_file(lab.folder("c2").join("identity.json")).unwrap();
    lab.add_member("c2").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_token_needs_a_free_name_and_a_sensible_life() {
    let lab = Facility::of(&["c1"]).await;
    for params in [
        json!({"role": "bench", "name": "c1"}),
        json!({"role": "bench", "name": "control"}),
        json!({"role": "bench", "name": "B 1"}),
        json!({"role": "robot", "name": "b1"}),
        json!({"role": "bench", "name": "b1", "ttl_s": 0}),
    ] {
        let refusal = lab.administer("x-fabric.join_tokens.create", params).await;
        assert_eq!(refusal.unwrap_err().code, Code::InvalidParams);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_lost_its_disk_refuses_to_start_and_can_rejoin() {
    let mut lab = Facility::of(&["c1", "c2", "c3"]).await;
    let former = lab.members["c3"].cluster.id;
    let refusal = lab
        .administer(
            "x-fabric.join_tokens.create",
            json!({"role": "control", "name": "c3"}),
        )
        .await;
    assert!(refusal.unwrap_err().has_reason("member_running"));
    lab.stop("c3").await;
    std::fs::rename(lab.folder("c3"), lab.folder("c3-aside")).unwrap();
    let refusal = lab.start("c3", None).await.unwrap_err();
    assert!(matches!(refusal, ControlError::NotJoined(_)));
    assert!(refusal.to_string().contains("labfabric join-token"));

    let is_gone = |member: &Arc<Member>| !member.cluster.is_online(&name("c3"));
    eventually(async || lab.members.values().all(is_gone).then_some(())).await;
    lab.add_member("c3").await;
    let voters = lab.members["c3"]
        .cluster
        .state()
        .roster
        .noted_voters
        .clone();
    assert!(voters.len() == 3 && !voters.contains(&former));
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_are_checked_against_the_record_and_pages_end_at_seals() {
    let lab = Facility::of(&["c1", "c2"]).await;
    let bench = lab.add_bench("b1").await;
    let (uplink, linked) = lab.link(&bench).await;
    bench.journal.lock().grow(9);
    let journal = bench.journal.lock().clone();
    let append =
        async |batch: SealedBatch| patiently(async || uplink.append(batch.clone()).await).await;
    let (recorded, fork) = (journal.head(7), journal.forked_after(1));

    let mut tampered = journal.batch(0, 3);
    tampered.bodies.swap(0, 1);
    assert_eq!(
        append(tampered).await.unwrap_err().code,
        Code::SignatureInvalid
    );
    append(journal.batch(0, 3)).await.unwrap();
    assert_eq!(
        append(journal.batch(2, 7)).await,
        Ok(Appended::Recorded(recorded))
    );
    assert_eq!(
        append(journal.batch(0, 2)).await,
        Ok(Appended::Recorded(recorded))
    );
    assert_eq!(append(fork.batch(0, 2)).await, Ok(Appended::Fork(recorded)));
    assert_eq!(
        append(journal.batch(8, 9)).await,
        Ok(Appended::Gap(recorded))
    );
    append(journal.batch(7, 9)).await.unwrap();

    let own = ExportQuery {
        device_id: Some(journal.manifest.device_id.clone()),
        ..whole_chain(1)
    };
    let (pages, verified) = lab.export("c2", own.clone()).await;
    assert_eq!(
        pages.iter().map(|page| page.count).collect::<Vec<_>>(),
        [3, 4, 2]
    );
    assert_eq!((verified.head, verified.pending), (journal.head(9), vec![]));

    let since_receipt = Some(receipt(&pages[1].receipts[0]).receipt_id);
    for device_id in [None, own.device_id.clone()] {
        let midway = ExportQuery {
            device_id,
            since_receipt,
            ..whole_chain(1000)
        };
        let (pages, _) = lab.export("c1", midway).await;
        assert_eq!(
            pages[0].fabric.seals[0].start_digest,
            journal.head(4).digest
        );
    }

    drop(linked);
    eventually(async || {
        let (_, verified) = lab.export("c1", whole_chain(2)).await;
        (verified.pending == [name("b1")]).then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_needs_no_quorum_survives_a_restart_and_is_recorded_once() {
    let mut lab = Facility::of(&["c1", "c2"]).await;
    let (here, away) = (lab.add_bench("b1").await, lab.add_bench("b2").await);
    let (_, linked) = lab.link(&away).await;
    let described = |view: &View| view.state.directory.len() == 1;
    assert!(lab.members["c1"].cluster.until(deadline(), described).await);
    drop(linked);
    lab.stop("c2").await;
    lab.stop("c1").await;
    lab.start("c1", None).await.unwrap();
    assert!(lab.any().cluster.authority().is_err());

    let (order, (_, linked)) = (stop_order(), lab.link(&here).await);
    let summary = receipt(
        &lab.any()
            .api
            .stop_all(order.clone(), deadline())
            .await
            .unwrap(),
    );
    let devices = summary.vendor.estop.iter().flat_map(|estop| &estop.devices);
    let statuses: Vec<_> = devices.map(|device| device.status).collect();
    assert_eq!(statuses, [Status::Completed, Status::Failed]);
    assert_eq!((summary.status, summary.evidence), (Status::Failed, None));
    drop(linked);

    lab.stop("c1").await;
    lab.start("c1", None).await.unwrap();
    lab.start("c2", None).await.unwrap();
    let owed = |view: &View| !view.state.benches["b2"].owed.is_empty();
    assert!(lab.members["c2"].cluster.until(deadline(), owed).await);
    let _linked = lab.link(&away).await;
    assert_eq!(away.stops.lock()[0].id, order.id);
    let history = lab.history("c2").await;
    let recorded = records_of(&history, order.id);
    assert_eq!(recorded.len(), 1);
    assert_eq!(recorded[0].receipt_id, summary.receipt_id);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_that_only_a_bench_remembers_reaches_the_others() {
    let lab = Facility::of(&["c1", "c2"]).await;
    let (witness, other) = (lab.add_bench("b1").await, lab.add_bench("b2").await);
    let (order, _other_linked) = (stop_order(), lab.link(&other).await);
    witness.stops.lock().push(order.clone());
    let _witness_linked = lab.link(&witness).await;
    eventually(async || other.stops.lock().contains(&order).then_some(())).await;
    let recorded = eventually(async || {
        let count = records_of(&lab.history("c2").await, order.id).len();
        (count > 0).then_some(count)
    });
    assert_eq!(recorded.await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_outlives_a_member_that_dies_while_a_bench_is_slow() {
    let mut lab = Facility::of(&["c1", "c2", "c3"]).await;
    let (slow, away) = (lab.add_bench("b1").await, lab.add_bench("b2").await);
    let (_linked, _paused) = (lab.link(&slow).await, slow.pause.lock().await);
    let (member, order) = (lab.members["c3"].clone(), stop_order());
    let sent = order.clone();
    let stopping = tokio::spawn(async move { member.api.stop_all(sent, deadline()).await });
    // Each member tells the bench of a stop that it holds.
    eventually(async || (slow.stops.lock().len() >= 3).then_some(())).await;
    lab.stop("c3").await;
    assert!(stopping.await.unwrap().is_err());
    let _linked = lab.link(&away).await;
    assert_eq!(away.stops.lock()[0].id, order.id);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bench_that_lost_its_chain_takes_stops_but_no_commands() {
    let lab = Facility::of(&["c1"]).await;
    let (bench, member) = (lab.add_bench("b1").await, lab.any());
    let device_id = bench.journal.lock().manifest.device_id.clone();
    let reset = BenchCall::Reset {
        epoch: None,
        device_id,
        by: fabric_proto::bench::Actor {
            principal: stop_order().principal,
            session_id: stop_order().session_id,
            session_remaining_ms: 1000,
            client: None,
            step: None,
            turn: None,
            labels: Default::default(),
        },
        command_id: stop_order().command_id,
    };
    let ask = async || {
        member
            .api
            .ask(&name("b1"), reset.clone(), facility::origin(), deadline())
            .await
    };
    assert_eq!(ask().await.unwrap_err().code, Code::DeviceOffline);
    let linked = lab.link(&bench).await;
    patiently(ask).await.unwrap();
    drop(linked);

    bench.journal.lock().genesis.instance_salt = "another".to_owned();
    let _linked = lab.link(&bench).await;
    assert!(ask().await.unwrap_err().has_reason("fork"));
    let summary = member.api.stop_all(stop_order(), deadline()).await.unwrap();
    assert_eq!(receipt(&summary).status, Status::Completed);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_that_is_left_alone_loses_its_authority() {
    let mut lab = Facility::of(&["c1", "c2"]).await;
    let leader = lab.leader().await;
    eventually(async || lab.members[leader].cluster.authority().ok()).await;
    lab.stop(if leader == "c1" { "c2" } else { "c1" }).await;
    let refusal = eventually(async || lab.any().cluster.authority().err()).await;
    assert!(refusal.has_reason("no_quorum") && refusal.retryable);
    let client = lab.client(leader);
    let status = client.call("x-fabric.status", json!({})).await.unwrap();
    assert_eq!(status["leader"], json!(null));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_reaches_a_bench_through_another_member() {
    let lab = Facility::of(&["c1", "c2"]).await;
    let bench = lab.add_bench("b1").await;
    let _linked = lab.link(&bench).await;
    let c2 = &lab.members["c2"];
    c2.benches.forget_link(&name("b1"));
    let order = stop_order();
    let summary = receipt(&c2.api.stop_all(order.clone(), deadline()).await.unwrap());
    assert_eq!(summary.status, Status::Completed);
    assert_eq!(summary.vendor.estop.unwrap().devices.len(), 1);
    assert_eq!(bench.stops.lock()[0].id, order.id);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_whose_raft_has_ended_takes_no_commands_but_still_stops() {
    let lab = Facility::of(&["c1"]).await;
    let (bench, member) = (lab.add_bench("b1").await, lab.any());
    let _linked = lab.link(&bench).await;
    member.cluster.raft.shutdown().await.unwrap();
    let refusal = eventually(async || member.cluster.authority().err()).await;
    assert!(refusal.has_reason("raft_ended"));
    let order = stop_order();
    let summary = member
        .api
        .stop_all(order.clone(), deadline())
        .await
        .unwrap();
    assert_eq!(receipt(&summary).status, Status::Completed);
    let heard = bench.stops.lock().clone();
    // The member raises the order's time to its own, which may be a moment later.
    let ordered_at = heard[0].ordered_at;
    assert!(ordered_at >= order.ordered_at);
    let order = StopOrder {
        ordered_at,
        ..order
    };
    assert!(heard.iter().all(|it| *it == order));
}
