//! The bench's durable memory: intents, receipts and ledgers, behind one writer that
//! groups concurrent commits into one sync.

mod history;
mod tables;
#[cfg(test)]
pub mod test_disk;
mod writer;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use fabric_drivers::Artifact;
use fabric_fault_points::create_database;
use fabric_schemas::evidence::{Genesis, Head, Link};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, CommandId, DeviceId, Digest, MhsError, OperationId, RawJson};
use fabric_schemas::{ReceiptId, SessionId, json};
use parking_lot::RwLock;
use redb::{Database, ReadableDatabase};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::history::Continuity;
pub use self::tables::{Chained, Recorded, View};
use self::writer::Writer;
use crate::envelope::Ledger;

const CACHE_BYTES: usize = 16 * 1024 * 1024;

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
}

/// Opens the database, at the start and again after an I/O error.
pub type Disk = Box<dyn Fn() -> Result<Database, redb::DatabaseError> + Send + Sync>;

pub fn file_disk(path: &Path) -> Disk {
    let path = path.to_owned();
    Box::new(move || create_database(Database::builder().set_cache_size(CACHE_BYTES), &path))
}

/// A command that is about to actuate. Found at a restart, it becomes an `unknown` receipt.
#[derive(Serialize, Deserialize)]
pub struct Intent {
    pub receipt: Receipt,
    pub idempotent: bool,
}

/// What a receipt means for its command id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filing {
    /// What a retry is answered with. It closes the intent.
    Outcome,
    /// A refusal of the id's own claimant. It closes any intent and leaves the id free.
    Withdrawn,
    /// A refusal that never claimed the id.
    Refusal,
    /// A stop: it is never a retry, so it takes the id only if that is free.
    Stop,
    /// Only part of the chain: an interim `unknown`, or the bench's own act.
    Note,
}

/// One record on its way to the disk, already serialised.
pub struct Entry(Record);

enum Record {
    Intent(CommandKey, String),
    Receipt(Box<Filed>),
    /// With the receipts, by command, that it takes over from earlier chains.
    Continuity(Continuity, Vec<(CommandKey, RawJson)>),
    /// Drops some of the receipts up to this `seq`.
    Forget(u64),
    /// Nothing but the ledgers and the clock, which every commit carries.
    Checkpoint,
}

type CommandKey = (DeviceId, CommandId);

struct Filed {
    filing: Filing,
    body: Arc<str>,
    key: CommandKey,
    receipt_id: ReceiptId,
    session_id: SessionId,
    /// Whose its artifacts are.
    principal: String,
    operation_id: Option<OperationId>,
    status: Status,
    revision: Option<u64>,
    artifacts: Vec<(Digest, Artifact)>,
}

impl Entry {
    pub fn intent(intent: &Intent) -> Self {
        let key = (intent.receipt.device_id.clone(), intent.receipt.command_id);
        Self(Record::Intent(key, json::to_raw(intent).get().to_owned()))
    }

    pub fn receipt(receipt: &Receipt, filing: Filing, artifacts: Vec<(Digest, Artifact)>) -> Self {
        Self(Record::Receipt(Box::new(Filed {
            filing,
            body: json::canonical(receipt).into(),
            key: (receipt.device_id.clone(), receipt.command_id),
            receipt_id: receipt.receipt_id,
            session_id: receipt.session_id.clone(),
            principal: (receipt.principal.as_ref())
                .map(|it| it.id.clone())
                .unwrap_or_default(),
            operation_id: receipt.operation_id.clone(),
            status: receipt.status,
            revision: receipt.state_revision_after,
            artifacts,
        })))
    }

    pub fn continuity(continuity: Continuity, inherited: Vec<(CommandKey, RawJson)>) -> Self {
        Self(Record::Continuity(continuity, inherited))
    }

    pub fn forget(through: u64) -> Self {
        Self(Record::Forget(through))
    }

    pub fn checkpoint() -> Self {
        Self(Record::Checkpoint)
    }
}

#[derive(Clone, Copy)]
enum Fate {
    Waiting,
    /// The disk refused it. A receipt is tried again until it is durable; an intent is not.
    Failed,
    Durable(Option<Link>),
}

/// Follows one entry to the disk. Dropping it withdraws nothing.
pub struct Ticket {
    fate: watch::Receiver<Fate>,
    body: Option<Arc<str>>,
}

impl Ticket {
    /// Returns once the entry is durable, or the first attempt has failed.
    pub async fn written(&mut self) -> Result<(), MhsError> {
        self.link().await.map(drop)
    }

    /// Like [`Self::written`], for a receipt: it comes back with its link.
    pub async fn chained(&mut self) -> Result<RawJson, MhsError> {
        let (link, body) = (self.link().await?, self.body.as_deref());
        let chained = link.zip(body).and_then(|(l, body)| l.attach(body).ok());
        chained.ok_or_else(write_failed)
    }

    /// Waits through disk errors. False if the journal closed first.
    pub async fn durable(&mut self) -> bool {
        let durable = |fate: &Fate| matches!(fate, Fate::Durable(_));
        self.fate.wait_for(durable).await.is_ok()
    }

    async fn link(&mut self) -> Result<Option<Link>, MhsError> {
        let decided = |fate: &Fate| !matches!(fate, Fate::Waiting);
        match self.fate.wait_for(decided).await.as_deref() {
            Ok(Fate::Durable(link)) => Ok(*link),
            _ => Err(write_failed()),
        }
    }
}

pub fn write_failed() -> MhsError {
    MhsError::new(Code::Internal, "the bench cannot write its journal")
        .reason("journal_write_failed")
        .remedy("Have an operator check the bench's disk. Stops still work.")
}

/// What the journal held when it was opened.
pub struct Recovered {
    pub continuity: Continuity,
    pub ledgers: BTreeMap<DeviceId, Ledger>,
    pub revisions: BTreeMap<DeviceId, u64>,
    pub intents: Vec<Intent>,
}

struct Store {
    disk: Disk,
    /// None between an I/O error and the next successful reopening.
    database: RwLock<Option<Database>>,
    opened: Instant,
    /// The running time of all earlier runs.
    earlier_ms: u64,
}

impl Store {
    fn running_ms(&self) -> u64 {
        self.earlier_ms + fabric_schemas::time::millis(self.opened.elapsed())
    }

    fn view<T>(
        &self,
        read: impl FnOnce(&View) -> Result<T, JournalError>,
    ) -> Result<T, JournalError> {
        let database = self.database.read();
        let database = database.as_ref().ok_or(JournalError::Closed)?;
        read(&View::new(database.begin_read()?))
    }
}

pub struct Journal {
    store: Arc<Store>,
    writer: Writer,
    genesis: Genesis,
    chain: Digest,
}

impl Journal {
    /// Opens the journal. An empty one starts its chain from `genesis`.
    pub fn open(disk: Disk, genesis: Genesis) -> Result<(Self, Recovered), JournalError> {
        let database = disk()?;
        tables::prepare(&database, &genesis)?;
        let view = View::new(database.begin_read()?);
        let (genesis, head, recovered) = (view.genesis()?, view.head()?, view.recover()?);
        let earlier_ms = view.running_ms()?;
        drop(view);
        let store = Arc::new(Store {
            disk,
            database: RwLock::new(Some(database)),
            opened: Instant::now(),
            earlier_ms,
        });
        let journal = Self {
            writer: Writer::start(store.clone(), head),
            chain: genesis.digest(),
            store,
            genesis,
        };
        Ok((journal, recovered))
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
        self.store.running_ms()
    }

    /// Follows the newest durable receipt.
    pub fn head(&self) -> watch::Receiver<Head> {
        self.writer.head()
    }

    pub fn is_healthy(&self) -> bool {
        self.writer.is_healthy()
    }

    /// Queues an entry and never blocks. Entries become durable in the order of these calls,
    /// and `ledger` no later than its entry.
    pub fn submit(&self, entry: Entry, ledger: Option<(&DeviceId, &Ledger)>) -> Ticket {
        let body = match &entry.0 {
            Record::Receipt(filed) => Some(filed.body.clone()),
            _ => None,
        };
        let ledger = ledger.map(|(device, ledger)| (device.clone(), ledger.clone()));
        let fate = self.writer.submit(entry.0, ledger);
        Ticket { fate, body }
    }

    /// Reads from one consistent view, on a thread that may wait for the disk.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&View) -> Result<T, JournalError> + Send + 'static,
    ) -> Result<T, MhsError> {
        let store = self.store.clone();
        let cause = match tokio::task::spawn_blocking(move || store.view(read)).await {
            Ok(Ok(found)) => return Ok(found),
            Ok(Err(error)) => error.to_string(),
            Err(error) => error.to_string(),
        };
        // The writer finds out whether the database must be reopened.
        self.submit(Entry::checkpoint(), None);
        let message = format!("the bench cannot read its journal: {cause}");
        Err(MhsError::new(Code::Internal, message).reason("journal_read_failed"))
    }

    /// Writes what is queued, if the disk allows, and closes the database.
    pub async fn close(&self) {
        self.submit(Entry::checkpoint(), None);
        self.writer.close().await;
    }
}
