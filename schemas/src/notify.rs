//! Who is notified, and of what.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::alarm::Severity;
use crate::{DeviceId, Name, ReceiptId, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    /// One is raised or cleared, or comes off the shelf unacknowledged.
    Alarms,
    /// An approval or a plan waits for a person.
    Approvals,
    /// A command's outcome is unknown.
    Unknowns,
    /// A plan has ended.
    Plans,
}

/// It holds no secret, only the names of files on the members' hosts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Receiver {
    pub name: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mail: Option<Mail>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub webhook: Option<Webhook>,
    /// The system's authorities
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_pem: Option<String>,
    /// All
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    /// All
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub topics: Vec<Topic>,
    /// `info`
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_severity: Option<Severity>,
    /// At once
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub escalate_after_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mail {
    pub to: Vec<String>,
    /// `smtp://HOST[:PORT]` for STARTTLS, or `smtps://HOST[:PORT]`.
    pub server: String,
    /// By default the user if that is an address, and otherwise the first of `to`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password_file: Option<String>,
    /// For a relay that has no TLS, and needs no password.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub plaintext: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// For a URL that is itself a secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url_file: Option<String>,
    /// Holds a bearer token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_file: Option<String>,
}

/// Why a receiver has not taken a message. Anybody may read this, so it names no path or address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Undelivered {
    #[error("its settings or its secret cannot be used")]
    Unusable,
    #[error("it cannot be reached")]
    Unreachable,
    /// With an HTTP or SMTP status that is about the receiver, or that may pass.
    #[error("it answered {0}")]
    PutOff(u16),
    /// With a status that may be about this message alone, and would then come at every attempt.
    #[error("it refused a message with {0}")]
    Refused(u16),
}

/// One thing that a receiver is told. A message holds one or more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notification {
    /// Of the receipt that it tells of. It is the same if it is delivered again.
    pub receipt_id: ReceiptId,
    pub at: Timestamp,
    pub topic: Topic,
    /// What happened, in a word that a program can rely on.
    pub event: String,
    pub severity: Severity,
    /// Of the alarm, approval, command or plan.
    pub id: String,
    pub device_ids: Vec<DeviceId>,
    pub summary: String,
    /// What a person should do. It may be empty.
    pub guidance: String,
}

impl Notification {
    /// The `event` of one that an operator has asked for.
    pub const TEST: &str = "test";
}
