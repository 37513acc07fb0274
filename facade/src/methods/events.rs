//! Subscribing to events.

use fabric_schemas::events::{Selector, Stream};
use fabric_schemas::json::MAX_SAFE_INTEGER;
use fabric_schemas::{CapabilityId, DeviceId, ResourceId, SubscriptionId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Coverage;

/// Has the benches queue events for the session.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Subscribe {
    pub streams: Vec<StreamEntry>,
    pub device_id: Option<DeviceId>,
    pub resource_id: Option<ResourceId>,
    pub capability_id: Option<CapabilityId>,
    pub filter: Option<StreamFilter>,
    /// a maximum
    pub rate_hz: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected state, telemetry, events, log or progress, \
                 or {stream, device_id, resource_id, capability_id}"
)]
pub enum StreamEntry {
    Name(Stream),
    Filtered {
        stream: Stream,
        #[serde(flatten)]
        filter: StreamFilter,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct StreamFilter {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_id: Option<DeviceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_id: Option<ResourceId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capability_id: Option<CapabilityId>,
}

impl StreamFilter {
    /// Takes from `wider` whatever this leaves out.
    pub fn or(self, wider: Self) -> Self {
        Self {
            device_id: self.device_id.or(wider.device_id),
            resource_id: self.resource_id.or(wider.resource_id),
            capability_id: self.capability_id.or(wider.capability_id),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Subscribed {
    pub subscription_id: SubscriptionId,
    pub seq_start: EventSeq,
    pub streams: Vec<Selector>,
    pub expires_at: Timestamp,
    #[serde(rename = "x-fabric", default)]
    pub coverage: Coverage,
}

/// Ends a subscription. No event's `seq` exceeds `seq_end`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unsubscribe {
    pub subscription_id: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unsubscribed {
    pub seq_end: EventSeq,
    pub delivered: u64,
    pub dropped: u64,
    #[serde(rename = "x-fabric", default)]
    pub coverage: Coverage,
}

/// An event's number. One that a double would round is written as text.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum EventSeq {
    Number(u64),
    Text(String),
}

impl From<u64> for EventSeq {
    fn from(seq: u64) -> Self {
        match seq {
            ..=MAX_SAFE_INTEGER => Self::Number(seq),
            _ => Self::Text(seq.to_string()),
        }
    }
}
