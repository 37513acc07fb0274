//! What SIGTERM does to a bench and to a member that are busy.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;

use super::*;
use crate::harness::Running;

const THREE_MEMBERS: &[&str] = &["--controls", "3", "--benches", "1"];

fn cancelled_doses(receipts: &[Value]) -> usize {
    let is_cancelled_dose = |receipt: &&Value| {
        receipt["capability_id"] == "cap.actuation.pump.v1"
            && receipt["status"] == "cancelled"
            && receipt.to_string().contains("the bench is shutting down")
    };
    receipts.iter().filter(is_cancelled_dose).count()
}

fn log(lab: &Lab, name: &str) -> String {
    fs::read_to_string(lab.dir.join(name).join("log")).unwrap()
}

fn readiness(lab: &Lab, name: &str) -> String {
    let host = lab.url(name).strip_prefix("http://").unwrap();
    let (mut socket, mut answer) = (TcpStream::connect(host).unwrap(), String::new());
    let request = format!("GET /readyz HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    socket.write_all(request.as_bytes()).unwrap();
    socket.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn a_bench_stops_its_work_and_has_that_in_the_record_before_it_exits() {
    let mut lab = Lab::start(Lab::SMALL);
    let mut dose = Running::start(&mut typed(&lab, "agent", LONG_DOSE));
    until_pumping(&lab, true);
    lab.signal("b1", Signal::SIGTERM);
    lab.until_it_ends("b1");
    assert_eq!(cancelled_doses(&record(&lab, "c1")), 1);
    assert_shows(dose.finish(), 1, &["cancelled", "shutting down"]);

    let mut again = lab.restart("b1");
    until_linked(&lab);
    let pump = state(&lab, "b1/pump");
    assert!(pump["running"] == false && pump["doses"] == 1, "{pump}");
    let unsettled = printed(agent(&lab, "commands list --json"), 0);
    assert_eq!(unsettled["commands"], json!([]));
    let record = json!(record(&lab, "c1")).to_string();
    assert!(!record.contains("before the device was known to be safe"));
    again.terminate().success();
}

#[test]
fn a_bench_does_not_wait_for_ever_for_a_frozen_member_and_ships_after_its_restart() {
    let mut lab = Lab::start(Lab::SMALL);
    let _dose = Running::start(&mut typed(&lab, "agent", LONG_DOSE));
    until_pumping(&lab, true);
    lab.signal("c1", Signal::SIGSTOP);
    lab.signal("b1", Signal::SIGTERM);
    lab.until_it_ends("b1");
    assert!(log(&lab, "b1").contains("they follow at the next start"));

    lab.signal("c1", Signal::SIGCONT);
    let _again = lab.restart("b1");
    until_linked(&lab);
    assert_eq!(cancelled_doses(&record(&lab, "c1")), 1);
}

#[test]
fn a_member_fails_readiness_answers_its_calls_and_passes_stops_to_the_last() {
    let mut lab = Lab::start(THREE_MEMBERS);
    let line = format!("{LONG_DOSE} --deadline-ms 600000");
    let mut dose = Running::start(&mut typed(&lab, "agent", &line));
    until_pumping(&lab, true);
    assert!(readiness(&lab, "c1").starts_with("HTTP/1.1 200"));

    lab.signal("c1", Signal::SIGTERM);
    let refusal = eventually(|| match readiness(&lab, "c1") {
        answer if answer.starts_with("HTTP/1.1 503") => Ok(answer),
        answer => Err(answer),
    });
    assert!(refusal.contains("shutting_down"), "{refusal}");
    agent(&lab, "devices").assert_failed(3, "shutting down");
    let (c1, c2) = (lab.url("c1"), lab.url("c2"));
    agent(&lab, &format!("devices -e {c1},{c2}")).success();

    // The dose's caller knows no other member, so only the call in flight can tell it this.
    assert_shows(agent(&lab, "estop smoke"), 0, &["stopped: b1/pump"]);
    assert_shows(dose.finish(), 1, &["cancelled:", "smoke"]);
    lab.until_it_ends("c1");
    assert!(!log(&lab, "c1").contains("without answering"));
}

#[test]
fn a_member_commits_the_refusals_that_it_has_counted() {
    const REFUSALS: u64 = 20;
    let mut lab = Lab::start(THREE_MEMBERS);
    let viewer = lab.client("viewer", "c1");
    // The first goes into the record at once. Those that follow within a second wait.
    for _ in 0..REFUSALS {
        rpc(&viewer, "x-fabric.tokens.list", json!({})).unwrap_err();
    }
    lab.signal("c1", Signal::SIGTERM);
    lab.until_it_ends("c1");

    let receipts = record(&lab, "c2");
    let refusals = (receipts.iter())
        .filter(|receipt| receipt["capability_id"] == "x-cap.labfabric.refused.v1")
        .map(|receipt| receipt["x-vendor"]["fabric"]["input"]["count"].as_u64());
    assert_eq!(refusals.sum::<Option<u64>>(), Some(REFUSALS));
}
