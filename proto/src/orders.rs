//! A bench's standing orders: what the cluster has decided about who may move its devices.

use std::collections::BTreeMap;
use std::fmt;

use fabric_schemas::custody::DeviceControls;
use fabric_schemas::owner::EndedLease;
use fabric_schemas::{Code, DeviceId, LeaseId, MhsError, SessionId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// All of them at once, so that any member can repeat them, in any order, and the bench ends
/// with the newest. A device that is not listed has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    /// Rises with every change to this bench's orders.
    pub version: u64,
    /// Each with the milliseconds that remain of it.
    pub leases: BTreeMap<DeviceId, (LeaseHolder, u64)>,
    /// A lease that is gone and is not here has run out.
    pub ended: BTreeMap<DeviceId, EndedLease>,
    pub custody: BTreeMap<DeviceId, DeviceControls>,
}

/// Who holds a lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LeaseHolder {
    pub lease: LeaseId,
    pub epoch: u64,
    pub principal: String,
    pub session_id: SessionId,
    /// Only the plan's own steps act under it, and not its principal's other commands.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_plan: bool,
}

/// The refusal of whoever names a lease that is over. Trying again cannot help.
pub fn lease_ended(lease: impl fmt::Display) -> MhsError {
    let message = format!("{lease} has ended, is another principal's, or is for other devices");
    let mut error = MhsError::new(Code::LeaseConflict, message).reason("lease_ended");
    error.retryable = false;
    error.remedy("Acquire a new lease, and read the devices before you go on.")
}
