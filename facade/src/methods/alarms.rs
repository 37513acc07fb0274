//! Alarms, and the receivers of notifications.

use fabric_schemas::alarm::{AlarmRule, AlarmStatus};
use fabric_schemas::notify::Receiver;
use fabric_schemas::reason::Reason;
use fabric_schemas::{DeviceId, Name};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Coverage;

/// Has a bench watch a field, and returns once the bench has the rule on its disk. It replaces the
/// device's rule of that `id`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SetAlarm {
    pub device_id: DeviceId,
    #[serde(flatten)]
    pub rule: AlarmRule,
}

/// Removes a rule that an operator set.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveAlarm {
    pub id: String,
}

/// Lists the rules on the devices that the caller may read, and the facility's own alarms.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ListAlarms {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AlarmList {
    pub alarms: Vec<AlarmStatus>,
    #[serde(rename = "x-fabric", default)]
    pub coverage: Coverage,
}

/// Says that somebody knows of an alarm, which ends its latch and its escalation.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AcknowledgeAlarm {
    pub id: String,
    pub reason: Reason,
}

/// Holds back an alarm's notifications for up to 30 days, and with `suspend_action` its `safe` or
/// `stop` too. A `for_ms` of 0 takes it off the shelf.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShelveAlarm {
    pub id: String,
    pub for_ms: u64,
    pub reason: Reason,
    #[serde(default)]
    pub suspend_action: bool,
}

/// Adds or replaces a receiver of notifications. It has either `mail` or `webhook`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SetReceiver {
    #[serde(flatten)]
    pub receiver: Receiver,
}

/// Removes a receiver. What it has yet to be told is not sent.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveReceiver {
    pub name: Name,
}

/// Lists the receivers.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListReceivers {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReceiverList {
    pub receivers: Vec<Receiver>,
}

/// Has the member that is asked send a test, and fails if the receiver does not take it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TestReceiver {
    pub name: Name,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TestedReceiver {
    pub name: Name,
    pub sent_by: Name,
}
