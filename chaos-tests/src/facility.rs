//! A facility of real processes on loopback, set up as the manual says.

mod damage;
mod dialler;
mod files;
mod instruments;
mod network;
mod process;
mod runbook;
mod testbed;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::{fmt, fs};

use anyhow::{Context, ensure};
use fabric_facade::client::Client;
use fabric_facade::methods::{BenchStatus, ClusterStatus, CreatedToken};
use fabric_schemas::Name;
use futures::future::try_join_all;
use parking_lot::Mutex;
use serde_json::json;

pub(crate) use self::files::Addresses;
pub use self::instruments::{Device, Instruments, Kind, limits};
pub use self::network::{Flow, Network};
pub use self::process::{Change, Process};
use crate::persist;
use crate::testbed::Holder;

pub(crate) const NAME: &str = "chaos";
/// The life of the agent's token. It outlasts any run, and no clock that is years ahead.
pub(crate) const AGENT_TOKEN_S: u64 = 86_400;

/// One process, numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Member(u8),
    Bench(u8),
}

impl Host {
    pub fn is_member(self) -> bool {
        matches!(self, Self::Member(_))
    }

    pub fn name(self) -> Name {
        self.to_string().parse().expect("it is well formed")
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Member(number) => write!(f, "c{number}"),
            Self::Bench(number) => write!(f, "b{number}"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Size {
    pub members: u8,
    pub benches: u8,
}

impl Size {
    pub fn members(self) -> Vec<Host> {
        (1..=self.members).map(Host::Member).collect()
    }

    pub fn benches(self) -> Vec<Host> {
        (1..=self.benches).map(Host::Bench).collect()
    }

    pub fn hosts(self) -> Vec<Host> {
        [self.members(), self.benches()].concat()
    }

    pub fn devices(self) -> Vec<Device> {
        let of_bench = |bench| Kind::ALL.map(|kind| Device { bench, kind });
        (1..=self.benches).flat_map(of_bench).collect()
    }

    pub fn ovens(self) -> Vec<Device> {
        let kind = Kind::Oven;
        Vec::from_iter((1..=self.benches).map(|bench| Device { bench, kind }))
    }
}

/// Dropping it kills every process.
pub struct Facility {
    pub size: Size,
    processes: BTreeMap<Host, Process>,
    pub network: Network,
    pub instruments: Instruments,
    /// Those that the callers use.
    clients: Mutex<BTreeMap<(Host, Holder), Arc<Client>>>,
    addresses: Addresses,
    binary: PathBuf,
    folder: PathBuf,
}

impl Facility {
    /// Founds a facility in the empty `folder`, and returns once it is whole.
    pub async fn start(binary: &Path, folder: &Path, size: Size) -> anyhow::Result<Self> {
        let addresses = Addresses::claim()?;
        let network = Network::start(&addresses, size).await?;
        let process = |host| (host, Process::new(host, binary, folder, network.pids()));
        let facility = Self {
            size,
            clients: Mutex::default(),
            processes: size.hosts().into_iter().map(process).collect(),
            instruments: Instruments::start(folder, size).await?,
            network,
            addresses,
            binary: binary.to_owned(),
            folder: folder.to_owned(),
        };
        let first = Host::Member(1);
        let dir = facility.folder_of(first).display().to_string();
        let founding = ["init", "--facility", NAME, "--dir", &dir];
        facility.command(&founding).await?;
        for host in size.hosts() {
            files::configure(&facility, host)?;
        }
        facility.process(first).launch()?;
        let others = size.hosts().into_iter().filter(|host| *host != first);
        try_join_all(others.map(|host| facility.enrol(host))).await?;
        persist(|| facility.check_whole()).await?;
        persist(|| facility.give_the_agent_a_token_that_expires()).await?;
        Ok(facility)
    }

    async fn enrol(&self, host: Host) -> anyhow::Result<()> {
        let first = Host::Member(1);
        persist(|| async {
            ensure!(
                self.client(first, "operator")?.is_ready().await,
                "{first} is not ready"
            );
            self.invite(first, host).await
        })
        .await?;
        self.process(host).launch()
    }

    async fn give_the_agent_a_token_that_expires(&self) -> anyhow::Result<()> {
        let first = Host::Member(1);
        let agent = json!({"id": format!("agent:{NAME}"), "kind": "agent"});
        let wanted = json!({"principal": agent, "ttl_s": AGENT_TOKEN_S});
        let operator = self.client(first, "operator")?;
        let created: CreatedToken = operator.call_as("x-fabric.tokens.create", wanted).await?;
        Ok(fs::write(self.token_file(first, "agent"), created.token)?)
    }

    /// Runs the binary to its end, and returns its stdout.
    async fn command(&self, arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
        let mut command = tokio::process::Command::new(&self.binary);
        command.args(arguments).env_clear().stdin(Stdio::null());
        let ended = command.kill_on_drop(true).output().await;
        let ended = ended.with_context(|| format!("cannot run {}", self.binary.display()))?;
        let complaint = String::from_utf8_lossy(&ended.stderr);
        ensure!(ended.status.success(), "{arguments:?} failed: {complaint}");
        Ok(ended.stdout)
    }

    /// Ok if every process is ready and every member is linked to all the others. Gives the leader.
    pub async fn check_whole(&self) -> anyhow::Result<Host> {
        let mut leader = None;
        for host in self.size.hosts() {
            let client = self.client(host, "operator")?;
            ensure!(client.is_ready().await, "{host} is not ready");
            if !host.is_member() {
                continue;
            }
            let status = self.status(host).await?;
            let voting = status.controls.iter().filter(|it| it.online && it.voter);
            let is_known = |it: &&BenchStatus| it.linked && it.devices.len() == Kind::ALL.len();
            let counts = (
                voting.count(),
                status.benches.iter().filter(is_known).count(),
            );
            ensure!(
                counts == (self.size.members.into(), self.size.benches.into()),
                "{host} is in touch with only {counts:?} members and benches"
            );
            let named = status.leader.context("there is no leader")?;
            ensure!(
                *leader.get_or_insert(named.clone()) == named,
                "the members name different leaders"
            );
        }
        let mut members = self.size.members().into_iter();
        let leader = members.find(|member| Some(member.name()) == leader);
        leader.context("the leader is no member")
    }

    async fn status(&self, host: Host) -> anyhow::Result<ClusterStatus> {
        let client = self.caller(host, Holder::Operator)?;
        Ok(client.call_as("x-fabric.status", json!({})).await?)
    }

    /// The client that callers share, with its connections.
    fn caller(&self, host: Host, holder: Holder) -> anyhow::Result<Arc<Client>> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(&(host, holder)) {
            return Ok(client.clone());
        }
        let name = match holder {
            Holder::Agent => "agent",
            Holder::Operator => "operator",
        };
        let client = Arc::new(self.client(host, name)?);
        clients.insert((host, holder), client.clone());
        Ok(client)
    }

    pub fn process(&self, host: Host) -> &Process {
        &self.processes[&host]
    }

    pub fn folder_of(&self, host: Host) -> PathBuf {
        self.folder.join(host.to_string())
    }

    /// A client of one process. `holder` is `operator` or `agent`; a bench has just the one token.
    pub fn client(&self, host: Host, holder: &str) -> anyhow::Result<Client> {
        let token = fs::read_to_string(self.token_file(host, holder));
        let token = token.with_context(|| format!("there is no token for {host}"))?;
        let url = self.addresses.url(host);
        Ok(Client::new([url], Some(token.trim()), None)?)
    }

    fn token_file(&self, host: Host, holder: &str) -> PathBuf {
        match host {
            Host::Member(_) => (self.folder_of(Host::Member(1))).join(format!("{holder}.token")),
            Host::Bench(_) => self.folder_of(host).join("data/local.token"),
        }
    }
}
