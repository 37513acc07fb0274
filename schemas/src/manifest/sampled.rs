//! Which fields a bench reads when nobody asks, and how often.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Description, Mode, Resource};
use crate::{ResourceId, catalogue};

pub const DEFAULT_SAMPLE_MS: u64 = 5000;
/// The periods that a file may state. Zero is allowed too, and means never.
pub const SAMPLE_MS: RangeInclusive<u64> = 100..=3_600_000;

/// Why a file cannot state this period.
pub fn check_sample_ms(ms: u64) -> Result<(), String> {
    if ms == 0 || SAMPLE_MS.contains(&ms) {
        return Ok(());
    }
    let (least, most) = SAMPLE_MS.into_inner();
    Err(format!(
        "write {least} to {most} milliseconds, or 0 for no history"
    ))
}

/// How a device's fields are sampled for its history. A period of zero means never.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SampledFields {
    /// Of the fields that have no period of their own. If absent, 5,000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub period_ms: Option<u64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub periods_ms: BTreeMap<ResourceId, BTreeMap<String, u64>>,
    /// Reading these has side effects, so they are never sampled: not for subscribers either.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub exempt: BTreeMap<ResourceId, Vec<String>>,
}

impl SampledFields {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_exempt(&self, resource: &ResourceId, field: &str) -> bool {
        (self.exempt.get(resource)).is_some_and(|fields| fields.iter().any(|it| it == field))
    }

    /// None if the device is sampled only where a field says so.
    pub fn period(&self) -> Option<Duration> {
        period_from(self.period_ms.unwrap_or(DEFAULT_SAMPLE_MS))
    }

    /// None if the field has no history.
    pub fn period_of(&self, resource: &ResourceId, field: &str) -> Option<Duration> {
        if self.is_exempt(resource, field) {
            return None;
        }
        let own = self.periods_ms.get(resource).and_then(|it| it.get(field));
        own.map_or_else(|| self.period(), |ms| period_from(*ms))
    }

    /// Gives a field a period of its own, or with None, exempts it.
    pub fn set(&mut self, resource: &ResourceId, field: &str, period_ms: Option<u64>) {
        let exempt = self.exempt.entry(resource.clone()).or_default();
        exempt.retain(|it| it != field);
        match period_ms {
            Some(ms) => {
                let periods = self.periods_ms.entry(resource.clone()).or_default();
                periods.insert(field.to_owned(), ms);
            }
            None => exempt.push(field.to_owned()),
        }
        self.exempt.retain(|_, fields| !fields.is_empty());
    }
}

/// A bridged manifest can state any period, so it is held to the bounds here.
fn period_from(ms: u64) -> Option<Duration> {
    let (least, most) = SAMPLE_MS.into_inner();
    (ms > 0).then(|| Duration::from_millis(ms.clamp(least, most)))
}

impl Resource {
    /// The fields that its schema declares, each with its own schema.
    pub fn fields(&self) -> impl Iterator<Item = (&String, &Value)> {
        let properties = self.state_schema["properties"].as_object();
        properties.into_iter().flatten()
    }

    pub fn unit_of(&self, field: &str) -> Option<&str> {
        self.state_schema["properties"][field][catalogue::UNIT].as_str()
    }
}

impl Description {
    /// The fields of a resource that have a history, by their period. Those are single values:
    /// numbers, flags and words.
    pub fn sampled_fields(&self, resource: &Resource) -> BTreeMap<Duration, BTreeSet<String>> {
        let mut by_period = BTreeMap::<_, BTreeSet<_>>::new();
        for (field, schema) in resource.fields() {
            let is_single = schema["type"] != "array" && schema["type"] != "object";
            let period = self.fabric.sampling.period_of(&resource.resource_id, field);
            if let Some(period) = period.filter(|_| is_single && self.mode != Mode::Replay) {
                by_period.entry(period).or_default().insert(field.clone());
            }
        }
        by_period
    }
}
