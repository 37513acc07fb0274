//! Opening, renewing and closing a session.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use fabric_access::rights::CapabilitySelector;
use fabric_access::unanswered::CallEvent;
use fabric_schemas::manifest::Mode;
use fabric_schemas::owner::Cut;
use fabric_schemas::principal::WirePrincipal;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Digest, Labels, Name, OperationId};
use fabric_schemas::{ResourceId, SessionId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Coverage, FidelitySummary, Product, SafetyContext};
use crate::params::or_absent;

/// Opens a session on what was both asked for and granted.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OpenSession {
    pub device_ids: BTreeSet<DeviceId>,
    pub capabilities: Vec<CapabilitySelector>,
    pub mode: Option<Mode>,
    /// 600
    pub ttl_s: Option<NonZeroU64>,
    #[serde(default, deserialize_with = "or_absent")]
    pub client_info: Option<Product>,
    #[serde(rename = "x-fabric", default)]
    pub additions: SessionAdditions,
}

/// A misspelt member is refused, because a run whose labels were dropped cannot be labelled afterwards.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SessionAdditions {
    pub labels: Labels,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct OpenedSession {
    pub session_id: SessionId,
    pub principal: WirePrincipal,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub responsible: Option<String>,
    pub mode: Mode,
    pub device_ids: Vec<DeviceId>,
    pub granted: Vec<GrantedBinding>,
    pub ttl_s: u64,
    pub expires_at: Timestamp,
    pub safety_context: SafetyContext,
    /// By device, for those that are simulated.
    #[serde(default)]
    pub fidelity_context: BTreeMap<DeviceId, FidelitySummary>,
    #[serde(default)]
    pub limits: SessionLimits,
    #[serde(rename = "x-fabric", default)]
    pub additions: SessionAdditions,
}

/// The part of an [`OpenedSession`] that is needed to use it, and that every endpoint gives.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SessionHandle {
    pub session_id: SessionId,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GrantedBinding {
    pub device_id: DeviceId,
    pub capability_id: CapabilityId,
    pub resource: ResourceId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SessionLimits {
    pub max_open_operations: u32,
    pub max_subscriptions: usize,
    pub max_rate_per_s: u32,
}

/// Renews the session, and feeds the watchdogs of its devices.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Heartbeat {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RenewedSession {
    pub expires_at: Timestamp,
    pub safety_context: SafetyContext,
}

/// Closes the session. The result's `x-fabric` has the benches that are `unreachable`, abandoned
/// devices whose safe state is `unconfirmed`, and any `cuts` of its outputs that no refusal has
/// told it of.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CloseSession {
    /// `abandon` is a reason
    #[serde(rename = "x-fabric", default)]
    pub additions: Option<CloseAdditions>,
}

impl CloseSession {
    /// A close that also takes the session's outputs to their safe state.
    pub fn abandoning(reason: &str) -> Self {
        let abandon = Some(reason.to_owned());
        Self {
            additions: Some(CloseAdditions { abandon }),
        }
    }
}

/// A misspelt `abandon` is refused: it must not leave an output on.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CloseAdditions {
    pub abandon: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClosedSession {
    pub closed_at: Option<Timestamp>,
    #[serde(default)]
    pub summary: SessionSummary,
    #[serde(rename = "x-fabric", default)]
    pub notes: CloseNotes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SessionSummary {
    pub commands: u64,
    pub completed: u64,
    pub rejected: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub unknown: u64,
    /// Null unless the session's receipts stand in exactly one bench's chain.
    pub receipts_head: Option<Digest>,
    pub receipts_heads: BTreeMap<Name, Digest>,
    pub cancellation_pending: bool,
    pub operation_ids: Vec<OperationId>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CloseNotes {
    #[serde(flatten)]
    pub coverage: Coverage,
    /// Abandoned devices that have yet to confirm their safe state.
    pub unconfirmed: Vec<DeviceId>,
    /// Its outputs that were cut, if no command came afterwards to be refused for that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cuts: Vec<Cut>,
}

/// Notes a call, so that any member can [know its repeat](agents.md#repeats). The MCP server does
/// so for each call. The result is the id of the principal's unanswered call with that digest, or null.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct NoteCall(pub CallEvent);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NotedCall {
    pub command_id: Option<CommandId>,
}

/// Finds a live session of this token that covers the device and the capability, and is not a
/// plan's. A member serves it with or without a quorum.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FindSession {
    pub device_id: Option<DeviceId>,
    pub capability_id: Option<CapabilityId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FoundSession {
    pub session_id: Option<SessionId>,
}
