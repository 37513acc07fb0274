//! An RTU bus behind an adapter that echoes, and behind one that does not.

use std::path::Path;
use std::sync::Arc;

use fabric_schemas::manifest::Mode;
use fabric_source::Source;
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use super::echo::Echo;
use crate::rig::Rig;
use crate::simulated::pty;
use crate::{DriverError, Profile};

const START: &str = "x-cap.lab.start.v1";
/// It has no property, so nothing is ever read but what the driver reads of itself.
const DRIVE: &str = r#"
version = 1
name = "drive"
title = "Drive"
risk = "R1"
modbus = { unit = 1, numbering = "from_0" }

[[resource]]
name = "motor"
kind = "lab.motor"

[[resource.action]]
capability = "x-cap.lab.start.v1"
wire.send = [{ to = "holding 2", as = "uint16", value = 100 }]

[stop]
safe_state = "It stands."
wire.send = [{ to = "holding 2", as = "uint16", value = 200 }]
"#;
const STOP_FRAME: [u8; 8] = [0x01, 0x06, 0x00, 0x02, 0x00, 0xc8, 0x29, 0x9c];

/// A unit that takes writes of one register, and has no other function.
fn answer(request: &[u8; 8]) -> &[u8] {
    match request[1] {
        6 => request,
        2 => &[0x01, 0x82, 0x01, 0x81, 0x60],
        _ => &[0x01, 0x83, 0x01, 0x80, 0xf0],
    }
}

struct Bus {
    rig: Rig,
    heard: Arc<Mutex<Vec<[u8; 8]>>>,
    _serving: AbortOnDropHandle<()>,
}

fn bus(folder: &Path, echoes: bool, has_unit: bool) -> Bus {
    let (link, cable) = pty::open(&folder.join("port")).unwrap();
    let profile = Profile::parse(&Source::new("drive.toml", DRIVE)).unwrap();
    let rig = Rig::new(profile.driver(link.address(), Mode::Hardware).unwrap());
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    let serving = tokio::spawn(async move {
        let (_link, mut cable, mut request) = (link, cable, [0; 8]);
        while cable.commands.read_exact(&mut request).await.is_ok() {
            log.lock().push(request);
            if echoes {
                cable.replies.write_all(&request).await.unwrap();
            }
            if has_unit {
                cable.replies.write_all(answer(&request)).await.unwrap();
            }
        }
    });
    Bus {
        rig,
        heard,
        _serving: AbortOnDropHandle::new(serving),
    }
}

#[tokio::test]
async fn an_echo_is_never_an_answer() {
    let folder = tempfile::tempdir().unwrap();
    let bus = bus(folder.path(), true, false);
    for _ in 0..2 {
        assert!(bus.rig.driver.stop().await.is_err());
    }
    assert_eq!(bus.heard.lock()[0], STOP_FRAME, "the stop goes out first");

    let folder = tempfile::tempdir().unwrap();
    let bus = self::bus(folder.path(), true, false);
    let outcome = bus.rig.call(START, json!({})).await;
    assert!(matches!(outcome, Err(DriverError::Unknown(_))));
}

#[tokio::test]
async fn a_unit_works_whether_or_not_its_adapter_echoes() {
    for (echoes, stops_first) in [(true, true), (true, false), (false, true), (false, false)] {
        let folder = tempfile::tempdir().unwrap();
        let bus = bus(folder.path(), echoes, true);
        if stops_first {
            bus.rig.driver.stop().await.unwrap();
        }
        bus.rig.call(START, json!({})).await.unwrap();
        bus.rig.driver.stop().await.unwrap();
        let starts = bus.heard.lock().iter().filter(|it| it[5] == 100).count();
        assert_eq!(starts, 1);
    }
}

#[test]
fn an_echo_is_found_after_noise_and_in_pieces() {
    for noise in [&[][..], &[0x00], &[0xff, 0x00]] {
        let mut echo = Echo::default();
        echo.begin(true);
        echo.note_sent(&STOP_FRAME);
        for byte in [noise, &STOP_FRAME, &STOP_FRAME].concat() {
            echo.note_received(&[byte]);
        }
        assert_eq!(Vec::from(echo.passed), [noise, &STOP_FRAME].concat());
    }
}

#[test]
fn unit_0_is_for_tcp_and_never_a_broadcast() {
    let parse = |keys| Profile::parse(&Source::new("drive.toml", &DRIVE.replace("unit = 1", keys)));
    let driver = |address: &str| {
        let address: crate::Address = address.parse().unwrap();
        parse("unit = 0").unwrap().driver(address, Mode::Hardware)
    };
    assert!(driver("tcp://127.0.0.1:502").is_ok());
    let refusal = driver("serial:///absent").err().unwrap();
    assert!(refusal.message.contains("broadcast"), "{refusal}");
    assert!(parse("unit = 0, rtu_over_tcp = true").is_err());
}
