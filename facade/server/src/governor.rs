//! Runaway controls at the door: each principal's rate, its repeated refusals, and its turn.

mod conduct;
mod pace;
mod turns;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::quota::{Limit, Notice, Override};
use fabric_schemas::receipt::Status;
use fabric_schemas::secrets::redact;
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, MhsError};
use fabric_schemas::{Object, RawJson, SessionId, json};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use self::conduct::Conduct;
use self::pace::{LONGEST_SLOT, Pace};
use self::turns::{LaneId, Turns};
use fabric_facade::Endpoint;
use fabric_facade::methods::MethodId;
use fabric_facade::rpc::Outcome;

/// A call that takes longer is waiting for an instrument, and gives its turn to the next.
const LONGEST_TURN: Duration = Duration::from_millis(250);
/// Past this many principals, those that have been quiet are forgotten.
const MAX_WATCHED: usize = 4096;
/// What differs between two sendings of what is the same request.
const INCIDENTAL_PARAMS: [&str; 4] = ["command_id", "deadline_ms", "trace_id", "session_id"];

pub struct Governor {
    endpoint: Arc<dyn Endpoint>,
    conduct: Mutex<HashMap<String, Conduct>>,
    pace: Pace,
    turns: Arc<Turns>,
}

/// A request, as far as the controls and the record need to know it.
pub struct Attempt<'a> {
    pub caller: &'a Caller,
    method: &'a str,
    device_id: Option<DeviceId>,
    capability_id: Option<CapabilityId>,
    command_id: Option<CommandId>,
    session_id: Option<SessionId>,
    fingerprint: u64,
    overridden: Option<&'a Override>,
}

impl<'a> Attempt<'a> {
    pub fn of(caller: &'a Caller, method: &'a str, params: &Object) -> Self {
        let mut hasher = DefaultHasher::new();
        method.hash(&mut hasher);
        for param in (params.iter()).filter(|(name, _)| !INCIDENTAL_PARAMS.contains(&name.as_str()))
        {
            param.hash(&mut hasher);
        }
        let text = |name| params.get(name).and_then(Value::as_str);
        let device_id: Option<DeviceId> = text("device_id").and_then(|id| id.parse().ok());
        let command_id = text("command_id").and_then(|id| id.parse().ok());
        let command = (device_id.as_ref().zip(command_id)).filter(|_| {
            matches!(
                MethodId::from_name(method),
                Some(MethodId::SendCommand | MethodId::WriteResource)
            )
        });
        Self {
            caller,
            method,
            fingerprint: hasher.finish(),
            overridden: command.and_then(|(device, id)| caller.override_for(device, id)),
            device_id,
            capability_id: text("capability_id").and_then(|id| id.parse().ok()),
            command_id,
            session_id: text("session_id").and_then(|id| id.parse().ok()),
        }
    }

    /// Whether its work may grow with the facility, as that of a call to one device does not.
    pub fn is_broad(&self) -> bool {
        use MethodId::{GetOperation, ReadResource, SendCommand, WriteResource};
        !matches!(
            MethodId::from_name(self.method),
            Some(SendCommand | WriteResource | ReadResource | GetOperation)
        )
    }
}

impl Governor {
    pub fn new(endpoint: Arc<dyn Endpoint>) -> Self {
        Self {
            endpoint,
            conduct: Mutex::default(),
            pace: Pace::default(),
            turns: Arc::default(),
        }
    }

    /// Counts the request, and refuses it if its principal is past a hard threshold.
    pub fn admit(&self, attempt: &Attempt) -> Result<(), MhsError> {
        let caller = attempt.caller;
        let alert = self.with_conduct(caller, |conduct, now| {
            conduct.admit(&caller.quota, attempt.fingerprint, attempt.overridden, now)
        });
        let alert = alert.map_err(|(limit, wait)| {
            limit.refusal(
                &caller.principal.id,
                caller.quota.threshold(limit).hard,
                wait,
            )
        })?;
        self.alert(caller, alert);
        Ok(())
    }

    /// Does `work` in the caller's turn. Calls that are `exempt` from its limits queue apart from
    /// its others, so that a flood of commands holds up none of its heartbeats.
    pub async fn in_turn(
        &self,
        caller: &Caller,
        exempt: bool,
        work: impl Future<Output = Outcome>,
    ) -> Outcome {
        let (principal, weight) = (&caller.principal.id, caller.quota.weight());
        let slot = match exempt {
            true => None,
            false => self.pace.take(principal, weight).await,
        };
        let mut work = pin!(self.with_turn((principal.clone(), exempt), weight, work));
        if let Some(_held) = slot
            && let Ok(outcome) = timeout(LONGEST_SLOT, &mut work).await
        {
            return outcome;
        }
        work.await
    }

    async fn with_turn(
        &self,
        lane: LaneId,
        weight: u32,
        work: impl Future<Output = Outcome>,
    ) -> Outcome {
        let turn = self.turns.take(lane, weight).await?;
        let mut work = pin!(work);
        if let Ok(outcome) = timeout(LONGEST_TURN, &mut work).await {
            return outcome;
        }
        drop(turn);
        work.await
    }

    /// Follows how an admitted request ended, to notice one that is refused again and again.
    pub fn observe(&self, attempt: &Attempt, outcome: &Outcome) {
        let refusal = match outcome {
            Ok(result) => rejection(result),
            Err(error) => is_refusal(error).then(|| error.code.clone()),
        };
        let caller = attempt.caller;
        let alert = self.with_conduct(caller, |conduct, now| {
            conduct.observe(&caller.quota, attempt.fingerprint, refusal, now)
        });
        self.alert(caller, alert);
    }

    /// Has a refusal recorded. A `rejected` receipt is in its bench's chain already.
    pub async fn record(&self, attempt: &Attempt<'_>, error: &MhsError) {
        if is_refusal(error) {
            let is_clean = |id: &str| redact(id) == id;
            let notice = Notice::Refusal {
                method: redact(&json::abridge(attempt.method, 80)),
                device_id: (attempt.device_id.clone()).filter(|id| is_clean(id.as_str())),
                capability_id: (attempt.capability_id.clone()).filter(|id| is_clean(id.as_str())),
                command_id: attempt.command_id,
                session_id: attempt.session_id.clone(),
                error: error.clone().redacted(),
            };
            self.endpoint.note(&attempt.caller.principal, notice);
            self.endpoint.notes_stored().await;
        }
    }

    fn alert(&self, caller: &Caller, passed: Option<Limit>) {
        if let Some(limit) = passed {
            let soft = caller.quota.threshold(limit).soft;
            (self.endpoint).note(&caller.principal, Notice::Alert { limit, soft });
        }
    }

    fn with_conduct<T>(&self, caller: &Caller, step: impl FnOnce(&mut Conduct, Instant) -> T) -> T {
        let (mut all, now) = (self.conduct.lock(), Instant::now());
        if let Some(conduct) = all.get_mut(&caller.principal.id) {
            return step(conduct, now);
        }
        if all.len() >= MAX_WATCHED {
            all.retain(|_, conduct| !conduct.is_quiet(now));
        }
        let conduct = all.entry(caller.principal.id.clone());
        step(conduct.or_insert_with(|| Conduct::new(now)), now)
    }
}

/// Whether the facility said no, as against being unable to answer. Waiting for an approval is
/// neither: the request for it is in the record.
fn is_refusal(error: &MhsError) -> bool {
    !matches!(error.code.area(), "TRANSPORT" | "OUTCOME" | "INTERNAL")
        && !matches!(error.code, Code::DeviceOffline | Code::ApprovalRequired)
}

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
