//! Searching the record, with its index whole, deleted, damaged and out of reach.

use std::fs;
use std::path::Path;

use fabric_facade::client::Client;
use fabric_schemas::CommandId;
use serde_json::json;

use super::*;
use crate::harness::{Running, rpc};

const SEARCH: &str = "x-fabric.evidence.search";
/// More than fill one block of the index.
const FILLERS: usize = 300;
const WRITERS: usize = 8;

/// `count` writes to the register, in a session with these labels.
pub fn fill(lab: &Lab, labels: Value, count: usize) {
    let client = lab.client("agent", "c1");
    let params = json!({"x-fabric": {"labels": labels}});
    let session = rpc(&client, "mhs.session.open", params).unwrap();
    let write = |value: usize| {
        let params = json!({
            "session_id": session["session_id"], "device_id": "mhs://demo/b1/register",
            "resource_id": "main", "patch": {"value": value},
            "command_id": CommandId::generate(), "deadline_ms": 60_000,
        });
        rpc(&client, "mhs.resource.write", params).unwrap();
    };
    // Several at a time share the bench's syncs.
    std::thread::scope(|scope| {
        for first in 0..WRITERS {
            scope.spawn(move || (first..count).step_by(WRITERS).for_each(write));
        }
    });
}

#[track_caller]
fn search(lab: &Lab, conditions: &str) -> Value {
    printed(
        agent(lab, &format!("evidence search {conditions} --json")),
        0,
    )
}

fn each(found: &Value, member: &str) -> Vec<Value> {
    let receipts = found["receipts"].as_array().unwrap().iter();
    receipts.map(|it| it[member].clone()).collect()
}

#[track_caller]
fn until_indexed(lab: &Lab) {
    let client = lab.client("agent", "c1");
    eventually(|| match rpc(&client, SEARCH, json!({"limit": 1})) {
        Ok(found) if found["indexed_seq"] == 256 && found["indexing"] == false => Ok(()),
        other => Err(other),
    });
}

#[test]
fn a_search_finds_receipts_whatever_becomes_of_its_index() {
    let mut lab = Lab::start(Lab::SMALL);
    let write = "write b1/psu voltage=1.5 --label run=42 --label sample=A7 --json";
    let written = printed(agent(&lab, write), 0);
    let refused = printed(
        agent(&lab, "write b1/psu voltage=48 --label run=42 --json"),
        1,
    );
    let ids = [&refused, &written].map(|it| it["receipt_id"].clone());
    // Found at once, though the bench ships them behind its answer.
    assert_eq!(each(&search(&lab, "--label run=42"), "receipt_id"), ids);
    fill(&lab, json!({"run": "43"}), FILLERS);
    until_indexed(&lab);

    let found = |lab: &Lab, conditions: &str| each(&search(lab, conditions), "receipt_id");
    let (id, at) = (&written["command_id"], &refused["accepted_at"]);
    let (id, at) = (id.as_str().unwrap(), at.as_str().unwrap());
    for (conditions, expected) in [
        ("--label run=42 --label sample=A7", &ids[1..]),
        (
            "--device b1/psu --status failed,rejected,unknown --since 8h",
            &ids[..1],
        ),
        (
            "--principal agent:demo -d psu --capability cap.device.configure.v1",
            &ids,
        ),
        (&format!("--command-id {id}"), &ids[1..]),
        (&format!("--label run=42 --since {at}"), &ids[..1]),
        (&format!("--label run=42 --until {at}"), &ids[1..]),
        (
            "--principal agent:demo --since 2025-01-01 --until 2025-02-01",
            &[],
        ),
    ] {
        assert_eq!(found(&lab, conditions), expected, "{conditions}");
    }
    let shown = ["b1/psu", "rejected", "run=42, sample=A7"];
    assert_shows(agent(&lab, "evidence search --label run=42"), 0, &shown);
    assert_shows(agent(&lab, "evidence search"), 0, &["stopped after 50"]);
    pages_hold_what_an_export_holds(&lab);
    a_caller_sees_only_what_it_may_read(&lab);
    mistakes_are_named(&lab);

    let folder = Path::new(lab.process("c1")["dir"].as_str().unwrap()).join("data/search-index");
    lab.kill("c1");
    let restarted = |lab: &Lab, is_indexed: bool| -> Running {
        let member = lab.restart("c1");
        let client = lab.client("agent", "c1");
        eventually(|| rpc(&client, SEARCH, json!({})));
        if is_indexed {
            until_indexed(lab);
        }
        assert_eq!(found(lab, "--label run=42"), ids);
        assert_eq!(search(lab, "--label run=43 -n 1000")["count"], FILLERS);
        member
    };
    fs::remove_dir_all(&folder).unwrap();
    restarted(&lab, true).terminate().success();
    for file in ["db", "conf"].map(|name| folder.join(name)) {
        let scrambled: Vec<_> = fs::read(&file).unwrap().iter().map(|it| !it).collect();
        fs::write(file, scrambled).unwrap();
    }
    restarted(&lab, true).terminate().success();

    fs::remove_dir_all(&folder).unwrap();
    fs::write(&folder, "in the way").unwrap();
    let mut member = restarted(&lab, false);
    assert_shows(agent(&lab, "evidence search -n 1"), 0, &["still indexing"]);
    member.until(|it| it.stderr().find("search index will be rebuilt").ok_or(()));
    eventually(|| {
        agent(&lab, "write b1/register value=1")
            .code
            .filter(|it| *it == 0)
            .ok_or(())
    });
    fs::remove_file(&folder).unwrap();
    until_indexed(&lab);

    lab.kill("b1");
    let without_bench = search(&lab, "--label run=42");
    assert_eq!(without_bench["pending"], json!(["b1"]));
    assert_eq!(each(&without_bench, "receipt_id"), ids);
}

fn pages_hold_what_an_export_holds(lab: &Lab) {
    let client = lab.client("viewer", "c1");
    let (mut cursor, mut paged) = (Value::Null, Vec::new());
    for _ in 0..FILLERS {
        let mut page = rpc(&client, SEARCH, json!({"limit": 70, "cursor": cursor})).unwrap();
        assert_eq!(page["first_seq"], 1);
        paged.append(page["receipts"].as_array_mut().unwrap());
        cursor = page["cursor"].take();
        if cursor.is_null() {
            break;
        }
    }
    paged.reverse();
    let exported = rpc(&client, "mhs.evidence.export", json!({})).unwrap();
    assert!(paged.len() > FILLERS);
    assert!(exported["receipts"].as_array().unwrap().starts_with(&paged));
}

fn a_caller_sees_only_what_it_may_read(lab: &Lab) {
    let operator = lab.client("operator", "c1");
    let principal = json!({"principal": {"id": "agent:psu", "kind": "agent"}});
    let token = rpc(&operator, "x-fabric.tokens.create", principal).unwrap();
    // Its patterns cover the control device, and still it may not read every device.
    for (id, device, effect) in [("all", "*", "allow"), ("but", "b1/register", "deny")] {
        let grant = json!({
            "id": id, "principal": "agent:psu", "device": device, "capability": "*",
            "ops": ["read"], "effect": effect,
        });
        rpc(&operator, "x-fabric.grants.add", grant).unwrap();
    }
    let client = Client::new([lab.url("c1")], token["token"].as_str(), None).unwrap();
    let found = rpc(&client, SEARCH, json!({"limit": 1000})).unwrap();
    let devices = each(&found, "device_id");
    assert!(devices.contains(&json!("mhs://demo/b1/psu")) && found["restricted"] == true);
    for hidden in ["mhs://demo/b1/register", "mhs://demo/control"] {
        assert!(!devices.contains(&json!(hidden)));
        let error = rpc(&client, SEARCH, json!({"device_id": hidden})).unwrap_err();
        assert_eq!(error.code.to_string(), "MHS.DEVICE.UNKNOWN");
    }
    let acts = search(lab, "--device control --principal operator:local");
    assert!(each(&acts, "capability_id").contains(&json!("x-cap.labfabric.token_created.v1")));
}

fn mistakes_are_named(lab: &Lab) {
    for (params, cause) in [
        (json!({"label": {"run": "42"}}), "unknown field `label`"),
        (json!({"limit": 1001}), "1 to 1000"),
        (json!({"statuses": ["running"]}), "only outcomes"),
        (json!({"since": "yesterday"}), "RFC 3339"),
        (json!({"cursor": 1u64 << 40}), "past this member's last"),
    ] {
        let error = rpc(&lab.client("agent", "c1"), SEARCH, params).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
    for (conditions, cause) in [
        ("--since 2026", "a time ago"),
        ("--since 2026-01-02 --until 2026-01-02", "not after"),
        ("--status done", "completed"),
        ("--format csv", "--out"),
        ("-n 1001", "--out FILE"),
    ] {
        agent(lab, &format!("evidence search {conditions}")).assert_failed(2, cause);
    }
}
