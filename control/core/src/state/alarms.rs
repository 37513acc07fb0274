//! The facility's own alarms, a copy of each bench's, and the receivers of notifications.

use std::sync::Arc;

use fabric_schemas::alarm::{AlarmChange, AlarmStatus};
use fabric_schemas::notify::Receiver;
use fabric_schemas::{Code, MhsError, Name};
use serde::{Deserialize, Serialize};

use super::limits::{MAX_ALARMS, MAX_RECEIVERS};
use super::{Change, Effects, Outcome, RowKey, State};

/// An alarm's process and id.
pub type AlarmKey = (Name, String);

/// An alarm as a change has left it.
#[derive(Clone, Serialize, Deserialize)]
pub struct AlarmUpdate {
    pub alarm: Arc<AlarmStatus>,
    /// Nothing of it is left to keep.
    pub is_gone: bool,
}

impl From<&AlarmChange> for AlarmUpdate {
    fn from(change: &AlarmChange) -> Self {
        Self {
            alarm: Arc::new(change.alarm.clone()),
            is_gone: change.ends_alarm(),
        }
    }
}

impl From<&AlarmChange> for Change {
    fn from(change: &AlarmChange) -> Self {
        Self::Alarm(change.into())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ReceiverEntry {
    pub receiver: Receiver,
    /// It has been told of all that concerns it in the facility chain up to this `seq`.
    pub told_to: u64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReceiverChange {
    Set(Box<Receiver>),
    Remove(Name),
    Told(Name, u64),
}

pub fn unknown_receiver(name: &Name) -> MhsError {
    let message = format!("there is no receiver named {name}");
    MhsError::new(Code::InvalidParams, message)
        .reason("receiver_unknown")
        .remedy("`labfabric notify list` shows the receivers.")
}

pub fn key_of(alarm: &AlarmStatus) -> AlarmKey {
    (alarm.process.clone(), alarm.id.clone())
}

impl State {
    /// One of the facility's own. It takes effect only on the revision that its proposer saw, so
    /// an acknowledgement and a clearing that cross cannot undo each other.
    pub(super) fn change_alarm(&mut self, update: AlarmUpdate, effects: &mut Effects) -> Outcome {
        let held = self.alarms.get(&key_of(&update.alarm));
        let is_next = update.alarm.revision == held.map_or(0, |it| it.revision) + 1;
        match is_next && self.keep_alarm(update, effects) {
            true => Outcome::Done,
            false => Outcome::Unchanged,
        }
    }

    /// False if there is no room. Copies for devices that are gone make way first.
    pub(super) fn keep_alarm(&mut self, update: AlarmUpdate, effects: &mut Effects) -> bool {
        let key = key_of(&update.alarm);
        let alarms = Arc::make_mut(&mut self.alarms);
        let held = alarms.remove(&key);
        if held.is_none() && alarms.len() >= MAX_ALARMS {
            let is_orphan = |alarm: &AlarmStatus| {
                (alarm.device_id.as_ref()).is_some_and(|id| !self.directory.contains_key(id))
            };
            let orphans = alarms.extract_if(.., |_, alarm| is_orphan(alarm));
            (effects.changed).extend(orphans.map(|(key, _)| RowKey::Alarm(key)));
        }
        let has_room = alarms.len() < MAX_ALARMS;
        if has_room && !update.is_gone {
            alarms.insert(key.clone(), update.alarm);
        }
        effects.changed.insert(RowKey::Alarm(key));
        has_room
    }

    pub(super) fn change_receiver(
        &mut self,
        change: ReceiverChange,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let head = self.facility()?.head.seq;
        let (name, entry) = match change {
            ReceiverChange::Set(receiver) => {
                let held = self.receivers.get(&receiver.name);
                if held.is_none() && self.receivers.len() >= MAX_RECEIVERS {
                    let message = format!("a facility has {MAX_RECEIVERS} receivers at most");
                    return Err(MhsError::new(Code::InvalidParams, message));
                }
                // One whose address is put right still gets what it has missed.
                let told_to = held.map_or(head, |it| it.told_to);
                let receiver = *receiver;
                let name = receiver.name.clone();
                (name, Some(ReceiverEntry { receiver, told_to }))
            }
            ReceiverChange::Remove(name) if !self.receivers.contains_key(&name) => {
                return Err(unknown_receiver(&name));
            }
            ReceiverChange::Remove(name) => (name, None),
            ReceiverChange::Told(name, told_to) => {
                let Some(held) = self.receivers.get(&name).filter(|it| it.told_to < told_to) else {
                    return Ok(Outcome::Unchanged);
                };
                let receiver = held.receiver.clone();
                (name, Some(ReceiverEntry { receiver, told_to }))
            }
        };
        let receivers = Arc::make_mut(&mut self.receivers);
        match entry {
            Some(entry) => receivers.insert(name.clone(), Arc::new(entry)),
            None => receivers.remove(&name),
        };
        effects.changed.insert(RowKey::Receiver(name));
        Ok(Outcome::Done)
    }
}
