use std::time::Duration;

use fabric_proto::bench::BenchCall;
use fabric_schemas::Code;
use serde_json::json;

use super::lab::{DOSE, HALT, MEASURE, METER, PSU, PUMP, binding, device};
use super::server::{Server, each};

const OPEN: &str = "mhs.session.open";
const HEARTBEAT: &str = "mhs.session.heartbeat";
const BATH: &str = "mhs://demo/b1/bath";

fn add_hardware(server: &Server, id: &str, risk: &str) {
    let added = device(
        id,
        "hardware",
        risk,
        json!([binding(DOSE, "main", "invoke")]),
    );
    server.lab.arrange(|state| state.devices.extend([added]));
}

#[tokio::test]
async fn a_session_gets_what_is_both_asked_for_and_granted() {
    let server = Server::start().await;
    let everything = json!({
        "principal": {"id": "someone else", "kind": "human"},
        "device_ids": [], "capabilities": [], "mode": null, "approvals": [], "ttl_s": 1u64 << 50,
    });
    let opened = server.user("viewer").ok(OPEN, everything).await;
    assert_eq!(
        opened["granted"],
        json!([{"device_id": METER, "capability_id": MEASURE, "resource": "main"}])
    );
    assert_eq!(opened["device_ids"], json!([METER, PSU, PUMP]));
    assert_eq!(
        (&opened["principal"]["id"], &opened["ttl_s"]),
        (&json!("viewer"), &json!(86_400))
    );

    let wishes = json!(["x-cap.*", {"capability_id": DOSE, "resource": "aux"}]);
    let opened = server
        .user("agent")
        .ok(OPEN, json!({"capabilities": wishes}))
        .await;
    assert_eq!(
        each(&opened["granted"], "capability_id"),
        json!([HALT, DOSE])
    );
    assert_eq!(opened["device_ids"], json!([PSU, PUMP]));
}

#[tokio::test]
async fn a_session_that_could_do_nothing_is_refused() {
    let server = Server::start().await;
    let unbound = json!([{"capability_id": DOSE, "resource": "none"}]);
    for (token, params, code) in [
        ("stranger", json!({}), Code::CapabilityNotGranted),
        (
            "b2-only",
            json!({"device_ids": [PSU, PUMP]}),
            Code::CapabilityNotGranted,
        ),
        (
            "viewer",
            json!({"device_ids": [PUMP], "capabilities": [DOSE]}),
            Code::CapabilityNotGranted,
        ),
        ("agent", json!({"device_ids": [BATH]}), Code::DeviceUnknown),
        ("agent", json!({"capabilities": unbound}), Code::NotBound),
        ("agent", json!({"ttl_s": 0}), Code::InvalidParams),
    ] {
        assert_eq!(
            server.user(token).err(OPEN, params.clone()).await.code,
            code,
            "{params}"
        );
    }
}

#[tokio::test]
async fn a_session_has_the_one_mode_of_its_devices() {
    let server = Server::start().await;
    let (agent, earlier) = (server.user("agent"), server.session("agent").await);
    add_hardware(&server, BATH, "R1");
    for params in [
        json!({}),
        json!({"mode": "replay"}),
        json!({"device_ids": [BATH], "mode": "simulated"}),
        json!({"device_ids": [BATH, PSU], "mode": "simulated"}),
    ] {
        let error = agent.err(OPEN, params).await;
        assert!(
            error.code == Code::ModeMismatch && error.message.contains("hardware"),
            "{error}"
        );
    }
    assert_eq!(
        agent.ok(OPEN, json!({"mode": "hardware"})).await["device_ids"],
        json!([BATH])
    );

    add_hardware(&server, PUMP, "R1");
    let dose = json!({"device_id": PUMP, "capability_id": DOSE});
    assert_eq!(
        earlier.err("mhs.command", dose).await.code,
        Code::ModeMismatch
    );
}

#[tokio::test]
async fn a_claimed_approval_does_not_open_a_session_on_r3_hardware() {
    let server = Server::start().await;
    add_hardware(&server, BATH, "R3");
    let params = json!({"device_ids": [BATH], "approvals": [{"principal": "operator"}]});
    assert_eq!(
        server.user("agent").err(OPEN, params.clone()).await.code,
        Code::ApprovalRequired
    );
    for token in ["operator", "viewer"] {
        server.user(token).ok(OPEN, params.clone()).await;
    }
}

#[tokio::test]
async fn a_session_serves_only_its_owner_and_only_while_it_lives() {
    let server = Server::start().await;
    let agent = server.user("agent").open(json!({"ttl_s": 10})).await;
    let borrowed = agent.lent_to(&server, "operator");
    assert_eq!(
        borrowed.err(HEARTBEAT, json!({})).await.code,
        Code::SessionUnknown
    );
    assert_eq!(
        agent.err(HEARTBEAT, json!({"session_id": "?"})).await.code,
        Code::SessionUnknown
    );
    assert_eq!(
        server.user("agent").err(HEARTBEAT, json!({})).await.code,
        Code::InvalidParams
    );
    server
        .lab
        .arrange(|state| state.now = state.now.plus(Duration::from_secs(10)));
    assert_eq!(
        agent.err(HEARTBEAT, json!({})).await.code,
        Code::SessionExpired
    );
}

#[tokio::test]
async fn a_heartbeat_reaches_one_bench_while_another_is_silent() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    server.lab.arrange(|state| state.stalled.push("b1"));
    let renewed = agent.ok(HEARTBEAT, json!({})).await;
    assert_eq!(
        renewed["safety_context"]["x-fabric"]["unreachable"],
        json!(["b1"])
    );
    let told = BenchCall::SessionRenewed {
        session_id: serde_json::from_value(agent.session_id).unwrap(),
        remaining_ms: 600_000,
    };
    assert!(server.lab.take_asked().contains(&("b2".to_owned(), told)));
}

#[tokio::test]
async fn a_close_sums_up_its_benches_and_owns_up_to_one_that_did_not_hear() {
    let server = Server::start().await;
    let (first, second) = (server.session("agent").await, server.session("agent").await);
    let summary = &first.ok("mhs.session.close", json!({})).await["summary"];
    assert_eq!(
        (&summary["commands"], &summary["cancellation_pending"]),
        (&json!(4), &json!(false))
    );
    assert_eq!(
        first.err(HEARTBEAT, json!({})).await.code,
        Code::SessionClosed
    );

    server.lab.arrange(|state| state.down.push("b2"));
    let summary = &second.ok("mhs.session.close", json!({})).await["summary"];
    assert_eq!(
        (&summary["commands"], &summary["cancellation_pending"]),
        (&json!(2), &json!(true))
    );
    assert!(summary["receipts_head"].is_string());
}
