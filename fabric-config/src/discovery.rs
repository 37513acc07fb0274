//! Where a process looks for the control members. An address that it finds is not yet trusted.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Discovery {
    pub mdns: Mdns,
    /// Members' link addresses, as `host:port`.
    pub seeds: Vec<String>,
}

/// The network interfaces on which mDNS is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mdns {
    Off,
    Loopback,
    #[default]
    All,
}
