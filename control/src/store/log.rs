//! What a member has promised by itself: its vote, its log, and stops that await a quorum.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use fabric_control_core::state::Proposal;
use fabric_schemas::ReceiptId;
use fabric_schemas::time::FacilityTime;
use fabric_telemetry::metrics;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};
use redb::{
    Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition, TableError,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::machine::open_proposal;
use super::stored::{self, read_entry, write_entry};
use super::{Commit, StoreError, blocking, get, put, write, write_as};
use crate::raft::{Entry, LogId, Types, Vote};

pub(super) const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
const STOPS: TableDefinition<u128, &[u8]> = TableDefinition::new("uncommitted_stops");
pub(super) const VOTE: &str = "vote";
pub(super) const PURGED: &str = "purged";
const OUTVOTED_AT: &str = "outvoted_at";

/// One append to a follower takes no further entry once it holds this many bytes.
const MAX_APPEND_BYTES: usize = 256 * 1024;

#[derive(Clone)]
pub struct LogStore {
    database: Arc<Database>,
    /// The bytes of the entries that it opened with, and of those appended since.
    written: watch::Sender<u64>,
}

impl LogStore {
    pub(super) fn open(database: Arc<Database>) -> Result<Self, StoreError> {
        let held = write(&database, |transaction| {
            transaction.open_table(STOPS)?;
            Ok(transaction.open_table(ENTRIES)?.stats()?.stored_bytes())
        })?;
        let written = watch::Sender::new(held);
        Ok(Self { database, written })
    }

    pub fn written(&self) -> watch::Receiver<u64> {
        self.written.subscribe()
    }

    pub fn vote(&self) -> Result<Option<Vote>, StoreError> {
        Ok(get::<stored::Vote>(&self.database, VOTE)?.map(Vote::from))
    }

    pub fn set_vote(&self, vote: Vote) -> Result<(), StoreError> {
        let vote = stored::Vote::from(vote);
        write(&self.database, |transaction| put(transaction, VOTE, &vote))
    }

    /// The entry at which this member's copy was found to differ from the majority's.
    pub fn outvoted_at(&self) -> Result<Option<u64>, StoreError> {
        Ok(get(&self.database, OUTVOTED_AT)?.flatten())
    }

    pub fn set_outvoted_at(&self, applied: Option<u64>) -> Result<(), StoreError> {
        write(&self.database, |transaction| {
            put(transaction, OUTVOTED_AT, &applied)
        })
    }

    /// The last entry that compaction has dropped.
    pub(super) fn purged(&self) -> Result<Option<LogId>, StoreError> {
        Ok(get::<stored::LogId>(&self.database, PURGED)?.map(LogId::from))
    }

    pub fn push(&self, entries: &[Entry]) -> Result<(), StoreError> {
        write_as(Commit::Synced, &self.database, |transaction| {
            let mut table = transaction.open_table(ENTRIES)?;
            for entry in entries {
                let bytes = write_entry(entry)?;
                table.insert(entry.log_id.index, &*bytes)?;
                self.written.send_modify(|sum| *sum += bytes.len() as u64);
            }
            Ok(())
        })
    }

    /// The batches of evidence that follow the entry `applied`, up to an entry of another kind.
    pub fn evidence_after(
        &self,
        applied: u64,
    ) -> Result<Vec<(Proposal, FacilityTime)>, StoreError> {
        let table = self.database.begin_read()?.open_table(ENTRIES)?;
        let mut batches = Vec::new();
        for row in table.range(applied + 1..)? {
            let entry = read_entry(row?.1.value())?;
            let EntryPayload::Normal(stamped) = entry.payload else {
                break;
            };
            let proposal = open_proposal(entry.log_id, &stamped)?;
            if !proposal.change.is_evidence() {
                break;
            }
            batches.push((proposal, stamped.leader_time));
        }
        Ok(batches)
    }

    pub fn drop_through(&self, upto: LogId) -> Result<(), StoreError> {
        write(&self.database, |transaction| {
            put(transaction, PURGED, &stored::LogId::from(upto))?;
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

    async fn read(&self, range: impl RangeBounds<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let range: (Bound<u64>, Bound<u64>) =
            (range.start_bound().cloned(), range.end_bound().cloned());
        self.off_thread(move |log| {
            let table = log.database.begin_read()?.open_table(ENTRIES)?;
            let (mut entries, mut bytes) = (Vec::new(), 0);
            for row in table.range(range)? {
                let (_, entry) = row?;
                entries.push(read_entry(entry.value())?);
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
    ) -> io::Result<T> {
        let log = self.clone();
        Ok(blocking(move || work(&log)).await?)
    }
}

/// Adds the stops that another log's database holds.
pub(super) fn copy_stops(from: &Database, to: &LogStore) -> Result<(), StoreError> {
    let held = match from.begin_read()?.open_table(STOPS) {
        Err(TableError::TableDoesNotExist(_)) => return Ok(()),
        opened => opened?,
    };
    write(&to.database, |transaction| {
        let mut table = transaction.open_table(STOPS)?;
        for row in held.iter()? {
            let (id, stop) = row?;
            table.insert(id.value(), stop.value())?;
        }
        Ok(())
    })
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        self.read(range, usize::MAX).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        self.off_thread(Self::vote).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, MAX_APPEND_BYTES).await
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.off_thread(|log| {
            let last_purged_log_id = log.purged()?;
            let table = log.database.begin_read()?.open_table(ENTRIES)?;
            let last_log_id = match table.last()? {
                Some((_, entry)) => Some(read_entry(entry.value())?.log_id),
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

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let vote = *vote;
        self.off_thread(move |log| log.set_vote(vote)).await
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let entries: Vec<Entry> = entries.into_iter().collect();
        self.off_thread(move |log| metrics::sync("raft_log", || log.push(&entries)))
            .await?;
        flushed.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let first_dropped = last.map_or(0, |last| last.index + 1);
        self.off_thread(move |log| {
            write(&log.database, |transaction| {
                let mut table = transaction.open_table(ENTRIES)?;
                Ok(table.retain_in(first_dropped.., |_, _| false)?)
            })
        })
        .await
    }

    async fn purge(&mut self, upto: LogId) -> io::Result<()> {
        self.off_thread(move |log| log.drop_through(upto)).await
    }
}
