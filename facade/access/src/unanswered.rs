//! Calls whose answer is not known to have reached their caller.
//!
//! An MCP host that loses an answer sends the call again, with no command id or with a new one,
//! perhaps to a new process or another member. So each call is noted before it acts, and the note
//! is removed when it is answered. A call that finds a note takes that call's command id, which
//! makes it a replay at the bench. Notes stand in sessions, which every member has.

use std::collections::BTreeMap;
use std::time::Duration;

use fabric_schemas::{CommandId, Digest, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How long after its last change a note still holds a repeat back.
pub const NOTE_LIFETIME: Duration = Duration::from_secs(3600);
/// Of one session. The oldest makes way.
pub const MAX_NOTES: usize = 64;

/// What has happened to a call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CallEvent {
    /// Of what the call asks for. Its repeats have the same.
    pub digest: Digest,
    /// The call's own id as it begins, and afterwards the id that it was sent with.
    pub command_id: CommandId,
    pub step: CallStep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CallStep {
    /// It is about to be sent, with an id that was made up for it.
    Begun,
    /// It is about to be sent, with an id that its caller chose.
    BegunWithId,
    /// The first call was answered.
    Answered,
    /// The caller was told of the first call, and how to act again on purpose.
    Told,
    /// Nothing is left that a repeat could do twice.
    Dropped,
    /// Its answer did not arrive, though it may have been sent.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub first: CommandId,
    /// The id that the latest repeat brought.
    pub repeat: Option<CommandId>,
    pub is_told: bool,
    pub at: Timestamp,
}

/// One session's notes, by the digest of what was asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UnansweredCalls(BTreeMap<Digest, Note>);

impl FromIterator<(Digest, Note)> for UnansweredCalls {
    fn from_iter<I: IntoIterator<Item = (Digest, Note)>>(notes: I) -> Self {
        Self(notes.into_iter().collect())
    }
}

impl UnansweredCalls {
    pub fn notes(&self) -> impl Iterator<Item = (Digest, Note)> {
        self.0.iter().map(|(digest, note)| (*digest, *note))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The id of the unanswered call that asked for this, if there is one.
    pub fn command_id(&self, digest: &Digest, now: Timestamp) -> Option<CommandId> {
        let note = self.0.get(digest).filter(|note| note.holds(now));
        note.map(|note| note.first)
    }

    pub fn apply(&mut self, event: CallEvent, now: Timestamp) {
        self.0.retain(|_, note| note.holds(now));
        let before = self.0.remove(&event.digest);
        let Some(note) = Note::after(before, event, now) else {
            return;
        };
        let oldest = self.0.iter().min_by_key(|(_, note)| note.at);
        if let Some((&oldest, _)) = oldest.filter(|_| self.0.len() >= MAX_NOTES) {
            self.0.remove(&oldest);
        }
        self.0.insert(event.digest, note);
    }
}

impl Note {
    fn holds(&self, now: Timestamp) -> bool {
        now < self.at.plus(NOTE_LIFETIME)
    }

    fn after(before: Option<Self>, event: CallEvent, at: Timestamp) -> Option<Self> {
        use CallStep::{Answered, Begun, BegunWithId, Dropped, Lost, Told};
        let id = event.command_id;
        let new = Self {
            first: id,
            repeat: None,
            is_told: false,
            at,
        };
        let Some(mut note) = before else {
            return matches!(event.step, Begun | BegunWithId | Lost).then_some(new);
        };
        match (event.step, id == note.first) {
            (BegunWithId, false) if note.is_told && note.repeat != Some(id) => return Some(new),
            (Begun | BegunWithId, false) => note.repeat = Some(id),
            (Begun | BegunWithId, true) => note.repeat = note.repeat.or(Some(id)),
            // A caller that has repeated a call has stopped listening for the first answer.
            (Answered, true) if note.repeat.is_some() => {}
            (Answered | Dropped, true) => return None,
            (Told, true) => note.is_told = true,
            (Lost, true) => note.is_told = false,
            _ => return Some(note),
        }
        note.at = at;
        Some(note)
    }
}

#[cfg(test)]
mod tests {
    use super::CallStep::{Answered, Begun, BegunWithId, Dropped, Lost, Told};
    use super::*;

    fn event(asked: usize, step: CallStep, id: u128) -> CallEvent {
        CallEvent {
            digest: Digest::of_json(&asked),
            command_id: CommandId::from_u128(id),
            step,
        }
    }

    #[test]
    fn a_call_is_sent_with_the_id_of_an_unanswered_one_until_it_is_meant_as_new() {
        let told = [(Begun, 1), (BegunWithId, 2), (Told, 1)];
        let cases: [(&[_], &[_], u128); 10] = [
            (&[(Begun, 1), (Answered, 1)], &[(Begun, 3)], 3),
            (&[(Begun, 1), (Dropped, 1)], &[(Begun, 3)], 3),
            (&[(Begun, 1)], &[(BegunWithId, 3)], 1),
            (&[(Begun, 1), (Answered, 1), (Lost, 1)], &[(Begun, 3)], 1),
            (&[(Begun, 1), (Begun, 2), (Answered, 1)], &[(Begun, 3)], 1),
            (&[(Begun, 1), (Answered, 2)], &[(Begun, 3)], 1),
            (&told, &[(Begun, 3)], 1),
            (&told, &[(BegunWithId, 2)], 1),
            (&told, &[(Lost, 1), (BegunWithId, 3)], 1),
            (&told, &[(BegunWithId, 3)], 3),
        ];
        for (earlier, last, expected) in cases {
            let (mut notes, now) = (UnansweredCalls::default(), Timestamp::default());
            for &(step, id) in earlier.iter().chain(last) {
                notes.apply(event(0, step, id), now);
            }
            let sent = notes.command_id(&Digest::of_json(&0), now);
            let expected = Some(CommandId::from_u128(expected));
            assert_eq!(sent, expected, "{earlier:?} {last:?}");
        }
    }

    #[test]
    fn notes_are_bounded_in_number_and_in_time() {
        let mut notes = UnansweredCalls::default();
        for asked in 0..=MAX_NOTES {
            notes.apply(event(asked, Begun, 1), Timestamp::from_ms(asked as u64));
        }
        let is_held = |asked: usize, now| notes.command_id(&Digest::of_json(&asked), now).is_some();
        let late = Timestamp::from_ms(1).plus(NOTE_LIFETIME);
        assert!(!is_held(0, Timestamp::from_ms(100)));
        assert_eq!((is_held(1, late), is_held(2, late)), (false, true));
    }
}
