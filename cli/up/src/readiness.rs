//! Whether the facility of `up` is whole, as seen through the public API.

use anyhow::{Context, ensure};
use fabric_facade::client::Client;
use fabric_facade::methods::{ClusterStatus, GetStatus};
use fabric_proto::Role;
use fabric_schemas::MhsError;

use crate::layout::Process;

/// Whether one member's `status` shows all of the processes at work.
fn check_whole(status: &ClusterStatus, processes: &[Process]) -> anyhow::Result<()> {
    ensure!(status.leader.is_some(), "there is no leader");
    for Process {
        role,
        name,
        bench: config,
        ..
    } in processes
    {
        if *role == Role::Control {
            let member = status.controls.iter().find(|member| member.name == *name);
            let member = member.with_context(|| format!("{name} has not joined"))?;
            ensure!(member.online && member.voter, "{name} does not vote");
        } else {
            let bench = status.benches.iter().find(|bench| bench.name == *name);
            let bench = bench.with_context(|| format!("{name} has not joined"))?;
            ensure!(bench.linked, "{name} is not linked");
            ensure!(
                Some(bench.devices.len()) == config.as_ref().map(|it| it.devices.len()),
                "{name}'s devices are not known"
            );
        }
    }
    Ok(())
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
                let whole = check_whole(&client.send(GetStatus {}).await?, self.processes);
                whole.with_context(|| format!("as {name} sees it"))?;
            }
        }
        Ok(())
    }
}
