//! A request that is sent one at a time, and sent again after a failure.

use std::time::{Duration, Instant};

use fabric_schemas::backoff::Backoff;

use super::protocol::{Action, Outbox, Timer};
use crate::Context;

const FIRST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Request {
    phase: Phase,
    /// Present from a failure until the next success.
    backoff: Option<Backoff>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Idle,
    InFlight,
    PausedUntil(Instant),
    Done,
}

impl Request {
    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    pub fn is_in_flight(&self) -> bool {
        self.phase == Phase::InFlight
    }

    pub fn may_begin(&self, now: Instant) -> bool {
        match self.phase {
            Phase::Idle => true,
            Phase::PausedUntil(at) => at <= now,
            Phase::InFlight | Phase::Done => false,
        }
    }

    /// Whether it is to be sent now. If so, it counts as in flight.
    pub fn begin(&mut self, now: Instant) -> bool {
        let begins = self.may_begin(now);
        if begins {
            self.note_sent();
        }
        begins
    }

    pub fn note_sent(&mut self) {
        if !self.is_done() {
            self.phase = Phase::InFlight;
        }
    }

    /// It has succeeded, and may be sent again when there is something new.
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    /// It is never sent again.
    pub fn finish(&mut self) {
        self.phase = Phase::Done;
    }

    /// The pause grows with each failure, up to `longest`.
    pub fn retry(&mut self, longest: Duration, timer: Timer, cx: Context, out: &mut Outbox) {
        let backoff = self
            .backoff
            .get_or_insert_with(|| out.backoff(FIRST_PAUSE, longest));
        let delay = backoff.next_delay();
        self.pause(delay, timer, cx, out);
    }

    pub fn pause(&mut self, length: Duration, timer: Timer, cx: Context, out: &mut Outbox) {
        let at = cx.now + length;
        self.phase = Phase::PausedUntil(at);
        out.push(Action::SetTimer(at, timer));
    }

    /// Ends the pause after a failure.
    pub fn skip_pause(&mut self) {
        if let Phase::PausedUntil(_) = self.phase {
            self.phase = Phase::Idle;
        }
    }
}
