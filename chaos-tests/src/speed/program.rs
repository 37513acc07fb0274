//! A server that the benchmark starts, kills and weighs.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use nix::time::ClockId;
use nix::unistd::Pid;

/// Dropping it kills the process.
pub struct Program {
    command: Command,
    child: Child,
}

impl Program {
    pub fn start(mut command: Command, log: &Path) -> anyhow::Result<Self> {
        let log = File::create(log)?;
        (command.stdin(Stdio::null()).stdout(log.try_clone()?)).stderr(log);
        let child = command.spawn();
        let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Ok(Self { command, child })
    }

    /// SIGKILL. It is dead when this returns.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn restart(&mut self) -> anyhow::Result<()> {
        self.kill();
        self.child = self.command.spawn()?;
        Ok(())
    }

    /// None while it runs.
    pub fn succeeded(&mut self) -> anyhow::Result<Option<bool>> {
        Ok(self.child.try_wait()?.map(|status| status.success()))
    }

    /// Of all its threads, in the kernel too.
    pub fn processor_time(&self) -> anyhow::Result<Duration> {
        let pid = Pid::from_raw(self.child.id().try_into()?);
        Ok(ClockId::pid_cpu_clock_id(pid)?.now()?.into())
    }

    /// What is in memory, its share of the executable included.
    pub fn resident_mb(&self) -> anyhow::Result<f64> {
        self.megabytes("VmRSS:")
    }

    /// Without the pages of files, which processes share and the kernel can drop.
    pub fn own_mb(&self) -> anyhow::Result<f64> {
        self.megabytes("RssAnon:")
    }

    fn megabytes(&self, field: &str) -> anyhow::Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let line = status.lines().find_map(|it| it.strip_prefix(field));
        let kilobytes = line.and_then(|it| it.trim().strip_suffix(" kB"));
        Ok(kilobytes.context("it has ended")?.parse::<f64>()? * 1024.0 / 1e6)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.kill();
    }
}
