//! What a person is told of plans that keep outputs on.

use std::fs;

use super::*;

/// Gives b1's supply one more line of configuration.
fn refit_supply(lab: &Lab, line: &str) {
    let (config, name) = (lab.dir.join("b1/bench.toml"), "name = \"psu\"");
    let text = fs::read_to_string(&config).unwrap();
    fs::write(&config, text.replace(name, &format!("{name}\n{line}"))).unwrap();
    run(lab.command("operator", &["reload", "--config"]).arg(config)).success();
}

/// Runs a plan that switches the supply on, and then asks what to do about a step that failed.
fn run_plan(lab: &Lab) -> Finished {
    let steps = [
        json!({"name": "on", "device": "b1/psu", "write": {"enabled": true}}),
        json!({"name": "high", "device": "b1/psu", "write": {"voltage": 40}}),
    ];
    let plan =
        json!({"version": 1, "name": "soak", "revision": "1", "on_failure": "ask", "step": steps});
    let file = lab.scratch.path().join("plan.json");
    fs::write(&file, plan.to_string()).unwrap();
    run(typed(lab, "agent", "plan run --detach --no-preflight").arg(file))
}

#[track_caller]
fn until_shown(lab: &Lab, line: &str, text: &str) -> String {
    eventually(|| match agent(lab, line).success() {
        shown if shown.contains(text) => Ok(shown),
        shown => Err(shown),
    })
}

#[test]
fn a_plan_that_waits_is_listed_with_its_output_and_a_second_run_is_told_of_it() {
    let lab = Lab::start(Lab::SMALL);
    let first = run_plan(&lab);
    assert_eq!(first.stderr, "");
    let first = first.success().trim().to_owned();
    let shown = until_shown(&lab, "status", &format!("labfabric plan decide {first}"));
    assert!(shown.contains("stays on at least until the plan ends"));
    assert!(!shown.contains(" off in "), "{shown}");
    let status = |device| printed(agent(&lab, &format!("status {device} --json")), 0);
    assert_eq!(status("psu")["plans"][0]["plan_id"], first);
    assert_eq!(status("pump")["plans"], json!([]));

    let again = run_plan(&lab);
    let second = again.stdout.trim().to_owned();
    let (twin, cancel) = (
        format!("already running as {first}"),
        format!("plan cancel {second}"),
    );
    assert_shows(again, 0, &[&twin, &cancel]);
    agent(&lab, &format!("plan pause {second}")).success();
    until_shown(&lab, "status", &format!("labfabric plan resume {second}"));
    agent(&lab, &cancel).success();

    let cancelled = agent(&lab, &format!("plan cancel {first} --reason spilt"));
    assert_eq!((cancelled.code, cancelled.stderr.as_str()), (Some(0), ""));
    let search = "evidence search --device b1/psu";
    let shown = until_shown(&lab, search, "its plan was cancelled: spilt");
    let refusal = shown.lines().find(|row| row.contains("rejected")).unwrap();
    assert!(refusal.contains("voltage"), "{refusal}");
}

#[test]
fn a_held_output_is_described_so_and_named_when_its_plan_is_cancelled() {
    let lab = Lab::start(Lab::SMALL);
    assert!(!agent(&lab, "describe psu").success().contains("Held on"));
    refit_supply(&lab, "when_abandoned = \"hold\"\nwatchdog_ms = 600000");
    until_shown(&lab, "describe psu", "when_abandoned = \"hold\"");
    let id = run_plan(&lab).success().trim().to_owned();
    let shown = until_shown(&lab, "status psu", "awaiting_decision");
    assert!(shown.contains("unless the plan feeds it"), "{shown}");
    let shown = [
        "b1/psu STAYS ON until its 600000 ms watchdog",
        "labfabric safe b1/psu",
    ];
    assert_shows(agent(&lab, &format!("plan cancel {id}")), 0, &shown);
    assert_eq!(state(&lab, "b1/psu")["enabled"], true);
}
