//! An instrument that falls silent while it is on.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use tempfile::TempDir;

use super::*;

const PROFILE: &str = r#"
version = 1
name = "oven"
title = "Oven"
risk = "R1"
[text]
identity = { query = "NAME?", contains = "OVEN" }
[stop]
safe_state = "The heater is off."
wire.send = ["HEAT 0"]
wire.ack = "OK"
[[resource]]
name = "plate"
kind = "thermal.zone"
[[resource.property]]
name = "heating"
type = "boolean"
safe = false
wire.query = "HEAT?"
wire.set = "HEAT {value}"
wire.ack = "OK"
"#;

#[derive(Default)]
struct Oven {
    is_heating: AtomicBool,
    is_unplugged: AtomicBool,
}

impl Oven {
    fn start() -> (Arc<Self>, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (oven, address) = (Arc::new(Self::default()), listener.local_addr().unwrap());
        let served = oven.clone();
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let oven = served.clone();
                thread::spawn(move || oven.serve(&stream));
            }
        });
        (oven, address)
    }

    fn serve(&self, mut stream: &TcpStream) {
        for line in BufReader::new(stream).lines().map_while(Result::ok) {
            let reply = match line.trim() {
                _ if self.is_unplugged.load(SeqCst) => return,
                "NAME?" => "OVEN",
                "HEAT?" if self.is_heating.load(SeqCst) => "1",
                "HEAT?" => "0",
                order => {
                    self.is_heating.store(order == "HEAT 1", SeqCst);
                    "OK"
                }
            };
            let _ = stream.write_all(format!("{reply}\n").as_bytes());
        }
    }
}

#[test]
fn a_silent_heater_and_an_unconfirmed_safe_state_never_look_healthy() {
    let ((oven, address), folder) = (Oven::start(), TempDir::new().unwrap());
    let profile = folder.path().join("oven.toml");
    fs::write(&profile, PROFILE).unwrap();
    let attached = format!("{}=tcp://{address}", profile.display());
    let lab = Lab::start(&[Lab::SMALL, &["--attach", &attached]].concat());
    let operator = |line: &str| run(&mut typed(&lab, "operator", line));
    operator("write oven heating=true").success();
    assert_shows(operator("doctor"), 0, &["0 problems, 0 warnings"]);

    oven.is_unplugged.store(true, SeqCst);
    operator("read oven");
    for line in ["status oven", "devices"] {
        let shown = ["ON, NOT ANSWERING", "its instrument does NOT answer"];
        assert_shows(operator(line), 0, &shown);
    }
    let shown = ["WARNING outputs b1/oven is on, and its instrument does not answer"];
    assert_shows(operator("doctor"), 5, &shown);

    assert_ne!(operator("safe oven").code, Some(0));
    for line in ["status oven", "devices"] {
        assert_shows(operator(line), 0, &["R1 MAY BE ON", "is NOT confirmed"]);
    }
    let shown = ["PROBLEM outputs b1/oven has not confirmed its safe state"];
    assert_shows(operator("doctor"), 1, &shown);
    assert!(!operator("status oven").success().contains("was cut"));

    oven.is_unplugged.store(false, SeqCst);
    eventually(|| match operator("status oven").success() {
        shown if shown.contains("clear") && !shown.contains("NOT confirmed") => Ok(()),
        shown => Err(shown),
    });
    assert!(!oven.is_heating.load(SeqCst));
    assert_shows(operator("doctor"), 0, &["0 problems, 0 warnings"]);
}
