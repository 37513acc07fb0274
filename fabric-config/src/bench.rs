//! A bench's file, and the site limits that it names.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fabric_envelope::site_limits::SiteLimits;
use fabric_source::suggest;
use schemars::{JsonSchema, Schema, schema_for};
use serde::Deserialize;

use crate::device::{DeviceConfig, DeviceTable};
use crate::file::{ConfigFile, IP_AND_PORT, PATH};
use crate::history::{BenchHistoryTable, HistoryLimits};
use crate::{Discovery, Mistake, Source, VERSION};

pub const MAX_DEVICES: usize = 256;

/// The bench's name is not here: it comes from its join token, and then from its certificate.
#[derive(Clone, Debug)]
pub struct BenchConfig {
    /// The file that it was read from.
    pub path: PathBuf,
    pub data_dir: PathBuf,
    /// The local endpoint, always on loopback.
    pub listen: SocketAddr,
    pub discovery: Discovery,
    pub history: HistoryLimits,
    /// How long a file of history stays open.
    pub history_file_span: Duration,
    pub site_limits: SiteLimits,
    /// The file that `site_limits` came from, for mistakes that only the devices reveal.
    pub site_limits_source: Option<Source>,
    pub devices: Vec<DeviceConfig>,
}

/// The TOML file that `labfabric node` reads.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Bench configuration")]
struct BenchFile {
    /// Absolute, or from the folder of this file.
    #[schemars(pattern(PATH))]
    data_dir: String,
    /// The IP address and port of the local endpoint, which must be on loopback.
    #[schemars(pattern(IP_AND_PORT), extend("default" = BenchConfig::DEFAULT_LISTEN))]
    listen: Option<String>,
    /// A file of site limits. Absolute, or from the folder of this file.
    #[schemars(pattern(PATH))]
    site_limits: Option<String>,
    #[serde(default)]
    discovery: Discovery,
    #[serde(default)]
    history: BenchHistoryTable,
    #[serde(default)]
    #[schemars(length(max = MAX_DEVICES))]
    device: Vec<DeviceTable>,
}

impl BenchConfig {
    pub const DEFAULT_LISTEN: &str = "127.0.0.1:7410";

    /// The JSON Schema of its file, without the `version` key.
    pub fn schema() -> Schema {
        schema_for!(BenchFile)
    }

    pub fn load(path: &Path) -> Result<Self, Mistake> {
        Self::parse(path, Source::read(path, File::open(path))?)
    }

    /// As if `source` were the file at `path`.
    pub fn parse(path: &Path, source: Source) -> Result<Self, Mistake> {
        let file = ConfigFile::new(path, source)?;
        let written: BenchFile = file.source.parse_versioned(VERSION)?;
        let data_dir = file.path(&["data_dir"], &written.data_dir)?;
        let listen = file.listen(&["listen"], written.listen.as_deref(), Self::DEFAULT_LISTEN)?;
        if !listen.ip().is_loopback() {
            let message = format!(
                "a bench's own endpoint is for its own host, and {listen} is off loopback; \
                 write {:?}, and reach the bench through a control member",
                Self::DEFAULT_LISTEN
            );
            return Err(file.source.mistake_at(&["listen"], message));
        }
        file.check_discovery(&written.discovery)?;
        let (history, history_file_span) = written.history.check(&file)?;
        let devices = check_devices(&file, written.device)?;

        let (site_limits, site_limits_source) = match &written.site_limits {
            Some(name) => {
                let source = file.named_file(&["site_limits"], name)?;
                (parse_site_limits(&source)?, Some(source))
            }
            None => Default::default(),
        };
        Ok(Self {
            path: file.folder.join(path.file_name().unwrap_or_default()),
            data_dir,
            listen,
            discovery: written.discovery,
            history,
            history_file_span,
            site_limits,
            site_limits_source,
            devices,
        })
    }
}

/// JSON is the specification's own format, which has no `version` key of ours.
fn parse_site_limits(source: &Source) -> Result<SiteLimits, Mistake> {
    let extension = Path::new(&source.name).extension();
    if extension.is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        source.parse_json()
    } else {
        source.parse_versioned(VERSION)
    }
}

fn check_devices(
    file: &ConfigFile,
    written: Vec<DeviceTable>,
) -> Result<Vec<DeviceConfig>, Mistake> {
    if written.len() > MAX_DEVICES {
        let message = format!("a bench has at most {MAX_DEVICES} devices; add another bench");
        return Err(file.source.mistake_at(&["device"], message));
    }
    let mut devices: Vec<DeviceConfig> = Vec::new();
    let mut document: toml::Table = file.source.parse()?;
    let tables = document
        .remove("device")
        .and_then(|it| it.try_into::<Vec<toml::Table>>().ok());
    let entries = written.into_iter().zip(tables.unwrap_or_default());
    for (index, (device, table)) in entries.enumerate() {
        let device = device.check(file, index, table.to_string())?;
        if let Some(earlier) = devices.iter().find(|earlier| earlier.name == device.name) {
            return Err(device.clash(earlier, "has this name already; rename one of them"));
        }
        devices.push(device);
    }
    check_neighbours(&devices)?;
    Ok(devices)
}

/// A misspelt neighbour would be covered by no lease.
fn check_neighbours(devices: &[DeviceConfig]) -> Result<(), Mistake> {
    let names = || devices.iter().map(|device| device.name.as_str());
    for device in devices {
        if let Some(stray) = (device.affects.iter()).find(|it| !names().any(|name| **it == name)) {
            let advice = suggest(stray.as_str(), names());
            let message = format!("it `affects` `{stray}`, which this bench lacks; {advice}");
            return Err(device.mistake(message));
        }
    }
    Ok(())
}
