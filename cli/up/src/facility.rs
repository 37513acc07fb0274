//! Starts and stops the facility of `up`, by the steps of a real deployment.

use std::fs;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, bail};
use fabric_drivers::simulated::{Psu, Pump};
use fabric_facade::client::Client;
use fabric_proto::Role;
use fabric_schemas::Name;
use fabric_trust::spare::load_key;
use fabric_trust::{Identity, JoinToken};
use tokio::time::sleep;

use crate::alarms::{AlarmWatch, Tell};
use crate::attach::Attachment;
use crate::children::{Children, Ended, await_orphans};
use crate::folder::Folder;
use crate::layout::{self, Process, Simulated, Size};
use crate::ports::Ports;
use crate::{AddressInUse, founding, join_token};
use crate::{Spec, readiness};

/// How often free ports are picked before giving up.
const MAX_ATTEMPTS: usize = 5;
/// How long any one step of the start may take.
const STEP_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(50);

pub struct Facility {
    folder: Folder,
    size: Size,
    first_port: u16,
    attached: Vec<Attachment>,
    /// Simulated devices that are missing from a bench's file are put back.
    restores_simulated: bool,
    /// Each bench's. They live here, so that they outlive a killed bench as real ones would.
    instruments: Vec<(Psu, Pump)>,
    /// The members, then the benches.
    processes: Vec<Process>,
    children: Children,
}

impl Facility {
    /// Creates or reopens the facility in `spec.dir`. No process runs yet.
    pub async fn open(spec: &Spec) -> anyhow::Result<Self> {
        let before = Size::saved(&spec.dir)?;
        Size::choose(before, spec)?.check(&spec.attach, before.is_none())?;
        let folder = Folder::claim(&spec.dir)?;
        // Another `up` may have had the folder until now.
        let before = Size::saved(&spec.dir)?;
        let size = Size::choose(before, spec)?;
        if !size.simulated && before.is_some_and(|it| it.simulated) {
            layout::remove_simulated(&folder, size.benches)?;
        }
        size.save(&folder)?;
        layout::found(&folder)?;

        let mut instruments = Vec::new();
        let simulating = if size.simulated { size.benches } else { 0 };
        for bench in (0..simulating).map(layout::bench_name) {
            let dir = folder.at(&bench);
            fs::create_dir_all(&dir).with_context(|| format!("cannot create {dir}"))?;
            let psu = Psu::start((Ipv4Addr::LOCALHOST, 0).into()).await;
            let pump = Pump::start(format!("{dir}/pump.tty").as_ref()).await;
            instruments.push((
                psu.context("cannot start a simulated power supply")?,
                pump.context("cannot start a simulated pump")?,
            ));
        }
        Ok(Self {
            folder,
            size,
            first_port: spec.port,
            attached: spec.attach.clone(),
            restores_simulated: spec.simulated == Some(true),
            instruments,
            processes: Vec::new(),
            children: Children::default(),
        })
    }

    /// Returns once the facility is ready. Whatever comes of it, call [`Self::stop`] in the end.
    pub async fn start(&mut self) -> anyhow::Result<()> {
        self.start_telling(&|_, _| {}).await
    }

    /// Like [`Self::start`], but `tell` is given each alarm meanwhile, with a member's URL.
    pub async fn start_telling(&mut self, tell: Tell<'_>) -> anyhow::Result<()> {
        await_orphans(self.folder.path()).await?;
        for _ in 1..MAX_ATTEMPTS {
            let outcome = self.try_to_start(tell).await;
            match outcome.as_ref().map_err(anyhow::Error::downcast_ref) {
                Err(Some(AddressInUse(_))) if self.first_port == 0 => self.stop().await,
                _ => return outcome,
            }
        }
        self.try_to_start(tell).await
    }

    async fn try_to_start(&mut self, tell: Tell<'_>) -> anyhow::Result<()> {
        self.configure()?;
        let operator = self.client(founding::OPERATOR_TOKEN)?;
        let operator_token = self.token(founding::OPERATOR_TOKEN)?;
        let mut alarms = AlarmWatch::new(self.urls(), &operator_token, tell)?;
        let (processes, children) = (&self.processes, &mut self.children);

        // Those that have joined go first: it takes their quorum to invite the others.
        let mut newcomers = Vec::new();
        for process in processes {
            match load_key(&process.data_dir(), Identity::load)? {
                Some(_) => children.spawn(process, None)?,
                None => newcomers.push(process),
            }
        }
        for process in newcomers {
            let (role, name) = (process.role, &process.name);
            let invite = async || {
                let issued = join_token::issue(&operator, role, name, join_token::DEFAULT_TTL_S);
                issued
                    .await
                    .with_context(|| format!("{name} got no join token"))
            };
            let mut token: JoinToken = wait(children, &mut alarms, invite).await?.token.parse()?;
            // A token's seeds are dialled for ever, and the ports may differ at the next start.
            token.seeds.clear();
            children.spawn(process, Some(&token))?;
        }

        let probe = readiness::Probe::new(&self.processes, &operator_token)?;
        wait(&mut self.children, &mut alarms, async || {
            probe.check().await
        })
        .await?;
        alarms.look().await;
        layout::publish(&self.folder, &self.processes, &self.children)
    }

    fn configure(&mut self) -> anyhow::Result<()> {
        let (folder, mut ports) = (&self.folder, Ports::starting_at(self.first_port));
        self.processes = layout::configure_members(folder, self.size.controls, &mut ports)?;
        for index in 0..self.size.benches {
            let instruments = self.instruments.get(usize::from(index));
            let simulated = match instruments.map(|(psu, pump)| [psu.address(), pump.address()]) {
                Some(addresses) if self.restores_simulated => Simulated::All(addresses),
                Some(addresses) => Simulated::Kept(addresses),
                None => Simulated::None,
            };
            let bench =
                layout::configure_bench(folder, index, &mut ports, simulated, &self.attached)?;
            self.processes.push(bench);
        }
        Ok(())
    }

    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    /// The members' URLs.
    pub fn urls(&self) -> impl Iterator<Item = String> {
        let members = self.processes.iter().filter(|p| p.role == Role::Control);
        members.map(Process::url)
    }

    /// A client of every member, with the token in one of the folder's files.
    pub fn client(&self, token_file: &str) -> anyhow::Result<Client> {
        Ok(Client::new(
            self.urls(),
            Some(&self.token(token_file)?),
            None,
        )?)
    }

    fn token(&self, file: &str) -> anyhow::Result<String> {
        let path = self.folder.at(file);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        Ok(text.trim().to_owned())
    }

    pub async fn next_exit(&mut self) -> Ended {
        self.children.next_exit().await
    }

    pub async fn kill(&mut self, name: &Name) -> anyhow::Result<()> {
        self.children.kill(name).await
    }

    pub async fn stop(&mut self) {
        self.children.stop().await;
    }
}

/// Repeats `attempt` until it succeeds, a child ends, or the step times out. It does not time out
/// during an alarm, because the operator needs the processes to look at it and to stop instruments.
async fn wait<T>(
    children: &mut Children,
    alarms: &mut AlarmWatch<'_>,
    attempt: impl AsyncFn() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    loop {
        let outcome = tokio::select! {
            ended = children.next_exit() => return Err(ended.into_error()),
            outcome = retry(&attempt) => outcome,
            never = alarms.keep_looking() => match never {},
        };
        if outcome.is_ok() || !alarms.is_raised() {
            let advice = "the facility did not start; each process's folder has its `log`";
            return outcome.context(advice);
        }
    }
}

/// Repeats `attempt` until it succeeds, and otherwise gives its last failure.
pub async fn retry<T>(attempt: impl AsyncFn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let began = tokio::time::Instant::now();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) if began.elapsed() > STEP_TIMEOUT => {
                bail!("after {STEP_TIMEOUT:?}, {error:#}")
            }
            Err(_) => sleep(POLL).await,
        }
    }
}
