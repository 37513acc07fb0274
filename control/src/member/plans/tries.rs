//! What follows from each try at a step's command. It has no clock and sends nothing.

use std::time::Duration;

use fabric_control_core::state::AttemptResult;
use fabric_control_core::state::is_still_running;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, MhsError};
use tokio::time::Instant;

/// No copy of a command acts later than this after it was sent.
pub const COMMAND_DEADLINE: Duration = Duration::from_secs(20);
pub const FOLLOW_EVERY: Duration = Duration::from_millis(100);
/// The reason of a refusal for an approval that nobody gave in time.
pub const LAPSED: &str = "approval_lapsed";
/// How long a refusal that may pass, or a bench that is away, is waited out.
const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Pauses that grow, until they add up to [`PATIENCE`].
#[derive(Default)]
pub struct Patience(Duration);

impl Patience {
    /// None once it has run out.
    pub fn pause(&mut self) -> Option<Duration> {
        let pause = (self.0 < PATIENCE).then(|| self.0.clamp(FIRST_PAUSE, LONGEST_PAUSE))?;
        self.0 += pause;
        Some(pause)
    }
}

/// What one try at a command came to.
pub enum Try {
    Receipt(Box<Receipt>),
    /// Nothing was sent.
    Refused(MhsError),
    /// A copy was sent, and its answer is missing.
    Lost(MhsError),
    /// The bench could not be asked about an earlier copy.
    Unheard(MhsError),
}

pub enum Next {
    Again(Duration),
    End(AttemptResult),
    /// A refusal, which stands only if the bench has run no copy by that time.
    Confirm(Instant, AttemptResult),
}

#[derive(Default)]
pub struct Tries {
    patience: Patience,
    /// The bench may have the command already.
    pub in_doubt: bool,
    /// Until when a copy that got no answer may act.
    stray_until: Option<Instant>,
}

pub fn unknown(cause: &MhsError) -> AttemptResult {
    let message = format!("the command may have acted, and {}", cause.message);
    let error = MhsError::new(Code::OutcomeUnknown, message).reason("bench_unreachable");
    AttemptResult::by_error(Status::Unknown, error)
}

impl Tries {
    /// A copy has been sent by `now`, here or by an earlier leader, and nobody has its answer.
    pub fn note_stray(&mut self, now: Instant) {
        // Time that went on refusals is not taken from the search for this copy.
        if self.stray_until.is_none() {
            self.patience = Patience::default();
        }
        (self.in_doubt, self.stray_until) = (true, Some(now + COMMAND_DEADLINE));
    }

    pub fn after(&mut self, tried: Try, now: Instant) -> Next {
        let (ending, may_pass) = match tried {
            Try::Receipt(receipt) if is_still_running(&receipt) => {
                (self.in_doubt, self.patience) = (true, Patience::default());
                return Next::Again(FOLLOW_EVERY);
            }
            Try::Receipt(receipt) => {
                let is_retryable = receipt.error.as_ref().is_some_and(|it| it.retryable);
                let may_pass = receipt.status == Status::Rejected && is_retryable;
                (AttemptResult::of(&receipt), may_pass)
            }
            Try::Refused(error) => {
                let is_final = error.has_reason("approval_denied") || error.has_reason(LAPSED);
                let may_pass = error.retryable || self.in_doubt && !is_final;
                (AttemptResult::by_error(Status::Rejected, error), may_pass)
            }
            Try::Lost(error) => {
                self.note_stray(now);
                (unknown(&error), true)
            }
            Try::Unheard(error) => (unknown(&error), true),
        };
        let pause = may_pass.then(|| self.patience.pause()).flatten();
        match (pause, self.stray_until) {
            (Some(pause), _) => Next::Again(pause),
            (None, Some(until)) if ending.status == Status::Rejected => {
                Next::Confirm(until, ending)
            }
            (None, _) => Next::End(ending),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offline() -> Try {
        Try::Refused(MhsError::new(Code::DeviceOffline, "it is away"))
    }

    fn lost() -> Try {
        Try::Lost(MhsError::new(Code::OutcomeUnknown, "no answer came"))
    }

    /// Has each try refused, until `limit` has passed or the tries end.
    fn refuse(tries: &mut Tries, now: &mut Instant, limit: Duration) -> Option<Next> {
        let until = *now + limit;
        while *now < until {
            match tries.after(offline(), *now) {
                Next::Again(pause) => *now += pause,
                end => return Some(end),
            }
        }
        None
    }

    #[test]
    fn refusals_alone_end_as_rejected() {
        let end = refuse(&mut Tries::default(), &mut Instant::now(), 2 * PATIENCE);
        assert!(matches!(end, Some(Next::End(it)) if it.status == Status::Rejected));
    }

    #[test]
    fn no_refusal_stands_while_a_lost_copy_may_still_act() {
        let (mut tries, mut now) = (Tries::default(), Instant::now());
        let mut lost_at = now;
        // The first loss renews the patience, and the second does not.
        for _ in 0..2 {
            assert!(refuse(&mut tries, &mut now, PATIENCE - 3 * LONGEST_PAUSE).is_none());
            assert!(matches!(tries.after(lost(), now), Next::Again(_)));
            lost_at = now;
        }
        let end = refuse(&mut tries, &mut now, PATIENCE);
        assert!(now < lost_at + COMMAND_DEADLINE);
        assert!(matches!(end, Some(Next::Confirm(at, _)) if at == lost_at + COMMAND_DEADLINE));
    }

    #[test]
    fn a_denied_approval_does_not_rule_out_an_earlier_leaders_copy() {
        let (mut tries, now) = (Tries::default(), Instant::now());
        tries.note_stray(now);
        let denied = MhsError::new(Code::ApprovalRequired, "no").reason("approval_denied");
        assert!(matches!(
            tries.after(Try::Refused(denied), now),
            Next::Confirm(..)
        ));
    }
}
