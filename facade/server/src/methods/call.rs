//! What a method works with: its caller, its params, its session and the benches.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::session::{Session, out_of_scope, unknown_session};
use fabric_proto::bench::{Actor, BenchCall, Origin};
use fabric_schemas::manifest::{Manifest, Resource};
use fabric_schemas::time::millis;
use fabric_schemas::{Code, DeviceId, MhsError, Name, Object, ResourceId, Timestamp};
use fabric_telemetry::Span;
use futures::FutureExt;
use futures::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

pub use fabric_access::rights::only;

use super::Outcome;
use crate::dispatch::{Arrival, Dispatcher};
use fabric_facade::Endpoint;
pub use fabric_facade::invalid_param;
use fabric_facade::limits::MAX_DEADLINE_MS;
use fabric_facade::{ask_for, owner, parse_params, unknown_device};

/// How long a method without `deadline_ms` waits for what it cannot do without.
const DEFAULT_WAIT: Duration = Duration::from_secs(10);
/// How long a method waits for a bench that it can answer without.
const BRIEF_WAIT: Duration = Duration::from_secs(2);

pub struct Call<'a> {
    pub dispatcher: &'a Dispatcher,
    pub endpoint: &'a dyn Endpoint,
    pub caller: &'a Caller,
    pub params: Object,
    pub deadline: Instant,
    pub method: &'a str,
    /// Set for a step of a plan: the raft term of the leader that runs it.
    pub term: Option<u64>,
    pub span: Span,
    arrival: &'a Arrival,
}

/// A call whose caller owns the live `session`.
pub struct InSession<'a> {
    call: &'a Call<'a>,
    pub session: Arc<Session>,
}

/// What several benches answered.
pub struct Answers<T> {
    pub given: BTreeMap<Name, T>,
    pub missing: BTreeMap<Name, MhsError>,
}

/// The `x-fabric` member of a result that several benches contribute to.
#[derive(Serialize)]
pub struct Coverage {
    /// Benches whose part is missing.
    pub unreachable: Vec<Name>,
}

impl<T> Answers<T> {
    pub fn coverage(&self) -> Coverage {
        let unreachable = self.missing.keys().cloned().collect();
        Coverage { unreachable }
    }

    /// Fails if benches were asked and none answered: an empty result would mislead.
    pub fn some(self) -> Result<Self, MhsError> {
        match self.missing.values().next() {
            Some(error) if self.given.is_empty() => Err(error.clone()),
            _ => Ok(self),
        }
    }
}

impl<'a> Call<'a> {
    pub fn new(dispatcher: &'a Dispatcher, arrival: &'a Arrival, params: Object) -> Self {
        Self {
            dispatcher,
            endpoint: &*dispatcher.endpoint,
            caller: &arrival.caller,
            params,
            deadline: Instant::now() + DEFAULT_WAIT,
            method: "",
            term: None,
            span: Span::default(),
            arrival,
        }
    }

    /// The caller's `deadline_ms`, if it is valid, within the endpoint's cap.
    pub fn patience(&self) -> Option<Duration> {
        let ms = self.params.get("deadline_ms").and_then(Value::as_u64)?;
        (ms > 0).then(|| Duration::from_millis(ms.min(MAX_DEADLINE_MS)))
    }

    pub fn take_deadline(&mut self) -> Result<(), MhsError> {
        let message = "this method needs `deadline_ms`, a whole number of 1 or more";
        let patience = self.patience();
        self.deadline = self.arrival.at
            + patience.ok_or_else(|| MhsError::new(Code::DeadlineInvalid, message))?;
        Ok(())
    }

    /// What every call to a bench carries.
    pub fn origin(&self) -> Origin {
        Origin::of(self.caller, self.arrival.first_seen)
    }

    /// A deadline for a bench whose silence must not hold up the answer.
    pub fn briefly(&self) -> Instant {
        Instant::now() + BRIEF_WAIT
    }

    pub fn params<T: DeserializeOwned>(&self) -> Result<T, MhsError> {
        parse_params(&self.params)
    }

    /// Whether the caller's token and grants are known to be current, as commands need.
    pub fn authority(&self) -> Result<(), MhsError> {
        self.arrival.vouched.clone().and(self.endpoint.authority())
    }

    /// The `device_id` parameter, which most methods let a caller leave out.
    pub fn named_device(&self) -> Result<Option<DeviceId>, MhsError> {
        #[derive(Deserialize)]
        struct Params {
            device_id: Option<DeviceId>,
        }
        Ok(self.params::<Params>()?.device_id)
    }

    pub fn readable_devices(&self) -> Vec<Arc<Manifest>> {
        let devices = self.endpoint.devices();
        let readable = |device: &&Arc<Manifest>| self.caller.may_read(&device.device_id);
        devices.values().filter(readable).cloned().collect()
    }

    pub fn readable_device(&self, id: &DeviceId) -> Result<Arc<Manifest>, MhsError> {
        readable_device(self.endpoint, self.caller, id)
    }

    /// The session that `session_id` names, if the parameter is there.
    pub async fn named_session(&self) -> Result<Option<Arc<Session>>, MhsError> {
        #[derive(Deserialize)]
        struct Params {
            session_id: Option<String>,
        }
        let Some(id) = self.params::<Params>()?.session_id else {
            return Ok(None);
        };
        let found = timeout_at(self.deadline, live_session(self.endpoint, self.caller, &id)).await;
        found.map(|session| session.map(Some)).map_err(|_| {
            let message = "the deadline passed while the session was looked up";
            MhsError::new(Code::OutcomeTimeout, message)
                .reason("deadline_exceeded_before_dispatch")
                .may_retry()
        })?
    }

    /// Only a session that is known here and now: a stop does not wait while the leader is asked.
    pub fn known_session(&self) -> Option<Arc<Session>> {
        let id = self.params.get("session_id")?.as_str()?;
        let lookup = live_session(self.endpoint, self.caller, id);
        lookup.now_or_never()?.ok()
    }

    pub async fn in_session(&self) -> Result<InSession<'_>, MhsError> {
        let session = self.named_session().await?.ok_or_else(|| {
            invalid_param("session_id", "this method needs a session")
                .remedy("Call `mhs.session.open`, and pass the id that it returns.")
        })?;
        Ok(InSession {
            call: self,
            session,
        })
    }

    /// Asks the bench that owns `device`, and passes its answer on as it is.
    pub async fn forward(&self, device: &DeviceId, call: BenchCall) -> Outcome {
        self.endpoint
            .ask(&owner(device)?, call, self.origin(), self.deadline)
            .await
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        bench: &Name,
        call: BenchCall,
        deadline: Instant,
    ) -> Result<T, MhsError> {
        ask_for(self.endpoint, bench, call, self.origin(), deadline).await
    }

    /// Asks several benches at once.
    pub async fn ask_each<T: DeserializeOwned>(
        &self,
        benches: BTreeSet<Name>,
        deadline: Instant,
        call: impl Fn(&Name) -> BenchCall,
    ) -> Answers<T> {
        let asked = benches
            .iter()
            .map(|bench| self.ask(bench, call(bench), deadline));
        let outcomes = join_all(asked).await;
        let (mut given, mut missing) = (BTreeMap::new(), BTreeMap::new());
        for (bench, outcome) in benches.into_iter().zip(outcomes) {
            match outcome {
                Ok(answer) => drop(given.insert(bench, answer)),
                Err(error) => drop(missing.insert(bench, error)),
            }
        }
        Answers { given, missing }
    }
}

impl<'a> Deref for InSession<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        self.call
    }
}

impl InSession<'_> {
    pub fn actor(&self) -> Result<Actor, MhsError> {
        actor(&self.session, self.endpoint.now())
    }

    /// The device that the call names, or the only one of its session.
    pub fn device(&self) -> Result<Arc<Manifest>, MhsError> {
        let named = self.named_device()?;
        let id = named.as_ref().or_else(|| only(self.session.devices.keys()));
        self.covered(id.ok_or_else(device_required)?)
    }

    pub fn covered(&self, id: &DeviceId) -> Result<Arc<Manifest>, MhsError> {
        if !self.session.devices.contains_key(id) {
            self.readable_device(id)?;
            let message = format!("the session does not cover {id}");
            return Err(MhsError::new(Code::DeviceNotGranted, message));
        }
        let device = self.endpoint.devices().get(id).cloned();
        let device = device.ok_or_else(|| unknown_device(id))?;
        // A bench may have restarted with a real instrument where the session met a simulated one.
        let (mode, opened_as) = (device.description.mode, self.session.mode);
        if mode != opened_as {
            let message = format!("{id} is now in mode {mode}, and the session in {opened_as}");
            return Err(MhsError::new(Code::ModeMismatch, message));
        }
        Ok(device)
    }
}

/// Another principal's session looks like none at all (CORE-150).
pub async fn live_session(
    endpoint: &dyn Endpoint,
    caller: &Caller,
    id: &str,
) -> Result<Arc<Session>, MhsError> {
    let id = id.parse().map_err(|_| unknown_session())?;
    let session = endpoint.session(&id).await?;
    let session = session
        .filter(|session| session.principal == caller.principal)
        .ok_or_else(unknown_session)?;
    if !caller.credential().includes(&session.opened_with) {
        return Err(out_of_scope());
    }
    session.remaining(endpoint.now())?;
    Ok(session)
}

/// A device that the caller may not read looks like none at all.
pub fn readable_device(
    endpoint: &dyn Endpoint,
    caller: &Caller,
    id: &DeviceId,
) -> Result<Arc<Manifest>, MhsError> {
    let device = endpoint.devices().get(id).cloned();
    device
        .filter(|_| caller.may_read(id))
        .ok_or_else(|| unknown_device(id))
}

pub fn actor(session: &Session, now: Timestamp) -> Result<Actor, MhsError> {
    Ok(Actor {
        principal: session.principal.clone(),
        session_id: session.id.clone(),
        session_remaining_ms: millis(session.remaining(now)?),
        labels: session.labels.clone(),
        client: session.client.clone(),
    })
}

pub fn benches<'a>(devices: impl IntoIterator<Item = &'a DeviceId>) -> BTreeSet<Name> {
    devices.into_iter().filter_map(DeviceId::bench).collect()
}

pub fn resource<'a>(device: &'a Manifest, id: &ResourceId) -> Result<&'a Resource, MhsError> {
    device.description.resource(id).ok_or_else(|| {
        let resources = &device.description.resources;
        let known: Vec<_> = resources
            .iter()
            .map(|known| known.resource_id.as_str())
            .collect();
        let (device, list) = (&device.device_id, known.join(", "));
        let message = format!("{device} has no resource `{id}`; it has {list}");
        MhsError::new(Code::ResourceUnknown, message).detail("resources", known)
    })
}

pub fn device_required() -> MhsError {
    invalid_param("device_id", "it is needed to tell which device is meant")
        .reason("device_required")
}
