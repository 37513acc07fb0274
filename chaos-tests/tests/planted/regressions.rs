//! Faults of the product that take real links to show.

use std::time::Duration;

use chaos_tests::facility::{Flow, Kind};
use chaos_tests::faults::Step;
use chaos_tests::recovery::await_whole;
use chaos_tests::request::Command;

use crate::lab::{Lab, MEMBER, device};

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
