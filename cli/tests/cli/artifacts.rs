//! A large artifact on its way from an instrument to its caller.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use fabric_schemas::Digest;
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Lab, eventually, run};

const FRAME_BYTES: usize = 32 * 1024 * 1024;
const CAMERA: &str = r#"
version = 1
name = "camera"
title = "A camera with large frames"
risk = "R1"

[text]
timeout_ms = 30000
identity = { query = "*IDN?", contains = "CAMERA" }

[stop]
safe_state = "The shutter is closed."
wire.send = ["CLOSE"]

[[resource]]
name = "sensor"
kind = "thermal.zone"

[[resource.property]]
name = "temperature"
unit = "Cel"
wire.query = "TEMP?"

[[resource.action]]
capability = "x-cap.test.frame.v1"
summary = "Takes a frame."

[[resource.action.output]]
name = "frame"
type = "string"
wire.query = "FRAME?"
wire.block = "application/octet-stream"
"#;

/// Serves the camera until the test ends, and gives its address.
fn camera(frame: Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    let block = [format!("#8{}", frame.len()).as_bytes(), &frame, b"\n"].concat();
    std::thread::spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            for line in BufReader::new(&stream).lines().map_while(Result::ok) {
                let reply: &[u8] = match line.trim() {
                    "*IDN?" => b"CAMERA\n",
                    "TEMP?" => b"20\n",
                    "FRAME?" => &block,
                    _ => b"",
                };
                let _unless_it_has_hung_up = (&stream).write_all(reply);
            }
        }
    });
    address
}

/// The most memory that the process has had, in bytes.
fn peak_memory(lab: &Lab, name: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", lab.process(name)["pid"])).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = peak.unwrap().trim().strip_suffix(" kB").unwrap();
    kibibytes.parse::<usize>().unwrap() * 1024
}

#[test]
fn no_process_holds_a_large_artifact_whole() {
    let (scratch, frame) = (
        TempDir::new().unwrap(),
        b"0123456789\n#abcd".repeat(FRAME_BYTES / 16),
    );
    let (profile, digest) = (scratch.path().join("camera.toml"), Digest::of_bytes(&frame));
    fs::write(&profile, CAMERA).unwrap();
    let attach = format!("{}={}", profile.display(), camera(frame));
    let lab = Lab::start(&[Lab::SMALL, &["--attach", &attach]].concat());
    let types = |line: &[&str]| run(&mut lab.command("operator", line)).success();
    types(&["write", "b1/register", "value=1"]);
    let before = ["b1", "c1"].map(|name| (name, peak_memory(&lab, name)));

    let receipt = types(&["call", "b1/camera", "x-cap.test.frame.v1", "--json"]);
    let receipt: Value = serde_json::from_str(&receipt).unwrap();
    assert_eq!(receipt["artifacts"][0]["digest"], digest.to_string());
    eventually(|| fs::metadata(lab.dir.join("c1/data/artifacts").join(digest.hex())));
    let saved = scratch.path().join("frame");
    types(&[
        "artifact",
        "b1/camera",
        &digest.to_string(),
        "--out",
        saved.to_str().unwrap(),
    ]);
    assert_eq!(Digest::of_bytes(&fs::read(saved).unwrap()), digest);

    for (name, before) in before {
        let growth = peak_memory(&lab, name) - before;
        assert!(growth < FRAME_BYTES, "{name} grew by {growth} bytes");
    }
}
