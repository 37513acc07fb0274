//! Server-sent events (TPT-016 to TPT-019).

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use fabric_access::session::unknown_subscription;
use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, MhsError, SubscriptionId};
use futures::{StreamExt, stream};
use serde::Deserialize;

use super::Site;
use super::guard::Bearer;
use super::refusal::Refusal;
use crate::admission::{Resource, Share};
use crate::feed::{Feed, Numbered, Seq};
use crate::methods::live_session;
use fabric_facade::limits::MAX_STREAMS;
use fabric_facade::rpc::{EVENT_METHOD, notification};

const RECONNECT_AFTER: Duration = Duration::from_secs(3);
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Takes one of the principal's places for event streams and WebSockets.
pub fn stream_place(site: &Site, principal: &Principal) -> Result<Share, MhsError> {
    let place = (site.dispatcher.admission).take(Resource::EventStreams, principal);
    place.ok_or_else(|| {
        let message = format!(
            "{} already has {MAX_STREAMS} event streams here",
            principal.id
        );
        MhsError::new(Code::ConnectionLimit, message)
    })
}

#[derive(Deserialize)]
pub struct Params {
    session_id: String,
    subscription_id: Option<String>,
}

pub async fn stream(
    State(site): State<Arc<Site>>,
    Bearer { arrival }: Bearer,
    headers: HeaderMap,
    query: Result<Query<Params>, QueryRejection>,
) -> Result<Response, Refusal> {
    let (Query(params), endpoint) = (query?, site.dispatcher.endpoint.clone());
    let session = live_session(&*endpoint, &arrival.caller, &params.session_id).await?;
    let own = |id: String| {
        let known = session.subscriptions.get_key_value(id.as_str());
        let unknown = || Refusal::new(StatusCode::NOT_FOUND, unknown_subscription());
        known.map(|(id, _)| id.clone()).ok_or_else(unknown)
    };
    let only = params.subscription_id.map(own).transpose()?;
    let place = stream_place(&site, &arrival.caller.principal)?;
    let feed = Feed::open(endpoint, arrival, session, only, last_seen(&headers)).await?;
    let events = stream::unfold((feed, place), |(mut feed, place)| async {
        Some((frame(feed.next().await?), (feed, place)))
    });
    let frames = stream::once(ready(Ok(Event::default().retry(RECONNECT_AFTER))))
        .chain(events)
        .take_until(site.shutdown.clone().cancelled_owned());
    let sse = Sse::new(frames).keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("keepalive"));
    Ok(([("x-accel-buffering", "no")], sse).into_response())
}

fn frame(event: Numbered) -> Result<Event, Infallible> {
    let id = format!("{}:{}", event.subscription_id, event.seq.0);
    let head = Event::default().id(id).event(EVENT_METHOD);
    Ok(head.data(notification(event)))
}

fn last_seen(headers: &HeaderMap) -> Option<(SubscriptionId, Seq)> {
    let (id, seq) = headers
        .get("last-event-id")?
        .to_str()
        .ok()?
        .split_once(':')?;
    Some((id.parse().ok()?, Seq(seq.parse().ok()?)))
}
