//! When a call may go to another member, and what to report if none serves it.

use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError, RawJson};
use rustls::CertificateError;
use serde::Deserialize;
use serde_json::Value;

use crate::methods::{MethodId, Retry};

/// What one request to one member came to. The texts say why, for a person.
pub(super) enum Attempt<T> {
    Answered(T),
    Refused(MhsError),
    /// No endpoint took the request.
    Unsent(String),
    /// The endpoint's certificate was refused, so nothing was sent.
    Untrusted(CertificateError),
    /// The connection broke, or the answer was unreadable.
    Dropped(String),
    TimedOut,
}

impl<T> Attempt<T> {
    pub fn answer<U>(self) -> Result<T, Attempt<U>> {
        Err(match self {
            Self::Answered(answer) => return Ok(answer),
            Self::Refused(error) => Attempt::Refused(error),
            Self::Unsent(why) => Attempt::Unsent(why),
            Self::Untrusted(fault) => Attempt::Untrusted(fault),
            Self::Dropped(why) => Attempt::Dropped(why),
            Self::TimedOut => Attempt::TimedOut,
        })
    }
}

/// What sending this call twice would do. Of an unknown method, the worst is assumed.
pub(super) fn retry_class(method: &str, params: &Value) -> Retry {
    match MethodId::from_name(method).map(|method| method.info().retry) {
        Some(Retry::ReplaysById) if params["command_id"].is_string() => Retry::Replays,
        Some(Retry::ReplaysById) | None => Retry::Never,
        Some(class) => class,
    }
}

/// The error of a `rejected` receipt whose cause may pass, such as a busy device.
pub(super) fn passing_refusal(result: &RawJson) -> Option<MhsError> {
    #[derive(Deserialize)]
    struct Outcome {
        status: Status,
        error: MhsError,
    }
    let outcome: Outcome = serde_json::from_str(result.get()).ok()?;
    // That an output was cut is said only once, so it must reach the caller as it is.
    let may_pass = outcome.error.retryable && !outcome.error.has_reason(INTERRUPTED);
    (outcome.status == Status::Rejected && may_pass).then_some(outcome.error)
}

fn with_certificate_remedy(error: MhsError, fault: &CertificateError) -> MhsError {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    match fault {
        Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => error
            .reason("certificate_out_of_date")
            .remedy("Check this machine's clock. If it is right, renew the API's certificate."),
        _ => error
            .reason("certificate_untrusted")
            .remedy("Name the API's CA (--ca-file), and use a host name that it certified."),
    }
}

/// The attempts at one call so far.
pub(super) struct Failover {
    retry: Retry,
    command_id: Option<String>,
    /// An attempt may have acted.
    in_doubt: bool,
    /// An attempt's answer never came.
    timed_out: bool,
    /// A member's own word is worth more than the news that another is down.
    refusal: Option<MhsError>,
    certificate_fault: Option<CertificateError>,
    failures: Vec<String>,
}

impl Failover {
    pub fn new(retry: Retry, params: &Value) -> Self {
        Self {
            retry,
            command_id: params["command_id"].as_str().map(str::to_owned),
            in_doubt: false,
            timed_out: false,
            refusal: None,
            certificate_fault: None,
            failures: Vec::new(),
        }
    }

    /// The call's result, or None if the next member should be tried.
    pub fn record<T>(
        &mut self,
        address: &str,
        attempt: Attempt<T>,
        passing_refusal: fn(&T) -> Option<MhsError>,
    ) -> Option<Result<T, MhsError>> {
        let (why, may_have_acted) = match attempt {
            Attempt::Answered(answer) => {
                // This copy was turned away for now, but the earlier one may yet arrive.
                let Some(error) = self.in_doubt.then(|| passing_refusal(&answer)).flatten() else {
                    return Some(Ok(answer));
                };
                return Some(Err(self.conclude(address, error)));
            }
            // It is the bench's own word, and every member would pass on the same.
            Attempt::Refused(error) if error.is_unknown_for_damage() => {
                return Some(Err(error));
            }
            Attempt::Refused(error) => {
                let may_have_acted = match error.code {
                    Code::OutcomeUnknown => true,
                    Code::Unavailable
                    | Code::DeviceOffline
                    | Code::DeviceNotReady
                    | Code::Overloaded => false,
                    _ => return Some(Err(self.conclude(address, error))),
                };
                (self.refusal.insert(error).to_string(), may_have_acted)
            }
            Attempt::Unsent(why) => (why, false),
            Attempt::Untrusted(fault) => {
                let fault = self.certificate_fault.insert(fault);
                (format!("invalid peer certificate: {fault}"), false)
            }
            Attempt::Dropped(why) => (why, true),
            Attempt::TimedOut => {
                self.timed_out = true;
                ("no answer in time".to_owned(), true)
            }
        };
        self.note(address, &why);
        self.in_doubt |= may_have_acted && self.retry != Retry::Harmless;
        (self.in_doubt && self.retry == Retry::Never).then(|| Err(self.unknown()))
    }

    /// The error once every member has been tried.
    pub fn give_up(self) -> MhsError {
        if self.in_doubt {
            return self.unknown();
        }
        self.refusal.unwrap_or_else(|| {
            let message = format!("no endpoint answered: {}", self.failures.join("; "));
            let code = match self.timed_out {
                true => Code::OutcomeTimeout,
                false => Code::Unavailable,
            };
            let error = MhsError::new(code, message).may_retry();
            match &self.certificate_fault {
                Some(fault) => with_certificate_remedy(error, fault),
                None => error.remedy("Check the address, and that the facility is running."),
            }
        })
    }

    fn conclude(&mut self, address: &str, refusal: MhsError) -> MhsError {
        if !self.in_doubt {
            return refusal;
        }
        self.note(address, &refusal.to_string());
        self.unknown()
    }

    fn note(&mut self, address: &str, why: &str) {
        self.failures.push(format!("{address}: {why}"));
    }

    fn unknown(&self) -> MhsError {
        let failures = self.failures.join("; ");
        let message = format!("the call may have acted, but its answer was lost: {failures}");
        let error = MhsError::new(Code::OutcomeUnknown, message).reason("answer_lost");
        match &self.command_id {
            Some(command_id) => error.detail("command_id", command_id),
            None => error.remedy("Look at the present state before you repeat it."),
        }
    }
}
