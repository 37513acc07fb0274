//! Exporting and verifying evidence.

use std::fs;

use fabric_schemas::{CommandId, Digest};
use serde_json::json;

use super::*;
use crate::harness::rpc;

#[test]
fn an_export_verifies_until_it_is_altered_or_cut() {
    let mut lab = Lab::start(Lab::SMALL);
    let folder = lab.scratch.path().to_owned();
    let here = |lab: &Lab, line: &str| run(typed(lab, "agent", line).current_dir(&folder));
    let save = |name: &str, text: &str| fs::write(folder.join(name), text).unwrap();
    let load = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    let verify =
        |lab: &Lab, line: &str| here(lab, &format!("evidence verify --trust lab/ca.pem {line}"));

    here(&lab, "evidence export --out early").success();
    save(
        "receipt",
        &agent(&lab, "write b1/register label=original --json").success(),
    );
    write_past_one_page(&lab);
    let exported = printed(here(&lab, "evidence export --out late --json"), 0);
    assert!(exported["pages"].as_u64().unwrap() > 1);
    let verified = printed(
        verify(&lab, "late --witness early --witness receipt --json"),
        0,
    );
    assert_eq!(verified["receipts"], exported["receipts"]);
    assert_eq!(
        (&verified["signed_by"], &verified["witnesses"]),
        (&json!("c1"), &json!(2))
    );
    here(&lab, "evidence export --out own -d b1/register").success();
    assert_shows(verify(&lab, "own --witness receipt"), 0, &["b1's chain"]);

    verify(&lab, "early --witness late").assert_failed(1, "cut off");
    verify(&lab, "early --witness receipt").assert_failed(1, "is not among");
    let late = load("late");
    let receipt: Value = serde_json::from_str(&load("receipt")).unwrap();
    save("altered", &late.replacen("original", "doctored", 1));
    verify(&lab, "altered").assert_failed(1, receipt["receipt_id"].as_str().unwrap());
    save("page", late.lines().next().unwrap());
    assert_shows(verify(&lab, "page"), 5, &["PARTIAL"]);
    verify(&lab, "missing").assert_failed(2, "cannot read");
    here(&lab, "evidence verify late --trust receipt").assert_failed(2, "not a CA");
    assert_shows(here(&lab, "validate receipt"), 0, &["a valid receipt"]);

    let fetch = format!(
        "artifact b1/thermo {} --out late",
        Digest::of_bytes(b"none")
    );
    here(&lab, &fetch).assert_failed(1, "MHS.EVIDENCE.UNKNOWN");
    let files = || fs::read_dir(&folder).unwrap().count();
    let before = files();
    lab.kill("c1");
    here(&lab, "evidence export --out late").assert_failed(3, "no endpoint answered");
    assert!(load("late") == late && files() == before);
}

/// Refusals are receipts too, and the quickest to come by. Like ones would meet a runaway control.
fn write_past_one_page(lab: &Lab) {
    let client = lab.client("agent", "c1");
    let session = rpc(&client, "mhs.session.open", json!({})).unwrap();
    for n in 0..1300 {
        let params = json!({
            "session_id": session["session_id"],
            "device_id": "mhs://demo/b1/register",
            "resource_id": "main",
            "patch": {"value": 2_000_000_000 + n},
            "command_id": CommandId::generate(),
            "deadline_ms": 60_000,
        });
        rpc(&client, "mhs.resource.write", params).unwrap();
    }
}
