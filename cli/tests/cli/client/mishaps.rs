//! Holders that pause or leave, and a member that loses its disk.

use std::fs;

use nix::sys::signal::Signal;

use super::*;
use crate::harness::Running;

#[track_caller]
fn operator(lab: &Lab, line: &str) -> Finished {
    run(&mut typed(lab, "operator", line))
}

/// The lease's id and epoch.
#[track_caller]
fn acquired(finished: Finished) -> (String, u64) {
    let lease = printed(finished, 0);
    let id = lease["lease"].as_str().unwrap().to_owned();
    (id, lease["epoch"].as_u64().unwrap())
}

#[test]
fn a_holder_that_was_paused_past_its_lease_is_refused_by_the_bench() {
    let lab = Lab::start(Lab::SMALL);
    // The session outlasts the lease, so that only the lease can be why the work ends.
    let client = lab.client("agent", "c1");
    let session = rpc(&client, "mhs.session.open", json!({"ttl_s": 600})).unwrap();
    let session = session["session_id"].as_str().unwrap();
    let wanted = json!({"session_id": session, "device_ids": ["mhs://demo/b1/pump"], "ttl_s": 8});
    let lease = rpc(&client, "x-fabric.leases.acquire", wanted).unwrap();
    let (id, epoch) = (lease["lease"].as_str().unwrap(), lease["epoch"].as_u64());
    let dose = format!("{LONG_DOSE} --session-id {session} --lease {id} --wait --json");
    let mut holder = Running::start(&mut typed(&lab, "agent", &dose));
    eventually(|| {
        let renewal = json!({"session_id": session, "lease": id});
        rpc(&client, "x-fabric.leases.renew", renewal).unwrap();
        (state(&lab, "b1/pump")["running"] == true)
            .then_some(())
            .ok_or("idle")
    });

    holder.signal(Signal::SIGSTOP);
    until_pumping(&lab, false);
    let (_, next_epoch) = acquired(eventually(|| {
        match operator(&lab, "leases acquire b1/pump --json") {
            taken if taken.code == Some(0) => Ok(taken),
            refused => Err(refused),
        }
    }));
    assert!(Some(next_epoch) > epoch);
    holder.signal(Signal::SIGCONT);
    assert_eq!(printed(holder.finish(), 1)["status"], "cancelled");

    let late = printed(agent(&lab, &dose), 1);
    assert_eq!(late["error"]["mhs_code"], "MHS.CONFLICT.LEASE_CONFLICT");
    assert_eq!(late["x-vendor"]["fabric"]["bench"], "b1");
    assert_eq!(state(&lab, "b1/pump")["doses"], 1);
}

#[test]
fn a_forgotten_lease_is_broken_with_a_recorded_reason() {
    let lab = Lab::start(Lab::SMALL);
    let write = || operator(&lab, "write b1/register value=1");
    let (lease, _) = acquired(agent(&lab, "leases acquire b1/register --ttl 12h --json"));
    assert_shows(write(), 1, &["agent:demo has leased"]);
    operator(&lab, &format!("leases break {lease} --reason gone-home")).success();
    write().success();
    let receipts = record(&lab, "c1");
    let broken = (receipts.iter())
        .find(|receipt| receipt["capability_id"] == "x-cap.labfabric.lease_broken.v1")
        .unwrap();
    assert_eq!(broken["principal"]["id"], "operator:local");
    assert_eq!(broken["x-vendor"]["fabric"]["input"]["reason"], "gone-home");
    assert!(!operator(&lab, "leases list").success().contains(&lease));
}

#[test]
fn a_member_with_an_empty_disk_does_not_start_and_says_how_to_rejoin() {
    let mut lab = Lab::start(&["--controls", "3", "--benches", "1"]);
    lab.kill("c3");
    let data = lab.dir.join("c3/data");
    fs::remove_dir_all(&data).unwrap();
    let refused = lab.restart("c3").finish();
    assert_shows(refused, 1, &["lost its disk", "labfabric join-token"]);
    agent(&lab, "write b1/register value=1").success();

    let token = eventually(|| match operator(&lab, "join-token control c3") {
        issued if issued.code == Some(0) => Ok(issued.stdout),
        refused => Err(refused),
    });
    let config = lab.dir.join("c3/control.toml");
    let mut rejoin = lab.command("operator", &["control", "--config"]);
    let mut c3 = Running::start(rejoin.arg(config).env("LABFABRIC_JOIN_TOKEN", token));
    let line = format!("write b1/register value=2 -e {}", lab.url("c3"));
    c3.until(|_| match agent(&lab, &line) {
        written if written.code == Some(0) => Ok(()),
        refused => Err(refused),
    });

    // Without c1, a write commits only if c3 votes again.
    c3.until(|_| {
        let status = rpc(&lab.client("agent", "c3"), "x-fabric.status", json!({})).unwrap();
        let members = status["controls"].as_array().unwrap();
        let voters = members.iter().filter(|member| member["voter"] == true);
        (voters.count() == 3).then_some(()).ok_or(status.clone())
    });
    lab.kill("c1");
    let survivor = lab.client("agent", "c3");
    c3.until(|_| rpc(&survivor, "mhs.session.open", json!({})));
}
