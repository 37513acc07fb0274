//! A link between a member and a bench.

use std::time::Duration;

use fabric_evidence::{SealedBatch, Signature};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::{Appended, Question, Role, Welcome};
use fabric_schemas::{Code, DeviceId, Digest, MhsError, SessionId};
use futures::future::join_all;
use futures::poll;
use tokio::time::Instant;

use super::facility::*;
use super::relay::{Flow, Relay};
use crate::*;

fn origin() -> Origin {
    Origin::unasked(Instant::now())
}

struct Pair {
    member: Member,
    bench: Bench,
    relay: Relay,
    link: BenchLink,
}

/// A ready link through a relay, which is the only address that the bench knows.
async fn pair() -> Pair {
    let (lab, (listener, address)) = (Facility::new(), listen().await);
    let identity = lab.enrol(Role::Control, "c1");
    let member = lab.serve(identity, seeds(&[]), Some(address.clone())).await;
    let relay = Relay::start(listener, &member.address);
    let bench = lab.bench("b1", seeds(&[&address]));
    let link = member.link(0).await;
    assert!(link.ready().await);
    Pair {
        member,
        bench,
        relay,
        link,
    }
}

fn device() -> DeviceId {
    DeviceId::literal("mhs://lab/b1/psu")
}

/// A call that may actuate, with `padding` bytes of input.
fn actuation(padding: usize) -> BenchCall {
    let order = stop_order();
    BenchCall::Restore {
        device_id: device(),
        by: fabric_proto::bench::Actor {
            principal: order.principal,
            session_id: order.session_id,
            session_remaining_ms: 1000,
            client: None,
            step: None,
            turn: None,
            labels: Default::default(),
        },
        command_id: order.command_id,
        snapshot: [("padding".to_owned(), "x".repeat(padding).into())]
            .into_iter()
            .collect(),
    }
}

fn device_stop() -> BenchCall {
    let (device_id, order) = (device(), stop_order());
    BenchCall::Stop { device_id, order }
}

async fn code(link: &BenchLink, call: &BenchCall, deadline: Instant) -> Code {
    link.call(call, origin(), deadline)
        .await
        .unwrap_err()
        .code
        .clone()
}

async fn until_calls(bench: &Bench, count: usize) {
    until(bench.script.calls.subscribe(), |calls| calls.len() >= count).await;
}

#[tokio::test]
async fn concurrent_calls_each_get_their_own_answer() {
    let pair = pair().await;
    let mut calls: Vec<_> = (0..1000).map(actuation).collect();
    calls.push(actuation(MAX_MESSAGE_BYTES - 1000));
    let answers = join_all(
        calls
            .iter()
            .map(|call| pair.link.call(call, origin(), far_deadline())),
    )
    .await;
    for (call, answer) in calls.iter().zip(answers) {
        assert!(*call == serde_json::from_str(answer.unwrap().into_json().get()).unwrap());
    }
    let head = pair.link.head(far_deadline()).await;
    assert_eq!(head, Ok(pair.bench.script.hello.genesis.head()));
}

#[tokio::test]
async fn a_refusal_or_an_oversized_message_fails_its_own_call_only() {
    let pair = pair().await;
    let artifact = BenchCall::Artifact {
        owner: None,
        device_id: device(),
        digest: Digest::of_bytes(b""),
        offset: 0,
    };
    for (call, expected) in [
        (artifact, Code::EvidenceUnknown),
        (actuation(MAX_MESSAGE_BYTES), Code::PayloadTooLarge),
        (BenchCall::Metrics, Code::PayloadTooLarge),
    ] {
        assert_eq!(code(&pair.link, &call, far_deadline()).await, expected);
    }
    assert!(
        pair.link
            .call(&actuation(0), origin(), far_deadline())
            .await
            .is_ok()
    );
}

#[tokio::test]
async fn until_the_bench_has_acted_on_its_welcome_only_stops_pass() {
    let lab = Facility::new();
    let c1 = lab.member("c1", seeds(&[])).await;
    let welcome = Welcome {
        is_retired: false,
        stops: vec![stop_order()],
        committed: vec![stop_order().id],
    };
    *c1.script.welcome.lock() = Ok(welcome.clone());
    let b1 = lab.bench("b1", c1.seed());
    let held = b1.script.gate.try_write().unwrap();
    let link = c1.link(0).await;
    assert_eq!(
        until(b1.script.welcomes.subscribe(), |all| !all.is_empty()).await,
        [welcome]
    );
    let call = actuation(0);
    let mut waiting = Box::pin(link.call(&call, origin(), far_deadline()));
    assert!(poll!(&mut waiting).is_pending());
    assert_eq!(
        code(&link, &call, Instant::now()).await,
        Code::DeviceOffline
    );
    assert!(link.stop(&stop_order(), far_deadline()).await.is_ok());
    assert!(!link.is_ready() && b1.uplink.members().borrow().is_empty());
    assert!(b1.script.calls.borrow().is_empty());
    drop(held);
    assert!(waiting.await.is_ok());
    until_linked(b1.uplink.members(), &["c1"]).await;
}

#[tokio::test]
async fn a_refused_bench_logs_the_reason_and_keeps_trying() {
    let (lab, log) = (Facility::new(), Log::capture());
    let c1 = lab.member("c1", seeds(&[])).await;
    *c1.script.welcome.lock() = Err(MhsError::new(Code::ChainBroken, "its chain has forked"));
    let b1 = lab.bench("b1", c1.seed());
    assert!(!c1.link(0).await.ready().await);
    until(log, |log| log.contains("its chain has forked")).await;
    assert!(b1.script.welcomes.borrow().is_empty());
    *c1.script.welcome.lock() = Ok(Welcome::default());
    until_linked(b1.uplink.members(), &["c1"]).await;
}

#[tokio::test]
async fn a_stop_passes_a_blocked_call_lane() {
    let pair = pair().await;
    pair.relay.set(Relay::CALL_LANE, Flow::Frozen);
    let call = actuation(16 * 1024);
    let flood =
        (0..2 * wire::QUEUED_FRAMES).map(|_| Box::pin(code(&pair.link, &call, far_deadline())));
    let mut flood: Vec<_> = flood.collect();
    for call in &mut flood {
        assert!(poll!(call).is_pending());
    }
    let order = stop_order();
    assert!(pair.link.stop(&order, far_deadline()).await.is_ok());
    assert!(
        pair.link
            .call(&device_stop(), origin(), far_deadline())
            .await
            .is_ok()
    );
    assert_eq!(pair.bench.script.stops.lock()[0].0, order.id);
    assert_eq!(pair.bench.script.calls.borrow().len(), 1);
    // What had left the process may have arrived. What was still queued has not.
    pair.relay.set(Relay::CALL_LANE, Flow::Cut);
    let codes = join_all(flood).await;
    assert_eq!(codes.first(), Some(&Code::OutcomeUnknown));
    assert_eq!(codes.last(), Some(&Code::DeviceOffline));
}

#[tokio::test]
async fn an_overloaded_bench_refuses_calls_but_no_stop() {
    let pair = pair().await;
    let held = pair.bench.script.gate.write().await;
    let read = BenchCall::ListUnsettled;
    let flood =
        join_all((0..MAX_OPEN_CALLS).map(|_| pair.link.call(&read, origin(), far_deadline())));
    let probe = async {
        until_calls(&pair.bench, MAX_OPEN_CALLS).await;
        assert_eq!(
            code(&pair.link, &read, far_deadline()).await,
            Code::Overloaded
        );
        assert!(
            pair.link
                .call(&device_stop(), origin(), far_deadline())
                .await
                .is_ok()
        );
        drop(held);
    };
    assert!(tokio::join!(flood, probe).0.iter().all(Result::is_ok));
    assert!(
        pair.link
            .call(&read, origin(), far_deadline())
            .await
            .is_ok()
    );
}

#[tokio::test]
async fn a_lost_link_is_unknown_for_what_may_have_acted_and_offline_for_the_rest() {
    let pair = pair().await;
    let _held = pair.bench.script.gate.write().await;
    let (write, read) = (actuation(0), BenchCall::ListUnsettled);
    let cut = async {
        until_calls(&pair.bench, 2).await;
        pair.relay.set(Relay::CALL_LANE, Flow::Cut);
    };
    let ask = |call| code(&pair.link, call, far_deadline());
    let codes = tokio::join!(ask(&write), ask(&read), cut);
    assert_eq!(codes, (Code::OutcomeUnknown, Code::DeviceOffline, ()));
    assert_eq!(ask(&write).await, Code::DeviceOffline);
    let stop = pair.link.stop(&stop_order(), far_deadline()).await;
    assert_eq!(stop.unwrap_err().code, Code::DeviceOffline);
    assert_eq!(pair.bench.script.calls.borrow().len(), 2);
}

#[tokio::test]
async fn an_actuation_that_outlasts_its_deadline_is_unknown() {
    let pair = pair().await;
    let _held = pair.bench.script.gate.write().await;
    let deadline = Instant::now() + Duration::from_millis(500);
    assert_eq!(
        code(&pair.link, &actuation(0), deadline).await,
        Code::OutcomeUnknown
    );
    assert!(Instant::now() > deadline && pair.link.is_ready());
}

#[tokio::test]
async fn a_link_that_falls_silent_is_closed_and_dialled_again() {
    let pair = pair().await;
    pair.relay.set(Relay::CALL_LANE, Flow::Frozen);
    pair.relay.set(Relay::STOP_LANE, Flow::Frozen);
    let next = pair.member.link(1).await;
    assert!(next.ready().await && next != pair.link);
    tokio::time::timeout(PATIENCE, pair.link.closed())
        .await
        .unwrap();
}

#[tokio::test]
async fn a_call_is_stamped_after_the_last_answered_stop_and_never_late() {
    let pair = pair().await;
    for _ in 0..200 {
        pair.link.stop(&stop_order(), far_deadline()).await.unwrap();
        let (call, deadline) = (actuation(0), far_deadline());
        let mut calling = Box::pin(pair.link.call(&call, origin(), deadline));
        assert!(poll!(&mut calling).is_pending());
        let sent_by = Instant::now();
        calling.await.unwrap();
        let stopped = pair.bench.script.stops.lock().pop().unwrap().1;
        let timing = *pair.bench.script.calls.borrow().last().unwrap();
        assert!(stopped < timing.sent && timing.sent <= sent_by);
        assert!(timing.sent + PATIENCE / 2 < timing.deadline && timing.deadline <= deadline);
    }
}

#[tokio::test]
async fn a_bench_asks_another_member_unless_the_refusal_is_final() {
    let lab = Facility::new();
    let c1 = lab.member("c1", seeds(&[])).await;
    let c2 = lab.member("c2", c1.seed()).await;
    let identity = lab.enrol(Role::Bench, "b1");
    let b1 = Bench::start(identity.clone(), c1.seed());
    assert_eq!(
        b1.uplink.recorded().await.unwrap_err().code,
        Code::TransportClosed
    );
    until_linked(b1.uplink.members(), &["c1", "c2"]).await;

    *c1.script.failure.lock() = Some(MhsError::new(Code::Unavailable, "no leader"));
    let mut head = b1.uplink.recorded().await.unwrap();
    assert_eq!(
        head.digest,
        Digest::of_bytes(identity.signing_key().verifying_key().as_bytes())
    );
    let batch = SealedBatch {
        chain: head.digest,
        after: head,
        bodies: vec![r#"{"label":"\"é\""}"#.to_owned()],
        signature: Signature::sign(identity.signing_key(), &head.digest),
    };
    head.append(&batch.bodies[0]);
    assert_eq!(b1.uplink.append(batch).await, Ok(Appended::Recorded(head)));
    let id = SessionId::generate();
    assert_eq!(
        b1.uplink.sessions(vec![id.clone()]).await,
        Ok([(id, fabric_schemas::owner::SessionState::RemainingMs(1))].into())
    );

    assert_eq!(b1.uplink.consult(&Question::Archived).await, Ok(7_u64));

    let refusal = MhsError::new(Code::SignatureInvalid, "bad seal").reason("key");
    *c2.script.failure.lock() = Some(refusal.clone());
    assert_eq!(b1.uplink.recorded().await, Err(refusal));
    assert_eq!(*c1.script.heard.borrow(), ["b1"]);
}
