//! Starts a process that can reach only the files and sockets that it was given.
//!
//! Landlock limits its files, its TCP ports, and whom it may signal or trace. A seccomp filter
//! refuses the sockets that Landlock does not know. Both bind a thread and all that the thread
//! starts, so a short-lived thread restricts itself and spawns the process.

mod files;
pub mod installation;
mod network;
mod system_calls;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use caps::{CapSet, Capability};
use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreated, Scope};
use nix::unistd::{Pid, gettid, write};
use seccompiler::BpfProgram;
use tokio::process::{Child, Command};
use tokio::runtime::Handle;

pub use self::files::{Files, resolve};
pub use self::network::Network;

/// The newest Landlock whose rights are used. An older kernel enforces those that it has.
const LANDLOCK: ABI = ABI::V6;
/// Waits for a line on stdin, and then becomes the program. See [`Sandbox::spawn`].
const GATE: &str = r#"read -r go && exec "$@""#;
const THREAD_ENDS_WITHIN: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This machine cannot confine a process. Nothing was started.
    #[error("{0}")]
    Unsupported(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn unsupported(cause: impl ToString) -> Error {
    Error::Unsupported(cause.to_string())
}

/// The rules for one process.
pub struct Sandbox {
    ruleset: RulesetCreated,
    filter: BpfProgram,
}

pub struct Confined {
    pub process: Child,
    /// What this kernel is too old to limit.
    pub not_enforced: Vec<&'static str>,
}

impl Sandbox {
    /// It opens each of the files, and so it blocks.
    pub fn new(files: &Files, network: &Network) -> Result<Self, Error> {
        let ruleset = || {
            let mut ruleset = Ruleset::default()
                .handle_access(AccessFs::from_all(LANDLOCK))?
                .scope(Scope::Signal)?;
            ruleset = network.restrict(ruleset)?;
            files.allow(network.allow(ruleset.create()?)?)
        };
        Ok(Self {
            ruleset: ruleset().map_err(unsupported)?,
            filter: system_calls::filter(network).map_err(unsupported)?,
        })
    }

    /// The command to give to [`Self::spawn`], once it has its arguments and a pipe for stdin.
    pub fn command(program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", GATE, "sh"]).arg(program);
        command
    }

    /// The thread that spawns is under the same rules as its child, so the child may trace it, and
    /// through it read our memory. The program therefore starts only when that thread has ended.
    pub fn spawn(self, command: &mut Command) -> Result<Confined, Error> {
        let runtime = Handle::current();
        let restricted = move || -> Result<_, Error> {
            let _inside = runtime.enter();
            let abi = self.restrict_this_thread()?;
            Ok((command.spawn()?, abi, gettid()))
        };
        let spawned = thread::scope(|scope| -> io::Result<_> {
            let thread = thread::Builder::new().spawn_scoped(scope, restricted)?;
            (thread.join()).map_err(|_| io::Error::other("the thread that starts it crashed"))
        });
        let (process, abi, thread) = spawned??;
        await_end_of(thread)?;
        let stdin = process.stdin.as_ref();
        let stdin = stdin.ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
        write(stdin, b"\n").map_err(io::Error::from)?;
        Ok(Confined {
            process,
            not_enforced: not_enforced(abi),
        })
    }

    fn restrict_this_thread(self) -> Result<ABI, Error> {
        let status = self.ruleset.restrict_self().map_err(unsupported)?;
        let abi = ABI::from(status.landlock);
        if abi == ABI::Unsupported {
            return Err(unsupported(
                "the kernel has no Landlock, or it is switched off",
            ));
        }
        drop_capabilities().map_err(unsupported)?;
        seccompiler::apply_filter(&self.filter).map_err(unsupported)?;
        Ok(abi)
    }
}

/// Root could get around the rules, as by loading a module. It keeps only its right to open other
/// users' files, which Landlock limits. After `no_new_privs`, no program gains the others back.
fn drop_capabilities() -> Result<(), caps::errors::CapsError> {
    for set in [CapSet::Inheritable, CapSet::Effective, CapSet::Permitted] {
        let mut held = caps::read(None, set)?;
        if !held.is_empty() {
            held.retain(|it| *it == Capability::CAP_DAC_OVERRIDE);
            caps::set(None, set, &held)?;
        }
    }
    Ok(())
}

/// A thread can be joined a moment before the kernel is done with it.
fn await_end_of(thread: Pid) -> io::Result<()> {
    let (entry, began) = (format!("/proc/self/task/{thread}"), Instant::now());
    while Path::new(&entry).exists() {
        if began.elapsed() > THREAD_ENDS_WITHIN {
            return Err(io::ErrorKind::TimedOut.into());
        }
        thread::yield_now();
    }
    Ok(())
}

fn not_enforced(abi: ABI) -> Vec<&'static str> {
    let since = [
        (ABI::V3, "truncating files (Linux 6.2)"),
        (ABI::V4, "which TCP ports it uses (Linux 6.7)"),
        (ABI::V6, "signals to other processes (Linux 6.12)"),
    ];
    let lacking = since.into_iter().filter(|(needed, _)| abi < *needed);
    lacking.map(|(_, what)| what).collect()
}
