//! The processes that `up` started. They share its process group, and are never restarted.
//!
//! If `up` is killed, each sees its stdin end, and shuts down. Its log stays locked until it has,
//! so the next `up` knows what to wait for.

use std::fs::{self, File, TryLockError};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{fmt, future, io};

use anyhow::{Context, ensure};
use fabric_proto::Role;
use fabric_schemas::{Name, SAFETY_NOTICE};
use fabric_trust::JoinToken;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::ChildStdin;
use tokio::time::{Instant, sleep, timeout};

use crate::layout::Process;
use crate::{AddressInUse, JOIN_TOKEN_VARIABLE, SUPERVISED_VARIABLE};

/// How long a process may take to leave its instruments safe, ship its receipts and close its store.
const GRACE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);
const QUOTED_LOG_LINES: usize = 5;

#[derive(Default)]
pub struct Children(Vec<Child>);

struct Child {
    name: Name,
    role: Role,
    log: String,
    process: tokio::process::Child,
    /// Kept apart, because waiting for `process` would close it.
    _stdin: Option<ChildStdin>,
}

pub struct Ended {
    name: Name,
    pub log: String,
    status: io::Result<ExitStatus>,
}

/// Waits until no process that an earlier `up` started in `folder` is left.
pub async fn await_orphans(folder: &str) -> anyhow::Result<()> {
    let give_up = Instant::now() + 2 * GRACE;
    for entry in fs::read_dir(folder).with_context(|| format!("cannot read {folder}"))? {
        let dir = entry?.path();
        let Ok(log) = File::open(dir.join("log")) else {
            continue;
        };
        while let Err(TryLockError::WouldBlock) = log.try_lock() {
            ensure!(
                Instant::now() < give_up,
                "the process that an earlier `labfabric up` started in {} has not ended; \
                 see its `log`, and end it",
                dir.display()
            );
            sleep(POLL).await;
        }
    }
    Ok(())
}

impl Children {
    pub fn spawn(&mut self, process: &Process, token: Option<&JoinToken>) -> anyhow::Result<()> {
        let log = format!("{}/log", process.dir);
        // The last run's log is kept, and no older one.
        let _ = fs::rename(&log, format!("{log}.previous"));
        let output = File::create(&log).with_context(|| format!("cannot write {log}"))?;
        // The lock passes to the child with the file.
        (output.try_lock()).with_context(|| format!("cannot lock {log}"))?;
        let mut child = tokio::process::Command::new(&process.argv[0])
            .args(&process.argv[1..])
            .env_remove(JOIN_TOKEN_VARIABLE)
            .envs(token.map(|token| (JOIN_TOKEN_VARIABLE, token.to_string())))
            .env(SUPERVISED_VARIABLE, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(output)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start {}", process.argv[0]))?;
        self.0.push(Child {
            name: process.name.clone(),
            role: process.role,
            log,
            _stdin: child.stdin.take(),
            process: child,
        });
        Ok(())
    }

    pub fn pid(&self, name: &Name) -> Option<u32> {
        self.0
            .iter()
            .find(|child| child.name == *name)?
            .process
            .id()
    }

    /// Reaps the next child that ends. With none left, it waits for ever.
    pub async fn next_exit(&mut self) -> Ended {
        let waits = self.0.iter_mut().enumerate();
        let waits = waits.map(|(index, child)| async move { (index, child.process.wait().await) });
        let first = waits.collect::<FuturesUnordered<_>>().next().await;
        let Some((index, status)) = first else {
            return future::pending().await;
        };
        let Child { name, log, .. } = self.0.remove(index);
        Ended { name, log, status }
    }

    /// Ends one child as a power cut would.
    pub async fn kill(&mut self, name: &Name) -> anyhow::Result<()> {
        let index = self.0.iter().position(|child| child.name == *name);
        let mut child = self
            .0
            .remove(index.with_context(|| format!("{name} is not running"))?);
        Ok(child.process.kill().await?)
    }

    /// Benches go first, while there is a cluster to take their last receipts.
    pub async fn stop(&mut self) {
        for role in [Role::Bench, Role::Control] {
            let leaving = self.0.extract_if(.., |child| child.role == role);
            join_all(leaving.map(Child::stop)).await;
        }
    }
}

impl Child {
    async fn stop(mut self) {
        // There is an id only until the child is reaped, so it cannot be another process's.
        if let Some(pid) = self.process.id() {
            for signal in [Signal::SIGTERM, Signal::SIGCONT] {
                let _ = kill(Pid::from_raw(pid.cast_signed()), signal);
            }
        }
        if timeout(GRACE, self.process.wait()).await.is_err() {
            tracing::warn!("{} did not stop within {GRACE:?}, and is killed", self.name);
            let _ = self.process.kill().await;
        }
    }
}

impl Ended {
    /// The error for a child that ended during start-up. It quotes the end of the child's log.
    pub fn into_error(self) -> anyhow::Error {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<&str> = log
            .lines()
            .filter(|line| !SAFETY_NOTICE.contains(line))
            .collect();
        let last = lines[lines.len().saturating_sub(QUOTED_LOG_LINES)..].join("\n  ");
        let message = format!(
            "{self} while starting. Its log, {}, ends:\n  {last}",
            self.log
        );
        match self.status.ok().and_then(|status| status.code()) {
            Some(code) if code == i32::from(AddressInUse::EXIT_CODE) => {
                AddressInUse(message).into()
            }
            _ => anyhow::Error::msg(message),
        }
    }
}

impl fmt::Display for Ended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.status {
            Ok(status) => write!(f, "{} ended ({status})", self.name),
            Err(error) => write!(f, "{} was lost ({error})", self.name),
        }
    }
}
