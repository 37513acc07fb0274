use fabric_schemas::Code;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::lab::{ALL, Lab, PSU, PUMP};
use super::server::{Server, error_of, request};
use crate::dispatch::Dispatcher;
use fabric_facade::limits::MAX_BATCH;

const ESTOP: &str = "mhs.safety.estop";

fn stopped(lab: &Lab) -> Vec<String> {
    lab.take_stops().into_iter().map(|(what, _)| what).collect()
}

#[tokio::test]
async fn a_stop_covers_the_named_device_or_the_sessions_only_one_or_all() {
    let server = Server::start().await;
    let one = server
        .user("agent")
        .open(json!({"device_ids": [PUMP]}))
        .await;
    let many = server.session("agent").await;
    server.lab.arrange(|state| state.cut_off = true);
    for (user, params, expected) in [
        (&one, json!({"device_id": PSU}), PSU),
        (&one, json!({}), PUMP),
        (&many, json!({}), ALL),
        (&one.lent_to(&server, "stranger"), json!({}), ALL),
        (
            &one,
            json!({"session_id": 7, "command_id": "x", "deadline_ms": -1, "reason": []}),
            ALL,
        ),
    ] {
        assert_eq!(user.ok(ESTOP, params).await["status"], "completed");
        assert_eq!(stopped(&server.lab), [expected]);
    }
    let unknown = one
        .err(ESTOP, json!({"device_id": "mhs://demo/b1/none"}))
        .await;
    assert_eq!(
        (&unknown.code, stopped(&server.lab).len()),
        (&Code::DeviceUnknown, 0)
    );
}

#[tokio::test]
async fn a_stop_does_not_wait_for_its_session_to_be_found() {
    let server = Server::start().await;
    let agent = server
        .user("agent")
        .open(json!({"device_ids": [PUMP]}))
        .await;
    server.lab.arrange(|state| state.leaderless = true);
    agent.ok(ESTOP, json!({"reason": "é".repeat(9000)})).await;
    let (what, order) = server.lab.take_stops().remove(0);
    assert_eq!((what.as_str(), order.reason.chars().count()), (ALL, 500));
}

#[tokio::test]
async fn the_catalogues_stop_is_a_stop_without_session_or_grant() {
    let server = Server::start().await;
    let params = json!({"capability_id": "cap.motion.estop.v1", "device_id": PSU, "input": {"reason": "smoke"}});
    server
        .user("stranger")
        .send(request("mhs.command", params))
        .await;
    let (what, order) = server.lab.take_stops().remove(0);
    assert_eq!((what.as_str(), order.reason.as_str()), (PSU, "smoke"));
}

#[tokio::test]
async fn a_stop_with_a_faulty_envelope_is_served_and_its_fault_reported() {
    let server = Server::start().await;
    let (psu, absent) = (
        json!({"device_id": PSU}),
        json!({"device_id": "mhs://demo/b9/x"}),
    );
    for (jsonrpc, id, params, code, expected) in [
        ("1.0", json!(1), json!(7), Code::InvalidRequest, ALL),
        ("1.0", json!(1), psu.clone(), Code::InvalidRequest, PSU),
        ("2.0", json!([]), absent, Code::InvalidRequest, ALL),
        ("2.0", json!(1), json!([psu]), Code::InvalidParams, ALL),
        (
            "2.0",
            json!(1),
            json!({"device_id": "psu"}),
            Code::InvalidParams,
            ALL,
        ),
    ] {
        let stop = json!({"jsonrpc": jsonrpc, "id": id, "method": ESTOP, "params": params});
        let error = error_of(&server.user("agent").send(&stop).await);
        assert_eq!(
            (&error.code, &error.details["estop_served"]),
            (&code, &json!(true)),
            "{stop}"
        );
        assert_eq!(error.details["receipt"]["status"], "completed");
        let (what, order) = server.lab.take_stops().remove(0);
        assert!(
            what == expected && order.reason.contains("malformed"),
            "{stop}"
        );
    }
}

#[tokio::test]
async fn a_stop_is_served_whatever_else_its_json_holds() {
    let server = Server::start().await;
    let stop = request(ESTOP, json!({"device_id": PSU, "x": 0})).to_string();
    let deep = "[".repeat(9000) + &"]".repeat(9000);
    let odd = [
        "NaN",
        "[-Infinity]",
        "1e999",
        "9007199254740993",
        "1,\"x\":2",
        "\"\\ud800\"",
        &deep,
    ];
    let texts = odd.map(|value| stop.replace("\"x\":0", &format!("\"x\":{value}")));
    for text in texts.into_iter().chain([format!("\u{feff}{stop}")]) {
        assert_eq!(
            server.user("agent").send(text).await["result"]["status"],
            "completed"
        );
        assert_eq!(stopped(&server.lab), [PSU]);
    }
}

#[tokio::test]
async fn a_stop_is_served_from_a_batch_that_is_refused() {
    let server = Server::start().await;
    let stop = request(ESTOP, json!({"device_id": PSU}));
    let mut oversized = vec![request("mhs.hello", json!({})); MAX_BATCH];
    oversized.push(stop.clone());
    for (text, code, expected) in [
        (json!(oversized).to_string(), Code::BatchTooLarge, PSU),
        (format!("[NaN, {stop}]"), Code::ParseError, PSU),
        (
            json!(vec![&stop; 5000]).to_string(),
            Code::BatchTooLarge,
            ALL,
        ),
    ] {
        let error = error_of(&server.user("agent").send(text).await);
        assert_eq!(
            (&error.code, &error.details["estop_served"]),
            (&code, &json!(true))
        );
        assert_eq!(stopped(&server.lab), [expected]);
    }
}

#[tokio::test]
async fn a_stop_overtakes_its_batch_and_no_earlier_reset_undoes_it() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    server.lab.arrange(|state| state.stalled.push("b1"));
    let batch = json!([
        agent.request(
            "mhs.resource.read",
            json!({"device_id": PSU, "resource_id": "main"})
        ),
        agent.request("mhs.safety.reset", json!({"device_id": PUMP})),
        agent.request(ESTOP, json!({"device_id": PUMP})),
    ]);
    let release = async {
        server.lab.until(|state| !state.stops.is_empty()).await;
        server.lab.arrange(|state| state.stalled.clear());
    };
    let (responses, ()) = tokio::join!(agent.send(batch), release);
    assert_eq!(error_of(&responses[1]).code, Code::ResetRefused);
    assert_eq!(responses[2]["result"]["status"], "completed");
    assert_eq!(server.lab.take_asked().len(), 1);
}

#[tokio::test]
async fn a_stop_latches_although_its_sender_hangs_up_at_once() {
    let server = Server::start().await;
    drop(
        server
            .write(&json!({"jsonrpc": "2.0", "method": ESTOP}).to_string())
            .await,
    );
    server.lab.until(|state| !state.stops.is_empty()).await;
    assert_eq!(stopped(&server.lab), [ALL]);
}

#[tokio::test]
async fn past_the_connection_limit_only_what_stops_something_is_served() {
    let lab = Lab::new();
    let dispatcher = Dispatcher::new(lab.clone(), &[]);
    let mut arrival = dispatcher.identify("agent", Instant::now()).await.unwrap();
    arrival.overflow = true;
    let batch = json!([request("mhs.hello", json!({})), request(ESTOP, json!({}))]).to_string();
    let reply: Value = json!(dispatcher.answer(&arrival, batch.as_bytes()).await);
    assert_eq!(error_of(&reply[0]).code, Code::ConnectionLimit);
    assert_eq!(stopped(&lab), [ALL]);
}
