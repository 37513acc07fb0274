//! One `[[device]]` of a bench's file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use fabric_schemas::manifest::{Calibration, LinkLoss, Mode, WhenAbandoned, check_sample_ms};
use fabric_schemas::{DeviceId, Name};
use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde_json::json;

use crate::file::{ConfigFile, PATH};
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
    pub sample_ms: Option<u64>,
    /// By `FIELD` or `RESOURCE.FIELD`.
    pub sample: BTreeMap<String, FieldSampling>,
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
        is_confined: bool,
        reach: DeviceConnection,
    },
    Bridge {
        manifest: PathBuf,
        command: Vec<String>,
        reach: DeviceConnection,
    },
    Replay {
        evidence: PathBuf,
        device: DeviceId,
    },
}

/// A field's period in milliseconds; `false` to exempt it; or `true` to sample it with the others.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a period in milliseconds, `true` or `false`")]
pub enum FieldSampling {
    Allowed(bool),
    PeriodMs(u64),
}

/// How the bench gets to something outside itself.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceConnection {
    /// The folder of the bench's file.
    pub base: PathBuf,
    pub address: Option<String>,
    pub credentials: Credentials,
    pub mode: Mode,
}

/// Where the instrument's password or token is kept. The bench's file goes into the record, so
/// it holds no secret itself. Each path is absolute, or from the folder of that file.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    pub user: Option<String>,
    #[schemars(pattern(PATH))]
    pub secret_file: Option<PathBuf>,
    pub secret_env: Option<String>,
    #[schemars(pattern(PATH))]
    pub ca_file: Option<PathBuf>,
}

/// One device. It has exactly one of `profile`, `bridge`, `virtual` and `replay`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, `[[device]]`")]
#[schemars(transform = require_one_driver)]
pub(crate) struct DeviceTable {
    /// The last part of its id, `mhs://<facility>/<bench>/<name>`.
    name: Name,
    /// A kind of simulated device that runs in the bench.
    r#virtual: Option<String>,
    /// A bundled profile's name, or a file.
    profile: Option<String>,
    replay: Option<ReplayTable>,
    bridge: Option<BridgeTable>,
    #[schemars(pattern(r"^[a-z0-9+.-]+://|::"))]
    address: Option<String>,
    credentials: Option<Credentials>,
    /// The public key that must have signed its adapter.
    signed_by: Option<String>,
    /// False lets its adapter run with all of the bench's rights.
    confined: Option<bool>,
    mode: Option<Mode>,
    /// If absent, false for whatever can reach physical equipment.
    armed: Option<bool>,
    link_loss: Option<LinkLoss>,
    when_abandoned: Option<WhenAbandoned>,
    #[schemars(range(min = 1, max = MAX_WATCHDOG_MS))]
    watchdog_ms: Option<u64>,
    /// How often its fields are read for the history, in place of its profile's. 0 for never.
    sample_ms: Option<u64>,
    /// The same for single fields, each named `FIELD` or `"RESOURCE.FIELD"`.
    #[serde(default)]
    sample: BTreeMap<String, FieldSampling>,
    /// Resources that it has in common with other devices.
    #[serde(default)]
    shares: Vec<Name>,
    /// Devices of this bench that it disturbs.
    #[serde(default)]
    affects: Vec<Name>,
    calibration: Option<Calibration>,
}

/// Plays a device back from exported evidence.
#[derive(Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `evidence` and `device`"
)]
struct ReplayTable {
    /// Absolute, or from the folder of this file.
    #[schemars(pattern(PATH))]
    evidence: String,
    device: DeviceId,
}

/// A device of another OpenMHS endpoint, which is at `address` or is started by `command`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `manifest`")]
struct BridgeTable {
    /// Absolute, or from the folder of this file.
    #[schemars(pattern(PATH))]
    manifest: String,
    #[serde(default)]
    command: Vec<String>,
}

/// States in the schema which keys go together. [`DeviceTable::check`] enforces it.
fn require_one_driver(schema: &mut Schema) {
    let outside = json!({"mode": {"enum": ["hardware", "simulated", "hybrid"]}});
    let drivers = json!([
        {"required": ["profile", "mode"], "properties": outside},
        {"required": ["bridge", "mode"], "properties": outside},
        {"required": ["virtual"], "properties": {"mode": {"const": "simulated"}}},
        {"required": ["replay"], "properties": {"mode": {"const": "replay"}}},
    ]);
    let companions = json!({
        "address": {"anyOf": [{"required": ["profile"]}, {"required": ["bridge"]}]},
        "profile": {
            "required": ["mode"],
            "anyOf": [{"required": ["address"]}, {"required": ["signed_by"]}],
        },
        "bridge": {"required": ["mode"]},
        "signed_by": {"required": ["profile"]},
        "confined": {"required": ["signed_by"]},
    });
    schema.insert("oneOf".to_owned(), drivers);
    schema.insert("dependentSchemas".to_owned(), companions);
}

impl DeviceConfig {
    /// None for a device that lives in the bench's process.
    pub fn connection(&self) -> Option<&DeviceConnection> {
        match &self.driver {
            DriverConfig::Profile { reach, .. } | DriverConfig::Bridge { reach, .. } => Some(reach),
            _ => None,
        }
    }

    /// The variable of the bench's environment that holds its secret.
    pub fn secret_env(&self) -> Option<String> {
        self.connection()?.credentials.secret_env.clone()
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
                let port = reach.address.as_ref()?.strip_prefix("serial://")?;
                // What follows a `?` chooses one of several instruments on the port.
                port.split('?').next()
            }
            _ => None,
        }
    }
}

/// Where one device's table stands in the file, so that a mistake can point there.
struct DeviceLocation<'a> {
    file: &'a ConfigFile,
    index: String,
    name: Name,
}

impl DeviceLocation<'_> {
    fn mistake(&self, key: &str, message: &str) -> Mistake {
        let message = format!("device `{}`: {message}", self.name);
        (self.file.source).mistake_at(&["device", &self.index, key], message)
    }

    fn path(&self, table: &str, key: &str, written: &str) -> Result<PathBuf, Mistake> {
        self.file
            .path(&["device", &self.index, table, key], written)
    }
}

impl DeviceTable {
    pub(crate) fn check(
        self,
        file: &ConfigFile,
        index: usize,
        entry: String,
    ) -> Result<DeviceConfig, Mistake> {
        let location = DeviceLocation {
            file,
            index: index.to_string(),
            name: self.name.clone(),
        };
        let driver = self.driver(&location)?;
        let (mode, is_outside) = match &driver {
            DriverConfig::Virtual { .. } => (Mode::Simulated, false),
            DriverConfig::Replay { .. } => (Mode::Replay, false),
            DriverConfig::Profile { reach, .. } | DriverConfig::Bridge { reach, .. } => {
                (reach.mode, true)
            }
        };
        if self.mode.is_some_and(|stated| stated != mode) {
            let message = format!("its mode is always `{mode}`; remove this key");
            return Err(location.mistake("mode", &message));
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
                return Err(location.mistake(key, &message));
            }
        }
        if self.confined.is_some() && self.signed_by.is_none() {
            let message = "only an adapter, with its `signed_by`, has this; remove `confined`";
            return Err(location.mistake("confined", message));
        }
        if (self.watchdog_ms).is_some_and(|ms| !(1..=MAX_WATCHDOG_MS).contains(&ms)) {
            let message =
                format!("write 1 to {MAX_WATCHDOG_MS}, or remove the key for no watchdog");
            return Err(location.mistake("watchdog_ms", &message));
        }
        if let Some(ms) = self.sample_ms {
            check_sample_ms(ms).map_err(|why| location.mistake("sample_ms", &why))?;
        }
        for (field, sampling) in &self.sample {
            if let FieldSampling::PeriodMs(ms) = sampling {
                let mistake = |why| location.mistake("sample", &format!("`{field}`: {why}"));
                check_sample_ms(*ms).map_err(mistake)?;
            }
        }
        Ok(DeviceConfig {
            name: self.name,
            driver,
            armed: self.armed.unwrap_or(!mode.is_physical()),
            link_loss: self.link_loss,
            when_abandoned: self.when_abandoned,
            watchdog_ms: self.watchdog_ms,
            sample_ms: self.sample_ms,
            sample: self.sample,
            shares: self.shares,
            affects: self.affects,
            calibration: self.calibration,
            entry,
            source: file.source.clone(),
            index,
        })
    }

    fn driver(&self, location: &DeviceLocation) -> Result<DriverConfig, Mistake> {
        Ok(
            match (&self.r#virtual, &self.profile, &self.bridge, &self.replay) {
                (Some(kind), None, None, None) => DriverConfig::Virtual { kind: kind.clone() },
                (None, Some(profile), None, None) => DriverConfig::Profile {
                    profile: profile.clone(),
                    signed_by: self.signed_by.clone(),
                    is_confined: self.confined.unwrap_or(true),
                    reach: self.reach(location)?,
                },
                (None, None, Some(bridge), None) => DriverConfig::Bridge {
                    manifest: location.path("bridge", "manifest", &bridge.manifest)?,
                    command: bridge.command.clone(),
                    reach: self.reach(location)?,
                },
                (None, None, None, Some(replay)) => DriverConfig::Replay {
                    evidence: location.path("replay", "evidence", &replay.evidence)?,
                    device: replay.device.clone(),
                },
                _ => {
                    let message =
                        "give it exactly one of `profile`, `bridge`, `virtual` and `replay`";
                    return Err(location.mistake("", message));
                }
            },
        )
    }

    fn reach(&self, location: &DeviceLocation) -> Result<DeviceConnection, Mistake> {
        if self.profile.is_some() && self.address.is_none() && self.signed_by.is_none() {
            let fix = "add `address = \"tcp://HOST:PORT\"` or `\"serial:///dev/PORT\"`; \
                       or for an adapter, the `signed_by` that `labfabric adapter sign` prints";
            return Err(location.mistake("address", &format!("where is the instrument? {fix}")));
        }
        let mode = self
            .mode
            .filter(|mode| *mode != Mode::Replay)
            .ok_or_else(|| {
                let fix = "write `mode = \"hardware\"`, `\"simulated\"` or `\"hybrid\"`";
                location.mistake("mode", &format!("is the instrument real? {fix}"))
            })?;
        let mut credentials = self.credentials.clone().unwrap_or_default();
        if credentials.secret_file.is_some() && credentials.secret_env.is_some() {
            return Err(location.mistake(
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
                .map(|it| location.path("credentials", key, &it.to_string_lossy()));
            *path = found.transpose()?;
        }
        Ok(DeviceConnection {
            base: location.file.folder.clone(),
            address: self.address.clone(),
            credentials,
            mode,
        })
    }
}
