//! A session's events, read from `/mhs/v1/events` (TPT-016 to TPT-018).

use std::time::Duration;

use fabric_schemas::backoff::Backoff;
use fabric_schemas::{Code, MhsError, SessionId};
use reqwest::Response;
use reqwest::header::ACCEPT;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::failover::Attempt;
use super::member::{self, Member};
use super::{Client, PATIENCE};
use crate::document::unreadable;

const MAX_EVENT_BYTES: usize = 4 * 1024 * 1024;
/// An endpoint sends a comment at least every 30 s, so a longer silence is a dead link.
const MAX_SILENCE: Duration = Duration::from_secs(45);
/// Reconnections in a row that bring nothing, before it gives up (TPT-064).
const MAX_RECONNECTIONS: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The events of a session's subscriptions. It reconnects by itself, to any member; the
/// endpoint then reports what was missed as a gap on the `control` stream.
pub struct Events {
    client: Client,
    session_id: SessionId,
    response: Option<Response>,
    frames: Frames,
    last_id: Option<String>,
    reconnections: u32,
    backoff: Backoff,
}

impl Client {
    /// Opens the event stream of a session that has subscribed.
    pub async fn events(&self, session_id: SessionId) -> Result<Events, MhsError> {
        let mut events = Events {
            client: self.clone(),
            session_id,
            response: None,
            frames: Frames::default(),
            last_id: None,
            reconnections: 0,
            backoff: Backoff::random(FIRST_PAUSE, LONGEST_PAUSE),
        };
        events.response = Some(events.connect().await?);
        Ok(events)
    }
}

impl Events {
    /// The params of the next `mhs.event`. An error means that no more will come.
    pub async fn next(&mut self) -> Result<Value, MhsError> {
        #[derive(Deserialize)]
        struct Notification {
            params: Value,
        }
        loop {
            if let Some(frame) = self.frames.take()? {
                self.last_id = frame.id.or(self.last_id.take());
                self.reconnections = 0;
                let event: Notification = serde_json::from_str(&frame.data).map_err(unreadable)?;
                return Ok(event.params);
            }
            let Some(response) = &mut self.response else {
                self.reconnect().await?;
                continue;
            };
            let waiting_since = tokio::time::Instant::now();
            match timeout(MAX_SILENCE, response.chunk()).await {
                Ok(Ok(Some(chunk))) => self.frames.feed(&chunk),
                _ => self.response = None,
            }
            // A stream that held for a while was good, however quiet its devices were.
            if waiting_since.elapsed() > LONGEST_PAUSE {
                self.reconnections = 0;
            }
        }
    }

    async fn reconnect(&mut self) -> Result<(), MhsError> {
        if self.reconnections == MAX_RECONNECTIONS {
            let message = format!("the event stream broke, and {MAX_RECONNECTIONS} tries failed");
            return Err(MhsError::new(Code::TransportClosed, message));
        }
        if self.reconnections == 0 {
            self.backoff.reset();
        }
        sleep(self.backoff.next_delay()).await;
        self.reconnections += 1;
        self.frames = Frames::default();
        match self.connect().await {
            Ok(response) => self.response = Some(response),
            Err(error) if error.retryable && !matches!(error.code.area(), "SESSION" | "AUTH") => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn connect(&self) -> Result<Response, MhsError> {
        let attempt = |member: &Member| {
            let mut request = member
                .get(
                    "/mhs/v1/events",
                    &[("session_id", self.session_id.as_str())],
                )
                .header(ACCEPT, "text/event-stream");
            if let Some(id) = &self.last_id {
                request = request.header("Last-Event-ID", id);
            }
            async { (timeout(PATIENCE, member::open(request)).await).unwrap_or(Attempt::TimedOut) }
        };
        self.client.read(attempt).await
    }
}

#[derive(Debug, Default, PartialEq)]
struct Frame {
    id: Option<String>,
    data: String,
}

/// Cuts a byte stream into server-sent events, wherever its chunks happen to end.
#[derive(Default)]
struct Frames {
    unread: Vec<u8>,
    frame: Frame,
}

impl Frames {
    fn feed(&mut self, chunk: &[u8]) {
        self.unread.extend_from_slice(chunk);
    }

    fn take(&mut self) -> Result<Option<Frame>, MhsError> {
        while let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = self.unread.drain(..=end).collect();
            let line = String::from_utf8_lossy(&line);
            let line = line.trim_end_matches(['\r', '\n']);
            match line.split_once(':') {
                Some(("data", data)) => self.frame.data.extend([data, "\n"]),
                Some(("id", id)) => self.frame.id = Some(id.trim().to_owned()),
                None if line.is_empty() && !self.frame.data.is_empty() => {
                    return Ok(Some(std::mem::take(&mut self.frame)));
                }
                _ => {}
            }
        }
        if self.unread.len() + self.frame.data.len() > MAX_EVENT_BYTES {
            let message = format!("an event is over {} MiB", MAX_EVENT_BYTES >> 20);
            return Err(MhsError::new(Code::TransportProtocol, message));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_read_the_same_wherever_the_chunks_end() {
        let stream = "retry: 3000\n\n: keepalive\n\nid: s:1\r\nevent: mhs.event\r\ndata: \"µ\"\r\n\r\n\
                      data:[1,\ndata:2]\n\n";
        for size in 1..=stream.len() {
            let (mut frames, mut seen) = (Frames::default(), Vec::new());
            for chunk in stream.as_bytes().chunks(size) {
                frames.feed(chunk);
                while let Some(frame) = frames.take().unwrap() {
                    seen.push((frame.id, frame.data));
                }
            }
            let first = (Some("s:1".to_owned()), " \"µ\"\n".to_owned());
            assert_eq!(seen, [first, (None, "[1,\n2]\n".to_owned())]);
        }
    }

    #[test]
    fn an_endless_event_is_refused() {
        let mut frames = Frames::default();
        frames.feed(&vec![b'x'; MAX_EVENT_BYTES + 1]);
        assert_eq!(frames.take().unwrap_err().code, Code::TransportProtocol);
    }
}
