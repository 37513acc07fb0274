use std::time::Duration;

use fabric_proto::bench::BenchCall;
use fabric_schemas::Code;
use serde_json::{Value, json};

use super::lab::PSU;
use super::server::{Server, User, each, error_of, refusal, request};
use fabric_facade::limits::MAX_BATCH;

fn write(user: &User, level: usize) -> Value {
    let params = json!({"device_id": PSU, "resource_id": "main", "patch": {"level": level}});
    let mut request = user.request("mhs.resource.write", params);
    request["id"] = level.into();
    request
}

#[tokio::test]
async fn text_that_is_not_strict_json_acts_on_nothing() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let with_level = |level: &str| write(&agent, 0).to_string().replace("\"level\":0", level);
    for text in [
        String::new(),
        with_level("\"level\":0") + "x",
        with_level("\"level\":NaN"),
        with_level("\"level\":1e999"),
        with_level("\"level\":1,\"level\":2"),
        format!("\u{feff}{}", write(&agent, 0)),
        "[".repeat(500_000),
        "[".repeat(200_000) + &"]".repeat(200_000),
    ] {
        assert_eq!(refusal(agent.post(text)).await, (400, Code::ParseError));
    }
    let rounded = agent.send(with_level("\"level\":9007199254740993")).await;
    assert!(error_of(&rounded).has_reason("not_canonical_json") && rounded["id"] == 0);
    let nested = format!("\"level\":{}{}", "[".repeat(32), "]".repeat(32));
    assert!(error_of(&agent.send(with_level(&nested)).await).has_reason("too_deep"));
    assert_eq!(server.lab.take_asked(), []);
}

#[tokio::test]
async fn a_faulty_envelope_is_answered_with_its_id_if_that_can_be_echoed() {
    let server = Server::start().await;
    for (member, value, id, code) in [
        ("jsonrpc", json!("1.0"), json!(1), Code::InvalidRequest),
        ("method", json!(7), json!(1), Code::InvalidRequest),
        ("id", json!(1.5), Value::Null, Code::InvalidRequest),
        ("id", Value::Null, Value::Null, Code::InvalidRequest),
        ("params", json!([]), json!(1), Code::InvalidParams),
    ] {
        let mut faulty = request("mhs.hello", json!({}));
        faulty[member] = value;
        let response = server.user("agent").send(faulty).await;
        assert_eq!((&response["id"], &error_of(&response).code), (&id, &code));
    }
}

#[tokio::test]
async fn a_batch_runs_in_order_and_a_bad_entry_fails_alone() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let mut batch: Vec<Value> = (1..MAX_BATCH).map(|level| write(&agent, level)).collect();
    batch.insert(1, json!("not a request"));
    let responses = agent.send(json!(batch)).await;
    assert_eq!(each(&responses, "id"), each(&json!(batch), "id"));
    assert_eq!(error_of(&responses[1]).code, Code::InvalidRequest);
    let level = |(_, call)| match call {
        BenchCall::Command(command) => command.input["level"].as_u64().unwrap() as usize,
        other => panic!("{other:?}"),
    };
    assert!(
        server
            .lab
            .take_asked()
            .into_iter()
            .map(level)
            .eq(1..MAX_BATCH)
    );

    batch.push(write(&agent, 0));
    assert_eq!(
        refusal(agent.post(json!(batch))).await,
        (400, Code::BatchTooLarge)
    );
    assert_eq!(server.lab.take_asked(), []);
}

#[tokio::test]
async fn a_batch_stops_running_calls_once_its_reply_is_full() {
    let server = Server::start().await;
    server.lab.add_to_record(&"x".repeat(3 << 20));
    let exports = vec![request("mhs.evidence.export", json!({})); 4];
    let responses = server.user("viewer").send(json!(exports)).await;
    assert!(responses[2]["result"].is_object());
    assert_eq!(error_of(&responses[3]).code, Code::PayloadTooLarge);
}

#[tokio::test]
async fn a_notification_gets_no_answer_and_actuates_nothing() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let mut notification = write(&agent, 1);
    notification.as_object_mut().unwrap().remove("id");
    for message in [notification.clone(), json!([notification])] {
        assert_eq!(agent.post(message).send().await.unwrap().status(), 204);
    }
    assert_eq!(server.lab.take_asked(), []);
}

#[tokio::test]
async fn a_blocking_method_needs_a_deadline_and_keeps_it() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let read = |deadline| json!({"device_id": PSU, "resource_id": "main", "deadline_ms": deadline});
    for deadline in [
        Value::Null,
        json!(0),
        json!(-1),
        json!(1.5),
        json!("5"),
        json!(true),
    ] {
        assert_eq!(
            agent.err("mhs.resource.read", read(deadline)).await.code,
            Code::DeadlineInvalid
        );
    }
    agent.ok("mhs.resource.read", read(json!(1u64 << 52))).await;
    server.lab.arrange(|state| state.leaderless = true);
    let late = agent.err("mhs.resource.read", read(json!(1))).await;
    assert_eq!(late.code, Code::OutcomeTimeout);
}

#[tokio::test]
async fn methods_that_are_not_served_say_so() {
    let server = Server::start().await;
    let agent = server.user("agent");
    for method in ["mhs.registry.search", "x-fabric.no"] {
        let error = agent.err(method, json!({})).await;
        assert_eq!(
            (&error.code, &error.details["supported"]),
            (&Code::MethodNotFound, &json!(false))
        );
    }
    assert_eq!(agent.ok("x-fabric.status", json!({})).await["leader"], "c1");
}

#[tokio::test]
async fn a_command_goes_on_when_its_caller_hangs_up() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    server
        .lab
        .arrange(|state| (state.stalled, state.answered) = (vec!["b1"], 0));
    let mut socket = server.write(&write(&agent, 1).to_string()).await;
    server.lab.until(|state| !state.asked.is_empty()).await;
    tokio::io::AsyncWriteExt::shutdown(&mut socket)
        .await
        .unwrap();
    let _closed = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
    server.lab.arrange(|state| state.stalled.clear());
    let answered = server.lab.until(|state| state.answered == 1);
    tokio::time::timeout(Duration::from_secs(60), answered)
        .await
        .unwrap();
}

#[tokio::test]
async fn a_later_call_of_a_batch_meets_a_revocation_that_came_meanwhile() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    server.lab.arrange(|state| state.stalled = vec!["b1"]);
    let revoke = async {
        server.lab.until(|state| !state.asked.is_empty()).await;
        // What is under test is a call that has waited.
        tokio::time::sleep(crate::dispatch::IDENTITY_LASTS).await;
        (server.lab).arrange(|state| (state.revoked, state.stalled) = (vec!["agent"], Vec::new()));
    };
    let batch = json!([write(&agent, 1), write(&agent, 2)]).to_string();
    let (answers, ()) = tokio::join!(agent.post(batch).send(), revoke);
    assert_eq!(
        error_of(&super::server::body(answers.unwrap()).await[1]).code,
        Code::Unauthenticated
    );
    assert_eq!(server.lab.take_asked().len(), 1);
    assert_eq!(server.lab.state.borrow().audit_events.len(), 1);
}
