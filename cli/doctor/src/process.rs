//! The member or bench that a configuration describes, as far as its files tell.

use std::fs::File;
use std::path::Path;

use fabric_config::{BenchConfig, ControlConfig, Discovery, Mistake, Source};
use fabric_proto::Role;
use fabric_trust::{Identity, TrustError};

use crate::finding::{Check, Finding};

#[allow(clippy::large_enum_variant, reason = "a run of `doctor` has one")]
pub enum Config {
    Member(ControlConfig),
    Bench(BenchConfig),
}

pub struct Process {
    pub config: Config,
    /// None until it has joined.
    pub identity: Result<Option<Identity>, TrustError>,
}

impl Process {
    pub fn load(path: &Path) -> Result<Self, Mistake> {
        let table: toml::Table = Source::read(path, File::open(path))?.parse()?;
        let has_any = |keys: &[&str]| keys.iter().any(|key| table.contains_key(*key));
        let as_member = || ControlConfig::load(path).map(Config::Member).map(Self::of);
        if has_any(&["api", "link"]) {
            return as_member();
        }
        // A file that leaves everything at its default fits both, and only its folder can tell.
        let bench = Self::of(Config::Bench(BenchConfig::load(path)?));
        match bench.identity().map(Identity::role) {
            Some(Role::Control) if !has_any(&["listen", "device", "site_limits"]) => as_member(),
            _ => Ok(bench),
        }
    }

    fn of(config: Config) -> Self {
        let identity = Identity::load(match &config {
            Config::Member(member) => &member.data_dir,
            Config::Bench(bench) => &bench.data_dir,
        });
        Self { config, identity }
    }

    pub fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref().ok()?.as_ref()
    }

    pub fn member(&self) -> Option<&ControlConfig> {
        match &self.config {
            Config::Member(member) => Some(member),
            Config::Bench(_) => None,
        }
    }

    pub fn bench(&self) -> Option<&BenchConfig> {
        match &self.config {
            Config::Member(_) => None,
            Config::Bench(bench) => Some(bench),
        }
    }

    pub fn role(&self) -> Role {
        self.member().map_or(Role::Bench, |_| Role::Control)
    }

    pub fn data_dir(&self) -> &Path {
        match &self.config {
            Config::Member(member) => &member.data_dir,
            Config::Bench(bench) => &bench.data_dir,
        }
    }

    pub fn discovery(&self) -> &Discovery {
        match &self.config {
            Config::Member(member) => &member.discovery,
            Config::Bench(bench) => &bench.discovery,
        }
    }

    /// What else would stop the start.
    pub fn check_config(&self) -> Finding {
        let fault = match &self.config {
            Config::Member(member) => fabric_control::check(member).err().map(|e| e.to_string()),
            Config::Bench(bench) => fabric_node::check(bench).err().map(|e| e.to_string()),
        };
        let stranger = self.identity().filter(|it| it.role() != self.role());
        match (stranger, fault) {
            (Some(identity), _) => Check::Config.problem(
                format!("the data folder belongs to the {identity:?}"),
                "Give each process a `data_dir` of its own.",
            ),
            (None, Some(fault)) if self.identity.is_ok() => {
                Check::Config.problem(fault, "It will not start until this is put right.")
            }
            _ => Check::Config.ok(format!("a valid {} configuration", self.role())),
        }
    }
}
