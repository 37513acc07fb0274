//! The files of history that the record names. This list is derived from sealed receipts alone, so a
//! file that matches it matches its bench's chain. It outlasts the receipts' move to the archive.

use std::ops::ControlFlow;

use fabric_schemas::history::{HistoryFile, MAX_FILE_SPAN_MS};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Name, Timestamp};
use redb::{ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};

use super::Record;
use crate::store::{StoreError, StoredFile, write};

/// The bench, the time of the file's first sample, and its digest.
type Key<'a> = (&'a str, u64, [u8; 32]);

/// Each value is a [`ListedFile`] as JSON.
const FILES: TableDefinition<Key<'static>, &[u8]> = TableDefinition::new("history_files");

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ListedFile {
    pub bench: Name,
    pub file: HistoryFile,
    /// Its retention counts from here, so that a bench whose clock is behind loses nothing.
    pub recorded_at: Timestamp,
}

impl ListedFile {
    pub fn stored(&self) -> StoredFile {
        StoredFile::History {
            first: self.file.first,
            digest: self.file.digest,
        }
    }

    fn key(&self) -> Key<'_> {
        (
            self.bench.as_str(),
            self.file.first.as_ms(),
            self.file.digest.0,
        )
    }
}

/// Takes receipts, each with the time at which it was recorded if that is known.
pub(super) fn note<'a>(
    transaction: &WriteTransaction,
    bodies: impl Iterator<Item = (&'a str, Option<Timestamp>)>,
) -> Result<(), StoreError> {
    let mut table = transaction.open_table(FILES)?;
    for (body, recorded_at) in bodies.filter(|(body, _)| body.contains(HistoryFile::CLOSED)) {
        if let Ok(receipt) = serde_json::from_str::<Receipt>(body)
            && let Some((file, bench)) =
                HistoryFile::closed_by(&receipt).zip(receipt.device_id.bench())
        {
            let listed = ListedFile {
                bench,
                file,
                recorded_at: recorded_at.unwrap_or(receipt.accepted_at),
            };
            table.insert(listed.key(), &serde_json::to_vec(&listed)?[..])?;
        }
    }
    Ok(())
}

impl Record {
    /// Of all benches, oldest first.
    pub fn history_files(&self) -> Result<Vec<ListedFile>, StoreError> {
        let (table, mut files) = (
            self.0.begin_read()?.open_table(FILES)?,
            Vec::<ListedFile>::new(),
        );
        for row in table.iter()? {
            files.push(serde_json::from_slice(row?.1.value())?);
        }
        files.sort_by_key(|it| it.file.first);
        Ok(files)
    }

    /// Visits the files of a bench that end at `since` or later, in the order of their beginnings.
    /// The cost does not depend on how many earlier files there are.
    pub fn visit_history(
        &self,
        bench: &Name,
        since: Timestamp,
        mut visit: impl FnMut(ListedFile) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let table = self.0.begin_read()?.open_table(FILES)?;
        let earliest = since.as_ms().saturating_sub(MAX_FILE_SPAN_MS);
        let (from, to) = (
            (bench.as_str(), earliest, [0u8; 32]),
            (bench.as_str(), u64::MAX, [0u8; 32]),
        );
        for row in table.range(from..to)? {
            let listed: ListedFile = serde_json::from_slice(row?.1.value())?;
            if listed.file.last >= since && visit(listed).is_break() {
                break;
            }
        }
        Ok(())
    }

    pub fn forget_history(&self, files: &[ListedFile]) -> Result<(), StoreError> {
        write(&self.0, |transaction| {
            let mut table = transaction.open_table(FILES)?;
            for file in files {
                table.remove(file.key())?;
            }
            Ok(())
        })
    }
}
