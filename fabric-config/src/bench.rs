//! A bench's file, and the site limits that it names.

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fabric_schemas::manifest::{Calibration, LinkLoss, Mode};
use fabric_schemas::site_limits::SiteLimits;
use fabric_schemas::source::suggest;
use fabric_schemas::{DeviceId, Name};
use serde::Deserialize;

use crate::file::ConfigFile;
use crate::{Discovery, Mistake, Source, VERSION};

pub const MAX_DEVICES: usize = 256;
const MAX_WATCHDOG_MS: u64 = 86_400_000;

/// The bench's name is not here: it comes from its join token, and then from its certificate.
#[derive(Clone, Debug)]
pub struct BenchConfig {
    pub data_dir: PathBuf,
    /// The local endpoint, always on loopback.
    pub listen: SocketAddr,
    pub discovery: Discovery,
    pub site_limits: SiteLimits,
    /// The file that `site_limits` came from, for mistakes that only the devices reveal.
    pub site_limits_source: Option<Source>,
    pub devices: Vec<DeviceConfig>,
}

#[derive(Clone, Debug)]
pub struct DeviceConfig {
    pub name: Name,
    pub driver: DriverConfig,
    /// Unless the file says otherwise, false for whatever can reach physical equipment.
    pub armed: bool,
    pub link_loss: Option<LinkLoss>,
    pub watchdog_ms: Option<u64>,
    pub shares: Vec<Name>,
    pub affects: Vec<Name>,
    pub calibration: Option<Calibration>,
    source: Arc<Source>,
    index: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DriverConfig {
    Virtual {
        kind: String,
    },
    Profile {
        /// A bundled profile's name, or a path from `base`.
        profile: String,
        base: PathBuf,
        address: String,
        mode: Mode,
    },
    Replay {
        evidence: PathBuf,
        device: DeviceId,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    data_dir: String,
    listen: Option<String>,
    site_limits: Option<String>,
    #[serde(default)]
    discovery: Discovery,
    #[serde(default)]
    device: Vec<WrittenDevice>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, `[[device]]`")]
struct WrittenDevice {
    name: Name,
    r#virtual: Option<String>,
    profile: Option<String>,
    replay: Option<WrittenReplay>,
    address: Option<String>,
    mode: Option<Mode>,
    armed: Option<bool>,
    link_loss: Option<LinkLoss>,
    watchdog_ms: Option<u64>,
    #[serde(default)]
    shares: Vec<Name>,
    #[serde(default)]
    affects: Vec<Name>,
    calibration: Option<Calibration>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `evidence` and `device`"
)]
struct WrittenReplay {
    evidence: String,
    device: DeviceId,
}

impl BenchConfig {
    pub const DEFAULT_LISTEN: &str = "127.0.0.1:7410";

    pub fn load(path: &Path) -> Result<Self, Mistake> {
        let file = ConfigFile::open(path)?;
        let written: Written = file.source.parse_versioned(VERSION)?;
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
        let devices = check_devices(&file, written.device)?;

        let (site_limits, site_limits_source) = match &written.site_limits {
            Some(name) => {
                let source = file.named_file(&["site_limits"], name)?;
                (parse_site_limits(&source)?, Some(source))
            }
            None => Default::default(),
        };
        Ok(Self {
            data_dir,
            listen,
            discovery: written.discovery,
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
    written: Vec<WrittenDevice>,
) -> Result<Vec<DeviceConfig>, Mistake> {
    if written.len() > MAX_DEVICES {
        let message = format!("a bench has at most {MAX_DEVICES} devices; add another bench");
        return Err(file.source.mistake_at(&["device"], message));
    }
    let mut devices: Vec<DeviceConfig> = Vec::new();
    for (index, device) in written.into_iter().enumerate() {
        let device = device.check(file, index)?;
        for earlier in &devices {
            let port = device.serial_port();
            let clash = if earlier.name == device.name {
                "has this name already; rename one of them"
            } else if port.is_some() && earlier.serial_port() == port {
                "uses this serial port already; give each its own"
            } else {
                continue;
            };
            let line = earlier.mistake("").line.unwrap_or_default();
            return Err(device.mistake(format!("the device on line {line} {clash}")));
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

impl DeviceConfig {
    /// A mistake that points at this device's table, and names the device.
    pub fn mistake(&self, message: impl fmt::Display) -> Mistake {
        let message = format!("device `{}`: {message}", self.name);
        self.source
            .mistake_at(&["device", &self.index.to_string()], message)
    }

    pub fn serial_port(&self) -> Option<&str> {
        match &self.driver {
            DriverConfig::Profile { address, .. } => address.strip_prefix("serial://"),
            _ => None,
        }
    }
}

impl WrittenDevice {
    fn check(self, file: &ConfigFile, index: usize) -> Result<DeviceConfig, Mistake> {
        let table = index.to_string();
        let at = |key: &str, message: &str| {
            let message = format!("device `{}`: {message}", self.name);
            file.source.mistake_at(&["device", &table, key], message)
        };
        let (driver, mode) = match (self.r#virtual, self.profile, self.replay) {
            (Some(kind), None, None) => (DriverConfig::Virtual { kind }, Mode::Simulated),
            (None, None, Some(WrittenReplay { evidence, device })) => {
                let evidence = file.path(&["device", &table, "replay", "evidence"], &evidence)?;
                (DriverConfig::Replay { evidence, device }, Mode::Replay)
            }
            (None, Some(profile), None) => {
                let address = self.address.clone().ok_or_else(|| {
                    let fix = "add `address = \"tcp://HOST:PORT\"` or `\"serial:///dev/PORT\"`";
                    at("address", &format!("where is the instrument? {fix}"))
                })?;
                let mode = self
                    .mode
                    .filter(|mode| *mode != Mode::Replay)
                    .ok_or_else(|| {
                        let fix = "write `mode = \"hardware\"`, `\"simulated\"` or `\"hybrid\"`";
                        at("mode", &format!("is the instrument real? {fix}"))
                    })?;
                let base = file.folder.clone();
                let driver = DriverConfig::Profile {
                    profile,
                    base,
                    address,
                    mode,
                };
                (driver, mode)
            }
            _ => {
                return Err(at(
                    "",
                    "give it exactly one of `profile`, `virtual` and `replay`",
                ));
            }
        };
        if self.mode.is_some_and(|stated| stated != mode) {
            let message = format!("its mode is always `{mode}`; remove this key");
            return Err(at("mode", &message));
        }
        if self.address.is_some() && !matches!(driver, DriverConfig::Profile { .. }) {
            let message = "only a device with a `profile` has an address; remove this key";
            return Err(at("address", message));
        }
        if self
            .watchdog_ms
            .is_some_and(|ms| !(1..=MAX_WATCHDOG_MS).contains(&ms))
        {
            let message =
                format!("write 1 to {MAX_WATCHDOG_MS}, or remove the key for no watchdog");
            return Err(at("watchdog_ms", &message));
        }
        Ok(DeviceConfig {
            name: self.name,
            driver,
            armed: self.armed.unwrap_or(!mode.is_physical()),
            link_loss: self.link_loss,
            watchdog_ms: self.watchdog_ms,
            shares: self.shares,
            affects: self.affects,
            calibration: self.calibration,
            source: file.source.clone(),
            index,
        })
    }
}
