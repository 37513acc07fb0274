//! Exporting, verifying and searching the record.

use fabric_evidence::{Checkpoint, Verified};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, Digest, EndpointId, Labels, Name};
use fabric_schemas::{RawJson, ReceiptId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const DEFAULT_SEARCH_LIMIT: usize = 100;
pub const MAX_SEARCH_LIMIT: usize = 1000;

/// Gives one page of the facility's chain, or of the chain of that device's bench. The caller must
/// be able to read every device in the chain.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ExportEvidence {
    pub device_id: Option<DeviceId>,
    pub since_receipt: Option<ReceiptId>,
    /// 1,000
    pub limit: Option<usize>,
    /// false
    pub sign: bool,
}

/// Verifies a `bundle`, or else a chain that the caller could export. `errors` has the first fault:
/// its `seq`, `mhs_code` and `detail`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct VerifyEvidence {
    pub bundle: Option<Value>,
    pub device_id: Option<DeviceId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct VerifyReport {
    pub valid: bool,
    pub checked: u64,
    pub head_digest: Digest,
    pub errors: Vec<VerifyFault>,
    #[serde(rename = "x-fabric", skip_serializing_if = "Option::is_none")]
    pub verified: Option<Verified>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct VerifyFault {
    pub seq: Option<u64>,
    pub mhs_code: Code,
    pub detail: String,
}

/// Finds the receipts that meet every condition that is given. They come in the order in which the
/// record took them, newest first, which between benches is not that of time. The result also says
/// [what the search could see](evidence.md#searching).
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SearchEvidence {
    pub labels: Labels,
    pub device_id: Option<DeviceId>,
    pub principal: Option<String>,
    /// any one of these
    pub statuses: Vec<Status>,
    pub command_id: Option<CommandId>,
    pub capability_id: Option<CapabilityId>,
    /// only receipts that have a label
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub labelled: bool,
    /// also renewals of leases, which otherwise only their `capability_id` or `command_id` finds
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub renewals: bool,
    /// accepted then or later
    pub since: Option<Timestamp>,
    /// accepted before then
    pub until: Option<Timestamp>,
    /// 100, at most 1,000
    pub limit: Option<usize>,
    // The highest `seq` that is left to look at. It means the same at every member.
    pub cursor: Option<u64>,
}

/// One page of a search.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SearchPage {
    /// Each with its link in the facility chain, by falling `seq`.
    #[schemars(with = "Vec<Receipt>")]
    pub receipts: Vec<RawJson>,
    /// Where to go on. A call does bounded work, so even an empty page may have one.
    pub cursor: Option<u64>,
    #[serde(flatten)]
    pub coverage: SearchCoverage,
}

/// What a search could see.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SearchCoverage {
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
    /// On an empty first page: names among the conditions that may be mistyped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hints: Vec<String>,
}

/// Signs the head of the facility's chain. The newest receipts of the `pending` benches may be missing.
/// A bench's own endpoint gives the checkpoint that it keeps.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TakeCheckpoint {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TakenCheckpoint {
    pub checkpoint: Checkpoint,
    pub pending: Vec<Name>,
}
