//! A request that is sent one at a time, and sent again after a failure.

use std::time::Instant;

use super::protocol::{Action, Outbox, Timer};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Request {
    #[default]
    Idle,
    InFlight,
    RetryAt(Instant),
    /// It is never sent again.
    Done,
}

impl Request {
    pub fn may_begin(self, now: Instant) -> bool {
        match self {
            Self::Idle => true,
            Self::RetryAt(at) => at <= now,
            Self::InFlight | Self::Done => false,
        }
    }

    /// Whether it is to be sent now. If so, it counts as in flight.
    pub fn begin(&mut self, now: Instant) -> bool {
        let begins = self.may_begin(now);
        if begins {
            *self = Self::InFlight;
        }
        begins
    }

    pub fn retry_at(&mut self, at: Instant, timer: Timer, out: &mut Outbox) {
        *self = Self::RetryAt(at);
        out.push(Action::SetTimer(at, timer));
    }

    /// Ends the pause after a failure.
    pub fn skip_pause(&mut self) {
        if let Self::RetryAt(_) = self {
            *self = Self::Idle;
        }
    }
}
