//! A member's disk: raft's log, the applied state with the facility's record, and snapshots.
//!
//! The log and the state are two redb files, so that applying never delays an append.
//! `fabric_storage` checks their pages, and `recovery` opens a folder in which they are damaged.

pub mod backup;
mod file_checks;
mod file_store;
mod fingerprints;
mod format2;
mod health;
mod log;
mod machine;
mod recent;
mod record;
pub mod recovery;
mod snapshot;
pub mod spare;
mod stored;
#[cfg(test)]
pub mod tests;

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fabric_proto::CLUSTER_VERSION;
use fabric_proto::wire::WireError;
use fabric_storage::{Checker, Damage, OpenError, frame};
use redb::{
    Database, Durability, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::file_checks::FileChecks;
pub use self::file_store::{FileDraft, FileStore, StoredFile};
pub use self::health::Health;
pub use self::log::LogStore;
pub use self::machine::{MachineStore, View};
pub use self::recent::Recent;
pub use self::record::{ListedFile, Record};
pub use self::snapshot::check_snapshot;

/// The format of both databases, of snapshots and of backups.
pub const FORMAT: u32 = 3;
/// That of the first release.
const OLDEST_FORMAT: u32 = 2;

/// Of each log entry, of each row of a snapshot, and of the notices.
const FRAME_VERSION: u8 = 1;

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
    #[error("a frame has version {found}, and this labfabric reads {FRAME_VERSION}; upgrade it")]
    NewerFrame { found: u8 },
    #[error("this labfabric does not understand entry {index} of the log: {cause}")]
    NotUnderstood { index: u64, cause: WireError },
    #[error(
        "this labfabric has version {CLUSTER_VERSION}, and the cluster needs {needed}; upgrade it"
    )]
    TooOld { needed: u32 },
    #[error("stored data is damaged: {0}")]
    Damaged(String),
    /// A file is not as it was written, so another member's copy can replace it.
    #[error(transparent)]
    DamagedFile(#[from] Damage),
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
convert!(StoreError::of_decoder; postcard::Error, serde_json::Error, frame::FrameError);

impl From<OpenError> for StoreError {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Damaged(damage) => damage.into(),
            OpenError::Database(error) => error.into(),
        }
    }
}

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

fn framed(payload: &[u8]) -> Vec<u8> {
    frame::encode(FRAME_VERSION, payload)
}

/// The payload of the first frame, and what follows that frame.
fn unframed(bytes: &[u8]) -> Result<(&[u8], &[u8]), StoreError> {
    let (frame, rest) = frame::decode(bytes)?;
    match frame.version {
        FRAME_VERSION => Ok((frame.payload, rest)),
        found => Err(StoreError::NewerFrame { found }),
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
    pub health: Health,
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
        let log = create_database(folder, LOG_FILE)?;
        Self::of(folder, log, create_database(folder, STATE_FILE)?)
    }

    /// Opens the databases of a member that has joined, which must both be there and sound.
    pub fn reopen(folder: &Path) -> Result<Self, StoreError> {
        let log = open_database(folder, LOG_FILE)?;
        let store = Self::of(folder, log, open_database(folder, STATE_FILE)?)?;

        // Each file may be sound in itself, and yet be a copy from an earlier time.
        let applied = store.machine.applied();
        let voted_term = store.log.vote()?.map(|vote| vote.leader_id.term);
        if voted_term < applied.map(|it| it.term) {
            let problem = "it is older than the state";
            return Err(Damage::new(&folder.join(LOG_FILE), problem).into());
        }
        if applied.map(|it| it.index) < store.log.purged()?.map(|it| it.index) {
            let problem = "it is older than the log";
            return Err(Damage::new(&folder.join(STATE_FILE), problem).into());
        }
        Ok(store)
    }

    fn of(folder: &Path, log: Opened, state: Opened) -> Result<Self, StoreError> {
        let health = Health::new(log.1, state.1);
        let (log, state) = (Arc::new(log.0), Arc::new(state.0));
        let file_store = FileStore::open(folder)?;
        // Neither commits until both have migrated, so the older release still opens a folder
        // that this build cannot read.
        write(&state, |of_state| {
            if format_of(of_state)? != Some(FORMAT) {
                file_store.begin_notices()?;
            }
            raise_format(of_state, STATE_FILE, format2::migrate_state)?;
            write(&log, |of_log| {
                raise_format(of_log, LOG_FILE, format2::migrate_log)
            })
        })?;
        let log = LogStore::open(log)?;
        let machine = MachineStore::open(state, folder.join(SNAPSHOT_FOLDER))?;
        File::open(folder)?.sync_all()?;
        Ok(Self {
            log,
            machine,
            file_store,
            health,
        })
    }
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

type Opened = (Database, Checker);

fn open_database(folder: &Path, name: &str) -> Result<Opened, OpenError> {
    fabric_storage::open_database(CACHE_BYTES, &folder.join(name))
}

fn create_database(folder: &Path, name: &str) -> Result<Opened, OpenError> {
    fabric_storage::create_database(CACHE_BYTES, &folder.join(name))
}

/// None in a new database.
fn format_of(transaction: &WriteTransaction) -> Result<Option<u32>, StoreError> {
    get_from(&transaction.open_table(META)?, FORMAT_KEY)
}

fn raise_format(
    transaction: &WriteTransaction,
    name: &str,
    migrate: fn(&WriteTransaction) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    let found = format_of(transaction)?;
    check_format(name, found.unwrap_or(FORMAT))?;
    if found == Some(2) {
        migrate(transaction)?;
    }
    put(transaction, FORMAT_KEY, &FORMAT)
}

/// What a crash does to a transaction that has returned.
#[derive(Clone, Copy, PartialEq)]
enum Commit {
    /// Nothing. It takes two syncs, so it cannot be torn, and any fault in it is known for damage.
    TwoPhase,
    /// Nothing. It takes one sync.
    Synced,
    /// It is undone, unless a transaction of another kind has followed.
    Deferred,
}

fn write<T>(
    database: &Database,
    work: impl FnOnce(&WriteTransaction) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    write_as(Commit::TwoPhase, database, work)
}

fn write_as<T>(
    commit: Commit,
    database: &Database,
    work: impl FnOnce(&WriteTransaction) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    let mut transaction = database.begin_write()?;
    match commit {
        Commit::TwoPhase => transaction.set_two_phase_commit(true),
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
