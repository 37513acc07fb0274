//! The facility's time, kept without trusting this host's clock.

use std::sync::Arc;

use fabric_schemas::Timestamp;
use fabric_schemas::time::{CLOCK_TOLERANCE, FacilityTime};
use parking_lot::Mutex;
use tokio::time::Instant;

/// An estimate that is ahead runs slower by one part in this, until it is right. That is far more
/// than any clock drifts, and a message that was merely delayed does little harm.
const SLEW: u32 = 100;

/// The latest facility time seen, carried forward on the monotonic clock.
#[derive(Clone, Debug)]
pub struct FacilityClock(Arc<Mutex<Estimate>>);

impl FacilityClock {
    /// Starts from a time known to have passed, such as a certificate's time of issue.
    pub fn new(at_least: impl Into<FacilityTime>) -> Self {
        let estimate = Estimate::new(at_least.into(), Instant::now());
        Self(Arc::new(Mutex::new(estimate)))
    }

    /// Never falls within an era. Until the first observation it is only a lower bound.
    pub fn read(&self) -> FacilityTime {
        self.0.lock().read(Instant::now())
    }

    pub fn now(&self) -> Timestamp {
        self.read().time
    }

    /// The time, once it has been observed. Before that it is only a bound, and is not passed on.
    pub fn known(&self) -> Option<FacilityTime> {
        let mut estimate = self.0.lock();
        (estimate.observed_at.is_some()).then(|| estimate.read(Instant::now()))
    }

    /// Takes a time that the members have agreed on.
    pub fn observe(&self, time: impl Into<FacilityTime>) {
        self.0.lock().observe(time.into(), Instant::now());
    }

    /// Takes a time that is known to have passed, such as another certificate's time of issue, and
    /// returns the time.
    pub fn advance_to(&self, time: FacilityTime) -> FacilityTime {
        self.0.lock().advance_to(time, Instant::now())
    }

    /// Takes a member's word on how far the facility's record has come.
    pub fn observe_record(&self, seq: u64) {
        self.0.lock().record_seq = seq;
    }

    /// The receipts up to this `seq` of the record are known to lie in the past.
    pub fn record_seq(&self) -> u64 {
        self.0.lock().record_seq
    }

    /// The date for a receipt, and whether the host's clock agrees with the facility's time. Before
    /// the first observation, a host that is not behind is taken at its word.
    pub fn wall(&self) -> (Timestamp, bool) {
        self.0.lock().wall(Timestamp::now(), Instant::now())
    }
}

#[derive(Debug)]
struct Estimate {
    base: Timestamp,
    base_at: Instant,
    /// The latest observation in this era.
    observed_at: Option<Instant>,
    /// Readings never fall: after a slew they stay at this until the estimate has caught up.
    highest_read: FacilityTime,
    record_seq: u64,
}

impl Estimate {
    fn new(at_least: FacilityTime, at: Instant) -> Self {
        Self {
            base: at_least.time,
            base_at: at,
            observed_at: None,
            highest_read: at_least,
            record_seq: 0,
        }
    }

    fn carried(&self, at: Instant) -> Timestamp {
        self.base.plus(at - self.base_at)
    }

    fn read(&mut self, at: Instant) -> FacilityTime {
        self.highest_read.time = self.highest_read.time.max(self.carried(at));
        self.highest_read
    }

    fn advance_to(&mut self, passed: FacilityTime, at: Instant) -> FacilityTime {
        if passed.era > self.highest_read.era {
            *self = Self::new(passed, at);
        } else if passed > self.read(at) {
            (self.base, self.base_at) = (passed.time, at);
        }
        self.read(at)
    }

    fn observe(&mut self, agreed: FacilityTime, at: Instant) {
        if self.advance_to(agreed, at).era != agreed.era {
            return;
        }
        if let Some(earlier) = self.observed_at.replace(at) {
            let ahead = self.carried(at).since(agreed.time);
            self.base_at += ahead.min((at - earlier) / SLEW);
        }
    }

    fn wall(&mut self, host: Timestamp, at: Instant) -> (Timestamp, bool) {
        let facility = self.read(at).time;
        if self.observed_at.is_some() && host.since(facility) > CLOCK_TOLERANCE {
            return (facility, false);
        }
        (host.max(facility), facility.since(host) <= CLOCK_TOLERANCE)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn time(seconds: u64) -> FacilityTime {
        Timestamp::from_ms(seconds * 1000).into()
    }

    fn estimate_from(seconds: u64) -> (Estimate, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let after = move |seconds| start + Duration::from_secs(seconds);
        (Estimate::new(time(seconds), start), after)
    }

    #[test]
    fn it_runs_on_from_the_latest_time_and_an_older_one_does_not_set_it_back() {
        let (mut clock, after) = estimate_from(100);
        clock.observe(time(500), after(1));
        clock.observe(time(200), after(1));
        assert_eq!(clock.read(after(11)), time(510));
    }

    #[test]
    fn a_clock_that_ran_fast_slows_down_instead_of_falling() {
        let (mut clock, after) = estimate_from(103);
        let mut earlier = time(0);
        for second in 0..=400 {
            clock.observe(time(100 + second), after(second));
            assert!(clock.read(after(second)) > earlier);
            earlier = clock.read(after(second));
        }
        assert_eq!(earlier, time(500));
    }

    #[test]
    fn only_a_later_era_sets_it_back() {
        let (mut clock, after) = estimate_from(9000);
        let in_era_1 = |seconds| FacilityTime {
            era: 1,
            ..time(seconds)
        };
        clock.observe(in_era_1(100), after(0));
        clock.observe(time(9001), after(1));
        assert_eq!(clock.advance_to(time(9002), after(2)), in_era_1(102));
    }

    #[test]
    fn a_host_that_is_ahead_dates_receipts_only_until_the_time_is_known() {
        let (mut clock, after) = estimate_from(100);
        let at = |seconds| time(seconds).time;
        assert_eq!(clock.wall(at(0), after(0)), (at(100), false));
        assert_eq!(clock.wall(at(900), after(0)), (at(900), true));
        clock.observe(time(200), after(0));
        assert_eq!(clock.wall(at(900), after(0)), (at(200), false));
        assert_eq!(clock.wall(at(201), after(0)), (at(201), true));
    }
}
