//! The bench's durable memory: intents, receipts and ledgers, behind one writer that
//! groups concurrent commits into one sync.
//!
//! An entry is durable once it is in the [`log`]. The [`index`] moves entries into redb, many at a
//! time, and until then the [`backlog`] answers for them.
//!
//! Whatever is read is checked first. Damage begins an [`Incident`]: [`salvage`] builds new files
//! from what is left, and the journal vouches for no command id until an operator has agreed.

mod artifacts;
mod backlog;
mod disk;
mod documents;
mod draft;
mod entry;
mod format2;
mod frames;
mod history;
mod incident;
mod index;
mod log;
mod recovery;
mod replay;
mod salvage;
mod scrub;
mod tables;
#[cfg(test)]
pub mod test_disk;
#[cfg(test)]
mod tests;
mod view;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use fabric_evidence::Genesis;
use fabric_node_core::{Filing, JournalReply, Query, Recorded, RequestId, Write, write_failed};
use fabric_proto::bench::ArtifactChunk;
use fabric_schemas::chain::Head;
use fabric_schemas::{Code, CommandId, DeviceId, Digest, MhsError};
use fabric_storage::frame::FrameError;
use fabric_storage::{Damage, OpenError};
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use self::backlog::Known;
pub use self::disk::{DATABASE, Disk, LOG_FILES, file_disk};
pub use self::entry::{CommandKey, Record};
use self::entry::{Filed, text_of};
pub use self::history::Continuity;
use self::incident::Health;
pub use self::incident::{Consent, Incident};
use self::index::Index;
pub use self::salvage::{Counts, RecordedSpan};
pub use self::view::{Chained, View};
use self::writer::{Submitted, Waiter, Writer};

/// What a journal consists of, in the data folder.
pub const FILES: [&str; 4] = [artifacts::FOLDER, LOG_FILES[0], LOG_FILES[1], DATABASE];
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error(transparent)]
    Store(redb::Error),
    #[error(transparent)]
    File(#[from] redb::BackendError),
    #[error(transparent)]
    Folder(#[from] std::io::Error),
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error("a stored document cannot be read: {0}")]
    Document(#[from] serde_json::Error),
    #[error("a stored frame cannot be read: {0}")]
    Payload(#[from] postcard::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("it has format version {0}, which needs a newer Labfabric than this one")]
    Newer(u64),
    #[error("it has a frame of version {0}, which needs a newer Labfabric than this one")]
    NewerFrame(u8),
    #[error("it is closed after a disk error")]
    Closed,
    #[error("more is waiting for its database than it can hold")]
    Behind,
}

impl From<OpenError> for JournalError {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Damaged(damage) => damage.into(),
            OpenError::Database(error) => error.into(),
        }
    }
}

/// Completes a replacement of the journal's files that a crash cut short, so that [`FILES`] are all.
pub fn settle(disk: &dyn Disk) -> Result<(), JournalError> {
    draft::finish(disk)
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
    pub fn open(disk: Arc<dyn Disk>, genesis: Genesis) -> Result<(Self, Recovered), JournalError> {
        let mut start = replay::open(&*disk, &genesis)?;
        start.recovered.bench.is_damaged =
            (start.incident.as_ref()).is_some_and(Incident::awaits_operator);
        let clock = RunningTime {
            opened: Instant::now(),
            earlier_ms: start.position.running_ms,
        };
        let files = start.files.map(|it| (it.log, (it.database, it.checker)));
        let (log, database) = files.unzip();
        let index = Arc::new(Index::new(disk, Health::new(start.incident)));
        index.adopt(database, start.indexed, start.backlog);
        let genesis = start.genesis;
        let journal = Self {
            writer: Writer::start(log, index.clone(), genesis.clone(), clock, start.position),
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
                match self.first_outcome(&devices, command).await {
                    Ok(None) => self.check_not_lost(command).map(|()| None),
                    found => found,
                }
            }
            Query::Operation(id) => self.read(move |view| view.operation(&id)).await,
            Query::Tally(session) => {
                return JournalReply::Tally(self.read(move |view| view.tally(&session)).await);
            }
        };
        JournalReply::Found(found.map(|it| it.map(Box::new)))
    }

    /// The outcome under the first of a device's names that has one.
    pub async fn first_outcome(
        &self,
        names: &[DeviceId],
        command: CommandId,
    ) -> Result<Option<Recorded>, MhsError> {
        for device in names {
            if let Some(found) = self.outcome(device, command).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// True if it is known, without the disk, that the command has no outcome.
    pub fn is_unseen(&self, device: &DeviceId, command: CommandId) -> bool {
        let key = (device.clone(), command);
        self.index.backlog(|it| it.is_unseen(&key)) && self.check_not_lost(command).is_ok()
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

    /// Part of an artifact. None if there is none, or an `owner` is named whose it is not.
    pub async fn artifact(
        &self,
        owner: Option<String>,
        device: DeviceId,
        digest: Digest,
        offset: u64,
    ) -> Result<Option<ArtifactChunk>, MhsError> {
        self.read(|_| Ok(())).await?;
        let read =
            self.step(move |index| index.artifact(owner.as_deref(), &device, digest, offset));
        read.await.map_err(|error| self.unreadable(error))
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

    async fn read_database<T: Send + 'static>(
        &self,
        read: impl FnOnce(&View) -> Result<T, JournalError> + Send + 'static,
    ) -> Result<T, MhsError> {
        let found = self.step(move |index| index.view(read)).await;
        found.map_err(|error| self.unreadable(error))
    }

    /// On a thread that may wait for the disk.
    async fn step<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Index) -> Result<T, JournalError> + Send + 'static,
    ) -> Result<T, JournalError> {
        let index = self.index.clone();
        let done = tokio::task::spawn_blocking(move || step(&index)).await;
        done.map_err(std::io::Error::from)?
    }

    fn unreadable(&self, cause: JournalError) -> MhsError {
        // Writing shows whether the database must be reopened or rebuilt.
        self.index.hurry(1);
        drop(self.submit(Record::Checkpoint));
        let message = format!("the bench cannot read its journal: {cause}");
        let reason = match cause {
            JournalError::Damaged(_) => MhsError::DAMAGED,
            _ => "journal_read_failed",
        };
        MhsError::new(Code::Internal, message).reason(reason)
    }

    /// Writes what is queued, if the disk allows, and closes the database.
    pub async fn close(&self) {
        drop(self.submit(Record::Checkpoint));
        self.writer.close().await;
    }
}
