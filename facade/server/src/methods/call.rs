//! What a method works with: its caller, its params, its session and the benches.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::session::{Session, unknown_session};
use fabric_facade::limits::MAX_DEADLINE_MS;
use fabric_facade::methods::{CommandAdditions, Coverage};
use fabric_facade::{Endpoint, ask_for, clearance, invalid_param, owner};
use fabric_facade::{parse_params, session_required};
use fabric_proto::bench::{Actor, BenchCall, Origin};
use fabric_proto::reply::BenchReply;
use fabric_schemas::labels::MAX_LABELS;
use fabric_schemas::manifest::Manifest;
use fabric_schemas::owner::MAX_CLIENT_BYTES;
use fabric_schemas::secrets::redact;
use fabric_schemas::step::StepMark;
use fabric_schemas::{Code, DeviceId, MhsError, Name, Object};
use fabric_telemetry::Span;
use futures::FutureExt;
use futures::future::join_all;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::Encoded;
use crate::admission::Arrival;
use crate::dispatch::Dispatcher;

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
    /// The caller's live session, once the rights of a method that needs one have been checked.
    pub session: Option<Arc<Session>>,
    /// Set for a step of a plan: the raft term of the leader that runs it.
    pub term: Option<u64>,
    /// Set for a step of a plan that leaves a receipt.
    pub step: Option<Arc<StepMark>>,
    pub span: Span,
    arrival: &'a Arrival,
}

/// A call whose caller owns the live `session`.
pub struct InSession<'a> {
    call: &'a Call<'a>,
    pub session: &'a Session,
}

/// What several benches answered.
pub struct Answers<T> {
    pub given: BTreeMap<Name, T>,
    pub missing: BTreeMap<Name, MhsError>,
}

impl<T> Answers<T> {
    pub fn coverage(&self) -> Coverage {
        let unreachable = self.missing.keys().cloned().collect();
        Coverage { unreachable }
    }

    pub fn sum(&self, count: impl Fn(&T) -> u64) -> u64 {
        self.given.values().map(count).fold(0, u64::saturating_add)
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
            session: None,
            term: None,
            step: None,
            span: Span::default(),
            arrival,
        }
    }

    /// The caller's `deadline_ms`, if it is valid, within the endpoint's cap.
    pub fn asked_wait(&self) -> Option<Duration> {
        let ms = self.params.get("deadline_ms").and_then(Value::as_u64)?;
        (ms > 0).then(|| Duration::from_millis(ms.min(MAX_DEADLINE_MS)))
    }

    pub fn take_deadline(&mut self) -> Result<(), MhsError> {
        let message = "this method needs `deadline_ms`, a whole number of 1 or more";
        let asked_wait = self.asked_wait();
        self.deadline = self.arrival.at
            + asked_wait.ok_or_else(|| MhsError::new(Code::DeadlineInvalid, message))?;
        Ok(())
    }

    /// What every call to a bench carries.
    pub fn origin(&self) -> Origin {
        Origin::of(self.caller, self.arrival.first_seen)
    }

    /// A deadline for a bench whose silence must not hold up the answer.
    pub fn brief_deadline(&self) -> Instant {
        Instant::now() + BRIEF_WAIT
    }

    pub fn params<T: DeserializeOwned>(&self) -> Result<T, MhsError> {
        parse_params(&self.params)
    }

    /// Whether the caller's token and grants are known to be current, as commands need.
    pub fn authority(&self) -> Result<(), MhsError> {
        self.arrival
            .authority
            .clone()
            .and(self.endpoint.authority())
    }

    pub fn readable_devices(&self) -> Vec<Arc<Manifest>> {
        let devices = self.endpoint.devices();
        let readable = |device: &&Arc<Manifest>| self.caller.may_read(&device.device_id);
        devices.values().filter(readable).cloned().collect()
    }

    pub fn readable_device(&self, id: &DeviceId) -> Result<Arc<Manifest>, MhsError> {
        clearance::readable_device(self.caller, &self.endpoint.devices(), id)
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

    pub fn in_session(&self) -> Result<InSession<'_>, MhsError> {
        Ok(InSession {
            call: self,
            session: self.session.as_deref().ok_or_else(session_required)?,
        })
    }

    /// Asks the bench that owns `device`, and passes its answer on.
    pub async fn forward<T>(
        &self,
        device: &DeviceId,
        call: BenchCall,
    ) -> Result<Encoded<T>, MhsError> {
        let bench = owner(device)?;
        let answer = self
            .endpoint
            .ask(&bench, call, self.origin(), self.deadline);
        Ok(Encoded::from_bench(answer.await?.into_json()))
    }

    pub async fn ask<T: TryFrom<BenchReply, Error = MhsError>>(
        &self,
        bench: &Name,
        call: BenchCall,
        deadline: Instant,
    ) -> Result<T, MhsError> {
        ask_for(self.endpoint, bench, call, self.origin(), deadline).await
    }

    /// Asks several benches at once.
    pub async fn ask_each<T: TryFrom<BenchReply, Error = MhsError>>(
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
        Ok(Actor {
            step: self.step.clone(),
            ..clearance::actor(self.session, self.endpoint.now())?
        })
    }

    /// Who acts, with the call's own labels and its turn. Nothing in them holds up a call that
    /// `makes_safe`: what is wrong is left out.
    pub fn labelled_actor(
        &self,
        own: CommandAdditions,
        makes_safe: bool,
    ) -> Result<Actor, MhsError> {
        let mut actor = self.actor()?;
        let keys = own.labels.iter().chain(actor.labels.iter()).map(|it| it.0);
        let count = BTreeSet::from_iter(keys).len();
        if count > MAX_LABELS && !makes_safe {
            let cause =
                format!("with the session's, {count} are more than the {MAX_LABELS} allowed");
            return Err(invalid_param("x-fabric.labels", &cause));
        }
        let is_fit = |id: &String| (1..=MAX_CLIENT_BYTES).contains(&id.len()) && redact(id) == *id;
        let turn = match own.turn {
            Some(turn) if turn.client.as_ref().is_some_and(is_fit) => Some(turn),
            Some(_) if !makes_safe => {
                let cause =
                    format!("it needs a `client` of 1 to {MAX_CLIENT_BYTES} bytes, and no token");
                return Err(invalid_param("x-fabric.turn", &cause));
            }
            _ => None,
        };
        if !own.labels.is_empty() {
            actor.labels = own.labels.and(&actor.labels);
        }
        // A plan's steps have their own order.
        if !actor.labels.is_empty() && self.term.is_none() {
            actor.turn = turn.or_else(|| Some(self.dispatcher.turns.next(self.endpoint)));
        }
        Ok(actor)
    }

    /// The device that the call names, or the only one of its session.
    pub fn device(&self, named: Option<&DeviceId>) -> Result<Arc<Manifest>, MhsError> {
        clearance::session_device(self.caller, self.session, &self.endpoint.devices(), named)
    }
}

pub async fn live_session(
    endpoint: &dyn Endpoint,
    caller: &Caller,
    id: &str,
) -> Result<Arc<Session>, MhsError> {
    let id = id.parse().map_err(|_| unknown_session())?;
    clearance::live_session(caller, endpoint.session(&id).await?, endpoint.now())
}

pub fn benches<'a>(devices: impl IntoIterator<Item = &'a DeviceId>) -> BTreeSet<Name> {
    devices.into_iter().filter_map(DeviceId::bench).collect()
}
