//! The facility's time, kept without trusting this host's clock.

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

/// How far the host's clock may be from the facility's and still agree with it.
const TOLERANCE: Duration = Duration::from_secs(2);

/// The latest facility time seen, carried forward on the monotonic clock.
#[derive(Clone, Debug)]
pub struct FacilityClock(Arc<Mutex<Estimate>>);

impl FacilityClock {
    /// Starts from a time known to have passed, such as a certificate's time of issue.
    pub fn new(at_least: Timestamp) -> Self {
        Self(Arc::new(Mutex::new(Estimate::new(
            at_least,
            Instant::now(),
        ))))
    }

    /// Never falls. Until the first observation it is only a lower bound.
    pub fn now(&self) -> Timestamp {
        self.0.lock().read(Instant::now())
    }

    pub fn observe(&self, facility_time: Timestamp) {
        self.0.lock().observe(facility_time, Instant::now());
    }

    /// Takes a time that is known to have passed, such as another certificate's time of issue.
    pub(crate) fn advance_to(&self, time: Timestamp) {
        let (mut estimate, now) = (self.0.lock(), Instant::now());
        if time > estimate.read(now) {
            (estimate.latest, estimate.latest_at) = (time, now);
        }
    }

    /// Whether the host's clock agrees; before the first observation, whether it is not behind.
    pub fn is_synchronised(&self) -> bool {
        self.0.lock().agrees(Timestamp::now(), Instant::now())
    }

    /// The time, once it has been observed. Before that it is only a bound, and is not passed on.
    pub(crate) fn known(&self) -> Option<Timestamp> {
        let mut estimate = self.0.lock();
        estimate.observed.then(|| estimate.read(Instant::now()))
    }
}

#[derive(Debug)]
struct Estimate {
    latest: Timestamp,
    latest_at: Instant,
    observed: bool,
    /// Readings never fall: if the estimate ran fast, they stay at this until it catches up.
    highest_read: Timestamp,
}

impl Estimate {
    fn new(at_least: Timestamp, at: Instant) -> Self {
        Self {
            latest: at_least,
            latest_at: at,
            observed: false,
            highest_read: at_least,
        }
    }

    fn read(&mut self, at: Instant) -> Timestamp {
        self.highest_read = self.highest_read.max(self.latest.plus(at - self.latest_at));
        self.highest_read
    }

    fn observe(&mut self, time: Timestamp, at: Instant) {
        if time > self.latest || (time == self.latest && !self.observed) {
            (self.latest, self.latest_at, self.observed) = (time, at, true);
        }
    }

    fn agrees(&mut self, host: Timestamp, at: Instant) -> bool {
        let facility = self.read(at);
        facility.since(host) <= TOLERANCE && (!self.observed || host.since(facility) <= TOLERANCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(seconds: u64) -> Timestamp {
        Timestamp::from_ms(seconds * 1000)
    }

    fn estimate_from(seconds: u64) -> (Estimate, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        let after = move |seconds| start + Duration::from_secs(seconds);
        (Estimate::new(time(seconds), start), after)
    }

    #[test]
    fn it_runs_on_from_the_latest_time_and_ignores_older_ones() {
        let (mut clock, after) = estimate_from(100);
        clock.observe(time(500), after(1));
        clock.observe(time(200), after(2));
        assert_eq!(clock.read(after(11)), time(510));
    }

    #[test]
    fn a_clock_that_ran_fast_waits_instead_of_falling() {
        let (mut clock, after) = estimate_from(100);
        assert_eq!(clock.read(after(10)), time(110));
        clock.observe(time(107), after(10));
        assert_eq!(clock.read(after(11)), time(110));
        assert_eq!(clock.read(after(20)), time(117));
    }

    #[test]
    fn a_host_that_is_ahead_disagrees_only_once_the_time_is_known() {
        let (mut clock, after) = estimate_from(100);
        assert!(!clock.agrees(time(0), after(0)));
        assert!(clock.agrees(time(900), after(0)));
        clock.observe(time(200), after(0));
        assert!(!clock.agrees(time(900), after(0)));
        assert!(clock.agrees(time(201), after(0)));
    }
}
