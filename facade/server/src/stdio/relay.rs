//! Passes a connection's messages on to the facility's HTTP API, and its events back.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fabric_access::session::MAX_SESSIONS;
use fabric_schemas::manifest::Manifest;
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, Code, MhsError, SessionId, SubscriptionId};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::duplex::{Backend, id_in, requests, stops_device};
use crate::methods::kind;
use fabric_facade::client::{Client, Events};
use fabric_facade::limits::MAX_DEADLINE_MS;
use fabric_facade::methods::{DeviceList, Kind, ListDevices, MethodId};
use fabric_facade::rpc::Outcome;
use fabric_facade::rpc::decode::{Message, Request, decode};
use fabric_facade::rpc::{Response, STOP_METHOD, notification, text_of};

/// The pause before asking again for an event stream. Its events wait at their benches.
const RECONNECT: Duration = Duration::from_secs(2);

pub struct Relay {
    client: Client,
    /// Oldest first. A facility cannot hold more than are kept here.
    opened: Mutex<VecDeque<SessionId>>,
    /// One stream has the events of all of a session's subscriptions.
    streaming: Arc<Mutex<HashSet<SessionId>>>,
    /// Those that have a command for their safe state.
    stoppable: Mutex<Vec<Manifest>>,
}

impl Relay {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            opened: Mutex::default(),
            streaming: Arc::default(),
            stoppable: Mutex::default(),
        }
    }

    /// Done ahead of time, so that a stop is known for one as soon as it is read.
    pub async fn learn_stops(&self) {
        match self.client.send(ListDevices::manifests::<Manifest>()).await {
            Ok(DeviceList { mut devices }) => {
                devices.retain(|it| !it.description.safety.safe_state.achieved_by.is_empty());
                *self.stoppable.lock() = devices;
            }
            Err(error) => tracing::debug!(%error, "the devices' safe-state commands are not known"),
        }
    }

    pub async fn close_sessions(&self) {
        let opened = std::mem::take(&mut *self.opened.lock());
        self.client.close_sessions(opened).await;
    }

    /// A well-formed call, which can fail over as its method allows.
    async fn call(&self, request: &Request, arrived: Instant) -> Outcome {
        let (method, mut params) = (request.method.as_str(), request.params.clone());
        if request.is_stop() {
            return self.client.pass_on(STOP_METHOD, params).await;
        }
        if let Some(deadline_ms @ 1..) =
            deadline_ms(request).filter(|_| kind(request.method_id()) != Kind::Urgent)
        {
            // A deadline counts from the call's arrival, so nothing acts late for having queued.
            let left = deadline_ms.saturating_sub(millis(arrived.elapsed()));
            if left == 0 {
                let message = "not run: the deadline passed while earlier calls were served";
                let error = MhsError::new(Code::OutcomeTimeout, message).may_retry();
                return Err(error.reason("deadline_exceeded_before_dispatch"));
            }
            params.insert("deadline_ms".to_owned(), left.into());
        }
        let client = self.client.for_message_of(arrived);
        let result = client.pass_on(method, params).await?;
        if request.is(MethodId::Hello)
            && let Ok(mut hello) = serde_json::from_str::<Value>(result.get())
            && let Some(Value::Array(features)) = hello.get_mut("features")
        {
            features.push("stdio".into());
            return Ok(fabric_schemas::json::to_raw(&hello));
        }
        Ok(result)
    }

    fn track_sessions(&self, requests: &[Request], answer: &[u8]) {
        let mut opened = self.opened.lock();
        for (request, id) in requests.iter().filter_map(|it| Some((it, it.id.as_ref()?))) {
            let named = request.params.get("session_id").and_then(Value::as_str);
            match request.method_id() {
                Some(MethodId::OpenSession) => {
                    opened.extend(id_in::<SessionId>(answer, id, "session_id"))
                }
                Some(MethodId::CloseSession)
                    if id_in::<String>(answer, id, "closed_at").is_some() =>
                {
                    opened.retain(|session| Some(session.as_str()) != named);
                }
                _ => {}
            }
            if opened.len() > MAX_SESSIONS {
                opened.pop_front();
            }
        }
    }
}

#[async_trait]
impl Backend for Relay {
    const MAX_OPEN: usize = 1024;
    const IN_ORDER: bool = true;

    async fn answer(&self, bytes: Bytes, arrived: Instant) -> Option<Bytes> {
        let message = decode(&bytes);
        let (id, whole) = match &message {
            Message::Single(it) => (it.id.clone(), it.fault.is_none().then_some(it)),
            _ => (Some(Value::Null), None),
        };
        let answer = match (whole, id) {
            (Some(request), Some(id)) => {
                text_of(&Response::new(id, self.call(request, arrived).await))
            }
            (_, id) => {
                let longest = requests(&message).iter().filter_map(deadline_ms).max();
                let wait = Duration::from_millis(longest.unwrap_or_default());
                match self.client.for_message_of(arrived).relay(bytes, wait).await {
                    Ok(answer) if answer.is_empty() => return None,
                    Ok(answer) => String::from_utf8_lossy(&answer).into_owned(),
                    Err(error) => text_of(&Response::new(id?, Err(error))),
                }
            }
        };
        self.track_sessions(requests(&message), answer.as_bytes());
        let all = requests(&message);
        if all.iter().any(|it| it.is(MethodId::OpenSession)) && !all.iter().any(Request::is_stop) {
            self.learn_stops().await;
        }
        Some(answer.into())
    }

    fn makes_safe(&self, device: Option<&str>, class: &CapabilityId) -> bool {
        let devices = self.stoppable.lock();
        devices.iter().any(|it| stops_device(it, device, class))
    }

    fn events(&self, of: SessionId, _: SubscriptionId) -> Option<BoxStream<'static, String>> {
        if !self.streaming.lock().insert(of.clone()) {
            return None;
        }
        let listener = Listener {
            client: self.client.clone(),
            session: of,
            events: None,
            streaming: self.streaming.clone(),
        };
        let events = stream::unfold(listener, |mut listener| async {
            Some((notification(listener.next().await?), listener))
        });
        Some(events.boxed())
    }
}

fn deadline_ms(request: &Request) -> Option<u64> {
    let asked = request.params.get("deadline_ms")?.as_u64()?;
    Some(asked.min(MAX_DEADLINE_MS))
}

struct Listener {
    client: Client,
    session: SessionId,
    events: Option<Events>,
    streaming: Arc<Mutex<HashSet<SessionId>>>,
}

impl Listener {
    /// None once the session or the token has ended.
    async fn next(&mut self) -> Option<Value> {
        loop {
            match self.receive().await {
                Ok(event) => return Some(event),
                Err(error) if matches!(error.code.area(), "AUTH" | "SESSION") => return None,
                Err(error) => tracing::warn!(%error, "events are held up"),
            }
            self.events = None;
            sleep(RECONNECT).await;
        }
    }

    async fn receive(&mut self) -> Result<Value, MhsError> {
        let events = match &mut self.events {
            Some(events) => events,
            none => none.insert(self.client.events(self.session.clone()).await?),
        };
        events.next().await
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.streaming.lock().remove(&self.session);
    }
}
