//! A member whose copy differs from the others'.

use fabric_control_core::fixtures::name;
use fabric_control_core::heads::Alarm;
use serde_json::json;

use super::facility::{Facility, eventually};
use crate::store::Store;
use crate::store::tests::damage_row;

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_differs_from_the_majority_serves_only_status_and_stops() {
    let mut lab = Facility::of(&["c1", "c2", "c3"]).await;
    let bench = lab.add_bench("b1").await;
    eventually(async || lab.any().cluster.agreed_at(&name("c3"))).await;
    assert_eq!(lab.any().cluster.alarms(), []);

    lab.stop("c3").await;
    // A stopped member's last connections may hold its files a moment longer.
    let store = eventually(async || Store::open(&lab.folder("c3")).ok()).await;
    damage_row(store, r#""access""#, r#""write","#, "");
    lab.start("c3", None).await.unwrap();
    let _linked = lab.link(&bench).await;
    let refusal = eventually(async || lab.members["c3"].cluster.check_copy().err()).await;
    assert!(refusal.has_reason("diverged"));
    let alarm = eventually(async || lab.any().cluster.alarms().pop()).await;
    assert!(matches!(alarm, Alarm::Differs { member, .. } if member == name("c3")));

    for member in ["c1", "c3"] {
        let status = lab.client(member).call("x-fabric.status", json!({})).await;
        let controls = status.unwrap()["controls"].take();
        assert!(controls[1]["alarm"].is_null() && controls[2]["alarm"].is_string());
    }
    let client = lab.client("c3");
    let refusal = client.call("x-fabric.grants.list", json!({})).await;
    assert!(refusal.unwrap_err().has_reason("diverged"));
    let stop = client
        .call("mhs.safety.estop", json!({"reason": "smoke"}))
        .await;
    assert_eq!(stop.unwrap()["status"], "completed");
    eventually(async || lab.members["c2"].cluster.authority().ok()).await;

    // With nobody to compare with, it still knows.
    for member in ["c1", "c2", "c3"] {
        lab.stop(member).await;
    }
    lab.start("c3", None).await.unwrap();
    assert!(lab.any().cluster.check_copy().is_err());
}
