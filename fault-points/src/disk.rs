//! Real files on a disk that can fail and lose its power.
//!
//! Writes go straight to the file, so SIGKILL keeps them, as the kernel's cache would. What each
//! replaced is remembered until the next sync, and a power cut puts that back: all of it, or some
//! sectors. The host's own disk is never synced: the only power cuts are these.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use redb::{BackendError, StorageBackend};

use crate::armed::{lock, reach, report};
use crate::{CrashPoint, DiskState, Order};

/// The least that a disk writes whole.
const SECTOR_BYTES: u64 = 512;

static DRIVE: Mutex<Drive> = Mutex::new(Drive {
    state: DiskState::Sound,
    has_struck: false,
    tears: false,
    unsynced: BTreeMap::new(),
});

struct Drive {
    state: DiskState,
    has_struck: bool,
    tears: bool,
    /// By path, so that it outlasts a database that is reopened after an error. Oldest first.
    unsynced: BTreeMap<PathBuf, Vec<Undo>>,
}

/// A file as it was before one change.
struct Undo {
    file: Arc<File>,
    len: u64,
    offset: u64,
    bytes: Vec<u8>,
    is_resize: bool,
}

impl Drive {
    fn fail_if(&mut self, states: &[DiskState]) -> io::Result<()> {
        if !states.contains(&self.state) {
            return Ok(());
        }
        if !std::mem::replace(&mut self.has_struck, true) {
            report(Order::Disk(self.state));
        }
        Err(match self.state {
            DiskState::Full => io::ErrorKind::StorageFull.into(),
            _ => io::Error::other("input/output error"),
        })
    }
}

pub fn set(state: DiskState) {
    let mut drive = lock(&DRIVE);
    (drive.state, drive.has_struck) = (state, false);
    if state == DiskState::Lying {
        report(Order::Disk(state));
    }
}

pub fn tear_next() {
    lock(&DRIVE).tears = true;
}

/// Takes every file back to its last sync, or a part of the way. Nothing reaches the disk while the
/// result is held.
pub fn drop_unsynced() -> impl Sized {
    let drive = lock(&DRIVE);
    for changes in drive.unsynced.values() {
        let random = RandomState::new();
        let kept = |part| match drive.tears {
            true => random.hash_one(part) as usize % (changes.len() + 1),
            false => 0,
        };
        if roll_back(changes, kept).is_err() {
            // The host's own disk has failed. The exit code must not pass for an orderly cut.
            std::process::exit(1);
        }
    }
    if drive.tears && !drive.unsynced.is_empty() {
        report(Order::Tear);
    }
    drive
}

/// What a disk makes durable apart from the rest of a file.
#[derive(Hash)]
enum Part {
    Length,
    Sector(u64),
}

/// Leaves each part of a file as it was after the first `kept` of its changes.
fn roll_back(changes: &[Undo], kept: impl Fn(Part) -> usize) -> io::Result<()> {
    let Some(Undo { file, .. }) = changes.first() else {
        return Ok(());
    };
    let resizes_kept = kept(Part::Length);
    let len = match changes.get(resizes_kept) {
        Some(first_lost) => first_lost.len,
        None => file.metadata()?.len(),
    };
    for (number, undo) in changes.iter().enumerate().rev() {
        let (mut at, mut left) = (undo.offset, &undo.bytes[..]);
        while !left.is_empty() {
            let room = (SECTOR_BYTES - at % SECTOR_BYTES) as usize;
            let (piece, rest) = left.split_at(room.min(left.len()));
            let first_lost = match undo.is_resize {
                true => resizes_kept,
                false => kept(Part::Sector(at / SECTOR_BYTES)),
            };
            if number >= first_lost {
                file.write_all_at(piece, at)?;
            }
            (at, left) = (at + piece.len() as u64, rest);
        }
    }
    file.set_len(len)
}

#[derive(Debug)]
pub struct Disk {
    path: PathBuf,
    file: Arc<File>,
    /// It may have holes, so any write may need space. Otherwise only growing does.
    is_sparse: bool,
}

impl Disk {
    pub fn open(path: &Path, is_sparse: bool) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(path)?;
        Ok(Self {
            path: path.to_owned(),
            file: Arc::new(file),
            is_sparse,
        })
    }

    /// Makes a change that destroys what the file has from `offset` up to `end`.
    fn change(&self, offset: u64, end: u64, act: impl Fn() -> io::Result<()>) -> io::Result<()> {
        let mut drive = lock(&DRIVE);
        drive.fail_if(&[DiskState::WriteError])?;
        let len = self.file.metadata()?.len();
        // A new length destroys all that follows it.
        let is_resize = end == u64::MAX;
        let reaches = if is_resize { offset } else { end };
        if self.is_sparse || reaches > len {
            drive.fail_if(&[DiskState::Full])?;
        }
        let mut bytes = vec![0; end.min(len).saturating_sub(offset) as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        let undo = Undo {
            file: self.file.clone(),
            len,
            offset,
            bytes,
            is_resize,
        };
        let unsynced = drive.unsynced.entry(self.path.clone()).or_default();
        unsynced.push(undo);
        act()
    }
}

impl StorageBackend for Disk {
    fn len(&self) -> Result<u64, BackendError> {
        let _powered = lock(&DRIVE);
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let _powered = lock(&DRIVE);
        Ok(self.file.read_exact_at(out, offset)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.change(len, u64::MAX, || self.file.set_len(len))?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let end = offset + data.len() as u64;
        Ok(self.change(offset, end, || self.file.write_all_at(data, offset))?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        reach(CrashPoint::BeforeSync);
        let mut drive = lock(&DRIVE);
        drive.fail_if(&[DiskState::SyncError])?;
        if drive.state != DiskState::Lying {
            drive.unsynced.remove(&self.path);
        }
        Ok(())
    }
}
