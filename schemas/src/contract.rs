//! A device's description, compiled into the checks that its bench runs.

use serde_json::Value;

use crate::{CapabilityId, ResourceId};

/// A command that passed its binding's checks. Nothing else can be given to a driver.
#[derive(Clone, Debug, PartialEq)]
pub struct Checked {
    capability_id: CapabilityId,
    resource: ResourceId,
    input: Value,
}

impl Checked {
    pub fn capability_id(&self) -> &CapabilityId {
        &self.capability_id
    }

    pub fn resource(&self) -> &ResourceId {
        &self.resource
    }

    pub fn input(&self) -> &Value {
        &self.input
    }
}
