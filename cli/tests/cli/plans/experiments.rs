//! Sweeps, branches, guards, people's steps and a plan's one approval.

use std::fs;

use fabric_facade::client::Client;
use fabric_schemas::Code;
use serde_json::{Value, json};

use super::{Desk, course, dose, gate, plan, write};
use crate::harness::{Lab, eventually, rpc, run};

fn with(mut table: Value, key: &str, value: Value) -> Value {
    table[key] = value;
    table
}

fn light(name: &str, power: Value) -> Value {
    json!({"name": name, "device": "b1/laser", "call": "cap.optics.set_power.v1", "input": {"power": power}})
}

fn range(from: f64, to: f64, points: u64) -> Value {
    json!({"name": "level", "from": from, "to": to, "points": points})
}

impl Desk {
    fn until_approval(&self, id: &Value) -> Value {
        let asked = self.until(id, |plan| plan["approval_id"].is_string())["approval_id"].take();
        let listed = rpc(&self.operator, "x-fabric.approvals.list", json!({})).unwrap();
        let mut all = listed["approvals"].as_array().unwrap().iter();
        all.find(|it| it["approval_id"] == asked).unwrap().clone()
    }

    fn answer(&self, approval: &Value, approve: bool) {
        let params = json!({"approval_id": approval["approval_id"], "approve": approve});
        rpc(&self.operator, "x-fabric.approvals.decide", params).unwrap();
    }
}

#[test]
fn one_approval_shows_each_gated_range_and_each_step_spends_its_own_permit() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let measure =
        json!({"name": "measure", "device": "b1/thermo", "call": "cap.measure.temperature.v1"});
    let follow = light("follow", json!("${measure.temperature / 10}"));
    let steps = [
        write("first", "b1/register", json!({"value": 1})),
        with(light("sweep", json!("${level}")), "for", range(1.0, 3.0, 3)),
        measure,
        with(follow, "within", json!({"power": {"min": 0, "max": 4}})),
        light("free", json!("${measure.temperature / 20}")),
        light("off", json!(0)),
    ];
    let id = desk.submit(plan("halt", &steps), 0);
    let approval = desk.until_approval(&id);
    let summary = approval["summary"].as_str().unwrap();
    for shown in [
        "up to 3 times, with power = 1 to 3 mW",
        "power = 0 to 4 mW",
        "will ask each time",
    ] {
        assert!(
            summary.contains(shown) && !summary.contains("`off`"),
            "{summary}"
        );
    }
    // Nothing acts, and nothing is leased, until then.
    assert_eq!(desk.read("b1/register", "main")["value"], 0);
    desk.command(
        "b1/register",
        "cap.device.configure.v1",
        json!({"value": 9}),
    );
    desk.answer(&approval, true);

    // Only the step whose range the operator could not see asks again.
    desk.until_step(&id, "free running");
    let again = desk.until_approval(&id);
    assert_eq!(again["device_id"], "mhs://demo/b1/laser");
    desk.answer(&again, true);
    desk.until_state(&id, "completed");
    let search = json!({"labels": {"plan": id}, "device_id": "mhs://demo/b1/laser", "statuses": ["completed"]});
    let mut permits = eventually(|| {
        let found = rpc(&desk.operator, "x-fabric.evidence.search", search.clone()).unwrap();
        let approvals = found["receipts"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| &it["approvals"][0]);
        let approved = approvals.filter(|it| it["principal"] == "operator:local");
        let permits: Vec<_> = approved.map(|it| it["permit_id"].to_string()).collect();
        Some(permits)
            .filter(|it| it.len() == 5)
            .ok_or(found.clone())
    });
    permits.sort();
    permits.dedup();
    assert_eq!(permits.len(), 5);

    // It stands for no other command in the plan's session, and ends with its approver's token.
    let other = json!({"principal": {"id": "operator:other", "kind": "operator"}});
    let token = rpc(&desk.operator, "x-fabric.tokens.create", other).unwrap();
    let other = Client::new([lab.url("c1")], token["token"].as_str(), None).unwrap();
    let id = desk.submit(plan("halt", &[gate(1), light("late", json!(2))]), 0);
    let approval = desk.until_approval(&id);
    let approve = json!({"approval_id": approval["approval_id"], "approve": true});
    rpc(&other, "x-fabric.approvals.decide", approve).unwrap();
    desk.until_step(&id, "gate-1 running");
    let early = json!({
        "session_id": approval["session_id"], "device_id": "mhs://demo/b1/laser", "deadline_ms": 60_000,
        "capability_id": "cap.optics.set_power.v1", "input": {"power": 50},
    });
    let refusal = rpc(&desk.agent, "mhs.safety.permit", early).unwrap_err();
    assert_eq!(refusal.code, Code::ApprovalRequired, "{refusal}");
    desk.answer(&desk.until_approval(&id), false);
    let revoke = json!({"token_id": token["token_id"]});
    rpc(&desk.operator, "x-fabric.tokens.revoke", revoke).unwrap();
    desk.open_gate(1);
    let again = desk.until_approval(&id);
    assert_eq!(again["input"]["power"], 2);
    desk.answer(&again, false);
    desk.until_state(&id, "failed");

    // The approval was for that run alone, and a plan that is denied does nothing.
    desk.command(
        "b1/register",
        "cap.device.configure.v1",
        json!({"value": 9}),
    );
    let denied = desk.submit(plan("halt", &steps), 0);
    desk.answer(&desk.until_approval(&denied), false);
    let ended = desk.until_state(&denied, "failed");
    assert_eq!(ended["error"]["details"]["reason"], "approval_denied");
    assert_eq!(desk.read("b1/register", "main")["value"], 9);
}

#[test]
fn a_cancel_or_a_guard_cuts_long_work_short_and_finally_still_runs() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let weigh = json!({"name": "weigh", "person": "Weigh vial ${1 + 1}", "enter": {"mass": "g"}});
    let document = |tag: &str| {
        let guard = json!([{"device": "b1/stage", "field": "position", "max": 1, "every_ms": 50}]);
        let steps = [
            write("on", "b1/psu", json!({"voltage": 1, "enabled": true})),
            json!({"name": "both", "parallel": ["pump", "person"], "guard": guard}),
        ];
        let note = write("note", "b1/register", json!({"value": "${weigh.mass * 2}"}));
        let routines = json!({"pump": [dose("slow", "b1", 900.0, 1.0)], "person": [weigh, note]});
        let tidy = write("tidy", "b1/register", json!({ "label": tag }));
        with(
            with(plan("halt", &steps), "routine", routines),
            "finally",
            json!([tidy]),
        )
    };
    let assert_tidied = |tag: &str| {
        assert_eq!(desk.read("b1/register", "main")["label"], tag);
        assert_eq!(desk.read("b1/pump", "pump")["running"], false);
        assert_eq!(desk.read("b1/psu", "output")["enabled"], false);
    };

    let id = desk.submit(document("cancelled"), 0);
    let waiting = desk.until_state(&id, "awaiting_person");
    assert_eq!(waiting["tasks"][0]["message"], "Weigh vial 2");
    let text = id.as_str().unwrap();
    let confirm =
        |role, words: &[&str]| run(lab.command(role, &["plan", "confirm", text]).args(words));
    confirm("agent", &["mass=2.5"]).assert_failed(4, "operator");
    confirm("operator", &[]).assert_failed(1, "`mass` in g");
    confirm("operator", &["mass=2.5"]).success();
    desk.until_step(&id, "both/note completed");
    desk.until_pumping("b1/pump");
    desk.steer(&desk.agent, "cancel", &id).unwrap();
    let ended = desk.until_state(&id, "cancelled");
    assert!(
        course(&ended).contains(&"both/slow cancelled".to_owned()),
        "{ended:#}"
    );
    assert_eq!(desk.read("b1/register", "main")["value"], 5);
    assert_tidied("cancelled");

    let id = desk.submit(document("guarded"), 0);
    desk.until_pumping("b1/pump");
    desk.open_gate(2);
    let ended = desk.until_state(&id, "failed");
    assert_eq!(
        ended["error"]["details"]["reason"], "guard_broken",
        "{ended:#}"
    );
    assert_tidied("guarded");

    desk.open_gate(0);
    let id = desk.submit(document("skipped"), 0);
    desk.until_pumping("b1/pump");
    let at_once = ["plan", "cancel", id.as_str().unwrap(), "--skip-finally"];
    run(&mut lab.command("agent", &at_once)).success();
    desk.until_state(&id, "cancelled");
    assert_tidied("guarded");

    let id = desk.submit(document("stopped"), 0);
    desk.until_pumping("b1/pump");
    run(&mut lab.command("operator", &["estop", "smoke"])).success();
    let ended = desk.until(&id, |plan| plan["ended_at"].is_string());
    assert_eq!(
        ended["error"]["mhs_code"], "MHS.SAFETY.ESTOP_ENGAGED",
        "{ended:#}"
    );
    assert_tidied("guarded");
}

#[test]
fn preflight_checks_each_point_and_a_ramp_passes_where_a_jump_does_not() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let problems = |document: Value| {
        let report = desk
            .call("x-fabric.plans.preflight", json!({ "plan": document }))
            .unwrap();
        let problems = report["problems"].as_array().unwrap().iter();
        problems
            .map(|it| format!("{} {}", it["step"], it["error"]["message"]))
            .collect::<Vec<_>>()
    };
    let first = |steps: &[Value]| {
        problems(plan("halt", steps))
            .first()
            .cloned()
            .unwrap_or_default()
    };
    let sweep = |to, points| {
        with(
            write("set", "b1/psu", json!({"voltage": "${level}"})),
            "for",
            range(0.0, to, points),
        )
    };
    let ramped = |to, points| with(sweep(to, points), "ramp", json!(true));
    let measure = json!({"name": "m", "device": "b1/thermo", "call": "cap.measure.temperature.v1"});
    let wait = json!({"name": "wait", "delay_ms": "${100 - level}", "for": range(0.0, 200.0, 3)});
    let guard = json!([{"device": "b1/psu", "field": "voltage", "max": 1}]);
    for (found, expected) in [
        (first(&[ramped(20.0, 2001)]), "\"set/1202\""),
        (first(&[sweep(5.0, 2)]), "\"set/2\""),
        (first(&[wait]), "\"wait/3\" \"`delay_ms` is -100"),
        (
            first(&[with(sweep(1.5, 4), "guard", guard)]),
            "\"set/4\" \"a guard wants",
        ),
        (
            first(&[
                measure.clone(),
                write("w", "b1/register", json!({"value": "${m.stable}"})),
            ]),
            "no `stable`",
        ),
        (
            first(&[
                measure,
                write(
                    "w",
                    "b1/psu",
                    json!({"voltage": 40, "enabled": "${m.temperature > 0}"}),
                ),
            ]),
            "40",
        ),
    ] {
        assert!(found.contains(expected), "{expected}: {found}");
    }
    // A dose that the run may never come to is no problem, and one that it must give is.
    let level = json!({"name": "level", "device": "b1/pump", "read": true});
    let feed = |key, value| {
        let document = plan(
            "halt",
            &[with(json!({"name": "feed", "run": "r"}), key, value)],
        );
        problems(with(
            document,
            "routine",
            json!({"r": [dose("dose", "b1", 1000.0, 1000.0), level]}),
        ))
    };
    assert_eq!(
        feed("repeat", json!({"until": "level.doses > 3", "max": 99})),
        [""; 0]
    );
    assert_eq!(feed("times", json!(99)).len(), 3);

    let both = with(
        plan("halt", &[json!({"name": "both", "parallel": ["a", "b"]})]),
        "routine",
        json!({
            "a": [write("one", "b1/psu", json!({"voltage": 1}))],
            "b": [write("other", "b1/psu", json!({"voltage": 2}))],
        }),
    );
    let call = json!({"plan": both, "command_id": fabric_schemas::CommandId::generate()});
    assert_eq!(
        desk.call("mhs.composition.run", call).unwrap_err().code,
        Code::InvalidParams
    );

    let file = lab.scratch.path().join("ramp.json");
    fs::write(&file, plan("halt", &[ramped(3.0, 2)]).to_string()).unwrap();
    run(lab.command("agent", &["plan", "run"]).arg(&file)).success();
    assert_eq!(desk.read("b1/psu", "output")["voltage"], 3.0);
}
