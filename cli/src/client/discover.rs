//! `labfabric discover` (CORE-121, CORE-122).
//!
//! It asks only the addresses that the user listed, sends them no token, and launches nothing.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fabric_facade::client::Client;
use fabric_schemas::{DeviceId, EndpointId};
use fabric_source::{Mistake, Source};
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::connection::read_text;
use super::failure::{Exit, Outcome};
use super::output::{self, word};
use super::{CONCURRENCY, Failure};

const PROBE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Discover {
    /// An address to probe
    #[arg(
        short,
        long = "endpoint",
        value_name = "URL",
        env = "MHS_ENDPOINTS",
        value_delimiter = ','
    )]
    endpoints: Vec<String>,
    /// The endpoints file [default: ~/.mhs/endpoints.json, if it exists]
    #[arg(long, value_name = "FILE", env = "MHS_ENDPOINTS_FILE")]
    file: Option<PathBuf>,
    /// Trust this CA for https:// addresses, in place of the system's
    #[arg(long, value_name = "FILE", env = "MHS_CA_FILE")]
    ca_file: Option<PathBuf>,
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EndpointsFile {
    #[serde(rename = "$schema")]
    _schema: Option<String>,
    #[serde(rename = "openmhs")]
    _openmhs: Option<String>,
    endpoints: Vec<Entry>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    name: Option<String>,
    transport: Transport,
    url: Option<String>,
    #[serde(default)]
    command: Vec<String>,
    cwd: Option<PathBuf>,
    token_file: Option<PathBuf>,
    endpoint_id: Option<EndpointId>,
    #[serde(default)]
    devices: Vec<DeviceId>,
    #[serde(default)]
    tags: Vec<String>,
    notes: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Transport {
    #[default]
    Http,
    Stdio,
}

#[derive(Serialize)]
struct Found {
    #[serde(flatten)]
    entry: Entry,
    /// Always false: whoever answers at an address can claim to be anything.
    trusted: bool,
    /// Null for an entry that is not probed.
    reachable: Option<bool>,
    descriptor: Option<Value>,
    error: Option<Failure>,
}

impl Discover {
    pub async fn run(&self) -> Outcome {
        let written = self.endpoints.iter().map(|text| text.trim());
        let mut entries: Vec<_> = written.filter(|t| !t.is_empty()).map(Entry::of).collect();
        let usual = env::home_dir().map(|home| home.join(".mhs/endpoints.json"));
        if let Some(path) = self.file.clone().or(usual.filter(|path| path.exists())) {
            entries.extend(read_file(&path)?);
        }
        let ca_pem = self.ca_file.as_deref().map(read_text).transpose()?;
        let probes = stream::iter(entries).map(|entry| entry.probe(ca_pem.as_deref()));
        let found: Vec<Found> = probes.buffered(CONCURRENCY).collect().await;
        if self.json {
            output::json(&json!({ "endpoints": found }));
        } else if found.is_empty() {
            output::line(
                "No endpoint is listed. Set MHS_ENDPOINTS, or write ~/.mhs/endpoints.json.",
            );
        } else {
            let header = ["ADDRESS", "NAME", "CLAIMS TO BE", "STATE"];
            output::table(header, found.iter().map(Found::row));
            output::line("");
            output::line("Discovered does not mean trusted: nothing here was authenticated.");
        }
        Ok(Exit::Success)
    }
}

/// The entries of an endpoints file, with its relative paths resolved.
pub fn read_file(path: &Path) -> Result<Vec<Entry>, Mistake> {
    let source = Source::read(path, File::open(path))?;
    let mut entries = source.parse_json::<EndpointsFile>()?.endpoints;
    let folder = path.parent().unwrap_or(path);
    for (index, entry) in entries.iter_mut().enumerate() {
        let url = entry.url.as_deref().unwrap_or_default();
        let lack = match entry.transport {
            Transport::Http if !url.starts_with("http://") && !url.starts_with("https://") => {
                Some("a `url` that starts with http:// or https://")
            }
            Transport::Stdio if entry.command.is_empty() => Some("a `command`"),
            _ => None,
        };
        if let Some(lack) = lack {
            return Err(source.mistake(format!("endpoints[{index}] needs {lack}")));
        }
        for relative in [&mut entry.cwd, &mut entry.token_file]
            .into_iter()
            .flatten()
        {
            *relative = folder.join(&relative);
        }
    }
    Ok(entries)
}

impl Entry {
    /// One item of MHS_ENDPOINTS.
    fn of(text: &str) -> Self {
        match text.strip_prefix("stdio:") {
            Some(command) => Self {
                transport: Transport::Stdio,
                command: command.split_whitespace().map(str::to_owned).collect(),
                ..Self::default()
            },
            None => Self {
                url: Some(text.to_owned()),
                ..Self::default()
            },
        }
    }

    async fn probe(self, ca_pem: Option<&str>) -> Found {
        let url = self
            .url
            .as_ref()
            .filter(|_| self.transport == Transport::Http);
        let answer = match url.map(|url| Client::new([url], None, ca_pem)) {
            Some(Ok(client)) => Some(client.descriptor(PROBE_PATIENCE).await),
            Some(Err(error)) => Some(Err(error)),
            None => None,
        };
        Found {
            entry: self,
            trusted: false,
            reachable: answer.as_ref().map(Result::is_ok),
            descriptor: answer.clone().and_then(Result::ok),
            error: answer.and_then(Result::err).map(Failure::from),
        }
    }
}

impl Found {
    fn row(&self) -> [String; 4] {
        let entry = &self.entry;
        let address = match entry.transport {
            Transport::Http => word(&entry.url),
            Transport::Stdio => format!("stdio:{}", entry.command.join(" ")),
        };
        let state = match (&self.error, self.reachable) {
            (Some(failure), _) => failure.error.message.clone(),
            (None, Some(_)) => "answers".to_owned(),
            (None, None) => "listed, not launched".to_owned(),
        };
        let claim = self.descriptor.as_ref().map(|d| &d["endpoint_id"]);
        [address, word(&entry.name), word(&claim), state]
    }
}
