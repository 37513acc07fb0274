//! What earlier versions stored opens, whole, in this one.
//!
//! Each archive in `tests/formats` was written by a script there, with the first version of its
//! format. Its keys and tokens belong to that facility alone.

mod killed;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Finished, Running, Turn, labfabric, run, up};

fn unpack(archive: &str) -> TempDir {
    let scratch = TempDir::new().unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats");
    let mut tar = Command::new("tar");
    run(tar
        .arg("-xf")
        .arg(folder.join(archive))
        .current_dir(&scratch))
    .success();
    scratch
}

#[test]
fn the_data_folders_evidence_and_backup_of_format_2_open_and_verify() {
    let (_turn, scratch) = (Turn::take(), unpack("2.tar.gz"));
    let parse = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    let mut facility = Running::start(&mut up(&scratch.path().join("lab"), &["--json"]));
    let ready = parse(facility.until_it_says("\n"));
    let types = |line: &str| -> Finished {
        let mut command = labfabric(&line.split(' ').collect::<Vec<_>>());
        command.env("MHS_ENDPOINTS", ready["url"].as_str().unwrap());
        run(command
            .env("MHS_TOKEN_FILE", "kept.token")
            .current_dir(&scratch))
    };

    let witnesses = "--trust lab/ca.pem --witness checkpoint.json --witness dose.json";
    let kept = parse(types(&format!("evidence verify record.jsonl {witnesses} --json")).success());
    assert!(
        kept["partial"] == false && kept["sealed"]["b1"].as_u64() >= Some(2),
        "{kept}"
    );
    // No signature of the first release covered the end of an export.
    assert_eq!(kept["end"], "stated");

    let dose = parse(fs::read_to_string(scratch.path().join("dose.json")).unwrap());
    let id = dose["command_id"].as_str().unwrap();
    let again = format!(
        "call b1/pump pump volume=70 flow_rate=1000 direction=forward --command-id {id} --json"
    );
    assert_eq!(
        parse(types(&again).success())["receipt_id"],
        dose["receipt_id"]
    );
    let status = |device: &str| {
        parse(types(&format!("status b1/{device} --json")).success())["devices"][0].take()
    };
    assert_eq!(status("pump")["cumulative"][0]["used"], 70.0);
    assert_eq!(status("psu")["lockouts"][0]["reason"], "rewiring");
    assert_eq!(status("stage")["estop"]["engaged"], true);
    assert!(types("limits list").success().contains("5/10"));
    assert!(
        types("evidence search --label run=1 --json")
            .success()
            .contains(id)
    );

    let tokens = parse(types("tokens list --json --token-file lab/operator.token").success());
    let mut holders = tokens["tokens"].as_array().unwrap().iter();
    assert!(holders.all(|it| it["holder"]["name"] == "operator:local"));

    types("write b1/register value=1").success();
    types("evidence export --out now.jsonl --token-file lab/viewer.token").success();
    types(&format!(
        "evidence verify now.jsonl {witnesses} --witness record.jsonl"
    ))
    .success();

    // The members give up the root key. Until then, no one else could open an encrypted backup.
    let root_key = fs::read_to_string(scratch.path().join("lab/c1/data/authority.json")).unwrap();
    let root_key = parse(root_key)["key_pem"].take();
    let root_key = root_key.as_str().unwrap().lines().nth(2).unwrap();
    let holders = || {
        let mut grep = Command::new("grep");
        run(grep.args(["-rlF", root_key, "."]).current_dir(&scratch)).stdout
    };
    let operator = |line: &str| types(&format!("{line} --token-file lab/operator.token"));
    assert!(
        operator("backup --out plain")
            .stderr
            .contains("NOT encrypted")
    );
    assert!(holders().contains("./plain") && holders().contains("./lab/c1/data/"));
    operator("ca rotate --root-key root.key --reason moved").assert_failed(2, "--take-from");
    let warns = || {
        operator("doctor --config lab/c1/control.toml")
            .stdout
            .contains("holds the root key")
    };
    assert!(warns());
    let step = "ca rotate --root-key root.key --take-from data --reason root-key-moved";
    for _resumed in [false, true] {
        operator(&step.replace("data", "lab/c1/data")).success();
    }
    assert!(!warns());
    operator("people add operator:second --root-key root.key").success();
    let listed = operator("tokens list --json").success();
    assert!(listed.contains(r#""holder":{"name":"operator:second"}"#));
    operator("backup --out later.backup").success();
    let mut holders: Vec<_> = holders().lines().map(str::to_owned).collect();
    holders.sort();
    assert_eq!(holders, ["./facility.backup", "./plain", "./root.key"]);
    types("write b1/register value=2").success();
    operator("evidence export --out later.jsonl").success();
    types(&format!(
        "evidence verify later.jsonl {witnesses} --witness now.jsonl"
    ))
    .success();
    facility.terminate().success();

    for line in [
        "restore --from facility.backup --dir restored",
        "restore --from plain --dir unencrypted",
        "restore --from later.backup --from facility.backup --root-key root.key --dir both",
    ] {
        assert!(types(line).success().contains("Restored mhs://demo"));
    }
    let read = |name| fs::read_to_string(scratch.path().join(name)).unwrap();
    assert_eq!(read("restored/root.key"), read("root.key"));
    assert_eq!(read("restored/ca.pem"), read("lab/ca.pem"));
    assert!(!read("restored/data/authority.json").contains(root_key));
}
