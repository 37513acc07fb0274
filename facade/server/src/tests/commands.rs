use fabric_proto::bench::BenchCall;
use fabric_schemas::{Code, CommandId, Name, OperationId};
use serde_json::{Value, json};

use super::lab::{DOSE, HALT, MEASURE, METER, PSU, PUMP, RECEIPT};
use super::server::{Server, each};

const COMMAND: &str = "mhs.command";
const WRITE: &str = "mhs.resource.write";
const READ: &str = "mhs.resource.read";

fn with(mut params: Value, name: &str, value: impl Into<Value>) -> Value {
    params[name] = value.into();
    params
}

fn write() -> Value {
    json!({"device_id": PSU, "resource_id": "main", "patch": {"level": 2}})
}

fn dose(resource: impl Into<Value>) -> Value {
    with(
        json!({"device_id": PUMP, "capability_id": DOSE}),
        "resource",
        resource,
    )
}

fn command_ref() -> Value {
    json!({"device_id": PUMP, "applied": true, "reason": "seen"})
}

#[tokio::test]
async fn a_write_reaches_its_bench_as_a_command_and_the_receipt_returns_untouched() {
    let server = Server::start().await;
    let agent = server
        .user("agent")
        .open(json!({"device_ids": [PSU]}))
        .await;
    let params = with(with(write(), "device_id", ()), "expected_revision", 3);
    let response = agent
        .post(agent.request(WRITE, params))
        .send()
        .await
        .unwrap();
    assert!(response.text().await.unwrap().contains(RECEIPT));
    let [(bench, BenchCall::Command(command))] = &server.lab.take_asked()[..] else {
        panic!("not one command");
    };
    assert!(bench == "b1" && command.capability_id == "cap.device.configure.v1");
    assert_eq!(
        (&command.input, command.expected_revision),
        (&json!({"level": 2}), Some(3))
    );
    assert_eq!(
        (
            command.by.principal.id.as_str(),
            command.by.session_remaining_ms
        ),
        ("agent", 600_000)
    );
}

#[tokio::test]
async fn what_the_session_or_the_request_rules_out_reaches_no_bench() {
    let server = Server::start().await;
    let (agent, viewer) = (
        server.session("agent").await,
        server.session("viewer").await,
    );
    let wish = json!({"capabilities": [{"capability_id": DOSE, "resource": "aux"}]});
    let narrow = server.user("agent").open(wish).await;
    let absent = with(dose(()), "capability_id", "cap.absent.v1");
    let restore = json!({"device_id": PSU, "snapshot": {}});
    for (user, method, params, code) in [
        (&viewer, WRITE, write(), Code::CapabilityNotGranted),
        (&viewer, COMMAND, absent, Code::CapabilityNotGranted),
        (
            &viewer,
            "mhs.safety.reset",
            json!({"device_id": PSU}),
            Code::CapabilityNotGranted,
        ),
        (
            &viewer,
            "mhs.restore",
            restore.clone(),
            Code::CapabilityNotGranted,
        ),
        (&narrow, COMMAND, dose("main"), Code::CapabilityNotGranted),
        (&narrow, WRITE, write(), Code::DeviceNotGranted),
        (
            &agent,
            WRITE,
            with(write(), "device_id", "mhs://demo/b9/x"),
            Code::DeviceUnknown,
        ),
        (
            &agent,
            WRITE,
            with(write(), "device_id", ()),
            Code::InvalidParams,
        ),
        (
            &agent,
            WRITE,
            with(write(), "resource_id", "none"),
            Code::ResourceUnknown,
        ),
        (
            &agent,
            WRITE,
            with(write(), "resource_id", "aux"),
            Code::NotWritable,
        ),
        (
            &agent,
            WRITE,
            with(write(), "capability_id", HALT),
            Code::NotWritable,
        ),
        (
            &agent,
            WRITE,
            with(write(), "command_id", "1"),
            Code::InvalidParams,
        ),
        (
            &agent,
            WRITE,
            with(write(), "expected_revision", true),
            Code::InvalidParams,
        ),
        (
            &agent,
            WRITE,
            with(write(), "expected_revison", 3),
            Code::InvalidParams,
        ),
        (
            &agent,
            WRITE,
            with(write(), "trace_id", "x".repeat(257)),
            Code::InvalidParams,
        ),
        (&agent, COMMAND, dose(()), Code::InvalidParams),
        (
            &agent,
            "mhs.restore",
            with(restore, "expected_revision", 3),
            Code::InvalidParams,
        ),
        (
            &agent,
            "x-fabric.commands.resolve",
            command_ref(),
            Code::Forbidden,
        ),
    ] {
        assert_eq!(
            user.err(method, params.clone()).await.code,
            code,
            "{method} {params}"
        );
    }
    assert_eq!(server.lab.take_asked(), []);
}

#[tokio::test]
async fn the_bench_is_left_to_record_what_is_not_bound_or_not_valid() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let absent = with(dose(()), "capability_id", "cap.absent.v1");
    for params in [
        absent,
        dose("none"),
        with(dose("aux"), "input", 7),
        with(dose("aux"), "x-note", 1),
    ] {
        agent.ok(COMMAND, params).await;
        assert_eq!(server.lab.take_asked().len(), 1);
    }
}

#[tokio::test]
async fn without_authority_only_what_reads_or_makes_safe_is_passed_on() {
    let server = Server::start().await;
    let operator = server.session("operator").await;
    server.lab.arrange(|state| state.cut_off = true);
    let operation = json!({"operation_id": OperationId::generate(&Name::literal("b2"))});
    for (method, params) in [
        (WRITE, write()),
        (WRITE, with(write(), "session_id", "mhs_s_unheardof")),
        (COMMAND, dose("main")),
        ("mhs.safety.reset", json!({"device_id": PSU})),
        ("mhs.restore", json!({"device_id": PSU, "snapshot": {}})),
        ("x-fabric.commands.resolve", command_ref()),
    ] {
        assert_eq!(
            operator.err(method, params).await.code,
            Code::Unavailable,
            "{method}"
        );
    }
    assert_eq!(server.lab.take_asked(), []);
    for (method, params) in [
        (READ, json!({"device_id": PSU, "resource_id": "main"})),
        (
            COMMAND,
            json!({"device_id": METER, "capability_id": MEASURE}),
        ),
        (COMMAND, json!({"device_id": PSU, "capability_id": HALT})),
        ("mhs.snapshot", json!({"device_id": PSU})),
        ("mhs.operations.cancel", operation),
        ("x-fabric.commands.get", command_ref()),
    ] {
        operator.ok(method, params).await;
        assert_eq!(server.lab.take_asked().len(), 1, "{method}");
    }
}

#[tokio::test]
async fn an_unreachable_bench_is_an_error_that_names_the_command() {
    let server = Server::start().await;
    let (agent, id) = (
        server.session("agent").await,
        CommandId::generate().to_string(),
    );
    server.lab.arrange(|state| state.down.push("b1"));
    let error = agent.err(WRITE, with(write(), "command_id", &*id)).await;
    assert_eq!(
        (&error.code, &error.details["command_id"]),
        (&Code::DeviceOffline, &json!(id))
    );
    let unnamed = agent
        .err(
            "mhs.safety.reset",
            json!({"device_id": PSU, "command_id": null}),
        )
        .await;
    assert!(unnamed.details["command_id"].is_string());
}

#[tokio::test]
async fn a_read_can_choose_fields_and_a_recorded_revision() {
    let server = Server::start().await;
    let viewer = server.session("viewer").await;
    let read = json!({"device_id": PSU, "resource_id": "main", "filter": {"revision": 2}});
    let reading = viewer.ok(READ, with(read.clone(), "fields", ["on"])).await;
    assert_eq!(
        (&reading["state"], &reading["revision"]),
        (&json!({"on": true}), &json!(2))
    );
    let error = viewer.err(READ, with(read, "fields", ["of"])).await;
    assert!(error.code == Code::FieldUnknown && error.message.contains("level, on"));
}

#[tokio::test]
async fn an_operation_is_asked_for_only_at_the_bench_that_made_it() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    let made_by = |bench| json!({"operation_id": OperationId::generate(&Name::literal(bench))});
    agent.ok("mhs.operations.get", made_by("b2")).await;
    for params in [
        made_by("b9"),
        json!({"operation_id": CommandId::generate()}),
    ] {
        assert_eq!(
            agent.err("mhs.operations.get", params).await.code,
            Code::OperationUnknown
        );
    }
    let asked = server.lab.take_asked();
    assert!(matches!(&asked[..], [(bench, BenchCall::GetOperation { .. })] if bench == "b2"));
}

#[tokio::test]
async fn lists_gather_from_the_benches_that_answer_and_name_the_others() {
    let server = Server::start().await;
    let agent = server.session("agent").await;
    for (params, devices) in [
        (json!({}), json!([METER, PSU, PUMP])),
        (json!({"state": "running"}), json!([PUMP])),
        (json!({"device_id": PSU}), json!([PSU])),
    ] {
        let listed = agent.ok("mhs.operations.list", params).await;
        assert_eq!(each(&listed["operations"], "device_id"), devices);
    }
    let list = "x-fabric.commands.list";
    let unsettled = |listed: &Value| each(&listed["commands"], "device_id");
    assert_eq!(
        unsettled(&server.user("b2-only").ok(list, json!({})).await),
        json!([PUMP])
    );
    assert_eq!(
        unsettled(&agent.ok(list, json!({"device_id": PSU})).await),
        json!([PSU])
    );
    server.lab.arrange(|state| state.down.push("b1"));
    let partial = agent.ok(list, json!({})).await;
    assert_eq!(
        (unsettled(&partial), &partial["x-fabric"]["unreachable"]),
        (json!([PUMP]), &json!(["b1"]))
    );
    assert_eq!(
        agent.err(list, json!({"device_id": PSU})).await.code,
        Code::DeviceOffline
    );
}

#[tokio::test]
async fn an_operator_settles_an_outcome_only_with_a_reason() {
    let server = Server::start().await;
    let (operator, resolve) = (server.user("operator"), "x-fabric.commands.resolve");
    assert_eq!(
        operator
            .err(resolve, with(command_ref(), "reason", " "))
            .await
            .code,
        Code::InvalidParams
    );
    operator.ok(resolve, command_ref()).await;
    let asked = server.lab.take_asked();
    assert!(matches!(
        &asked[..],
        [(_, BenchCall::Resolve { applied: true, .. })]
    ));
}
