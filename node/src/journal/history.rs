//! The journal's two ends in time: what it takes over from earlier chains, and what it forgets
//! once the facility has archived it.

use fabric_evidence::Genesis;
use fabric_proto::LineageCursor;
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::{Receipt, Status};
use redb::ReadableTable;
use serde::{Deserialize, Serialize};

use super::documents::{AGEING, Document, Documents, FLOOR, GENESIS, Key, Kind};
use super::entry::Group;
use super::tables::{Tables, tally};
use super::{Chained, JournalError, artifacts};

/// One commit forgets no more, so that no command waits long behind it.
const FORGET_AT_ONCE: usize = 256;
/// Whatever the facility's clock says, a command id is remembered for this much running time.
const REMEMBER_MS: u64 = 30 * 86_400_000;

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

/// The head that the oldest receipt follows.
pub(super) fn floor(documents: &impl Documents) -> Result<Head, JournalError> {
    match documents.fact(FLOOR)? {
        Some(floor) => Ok(floor),
        None => Ok(documents.required::<Genesis>(GENESIS)?.head()),
    }
}

impl Tables<'_> {
    fn aged_seq(&mut self, group: &Group) -> Result<u64, JournalError> {
        let mut ageing: Ageing = self.documents.fact(AGEING)?.unwrap_or_default();
        let now_ms = group.running_ms;
        if ageing.noted_seq == 0 || now_ms.saturating_sub(ageing.noted_ms) >= REMEMBER_MS {
            ageing = Ageing {
                aged_seq: ageing.noted_seq,
                noted_seq: self.receipts.last()?.map_or(0, |(seq, _)| seq.value()),
                noted_ms: now_ms,
            };
            self.put(Document::fact(AGEING, group.number, &ageing))?;
        }
        Ok(ageing.aged_seq)
    }

    /// Forgets some of the receipts up to `archived`, as part of `group`.
    pub(super) fn forget(&mut self, archived: u64, group: &Group) -> Result<(), JournalError> {
        self.flush()?;
        let through = archived.min(self.aged_seq(group)?);
        let mut floor = floor(&self.documents)?;
        for _ in 0..FORGET_AT_ONCE {
            if floor.seq >= through {
                break;
            }
            let oldest = self.receipts.pop_first()?;
            let Some(oldest) = oldest.map(|(_, row)| Chained::decode(row.value())) else {
                break;
            };
            let oldest = oldest?;
            self.unindex(&oldest, group.number)?;
            (floor.seq, floor.digest) = (oldest.link.seq, oldest.link.digest);
            self.put(Document::fact(FLOOR, group.number, &floor))?;
        }
        Ok(())
    }

    fn unindex(&mut self, oldest: &Chained, group: u64) -> Result<(), JournalError> {
        let (raw, seq) = (oldest.raw()?, oldest.link.seq);
        let receipt: Receipt = serde_json::from_str(raw.get())?;
        let (device, session) = (receipt.device_id.as_str(), receipt.session_id.as_str());
        self.receipt_ids.remove(receipt.receipt_id.as_u128())?;
        let command = (device, receipt.command_id.as_u128());
        if (self.outcomes.get(command)?).is_some_and(|at| at.value() == seq) {
            self.outcomes.remove(command)?;
            let key = Key::new(Kind::Kept, device, command.1);
            let json = raw.get().to_owned();
            match receipt.status {
                // It may hold its device until an operator resolves it.
                Status::Unknown => self.put(Document { key, group, json })?,
                _ => self.remove(&key)?,
            }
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
        if tally(&self.tallies, session)?.receipts_head == Some(oldest.link.digest) {
            self.tallies.remove(session)?;
        }
        for digest in receipt.artifacts.iter().map(|artifact| artifact.digest) {
            (self.forgotten).push(artifacts::file_name(receipt.receipt_id, digest));
            let key = (device, digest.0);
            let newest = self.artifacts.get(key)?.map(|row| row.value().2);
            if newest == Some(receipt.receipt_id.as_u128()) {
                self.artifacts.remove(key)?;
                let owners = (device, digest.0, "")..(device, digest.0, "\u{80}");
                self.artifact_owners.retain_in(owners, |_, ()| false)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use fabric_node_core::Entry;
    use redb::ReadableDatabase;

    use super::super::tables::commit;
    use super::super::{Disk, Filing, Record, View};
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
        let (database, _) = rig.disk.after_power_cut().open_database().unwrap();
        let remembered_after = |record: Record, now_ms| {
            let position = View::new(database.begin_read().unwrap())
                .position()
                .unwrap();
            let group = Group {
                number: position.number + 1,
                after: position.head,
                running_ms: now_ms,
                records: vec![record],
                ledgers: Vec::new(),
                links: Default::default(),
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
        let head = view.position().unwrap().head;
        assert_eq!(
            (view.floor().unwrap(), view.head_at(head.seq).unwrap()),
            (head, Some(head))
        );
        assert_eq!(head.seq, archived + 2);
    }
}
