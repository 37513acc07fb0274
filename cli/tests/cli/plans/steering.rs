//! The queue, pausing, cancelling, and calls that are repeated.

use fabric_schemas::{Code, CommandId};
use serde_json::{Value, json};

use super::{Desk, course, dose, gate, plan, write};
use crate::harness::{Lab, rpc, run};

fn label(text: &str) -> Value {
    write(text, "b1/register", json!({"label": text}))
}

#[test]
fn plans_queue_by_priority_and_pause_between_steps_with_their_lease() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let cap = json!({"principal": "agent:demo", "max_priority": 9});
    rpc(&desk.operator, "x-fabric.limits.set", cap).unwrap();
    let holder = desk.submit(plan("halt", &[gate(1), label("holder")]), 0);
    desk.until_step(&holder, "gate-1 running");
    let [low, high, later] = [("low", 1), ("high", 9), ("later", 1)]
        .map(|(name, priority)| desk.submit(plan("halt", &[label(name)]), priority));
    let elsewhere = desk.submit(plan("halt", &[dose("d", "b1", 1.0, 1000.0)]), 0);
    desk.until_state(&elsewhere, "completed");

    let pause = [
        "plan",
        "pause",
        holder.as_str().unwrap(),
        "--reason",
        "lunch",
    ];
    run(&mut lab.command("operator", &pause)).success();
    desk.open_gate(1);
    let paused = desk.until_state(&holder, "paused");
    assert_eq!(course(&paused), ["gate-1 completed", "holder pending"]);
    let intruder = desk.command(
        "b1/register",
        "cap.device.configure.v1",
        json!({"value": 1}),
    );
    assert_eq!(intruder["error"]["mhs_code"], "MHS.CONFLICT.LEASE_CONFLICT");
    let listed = run(&mut lab.command("agent", &["plan", "list"])).success();
    assert_eq!(listed.matches("queued").count(), 3, "{listed}");

    let refusal = desk.steer(&desk.agent, "resume", &holder).unwrap_err();
    assert!(refusal.code == Code::Forbidden && refusal.message.contains("lunch"));
    desk.steer(&desk.operator, "resume", &holder).unwrap();
    let began = [&holder, &high, &low, &later].map(|id| {
        let ended = desk.until_state(id, "completed");
        ended["started_at"].as_str().unwrap().to_owned()
    });
    assert!(began.is_sorted(), "{began:?}");
    assert_eq!(desk.read("b1/register", "main")["label"], "later");
}

#[test]
fn a_cancel_stops_the_running_step_and_a_repeated_run_starts_nothing() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let document = plan(
        "compensate",
        &[dose("long", "b1", 1000.0, 1.0), label("never")],
    );
    let call = json!({"plan": document, "command_id": CommandId::generate(), "deadline_ms": 1});
    let run = |call: &Value| desk.call("mhs.composition.run", call.clone());
    let begun = run(&call).unwrap();
    desk.until_pumping("b1/pump");

    let operation = json!({"operation_id": begun["operation_id"]});
    let running = desk.call("mhs.operations.get", operation.clone()).unwrap();
    assert_eq!(running["progress"]["message"], "running: long");
    let mut cancelled = desk.call("mhs.operations.cancel", operation).unwrap();
    assert_eq!(cancelled["status"], "cancelled");
    assert_eq!(cancelled["cancellation"]["safe_state_achieved"], true);
    assert_eq!(
        desk.read("b1/pump", "pump"),
        json!({"doses": 1, "running": false})
    );
    let shown = desk.until_state(&call["command_id"], "cancelled");
    assert_eq!(course(&shown), ["long cancelled", "never pending"]);

    // So many later plans that the cluster forgets this one, and only the record knows it.
    let brief = plan("halt", &[json!({"name": "wait", "delay_ms": 1})]);
    let first = run(&json!({"plan": brief, "command_id": CommandId::generate()})).unwrap();
    for _ in 1..64 {
        let digest = &first["output"]["composition_digest"];
        let by_digest = json!({"composition_ref": digest, "command_id": CommandId::generate()});
        assert_eq!(run(&by_digest).unwrap()["status"], "completed");
    }
    let forgotten = desk.steer(&desk.agent, "get", &call["command_id"]);
    assert!(forgotten.unwrap_err().has_reason("plan_unknown"));
    cancelled["replayed"] = true.into();
    assert_eq!(run(&call).unwrap(), cancelled);
    let other = run(&json!({"plan": brief, "command_id": call["command_id"]}));
    assert_eq!(other.unwrap_err().code, Code::CommandIdReuse);
    let listed = rpc(&desk.agent, "x-fabric.plans.list", json!({})).unwrap();
    assert_eq!(listed["plans"].as_array().unwrap().len(), 64);
}

#[test]
fn a_plans_lease_keeps_its_own_principal_out() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let id = desk.submit(plan("halt", &[label("first"), gate(1), label("last")]), 0);
    desk.until_step(&id, "gate-1 running");
    let held = rpc(&desk.agent, "x-fabric.leases.list", json!({})).unwrap()["leases"][0].take();
    for session in [&desk.session, &held["session_id"]] {
        let mut params = json!({"session_id": session, "lease": held["lease"]});
        for method in ["x-fabric.leases.renew", "x-fabric.leases.release"] {
            let refusal = rpc(&desk.agent, method, params.clone()).unwrap_err();
            assert!(refusal.has_reason("held_by_plan"), "{refusal}");
        }
        params["device_id"] = "mhs://demo/b1/register".into();
        params["capability_id"] = "cap.device.configure.v1".into();
        params["input"] = json!({"label": "intruder"});
        params["command_id"] = json!(CommandId::generate());
        params["deadline_ms"] = 60_000.into();
        let receipt = rpc(&desk.agent, "mhs.command", params).unwrap();
        assert_eq!(receipt["error"]["details"]["reason"], "leased", "{receipt}");
    }
    assert_eq!(desk.read("b1/register", "main")["label"], "first");
    desk.open_gate(1);
    desk.until_state(&id, "completed");
}
