//! Callers that send one command after another through the members, and need each to complete.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::ensure;
use fabric_schemas::Code;
use fabric_schemas::backoff::Backoff;
use fabric_schemas::receipt::Status;
use fastrand::Rng;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockWriteGuard};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::facility::{Device, Host, Kind};
use crate::history::Call;
use crate::persist;
use crate::request::Command;
use crate::testbed::PATIENCE;
use crate::trial::Trial;

/// Each bench has one caller for each of these.
const KINDS: [Kind; 3] = [Kind::Psu, Kind::Heater, Kind::Pump];
const BETWEEN_COMMANDS: Duration = Duration::from_millis(50);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
const MAX_SHOWN_FAILURES: usize = 12;

pub struct Load<'a> {
    trial: &'a Trial,
    /// By bench. Each command holds its bench's for reading.
    busy: BTreeMap<Host, RwLock<()>>,
    report: Mutex<Report>,
    stopped: CancellationToken,
}

#[derive(Clone, Default)]
pub struct Report {
    completed: BTreeMap<Device, usize>,
    /// Those of the completed commands that were sent more than once.
    retried: usize,
    slowest: Duration,
    pub failures: Vec<String>,
}

impl<'a> Load<'a> {
    pub fn new(trial: &'a Trial) -> Self {
        let benches = trial.size().benches().into_iter();
        Self {
            trial,
            busy: benches.map(|bench| (bench, RwLock::default())).collect(),
            report: Mutex::default(),
            stopped: CancellationToken::new(),
        }
    }

    fn devices(&self) -> impl Iterator<Item = Device> {
        let all = self.trial.size().devices().into_iter();
        all.filter(|device| KINDS.contains(&device.kind))
    }

    /// Returns after [`Self::stop`], once every command under way has ended.
    pub async fn run(&self, mut rng: Rng) -> Report {
        let callers = self.devices().map(|it| self.keep_calling(it, rng.fork()));
        join_all(callers).await;
        self.report.lock().clone()
    }

    pub fn stop(&self) {
        self.stopped.cancel();
    }

    /// Waits for a bench's commands to end, and keeps new ones back. None for a member.
    pub async fn keep_idle(&self, host: Host) -> Option<RwLockWriteGuard<'_, ()>> {
        Some(self.busy.get(&host)?.write().await)
    }

    /// Waits until every caller has completed as many more commands as there are members. A caller
    /// starts each at the next member.
    pub async fn await_progress(&self) -> anyhow::Result<()> {
        let completed = |device| self.report.lock().completed.get(&device).copied();
        let more = usize::from(self.trial.size().members);
        let goals = self
            .devices()
            .map(|it| (it, completed(it).unwrap_or(0) + more));
        for (device, goal) in Vec::from_iter(goals) {
            persist(|| async {
                ensure!(
                    completed(device) > Some(goal),
                    "{device} completes no commands"
                );
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    async fn keep_calling(&self, device: Device, mut rng: Rng) {
        let mut members = self.trial.size().members();
        while !self.stopped.is_cancelled() {
            // The doses stay within the pump's budget, and the voltages within the slew limit.
            let amount = rng.f64() + if device.kind.is_pump() { 20.0 } else { 0.5 };
            let busy = self.busy[&device.host()].read().await;
            let command = Command::with_id(self.trial.new_id(), device, amount);
            self.send(&command, &members, rng.u64(..)).await;
            drop(busy);
            members.rotate_left(1);
            sleep(BETWEEN_COMMANDS).await;
        }
    }

    /// Sends a command to one member after another, under the same id, until it has an outcome.
    async fn send(&self, command: &Command, members: &[Host], seed: u64) {
        let began = Instant::now();
        let mut backoff = Backoff::new(FIRST_RETRY, SLOWEST_RETRY, seed);
        for (attempt, via) in members.iter().cycle().enumerate() {
            let call = self.trial.callers.command(*via, command).await;
            if call.status() == Some(Status::Completed) {
                let mut report = self.report.lock();
                *report.completed.entry(command.device).or_default() += 1;
                report.retried += usize::from(attempt > 0);
                report.slowest = report.slowest.max(began.elapsed());
                return;
            }
            if !invites_retry(&call) || began.elapsed() > PATIENCE {
                let failure = format!("{} through {via}: {}", call.request, call.outcome());
                self.report.lock().failures.push(failure);
                return;
            }
            sleep(backoff.next_delay()).await;
        }
    }
}

/// Whether the manual tells a caller with this answer to send the same command id again.
fn invites_retry(call: &Call) -> bool {
    let is_retryable = call.error().is_some_and(|error| error.retryable);
    match call.status() {
        None => is_retryable || call.failed_with(Code::OutcomeUnknown),
        Some(Status::Rejected) => is_retryable,
        Some(status) => status.is_in_progress(),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} commands completed, {} of them after a retry, the slowest in {:.1} s; {} failed",
            self.completed.values().sum::<usize>(),
            self.retried,
            self.slowest.as_secs_f64(),
            self.failures.len(),
        )?;
        let mut shown = self.failures.iter().take(MAX_SHOWN_FAILURES);
        shown.try_for_each(|failure| writeln!(f, "  {failure}"))
    }
}
