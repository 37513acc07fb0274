//! The WebSocket binding (TPT-021 to TPT-024).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;
use fabric_access::session::Session;
use fabric_schemas::{CapabilityId, MhsError, SessionId, SubscriptionId};
use futures::stream::{self, BoxStream, SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::Site;
use super::connections::Connection;
use super::events::stream_place;
use super::guard::Bearer;
use super::refusal::Refusal;
use crate::admission::{Arrival, Share, parsed_size};
use crate::duplex::{Backend, Duplex, id_of, stops_device};
use crate::feed::Feed;
use crate::methods::live_session;
use fabric_facade::limits::{MAX_REQUEST_BYTES, SOCKET_TIMEOUT};
use fabric_facade::rpc;
use fabric_facade::rpc::{notification, text_of};

const SUBPROTOCOL: &str = "mhs.v1";
/// A caller must show a sign of life between two pings.
const PING_EVERY: Duration = Duration::from_secs(20);
/// How long the last answers may take, and then the closing handshake.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause before attaching again to a subscription, mostly for want of a quorum.
const REATTACH: Duration = Duration::from_millis(500);
const MAX_CLOSE_REASON_BYTES: usize = 123;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    /// The connection takes over the subscriptions that this session has.
    session_id: Option<String>,
}

pub async fn upgrade(
    State(site): State<Arc<Site>>,
    Extension(connection): Extension<Connection>,
    Bearer { arrival }: Bearer,
    query: Result<Query<Params>, QueryRejection>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Refusal> {
    let refusal = |message: String| {
        let remedy = format!("Open a WebSocket with the subprotocol `{SUBPROTOCOL}`.");
        Refusal::invalid(StatusCode::BAD_REQUEST, message, &remedy)
    };
    let upgrade = upgrade.map_err(|rejection| refusal(rejection.body_text()))?;
    let upgrade = (upgrade.protocols([SUBPROTOCOL]))
        .max_message_size(MAX_REQUEST_BYTES)
        .max_frame_size(MAX_REQUEST_BYTES);
    if upgrade.selected_protocol().is_none() {
        return Err(refusal(format!("the request does not offer {SUBPROTOCOL}")));
    }
    let resumed = match &query?.session_id {
        Some(id) => Some(live_session(&*site.dispatcher.endpoint, &arrival.caller, id).await?),
        None => None,
    };
    let place = stream_place(&site, &arrival.caller.principal)?;
    let held = (place, connection.slot(), site.sockets.token());
    let caller = Caller {
        site,
        token: arrival.token,
        memory: arrival.memory,
        rejected: CancellationToken::new(),
    };
    Ok(upgrade.on_upgrade(|socket| async move {
        serve_socket(socket, caller, resumed).await;
        drop(held);
    }))
}

#[derive(Clone)]
struct Caller {
    site: Arc<Site>,
    token: String,
    /// Answers count against it until they are written.
    memory: Arc<Share>,
    /// The token has expired or been revoked.
    rejected: CancellationToken,
}

impl Caller {
    async fn identify(&self, at: Instant) -> Result<Arrival, MhsError> {
        self.heed(self.site.dispatcher.identify(&self.token, at).await)
    }

    fn heed(&self, arrival: Result<Arrival, MhsError>) -> Result<Arrival, MhsError> {
        if arrival.as_ref().is_err_and(|it| it.code.area() == "AUTH") {
            self.rejected.cancel();
        }
        arrival
    }

    /// None once the subscription, its session or the token has ended.
    async fn attach(&self, session: &SessionId, id: &SubscriptionId) -> Option<Feed> {
        let endpoint = &self.site.dispatcher.endpoint;
        loop {
            let attempt = async {
                let arrival = self.identify(Instant::now()).await?;
                let session = live_session(&**endpoint, &arrival.caller, session.as_str()).await?;
                if !session.subscriptions.contains_key(id) {
                    return Ok(None);
                }
                let feed = Feed::open(endpoint.clone(), arrival, session, Some(id.clone()), None);
                feed.await.map(Some)
            };
            match attempt.await {
                Ok(feed) => return feed,
                Err(error) if matches!(error.code.area(), "AUTH" | "SESSION") => return None,
                Err(_) => sleep(REATTACH).await,
            }
        }
    }
}

#[async_trait]
impl Backend for Caller {
    const MAX_OPEN: usize = 64;
    const IN_ORDER: bool = false;

    async fn answer(&self, message: Bytes, arrived: Instant) -> Option<Bytes> {
        let served = async {
            let identified = self.site.dispatcher.identify_at_once(&self.token, arrived);
            let arrival = self.heed(identified.await)?;
            // The dispatcher would refuse it too, but without its id.
            arrival.memory.reserve(parsed_size(&message))?;
            let reply = self.site.dispatcher.answer(&arrival, &message).await;
            Ok(reply.as_ref().map(text_of))
        };
        let text = match served.await {
            Ok(text) => text?,
            Err(error) => text_of(&rpc::Response::new(id_of(&message)?, Err(error))),
        };
        Some(self.memory.track(text.into()))
    }

    fn makes_safe(&self, device: Option<&str>, class: &CapabilityId) -> bool {
        let devices = self.site.dispatcher.endpoint.devices();
        devices.values().any(|it| stops_device(it, device, class))
    }

    fn events(&self, of: SessionId, id: SubscriptionId) -> Option<BoxStream<'static, String>> {
        // A feed that ends while its subscription lives is followed by one that reports the gap.
        let feeds = stream::unfold((self.clone(), of, id), |(caller, of, id)| async move {
            Some((caller.attach(&of, &id).await?, (caller, of, id)))
        });
        let events = feeds.flat_map(|feed| {
            stream::unfold(feed, |mut feed| async {
                Some((notification(feed.next().await?), feed))
            })
        });
        Some(events.boxed())
    }
}

async fn serve_socket(socket: WebSocket, caller: Caller, resumed: Option<Arc<Session>>) {
    let (mut sink, mut frames) = socket.split();
    let caller = Arc::new(caller);
    let (mut duplex, mut unsent) = Duplex::new(caller.clone());
    if let Some(session) = resumed {
        for id in session.subscriptions.keys() {
            duplex.carry(session.id.clone(), id.clone());
        }
    }
    let heard = AtomicBool::new(true);
    let close_frame = tokio::select! {
        close_frame = read(&mut frames, &mut duplex, &heard) => close_frame,
        close_frame = write(&mut sink, &mut unsent, &caller, &heard) => close_frame,
        () = caller.rejected.cancelled() => {
            close(close_code::POLICY, "the token has expired or been revoked")
        }
        () = caller.site.shutdown.cancelled() => {
            close(close_code::AWAY, "this endpoint is shutting down")
        }
    };
    drop(duplex);
    // Whatever fails from here on, the connection is over.
    let _ = timeout(CLOSING_TIMEOUT, async {
        while let Some(text) = unsent.recv().await {
            sink.send(Message::Text(text.try_into().ok()?)).await.ok()?;
        }
        Some(())
    })
    .await;
    let _ = timeout(CLOSING_TIMEOUT, async {
        let _ = sink.send(Message::Close(close_frame)).await;
        while let Some(Ok(_)) = frames.next().await {}
    })
    .await;
}

async fn read(
    frames: &mut SplitStream<WebSocket>,
    duplex: &mut Duplex<Caller>,
    heard: &AtomicBool,
) -> Option<CloseFrame> {
    loop {
        match frames.next().await? {
            Ok(Message::Text(text)) => duplex.accept(text.into()).await,
            Ok(Message::Binary(_)) => return close(close_code::PROTOCOL, "send JSON as text"),
            Ok(Message::Ping(_) | Message::Pong(_) | Message::Close(_)) => {}
            Err(error) => return close(close_code::PROTOCOL, &error.to_string()),
        }
        heard.store(true, Ordering::Relaxed);
    }
}

async fn write(
    sink: &mut SplitSink<WebSocket, Message>,
    unsent: &mut mpsc::Receiver<Bytes>,
    caller: &Caller,
    heard: &AtomicBool,
) -> Option<CloseFrame> {
    let mut ping_at = Instant::now() + PING_EVERY;
    loop {
        let message = tokio::select! {
            text = unsent.recv() => Message::Text(text?.try_into().ok()?),
            () = sleep_until(ping_at) => {
                if !heard.swap(false, Ordering::Relaxed) {
                    return close(close_code::AWAY, "a ping got no answer");
                }
                // An idle connection, too, ends with its token.
                drop(caller.identify(Instant::now()).await);
                ping_at = Instant::now() + PING_EVERY;
                Message::Ping(Bytes::new())
            }
        };
        timeout(SOCKET_TIMEOUT, sink.send(message))
            .await
            .ok()?
            .ok()?;
    }
}

fn close(code: u16, reason: &str) -> Option<CloseFrame> {
    let reason = reason[..reason.floor_char_boundary(MAX_CLOSE_REASON_BYTES)].into();
    Some(CloseFrame { code, reason })
}
