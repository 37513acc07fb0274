//! Whether to send a step's command again, and when its failure is final.

use std::time::{Duration, Instant};

use fabric_schemas::backoff::Backoff;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, MhsError};

use super::io::Io;
use crate::state::{AttemptResult, is_still_running};

/// No copy of a command acts later than this after it was sent.
pub const COMMAND_DEADLINE: Duration = Duration::from_secs(20);
/// The reason of a refusal for an approval that nobody gave in time.
pub(super) const APPROVAL_LAPSED: &str = "approval_lapsed";
/// The reason with which a step ends because its plan has turned to something else.
pub(super) const CALLED_OFF: &str = "called_off";
pub(super) const FOLLOW_EVERY: Duration = Duration::from_millis(100);
/// How long a refusal that may pass, or a bench that is away, is waited out.
const RETRY_FOR: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Pauses that grow, until they add up to [`RETRY_FOR`].
pub(super) struct RetryBudget {
    backoff: Backoff,
    spent: Duration,
}

impl RetryBudget {
    pub fn new(io: &mut Io) -> Self {
        Self {
            backoff: io.backoff(FIRST_PAUSE, LONGEST_PAUSE),
            spent: Duration::ZERO,
        }
    }

    /// None once it has run out.
    pub fn next_pause(&mut self) -> Option<Duration> {
        let pause = (self.spent < RETRY_FOR).then(|| self.backoff.next_delay())?;
        self.spent += pause;
        Some(pause)
    }

    fn reset(&mut self) {
        self.backoff.reset();
        self.spent = Duration::ZERO;
    }
}

/// What came of one try at a command.
pub(super) enum Tried {
    Receipt(Box<Receipt>),
    /// Nothing was sent.
    Refused(MhsError),
    /// A copy was sent, and its answer is missing.
    AnswerLost(MhsError),
    /// The bench could not be asked about an earlier copy.
    Unreachable(MhsError),
}

pub(super) enum Next {
    TryAgain(Duration),
    End(AttemptResult),
    /// A refusal, which stands only if the bench has run no copy by that time.
    ConfirmAt(Instant, AttemptResult),
}

pub(super) fn called_off() -> MhsError {
    MhsError::new(Code::OutcomeAborted, "the plan ended during this step").reason(CALLED_OFF)
}

pub(super) fn outcome_unknown(cause: &MhsError) -> AttemptResult {
    let message = format!("the command may have acted, and {}", cause.message);
    let error = MhsError::new(Code::OutcomeUnknown, message).reason("bench_unreachable");
    AttemptResult::by_error(Status::Unknown, error)
}

pub(super) struct Retries {
    budget: RetryBudget,
    bench_may_have_it: bool,
    /// Until when a copy that got no answer may act.
    lost_copy_until: Option<Instant>,
}

impl Retries {
    pub fn new(io: &mut Io) -> Self {
        Self {
            budget: RetryBudget::new(io),
            bench_may_have_it: false,
            lost_copy_until: None,
        }
    }

    pub fn bench_may_have_it(&self) -> bool {
        self.bench_may_have_it
    }

    /// A copy has been sent by `now`, here or by an earlier leader, and nobody has its answer.
    pub fn note_lost_copy(&mut self, now: Instant) {
        // The search for the first lost copy gets the whole budget, whatever refusals have used.
        if self.lost_copy_until.is_none() {
            self.budget.reset();
        }
        self.bench_may_have_it = true;
        self.lost_copy_until = Some(now + COMMAND_DEADLINE);
    }

    pub fn after(&mut self, tried: Tried, now: Instant) -> Next {
        let (result, may_pass) = match tried {
            Tried::Receipt(receipt) if is_still_running(&receipt) => {
                self.bench_may_have_it = true;
                self.budget.reset();
                return Next::TryAgain(FOLLOW_EVERY);
            }
            Tried::Receipt(receipt) => {
                let is_retryable = receipt.error.as_ref().is_some_and(|it| it.retryable);
                let may_pass = receipt.status == Status::Rejected && is_retryable;
                (AttemptResult::of(&receipt), may_pass)
            }
            Tried::Refused(error) => {
                let final_reasons = ["approval_denied", APPROVAL_LAPSED, CALLED_OFF];
                let is_final = final_reasons.iter().any(|it| error.has_reason(it));
                let may_pass = error.retryable || self.bench_may_have_it && !is_final;
                (AttemptResult::by_error(Status::Rejected, error), may_pass)
            }
            Tried::AnswerLost(error) | Tried::Unreachable(error)
                if error.is_unknown_for_damage() =>
            {
                (AttemptResult::by_error(Status::Unknown, error), false)
            }
            Tried::AnswerLost(error) => {
                self.note_lost_copy(now);
                (outcome_unknown(&error), true)
            }
            Tried::Unreachable(error) => (outcome_unknown(&error), true),
        };
        let pause = may_pass.then(|| self.budget.next_pause()).flatten();
        match (pause, self.lost_copy_until) {
            (Some(pause), _) => Next::TryAgain(pause),
            (None, Some(until)) if result.status == Status::Rejected => {
                Next::ConfirmAt(until, result)
            }
            (None, _) => Next::End(result),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_damage_may_have_erased_is_unknown_at_once() {
        let after = |tried| {
            let mut retries = Retries {
                budget: RetryBudget {
                    backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE, 1),
                    spent: Duration::ZERO,
                },
                bench_may_have_it: false,
                lost_copy_until: None,
            };
            retries.after(tried, Instant::now())
        };
        let unknown = || MhsError::new(Code::OutcomeUnknown, "it may have acted");
        for tried in [Tried::AnswerLost, Tried::Unreachable] {
            let next = after(tried(unknown().reason(MhsError::DAMAGED)));
            assert!(matches!(next, Next::End(it) if it.status == Status::Unknown));
            assert!(matches!(after(tried(unknown())), Next::TryAgain(_)));
        }
    }
}
