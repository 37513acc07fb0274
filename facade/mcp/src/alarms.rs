//! `mhs__alarms`.

use fabric_facade::methods::ListAlarms;
use fabric_schemas::alarm::{AlarmAction, AlarmState, AlarmStatus, Severity};
use fabric_schemas::glob::glob;
use serde::{Deserialize, Serialize};

use super::Projection;
use super::reply::{Answer, Reply};

/// `omitted` counts the rest.
const MAX_LISTED: usize = 50;

#[derive(Deserialize)]
pub struct Selection {
    pattern: Option<String>,
}

#[derive(Serialize)]
struct Listing<'a> {
    alarms: Vec<Entry<'a>>,
    omitted: usize,
}

#[derive(Serialize)]
struct Entry<'a> {
    id: &'a str,
    on: &'a str,
    state: AlarmState,
    severity: Severity,
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    min: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    action: Option<AlarmAction>,
    /// With its guidance.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
}

impl<'a> Entry<'a> {
    fn of(alarm: &'a AlarmStatus) -> Self {
        let rule = alarm.rule.as_ref();
        Self {
            id: &alarm.id,
            on: alarm.subject(),
            state: alarm.state,
            severity: alarm.severity,
            field: rule.map(|it| it.field.as_str()),
            min: rule.and_then(|it| it.min),
            max: rule.and_then(|it| it.max),
            max_rate: rule.and_then(|it| it.max_rate),
            action: rule.map(|it| it.action),
            message: (alarm.state != AlarmState::Ok).then(|| alarm.to_string()),
        }
    }
}

impl Projection {
    pub(super) async fn alarms(&self, Selection { pattern }: Selection) -> Answer {
        let mut all = self.call(ListAlarms {}).await?.alarms;
        all.retain(|it| pattern.iter().all(|pattern| glob(pattern, it.subject())));
        all.sort_by_key(|it| (!it.is_raised(), it.state == AlarmState::Ok));
        Ok(Reply::of(Listing {
            alarms: all.iter().take(MAX_LISTED).map(Entry::of).collect(),
            omitted: all.len().saturating_sub(MAX_LISTED),
        }))
    }
}
