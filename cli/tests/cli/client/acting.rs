//! Looking, reading, writing, calling and watching.

use std::process::Stdio;

use nix::sys::signal::Signal;

use super::*;
use crate::harness::{Running, labfabric};

#[test]
fn a_newcomer_finds_reads_and_sets_a_device() {
    let lab = Lab::start(Lab::SMALL);
    let notice = "MHS.SAFETY.NOT_CERTIFIED";
    assert_shows(agent(&lab, "hello"), 0, &["mhs://demo", notice]);
    assert_shows(agent(&lab, "devices"), 0, &["b1/psu simulated", notice]);
    assert_shows(agent(&lab, "describe b1/psu"), 0, &["voltage", "12"]);
    let reference = printed(agent(&lab, "describe psu --json"), 0);
    assert_eq!(reference["safety"]["not_certified"], true);
    let found = printed(agent(&lab, "discover --json"), 0)["endpoints"][0].take();
    assert_eq!(found["descriptor"]["endpoint_id"], "mhs://demo");
    assert_eq!(found["trusted"], false);

    let write = agent(&lab, "write b1/psu voltage=1.5");
    assert_shows(write, 0, &["completed", "voltage 1.5 V", "verified"]);
    assert_shows(agent(&lab, "read b1/psu"), 0, &["voltage 1.5 V GOOD"]);
    let refused = agent(&lab, "write b1/psu voltage=48");
    assert_shows(
        refused,
        1,
        &["rejected", "12 V", "ENVELOPE_VIOLATION", "remedy"],
    );

    the_specifications_spelling_works(&lab);
    mistakes_are_told_apart_by_exit_code(&lab);
    a_label_cannot_drive_the_terminal(&lab);
    a_session_outlives_its_command(&lab);
    a_closed_pipe_changes_no_exit_code(&lab);
}

fn the_specifications_spelling_works(lab: &Lab) {
    agent(lab, r#"write main --patch {"value":3}"#).success();
    let read = agent(lab, "read main --device mhs://demo/b1/register --json");
    assert_eq!(printed(read, 0)["state"]["value"], 3);
    let step = agent(lab, r#"call -c cap.world.reset.v1 -i {"seed":7} --json"#);
    assert_eq!(printed(step, 0)["device_id"], "mhs://demo/b1/world");
}

fn mistakes_are_told_apart_by_exit_code(lab: &Lab) {
    agent(lab, "read b1/pus").assert_failed(1, "Did you mean b1/psu?");
    agent(lab, "call b1/stage hmoe").assert_failed(1, "did you mean `home`?");
    agent(lab, "write b1/psu voltage=500mV").assert_failed(2, "in V");
    agent(lab, "write b1/psu --patch [1]").assert_failed(2, "not a JSON object");
    agent(lab, "devices --token-file missing").assert_failed(2, "missing");
    let stranger = run(typed(lab, "agent", "devices --json").env("MHS_TOKEN", "wrong"));
    assert_eq!(
        printed(stranger, 4)["error"]["mhs_code"],
        "MHS.AUTH.UNAUTHENTICATED"
    );
    run(&mut labfabric(&["devices", "-e", lab.url("c1")])).assert_failed(4, "--token-file");
    let viewer = run(&mut typed(lab, "viewer", "write b1/register value=1"));
    assert_shows(viewer, 1, &["NOT_GRANTED"]);
}

fn a_label_cannot_drive_the_terminal(lab: &Lab) {
    let label = "\u{1b}[2J\u{9b}31m\u{202e}";
    let write = format!("write b1/register label={label}");
    for line in [&write, "read b1/register", "read b1/register --json"] {
        let shown = agent(lab, line).success();
        assert!(shown.contains("[2J") && shown.is_ascii() && !shown.contains('\u{1b}'));
    }
    assert_eq!(state(lab, "b1/register")["label"], label);
}

fn a_session_outlives_its_command(lab: &Lab) {
    let opened = printed(agent(lab, "session b1/register --json"), 0);
    let id = opened["session_id"].as_str().unwrap();
    let write = format!("write b1/register value=2 --session-id {id}");
    agent(lab, &write).success();
    agent(lab, &format!("session --renew {id}")).success();
    assert_shows(
        agent(lab, &format!("session --close {id}")),
        0,
        &["completed 1"],
    );
    agent(lab, &write).assert_failed(1, "MHS.SESSION.CLOSED");
}

fn a_closed_pipe_changes_no_exit_code(lab: &Lab) {
    for (line, code) in [("describe", 0), ("write b1/psu voltage=48", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = typed(lab, "agent", line);
        let ended = command
            .stdout(writer)
            .stderr(Stdio::piped())
            .output()
            .unwrap();
        assert_eq!(
            (ended.status.code(), &ended.stderr[..]),
            (Some(code), &[][..])
        );
    }
}

#[test]
fn a_long_call_is_followed_cancelled_and_never_repeated() {
    let lab = Lab::start(Lab::SMALL);
    let dose = "call b1/pump pump volume=100 flow_rate=50 direction=forward --json";
    let first = printed(agent(&lab, &format!("{dose} --deadline-ms 1500")), 0);
    assert_eq!(first["status"], "completed");
    let id = first["command_id"].as_str().unwrap();
    let again = printed(agent(&lab, &format!("{dose} --command-id {id}")), 0);
    assert_eq!(again["replayed"], true);
    assert_eq!(state(&lab, "b1/pump")["doses"], 1);

    let mut running = Running::start(&mut typed(&lab, "agent", LONG_DOSE));
    until_pumping(&lab, true);
    running.signal(Signal::SIGINT);
    assert_shows(running.finish(), 130, &["cancelled:", "safe state reached"]);
    assert_eq!(state(&lab, "b1/pump")["running"], false);

    an_unknown_outcome_is_listed_and_settled(&lab, dose);
    events_are_printed_as_they_happen(&lab);
}

fn an_unknown_outcome_is_listed_and_settled(lab: &Lab, dose: &str) {
    agent(
        lab,
        "call b1/pump fault_inject fault=lost_receipt enabled=true",
    )
    .success();
    let lost = printed(agent(lab, dose), 1);
    assert_eq!(lost["status"], "unknown");
    let id = lost["command_id"].as_str().unwrap();
    assert_shows(agent(lab, "commands list"), 0, &[id]);
    assert_shows(agent(lab, "status pump"), 0, &["1 UNKNOWN outcome"]);
    let reconcile = agent(lab, &format!("commands reconcile b1/pump {id}"));
    assert!(!reconcile.stdout.contains("commands reconcile"));
    assert_shows(reconcile, 1, &["unknown:", "commands resolve"]);
    let resolve = format!("commands resolve b1/pump {id} --applied --reason weighed");
    agent(lab, &resolve).assert_failed(4, "MHS.AUTH.FORBIDDEN");
    run(&mut typed(lab, "operator", &resolve)).success();
    let settled = agent(lab, &format!("commands get b1/pump {id}"));
    assert_shows(settled, 0, &["completed:", "operator"]);
    assert_shows(agent(lab, "commands list"), 0, &["No command is unsettled"]);
}

fn events_are_printed_as_they_happen(lab: &Lab) {
    let mut watching = Running::start(&mut typed(lab, "viewer", "watch b1/psu -s state"));
    watching.until(|it| {
        it.stderr()
            .contains("Watching")
            .then_some(())
            .ok_or("not yet")
    });
    agent(lab, "write b1/psu voltage=0.5").success();
    watching.until_it_says("voltage 0.5 V");
    watching.signal(Signal::SIGINT);
    assert_eq!(watching.finish().code, Some(130));
}
