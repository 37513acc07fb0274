use serde_json::{Value, json};

use super::{Host, assert_says, reading, until_it_reads, with};
use crate::harness::{Lab, eventually};

const DOSE: &str = "mhs__b1_pump__actuation_pump";
const CLASS: &str = "cap.actuation.pump.v1";
const NOTHING_NOW: &str = "Nothing was done now.";

/// Each test's calls differ in their volume, so that none is the repeat of another's.
fn dose(volume: usize, seconds: f64) -> Value {
    json!({"volume": volume, "flow_rate": volume as f64 / seconds, "direction": "forward"})
}

fn doses(lab: &Lab) -> u64 {
    reading(lab, "pump", "doses").as_u64().unwrap()
}

#[test]
fn the_repeat_of_a_cancelled_dose_says_how_much_went_in_and_how_to_dose_on_purpose() {
    let lab = Lab::start(Lab::SMALL);
    for (turn, mut host) in Host::both(&lab).into_iter().enumerate() {
        let (before, dose) = (doses(&lab), dose(200 + turn, 100.0));
        let first = host.begin(DOSE, &dose);
        until_it_reads(&lab, "pump", "running", true);
        host.cancel(&first.id);
        until_it_reads(&lab, "pump", "running", false);

        let by_call = json!({"device_id": "b1/pump", "capability_id": CLASS, "input": dose});
        let with_id = with(&dose, "command_id", format!("a repeat {turn}"));
        for (tool, repeat) in [
            (DOSE, &with_id),
            (DOSE, &with_id),
            (DOSE, &dose),
            ("mhs__call", &by_call),
        ] {
            let (content, words) = host.fails(tool, repeat);
            let volume = &content["receipt"]["output"]["dispensed_volume"];
            assert!(volume.as_f64().is_some_and(|it| it < 200.0), "{content}");
            let volume = format!("\"dispensed_volume\":{volume}");
            assert_says(
                &words,
                NOTHING_NOW,
                &[&volume, "a new command_id", "timed out"],
            );
        }
        assert_eq!(doses(&lab), before + 1);

        let on_purpose = with(&dose, "command_id", format!("on purpose {turn}"));
        let (running, _) = host.succeeds(DOSE, &with(&on_purpose, "deadline_ms", 2000));
        let operation = &running["operation"]["operation_id"];
        host.succeeds(
            "mhs__operations",
            &json!({"cancel_operation_id": operation}),
        );
        let (_, words) = host.fails("mhs__operations", &json!({"operation_id": operation}));
        assert_says(&words, "It did not finish", &["dispensed_volume"]);
        assert_eq!(doses(&lab), before + 2);
    }
}

#[test]
fn two_answered_calls_are_two_calls_unless_a_cancel_crossed_the_first_answer() {
    let lab = Lab::start(Lab::SMALL);
    for (turn, mut host) in Host::both(&lab).into_iter().enumerate() {
        let (before, dose) = (doses(&lab), dose(5 + turn, 0.1));
        host.succeeds(DOSE, &dose);
        let second = host.begin(DOSE, &dose);
        let id = second.id.clone();
        assert_eq!(host.answer(second)["isError"], false);
        host.cancel(&id);
        let (content, words) = host.fails(DOSE, &dose);
        assert_eq!(content["receipt"]["status"], "completed");
        assert_says(&words, NOTHING_NOW, &["dispensed_volume"]);
        assert_eq!(doses(&lab), before + 2);
    }
}

#[test]
fn a_repeat_acts_neither_beside_the_first_call_nor_after_its_ignored_answer() {
    let lab = Lab::start(Lab::SMALL);
    let (mut host, dose) = (Host::stdio(&lab), dose(50, 6.0));
    let first = host.begin(DOSE, &dose);
    until_it_reads(&lab, "pump", "running", true);
    assert_says(&host.fails(DOSE, &dose).1, NOTHING_NOW, &[]);
    host.answer(first);
    assert_says(&host.fails(DOSE, &dose).1, NOTHING_NOW, &["completed"]);
    assert_eq!(doses(&lab), 1);
}

#[test]
fn a_repeat_does_not_act_after_the_server_was_killed_or_at_another_member() {
    let lab = Lab::start(&["--benches", "1"]);
    let (mut killed, lost) = (Host::stdio(&lab), dose(50, 4.0));
    killed.begin(DOSE, &lost);
    until_it_reads(&lab, "pump", "running", true);
    killed.child().process.cut_power();
    until_it_reads(&lab, "pump", "running", false);
    assert_says(
        &Host::stdio(&lab).fails(DOSE, &lost).1,
        NOTHING_NOW,
        &["completed"],
    );
    assert_eq!(doses(&lab), 1);

    let [mut here, mut there] = ["c2", "c3"].map(|member| Host::http(&lab, member));
    let lost = dose(51, 4.0);
    let first = here.begin(DOSE, &lost);
    until_it_reads(&lab, "pump", "running", true);
    drop(first);
    until_it_reads(&lab, "pump", "running", false);
    assert_says(&there.fails(DOSE, &lost).1, NOTHING_NOW, &["completed"]);
    assert_eq!(doses(&lab), 2);

    for mut host in [here, there, Host::stdio(&lab), Host::stdio(&lab)] {
        host.succeeds(DOSE, &dose(5, 0.1));
    }
    assert_eq!(doses(&lab), 6);
}

#[test]
fn the_repeat_of_a_plan_starts_no_second_plan() {
    let lab = Lab::start(Lab::SMALL);
    let mut host = Host::stdio(&lab);
    let steps = json!([
        {"name": "dose", "device": "b1/pump", "call": CLASS, "input": dose(5, 0.1)},
        {"name": "soak", "delay_ms": 600_000},
    ]);
    let run = json!({"plan": {"version": 1, "name": "p", "revision": "1", "step": steps}});
    let first = host.begin("mhs__plan_run", &run);
    until_it_reads(&lab, "pump", "doses", 1);
    host.cancel(&first.id);
    let (content, words) = host.fails("mhs__plan_run", &with(&run, "inputs", json!({})));
    assert_says(&words, NOTHING_NOW, &["mhs__plans"]);
    let (listed, _) = host.succeeds("mhs__plans", &json!({"action": "list"}));
    assert_eq!(listed["plans"].as_array().unwrap().len(), 1);

    let plan = json!({"plan_id": content["receipt"]["command_id"], "wait_ms": 60_000});
    host.succeeds("mhs__plans", &with(&plan, "action", "cancel"));
    let (_, words) = host.fails("mhs__plans", &with(&plan, "action", "get"));
    assert_says(&words, "The plan did not finish", &["cancelled"]);
}

#[test]
fn an_old_id_is_an_error_once_its_effect_is_gone_and_a_switch_off_is_never_held_back() {
    let lab = Lab::start(Lab::SMALL);
    let mut host = Host::stdio(&lab);
    let switch = |on: bool| json!({"device_id": "b1/psu", "patch": {"enabled": on}});
    let off_again = with(&switch(false), "command_id", "off");
    host.succeeds("mhs__write", &off_again);
    assert_says(&host.succeeds("mhs__write", &off_again).1, NOTHING_NOW, &[]);
    let set_while_off =
        json!({"device_id": "b1/psu", "patch": {"voltage": 1}, "command_id": "set"});
    host.succeeds("mhs__write", &set_while_off);
    host.succeeds("mhs__write", &switch(true));
    // That write did not read the switch, so its receipt has only carried it.
    let (_, words) = host.fails("mhs__write", &set_while_off);
    assert_says(&words, NOTHING_NOW, &["no longer hold"]);
    let (content, words) = host.fails("mhs__write", &off_again);
    assert_eq!(content["receipt"]["status"], "completed");
    assert_says(
        &words,
        NOTHING_NOW,
        &[" s ago", "no longer hold", "b1/psu is on"],
    );

    for (tool, off) in [
        ("mhs__write", switch(false)),
        ("mhs__safe", json!({"device_id": "b1/psu"})),
    ] {
        let first = host.begin(tool, &off);
        let id = first.id.clone();
        host.answer(first);
        host.cancel(&id);
        host.succeeds("mhs__write", &switch(true));
        host.succeeds(tool, &off);
        assert_eq!(reading(&lab, "psu", "enabled"), false);
    }
}

#[test]
fn the_replay_of_a_plan_or_a_lost_write_says_when_its_effect_is_gone() {
    let lab = Lab::start(Lab::SMALL);
    let mut host = Host::stdio(&lab);
    let steps = json!([
        {"name": "off", "device": "b1/psu", "write": {"enabled": false}},
        {"name": "note", "device": "b1/register", "write": {"value": 1}},
    ]);
    let plan = json!({"version": 1, "name": "p", "revision": "1", "step": steps});
    let run = json!({"plan": plan, "command_id": "shut down"});
    host.succeeds("mhs__plan_run", &run);
    assert_says(&host.succeeds("mhs__plan_run", &run).1, NOTHING_NOW, &[]);

    let on = json!({"device_id": "b1/psu", "patch": {"enabled": true}});
    let lost = host.begin("mhs__write", &on);
    let id = lost.id.clone();
    host.answer(lost);
    host.cancel(&id);
    let (_, words) = host.fails("mhs__plan_run", &run);
    assert_says(&words, NOTHING_NOW, &[" s ago", "no longer hold"]);

    host.child().process.terminate().success();
    let (_, words) = Host::stdio(&lab).fails("mhs__write", &on);
    assert_says(&words, NOTHING_NOW, &["did not reach", "no longer hold"]);
    assert_eq!(reading(&lab, "psu", "enabled"), false);
}

#[test]
fn a_refusal_a_failure_and_a_part_of_the_record_are_errors_that_say_so_first() {
    let mut lab = Lab::start(Lab::SMALL);
    let mut host = Host::http(&lab, "c1");
    let (content, words) = host.fails(DOSE, &dose(5000, 10.0));
    assert_eq!(content["receipt"]["status"], "rejected");
    assert_says(
        &words,
        "Nothing was done.",
        &["MHS.SAFETY.ENVELOPE_VIOLATION"],
    );
    let (_, words) = host.fails(DOSE, &json!({"volume": "much"}));
    assert_says(
        &words,
        "MHS.CAPABILITY.INPUT_INVALID: Nothing was done.",
        &[],
    );

    let stuck = json!({
        "device_id": "b1/psu",
        "capability_id": "x-cap.mhs-test.fault_inject.v1",
        "input": {"fault": "stuck", "enabled": true},
    });
    host.succeeds("mhs__call", &stuck);
    let write = json!({"device_id": "b1/psu", "patch": {"voltage": 1}});
    let (content, words) = host.fails("mhs__write", &write);
    assert_eq!(content["receipt"]["status"], "failed");
    assert_says(&words, "It did not finish, and may have acted", &["MHS."]);

    let verify = json!({"verify": true, "last_n": 1});
    assert_eq!(host.succeeds("mhs__evidence", &verify).0["whole"], true);
    let (content, words) = host.succeeds("mhs__evidence", &with(&verify, "device_id", "b1/pump"));
    assert_eq!(content["whole"], false);
    assert_says(&words, "Only the chain of bench b1", &[]);
    lab.kill("b1");
    eventually(|| {
        let (content, words) = host.fails("mhs__evidence", &verify);
        let is_partial =
            words.starts_with("The whole record was NOT verified") && words.contains("b1");
        (is_partial && content["valid"] == false)
            .then_some(())
            .ok_or(words)
    });
}
