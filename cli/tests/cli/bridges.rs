//! `labfabric stdio` and `labfabric mcp` as child processes. `interop-tests/mcp` has real hosts.

use std::io::{PipeWriter, Write, pipe};

use fabric_schemas::CommandId;
use serde_json::{Value, json};

use crate::harness::{Lab, Running, eventually, free_ports, labfabric, rpc, run};

const PSU: &str = "mhs://demo/b1/psu";
const PUMP: &str = "mhs://demo/b1/pump";

pub struct Child {
    pub process: Running,
    pub stdin: PipeWriter,
}

impl Child {
    pub fn start(lab: &Lab, command: &str) -> Self {
        let (reader, stdin) = pipe().unwrap();
        let process = Running::start(lab.command("agent", &[command]).stdin(reader));
        Self { process, stdin }
    }

    pub fn send(&mut self, id: &str, method: &str, params: Value) {
        let request = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        writeln!(self.stdin, "{request}").unwrap();
    }

    pub fn until(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        self.process.until(|process| {
            let said = process.stdout();
            let lines = said
                .split_inclusive('\n')
                .filter(|line| line.ends_with('\n'));
            let mut messages = lines.map(|line| serde_json::from_str(line).unwrap());
            messages.find(&is_wanted).ok_or(said.clone())
        })
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, method, params);
        let mut answer = self.until(|message| message["id"] == method);
        assert!(answer["result"].is_object(), "{answer}");
        answer["result"].take()
    }
}

fn slow_dose() -> Value {
    json!({"volume": 500, "flow_rate": 1, "direction": "forward"})
}

fn await_status(lab: &Lab, command_id: CommandId, status: &str) {
    let (operator, which) = (
        lab.client("operator", "c1"),
        json!({"device_id": PUMP, "command_id": command_id}),
    );
    eventually(
        || match rpc(&operator, "x-fabric.commands.get", which.clone()) {
            Ok(receipt) if receipt["status"] == status => Ok(()),
            other => Err(other),
        },
    );
}

#[test]
fn stdio_carries_events_and_its_end_takes_its_work_to_the_safe_state() {
    let lab = Lab::start(Lab::SMALL);
    let mut child = Child::start(&lab, "stdio");
    let session =
        child.call("mhs.session.open", json!({"device_ids": [PUMP]}))["session_id"].take();
    let subscribe = json!({"session_id": session, "streams": ["progress"], "deadline_ms": 60_000});
    let subscription = child.call("mhs.subscribe", subscribe)["subscription_id"].take();
    let command_id = CommandId::generate();
    let dose = json!({
        "session_id": session, "capability_id": "cap.actuation.pump.v1", "input": slow_dose(),
        "command_id": command_id, "deadline_ms": 600_000,
    });
    child.send("dose", "mhs.command", dose);
    let event = child.until(|message| message["method"] == "mhs.event");
    assert_eq!(event["params"]["subscription_id"], subscription);

    drop(child.stdin);
    child.process.finish().success();
    await_status(&lab, command_id, "cancelled");
}

#[test]
fn the_end_of_stdio_leaves_on_only_what_a_closed_session_set() {
    let lab = Lab::start(Lab::SMALL);
    let operator = lab.client("operator", "c1");
    for (closes, state) in [(false, Value::Null), (true, json!("left_on"))] {
        let mut child = Child::start(&lab, "stdio");
        let mut opened = child.call("mhs.session.open", json!({"device_ids": [PSU]}));
        let session = opened["session_id"].take();
        let on = json!({
            "session_id": session, "resource_id": "output", "deadline_ms": 60_000,
            "patch": {"voltage": 1, "enabled": true}, "command_id": CommandId::generate(),
        });
        assert_eq!(child.call("mhs.resource.write", on)["status"], "completed");
        if closes {
            child.call("mhs.session.close", json!({"session_id": session}));
        }
        drop(child.stdin);
        child.process.finish().success();
        let which = json!({"device_id": PSU, "deadline_ms": 60_000});
        eventually(
            || match rpc(&operator, "mhs.safety.status", which.clone()) {
                Ok(status) if status["output"]["state"] == state => Ok(()),
                other => Err(other),
            },
        );
    }
}

#[test]
fn mcp_takes_its_work_to_the_safe_state_when_its_host_leaves_or_ends_it() {
    let lab = Lab::start(Lab::SMALL);
    // The volumes differ, or the second dose would be the repeat of the first, unanswered one.
    for (hangs_up, volume) in [(true, 500), (false, 400)] {
        let mut child = Child::start(&lab, "mcp");
        let host = json!({"name": "a test", "version": "1"});
        let offer =
            json!({"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": host});
        let server = child.call("initialize", offer);
        assert_eq!(server["protocolVersion"], "2024-11-05");
        assert_eq!(server["serverInfo"]["name"], "mhs-mcp:mhs://demo");
        let (command_id, mut arguments) = (CommandId::generate(), slow_dose());
        arguments["command_id"] = json!(command_id);
        arguments["volume"] = volume.into();
        arguments["deadline_ms"] = 600_000.into();
        let dose = json!({"name": "mhs__b1_pump__actuation_pump", "arguments": arguments});
        child.send("dose", "tools/call", dose);
        await_status(&lab, command_id, "running");
        if hangs_up {
            drop(child.stdin);
            child.process.finish().success();
        } else {
            child.process.terminate().success();
        }
        await_status(&lab, command_id, "cancelled");
    }
}

#[test]
fn mcp_says_on_stderr_why_it_cannot_start() {
    let nowhere = format!("http://127.0.0.1:{}", free_ports(1));
    let unreached = run(&mut labfabric(&["mcp", "--json", "-e", &nowhere]));
    unreached.assert_failed(3, "no endpoint answered");
    assert_eq!(unreached.stdout, "");
    run(&mut labfabric(&["mcp", "-e", &nowhere, "--wait-ms", "0"])).assert_failed(2, "wait_ms");
}
