//! The one thread that writes the log. Whatever queued up during a sync goes into the next one.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fabric_evidence::Genesis;
use fabric_fault_points::{CrashPoint, reach};
use fabric_node_core::{Entry, JournalReply, Ledger, RequestId};
use fabric_schemas::DeviceId;
use fabric_schemas::chain::Head;
use fabric_telemetry::metrics;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{oneshot, watch};

use super::backlog::Backlog;
use super::documents::Position;
use super::draft::{self, Former};
use super::entry::Group;
use super::index::Index;
use super::log::{Log, RESERVE_BYTES};
use super::salvage::{Counts, RecordedSpan, Salvage};
use super::{Filing, JournalError, RETRY_AFTER, Record, RunningTime, artifacts, replay, text_of};
use crate::panics::abort_on_panic;

/// While the disk is stuck, records that no open command waits for are dropped past this.
/// Commands are bounded before they get here, and a ledger is never dropped.
const MAX_QUEUED: usize = 4096;
/// Beyond that, so that refusals cannot crowd a stop out.
const MAX_QUEUED_STOPS: usize = 4096;
/// How much running time a crash can lose. Losing some only makes windows last longer.
const SAVE_CLOCK_EVERY: Duration = Duration::from_secs(60);
/// The log's mark is synced once nothing has been written for this long.
const SYNC_MARK_AFTER: Duration = Duration::from_secs(1);
/// Each attempt reads all of the files.
const REBUILD_AGAIN_AFTER: Duration = Duration::from_secs(5);

/// With whoever waits for the journal to continue that record.
type Merge = (RecordedSpan, oneshot::Sender<Result<Counts, JournalError>>);
type Listener = Box<dyn Fn(RequestId, JournalReply) + Send + Sync>;

/// Who is told what became of a record.
pub enum Waiter {
    Nobody,
    /// Through the listener.
    Core(RequestId),
    /// It is dropped if the first attempt fails.
    Task(oneshot::Sender<()>),
}

/// What the writer is given. It makes an entry into a record itself, because the core's lock is
/// held while one is submitted, and a receipt's canonical form can take long.
pub enum Submitted {
    Entry(Entry),
    Record(Record),
}

impl Submitted {
    fn filing(&self) -> Option<Filing> {
        match self {
            Self::Entry(Entry::Receipt { filing, .. }) => Some(*filing),
            Self::Record(Record::Receipt(filed)) => Some(filed.filing),
            _ => None,
        }
    }

    /// How many may wait ahead of it.
    fn room(&self) -> usize {
        match (self, self.filing()) {
            (Self::Entry(Entry::Intent(_)) | Self::Record(Record::Intent(..)), _) => usize::MAX,
            (_, Some(filing)) if filing.closes_intent() => usize::MAX,
            (Self::Entry(Entry::Latch(_)) | Self::Record(Record::Latch(_)), _)
            | (_, Some(Filing::Stop)) => MAX_QUEUED + MAX_QUEUED_STOPS,
            _ => MAX_QUEUED,
        }
    }

    fn into_record(self) -> Record {
        match self {
            Self::Entry(entry) => entry.into(),
            Self::Record(record) => record,
        }
    }
}

#[derive(Default)]
struct Queued {
    records: Vec<(Record, Waiter)>,
    ledgers: BTreeMap<DeviceId, Box<Ledger>>,
}

#[derive(Default)]
struct Queue {
    /// The records that the disk has refused, and every ledger that waits.
    next: Queued,
    /// These follow the records of `next`.
    submitted: Vec<(Submitted, Waiter)>,
    merge: Option<Merge>,
    closing: bool,
}

impl Queue {
    fn waiting(&self) -> usize {
        self.next.records.len() + self.submitted.len()
    }

    fn is_idle(&mut self) -> bool {
        self.waiting() == 0 && self.merge.is_none() && !self.closing
    }
}

struct Shared {
    index: Arc<Index>,
    genesis: Genesis,
    clock: RunningTime,
    queue: Mutex<Queue>,
    wake: Condvar,
    healthy: AtomicBool,
    listener: OnceLock<Listener>,
}

pub struct Writer {
    shared: Arc<Shared>,
    /// Its sender ends with the threads.
    head: watch::Receiver<Head>,
}

impl Writer {
    pub fn start(
        log: Option<Log>,
        index: Arc<Index>,
        genesis: Genesis,
        clock: RunningTime,
        position: Position,
    ) -> Self {
        let shared = Arc::new(Shared {
            index,
            genesis,
            clock,
            queue: Mutex::default(),
            wake: Condvar::new(),
            healthy: AtomicBool::new(true),
            listener: OnceLock::new(),
        });
        let (announce, head) = watch::channel(position.head);
        let thread = shared.clone();
        std::thread::spawn(move || {
            std::thread::scope(|scope| {
                scope.spawn(|| abort_on_panic("the journal's index", || thread.index.run()));
                abort_on_panic("the journal's writer", || {
                    thread.run(log, position, &announce)
                });
                thread.index.close();
            });
        });
        Self { shared, head }
    }

    pub fn head(&self) -> watch::Receiver<Head> {
        self.head.clone()
    }

    pub fn is_healthy(&self) -> bool {
        self.shared.healthy.load(Ordering::Relaxed)
    }

    pub fn listen(&self, listener: Listener) {
        self.shared.listener.get_or_init(|| listener);
    }

    /// False if the record was not queued. Its waiter is then not told.
    pub fn submit(
        &self,
        record: Submitted,
        ledger: Option<(DeviceId, Box<Ledger>)>,
        waiter: Waiter,
    ) -> bool {
        let mut queue = self.shared.queue.lock();
        if queue.closing {
            return false;
        }
        queue.next.ledgers.extend(ledger);
        let fits = queue.waiting() < record.room();
        if fits {
            queue.submitted.push((record, waiter));
        }
        drop(queue);
        self.shared.wake.notify_one();
        fits
    }

    /// Rebuilds the journal with the receipts that were recalled, so that it continues `recorded`.
    pub async fn merge(&self, recorded: RecordedSpan) -> Result<Counts, JournalError> {
        let (tell, merged) = oneshot::channel();
        {
            let mut queue = self.shared.queue.lock();
            queue.merge = (!queue.closing).then_some((recorded, tell));
        }
        self.shared.wake.notify_one();
        merged.await.map_err(|_| JournalError::Closed)?
    }

    pub async fn close(&self) {
        self.stop();
        let _thread_ended = self.head().wait_for(|_| false).await.is_err();
    }

    fn stop(&self) {
        self.shared.queue.lock().closing = true;
        self.shared.wake.notify_one();
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Queued {
    /// The devices that a stop is queued for.
    fn stopped(&self) -> BTreeSet<DeviceId> {
        let records = self.records.iter();
        (records.filter_map(|(record, _)| record.stopped().cloned())).collect()
    }

    /// Takes out the stops of `device`, with its ledger and the outcomes that explain that.
    /// An outcome with artifacts is too large, and stays: after a restart it is `unknown`.
    fn take_stops(&mut self, device: &DeviceId) -> Self {
        let is_needed = |record: &Record| match record {
            Record::Receipt(filed) if filed.filing == Filing::Outcome => {
                filed.unstored.is_empty() && filed.key.0 == *device
            }
            other => other.stopped() == Some(device),
        };
        let records = self.records.extract_if(.., |(record, _)| is_needed(record));
        Self {
            records: records.collect(),
            ledgers: self.ledgers.remove_entry(device).into_iter().collect(),
        }
    }
}

/// What only the writer's thread touches.
struct Cursor<'a> {
    /// None while the journal has no sound files.
    log: Option<Log>,
    /// After the newest durable group.
    position: Position,
    announce: &'a watch::Sender<Head>,
    /// The devices whose stops have been recorded in the reserve since the disk took anything else.
    in_reserve: BTreeSet<DeviceId>,
    rebuild_at: Instant,
}

impl Cursor<'_> {
    fn advance(&mut self, position: Position) {
        self.position = position;
        let head = position.head;
        (self.announce).send_if_modified(|known| mem::replace(known, head) != head);
    }
}

impl Shared {
    fn run(&self, log: Option<Log>, position: Position, announce: &watch::Sender<Head>) {
        let mut cursor = Cursor {
            log,
            position,
            announce,
            in_reserve: BTreeSet::new(),
            rebuild_at: Instant::now(),
        };
        let mut closing = false;
        while !closing {
            if !self.await_work(SYNC_MARK_AFTER) {
                cursor.log.iter_mut().for_each(Log::sync_mark);
                self.await_work(SAVE_CLOCK_EVERY);
            }
            let mut queued;
            (queued, closing) = self.take();
            let is_ready = self
                .mend(&mut cursor)
                .and_then(|()| self.index.await_room());
            match is_ready.and_then(|()| self.write(&mut cursor, &mut queued, RESERVE_BYTES)) {
                Ok(()) => {
                    cursor.in_reserve.clear();
                    if !self.healthy.swap(true, Ordering::Relaxed) {
                        tracing::info!("the journal can be written again");
                    }
                }
                Err(error) => {
                    if self.healthy.swap(false, Ordering::Relaxed) {
                        tracing::error!(%error, "the journal cannot be written; refusing commands");
                    }
                    self.write_stops(&mut cursor, &mut queued);
                    self.put_back(queued);
                    std::thread::sleep(RETRY_AFTER);
                }
            }
        }
        cursor.log.iter_mut().for_each(Log::sync_mark);
        let mut queue = self.queue.lock();
        queue.next = Queued::default();
        queue.submitted.clear();
        queue.merge = None;
    }

    /// Rebuilds the files if they are damaged, or if a recovery asks for that.
    fn mend(&self, cursor: &mut Cursor) -> Result<(), JournalError> {
        if self.index.needs_rebuild() {
            if Instant::now() < cursor.rebuild_at {
                return Err(JournalError::Closed);
            }
            let rebuilt = self.rebuild(cursor, None);
            rebuilt.inspect_err(|_| cursor.rebuild_at = Instant::now() + REBUILD_AGAIN_AFTER)?;
        }
        let merge = self.queue.lock().merge.take();
        if let Some((recorded, tell)) = merge {
            let _unless_it_has_left = tell.send(self.rebuild(cursor, Some(recorded)));
        }
        Ok(())
    }

    /// Replaces the files with what can be salvaged from them, and from memory.
    fn rebuild(
        &self,
        cursor: &mut Cursor,
        recorded: Option<RecordedSpan>,
    ) -> Result<Counts, JournalError> {
        let (index, disk) = (&self.index, &*self.index.disk);
        let _paused = index.pause();
        let incident = index.health.incident.borrow().clone();
        let mut incident = incident.ok_or(JournalError::Closed)?;
        draft::finish(disk)?;
        let mut salvage = Salvage::scan(disk)?;
        let groups: Vec<_> = index.backlog(|it| it.groups().cloned().collect());
        groups.iter().try_for_each(|it| salvage.add_group(it))?;
        let Position { number, head, .. } = cursor.position;
        salvage.reach(number, self.clock.ms(), head);
        let (position, counts) = salvage.draft(disk, &self.genesis, &mut incident, recorded)?;

        // A rename that reports an error may have taken effect, so the old files are done with.
        index.adopt(None, position.number, Backlog::default());
        cursor.log = None;
        draft::decide(disk, Former::SetAside)?;
        cursor.advance(position);
        let start = replay::open_drafted(disk)?;
        let files = start.files.ok_or(JournalError::Closed)?;
        cursor.log = Some(files.log);
        index.health.revise(incident);
        index.adopt(
            Some((files.database, files.checker)),
            start.indexed,
            start.backlog,
        );
        Ok(counts)
    }

    /// Writes the stops of `queued` into the log's reserve. What is not written stays in `queued`.
    fn write_stops(&self, cursor: &mut Cursor, queued: &mut Queued) {
        // Half of it is for first stops, so that stopping one device again and again cannot use up
        // the room of another.
        let is_short = cursor.log.as_ref().map_or(0, Log::room) < RESERVE_BYTES / 2;
        let mut devices = queued.stopped();
        devices.retain(|device| !(is_short && cursor.in_reserve.contains(device)));
        for device in devices {
            let mut stops = queued.take_stops(&device);
            let is_receipt =
                |it: &Record| matches!(it, Record::Receipt(it) if it.filing == Filing::Stop);
            let has_receipt = stops.records.iter().any(|(it, _)| is_receipt(it));
            if self.write(cursor, &mut stops, 0).is_ok() {
                cursor.in_reserve.extend(has_receipt.then_some(device));
            }
            queued.records.splice(..0, stops.records);
            queued.ledgers.append(&mut stops.ledgers);
        }
    }

    /// Makes `queued` durable as one group, and empties it. After an error it is as it was.
    fn write(
        &self,
        cursor: &mut Cursor,
        queued: &mut Queued,
        leaving: u64,
    ) -> Result<(), JournalError> {
        let log = cursor.log.as_mut().ok_or(JournalError::Closed)?;
        for (record, _) in &mut queued.records {
            self.store_artifacts(record)?;
        }
        let (records, waiters): (Vec<_>, Vec<_>) = queued.records.drain(..).unzip();
        let ledgers = queued.ledgers.iter();
        let group = Group {
            number: cursor.position.number + 1,
            running_ms: self.clock.ms(),
            after: cursor.position.head,
            records,
            ledgers: ledgers
                .map(|(device, ledger)| (device.clone(), text_of(ledger)))
                .collect(),
            links: OnceLock::new(),
        };
        let bytes = match metrics::sync("journal", || log.append(&group, leaving)) {
            Ok(bytes) => bytes,
            Err(error) => {
                queued.records = group.records.into_iter().zip(waiters).collect();
                return Err(error);
            }
        };
        queued.ledgers.clear();
        let (links, head) = group.links();
        let position = group.position(head);
        log.mark(position);
        if (group.records.iter()).any(|it| matches!(it, Record::Intent(..))) {
            reach(CrashPoint::AfterIntent);
        }
        let bodies = group.records.iter().map(|record| match record {
            Record::Receipt(filed) => Some(filed.body.clone()),
            _ => None,
        });
        let bodies: Vec<_> = bodies.collect();
        (self.index).push(group, &links, bytes, || cursor.advance(position));
        for ((waiter, link), body) in waiters.into_iter().zip(links).zip(bodies) {
            match waiter {
                Waiter::Nobody => {}
                Waiter::Task(tell) => tell.send(()).unwrap_or_default(),
                Waiter::Core(request) => {
                    let chained = link.zip(body).and_then(|(it, body)| it.attach(&body).ok());
                    self.reply(request, JournalReply::Written(chained));
                }
            }
        }
        let indexed = self.index.indexed();
        if cursor
            .log
            .as_mut()
            .is_some_and(|log| log.turn_over(indexed))
        {
            self.index.hurry(0);
        }
        Ok(())
    }

    /// Moves a receipt's artifacts to their files.
    fn store_artifacts(&self, record: &mut Record) -> Result<(), JournalError> {
        if let Record::Receipt(filed) = record {
            while let Some(bytes) = filed.unstored.last() {
                artifacts::store(&*self.index.disk, filed.receipt_id, bytes)?;
                filed.unstored.pop();
            }
        }
        Ok(())
    }

    fn reply(&self, request: RequestId, reply: JournalReply) {
        if let Some(listener) = self.listener.get() {
            listener(request, reply);
        }
    }

    /// False if none came within `patience`. A disk that is failing is always tried again.
    fn await_work(&self, patience: Duration) -> bool {
        let mut queue = self.queue.lock();
        !self.healthy.load(Ordering::Relaxed)
            || !(self
                .wake
                .wait_while_for(&mut queue, Queue::is_idle, patience))
            .timed_out()
    }

    fn take(&self) -> (Queued, bool) {
        let mut queue = self.queue.lock();
        let mut queued = mem::take(&mut queue.next);
        let submitted = mem::take(&mut queue.submitted);
        let closing = queue.closing;
        drop(queue);
        for (record, waiter) in submitted {
            queued.records.push((record.into_record(), waiter));
        }
        (queued, closing)
    }

    /// Receipts and ledgers keep their place ahead of newer ones, so that no later ledger
    /// is ever durable without the receipts that explain it.
    fn put_back(&self, mut failed: Queued) {
        failed.records.retain_mut(|(record, waiter)| {
            match waiter {
                Waiter::Core(request) => self.reply(*request, JournalReply::WriteFailed),
                _ => *waiter = Waiter::Nobody,
            }
            matches!(record, Record::Receipt(_))
        });
        let mut queue = self.queue.lock();
        queue.merge = None;
        failed.ledgers.append(&mut queue.next.ledgers);
        queue.next = failed;
    }
}
