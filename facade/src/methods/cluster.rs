//! The cluster's members, benches, settings and extension profiles.

use std::sync::Arc;

use fabric_config::settings::Settings;
use fabric_extension::Pin;
use fabric_proto::Role;
use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::extension::{ExtensionRef, Uri, Version};
use fabric_schemas::reason::Reason;
use fabric_schemas::{DeviceId, Digest, MhsError, Name, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Shows the cluster. Each of `controls` has `name`, `online`, `voter`, `version` and its API's `urls`. Each of `benches` has
/// `name`, `online`, `linked`, `version`, `devices` and perhaps a `fork`. `alarms` has those
/// of `x-fabric.alarms.list` that are raised. A bench knows only itself.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetStatus {}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ClusterStatus {
    pub leader: Option<Name>,
    /// The version that every process has reached. A bench does not know it, and gives 0.
    #[serde(default)]
    pub cluster_version: u32,
    /// The refusal of each feature that waits for a later cluster version.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unavailable_features: Vec<MhsError>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored_at: Option<Timestamp>,
    pub controls: Vec<MemberStatus>,
    pub benches: Vec<BenchStatus>,
    /// All that the process which answered knows of.
    #[serde(default)]
    pub alarms: Vec<AlarmStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MemberStatus {
    pub name: Name,
    pub online: bool,
    pub voter: bool,
    #[serde(default)]
    pub version: u32,
    /// The latest raft entry at which its copy was found equal to that of the member that answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreed_at: Option<u64>,
    /// Where it serves the API, as it last said.
    #[serde(default)]
    pub urls: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BenchStatus {
    pub name: Name,
    /// Linked to some member.
    pub online: bool,
    /// Linked to the member that answered.
    pub linked: bool,
    #[serde(default)]
    pub version: u32,
    /// Those that the caller may read.
    #[serde(default)]
    pub devices: Vec<DeviceId>,
    /// Those of them that the caller may not reset.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read_only: Vec<DeviceId>,
    /// How many devices the caller may not read. Only an operator is told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hidden_devices: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fork: Option<ForkStatus>,
}

/// The bench's chain does not continue the one in the record.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ForkStatus {
    pub found_at: Timestamp,
    pub reason: String,
}

/// Invites one bench or member.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateJoinToken {
    pub role: Role,
    pub name: Name,
    /// 3,600
    pub ttl_s: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CreatedJoinToken {
    pub token: String,
    pub expires_at: Timestamp,
}

/// Takes a member out of the cluster. `voters` are those that stay.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveMember {
    pub name: Name,
    pub reason: Reason,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RemovedMember {
    pub name: Name,
    pub voters: Vec<Name>,
}

/// Retires a bench. The result says whether it was `stopped` and its receipts `collected`, or that
/// it `was_retired` already.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RetireBench {
    pub name: Name,
    pub reason: Reason,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RetiredBench {
    pub name: Name,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_retired: bool,
    #[serde(flatten)]
    pub retirement: Option<Retirement>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Retirement {
    pub reason: Reason,
    pub key_id: Option<String>,
    pub stopped: bool,
    pub collected: bool,
}

/// Has a [damaged](runbook.md#recover-a-bench) bench go on. Its devices stay latched. The result says whether it
/// `was_damaged`, and how many receipts were `restored` from the record, `lost`, and `moved` in the chain.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RecoverBench {
    pub name: Name,
    pub reason: Reason,
    /// For a bench that cannot reach its cluster
    #[serde(default)]
    pub without_record: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RecoveredBench {
    pub name: Name,
    /// Of its journal.
    pub was_damaged: bool,
    /// Receipts that it took from the facility's record.
    pub restored: u64,
    /// Receipts that were destroyed before the record had them.
    pub lost: u64,
    /// Receipts that followed a lost one, and so have a new `evidence`.
    pub moved: u64,
    pub artifacts_set_aside: u64,
    pub adopted: u64,
}

/// [Sets the facility's time](runbook.md#a-clock-is-wrong), backwards too, to what a majority of the
/// members' clocks shows. It is refused unless `time` is within a minute of that.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetTime {
    pub time: Timestamp,
    pub reason: Reason,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TimeSet {
    pub from: Timestamp,
    pub to: Timestamp,
    pub reason: Reason,
}

/// Gives the members in touch [a new issuing key](keys.md#rotate), and revokes all earlier ones.
/// `labfabric ca rotate` makes the key. The result names who is `left_out`, and which benches are `away`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RotateCa {
    /// The root key has signed it
    pub certificate_pem: String,
    pub key_pem: String,
    pub reason: Reason,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RotatedCa {
    /// The new key's date.
    pub revoked_before: Timestamp,
    pub members: Vec<KeyHolder>,
    /// Members that were not in touch, and must join again.
    pub left_out: Vec<Name>,
    pub benches: Vec<Name>,
    /// Benches that have yet to hear of it.
    pub away: Vec<Name>,
}

/// A member that has been given the issuing key.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct KeyHolder {
    pub name: Name,
    /// Where it was sent. The member that answered has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
}

/// [Reloads](instruments.md#reloading) a bench's file. Only the bench's own endpoint serves it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReloadBench {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReloadedBench {
    pub added: Vec<DeviceId>,
    pub changed: Vec<DeviceId>,
    pub removed: Vec<DeviceId>,
    /// Of the changed and the removed. The record says whether each reached it.
    pub sent_to_safe_state: Vec<DeviceId>,
    /// If not, it will as soon as it is in touch and has a quorum.
    pub cluster_knows: bool,
}

/// Gives the facility's [settings](runbook.md#durability).
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetSettings {}

/// Replaces the settings. What is left out returns to its default.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct SetSettings(pub Settings);

/// Gives the last recorded [report](conformance.md), or else one in which no test was run.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetConformanceReport {}

/// Keeps a conformance report, and serves it from then on.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RecordConformance {
    pub report: Arc<Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RecordedReport {
    pub report_digest: Digest,
    pub claim: String,
}

/// Lists the pinned [extension profiles](extensions.md).
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListExtensions {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExtensionList {
    pub extensions: Vec<Pin>,
}

/// Pins a signed extension profile, or a later version of it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct PinExtension(pub Pin);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PinnedExtension {
    pub uri: Uri,
    #[schemars(with = "String")]
    pub version: Version,
}

/// Forgets one major version of a profile.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnpinExtension {
    pub uri: Uri,
    pub major: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct UnpinnedExtension {
    pub uri: Uri,
    pub major: u64,
}

/// Records one of a profile's events, and tells the device's subscribers.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PublishEvent {
    pub device_id: Option<DeviceId>,
    pub event: String,
    pub extension: ExtensionRef,
}
