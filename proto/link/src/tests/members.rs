//! Messages between members.

use std::time::Duration;

use fabric_proto::Role;
use fabric_proto::pb::cluster::{PeerRequest, Reply, Request, reply, request};
use fabric_schemas::{Code, MhsError, Name};
use prost::Message;

use super::facility::*;
use super::relay::{Flow, Relay};
use crate::*;

fn proposal(length: usize) -> PeerRequest {
    let kind = Some(request::Kind::Propose(vec![7; length].into()));
    PeerRequest {
        request: Some(Request { kind }),
        version: 1,
    }
}

fn reply_to(length: usize) -> Reply {
    let kind = Some(reply::Kind::RecordEnd(length as u64));
    Reply { kind }
}

/// `c2` reaches `c1` through the relay alone.
async fn two_members() -> (Member, Member, Relay, Name) {
    let (lab, (listener, address)) = (Facility::new(), listen().await);
    let identity = lab.enrol(Role::Control, "c1");
    let c1 = lab.serve(identity, seeds(&[]), Some(address.clone())).await;
    let relay = Relay::start(listener, &c1.address);
    let c2 = lab.member("c2", seeds(&[&address])).await;
    until_linked(c2.peers.linked(), &["c1"]).await;
    (c1, c2, relay, Name::literal("c1"))
}

#[tokio::test]
async fn a_message_of_the_largest_size_passes_and_a_larger_one_is_refused() {
    let (c1, c2, _relay, to) = two_members().await;
    let envelope = proposal(MAX_MESSAGE_BYTES).encoded_len() - MAX_MESSAGE_BYTES;
    let largest = MAX_MESSAGE_BYTES - envelope;
    let passed = c2.peers.call(&to, proposal(largest), PATIENCE).await;
    assert_eq!(passed.unwrap(), reply_to(largest));
    let refused = c2.peers.call(&to, proposal(largest + 1), PATIENCE).await;
    assert!(
        matches!(refused, Err(PeerError::Refused(error)) if error.code == Code::PayloadTooLarge)
    );
    assert_eq!(*c1.script.heard.borrow(), ["c2"]);
}

#[tokio::test]
async fn a_failure_says_whether_the_message_may_have_arrived() {
    let (c1, c2, _relay, to) = two_members().await;
    let nobody = c2
        .peers
        .call(&Name::literal("c9"), proposal(0), PATIENCE)
        .await;
    assert!(matches!(nobody, Err(PeerError::Unreachable)));
    let held = c1.script.gate.write().await;
    let late = c2
        .peers
        .call(&to, proposal(0), Duration::from_millis(20))
        .await;
    assert!(matches!(late, Err(PeerError::Lost)));
    drop(held);
    let long = MhsError::new(Code::Forbidden, "no ".repeat(9000)).detail("all", "x".repeat(90_000));
    *c1.script.failure.lock() = Some(long.reason("why"));
    let refused = c2.peers.call(&to, proposal(0), PATIENCE).await;
    assert!(matches!(refused, Err(PeerError::Refused(error)) if error.has_reason("why")));
}

#[tokio::test]
async fn an_urgent_message_passes_a_blocked_connection() {
    let (_c1, c2, relay, to) = two_members().await;
    relay.set(Relay::CALL_LANE, Flow::Frozen);
    tokio::select! {
        biased;
        _ = c2.peers.call(&to, proposal(1 << 20), PATIENCE) => panic!("it is frozen"),
        answer = c2.peers.urgent(&to, proposal(4), PATIENCE) => assert_eq!(answer.unwrap(), reply_to(4)),
    }
}

#[tokio::test]
async fn a_link_outlives_thousands_of_abandoned_calls() {
    let (c1, c2, _relay, to) = two_members().await;
    let mut linked = c2.peers.linked();
    linked.mark_unchanged();
    let _held = c1.script.gate.write().await;
    for round in 1..=20 {
        let calls = (0..100).map(|_| c2.peers.call(&to, proposal(0), PATIENCE));
        tokio::select! {
            failed = futures::future::try_join_all(calls) => panic!("{failed:?}"),
            _ = until(c1.script.heard.subscribe(), |all| all.len() >= round * 100) => {}
        }
    }
    assert!(!linked.has_changed().unwrap());
}
