//! The database, and the thread that brings it up to date with the log.

use std::sync::Arc;

use fabric_schemas::chain::Link;
use parking_lot::{Condvar, Mutex, RwLock};
use redb::{Database, ReadableDatabase};
use tokio::sync::watch;

use super::backlog::Backlog;
use super::log::Group;
use super::{JournalError, OpenDatabase, RETRY_AFTER, View, tables};

/// Past this, nothing more is logged until the database has caught up.
const MAX_BACKLOG_BYTES: usize = 16 * 1024 * 1024;

pub struct Index {
    open: OpenDatabase,
    /// None between an I/O error and the next successful reopening.
    database: RwLock<Option<Database>>,
    work: Mutex<Work>,
    changed: Condvar,
    progress: watch::Sender<Progress>,
}

struct Work {
    backlog: Backlog,
    /// Somebody needs the database to hold the group with this number.
    wanted: u64,
    closing: bool,
}

#[derive(Clone, Copy)]
struct Progress {
    indexed: u64,
    is_failing: bool,
}

impl Index {
    /// A backlog at the start is one that the database has just failed to take.
    pub fn new(open: OpenDatabase, database: Database, indexed: u64, backlog: Backlog) -> Self {
        let newest = backlog.groups().next_back().map(|it| it.number);
        Self {
            open,
            database: RwLock::new(newest.is_none().then_some(database)),
            work: Mutex::new(Work {
                backlog,
                wanted: newest.unwrap_or(0),
                closing: false,
            }),
            changed: Condvar::new(),
            progress: watch::Sender::new(Progress {
                indexed,
                is_failing: newest.is_some(),
            }),
        }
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
        let database = self.database.read();
        let database = database.as_ref().ok_or(JournalError::Closed)?;
        read(&View::new(database.begin_read()?))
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

    pub fn push(&self, group: Group, links: &[Option<Link>], bytes: usize) {
        let mut work = self.work.lock();
        if group.number <= work.wanted {
            self.changed.notify_all();
        }
        work.backlog.push(group, links, bytes);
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
            let groups;
            (groups, closing) = self.take();
            let written = self.write(&groups);
            match (&written, self.is_failing()) {
                (Ok(()), true) => tracing::info!("the journal's database can be written again"),
                (Err(error), false) => {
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
                std::thread::sleep(RETRY_AFTER);
            }
        }
        self.database.write().take();
    }

    fn take(&self) -> (Vec<Arc<Group>>, bool) {
        let mut work = self.work.lock();
        self.changed.wait_while(&mut work, |work| {
            let oldest = work.backlog.groups().next();
            !work.closing && oldest.is_none_or(|it| it.number > work.wanted)
        });
        (work.backlog.groups().cloned().collect(), work.closing)
    }

    fn write(&self, groups: &[Arc<Group>]) -> Result<(), JournalError> {
        let Some(number) = groups.last().map(|it| it.number) else {
            return Ok(());
        };
        if self.database.read().is_none() {
            let reopened = (self.open)()?;
            *self.database.write() = Some(reopened);
        }
        {
            let database = self.database.read();
            let database = database.as_ref().ok_or(JournalError::Closed)?;
            tables::commit(database, groups.iter().map(|it| &**it))?;
        }
        let (head, gaps) = self.view(|view| Ok((view.head()?, view.gaps()?)))?;
        let mut work = self.work.lock();
        work.backlog.drop_through(number, head.seq, gaps);
        self.progress.send_modify(|it| it.indexed = number);
        Ok(())
    }
}
