//! Wall-clock instants, as they stand in receipts.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Milliseconds since 1970, written as RFC 3339 in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// The start of the year 9999, past which RFC 3339 soon has no spelling.
    const LATEST_MS: u64 = 253_370_764_800_000;

    /// This host's clock. A clock set before 1970 reads as 1970.
    pub fn now() -> Self {
        let elapsed = fabric_fault_points::wall_clock().duration_since(UNIX_EPOCH);
        Self::default().plus(elapsed.unwrap_or_default())
    }

    pub fn from_ms(ms: u64) -> Self {
        Self(ms.min(Self::LATEST_MS))
    }

    pub fn as_ms(self) -> u64 {
        self.0
    }

    pub fn plus(self, duration: Duration) -> Self {
        Self::from_ms(self.0.saturating_add(millis(duration)))
    }

    /// It stops at 1970.
    pub fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }

    /// The time from `earlier` to this instant; zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// How far a host's clock may be from the facility's time and still agree with it.
pub const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

/// The facility's time never falls, except that an operator may set it. That begins a new era, and
/// any time of a later era outranks every time of an earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FacilityTime {
    pub era: u64,
    pub time: Timestamp,
}

/// In the era that a facility is founded with.
impl From<Timestamp> for FacilityTime {
    fn from(time: Timestamp) -> Self {
        Self { era: 0, time }
    }
}

/// Whole milliseconds, saturating.
pub fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let instant = jiff::Timestamp::from_millisecond(self.0.cast_signed());
        write!(f, "{:.3}", instant.map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Timestamp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<jiff::Timestamp>()
            .ok()
            .and_then(|instant| u64::try_from(instant.as_millisecond()).ok())
            .map(Self::from_ms)
            .ok_or_else(|| "expected an RFC 3339 time such as 2026-01-31T09:30:00Z".to_owned())
    }
}

crate::schema_as!(Timestamp, String, "format" = "date-time");

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::spelled::deserialize(deserializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_keeps_its_milliseconds_through_text() {
        let instant = Timestamp::from_ms(1_792_482_418_900);
        assert_eq!(instant.to_string(), "2026-10-20T07:46:58.900Z");
        assert_eq!("2026-10-20T09:46:58.9+02:00".parse(), Ok(instant));
    }

    #[test]
    fn the_latest_timestamp_still_has_a_spelling() {
        assert!(Timestamp::from_ms(u64::MAX).to_string().starts_with("9999"));
    }
}
