//! The commands with which someone puts an instrument on a bench.

mod adapter;
mod add;
mod probe;
mod reload;
mod replay;

use std::path::{self, Path, PathBuf};

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use fabric_drivers::bridge::{self, Remote};
use fabric_drivers::{Address, Credentials, Profile, STARTERS, Site, serial_ports};
use fabric_schemas::{DeviceId, json};

use crate::client::output;
use crate::shell;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start, check and try out an instrument's profile
    #[command(subcommand)]
    Profile(ProfileCommand),
    /// Put an instrument on a running bench: check, probe, sign, write the bench's file and reload
    Add(Box<add::Options>),
    /// Sign an adapter
    #[command(subcommand)]
    Adapter(adapter::Command),
    /// Print the manifest of another OpenMHS endpoint's device, for a bench to bridge it
    Bridge(Pin),
    /// List this machine's serial ports
    Ports {
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Have the bench on this machine read its files again
    Reload(reload::Options),
}

#[derive(clap::Subcommand)]
pub enum ProfileCommand {
    /// Print a commented profile to start from
    New {
        #[arg(value_parser = PossibleValuesParser::new(STARTERS.map(|(name, _)| name)))]
        protocol: String,
    },
    /// Print a bundled profile, or list them all
    Show {
        #[arg(value_parser = PossibleValuesParser::new(Profile::BUNDLED), hide_possible_values = true)]
        name: Option<String>,
    },
    /// Check a profile, with no instrument
    Check {
        /// A file, or a bundled profile's name
        #[arg(value_name = "FILE")]
        profile: String,
    },
    /// Read each value once, and show what was sent and received. It sends no command
    Probe(Box<probe::Options>),
    /// Stand in for an instrument, by a transcript. It prints its address, and runs until Ctrl-C
    Replay(replay::Options),
}

#[derive(clap::Args)]
pub struct Pin {
    /// The device's id at the other endpoint
    device: DeviceId,
    /// The other endpoint's URL
    #[arg(required_unless_present = "command")]
    address: Option<Address>,
    #[command(flatten)]
    login: Login,
    /// Or the command that serves it on stdio
    #[arg(last = true)]
    command: Vec<String>,
}

/// A device's `credentials`, as options.
#[derive(Clone, clap::Args, serde::Serialize)]
struct Login {
    #[arg(long)]
    user: Option<String>,
    /// A file that holds the password or token
    #[arg(long, value_name = "FILE", value_parser = |it: &str| path::absolute(it))]
    secret_file: Option<PathBuf>,
    /// A variable that holds it
    #[arg(long, value_name = "NAME", conflicts_with = "secret_file")]
    secret_env: Option<String>,
    /// Trust this CA for an https or mqtts address
    #[arg(long, value_name = "FILE", value_parser = |it: &str| path::absolute(it))]
    ca_file: Option<PathBuf>,
}

impl Login {
    fn at(self, address: Option<Address>) -> Site {
        let credentials = Credentials {
            user: self.user,
            secret_file: self.secret_file,
            secret_env: self.secret_env,
            ca_file: self.ca_file,
            ..Credentials::default()
        };
        Site {
            address,
            credentials,
            ..Site::default()
        }
    }
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Profile(ProfileCommand::New { protocol }) => {
            let starter = STARTERS.iter().find(|(name, _)| *name == protocol);
            shell::say(starter.context("no such protocol")?.1);
        }
        Command::Profile(ProfileCommand::Show { name: Some(name) }) => {
            shell::say(load(&name)?.text());
        }
        Command::Profile(ProfileCommand::Show { name: None }) => list_bundled()?,
        Command::Profile(ProfileCommand::Replay(options)) => replay::run(options).await?,
        Command::Profile(ProfileCommand::Check { profile }) => check(&profile)?,
        Command::Profile(ProfileCommand::Probe(options)) => probe::run(*options).await?,
        Command::Add(options) => add::run(*options).await?,
        Command::Adapter(command) => adapter::run(command)?,
        Command::Bridge(pin) => {
            let remote = Remote::new(&pin.login.at(pin.address), &pin.command, ".".into());
            let manifest = bridge::pin(&remote.map_err(anyhow::Error::msg)?, &pin.device).await?;
            shell::say(format_args!("{:#}", json::to_value(&manifest)));
        }
        Command::Ports { json } => ports(json)?,
        Command::Reload(options) => reload::run(options).await?,
    }
    output::fault().map_or(Ok(()), |fault| {
        anyhow::bail!("the output could not be written: {fault}")
    })
}

fn load(name_or_path: &str) -> anyhow::Result<Profile> {
    Ok(Profile::load(name_or_path, Path::new(""))?)
}

fn list_bundled() -> anyhow::Result<()> {
    let width = Profile::BUNDLED
        .map(str::len)
        .into_iter()
        .max()
        .unwrap_or(0);
    for name in Profile::BUNDLED {
        let profile = load(name)?;
        let title = profile.description(profile.physical_mode())?.display_name;
        output::line(format!("{name:width$}  {title}"));
    }
    Ok(())
}

fn check(name_or_path: &str) -> anyhow::Result<()> {
    let profile = load(name_or_path)?;
    let device = profile.description(profile.physical_mode())?;
    let (name, protocol) = (profile.name(), profile.protocol());
    output::line(format!(
        "{name_or_path}: a valid profile of `{name}`, over {protocol}"
    ));
    for resource in &device.resources {
        let id = &resource.resource_id;
        let fields = resource.state_schema["properties"]
            .as_object()
            .into_iter()
            .flatten();
        for (field, schema) in fields {
            let verbs = if schema["readOnly"] == true {
                "read"
            } else {
                "read and write"
            };
            output::line(format!("  {id}: {verbs} {field}"));
        }
        let bound = device.capabilities.iter().filter(|it| it.resource == *id);
        for binding in bound.filter(|it| it.input_schema.is_some()) {
            output::line(format!("  {id}: call {}", binding.capability_id));
        }
    }
    output::line(format!(
        "  safe state: {}",
        device.safety.safe_state.description
    ));
    if let Some(permissions) = profile.permissions() {
        adapter::show(permissions, name_or_path);
    }
    Ok(())
}

fn ports(as_json: bool) -> anyhow::Result<()> {
    let ports = serial_ports().context("the serial ports cannot be listed")?;
    if as_json {
        output::json(&serde_json::json!({ "ports": ports }));
        return Ok(());
    }
    if ports.is_empty() {
        output::note("This machine has no serial port. Is the adapter plugged in?");
    }
    for port in ports {
        output::line(
            format!(
                "serial://{}  {}",
                port.path,
                port.adapter.unwrap_or_default()
            )
            .trim_end(),
        );
        for path in port.stable_paths {
            output::line(format!("  serial://{path}"));
        }
    }
    Ok(())
}
