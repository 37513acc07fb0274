//! When a device must be calibrated again.

use jiff::civil::Date;
use jiff::tz::Offset;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `due` and `overdue`")]
pub struct Calibration {
    /// The last day, in UTC, on which the calibration holds.
    #[serde(serialize_with = "write_day", deserialize_with = "read_day")]
    #[schemars(with = "String")]
    pub due: Date,
    #[serde(default)]
    pub overdue: WhenOverdue,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenOverdue {
    /// Commands go on, and their receipts say so.
    #[default]
    Warn,
    Refuse,
}

impl Calibration {
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        let now = jiff::Timestamp::from_millisecond(now.as_ms().cast_signed());
        now.is_ok_and(|now| Offset::UTC.to_datetime(now).date() > self.due)
    }
}

fn write_day<S: Serializer>(day: &Date, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(day)
}

fn read_day<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Date, D::Error> {
    let text = String::deserialize(deserializer)?;
    let day = text
        .parse::<Date>()
        .ok()
        .filter(|day| day.to_string() == text);
    day.ok_or_else(|| de::Error::custom("expected a day such as 2027-01-31"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_calibration_holds_to_the_end_of_its_day() {
        let calibration: Calibration = serde_json::from_str(r#"{"due": "2027-01-31"}"#).unwrap();
        let is_overdue = |now: &str| calibration.is_overdue(now.parse().unwrap());
        assert!(!is_overdue("2027-01-31T23:59:59.999Z") && is_overdue("2027-02-01T00:00:00Z"));
    }
}
