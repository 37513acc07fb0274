//! The client commands: thin callers of an endpoint, with the exit codes of CORE-137.

mod access;
mod act;
mod artifact;
mod backup;
mod bridge;
mod checkpoint;
mod commands;
mod conform;
mod connection;
mod data;
mod directory;
mod discover;
mod doctor;
mod estop;
mod evidence;
mod export;
mod extensions;
mod failure;
mod follow;
mod handover;
mod history;
mod input;
mod interrupt;
pub mod keys;
mod labels;
pub mod login;
pub mod output;
mod outputs;
mod overview;
mod plan;
mod progress;
mod read;
mod receipt;
mod registry;
mod remembered;
mod report;
mod reset;
mod safe;
mod script;
mod search;
pub mod session;
mod staged;
mod status;
mod validate;
mod watch;

use std::process::ExitCode;

use self::access::{Context, Verbs};
pub use self::connection::Connection;
use self::failure::Exit;
pub use self::failure::Failure;

/// How many devices are asked at once.
const CONCURRENCY: usize = 16;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Sign in with the facility's identity provider, or with --token-file, and remember the facility
    Login(login::Login),
    /// Sign out, and forget the facility
    Logout(login::Logout),
    /// List the facility's devices, and which are on
    Devices(Connection),
    /// Show what a device measures and does, and the limits that hold for it
    #[command(alias = "inspect")]
    Describe(overview::Describe),
    /// Read a device's state
    Read(read::Read),
    /// Set a device's writable fields, and leave them so
    Write(act::Write),
    /// Have a device act, and wait for the outcome; Ctrl-C cancels it
    Call(act::Call),
    /// Take devices to their safe state, with no latch to reset
    Safe(safe::Safe),
    /// Run a Python script that uses the SDK, and write its ledger
    Run(script::Run),
    /// Draft a profile and its adapter from a PyMeasure, QCoDeS, ophyd or PyLabRobot driver
    Wrap(script::Wrap),
    /// Print a device's events as they happen
    Watch(watch::Watch),
    /// Show what a field has read over time
    History(history::History),
    /// Show the cluster, what is on, and each device's stops and interlocks
    Status(status::Status),
    /// Stop every device, or those named; this does not replace a physical emergency stop
    Estop(estop::Estop),
    /// Release the latched stops of all devices, or of those named; needs a person at a terminal
    Reset(reset::Reset),
    /// List, set, acknowledge and shelve alarms
    #[command(alias = "alarms")]
    Alarm(Verbs<access::Alarms>),
    /// Say who gets mail or a webhook about alarms, approvals and plans, and send a test
    Notify(Verbs<access::Receivers>),
    /// Check, run and steer a plan: steps across benches that the cluster runs for you
    Plan(Verbs<plan::Plans>),
    /// Look up a command, and settle one whose outcome is unknown
    #[command(subcommand)]
    Commands(commands::Commands),
    /// Save a run's data as a table, or list the runs
    Data(data::Data),
    /// Sign off a run, or show its signatures
    Sign(access::Sign),
    /// Search or export the facility's record, or verify an export offline
    #[command(subcommand)]
    Evidence(evidence::Evidence),
    /// Fetch a large output that a receipt names
    Artifact(artifact::Artifact),
    /// Open, renew or close a session that outlives one command
    Session(session::Manage),
    /// Issue, list and revoke tokens
    Tokens(Verbs<access::Tokens>),
    /// Add an operator who counts as another person; needs the root key
    People(Verbs<access::People>),
    /// Say who may do what, and see which rule decides a call
    Grants(Verbs<access::Grants>),
    /// See what awaits an operator, and approve or deny it
    Approvals(Verbs<access::Approvals>),
    /// Reserve devices for one principal
    Leases(Verbs<access::Leases>),
    /// Show and set each principal's runaway controls
    Limits(Verbs<access::Limits>),
    /// Let one command past a runaway control
    Overrides(Verbs<access::Overrides>),
    /// Let commands move a device
    Arm(access::Arm),
    /// Take a device to its safe state, and refuse commands until it is armed
    Disarm(access::Arm),
    /// Put your lock on a device: nothing moves it until every lock is lifted
    Lockout(access::Lockout),
    /// Take a control member out of the cluster
    Member(Verbs<access::Member>),
    /// Retire a bench, recover it from damage, or give its name a new computer, key and chain
    Bench(Verbs<access::Bench>),
    /// Show the facility's settings, or replace them with a file's
    Settings(access::Settings),
    /// Replace the key with which members issue certificates
    Ca(Verbs<access::Ca>),
    /// Correct the facility's time
    Time(Verbs<access::Time>),
    /// Sign and pin an organisation's own classes, events and data
    Extensions(Verbs<extensions::Extensions>),
    /// Make a key that signs adapters, extension profiles and registry records
    Keygen(keys::Keygen),
    /// Save all that `restore` needs, encrypted to the root key
    Backup(backup::Backup),
    /// Serve the facility to an agent host, as MCP on stdin and stdout
    Mcp(bridge::Mcp),
    /// Serve the facility's API as lines of JSON-RPC on stdin and stdout
    Stdio(Connection),
    /// Show an endpoint's identity, versions and limits
    Hello(Connection),
    /// List the endpoints of MHS_ENDPOINTS and the endpoints file, and probe them
    Discover(discover::Discover),
    /// Check ports, certificates, clocks, disks, multicast, serial ports and the quorum
    Doctor(doctor::Doctor),
    /// Test an OpenMHS endpoint, a profile or an adapter, and write a conformance report
    Conform(conform::Conform),
    /// Build, search and verify an index of packages, devices, adapters and conformance claims
    Registry(registry::Registry),
    /// Check configuration files, profiles, site limits and OpenMHS documents, offline
    Validate(validate::Validate),
}

pub async fn run(command: Command) -> ExitCode {
    macro_rules! verbs {
        ($it:ident) => {{
            let outcome = async { $it.verb.run(&Context::at(&$it.connection)?).await };
            ($it.connection.json, outcome.await)
        }};
    }
    let (json, outcome) = match command {
        Command::Login(it) => (it.connection.json, it.run().await),
        Command::Logout(it) => (it.json, it.run().await),
        Command::Devices(to) => (to.json, overview::devices(&to).await),
        Command::Hello(to) => (to.json, overview::hello(&to).await),
        // Their stdout is the protocol's, so an error goes to stderr even with `--json`.
        Command::Mcp(it) => (false, it.run().await),
        Command::Stdio(to) => (false, bridge::stdio(&to).await),
        Command::Describe(it) => (it.connection.json, it.run().await),
        Command::Read(it) => (it.connection.json, it.run().await),
        Command::Write(it) => (it.how.connection.json, it.run().await),
        Command::Call(it) => (it.how.connection.json, it.run().await),
        Command::Safe(it) => (it.connection.json, it.run().await),
        Command::Run(it) => (it.connection.json, it.run()),
        Command::Wrap(it) => (false, it.run()),
        Command::Watch(it) => (it.connection.json, it.run().await),
        Command::History(it) => (it.connection.json, it.run().await),
        Command::Status(it) => (it.connection.json, it.run().await),
        Command::Estop(it) => (it.connection.json, it.run().await),
        Command::Reset(it) => (it.connection.json, it.run().await),
        Command::Commands(it) => (it.connection().json, it.run().await),
        Command::Evidence(it) => (it.json(), it.run().await),
        Command::Data(it) => (it.connection.json, it.run().await),
        Command::Artifact(it) => (it.connection.json, it.run().await),
        Command::Session(it) => (it.connection.json, it.run().await),
        Command::Plan(it) => verbs!(it),
        Command::Alarm(it) => verbs!(it),
        Command::Notify(it) => verbs!(it),
        Command::Tokens(it) => verbs!(it),
        Command::Grants(it) => verbs!(it),
        Command::People(it) => verbs!(it),
        Command::Sign(it) => (it.connection.json, it.run().await),
        Command::Approvals(it) => (it.connection.json, it.verb.run(&it.connection).await),
        Command::Leases(it) => verbs!(it),
        Command::Limits(it) => verbs!(it),
        Command::Overrides(it) => verbs!(it),
        Command::Member(it) => verbs!(it),
        Command::Bench(it) => verbs!(it),
        Command::Ca(it) => verbs!(it),
        Command::Time(it) => verbs!(it),
        Command::Settings(it) => (it.connection.json, it.run().await),
        Command::Extensions(it) => (it.connection.json, it.verb.run(&it.connection).await),
        Command::Keygen(it) => (false, it.run()),
        Command::Backup(it) => (it.connection.json, it.run().await),
        Command::Arm(it) => (it.connection.json, it.run(true).await),
        Command::Disarm(it) => (it.connection.json, it.run(false).await),
        Command::Lockout(it) => (it.of_device.connection.json, it.run().await),
        Command::Discover(it) => (it.json, it.run().await),
        Command::Doctor(it) => (it.connection.json, it.run().await),
        Command::Conform(it) => (it.connection.json, it.run().await),
        Command::Registry(it) => (it.json, it.run().await),
        Command::Validate(it) => (it.json, it.run()),
    };
    match (outcome, output::fault()) {
        (Err(failure), _) => failure.report(json),
        (Ok(exit), None) => exit.into(),
        (Ok(_), Some(fault)) => {
            output::note(format!("error: the output could not be written: {fault}"));
            Exit::Refused.into()
        }
    }
}
