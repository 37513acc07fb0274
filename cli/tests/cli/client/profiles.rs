//! Writing a profile: showing one, checking it, probing it and playing its transcript.

use std::fs;

use tempfile::TempDir;

use crate::harness::{Finished, Running, labfabric, run};

const METER: &str = r#"
version = 1
name = "meter"
title = "Meter"
risk = "R0"

[text]
timeout_ms = 60000
identity = { query = "*IDN?", contains = "ACME" }
error_queue = "SYST:ERR?"

[[resource]]
name = "main"
kind = "instrument.dmm"

[[resource.property]]
name = "level"
unit = "V"
wire.query = "READ?"
"#;

fn profile(folder: &TempDir, arguments: &[&str]) -> Finished {
    run(labfabric(&[&["profile"], arguments].concat()).current_dir(folder))
}

/// The process, and the address that it printed.
fn replay(folder: &TempDir, arguments: &[&str]) -> (Running, String) {
    let mut command = labfabric(&[&["profile", "replay"], arguments].concat());
    let mut playing = Running::start(command.current_dir(folder));
    let address = playing.until_it_says("\n").trim().to_owned();
    (playing, address)
}

#[test]
fn a_bundled_profile_is_shown_and_all_mistakes_in_a_copy_are_listed() {
    let folder = TempDir::new().unwrap();
    assert!(
        profile(&folder, &["show"])
            .success()
            .contains("Bench power supply")
    );
    let psu = profile(&folder, &["show", "psu"]).success();
    assert_eq!(psu, include_str!("../../../../drivers/profiles/psu.toml"));
    let edited = (psu.replacen("wire.set", "wire.sett", 1)).replace("safe = false", "safe = 0");
    fs::write(folder.path().join("p.toml"), edited).unwrap();
    let checked = profile(&folder, &["check", "p.toml"]);
    checked.assert_failed(1, "did you mean `set`");
    checked.assert_failed(1, "type boolean");
    assert_eq!(checked.stderr.lines().count(), 2);
}

#[test]
fn a_probe_asks_the_error_queue_and_its_transcript_stands_in_for_the_instrument() {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let by_hand =
        "> *IDN?\\n\n< ACME 1\\n\n> READ?\\n\n< 1.5\\n\n> SYST:ERR?\\n\n< 0 No Error\\n\n";
    write("meter.toml", METER);
    write("by-hand.txt", by_hand);
    let (mut instrument, address) = replay(&folder, &["by-hand.txt"]);
    profile(
        &folder,
        &["probe", "meter.toml", &address, "--save", "saved.txt"],
    )
    .success();
    instrument.terminate().success();

    let (mut copy, address) = replay(&folder, &["saved.txt", "--pty", "port"]);
    let probed = profile(&folder, &["probe", "meter.toml", &address]).success();
    assert!(probed.contains("main.level = 1.5 V"), "{probed}");
    write(
        "other.toml",
        &format!("{}wire.timeout_ms = 50", METER.replace("READ?", "MEAS?")),
    );
    let probed = profile(&folder, &["probe", "other.toml", &address]);
    assert!(
        probed
            .stdout
            .contains("(BAD): the instrument did not answer"),
        "{probed:?}"
    );
    copy.terminate().assert_failed(1, "no answer to MEAS?\\n");

    let entries = "> SYST:ERR?\\n\n< -113,\"Undefined header\"\\n\n> SYST:ERR?\\n\n< 0 No Error\\n";
    write("erring.txt", &format!("{by_hand}{entries}"));
    let (_erring, address) = replay(&folder, &["erring.txt"]);
    let probed = profile(&folder, &["probe", "meter.toml", &address]);
    probed.assert_failed(1, "error queue");
    assert!(probed.stdout.contains("error: -113"), "{probed:?}");
}

#[test]
fn a_value_that_its_profile_calls_invalid_does_not_fail_a_probe() {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write(
        "off.txt",
        "> *IDN?\\n\n< ACME 1\\n\n> READ?\\n\n< 1.5\\n\n> OUTP?\\n\n< 0\\n\n\
         > SYST:ERR?\\n\n< 0 No Error\\n\n",
    );
    let (_instrument, address) = replay(&folder, &["off.txt"]);
    for (keys, code) in [
        ("wire.valid = { query = 'OUTP?', equals = 1 }", 0),
        ("wire.no_value = [1.5]", 0),
        ("wire.no_value = [9]\nwire.reply = 'V={value}'", 1),
        ("wire.no_value = [9]\nwire.times = { query = 'OUTP?' }", 1),
    ] {
        write("meter.toml", &format!("{METER}{keys}"));
        let probed = profile(&folder, &["probe", "meter.toml", &address]);
        assert!(probed.stdout.contains("no value (BAD)"), "{probed:?}");
        assert_eq!(probed.code, Some(code), "{probed:?}");
    }
}
