//! What a member has promised by itself: its vote, its log, and stops that await a quorum.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::state::Proposal;
use fabric_schemas::{ReceiptId, Timestamp};
use fabric_telemetry::metrics;
use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};
use redb::{Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Commit, StoreError, View, blocking, get, put, write, write_as};
use crate::raft::{Entry, LogId, StorageError, Types, Vote};

const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
const STOPS: TableDefinition<u128, &[u8]> = TableDefinition::new("uncommitted_stops");
const VOTE: &str = "vote";
const PURGED: &str = "purged";

/// One append to a follower takes no further entry once it holds this many bytes.
const MAX_APPEND_BYTES: usize = 256 * 1024;
const INSTALL_WITHIN: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct LogStore {
    database: Arc<Database>,
    /// The bytes of the entries that it opened with, and of those appended since.
    written: watch::Sender<u64>,
    settled: Option<watch::Receiver<View>>,
}

impl LogStore {
    pub(super) fn open(database: Arc<Database>) -> Result<Self, StoreError> {
        let held = write(&database, |transaction| {
            transaction.open_table(STOPS)?;
            Ok(transaction.open_table(ENTRIES)?.stats()?.stored_bytes())
        })?;
        let written = watch::Sender::new(held);
        Ok(Self {
            database,
            written,
            settled: None,
        })
    }

    /// Has it drop only entries that the state has settled. openraft drops those that a leader's
    /// snapshot covers while that is still being installed, and a crash then would leave a hole.
    pub fn behind(self, settled: watch::Receiver<View>) -> Self {
        let settled = Some(settled);
        Self { settled, ..self }
    }

    pub fn written(&self) -> watch::Receiver<u64> {
        self.written.subscribe()
    }

    pub fn vote(&self) -> Result<Option<Vote>, StoreError> {
        get(&self.database, VOTE)
    }

    pub fn set_vote(&self, vote: &Vote) -> Result<(), StoreError> {
        write(&self.database, |transaction| put(transaction, VOTE, vote))
    }

    /// Compaction keeps the file small, so the walk after a crash is short.
    pub fn push(&self, entries: &[Entry]) -> Result<(), StoreError> {
        write_as(Commit::Synced, &self.database, |transaction| {
            let mut table = transaction.open_table(ENTRIES)?;
            for entry in entries {
                let bytes = postcard::to_stdvec(entry)?;
                table.insert(entry.log_id.index, &*bytes)?;
                self.written.send_modify(|sum| *sum += bytes.len() as u64);
            }
            Ok(())
        })
    }

    /// The batches of evidence that follow the entry `applied`, up to an entry of another kind.
    pub fn evidence_after(&self, applied: u64) -> Result<Vec<(Proposal, Timestamp)>, StoreError> {
        let (table, mut batches) = (self.database.begin_read()?.open_table(ENTRIES)?, Vec::new());
        for row in table.range(applied + 1..)? {
            let entry: Entry = postcard::from_bytes(row?.1.value())?;
            let EntryPayload::Normal(stamped) = entry.payload else {
                break;
            };
            match stamped.open()? {
                (proposal, at) if proposal.change.is_evidence() => batches.push((proposal, at)),
                _ => break,
            }
        }
        Ok(batches)
    }

    pub fn drop_through(&self, upto: LogId) -> Result<(), StoreError> {
        write(&self.database, |transaction| {
            put(transaction, PURGED, &upto)?;
            let mut table = transaction.open_table(ENTRIES)?;
            Ok(table.retain_in(..=upto.index, |_, _| false)?)
        })
    }

    pub fn stops<T: DeserializeOwned>(&self) -> Result<Vec<T>, StoreError> {
        let table = self.database.begin_read()?.open_table(STOPS)?;
        let rows = table.iter()?;
        rows.map(|row| Ok(serde_json::from_slice(row?.1.value())?))
            .collect()
    }

    /// Stores a stop under the id of its receipt, or removes it.
    pub fn set_stop(&self, id: ReceiptId, stop: Option<&impl Serialize>) -> Result<(), StoreError> {
        write(&self.database, |transaction| {
            let mut table = transaction.open_table(STOPS)?;
            match stop {
                Some(stop) => table.insert(id.as_u128(), &*serde_json::to_vec(stop)?)?,
                None => table.remove(id.as_u128())?,
            };
            Ok(())
        })
    }

    async fn read(
        &self,
        range: impl RangeBounds<u64>,
        max_bytes: usize,
    ) -> Result<Vec<Entry>, StorageError> {
        let range: (Bound<u64>, Bound<u64>) =
            (range.start_bound().cloned(), range.end_bound().cloned());
        self.off_thread(move |log| {
            let table = log.database.begin_read()?.open_table(ENTRIES)?;
            let (mut entries, mut bytes) = (Vec::new(), 0);
            for row in table.range(range)? {
                let (_, entry) = row?;
                entries.push(postcard::from_bytes(entry.value())?);
                bytes += entry.value().len();
                if bytes >= max_bytes {
                    break;
                }
            }
            Ok(entries)
        })
        .await
    }

    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StorageError> {
        let log = self.clone();
        Ok(blocking(move || work(&log)).await?)
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Result<Vec<Entry>, StorageError> {
        self.read(range, usize::MAX).await
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> Result<Vec<Entry>, StorageError> {
        self.read(start..end, MAX_APPEND_BYTES).await
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Result<LogState<Types>, StorageError> {
        self.off_thread(|log| {
            let last_purged_log_id = get(&log.database, PURGED)?;
            let table = log.database.begin_read()?.open_table(ENTRIES)?;
            let last_log_id = match table.last()? {
                Some((_, entry)) => Some(postcard::from_bytes::<Entry>(entry.value())?.log_id),
                None => last_purged_log_id,
            };
            Ok(LogState {
                last_purged_log_id,
                last_log_id,
            })
        })
        .await
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> Result<(), StorageError> {
        let vote = *vote;
        self.off_thread(move |log| log.set_vote(&vote)).await
    }

    async fn read_vote(&mut self) -> Result<Option<Vote>, StorageError> {
        self.off_thread(Self::vote).await
    }

    async fn append<I>(
        &mut self,
        entries: I,
        flushed: LogFlushed<Types>,
    ) -> Result<(), StorageError>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let entries: Vec<Entry> = entries.into_iter().collect();
        self.off_thread(move |log| metrics::sync("raft_log", || log.push(&entries)))
            .await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, since: LogId) -> Result<(), StorageError> {
        self.off_thread(move |log| {
            write(&log.database, |transaction| {
                let mut table = transaction.open_table(ENTRIES)?;
                Ok(table.retain_in(since.index.., |_, _| false)?)
            })
        })
        .await
    }

    async fn purge(&mut self, upto: LogId) -> Result<(), StorageError> {
        if let Some(settled) = &mut self.settled {
            let covered = timeout(
                INSTALL_WITHIN,
                settled.wait_for(|it| it.applied >= upto.index),
            );
            if !covered.await.is_ok_and(|view| view.is_ok()) {
                let cause = io::Error::other("the leader's snapshot was not installed");
                return Err(StoreError::Io(cause).into());
            }
        }
        self.off_thread(move |log| log.drop_through(upto)).await
    }
}
