//! The journal's two ends in time: what it takes over from earlier chains, and what it forgets
//! once the facility has archived it.

use fabric_proto::Bookmark;
use fabric_schemas::bench::SessionTally;
use fabric_schemas::evidence::Head;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Digest, RawJson};
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::tables::{ARTIFACT_OWNERS, ARTIFACTS, Command, FACTS, Hash, Tables, floor, parse};
use super::{Chained, CommandKey, JournalError, Recorded, View};

/// One commit forgets no more, so that no command waits long behind it.
const FORGET_AT_ONCE: usize = 256;

/// Receipts that answer a retry and are not in the chain: those of earlier chains, and unknown
/// outcomes that are older than the chain's oldest receipt.
pub(super) const KEPT: TableDefinition<Command, &str> = TableDefinition::new("kept");
/// By device and digest: the newest receipt that names the artifact.
pub(super) const ARTIFACT_USES: TableDefinition<(&str, Hash), u64> =
    TableDefinition::new("artifact_uses");

/// Whether the journal knows all that has been done under the bench's name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Continuity {
    /// It is new, and has read the facility's record up to here.
    Inheriting(Bookmark),
    Whole,
    /// The facility holds receipts that it lacks. This never ends.
    Forked,
}

pub(super) fn continuity(
    facts: &impl ReadableTable<&'static str, &'static str>,
) -> Result<Continuity, JournalError> {
    Ok(parse(facts, "continuity")?.unwrap_or(Continuity::Inheriting(Bookmark::default())))
}

impl Tables<'_> {
    pub(super) fn go_on(
        &mut self,
        transaction: &WriteTransaction,
        next: Continuity,
        inherited: &[(CommandKey, RawJson)],
    ) -> Result<(), JournalError> {
        let mut kept = transaction.open_table(KEPT)?;
        for ((device, command), receipt) in inherited {
            kept.insert((device.as_str(), command.as_u128()), receipt.get())?;
        }
        if continuity(&self.facts)? != Continuity::Forked {
            self.facts
                .insert("continuity", serde_json::to_string(&next)?.as_str())?;
        }
        Ok(())
    }

    pub(super) fn forget(
        &mut self,
        transaction: &WriteTransaction,
        through: u64,
    ) -> Result<(), JournalError> {
        for _ in 0..FORGET_AT_ONCE {
            if floor(&self.facts)?.seq >= through {
                break;
            }
            let oldest = self.receipts.pop_first()?;
            let Some(oldest) =
                oldest.map(|(seq, stored)| Chained::new(seq.value(), stored.value()))
            else {
                break;
            };
            self.unindex(transaction, &oldest)?;
            let (seq, digest) = (oldest.link.seq, oldest.link.digest);
            self.facts.insert(
                "floor",
                serde_json::to_string(&Head { seq, digest })?.as_str(),
            )?;
        }
        Ok(())
    }

    fn unindex(
        &mut self,
        transaction: &WriteTransaction,
        oldest: &Chained,
    ) -> Result<(), JournalError> {
        let (raw, seq) = (oldest.raw()?, oldest.link.seq);
        let receipt: Receipt = serde_json::from_str(raw.get())?;
        let (device, session) = (receipt.device_id.as_str(), receipt.session_id.as_str());
        self.receipt_ids.remove(receipt.receipt_id.as_u128())?;
        let key = (device, receipt.command_id.as_u128());
        if self.outcomes.get(key)?.is_some_and(|at| at.value() == seq) {
            self.outcomes.remove(key)?;
            // It may hold its device until an operator resolves it.
            let mut kept = transaction.open_table(KEPT)?;
            match receipt.status {
                Status::Unknown => kept.insert(key, raw.get())?,
                _ => kept.remove(key)?,
            };
        }
        if let Some(operation) = receipt.operation_id.as_ref().map(|id| id.as_str())
            && self
                .operations
                .get(operation)?
                .is_some_and(|at| at.value() == seq)
        {
            self.operations.remove(operation)?;
            self.session_operations.remove((session, operation))?;
        }
        let tally: Option<SessionTally> = parse(&self.tallies, session)?;
        if tally.is_some_and(|tally| tally.receipts_head == Some(oldest.link.digest)) {
            self.tallies.remove(session)?;
        }
        for Digest(digest) in receipt.artifacts.iter().map(|artifact| artifact.digest) {
            let mut uses = transaction.open_table(ARTIFACT_USES)?;
            if uses
                .get((device, digest))?
                .is_some_and(|at| at.value() == seq)
            {
                uses.remove((device, digest))?;
                transaction
                    .open_table(ARTIFACTS)?
                    .remove((device, digest))?;
                let owners = (device, digest, "")..(device, digest, "\u{80}");
                transaction
                    .open_table(ARTIFACT_OWNERS)?
                    .retain_in(owners, |_, ()| false)?;
            }
        }
        Ok(())
    }
}

impl View {
    pub fn floor(&self) -> Result<Head, JournalError> {
        floor(&self.0.open_table(FACTS)?)
    }

    pub(super) fn kept(&self, key: (&str, u128)) -> Result<Option<Recorded>, JournalError> {
        let kept = self.0.open_table(KEPT)?;
        let Some(text) = kept.get(key)? else {
            return Ok(None);
        };
        let (receipt, raw) = (
            serde_json::from_str(text.value())?,
            serde_json::from_str(text.value())?,
        );
        Ok(Some(Recorded { receipt, raw }))
    }
}
