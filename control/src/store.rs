//! A member's disk: raft's log, the applied state with the facility's record, and snapshots.
//!
//! The log and the state are two redb files, so that applying never delays an append.

pub mod backup;
mod file_store;
mod fingerprints;
mod format2;
mod log;
mod machine;
mod recent;
mod record;
mod snapshot;
mod stored;
#[cfg(test)]
pub mod tests;

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fabric_fault_points::create_database;
use fabric_proto::CLUSTER_VERSION;
use fabric_proto::wire::WireError;
use redb::{
    Database, Durability, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::file_store::{FileStore, StoredFile};
pub use self::log::LogStore;
pub use self::machine::{MachineStore, View};
pub use self::recent::Recent;
pub use self::record::Record;

/// The format of both databases, of snapshots and of backups.
pub const FORMAT: u32 = 3;
/// That of the first release.
const OLDEST_FORMAT: u32 = 2;

const LOG_FILE: &str = "raft-log.redb";
const STATE_FILE: &str = "state.redb";
const SNAPSHOT_FOLDER: &str = "snapshots";
const CACHE_BYTES: usize = 8 * 1024 * 1024;

/// Single values, by name. Both databases have this table.
const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
const FORMAT_KEY: &str = "format";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("another process is using it; stop that one, or give this one its own data folder")]
    InUse,
    #[error("{what} has format {found}, and this labfabric reads format {FORMAT}; upgrade it")]
    Newer { what: String, found: u32 },
    #[error("{what} has format {found}, which no release wrote; this labfabric cannot read it")]
    Unreleased { what: String, found: u32 },
    #[error("this labfabric does not understand entry {index} of the log: {cause}")]
    NotUnderstood { index: u64, cause: WireError },
    #[error(
        "this labfabric has version {CLUSTER_VERSION}, and the cluster needs {needed}; upgrade it"
    )]
    TooOld { needed: u32 },
    #[error("stored data is damaged: {0}")]
    Damaged(String),
    #[error(transparent)]
    Database(redb::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

macro_rules! convert {
    ($convert:expr; $($source:ty),*) => {$(
        impl From<$source> for StoreError {
            fn from(error: $source) -> Self {
                $convert(error)
            }
        }
    )*};
}

convert!(StoreError::of_redb; redb::DatabaseError, redb::TransactionError, redb::TableError);
convert!(StoreError::of_redb; redb::StorageError, redb::CommitError, redb::SetDurabilityError);
convert!(StoreError::of_decoder; postcard::Error, serde_json::Error);

impl StoreError {
    fn of_redb(error: impl Into<redb::Error>) -> Self {
        match error.into() {
            redb::Error::DatabaseAlreadyOpen => Self::InUse,
            error => Self::Database(error),
        }
    }

    fn of_decoder(error: impl ToString) -> Self {
        Self::Damaged(error.to_string())
    }
}

/// openraft's storage traits return this.
impl From<StoreError> for io::Error {
    fn from(error: StoreError) -> Self {
        Self::other(error)
    }
}

fn check_format(what: &str, found: u32) -> Result<(), StoreError> {
    let what = what.to_owned();
    match found {
        OLDEST_FORMAT..=FORMAT => Ok(()),
        ..OLDEST_FORMAT => Err(StoreError::Unreleased { what, found }),
        _ => Err(StoreError::Newer { what, found }),
    }
}

/// Runs disk work off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    let finished = tokio::task::spawn_blocking(work).await;
    finished.map_err(io::Error::other)?
}

pub struct Store {
    pub log: LogStore,
    pub machine: MachineStore,
    pub file_store: FileStore,
}

impl Store {
    /// A database of this folder that is absent or was emptied.
    pub fn missing_file(folder: &Path) -> Option<PathBuf> {
        let files = [LOG_FILE, STATE_FILE].map(|file| folder.join(file));
        let has_data = |file: &PathBuf| file.metadata().is_ok_and(|file| file.len() > 0);
        files.into_iter().find(|file| !has_data(file))
    }

    /// Opens the databases, creating what is absent. The folder is then this process's alone.
    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        create_private(folder)?;
        let log = open_database(folder, LOG_FILE)?;
        let state = open_database(folder, STATE_FILE)?;
        // Neither commits until both have migrated, so the older release still opens a folder
        // that this build cannot read.
        write(&state, |of_state| {
            raise_format(of_state, STATE_FILE, format2::migrate_state)?;
            write(&log, |of_log| {
                raise_format(of_log, LOG_FILE, format2::migrate_log)
            })
        })?;
        let log = LogStore::open(log)?;
        let machine = MachineStore::open(state, folder.join(SNAPSHOT_FOLDER))?;
        let file_store = FileStore::open(folder)?;
        File::open(folder)?.sync_all()?;
        Ok(Self {
            log,
            machine,
            file_store,
        })
    }
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn open_database(folder: &Path, name: &str) -> Result<Arc<Database>, StoreError> {
    let path = folder.join(name);
    let database = create_database(Database::builder().set_cache_size(CACHE_BYTES), &path)?;
    Ok(Arc::new(database))
}

fn raise_format(
    transaction: &WriteTransaction,
    name: &str,
    migrate: fn(&WriteTransaction) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    let found = get_from(&transaction.open_table(META)?, FORMAT_KEY)?;
    check_format(name, found.unwrap_or(FORMAT))?;
    if found == Some(2) {
        migrate(transaction)?;
    }
    put(transaction, FORMAT_KEY, &FORMAT)
}

/// What a crash does to a transaction that has returned.
#[derive(Clone, Copy, PartialEq)]
enum Commit {
    /// Nothing, and the file reopens at once. It takes two syncs, and saves the map of free pages.
    QuickRepair,
    /// Nothing, but reopening walks the whole file. It takes one sync.
    Synced,
    /// It is undone, unless a transaction of another kind has followed.
    Deferred,
}

fn write<T>(
    database: &Database,
    work: impl FnOnce(&WriteTransaction) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    write_as(Commit::QuickRepair, database, work)
}

fn write_as<T>(
    commit: Commit,
    database: &Database,
    work: impl FnOnce(&WriteTransaction) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    let mut transaction = database.begin_write()?;
    match commit {
        Commit::QuickRepair => transaction.set_quick_repair(true),
        Commit::Synced => {}
        Commit::Deferred => transaction.set_durability(Durability::None)?,
    }
    let result = work(&transaction)?;
    transaction.commit()?;
    Ok(result)
}

fn put(
    transaction: &WriteTransaction,
    key: &str,
    value: &impl Serialize,
) -> Result<(), StoreError> {
    let bytes = serde_json::to_vec(value)?;
    transaction.open_table(META)?.insert(key, &*bytes)?;
    Ok(())
}

fn get<T: DeserializeOwned>(database: &Database, key: &str) -> Result<Option<T>, StoreError> {
    get_from(&database.begin_read()?.open_table(META)?, key)
}

fn get_from<T: DeserializeOwned>(
    meta: &impl ReadableTable<&'static str, &'static [u8]>,
    key: &str,
) -> Result<Option<T>, StoreError> {
    let stored = meta.get(key)?;
    let value = stored.map(|bytes| serde_json::from_slice(bytes.value()));
    Ok(value.transpose()?)
}
