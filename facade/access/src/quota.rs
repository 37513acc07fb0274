//! Runaway controls: how much one principal may do, and an operator's exception for one command.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use fabric_schemas::reason::Reason;
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, MhsError, SessionId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The highest priority that a plan can ask for.
pub const MAX_PRIORITY: u8 = 100;

pub const MAX_WEIGHT: u32 = 100;
/// By default all plans have the same priority. Only an operator can let a principal's go first.
pub const DEFAULT_MAX_PRIORITY: u8 = 0;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    // No doc comments here: with them, the schema of a map by limit would not list its keys.
    // Requests in one second at one member.
    RequestRate,
    // Commands that are under way at one bench.
    Operations,
    // Live sessions in the facility.
    Sessions,
    // Requests that await an operator.
    Approvals,
    // Times in a row that one request was refused alike at one member.
    Refusals,
}

/// Past `soft` operators are alerted. Past `hard` the principal is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Threshold {
    pub soft: u32,
    pub hard: u32,
}

impl Limit {
    pub const ALL: [Self; 5] = [
        Self::RequestRate,
        Self::Operations,
        Self::Sessions,
        Self::Approvals,
        Self::Refusals,
    ];

    pub const fn default_threshold(self) -> Threshold {
        let (soft, hard) = match self {
            Self::RequestRate => (80_000, 100_000),
            Self::Operations => (256, 384),
            Self::Sessions => (800, 1000),
            Self::Approvals => (16, 32),
            Self::Refusals => (50, 500),
        };
        Threshold { soft, hard }
    }

    /// Whether this limit applies to single commands, so that an [`Override`] can lift it for one.
    pub fn is_overridable(self) -> bool {
        matches!(self, Self::RequestRate | Self::Operations | Self::Refusals)
    }

    /// The refusal of `principal` at the hard threshold.
    pub fn refusal(self, principal: &str, hard: u32, retry_after: Duration) -> MhsError {
        let (code, what, remedy) = match self {
            Self::RequestRate => (Code::RateExceeded, "requests a second", "Slow down"),
            Self::Operations => (
                Code::OperationLimit,
                "commands under way on a bench",
                "Let some end",
            ),
            Self::Sessions => (Code::OperationLimit, "open sessions", "Close some"),
            Self::Approvals => (
                Code::OperationLimit,
                "pending approvals",
                "Wait for an operator's decisions",
            ),
            Self::Refusals => (
                Code::RateExceeded,
                "identical refusals in a row",
                "Put right what the earlier refusals name",
            ),
        };
        MhsError::new(
            code,
            format!("{principal} has reached its limit of {hard} {what}"),
        )
        .reason(&self.to_string())
        .detail("limit", hard)
        .detail("retry_after_ms", millis(retry_after).max(1))
        .remedy(format!("{remedy}, and try again after `retry_after_ms`."))
        .may_retry()
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What an operator set for some principals. Whatever it leaves out has its default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Quota {
    pub thresholds: BTreeMap<Limit, Threshold>,
    /// Its share of a busy member, against the others' weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u32>,
    /// The highest `priority` that it may give a plan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<u8>,
}

impl Quota {
    pub fn threshold(&self, limit: Limit) -> Threshold {
        let set = self.thresholds.get(&limit).copied();
        set.unwrap_or(limit.default_threshold())
    }

    pub fn weight(&self) -> u32 {
        self.weight.unwrap_or(1)
    }

    /// Refuses a plan's `priority` that is above the cap of `principal`, whose quota this is.
    pub fn admit_priority(&self, principal: &str, priority: u8) -> Result<(), MhsError> {
        let cap = self.max_priority.unwrap_or(DEFAULT_MAX_PRIORITY);
        if priority <= cap {
            return Ok(());
        }
        let message = format!("{principal} may give a plan a priority of at most {cap}");
        Err(MhsError::new(Code::Forbidden, message)
            .reason("max_priority")
            .detail("limit", cap)
            .remedy(format!(
                "Submit it with priority {cap}, or ask an operator to run \
                 `labfabric limits set {principal} --max-priority {priority}`."
            )))
    }

    /// Takes over whatever `other` sets.
    pub fn overlay(&mut self, other: &Self) {
        self.thresholds.extend(&other.thresholds);
        self.weight = other.weight.or(self.weight);
        self.max_priority = other.max_priority.or(self.max_priority);
    }

    pub fn check(&self) -> Result<(), String> {
        if !(1..=MAX_WEIGHT).contains(&self.weight()) {
            return Err(format!("`weight` is 1 to {MAX_WEIGHT}"));
        }
        if self.max_priority > Some(MAX_PRIORITY) {
            return Err(format!("`max_priority` is 0 to {MAX_PRIORITY}"));
        }
        for (limit, Threshold { soft, hard }) in &self.thresholds {
            if *hard == 0 || soft > hard {
                return Err(format!(
                    "`{limit}`: `hard` is 1 or more, and no less than `soft`"
                ));
            }
        }
        Ok(())
    }
}

/// Lets one command past one runaway control. A `command_id` acts once on its device, so the
/// intent that claims the id also spends the override. No check of the envelope reads it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Override {
    pub principal: String,
    pub limit: Limit,
    pub device_id: DeviceId,
    pub command_id: CommandId,
    pub reason: Reason,
    pub issued_by: String,
    pub expires_at: Timestamp,
}

/// Something about a principal that the record should hold, though no bench wrote it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum AuditEvent {
    Refusal {
        method: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        device_id: Option<DeviceId>,
        #[serde(skip_serializing_if = "Option::is_none")]
        capability_id: Option<CapabilityId>,
        #[serde(skip)]
        command_id: Option<CommandId>,
        /// The session that the request named, which may not be its principal's.
        #[serde(skip)]
        session_id: Option<SessionId>,
        #[serde(skip)]
        error: MhsError,
    },
    /// It passed a soft threshold.
    Alert { limit: Limit, soft: u32 },
}
