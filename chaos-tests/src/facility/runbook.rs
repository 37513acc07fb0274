//! What an operator does to real processes, with the commands of the runbook.

use std::fs;

use anyhow::ensure;
use fabric_config::settings::VERSION;

use serde_json::json;

use super::process::JOIN_TOKEN_FILE;
use super::{Facility, Host};
use crate::testbed::{Holder, Procedure};

const REASON: [&str; 2] = ["--reason", "a fault run"];

impl Facility {
    pub(super) async fn follow_runbook(
        &self,
        via: Host,
        procedure: Procedure,
    ) -> anyhow::Result<()> {
        // A command that waited in a frozen member could take effect long after its repetition.
        let client = self.caller(via, Holder::Operator)?;
        ensure!(client.is_ready().await, "{via} is not ready");
        match procedure {
            Procedure::Remove(member) => {
                let status = self.status(via).await?;
                let is_listed = status.controls.iter().any(|it| it.name == member.name());
                self.process(member).expect_refusal(true);
                if is_listed {
                    self.operate_on(via, ["member", "remove"], member).await?;
                }
            }
            Procedure::Admit(member @ Host::Member(_)) => self.invite(via, member).await?,
            Procedure::Admit(bench) => {
                let token = self.operate_on(via, ["bench", "replace"], bench).await?;
                self.start_with(bench, &token)?;
            }
            Procedure::Recover(bench) => {
                drop(self.operate_on(via, ["bench", "recover"], bench).await?)
            }
            Procedure::SetDurability(durability) => {
                let file = self.folder.join("facility.toml");
                let durability = json!(durability);
                fs::write(
                    &file,
                    format!("version = {VERSION}\ndurability = {durability}\n"),
                )?;
                self.operate(via, &["settings", &file.display().to_string()])
                    .await?;
            }
        }
        Ok(())
    }

    pub(super) async fn invite(&self, via: Host, host: Host) -> anyhow::Result<()> {
        let role = if host.is_member() { "control" } else { "bench" };
        let token = self
            .operate(via, &["join-token", role, &host.to_string()])
            .await?;
        self.start_with(host, &token)
    }

    fn start_with(&self, host: Host, token: &[u8]) -> anyhow::Result<()> {
        fs::write(self.folder_of(host).join(JOIN_TOKEN_FILE), token)?;
        self.process(host).put_in_service();
        Ok(())
    }

    async fn operate_on(
        &self,
        via: Host,
        command: [&str; 2],
        host: Host,
    ) -> anyhow::Result<Vec<u8>> {
        let name = host.to_string();
        self.operate(via, &[&command[..], &[&name], &REASON].concat())
            .await
    }

    /// Runs a command as the operator, and returns its stdout.
    async fn operate(&self, via: Host, arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
        let url = self.addresses.url(via);
        let token_file = self.token_file(via, "operator").display().to_string();
        let connection = ["--endpoint", &url, "--token-file", &token_file];
        self.command(&[arguments, &connection].concat()).await
    }
}
