//! Snapshots: the state's rows, streamed from one frozen view through a file.
//!
//! The record is not in the file. It never changes, so the leader sends a member just the runs
//! that it lacks, ahead of the snapshot, and compacting the log costs the same at any age.
//! The files are derived from the database: they are not synced, and are made again on demand.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;

use openraft::RaftSnapshotBuilder;
use parking_lot::Mutex;
use redb::{ReadTransaction, ReadableTable, ReadableTableMetadata};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::machine::ROWS;
use super::{FORMAT, StoreError, blocking, check_format, create_private};
use crate::raft::{Snapshot, SnapshotMeta, Types};

/// The file's first line. Each further line is a key, a tab and a row.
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

    pub fn current(&self) -> Result<Option<Snapshot>, StoreError> {
        let current = self.current.lock();
        let reopened = current.as_ref().map(|(meta, file)| reopen(meta, file));
        reopened.transpose()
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

fn write_rows(file: &File, view: &ReadTransaction) -> Result<(), StoreError> {
    let table = view.open_table(ROWS)?;
    let header = Header {
        format: FORMAT,
        rows: table.len()?,
    };
    let mut file = BufWriter::new(file);
    writeln!(file, "{}", serde_json::to_string(&header)?)?;
    for row in table.iter()? {
        let (key, row) = row?;
        writeln!(file, "{}\t{}", key.value(), row.value())?;
    }
    Ok(file.flush()?)
}

pub(super) fn read_rows(
    mut file: File,
    mut take: impl FnMut(&str, &str) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    let cut_short = || StoreError::Damaged("the snapshot is cut short".to_owned());
    file.rewind()?;
    let mut lines = BufReader::new(file).lines();
    let header: Header = serde_json::from_str(&lines.next().ok_or_else(cut_short)??)?;
    check_format("the leader's snapshot", header.format)?;
    for _ in 0..header.rows {
        let line = lines.next().ok_or_else(cut_short)??;
        let (key, row) = line.split_once('\t').ok_or_else(cut_short)?;
        take(key, row)?;
    }
    Ok(())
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
