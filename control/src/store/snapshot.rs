//! Snapshots: the state's rows, streamed from one frozen view through a file.
//!
//! The record is not in the file. It never changes, so the leader sends a member just the runs
//! that it lacks, ahead of the snapshot, and compacting the log costs the same at any age.
//! The files are derived from the database: they are not synced, and are made again on demand.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;

use fabric_control_core::state::{Row, State, StateMachine};
use openraft::RaftSnapshotBuilder;
use parking_lot::Mutex;
use redb::{ReadTransaction, ReadableTable, ReadableTableMetadata};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::machine::ROWS;
use super::{FORMAT, StoreError, blocking, check_format, create_private, framed, unframed};
use crate::raft::{Snapshot, SnapshotMeta, Types};

/// The file's first frame. Each further frame is a key, a tab and a row.
#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    rows: u64,
}

pub(super) struct Snapshots {
    folder: PathBuf,
    current: Mutex<Option<(SnapshotMeta, NamedTempFile)>>,
}

impl Snapshots {
    pub fn in_folder(folder: PathBuf) -> Result<Self, StoreError> {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        create_private(&folder)?;
        let current = Mutex::default();
        Ok(Self { folder, current })
    }

    pub fn scratch_file(&self) -> Result<File, StoreError> {
        Ok(tempfile::tempfile_in(&self.folder)?)
    }

    /// It fails if the file is not as it was written.
    pub fn current(&self) -> Result<Option<Snapshot>, StoreError> {
        let current = self.current.lock();
        let Some((meta, file)) = current.as_ref() else {
            return Ok(None);
        };
        check_snapshot(&file.reopen()?)?;
        reopen(meta, file).map(Some)
    }

    pub fn save(&self, meta: SnapshotMeta, view: &ReadTransaction) -> Result<Snapshot, StoreError> {
        let file = NamedTempFile::new_in(&self.folder)?;
        write_rows(file.as_file(), view)?;
        let snapshot = reopen(&meta, &file)?;
        let mut current = self.current.lock();
        // A later snapshot may have been installed while this one was being written.
        if (current.as_ref()).is_none_or(|(held, _)| held.last_log_id <= meta.last_log_id) {
            *current = Some((meta, file));
        }
        Ok(snapshot)
    }
}

fn reopen(meta: &SnapshotMeta, file: &NamedTempFile) -> Result<Snapshot, StoreError> {
    Ok(Snapshot {
        meta: meta.clone(),
        snapshot: file.reopen()?,
    })
}

pub(super) fn write_rows(file: &File, view: &ReadTransaction) -> Result<(), StoreError> {
    let table = view.open_table(ROWS)?;
    let header = Header {
        format: FORMAT,
        rows: table.len()?,
    };
    let mut file = BufWriter::new(file);
    file.write_all(&framed(&serde_json::to_vec(&header)?))?;
    for row in table.iter()? {
        let (key, row) = row?;
        let line = format!("{}\t{}", key.value(), row.value());
        file.write_all(&framed(line.as_bytes()))?;
    }
    Ok(file.flush()?)
}

pub(super) fn read_rows(
    mut file: &File,
    mut take: impl FnMut(&str, &str) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    let (header, mut rest) = unframed(&bytes)?;
    let header: Header = serde_json::from_slice(header)?;
    check_format("the snapshot", header.format)?;
    for _ in 0..header.rows {
        let line;
        (line, rest) = unframed(rest)?;
        let line = str::from_utf8(line).map_err(StoreError::of_decoder)?;
        let no_key = || StoreError::Damaged("a snapshot's row has no key".to_owned());
        let (key, row) = line.split_once('\t').ok_or_else(no_key)?;
        take(key, row)?;
    }
    Ok(())
}

pub fn check_snapshot(file: &File) -> Result<(), StoreError> {
    read_rows(file, |_, _| Ok(()))
}

pub(super) fn read_state(file: &File) -> Result<State, StoreError> {
    let mut rows = Vec::new();
    read_rows(file, |_, row| {
        rows.push(serde_json::from_str::<Row>(row)?);
        Ok(())
    })?;
    Ok(StateMachine::from_iter(rows).state)
}

/// The database at one applied entry, whatever is applied afterwards.
pub struct Frozen {
    snapshots: Arc<Snapshots>,
    view: Option<Result<(SnapshotMeta, ReadTransaction), StoreError>>,
}

impl Frozen {
    pub(super) fn new(
        snapshots: Arc<Snapshots>,
        view: Result<(SnapshotMeta, ReadTransaction), StoreError>,
    ) -> Self {
        let view = Some(view);
        Self { snapshots, view }
    }
}

impl RaftSnapshotBuilder<Types> for Frozen {
    type SnapshotData = File;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (meta, view) = self.view.take().expect("raft uses a builder once")?;
        let snapshots = self.snapshots.clone();
        Ok(blocking(move || snapshots.save(meta, &view)).await?)
    }
}
