//! One alarm from its raising to its acknowledgement.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Alarm, AlarmAction, AlarmKind, AlarmRule, Severity};
use crate::custody::OperatorNote;
use crate::reason::Reason;
use crate::time::CLOCK_TOLERANCE;
use crate::{Code, DeviceId, MhsError, Name, Timestamp, json};

/// Thirty days.
pub const MAX_SHELF_MS: u64 = 30 * 86_400_000;
const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AlarmState {
    Ok,
    Active,
    /// Its cause lasts, and somebody knows.
    Acknowledged,
    /// Its cause has ended, and nobody has acknowledged it.
    Unacknowledged,
    /// The reading is missing, or its bench cannot be asked.
    NoData,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AlarmStatus {
    pub id: String,
    pub kind: AlarmKind,
    pub state: AlarmState,
    pub severity: Severity,
    /// The bench, member or receiver that it is about.
    pub process: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device_id: Option<DeviceId>,
    /// What was found when it was last raised.
    pub message: String,
    /// What a person should do.
    pub guidance: String,
    /// Present from its raising until it is `ok` again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub raised_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acknowledged: Option<OperatorNote>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shelved: Option<Shelf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<AlarmRule>,
    /// How many of its changes have been recorded.
    pub revision: u64,
}

/// Nobody is notified of a shelved alarm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Shelf {
    pub note: OperatorNote,
    pub until: Timestamp,
    /// Its `safe` or `stop` is held back too.
    pub suspends_action: bool,
}

/// What an operator does to an alarm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlarmOrder {
    Set(Box<AlarmRule>),
    Remove,
    Acknowledge(Reason),
    /// For no time, it takes the alarm off the shelf.
    Shelve {
        for_ms: u64,
        suspends_action: bool,
        reason: Reason,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlarmEvent {
    Set,
    Removed,
    Raised,
    Cleared,
    Acknowledged,
    Shelved,
    Unshelved,
}

/// The input of an alarm's receipt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AlarmChange {
    pub event: AlarmEvent,
    /// As it is afterwards.
    pub alarm: AlarmStatus,
    /// The operator's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

impl AlarmChange {
    pub const CLASS: &str = "x-cap.labfabric.alarm.v1";

    /// Whether nothing of the alarm is left to keep.
    pub fn ends_alarm(&self) -> bool {
        let alarm = &self.alarm;
        let is_idle = alarm.rule.is_none() && !alarm.is_raised() && alarm.shelved.is_none();
        self.event == AlarmEvent::Removed || is_idle
    }
}

pub fn unknown_alarm(id: &str) -> MhsError {
    let message = format!("there is no alarm `{}`", json::abridge(id, 200));
    MhsError::new(Code::InvalidParams, message)
        .reason("alarm_unknown")
        .remedy("`labfabric alarm list` shows the alarms.")
}

impl AlarmStatus {
    /// One that has not been raised.
    pub fn new(id: String, kind: AlarmKind, process: Name) -> Self {
        Self {
            id,
            kind,
            state: AlarmState::Ok,
            severity: kind.severity(),
            process,
            device_id: None,
            message: String::new(),
            guidance: String::new(),
            raised_at: None,
            acknowledged: None,
            shelved: None,
            rule: None,
            revision: 0,
        }
    }

    /// An active alarm for each finding. Its id does not depend on what else has been found, so what
    /// an operator says of one alarm never passes to another.
    pub fn of_findings(findings: Vec<Alarm>, now: Timestamp) -> Vec<Self> {
        let mut alarms = BTreeMap::new();
        for found in findings {
            let id = found.id();
            let mut alarm = Self::new(id.clone(), found.kind, found.process);
            alarm.raise(AlarmState::Active, &found.message, now);
            alarm.guidance = json::abridge(&found.remedy, MAX_MESSAGE_CHARS);
            alarms.entry(id).or_insert(alarm);
        }
        alarms.into_values().collect()
    }

    /// Its device as `bench/device`, or else its process.
    pub fn subject(&self) -> &str {
        (self.device_id.as_ref()).map_or(self.process.as_str(), DeviceId::path)
    }

    /// Its cause lasts, or it waits for an acknowledgement.
    pub fn is_raised(&self) -> bool {
        self.raised_at.is_some()
    }

    pub fn has_cause(&self) -> bool {
        self.is_raised() && self.state != AlarmState::Unacknowledged
    }

    pub fn needs_attention(&self) -> bool {
        self.is_raised() && self.acknowledged.is_none() && self.shelved.is_none()
    }

    /// What it does to its device as things stand.
    pub fn present_action(&self) -> AlarmAction {
        let is_suspended = self.shelved.as_ref().is_some_and(|it| it.suspends_action);
        match &self.rule {
            Some(rule) if self.has_cause() && !is_suspended => rule.action,
            _ => AlarmAction::Notify,
        }
    }

    /// `state` is `Active` or `NoData`. An earlier acknowledgement was of something else.
    pub fn raise(&mut self, state: AlarmState, message: &str, now: Timestamp) {
        if self.acknowledged.take().is_some() || !self.is_raised() {
            self.raised_at = Some(now);
        }
        self.state = state;
        self.message = json::abridge(message, MAX_MESSAGE_CHARS);
    }

    pub fn clear(&mut self) {
        let latches = self.rule.as_ref().is_some_and(|rule| rule.latch);
        match latches && self.acknowledged.is_none() {
            true => self.state = AlarmState::Unacknowledged,
            false => self.return_to_ok(),
        }
    }

    fn return_to_ok(&mut self) {
        (self.state, self.raised_at, self.acknowledged) = (AlarmState::Ok, None, None);
    }

    /// For a listing, when nobody can say how it stands now.
    pub fn without_data(mut self, why: &str) -> Self {
        self.message = match self.is_raised() {
            true => format!("{why}; before that, {}", self.message),
            false => why.to_owned(),
        };
        self.state = AlarmState::NoData;
        self
    }

    /// Takes it off the shelf if its time is up, or if the clock has been set back.
    pub fn end_shelf(&mut self, now: Timestamp) -> Option<AlarmChange> {
        let has_ended = |it: &mut Shelf| now >= it.until || now.plus(CLOCK_TOLERANCE) < it.note.at;
        self.shelved.take_if(has_ended)?;
        Some(self.record(AlarmEvent::Unshelved))
    }

    /// Carries out an operator's order. None if it changes nothing.
    pub fn obey(&mut self, order: AlarmOrder, by: &str, at: Timestamp) -> Option<AlarmChange> {
        let note = |reason: &Reason| OperatorNote {
            by: by.to_owned(),
            at,
            reason: reason.clone(),
        };
        let (event, reason) = match order {
            AlarmOrder::Set(rule) if self.rule.as_ref() == Some(&*rule) => return None,
            AlarmOrder::Set(rule) => {
                (self.severity, self.guidance) = (rule.severity, rule.guidance.clone());
                self.rule = Some(*rule);
                (AlarmEvent::Set, None)
            }
            AlarmOrder::Remove => (AlarmEvent::Removed, None),
            AlarmOrder::Acknowledge(_) if !self.is_raised() || self.acknowledged.is_some() => {
                return None;
            }
            AlarmOrder::Acknowledge(reason) => {
                self.acknowledged = Some(note(&reason));
                match self.state {
                    AlarmState::Active => self.state = AlarmState::Acknowledged,
                    AlarmState::Unacknowledged => self.return_to_ok(),
                    _ => {}
                }
                (AlarmEvent::Acknowledged, Some(reason))
            }
            AlarmOrder::Shelve {
                for_ms: 0, reason, ..
            } => {
                self.shelved.take()?;
                (AlarmEvent::Unshelved, Some(reason))
            }
            AlarmOrder::Shelve {
                for_ms,
                suspends_action,
                reason,
            } => {
                self.shelved = Some(Shelf {
                    note: note(&reason),
                    until: at.plus(Duration::from_millis(for_ms.min(MAX_SHELF_MS))),
                    suspends_action,
                });
                (AlarmEvent::Shelved, Some(reason))
            }
        };
        Some(AlarmChange {
            reason,
            ..self.record(event)
        })
    }

    /// Counts a change that has just been made, and gives what its receipt says.
    pub fn record(&mut self, event: AlarmEvent) -> AlarmChange {
        self.revision += 1;
        AlarmChange {
            event,
            alarm: self.clone(),
            reason: None,
        }
    }
}

impl fmt::Display for AlarmStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}.", self.subject(), self.message)?;
        match self.guidance.as_str() {
            "" => Ok(()),
            guidance => write!(f, " {guidance}"),
        }
    }
}
