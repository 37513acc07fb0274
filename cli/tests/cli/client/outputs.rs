//! What a command leaves on, how that is shown, and switching it off.

use fabric_schemas::CommandId;
use nix::sys::signal::Signal;

use super::*;
use crate::harness::Running;

const SWITCH_ON: &str = "write b1/psu voltage=1 enabled=true";

#[track_caller]
fn output(lab: &Lab, device: &str) -> Value {
    printed(agent(lab, &format!("status {device} --json")), 0)["devices"][0]["output"].take()
}

#[test]
fn a_write_is_left_on_and_shown_until_somebody_asks_for_the_safe_state() {
    let lab = Lab::start(Lab::SMALL);
    let hint = "b1/psu is left on; `labfabric safe b1/psu` switches it off";
    assert_shows(agent(&lab, SWITCH_ON), 0, &[hint]);
    assert_eq!(output(&lab, "psu")["state"], "left_on");
    for line in ["status psu", "devices"] {
        let shown = ["R1 ON", "on since 20", "left on by agent:demo"];
        assert_shows(agent(&lab, line), 0, &shown);
    }
    assert!(!agent(&lab, "status psu").success().contains("clear"));

    let viewer = run(&mut typed(&lab, "viewer", "safe psu"));
    assert!(viewer.code != Some(0) && viewer.stderr.contains("NOT confirmed safe: psu"));
    let partly = run(&mut typed(&lab, "operator", "safe b1/nothing psu pump"));
    let shown = [
        "safe: b1/psu",
        "safe: b1/pump",
        "NOT confirmed safe: b1/nothing",
    ];
    assert_shows(partly, 1, &shown);
    assert_eq!(state(&lab, "b1/psu")["enabled"], false);
    let cut = [
        "clear",
        "the output of agent:demo was cut",
        "operator:local",
    ];
    assert_shows(agent(&lab, "status psu"), 0, &cut);

    // Whoever had left it on is told once, and decides for themselves to go on.
    let chosen = format!("{SWITCH_ON} --command-id {}", CommandId::generate());
    for _ in 0..2 {
        let shown = [
            "rejected",
            "was switched off",
            "--command-id, give a new one",
        ];
        assert_shows(agent(&lab, &chosen), 1, &shown);
    }
    assert_eq!(state(&lab, "b1/psu")["enabled"], false);
    let receipt = printed(agent(&lab, &format!("{SWITCH_ON} --json")), 0);
    assert_eq!(receipt["status"], "completed");
    let made_safe = printed(agent(&lab, "safe psu --json"), 0);
    assert_eq!(made_safe["receipts"][0]["status"], "completed");
    agent(&lab, "safe").assert_failed(2, "DEVICE");
}

#[test]
fn a_write_in_a_given_session_says_that_it_lasts_as_long_as_that() {
    let lab = Lab::start(Lab::SMALL);
    let opened = printed(agent(&lab, "session b1/psu --json"), 0);
    let id = opened["session_id"].as_str().unwrap();
    let written = agent(&lab, &format!("{SWITCH_ON} --session-id {id}"));
    assert_shows(written, 0, &["owned by agent:demo", "goes off in"]);
    agent(&lab, &format!("session --close {id}")).success();
    assert_eq!(output(&lab, "psu")["state"], "left_on");
}

#[test]
fn a_write_says_whom_it_took_an_output_from() {
    let lab = Lab::start(Lab::SMALL);
    let opened = printed(agent(&lab, "session b1/psu --label run=42 --json"), 0);
    let id = opened["session_id"].as_str().unwrap();
    for _ in 0..2 {
        let own = agent(&lab, &format!("{SWITCH_ON} --session-id {id}")).success();
        assert!(!own.contains("TAKEN"), "{own}");
    }
    let write = || run(&mut typed(&lab, "operator", "write b1/psu voltage=1.2")).success();
    let taken = "TAKEN OVER from a live session of agent:demo (run=42), and no longer goes off";
    let shown = write();
    assert!(shown.lines().last().unwrap().contains(taken), "{shown}");
    assert!(!write().contains("TAKEN"));
}

#[test]
fn a_dose_that_a_crash_cut_short_and_an_operator_attests_is_not_called_cancelled() {
    let mut lab = Lab::start(Lab::SMALL);
    let id = CommandId::generate();
    let dose = format!("{LONG_DOSE} --command-id {id}");
    let _dose = Running::start(&mut typed(&lab, "agent", &dose));
    until_pumping(&lab, true);
    lab.kill("b1");
    let _bench = lab.restart("b1");
    let resolve = format!("commands resolve b1/pump {id} --applied --reason weighed");
    let shown = eventually(|| match run(&mut typed(&lab, "operator", &resolve)) {
        resolved if resolved.code == Some(0) => Ok(resolved.stdout),
        refused => Err(refused),
    });
    assert!(
        shown.starts_with("completed:") && !shown.contains("cancelled"),
        "{shown}"
    );
}

#[test]
fn cancelled_work_is_shown_with_its_outputs_and_who_ended_it() {
    let lab = Lab::start(Lab::SMALL);
    let mut dose = Running::start(&mut typed(&lab, "agent", LONG_DOSE));
    until_pumping(&lab, true);
    dose.signal(Signal::SIGINT);
    let shown = [
        "output dispensed_volume",
        "cancelled by agent:demo: the command line was interrupted",
        "safe state reached",
    ];
    assert_shows(dose.finish(), 130, &shown);
    assert_eq!(output(&lab, "pump"), Value::Null);
    let found = agent(&lab, "evidence search --status cancelled");
    assert_shows(found, 0, &["REASON", "the command line was interrupted"]);
}

#[test]
fn the_safe_state_needs_no_quorum_while_the_token_has_a_session() {
    let mut lab = Lab::start(&["--controls", "3", "--benches", "1"]);
    agent(&lab, SWITCH_ON).success();
    agent(&lab, "session b1/psu").success();
    lab.kill("c2");
    lab.kill("c3");
    let shown = [
        "safe: b1/psu",
        "NOT confirmed safe: pump",
        "labfabric estop",
    ];
    assert_shows(agent(&lab, "safe psu pump"), 3, &shown);
    assert_eq!(output(&lab, "psu"), Value::Null);
}
