//! Profiles: TOML files that describe an instrument well enough to drive it.

mod arrays;
mod check;
mod describe;
mod driver;
mod file;
mod outputs;
mod run;
mod state;
mod stop;
#[cfg(test)]
mod tests;
mod world;

use std::path::Path;
use std::sync::Arc;

use fabric_schemas::manifest::{Description, Mode};
use fabric_schemas::{Code, Digest, MhsError, Name};
use fabric_source::{Mistake, Source};

use self::driver::ProfileDriver;
use self::file::File;
use crate::adapter::{self, signature};
use crate::cable::Cable;
use crate::origin::Origin;
use crate::text::SHARED_PORT_WAIT_MS;
use crate::wire::{Line, TransportNeeds};
use crate::{Address, Driver, Permissions, Place, Site, Station};

// `BUNDLED_NAMES` and `BUNDLED_TEXTS`, from the files in `profiles/`.
include!(concat!(env!("OUT_DIR"), "/bundled.rs"));

/// A commented profile to start from, for each kind of instrument.
pub const STARTERS: [(&str, &str); 10] = [
    ("scpi", include_str!("../starters/scpi.toml")),
    ("line", include_str!("../starters/line.toml")),
    ("modbus", include_str!("../starters/modbus.toml")),
    ("mqtt", include_str!("../starters/mqtt.toml")),
    ("http", include_str!("../starters/http.toml")),
    ("opcua", include_str!("../starters/opcua.toml")),
    ("sila", include_str!("../starters/sila.toml")),
    ("epics", include_str!("../starters/epics.toml")),
    ("tango", include_str!("../starters/tango.toml")),
    ("adapter", include_str!("../starters/adapter.toml")),
];

/// A profile that has passed every check.
#[derive(Clone, Debug)]
pub struct Profile {
    file: Arc<File>,
    origin: Origin,
}

impl Profile {
    /// The `version` that a profile's file states.
    pub const VERSION: u32 = file::VERSION;

    /// The JSON Schema of a profile's file, without the `version` key.
    pub fn schema() -> schemars::Schema {
        schemars::schema_for!(File)
    }

    pub const BUNDLED: [&str; BUNDLED_NAMES.len()] = BUNDLED_NAMES;

    /// Loads a bundled profile by its name, or else a file. `base` resolves a relative path.
    pub fn load(name_or_path: &str, base: &Path) -> Result<Self, Mistake> {
        if let Some(index) = Self::BUNDLED.iter().position(|name| *name == name_or_path) {
            return Self::parse(&Source::new(name_or_path, BUNDLED_TEXTS[index]));
        }
        let path = base.join(name_or_path);
        if !path.is_file() {
            let bundled = Self::BUNDLED.join(", ");
            let message = format!("no such profile; name a file, or one of: {bundled}");
            return Err(Mistake::new(path.display(), message));
        }
        let mut profile = Self::parse(&Source::read(&path, std::fs::File::open(&path))?)?;
        profile.origin.path = std::path::absolute(path).ok();
        Ok(profile)
    }

    pub fn parse(source: &Source) -> Result<Self, Mistake> {
        source.refuse_marks()?;
        let read = source.salvage_versioned::<File>(file::VERSION)?;
        let mut file = read.value;
        file.complete();
        let checked = check::check(&file, source, &read.left_out);
        Mistake::gather(read.mistakes.into_iter().chain(checked.err()))?;
        Ok(Self {
            file: Arc::new(file),
            origin: Origin {
                text: source.text.as_str().into(),
                path: None,
            },
        })
    }

    pub fn name(&self) -> &Name {
        &self.file.name
    }

    pub fn text(&self) -> &str {
        &self.origin.text
    }

    /// Of what it says and of its adapter's signed code, whatever its comments and layout.
    pub fn meaning(&self) -> Digest {
        let parsed = self.text().parse::<toml::Table>();
        let code = (self.file.adapter.as_ref()).map(|_| signature::claimed_files(&self.origin));
        Digest::of_bytes(format!("{parsed:?} {code:?}").as_bytes())
    }

    /// What a conformance report is about: its text, and its adapter's signed code.
    pub fn digest(&self) -> Digest {
        let code =
            (self.file.adapter.as_ref()).and_then(|_| signature::claimed_files(&self.origin));
        Digest::of_json(&(self.text(), code))
    }

    /// Who its adapter's signature says that it is by. None if it has no adapter.
    pub fn claimed_signer(&self) -> Option<Result<String, String>> {
        (self.file.adapter.as_ref()).map(|_| signature::claimed_signer(&self.origin))
    }

    /// A cable to its instrument. `folder` gets the name of a serial one.
    pub async fn cable(&self, to: &Address, folder: &Path) -> std::io::Result<Cable> {
        Cable::lay(to, self.file.serial, folder).await
    }

    /// The key of its protocol's table.
    pub fn protocol(&self) -> &'static str {
        self.file.protocol().name()
    }

    /// What a transcript must say of how its requests travel. None if they are plain bytes.
    pub fn framing(&self, address: Option<&Address>) -> Option<&'static str> {
        match (&self.file.text, self.file.modbus.as_ref().zip(address)) {
            (Some(_), _) => None,
            (_, Some((modbus, address))) => (!modbus.is_rtu(address)).then_some("modbus-tcp"),
            _ => Some(self.protocol()),
        }
    }

    /// What its adapter says that it needs, if it has one.
    pub fn permissions(&self) -> Option<&Permissions> {
        self.file
            .adapter
            .as_ref()
            .map(|adapter| &adapter.permissions)
    }

    /// Those of the site's secrets that its adapter asks for, and does not get.
    pub fn withheld(&self, site: &Site) -> Vec<String> {
        let settings = self.file.adapter.as_ref();
        settings.map_or_else(Vec::new, |it| adapter::withheld(it, &self.origin, site))
    }

    /// The key whose signature holds for its adapter as that is now.
    pub fn signer(&self) -> Option<String> {
        let key = self.claimed_signer()?.ok()?;
        signature::verify(&self.origin, self.file.adapter.as_ref()?, &key).ok()?;
        Some(key)
    }

    /// Signs an adapter's manifest and files, and returns the public key.
    pub fn sign(&self, key: &ed25519_dalek::SigningKey) -> Result<String, String> {
        let adapter = self.file.adapter.as_ref();
        signature::sign(&self.origin, adapter.ok_or("it has no `[adapter]`")?, key)
    }

    /// The text of its adapter's signature, which names the digests of its files.
    pub fn signature(&self) -> Option<String> {
        self.file.adapter.as_ref()?;
        let path = signature::path_of(&self.origin).ok()?;
        Some(Source::read(&path, std::fs::File::open(&path)).ok()?.text)
    }

    /// Which of the text instruments on its port it is, if it can share the port.
    fn station(&self, address: &Address) -> Option<Station> {
        let by_default = || self.file.text.as_ref()?.address.clone().map(Station::Unit);
        address.station().cloned().or_else(by_default)
    }

    /// Why it cannot be on the same port as `other`, if it cannot.
    pub fn clash(
        &self,
        address: &Address,
        other: &Self,
        other_address: &Address,
    ) -> Option<&'static str> {
        let is_serial = matches!(address.port(), Address::Serial(_));
        let has_other_settings = is_serial && self.file.serial != other.file.serial;
        let other_settings =
            "is on this bus with other `[serial]` settings; give all units the same";
        match (self.station(address), other.station(other_address)) {
            (None, None) => {}
            (ours, theirs) if ours == theirs => {
                return Some(
                    "is the same instrument on this port; give each its own `?address=` or `?gpib=`",
                );
            }
            (Some(Station::Gpib(_)), Some(Station::Gpib(_))) => return None,
            (Some(Station::Unit(_)), Some(Station::Unit(_))) => {
                return has_other_settings.then_some(other_settings);
            }
            _ => {
                return Some(
                    "uses this port in another way; all on it need `?address=`, or all `?gpib=`",
                );
            }
        }
        let units = (self.file.modbus.as_ref()).zip(other.file.modbus.as_ref());
        match units {
            Some((ours, theirs)) if is_serial && ours.unit == theirs.unit => {
                Some("is the same Modbus `unit` on this bus; give each its own")
            }
            Some(_) if has_other_settings => Some(other_settings),
            None if is_serial => {
                Some("uses this serial port already; only units with addresses can share one")
            }
            _ => None,
        }
    }

    /// Where its instrument is. An adapter with no address knows the way itself.
    pub fn place(&self, address: Option<&Address>) -> Option<Place> {
        let Some(address) = address else {
            let file = self.origin.file().ok()?;
            let file = file.canonicalize().unwrap_or(file.into());
            return Some(Place::new(file.display(), []));
        };
        let parts = match (&self.file.text, &self.file.modbus) {
            (Some(_), _) => Vec::from_iter(self.station(address).map(|it| it.to_string())),
            (_, Some(modbus)) => vec![format!("unit {}", modbus.unit)],
            _ => self.file.targets(),
        };
        Some(Place::new(address.port(), parts))
    }

    /// The mode in which it drives the real instrument. A world has none, and is `simulated`.
    pub fn physical_mode(&self) -> Mode {
        self.file.physical_mode()
    }

    pub fn description(&self, mode: Mode) -> Result<Description, MhsError> {
        let physical = self.physical_mode();
        if mode != physical && mode != Mode::Simulated {
            let (name, models) = (self.name(), physical == Mode::Hybrid);
            let count = if models { "a" } else { "no" };
            let message = match physical {
                Mode::Simulated => format!(
                    "the profile {name} is of a simulator, so its mode is simulated, not {mode}"
                ),
                _ => format!(
                    "the profile {name} has {count} resource with `authority = \"model\"`, \
                     so its mode is {physical} or simulated, not {mode}"
                ),
            };
            let remedy = "Change the device's mode in the bench's file.";
            return Err(MhsError::new(Code::ManifestInvalid, message).remedy(remedy));
        }
        Ok(describe::describe(&self.file, mode))
    }

    /// A driver that connects when it is first used.
    pub fn driver(&self, site: impl Into<Site>, mode: Mode) -> Result<Arc<dyn Driver>, MhsError> {
        let (mut description, protocol) = (self.description(mode)?, self.file.protocol());
        let mut site: Site = site.into();
        // Only the address says that a stop may have to wait for others behind a GPIB adapter.
        let station = site.address.as_ref().and_then(Address::station);
        if matches!(station, Some(Station::Gpib(_))) {
            description.safety.estop.latency_ms += u64::from(SHARED_PORT_WAIT_MS);
        }
        site.tap = site.tap.hiding(site.credentials.clone());
        let needs = TransportNeeds {
            serial: self.file.serial,
            queries: self.file.queries(),
            has_safe_values: self.file.safe_readings().next().is_some(),
            origin: &self.origin,
        };
        let transport = protocol.transport(&site, &needs);
        let transport = transport.map_err(|why| MhsError::new(Code::ManifestInvalid, why))?;
        let line = Line::new(transport, site, protocol.identity().cloned());
        Ok(Arc::new(ProfileDriver::new(
            self.file.clone(),
            description,
            line,
        )))
    }
}
