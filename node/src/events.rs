//! One bounded queue for each subscription. Publishing never waits for a reader: a full queue
//! drops its oldest events and counts them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::share::{Holdings, Pool};
use fabric_proto::bench::{EventBatch, Watch, WatchTally};
use fabric_schemas::events::{Event, Selector, Stream};
use fabric_schemas::{Code, DeviceId, MhsError, ResourceId, SubscriptionId, json};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

const QUEUES: Pool = Pool {
    size: 1024,
    reserve: 256,
    small_share: 16,
};
pub const MAX_QUEUED_EVENTS: usize = 1024;
const MAX_QUEUED_BYTES: usize = 1024 * 1024;
const LONGEST_PACE: Duration = Duration::from_secs(86_400);

/// An event and its size. Every queue that wants it shares one copy.
type Shared = Arc<(Event, usize)>;
type Topic = (Stream, DeviceId, Option<ResourceId>);

struct Queue {
    principal: String,
    selectors: Vec<Selector>,
    /// The least time between two samples of one topic.
    pace: Option<Duration>,
    /// When each topic may next be delivered, and its newest sample that is waiting for that.
    paced: HashMap<Topic, (Instant, Option<Shared>)>,
    events: VecDeque<Shared>,
    bytes: usize,
    /// Dropped since the last batch.
    dropped: u64,
    tally: WatchTally,
    attachment: u32,
    wake: watch::Sender<()>,
}

impl Queue {
    fn offer(&mut self, shared: &Shared, now: Instant) {
        let event = &shared.0;
        if let (Some(pace), Stream::State | Stream::Telemetry) = (self.pace, event.stream) {
            let topic = (
                event.stream,
                event.device_id.clone(),
                event.resource_id.clone(),
            );
            let (due, waiting) = self.paced.entry(topic).or_insert((now, None));
            if now < *due {
                *waiting = Some(shared.clone());
                self.wake.send_replace(());
                return;
            }
            (*due, *waiting) = (now + pace, None);
        }
        self.push(shared.clone());
    }

    fn push(&mut self, shared: Shared) {
        self.bytes += shared.1;
        self.events.push_back(shared);
        while (self.events.len() > MAX_QUEUED_EVENTS || self.bytes > MAX_QUEUED_BYTES)
            && let Some(oldest) = self.events.pop_front()
        {
            self.bytes -= oldest.1;
            self.dropped += 1;
        }
        self.wake.send_replace(());
    }

    /// Queues the paced samples that are due, and says when the next one is.
    fn release(&mut self, now: Instant) -> Option<Instant> {
        let slots = self.paced.values_mut();
        let ready = slots.filter(|(due, _)| *due <= now);
        let ready: Vec<Shared> = ready.filter_map(|(_, waiting)| waiting.take()).collect();
        for shared in ready {
            self.offer(&shared, now);
        }
        let waiting = self.paced.values().filter(|(_, waiting)| waiting.is_some());
        waiting.map(|(due, _)| *due).min()
    }

    fn drain(&mut self) -> (u64, VecDeque<Shared>) {
        self.bytes = 0;
        self.tally.delivered += self.events.len() as u64;
        self.tally.dropped += self.dropped;
        (mem::take(&mut self.dropped), mem::take(&mut self.events))
    }
}

#[derive(Default)]
struct Queues {
    by_id: HashMap<SubscriptionId, Queue>,
    holdings: Holdings,
    /// The subscriptions that have a selector for each device.
    by_device: HashMap<DeviceId, HashSet<SubscriptionId>>,
}

impl Queues {
    fn insert(&mut self, id: &SubscriptionId, queue: Queue) {
        for selector in &queue.selectors {
            let ids = self.by_device.entry(selector.device_id.clone());
            ids.or_default().insert(id.clone());
        }
        self.holdings.add(&queue.principal, 1);
        self.by_id.insert(id.clone(), queue);
    }

    fn remove(&mut self, id: &SubscriptionId) -> Option<Queue> {
        let queue = self.by_id.remove(id)?;
        self.holdings.remove(&queue.principal, 1);
        for device in queue.selectors.iter().map(|it| &it.device_id) {
            if let Some(ids) = self.by_device.get_mut(device) {
                ids.remove(id);
                if ids.is_empty() {
                    self.by_device.remove(device);
                }
            }
        }
        Some(queue)
    }
}

#[derive(Default)]
pub struct Events(Mutex<Queues>);

impl Events {
    /// Starts to queue for a subscription. False if it already did.
    pub fn watch(&self, watch: &Watch) -> Result<bool, MhsError> {
        let mut queues = self.0.lock();
        if queues.by_id.contains_key(&watch.subscription_id) {
            return Ok(false);
        }
        let principal = &watch.by.principal;
        if !queues.holdings.has_room(&QUEUES, principal) {
            let (who, total) = (&principal.id, queues.holdings.total());
            let own = queues.holdings.of(who);
            let message = format!("the bench serves {total} subscriptions, and {who} has {own}");
            return Err(MhsError::new(Code::SubscriptionLimit, message));
        }
        let pace = |hz: f64| Duration::try_from_secs_f64(1.0 / hz).unwrap_or(LONGEST_PACE);
        let queue = Queue {
            principal: principal.id.clone(),
            selectors: watch.selectors.clone(),
            pace: watch.rate_hz.map(|hz| pace(hz).min(LONGEST_PACE)),
            paced: HashMap::new(),
            events: VecDeque::new(),
            bytes: 0,
            dropped: 0,
            tally: WatchTally::default(),
            attachment: 0,
            wake: watch::Sender::new(()),
        };
        queues.insert(&watch.subscription_id, queue);
        Ok(true)
    }

    pub fn unwatch(&self, id: &SubscriptionId) -> WatchTally {
        let queue = self.0.lock().remove(id);
        queue.map_or_else(WatchTally::default, |queue| WatchTally {
            delivered: queue.tally.delivered,
            dropped: queue.tally.dropped + queue.dropped + queue.events.len() as u64,
        })
    }

    /// Offers an event to every subscription, or to one alone.
    pub fn publish(&self, event: Event, only: Option<&SubscriptionId>) {
        let mut queues = self.0.lock();
        let Queues {
            by_id, by_device, ..
        } = &mut *queues;
        let selects = |queue: &Queue| queue.selectors.iter().any(|s| s.selects(&event));
        let listening = by_device.get(&event.device_id).into_iter().flatten();
        let wanting: Vec<&SubscriptionId> = listening
            .filter(|id| only.is_none_or(|only| only == *id))
            .filter(|id| by_id.get(*id).is_some_and(selects))
            .collect();
        if wanting.is_empty() {
            return;
        }
        let size = json::to_raw(&event).get().len();
        let (shared, now) = (Arc::new((event, size)), Instant::now());
        for id in wanting {
            if let Some(queue) = by_id.get_mut(id) {
                queue.offer(&shared, now);
            }
        }
    }

    /// Takes what is queued, waiting for something until `deadline`.
    pub async fn take(
        &self,
        id: &SubscriptionId,
        attachment: u32,
        deadline: Instant,
    ) -> Result<EventBatch, MhsError> {
        let (dropped, events) = loop {
            let (mut wake, until) = {
                let mut queues = self.0.lock();
                let queue = queues
                    .by_id
                    .get_mut(id)
                    .filter(|q| q.attachment <= attachment);
                let queue = queue.ok_or_else(|| {
                    let message = "the subscription has ended or moved to another stream";
                    MhsError::new(Code::TransportClosed, message)
                })?;
                if mem::replace(&mut queue.attachment, attachment) != attachment {
                    queue.wake.send_replace(());
                }
                let now = Instant::now();
                let next_due = queue.release(now);
                if !queue.events.is_empty() || queue.dropped > 0 || now >= deadline {
                    break queue.drain();
                }
                let until = next_due.map_or(deadline, |due| due.min(deadline));
                (queue.wake.subscribe(), until)
            };
            let _woken_or_due = timeout_at(until, wake.changed()).await;
        };
        Ok(EventBatch {
            dropped,
            interrupted: false,
            events: events.iter().map(|shared| shared.0.clone()).collect(),
        })
    }
}
