//! Keeps the repeat of a call whose answer never arrived from acting again.
//!
//! The cluster keeps the notes (`fabric_access::unanswered`), so they hold at every member and
//! for a new process. This file tells it what became of each call's answer.

use std::collections::VecDeque;
use std::time::Duration;

use fabric_access::unanswered::{CallEvent, CallStep};
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, CommandId, Digest, MhsError, SessionId};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::timeout;

use super::Projection;
use super::host::Host;
use super::reply::{is_overdue, may_have_acted};
use fabric_facade::Document;
use fabric_facade::methods::NoteCall;

/// A repeat waits no longer for the first call's end: its host has already timed out once.
const REPEAT_WAIT_MS: u64 = 2000;
/// An answer waits this long for its note, which covers an election.
const NOTE_WITHIN: Duration = Duration::from_secs(8);
/// Of one token: answers that are remembered in case a cancel has crossed them.
const MAX_ANSWERED: usize = 256;

#[derive(Default)]
pub struct Answers {
    /// By request, oldest first.
    recent: Mutex<VecDeque<(Digest, Attempt)>>,
    /// Shared while a call's end is being noted. A new call waits for that, because it may be
    /// the repeat that follows a cancel.
    noting: RwLock<()>,
}

/// One call that may act.
#[derive(Clone)]
pub struct Attempt {
    /// The id to send. That of the unanswered call, if this one repeats it.
    pub command_id: CommandId,
    pub is_repeat: bool,
    /// The caller brought an id.
    pub is_chosen: bool,
    /// None for a call that is never held back.
    noted: Option<(SessionId, Digest)>,
}

impl Attempt {
    /// For a call that does no harm twice: it measures, or makes a device safe.
    pub fn harmless(chosen: Option<CommandId>) -> Self {
        Self {
            command_id: chosen.unwrap_or_else(CommandId::generate),
            is_repeat: false,
            is_chosen: chosen.is_some(),
            noted: None,
        }
    }

    pub fn deadline_ms(&self, wanted: u64) -> u64 {
        match self.is_repeat {
            true => wanted.min(REPEAT_WAIT_MS),
            false => wanted,
        }
    }

    /// What to note once the host has the answer to a call that acted, or may have.
    fn step_after(&self, receipt: Option<&Receipt>) -> CallStep {
        match receipt {
            // The answer gave no outcome, and the command may well complete.
            None => CallStep::Told,
            Some(receipt) if is_overdue(receipt) => CallStep::Told,
            Some(receipt) if self.is_repeat && (receipt.replayed || self.is_chosen) => {
                CallStep::Told
            }
            Some(receipt) if self.is_repeat || receipt.replayed => CallStep::Dropped,
            Some(_) => CallStep::Answered,
        }
    }
}

impl Projection {
    /// `asked` is the digest of all that the call asks for, in a form that every tool comes to alike.
    pub(super) async fn begin(
        &self,
        session: &SessionId,
        asked: Digest,
        chosen: Option<CommandId>,
    ) -> Result<Attempt, MhsError> {
        let mut attempt = Attempt {
            noted: Some((session.clone(), asked)),
            ..Attempt::harmless(chosen)
        };
        let step = chosen.map_or(CallStep::Begun, |_| CallStep::BegunWithId);
        drop(self.memory.answers.noting.write().await);
        let first = self.note(&attempt, step).await.map_err(not_sent)?;
        if let Some(first) = first.filter(|first| *first != attempt.command_id) {
            (attempt.command_id, attempt.is_repeat) = (first, true);
        }
        Ok(attempt)
    }

    /// The last thing before a call is answered.
    pub(super) async fn finish(
        &self,
        attempt: Attempt,
        outcome: &Result<Document<Receipt>, MhsError>,
        host: &Host,
    ) {
        if attempt.noted.is_none() {
            return;
        }
        let answers = &self.memory.answers;
        let _noting = answers.noting.read().await;
        let receipt = outcome.as_deref().ok();
        // The news of a cut is an answer that must not be lost, like that of a command that acted.
        let tells_of_cut = |it: &Receipt| {
            it.error
                .as_ref()
                .is_some_and(|it| it.has_reason(INTERRUPTED))
        };
        let is_refused =
            receipt.is_some_and(|it| it.status == Status::Rejected && !tells_of_cut(it));
        if is_refused || outcome.as_ref().is_err_and(|error| !may_have_acted(error)) {
            return match (attempt.is_repeat, is_refused) {
                (false, _) => self.try_note(&attempt, CallStep::Answered).await,
                // The bench found the id free, so the first call did not act either.
                (true, true) => self.try_note(&attempt, CallStep::Dropped).await,
                (true, false) => {}
            };
        }
        if !host.listens() {
            // The note's time then counts from now, however long the call has waited.
            return self.try_note(&attempt, CallStep::Begun).await;
        }
        self.try_note(&attempt, attempt.step_after(receipt)).await;
        {
            let mut recent = answers.recent.lock();
            recent.push_back((host.request, attempt.clone()));
            if recent.len() > MAX_ANSWERED {
                recent.pop_front();
            }
        }
        if !host.listens() {
            self.try_note(&attempt, CallStep::Lost).await;
        }
    }

    /// A host that cancels a request ignores its answer, even one that is already on its way.
    pub async fn request_cancelled(&self, request: Digest) {
        let answers = &self.memory.answers;
        let _noting = answers.noting.read().await;
        let crossed = {
            let mut recent = answers.recent.lock();
            let place = recent.iter().rposition(|(it, _)| *it == request);
            place.and_then(|place| recent.remove(place))
        };
        if let Some((_, attempt)) = crossed {
            self.try_note(&attempt, CallStep::Lost).await;
        }
    }

    async fn note(&self, attempt: &Attempt, step: CallStep) -> Result<Option<CommandId>, MhsError> {
        let Some((session, digest)) = &attempt.noted else {
            return Ok(None);
        };
        let event = CallEvent {
            digest: *digest,
            command_id: attempt.command_id,
            step,
        };
        Ok(self.call_in(session, NoteCall(event)).await?.command_id)
    }

    /// A note that could not be removed holds back the next such call, which is the safe mistake.
    async fn try_note(&self, attempt: &Attempt, step: CallStep) {
        let noted = timeout(NOTE_WITHIN, self.note(attempt, step)).await;
        if !matches!(noted, Ok(Ok(_))) {
            tracing::warn!(?step, command_id = %attempt.command_id, "a call's end was not noted");
        }
    }
}

/// Whatever became of the note, no command has been sent.
fn not_sent(error: MhsError) -> MhsError {
    match may_have_acted(&error) {
        true => MhsError::new(Code::Unavailable, error.message.clone()).remedy("Call again."),
        false => error,
    }
}
