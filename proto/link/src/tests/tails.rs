//! The receipts that go ahead of an answer.

use fabric_proto::bench::{BenchCall, Origin};
use fabric_schemas::Code;
use tokio::time::Instant;

use super::facility::{Facility, far_deadline, seeds, stop_order};

#[tokio::test]
async fn an_answer_about_receipts_follows_those_that_the_record_lacks_and_each_goes_once() {
    let lab = Facility::new();
    let member = lab.member("c1", seeds(&[])).await;
    let bench = lab.bench("b1", member.seed());
    let link = member.link(0).await;
    let ask = async |call, deadline| {
        let answer = link.call(&call, Origin::unasked(Instant::now()), deadline);
        answer.await.map(drop)
    };
    let tails = || std::mem::take(&mut *member.script.tails.lock());

    *bench.script.unrecorded.lock() = 3..5;
    ask(BenchCall::ListUnsettled, far_deadline()).await.unwrap();
    assert_eq!(tails(), [4, 5]);
    *bench.script.unrecorded.lock() = 4..6;
    ask(BenchCall::ListUnsettled, far_deadline()).await.unwrap();
    assert_eq!(tails(), [6]);
    // The other lane's frames may be overtaken, so a stop brings its own.
    link.stop(&stop_order(), far_deadline()).await.unwrap();
    assert_eq!(tails(), [5, 6]);

    // Far ahead of the record, the bench gives no receipt, and still answers a stop.
    *bench.script.unrecorded.lock() = 6..100_000;
    let soon = Instant::now() + std::time::Duration::from_millis(600);
    let refusal = ask(BenchCall::ListUnsettled, soon).await.unwrap_err();
    assert_eq!(refusal.code, Code::OutcomeUnknown, "{refusal}");
    link.stop(&stop_order(), far_deadline()).await.unwrap();
    assert!(tails().is_empty());
    let shipping = async { *bench.script.unrecorded.lock() = 99_999..100_000 };
    let (answer, ()) = tokio::join!(ask(BenchCall::ListUnsettled, far_deadline()), shipping);
    assert_eq!((answer, tails()), (Ok(()), vec![100_000]));
}
