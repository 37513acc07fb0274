//! Admission: every request but a stop or a cancel asks here before it is served.
//!
//! The [`Scheduler`] decides. This wrapper gives it the time, wakes the calls that it starts, and
//! records its alerts and refusals.

mod history;
mod scheduler;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::pin;
use std::sync::Arc;

use fabric_access::Caller;
use fabric_access::quota::{Limit, Notice};
use fabric_facade::Endpoint;
use fabric_facade::methods::MethodId;
use fabric_facade::rpc::{Outcome, too_busy};
use fabric_schemas::receipt::Status;
use fabric_schemas::secrets::redact;
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, MhsError};
use fabric_schemas::{Object, RawJson, SessionId, json};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use self::scheduler::{CallId, Candidate, Scheduler, Started};
pub use self::scheduler::{Class, Pool};

/// What differs between two sendings of what is the same request.
const INCIDENTAL_PARAMS: [&str; 4] = ["command_id", "deadline_ms", "trace_id", "session_id"];

pub struct Admission {
    endpoint: Arc<dyn Endpoint>,
    shared: Arc<Mutex<Shared>>,
}

#[derive(Default)]
struct Shared {
    scheduler: Scheduler,
    waiting: BTreeMap<CallId, oneshot::Sender<Started>>,
}

impl Shared {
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

/// One of a pool's places, until it is dropped.
pub struct Place {
    shared: Arc<Mutex<Shared>>,
    pool: Pool,
    principal: String,
}

impl Drop for Place {
    fn drop(&mut self) {
        let scheduler = &mut self.shared.lock().scheduler;
        scheduler.free_place(self.pool, &self.principal);
    }
}

/// An admitted call, until it is dropped.
struct Ticket<'a> {
    shared: &'a Mutex<Shared>,
    id: CallId,
}

impl Ticket<'_> {
    fn age(&self) -> Option<std::time::Instant> {
        let mut shared = self.shared.lock();
        let again = shared.scheduler.age(self.id, now());
        shared.start_calls();
        again
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut shared = self.shared.lock();
        shared.waiting.remove(&self.id);
        shared.scheduler.finish(self.id);
        shared.start_calls();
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
    pub fn of(caller: &'a Caller, method: &'a str, params: &Object) -> Self {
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
            principal: &caller.principal.id,
            quota: &caller.quota,
            fingerprint: hasher.finish(),
            overridden: command.and_then(|(device, id)| caller.override_for(device, id)),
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
        let shared = Arc::default();
        Self { endpoint, shared }
    }

    pub fn take_place(&self, pool: Pool, principal: &str) -> Option<Place> {
        let is_taken = self
            .shared
            .lock()
            .scheduler
            .take_place(pool, principal, now());
        is_taken.then(|| Place {
            shared: self.shared.clone(),
            pool,
            principal: principal.to_owned(),
        })
    }

    /// Counts a request that takes no turn, and refuses it if its principal is past a hard threshold.
    pub fn count(&self, request: &RequestSummary) -> Result<(), MhsError> {
        let alert = self
            .shared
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
            let mut shared = self.shared.lock();
            let admitted = shared.scheduler.admit(request.candidate, class, now())?;
            shared.waiting.insert(admitted.id, start);
            shared.start_calls();
            admitted
        };
        let ticket = Ticket {
            shared: &self.shared,
            id: admitted.id,
        };
        self.alert(request.caller, admitted.alert);

        let mut ages_at = Some(started.await.map_err(|_| too_busy())?.ages_at);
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
        let alert = (self.shared.lock().scheduler).observe(request.candidate, refusal, now());
        self.alert(request.caller, alert);
        outcome
    }

    /// Has a refusal recorded. A `rejected` receipt is in its bench's chain already.
    pub async fn record(&self, request: &RequestSummary<'_>, error: &MhsError) {
        if is_refusal(error) {
            let is_clean = |id: &str| redact(id) == id;
            let notice = Notice::Refusal {
                method: redact(&json::abridge(request.method, 80)),
                device_id: (request.device_id.clone()).filter(|id| is_clean(id.as_str())),
                capability_id: (request.capability_id.clone()).filter(|id| is_clean(id.as_str())),
                command_id: request.command_id,
                session_id: request.session_id.clone(),
                error: error.clone().redacted(),
            };
            self.endpoint.note(&request.caller.principal, notice);
            self.endpoint.notes_stored().await;
        }
    }

    fn alert(&self, caller: &Caller, passed: Option<Limit>) {
        if let Some(limit) = passed {
            let soft = caller.quota.threshold(limit).soft;
            (self.endpoint).note(&caller.principal, Notice::Alert { limit, soft });
        }
    }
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
