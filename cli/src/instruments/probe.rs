//! `labfabric profile probe`: a profile's queries, against its instrument.

use std::path::PathBuf;

use anyhow::ensure;
use fabric_drivers::{AdapterTrust, Address, Direction, Site, Tap};
use fabric_schemas::catalogue::UNIT;
use fabric_schemas::json;
use fabric_schemas::manifest::InterlockState;

use super::Login;
use crate::client::output;

const MAX_SHOWN_BYTES: usize = 1024;

#[derive(clap::Args)]
pub struct Options {
    /// A file, or a bundled profile's name. An adapter is run, signed or not
    #[arg(value_name = "FILE")]
    profile: String,
    /// tcp://HOST:PORT, serial:///dev/PORT, or an http, https, mqtt, mqtts or opc.tcp URL
    address: Option<Address>,
    #[command(flatten)]
    login: Login,
    /// For OPC UA: the `opcua` folder in a bench's data folder [default: a temporary one]
    #[arg(long, value_name = "FOLDER")]
    pki_dir: Option<PathBuf>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let profile = super::load(&options.profile)?;
    let (scratch, is_binary) = (tempfile::tempdir()?, profile.protocol() == "modbus");
    let site = Site {
        pki_dir: options.pki_dir.unwrap_or_else(|| scratch.path().to_owned()),
        adapter_trust: AdapterTrust::Caller,
        tap: Tap::new(move |direction, bytes| output::line(traffic(direction, bytes, is_binary))),
        ..options.login.at(options.address)
    };
    let driver = profile.driver(site, profile.physical_mode());
    let driver = driver.map_err(|error| anyhow::Error::msg(error.message.clone()))?;
    let mut is_whole = true;
    for resource in &driver.description().resources {
        let id = &resource.resource_id;
        let sample = driver.read(id).await;
        let sample = sample.inspect_err(|error| output::line(format!("{id}: {error}")));
        is_whole &= sample.is_ok();
        for (field, value) in sample.iter().flat_map(|sample| &sample.state) {
            let unit = resource.state_schema["properties"][field][UNIT].as_str();
            output::line(match value.is_null() {
                true => format!("{id}.{field} has no value (BAD)"),
                false => format!("{id}.{field} = {value} {}", unit.unwrap_or_default())
                    .trim_end()
                    .to_owned(),
            });
        }
    }
    for (id, state) in driver.interlocks().await {
        is_whole &= state != InterlockState::Unknown;
        output::line(format!("interlock {id} = {}", json::to_value(&state)));
    }
    ensure!(is_whole, "not every value could be read");
    Ok(())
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
