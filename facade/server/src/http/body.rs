//! Bodies of requests and answers. Each counts against its principal's memory while it is held.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::{StatusCode, header};
use axum::response::Response;
use fabric_facade::limits::{MAX_REQUEST_BYTES, SMALL_MESSAGE_BYTES, SOCKET_TIMEOUT};
use fabric_facade::rpc::too_large;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use super::refusal::Refusal;
use crate::admission::Share;

/// Memory is reserved before the bytes are read, so a body that has no room costs none.
pub async fn read(mut body: Body, memory: &Share) -> Result<Bytes, Refusal> {
    let incomplete = |status| {
        let remedy = format!("Send the whole body within {} s.", SOCKET_TIMEOUT.as_secs());
        Refusal::invalid(status, "the request's body did not arrive", &remedy)
    };
    let reserve = |bytes| match bytes > MAX_REQUEST_BYTES {
        true => Err(too_large()),
        false => memory.reserve(bytes),
    };
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    reserve(declared)?;
    let mut bytes = Vec::with_capacity(declared);
    let deadline = Instant::now() + SOCKET_TIMEOUT;
    loop {
        let frame = match timeout_at(deadline, body.frame()).await {
            Ok(Some(Ok(frame))) => frame,
            Ok(None) => return Ok(bytes.into()),
            Ok(Some(Err(_))) => return Err(incomplete(StatusCode::BAD_REQUEST)),
            Err(_) => return Err(incomplete(StatusCode::REQUEST_TIMEOUT)),
        };
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > declared {
            reserve(bytes.len() + data.len())?;
        }
        bytes.extend_from_slice(&data);
    }
}

/// The length of an answer, if it is known before it is sent.
pub fn length(response: &Response) -> Option<usize> {
    let declared = || {
        let header = response.headers().get(header::CONTENT_LENGTH)?;
        header.to_str().ok()?.parse().ok()
    };
    let exact = response.body().size_hint().exact();
    usize::try_from(exact.or_else(declared)?).ok()
}

/// Has each part of an answer count until the socket has taken it.
pub fn track(mut response: Response, memory: Arc<Share>) -> Response {
    memory.resize(0);
    match length(&response) {
        Some(length) if length <= SMALL_MESSAGE_BYTES => return response,
        Some(length) => {
            drop((response.headers_mut()).insert(header::CONTENT_LENGTH, length.into()))
        }
        None => {}
    }
    response.map(|body| {
        Body::new(body.map_frame(move |frame| frame.map_data(|data| memory.track(data))))
    })
}
