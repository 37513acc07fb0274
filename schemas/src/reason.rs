//! The reasons that people give for stops, lockouts and other decisions.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::secrets::redact;
use crate::stop::MAX_REASON_CHARS;

/// Why someone did something, as it stands in the record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Reason(String);

impl TryFrom<String> for Reason {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().chars().count() {
            1..=MAX_REASON_CHARS => Ok(Self(redact(text.trim()))),
            _ => Err(format!(
                "give a reason of 1 to {MAX_REASON_CHARS} characters"
            )),
        }
    }
}

impl Default for Reason {
    fn default() -> Self {
        Self("no reason given".to_owned())
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
