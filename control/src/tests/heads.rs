//! A member whose copy differs from the others'.

use fabric_control_core::fixtures::{name, open_session};
use fabric_facade::Endpoint;
use serde_json::json;

use super::facility::{Facility, eventually, patiently};
use super::repair::assert_passes_only_what_makes_safe;
use crate::store::Store;
use crate::store::tests::damage_row;

async fn damage_and_restart(lab: &mut Facility, member: &'static str) {
    lab.stop(member).await;
    // A stopped member's last connections may hold its files a moment longer.
    let store = eventually(async || Store::open(&lab.folder(member)).ok()).await;
    damage_row(store, r#""access""#, r#""write","#, "");
    lab.start(member, None).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_differs_from_the_majority_passes_only_stops_until_it_is_repaired() {
    let mut lab = Facility::of(&["c1", "c2", "c3"]).await;
    let bench = lab.add_bench("b1").await;
    eventually(async || lab.any().cluster.agreed_at(&name("c3"))).await;
    assert_eq!(lab.any().cluster.divergence_alarms(), []);

    damage_and_restart(&mut lab, "c3").await;
    let linked = lab.link(&bench).await;
    let refusal = eventually(async || lab.members["c3"].cluster.check_copy().err()).await;
    assert!(refusal.has_reason("diverged"));
    let alarm = eventually(async || lab.any().cluster.divergence_alarms().pop()).await;
    assert_eq!(alarm.process, name("c3"));

    for member in ["c1", "c3"] {
        let status = lab.client(member).call("x-fabric.status", json!({})).await;
        let alarms = status.unwrap()["alarms"].take();
        assert_eq!(alarms.as_array().unwrap().len(), 1);
        assert!(alarms[0]["kind"] == "divergence" && alarms[0]["process"] == "c3");
    }
    drop(linked);
    let _linked = lab.link(&bench).await;
    assert_passes_only_what_makes_safe(&lab, "c3", &bench, "diverged").await;
    eventually(async || lab.members["c2"].cluster.authority().ok()).await;

    // With nobody to compare with, it still knows.
    for member in ["c1", "c2", "c3"] {
        lab.stop(member).await;
    }
    lab.start("c3", None).await.unwrap();
    assert!(lab.any().cluster.check_copy().is_err());

    for member in ["c1", "c2"] {
        lab.start(member, None).await.unwrap();
    }
    lab.repair("c3").await;
    let c3 = &lab.members["c3"].cluster;
    eventually(async || c3.agreed_at(&name("c1"))).await;
    assert_eq!(c3.divergence_alarms(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entry_that_reached_only_an_outvoted_member_outlives_the_leader() {
    let mut lab = Facility::of(&["c1", "c2", "c3"]).await;
    eventually(async || lab.any().cluster.agreed_at(&name("c3"))).await;
    damage_and_restart(&mut lab, "c3").await;
    eventually(async || lab.members["c3"].cluster.check_copy().err()).await;
    let (leader, behind) = eventually(async || match lab.leader().await {
        "c1" => Some(("c1", "c2")),
        "c2" => Some(("c2", "c1")),
        _ => None,
    })
    .await;

    *lab.members[behind].service.deaf_to.write() = vec![name(leader)];
    let opened = patiently(async || lab.members[leader].api.change_session(open_session()).await);
    let session = opened.await.unwrap();
    lab.stop(leader).await;

    let cluster = &lab.members[behind].cluster;
    eventually(async || cluster.leadership().own_term()).await;
    eventually(async || cluster.state().sessions.get(&session.id).cloned()).await;
}
