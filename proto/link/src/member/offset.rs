//! A lower bound on a bench's clock, from the readings that its frames carry.
//!
//! A reading was taken before it arrived, so the bench's clock has since run at least as long as
//! ours, less drift. The reading that travelled fastest gives the best bound. One that arrives
//! later can only raise it, so a call made after a reply is never stamped before that reply.

use std::time::Duration;

use tokio::time::Instant;

use crate::wire::nanos;

/// Two clocks differ in rate by less than one part in this. NTP slews each by up to 1 in 2,000.
const DRIFT: u64 = 1000;
/// Only the readings of this window and the one before count. If a bench's clock stands still, as
/// in a suspended machine, the bound is therefore right again within two windows.
const WINDOW: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct Reading {
    clock_ns: u64,
    arrived: Instant,
}

impl Reading {
    fn bound(self, at: Instant) -> u64 {
        let (after, before) = (nanos(at - self.arrived), nanos(self.arrived - at));
        self.clock_ns
            .saturating_add(after - after.div_ceil(DRIFT))
            .saturating_sub(before.saturating_add(before.div_ceil(DRIFT)))
    }
}

#[derive(Default)]
pub struct Offset {
    /// When this window began, and its best reading.
    current: Option<(Instant, Reading)>,
    previous: Option<Reading>,
}

impl Offset {
    pub fn observe(&mut self, clock_ns: u64, arrived: Instant) {
        let reading = Reading { clock_ns, arrived };
        match &mut self.current {
            Some((began, best)) if arrived - *began < WINDOW => {
                if clock_ns > best.bound(arrived) {
                    *best = reading;
                }
            }
            current => self.previous = current.replace((arrived, reading)).map(|(_, best)| best),
        }
    }

    /// [`Self::bench_ns`] at `sent`, and how long before that `arrived` was, or more.
    pub fn stamps(&self, arrived: Instant, sent: Instant) -> (u64, u64) {
        let (sent_ns, waited) = (self.bench_ns(sent), nanos(sent - arrived));
        match self.bench_ns(arrived) {
            // It is older than the link, whose clock does not reach back so far.
            0 => (sent_ns, waited.saturating_add(waited.div_ceil(DRIFT))),
            arrived_ns => (sent_ns, sent_ns.saturating_sub(arrived_ns)),
        }
    }

    /// What the bench's clock read at `at`, or less.
    pub fn bench_ns(&self, at: Instant) -> u64 {
        let current = self.current.map(|(_, best)| best);
        let readings = current.into_iter().chain(self.previous);
        readings.map(|reading| reading.bound(at)).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    #[test]
    fn the_bound_follows_drift_closely_from_below() {
        let start = Instant::now();
        let at = |ns| start + Duration::from_nanos(ns);
        for ppm in [999_100, 1_000_000, 1_000_900] {
            let bench = |ns: u64| ns / 1000 * ppm / 1000;
            let mut offset = Offset::default();
            // An hour of ticks. Every fourth takes 1 ms; the others up to 400 ms.
            for tick in 0..7200 {
                let sent = tick * 500 * MS;
                let delay = if tick % 4 == 0 { 1 } else { tick * 7919 % 400 };
                let arrived = sent + delay * MS;
                offset.observe(bench(sent), at(arrived));
                assert!(offset.bench_ns(at(arrived)) >= bench(sent));
                for asked in [sent, arrived, arrived + 100 * MS] {
                    let error = bench(asked).checked_sub(offset.bench_ns(at(asked)));
                    assert!(
                        error.is_some_and(|ns| ns < 6 * MS),
                        "{ppm} {tick} {error:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_request_that_is_older_than_the_link_keeps_its_age() {
        let start = Instant::now();
        let at = |s| start + Duration::from_secs(s);
        let mut offset = Offset::default();
        offset.observe(1000 * MS, at(60));
        assert_eq!(offset.stamps(at(60), at(62)), (2998 * MS, 1998 * MS));
        assert_eq!(offset.stamps(at(2), at(62)), (2998 * MS, 60_060 * MS));
    }

    #[test]
    fn a_clock_that_stood_still_is_followed_within_two_windows() {
        let start = Instant::now();
        let at = |s| start + Duration::from_secs(s);
        let mut offset = Offset::default();
        offset.observe(0, start);
        for s in 3..=10 {
            offset.observe((s - 3) * 1000 * MS, at(s));
        }
        assert_eq!(offset.bench_ns(at(10)), 7000 * MS);
    }
}
