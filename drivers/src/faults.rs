//! The test hook that makes a simulated instrument misbehave once.

use fabric_schemas::manifest::{Binding, Concurrency, RiskClass, Verb};
use fabric_schemas::{CapabilityId, Code, ResourceId, json};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{DriverError, Output};

pub const FAULT_INJECT: &str = "x-cap.mhs-test.fault_inject.v1";

/// What goes wrong with the next actuation. A stop is never hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// It acts, and the reply is lost.
    LostReceipt,
    /// It neither acts nor replies.
    LostCommand,
    /// It acts, and replies after the driver has given up.
    LateReply,
    /// It acts, and the reply is nonsense.
    GarbledReply,
    /// It acknowledges and does nothing.
    Stuck,
}

impl Fault {
    pub const ALL: [Self; 5] = [
        Self::LostReceipt,
        Self::LostCommand,
        Self::LateReply,
        Self::GarbledReply,
        Self::Stuck,
    ];

    /// Whether the actuation that it hits still takes effect.
    pub fn acts(self) -> bool {
        !matches!(self, Self::LostCommand | Self::Stuck)
    }
}

/// The hook's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Injection {
    pub fault: Fault,
    /// False withdraws the fault, if it is still waiting.
    pub enabled: bool,
}

impl Injection {
    pub fn binding(resource: ResourceId) -> Binding {
        let schema = json!({
            "type": "object",
            "properties": {
                "fault": {"type": "string", "enum": Fault::ALL},
                "enabled": {"type": "boolean"},
            },
            "required": ["fault", "enabled"],
            "additionalProperties": false,
        });
        let mut binding = Binding::new(CapabilityId::literal(FAULT_INJECT), resource);
        binding.title = Some("Inject a fault".into());
        binding.verb = Some(Verb::Invoke);
        binding.input_schema = Some(schema.clone());
        binding.output_schema = Some(schema);
        binding.semantics.summary = Some("Makes the next actuation go wrong, once.".into());
        binding.semantics.risk_class = Some(RiskClass::R0);
        binding.constraints.concurrency = Some(Concurrency::Shared);
        binding.guards.idempotent = Some(true);
        binding
    }

    pub fn parse(input: &Value) -> Result<Self, DriverError> {
        Self::deserialize(input)
            .map_err(|error| DriverError::Failed(Code::InputInvalid, error.to_string()))
    }

    /// Updates the fault that waits for the next actuation, which then `take`s it.
    pub fn apply(self, waiting: &mut Option<Fault>) {
        if self.enabled {
            *waiting = Some(self.fault);
        } else if *waiting == Some(self.fault) {
            *waiting = None;
        }
    }

    pub fn output(self) -> Output {
        json::to_value(&self).into()
    }
}
