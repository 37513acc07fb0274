//! Outputs have owners: how an owner ends, and what it is told when its output is cut.
//!
//! An output is on while its device is away from its safe state. Its owner is the session, with
//! its lease or plan, whose command last acted on the device.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::receipt::Receipt;
use crate::{Code, DeviceId, Labels, LeaseId, MhsError, SessionId, Timestamp};

/// The `details.reason` of the refusal that tells an owner of a cut.
pub const INTERRUPTED: &str = "interrupted";
pub const MAX_CLIENT_BYTES: usize = 64;

/// How a session or a lease ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    /// Its holder chose to end it, so what it switched on stays on.
    InOrder,
    /// Nobody looks after its outputs any more.
    Abandoned(Cause),
}

/// Who ended some work, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    /// A principal's id, unless the facility did it by itself.
    pub by: Option<String>,
    pub reason: String,
}

impl Cause {
    pub fn new(reason: impl Into<String>) -> Self {
        Self {
            by: None,
            reason: reason.into(),
        }
    }

    pub fn by(self, principal: &str) -> Self {
        let by = Some(principal.to_owned());
        Self { by, ..self }
    }
}

/// A device's latest lease that was ended before its time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EndedLease {
    pub lease: LeaseId,
    pub end: End,
}

/// What the cluster answers a bench that asks about a session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionState {
    RemainingMs(u64),
    Closed(End),
    /// It expired, or ended so long ago that the cluster has forgotten it.
    Expired,
}

/// Somebody who counts on an output, and so is told if it is cut.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Recipient {
    pub principal: String,
    /// The `client` that its session named, or else the session's id. None for whoever left the
    /// output on: any session of the principal is then told, if it commands that same device.
    pub client: Option<String>,
}

impl Recipient {
    /// Whether `caller` counts as this recipient, so that telling it is enough.
    pub fn includes(&self, caller: &Self) -> bool {
        self.principal == caller.principal
            && (self.client.is_none() || self.client == caller.client)
    }
}

/// An output went off, and its owner had not asked for that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cut {
    pub device_id: DeviceId,
    pub at: Timestamp,
    pub cause: String,
    /// The owner, or whoever had left it on.
    pub principal: String,
    /// An emergency stop cut it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_stop: bool,
    /// The instrument has yet to confirm its safe state, so it may still be on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfirmed: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub untold: Vec<Recipient>,
}

impl Cut {
    /// Whether `caller` must hear of it before a command to `device`.
    pub fn is_news_to(&self, caller: &Recipient, device: Option<&DeviceId>) -> bool {
        let is_here = device == Some(&self.device_id);
        let mut untold = self.untold.iter();
        untold.any(|it| it.includes(caller) && (is_here || it.client.is_some()))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.device_id, self.at) == (&other.device_id, other.at)
    }
}

/// Tells an owner of these cuts, if there are any (P11).
pub fn check_uninterrupted<'a>(cuts: impl IntoIterator<Item = &'a Cut>) -> Result<(), MhsError> {
    let cuts: Vec<_> = cuts.into_iter().collect();
    let Some(first) = cuts.first() else {
        return Ok(());
    };
    let describe = |cut: &&Cut| {
        let device = cut.device_id.path();
        let (at, cause) = (cut.at, &cut.cause);
        match cut.unconfirmed {
            true => format!(
                "{device} was sent to its safe state at {at}, has NOT confirmed that, and may \
                 still be on: {cause}"
            ),
            false => format!("{device} was switched off at {at}: {cause}"),
        }
    };
    let message = Vec::from_iter(cuts.iter().map(describe)).join("; ");
    let mut error = MhsError::new(Code::PreconditionUnmet, message)
        .reason(INTERRUPTED)
        .detail("device_id", &first.device_id)
        .detail("cause", &first.cause)
        .detail("at", first.at)
        .detail("unconfirmed", first.unconfirmed)
        .remedy(
            "Read the device. If the work can go on, send the command with a new `command_id`.",
        );
    error.retryable = false;
    Err(error)
}

/// Whether this receipt is what told its caller of cuts. A replay tells of earlier ones only.
pub fn tells_of_cuts(receipt: &Receipt) -> bool {
    !receipt.replayed && (receipt.error.as_ref()).is_some_and(|it| it.has_reason(INTERRUPTED))
}

/// An output that is on, as `mhs.safety.status` shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OutputStatus {
    pub state: OutputState,
    pub since: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub principal: Option<String>,
    /// While it is owned: the session, and the `client` that this named, or else its id again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_id: Option<SessionId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<String>,
    #[serde(default)]
    pub labels: Labels,
    #[serde(default)]
    pub is_plan: bool,
    /// Its owner set it under a lease, and so also ends with that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_leased: bool,
    /// Until it goes off, unless a command, a heartbeat or a renewal comes first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remaining_ms: Option<u64>,
    /// When its owner ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OutputState {
    Owned,
    /// Its owner ended in order.
    LeftOn,
    /// Its owner has gone, and `when_abandoned = "hold"` keeps it on.
    Abandoned,
    /// The bench has ordered the safe state, and the instrument has yet to confirm it.
    SwitchingOff,
    /// It was found on, and no command accounts for that.
    Unowned,
}
