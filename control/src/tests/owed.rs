//! Stops and revocations that a bench is told of when it links.

use fabric_control_core::fixtures::stop_order;
use fabric_facade::Endpoint;
use serde_json::json;

use super::facility::{Facility, deadline, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn a_bench_that_links_while_a_facility_stop_waits_for_another_is_welcomed_with_it() {
    let lab = Facility::of(&["c1"]).await;
    let (frozen, late) = (lab.add_bench("b1").await, lab.add_bench("b2").await);
    let (_linked, paused) = (lab.link(&frozen).await, frozen.pause.lock().await);
    let (member, order) = (lab.any().clone(), stop_order());
    let sent = order.clone();
    let stopping = tokio::spawn(async move { member.api.stop_all(sent, deadline()).await });
    eventually(async || frozen.stops.lock().first().cloned()).await;

    // A link carries no call until its welcome, and this returns right after that.
    let _linked = lab.link(&late).await;
    assert_eq!(late.stops.lock().first().map(|it| it.id), Some(order.id));
    assert!(!stopping.is_finished());
    drop(paused);
    stopping.await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bench_that_was_away_is_named_as_pending_and_told_of_a_revocation_when_it_links() {
    let lab = Facility::of(&["c1"]).await;
    let bench = lab.add_bench("b1").await;
    let principal = json!({"principal": {"id": "agent:a", "kind": "agent"}});
    let created = lab.administer("x-fabric.tokens.create", principal).await;
    let id = created.unwrap()["token_id"].take();
    let revoked = lab.administer("x-fabric.tokens.revoke", json!({"token_id": id}));
    assert_eq!(revoked.await.unwrap()["pending"], json!(["b1"]));

    let _linked = lab.link(&bench).await;
    let told = eventually(async || bench.revoked.lock().keys().next().cloned()).await;
    assert_eq!(json!(told), id);
}
