//! Conditions of the facility itself that need an operator. Each lasts until its cause has ended.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Name;

/// Each kind has its steps in the runbook.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum AlarmKind {
    /// Stored data failed its check, or is missing.
    Damage,
    /// A member's copy of the state differs from the others'.
    Divergence,
    /// A clock disagrees with the facility's time.
    Clock,
    /// A certificate is ending, and somebody must have the next one trusted.
    Certificate,
}

impl AlarmKind {
    pub const ALL: [Self; 4] = [
        Self::Damage,
        Self::Divergence,
        Self::Clock,
        Self::Certificate,
    ];
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Alarm {
    pub kind: AlarmKind,
    /// The bench or member that it is about.
    pub process: Name,
    /// What was found, with the file's name if it is about one.
    pub message: String,
    /// What an operator should do.
    pub remedy: String,
}

impl fmt::Display for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}. {}", self.process, self.message, self.remedy)
    }
}
