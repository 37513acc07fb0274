//! An artifact goes to whoever may read its receipt.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{fs, thread};

use super::*;

const PROFILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/camera.toml");

/// The port of a camera that serves one connection.
fn camera() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        let (line, _) = listener.accept().unwrap();
        for request in BufReader::new(&line).lines().map_while(Result::ok) {
            let reply = match request.as_str() {
                "*IDN?" => "ACME,CAMERA",
                "EXP?" => "0",
                "FRAME?" => "#15frame",
                _ => continue,
            };
            writeln!(&line, "{reply}").unwrap();
        }
    });
    port
}

/// Gives `b1` a camera, whose `snap` makes the artifact `frame`. The result takes it away again.
pub fn add_camera(lab: &Lab) -> impl FnOnce(&Lab) + use<> {
    let file = format!("{}/bench.toml", lab.process("b1")["dir"].as_str().unwrap());
    let (without, port) = (fs::read_to_string(&file).unwrap(), camera());
    let reload = move |lab: &Lab, text: &str| {
        fs::write(&file, text).unwrap();
        run(&mut typed(
            lab,
            "operator",
            &format!("reload --config {file}"),
        ))
        .success();
    };
    let table = format!(
        "[[device]]\nname = 'camera'\nprofile = '{PROFILE}'\n\
         address = 'tcp://127.0.0.1:{port}'\nmode = 'simulated'\n"
    );
    reload(lab, &format!("{without}\n{table}"));
    move |lab: &Lab| reload(lab, &without)
}

#[test]
fn whoever_may_read_a_receipt_can_fetch_its_artifact_after_the_device_has_left() {
    let mut lab = Lab::start(Lab::SMALL);
    let folder = lab.scratch.path().to_owned();
    let by = |lab: &Lab, role: &str, line: &str| run(typed(lab, role, line).current_dir(&folder));
    let remove_camera = add_camera(&lab);
    for (who, device, ops) in [("taker", "camera", "invoke"), ("other", "psu", "read")] {
        let token = by(&lab, "operator", &format!("tokens create agent:{who}")).success();
        fs::write(folder.join(who), token).unwrap();
        let rule = format!("--principal agent:{who} --device b1/{device} --ops {ops}");
        by(&lab, "operator", &format!("grants add {who} {rule}")).success();
    }
    let receipt = printed(by(&lab, "agent", "call b1/camera snap --json"), 0);
    let digest = receipt["artifacts"][0]["digest"].as_str().unwrap();
    let fetch = format!("artifact b1/camera {digest} --out frame");
    let readers_get_it = |lab: &Lab| {
        for role in ["agent", "viewer", "operator"] {
            by(lab, role, &fetch).success();
            assert_eq!(fs::read(folder.join("frame")).unwrap(), b"frame");
            fs::remove_file(folder.join("frame")).unwrap();
        }
        let with = |token: &str| by(lab, "agent", &format!("{fetch} --token-file {token}"));
        with("other").assert_failed(1, "MHS.DEVICE.UNKNOWN");
        // It may use the camera and not read it, so it has only the receipts of its own commands.
        with("taker").assert_failed(1, "MHS.EVIDENCE.UNKNOWN");
    };
    readers_get_it(&lab);

    remove_camera(&lab);
    by(&lab, "operator", "read b1/camera").assert_failed(1, "no device is named");
    readers_get_it(&lab);

    by(&lab, "operator", "bench retire b1 --reason scrapped").success();
    lab.kill("b1");
    readers_get_it(&lab);
}
