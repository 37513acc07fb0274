//! A WebSocket that keeps the answers to a batch of queries up to date. The console lives on it.
//!
//! The caller sends a batch, and gets its answers. From then on it is sent those answers that have
//! changed, or an empty list to say that none has. Each round is served like any other batch, so it
//! meets the token, grants and limits of its own moment.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, Utf8Bytes, WebSocket, WebSocketUpgrade};
use axum::http::StatusCode;
use axum::response::Response;
use fabric_facade::limits::{SMALL_MESSAGE_BYTES, SOCKET_TIMEOUT};
use fabric_facade::methods::MethodId;
use fabric_facade::rpc::decode::{self, Request};
use fabric_facade::rpc::{self, Reply, text_of, too_busy};
use fabric_schemas::{Code, Digest, MhsError};
use futures::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::Site;
use super::connections::Connection;
use super::guard::Bearer;
use super::refusal::Refusal;

const SUBPROTOCOL: &str = "labfabric.watch.v1";
/// A round runs at least this often, for what only a bench knows, such as a reading.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A round asks every bench, so the pause doubles from this for as long as changes keep coming.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const BUSY_PAUSE: Duration = Duration::from_secs(1);

/// Asking for these leaves nothing behind, however often it is done.
const WATCHABLE: [MethodId; 7] = [
    MethodId::GetStatus,
    MethodId::GetSafetyStatus,
    MethodId::ListAlarms,
    MethodId::ListApprovals,
    MethodId::ListCommands,
    MethodId::ListLeases,
    MethodId::ListPlans,
];

pub async fn upgrade(
    State(site): State<Arc<Site>>,
    Extension(connection): Extension<Connection>,
    Bearer { arrival }: Bearer,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Refusal> {
    let upgrade = upgrade.map_err(|rejection| {
        let remedy = format!("Open a WebSocket with the subprotocol `{SUBPROTOCOL}`.");
        Refusal::invalid(StatusCode::BAD_REQUEST, rejection.body_text(), &remedy)
    })?;
    if connection.is_overflow() {
        return Err(too_busy().into());
    }
    let upgrade = (upgrade.protocols([SUBPROTOCOL]))
        .max_message_size(SMALL_MESSAGE_BYTES)
        .max_frame_size(SMALL_MESSAGE_BYTES);
    let held = (connection.slot(), site.sockets.token());
    let token = arrival.token;
    Ok(upgrade.on_upgrade(|mut socket| async move {
        let watching = serve(&site, &token, &mut socket);
        if let Some(Err(error)) = site.shutdown.run_until_cancelled(watching).await {
            let refusal = text_of(&rpc::Response::new(Value::Null, Err(error)));
            let _ = timeout(BUSY_PAUSE, socket.send(Message::text(refusal))).await;
        }
        drop(held);
    }))
}

/// Ends well when the caller has gone. An error is the caller's to hear.
async fn serve(site: &Site, token: &str, socket: &mut WebSocket) -> Result<(), MhsError> {
    let Ok(Some(text)) = timeout(SOCKET_TIMEOUT, next_text(socket)).await else {
        return Ok(());
    };
    let mut watched = Watched::new(text)?;
    let mut changes = site.dispatcher.endpoint.changes().fuse();
    let mut pause = SHORTEST_PAUSE;
    loop {
        let began_at = Instant::now();
        let arrival = site.dispatcher.identify(token, began_at).await?;
        let reply = site
            .dispatcher
            .answer(&arrival, watched.batch.as_bytes())
            .await;
        let news = Message::text(watched.news_in(reply)?);
        if !matches!(timeout(SOCKET_TIMEOUT, socket.send(news)).await, Ok(Ok(()))) {
            return Ok(());
        }
        // The answers have counted against the caller's memory until now.
        drop(arrival);

        let paused_at = Instant::now();
        let changed = async {
            // A member that is slow to answer is given as long a rest.
            sleep(pause.max(paused_at - began_at)).await;
            changes.next().await
        };
        tokio::select! {
            Some(()) = changed => {}
            () = sleep(LONGEST_PAUSE) => {}
            text = next_text(socket) => match text {
                Some(text) => watched = Watched::new(text)?,
                None => return Ok(()),
            },
        }
        let was_quiet = paused_at.elapsed() >= LONGEST_PAUSE;
        pause = match was_quiet {
            true => SHORTEST_PAUSE,
            false => BUSY_PAUSE.min(pause * 2),
        };
    }
}

/// None once the socket has closed or broken.
async fn next_text(socket: &mut WebSocket) -> Option<Utf8Bytes> {
    loop {
        match socket.recv().await?.ok()? {
            Message::Text(text) => return Some(text),
            Message::Ping(_) | Message::Pong(_) => {}
            Message::Binary(_) | Message::Close(_) => return None,
        }
    }
}

struct Watched {
    batch: Utf8Bytes,
    /// Of the answers that the caller has, in the batch's order.
    sent: Vec<Digest>,
}

impl Watched {
    fn new(batch: Utf8Bytes) -> Result<Self, MhsError> {
        let is_watchable = |it: &Request| {
            it.id.is_some() && it.method_id().is_some_and(|id| WATCHABLE.contains(&id))
        };
        match decode::decode(batch.as_bytes()) {
            decode::Message::Batch(requests) if requests.iter().all(is_watchable) => Ok(Self {
                batch,
                sent: Vec::new(),
            }),
            decode::Message::Refused { fault, .. } => Err(fault),
            _ => {
                let methods = WATCHABLE.map(MethodId::name).join(", ");
                let message = format!("a watch is a batch of requests, with ids, of: {methods}");
                Err(MhsError::new(Code::InvalidRequest, message))
            }
        }
    }

    /// The answers that the caller lacks, as a JSON list.
    fn news_in(&mut self, reply: Option<Reply>) -> Result<String, MhsError> {
        let responses = match reply {
            Some(Reply::Batch(responses)) => responses,
            // The batch was refused as a whole.
            Some(Reply::Single(response)) => response.into_outcome().map(|_| Vec::new())?,
            None => Vec::new(),
        };
        let earlier = std::mem::take(&mut self.sent);
        let mut news = Vec::new();
        for (place, response) in responses.iter().enumerate() {
            let text = text_of(response);
            let digest = Digest::of_bytes(text.as_bytes());
            if earlier.get(place) != Some(&digest) {
                news.push(text);
            }
            self.sent.push(digest);
        }
        Ok(format!("[{}]", news.join(",")))
    }
}
