//! The `labfabric` binary: arguments, logging, signals and exit codes.

mod client;
mod demo;
mod init;
mod instruments;
mod join_token;
mod manual;
mod restore;
mod serve;
mod shell;
mod up;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::{Parser, Subcommand};
use fabric_schemas::SAFETY_NOTICE;
use fabric_up::{AddressInUse, NameTaken};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

/// openraft reports every missed heartbeat as an error; a member says what matters itself.
const DEFAULT_LOG: &str = "warn,fabric=info,labfabric=info,openraft=off,mdns_sd=off,\
     opcua=off,rumqttc=off,tokio_modbus=off";
/// Room for every connection that the API and the links admit.
const OPEN_FILES: u64 = 8192;

const EXIT_USAGE: u8 = 2;
const EXIT_INTERRUPTED: u8 = 130;

/// A command is mostly small allocations, many of them freed on another thread.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Every instrument of a lab facility behind one OpenMHS endpoint.
#[derive(Parser)]
#[command(name = "labfabric", version, after_help = SAFETY_NOTICE)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "a process has one")]
enum Command {
    /// Start a facility in a temporary folder and show what it does
    Demo,
    /// Run a whole facility on this machine, with simulated instruments
    Up(up::Options),
    /// Create a facility: its certificate authority, first control member and tokens
    Init(init::Options),
    /// Start a facility again from a backup, after its members or their quorum are lost
    Restore(restore::Options),
    /// Run a control member
    Control(serve::Options),
    /// Run a bench
    Node(serve::Options),
    /// Issue a token with which one bench or control member joins, once
    JoinToken(join_token::Options),
    #[command(flatten)]
    Instruments(instruments::Command),
    #[command(flatten)]
    Client(client::Command),
    #[command(flatten)]
    Manual(manual::Command),
}

/// A signal ended a command before it was done.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
struct Interrupted;

fn main() -> ExitCode {
    fabric_fault_points::listen();
    let Arguments { command } = Arguments::parse();
    run_to_end(command).unwrap_or_else(|error| {
        shell::remark(format_args!("error: {error:#}"));
        if error.is::<AddressInUse>() {
            AddressInUse::EXIT_CODE.into()
        } else if error.is::<NameTaken>() || error.is::<restore::UnusableRootKey>() {
            EXIT_USAGE.into()
        } else if error.is::<Interrupted>() {
            EXIT_INTERRUPTED.into()
        } else {
            ExitCode::FAILURE
        }
    })
}

fn run_to_end(command: Command) -> anyhow::Result<ExitCode> {
    let usual = match command {
        // It runs a driver for its probe, and says in its own words what came of that.
        Command::Instruments(instruments::Command::Add(_)) => "off",
        _ => DEFAULT_LOG,
    };
    let filter = std::env::var("LABFABRIC_LOG").unwrap_or_else(|_| usual.to_owned());
    let filter = EnvFilter::try_new(filter)
        .context("LABFABRIC_LOG is not a filter such as `warn,fabric=debug`")?;
    fabric_telemetry::log::start(filter);

    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES.clamp(soft, hard), hard)?;

    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(run(command));
    // A name look-up or a read of the terminal may never return.
    runtime.shutdown_timeout(Duration::from_secs(2));
    outcome
}

async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Client(command) => return Ok(client::run(command).await),
        Command::JoinToken(options) => return Ok(join_token::run(options).await),
        Command::Instruments(command) => instruments::run(command).await?,
        Command::Manual(command) => manual::run(command)?,
        Command::Demo => demo::run(on_signal()?).await?,
        Command::Up(options) => up::run(options, on_signal()?).await?,
        Command::Init(options) => init::run(options)?,
        Command::Restore(options) => restore::run(options)?,
        Command::Control(options) => serve::control(options, with_up(on_signal()?)).await?,
        Command::Node(options) => serve::node(options, with_up(on_signal()?)).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Cancelled by SIGINT or SIGTERM.
///
/// A second signal hurries nothing: after Ctrl-C a bench of `up` gets both, and must still
/// take its instruments to their safe state.
fn on_signal() -> io::Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let cancel = CancellationToken::new();
    let guard = cancel.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        drop(guard);
    });
    Ok(cancel)
}

/// Also cancels `cancel` when the `up` that started this process, if one did, has gone.
fn with_up(cancel: CancellationToken) -> CancellationToken {
    if std::env::var_os(fabric_up::SUPERVISED_VARIABLE).is_some() {
        let guard = cancel.clone().drop_guard();
        std::thread::spawn(move || {
            let _ended = io::copy(&mut io::stdin(), &mut io::sink());
            drop(guard);
        });
    }
    cancel
}
