//! Growing, shrinking and mending the cluster while it serves.

use std::fs;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::{Operator, acts, count, write};
use crate::harness::{Lab, rpc};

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
