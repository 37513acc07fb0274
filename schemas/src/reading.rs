//! A device's state, as a read or a snapshot gives it.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::manifest::{DeviceState, Mode, Quality, ReadingSource};
use crate::{DeviceId, Digest, InstanceId, Object, ReceiptId, Timestamp};

/// The result of `mhs.resource.read`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reading {
    pub revision: u64,
    pub state: Object,
    pub state_hash: Digest,
    pub sampled_at: Timestamp,
    #[serde(rename = "x-fabric", default)]
    pub fabric: ReadingNotes,
}

impl Reading {
    /// With these fields alone, unless there are none. The hash stays that of the whole state.
    pub fn only(mut self, fields: &BTreeSet<String>) -> Self {
        if !fields.is_empty() {
            self.state.retain(|name, _| fields.contains(name));
            self.fabric.readings.retain(|name, _| fields.contains(name));
        }
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReadingNotes {
    /// By state field.
    pub readings: BTreeMap<String, FieldReading>,
    /// The receipt that keeps it, if the read was labelled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt_id: Option<ReceiptId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FieldReading {
    pub sampled_at: Timestamp,
    pub source: ReadingSource,
    pub quality: Quality,
    /// Why it is not `GOOD`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// The result of `mhs.snapshot`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Snapshot {
    pub device_id: DeviceId,
    pub instance_id: InstanceId,
    pub revision: u64,
    pub state_hash: Digest,
    pub state: DeviceState,
    pub snapshot: DeviceState,
    pub mode: Mode,
    pub fidelity_digest: Digest,
    pub snapshot_digest: Digest,
    pub created_at: Timestamp,
}
