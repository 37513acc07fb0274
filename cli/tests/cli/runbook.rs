//! The runbook's procedures, with its own command lines.

mod backups;
mod benches;
mod clocks;
mod damage;
mod device_alarms;
mod keys;
mod member_alarms;
mod members;
mod witnesses;
mod years;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fabric_facade::client::Client;
use fabric_schemas::{CommandId, MhsError};
use serde_json::{Value, json};

use crate::harness::{Finished, Lab, Running, eventually, free_ports, labfabric, rpc, run};

const RUNBOOK: &str = concat!(
    include_str!("../../../docs/runbook.md"),
    include_str!("../../../docs/runbook-alerts.md"),
    include_str!("../../../docs/keys.md"),
);
const TESTS: &[&str] = &[
    include_str!("formats.rs"),
    include_str!("runbook.rs"),
    include_str!("runbook/backups.rs"),
    include_str!("runbook/benches.rs"),
    include_str!("runbook/damage.rs"),
    include_str!("runbook/keys.rs"),
    include_str!("runbook/member_alarms.rs"),
    include_str!("runbook/clocks.rs"),
    include_str!("runbook/members.rs"),
    include_str!("runbook/witnesses.rs"),
    include_str!("runbook/years.rs"),
];

#[test]
fn every_command_of_the_runbook_stands_in_a_test() {
    let lines = RUNBOOK
        .lines()
        .filter_map(|line| line.trim().strip_prefix("labfabric "));
    let commands: Vec<_> = lines
        .map(|line| line.split(" #").next().unwrap().trim())
        .collect();
    let is_tested = |command: &&&str| {
        TESTS
            .iter()
            .any(|test| test.contains(&format!("\"{command}\"")))
    };
    let untested: Vec<_> = commands
        .iter()
        .filter(|command| !is_tested(command))
        .collect();
    assert!(commands.len() > 15 && untested.is_empty(), "{untested:#?}");
}

/// An operator at a facility that `up` began. Each process's folder stands for its machine.
struct Operator {
    lab: Lab,
    urls: Vec<String>,
    token_file: PathBuf,
}

impl Operator {
    fn at(options: &[&str]) -> Self {
        let lab = Lab::start(options);
        let members = lab.layout["controls"].as_array().unwrap().iter();
        Self {
            urls: members
                .map(|it| it["url"].as_str().unwrap().to_owned())
                .collect(),
            token_file: lab.token_file("operator").into(),
            lab,
        }
    }

    fn folder(&self, machine: &str) -> PathBuf {
        let folder = self.lab.dir.join(machine);
        fs::create_dir_all(&folder).unwrap();
        fs::copy(self.lab.dir.join("ca.pem"), folder.join("ca.pem")).unwrap();
        folder
    }

    /// Fetches the root key to that machine.
    fn brings_root_key(&self, machine: &str) -> &Self {
        fs::copy(
            self.lab.dir.join("root.key"),
            self.folder(machine).join("root.key"),
        )
        .unwrap();
        self
    }

    fn command(&self, machine: &str, line: &str) -> Command {
        let mut command = labfabric(&line.split(' ').collect::<Vec<_>>());
        command
            .env("MHS_ENDPOINTS", self.urls.join(","))
            .env("MHS_TOKEN_FILE", &self.token_file);
        command.current_dir(self.folder(machine));
        command
    }

    /// As a shell would run it, `> FILE` included.
    #[track_caller]
    fn types(&self, machine: &str, line: &str) -> Finished {
        let (line, file) = line
            .split_once(" > ")
            .map_or((line, None), |(line, file)| (line, Some(file)));
        let finished = run(&mut self.command(machine, line));
        if let Some(file) = file {
            fs::write(self.folder(machine).join(file), &finished.stdout).unwrap();
        }
        finished
    }

    fn starts(&self, machine: &str, line: &str) -> Running {
        Running::start(&mut self.command(machine, line))
    }

    fn client(&self) -> Client {
        Client::new(
            &self.urls,
            Some(fs::read_to_string(&self.token_file).unwrap().trim()),
            None,
        )
        .unwrap()
    }

    fn ask(&self, method: &str, params: Value) -> Result<Value, MhsError> {
        rpc(&self.client(), method, params)
    }

    #[track_caller]
    fn until_status(&self, holds: impl Fn(&Value) -> bool) {
        eventually(|| match self.ask("x-fabric.status", json!({})) {
            Ok(status) if holds(&status) => Ok(()),
            other => Err(other),
        });
    }

    #[track_caller]
    fn until_voters(&self, names: &[&str]) {
        self.until_status(|status| {
            let members = status["controls"].as_array().unwrap().iter();
            let voters = members.filter(|it| it["voter"] == true && it["online"] == true);
            voters
                .map(|it| it["name"].as_str().unwrap())
                .eq(names.iter().copied())
                && !status["leader"].is_null()
        });
    }

    /// Writes a member's file with free ports, and gives its address.
    fn configure_member(&self, file: &Path) -> String {
        let port = free_ports(2);
        let listen = |table, port| format!("[{table}]\nlisten = '127.0.0.1:{port}'\n");
        let (api, link) = (listen("api", port), listen("link", port + 1));
        fs::write(
            file,
            format!("version = 1\ndata_dir = 'data'\n{api}{link}[discovery]\nmdns = 'loopback'\n"),
        )
        .unwrap();
        format!("http://127.0.0.1:{port}")
    }

    /// Joins a member with the runbook's lines for `c2`, and does not wait for it.
    fn add_member(&mut self, name: &str) -> Running {
        let url = self.configure_member(&self.folder(name).join("control.toml"));
        eventually(|| {
            let invited = self.types(name, &"join-token control c2 > c2.join".replace("c2", name));
            (invited.code == Some(0)).then_some(()).ok_or(invited)
        });
        self.urls.push(url);
        self.starts(
            name,
            &"control --config control.toml --join-token-file c2.join".replace("c2", name),
        )
    }

    fn session(&self) -> Value {
        eventually(|| self.ask("mhs.session.open", json!({"ttl_s": 3600})))["session_id"].take()
    }

    /// Returns once `b1` takes a write, with that write's receipt.
    #[track_caller]
    fn until_b1_writes(&self) -> Value {
        eventually(
            || match self.ask("mhs.resource.write", write(&self.session(), 1)) {
                Ok(receipt) if receipt["status"] == "completed" => Ok(receipt),
                other => Err(other),
            },
        )
    }

    /// The facility's receipts, from an export that verifies and that no bench is missing from.
    #[track_caller]
    fn record(&self, machine: &str) -> Vec<Value> {
        eventually(|| {
            let exported = self.types(machine, "evidence export --out record.jsonl");
            (exported.code == Some(0) && !exported.stderr.contains("could not be asked"))
                .then_some(())
                .ok_or(exported)
        });
        let verified = self.types(machine, "evidence verify record.jsonl --trust ca.pem");
        let is_archived = verified.stdout.contains("ARCHIVED");
        assert_eq!(
            verified.code,
            Some(if is_archived { 5 } else { 0 }),
            "{verified:#?}"
        );
        receipts_in(&self.folder(machine).join("record.jsonl"))
    }
}

fn receipts_in(export: &Path) -> Vec<Value> {
    let pages = fs::read_to_string(export).unwrap();
    let pages = pages
        .lines()
        .map(|page| serde_json::from_str::<Value>(page).unwrap());
    pages
        .flat_map(|page| page["receipts"].as_array().unwrap().clone())
        .collect()
}

/// The params of a new write to `b1/register`.
fn write(session: &Value, value: usize) -> Value {
    json!({
        "session_id": session, "command_id": CommandId::generate(), "deadline_ms": 60_000,
        "device_id": "mhs://demo/b1/register", "resource_id": "main", "patch": {"value": value},
    })
}

fn count(record: &[Value], member: &str, value: &Value) -> usize {
    record
        .iter()
        .filter(|receipt| receipt[member] == *value)
        .count()
}

fn acts(record: &[Value], class: &str) -> usize {
    count(
        record,
        "capability_id",
        &format!("x-cap.labfabric.{class}.v1").into(),
    )
}

fn copy_folder(from: &Path, to: &Path) {
    assert!(
        Command::new("cp")
            .arg("-a")
            .args([from, to])
            .status()
            .unwrap()
            .success()
    );
}
