//! The journal's part in a recovery from damage.

use std::sync::Arc;

use fabric_node_core::damaged;
use fabric_schemas::chain::Link;
use fabric_schemas::{Code, CommandId, MhsError, Timestamp};
use tokio::sync::watch;

use super::entry::ReceiptRow;
use super::salvage::{RECALLED, RecordedSpan};
use super::{Consent, Counts, Incident, Journal, JournalError, Record};
use super::{artifacts, frames, text_of};

impl Journal {
    /// Follows the latest damage, even if that is over.
    pub fn incidents(&self) -> watch::Receiver<Option<Incident>> {
        self.index.health.incident.subscribe()
    }

    /// The damage that is not over.
    pub fn incident(&self) -> Option<Incident> {
        let incident = self.index.health.incident.borrow();
        incident.as_ref().filter(|it| !it.is_over()).cloned()
    }

    /// False from any damage until the journal has been brought into line with the facility's
    /// record. Until then its chain may have gaps, and places in it may change, so none of it may be
    /// sealed, and it says nothing about a fork.
    pub fn is_sound(&self) -> bool {
        self.incident().is_none()
    }

    pub async fn until_sound(&self) {
        let is_sound = |it: &Option<Incident>| it.as_ref().is_none_or(Incident::is_over);
        let _its_sender_is_ours = self.incidents().wait_for(is_sound).await.is_ok();
    }

    /// For a command that the journal does not know. It fails unless that means that it is new.
    pub(super) fn check_not_lost(&self, command: CommandId) -> Result<(), MhsError> {
        match &*self.index.health.incident.borrow() {
            Some(incident) if incident.awaits_operator() => Err(damaged()),
            Some(incident) if incident.may_have_lost(command, Timestamp::now()) => {
                let message = format!(
                    "nothing was done now: the bench found its journal damaged at {}, and this \
                     `command_id` may be from before its recovery, so it may have acted on it",
                    incident.found_at
                );
                Err(MhsError::new(Code::OutcomeUnknown, message)
                    .reason(MhsError::DAMAGED)
                    .remedy("Check the instrument. To act on purpose, send a new ULID as `command_id`; through MCP, leave it out."))
            }
            _ => Ok(()),
        }
    }

    /// What was found of each damaged artifact that no operator has dealt with.
    pub fn damaged_artifacts(&self) -> Vec<fabric_storage::Damage> {
        let damaged = self.index.health.artifacts.lock();
        damaged.values().cloned().collect()
    }

    /// Returns how many there were.
    pub async fn set_artifacts_aside(&self) -> Result<u64, MhsError> {
        let set_aside = self.step(|index| {
            let names = Vec::from_iter(index.health.artifacts.lock().keys().cloned());
            for name in &names {
                artifacts::set_aside(&*index.disk, name)?;
                index.health.artifacts.lock().remove(name);
            }
            Ok(names.len() as u64)
        });
        set_aside.await.map_err(failed)
    }

    /// Makes room for [`Self::recall`].
    pub async fn begin_recall(&self) -> Result<(), MhsError> {
        self.submit(Record::Checkpoint).await?;
        self.read(|_| Ok(())).await?;
        let begun = self.step(|index| Ok(index.disk.create(RECALLED).map(drop)?));
        begun.await.map_err(failed)
    }

    /// Keeps, for [`Self::merge`], those of the record's receipts of this chain that it lacks.
    pub async fn recall(&self, receipts: Vec<(Link, Arc<str>)>) -> Result<(), MhsError> {
        let kept = self.step(move |index| {
            let mut lacking = Vec::new();
            for (link, body) in receipts {
                if !index.view(|view| view.holds(link))? {
                    let filing = None;
                    lacking.extend(frames::encode(&ReceiptRow { link, filing, body })?);
                }
            }
            let file = index.disk.open(RECALLED)?.ok_or(JournalError::Closed)?;
            let end = file.len()?;
            file.set_len(end + lacking.len() as u64)?;
            Ok(file.write(end, &lacking)?)
        });
        kept.await.map_err(failed)
    }

    /// Fills the chain's gaps with what was recalled, and has it continue `recorded`.
    pub async fn merge(&self, recorded: RecordedSpan) -> Result<Counts, MhsError> {
        let merged = self.writer.merge(recorded).await;
        let _or_it_only_takes_room = self.step(|index| Ok(index.disk.remove(RECALLED)?)).await;
        merged.map_err(failed)
    }

    /// It fails if more damage has been found since the incident that `consent` names.
    pub async fn accept(&self, consent: Consent) -> Result<(), MhsError> {
        self.submit(Record::Consent(text_of(&consent))).await?;
        let accept = |it: &mut Option<Incident>| it.as_mut().is_some_and(|it| it.accept(consent));
        let is_accepted = self.index.health.incident.send_if_modified(accept);
        is_accepted.then_some(()).ok_or_else(damaged)
    }
}

fn failed(cause: JournalError) -> MhsError {
    let message = format!("the bench could not rebuild its journal: {cause}");
    MhsError::new(Code::Internal, message)
        .reason("journal_write_failed")
        .remedy("Check the bench's disk. It needs room for one more copy of the journal.")
}
