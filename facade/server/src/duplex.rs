//! A connection on which calls, answers and events share one line: a WebSocket, or stdio.
//!
//! Each message is its own task, so that a stop is read and served whatever is under way.

mod order;
mod outline;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use fabric_schemas::{CapabilityId, Code, MhsError, SessionId, SubscriptionId};
use futures::StreamExt;
use futures::stream::BoxStream;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore, mpsc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::order::DeviceOrder;
use self::outline::Outline;
pub use self::outline::{id_in, id_of, requests, stops_device};
use fabric_facade::rpc::{Response, text_of, too_busy};

/// Stops, cancels, heartbeats and refusals under way. Past it, reading waits.
const MAX_OVERTAKING: usize = 256;
/// Instruments' own stops under way. Past it, one is a call like any other.
const MAX_STOPPING: usize = 64;
/// Subscriptions that one connection carries.
const MAX_CARRIED: usize = 256;
/// Messages that wait to be written. Past it, answers wait here and events at their bench.
const MAX_UNSENT: usize = 16;

/// What serves a connection's messages.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// Messages under way, beside those that overtake. More are refused.
    const MAX_OPEN: usize;
    /// Whether a message waits for the earlier ones of its device (CORE-079).
    const IN_ORDER: bool;

    async fn answer(&self, message: Bytes, arrived: Instant) -> Option<Bytes>;

    /// Whether such a command stops an instrument or makes it safe, as far as is known at once.
    fn makes_safe(&self, device: Option<&str>, class: &CapabilityId) -> bool;

    /// The notifications of a subscription, unless an earlier stream already has them.
    fn events(&self, of: SessionId, id: SubscriptionId) -> Option<BoxStream<'static, String>>;
}

pub struct Duplex<B> {
    line: Arc<Line<B>>,
    order: DeviceOrder,
    open: Arc<Semaphore>,
    overtaking: Arc<Semaphore>,
    stopping: Arc<Semaphore>,
    calls: TaskTracker,
}

struct Line<B> {
    backend: Arc<B>,
    outbox: mpsc::Sender<Bytes>,
    stops_seen: AtomicU64,
    carried: Arc<Semaphore>,
    /// Held by a `mhs.subscribe` until its answer is queued, so that no event precedes that.
    subscribing: RwLock<()>,
    closing: CancellationToken,
}

impl<B: Backend> Duplex<B> {
    /// The receiver has what is to be written. It ends once this is dropped and all is answered.
    pub fn new(backend: Arc<B>) -> (Self, mpsc::Receiver<Bytes>) {
        let (outbox, unsent) = mpsc::channel(MAX_UNSENT);
        let line = Line {
            backend,
            outbox,
            stops_seen: AtomicU64::new(0),
            carried: Arc::new(Semaphore::new(MAX_CARRIED)),
            subscribing: RwLock::new(()),
            closing: CancellationToken::new(),
        };
        let duplex = Self {
            line: Arc::new(line),
            order: DeviceOrder::default(),
            open: Arc::new(Semaphore::new(B::MAX_OPEN)),
            overtaking: Arc::new(Semaphore::new(MAX_OVERTAKING)),
            stopping: Arc::new(Semaphore::new(MAX_STOPPING)),
            calls: TaskTracker::new(),
        };
        (duplex, unsent)
    }

    pub async fn accept(&mut self, message: Bytes) {
        let (arrived, outline, line) = (Instant::now(), Outline::of(&message), self.line.clone());
        let stops = u64::from(outline.stops);
        let stops_seen = line.stops_seen.fetch_add(stops, Ordering::SeqCst) + stops;
        let stopping = self.place_for_stop(&outline);
        let overtakes = outline.overtakes || stopping.is_some();
        let place = match stopping {
            Some(place) => {
                self.order.overtake(&outline.device);
                Some(place)
            }
            None if overtakes => self.overtaking.clone().acquire_owned().await.ok(),
            None => self.open.clone().try_acquire_owned().ok(),
        };
        if place.is_none() {
            return self.refuse(outline.id, too_busy()).await;
        }
        let turn = (B::IN_ORDER && !overtakes).then(|| self.order.join(&outline.device));
        self.calls.spawn(async move {
            let _place = place;
            if let Some(turn) = &turn {
                let waited = line.closing.run_until_cancelled(turn.wait()).await;
                if waited.is_none() {
                    let message = "not run: the connection ended before this call's turn";
                    let error = MhsError::new(Code::TransportClosed, message);
                    return line.refuse(outline.id, error).await;
                }
                if outline.acts && turn.is_overtaken() {
                    let message = "not run: a later command has stopped the device, and this one would undo that";
                    let error = MhsError::new(Code::OutcomeAborted, message)
                        .reason("overtaken_by_stop")
                        .remedy("Nothing acted. Send it again if it is still wanted.");
                    return line.refuse(outline.id, error).await;
                }
            }
            if outline.resets && line.stops_seen.load(Ordering::SeqCst) > stops_seen {
                let message = "not run: a stop has overtaken this reset, which would undo it";
                let error = MhsError::new(Code::ResetRefused, message);
                return (line.refuse(outline.id, error.reason("estop_during_reset"))).await;
            }
            line.serve(message, arrived, outline).await;
        });
    }

    /// None unless the message is an instrument's own stop, and there is room for it.
    fn place_for_stop(&self, outline: &Outline) -> Option<OwnedSemaphorePermit> {
        let class = outline.class.as_ref().filter(|_| !outline.overtakes)?;
        let is_stop = *class == CapabilityId::MOTION_STOP
            || (self.line.backend).makes_safe(outline.device.as_deref(), class);
        is_stop.then(|| self.stopping.clone().try_acquire_owned().ok())?
    }

    /// Answers a message that is not served. None: it was a notification.
    pub async fn refuse(&self, id: Option<Value>, error: MhsError) {
        let place = self.overtaking.clone().acquire_owned().await;
        let line = self.line.clone();
        self.calls.spawn(async move {
            let _place = place;
            line.refuse(id, error).await;
        });
    }

    /// Delivers the events of a subscription that was made elsewhere.
    pub fn carry(&self, session: SessionId, id: SubscriptionId) {
        if let Ok(place) = self.line.carried.clone().try_acquire_owned() {
            self.line.carry(session, id, place);
        }
    }

    /// Returns when every message so far has been answered.
    pub async fn all_answered(&self) {
        self.calls.close();
        self.calls.wait().await;
    }
}

/// Events end, and so do calls that have not begun. The others run to their end.
impl<B> Drop for Duplex<B> {
    fn drop(&mut self) {
        self.line.closing.cancel();
    }
}

impl<B: Backend> Line<B> {
    async fn serve(self: &Arc<Self>, message: Bytes, arrived: Instant, outline: Outline) {
        let wanted = outline.subscribes.iter();
        let places = wanted.map(|_| self.carried.clone().try_acquire_owned().ok());
        let places: Vec<_> = places.flatten().collect();
        if places.len() < outline.subscribes.len() && !outline.stops {
            let message = format!("a connection carries at most {MAX_CARRIED} subscriptions");
            let error = MhsError::new(Code::SubscriptionLimit, message);
            return self.refuse(outline.id, error).await;
        }
        let _subscribing = match places.is_empty() || outline.stops {
            true => None,
            false => Some(self.subscribing.read().await),
        };
        let Some(answer) = self.backend.answer(message, arrived).await else {
            return;
        };
        let made = (outline.subscribes.into_iter()).filter_map(|(request, session)| {
            Some((session, id_in(&answer, &request, "subscription_id")?))
        });
        let made: Vec<_> = made.zip(places).collect();
        self.send(answer).await;
        for ((session, id), place) in made {
            self.carry(session, id, place);
        }
    }

    fn carry(self: &Arc<Self>, of: SessionId, id: SubscriptionId, place: OwnedSemaphorePermit) {
        let Some(mut events) = self.backend.events(of, id) else {
            return;
        };
        let line = self.clone();
        let delivery = async move {
            let _place = place;
            while let Some(event) = events.next().await {
                drop(line.subscribing.write().await);
                line.send(event).await;
            }
        };
        tokio::spawn(self.closing.clone().run_until_cancelled_owned(delivery));
    }

    async fn refuse(&self, id: Option<Value>, error: MhsError) {
        if let Some(id) = id {
            self.send(text_of(&Response::new(id, Err(error)))).await;
        }
    }

    async fn send(&self, message: impl Into<Bytes>) {
        // It fails only when the other side has gone.
        let _ = self.outbox.send(message.into()).await;
    }
}
