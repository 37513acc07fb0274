//! Which devices cannot be used apart from each other, and so are leased together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fabric_schemas::manifest::Manifest;
use fabric_schemas::{DeviceId, Name, json};
use fabric_source::suggest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

type Devices = BTreeMap<DeviceId, Arc<Manifest>>;

/// The TOML file that `labfabric leases topology` reads. Devices are named as `bench/device`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Topology {
    /// The devices that draw on each shared resource, such as a vacuum line.
    pub shared: BTreeMap<Name, BTreeSet<String>>,
    /// The devices that each device disturbs.
    pub affects: BTreeMap<String, BTreeSet<String>>,
}

impl Topology {
    /// A misspelt device would be covered by no lease.
    pub fn check(&self, devices: &Devices) -> Result<(), String> {
        let known: BTreeSet<&str> = devices.keys().map(DeviceId::path).collect();
        let listed = self.shared.values().chain(self.affects.values()).flatten();
        let mut named = listed.chain(self.affects.keys());
        match named.find(|path| !known.contains(path.as_str())) {
            Some(stray) => {
                let advice = json::abridge(&suggest(stray, known), 200);
                Err(format!(
                    "there is no device `{}`; {advice}",
                    json::abridge(stray, 130)
                ))
            }
            None => Ok(()),
        }
    }

    /// `asked`, and each device that shares a resource with one of them, affects one or is
    /// affected by one, by this file or by a manifest. Neighbours' neighbours stay free.
    pub fn cover(&self, asked: &BTreeSet<DeviceId>, devices: &Devices) -> BTreeSet<DeviceId> {
        let mut shared = self.shared.clone();
        let mut affects = self.affects.clone();
        for (id, manifest) in devices {
            let (path, declared) = (id.path().to_owned(), &manifest.description.fabric);
            for resource in &declared.shares {
                shared
                    .entry(resource.clone())
                    .or_default()
                    .insert(path.clone());
            }
            let bench = path.split('/').next().unwrap_or_default();
            let others = declared
                .affects
                .iter()
                .map(|name| format!("{bench}/{name}"));
            affects.entry(path.clone()).or_default().extend(others);
        }
        let pairs = affects.iter().flat_map(|(one, others)| {
            (others.iter()).map(|other| BTreeSet::from([one.clone(), other.clone()]))
        });
        let is_asked = |group: &BTreeSet<String>| asked.iter().any(|id| group.contains(id.path()));
        let groups = shared.into_values().chain(pairs).filter(is_asked);
        let near: BTreeSet<String> = groups.flatten().collect();
        let neighbours = devices.keys().filter(|id| near.contains(id.path()));
        neighbours.chain(asked).cloned().collect()
    }
}
