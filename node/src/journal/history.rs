//! The journal's two ends in time: what it takes over from earlier chains, and what it forgets
//! once the facility has archived it.

use fabric_proto::LineageCursor;
use fabric_proto::bench::SessionTally;
use fabric_schemas::Digest;
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::{Receipt, Status};
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::tables::{ARTIFACT_OWNERS, ARTIFACTS, Command, FACTS, Hash, Tables, floor, parse};
use super::{Chained, CommandKey, JournalError, Recorded, View};

/// One commit forgets no more, so that no command waits long behind it.
const FORGET_AT_ONCE: usize = 256;
/// Whatever the facility's clock says, a command id is remembered for this much running time.
const REMEMBER_MS: u64 = 30 * 86_400_000;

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
    Inheriting(LineageCursor),
    Whole,
    /// The facility holds receipts that it lacks. This never ends.
    Forked,
}

impl Continuity {
    pub fn for_core(self) -> fabric_node_core::Continuity {
        match self {
            Self::Inheriting(_) => fabric_node_core::Continuity::Inheriting,
            Self::Whole => fabric_node_core::Continuity::Whole,
            Self::Forked => fabric_node_core::Continuity::Forked,
        }
    }
}

/// How far the chain had come, by the bench's own running time.
#[derive(Default, Serialize, Deserialize)]
struct Ageing {
    /// The receipts up to here are older than [`REMEMBER_MS`].
    aged_seq: u64,
    /// The chain's length at `noted_ms`, which will be the next `aged_seq`.
    noted_seq: u64,
    noted_ms: u64,
}

pub(super) fn continuity(
    facts: &impl ReadableTable<&'static str, &'static str>,
) -> Result<Continuity, JournalError> {
    Ok(parse(facts, "continuity")?.unwrap_or(Continuity::Inheriting(LineageCursor::default())))
}

impl Tables<'_> {
    pub(super) fn go_on(
        &mut self,
        transaction: &WriteTransaction,
        next: Continuity,
        inherited: &[(CommandKey, String)],
    ) -> Result<(), JournalError> {
        let mut kept = transaction.open_table(KEPT)?;
        for ((device, command), receipt) in inherited {
            kept.insert((device.as_str(), command.as_u128()), receipt.as_str())?;
        }
        if continuity(&self.facts)? != Continuity::Forked {
            self.facts
                .insert("continuity", serde_json::to_string(&next)?.as_str())?;
        }
        Ok(())
    }

    fn aged_seq(&mut self, now_ms: u64) -> Result<u64, JournalError> {
        let mut ageing: Ageing = parse(&self.facts, "ageing")?.unwrap_or_default();
        if ageing.noted_seq == 0 || now_ms.saturating_sub(ageing.noted_ms) >= REMEMBER_MS {
            ageing = Ageing {
                aged_seq: ageing.noted_seq,
                noted_seq: self.receipts.last()?.map_or(0, |(seq, _)| seq.value()),
                noted_ms: now_ms,
            };
            self.facts
                .insert("ageing", serde_json::to_string(&ageing)?.as_str())?;
        }
        Ok(ageing.aged_seq)
    }

    pub(super) fn forget(
        &mut self,
        transaction: &WriteTransaction,
        archived: u64,
        now_ms: u64,
    ) -> Result<(), JournalError> {
        let through = archived.min(self.aged_seq(now_ms)?);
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

#[cfg(test)]
mod tests {
    use fabric_node_core::Entry;
    use redb::ReadableDatabase;

    use super::super::log::Group;
    use super::super::tables::commit;
    use super::super::{Filing, Record};
    use super::*;
    use crate::tests::rig::Rig;

    #[tokio::test]
    async fn a_receipt_is_forgotten_once_it_is_both_archived_and_old_unless_it_is_unknown() {
        let rig = Rig::new(|_| {}).await;
        let (old, archived_late) = (
            rig.send(&rig.write(1.0)).await,
            rig.send(&rig.write(2.0)).await,
        );
        let mut unknown = Receipt {
            status: Status::Unknown,
            evidence: None,
            ..old.clone()
        };
        (unknown.receipt_id, unknown.command_id) = (
            fabric_schemas::ReceiptId::generate(),
            fabric_schemas::CommandId::generate(),
        );
        rig.bench.context.journal.read(|_| Ok(())).await.unwrap();
        let database = (rig.disk.after_power_cut().opener().database)().unwrap();
        let remembered_after = |record: Record, now_ms| {
            let group = Group {
                number: View::new(database.begin_read().unwrap()).indexed().unwrap() + 1,
                running_ms: now_ms,
                records: vec![record],
                ledgers: Vec::new(),
            };
            commit(&database, [&group].into_iter()).unwrap();
            let view = View::new(database.begin_read().unwrap());
            [&old, &archived_late, &unknown].map(|it| {
                view.outcome(&it.device_id, it.command_id)
                    .unwrap()
                    .is_some()
            })
        };
        remembered_after(Entry::receipt(unknown.clone(), Filing::Outcome).into(), 0);
        assert_eq!(remembered_after(Record::Forget(u64::MAX), 5), [true; 3]);
        assert_eq!(
            remembered_after(Record::Forget(u64::MAX), REMEMBER_MS),
            [true; 3]
        );
        let archived = old.evidence.unwrap().seq;
        assert_eq!(
            remembered_after(Record::Forget(archived), REMEMBER_MS + 5),
            [false, true, true]
        );
        assert_eq!(
            remembered_after(Record::Forget(u64::MAX), REMEMBER_MS + 6),
            [false, false, true]
        );

        let view = View::new(database.begin_read().unwrap());
        let head = view.head().unwrap();
        assert_eq!(
            (view.floor().unwrap(), view.head_at(head.seq).unwrap()),
            (head, Some(head))
        );
        assert_eq!(head.seq, archived + 2);
    }
}
