//! The database, and the thread that brings it up to date with the log.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use fabric_evidence::Genesis;
use fabric_proto::bench::ArtifactChunk;
use fabric_schemas::chain::Link;
use fabric_schemas::{DeviceId, Digest};
use fabric_storage::{Checker, Damage};
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};
use redb::{Database, ReadableDatabase};
use tokio::sync::watch;

use super::backlog::Backlog;
use super::disk::Disk;
use super::entry::Group;
use super::incident::Health;
use super::log::Log;
use super::{JournalError, RETRY_AFTER, View, artifacts, tables};

/// Past this, nothing more is logged until the database has caught up.
const MAX_BACKLOG_BYTES: usize = 16 * 1024 * 1024;

pub struct Index {
    pub disk: Arc<dyn Disk>,
    pub health: Health,
    /// None between an error and the next successful reopening or rebuild.
    database: RwLock<Option<(Database, Checker)>>,
    /// The files must not be used, until the writer has built new ones from them.
    needs_rebuild: AtomicBool,
    /// Held by whoever changes the database, or replaces the files.
    writing: Mutex<()>,
    work: Mutex<Work>,
    changed: Condvar,
    progress: watch::Sender<Progress>,
}

#[derive(Default)]
struct Work {
    backlog: Backlog,
    /// Somebody needs the database to hold the group with this number.
    wanted: u64,
    closing: bool,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    indexed: u64,
    is_failing: bool,
}

impl Index {
    /// It has no database until [`Self::adopt`].
    pub fn new(disk: Arc<dyn Disk>, health: Health) -> Self {
        Self {
            disk,
            health,
            database: RwLock::new(None),
            needs_rebuild: AtomicBool::new(true),
            writing: Mutex::new(()),
            work: Mutex::default(),
            changed: Condvar::new(),
            progress: watch::Sender::default(),
        }
    }

    /// Goes on with files that have just been opened, or with none until they have been rebuilt.
    /// A backlog is one that the database has just failed to take.
    pub fn adopt(&self, database: Option<(Database, Checker)>, indexed: u64, backlog: Backlog) {
        let newest = backlog.groups().next_back().map(|it| it.number);
        let has_files = database.is_some();
        *self.database.write() = database.filter(|_| newest.is_none());
        self.needs_rebuild.store(!has_files, Ordering::SeqCst);
        let mut work = self.work.lock();
        (work.backlog, work.wanted) = (backlog, newest.unwrap_or(0));
        self.progress.send_replace(Progress {
            indexed,
            is_failing: newest.is_some(),
        });
        self.changed.notify_all();
    }

    pub fn needs_rebuild(&self) -> bool {
        self.needs_rebuild.load(Ordering::SeqCst)
    }

    /// Keeps the database's file as it is.
    pub fn pause(&self) -> MutexGuard<'_, ()> {
        self.writing.lock()
    }

    /// Notes the damage, if that is what `result` failed of.
    fn checked<T>(
        &self,
        checker: Option<&Checker>,
        result: Result<T, JournalError>,
    ) -> Result<T, JournalError> {
        let result = result.map_err(|it| checker.and_then(Checker::damage).map_or(it, Into::into));
        if let Err(JournalError::Damaged(damage)) = &result {
            self.report(damage);
        }
        result
    }

    fn report(&self, damage: &Damage) {
        // The writer rebuilds only under an incident, and clears the flag only after that.
        if !self.needs_rebuild() {
            self.health.begin_incident(damage);
            self.needs_rebuild.store(true, Ordering::SeqCst);
        }
    }

    fn with_database<T>(
        &self,
        visit: impl FnOnce(&Database, &Checker) -> Result<T, JournalError>,
    ) -> Result<T, JournalError> {
        let database = self.database.read();
        let database = database.as_ref().filter(|_| !self.needs_rebuild());
        let (database, checker) = database.ok_or(JournalError::Closed)?;
        self.checked(Some(checker), visit(database, checker))
    }

    pub fn backlog<T>(&self, visit: impl FnOnce(&Backlog) -> T) -> T {
        visit(&self.work.lock().backlog)
    }

    pub fn indexed(&self) -> u64 {
        self.progress.borrow().indexed
    }

    pub fn is_failing(&self) -> bool {
        self.progress.borrow().is_failing
    }

    pub fn view<T>(
        &self,
        read: impl FnOnce(&View) -> Result<T, JournalError>,
    ) -> Result<T, JournalError> {
        self.with_database(|database, _| read(&View::new(database.begin_read()?)))
    }

    /// Part of an artifact. None if there is none, or an `owner` is named whose it is not.
    pub fn artifact(
        &self,
        owner: Option<&str>,
        device: &DeviceId,
        digest: Digest,
        offset: u64,
    ) -> Result<Option<ArtifactChunk>, JournalError> {
        let find = || self.view(|view| view.artifact(owner, device, digest));
        let Some(listed) = find()? else {
            return Ok(None);
        };
        let read = listed.read(&*self.disk, offset);
        if let Err(JournalError::Damaged(damage)) = &read {
            // It may have been forgotten just now.
            if find()?.is_none() {
                return Ok(None);
            }
            let name = listed.file_name();
            if !self.disk.exists(&artifacts::set_aside_name(&name))? {
                self.health.report_artifact(name, damage);
            }
        }
        read.map(Some)
    }

    /// Checks about `bytes` of the database. Returns the next offset, or None at the end.
    pub fn scrub(&self, offset: u64, bytes: u64) -> Result<Option<u64>, JournalError> {
        let _files_stay = self.pause();
        self.with_database(|_, checker| Ok(checker.scrub(offset, bytes)?))
    }

    /// Notices a log file that has been deleted, cut short or replaced.
    pub fn check_log(&self, genesis: &Genesis) -> Result<(), JournalError> {
        let _files_stay = self.pause();
        self.checked(None, Log::open(&*self.disk, genesis).map(drop))
    }

    /// Has the database take every group that is logged, and `more` that are about to be.
    /// Returns the number of the last.
    pub fn hurry(&self, more: u64) -> u64 {
        let mut work = self.work.lock();
        let newest = work.backlog.groups().next_back().map(|it| it.number);
        let number = newest.unwrap_or_else(|| self.indexed()) + more;
        work.wanted = work.wanted.max(number);
        self.changed.notify_all();
        number
    }

    /// Makes the group readable. `announce` runs under the same lock, so whoever has read one of
    /// its receipts finds the head moved, and whoever has seen the head can read up to it.
    pub fn push(
        &self,
        group: Group,
        links: &[Option<Link>],
        bytes: usize,
        announce: impl FnOnce(),
    ) {
        let mut work = self.work.lock();
        if group.number <= work.wanted {
            self.changed.notify_all();
        }
        work.backlog.push(group, links, bytes);
        announce();
    }

    /// Returns once the database holds all that was durable at the call.
    pub async fn catch_up(&self) -> Result<(), JournalError> {
        let (number, mut progress) = (self.hurry(0), self.progress.subscribe());
        let settled = progress.wait_for(|it| it.indexed >= number || it.is_failing);
        let has_it = settled.await.is_ok_and(|it| it.indexed >= number);
        has_it.then_some(()).ok_or(JournalError::Closed)
    }

    /// Blocks while the backlog is full and the database is working on it.
    pub fn await_room(&self) -> Result<(), JournalError> {
        let is_full = |work: &Work| work.backlog.bytes() > MAX_BACKLOG_BYTES;
        let mut work = self.work.lock();
        (self.changed).wait_while(&mut work, |work| is_full(work) && !self.is_failing());
        (!is_full(&work)).then_some(()).ok_or(JournalError::Behind)
    }

    /// Has [`Self::run`] make one more attempt, close the database and return.
    pub fn close(&self) {
        self.work.lock().closing = true;
        self.changed.notify_all();
    }

    pub fn run(&self) {
        let mut closing = false;
        while !closing {
            closing = self.await_work();
            let began = Instant::now();
            if !self.write_backlog() && !closing {
                // Reopening reads the whole file, so a large one is tried less often.
                std::thread::sleep(RETRY_AFTER.max(began.elapsed()));
            }
        }
        self.database.write().take();
    }

    /// True if it is closing.
    fn await_work(&self) -> bool {
        let mut work = self.work.lock();
        self.changed.wait_while(&mut work, |work| {
            let oldest = work.backlog.groups().next();
            !work.closing && oldest.is_none_or(|it| it.number > work.wanted)
        });
        work.closing
    }

    /// False if that failed.
    fn write_backlog(&self) -> bool {
        let _writing = self.writing.lock();
        let groups: Vec<_> = self.backlog(|it| it.groups().cloned().collect());
        let written = self.write(&groups);
        match (&written, self.is_failing()) {
            (Ok(()), true) => tracing::info!("the journal's database can be written again"),
            (Err(error), false) if !self.needs_rebuild() => {
                tracing::error!(%error, "the journal's database cannot be written");
            }
            _ => {}
        }
        {
            let _no_waiter_misses_it = self.work.lock();
            (self.progress).send_modify(|it| it.is_failing = written.is_err());
            self.changed.notify_all();
        }
        if written.is_err() {
            self.database.write().take();
        }
        written.is_ok()
    }

    fn write(&self, groups: &[Arc<Group>]) -> Result<(), JournalError> {
        let Some(number) = groups.last().map(|it| it.number) else {
            return Ok(());
        };
        if self.database.read().is_none() && !self.needs_rebuild() {
            let reopened = self.checked(None, self.reopen())?;
            *self.database.write() = Some(reopened);
        }
        let groups = groups.iter().map(|it| &**it);
        for forgotten in self.with_database(|database, _| tables::commit(database, groups))? {
            let _or_it_only_takes_room = self.disk.remove(&forgotten);
        }
        let (position, gaps) = self.view(|view| Ok((view.position()?, view.gaps()?)))?;
        let mut work = self.work.lock();
        work.backlog.drop_through(number, position.head.seq, gaps);
        self.progress.send_modify(|it| it.indexed = number);
        Ok(())
    }

    fn reopen(&self) -> Result<(Database, Checker), JournalError> {
        let (database, checker) = self.disk.open_database()?;
        if View::new(database.begin_read()?).position()?.number < self.indexed() {
            return Err(checker
                .report("it has lost commits that were synced")
                .into());
        }
        Ok((database, checker))
    }
}
