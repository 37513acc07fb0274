//! The bench's history: a thread stores the sampler's readings, a task puts each closed file in the
//! chain, and members fetch the files.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use fabric_config::BenchConfig;
use fabric_history::{Cell, Field, Limits, Row, Store};
use fabric_link::FacilityClock;
use fabric_node_core::{Entry, Filing, Sampled, Write, write_failed};
use fabric_proto::bench::{ARTIFACT_CHUNK_BYTES, ArtifactChunk, HistoryPart};
use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::history::{HistoryFile, Selection};
use fabric_schemas::ids::IdSource;
use fabric_schemas::manifest::{Mode, Quality};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, ReceiptSubject, Status};
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, Code, Digest, Labels, MhsError, Name, json};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::bench::Bench;
use crate::journal::Record;

const FOLDER: &str = "history";
/// Readings of whole resources. They wait while a file is being closed.
const MAX_QUEUED: usize = 8192;
const TEND_EVERY: Duration = Duration::from_secs(1);
/// A file that no member has fetched after this long on a link gets a second receipt. Its first may
/// have been lost with a damaged journal.
const OFFER_AGAIN_AFTER: Duration = Duration::from_secs(600);
const MAX_LISTED: usize = 10_000;
const QUERIES_AT_ONCE: usize = 2;
const TOO_SLOW: &str = "samples were dropped, because the disk did not keep up with them";

pub struct History {
    queue: SyncSender<Box<Sampled>>,
    shared: Arc<Shared>,
    queries: Arc<Semaphore>,
    /// A disk that hangs then holds one thread, and not one for each call.
    turn: Arc<Semaphore>,
    /// Held by whoever writes receipts.
    recording: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Shared {
    /// Empty while the last run's samples are being read. Whoever locks it may wait for the disk.
    store: OnceLock<Mutex<Store>>,
    has_overflowed: AtomicBool,
    loss: Mutex<Option<String>>,
    /// The file that members are fetching, checked once for all its chunks.
    serving: Mutex<Option<(Digest, Bytes)>>,
}

impl History {
    pub fn start(config: &BenchConfig, clock: FacilityClock) -> Self {
        let limits = Limits {
            keep_for: config.history.keep_for,
            max_bytes: config.history.max_bytes,
            close_after: config.history_file_span,
            room_in: fabric_history::room_in,
        };
        let (queue, readings) = sync_channel(MAX_QUEUED);
        let (shared, folder) = (Arc::<Shared>::default(), config.data_dir.join(FOLDER));
        let of_thread = shared.clone();
        std::thread::spawn(move || of_thread.keep_storing(&folder, limits, &readings, &clock));
        Self {
            queue,
            shared,
            queries: Arc::new(Semaphore::new(QUERIES_AT_ONCE)),
            turn: Arc::new(Semaphore::new(1)),
            recording: tokio::sync::Mutex::default(),
        }
    }

    /// It never waits.
    pub fn take(&self, sampled: Box<Sampled>) {
        if self.queue.try_send(sampled).is_err() {
            self.shared.has_overflowed.store(true, Ordering::Relaxed);
        }
    }

    pub fn alarm(&self, bench: &Name) -> Option<Alarm> {
        let is_stuck = self.shared.has_overflowed.load(Ordering::Relaxed);
        let message = self.shared.loss.lock().clone();
        Some(Alarm {
            kind: AlarmKind::History,
            part: String::new(),
            process: bench.clone(),
            message: message.or(is_stuck.then(|| TOO_SLOW.to_owned()))?,
            remedy: "Check the bench's disk, its `[history]` table and its link to the cluster. \
                     The alarm ends a day after the last loss."
                .to_owned(),
        })
    }

    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> T + Send + 'static,
    ) -> Result<T, MhsError> {
        let shared = self.shared.clone();
        let turn = self.turn.clone().acquire_owned().await.map_err(failure)?;
        let done = spawn_blocking(move || {
            let _turn = turn;
            work(&mut shared.store.wait().lock())
        });
        done.await.map_err(failure)
    }

    pub async fn sync(&self) {
        let _its_own_alarm = self.with_store(Store::sync).await;
    }

    /// A member has the shipped files itself.
    pub async fn query(
        &self,
        selection: Selection,
        is_for_member: bool,
    ) -> Result<HistoryPart, MhsError> {
        let slot = self
            .queries
            .clone()
            .acquire_owned()
            .await
            .map_err(failure)?;
        let shared = self.shared.clone();
        let answer = move || -> Result<HistoryPart, MhsError> {
            // The slot lasts as long as the work, even if the caller has gone.
            let (_slot, store) = (slot, shared.store.wait());
            let snapshot = store.lock().snapshot(selection, !is_for_member);
            let (mut collector, files, unread) = snapshot.collect()?;
            for digest in unread {
                let _set_aside_if_damaged = store.lock().read(digest);
                collector.note_incomplete("a file of this time cannot be read at the bench".into());
            }
            let history = collector.finish();
            Ok(HistoryPart { history, files })
        };
        spawn_blocking(answer).await.map_err(failure)?
    }

    pub async fn read(&self, digest: Digest, offset: u64) -> Result<ArtifactChunk, MhsError> {
        let served = self
            .shared
            .serving
            .lock()
            .clone()
            .filter(|it| it.0 == digest);
        let bytes = match served {
            Some((_, bytes)) => bytes,
            None => self.read_whole(digest).await?.1,
        };
        let start = usize::try_from(offset)
            .unwrap_or(usize::MAX)
            .min(bytes.len());
        let end = bytes.len().min(start + ARTIFACT_CHUNK_BYTES);
        *self.shared.serving.lock() = (end < bytes.len()).then(|| (digest, bytes.clone()));
        Ok(ArtifactChunk {
            media_type: "application/vnd.apache.parquet".to_owned(),
            size_bytes: bytes.len() as u64,
            data: bytes.slice(start..end),
        })
    }

    async fn read_whole(&self, digest: Digest) -> Result<(HistoryFile, Bytes), MhsError> {
        let read = self.with_store(move |store| store.read(digest)).await?;
        read.map_err(failure)?.ok_or_else(|| {
            let message = format!("the bench has no sound file of history {digest}");
            MhsError::new(Code::EvidenceUnknown, message)
        })
    }

    /// Returns the files that are still to be shipped.
    pub async fn note_shipped(&self, files: Vec<Digest>) -> Result<Vec<Digest>, MhsError> {
        let noting = move |store: &mut Store| {
            for digest in files {
                store.note_shipped(digest);
            }
            Vec::from_iter(store.unshipped().into_iter().take(MAX_LISTED))
        };
        self.with_store(noting).await
    }

    pub async fn close(&self, bench: &Bench) -> Result<(), MhsError> {
        self.with_store(Store::close).await?.map_err(failure)?;
        self.record_closed(bench).await
    }

    pub async fn keep_recording(&self, bench: &Bench) {
        let mut from_earlier_runs = self
            .with_store(|it| it.unshipped())
            .await
            .unwrap_or_default();
        let mut linked_for = Duration::ZERO;
        loop {
            sleep(TEND_EVERY).await;
            let _tried_again_in_a_moment = self.record_closed(bench).await;
            let is_linked = *bench.context.is_linked.borrow();
            linked_for += TEND_EVERY * u32::from(is_linked && bench.context.readiness().is_ok());
            if linked_for >= OFFER_AGAIN_AFTER && !from_earlier_runs.is_empty() {
                let still = self
                    .with_store(|it| it.unshipped())
                    .await
                    .unwrap_or_default();
                for digest in std::mem::take(&mut from_earlier_runs) {
                    if still.contains(&digest) {
                        let _or_after_the_next_start = self.record(digest, bench).await;
                    }
                }
            }
        }
    }

    async fn record_closed(&self, bench: &Bench) -> Result<(), MhsError> {
        let _one_receipt_each = self.recording.lock().await;
        for digest in self.with_store(|it| it.unrecorded()).await? {
            self.record(digest, bench).await?;
        }
        Ok(())
    }

    async fn record(&self, digest: Digest, bench: &Bench) -> Result<(), MhsError> {
        bench.context.readiness()?;
        let (file, _) = self.read_whole(digest).await?;
        let write = Write {
            request: None,
            entry: Entry::receipt(receipt_for(&file, bench), Filing::Note),
            ledger: None,
        };
        (bench.context.journal.write(write))
            .then_some(())
            .ok_or_else(write_failed)?;
        bench.context.journal.submit(Record::Checkpoint).await?;
        self.with_store(move |store| store.note_recorded(digest))
            .await
    }
}

impl Shared {
    /// It ends with the bench.
    fn keep_storing(
        &self,
        folder: &Path,
        limits: Limits,
        readings: &Receiver<Box<Sampled>>,
        clock: &FacilityClock,
    ) {
        let open = || Mutex::new(Store::open(folder.to_owned(), limits, clock.wall().0));
        let store = self.store.get_or_init(open);
        loop {
            let reading = readings.recv_timeout(TEND_EVERY);
            let mut store = store.lock();
            match reading {
                Ok(sampled) => store.record(row_of(*sampled)),
                Err(RecvTimeoutError::Timeout) => store.tend(clock.wall().0),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if self.has_overflowed.swap(false, Ordering::Relaxed) {
                store.note_loss(TOO_SLOW);
            }
            if self.loss.lock().as_deref() != store.recent_loss() {
                let loss = store.recent_loss().map(str::to_owned);
                loss.iter()
                    .for_each(|message| tracing::error!("ALARM: {message}"));
                *self.loss.lock() = loss;
            }
        }
    }
}

fn row_of(sampled: Sampled) -> Row {
    let resource = sampled.device.description().resource(&sampled.resource);
    let sample = sampled.sample.unwrap_or_default();
    let field = |(name, period): (String, Duration)| {
        let cell = sample.state.get(&name).map_or(Cell::Null, Cell::of);
        Field {
            unit: resource.and_then(|it| it.unit_of(&name)).map(str::to_owned),
            period_ms: millis(period),
            quality: match cell {
                Cell::Null => Quality::Bad,
                _ => sample.quality.get(&name).copied().unwrap_or_default(),
            },
            cell,
            name,
        }
    };
    Row {
        device: sampled.device.id().to_string(),
        resource: sampled.resource.to_string(),
        at: sampled.at,
        fields: sampled.periods.into_iter().map(field).collect(),
    }
}

fn receipt_for(file: &HistoryFile, bench: &Bench) -> Receipt {
    let (mut ids, now) = (IdSource::random(), bench.context.read_clocks());
    let principal = format!("service:bench/{}", bench.context.name);
    let is_physical = (bench.directory().values()).any(|it| it.description.mode.is_physical());
    let act = ReceiptSubject {
        endpoint_id: bench.context.endpoint_id.clone(),
        device_id: bench
            .context
            .endpoint_id
            .history_device(&bench.context.name),
        mode: if is_physical {
            Mode::Hardware
        } else {
            Mode::Simulated
        },
        principal: Principal::new(principal, PrincipalKind::Service),
        session_id: ids.next(now.wall),
        labels: Labels::default(),
        command_id: ids.next(now.wall),
        capability_id: CapabilityId::literal(HistoryFile::CLOSED),
        resource: None,
        input: json::to_value(file),
    };
    let mut receipt = Receipt::begin(ids.next(now.wall), act, now.wall);
    receipt.status = Status::Completed;
    receipt.ended_at = Some(now.wall);
    let origin = &mut receipt.vendor.fabric;
    origin.bench = Some(bench.context.name.clone());
    origin.chain = Some(bench.context.journal.chain());
    origin.clock_unsynchronised = !now.is_synchronised;
    receipt
}

fn failure(cause: impl std::fmt::Display) -> MhsError {
    MhsError::new(
        Code::Internal,
        format!("the bench cannot use its history: {cause}"),
    )
}
