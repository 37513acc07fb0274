//! The one thread that writes the log. Whatever queued up during a sync goes into the next one.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fabric_schemas::DeviceId;
use fabric_schemas::evidence::{Head, Link};
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::index::Index;
use super::log::{Group, Log};
use super::{Fate, Filing, JournalError, RETRY_AFTER, Record, RunningTime, text_of};
use crate::envelope::Ledger;

/// While the disk is stuck, records that no open command waits for are dropped past this.
/// Commands are bounded before they get here, and a ledger is never dropped.
const MAX_QUEUED: usize = 4096;
/// How much running time a crash can lose. Losing some only makes windows last longer.
const SAVE_CLOCK_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Queued {
    records: Vec<(Record, watch::Sender<Fate>)>,
    ledgers: BTreeMap<DeviceId, Ledger>,
}

#[derive(Default)]
struct Queue {
    next: Queued,
    closing: bool,
}

struct Shared {
    index: Arc<Index>,
    clock: RunningTime,
    queue: Mutex<Queue>,
    wake: Condvar,
    healthy: AtomicBool,
}

pub struct Writer {
    shared: Arc<Shared>,
    /// Its sender ends with the threads.
    head: watch::Receiver<Head>,
}

impl Writer {
    pub fn start(log: Log, index: Arc<Index>, clock: RunningTime, head: Head) -> Self {
        let shared = Arc::new(Shared {
            index,
            clock,
            queue: Mutex::default(),
            wake: Condvar::new(),
            healthy: AtomicBool::new(true),
        });
        let (announce, head) = watch::channel(head);
        let thread = shared.clone();
        std::thread::spawn(move || {
            std::thread::scope(|scope| {
                scope.spawn(|| thread.index.run());
                thread.run(log, &announce);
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

    pub fn submit(
        &self,
        record: Record,
        ledger: Option<(DeviceId, Ledger)>,
    ) -> watch::Receiver<Fate> {
        let (tell, fate) = watch::channel(Fate::Waiting);
        let mut queue = self.shared.queue.lock();
        if queue.closing {
            return fate;
        }
        queue.next.ledgers.extend(ledger);
        if queue.next.records.len() < MAX_QUEUED || belongs_to_open_command(&record) {
            queue.next.records.push((record, tell));
        } else if let Record::Receipt(filed) = record {
            tracing::error!(receipt = %filed.body, "the journal is stuck; this receipt is lost");
        }
        drop(queue);
        self.shared.wake.notify_one();
        fate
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

fn belongs_to_open_command(record: &Record) -> bool {
    match record {
        Record::Intent(..) => true,
        Record::Receipt(filed) => matches!(filed.filing, Filing::Outcome | Filing::Withdrawn),
        Record::Continuity(..) | Record::Forget(_) | Record::Checkpoint => false,
    }
}

impl Shared {
    fn run(&self, mut log: Log, announce: &watch::Sender<Head>) {
        let (mut closing, mut number) = (false, self.index.indexed() + 1);
        while !closing {
            let queued;
            (queued, closing) = self.take();
            let (records, tells): (Vec<_>, Vec<_>) = queued.records.into_iter().unzip();
            let ledgers = queued.ledgers.iter();
            let group = Group {
                number,
                running_ms: self.clock.ms(),
                records,
                ledgers: ledgers
                    .map(|(device, ledger)| (device.clone(), text_of(ledger)))
                    .collect(),
            };
            match self.write(&mut log, &group) {
                Ok(bytes) => {
                    if !self.healthy.swap(true, Ordering::Relaxed) {
                        tracing::info!("the journal can be written again");
                    }
                    let mut head = *announce.borrow();
                    let links = group.records.iter().map(|record| match record {
                        Record::Receipt(filed) => Some(head.append(&filed.body)),
                        _ => None,
                    });
                    let links: Vec<Option<Link>> = links.collect();
                    self.index.push(group, &links, bytes);
                    announce.send_if_modified(|known| mem::replace(known, head) != head);
                    for (tell, link) in tells.into_iter().zip(links) {
                        tell.send_replace(Fate::Durable(link));
                    }
                    number += 1;
                    if log.turn_over(self.index.indexed()) {
                        self.index.hurry(0);
                    }
                }
                Err(error) => {
                    if self.healthy.swap(false, Ordering::Relaxed) {
                        tracing::error!(%error, "the journal cannot be written; refusing commands");
                    }
                    self.put_back(Queued {
                        records: group.records.into_iter().zip(tells).collect(),
                        ledgers: queued.ledgers,
                    });
                    std::thread::sleep(RETRY_AFTER);
                }
            }
        }
        self.queue.lock().next = Queued::default();
    }

    fn take(&self) -> (Queued, bool) {
        let mut queue = self.queue.lock();
        if self.healthy.load(Ordering::Relaxed) {
            let idle = |queue: &mut Queue| queue.next.records.is_empty() && !queue.closing;
            self.wake.wait_while_for(&mut queue, idle, SAVE_CLOCK_EVERY);
        }
        (mem::take(&mut queue.next), queue.closing)
    }

    fn write(&self, log: &mut Log, group: &Group) -> Result<usize, JournalError> {
        self.index.await_room()?;
        fabric_telemetry::metrics::sync("journal", || log.append(group))
    }

    /// Receipts and ledgers keep their place ahead of newer ones, so that no later ledger
    /// is ever durable without the receipts that explain it.
    fn put_back(&self, mut failed: Queued) {
        failed.records.retain(|(record, tell)| {
            tell.send_replace(Fate::Failed);
            matches!(record, Record::Receipt(_))
        });
        let mut queue = self.queue.lock();
        failed.records.append(&mut queue.next.records);
        failed.ledgers.append(&mut queue.next.ledgers);
        queue.next = failed;
    }
}
