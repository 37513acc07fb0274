//! One reader's events, whatever carries them.
//!
//! Events wait at their bench, in a bounded queue. A feed asks a bench again only once its
//! reader has had the last answer, so a slow reader holds one batch for each queue and no more.
//! Those count against its principal's memory, and one that has no room is reported as lost.

mod numbering;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::session::{Session, SessionChange};
use fabric_proto::bench::{BenchCall, EventBatch, Origin};
use fabric_schemas::{Code, DeviceId, MhsError, Name, SubscriptionId, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use self::numbering::{Loss, Numbering};
pub use self::numbering::{Numbered, Seq};
use crate::admission::{Arrival, Share, parsed_size};
use crate::methods::{benches_of, live_session, watch};
use fabric_facade::Endpoint;
use fabric_facade::ask_for;
use fabric_facade::clearance::actor;

/// How often the token and the session are looked at again. Both lookups are local.
const REFRESH: Duration = Duration::from_millis(100);
/// How long a bench holds a poll that it has nothing for.
const POLL_WAIT: Duration = Duration::from_secs(10);
/// The pause before asking a bench that failed, and how long that poll is held.
const RETRY: Duration = Duration::from_millis(500);
/// How long a stream that was taken over leaves new subscriptions to its successor.
const DEFERENCE: Duration = Duration::from_secs(2);

pub struct Feed {
    endpoint: Arc<dyn Endpoint>,
    token: String,
    caller: Caller,
    session: Arc<Session>,
    only: Option<SubscriptionId>,
    /// None: a later stream has taken it over.
    carried: BTreeMap<SubscriptionId, Option<Numbering>>,
    polls: JoinSet<(Source, Result<EventBatch, MhsError>, Share)>,
    ready: VecDeque<Numbered>,
    /// What `ready` takes up.
    memory: Share,
    refresh_at: Instant,
    defer_until: Option<Instant>,
}

/// One bench's queue for one subscription.
struct Source {
    subscription_id: SubscriptionId,
    bench: Name,
    /// The last poll got no answer, so the events that it took may be lost.
    failed: bool,
    /// The devices of which the reader has been told that it may no longer read them.
    forbidden: BTreeSet<DeviceId>,
}

impl Feed {
    /// Takes over the session's subscriptions, or `only` one. `seen` is the reader's last event.
    pub async fn open(
        endpoint: Arc<dyn Endpoint>,
        arrival: Arrival,
        session: Arc<Session>,
        only: Option<SubscriptionId>,
        seen: Option<(SubscriptionId, Seq)>,
    ) -> Result<Self, MhsError> {
        let mut feed = Self {
            memory: arrival.memory.another(),
            caller: arrival.caller,
            endpoint,
            token: arrival.token,
            session,
            only,
            carried: BTreeMap::new(),
            polls: JoinSet::new(),
            ready: VecDeque::new(),
            refresh_at: Instant::now() + REFRESH,
            defer_until: None,
        };
        feed.attach(seen).await?;
        Ok(feed)
    }

    /// The next event. None once the session, the token or the one subscription has ended.
    pub async fn next(&mut self) -> Option<Numbered> {
        loop {
            if Instant::now() >= self.refresh_at {
                self.refresh().await?;
                // A failure here is tried again at the next refresh, while the benches keep queueing.
                if let Err(error) = self.attach(None).await {
                    tracing::debug!(%error, "could not attach to a new subscription");
                }
                self.refresh_at = Instant::now() + REFRESH;
            }
            if let Some(event) = self.ready.pop_front() {
                return Some(event);
            }
            if self.memory.amount() > 0 {
                self.memory.resize(0);
            }
            if self.carried.values().flatten().any(Numbering::is_spent) {
                return None;
            }
            tokio::select! {
                () = sleep_until(self.refresh_at) => {}
                Some(polled) = self.polls.join_next() => {
                    let (source, answer, memory) = polled.ok()?;
                    self.memory = memory;
                    // The bench knows of a revocation that this member has missed.
                    if answer.as_ref().is_err_and(|it| it.code == Code::Unauthenticated) {
                        return None;
                    }
                    // Nothing is delivered for a subscription that has ended meanwhile (EVT-004).
                    self.refresh().await?;
                    self.receive(source, answer);
                }
            }
        }
    }

    async fn refresh(&mut self) -> Option<()> {
        self.caller = self.endpoint.authenticate(&self.token).await.ok()?;
        let session = live_session(&*self.endpoint, &self.caller, self.session.id.as_str());
        self.session = session.await.ok()?;
        let current = &self.session.subscriptions;
        self.ready
            .retain(|event| current.contains_key(&event.subscription_id));
        self.carried.retain(|id, _| current.contains_key(id));
        for (id, carried) in &mut self.carried {
            let outranked = |own: &mut Numbering| {
                current
                    .get(id)
                    .is_some_and(|now| now.attachments > own.attachment)
            };
            if let Some(mut numbering) = carried.take_if(outranked) {
                self.ready
                    .push_back(numbering.gap(Loss::TakenOver, self.endpoint.now()));
            }
        }
        self.only
            .as_ref()
            .is_none_or(|id| current.contains_key(id))
            .then_some(())
    }

    async fn attach(&mut self, seen: Option<(SubscriptionId, Seq)>) -> Result<(), MhsError> {
        let ids = self.unattached();
        if ids.is_empty() {
            return Ok(());
        }
        let change = SessionChange::Attach(self.session.id.clone(), ids.clone());
        self.session = self.endpoint.change_session(change).await?;
        let session = self.session.clone();
        let attached = session
            .subscriptions
            .iter()
            .filter(|(id, _)| ids.contains(id));
        for (id, subscription) in attached {
            let mut numbering = Numbering::new(id.clone(), subscription.attachments);
            let seen = seen
                .as_ref()
                .filter(|(of, _)| of == id)
                .map(|(_, seq)| *seq);
            self.ready
                .extend(numbering.reconnection(seen, self.endpoint.now()));
            self.carried.insert(id.clone(), Some(numbering));
            for bench in benches_of(subscription) {
                self.poll(Source {
                    subscription_id: id.clone(),
                    bench,
                    failed: false,
                    forbidden: BTreeSet::new(),
                });
            }
        }
        Ok(())
    }

    /// The subscriptions that this stream should take now.
    ///
    /// A stream that was taken over is often one whose reader is gone, unnoticed. It takes
    /// only what no other stream has claimed for a while.
    fn unattached(&mut self) -> Vec<SubscriptionId> {
        let taken_over = self.carried.values().any(Option::is_none);
        let mut ids = Vec::new();
        for (id, subscription) in &self.session.subscriptions {
            let wanted = self.only.as_ref().is_none_or(|only| only == id);
            let claimed = taken_over && subscription.attachments > 0;
            if wanted && !claimed && !self.carried.contains_key(id) {
                ids.push(id.clone());
            }
        }
        let now = Instant::now();
        if taken_over && !ids.is_empty() && now < *self.defer_until.get_or_insert(now + DEFERENCE) {
            return Vec::new();
        }
        self.defer_until = None;
        ids
    }

    fn poll(&mut self, source: Source) {
        let id = &source.subscription_id;
        let (Some(Some(numbering)), Some(subscription), Ok(by)) = (
            self.carried.get(id),
            self.session.subscriptions.get(id),
            actor(&self.session, self.endpoint.now()),
        ) else {
            return;
        };
        let take = BenchCall::TakeEvents {
            watch: watch(id, subscription, by, &source.bench),
            attachment: numbering.attachment,
        };
        let endpoint = self.endpoint.clone();
        let origin = Origin::of(&self.caller, Instant::now());
        let memory = self.memory.another();
        self.polls.spawn(async move {
            if source.failed {
                sleep(RETRY).await;
            }
            let deadline = Instant::now() + if source.failed { RETRY } else { POLL_WAIT };
            let answer = ask_for(&*endpoint, &source.bench, take, origin, deadline).await;
            (source, answer.map(|batch| fit(batch, &memory)), memory)
        });
    }

    fn receive(&mut self, mut source: Source, answer: Result<EventBatch, MhsError>) {
        let Some(Some(numbering)) = self.carried.get_mut(&source.subscription_id) else {
            return;
        };
        let (now, bench, failed) = (
            self.endpoint.now(),
            || source.bench.clone(),
            answer.is_err(),
        );
        match answer {
            Err(_) if source.failed => {}
            Err(_) => self
                .ready
                .push_back(numbering.gap(Loss::Unreachable { bench: bench() }, now)),
            Ok(batch) => {
                if source.failed || batch.interrupted {
                    self.ready
                        .push_back(numbering.gap(Loss::Interrupted { bench: bench() }, now));
                } else if batch.dropped > 0 {
                    let (bench, dropped, mhs_code) = (bench(), batch.dropped, Code::Backpressure);
                    self.ready.push_back(numbering.gap(
                        Loss::Overflow {
                            bench,
                            dropped,
                            mhs_code,
                        },
                        now,
                    ));
                }
                for event in batch.events {
                    if self.caller.may_read(&event.device_id) {
                        source.forbidden.remove(&event.device_id);
                        self.ready.push_back(numbering.event(event));
                    } else if source.forbidden.insert(event.device_id.clone()) {
                        let device_id = event.device_id;
                        self.ready
                            .push_back(numbering.gap(Loss::Forbidden { device_id }, now));
                    }
                }
            }
        }
        source.failed = failed;
        self.poll(source);
    }
}

/// The batch, with its events counted as dropped if there is no memory for them.
fn fit(mut batch: EventBatch, memory: &Share) -> EventBatch {
    let size = parsed_size(json::to_raw(&batch.events).get().as_bytes());
    if memory.reserve(size).is_err() {
        batch.dropped += std::mem::take(&mut batch.events).len() as u64;
    }
    batch
}
