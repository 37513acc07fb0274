//! Tokens, grants, approvals, leases, lockouts and limits, as an operator types them.

use std::fs;

use super::{LONG_DOSE, agent, assert_shows, printed, typed, until_pumping};
use crate::harness::{Finished, Lab, Running, eventually, run};

#[track_caller]
fn operator(lab: &Lab, line: &str) -> Finished {
    run(&mut typed(lab, "operator", line))
}

/// Creates `agent:new`, and returns the option that acts as it.
fn newcomer(lab: &Lab, options: &str) -> String {
    let file = lab.scratch.path().join("new.token");
    fs::write(
        &file,
        operator(lab, &format!("tokens create agent:new{options}")).success(),
    )
    .unwrap();
    format!("--token-file {}", file.display())
}

#[test]
fn a_new_agent_gets_what_is_granted_within_its_scope_and_the_record_holds_no_secret() {
    let lab = Lab::start(Lab::SMALL);
    let new = newcomer(&lab, " --scope read --scope write:b1/register");
    let write = |what: &str| agent(&lab, &format!("write {what} {new}"));
    assert_ne!(write("b1/register value=1").code, Some(0));
    operator(
        &lab,
        "grants add all --principal agent:new --device b1/* --ops read,write",
    )
    .success();
    write("b1/register value=1").success();
    assert_ne!(write("b1/psu voltage=1").code, Some(0));

    operator(
        &lab,
        "grants add no --principal agent:* --device */register --ops write --effect deny",
    )
    .success();
    assert_ne!(write("b1/register value=2").code, Some(0));
    let explained = operator(&lab, "grants explain b1/register --principal agent:new");
    assert_shows(explained, 0, &["the grant `no` denies it"]);

    let secret = fs::read_to_string(lab.scratch.path().join("new.token")).unwrap();
    let (secret, file) = (secret.trim(), lab.scratch.path().join("record"));
    operator(&lab, &format!("grants remove no --reason {secret}")).success();
    operator(&lab, &format!("evidence export --out {}", file.display())).success();
    let record = fs::read_to_string(file).unwrap();
    for class in ["token_created", "grant_added", "grant_removed", "refused"] {
        assert!(
            record.contains(&format!("x-cap.labfabric.{class}.v1")),
            "{class}"
        );
    }
    let log = fs::read_to_string(lab.dir.join("c1/log")).unwrap();
    assert!(!record.contains(secret) && !log.contains(secret));
}

#[test]
fn a_caller_waits_while_an_operator_reads_the_request_in_words_and_decides() {
    let lab = Lab::start(Lab::SMALL);
    for (verb, code, said) in [("approve", 0, "completed"), ("deny", 4, "too-bright")] {
        let mut call = Running::start(&mut typed(
            &lab,
            "agent",
            "call b1/laser set_power power=5 --ask",
        ));
        let id = eventually(|| {
            let listed = printed(operator(&lab, "approvals list --json"), 0);
            listed["approvals"][0]["approval_id"]
                .as_str()
                .map(str::to_owned)
                .ok_or(listed)
        });
        assert_shows(
            operator(&lab, "approvals list"),
            0,
            &["power = 5 mW", "door_closed is closed"],
        );
        operator(&lab, &format!("approvals {verb} {id} --reason too-bright")).success();
        assert_shows(call.finish(), code, &[said]);
    }
}

#[test]
fn a_lease_covers_neighbours_and_an_operator_breaks_it_with_a_reason() {
    let lab = Lab::start(Lab::SMALL);
    let file = lab.scratch.path().join("topology.toml");
    fs::write(
        &file,
        "version = 1\n[shared]\nmains = ['b1/pump', 'b1/register']\n",
    )
    .unwrap();
    operator(&lab, &format!("leases topology {}", file.display())).success();
    let lease = printed(agent(&lab, "leases acquire b1/pump --json"), 0);
    let lease = lease["lease"].as_str().unwrap();
    assert_shows(
        operator(&lab, "write b1/register value=1"),
        1,
        &["agent:demo has leased"],
    );

    let mut dose = Running::start(&mut typed(
        &lab,
        "agent",
        &format!("{LONG_DOSE} --lease {lease}"),
    ));
    until_pumping(&lab, true);
    operator(&lab, &format!("leases break {lease} --reason gone-home")).success();
    assert_shows(dose.finish(), 1, &["cancelled"]);
    until_pumping(&lab, false);
    operator(&lab, "write b1/register value=1").success();
}

#[test]
fn a_lockout_outlasts_a_restart_and_an_override_lets_one_command_past_a_limit() {
    let mut lab = Lab::start(Lab::SMALL);
    operator(&lab, "lockout b1/register --reason rewiring").success();
    lab.up.terminate().success();
    lab.reopen(&[]);
    assert_shows(
        agent(&lab, "write b1/register value=1"),
        4,
        &["operator:local", "rewiring"],
    );
    operator(&lab, "lockout b1/register --lift --reason done").success();

    operator(&lab, "limits set agent:demo operations=1").success();
    let _dose = Running::start(&mut typed(&lab, "agent", LONG_DOSE));
    until_pumping(&lab, true);
    assert_shows(
        agent(&lab, "write b1/register value=1"),
        1,
        &["OPERATION_LIMIT"],
    );
    let issue = "overrides issue agent:demo operations b1/register --reason urgent";
    let id = operator(&lab, issue).success();
    let with_id = |value: &str| {
        agent(
            &lab,
            &format!("write b1/register value={value} --command-id {}", id.trim()),
        )
    };
    assert_shows(with_id("2e9"), 1, &["ENVELOPE_VIOLATION"]);
    with_id("1").success();
    assert_shows(
        agent(&lab, "write b1/register value=2"),
        1,
        &["OPERATION_LIMIT"],
    );
}
