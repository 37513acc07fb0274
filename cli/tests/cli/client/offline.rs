//! The commands that need no facility.

use std::fs;

use tempfile::TempDir;

use super::*;
use crate::harness::labfabric;

fn in_folder(folder: &TempDir, line: &str) -> Finished {
    let mut command = labfabric(&line.split(' ').collect::<Vec<_>>());
    run(command.current_dir(folder).env("HOME", folder.path()))
}

#[test]
fn validate_knows_each_kind_of_file_and_points_at_the_mistake() {
    let folder = TempDir::new().unwrap();
    let bench = "\u{feff}version = 1\r\ndata_dir = \"d\"\r\n[[device]]\r\nname = \"r\"\r\n";
    let psu = include_str!("../../../../drivers/profiles/psu.toml");
    for (name, text, code, saying) in [
        (
            "a.toml",
            &*format!("{bench}virtual = \"register\""),
            0,
            "a valid bench-config",
        ),
        (
            "b.toml",
            &format!("{bench}virtual = \"regster\""),
            1,
            "b.toml:3",
        ),
        (
            "c.toml",
            "version = 1\ndata_dir = \"d\"\n[api]\nlisen = 1",
            1,
            "c.toml:4",
        ),
        ("d.toml", psu, 0, "a valid profile"),
        (
            "e.json",
            r#"{"devices": {"psu": {"nonsense": 1}}}"#,
            1,
            "site-limits",
        ),
        ("f.json", r#"{"receipt_id": "1"}"#, 1, "[read as receipt]"),
        ("g.json", "{}", 1, "--as KIND"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
        assert_shows(
            in_folder(&folder, &format!("validate {name}")),
            code,
            &[saying],
        );
    }
    let both = printed(in_folder(&folder, "validate a.toml b.toml --json"), 1);
    assert_eq!(both["files"][0]["valid"], true);
    assert!(!folder.path().join("d").exists());
    in_folder(&folder, "validate missing.toml").assert_failed(2, "not a file");
}

#[test]
fn validate_holds_a_devices_limits_and_verbs_against_its_fields_and_classes() {
    let folder = TempDir::new().unwrap();
    let validate = |verb: &str, limits: Value| {
        let state = json!({"type": "object", "properties": {}});
        // A bench would refuse this kind of resource for the class, but the document is valid.
        let device = json!({
            "mhs_version": "1.0", "device_id": "mhs://other/oven", "display_name": "Oven",
            "instance_id": fabric_schemas::InstanceId::generate(), "mode": "hardware",
            "resources": [{"resource_id": "zone", "kind": "oven", "state_schema": state}],
            "capabilities": [{
                "capability_id": "cap.thermal.setpoint.v1", "resource": "zone",
                "verb": verb, "limits": limits,
            }],
            "safety": {
                "risk_class": "R2", "interlocks": [{"id": "door"}],
                "estop": {"kind": "hardware", "latching": true},
                "safe_state": {"description": "Cold.", "achieved_by": []},
            },
        });
        fs::write(folder.path().join("oven.json"), device.to_string()).unwrap();
        in_folder(&folder, "validate oven.json")
    };
    let limit = |field: &str, max: Value, unit: &str| json!({field: {"max": max, "unit": unit}});
    let field = "target_temperature";
    for (verb, limits, code, saying) in [
        ("write", limit(field, json!(90), "Cel"), 0, "a valid device"),
        ("write", limit("target", json!(90), "Cel"), 1, field),
        ("write", limit(field, json!(90), "K"), 1, "Cel"),
        ("write", limit(field, json!([90, 80]), "Cel"), 1, field),
        ("read", json!({}), 1, "its verb is not its class's"),
    ] {
        assert_shows(validate(verb, limits), code, &[saying]);
    }
}

#[test]
fn discover_lists_only_what_was_named_and_launches_nothing() {
    let folder = TempDir::new().unwrap();
    assert_shows(
        in_folder(&folder, "discover"),
        0,
        &["No endpoint is listed"],
    );
    let file = folder.path().join(".mhs/endpoints.json");
    fs::create_dir(file.parent().unwrap()).unwrap();
    let listed = r#"{"transport": "stdio", "command": ["/bin/mkdir", "ran"], "cwd": "x"}"#;
    fs::write(&file, format!(r#"{{"endpoints": [{listed}]}}"#)).unwrap();
    let found = printed(in_folder(&folder, "discover --json"), 0)["endpoints"].take();
    assert_eq!(found.as_array().unwrap().len(), 1);
    assert_eq!(found[0]["cwd"], file.with_file_name("x").to_str().unwrap());
    assert!(found[0]["reachable"].is_null() && !folder.path().join("ran").exists());
    fs::write(&file, r#"{"endpoints": [{"transport": "http"}]}"#).unwrap();
    in_folder(&folder, "discover").assert_failed(2, "needs a `url`");
}

#[test]
fn run_names_an_interpreter_that_cannot_run_the_sdk() {
    let folder = TempDir::new().unwrap();
    for python in ["./missing", "/bin/false"] {
        let finished = in_folder(&folder, &format!("run --python {python} script.py"));
        assert_shows(finished, 2, &[python, "cannot run the SDK", "pip install"]);
    }
}
