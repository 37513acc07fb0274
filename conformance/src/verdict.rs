//! How a test ends.

use fabric_conformance_report::Verdict;

/// `Ok` says what was seen.
pub type Outcome = Step<String>;
pub type Step<T = ()> = Result<T, NotPassed>;

pub enum NotPassed {
    Fail(String),
    /// It should have run, and could not. That blocks its level.
    Blocked(String),
    /// The endpoint declares nothing that it applies to.
    NoSubject(String),
    /// A measurement missed its target.
    Slow(String),
}

/// Fails the test unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($why:tt)*) => {
        if !$holds {
            return Err($crate::verdict::NotPassed::Fail(format!($($why)*)));
        }
    };
}
pub(crate) use ensure;

pub fn no_subject(why: &str) -> NotPassed {
    NotPassed::NoSubject(why.to_owned())
}

pub fn blocked(why: &str) -> NotPassed {
    NotPassed::Blocked(why.to_owned())
}

/// The verdict, whether the test was required, and its detail.
pub fn judge(outcome: Outcome) -> (Verdict, bool, String) {
    match outcome {
        Ok(seen) => (Verdict::Pass, true, seen),
        Err(NotPassed::Fail(why)) => (Verdict::Fail, true, why),
        Err(NotPassed::Blocked(why)) => (Verdict::Skip, true, format!("could not run: {why}")),
        Err(NotPassed::NoSubject(why)) => (Verdict::Skip, false, why),
        Err(NotPassed::Slow(why)) => (Verdict::Warn, false, why),
    }
}
