//! Whether the facility of `up` is whole, as seen through the public API.

use anyhow::{Context, ensure};
use fabric_facade::client::Client;
use fabric_proto::Role;
use fabric_schemas::{DeviceId, MhsError, Name};
use serde::Deserialize;
use serde_json::json;

use crate::layout::Process;

/// One member's answer to `x-fabric.status`.
#[derive(Deserialize)]
pub struct Status {
    pub leader: Option<Name>,
    pub controls: Vec<Member>,
    pub benches: Vec<Bench>,
}

#[derive(Deserialize)]
pub struct Member {
    name: Name,
    online: bool,
    voter: bool,
}

#[derive(Deserialize)]
pub struct Bench {
    pub name: Name,
    pub linked: bool,
    pub devices: Vec<DeviceId>,
}

impl Status {
    pub async fn ask(client: &Client) -> Result<Self, MhsError> {
        client.call_as("x-fabric.status", json!({})).await
    }

    fn check(&self, processes: &[Process]) -> anyhow::Result<()> {
        ensure!(self.leader.is_some(), "there is no leader");
        for Process {
            role,
            name,
            devices,
            ..
        } in processes
        {
            if *role == Role::Control {
                let member = self.controls.iter().find(|member| member.name == *name);
                let member = member.with_context(|| format!("{name} has not joined"))?;
                ensure!(member.online && member.voter, "{name} does not vote");
            } else {
                let bench = self.benches.iter().find(|bench| bench.name == *name);
                let bench = bench.with_context(|| format!("{name} has not joined"))?;
                ensure!(bench.linked, "{name} is not linked");
                ensure!(
                    bench.devices.len() == *devices,
                    "{name}'s devices are not known"
                );
            }
        }
        Ok(())
    }
}

pub struct Probe<'a> {
    processes: &'a [Process],
    /// One for each process.
    clients: Vec<Client>,
}

impl<'a> Probe<'a> {
    pub fn new(processes: &'a [Process], operator_token: &str) -> Result<Self, MhsError> {
        let client = |process: &Process| Client::new([process.url()], Some(operator_token), None);
        let clients = processes.iter().map(client).collect::<Result<_, _>>()?;
        Ok(Self { processes, clients })
    }

    /// Ok if every process is ready, and every member sees all the others. Else what is missing.
    pub async fn check(&self) -> anyhow::Result<()> {
        for (Process { role, name, .. }, client) in self.processes.iter().zip(&self.clients) {
            ensure!(client.is_ready().await, "{name} is not ready");
            if *role == Role::Control {
                let whole = Status::ask(client).await?.check(self.processes);
                whole.with_context(|| format!("as {name} sees it"))?;
            }
        }
        Ok(())
    }
}
