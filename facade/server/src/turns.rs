//! Numbers the labelled calls whose callers do not count them, such as the command line's.

use std::sync::atomic::{AtomicU64, Ordering};

use fabric_facade::{Endpoint, Role};
use fabric_schemas::data::Turn;

#[derive(Default)]
pub struct Turns {
    last: AtomicU64,
}

impl Turns {
    /// Members number by the facility's time, so a caller may go from one to another. A bench's
    /// own endpoint has only its own clock, so it counts apart from all others.
    pub fn next(&self, endpoint: &dyn Endpoint) -> Turn {
        let now_us = endpoint.now().as_ms().saturating_mul(1000);
        self.last.fetch_max(now_us, Ordering::Relaxed);
        Turn {
            number: self.last.fetch_add(1, Ordering::Relaxed),
            client: match endpoint.role() {
                Role::Member(_) => None,
                Role::Bench(name) => Some(format!("bench:{name}")),
            },
        }
    }
}
