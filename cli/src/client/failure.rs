//! Exit codes (CORE-137), and errors as a person or a script is shown them (TPT-052).

use std::fmt;
use std::process::ExitCode;

use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError, Object};
use fabric_source::Mistake;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::output;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Refused = 1,
    Usage = 2,
    Transport = 3,
    Denied = 4,
    /// Beyond CORE-137: `doctor` found only warnings, or evidence is sound but not whole.
    Warned = 5,
    Interrupted = 130,
}

impl Exit {
    /// A receipt counts by its status, unless it records a refusal to authorise.
    pub fn of_receipt(status: Status, error: Option<&MhsError>) -> Self {
        match status {
            Status::Completed | Status::Accepted | Status::Running => Self::Success,
            Status::Rejected if error.is_some_and(|e| e.code.area() == "AUTH") => Self::Denied,
            _ => Self::Refused,
        }
    }

    /// For several devices: success if each had it, else the code that all failures share.
    pub fn of_all(exits: impl IntoIterator<Item = Self>) -> Self {
        (exits.into_iter().filter(|exit| *exit != Self::Success))
            .reduce(|a, b| if a == b { a } else { Self::Refused })
            .unwrap_or(Self::Success)
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// A command that ends without a result.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(super) exit: Exit,
    pub(super) error: MhsError,
}

pub(super) type Outcome = Result<Exit, Failure>;

impl Failure {
    pub(super) fn usage(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::of_argument(MhsError::new(Code::InvalidParams, message).remedy(remedy))
    }

    /// An error about something that the user gave, found before anything was sent.
    pub(super) fn of_argument(error: MhsError) -> Self {
        let exit = match error.code.area() {
            "AUTH" => Exit::Denied,
            _ => Exit::Usage,
        };
        Self { exit, error }
    }

    pub(super) fn interrupted(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            exit: Exit::Interrupted,
            error: MhsError::new(Code::OutcomeAborted, message).remedy(remedy),
        }
    }

    /// Says which file or device the error is about.
    pub(super) fn about(mut self, subject: impl fmt::Display) -> Self {
        self.error.message = format!("{subject}: {}", self.error.message);
        self
    }

    /// Prints it: for a script on stdout, for a person on stderr.
    pub fn report(&self, json: bool) -> ExitCode {
        if json {
            output::json(&json!({ "error": self }));
        } else {
            self.explain();
        }
        self.exit.into()
    }

    pub(super) fn explain(&self) {
        output::note(format!("error: {}", self.reason()));
        if !self.error.remediation.is_empty() {
            output::note(format!("  {}", self.error.remediation));
        }
    }

    /// A mistake on the command line needs no code beside it.
    fn reason(&self) -> String {
        match self.exit {
            Exit::Usage | Exit::Interrupted => self.error.message.clone(),
            _ => self.error.to_string(),
        }
    }
}

impl From<MhsError> for Failure {
    fn from(mut error: MhsError) -> Self {
        let exit = match (&error.code, error.code.area()) {
            (Code::OutcomeTimeout | Code::OutcomeUnknown, _) | (_, "TRANSPORT") => Exit::Transport,
            (_, "AUTH") => Exit::Denied,
            _ => Exit::Refused,
        };
        // What goes wrong with a sign-in comes with better advice.
        let is_plain = !error.details.contains_key("reason") || error.has_reason("token_revoked");
        if error.code == Code::Unauthenticated && is_plain {
            error = error.remedy("Run `labfabric login`, or give this facility's token with --token-file FILE or MHS_TOKEN.");
        }
        Self { exit, error }
    }
}

impl From<Mistake> for Failure {
    fn from(mistake: Mistake) -> Self {
        Self::usage(mistake.to_string(), "")
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{}. {}", self.reason(), self.error.remediation);
        f.write_str(&output::plain(text.trim_end()))
    }
}

impl std::error::Error for Failure {}

impl Serialize for Failure {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Printed<'a> {
            mhs_code: &'a Code,
            message: &'a str,
            retryable: bool,
            data: &'a Object,
            remediation: &'a str,
        }
        let printed = Printed {
            mhs_code: &self.error.code,
            message: &self.error.message,
            retryable: self.error.retryable,
            data: &self.error.details,
            remediation: &self.error.remediation,
        };
        printed.serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_answer_is_told_from_an_unknown_receipt_and_from_a_refusal() {
        let error = |code| MhsError::new(code, "");
        for (code, exit) in [
            (Code::OutcomeUnknown, Exit::Transport),
            (Code::Unavailable, Exit::Transport),
            (Code::DeviceOffline, Exit::Refused),
            (Code::Forbidden, Exit::Denied),
        ] {
            assert_eq!(Failure::from(error(code)).exit, exit);
        }
        let receipt = |status, code| Exit::of_receipt(status, Some(&error(code)));
        assert_eq!(
            receipt(Status::Unknown, Code::OutcomeUnknown),
            Exit::Refused
        );
        assert_eq!(
            receipt(Status::Rejected, Code::HardwareDisabled),
            Exit::Denied
        );
    }

    #[test]
    fn several_devices_give_the_code_that_their_failures_share() {
        use Exit::*;
        assert_eq!(Exit::of_all([Success, Success]), Success);
        assert_eq!(Exit::of_all([Transport, Success, Transport]), Transport);
        assert_eq!(Exit::of_all([Transport, Denied, Transport]), Refused);
    }
}
