//! When a reading is an alarm.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Severity;
use crate::manifest::{Description, Mode};
use crate::{Name, ResourceId, json};

/// From its profile and from operators together.
pub const MAX_ALARMS_OF_DEVICE: usize = 64;
const MAX_GUIDANCE_CHARS: usize = 1000;
const MAX_TIME_MS: u64 = 86_400_000;

/// What the bench does when an alarm is raised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AlarmAction {
    #[default]
    Notify,
    /// It also takes the device to its safe state.
    Safe,
    /// It also stops the device, which stays latched until a reset.
    Stop,
}

/// Watches one field. With no limit, it watches only that the field can be read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AlarmRule {
    pub id: Name,
    pub field: String,
    /// The only one that has the field
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource: Option<ResourceId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_rate: Option<f64>,
    #[serde(default = "default_rate_window_ms")]
    pub rate_window_ms: u64,
    #[serde(default = "default_no_data_ms")]
    pub no_data_ms: u64,
    #[serde(default)]
    pub for_ms: u64,
    #[serde(default)]
    pub hysteresis: f64,
    #[serde(default)]
    pub severity: Severity,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub guidance: String,
    #[serde(default = "default_latch")]
    pub latch: bool,
    #[serde(default)]
    pub action: AlarmAction,
}

fn default_rate_window_ms() -> u64 {
    1000
}

fn default_no_data_ms() -> u64 {
    10_000
}

fn default_latch() -> bool {
    true
}

impl AlarmRule {
    /// The rule with its `resource` filled in, or why it cannot watch this device.
    pub fn resolve(&self, device: &Description) -> Result<Self, String> {
        self.check_numbers()?;
        let (resource, schema) = self.find_field(device)?;
        let has_limit = self.min.or(self.max).or(self.max_rate).is_some();
        let is_a = |kind: &str| match &schema["type"] {
            Value::Array(kinds) => kinds.iter().any(|it| it == kind),
            only => only == kind,
        };
        if has_limit && !["number", "integer", "boolean"].into_iter().any(is_a) {
            let field = &self.field;
            return Err(format!("`{field}` is not a number, so it takes no limit"));
        }
        if device.fabric.sampling.is_exempt(resource, &self.field) {
            let field = &self.field;
            return Err(format!(
                "`{field}` is never sampled, since reading it has side effects"
            ));
        }
        if device.mode == Mode::Replay {
            return Err("a replay device has no readings to watch".to_owned());
        }
        if device.fabric.only_measures && self.action == AlarmAction::Safe {
            return Err("the device only measures, so it has no safe state to go to".to_owned());
        }
        if self.guidance.chars().count() > MAX_GUIDANCE_CHARS {
            return Err(format!(
                "`guidance` may have {MAX_GUIDANCE_CHARS} characters"
            ));
        }
        Ok(Self {
            resource: Some(resource.clone()),
            ..self.clone()
        })
    }

    /// The field's resource and schema.
    pub fn find_field<'a>(
        &self,
        device: &'a Description,
    ) -> Result<(&'a ResourceId, &'a Value), String> {
        let named = self.resource.as_ref();
        let resources = device.resources.iter();
        let resources = resources.filter(|it| named.is_none_or(|id| *id == it.resource_id));
        let mut found = resources.filter_map(|it| {
            let schema = it.state_schema["properties"].get(&self.field)?;
            Some((&it.resource_id, schema))
        });
        let field = json::abridge(&self.field, 80);
        match (found.next(), found.next()) {
            (Some(only), None) => Ok(only),
            (Some((one, _)), Some((other, _))) => Err(format!(
                "both `{one}` and `{other}` have a field `{field}`; name one in `resource`"
            )),
            (None, _) => {
                let place = named.map_or(String::new(), |id| format!(" in `{id}`"));
                let all = fields_of(device);
                Err(format!(
                    "the device has no field `{field}`{place}; it has {all}"
                ))
            }
        }
    }

    fn check_numbers(&self) -> Result<(), String> {
        let numbers = [self.min, self.max, self.max_rate, Some(self.hysteresis)];
        // A receipt holds the rule, and its canonical form has no room for the others.
        let is_exact = |number: f64| {
            number.is_finite() && json::parse(json::canonical(&number).as_bytes()).is_ok()
        };
        if !numbers.into_iter().flatten().all(is_exact) {
            return Err("a limit must be a finite number that JSON holds exactly".to_owned());
        }
        if self.hysteresis < 0.0 || self.max_rate.is_some_and(|it| it < 0.0) {
            return Err("`hysteresis` and `max_rate` cannot be negative".to_owned());
        }
        if let (Some(min), Some(max)) = (self.min, self.max)
            && min + self.hysteresis > max - self.hysteresis
        {
            return Err(format!(
                "no value lies between `min` {min} and `max` {max} with a `hysteresis` of {}, \
                 so the alarm could never clear",
                self.hysteresis
            ));
        }
        if self.for_ms.max(self.no_data_ms).max(self.rate_window_ms) > MAX_TIME_MS {
            return Err("`for_ms`, `no_data_ms` and `rate_window_ms` are a day at most".to_owned());
        }
        match self.rate_window_ms {
            0 => Err("`rate_window_ms` must be 1 or more".to_owned()),
            _ => Ok(()),
        }
    }
}

fn fields_of(device: &Description) -> String {
    let fields = device.resources.iter().flat_map(|resource| {
        let properties = resource.state_schema["properties"].as_object();
        let names = properties.into_iter().flat_map(|it| it.keys());
        names.map(|name| format!("`{name}` in `{}`", resource.resource_id))
    });
    json::abridge(&Vec::from_iter(fields).join(", "), 600)
}
