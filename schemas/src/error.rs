//! The error object of JSON-RPC answers and of receipts.

mod code;

use std::fmt;
use std::ops::{Deref, DerefMut};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::code::Code;
use crate::json::{self, Object};
use crate::manifest::InterlockReading;
use crate::secrets::{redact, redact_value};

/// A refusal or failure, with its registered code and what to do next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct MhsError(Box<ErrorBody>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    #[serde(rename = "mhs_code")]
    pub code: Code,
    pub message: String,
    #[serde(default)]
    pub retryable: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub current_revision: Option<u64>,
    #[serde(default, skip_serializing_if = "Object::is_empty")]
    pub details: Object,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interlocks: Vec<InterlockReading>,
    #[serde(default)]
    pub remediation: String,
}

impl MhsError {
    /// The reason of every error that damage to stored data causes.
    pub const DAMAGED: &str = "damaged";

    /// An error with its code's usual `retryable` and remediation.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Box::new(ErrorBody {
            message: message.into(),
            retryable: code.retryable(),
            current_revision: None,
            details: Object::new(),
            interlocks: Vec::new(),
            remediation: code.remediation().to_owned(),
            code,
        }))
    }

    pub fn detail(mut self, name: &str, value: impl Serialize) -> Self {
        self.details.insert(name.to_owned(), json::to_value(&value));
        self
    }

    /// Refines the code with `details.reason`.
    pub fn reason(self, reason: &str) -> Self {
        self.detail("reason", reason)
    }

    pub fn remedy(mut self, remediation: impl Into<String>) -> Self {
        self.remediation = remediation.into();
        self
    }

    /// Marks a refusal that acted on nothing as safe to repeat.
    pub fn may_retry(mut self) -> Self {
        self.retryable = true;
        self
    }

    /// An error may quote its request, and someone may have put a token in the wrong place.
    pub fn redacted(mut self) -> Self {
        self.message = redact(&self.message);
        self.remediation = redact(&self.remediation);
        for detail in self.details.values_mut() {
            *detail = redact_value(detail.take());
        }
        self
    }

    pub fn has_reason(&self, reason: &str) -> bool {
        self.details
            .get("reason")
            .is_some_and(|given| given == reason)
    }

    /// Damage may have erased the command from its bench's journal. The bench will never know more
    /// of it, so asking again is of no use.
    pub fn is_unknown_for_damage(&self) -> bool {
        self.code == Code::OutcomeUnknown && self.has_reason(Self::DAMAGED)
    }
}

impl Deref for MhsError {
    type Target = ErrorBody;

    fn deref(&self) -> &ErrorBody {
        &self.0
    }
}

impl DerefMut for MhsError {
    fn deref_mut(&mut self) -> &mut ErrorBody {
        &mut self.0
    }
}

impl fmt::Display for MhsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.message, self.code)
    }
}

impl std::error::Error for MhsError {}
