//! The data folder, as the journal uses it. Tests put one in memory in its place.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fabric_storage::{Checker, OpenError};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use redb::{Database, StorageBackend};

pub const DATABASE: &str = "journal.redb";
pub const LOG_FILES: [&str; 2] = ["journal.wal0", "journal.wal1"];
pub const CACHE_BYTES: usize = 8 * 1024 * 1024;

pub type File = Box<dyn StorageBackend>;

/// A name is a path inside the folder. A name that was created or changed is durable when the call
/// returns.
pub trait Disk: Send + Sync {
    /// For messages.
    fn path(&self, name: &str) -> PathBuf;
    fn exists(&self, name: &str) -> io::Result<bool>;
    /// None if it does not exist.
    fn open(&self, name: &str) -> io::Result<Option<File>>;
    /// An empty file, in place of any that has the name.
    fn create(&self, name: &str) -> io::Result<File>;
    /// Opens [`DATABASE`], and verifies all of it.
    fn open_database(&self) -> Result<(Database, Checker), OpenError>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// It need not exist.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Has the next read of the file answered by the disk, and not by the kernel's cache.
    fn evict(&self, _name: &str) {}
}

pub fn file_disk(folder: &Path) -> Arc<dyn Disk> {
    Arc::new(Folder(folder.to_owned()))
}

struct Folder(PathBuf);

impl Folder {
    /// The path of `name`, whose own folder exists from now on.
    fn prepare(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.path(name);
        if let Some(folder) = path.parent().filter(|it| !it.is_dir()) {
            fs::create_dir(folder)?;
            sync_name(folder)?;
        }
        Ok(path)
    }
}

fn sync_name(path: &Path) -> io::Result<()> {
    fs::File::open(path.with_file_name("."))?.sync_all()
}

impl Disk for Folder {
    fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn exists(&self, name: &str) -> io::Result<bool> {
        self.path(name).try_exists()
    }

    fn open(&self, name: &str) -> io::Result<Option<File>> {
        let open = || fabric_fault_points::create_file(&self.path(name));
        self.exists(name)?.then(open).transpose()
    }

    fn create(&self, name: &str) -> io::Result<File> {
        self.remove(name)?;
        let path = self.prepare(name)?;
        let file = fabric_fault_points::create_file(&path)?;
        sync_name(&path).map(|()| file)
    }

    fn open_database(&self) -> Result<(Database, Checker), OpenError> {
        fabric_storage::open_database(CACHE_BYTES, &self.path(DATABASE))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (self.path(from), self.prepare(to)?);
        fs::rename(&from, &to)?;
        sync_name(&to)?;
        sync_name(&from)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn evict(&self, name: &str) {
        if let Ok(file) = fs::File::open(self.path(name)) {
            let _only_a_hint = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
    }
}
