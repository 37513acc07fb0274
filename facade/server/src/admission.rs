//! Admission: every request but a stop or a cancel asks here before it is served.
//!
//! The [`Scheduler`] decides. This wrapper gives it the time, wakes the calls that it starts, and
//! records its alerts and refusals.

mod history;
mod scheduler;
mod share;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::quota::{AuditEvent, Limit};
use fabric_facade::Endpoint;
use fabric_facade::methods::MethodId;
use fabric_facade::rpc::{Outcome, too_busy};
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Status;
use fabric_schemas::secrets::redact;
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, MhsError};
use fabric_schemas::{Object, RawJson, SessionId, json};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use self::scheduler::{CallId, Candidate, Scheduler, Started};
pub use self::scheduler::{Class, Resource};
pub use self::share::{Share, parsed_size};

/// What differs between two sendings of what is the same request.
const INCIDENTAL_PARAMS: [&str; 4] = ["command_id", "deadline_ms", "trace_id", "session_id"];

/// How long a drain waits for the messages in flight: the usual deadline of a command.
const DRAIN_WITHIN: Duration = Duration::from_secs(10);
/// How long an export or a search waits for its slot.
const SLOT_WITHIN: Duration = Duration::from_secs(10);

/// Who sent a message, and when.
#[derive(Clone)]
pub struct Arrival {
    pub caller: Caller,
    pub token: String,
    /// Why `caller` may be out of date, if the endpoint had no authority when it was looked up.
    pub authority: Result<(), MhsError>,
    /// Deadlines count from here.
    pub at: Instant,
    /// A stop since then has overtaken it. It is before `at` for a call that a relay or a tool
    /// makes for an earlier message.
    pub first_seen: Instant,
    /// Its principal had no room for the connection, so only stops, exempt calls and operators
    /// are served.
    pub overflow: bool,
    /// What the message and its results take up.
    pub memory: Arc<Share>,
    pub traceparent: Option<String>,
}

pub struct Admission {
    endpoint: Arc<dyn Endpoint>,
    state: Arc<Mutex<State>>,
    in_flight: TaskTracker,
}

#[derive(Default)]
struct State {
    scheduler: Scheduler,
    waiting: BTreeMap<CallId, oneshot::Sender<Started>>,
}

impl State {
    fn start_calls(&mut self) {
        let now = now();
        while let Some(started) = self.scheduler.start_next(now) {
            // If its caller has just left, the call is about to be finished.
            if let Some(waiter) = self.waiting.remove(&started.id) {
                let _ = waiter.send(started);
            }
        }
    }
}

fn now() -> std::time::Instant {
    Instant::now().into_std()
}

/// An admitted call, until it is dropped.
struct Ticket<'a> {
    state: &'a Mutex<State>,
    id: CallId,
}

impl Ticket<'_> {
    fn age(&self) -> Option<std::time::Instant> {
        let mut state = self.state.lock();
        let again = state.scheduler.age(self.id, now());
        state.start_calls();
        again
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.waiting.remove(&self.id);
        state.scheduler.finish(self.id);
        state.start_calls();
    }
}

/// A request, as far as the limits and the record of its refusal need to know it.
pub struct RequestSummary<'a> {
    caller: &'a Caller,
    /// Or the path, for a request that is not JSON-RPC.
    method: &'a str,
    device_id: Option<DeviceId>,
    capability_id: Option<CapabilityId>,
    command_id: Option<CommandId>,
    session_id: Option<SessionId>,
    candidate: Candidate<'a>,
}

impl<'a> RequestSummary<'a> {
    pub fn of(arrival: &'a Arrival, method: &'a str, params: &Object) -> Self {
        let caller = &arrival.caller;
        let mut hasher = DefaultHasher::new();
        method.hash(&mut hasher);
        for (name, value) in params {
            if !INCIDENTAL_PARAMS.contains(&name.as_str()) {
                (name, value).hash(&mut hasher);
            }
        }
        let text = |name| params.get(name).and_then(Value::as_str);
        let device_id: Option<DeviceId> = text("device_id").and_then(|id| id.parse().ok());
        let command_id = text("command_id").and_then(|id| id.parse().ok());
        let is_command = matches!(
            MethodId::from_name(method),
            Some(MethodId::SendCommand | MethodId::WriteResource)
        );
        let command = device_id.as_ref().zip(command_id).filter(|_| is_command);
        let candidate = Candidate {
            principal: &caller.principal,
            quota: &caller.quota,
            fingerprint: hasher.finish(),
            overridden: command.and_then(|(device, id)| caller.override_for(device, id)),
            arrived: arrival.at.into(),
            overflow: arrival.overflow,
            own_memory: arrival.memory.amount(),
        };
        Self {
            caller,
            method,
            device_id,
            capability_id: text("capability_id").and_then(|id| id.parse().ok()),
            command_id,
            session_id: text("session_id").and_then(|id| id.parse().ok()),
            candidate,
        }
    }
}

impl Admission {
    pub fn new(endpoint: Arc<dyn Endpoint>) -> Self {
        Self {
            endpoint,
            state: Arc::default(),
            in_flight: TaskTracker::new(),
        }
    }

    /// One unit of `resource`, if there is room for this principal.
    pub fn take(&self, resource: Resource, principal: &Principal) -> Option<Share> {
        let share = Share::new(self.state.clone(), resource, principal.clone());
        share.try_resize(1).then_some(share)
    }

    /// A message of `caller` that came `at` that time, and takes up no memory yet.
    pub fn arrival(&self, caller: Caller, at: Instant) -> Arrival {
        let principal = caller.principal.clone();
        Arrival {
            memory: Arc::new(Share::new(self.state.clone(), Resource::Memory, principal)),
            caller,
            token: String::new(),
            authority: Ok(()),
            at,
            first_seen: at,
            overflow: false,
            traceparent: None,
        }
    }

    /// Fails for what `arrived` after a drain began.
    pub fn check_open(&self, arrived: Instant) -> Result<(), MhsError> {
        self.state.lock().scheduler.check_open(arrived.into())
    }

    /// A drain waits until the token is dropped. Latecomers cannot prolong it.
    pub fn track(&self, arrived: Instant) -> Option<TaskTrackerToken> {
        let is_open = self.check_open(arrived).is_ok();
        is_open.then(|| self.in_flight.token())
    }

    /// Sends new requests elsewhere, and waits until the messages in flight are answered.
    pub async fn drain(&self) {
        self.state.lock().scheduler.drain(now());
        self.in_flight.close();
        if timeout(DRAIN_WITHIN, self.in_flight.wait()).await.is_err() {
            let calls = self.in_flight.len();
            tracing::warn!(calls, "ending without answering every call");
        }
    }

    /// Admits a request that takes no turn, or refuses it.
    pub fn count(&self, request: &RequestSummary) -> Result<(), MhsError> {
        let alert = self
            .state
            .lock()
            .scheduler
            .count(request.candidate, now())?;
        self.alert(request.caller, alert);
        Ok(())
    }

    /// Runs `work` in its turn, unless the call is refused.
    pub async fn run(
        &self,
        request: &RequestSummary<'_>,
        class: Class,
        work: impl Future<Output = Outcome>,
    ) -> Outcome {
        let (start, started) = oneshot::channel();
        let admitted = {
            let mut state = self.state.lock();
            let admitted = state.scheduler.admit(request.candidate, class, now())?;
            state.waiting.insert(admitted.id, start);
            state.start_calls();
            admitted
        };
        let ticket = Ticket {
            state: &self.state,
            id: admitted.id,
        };
        self.alert(request.caller, admitted.alert);

        let started = match class.slot() {
            Some(_) => timeout(SLOT_WITHIN, started).await.map_err(|_| no_slot())?,
            None => started.await,
        };
        let mut ages_at = Some(started.map_err(|_| too_busy())?.ages_at);
        let mut work = pin!(work);
        let outcome = loop {
            let Some(at) = ages_at else {
                break work.await;
            };
            match timeout_at(at.into(), &mut work).await {
                Ok(outcome) => break outcome,
                Err(_) => ages_at = ticket.age(),
            }
        };
        drop(ticket);

        let refusal = match &outcome {
            Ok(result) => rejection(result),
            Err(error) => is_refusal(error).then(|| error.code.clone()),
        };
        let alert = (self.state.lock().scheduler).observe(request.candidate, refusal, now());
        self.alert(request.caller, alert);
        outcome
    }

    /// Has a refusal recorded. A `rejected` receipt is in its bench's chain already.
    pub async fn record(&self, request: &RequestSummary<'_>, error: &MhsError) {
        if is_refusal(error) {
            let is_clean = |id: &str| redact(id) == id;
            let event = AuditEvent::Refusal {
                method: redact(&json::abridge(request.method, 80)),
                device_id: (request.device_id.clone()).filter(|id| is_clean(id.as_str())),
                capability_id: (request.capability_id.clone()).filter(|id| is_clean(id.as_str())),
                command_id: request.command_id,
                session_id: request.session_id.clone(),
                error: error.clone().redacted(),
            };
            self.endpoint.note(&request.caller.principal, event);
            self.endpoint.notes_stored().await;
        }
    }

    fn alert(&self, caller: &Caller, passed: Option<Limit>) {
        if let Some(limit) = passed {
            let soft = caller.quota.threshold(limit).soft;
            (self.endpoint).note(&caller.principal, AuditEvent::Alert { limit, soft });
        }
    }
}

fn no_slot() -> MhsError {
    let message = "the endpoint is busy with other exports, verifications or searches";
    MhsError::new(Code::Overloaded, message)
}

/// Whether the facility said no, as against being unable to answer. Waiting for an approval is
/// neither: the request for it is in the record.
fn is_refusal(error: &MhsError) -> bool {
    !matches!(error.code.area(), "TRANSPORT" | "OUTCOME" | "INTERNAL")
        && !matches!(error.code, Code::DeviceOffline | Code::ApprovalRequired)
}

/// The code of a `rejected` receipt. The search only spares every other result the parsing.
fn rejection(result: &RawJson) -> Option<Code> {
    #[derive(Deserialize)]
    struct Rejected {
        status: Status,
        error: MhsError,
    }
    let text = Some(result.get()).filter(|text| text.contains(r#""status":"rejected""#))?;
    let Rejected { status, error } = serde_json::from_str(text).ok()?;
    (status == Status::Rejected).then(|| error.code.clone())
}
