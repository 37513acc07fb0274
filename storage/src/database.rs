//! Opening a database, with every page of it verified.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use redb::{Database, DatabaseError, StorageBackend, StorageError};

use crate::{Checker, Damage};

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error(transparent)]
    Database(#[from] DatabaseError),
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        Self::Database(error.into())
    }
}

/// Opens a database that must exist. It reads all the pages that are in use.
pub fn open_database(cache_bytes: usize, path: &Path) -> Result<(Database, Checker), OpenError> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(Damage::new(path, "it is missing").into());
        }
        opened => opened?,
    };
    // redb would make a new database of it.
    if file.metadata()?.len() == 0 {
        return Err(Damage::new(path, "it is empty").into());
    }
    let disk = fabric_fault_points::open_sparse_file(path)?;
    open(cache_bytes, Checker::new(path, Some(file), disk))
}

/// As [`open_database`], but an absent file is created.
pub fn create_database(cache_bytes: usize, path: &Path) -> Result<(Database, Checker), OpenError> {
    let folder = File::open(path.with_file_name("."))?;
    folder.lock()?;
    // A file whose creation was cut short would look damaged, so it gets its name once it is whole.
    if !path.try_exists()? {
        let draft = path.with_added_extension("new");
        File::create(&draft)?;
        drop(Database::create(&draft)?);
        fs::rename(draft, path)?;
        folder.sync_all()?;
    }
    drop(folder);
    open_database(cache_bytes, path)
}

/// Opens the database on a test's disk, which `path` only names. An empty disk gets a new one.
pub fn open_backend(
    cache_bytes: usize,
    path: &Path,
    disk: Box<dyn StorageBackend>,
) -> Result<(Database, Checker), OpenError> {
    open(cache_bytes, Checker::new(path, None, disk))
}

fn open(cache_bytes: usize, checker: Checker) -> Result<(Database, Checker), OpenError> {
    let opened = catch_unwind(AssertUnwindSafe(|| {
        Database::builder()
            .set_cache_size(cache_bytes)
            .set_check_integrity_on_open(true)
            .create_with_backend(checker.clone())
    }));
    let problem = match opened {
        Ok(Ok(database)) => {
            checker.mark_verified();
            return Ok((database, checker));
        }
        Ok(Err(error)) if checker.damage().is_none() && !means_damage(&error) => {
            return Err(error.into());
        }
        // An error of redb, or its panic. Its words are about its own insides.
        Ok(Err(_)) | Err(_) => "its contents are not as they were written",
    };
    Err(checker.report(problem).into())
}

fn means_damage(error: &DatabaseError) -> bool {
    match error {
        // No release wrote an older file format of redb, so the version's byte is damaged.
        DatabaseError::UpgradeRequired(_) => true,
        DatabaseError::Storage(StorageError::Corrupted(_)) => true,
        DatabaseError::Storage(StorageError::Io(error)) => error.kind() == ErrorKind::InvalidData,
        _ => false,
    }
}
