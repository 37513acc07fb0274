//! The safety status of a whole facility, for listings that must not fail or wait long.

use std::collections::BTreeMap;

use fabric_schemas::DeviceId;
use fabric_schemas::status::SafetyStatus;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Client;

/// A listing does not wait longer for a silent bench.
const DEADLINE_MS: u64 = 2000;

impl Client {
    /// The status of each device whose bench answers.
    pub async fn survey(&self) -> BTreeMap<DeviceId, SafetyStatus> {
        let params = json!({ "deadline_ms": DEADLINE_MS });
        let answer = (self.call("mhs.safety.status", params).await).unwrap_or_default();
        // The status of an only device comes by itself.
        let statuses = match &answer["devices"] {
            Value::Array(statuses) => &statuses[..],
            _ => std::slice::from_ref(&answer),
        };
        let statuses = (statuses.iter()).filter_map(|it| SafetyStatus::deserialize(it).ok());
        statuses.map(|it| (it.device_id.clone(), it)).collect()
    }
}
