//! An endpoint's last moments: calls in flight are answered, and new ones are sent elsewhere.

use std::sync::OnceLock;
use std::time::Duration;

use fabric_schemas::{Code, MhsError};
use tokio::time::{Instant, timeout};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// The usual deadline of a command.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Drain {
    began: OnceLock<Instant>,
    in_flight: TaskTracker,
}

impl Drain {
    /// Refuses what arrived after the drain began. A stop or a cancel never asks.
    pub fn admit(&self, arrived: Instant) -> Result<(), MhsError> {
        if self.began.get().is_none_or(|began| arrived < *began) {
            return Ok(());
        }
        let error = MhsError::new(Code::Unavailable, "this endpoint is shutting down");
        Err(error
            .reason("shutting_down")
            .remedy("Try another member, or this one once it has restarted."))
    }

    /// The drain waits until the token is dropped. Latecomers cannot prolong it.
    pub fn track(&self, arrived: Instant) -> Option<TaskTrackerToken> {
        self.admit(arrived).ok().map(|()| self.in_flight.token())
    }

    pub async fn run(&self) {
        self.began.get_or_init(Instant::now);
        self.in_flight.close();
        if timeout(PATIENCE, self.in_flight.wait()).await.is_err() {
            let calls = self.in_flight.len();
            tracing::warn!(calls, "ending without answering every call");
        }
    }
}
