//! What a subscription asks for, and what a bench reports to it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{CapabilityId, DeviceId, Digest, ResourceId, Timestamp};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// A resource's state, whenever it changes.
    State,
    /// Every sample of a periodically sampled resource.
    Telemetry,
    /// The outcome of every command.
    Events,
    /// What the bench has to say about a device.
    Log,
    Progress,
    /// Gaps and safety events. Every subscription gets them; none can ask for them.
    Control,
}

/// One stream of one device, narrowed to a resource or a capability if one is named.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Selector {
    pub stream: Stream,
    pub device_id: DeviceId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource_id: Option<ResourceId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capability_id: Option<CapabilityId>,
}

impl Selector {
    pub fn selects(&self, event: &Event) -> bool {
        fn narrows<T: PartialEq>(wanted: &Option<T>, actual: &Option<T>) -> bool {
            wanted.is_none() || actual.is_none() || wanted == actual
        }
        self.device_id == event.device_id
            && (event.stream == Stream::Control
                || self.stream == event.stream
                    && narrows(&self.resource_id, &event.resource_id)
                    && narrows(&self.capability_id, &event.capability_id))
    }
}

/// The params of `mhs.event`, but for the `subscription_id` and `seq` that the endpoint adds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub ts: Timestamp,
    pub stream: Stream,
    /// On the `control` stream: `safety` or `replay_end`.
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    pub device_id: DeviceId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource_id: Option<ResourceId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capability_id: Option<CapabilityId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_hash: Option<Digest>,
    pub payload: Value,
}
