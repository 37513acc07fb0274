//! One `[[device]]` of a bench's file.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use fabric_schemas::manifest::{Calibration, LinkLoss, Mode, WhenAbandoned};
use fabric_schemas::{DeviceId, Name};
use serde::Deserialize;

use crate::file::ConfigFile;
use crate::{Mistake, Source};

const MAX_WATCHDOG_MS: u64 = 86_400_000;

#[derive(Clone, Debug)]
pub struct DeviceConfig {
    pub name: Name,
    pub driver: DriverConfig,
    /// Unless the file says otherwise, false for whatever can reach physical equipment.
    pub armed: bool,
    pub link_loss: Option<LinkLoss>,
    pub when_abandoned: Option<WhenAbandoned>,
    pub watchdog_ms: Option<u64>,
    pub shares: Vec<Name>,
    pub affects: Vec<Name>,
    pub calibration: Option<Calibration>,
    /// Its table as TOML, without comments and with its keys in order.
    pub entry: String,
    source: Arc<Source>,
    index: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DriverConfig {
    Virtual {
        kind: String,
    },
    Profile {
        /// A bundled profile's name, or a path from the reach's `base`.
        profile: String,
        signed_by: Option<String>,
        reach: Reach,
    },
    Bridge {
        manifest: PathBuf,
        command: Vec<String>,
        reach: Reach,
    },
    Replay {
        evidence: PathBuf,
        device: DeviceId,
    },
}

/// How the bench gets to something outside itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Reach {
    /// The folder of the bench's file.
    pub base: PathBuf,
    pub address: Option<String>,
    pub credentials: Credentials,
    pub mode: Mode,
}

/// No secret stands in the file itself, which goes into the record.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    pub user: Option<String>,
    pub secret_file: Option<PathBuf>,
    pub secret_env: Option<String>,
    pub ca_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, `[[device]]`")]
pub(crate) struct WrittenDevice {
    name: Name,
    r#virtual: Option<String>,
    profile: Option<String>,
    replay: Option<WrittenReplay>,
    bridge: Option<WrittenBridge>,
    address: Option<String>,
    credentials: Option<Credentials>,
    signed_by: Option<String>,
    mode: Option<Mode>,
    armed: Option<bool>,
    link_loss: Option<LinkLoss>,
    when_abandoned: Option<WhenAbandoned>,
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `manifest`")]
struct WrittenBridge {
    manifest: String,
    #[serde(default)]
    command: Vec<String>,
}

impl DeviceConfig {
    /// The variable of the bench's environment that holds its secret.
    pub fn secret_env(&self) -> Option<String> {
        match &self.driver {
            DriverConfig::Profile { reach, .. } | DriverConfig::Bridge { reach, .. } => {
                reach.credentials.secret_env.clone()
            }
            _ => None,
        }
    }

    /// A mistake that points at this device's table, and names the device.
    pub fn mistake(&self, message: impl fmt::Display) -> Mistake {
        let message = format!("device `{}`: {message}", self.name);
        self.source
            .mistake_at(&["device", &self.index.to_string()], message)
    }

    /// `what` is said of the `earlier` device.
    pub fn clash(&self, earlier: &Self, what: &str) -> Mistake {
        let line = earlier.mistake("").line.unwrap_or_default();
        self.mistake(format!("the device on line {line} {what}"))
    }

    pub fn serial_port(&self) -> Option<&str> {
        match &self.driver {
            DriverConfig::Profile { reach, .. } => {
                reach.address.as_ref()?.strip_prefix("serial://")
            }
            _ => None,
        }
    }
}

/// The table of one device.
struct Table<'a> {
    file: &'a ConfigFile,
    index: String,
    name: Name,
}

impl Table<'_> {
    fn mistake(&self, key: &str, message: &str) -> Mistake {
        let message = format!("device `{}`: {message}", self.name);
        (self.file.source).mistake_at(&["device", &self.index, key], message)
    }

    fn path(&self, table: &str, key: &str, written: &str) -> Result<PathBuf, Mistake> {
        self.file
            .path(&["device", &self.index, table, key], written)
    }
}

impl WrittenDevice {
    pub(crate) fn check(
        self,
        file: &ConfigFile,
        index: usize,
        entry: String,
    ) -> Result<DeviceConfig, Mistake> {
        let table = Table {
            file,
            index: index.to_string(),
            name: self.name.clone(),
        };
        let driver = self.driver(&table)?;
        let (mode, is_outside) = match &driver {
            DriverConfig::Virtual { .. } => (Mode::Simulated, false),
            DriverConfig::Replay { .. } => (Mode::Replay, false),
            DriverConfig::Profile { reach, .. } | DriverConfig::Bridge { reach, .. } => {
                (reach.mode, true)
            }
        };
        if self.mode.is_some_and(|stated| stated != mode) {
            let message = format!("its mode is always `{mode}`; remove this key");
            return Err(table.mistake("mode", &message));
        }
        for (key, is_stray) in [
            ("address", self.address.is_some() && !is_outside),
            ("credentials", self.credentials.is_some() && !is_outside),
            (
                "signed_by",
                self.signed_by.is_some() && self.profile.is_none(),
            ),
        ] {
            if is_stray {
                let message = format!("only a device with a `profile` has this; remove `{key}`");
                return Err(table.mistake(key, &message));
            }
        }
        if (self.watchdog_ms).is_some_and(|ms| !(1..=MAX_WATCHDOG_MS).contains(&ms)) {
            let message =
                format!("write 1 to {MAX_WATCHDOG_MS}, or remove the key for no watchdog");
            return Err(table.mistake("watchdog_ms", &message));
        }
        Ok(DeviceConfig {
            name: self.name,
            driver,
            armed: self.armed.unwrap_or(!mode.is_physical()),
            link_loss: self.link_loss,
            when_abandoned: self.when_abandoned,
            watchdog_ms: self.watchdog_ms,
            shares: self.shares,
            affects: self.affects,
            calibration: self.calibration,
            entry,
            source: file.source.clone(),
            index,
        })
    }

    fn driver(&self, table: &Table) -> Result<DriverConfig, Mistake> {
        Ok(
            match (&self.r#virtual, &self.profile, &self.bridge, &self.replay) {
                (Some(kind), None, None, None) => DriverConfig::Virtual { kind: kind.clone() },
                (None, Some(profile), None, None) => DriverConfig::Profile {
                    profile: profile.clone(),
                    signed_by: self.signed_by.clone(),
                    reach: self.reach(table)?,
                },
                (None, None, Some(bridge), None) => DriverConfig::Bridge {
                    manifest: table.path("bridge", "manifest", &bridge.manifest)?,
                    command: bridge.command.clone(),
                    reach: self.reach(table)?,
                },
                (None, None, None, Some(replay)) => DriverConfig::Replay {
                    evidence: table.path("replay", "evidence", &replay.evidence)?,
                    device: replay.device.clone(),
                },
                _ => {
                    let message =
                        "give it exactly one of `profile`, `bridge`, `virtual` and `replay`";
                    return Err(table.mistake("", message));
                }
            },
        )
    }

    fn reach(&self, table: &Table) -> Result<Reach, Mistake> {
        if self.profile.is_some() && self.address.is_none() && self.signed_by.is_none() {
            let fix = "add `address = \"tcp://HOST:PORT\"` or `\"serial:///dev/PORT\"`; \
                       or for an adapter, the `signed_by` that `labfabric adapter sign` prints";
            return Err(table.mistake("address", &format!("where is the instrument? {fix}")));
        }
        let mode = self
            .mode
            .filter(|mode| *mode != Mode::Replay)
            .ok_or_else(|| {
                let fix = "write `mode = \"hardware\"`, `\"simulated\"` or `\"hybrid\"`";
                table.mistake("mode", &format!("is the instrument real? {fix}"))
            })?;
        let mut credentials = self.credentials.clone().unwrap_or_default();
        if credentials.secret_file.is_some() && credentials.secret_env.is_some() {
            return Err(table.mistake(
                "credentials",
                "write `secret_file` or `secret_env`, not both",
            ));
        }
        for (key, path) in [
            ("secret_file", &mut credentials.secret_file),
            ("ca_file", &mut credentials.ca_file),
        ] {
            let found = path
                .take()
                .map(|it| table.path("credentials", key, &it.to_string_lossy()));
            *path = found.transpose()?;
        }
        Ok(Reach {
            base: table.file.folder.clone(),
            address: self.address.clone(),
            credentials,
            mode,
        })
    }
}
