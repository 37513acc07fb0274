//! Leases, and the topology that widens them.

use std::collections::{BTreeMap, BTreeSet};

use fabric_plan::PlanId;
use fabric_schemas::reason::Reason;
use fabric_schemas::{DeviceId, LeaseId, Name, SessionId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Leases devices, all or none.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AcquireLease {
    pub device_ids: BTreeSet<DeviceId>,
    /// at most 86,400
    pub ttl_s: u64,
    pub reason: Option<Reason>,
}

/// A lease as one caller may see it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LeaseView {
    pub lease: LeaseId,
    pub epoch: u64,
    pub principal: String,
    /// Shown only to a caller that could use the session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<SessionId>,
    /// The plan that holds it, for a caller who may see that plan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<LeasingPlan>,
    pub device_ids: Vec<DeviceId>,
    pub ttl_s: u64,
    pub expires_at: Timestamp,
    /// After a renewal: benches that have yet to hear.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pending: Option<Vec<Name>>,
}

/// Breaking a plan's lease ends the plan at once, with no undo and no `finally`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LeasingPlan {
    pub plan_id: PlanId,
    pub name: Name,
}

/// Starts the time of the caller's lease anew.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RenewLease {
    pub lease: LeaseId,
}

/// Ends the caller's lease. With `abandon`, a reason, its outputs go to their safe state.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReleaseLease {
    pub lease: LeaseId,
    #[serde(rename = "x-fabric", default)]
    pub additions: Option<ReleaseAdditions>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReleaseAdditions {
    pub abandon: Option<Reason>,
}

/// Ends anyone's lease, and takes its work and its outputs to the safe state.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BreakLease {
    pub lease: LeaseId,
    pub reason: Reason,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReleasedLease {
    pub lease: LeaseId,
    /// The plan that ends with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<LeasingPlan>,
    /// Benches that have yet to hear.
    pub pending: Vec<Name>,
}

/// Lists the leases on devices that the caller may use.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListLeases {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LeaseList {
    pub leases: Vec<LeaseView>,
}

/// Shows which devices are leased together.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetTopology {}

/// Replaces the topology.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SetTopology {
    pub shared: BTreeMap<Name, BTreeSet<String>>,
    pub affects: BTreeMap<String, BTreeSet<String>>,
    pub reason: Option<Reason>,
}
