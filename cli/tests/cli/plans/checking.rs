//! Finding a plan's problems before anything acts.

use std::fs;

use fabric_schemas::{Code, CommandId};
use serde_json::{Value, json};

use super::{Desk, EXPERIMENT, dose, gate, plan, write};
use crate::harness::{Lab, labfabric, rpc, run};

/// Each entry of a report's list, as its step and the text at `pointer`.
fn listed(report: &Value, list: &str, pointer: &str) -> Vec<String> {
    let entry = |it: &Value| {
        let [step, what] = [&it["step"], it.pointer(pointer).unwrap()].map(Value::as_str);
        format!("{} {}", step.unwrap_or("-"), what.unwrap())
    };
    report[list].as_array().unwrap().iter().map(entry).collect()
}

#[test]
fn preflight_lists_every_problem_across_the_steps_and_moves_nothing() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let door = json!({"state": "open"});
    desk.command("b1/laser", "x-cap.mhs-test.set_door.v1", door);
    desk.command(
        "b1/pump",
        super::PUMP,
        dose("", "b1", 1.0, 1000.0)["input"].take(),
    );
    let volts = |name, volts: f64| write(name, "b1/psu", json!({"voltage": volts}));
    let mut undone = volts("gentle", 5.0);
    undone["undo"] = json!({"write": {"voltage": -1}});
    let light = json!({
        "name": "light", "device": "b1/laser",
        "call": "set_power", "input": {"power": 500},
    });
    let mut document = plan(
        "halt",
        &[
            volts("up", 1.5),
            volts("steep", 3.0),
            json!({"name": "rest", "delay_ms": 1000}),
            undone,
            light,
            json!({"name": "fill", "run": "dosing", "times": 50}),
            write("absent", "b9/psu", json!({"voltage": 1})),
            json!({"name": "unbound", "device": "b1/psu", "call": super::PUMP}),
            write(
                "copy",
                "b1/register",
                json!({"value": "${dose.dispensed_volume}"}),
            ),
            gate(3),
        ],
    );
    document["routine"] = json!({"dosing": [dose("dose", "b1", 1000.0, 1000.0)]});
    let count = || rpc(&desk.operator, "mhs.evidence.export", json!({})).unwrap()["count"].take();
    let before = count();

    let preflight = |plan: &Value| desk.call("x-fabric.plans.preflight", json!({"plan": plan}));
    let report = preflight(&document).unwrap();
    let problems = [
        "steep MHS.SAFETY.ENVELOPE_VIOLATION",
        "gentle MHS.SAFETY.ENVELOPE_VIOLATION",
        "light MHS.SAFETY.INTERLOCK_OPEN",
        "light MHS.SAFETY.ENVELOPE_VIOLATION",
        "fill/50/dose MHS.SAFETY.CUMULATIVE_LIMIT",
        "absent MHS.DEVICE.UNKNOWN",
        "unbound MHS.CAPABILITY.NOT_BOUND",
    ];
    assert_eq!(listed(&report, "problems", "/error/mhs_code"), problems);
    assert_eq!(report["problems"][0]["error"]["details"]["kind"], "slew");
    assert_eq!(report["problems"][1]["error"]["details"]["undo"], true);
    let notes = ["light approval", "copy unchecked", "gate-3 assumed"];
    assert_eq!(listed(&report, "notes", "/kind"), notes);
    assert_eq!(report["ok"], false);
    assert!(before.is_number() && count() == before);
    let again = listed(
        &preflight(&document).unwrap(),
        "problems",
        "/error/mhs_code",
    );
    assert_eq!(again, problems, "the first one spent something");

    let call = json!({"plan": document, "command_id": CommandId::generate()});
    let refusal = desk.call("mhs.composition.run", call).unwrap_err();
    assert_eq!(refusal.code, Code::DeviceUnknown);
    assert_eq!(refusal.details["problems"].as_array().unwrap().len(), 2);

    let misspelt = json!({"name": "dose", "device": "b1/pump", "call": "pmup"});
    let report = preflight(&plan("halt", &[misspelt])).unwrap();
    assert!(listed(&report, "problems", "/error/message")[0].contains("did you mean `pump`"));

    let file = lab.scratch.path().join("steep.json");
    fs::write(
        &file,
        plan("halt", &[volts("a", 2.0), volts("b", 4.0)]).to_string(),
    )
    .unwrap();
    let refused = run(lab.command("agent", &["plan", "run"]).arg(&file));
    let says = |text| refused.stdout.contains(text);
    let is_explained = says("1 problem in 2 steps") && says("models no physics");
    assert!(refused.code == Some(1) && is_explained, "{refused:#?}");
    assert_eq!(desk.read("b1/psu", "output")["voltage"], 0.0);
}

#[test]
fn validate_recognises_a_plan_and_points_at_its_mistake() {
    let said = run(&mut labfabric(&["validate", EXPERIMENT])).success();
    assert!(said.ends_with("a valid plan\n"), "{said}");

    let folder = tempfile::TempDir::new().unwrap();
    let (file, text) = (
        folder.path().join("p.toml"),
        fs::read_to_string(EXPERIMENT).unwrap(),
    );
    fs::write(&file, text.replace("${measure.", "${measur.")).unwrap();
    let line = text.lines().position(|it| it == "name = \"note\"").unwrap();
    let said = run(labfabric(&["validate"]).arg(&file));
    let says = |text: &str| said.stdout.contains(text);
    let is_explained = says(&format!("p.toml:{line}: step `note`")) && says("mean `measure`");
    assert!(said.code == Some(1) && is_explained, "{said:#?}");
}

#[test]
fn preflight_allows_for_steps_that_take_time_and_knows_what_each_step_gives() {
    let lab = Lab::start(Lab::SMALL);
    let desk = Desk::at(&lab);
    let preflight = |steps: &[Value]| {
        let params = json!({"plan": plan("halt", steps)});
        desk.call("x-fabric.plans.preflight", params).unwrap()
    };
    let volts = |name, volts: f64| write(name, "b1/psu", json!({"voltage": volts}));
    for between in [dose("dose", "b1", 30.0, 10.0), gate(0)] {
        let report = preflight(&[volts("a", 2.0), between, volts("b", 4.0), volts("c", 6.0)]);
        assert_eq!(
            listed(&report, "problems", "/error/details/kind"),
            ["c slew"]
        );
        assert_eq!(listed(&report, "notes", "/kind"), ["b unchecked"]);
    }

    let copy = |name, path: &str| {
        write(
            name,
            "b1/register",
            json!({"value": format!("${{{path}}}")}),
        )
    };
    let report = preflight(&[
        dose("dose", "b1", 1.0, 1000.0),
        volts("set", 1.0),
        gate(0),
        copy("of-call", "dose.dispensed_volume"),
        copy("of-write", "set.applied.voltage"),
        copy("of-until", "gate-0.position"),
        copy("call", "dose.dispensed_volum"),
        copy("write", "set.voltage"),
        copy("until", "gate-0.place"),
    ]);
    let problems = ["call", "write", "until"].map(|step| format!("{step} output_unknown"));
    assert_eq!(
        listed(&report, "problems", "/error/details/reason"),
        problems
    );
    let message = report["problems"][0]["error"]["message"].as_str().unwrap();
    assert!(message.contains("mean `dispensed_volume`"), "{message}");
}
