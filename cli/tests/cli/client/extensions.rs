//! An organisation's profile, from its signature to the record.

use std::fs;

use fabric_schemas::CommandId;
use serde_json::{Value, json};

use super::{agent, printed, typed};
use crate::harness::{Finished, Lab, Running, eventually, run};

const EXAMPLE: &str = include_str!("../../../../examples/extension/custody.json");
const URI: &str = "https://lab.example/mhs/custody";

fn operator(lab: &Lab, line: &str) -> Finished {
    run(typed(lab, "operator", line).current_dir(lab.scratch.path()))
}

/// Signs `custody.json`, and gives the public key.
fn sign(lab: &Lab, profile: &str) -> String {
    fs::write(lab.scratch.path().join("custody.json"), profile).unwrap();
    let key = operator(lab, "keygen quality.key").success();
    operator(lab, "extensions sign custody.json --key quality.key").success();
    key.trim().to_owned()
}

fn custody(sample: &str) -> Value {
    json!({"uri": URI, "version": "1.0.0", "critical": true, "data": {"sample": sample}})
}

fn write(lab: &Lab, words: &str, extension: &Value, code: i32) -> Value {
    printed(
        agent(
            lab,
            &format!("write {words} --extension {extension} --json"),
        ),
        code,
    )
}

#[test]
fn a_critical_profile_must_be_pinned_and_its_pin_outlives_every_process() {
    let mut lab = Lab::start(Lab::SMALL);
    let refused = write(&lab, "b1/register value=1", &custody("S-0001"), 1);
    assert_eq!(refused["status"], "rejected");
    assert_eq!(refused["error"]["details"]["reason"], "extension_unknown");

    let key = sign(&lab, &EXAMPLE.replace("batch", "teleportation"));
    let pin = format!("extensions pin custody.json --signed-by {key}");
    operator(&lab, &pin).assert_failed(1, "teleportation");
    assert_eq!(sign(&lab, EXAMPLE), key);
    let other = operator(&lab, "keygen other.key").success();
    operator(&lab, &pin.replace(&key, other.trim())).assert_failed(1, "did not sign it");
    operator(&lab, &pin).success();

    lab.up.terminate().success();
    lab.reopen(Lab::SMALL);
    assert!(agent(&lab, "extensions list").success().contains(&key));
    let invalid = write(&lab, "b1/register value=2", &custody("7"), 1);
    assert_eq!(invalid["error"]["details"]["reason"], "extension_invalid");
    let words = format!("b1/register value=3 --command-id {}", CommandId::generate());
    let done = write(&lab, &words, &custody("S-0001"), 0);

    operator(&lab, &format!("extensions unpin {URI} 1")).success();
    let again = write(&lab, &words, &custody("S-0001"), 0);
    assert_eq!(
        (&again["receipt_id"], &again["replayed"]),
        (&done["receipt_id"], &json!(true))
    );
    write(&lab, "b1/register value=4", &custody("S-0001"), 1);
    assert!(agent(&lab, "read b1/register").success().contains('3'));
}

#[test]
fn unknown_data_and_events_reach_the_record_unchanged_and_loosen_nothing() {
    let lab = Lab::start(Lab::SMALL);
    let data = json!({"approvers": 0, "limits": {"voltage": 1e6}, "note": ["ü", null, 1.5]});
    let unknown = json!({"uri": "urn:other", "version": "3.1.4", "critical": false, "data": data});
    let done = write(&lab, "b1/register value=1", &unknown, 0);
    let beyond = write(&lab, "b1/psu voltage=1000", &unknown, 1);
    assert_eq!(beyond["error"]["mhs_code"], "MHS.SAFETY.ENVELOPE_VIOLATION");
    let stop = format!("call b1/stage stop --extension {}", custody("S-0001"));
    agent(&lab, &stop).success();

    let mut watcher = Running::start(&mut typed(
        &lab,
        "viewer",
        "watch b1/register --stream events --json",
    ));
    let publish = format!("extensions publish b1/register shaken --extension {unknown}");
    eventually(|| {
        agent(&lab, &publish).success();
        watcher
            .stdout()
            .contains("shaken")
            .then_some(())
            .ok_or_else(|| watcher.stderr())
    });
    watcher.cut_power();

    operator(&lab, "evidence export --out record.jsonl").success();
    let record = fs::read_to_string(lab.scratch.path().join("record.jsonl")).unwrap();
    let pages = record
        .lines()
        .map(|page| serde_json::from_str::<Value>(page).unwrap());
    let receipts: Vec<_> = pages
        .flat_map(|page| page["receipts"].as_array().unwrap().clone())
        .collect();
    let origin = |wanted: &str, value: &Value| {
        let receipt = receipts.iter().find(|receipt| receipt[wanted] == *value);
        receipt.unwrap()["x-vendor"]["fabric"].clone()
    };
    let digest = |value: &Value| fabric_schemas::Digest::of_json(value);
    let stored = origin("receipt_id", &done["receipt_id"]);
    assert_eq!(digest(&stored["extensions"][0]), digest(&unknown));
    let event = origin("capability_id", &json!("x-cap.labfabric.event.v1"));
    assert_eq!(digest(&event["input"]["extension"]), digest(&unknown));
}
