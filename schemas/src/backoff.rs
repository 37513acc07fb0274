//! The pauses between attempts at something that keeps failing.

use std::time::Duration;

use crate::ids::random_bytes;

/// Exponential back-off with jitter.
///
/// The ceiling doubles from `first` up to `longest`. Each delay falls between half the ceiling and
/// all of it, so processes that failed together do not all try again together.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    ceiling: Duration,
    jitter: fastrand::Rng,
}

impl Backoff {
    /// The same seed gives the same delays.
    pub fn new(first: Duration, longest: Duration, seed: u64) -> Self {
        let first = first.min(longest);
        Self {
            first,
            longest,
            ceiling: first,
            jitter: fastrand::Rng::with_seed(seed),
        }
    }

    /// Seeded by the operating system, so not for code that a simulation runs.
    pub fn random(first: Duration, longest: Duration) -> Self {
        Self::new(first, longest, u64::from_le_bytes(random_bytes()))
    }

    pub fn next_delay(&mut self) -> Duration {
        let half = self.ceiling / 2;
        self.ceiling = self.ceiling.saturating_mul(2).min(self.longest);
        half + half.mul_f64(self.jitter.f64())
    }

    /// Starts again from the shortest delay, after an attempt has succeeded.
    pub fn reset(&mut self) {
        self.ceiling = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backoff(seed: u64) -> Backoff {
        Backoff::new(Duration::from_millis(100), Duration::from_secs(1), seed)
    }

    #[test]
    fn delays_double_up_to_the_longest_and_start_again_after_a_reset() {
        for seed in 0..100 {
            let mut backoff = backoff(seed);
            for _ in 0..2 {
                for ceiling_ms in [100, 200, 400, 800, 1000, 1000] {
                    let delay_ms = backoff.next_delay().as_millis();
                    assert!((ceiling_ms / 2..=ceiling_ms).contains(&delay_ms));
                }
                backoff.reset();
            }
        }
    }

    #[test]
    fn the_seed_decides_the_jitter() {
        assert_eq!(backoff(1).next_delay(), backoff(1).next_delay());
        assert_ne!(backoff(1).next_delay(), backoff(2).next_delay());
    }
}
