//! Tokens, grants, approvals, leases, lockouts and limits, as an operator types them.

use std::fs;

use serde_json::json;

use super::{LONG_DOSE, agent, assert_shows, printed, typed, until_pumping};
use crate::harness::{Finished, Lab, Running, eventually, rpc, run};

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
    operator(
        &lab,
        &format!("leases topology {} --reason one-socket", file.display()),
    )
    .success();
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

#[test]
fn a_lease_needs_every_right_behind_it_and_its_end_is_recorded() {
    let lab = Lab::start(Lab::SMALL);
    let reader = newcomer(&lab, " --scope read");
    let file = lab.scratch.path().join("whole.token");
    fs::write(&file, operator(&lab, "tokens create agent:new").success()).unwrap();
    let whole = format!("--token-file {}", file.display());
    for device in ["psu", "register"] {
        let rule = format!("--principal agent:new --device b1/{device} --ops read,write");
        operator(&lab, &format!("grants add {device} {rule}")).success();
    }
    let acquire = format!("leases acquire b1/psu b1/register --json {whole}");
    let held = printed(agent(&lab, &acquire), 0);
    let lease = held["lease"].as_str().unwrap();
    let client_of = |option: &str| {
        let token = fs::read_to_string(option.split_once(' ').unwrap().1).unwrap();
        fabric_facade::client::Client::new([lab.url("c1")], Some(token.trim()), None).unwrap()
    };

    let reader = client_of(&reader);
    let own = rpc(&reader, "mhs.session.open", json!({})).unwrap();
    let release = json!({"session_id": own["session_id"], "lease": lease});
    let refused = rpc(&reader, "x-fabric.leases.release", release).unwrap_err();
    assert_eq!(refused.code.as_str(), "MHS.AUTH.SCOPE_INSUFFICIENT");

    let renew = format!("leases renew {lease} {whole}");
    agent(&lab, &renew).success();
    operator(&lab, "grants remove psu").success();
    let refused = agent(&lab, &renew);
    assert!(refused.stderr.contains("LEASE_CONFLICT"), "{refused:#?}");
    let acquire = format!("leases acquire b1/register --json {whole}");
    let held = printed(agent(&lab, &acquire), 0);
    let lease = held["lease"].as_str().unwrap();

    let close = json!({"session_id": held["session_id"]});
    rpc(&client_of(&whole), "mhs.session.close", close).unwrap();
    let record = rpc(
        &lab.client("operator", "c1"),
        "mhs.evidence.export",
        json!({}),
    )
    .unwrap();
    let mut receipts = record["receipts"].as_array().unwrap().iter();
    let ended = receipts.find(|it| it["capability_id"] == "x-cap.labfabric.leases_ended.v1");
    let input = &ended.unwrap()["x-vendor"]["fabric"]["input"];
    assert_eq!(input["leases"][0]["lease"], lease);
}

#[test]
fn after_a_stop_its_devices_approvals_cannot_be_given_and_leave_the_list() {
    let lab = Lab::start(Lab::SMALL);
    let (asker, decider) = (lab.client("agent", "c1"), lab.client("operator", "c1"));
    let session = rpc(&asker, "mhs.session.open", json!({})).unwrap();
    let laser = "mhs://demo/b1/laser";
    let ask = json!({
        "session_id": session["session_id"], "device_id": laser,
        "capability_id": "cap.optics.set_power.v1", "input": {"power": 5},
    });
    let asked = rpc(&asker, "mhs.safety.permit", ask).unwrap_err();
    rpc(&asker, "mhs.safety.estop", json!({"device_id": laser})).unwrap();
    let decision = json!({"approval_id": asked.details["approval_id"], "approve": true});
    let refused = rpc(&decider, "x-fabric.approvals.decide", decision).unwrap_err();
    assert!(refused.has_reason("approval_unknown"), "{refused}");
    eventually(|| {
        let listed = rpc(&decider, "x-fabric.approvals.list", json!({})).unwrap();
        (listed["approvals"] == json!([]))
            .then_some(())
            .ok_or(listed)
    });
}

#[test]
fn a_refusal_reaches_the_record_though_its_member_crashed_before_it_could_commit() {
    let mut lab = Lab::start(&["--controls", "3", "--benches", "1"]);
    lab.kill("c2");
    lab.kill("c3");
    let hidden = json!({"device_id": "mhs://demo/b1/vault"});
    let refusal = rpc(&lab.client("agent", "c1"), "mhs.devices.get", hidden).unwrap_err();
    assert_eq!(refusal.code, fabric_schemas::Code::DeviceUnknown);
    lab.kill("c1");

    let _running = ["c1", "c2", "c3"].map(|member| lab.restart(member));
    eventually(|| {
        let mut found = super::record(&lab, "c2");
        found.retain(|receipt| receipt.to_string().contains("b1/vault"));
        (found.len() == 1).then_some(()).ok_or(found)
    });
}
