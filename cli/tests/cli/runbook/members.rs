//! Growing, shrinking and mending the cluster while it serves.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;

use super::{Operator, acts, count, write};
use crate::harness::{Lab, eventually, rpc};

const THREE: [&str; 3] = ["c1", "c2", "c3"];

impl Operator {
    fn with_three_members() -> Self {
        let operator = Self::at(&["--controls", "3", "--benches", "1"]);
        operator.until_voters(&THREE);
        operator
    }

    /// The leader, once `member` follows it or is it.
    fn leader_known_to(&self, member: &str) -> String {
        let client = self.lab.client("operator", member);
        eventually(|| {
            let status = rpc(&client, "x-fabric.status", json!({})).map_err(|it| it.to_string())?;
            let leader = status["leader"].as_str().map(str::to_owned);
            leader.ok_or(status.to_string())
        })
    }

    fn term_at(&self, member: &str) -> u64 {
        let address = self.lab.url(member).trim_start_matches("http://");
        let token = fs::read_to_string(&self.token_file).unwrap();
        let headers = format!("Host: {address}\r\nAuthorization: Bearer {}", token.trim());
        let mut socket = TcpStream::connect(address).unwrap();
        write!(socket, "GET /metrics HTTP/1.0\r\n{headers}\r\n\r\n").unwrap();
        let mut metrics = String::new();
        socket.read_to_string(&mut metrics).unwrap();
        let mut lines = metrics.lines();
        let line = lines.find(|line| line.starts_with("labfabric_raft_term"));
        let value = line.and_then(|line| line.rsplit(' ').next()?.parse().ok());
        value.unwrap_or_else(|| panic!("{metrics}"))
    }

    fn log_of(&self, member: &str) -> String {
        fs::read_to_string(self.lab.dir.join(member).join("log")).unwrap()
    }
}

fn others_than(member: &str) -> Vec<&'static str> {
    THREE.into_iter().filter(|other| *other != member).collect()
}

#[test]
fn a_leader_that_shuts_down_has_a_successor_before_it_exits() {
    let mut operator = Operator::with_three_members();
    let leader = operator.leader_known_to("c1");
    operator.lab.signal(&leader, Signal::SIGTERM);
    operator.lab.until_it_ends(&leader);

    let successor = operator.leader_known_to(others_than(&leader)[0]);
    let log = operator.log_of(&leader);
    let mut lines = log.lines();
    let handover = lines.find(|line| line.contains("handed over the leadership"));
    assert!(
        handover.is_some_and(|line| line.contains(&successor)),
        "{log}"
    );
    operator.until_b1_writes();
}

#[test]
fn a_leader_that_is_removed_hands_over_first() {
    let mut operator = Operator::with_three_members();
    let leader = operator.leader_known_to("c1");
    let removal = format!("member remove {leader} --reason decommissioned");
    operator.types("c1", &removal).success();
    operator.lab.until_it_ends(&leader);
    let log = operator.log_of(&leader);
    assert!(log.contains("handed over the leadership"), "{log}");
    operator.until_voters(&others_than(&leader));
}

#[test]
fn a_member_that_returns_does_not_depose_the_leader() {
    let mut operator = Operator::with_three_members();
    let former = operator.leader_known_to("c1");
    operator.lab.kill(&former);
    let survivors = others_than(&former);
    let leader = eventually(|| {
        let leader = operator.leader_known_to(survivors[0]);
        (leader != former)
            .then_some(leader)
            .ok_or("no election yet")
    });
    let term = operator.term_at(&leader);

    // It restarts believing that it leads.
    let returned = operator.lab.restart(&former);
    assert_eq!(operator.leader_known_to(&former), leader);
    assert_eq!(operator.term_at(&former), term);

    // The others take longer to drop its links than it waits before it stands for election.
    operator.urls = vec![operator.lab.url(&leader).to_owned()];
    operator.until_voters(&THREE);
    returned.signal(Signal::SIGSTOP);
    operator.until_voters(&survivors);
    returned.signal(Signal::SIGCONT);
    operator.until_voters(&THREE);
    assert_eq!(operator.leader_known_to(&former), leader);
    assert_eq!(THREE.map(|member| operator.term_at(member)), [term; 3]);
}

#[test]
fn a_cluster_grows_to_five_and_loses_its_founder_without_failing_a_command() {
    let mut operator = Operator::at(Lab::SMALL);
    let _c2 = operator.add_member("c2");
    operator.until_voters(&["c1", "c2"]);
    let _c3 = operator.add_member("c3");
    operator.until_voters(&["c1", "c2", "c3"]);

    // The writer uses c2 alone, so no failover can hide a failure.
    let (founder, rest) = (operator.urls.remove(0), operator.urls.split_off(1));
    operator.until_b1_writes();
    let (client, session, (done, until_done)) =
        (operator.client(), operator.session(), channel::<()>());
    let writer = std::thread::spawn(move || {
        let mut receipts = Vec::new();
        while until_done.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
            receipts.push(
                rpc(
                    &client,
                    "mhs.resource.write",
                    write(&session, receipts.len()),
                )
                .unwrap(),
            );
        }
        receipts
    });
    operator.urls.extend(rest.into_iter().chain([founder]));

    let (mut c4, _c5) = (operator.add_member("c4"), operator.add_member("c5"));
    operator.until_voters(&["c1", "c2", "c3", "c4", "c5"]);
    c4.cut_power();
    fs::remove_dir_all(operator.folder("c4").join("data")).unwrap();
    operator.until_voters(&["c1", "c2", "c3", "c5"]);
    operator
        .types("c4", "join-token control c4 > c4.join")
        .success();
    let _c4 = operator.starts(
        "c4",
        "control --config control.toml --join-token-file c4.join",
    );
    operator.until_voters(&["c1", "c2", "c3", "c4", "c5"]);

    operator
        .types("c2", "member remove c1 --reason decommissioned")
        .success();
    let log = operator.lab.dir.join("c1/log");
    operator.lab.up.until(|_| {
        let log = fs::read_to_string(&log).unwrap();
        log.contains("an operator has removed c1")
            .then_some(())
            .ok_or(log)
    });
    operator.until_voters(&["c2", "c3", "c4", "c5"]);
    assert!(!operator.types("c2", "status").success().contains("c1"));

    drop(done);
    let (receipts, record) = (writer.join().unwrap(), operator.record("c2"));
    assert!(!receipts.is_empty() && acts(&record, "member_removed") == 1);
    for receipt in receipts {
        assert_eq!(receipt["status"], "completed");
        assert_eq!(count(&record, "receipt_id", &receipt["receipt_id"]), 1);
    }
}

#[test]
fn a_removal_that_would_cost_the_quorum_is_refused_and_a_dead_member_can_go() {
    let mut operator = Operator::at(&["--controls", "3", "--benches", "1"]);
    operator.until_voters(&["c1", "c2", "c3"]);
    operator.lab.kill("c3");
    operator.until_voters(&["c1", "c2"]);
    operator
        .types("c1", "member remove c2 --reason haste")
        .assert_failed(1, "only 1 of the 2");
    operator
        .types("c1", "member remove c3 --reason dead")
        .success();
    operator
        .types("c1", "member remove c1 --reason smaller")
        .success();
    operator.urls = vec![operator.lab.url("c2").to_owned()];
    operator.until_voters(&["c2"]);
    operator.until_b1_writes();
    operator
        .types("c2", "member remove c2 --reason none")
        .assert_failed(1, "the only member");
    operator
        .lab
        .restart("c3")
        .finish()
        .assert_failed(1, "no longer belongs");
}
