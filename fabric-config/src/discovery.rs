//! Where a process looks for the control members. An address that it finds is not yet trusted.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::file::{HOST_AND_PORT, MAX_SEEDS};

/// Where to look for the control members.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Discovery {
    pub mdns: Mdns,
    /// Members' link addresses, as `host:port`.
    #[schemars(length(max = MAX_SEEDS), inner(pattern(HOST_AND_PORT)))]
    pub seeds: Vec<String>,
}

/// The network interfaces on which mDNS is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mdns {
    Off,
    Loopback,
    #[default]
    All,
}
