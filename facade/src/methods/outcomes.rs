//! Finding out what a command did, and resolving one whose outcome is unknown.

use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CommandId, DeviceId, RawJson};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Coverage;

/// Gives a command's current receipt, to its principal or an operator.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetCommand {
    pub device_id: DeviceId,
    pub command_id: CommandId,
}

/// Lists the `unknown` receipts that are still open.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ListCommands {
    pub device_id: Option<DeviceId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CommandList {
    #[schemars(with = "Vec<Receipt>")]
    pub commands: Vec<RawJson>,
    #[serde(rename = "x-fabric", default)]
    pub coverage: Coverage,
}

/// Reads the device, for the command's principal or an operator. It gives the final receipt if the
/// reading shows what the command did, and else the `unknown` one.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReconcileCommand {
    pub device_id: DeviceId,
    pub command_id: CommandId,
}

/// States what a command did. The final receipt is `completed` if `applied`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ResolveCommand {
    pub device_id: DeviceId,
    pub command_id: CommandId,
    pub applied: bool,
    pub reason: Reason,
}
