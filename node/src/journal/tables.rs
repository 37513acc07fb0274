//! The journal's layout in redb, and how groups are written into it.
//!
//! Receipts and documents are the originals. Every other table is an index that follows from the
//! receipts.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::mem;

use fabric_proto::bench::SessionTally;
use fabric_schemas::chain::Link;
use fabric_schemas::receipt::Status;
use fabric_schemas::{DeviceId, SessionId};
use redb::{Database, ReadableTable, Table, TableDefinition, WriteTransaction};

use super::documents::{DOCUMENTS, Document, Documents, Key, Kind, POSITION, Position, RowKey};
use super::entry::{Group, ReceiptRow};
use super::{Filed, Filing, JournalError, Record, frames};

pub(super) const FORMAT_VERSION: u64 = 3;
/// Rows that wait to be written once. Past this they are written early.
const MAX_PENDING: usize = 4096;

pub(super) type Hash = [u8; 32];
/// A device id and a command id.
pub(super) type Command = (&'static str, u128);
/// A device id and a digest.
pub(super) type ArtifactKey = (&'static str, Hash);
/// The media type, the size, and the id of the newest receipt that names the artifact.
pub(super) type ArtifactRow = (&'static str, u64, u128);

/// Its `format` is the format's version, where every release looks for it.
pub(super) const STAMP: TableDefinition<&str, &str> = TableDefinition::new("facts");
pub(super) const RECEIPTS: TableDefinition<u64, &[u8]> = TableDefinition::new("receipts");
pub(super) const RECEIPT_IDS: TableDefinition<u128, u64> = TableDefinition::new("receipt_ids");
pub(super) const OUTCOMES: TableDefinition<Command, u64> = TableDefinition::new("outcomes");
pub(super) const OPERATIONS: TableDefinition<&str, u64> = TableDefinition::new("operations");
pub(super) const SESSION_OPERATIONS: TableDefinition<(&str, &str), u64> =
    TableDefinition::new("session_operations");
pub(super) const TALLIES: TableDefinition<&str, &str> = TableDefinition::new("tallies");
pub(super) const REVISIONS: TableDefinition<&str, u64> = TableDefinition::new("revisions");
pub(super) const ARTIFACTS: TableDefinition<ArtifactKey, ArtifactRow> =
    TableDefinition::new("artifacts");
/// A device, a digest, and a principal whose command produced it.
pub(super) const ARTIFACT_OWNERS: TableDefinition<(&str, Hash, &str), ()> =
    TableDefinition::new("artifact_owners");

macro_rules! store_errors {
    ($($error:ident)*) => {$(
        impl From<redb::$error> for JournalError {
            fn from(error: redb::$error) -> Self {
                Self::Store(error.into())
            }
        }
    )*};
}
store_errors!(DatabaseError TransactionError TableError StorageError CommitError);

pub(super) fn tally(
    tallies: &impl ReadableTable<&'static str, &'static str>,
    session: &str,
) -> Result<SessionTally, JournalError> {
    let text = tallies.get(session)?;
    let tally = text
        .map(|it| serde_json::from_str(it.value()))
        .transpose()?;
    Ok(tally.unwrap_or_default())
}

/// Writes those of `groups` that the database lacks, in one transaction. Returns the files of the
/// artifacts that it has forgotten.
pub(super) fn commit<'a>(
    database: &Database,
    groups: impl Iterator<Item = &'a Group>,
) -> Result<Vec<String>, JournalError> {
    let mut transaction = database.begin_write()?;
    // A commit that a crash cut short is then never current, so one that fails its check is damage.
    transaction.set_two_phase_commit(true);
    let mut tables = Tables::open(&transaction)?;
    // A commit that reported an error may have reached the disk all the same.
    let indexed = tables.documents.required::<Position>(POSITION)?.number;
    let mut last = None;
    for group in groups.filter(|group| group.number > indexed) {
        last = Some(tables.apply(group)?);
    }
    let Some(position) = last else {
        return Ok(Vec::new());
    };
    tables.put(position.document())?;
    let forgotten = tables.close()?;
    transaction.commit()?;
    Ok(forgotten)
}

/// Rows that change many times in one transaction, and are written once.
#[derive(Default)]
struct Pending {
    documents: BTreeMap<Key, Document>,
    revisions: HashMap<DeviceId, u64>,
    tallies: HashMap<SessionId, SessionTally>,
}

pub(super) struct Tables<'t> {
    pub documents: Table<'t, RowKey, &'static [u8]>,
    pub receipts: Table<'t, u64, &'static [u8]>,
    pub receipt_ids: Table<'t, u128, u64>,
    pub outcomes: Table<'t, Command, u64>,
    pub operations: Table<'t, &'static str, u64>,
    pub session_operations: Table<'t, (&'static str, &'static str), u64>,
    pub tallies: Table<'t, &'static str, &'static str>,
    pub revisions: Table<'t, &'static str, u64>,
    pub artifacts: Table<'t, ArtifactKey, ArtifactRow>,
    pub artifact_owners: Table<'t, (&'static str, Hash, &'static str), ()>,
    /// Files to remove once the transaction is durable.
    pub forgotten: Vec<String>,
    pending: Pending,
}

impl<'t> Tables<'t> {
    pub fn open(transaction: &'t WriteTransaction) -> Result<Self, JournalError> {
        Ok(Self {
            documents: transaction.open_table(DOCUMENTS)?,
            receipts: transaction.open_table(RECEIPTS)?,
            receipt_ids: transaction.open_table(RECEIPT_IDS)?,
            outcomes: transaction.open_table(OUTCOMES)?,
            operations: transaction.open_table(OPERATIONS)?,
            session_operations: transaction.open_table(SESSION_OPERATIONS)?,
            tallies: transaction.open_table(TALLIES)?,
            revisions: transaction.open_table(REVISIONS)?,
            artifacts: transaction.open_table(ARTIFACTS)?,
            artifact_owners: transaction.open_table(ARTIFACT_OWNERS)?,
            forgotten: Vec::new(),
            pending: Pending::default(),
        })
    }

    /// Returns [`Self::forgotten`].
    pub fn close(mut self) -> Result<Vec<String>, JournalError> {
        self.flush()?;
        Ok(self.forgotten)
    }

    /// Returns where the journal then stands.
    pub fn apply(&mut self, group: &Group) -> Result<Position, JournalError> {
        let (links, head) = group.links();
        for (record, link) in group.records.iter().zip(links) {
            match (record, link) {
                (Record::Receipt(filed), Some(link)) => self.file(filed, link)?,
                (Record::Forget(through), _) => self.forget(*through, group)?,
                _ => {
                    (record.documents(group.number).into_iter()).try_for_each(|it| self.put(it))?
                }
            }
        }
        group.ledger_documents().try_for_each(|it| self.put(it))?;
        Ok(group.position(head))
    }

    /// It can be read after the next [`Self::flush`].
    pub fn put(&mut self, document: Document) -> Result<(), JournalError> {
        (self.pending.documents).insert(document.key.clone(), document);
        self.flush_if_full()
    }

    pub fn remove(&mut self, key: &Key) -> Result<(), JournalError> {
        self.pending.documents.remove(key);
        Ok(self.documents.remove(key.row()).map(drop)?)
    }

    fn flush_if_full(&mut self) -> Result<(), JournalError> {
        match self.pending.documents.len() + self.pending.tallies.len() < MAX_PENDING {
            true => Ok(()),
            false => self.flush(),
        }
    }

    pub fn flush(&mut self) -> Result<(), JournalError> {
        let pending = mem::take(&mut self.pending);
        for (key, document) in pending.documents {
            (self.documents).insert(key.row(), frames::encode(&document)?.as_slice())?;
        }
        for (device, revision) in pending.revisions {
            if self.revisions.get(device.as_str())?.map(|it| it.value()) < Some(revision) {
                self.revisions.insert(device.as_str(), revision)?;
            }
        }
        for (session, tally) in pending.tallies {
            (self.tallies).insert(session.as_str(), serde_json::to_string(&tally)?.as_str())?;
        }
        Ok(())
    }

    pub fn put_receipt(&mut self, row: &ReceiptRow) -> Result<(), JournalError> {
        let frame = frames::encode(row)?;
        self.receipts.insert(row.link.seq, frame.as_slice())?;
        Ok(())
    }

    /// Stores a receipt at its place in the chain, and indexes it. Receipts must come in order.
    pub fn file(&mut self, filed: &Filed, link: Link) -> Result<(), JournalError> {
        self.put_receipt(&ReceiptRow {
            link,
            filing: Some(filed.filing),
            body: filed.body.clone(),
        })?;
        let (device, receipt_id) = (&filed.key.0, filed.receipt_id.as_u128());
        self.receipt_ids.insert(receipt_id, link.seq)?;
        self.index(filed, link)?;
        if let Some(revision) = filed.revision {
            let highest = self.pending.revisions.entry(device.clone()).or_default();
            *highest = revision.max(*highest);
        }
        for (digest, media_type, size) in &filed.artifacts {
            let listed = (media_type.as_str(), *size, receipt_id);
            self.artifacts.insert((device.as_str(), digest.0), listed)?;
            let owned = (device.as_str(), digest.0, filed.principal.as_str());
            self.artifact_owners.insert(owned, ())?;
        }
        self.flush_if_full()
    }

    fn index(&mut self, filed: &Filed, link: Link) -> Result<(), JournalError> {
        let key = (filed.key.0.as_str(), filed.key.1.as_u128());
        let settles = match filed.filing {
            Filing::Note => return Ok(()),
            Filing::Stop if self.outcomes.get(key)?.is_some() => return Ok(()),
            Filing::Stop => return Ok(self.outcomes.insert(key, link.seq).map(drop)?),
            Filing::Outcome => self.outcomes.insert(key, link.seq)?.is_some(),
            Filing::Withdrawn | Filing::Refusal => false,
        };
        if filed.filing.closes_intent() {
            self.remove(&Key::of_command(Kind::Intent, &filed.key))?;
        }
        let session = filed.session_id.as_str();
        if let Some(operation) = &filed.operation_id {
            self.operations.insert(operation.as_str(), link.seq)?;
            (self.session_operations).insert((session, operation.as_str()), link.seq)?;
        }
        let tally = match self.pending.tallies.entry(filed.session_id.clone()) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(new) => new.insert(tally(&self.tallies, session)?),
        };
        count(tally, filed.status, settles);
        tally.receipts_head = Some(link.digest);
        Ok(())
    }
}

fn count(tally: &mut SessionTally, status: Status, settles_unknown: bool) {
    if settles_unknown {
        tally.unknown = tally.unknown.saturating_sub(1);
    } else {
        tally.commands += 1;
    }
    *match status {
        Status::Completed => &mut tally.completed,
        Status::Rejected => &mut tally.rejected,
        Status::Failed => &mut tally.failed,
        Status::Cancelled => &mut tally.cancelled,
        Status::Unknown | Status::Accepted | Status::Running => &mut tally.unknown,
    } += 1;
}
