//! The client commands, typed as a user would type them.

mod access;
mod acting;
pub mod artifacts;
mod doctor;
mod doubts;
mod draining;
mod extensions;
mod labels;
mod mishaps;
mod offline;
mod outputs;
mod partial;
mod people;
mod plans;
mod profiles;
mod ramps;
mod record;
mod refusals;
mod reports;
mod searching;
mod stopping;
mod withdrawal;

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Finished, Lab, eventually, rpc, run};

const LONG_DOSE: &str = "call b1/pump pump volume=1000 flow_rate=1 direction=forward";

fn typed(lab: &Lab, role: &str, line: &str) -> Command {
    lab.command(role, &line.split(' ').collect::<Vec<_>>())
}

#[track_caller]
fn agent(lab: &Lab, line: &str) -> Finished {
    run(&mut typed(lab, "agent", line))
}

/// What a command printed with `--json`, given that it exited with `code`.
#[track_caller]
fn printed(finished: Finished, code: i32) -> Value {
    assert_eq!(finished.code, Some(code), "{finished:#?}");
    serde_json::from_str(&finished.stdout).unwrap()
}

#[track_caller]
fn assert_shows(finished: Finished, code: i32, texts: &[&str]) {
    let shown = [&finished.stdout, &finished.stderr].map(|text| text.split_whitespace());
    let shown = shown.into_iter().flatten().collect::<Vec<_>>().join(" ");
    let shows_all = texts.iter().all(|text| shown.contains(text));
    assert!(
        finished.code == Some(code) && shows_all,
        "{texts:?} in {finished:#?}"
    );
}

#[track_caller]
fn state(lab: &Lab, device: &str) -> Value {
    printed(agent(lab, &format!("read {device} --json")), 0)["state"].take()
}

#[track_caller]
fn until_pumping(lab: &Lab, is_running: bool) {
    eventually(|| match state(lab, "b1/pump") {
        state if state["running"] == is_running => Ok(()),
        state => Err(state),
    });
}

#[track_caller]
fn until_linked(lab: &Lab) {
    eventually(|| match agent(lab, "read b1/register") {
        read if read.code == Some(0) => Ok(()),
        read => Err(read),
    });
}

/// The facility's receipts, as `member` exports them.
#[track_caller]
fn record(lab: &Lab, member: &str) -> Vec<Value> {
    let operator = lab.client("operator", member);
    let mut page = eventually(|| rpc(&operator, "mhs.evidence.export", json!({})));
    assert_eq!(page["x-fabric"]["more"], false);
    serde_json::from_value(page["receipts"].take()).unwrap()
}
