//! A member's alarms, and the steps for each.

use std::fs;
use std::path::Path;

use fabric_schemas::CommandId;
use serde_json::{Value, json};

use super::{Operator, count};
use crate::client::artifacts::add_camera;
use crate::harness::{Lab, eventually};

/// Flips one bit in every copy of `text`.
fn flip(file: &Path, text: &str) {
    let mut bytes = fs::read(file).unwrap();
    let copies = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(text.as_bytes()));
    let copies: Vec<_> = copies.collect();
    assert!(!copies.is_empty());
    for at in copies {
        bytes[at] ^= 1;
    }
    fs::write(file, bytes).unwrap();
}

impl Operator {
    fn until_alarm(&self, naming: &str) {
        self.until_status(|status| {
            let alarm = &status["alarms"][0];
            alarm["kind"] == "damage" && alarm["message"].to_string().contains(naming)
        });
    }

    fn until_no_alarm(&self) {
        self.until_status(|status| status["alarms"] == json!([]));
    }
}

#[test]
fn a_member_whose_deny_grant_was_flipped_never_forgets_it_and_repairs_itself() {
    let mut operator = Operator::at(&["--controls", "3", "--benches", "1"]);
    operator.until_voters(&["c1", "c2", "c3"]);
    let deny =
        "grants add no-laser --principal agent:barred --device b1/laser --ops invoke --effect deny";
    operator.types("c1", deny).success();
    operator.urls = vec![operator.lab.url("c3").to_owned()];
    let grants = operator.ask("x-fabric.grants.list", json!({})).unwrap();
    operator.lab.kill("c3");
    flip(&operator.lab.dir.join("c3/data/state.redb"), "agent:barred");

    let mut c3 = operator.lab.restart("c3");
    let first_answer = c3.until(|_| operator.ask("x-fabric.grants.list", json!({})));
    assert_eq!(first_answer, grants);
    let search = "evidence search --capability x-cap.labfabric.member_repaired.v1 --json";
    c3.until(|_| {
        let found = operator.types("c3", search);
        found
            .stdout
            .contains("state.redb is damaged")
            .then_some(())
            .ok_or(found)
    });
    assert!(operator.lab.dir.join("c3/data/damaged/state.redb").exists());

    // Without c1, a session opens only if c3 votes again.
    operator.until_voters(&["c1", "c2", "c3"]);
    operator.until_no_alarm();
    operator.lab.kill("c1");
    operator.until_b1_writes();
}

#[test]
fn a_lone_member_with_a_damaged_log_says_so_passes_stops_and_is_restored() {
    let mut operator = Operator::at(Lab::SMALL);
    let receipt = operator.until_b1_writes();
    let session = operator.session();
    let switch = |operator: &Operator, enabled: bool| {
        let params = json!({
            "session_id": session, "command_id": CommandId::generate(), "deadline_ms": 60_000,
            "device_id": "mhs://demo/b1/psu", "resource_id": "output", "patch": {"enabled": enabled},
        });
        operator.ask("mhs.resource.write", params)
    };
    assert_eq!(switch(&operator, true).unwrap()["status"], "completed");
    operator.record("c1");
    // The entry that this adds syncs the receipts to the state too.
    operator.session();
    operator.lab.kill("c1");
    fs::write(operator.lab.dir.join("c1/data/raft-log.redb"), "").unwrap();

    let mut c1 = operator.lab.restart("c1");
    operator.until_alarm("raft-log.redb");
    let status = operator.types("c1", "status").stdout;
    assert!(status.contains("ALARM (damage) c1: "), "{status}");
    let doctor = operator.types("c1", "doctor");
    assert!(doctor.code == Some(1) && doctor.stdout.contains("raft-log.redb is damaged"));
    operator
        .types("c1", "write b1/register value=2")
        .assert_failed(3, "raft-log.redb is damaged");
    operator.until_status(|status| status["benches"][0]["linked"] == true);
    assert!(switch(&operator, true).unwrap_err().has_reason("damaged"));
    assert_eq!(switch(&operator, false).unwrap()["status"], "completed");
    operator
        .types("c1", "estop --device b1/stage smoke")
        .success();

    c1.terminate().success();
    operator
        .types("c1", "backup --config control.toml --out facility.backup")
        .success();
    let _restored = operator.restore("c1");
    operator.until_b1_writes();
    operator.until_no_alarm();
    let record = operator.record("c1");
    assert_eq!(count(&record, "receipt_id", &receipt["receipt_id"]), 1);
    assert!(
        operator
            .types("c1", "status b1/stage")
            .success()
            .contains("LATCHED")
    );
}

#[test]
fn a_file_of_which_nobody_has_a_copy_is_an_alarm_until_it_is_put_back_or_given_up() {
    let mut operator = Operator::at(Lab::SMALL);
    let _stays = add_camera(&operator.lab);
    let captured = operator.types("c1", "call b1/camera snap --json").success();
    let captured: Value = serde_json::from_str(&captured).unwrap();
    let digest = captured["artifacts"][0]["digest"].as_str().unwrap();
    let name = format!("data/artifacts/{}", digest.trim_start_matches("sha256:"));
    let (folder, download) = (
        operator.folder("c1"),
        format!("artifact b1/camera {digest} --out frame.png"),
    );
    let file = folder.join(&name);
    operator
        .types("c1", "backup --out facility.backup")
        .success();
    let sound = eventually(|| fs::read(&file));
    operator.lab.kill("b1");

    fs::write(&file, &sound[1..]).unwrap();
    assert_ne!(operator.types("c1", &download).code, Some(0));
    operator.until_alarm(&name);
    operator
        .brings_root_key("c1")
        .types(
            "c1",
            "restore --from facility.backup --root-key root.key --dir unpacked",
        )
        .success();
    fs::copy(folder.join("unpacked").join(&name), folder.join("copied")).unwrap();
    fs::rename(folder.join("copied"), &file).unwrap();
    operator.until_no_alarm();
    operator.types("c1", &download).success();
    assert!(fs::read(folder.join("frame.png")).unwrap() == sound);

    fs::write(&file, "").unwrap();
    assert_ne!(operator.types("c1", &download).code, Some(0));
    operator.until_alarm(&name);
    fs::remove_file(file.with_extension("damaged")).unwrap();
    operator.until_no_alarm();
}
