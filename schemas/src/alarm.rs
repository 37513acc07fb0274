//! Conditions that need a person, and what people have done about them.
//!
//! Every alarm is an [`AlarmStatus`], and goes through the same changes. A device's alarms belong to
//! its bench, which judges [`AlarmRule`]s. Those about a whole process belong to the cluster, which
//! makes them of the [`Alarm`]s that processes find.

mod rule;
mod status;

use std::fmt;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::rule::{AlarmAction, AlarmRule, MAX_ALARMS_OF_DEVICE};
pub use self::status::{AlarmChange, AlarmEvent, AlarmOrder, AlarmState, AlarmStatus, Shelf};
pub use self::status::{MAX_SHELF_MS, unknown_alarm};
use crate::display::word;
use crate::{Digest, Name};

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
    /// An instrument has not confirmed its safe state.
    Stop,
    /// A reading breaks a rule, or is missing.
    Reading,
    /// No member is linked to a bench.
    Offline,
    /// A data folder's disk is nearly full.
    Disk,
    /// Samples were dropped or lost.
    History,
    /// Notifications do not reach a receiver.
    Receiver,
    /// The record contradicts the checkpoint that a bench keeps.
    Witness,
    /// The time-stamping authority gives no stamps.
    TimeStamp,
}

impl AlarmKind {
    pub const ALL: [Self; 12] = [
        Self::Damage,
        Self::Divergence,
        Self::Clock,
        Self::Certificate,
        Self::Stop,
        Self::Reading,
        Self::Offline,
        Self::Disk,
        Self::History,
        Self::Receiver,
        Self::Witness,
        Self::TimeStamp,
    ];

    /// Whether stored data is in doubt, so that a process may refuse to serve.
    pub fn is_about_integrity(self) -> bool {
        matches!(self, Self::Damage | Self::Divergence)
    }

    /// That of an alarm which no rule gives another.
    pub fn severity(self) -> Severity {
        match self {
            Self::Clock | Self::Certificate | Self::History | Self::TimeStamp => Severity::Minor,
            _ => Severity::Major,
        }
    }
}

/// From the least to the most urgent.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Info,
    Minor,
    #[default]
    Major,
}

/// Something wrong with a process, as it is found now. It lasts until its cause has ended.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Alarm {
    pub kind: AlarmKind,
    /// The bench, member or receiver that it is about.
    pub process: Name,
    /// Tells it from the process's other findings of this kind, such as by naming a file. It stays
    /// the same while the cause lasts, and is empty for the usual one.
    pub part: String,
    /// What was found, with the file's name if it is about one.
    pub message: String,
    /// What an operator should do.
    pub remedy: String,
}

impl Alarm {
    /// `PROCESS:KIND`, and then `:PART` if it has one.
    pub fn id(&self) -> String {
        let id = format!("{}:{}", self.process, word(&self.kind));
        match self.part.as_str() {
            "" => id,
            part => format!("{id}:{part}"),
        }
    }

    /// The `part` of a finding about this file or folder, short enough to type.
    pub fn part_for(path: &Path) -> String {
        let name = path.file_name().unwrap_or_default();
        let digest = Digest::of_bytes(name.as_encoded_bytes());
        digest.hex().chars().take(8).collect()
    }
}

impl fmt::Display for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}. {}", self.process, self.message, self.remedy)
    }
}
