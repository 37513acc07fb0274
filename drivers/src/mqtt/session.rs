//! One connection to a broker. It is never resumed, so nothing that it took is sent later.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rumqttc::{AsyncClient, Event, EventLoop, MqttOptions, Packet, QoS};
use rumqttc::{SubscribeFilter, SubscribeReasonCode};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::wire::{Fault, MAX_REPLY_BYTES};
use crate::{Tap, web};

const KEEP_ALIVE: Duration = Duration::from_secs(5);
const MAX_QUEUED: usize = 128;
const MAX_ACKS: usize = 64;
/// Nobody subscribes to it.
const NO_TOPIC: &str = "labfabric/receipt";

pub struct Session {
    client: AsyncClient,
    inbox: watch::Receiver<Inbox>,
    receipts_asked: AtomicU64,
    tap: Tap,
    _listening: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct Inbox {
    is_subscribed: bool,
    lost: Option<String>,
    pub latest: BTreeMap<String, Heard>,
    pub acks: VecDeque<Heard>,
    pub receipts: u64,
}

#[derive(Clone)]
pub struct Heard {
    pub text: String,
    pub at: Instant,
    /// The broker retained the message, so it may be of any age.
    pub is_retained: bool,
}

impl Session {
    pub async fn open(
        mut options: MqttOptions,
        topics: &BTreeSet<String>,
        acks: Option<String>,
        tap: Tap,
        time_limit: Duration,
    ) -> Result<Self, String> {
        options.set_keep_alive(KEEP_ALIVE);
        options.set_max_packet_size(MAX_REPLY_BYTES, MAX_REPLY_BYTES);
        let (client, mut events) = AsyncClient::new(options, MAX_QUEUED);
        events.network_options.set_tcp_nodelay(true);
        let filters = topics
            .iter()
            .map(|it| SubscribeFilter::new(it.clone(), QoS::AtMostOnce));
        (client.try_subscribe_many(filters)).map_err(|_| "has no topic to be heard on")?;
        let (tell, inbox) = watch::channel(Inbox::default());
        let listener = Listener {
            topics: topics.clone(),
            tap: tap.clone(),
            acks,
            tell,
        };
        let session = Self {
            _listening: AbortOnDropHandle::new(tokio::spawn(listener.listen(events))),
            receipts_asked: AtomicU64::new(0),
            client,
            inbox,
            tap,
        };
        let subscribed = session.hear(time_limit, |inbox| inbox.is_subscribed.then_some(()));
        subscribed
            .await?
            .ok_or("cannot be reached: its broker is silent")?;
        Ok(session)
    }

    pub fn is_open(&self) -> bool {
        self.inbox.borrow().lost.is_none()
    }

    /// At most once and never retained, so that the broker neither repeats a command
    /// nor keeps it for an instrument that is away.
    pub fn publish(&self, topic: &str, payload: &str) -> Result<(), Fault> {
        self.tap.sent(format!("{topic} {payload}"));
        let queued = self
            .client
            .try_publish(topic, QoS::AtMostOnce, false, payload);
        queued.map_err(|_| Fault::Unsent("cannot be reached: its broker takes nothing".into()))
    }

    /// The count of receipts that shows that the broker has all that was published.
    /// A broker answers in order, and an unsubscription is a request that does nothing.
    pub fn ask_for_receipt(&self) -> Result<u64, String> {
        (self.client.try_unsubscribe(NO_TOPIC)).map_err(|_| "lost its broker")?;
        Ok(self.receipts_asked.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// None if nothing was found in time.
    pub async fn hear<T>(
        &self,
        time_limit: Duration,
        find: impl Fn(&Inbox) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let (mut inbox, mut found) = (self.inbox.clone(), Ok(None));
        let is_over = |inbox: &Inbox| {
            found = inbox.lost.clone().map_or_else(|| Ok(find(inbox)), Err);
            !matches!(found, Ok(None))
        };
        let _over_or_late = timeout(time_limit, inbox.wait_for(is_over)).await.is_ok();
        found
    }
}

struct Listener {
    topics: BTreeSet<String>,
    acks: Option<String>,
    tap: Tap,
    tell: watch::Sender<Inbox>,
}

impl Listener {
    /// Ends at the first error. The library would reconnect, and might then send an old command.
    async fn listen(self, mut events: EventLoop) {
        while self.tell.borrow().lost.is_none() {
            let event = events.poll().await;
            self.tell.send_modify(|inbox| match event {
                Ok(Event::Incoming(packet)) => self.take(packet, inbox),
                Ok(Event::Outgoing(_)) => {}
                Err(error) => {
                    let cause = web::root_cause(&error);
                    inbox.lost = Some(format!("cannot be reached through its broker: {cause}"));
                }
            });
        }
    }

    fn take(&self, packet: Packet, inbox: &mut Inbox) {
        match packet {
            Packet::SubAck(ack) if ack.return_codes.contains(&SubscribeReasonCode::Failure) => {
                inbox.lost = Some("has a topic that its broker does not let this user read".into());
            }
            Packet::SubAck(_) => inbox.is_subscribed = true,
            Packet::UnsubAck(_) => inbox.receipts += 1,
            Packet::Publish(message) if self.topics.contains(&message.topic) => {
                let mark: &[u8] = if message.retain {
                    b" (retained) "
                } else {
                    b" "
                };
                self.tap
                    .received([message.topic.as_bytes(), mark, &message.payload].concat());
                let heard = Heard {
                    text: String::from_utf8_lossy(&message.payload).trim().to_owned(),
                    at: Instant::now(),
                    is_retained: message.retain,
                };
                if self.acks.as_ref() == Some(&message.topic) && !heard.is_retained {
                    inbox.acks.push_back(heard.clone());
                    inbox
                        .acks
                        .drain(..inbox.acks.len().saturating_sub(MAX_ACKS));
                }
                inbox.latest.insert(message.topic, heard);
            }
            _ => {}
        }
    }
}
