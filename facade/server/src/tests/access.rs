//! What scopes, limits and shares keep one caller from doing to others, and to the record.

use std::sync::Arc;

use fabric_access::quota::{Limit, Threshold};
use fabric_proto::bench::BenchCall;
use fabric_schemas::secrets::generate_token;
use fabric_schemas::{CapabilityId, Code, DeviceId, Name, OperationId};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::lab::{DOSE, HALT, METER, PSU, PUMP};
use super::server::{Server, each, error_of};
use crate::dispatch::Dispatcher;

#[tokio::test]
async fn a_scope_on_a_capability_shows_only_the_devices_that_bind_it() {
    let server = Server::start().await;
    let scoped = server.user("agent+read:*:cap.measure.*");
    let listed = scoped.ok("mhs.devices.list", json!({})).await;
    assert_eq!(each(&listed["devices"], "device_id"), json!([METER]));
    let refused = scoped.err("mhs.evidence.export", json!({})).await;
    assert_eq!(refused.code, Code::Forbidden);
}

#[tokio::test]
async fn a_narrower_token_cannot_end_its_principals_session_or_work() {
    let server = Server::start().await;
    server.lab.arrange(|state| state.shows_operations = true);
    let agent = server.session("agent").await;
    let borrower = agent.lent_to(&server, "agent+read");
    let refused = borrower.err("mhs.session.close", json!({})).await;
    assert_eq!(refused.code, Code::ScopeInsufficient);

    let reader = server.session("agent+read").await;
    let dose = json!({"operation_id": OperationId::generate(&Name::literal("b2"))});
    let refused = reader.err("mhs.operations.cancel", dose.clone()).await;
    assert_eq!(refused.code, Code::ScopeInsufficient);
    let doser = server.session("agent+invoke:b2/*").await;
    doser.ok("mhs.operations.cancel", dose).await;
    let wider = reader.lent_to(&server, "agent");
    wider.ok("mhs.session.close", json!({})).await;
}

#[tokio::test]
async fn a_token_in_the_wrong_place_reaches_no_bench_no_error_and_no_notice() {
    let (server, token) = (Server::start().await, generate_token());
    let agent = server.session("agent").await;
    let dose = |name: &str, value: Value| json!({"device_id": PUMP, "capability_id": DOSE, "resource": "main", name: value});
    let read = json!({"device_id": PSU, "resource_id": "main", "fields": [token]});
    for (method, params) in [
        ("mhs.resource.read", read),
        ("mhs.safety.permit", dose("input", json!({ &token: 1 }))),
        ("mhs.command", dose("input", json!({"notes": [token]}))),
        ("mhs.command", dose("trace_id", json!(token))),
        (
            "mhs.restore",
            json!({"device_id": PSU, "snapshot": {"a": token}}),
        ),
    ] {
        let error = agent.err(method, params).await;
        assert!(!format!("{error:?}").contains(&token), "{error:?}");
    }
    assert_eq!(server.lab.take_asked(), []);

    let halt = json!({
        "device_id": PSU, "capability_id": HALT, "input": {"reason": token}, "trace_id": token,
    });
    agent.ok("mhs.command", halt).await;
    let asked = server.lab.take_asked();
    assert!(matches!(asked[..], [(_, BenchCall::Command(_))]));
    let kept = format!("{asked:?} {:?}", server.lab.state.borrow().audit_events);
    assert!(!kept.contains(&token), "{kept}");
}

#[tokio::test]
async fn only_a_stop_that_its_device_binds_passes_the_limits() {
    let server = Server::start().await;
    let open = async |id: &str| server.user("agent").open(json!({"device_ids": [id]})).await;
    let (on_psu, on_pump) = (open(PSU).await, open(PUMP).await);
    let none = [(Limit::RequestRate, Threshold { soft: 0, hard: 0 })];
    (server.lab).arrange(|state| state.quota.thresholds = none.into());
    let stop = CapabilityId::MOTION_STOP;
    for (user, params) in [
        (&on_psu, json!({"capability_id": stop, "device_id": PSU})),
        (&on_psu, json!({"capability_id": HALT, "resource": "aux"})),
        (&on_pump, json!({"capability_id": HALT})),
    ] {
        let refused = user.err("mhs.command", params).await;
        assert_eq!(refused.code, Code::RateExceeded);
    }
    (on_psu.ok("mhs.command", json!({"capability_id": HALT}))).await;
}

#[tokio::test]
async fn a_restore_goes_around_neither_a_permit_nor_the_sessions_list() {
    let server = Server::start().await;
    let restore = || json!({"device_id": PSU, "snapshot": {}});
    let wish = json!({"capabilities": [HALT]});
    let narrow = server.user("agent").open(wish).await;
    let refused = narrow.err("mhs.restore", restore()).await;
    assert_eq!(refused.code, Code::CapabilityNotGranted);

    let agent = server.session("agent").await;
    agent.ok("mhs.restore", restore()).await;
    server.lab.arrange(|state| {
        let psu = state.devices.get_mut(&DeviceId::literal(PSU)).unwrap();
        Arc::make_mut(psu).description.capabilities[0].requires_permit = true;
    });
    let refused = agent.err("mhs.restore", restore()).await;
    assert!(refused.has_reason("permit_required"));
}

#[tokio::test]
async fn past_the_connection_limit_heartbeats_and_operators_are_served() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let dispatcher = Dispatcher::new(server.lab.clone(), &[]);
    let answer = async |token: &str, method: &str| {
        let mut arrival = dispatcher.identify(token, Instant::now()).await.unwrap();
        arrival.overflow = true;
        let message = agent.request(method, json!({})).to_string();
        json!(dispatcher.answer(&arrival, message.as_bytes()).await)
    };
    assert!(answer("agent", "mhs.session.heartbeat").await["result"].is_object());
    assert!(answer("operator", "mhs.devices.list").await["result"].is_object());
    // It got as far as the endpoint, which here keeps no tokens.
    let revoked = answer("operator", "x-fabric.tokens.revoke").await;
    assert_eq!(error_of(&revoked).code, Code::MethodNotFound);
}
