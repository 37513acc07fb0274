//! Stands between redb and its file, and lets no damaged page through.

use std::fmt;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use crate::Damage;
use crate::header::{self, HEADER_BYTES, NOTE_BYTES, NOTE_OFFSET};
use crate::pages::{PAGE_BYTES, Pages, checksums_of};

/// What has been found in one open database, and the means to look for more.
#[derive(Clone)]
pub struct Checker(Arc<Shared>);

struct Shared {
    path: PathBuf,
    /// None on a test's disk.
    file: Option<File>,
    disk: Box<dyn StorageBackend>,
    pages: Mutex<Pages>,
    /// Held while the file changes.
    writer: Mutex<Writer>,
    damage: OnceLock<Damage>,
}

#[derive(Default)]
struct Writer {
    /// The commit that the header names.
    written_commit: u64,
    synced_commit: u64,
    /// While it opens, redb syncs a header before it has verified the commit that this names.
    is_verified: bool,
    is_closed: bool,
}

impl Checker {
    pub(crate) fn new(path: &Path, file: Option<File>, disk: Box<dyn StorageBackend>) -> Self {
        let mut note = [0; NOTE_BYTES];
        let read = disk.read(NOTE_OFFSET, &mut note).ok();
        let synced_commit = read.and_then(|()| header::read_note(&note));
        let writer = Writer {
            synced_commit: synced_commit.unwrap_or(0),
            ..Writer::default()
        };
        Self(Arc::new(Shared {
            path: path.to_owned(),
            file,
            disk,
            pages: Mutex::default(),
            writer: Mutex::new(writer),
            damage: OnceLock::new(),
        }))
    }

    pub(crate) fn mark_verified(&self) {
        self.0.writer.lock().is_verified = true;
    }

    /// The first damage that a read, a scrub or the database's user found.
    pub fn damage(&self) -> Option<Damage> {
        self.0.damage.get().cloned()
    }

    /// Notes damage, unless some is known already. Returns the first.
    pub fn report(&self, problem: impl ToString) -> Damage {
        let found = || Damage::new(&self.0.path, problem);
        self.0.damage.get_or_init(found).clone()
    }

    /// Checks about `bytes` of the file from `offset`, which is 0 or what the last call returned.
    /// None at the file's end. It blocks, and its caller sets the pace.
    pub fn scrub(&self, offset: u64, bytes: u64) -> Result<Option<u64>, Damage> {
        // A difference may be a write that is under way. Only a second look keeps the writer waiting.
        let scrubbed = self.compare(offset, bytes).or_else(|_| {
            let writer = self.0.writer.lock();
            match writer.is_closed {
                true => Ok(None),
                false => self.compare(offset, bytes),
            }
        });
        scrubbed.map_err(|problem| self.report(problem))
    }

    fn compare(&self, offset: u64, bytes: u64) -> Result<Option<u64>, String> {
        let end = self.0.pages.lock().end();
        let next = match offset {
            0 => PAGE_BYTES as u64,
            _ => end.min(offset + bytes.next_multiple_of(PAGE_BYTES as u64)),
        };
        let length = match offset {
            0 => HEADER_BYTES,
            _ => next.saturating_sub(offset) as usize,
        };
        if let Some(file) = &self.0.file {
            let inode = |found: io::Result<Metadata>| found.ok().map(|it| it.ino());
            if inode(self.0.path.metadata()) != inode(file.metadata()) {
                return Err("it has been deleted or replaced".to_owned());
            }
            // Otherwise the kernel's cache would answer, and not the disk.
            let forget = PosixFadviseAdvice::POSIX_FADV_DONTNEED;
            let _only_a_hint = posix_fadvise(file, offset as _, length as _, forget);
        }
        let mut read = vec![0; length];
        match self.0.disk.read(offset, &mut read) {
            Ok(()) => {
                let read = checksums_of(&read);
                let differing = self.0.pages.lock().first_difference(offset, &read);
                differing.map_or(Ok(()), |at| Err(has_changed(at)))?;
            }
            Err(error) => unreadable(offset, &error).map_or(Ok(()), Err)?,
        }
        Ok((next < end).then_some(next))
    }

    fn refuse(&self, problem: impl ToString) -> BackendError {
        BackendError::Other(Box::new(self.report(problem)))
    }
}

fn has_changed(offset: u64) -> String {
    format!("the page at byte {offset} does not match its checksum")
}

/// The problem, if a read failed because the bytes are gone.
fn unreadable(offset: u64, error: &BackendError) -> Option<String> {
    let BackendError::Io(error) = error else {
        return None;
    };
    if error.kind() == ErrorKind::UnexpectedEof {
        return Some("it has been cut short".to_owned());
    }
    is_bad_sector(error).then(|| format!("the disk cannot read byte {offset}: {error}"))
}

/// Whether a read failed because the disk, or a filesystem with checksums, has lost the bytes.
pub fn is_bad_sector(error: &io::Error) -> bool {
    let errno = error.raw_os_error().map(Errno::from_raw);
    matches!(errno, Some(Errno::EIO | Errno::EBADMSG))
}

impl fmt::Debug for Checker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.path.fmt(f)
    }
}

/// Passes redb's file locks on to the disk.
macro_rules! forward_locks {
    ($($method:ident -> $result:ty),*) => {$(
        fn $method(&self, start: Bound<u64>, end: Bound<u64>) -> Result<$result, BackendError> {
            self.0.disk.$method(start, end)
        }
    )*};
}

impl StorageBackend for Checker {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.disk.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        if let Err(error) = self.0.disk.read(offset, out) {
            return Err(unreadable(offset, &error).map_or(error, |problem| self.refuse(problem)));
        }
        // redb reads its header only while it opens, and checks that itself.
        if offset == 0 {
            return Ok(());
        }
        let read = checksums_of(out);
        let mut pages = self.0.pages.lock();
        pages.learn(offset, &read);
        let differing = pages.first_difference(offset, &read);
        differing.map_or(Ok(()), |at| Err(self.refuse(has_changed(at))))
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let mut writer = self.0.writer.lock();
        if offset == 0
            && let Some(commit) = header::current_commit(data)
        {
            // While it opens, redb writes the header of the commit that it has chosen.
            if commit < writer.synced_commit {
                return Err(self.refuse("its newest commit was synced, and cannot be read"));
            }
            writer.written_commit = commit;
        }
        let mut checksums = checksums_of(data);
        let written = self.0.disk.write(offset, data);
        if written.is_err() {
            checksums.fill(None);
        }
        self.0.pages.lock().set(offset, &checksums);
        written
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let _writer = self.0.writer.lock();
        self.0.pages.lock().truncate(len);
        self.0.disk.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let commit = self.0.writer.lock().written_commit;
        self.0.disk.sync_data()?;
        let mut writer = self.0.writer.lock();
        if writer.is_verified && commit > writer.synced_commit {
            writer.synced_commit = commit;
            // The commit is durable, so a failure here must not fail it.
            let _noted_or_not = self.0.disk.write(NOTE_OFFSET, &header::write_note(commit));
        }
        Ok(())
    }

    fn close(&self) -> Result<(), BackendError> {
        self.0.writer.lock().is_closed = true;
        self.0.disk.close()
    }

    forward_locks! {
        try_lock_range -> bool,
        try_lock_shared_range -> bool,
        lock_range -> (),
        lock_shared_range -> (),
        unlock_range -> (),
        query_lock_range -> bool
    }
}
