//! Stops, resets, and what still works when processes are down.

use std::fs::File;
use std::io::Write;
use std::net::TcpListener;

use nix::pty::openpty;

use super::*;
use crate::harness::Running;

/// Starts `line` at a terminal, and waits for its question.
fn at_the_prompt(lab: &Lab, line: &str) -> (Running, File) {
    let terminal = openpty(None, None).unwrap();
    let mut running = Running::start(typed(lab, "operator", line).stdin(terminal.slave));
    running.until(|it| {
        it.stderr()
            .contains("Type `reset`")
            .then_some(())
            .ok_or("not yet")
    });
    (running, terminal.master.into())
}

fn answer((mut running, mut keyboard): (Running, File), word: &str) -> Finished {
    writeln!(keyboard, "{word}").unwrap();
    running.finish()
}

fn is_latched(lab: &Lab, device: &str) -> bool {
    let status = printed(agent(lab, &format!("status {device} --json")), 0);
    status["devices"][0]["estop"]["engaged"].as_bool().unwrap()
}

#[test]
fn a_stop_latches_until_a_person_resets_it() {
    let lab = Lab::start(Lab::SMALL);
    let partly = agent(&lab, "estop -d b1/nothing -d b1/psu");
    assert_shows(
        partly,
        1,
        &["stopped: b1/psu", "NOT confirmed stopped: b1/nothing"],
    );
    assert!(is_latched(&lab, "psu") && !is_latched(&lab, "pump"));

    let mut dose = Running::start(&mut typed(&lab, "agent", LONG_DOSE));
    until_pumping(&lab, true);
    assert_shows(agent(&lab, "estop lid is open"), 0, &["stopped: b1/pump"]);
    assert_shows(dose.finish(), 1, &["cancelled:", "lid is open"]);
    assert_shows(
        agent(&lab, "status"),
        0,
        &["c1 control online, leader", "LATCHED"],
    );
    let refused = agent(&lab, "write b1/register value=1");
    assert_shows(
        refused,
        1,
        &["ESTOP_ENGAGED", "labfabric reset b1/register"],
    );

    run(&mut typed(&lab, "operator", "reset")).assert_failed(4, "not a terminal");
    answer(at_the_prompt(&lab, "reset"), "y").assert_failed(4, "not confirmed");
    let prompt = at_the_prompt(&lab, "reset b1/register");
    answer(at_the_prompt(&lab, "reset b1/register"), "reset").success();
    agent(&lab, "estop -d b1/register smoke").success();
    assert_shows(answer(prompt, "reset"), 1, &["stopped again"]);
    assert!(is_latched(&lab, "register"));
    let released = answer(at_the_prompt(&lab, "reset"), "reset");
    assert_shows(released, 0, &["released: b1/register", "released: b1/pump"]);
    agent(&lab, "write b1/register value=1").success();
}

#[test]
fn each_stop_is_shown_and_a_reset_releases_only_those_that_it_showed() {
    let lab = Lab::start(Lab::SMALL);
    agent(&lab, "estop -d b1/psu a drill").success();
    let prompt = at_the_prompt(&lab, "reset");
    agent(&lab, "estop -d b1/psu acid spill").success();
    assert_shows(answer(prompt, "reset"), 1, &["stopped again"]);
    assert!(is_latched(&lab, "psu"));
    assert_shows(agent(&lab, "status psu"), 0, &["a drill", "acid spill"]);
    let released = answer(at_the_prompt(&lab, "reset"), "reset");
    assert_shows(released, 0, &["a drill", "acid spill", "released: b1/psu"]);
}

#[test]
fn commands_and_stops_go_through_whichever_member_is_left() {
    let mut lab = Lab::start(&["--controls", "3", "--benches", "2"]);
    let all = ["c1", "c2", "c3"].map(|name| lab.url(name)).join(",");
    let anywhere = |lab: &Lab, line| run(typed(lab, "agent", line).env("MHS_ENDPOINTS", &all));
    lab.kill("c1");
    agent(&lab, "devices").assert_failed(3, "MHS.TRANSPORT.UNAVAILABLE");
    agent(&lab, "estop").assert_failed(3, "NOT confirmed stopped: every device");
    anywhere(&lab, "write b2/register value=1").success();

    let frozen = TcpListener::bind("127.0.0.1:0").unwrap();
    let frozen_first = format!("http://{},{all}", frozen.local_addr().unwrap());
    let mut stop = Running::start(typed(&lab, "agent", "estop").env("MHS_ENDPOINTS", frozen_first));
    stop.until_it_says("stopped: b2/psu");
    drop(frozen);
    assert_shows(stop.finish(), 0, &["warning"]);

    // A bench speaks only for its own devices, so its answer cannot make up for a member's.
    let token_file = lab.process("b1")["token_file"].as_str().unwrap();
    let (member, bench) = (lab.url("c1"), lab.url("b1"));
    let line = format!("estop -e {member},{bench} --token-file {token_file}");
    assert_shows(agent(&lab, &line), 3, &["stopped: b1/psu", "NOT confirmed"]);

    lab.kill("b2");
    assert_shows(
        anywhere(&lab, "estop"),
        1,
        &["stopped: b1/psu", "NOT confirmed stopped: b2/"],
    );
    assert_shows(
        anywhere(&lab, "status"),
        1,
        &["b1/psu", "MHS.DEVICE.OFFLINE"],
    );
    assert_shows(anywhere(&lab, "commands list"), 1, &["lacks b2"]);
    let mut export = typed(&lab, "agent", "evidence export --out record");
    export.env("MHS_ENDPOINTS", &all).current_dir(&lab.scratch);
    assert_shows(run(&mut export), 5, &["b2 could not be asked"]);
}

#[test]
fn with_no_cluster_a_bench_still_enforces_stops_and_records() {
    let mut lab = Lab::start(Lab::SMALL);
    lab.kill("c1");
    let local = |line: &str| {
        let mut command = typed(&lab, "operator", line);
        command.env("MHS_ENDPOINTS", lab.url("b1"));
        command.env(
            "MHS_TOKEN_FILE",
            lab.process("b1")["token_file"].as_str().unwrap(),
        );
        run(command.current_dir(&lab.scratch))
    };
    assert_shows(local("write psu voltage=1.23456"), 0, &["1.235"]);
    assert_shows(local("write psu voltage=40"), 1, &["ENVELOPE_VIOLATION"]);
    assert_shows(
        local("call laser set_power power=1"),
        1,
        &["PERMIT_INVALID"],
    );
    assert_shows(local("estop smoke"), 0, &["stopped: b1/psu"]);
    assert_shows(local("write psu voltage=1"), 1, &["ESTOP_ENGAGED"]);
    local("evidence export --out record").success();
    local("evidence verify record --trust lab/ca.pem").success();
    let record = std::fs::read_to_string(lab.scratch.path().join("record")).unwrap();
    assert!(record.contains("smoke") && record.contains("ENVELOPE_VIOLATION"));
}
