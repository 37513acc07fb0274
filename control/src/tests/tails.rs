//! Receipts that a member has given, and that their bench never ships.

use fabric_control_core::fixtures::name;
use fabric_facade::Endpoint;
use fabric_proto::bench::BenchCall;
use serde_json::json;

use super::facility::{Facility, deadline, origin};

#[tokio::test(flavor = "multi_thread")]
async fn a_retirement_at_one_member_and_a_shutdown_of_another_record_what_they_gave() {
    let lab = Facility::of(&["c1", "c2"]).await;
    let bench = lab.add_bench("b1").await;
    let linked = lab.link(&bench).await;
    let giver = &lab.members["c2"];
    let is_registered = |view: &crate::store::View| view.state.chain_of(&name("b1")).is_some();
    assert!(giver.cluster.until(deadline(), is_registered).await);
    let give = async || {
        let receipt = bench.journal.lock().write(|_| ());
        bench.unrecorded.lock().end += 1;
        let b1 = name("b1");
        let answer = (giver.api).ask(&b1, BenchCall::ListUnsettled, origin(), deadline());
        answer.await.unwrap();
        receipt.receipt_id
    };

    let first = give().await;
    giver.record_before_exit().await;
    let recorded = giver.cluster.with_record(move |record| record.find(first));
    assert!(recorded.await.unwrap().is_some());

    let second = give().await;
    drop(linked);
    let retire = json!({"name": "b1", "reason": "its disk is lost"});
    let retired = lab.administer("x-fabric.benches.retire", retire).await;
    assert_eq!(retired.unwrap()["collected"], false);
    let history = lab.history("c1").await;
    assert!(history.iter().any(|it| it.receipt_id == second));
}
