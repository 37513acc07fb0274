//! What needs a facility of a special shape. `interop-tests/mcp` has real hosts and instruments.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use fabric_proto::bench::{BenchCall, Command};
use fabric_schemas::{CommandId, Digest, Timestamp};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::lab::{ALL, DOSE, HALT, PSU, PUMP, binding, device};
use super::server::{Server, User, body, refusal, request};

const MOTION_STOP: &str = "cap.motion.stop.v1";

struct Host {
    user: User,
    path: String,
}

impl Host {
    fn of(server: &Server, token: &'static str, query: &str) -> Self {
        let (user, path) = (server.user(token), format!("/mcp{query}"));
        Self { user, path }
    }

    fn post(&self, message: Value) -> RequestBuilder {
        (self.user.http(Method::POST, &self.path))
            .header("accept", "application/json, text/event-stream")
            .header("content-type", "application/json")
            .header("mcp-protocol-version", "2025-11-25")
            .body(message.to_string())
    }

    async fn ask(&self, method: &str, params: Value) -> Value {
        let mut answer = body(self.post(request(method, params)).send().await.unwrap()).await;
        assert!(answer["result"].is_object(), "{answer}");
        answer["result"].take()
    }

    async fn list(&self, what: &str) -> Vec<Value> {
        let (mut all, mut params) = (Vec::new(), json!({}));
        loop {
            let page = self.ask(&format!("{what}/list"), params).await;
            all.extend(page[what].as_array().unwrap().clone());
            match page.get("nextCursor") {
                Some(cursor) => params = json!({"cursor": cursor}),
                None => return all,
            }
        }
    }

    /// The names of the tools that stand for a capability.
    async fn capabilities(&self) -> Vec<String> {
        let tools = self.list("tools").await;
        let own = tools.iter().filter(|tool| tool.get("_meta").is_some());
        own.map(|tool| tool["name"].as_str().unwrap().to_owned())
            .collect()
    }

    async fn call(&self, tool: &str, arguments: Value) -> Value {
        let params = json!({"name": tool, "arguments": arguments});
        self.ask("tools/call", params).await["structuredContent"].take()
    }

    async fn error(&self, tool: &str, arguments: Value) -> Value {
        self.call(tool, arguments).await["mhs_error"]["mhs_code"].take()
    }
}

fn add(server: &Server, path: &str, bindings: Vec<Value>) {
    let (id, manifest) = device(
        &format!("mhs://demo/{path}"),
        "simulated",
        "R1",
        bindings.into(),
    );
    server
        .lab
        .arrange(|state| drop(state.devices.insert(id, manifest)));
}

fn commands(server: &Server) -> Vec<Command> {
    let command = |(_, call)| match call {
        BenchCall::Command(command) => Some(*command),
        _ => None,
    };
    server
        .lab
        .take_asked()
        .into_iter()
        .filter_map(command)
        .collect()
}

#[tokio::test]
async fn names_fit_every_host_and_each_leads_to_its_own_binding() {
    let server = Server::start().await;
    let long = "a-bench-whose-name-takes-up-all-of-the-room";
    let classes = ["first", "second"].map(|it| format!("x-cap.acme.a_long_family.of-{it}.v1"));
    for path in [&format!("{long}/one"), &format!("{long}/two"), "b3/x"] {
        add(
            &server,
            path,
            classes
                .iter()
                .map(|it| binding(it, "main", "invoke"))
                .collect(),
        );
    }
    let host = Host::of(&server, "agent", "?max_tools=100");
    let mut tools = host.list("tools").await;
    tools.retain(|tool| tool.get("_meta").is_some());
    assert_eq!(tools.len(), 11);
    for tool in &tools {
        let name = tool["name"].as_str().unwrap();
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        assert!(name.len() <= 63 && name.bytes().all(is_plain), "{name}");
        assert_eq!(host.call(name, json!({})).await["mhs_error"], Value::Null);
        let ([sent], meant) = (&commands(&server)[..], &tool["_meta"]["x-mhs"]) else {
            panic!("not one command");
        };
        assert_eq!(
            json!([sent.device_id, sent.capability_id, sent.resource]),
            json!([
                meant["device_id"],
                meant["capability_id"],
                meant["resource"]
            ])
        );
    }

    // A name does not depend on the process, or on what else the facility has.
    let before = host.capabilities().await;
    assert!(before.contains(&"mhs__b1_psu__device_configure".to_owned()));
    let restarted = Server::with(server.lab.clone(), Default::default()).await;
    add(
        &restarted,
        &format!("{long}/a"),
        vec![binding(&classes[0], "main", "invoke")],
    );
    let after = Host::of(&restarted, "agent", "?max_tools=100")
        .capabilities()
        .await;
    assert!(after.len() == 12 && before.iter().all(|name| after.contains(name)));
}

#[tokio::test]
async fn a_name_that_two_devices_come_to_stands_for_neither() {
    let server = Server::start().await;
    for path in ["b-3/pump", "b_3/pump"] {
        add(&server, path, vec![binding(DOSE, "main", "invoke")]);
    }
    let (host, name) = (
        Host::of(&server, "agent", "?devices=*"),
        "mhs__b_3_pump__actuation_pump",
    );
    assert!(!host.capabilities().await.contains(&name.to_owned()));
    assert_eq!(host.error(name, json!({})).await, "MHS.CAPABILITY.UNKNOWN");
    assert!(commands(&server).is_empty());
    host.call(
        "mhs__call",
        json!({"device_id": "b_3/pump", "capability_id": DOSE}),
    )
    .await;
    assert_eq!(commands(&server)[0].device_id, "mhs://demo/b_3/pump");
}

#[tokio::test]
async fn the_fixed_tools_reach_each_of_two_thousand_capabilities() {
    let server = Server::start().await;
    for n in 0..200 {
        let class = |k| {
            binding(
                &format!("x-cap.acme.knob{}.v1", n * 10 + k),
                "main",
                "invoke",
            )
        };
        add(
            &server,
            &format!("r{}/d{n}", n / 20),
            (0..10).map(class).collect(),
        );
    }
    let host = Host::of(&server, "agent", "");
    let fixed = host.list("tools").await.len();
    assert!(fixed >= 18 && host.capabilities().await.is_empty());
    let found = host
        .call("mhs__search", json!({"query": "turn the knob1234"}))
        .await;
    let (device, class) = (
        &found["matches"][0]["device_id"],
        &found["matches"][0]["capability_id"],
    );
    host.call(
        "mhs__call",
        json!({"device_id": device, "capability_id": class}),
    )
    .await;
    let sent = commands(&server).remove(0);
    assert_eq!(sent.device_id, "mhs://demo/r6/d123");
    assert_eq!(sent.capability_id, "x-cap.acme.knob1234.v1");

    let (mut seen, mut arguments) = (0, json!({"pattern": "r*"}));
    loop {
        let mut page = host.call("mhs__devices", arguments.clone()).await;
        let devices = page["devices"].as_array().unwrap().iter();
        seen += devices
            .map(|it| it["capabilities"].as_array().unwrap().len())
            .sum::<usize>();
        arguments["cursor"] = page["cursor"].take();
        if arguments["cursor"].is_null() {
            break;
        }
    }
    assert_eq!(seen, 2000);

    for (query, count) in [
        ("?devices=r1/*,b1/psu".to_owned(), 202),
        (format!("?devices=r1/d2*&max_tools={}", fixed + 100), 100),
        (format!("?devices=r1/d2*&max_tools={}", fixed + 99), 0),
    ] {
        let listed = Host::of(&server, "agent", &query).capabilities().await;
        assert_eq!(listed.len(), count, "{query}");
    }
    let resources = host.list("resources").await;
    let uris: BTreeSet<_> = resources.iter().map(|it| it["uri"].as_str()).collect();
    assert_eq!((resources.len(), uris.len()), (1 + 203 * 3, 1 + 203 * 3));
}

#[tokio::test]
async fn the_table_of_sessions_is_bounded_and_keeps_the_one_that_owns_an_output() {
    let server = Server::start().await;
    let class = |n| format!("x-cap.acme.knob{n}.v1");
    for bench in 0..26 {
        let own = (0..10).map(|n| binding(&class(n), "main", "invoke"));
        add(&server, &format!("r{bench}/d"), own.collect());
    }
    let host = Host::of(&server, "agent", "");
    let mut owner = None;
    for n in 0..260 {
        let call = json!({"device_id": format!("r{}/d", n / 10), "capability_id": class(n % 10)});
        assert_eq!(host.error("mhs__call", call).await, Value::Null);
        if n == 0 {
            let by = commands(&server).remove(0).by;
            let output = json!({
                "state": "owned", "since": Timestamp::now(),
                "session_id": by.session_id, "client": by.client,
            });
            server.lab.arrange(|state| state.output = output);
            owner = Some(by.session_id);
        }
    }
    let closed = |(_, call)| match call {
        BenchCall::SessionClosed { session_id, .. } => Some(session_id),
        _ => None,
    };
    let closed: Vec<_> = server
        .lab
        .take_asked()
        .into_iter()
        .filter_map(closed)
        .collect();
    assert!(closed.len() == 4 && !closed.contains(&owner.unwrap()));
}

#[tokio::test]
async fn controls_are_taken_out_of_the_input_unless_they_are_its_own_fields() {
    let server = Server::start().await;
    let mut timer = binding("x-cap.acme.timer.v1", "main", "invoke");
    timer["input_schema"] = json!({
        "type": "object", "additionalProperties": false,
        "properties": {"deadline_ms": {"type": "integer", "maximum": 5}},
    });
    add(&server, "b3/timer", vec![timer]);
    let (host, tool) = (Host::of(&server, "agent", ""), "mhs__b3_timer__acme_timer");
    host.call(
        tool,
        json!({"deadline_ms": 9, "command_id": "again", "expected_revision": 4}),
    )
    .await;
    let by_meta = json!({"name": tool, "_meta": {"retryToken": "again"}});
    host.ask("tools/call", by_meta).await;
    host.call(tool, json!({"permit_id": null})).await;
    let sent = commands(&server);
    assert_eq!(
        (&sent[0].input, sent[0].expected_revision),
        (&json!({"deadline_ms": 9}), Some(4))
    );
    let Digest(hash) = Digest::of_bytes(b"again");
    let derived = CommandId::from_u128(u128::from_be_bytes(*hash.first_chunk().unwrap()));
    assert_eq!([sent[0].command_id, sent[1].command_id], [derived; 2]);
    assert_ne!(sent[2].command_id, derived);

    let foreign = server.session("agent").await.session_id;
    for (arguments, code) in [
        (
            json!({"deadline_ms": "soon"}),
            "MHS.CAPABILITY.INPUT_INVALID",
        ),
        (
            json!({"principal": "operator"}),
            "MHS.CAPABILITY.INPUT_INVALID",
        ),
        (json!({"command_id": 7}), "MHS.PROTOCOL.INVALID_PARAMS"),
        (json!({"session_id": foreign}), "MHS.SESSION.UNKNOWN"),
    ] {
        assert_eq!(host.error(tool, arguments).await, code);
    }
    assert!(commands(&server).is_empty());
}

#[tokio::test]
async fn after_a_session_has_lapsed_a_read_is_repeated_and_a_command_is_not() {
    let server = Server::start().await;
    let host = Host::of(&server, "agent", "");
    let read = json!({"device_id": PSU, "resource_id": "main"});
    let write = json!({"device_id": PSU, "patch": {"level": 1}});
    for expected in [Value::Null, "MHS.SESSION.EXPIRED".into(), Value::Null] {
        assert_eq!(host.call("mhs__read", read.clone()).await["revision"], 7);
        assert_eq!(host.error("mhs__write", write.clone()).await, expected);
        assert_eq!(commands(&server).len(), usize::from(expected.is_null()));
        let past_ttl = std::time::Duration::from_secs(3601);
        server
            .lab
            .arrange(|state| state.now = state.now.plus(past_ttl));
    }
}

#[tokio::test]
async fn a_stop_is_served_whatever_its_arguments_and_however_many_calls_wait() {
    let server = Server::start().await;
    let host = Host::of(&server, "agent", "");
    let write = json!({"device_id": PSU, "patch": {}, "deadline_ms": 600_000});
    host.call("mhs__write", write.clone()).await;
    server.lab.take_asked();
    server.lab.arrange(|state| state.stalled.push("b1"));
    let wait = |level| {
        let mut arguments = write.clone();
        arguments["patch"]["level"] = json!(level);
        let call = json!({"name": "mhs__write", "arguments": arguments});
        tokio::spawn(host.post(request("tools/call", call)).send())
    };
    let _waiting: Vec<_> = (0..64).map(wait).collect();
    server.lab.until(|state| state.asked.len() == 64).await;
    assert_eq!(
        host.error("mhs__devices", json!({})).await,
        "MHS.LIMIT.CONNECTION_LIMIT"
    );
    for (arguments, stopped) in [
        (json!({"device_id": "b2/pump", "reason": 7}), PUMP),
        (json!({"device_id": "the pump"}), ALL),
        (json!({"device": "b2/pump"}), ALL),
    ] {
        assert_eq!(
            host.call("mhs__estop", arguments).await["receipt"]["status"],
            "completed"
        );
        assert_eq!(server.lab.take_stops()[0].0, stopped);
    }

    let own_stops = [MOTION_STOP, HALT, DOSE].map(|class| binding(class, "main", "invoke"));
    add(&server, "b3/stage", own_stops.into());
    let by_call = |class| json!({"device_id": "b3/stage", "capability_id": class});
    for (tool, arguments, code) in [
        ("mhs__b3_stage__motion_stop", json!({}), Value::Null),
        ("mhs__call", by_call(HALT), Value::Null),
        ("mhs__safe", json!({"device_id": "b3/stage"}), Value::Null),
        (
            "mhs__call",
            by_call(DOSE),
            "MHS.LIMIT.CONNECTION_LIMIT".into(),
        ),
    ] {
        assert_eq!(host.error(tool, arguments).await, code);
    }
}

#[tokio::test]
async fn a_watchdog_is_fed_while_the_host_waits() {
    let server = Server::start().await;
    server.lab.arrange(|state| {
        let psu = std::sync::Arc::make_mut(state.devices.get_mut(PSU).unwrap());
        psu.description.watchdog_ms = Some(150);
    });
    let host = Host::of(&server, "agent", "");
    let write = json!({"device_id": PSU, "patch": {}, "deadline_ms": 600_000});
    host.call("mhs__write", write.clone()).await;
    server.lab.take_asked();
    server.lab.arrange(|state| state.stalled.push("b1"));
    let is_beat = |(_, it): &&(String, BenchCall)| matches!(it, BenchCall::SessionRenewed { .. });
    tokio::select! {
        answer = host.call("mhs__write", write) => panic!("{answer}"),
        () = server.lab.until(|state| state.asked.iter().filter(is_beat).count() >= 2) => {}
    }
}

#[tokio::test]
async fn an_artifact_is_a_resource_up_to_the_size_that_a_frame_holds() {
    let server = Server::start().await;
    let host = Host::of(&server, "agent", "");
    let uri = json!({"uri": format!("mhs+artifact://demo/b1/psu/{}", Digest::of_bytes(b"png"))});
    server.lab.arrange(|state| state.artifact = b"png".to_vec());
    let read = host.ask("resources/read", uri.clone()).await;
    assert_eq!(read["contents"][0]["blob"], BASE64.encode("png"));
    server
        .lab
        .arrange(|state| state.artifact = vec![0; 3 << 20]);
    let answer = body(
        host.post(request("resources/read", uri))
            .send()
            .await
            .unwrap(),
    )
    .await;
    assert_eq!(
        answer["error"]["data"]["mhs_code"],
        "MHS.LIMIT.PAYLOAD_TOO_LARGE"
    );
}

#[tokio::test]
async fn a_mistake_in_the_address_or_the_token_is_refused_by_name() {
    let server = Server::start().await;
    for (token, query, status) in [
        ("", "", 401),
        ("agent", "?device=b1/*", 400),
        ("agent", "?max_tools=many", 400),
        ("agent", "?wait_ms=0", 400),
    ] {
        let ping = Host::of(&server, token, query).post(request("ping", json!({})));
        assert_eq!(refusal(ping).await.0, status, "{query}");
    }
}

#[tokio::test]
async fn text_stands_for_one_command_id_whichever_tool_carries_it() {
    let server = Server::start().await;
    let host = Host::of(&server, "agent", "");
    let (patch, class) = (json!({"level": 1}), "cap.device.configure.v1");
    for (tool, mut arguments) in [
        ("mhs__b1_psu__device_configure", patch.clone()),
        ("mhs__write", json!({"device_id": PSU, "patch": patch})),
        (
            "mhs__call",
            json!({"device_id": PSU, "capability_id": class, "input": patch}),
        ),
        ("mhs__outcome", json!({"device_id": PSU})),
    ] {
        arguments["command_id"] = "set-1".into();
        assert_eq!(host.error(tool, arguments).await, Value::Null, "{tool}");
    }
    let ids: Vec<_> = (server.lab.take_asked().into_iter())
        .filter_map(|(_, call)| match call {
            BenchCall::Command(command) => Some(command.command_id),
            BenchCall::Reconcile(command) => Some(command.command_id),
            _ => None,
        })
        .collect();
    assert_eq!(ids, [ids[0]; 4]);
}

#[tokio::test]
async fn a_device_that_a_query_names_counts_for_more_than_its_verb() {
    let server = Server::start().await;
    add(
        &server,
        "b3/stage",
        vec![binding(MOTION_STOP, "main", "invoke")],
    );
    let host = Host::of(&server, "agent", "");
    let found = host
        .call("mhs__search", json!({"query": "stop the pump"}))
        .await;
    assert_eq!(found["matches"][0]["device_id"], PUMP);
    assert!(found["next"].as_str().unwrap().contains("mhs__estop"));
    let found = host
        .call("mhs__search", json!({"query": "stop the stage"}))
        .await;
    assert_eq!(found["matches"][0]["capability_id"], MOTION_STOP);
}

#[tokio::test]
async fn on_r3_hardware_reading_and_the_safe_state_need_nobodys_approval() {
    let server = Server::start().await;
    let bindings = json!([binding(DOSE, "main", "invoke")]);
    let (id, manifest) = device("mhs://demo/b3/reactor", "hardware", "R3", bindings);
    server
        .lab
        .arrange(|state| drop(state.devices.insert(id, manifest)));
    let host = Host::of(&server, "agent", "");
    let safe = host
        .call("mhs__safe", json!({"device_id": "b3/reactor"}))
        .await;
    assert_eq!(safe["receipt"]["status"], "completed", "{safe}");
    let read = json!({"device_id": "b3/reactor", "resource_id": "main"});
    assert_eq!(host.call("mhs__read", read).await["revision"], 7);
    let dose = json!({"device_id": "b3/reactor", "capability_id": DOSE});
    assert_eq!(
        host.error("mhs__call", dose).await,
        fabric_schemas::Code::ApprovalRequired.to_string()
    );
    assert!(commands(&server).is_empty());
}

#[tokio::test]
async fn a_stop_that_gets_no_receipt_leads_with_the_output_that_may_be_on() {
    let server = Server::start().await;
    server.lab.arrange(|state| state.down.push("b1"));
    let host = Host::of(&server, "agent", "");
    for (tool, device) in [("mhs__safe", PSU), ("mhs__estop", "b1/none")] {
        let call = json!({"name": tool, "arguments": {"device_id": device}});
        let result = host.ask("tools/call", call).await;
        let text = result["content"][0]["text"].as_str().unwrap();
        let (_code, words) = text.split_once(": ").unwrap();
        assert_eq!(result["isError"], true);
        assert!(
            words.starts_with("The safe state is NOT confirmed"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn yesterdays_id_is_an_error_with_its_age_though_nothing_is_seen_to_have_changed() {
    let server = Server::start().await;
    server.lab.add_to_record("any completed receipt will do");
    let host = Host::of(&server, "agent", "");
    let off = json!({"device_id": PSU, "patch": {"on": false}, "command_id": "off"});
    for (age_s, spoken, is_error) in [(200, "3 min", false), (86_500, "24 h", true)] {
        server.lab.arrange(|state| {
            let mut earlier = state.record[0].clone();
            earlier.accepted_at = Timestamp::from_ms(Timestamp::now().as_ms() - age_s * 1000);
            earlier.replayed = true;
            state.replay = Some(earlier);
        });
        let call = json!({"name": "mhs__write", "arguments": off});
        let result = host.ask("tools/call", call).await;
        let text = result["content"][0]["text"].as_str().unwrap();
        let lead = format!("Nothing was done now. This command_id was used {spoken} ago.");
        assert_eq!(result["isError"], is_error, "{text}");
        assert!(text.contains(&lead), "{text}");
        assert_eq!(text.starts_with(&lead), is_error, "{text}");
    }
}

#[tokio::test]
async fn a_small_lab_has_its_own_tools_until_the_list_would_pass_8000_tokens() {
    let server = Server::start().await;
    let host = Host::of(&server, "agent", "");
    let hook = binding("x-cap.mhs-test.fault_inject.v1", "main", "invoke");
    server.lab.arrange(|state| state.devices.clear());
    let mut own_tools = Vec::new();
    for n in 0..12 {
        let bindings = vec![binding(DOSE, "main", "invoke"), hook.clone()];
        add(&server, &format!("b3/d{n}"), bindings);
        let list = json!(host.list("tools").await).to_string();
        assert!(list.len() <= 4 * 8000 && !list.contains("mhs_test"));
        own_tools.push(host.capabilities().await.len());
    }
    assert!(own_tools[0] > 0 && own_tools[11] == 0, "{own_tools:?}");
}

#[tokio::test]
async fn a_long_array_is_summarised_whether_the_receipt_or_an_artifact_has_it() {
    let server = Server::start().await;
    server.lab.add_to_record("any completed receipt will do");
    let host = Host::of(&server, "agent", "");
    let output = json!({"trace": Vec::from_iter(0..1001)});
    let bytes = output.to_string().into_bytes();
    let digest = Digest::of_bytes(&bytes);
    let artifact = json!({
        "name": "output.json", "media_type": "application/json",
        "digest": digest, "size_bytes": bytes.len(),
    });
    for (output, artifacts) in [
        (output, json!([])),
        (json!({"x-fabric": {"artifact": digest}}), json!([artifact])),
    ] {
        server.lab.arrange(|state| {
            let mut receipt = state.record[0].clone();
            receipt.device_id = PUMP.parse().unwrap();
            receipt.output = Some(output);
            receipt.artifacts = serde_json::from_value(artifacts).unwrap();
            state.replay = Some(receipt);
            state.artifact.clone_from(&bytes);
        });
        let call = json!({"device_id": PUMP, "capability_id": DOSE, "resource": "main"});
        let answer = host.call("mhs__call", call).await;
        let summary = &answer["receipt"]["output"]["trace"]["summary"];
        assert_eq!(summary["mean"], 500.0, "{answer}");
    }
}
