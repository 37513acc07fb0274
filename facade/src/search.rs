//! The params and the result of `x-fabric.evidence.search`.

use fabric_schemas::receipt::Status;
use fabric_schemas::{
    CapabilityId, CommandId, DeviceId, EndpointId, Labels, Name, RawJson, Timestamp,
};
use serde::{Deserialize, Serialize};

pub const SEARCH_METHOD: &str = "x-fabric.evidence.search";
pub const DEFAULT_LIMIT: usize = 100;
pub const MAX_LIMIT: usize = 1000;

/// A receipt must meet every condition that is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    pub labels: Labels,
    pub device_id: Option<DeviceId>,
    pub principal: Option<String>,
    /// Any one of these.
    pub statuses: Vec<Status>,
    pub command_id: Option<CommandId>,
    pub capability_id: Option<CapabilityId>,
    /// Accepted at this time or later.
    pub since: Option<Timestamp>,
    /// Accepted before this time.
    pub until: Option<Timestamp>,
    pub limit: Option<usize>,
    /// The highest `seq` that is left to look at. It means the same at every member.
    pub cursor: Option<u64>,
}

/// One page of a search.
#[derive(Debug, Serialize, Deserialize)]
pub struct Found {
    /// Newest first, each with its link in the facility chain.
    pub receipts: Vec<RawJson>,
    /// Where to go on. A call does bounded work, so even an empty page may have one.
    pub cursor: Option<u64>,
    #[serde(flatten)]
    pub reach: Reach,
}

/// What a search could see.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reach {
    pub endpoint_id: EndpointId,
    pub member: Name,
    /// The oldest receipt that is still in the record.
    pub first_seq: u64,
    /// The newest receipt that the member has applied.
    pub last_seq: u64,
    /// Later receipts are read from the record one by one.
    pub indexed_seq: u64,
    /// The index is being built or cannot be used, so a search takes more pages. It misses nothing.
    pub indexing: bool,
    /// The caller may not read every device, and so not the cluster's own receipts either.
    pub restricted: bool,
    /// On a first page: the member could not catch up with the leader.
    pub stale: bool,
    /// On a first page: benches that could not be asked for their newest receipts.
    pub pending: Vec<Name>,
}
