//! The one thread that writes. Whatever queued up during a sync goes into the next one.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fabric_schemas::DeviceId;
use fabric_schemas::evidence::{Head, Link};
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::{Fate, Filing, JournalError, Record, Store, tables};
use crate::envelope::Ledger;

/// While the disk is stuck, records that no open command waits for are dropped past this.
/// Commands are bounded before they get here, and a ledger is never dropped.
const MAX_BACKLOG: usize = 4096;
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// How much running time a crash can lose. Losing some only makes windows last longer.
const SAVE_CLOCK_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Group {
    records: Vec<(Record, watch::Sender<Fate>)>,
    ledgers: BTreeMap<DeviceId, Ledger>,
}

#[derive(Default)]
struct Queue {
    next: Group,
    closing: bool,
}

struct Shared {
    store: Arc<Store>,
    queue: Mutex<Queue>,
    wake: Condvar,
    healthy: AtomicBool,
}

pub struct Writer {
    shared: Arc<Shared>,
    /// Its sender ends with the thread.
    head: watch::Receiver<Head>,
}

impl Writer {
    pub fn start(store: Arc<Store>, head: Head) -> Self {
        let shared = Arc::new(Shared {
            store,
            queue: Mutex::default(),
            wake: Condvar::new(),
            healthy: AtomicBool::new(true),
        });
        let (announce, head) = watch::channel(head);
        let thread = shared.clone();
        std::thread::spawn(move || thread.run(&announce));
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
        if queue.next.records.len() < MAX_BACKLOG || belongs_to_open_command(&record) {
            queue.next.records.push((record, tell));
        } else if let Record::Receipt(filed) = record {
            tracing::error!(receipt = %filed.body, "the journal is stuck; this receipt is lost");
        }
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
    fn run(&self, announce: &watch::Sender<Head>) {
        let mut closing = false;
        while !closing {
            let group;
            (group, closing) = self.take();
            match self.write(&group) {
                Ok((head, links)) => {
                    if !self.healthy.swap(true, Ordering::Relaxed) {
                        tracing::info!("the journal can be written again");
                    }
                    announce.send_if_modified(|known| mem::replace(known, head) != head);
                    for ((_, tell), link) in group.records.into_iter().zip(links) {
                        tell.send_replace(Fate::Durable(link));
                    }
                }
                Err(error) => {
                    if self.healthy.swap(false, Ordering::Relaxed) {
                        tracing::error!(%error, "the journal cannot be written; refusing commands");
                    }
                    self.database_off();
                    self.put_back(group);
                    std::thread::sleep(RETRY_AFTER);
                }
            }
        }
        self.queue.lock().next = Group::default();
        self.database_off();
    }

    fn database_off(&self) {
        self.store.database.write().take();
    }

    fn take(&self) -> (Group, bool) {
        let mut queue = self.queue.lock();
        if self.healthy.load(Ordering::Relaxed) {
            let idle = |queue: &mut Queue| queue.next.records.is_empty() && !queue.closing;
            self.wake.wait_while_for(&mut queue, idle, SAVE_CLOCK_EVERY);
        }
        (mem::take(&mut queue.next), queue.closing)
    }

    fn write(&self, group: &Group) -> Result<(Head, Vec<Option<Link>>), JournalError> {
        let store = &self.store;
        if store.database.read().is_none() {
            let reopened = (store.disk)()?;
            *store.database.write() = Some(reopened);
        }
        let database = store.database.read();
        let database = database.as_ref().ok_or(JournalError::Closed)?;
        let records = group.records.iter().map(|(record, _)| record);
        fabric_telemetry::metrics::sync("journal", || {
            tables::commit(database, records, &group.ledgers, store.running_ms())
        })
    }

    /// Receipts and ledgers keep their place ahead of newer ones, so that no later ledger
    /// is ever durable without the receipts that explain it.
    fn put_back(&self, mut failed: Group) {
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
