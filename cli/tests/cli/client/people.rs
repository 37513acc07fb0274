//! What takes two people, and signing off a run.

use std::fs;

use fabric_facade::client::Client;
use fabric_schemas::{Code, MhsError};

use super::*;
use crate::harness::labfabric;

/// Types the line with the token in this file, in the test's own folder.
#[track_caller]
fn with(lab: &Lab, token_file: &str, line: &str) -> Finished {
    let mut command = typed(lab, "viewer", line);
    run(command
        .env("MHS_TOKEN_FILE", token_file)
        .current_dir(&lab.scratch))
}

const FIRST: &str = "lab/operator.token";
const SECOND: &str = "lab/second-operator.token";

/// Keeps the token that the line prints, and gives a client with it.
#[track_caller]
fn keep_token(lab: &Lab, by: &str, line: &str, file: &str) -> Client {
    let token = with(lab, by, line).success();
    fs::write(lab.scratch.path().join(file), &token).unwrap();
    Client::new([lab.url("c1")], Some(token.trim()), None).unwrap()
}

/// Asks to write the register. Gives the id of the approval, and a way to collect the permit.
fn ask(client: &Client) -> (String, impl Fn() -> Result<Value, MhsError>) {
    let register = "mhs://demo/b1/register";
    let session = json!({"device_ids": [register], "ttl_s": 600});
    let session = rpc(client, "mhs.session.open", session).unwrap();
    let params = json!({
        "session_id": session["session_id"], "device_id": register,
        "capability_id": fabric_schemas::CapabilityId::CONFIGURE, "input": {"value": 1},
    });
    let collect = move || rpc(client, "mhs.safety.permit", params.clone());
    let waiting = collect().unwrap_err();
    assert_eq!(waiting.code, Code::ApprovalRequired, "{waiting}");
    let id = waiting.details["approval_id"].as_str().unwrap().to_owned();
    (id, collect)
}

#[track_caller]
fn approve(lab: &Lab, by: &str, id: &str) -> Finished {
    with(lab, by, &format!("approvals approve {id}"))
}

/// The first operator's line works only once the second has approved it, and then once.
#[track_caller]
fn takes_two(lab: &Lab, line: &str) {
    let waiting = printed(with(lab, FIRST, &format!("{line} --json")), 1);
    let id = waiting["error"]["data"]["approval_id"].as_str().unwrap();
    approve(lab, "double.token", id).assert_failed(4, "own request");
    approve(lab, SECOND, id).success();
    with(lab, FIRST, line).success();
}

#[test]
fn one_operator_cannot_pass_as_two() {
    let lab = Lab::start(Lab::SMALL);
    let issue = |by, name: &str, kind: &str, file| {
        keep_token(
            &lab,
            by,
            &format!("tokens create {name} --kind {kind}"),
            file,
        )
    };
    issue(FIRST, "operator:double", "operator", "double.token");
    issue("double.token", "operator:third", "operator", "third.token");
    let forge = "tokens create operator:second --kind operator";
    with(&lab, "third.token", forge).assert_failed(4, "is another person");
    with(&lab, SECOND, forge).success();
    with(&lab, FIRST, "tokens create operator:x").assert_failed(1, "--kind operator");
    let human = issue(FIRST, "human:double", "human", "human.token");
    let own_agent = issue(FIRST, "agent:own", "agent", "own.token");
    let doubles = ["double.token", "third.token"];
    let rule = "--principal * --device b1/register --ops write --effect require_approval";
    with(&lab, FIRST, &format!("grants add one {rule}")).success();

    // A person's request needs another person. An agent's needs any, its issuer too.
    let (id, collect) = ask(&human);
    for token in doubles.into_iter().chain([FIRST]) {
        approve(&lab, token, &id).assert_failed(4, "both count as operator:local");
    }
    assert_shows(with(&lab, FIRST, "approvals list"), 0, &["not by you"]);
    approve(&lab, SECOND, &id).success();
    collect().unwrap();
    let (id, collect) = ask(&own_agent);
    approve(&lab, "double.token", &id).success();
    collect().unwrap();
    with(&lab, FIRST, "evidence export --out record.jsonl").success();
    let record = fs::read_to_string(lab.scratch.path().join("record.jsonl")).unwrap();
    assert_eq!(record.matches("approvers_count_as").count(), 1);
    assert!(record.contains(r#""approvers_count_as":{"operator:double":"operator:local"}"#));

    with(&lab, FIRST, &format!("grants add two {rule} --approvers 2")).success();
    let (id, collect) = ask(&own_agent);
    approve(&lab, FIRST, &id).success();
    for token in doubles {
        approve(&lab, token, &id).assert_failed(4, "another person must too");
    }
    assert_eq!(collect().unwrap_err().code, Code::ApprovalRequired);
    approve(&lab, SECOND, &id).success();
    assert_eq!(
        collect().unwrap()["approvals"][1]["principal"],
        "operator:second"
    );

    // Only this facility's root key makes another person, and it needs no operator's token.
    let mut other = labfabric(&["init", "--facility", "demo", "--dir", "other"]);
    run(other.current_dir(&lab.scratch)).success();
    let add = |key: &str| format!("people add operator:new --root-key {key}/root.key");
    with(&lab, FIRST, &add("other")).assert_failed(4, "root key did not sign");
    let keyless = with(&lab, FIRST, "ca rotate --root-key absent --reason r");
    assert!(!keyless.stderr.contains("--take-from"), "{keyless:?}");
    keyless.assert_failed(2, "No such file");
    keep_token(&lab, "lab/viewer.token", &add("lab"), "new.token");
    let (id, collect) = ask(&own_agent);
    approve(&lab, FIRST, &id).success();
    approve(&lab, "new.token", &id).success();
    collect().unwrap();

    let settings = "version = 1\n[operator_accounts]\n\
        'operator:local' = { issuer = 'https://id.example', subject = '1' }";
    fs::write(lab.scratch.path().join("settings.toml"), settings).unwrap();
    with(&lab, FIRST, "settings settings.toml").assert_failed(1, "two people to count");
    takes_two(&lab, "settings settings.toml");
    takes_two(&lab, "join-token control c2");
    with(&lab, FIRST, "join-token control c2").assert_failed(1, "APPROVAL_REQUIRED");
    takes_two(&lab, "grants remove two");
    with(&lab, FIRST, "join-token control c2").success();
}

#[test]
fn a_run_is_signed_as_it_stands_and_its_report_and_the_verifier_say_so() {
    let lab = Lab::start(Lab::SMALL);
    let write = |value: u8| {
        agent(
            &lab,
            &format!("write b1/register value={value} --label run=7"),
        )
    };
    let read = |file: &str| fs::read_to_string(lab.scratch.path().join(file)).unwrap();
    write(1).success();
    let seen = printed(with(&lab, FIRST, "sign --label run=7 --json"), 0);
    let sign = "sign --label run=7 --as review --reason <b>sound</b>";
    write(2).success();
    let stale = format!(
        "{sign} --digest {}",
        seen["covers"]["digest"].as_str().unwrap()
    );
    with(&lab, FIRST, &stale).assert_failed(1, "now give the digest");
    agent(&lab, sign).assert_failed(4, "only a person signs");
    with(&lab, FIRST, "sign --label run=8 --as review").assert_failed(1, "has no receipt");
    let first = printed(with(&lab, FIRST, &format!("{sign} --json")), 0);
    let second = printed(
        with(&lab, SECOND, "sign --label run=7 --as approval --json"),
        0,
    );
    assert_eq!(first["covers"], second["covers"]);
    assert_eq!(first["covers"]["receipts"], 2);
    write(3).success();

    let said = [
        "review by operator:local at",
        "approval by operator:second at",
        "It covers 2 receipts, unchanged, and NOT the 1 receipt since",
    ];
    assert_shows(agent(&lab, "sign --label run=7"), 0, &said);
    with(&lab, FIRST, "data --label run=7 --out data.html").success();
    let report = read("data.html");
    assert!(said.iter().all(|it| report.contains(it)) && !report.contains("<b>sound"));
    with(
        &lab,
        FIRST,
        "evidence search --label run=7 --out found.html",
    )
    .success();
    assert!(read("found.html").contains(said[0]));

    let plan = json!({"version": 1, "name": "p", "revision": "1", "step": [
        {"name": "set", "device": "b1/register", "write": {"value": 4}},
        {"name": "wait", "delay_ms": 3_600_000},
    ]});
    fs::write(lab.scratch.path().join("plan.json"), plan.to_string()).unwrap();
    let id = with(&lab, FIRST, "plan run --detach plan.json").success();
    let sign = format!("sign --plan {} --as authorship", id.trim());
    with(&lab, FIRST, &sign).assert_failed(1, "has not ended");
    eventually(|| {
        (state(&lab, "b1/register")["value"] == 4)
            .then_some(())
            .ok_or("not yet")
    });
    with(&lab, FIRST, &format!("plan cancel {}", id.trim()));
    eventually(|| {
        Some(with(&lab, FIRST, &sign))
            .filter(|it| it.code == Some(0))
            .ok_or("not yet")
    });

    with(&lab, FIRST, "evidence export --out record.jsonl").success();
    let verified = with(
        &lab,
        FIRST,
        "evidence verify record.jsonl --trust lab/ca.pem",
    );
    assert!(!verified.stdout.contains("NOT be checked"), "{verified:?}");
    assert_shows(
        verified,
        0,
        &[&said[..], &["authorship by operator:local"]].concat(),
    );
}

#[test]
fn a_settings_file_drops_no_protection_unnoticed() {
    let lab = Lab::start(Lab::SMALL);
    let set = |text: &str, line: &str| {
        let file = lab.scratch.path().join("s.toml");
        fs::write(file, format!("version = 1\n{text}")).unwrap();
        with(&lab, FIRST, line)
    };
    let fresh = "fresh_sign_in = true";
    assert_shows(set(fresh, "validate s.toml"), 0, &["a valid settings"]);
    set(fresh, "settings s.toml").assert_failed(1, "no identity provider");

    // The member is no authority, so it gives no stamp.
    let url = lab.url("c1");
    let strict = format!("durability = 'quorum'\n[time_stamps]\nurl = '{url}'");
    set(&strict, "settings s.toml").success();
    let partial = set("retention_days = 40", "settings s.toml");
    let warning = "warning: the file leaves out durability, which was quorum and is now bench";
    assert!(partial.stderr.contains(warning), "{partial:?}");
    assert_shows(partial, 0, &["40 (was 365)", url]);
    let replaced = set("retention_days = 40", "settings s.toml --replace");
    assert!(replaced.stderr.contains("leaves out time_stamps"));
    assert_shows(replaced, 0, &["none (was http"]);

    let login = "login --token-file lab/viewer.token";
    let at_home = |line| {
        run(typed(&lab, "viewer", line)
            .env("XDG_CONFIG_HOME", lab.scratch.path().join("config"))
            .current_dir(&lab.scratch))
    };
    at_home(login).success();
    assert!(at_home("logout").stderr.contains("stays valid"));
}
