//! Outputs that were cut at one bench, when their owner's next command goes to another.

use fabric_control_core::fixtures::{name, stop_order};
use fabric_facade::Endpoint;
use fabric_proto::bench::{Actor, BenchCall, Command};
use fabric_schemas::owner::Cut;
use fabric_schemas::{CapabilityId, CommandId, SessionId, Timestamp};
use serde_json::json;

use super::facility::{Facility, deadline, origin, patiently};

#[tokio::test(flavor = "multi_thread")]
async fn a_bench_is_asked_once_about_all_its_cuts_and_not_again_once_they_are_told() {
    let lab = Facility::of(&["c1"]).await;
    let (cut_at, other) = (lab.add_bench("b1").await, lab.add_bench("b2").await);
    let (uplink, _linked) = lab.link(&cut_at).await;
    let _other_linked = lab.link(&other).await;
    let by = Actor {
        principal: stop_order().principal,
        session_id: SessionId::transient(),
        session_remaining_ms: 1000,
        labels: Default::default(),
        client: None,
        step: None,
        turn: None,
    };
    for at_ms in 1..=3 {
        cut_at.journal.lock().write(|receipt| {
            receipt.vendor.cut = Some(Cut {
                device_id: receipt.device_id.clone(),
                at: Timestamp::from_ms(at_ms),
                cause: "the door opened".to_owned(),
                principal: by.principal.id.clone(),
                by_stop: false,
                unconfirmed: false,
                untold: vec![by.recipient()],
            });
        });
    }
    let batch = cut_at.journal.lock().batch(0, 3);
    patiently(async || uplink.append(batch.clone()).await)
        .await
        .unwrap();
    assert_eq!(lab.any().cluster.state().cuts.len(), 3);

    let command = BenchCall::Command(Box::new(Command {
        by,
        device_id: other.journal.lock().manifest.device_id.clone(),
        command_id: CommandId::generate(),
        capability_id: CapabilityId::literal(CapabilityId::CONFIGURE),
        resource: None,
        input: json!({}),
        ramp: None,
        expected_revision: None,
        permit_id: None,
        lease: None,
        trace_id: None,
        traceparent: None,
        extensions: Vec::new(),
        clearance: Default::default(),
    }));
    let (api, bench) = (&lab.any().api, name("b2"));
    for _ in 0..2 {
        let send = async || api.ask(&bench, command.clone(), origin(), deadline()).await;
        patiently(send).await.unwrap();
        assert_eq!(*cut_at.questions_about_cuts.lock(), 1);
    }
}
