//! What callers saw and what was done to the facility.
//!
//! Callers, instruments and faults all run in this process, so one monotonic clock orders them.

use std::sync::Arc;
use std::time::Instant;

use fabric_config::settings::Durability;
use fabric_schemas::alarm::Alarm;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, MhsError, SessionId};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::facility::{Change, Device, Host};
use crate::faults::Step;
use crate::incidents::Harm;
use crate::plans::Plan;
use crate::request::{Command, Request};
use crate::shifts::Shift;
use crate::testbed::Procedure;

#[derive(Debug)]
pub struct Call {
    pub via: Host,
    pub request: Request,
    /// Unless it was one of those that last for the whole run.
    pub session: Option<SessionId>,
    pub began: Instant,
    /// When `via` first had it, if the testbed can tell.
    pub arrived: Option<Instant>,
    pub ended: Instant,
    pub answer: Result<Value, MhsError>,
    /// The answer, if it is a receipt.
    pub receipt: Option<Receipt>,
}

impl Call {
    pub fn command(&self) -> Option<&Command> {
        match &self.request {
            Request::Command(command) => Some(command),
            _ => None,
        }
    }

    pub fn plan(&self) -> Option<&Plan> {
        match &self.request {
            Request::Plan(plan) => Some(plan),
            _ => None,
        }
    }

    pub fn result<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(self.answer.as_ref().ok()?).ok()
    }

    pub fn status(&self) -> Option<Status> {
        self.receipt.as_ref().map(|receipt| receipt.status)
    }

    /// The error of the call, or of its receipt.
    pub fn error(&self) -> Option<&MhsError> {
        let of_receipt = self.receipt.as_ref().and_then(|it| it.error.as_ref());
        self.answer.as_ref().err().or(of_receipt)
    }

    pub fn failed_with(&self, code: Code) -> bool {
        self.error().is_some_and(|error| error.code == code)
    }

    /// Whether its caller was told that this attempt did nothing.
    pub fn was_denied(&self) -> bool {
        match &self.answer {
            Ok(_) => self.status() == Some(Status::Rejected),
            Err(error) => !matches!(error.code, Code::OutcomeUnknown | Code::OutcomeTimeout),
        }
    }

    /// The answer in one line.
    pub fn outcome(&self) -> String {
        let error = self.error().map(|error| format!(": {error}"));
        let error = error.unwrap_or_default();
        match (&self.receipt, &self.answer) {
            (Some(receipt), _) => {
                let (status, id) = (receipt.status, receipt.receipt_id);
                let replayed = if receipt.replayed { ", replayed" } else { "" };
                format!("{status} ({id}{replayed}){error}")
            }
            (None, Ok(result)) => fabric_schemas::json::abridge(&result.to_string(), 200),
            (None, Err(_)) => format!("error{error}"),
        }
    }
}

/// How much of the cluster a drill had taken away. All else was sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Minority { lost: Host },
    Majority { survivor: Host },
    Cluster,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// A fault of this kind begins. Its steps follow.
    Fault(&'static str),
    Step(Step),
    Process(Host, Change),
    /// The loss has lasted since then, and is over.
    Drilled(Loss, Instant),
    /// Since then, this machine has kept the test or the facility waiting for a core.
    Stalled(Instant),
    /// It is over, and so is the wait for what becomes of its output.
    Shift(Shift),
    /// A latched oven was switched on by hand at that moment. The wait for it to go off is over.
    Tampered(Device, Instant),
    /// This member has heard this bench's hello. Only a simulation can tell.
    Linked(Host, Host),
    /// From here on. Without it, the facility has the default.
    Durability(Durability),
    /// With where the bits are.
    Flipped(Host, String),
    /// The operator has just seen it.
    Alarm(Alarm),
    /// Through this member, with why it failed if it did.
    Followed(Host, Procedure, Option<String>),
    /// Its victim serves again, or the operator has given up.
    Mended(Harm),
    Healed,
}

#[derive(Default)]
pub struct History {
    calls: Mutex<Vec<Arc<Call>>>,
    events: Mutex<Vec<(Instant, Event)>>,
}

impl History {
    pub fn add(&self, call: Call) -> Arc<Call> {
        let call = Arc::new(call);
        self.calls.lock().push(call.clone());
        call
    }

    pub fn note(&self, at: Instant, event: Event) {
        self.events.lock().push((at, event));
    }

    /// In the order in which they began.
    pub fn calls(&self) -> Vec<Arc<Call>> {
        let mut calls = self.calls.lock().clone();
        calls.sort_by_key(|call| call.began);
        calls
    }

    pub fn events(&self) -> Vec<(Instant, Event)> {
        self.events.lock().clone()
    }
}
