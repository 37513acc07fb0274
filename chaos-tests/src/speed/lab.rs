//! A facility of members, usually three, and benches of registers, with nothing between its processes.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabric_access::session::MAX_TTL_S;
use fabric_schemas::CommandId;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::sleep;

use super::Setting;
use super::load::{Caller, Connection};
use super::program::Program;
use crate::facility::Addresses;
use crate::{PATIENCE, persist};

pub const MEMBERS: usize = 3;
/// The benches that take the load.
pub const LOADED: usize = 3;
const RPC: &str = "/mhs/v1/rpc";

pub struct Lab {
    pub members: Vec<Program>,
    pub benches: Vec<Program>,
    addresses: Addresses,
    binary: PathBuf,
    variables: Vec<(&'static str, String)>,
    folder: TempDir,
}

pub fn register(bench: usize, number: usize) -> String {
    format!("mhs://speed/b{bench}/r{number}")
}

impl Lab {
    pub async fn start(
        setting: &Setting,
        size: (usize, usize),
        variables: Vec<(&'static str, String)>,
    ) -> anyhow::Result<Self> {
        Self::start_with(&setting.binary, setting, MEMBERS, size, variables).await
    }

    pub async fn start_with(
        binary: &Path,
        setting: &Setting,
        members: usize,
        (benches, devices): (usize, usize),
        variables: Vec<(&'static str, String)>,
    ) -> anyhow::Result<Self> {
        let mut lab = Self {
            members: Vec::new(),
            benches: Vec::new(),
            addresses: Addresses::claim()?,
            binary: std::path::absolute(binary)?,
            variables,
            folder: tempfile::tempdir_in(setting.folder.path())?,
        };
        let mut init = lab.command();
        init.args(["init", "--facility", "speed", "--name", "c0", "--dir", "c0"]);
        let founded = init.output()?;
        ensure!(
            founded.status.success(),
            "{}",
            String::from_utf8_lossy(&founded.stderr)
        );
        for member in 0..members {
            let (api, link) = (lab.api(member), lab.link(member));
            let keys = format!("api.listen = '{api}'\nlink.listen = '{link}'\n");
            let program = lab.launch("control", &format!("c{member}"), &keys).await?;
            lab.members.push(program);
        }
        for bench in 0..benches {
            let mut keys = format!("listen = '{}'\n", lab.local(bench));
            for number in 0..devices {
                keys += &format!("[[device]]\nname = 'r{number}'\nvirtual = 'register'\n");
            }
            let program = lab.launch("bench", &format!("b{bench}"), &keys).await?;
            lab.benches.push(program);
        }
        lab.leader().await?;
        Ok(lab)
    }

    /// The binary, in the facility's folder.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        (command.current_dir(self.folder.path()).env_clear()).envs(self.variables.clone());
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    async fn launch(&self, role: &str, name: &str, keys: &str) -> anyhow::Result<Program> {
        let seeds = Vec::from_iter((0..MEMBERS).map(|it| self.link(it).to_string()));
        let discovery = format!("discovery = {{ mdns = 'off', seeds = {seeds:?} }}");
        let file = self.path(name).join("speed.toml");
        fs::create_dir_all(self.path(name))?;
        fs::write(
            &file,
            format!("version = 1\ndata_dir = 'data'\n{discovery}\n{keys}"),
        )?;
        let mut command = self.command();
        let subcommand = if role == "bench" { "node" } else { role };
        command.args([subcommand, "--config"]).arg(file);
        if !self.members.is_empty() {
            let params = json!({"role": role, "name": name});
            let created = persist(|| self.rpc(0, "x-fabric.join_tokens.create", &params)).await?;
            let token = created["token"]
                .as_str()
                .context("there is no join token")?;
            command.env("LABFABRIC_JOIN_TOKEN", token);
        }
        Program::start(command, &self.path(name).join("log"))
    }

    pub fn api(&self, member: usize) -> SocketAddr {
        self.addresses.address(member as u8 + 1, 7400)
    }

    fn link(&self, member: usize) -> SocketAddr {
        self.addresses.address(member as u8 + 1, 7401)
    }

    pub fn local(&self, bench: usize) -> SocketAddr {
        self.addresses.address(bench as u8 + 1, 7402)
    }

    fn connection(&self, member: usize, holder: &str) -> anyhow::Result<Connection> {
        let token = fs::read_to_string(self.path(&format!("c0/{holder}.token")))?;
        Ok(Connection::to(self.api(member), Some(token.trim())))
    }

    pub async fn rpc_as(
        &self,
        (member, holder): (usize, &str),
        method: &str,
        params: &Value,
    ) -> anyhow::Result<Value> {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let mut connection = self.connection(member, holder)?;
        let text = connection.send(RPC, Some(request.to_string())).await?;
        let mut answer: Value = serde_json::from_str(&text)?;
        ensure!(answer.get("result").is_some(), "{method}: {text}");
        Ok(answer["result"].take())
    }

    /// As the operator.
    pub async fn rpc(&self, member: usize, method: &str, params: &Value) -> anyhow::Result<Value> {
        self.rpc_as((member, "operator"), method, params).await
    }

    /// Waits until every member votes and can pass commands to every bench.
    pub async fn leader(&self) -> anyhow::Result<usize> {
        persist(|| async {
            let mut leader = None;
            for member in 0..self.members.len() {
                let status = self.rpc(member, "x-fabric.status", &json!({})).await?;
                let count = |list: &str, flag: &str| {
                    let items = status[list].as_array().into_iter().flatten();
                    items
                        .filter(|it| it[flag] == true && it["online"] == true)
                        .count()
                };
                let counts = (count("controls", "voter"), count("benches", "linked"));
                ensure!(
                    counts == (self.members.len(), self.benches.len()),
                    "c{member} has {counts:?}"
                );
                let named = status["leader"].as_str().context("there is no leader")?;
                leader = named[1..].parse().ok();
            }
            leader.context("there is no leader")
        })
        .await
    }

    /// A session on the registers that take the load.
    pub async fn session(&self, holder: &str) -> anyhow::Result<String> {
        let devices = Vec::from_iter((0..LOADED).map(|bench| register(bench, 0)));
        let params = json!({"device_ids": devices, "ttl_s": MAX_TTL_S});
        let opened = self
            .rpc_as((0, holder), "mhs.session.open", &params)
            .await?;
        Ok(opened["session_id"]
            .as_str()
            .context("no session")?
            .to_owned())
    }

    /// Connections that take `members` in turn, and write to the loaded registers in turn.
    pub async fn callers(
        &self,
        holder: &str,
        count: usize,
        members: &[usize],
    ) -> anyhow::Result<Vec<Caller>> {
        let session = self.session(holder).await?;
        let caller = |index: usize| {
            let session = session.clone();
            let body = move |number: u64| {
                let device = register((index + number as usize) % LOADED, 0);
                let (id, value) = (CommandId::generate(), fastrand::u32(..1_000_000_000));
                format!(
                    r#"{{"jsonrpc":"2.0","id":{number},"method":"mhs.resource.write","params":{{"session_id":"{session}","device_id":"{device}","resource_id":"main","patch":{{"value":{value}}},"command_id":"{id}","deadline_ms":30000}}}}"#
                )
            };
            Ok(Caller {
                connection: self.connection(members[index % members.len()], holder)?,
                path: RPC,
                body: Box::new(body),
                success: r#""status":"completed""#,
            })
        };
        (0..count).map(caller).collect()
    }

    /// The value of one series at a member, or at the bench that `query` names.
    pub async fn metric(&self, member: usize, query: &str, series: &str) -> anyhow::Result<f64> {
        let (mut connection, path) = (
            self.connection(member, "operator")?,
            format!("/metrics{query}"),
        );
        let text = connection.send(&path, None).await?;
        let value = (text.lines()).find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        Ok(value
            .with_context(|| format!("there is no {series}"))?
            .parse()?)
    }

    /// Waits until every member has applied every receipt, and gives the record's length.
    pub async fn replicated(&self) -> anyhow::Result<f64> {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            let (mut waiting, mut lengths) = (0.0, Vec::new());
            for bench in 0..LOADED {
                let query = format!("?bench=b{bench}");
                waiting += self
                    .metric(0, &query, "labfabric_evidence_unreplicated")
                    .await?;
            }
            for member in 0..self.members.len() {
                lengths.push(self.metric(member, "", "labfabric_record_length").await?);
            }
            if waiting == 0.0 && lengths.iter().all(|it| *it == lengths[0]) {
                return Ok(lengths[0]);
            }
            sleep(Duration::from_millis(5)).await;
        }
        anyhow::bail!("the evidence was not replicated within {PATIENCE:?}")
    }

    /// Stops the facility. Gives the milliseconds that took, and how many devices confirmed it.
    pub async fn stop(&self) -> anyhow::Result<(f64, usize)> {
        let began = Instant::now();
        let receipt = self
            .rpc(0, "mhs.safety.estop", &json!({"reason": "benchmark"}))
            .await?;
        let took = super::table::ms(began.elapsed());
        let devices = receipt["x-vendor"]["estop"]["devices"].as_array();
        let stopped = (devices.into_iter().flatten()).filter(|it| it["status"] == "completed");
        Ok((took, stopped.count()))
    }
}
