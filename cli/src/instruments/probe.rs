//! `labfabric profile probe`: a profile's queries, against its instrument.

use std::path::PathBuf;
use std::sync::mpsc;

use anyhow::{Context, ensure};
use fabric_drivers::transcript::Recorder;
use fabric_drivers::{AdapterTrust, Address, Direction, Driver, Site, Tap};
use fabric_schemas::catalogue::UNIT;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::{Timestamp, json};

use super::Login;
use crate::client::output;

const MAX_SHOWN_BYTES: usize = 1024;

#[derive(clap::Args)]
pub struct Options {
    /// A file, or a bundled profile's name. An adapter is run, signed or not
    #[arg(value_name = "FILE")]
    profile: String,
    /// tcp://HOST:PORT, serial:///dev/PORT, or an http, https, mqtt, mqtts or opc.tcp URL. For an adapter,
    /// also a VISA resource or a URL of its own
    address: Option<Address>,
    #[command(flatten)]
    login: Login,
    /// Let an adapter run with all of your rights
    #[arg(long)]
    unconfined: bool,
    /// For OPC UA: the `opcua` folder in a bench's data folder [default: a temporary one]
    #[arg(long, value_name = "FOLDER")]
    pki_dir: Option<PathBuf>,
    /// Write a transcript, which `profile replay` can play
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let profile = super::load(&options.profile)?;
    if let Some(permissions) = profile.permissions() {
        super::adapter::warn_of_idle_entries(permissions, &options.profile);
    }
    let (scratch, is_binary) = (tempfile::tempdir()?, profile.protocol() == "modbus");
    let mut transcript = format!(
        "# `{}`, as Labfabric {} probed it at {}.\n",
        profile.name(),
        env!("CARGO_PKG_VERSION"),
        Timestamp::now(),
    );
    if let Some(framing) = profile.framing(options.address.as_ref()) {
        transcript += &format!("@ {framing}\n");
    }
    let (note, noted) = mpsc::channel();
    let tap = Tap::new(move |direction, bytes| {
        let _unless_it_has_ended = note.send((direction, bytes.to_vec()));
        output::line(traffic(direction, bytes, is_binary));
    });
    let site = Site {
        pki_dir: options.pki_dir.unwrap_or_else(|| scratch.path().to_owned()),
        adapter_trust: AdapterTrust::Caller,
        is_unconfined: options.unconfined,
        tap,
        ..options.login.at(options.address)
    };
    let driver = profile.driver(site, profile.physical_mode());
    let driver = driver.map_err(|error| anyhow::Error::msg(error.message.clone()))?;
    // What is in the queue already may be from another program.
    let mut is_whole = show_queue(&*driver, "earlier error").await.is_some();
    is_whole &= read_all(&*driver, output::line).await;
    let errors = show_queue(&*driver, "error").await;
    if let Some(path) = &options.save {
        let mut recorder = Recorder::default();
        for (direction, bytes) in noted.try_iter() {
            recorder.note(direction, &bytes);
        }
        transcript += &recorder.text(is_binary);
        let saved = std::fs::write(path, transcript);
        saved.with_context(|| format!("{} cannot be written", path.display()))?;
    }
    ensure!(is_whole, "not every value could be read");
    ensure!(
        errors == Some(0),
        "the instrument's error queue is not empty"
    );
    Ok(())
}

/// Reads and shows each value and interlock. False if one could not be read.
pub async fn read_all(driver: &dyn Driver, show: impl Fn(String)) -> bool {
    let mut is_whole = true;
    for resource in &driver.description().resources {
        let id = &resource.resource_id;
        let sample = driver.read(id).await;
        let sample = sample.inspect_err(|error| show(format!("{id}: {error}")));
        let Ok(sample) = sample else {
            is_whole = false;
            continue;
        };
        is_whole &= (sample.quality.keys()).all(|field| sample.declared_invalid.contains(field));
        for (field, value) in &sample.state {
            let unit = resource.state_schema["properties"][field][UNIT].as_str();
            let value = json::abridge(&value.to_string(), MAX_SHOWN_BYTES);
            show(match sample.reasons.get(field) {
                Some(why) if value != "null" => {
                    format!("{id}.{field} = {value} (UNCERTAIN): {why}")
                }
                Some(why) => format!("{id}.{field} has no value (BAD): {why}"),
                None => format!("{id}.{field} = {value} {}", unit.unwrap_or_default())
                    .trim_end()
                    .to_owned(),
            });
        }
    }
    for (id, state) in driver.interlocks().await {
        is_whole &= state != InterlockState::Unknown;
        show(format!("interlock {id} = {}", json::to_value(&state)));
    }
    is_whole
}

/// Empties the instrument's error queue, and returns how many entries it had.
async fn show_queue(driver: &dyn Driver, label: &str) -> Option<usize> {
    let errors = driver.queued_errors().await;
    let errors = errors.inspect_err(|why| output::line(format!("error queue: {why}")));
    let errors = errors.ok()?;
    for error in &errors {
        output::line(format!("{label}: {error}"));
    }
    Some(errors.len())
}

fn traffic(direction: Direction, bytes: &[u8], is_binary: bool) -> String {
    let (shown, rest) = bytes.split_at(bytes.len().min(MAX_SHOWN_BYTES));
    let text = match is_binary {
        true => Vec::from_iter(shown.iter().map(|byte| format!("{byte:02x}"))).join(" "),
        false => shown.escape_ascii().to_string().replace("\\\"", "\""),
    };
    let more = if rest.is_empty() {
        String::new()
    } else {
        format!(" and {} bytes", rest.len())
    };
    match direction {
        Direction::Sent => format!("  sent      {text}{more}"),
        Direction::Received => format!("  received  {text}{more}"),
    }
}
