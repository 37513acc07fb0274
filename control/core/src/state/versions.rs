//! The cluster version: the lowest version among the facility's processes. It never falls.
//!
//! During a rolling upgrade, builds of different versions apply the same log. Whatever a newer
//! build adds must wait until the cluster version shows that every process has it.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_schemas::{Code, MhsError, Name};
use serde::{Deserialize, Serialize};

use super::{Effects, Outcome, PublicKey, RowKey, State};

/// That of a process which has reported no other.
pub(super) const fn first_version() -> u32 {
    1
}

/// Something that a cluster may use only once all of its processes have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    HeadComparison,
}

impl Feature {
    pub const ALL: [Self; 1] = [Self::HeadComparison];

    pub fn name(self) -> &'static str {
        match self {
            Self::HeadComparison => "head_comparison",
        }
    }

    /// The cluster version that brings it.
    pub fn version(self) -> u32 {
        match self {
            Self::HeadComparison => 2,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Versions {
    cluster: u32,
    /// Of members and benches, as each last reported it.
    processes: BTreeMap<Name, u32>,
}

impl Default for Versions {
    fn default() -> Self {
        Self {
            cluster: first_version(),
            processes: BTreeMap::new(),
        }
    }
}

impl Versions {
    pub fn cluster(&self) -> u32 {
        self.cluster
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.cluster >= feature.version()
    }

    pub fn of(&self, process: &Name) -> u32 {
        let reported = self.processes.get(process).copied();
        reported.unwrap_or(first_version())
    }

    /// Refuses a process that lacks features which the cluster may already use.
    pub fn check(&self, process: &Name, version: u32) -> Result<(), MhsError> {
        if version >= self.cluster {
            return Ok(());
        }
        let cluster = self.cluster;
        let message = format!("{process} has version {version}, and the cluster needs {cluster}");
        Err(MhsError::new(Code::TransportProtocol, message)
            .reason("version_too_old")
            .remedy(format!("Upgrade labfabric on {process}.")))
    }
}

impl State {
    /// The members and the benches, with their keys.
    fn processes(&self) -> impl Iterator<Item = (&Name, &PublicKey)> {
        let benches = self.benches.iter().map(|(name, bench)| (name, &bench.key));
        self.roster.members.iter().chain(benches)
    }

    /// Refuses a feature until the cluster has it, and names the processes that hold it back.
    pub fn require(&self, feature: Feature) -> Result<(), MhsError> {
        if self.versions.has(feature) {
            return Ok(());
        }
        let needed = feature.version();
        let message = format!(
            "{} needs cluster version {needed}, and the cluster has {}",
            feature.name(),
            self.versions.cluster
        );
        let names = self.processes().map(|(name, _)| name);
        let older: Vec<_> = names
            .filter(|name| self.versions.of(name) < needed)
            .collect();
        Err(MhsError::new(Code::UnsupportedFeature, message)
            .reason("feature_unavailable")
            .detail("feature", feature.name())
            .detail("waits_for", older)
            .remedy("Upgrade, remove or retire each process of a lower version."))
    }

    pub(super) fn report_version(
        &mut self,
        process: Name,
        key: PublicKey,
        version: u32,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        // A late report of a process that was replaced says nothing about its successor.
        if !self.processes().any(|held| held == (&process, &key)) {
            return Ok(Outcome::Unchanged);
        }
        self.versions.check(&process, version)?;
        self.set_version(process, version, effects);
        Ok(Outcome::Done)
    }

    pub(super) fn set_version(&mut self, process: Name, version: u32, effects: &mut Effects) {
        let versions = Arc::make_mut(&mut self.versions);
        versions.processes.insert(process, version);
        effects.changed.insert(RowKey::Versions);
    }

    /// Follows every change, since a process that leaves may have been the last old one.
    pub(super) fn raise_cluster_version(&mut self, effects: &mut Effects) {
        let bears_on_it =
            |key: &RowKey| matches!(key, RowKey::Versions | RowKey::Roster | RowKey::Retired(_));
        // A member that was removed votes until raft lets it go. If it were too old by then, it
        // would stop, and the others might lack the quorum to finish removing it.
        let is_member_leaving = !self.roster.noted_voters.is_disjoint(&self.roster.replaced);
        if !effects.changed.iter().any(bears_on_it) || is_member_leaving {
            return;
        }
        let processes: BTreeMap<_, _> = self
            .processes()
            .map(|(name, _)| (name.clone(), self.versions.of(name)))
            .collect();
        let lowest = processes.values().copied().min().unwrap_or_default();
        let cluster = self.versions.cluster.max(lowest);
        self.versions = Arc::new(Versions { cluster, processes });
        effects.changed.insert(RowKey::Versions);
    }
}
