//! The safety status of a whole facility, for listings that must not fail or wait long.

use std::collections::BTreeMap;

use fabric_schemas::DeviceId;
use fabric_schemas::status::SafetyStatus;

use super::Client;
use crate::IntoRequest;
use crate::methods::{GetSafetyStatus, SafetyReport};

/// A listing does not wait longer for a silent bench.
const DEADLINE_MS: u64 = 2000;

impl Client {
    /// The status of each device whose bench answers.
    pub async fn survey(&self) -> BTreeMap<DeviceId, SafetyStatus> {
        let report = self.send(GetSafetyStatus::default().deadline_ms(DEADLINE_MS));
        let statuses = report
            .await
            .into_iter()
            .flat_map(SafetyReport::into_statuses);
        statuses.map(|it| (it.device_id.clone(), it)).collect()
    }
}
