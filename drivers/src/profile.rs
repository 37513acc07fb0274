//! Profiles: TOML files that describe an instrument well enough to drive it.

mod check;
mod describe;
mod driver;
mod file;
mod run;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use fabric_schemas::manifest::{Description, Mode};
use fabric_schemas::source::{Mistake, Source};
use fabric_schemas::{Code, MhsError, Name};

use self::driver::ProfileDriver;
use self::file::File;
pub(crate) use self::file::Kind;
use crate::{Address, Driver};

const BUNDLED_TEXTS: [&str; 3] = [
    include_str!("../profiles/julabo.toml"),
    include_str!("../profiles/psu.toml"),
    include_str!("../profiles/pump.toml"),
];

/// A profile that has passed every check.
#[derive(Clone, Debug)]
pub struct Profile {
    file: Arc<File>,
}

impl Profile {
    pub const BUNDLED: [&str; 3] = ["julabo", "psu", "pump"];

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
        Self::parse(&Source::read(&path, std::fs::File::open(&path))?)
    }

    pub fn parse(source: &Source) -> Result<Self, Mistake> {
        let file = source.parse_versioned(file::VERSION)?;
        check::check(&file, source)?;
        Ok(Self {
            file: Arc::new(file),
        })
    }

    pub fn name(&self) -> &Name {
        &self.file.name
    }

    /// The mode in which it drives the real instrument.
    pub fn physical_mode(&self) -> Mode {
        self.file.physical_mode()
    }

    pub fn description(&self, mode: Mode) -> Result<Description, MhsError> {
        let physical = self.physical_mode();
        if mode != physical && mode != Mode::Simulated {
            let (name, models) = (self.name(), physical == Mode::Hybrid);
            let count = if models { "a" } else { "no" };
            let message = format!(
                "the profile {name} has {count} resource with `authority = \"model\"`, \
                 so its mode is {physical} or simulated, not {mode}"
            );
            let remedy = "Change the device's mode in the bench's file.";
            return Err(MhsError::new(Code::ManifestInvalid, message).remedy(remedy));
        }
        Ok(describe::describe(&self.file, mode))
    }

    /// A driver that connects when it is first used.
    pub fn driver(&self, address: Address, mode: Mode) -> Result<Arc<dyn Driver>, MhsError> {
        let description = self.description(mode)?;
        let driver = ProfileDriver::new(self.file.clone(), description, address);
        Ok(Arc::new(driver))
    }
}
