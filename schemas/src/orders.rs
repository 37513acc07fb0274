//! A bench's standing orders: what the cluster has decided about who may move its devices.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::access::Reason;
use crate::owner::EndedLease;
use crate::{Code, DeviceId, InstanceId, LeaseId, MhsError, SessionId, Timestamp};

pub const MAX_LOCKOUTS: usize = 16;

/// All of them at once, so that any member can repeat them, in any order, and the bench ends
/// with the newest. A device that is not listed has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    /// Rises with every change to this bench's orders.
    pub version: u64,
    /// Each with the milliseconds that remain of it.
    pub leases: BTreeMap<DeviceId, (Tenant, u64)>,
    /// A lease that is gone and is not here has run out.
    pub ended: BTreeMap<DeviceId, EndedLease>,
    pub custody: BTreeMap<DeviceId, Custody>,
}

/// Who holds a lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    pub lease: LeaseId,
    pub epoch: u64,
    pub principal: String,
    pub session_id: SessionId,
    /// Only the plan's own steps act under it, and not its principal's other commands.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_plan: bool,
}

/// What operators have said of a device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Custody {
    pub arming: Option<Arming>,
    /// One for each operator who has locked it out.
    pub lockouts: Vec<Tag>,
    /// Set by a bench that has carried locks over from the instrument's former name. The bench
    /// keeps those locks until its orders repeat this id, which shows that the cluster has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handover: Option<InstanceId>,
}

impl Custody {
    /// Keeps every lock that either knows of, and the later word on arming.
    pub fn merge(&mut self, other: &Self) {
        for tag in other.lockouts.iter().take(MAX_LOCKOUTS) {
            if !self.lockouts.iter().any(|held| held.by == tag.by) {
                self.lockouts.push(tag.clone());
            }
        }
        let said_at = |custody: &Self| custody.arming.as_ref().map(|arming| arming.tag.at);
        if said_at(other) > said_at(self) {
            self.arming.clone_from(&other.arming);
        }
        self.handover = other.handover.or(self.handover);
    }

    /// Whether it holds locks from a former name that `known` has not taken over.
    pub fn is_news_to(&self, known: Option<&Self>) -> bool {
        self.handover.is_some() && self.handover != known.and_then(|it| it.handover)
    }
}

/// It stands in place of the `armed` of the bench's file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arming {
    pub armed: bool,
    /// The description that the operator saw. Arming lapses with it; disarming does not.
    pub instance_id: InstanceId,
    #[serde(flatten)]
    pub tag: Tag,
}

/// Who did it, when and why: shown to whoever is refused for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tag {
    pub by: String,
    pub at: Timestamp,
    pub reason: Reason,
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {} at {}: {}", self.by, self.at, self.reason)
    }
}

/// The refusal of whoever names a lease that is over. Trying again cannot help.
pub fn lease_ended(lease: impl fmt::Display) -> MhsError {
    let message = format!("{lease} has ended, is another principal's, or is for other devices");
    let mut error = MhsError::new(Code::LeaseConflict, message).reason("lease_ended");
    error.retryable = false;
    error.remedy("Acquire a new lease, and read the devices before you go on.")
}
