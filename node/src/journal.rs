//! The bench's durable memory: intents, receipts and ledgers, behind one writer that
//! groups concurrent commits into one sync.
//!
//! An entry is durable once it is in the [`log`]. The [`index`] moves entries into redb, many at a
//! time, and until then the [`backlog`] answers for them.

mod backlog;
mod entry;
mod history;
mod index;
mod log;
mod replay;
mod tables;
#[cfg(test)]
pub mod test_disk;
#[cfg(test)]
mod tests;
mod view;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fabric_evidence::Genesis;
use fabric_fault_points::{create_database, create_file};
use fabric_node_core::{Filing, JournalReply, Query, Recorded, RequestId, Write, write_failed};
use fabric_schemas::chain::Head;
use fabric_schemas::{Code, CommandId, DeviceId, Digest, MhsError};
use redb::{Database, ReadableDatabase};
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use self::backlog::Known;
pub use self::entry::Record;
use self::entry::{CommandKey, Filed, text_of};
pub use self::history::Continuity;
use self::index::Index;
use self::log::{Log, Segments};
pub use self::view::{Chained, View};
use self::writer::{Submitted, Waiter, Writer};

/// In the data folder: the log's two files, and the database.
pub const FILES: [&str; 3] = ["journal.wal0", "journal.wal1", "journal.redb"];
const CACHE_BYTES: usize = 8 * 1024 * 1024;
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error(transparent)]
    Store(redb::Error),
    #[error("a stored record cannot be read: {0}")]
    Record(#[from] serde_json::Error),
    #[error("it has format version {0}, which needs a newer Labfabric than this one")]
    Newer(u64),
    #[error("it is closed after a disk error")]
    Closed,
    #[error(transparent)]
    Log(#[from] redb::BackendError),
    #[error("its log cannot be read: {0}")]
    Frame(#[from] postcard::Error),
    #[error("more is waiting for its database than it can hold")]
    Behind,
}

/// Opens the database, at the start and again after an I/O error.
type OpenDatabase = Box<dyn Fn() -> Result<Database, redb::DatabaseError> + Send + Sync>;

pub struct Disk {
    database: OpenDatabase,
    segments: Segments,
}

pub fn file_disk(folder: &Path) -> Result<Disk, JournalError> {
    let [first, second, path] = FILES.map(|name| folder.join(name));
    let segment = |path| create_file(path).map_err(redb::BackendError::from);
    let open = move || create_database(Database::builder().set_cache_size(CACHE_BYTES), &path);
    Ok(Disk {
        database: Box::new(open),
        segments: [segment(&first)?, segment(&second)?],
    })
}

/// What the journal held when it was opened.
pub struct Recovered {
    pub continuity: Continuity,
    pub bench: fabric_node_core::Recovered,
}

#[derive(Clone, Copy)]
struct RunningTime {
    opened: Instant,
    /// That of all earlier runs.
    earlier_ms: u64,
}

impl RunningTime {
    fn ms(self) -> u64 {
        self.earlier_ms + fabric_schemas::time::millis(self.opened.elapsed())
    }
}

pub struct Journal {
    index: Arc<Index>,
    writer: Writer,
    clock: RunningTime,
    genesis: Genesis,
    chain: Digest,
}

impl Journal {
    /// Opens the journal. An empty one starts its chain from `genesis`.
    pub fn open(disk: Disk, genesis: Genesis) -> Result<(Self, Recovered), JournalError> {
        let database = (disk.database)()?;
        tables::prepare(&database, &genesis)?;
        let genesis = View::new(database.begin_read()?).genesis()?;
        let mut log = Log::new(disk.segments, genesis.digest());
        let start = replay::replay(&mut log, &database)?;

        let clock = RunningTime {
            opened: Instant::now(),
            earlier_ms: start.running_ms,
        };
        let index = Index::new(disk.database, database, start.indexed, start.backlog);
        let index = Arc::new(index);
        let journal = Self {
            writer: Writer::start(log, index.clone(), clock, start.head),
            chain: genesis.digest(),
            index,
            clock,
            genesis,
        };
        Ok((journal, start.recovered))
    }

    pub fn genesis(&self) -> &Genesis {
        &self.genesis
    }

    pub fn chain(&self) -> Digest {
        self.chain
    }

    /// Milliseconds that this bench has run, over all its runs. Windows are measured on it,
    /// so neither downtime nor a wrong wall clock drains them.
    pub fn running_ms(&self) -> u64 {
        self.clock.ms()
    }

    /// Follows the newest durable receipt.
    pub fn head(&self) -> watch::Receiver<Head> {
        self.writer.head()
    }

    pub fn is_healthy(&self) -> bool {
        self.writer.is_healthy() && !self.index.is_failing()
    }

    /// Sets who gets the replies to [`Self::write`]. It is called on the writer's thread.
    pub fn on_reply(&self, listener: impl Fn(RequestId, JournalReply) + Send + Sync + 'static) {
        self.writer.listen(Box::new(listener));
    }

    /// Queues a write of the core's, and never blocks. False if there was no room for its entry.
    pub fn write(&self, write: Write) -> bool {
        let waiter = write.request.map_or(Waiter::Nobody, Waiter::Core);
        self.writer
            .submit(Submitted::Entry(write.entry), write.ledger, waiter)
    }

    /// Queues a record of the runtime's own. The future ends with the first attempt to write it.
    pub fn submit(&self, record: Record) -> impl Future<Output = Result<(), MhsError>> + use<> {
        let (tell, written) = oneshot::channel();
        self.writer
            .submit(Submitted::Record(record), None, Waiter::Task(tell));
        async { written.await.map_err(|_| write_failed()) }
    }

    pub async fn answer(&self, query: Query) -> JournalReply {
        let found = match query {
            Query::Outcome { devices, command } => {
                let mut found = Ok(None);
                for device in &devices {
                    if matches!(found, Ok(None)) {
                        found = self.outcome(device, command).await;
                    }
                }
                found
            }
            Query::Operation(id) => self.read(move |view| view.operation(&id)).await,
            Query::Tally(session) => {
                return JournalReply::Tally(self.read(move |view| view.tally(&session)).await);
            }
        };
        JournalReply::Found(found.map(|it| it.map(Box::new)))
    }

    /// True if it is known, without the disk, that the command has no outcome.
    pub fn is_unseen(&self, device: &DeviceId, command: CommandId) -> bool {
        self.index
            .backlog(|it| it.is_unseen(&(device.clone(), command)))
    }

    /// The receipt that a retry of this command is answered with. An id that was made at about the
    /// present time needs no disk.
    pub async fn outcome(
        &self,
        device: &DeviceId,
        command: CommandId,
    ) -> Result<Option<Recorded>, MhsError> {
        let key = (device.clone(), command);
        let known = self.index.backlog(|it| it.outcome(&key));
        let stored = move |view: &View| view.outcome(&key.0, key.1);
        let logged = match known {
            Known::Unseen => None,
            Known::Outcome(receipt) => Some(receipt),
            Known::Unless(stop) => match self.read_database(stored).await? {
                None => stop,
                found => return Ok(found),
            },
            Known::Nothing => return self.read(stored).await,
        };
        let recorded = logged.map(|it| it.recorded()).transpose();
        recorded.map_err(|error| self.unreadable(error))
    }

    /// Some of the durable receipts after `seq`, as [`View::after`] bounds them.
    pub async fn after(
        &self,
        seq: u64,
        limit: usize,
        max_bytes: usize,
    ) -> Result<Vec<Chained>, MhsError> {
        let logged = self.index.backlog(|backlog| {
            let mut bytes = 0;
            let has_room = |it: &Chained| {
                let before = bytes;
                bytes += it.body.len();
                before < max_bytes
            };
            Some(
                backlog
                    .after(seq)?
                    .take(limit)
                    .take_while(has_room)
                    .collect(),
            )
        });
        match logged {
            Some(page) => Ok(page),
            None => {
                self.read_database(move |view| view.after(seq, limit, max_bytes))
                    .await
            }
        }
    }

    /// Reads from one consistent view, which holds all that was durable at the call.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&View) -> Result<T, JournalError> + Send + 'static,
    ) -> Result<T, MhsError> {
        let caught_up = self.index.catch_up().await;
        caught_up.map_err(|error| self.unreadable(error))?;
        self.read_database(read).await
    }

    /// On a thread that may wait for the disk.
    async fn read_database<T: Send + 'static>(
        &self,
        read: impl FnOnce(&View) -> Result<T, JournalError> + Send + 'static,
    ) -> Result<T, MhsError> {
        let index = self.index.clone();
        let found = tokio::task::spawn_blocking(move || index.view(read)).await;
        let found = found.map_err(|error| self.unreadable(error))?;
        found.map_err(|error| self.unreadable(error))
    }

    fn unreadable(&self, cause: impl std::fmt::Display) -> MhsError {
        // Writing shows whether the database must be reopened.
        self.index.hurry(1);
        drop(self.submit(Record::Checkpoint));
        let message = format!("the bench cannot read its journal: {cause}");
        MhsError::new(Code::Internal, message).reason("journal_read_failed")
    }

    /// Writes what is queued, if the disk allows, and closes the database.
    pub async fn close(&self) {
        drop(self.submit(Record::Checkpoint));
        self.writer.close().await;
    }
}
