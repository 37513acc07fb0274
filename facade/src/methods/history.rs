//! The history of readings.

use fabric_access::Caller;
use fabric_access::rights::{Directory, invalid_param, unknown_device};
use fabric_schemas::history::{HistoryFile, MAX_POINTS, Selection};
use fabric_schemas::manifest::{Description, Resource};
use fabric_schemas::time::CLOCK_TOLERANCE;
use fabric_schemas::{DeviceId, MhsError, Name, ResourceId, Timestamp, json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Gives a field's [samples](history.md), a page at a time, or with `points`, the least, the mean
/// and the greatest in each of that many equal spans. The caller must be able to read the device.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct QueryHistory {
    pub device_id: DeviceId,
    pub field: String,
    /// needed if several have the field
    pub resource: Option<ResourceId>,
    pub since: Timestamp,
    /// now
    pub until: Option<Timestamp>,
    /// at most 10,000
    pub points: Option<u32>,
    /// 10,000, and at most that
    pub limit: Option<u32>,
}

impl QueryHistory {
    /// Checks the query and its caller's right. A device that has been removed keeps its history,
    /// so its name need not be in the `directory`.
    pub fn select(
        self,
        caller: &Caller,
        directory: &Directory,
        now: Timestamp,
    ) -> Result<Selection, MhsError> {
        if !caller.may_read(&self.device_id) {
            return Err(unknown_device(&self.device_id));
        }
        for (name, count) in [("points", self.points), ("limit", self.limit)] {
            if count.is_some_and(|count| !(1..=MAX_POINTS).contains(&count)) {
                return Err(invalid_param(name, &format!("write 1 to {MAX_POINTS}")));
            }
        }
        let until = self.until.unwrap_or(match self.points {
            Some(_) => now.plus(CLOCK_TOLERANCE),
            // A bench's clock may be ahead of this one.
            None => Timestamp::from_ms(u64::MAX),
        });
        if self.until.is_some() && until <= self.since {
            let cause = format!("{until} is not after `since`, {}", self.since);
            return Err(invalid_param("until", &cause));
        }
        let resource = match directory.get(&self.device_id) {
            Some(device) if self.resource.is_none() => self.only_resource(&device.description)?,
            _ => self.resource,
        };
        Ok(Selection {
            device_id: self.device_id,
            field: self.field,
            resource,
            since: self.since,
            until,
            count: self.points.or(self.limit).unwrap_or(MAX_POINTS),
            is_reduced: self.points.is_some(),
        })
    }

    /// None if the device no longer has the field, or never had.
    fn only_resource(&self, device: &Description) -> Result<Option<ResourceId>, MhsError> {
        let has_field = |it: &&Resource| it.fields().any(|(name, _)| *name == self.field);
        let resources = Vec::from_iter(device.resources.iter().filter(has_field));
        if let [] | [_] = resources[..] {
            return Ok(resources.first().map(|it| it.resource_id.clone()));
        }
        let names = Vec::from_iter(resources.iter().map(|it| it.resource_id.as_str()));
        let field = json::abridge(&self.field, 64);
        let cause = format!("`{field}` is in {}; name one of them", names.join(", "));
        Err(invalid_param("resource", &cause))
    }
}

/// Has benches close their open files of history now, and waits until this member has them.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CloseHistory {
    /// every bench
    pub bench: Option<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClosedHistory {
    /// Benches whose newest samples have not reached this member.
    pub pending: Vec<Name>,
}

/// Holds this member's files of history against the digests in the record, and replaces those that
/// differ. A call does bounded work, and gives the `cursor` to go on with.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct VerifyHistory {
    pub cursor: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct VerifiedHistory {
    /// These match the record, `repaired` ones included.
    pub files: u64,
    pub samples: u64,
    pub size_bytes: u64,
    /// They were damaged or missing, and have been copied again.
    pub repaired: u64,
    /// No sound copy of these could be had.
    pub missing: Vec<MissingHistory>,
    pub cursor: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MissingHistory {
    pub bench: Name,
    #[serde(flatten)]
    pub file: HistoryFile,
}
