//! Arming and lockouts: what operators have said of a device.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::reason::Reason;
use crate::{InstanceId, Timestamp};

pub const MAX_LOCKOUTS: usize = 16;

/// What operators have said of a device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DeviceControls {
    pub arming: Option<Arming>,
    /// One for each operator who has locked it out.
    pub lockouts: Vec<OperatorNote>,
    /// Set by a bench that has carried locks over from the instrument's former name. The bench
    /// keeps those locks until its orders repeat this id, which shows that the cluster has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handover: Option<InstanceId>,
}

impl DeviceControls {
    /// Keeps every lockout that either has, and the later decision on arming.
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Arming {
    pub armed: bool,
    /// The description that the operator saw. Arming lapses with it; disarming does not.
    pub instance_id: InstanceId,
    #[serde(flatten)]
    pub tag: OperatorNote,
}

/// Who did it, when and why: shown to whoever is refused for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OperatorNote {
    pub by: String,
    pub at: Timestamp,
    pub reason: Reason,
}

impl fmt::Display for OperatorNote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {} at {}: {}", self.by, self.at, self.reason)
    }
}
