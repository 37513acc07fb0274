//! One member or bench, through all its lives.

use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::Context;
use fabric_fault_points::{DiskState, EXIT_POWER_CUT, Order, STRUCK, VARIABLE};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::Host;
use super::network::Pids;

pub(super) const CONFIG_FILE: &str = "config.toml";
pub(super) const DATA_FOLDER: &str = "data";
pub(super) const JOIN_TOKEN_FILE: &str = "join.token";
const LOG_FILE: &str = "log";

pub struct Process {
    host: Host,
    folder: PathBuf,
    pids: Pids,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What it runs from its next start.
    binary: PathBuf,
    /// Until it is reaped, so its id cannot be another process's.
    child: Option<Child>,
    is_wanted: bool,
    /// It has no place in the facility, so nothing starts it.
    awaits_token: bool,
    /// It is being removed, or is joining. It ends by itself if the facility turns it away.
    may_be_refused: bool,
    /// It has been asked to shut down in order.
    is_restarting: bool,
    /// A host's clock stays wrong through a restart. Its disk is sound again.
    clock_offset_ms: i64,
    has_had_bad_disk: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    Started,
    /// In a way that an order explains.
    Ended(ExitStatus),
    /// For no reason that it was given.
    Failed(ExitStatus),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Started => f.write_str("started"),
            Self::Ended(status) => write!(f, "ended as ordered ({status})"),
            Self::Failed(status) => write!(f, "failed by itself ({status})"),
        }
    }
}

impl Process {
    pub(super) fn new(host: Host, binary: &Path, facility: &Path, pids: Pids) -> Self {
        Self {
            host,
            folder: facility.join(host.to_string()),
            pids,
            state: Mutex::new(State {
                binary: binary.to_owned(),
                ..State::default()
            }),
        }
    }

    pub(super) fn launch(&self) -> anyhow::Result<()> {
        self.want(true);
        self.tend().map(drop)
    }

    /// Says whether [`Self::tend`] should start it when it is not running.
    pub fn want(&self, is_wanted: bool) {
        self.state.lock().is_wanted = is_wanted;
    }

    /// Reaps it if it has ended, or starts it if it is wanted.
    pub fn tend(&self) -> anyhow::Result<Option<Change>> {
        let mut state = self.state.lock();
        let Some(child) = &mut state.child else {
            if !state.is_wanted || state.awaits_token {
                return Ok(None);
            }
            state.child = Some(self.spawn(&state)?);
            state.is_restarting = false;
            state.has_had_bad_disk = false;
            return Ok(Some(Change::Started));
        };
        let Some(status) = child.try_wait()? else {
            return Ok(None);
        };
        state.child = None;
        Ok(Some(match status.code() {
            Some(EXIT_POWER_CUT) => Change::Ended(status),
            Some(0) if state.is_restarting => Change::Ended(status),
            // A disk that fails during the start is reported, and ends it.
            Some(1) if state.has_had_bad_disk => Change::Ended(status),
            Some(1) if state.may_be_refused => {
                state.awaits_token = true;
                Change::Ended(status)
            }
            _ => Change::Failed(status),
        }))
    }

    fn spawn(&self, state: &State) -> anyhow::Result<Child> {
        let log = self.folder.join(LOG_FILE);
        let log = File::options().create(true).append(true).open(log)?;
        let role = if self.host.is_member() {
            "control"
        } else {
            "node"
        };
        let child = Command::new(&state.binary)
            .args([role, "--config"])
            .arg(self.folder.join(CONFIG_FILE))
            .arg("--join-token-file")
            .arg(self.folder.join(JOIN_TOKEN_FILE))
            .env_clear()
            .envs(std::env::var_os("LABFABRIC_LOG").map(|filter| ("LABFABRIC_LOG", filter)))
            .env(VARIABLE, Order::Clock(state.clock_offset_ms).to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .with_context(|| format!("cannot start {}", self.host))?;
        self.pids.lock().insert(self.host, child.id());
        Ok(child)
    }

    pub fn pid(&self) -> Option<u32> {
        self.state.lock().child.as_ref().map(Child::id)
    }

    /// SIGKILL. It is dead when this returns.
    pub fn kill(&self) {
        if let Some(mut child) = self.state.lock().child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Kills it, and takes all that it has stored.
    pub(super) fn wipe(&self) {
        let mut state = self.state.lock();
        (state.awaits_token, state.may_be_refused) = (true, true);
        drop(state);
        self.kill();
        let _may_be_gone = fs::remove_dir_all(self.folder.join(DATA_FOLDER));
    }

    pub(super) fn awaits_token(&self) -> bool {
        self.state.lock().awaits_token
    }

    /// It has been given a token.
    pub(super) fn put_in_service(&self) {
        let mut state = self.state.lock();
        (state.awaits_token, state.is_wanted) = (false, true);
    }

    pub(super) fn expect_refusal(&self, may_be_refused: bool) {
        self.state.lock().may_be_refused = may_be_refused;
    }

    /// Asks it to shut down. [`Self::tend`] then starts this binary in its place.
    pub fn restart_as(&self, binary: &Path) {
        let mut state = self.state.lock();
        state.binary = binary.to_owned();
        state.is_restarting = true;
        drop(state);
        self.signal(Signal::SIGTERM);
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(child) = &self.state.lock().child {
            let _ = kill(Pid::from_raw(child.id().cast_signed()), signal);
        }
    }

    /// A process that is down, or has just ended, misses all but a change of its clock.
    pub fn order(&self, order: Order) {
        let mut state = self.state.lock();
        match order {
            Order::Clock(offset_ms) => state.clock_offset_ms = offset_ms,
            Order::Disk(disk) => state.has_had_bad_disk |= DiskState::FAILURES.contains(&disk),
            Order::Crash(_) | Order::PowerCut | Order::Tear => {}
        }
        if let Some(stdin) = state.child.as_mut().and_then(|child| child.stdin.as_mut()) {
            let _ = stdin.write_all(format!("{order}\n").as_bytes());
        }
    }

    pub fn has_had_bad_disk(&self) -> bool {
        self.state.lock().has_had_bad_disk
    }

    /// All that it has written to stderr, in every life.
    pub fn log(&self) -> String {
        let bytes = fs::read(self.folder.join(LOG_FILE)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The orders that it says have had their effect.
    pub fn struck(&self) -> Vec<Order> {
        let order = |line: &str| line.split_once(STRUCK)?.1.parse().ok();
        self.log().lines().filter_map(order).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
