//! Reading a device and acting on it.
//!
//! A method that acts refuses a parameter that it does not know. A misspelt guard, or a `dry_run`
//! that does not exist, must not let a command through.

use std::collections::BTreeSet;

use fabric_proto::bench::OperationSummary;
use fabric_schemas::data::Turn;
use fabric_schemas::manifest::Ramp;
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Labels, Object, ResourceId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Coverage;
use crate::params::or_absent;

/// Reads a resource. `state_hash` is of the whole resource. `x-fabric.readings` has each field's
/// time, source and quality. A labelled read is [kept](data.md#kept-reads) as a receipt.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReadResource {
    pub device_id: Option<DeviceId>,
    pub resource_id: ResourceId,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub fields: BTreeSet<String>,
    /// for replay devices
    pub filter: Option<ReadFilter>,
    #[serde(
        rename = "x-fabric",
        default,
        skip_serializing_if = "ReadAdditions::is_empty"
    )]
    pub additions: ReadAdditions,
}

/// A misspelt member is refused, because a call cannot be labelled afterwards.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CommandAdditions {
    /// They add to the session's, and replace those with the same key.
    pub labels: Labels,
    pub turn: Option<Turn>,
}

impl CommandAdditions {
    pub fn labelled(labels: Labels) -> Self {
        Self { labels, turn: None }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReadAdditions {
    pub labels: Labels,
    pub turn: Option<Turn>,
    /// Whether the read leaves a receipt. By default it does if it, or its session, has a label.
    pub keep: Option<bool>,
}

impl ReadAdditions {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl ReadResource {
    /// All of the resource's present state.
    pub fn whole(device: &DeviceId, resource: &ResourceId) -> Self {
        Self {
            device_id: Some(device.clone()),
            resource_id: resource.clone(),
            fields: BTreeSet::new(),
            filter: None,
            additions: ReadAdditions::default(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFilter {
    pub revision: Option<u64>,
}

/// Sets a resource's writable fields, as a command of `cap.device.configure.v1`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteResource {
    pub device_id: Option<DeviceId>,
    pub resource_id: ResourceId,
    pub patch: Object,
    /// reaches the values in steps, as one long operation
    pub ramp: Option<Ramp>,
    pub command_id: CommandId,
    pub capability_id: Option<CapabilityId>,
    pub expected_revision: Option<u64>,
    pub permit_id: Option<String>,
    pub lease: Option<String>,
    pub trace_id: Option<String>,
    #[serde(rename = "x-extensions")]
    pub extensions: Option<Value>,
    #[serde(
        rename = "x-fabric",
        default,
        skip_serializing_if = "CommandAdditions::is_empty"
    )]
    pub additions: CommandAdditions,
}

impl WriteResource {
    pub fn new(
        device: &DeviceId,
        resource: &ResourceId,
        patch: Object,
        command_id: CommandId,
    ) -> Self {
        Self {
            device_id: Some(device.clone()),
            resource_id: resource.clone(),
            patch,
            ramp: None,
            command_id,
            capability_id: None,
            expected_revision: None,
            permit_id: None,
            lease: None,
            trace_id: None,
            extensions: None,
            additions: CommandAdditions::default(),
        }
    }
}

/// Has a device act.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SendCommand {
    pub device_id: Option<DeviceId>,
    pub capability_id: CapabilityId,
    /// needed if the capability is bound to several
    pub resource: Option<ResourceId>,
    pub input: Option<Value>,
    /// for a write
    pub ramp: Option<Ramp>,
    pub command_id: CommandId,
    pub expected_revision: Option<u64>,
    pub permit_id: Option<String>,
    pub lease: Option<String>,
    pub trace_id: Option<String>,
    // Read only once the capability is known, because a malformed one must not hold up a stop.
    #[serde(rename = "x-extensions")]
    pub extensions: Option<Value>,
    #[serde(
        rename = "x-fabric",
        default,
        skip_serializing_if = "CommandAdditions::is_empty"
    )]
    pub additions: CommandAdditions,
}

impl SendCommand {
    pub fn new(
        device: &DeviceId,
        capability: &CapabilityId,
        resource: Option<&ResourceId>,
        input: Value,
        command_id: CommandId,
    ) -> Self {
        Self {
            device_id: Some(device.clone()),
            capability_id: capability.clone(),
            resource: resource.cloned(),
            input: Some(input),
            ramp: None,
            command_id,
            expected_revision: None,
            permit_id: None,
            lease: None,
            trace_id: None,
            extensions: None,
            additions: CommandAdditions::default(),
        }
    }
}

/// Gives an operation's current receipt, with `progress`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetOperation {
    pub operation_id: String,
}

/// Cancels an operation. The receipt is `cancelled`, or `running` if it has not stopped by the deadline.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CancelOperation {
    pub operation_id: String,
    #[serde(rename = "x-fabric", default, deserialize_with = "or_absent")]
    pub additions: Option<CancelAdditions>,
}

impl CancelOperation {
    pub fn new(operation_id: &str, reason: Option<&str>) -> Self {
        Self {
            operation_id: operation_id.to_owned(),
            additions: reason.map(|reason| CancelAdditions {
                reason: reason.to_owned(),
            }),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CancelAdditions {
    pub reason: String,
}

/// Lists the session's operations, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ListOperations {
    pub device_id: Option<DeviceId>,
    pub state: Option<Status>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct OperationList {
    pub operations: Vec<OperationSummary>,
    #[serde(rename = "x-fabric", default)]
    pub coverage: Coverage,
}

/// Takes a snapshot of a simulated or replayed device.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TakeSnapshot {
    pub device_id: Option<DeviceId>,
}

/// Returns a simulated or replayed device to a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreSnapshot {
    pub device_id: Option<DeviceId>,
    pub snapshot: Object,
    pub command_id: Option<CommandId>,
}
