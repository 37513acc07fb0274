//! Plans, on real processes.

mod checking;
mod experiments;
mod mishaps;
mod outputs;
mod priority;
mod steering;

use std::fs;

use fabric_facade::client::Client;
use fabric_schemas::{CommandId, MhsError, published};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Lab, Running, eventually, rpc, run};

const EXPERIMENT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../examples/experiment/plan.toml"
);
const PUMP: &str = "cap.actuation.pump.v1";
/// No test waits this long.
const AN_HOUR_MS: u64 = 3_600_000;

fn plan(on_failure: &str, steps: &[Value]) -> Value {
    json!({"version": 1, "name": "test", "revision": "1", "on_failure": on_failure, "step": steps})
}

fn dose(name: &str, bench: &str, volume: f64, flow_rate: f64) -> Value {
    let input = json!({"volume": volume, "flow_rate": flow_rate, "direction": "forward"});
    json!({"name": name, "device": format!("{bench}/pump"), "call": PUMP, "input": input})
}

fn write(name: &str, device: &str, patch: Value) -> Value {
    json!({"name": name, "device": device, "write": patch})
}

/// A step that lasts until [`Desk::open_gate`] is called with `number`. It leases nothing.
fn gate(number: u8) -> Value {
    let until =
        json!({"field": "position", "min": number, "every_ms": 20, "timeout_ms": AN_HOUR_MS});
    json!({"name": format!("gate-{number}"), "device": "b1/stage", "until": until})
}

/// Each entry of a plan's `steps`, as `name state`.
fn course(plan: &Value) -> Vec<String> {
    let entry = |step: &Value| {
        let undo = if step["undo"] == true { "undo " } else { "" };
        let [name, state] = ["name", "state"].map(|key| step[key].as_str().unwrap());
        format!("{undo}{name} {state}")
    };
    plan["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(entry)
        .collect()
}

/// The agent and the operator of a facility, who try every member.
struct Desk {
    agent: Client,
    operator: Client,
    session: Value,
}

impl Desk {
    fn at(lab: &Lab) -> Self {
        let members = lab.layout["controls"].as_array().unwrap();
        let [agent, operator] = ["agent", "operator"].map(|role| {
            let urls = members.iter().map(|it| it["url"].as_str().unwrap());
            let token = fs::read_to_string(lab.token_file(role)).unwrap();
            Client::new(urls, Some(token.trim()), None).unwrap()
        });
        Self::of(agent, operator)
    }

    fn of(agent: Client, operator: Client) -> Self {
        let mut opened = rpc(&agent, "mhs.session.open", json!({"ttl_s": 3600})).unwrap();
        Self {
            session: opened["session_id"].take(),
            agent,
            operator,
        }
    }

    fn call(&self, method: &str, mut params: Value) -> Result<Value, MhsError> {
        params["session_id"] = self.session.clone();
        let members = params.as_object_mut().unwrap();
        members.entry("deadline_ms").or_insert(60_000.into());
        rpc(&self.agent, method, params)
    }

    fn command(&self, device: &str, class: &str, input: Value) -> Value {
        let (device, id) = (format!("mhs://demo/{device}"), CommandId::generate());
        let params =
            json!({"device_id": device, "capability_id": class, "input": input, "command_id": id});
        eventually(|| self.call("mhs.command", params.clone()))
    }

    fn open_gate(&self, number: u8) {
        let to = json!({"position": number});
        let moved = self.command("b1/stage", "x-cap.labfabric.move.v1", to);
        assert_eq!(moved["status"], "completed", "{moved}");
    }

    fn read(&self, device: &str, resource: &str) -> Value {
        let params = json!({"device_id": format!("mhs://demo/{device}"), "resource_id": resource});
        eventually(|| self.call("mhs.resource.read", params.clone()))["state"].take()
    }

    fn until_pumping(&self, device: &str) {
        let is_running = |state: Value| (state["running"] == true).then_some(()).ok_or(state);
        eventually(|| is_running(self.read(device, "pump")));
    }

    #[track_caller]
    fn submit(&self, plan: Value, priority: u8) -> Value {
        let id = json!(CommandId::generate());
        let params =
            json!({"plan": plan, "priority": priority, "command_id": id, "deadline_ms": 1});
        let receipt = self.call("mhs.composition.run", params).unwrap();
        assert_eq!(published::validate("receipt", &receipt), Ok(()));
        id
    }

    fn steer(&self, by: &Client, verb: &str, id: &Value) -> Result<Value, MhsError> {
        rpc(
            by,
            &format!("x-fabric.plans.{verb}"),
            json!({"plan_id": id}),
        )
    }

    #[track_caller]
    fn until(&self, id: &Value, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(|| {
            let plan = self
                .steer(&self.operator, "get", id)
                .map_err(|it| json!(it))?;
            assert!(holds(&plan) || plan["ended_at"].is_null(), "{plan:#}");
            if holds(&plan) { Ok(plan) } else { Err(plan) }
        })
    }

    #[track_caller]
    fn until_state(&self, id: &Value, state: &str) -> Value {
        self.until(id, |plan| plan["state"] == state)
    }

    #[track_caller]
    fn until_step(&self, id: &Value, entry: &str) -> Value {
        self.until(id, |plan| course(plan).iter().any(|it| it == entry))
    }

    /// Answers the question with this number, once it is asked.
    #[track_caller]
    fn decide(&self, id: &Value, question: u8, decision: &str) -> Result<Value, MhsError> {
        self.until(id, |plan| plan["question"]["number"] == question);
        let params =
            json!({"plan_id": id, "question": question, "decision": decision, "reason": "seen"});
        rpc(&self.operator, "x-fabric.plans.decide", params)
    }
}

#[test]
fn the_example_experiment_runs_on_three_benches_and_outlives_its_caller() {
    let lab = Lab::start(&["--controls", "1", "--benches", "3"]);
    let (desk, id) = (Desk::at(&lab), CommandId::generate().to_string());
    let typed = ["plan", "run", EXPERIMENT, "volume=30", "--command-id", &id];
    let mut caller = Running::start(&mut lab.command("agent", &typed));
    let asks = |caller: &Running| caller.stderr().find("approvals approve").ok_or("not yet");
    caller.until(asks);
    caller.signal(Signal::SIGINT);
    caller.finish().assert_failed(130, "the plan goes on");

    // Only switching the laser on needs an approval.
    let id = json!(id);
    let asked = desk.until(&id, |plan| plan["approval_id"].is_string())["approval_id"].take();
    assert_eq!(desk.read("b1/laser", "source")["power"], 0.0);
    let approve = ["approvals", "approve", asked.as_str().unwrap()];
    run(&mut lab.command("operator", &approve)).success();
    // The same call again only follows it.
    let shown = run(&mut lab.command("agent", &typed)).success();
    assert!(
        shown.starts_with("completed: dose-and-illuminate 1.0"),
        "{shown}"
    );

    let plan = desk.until_state(&id, "completed");
    assert_eq!(plan["steps"][3]["output"]["dispensed_volume"], 30.0);
    assert_eq!(desk.read("b3/pump", "pump")["doses"], 1);
    let measured = &plan["steps"][6]["output"]["temperature"];
    assert!((20.0..22.0).contains(&measured.as_f64().unwrap()));
    assert_eq!(
        desk.read("b1/register", "main")["value"].as_f64(),
        measured.as_f64()
    );
    assert_eq!(desk.read("b2/psu", "output")["enabled"], false);
    let leases = rpc(&desk.operator, "x-fabric.leases.list", json!({})).unwrap();
    assert_eq!(leases["leases"], json!([]));

    let record = rpc(&desk.operator, "mhs.evidence.export", json!({})).unwrap();
    let receipts = record["receipts"].as_array().unwrap();
    let find = |key: &str, value: &Value| receipts.iter().find(|it| it[key] == *value).unwrap();
    let parent = &find("command_id", &id)["output"];
    assert_eq!(parent["composition_digest"], plan["composition_digest"]);
    let children = parent["child_receipts"].as_array().unwrap().iter();
    let children: Vec<_> = children
        .map(|it| find("receipt_id", &it["receipt_id"]))
        .collect();
    assert_eq!(children.len(), 8);
    assert!(
        children
            .iter()
            .all(|it| it["x-vendor"]["fabric"]["labels"]["plan"] == id)
    );
    assert_eq!(children[3]["approvals"][0]["principal"], "operator:local");
    let verified = rpc(
        &desk.operator,
        "mhs.evidence.verify",
        json!({"bundle": record}),
    )
    .unwrap();
    assert_eq!(verified["valid"], true, "{verified}");
}

#[test]
fn a_plan_outlives_two_leaders_and_repeats_no_step() {
    let mut lab = Lab::start(&["--controls", "3", "--benches", "2"]);
    let desk = Desk::at(&lab);
    let steps = [
        dose("first", "b1", 10.0, 1000.0),
        dose("slow", "b2", 400.0, 100.0),
        gate(1),
        dose("last", "b1", 10.0, 1000.0),
    ];
    let id = desk.submit(plan("halt", &steps), 0);
    let leader = |other_than: &str| {
        eventually(|| {
            let status = rpc(&desk.operator, "x-fabric.status", json!({})).unwrap_or_default();
            let name = status["leader"].as_str().filter(|name| *name != other_than);
            name.map(str::to_owned).ok_or(status.clone())
        })
    };
    let first = leader("");
    eventually(|| {
        (desk.read("b2/pump", "pump")["doses"] == 1)
            .then_some(())
            .ok_or("no dose")
    });
    lab.kill(&first);
    let second = leader(&first);
    desk.until_step(&id, "gate-1 running");
    let _restarted = lab.restart(&first);
    lab.kill(&second);
    desk.open_gate(1);

    let ended = desk.until_state(&id, "completed");
    assert_eq!(course(&ended).len(), steps.len());
    assert_eq!(ended["steps"][1]["output"]["dispensed_volume"], 400.0);
    let doses = ["b1/pump", "b2/pump"].map(|pump| desk.read(pump, "pump")["doses"].take());
    assert_eq!(doses, [2, 1]);
}
