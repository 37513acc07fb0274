//! Steps that fail, outcomes that nobody knows, and what ends a plan from outside.

use fabric_facade::client::Client;
use fabric_schemas::{CommandId, published};
use serde_json::{Value, json};

use super::{AN_HOUR_MS, Desk, course, dose, gate, plan, write};
use crate::harness::{Lab, rpc, run};

fn undoable(name: &str, device: &str, field: &str, on: Value, off: Value) -> Value {
    let mut step = write(name, device, json!({field: on}));
    step["undo"] = json!({"write": {field: off}});
    step
}

fn supply_on() -> Value {
    undoable("on", "b1/psu", "enabled", json!(true), json!(false))
}

#[test]
fn a_failed_step_halts_compensates_or_asks_as_the_plan_declares() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let steps = [
        supply_on(),
        undoable("mark", "b1/register", "value", json!(7), json!(-7)),
        undoable("surge", "b1/psu", "voltage", json!(48), json!(0)),
        write("after", "b1/register", json!({"label": "went on"})),
    ];
    let failed = ["on completed", "mark completed", "surge rejected"];
    let is_on = || desk.read("b1/psu", "output")["enabled"].take();

    let call = json!({"plan": plan("halt", &steps), "command_id": CommandId::generate()});
    let halted = desk.call("mhs.composition.run", call).unwrap();
    assert_eq!(published::validate("receipt", &halted), Ok(()));
    assert_eq!(halted["status"], "failed");
    assert_eq!(halted["error"]["details"]["step"], "surge");
    let child = &halted["output"]["failed_receipt"];
    assert_eq!(child["error"]["mhs_code"], "MHS.SAFETY.ENVELOPE_VIOLATION");
    assert_eq!(is_on(), false);

    let undone = desk.until_state(&desk.submit(plan("compensate", &steps), 0), "failed");
    let undos = ["undo mark completed", "undo on completed", "after pending"];
    assert_eq!(course(&undone), [failed, undos].concat());
    assert_eq!(is_on(), false);
    assert_eq!(
        desk.read("b1/register", "main")["value"].as_f64(),
        Some(-7.0)
    );

    let id = desk.submit(plan("ask", &steps), 0);
    desk.decide(&id, 1, "retry").unwrap();
    desk.until(&id, |plan| plan["question"]["number"] == 2);
    let decide = |more: &[&str]| {
        let typed = [
            "plan",
            "decide",
            id.as_str().unwrap(),
            "continue",
            "--reason",
            "no need",
        ];
        run(lab.command("operator", &typed).args(more))
    };
    decide(&["--question", "1"]).assert_failed(1, "question 1 is not open");
    decide(&[]).success();
    let skipped = desk.until_state(&id, "failed");
    assert_eq!(course(&skipped)[3..], ["surge rejected", "after completed"]);

    let mut never = gate(9);
    never["until"]["timeout_ms"] = 50.into();
    let timed_out = desk.until_state(&desk.submit(plan("halt", &[never]), 0), "failed");
    let message = timed_out["error"]["message"].as_str().unwrap();
    assert!(
        message.contains("until position is at least 9, and it reads 0"),
        "{message}"
    );
}

#[test]
fn a_person_decides_every_unknown_outcome() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let doses = || desk.read("b1/pump", "pump")["doses"].take();
    let suffer = |fault: &str| {
        let fault = json!({"fault": fault, "enabled": true});
        let armed = desk.command("b1/pump", "x-cap.mhs-test.fault_inject.v1", fault);
        assert_eq!(armed["status"], "completed");
        let steps = [dose("a", "b1", 1.0, 1000.0), dose("b", "b1", 2.0, 1000.0)];
        let id = desk.submit(plan("compensate", &steps), 0);
        let asking = desk.until_state(&id, "awaiting_decision");
        let asked = ["number", "step", "kind"].map(|name| &asking["question"][name]);
        assert_eq!(json!(asked), json!([1, "a", "unknown"]));
        id
    };

    let id = suffer("lost_receipt");
    desk.decide(&id, 1, "continue").unwrap();
    let ended = desk.until_state(&id, "completed");
    assert_eq!(course(&ended), ["a completed", "b completed"]);
    assert_eq!(doses(), 2);

    let id = suffer("lost_command");
    desk.decide(&id, 1, "retry").unwrap();
    let ended = desk.until_state(&id, "completed");
    assert_eq!(course(&ended), ["a failed", "a completed", "b completed"]);
    assert_eq!(doses(), 4);

    // Once somebody has found that it did nothing, `continue` cannot attest that it did.
    let id = suffer("lost_command");
    let question = desk.until_state(&id, "awaiting_decision")["question"].take();
    let mut finding = json!({"device_id": "mhs://demo/b1/pump", "applied": false, "reason": "dry"});
    finding["command_id"] = question["command_id"].clone();
    rpc(&desk.operator, "x-fabric.commands.resolve", finding).unwrap();
    let refusal = desk.decide(&id, 1, "continue").unwrap_err();
    assert!(refusal.has_reason("step_not_completed"), "{refusal}");
    let shown =
        run(&mut lab.command("operator", &["plan", "show", id.as_str().unwrap()])).success();
    assert!(shown.contains("did not take effect: dry"), "{shown}");
    assert!(
        shown.contains("volume=1") && !shown.contains("attest"),
        "{shown}"
    );
    desk.decide(&id, 1, "skip").unwrap();
    let ended = desk.until_state(&id, "failed");
    assert_eq!(course(&ended), ["a failed", "b completed"]);

    let id = suffer("lost_receipt");
    desk.decide(&id, 1, "halt").unwrap();
    let ended = desk.until_state(&id, "unknown");
    assert_eq!(course(&ended), ["a unknown", "b pending"]);
    assert_eq!(doses(), 6);
}

#[test]
fn what_takes_a_plans_authority_away_ends_it_with_no_undo() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let operator = |method: &str, params| rpc(&desk.operator, method, params).unwrap();
    let principal = json!({"principal": {"id": "agent:demo", "kind": "agent"}});
    let token = operator("x-fabric.tokens.create", principal);
    let second = Client::new([lab.url("c1")], token["token"].as_str(), None).unwrap();
    let second = Desk::of(second, desk.operator.clone());
    let psu = json!({"device_id": "mhs://demo/b1/psu"});

    let expect_halt = |by: &Desk, reason: &str, cause: &dyn Fn()| {
        let wait = json!({"name": "wait", "delay_ms": AN_HOUR_MS});
        let id = by.submit(plan("compensate", &[supply_on(), wait]), 0);
        desk.until_step(&id, "wait running");
        cause();
        let ended = desk.until_state(&id, "failed");
        assert_eq!(ended["error"]["details"]["reason"], reason);
        assert_eq!(course(&ended), ["on completed", "wait cancelled"]);
    };
    expect_halt(&desk, "stopped_during_plan", &|| {
        operator("mhs.safety.estop", psu.clone());
        let reset = desk.call("mhs.safety.reset", psu.clone()).unwrap();
        assert_eq!(reset["status"], "completed");
    });
    expect_halt(&desk, "lease_ended", &|| {
        let lease = operator("x-fabric.leases.list", json!({}))["leases"][0]["lease"].take();
        operator(
            "x-fabric.leases.break",
            json!({"lease": lease, "reason": "mine"}),
        );
    });
    expect_halt(&second, "token_ended", &|| {
        operator(
            "x-fabric.tokens.revoke",
            json!({"token_id": token["token_id"]}),
        );
    });
}

#[test]
fn each_step_meets_the_grants_and_approvals_of_its_moment() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let operator = |method: &str, params| rpc(&desk.operator, method, params).unwrap();
    let id = desk.submit(plan("halt", &[gate(1), dose("d", "b1", 1.0, 1000.0)]), 0);
    desk.until_step(&id, "gate-1 running");
    let deny = json!({
        "id": "no-doses", "principal": "agent:demo", "device": "b1/pump",
        "capability": "*", "ops": ["invoke"], "effect": "deny",
    });
    operator("x-fabric.grants.add", deny);
    desk.open_gate(1);
    let refused = desk.until_state(&id, "failed");
    assert_eq!(
        refused["error"]["mhs_code"],
        "MHS.SESSION.CAPABILITY_NOT_GRANTED"
    );
    assert_eq!(desk.read("b1/pump", "pump")["doses"], 0);

    // Nobody can see its value beforehand, so it asks when its turn comes.
    let light = json!({
        "name": "light", "device": "b1/laser",
        "call": "cap.optics.set_power.v1", "input": {"power": "${on.applied.enabled ? 5 : 0}"},
    });
    let id = desk.submit(plan("compensate", &[supply_on(), light]), 0);
    let asked = desk.until_state(&id, "awaiting_approval")["approval_id"].take();
    let denial = json!({"approval_id": asked, "approve": false, "reason": "no goggles"});
    operator("x-fabric.approvals.decide", denial);
    let denied = desk.until_state(&id, "failed");
    assert!(
        denied["error"]["message"]
            .to_string()
            .contains("no goggles")
    );
    assert_eq!(
        course(&denied),
        ["on completed", "light rejected", "undo on completed"]
    );
}

#[test]
fn a_step_that_failed_at_its_instrument_is_undone_too() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let fail_with = |undo: Value| {
        let fault = json!({"fault": "stuck", "enabled": true});
        let armed = desk.command("b1/psu", "x-cap.mhs-test.fault_inject.v1", fault);
        assert_eq!(armed["status"], "completed");
        let mut on = write("on", "b1/psu", json!({"voltage": 1.5, "enabled": true}));
        on["undo"] = json!({"write": undo});
        let mark = undoable("mark", "b1/register", "value", json!(7), json!(-7));
        desk.submit(plan("compensate", &[mark, on]), 0)
    };
    let ended = desk.until_state(&fail_with(json!({"enabled": false})), "failed");
    let undos = ["undo on completed", "undo mark completed"];
    assert_eq!(
        course(&ended),
        [["mark completed", "on failed"], undos].concat()
    );
    assert_eq!(desk.read("b1/psu", "output")["enabled"], false);

    // A step that failed has no output for its undo to use.
    let id = fail_with(json!({"voltage": "${on.applied.voltage}"}));
    desk.decide(&id, 1, "continue").unwrap();
    let ended = desk.until_state(&id, "failed");
    assert_eq!(
        course(&ended)[2..],
        ["undo on rejected", "undo mark completed"]
    );
}

#[test]
fn a_person_agrees_before_a_part_of_a_dose_is_undone_by_a_whole_one() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let mut step = dose("dose", "b1", 1000.0, 1.0);
    let back = json!({"volume": 1, "flow_rate": 1000, "direction": "reverse"});
    step["undo"] = json!({"call": super::PUMP, "input": back});
    let id = desk.submit(plan("compensate", &[step]), 0);
    desk.until_pumping("b1/pump");
    let running = desk.until_step(&id, "dose running");
    let which =
        json!({"device_id": "mhs://demo/b1/pump", "command_id": running["steps"][0]["command_id"]});
    let receipt = rpc(&desk.agent, "x-fabric.commands.get", which).unwrap();
    let operation = json!({"operation_id": receipt["operation_id"]});
    desk.call("mhs.operations.cancel", operation).unwrap();
    desk.decide(&id, 1, "compensate").unwrap();

    let asking = desk.until(&id, |plan| plan["question"]["number"] == 2);
    assert_eq!(
        asking["steps"][1]["error"]["details"]["reason"],
        "step_incomplete"
    );
    assert_eq!(desk.read("b1/pump", "pump")["doses"], 1);
    desk.decide(&id, 2, "retry").unwrap();
    let ended = desk.until_state(&id, "failed");
    assert_eq!(
        course(&ended),
        [
            "dose cancelled",
            "undo dose rejected",
            "undo dose completed"
        ]
    );
}
