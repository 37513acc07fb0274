//! Those who wait for an open command's receipt. A deadline bounds the wait, never the work (CORE-100).

use std::time::Instant;

use fabric_schemas::receipt::Receipt;
use fabric_schemas::time::millis;
use fabric_schemas::{Code, CommandId, MhsError, Object, RawJson, json};

use crate::context::{Caller, Context, DeferredAnswer, GRACE};
use crate::device::Device;
use crate::event::CallId;
use crate::journal::{Entry, Filing};

pub struct Waiter {
    call: CallId,
    deadline: Instant,
    kind: Kind,
}

enum Kind {
    /// It sent the command, at this time.
    Sender(Instant),
    /// It sent the command again, and holds one of this principal's places for retries.
    Retry(String),
    /// It asked about the operation, or cancelled it.
    Observer,
    /// Its deadline has passed, and the final receipt is about to come. If not, this is its answer.
    Late(MhsError),
}

impl Waiter {
    pub fn sender(caller: Caller) -> Self {
        Self {
            call: caller.id,
            deadline: caller.arrival.deadline,
            kind: Kind::Sender(caller.arrival.sent),
        }
    }

    pub fn retry(caller: Caller, principal: String) -> Self {
        Self {
            kind: Kind::Retry(principal),
            ..Self::sender(caller)
        }
    }

    pub fn observer(call: CallId, deadline: Instant) -> Self {
        let kind = Kind::Observer;
        Self {
            call,
            deadline,
            kind,
        }
    }

    /// Ends the wait. The result must be answered.
    pub fn leave(&self, cx: &mut Context) -> CallId {
        if let Kind::Retry(principal) = &self.kind {
            cx.retry_places.give_back(principal);
        }
        self.call
    }

    /// Its answer is marked as [`replayed`].
    pub fn is_retry(&self) -> bool {
        matches!(self.kind, Kind::Retry(_))
    }

    /// Answers it without the final receipt, if the time for that has come.
    pub fn poll(&mut self, id: CommandId, device: &mut Device, cx: &mut Context) -> Option<()> {
        // A retry of long work is shown its progress at once.
        let shows_progress =
            self.is_retry() && device.open[id].class.long_running && device.open[id].is_running();
        if !shows_progress {
            cx.wait_until(self.deadline)?;
        }
        // Nothing is dispatched after its deadline, so a command that is not running now never will.
        let operation = &mut device.open[id];
        let raw = |receipt: Receipt| json::to_raw(&receipt);
        let answer = match &self.kind {
            Kind::Late(error) => Err(error.clone()),
            Kind::Retry(_) => {
                let running = operation.snapshot(cx).map(raw);
                running.map(replayed).ok_or_else(unrecorded)
            }
            Kind::Observer => match operation.snapshot(cx) {
                Some(running) => Ok(raw(running)),
                None => return self.wait_longer(not_durable(), cx),
            },
            Kind::Sender(sent) if operation.class.long_running => {
                let Some(mut running) = operation.snapshot(cx) else {
                    return self.wait_longer(unrecorded(), cx);
                };
                let deadline_ms = millis(self.deadline.saturating_duration_since(*sent));
                (running.vendor.other).insert("deadline_ms".to_owned(), deadline_ms.into());
                Ok(raw(running))
            }
            Kind::Sender(_) => {
                let Some(interim) = operation.interim(overtaken(), cx) else {
                    return self.wait_longer(unrecorded(), cx);
                };
                let ticket = device.commit(Entry::receipt(interim, Filing::Note), cx);
                cx.defer(DeferredAnswer {
                    deadline: Some(cx.after(GRACE)),
                    otherwise: Err(unrecorded()),
                    ..DeferredAnswer::new(self.call, ticket)
                });
                return Some(());
            }
        };
        let call = self.leave(cx);
        cx.answer(call, answer);
        Some(())
    }

    fn wait_longer(&mut self, otherwise: MhsError, cx: &mut Context) -> Option<()> {
        self.kind = Kind::Late(otherwise);
        self.deadline = cx.after(GRACE);
        cx.wait_until(self.deadline)
    }
}

pub fn replayed(receipt: RawJson) -> RawJson {
    match serde_json::from_str::<Object>(receipt.get()) {
        Ok(mut members) => {
            members.insert("replayed".to_owned(), true.into());
            json::to_raw(&members)
        }
        Err(_) => receipt,
    }
}

pub fn unrecorded() -> MhsError {
    let message = "the bench has no durable receipt for the command yet";
    MhsError::new(Code::OutcomeUnknown, message)
}

fn not_durable() -> MhsError {
    let message = "the operation's receipt is not durable yet";
    MhsError::new(Code::DeviceNotReady, message)
}

fn overtaken() -> MhsError {
    let message = "the command was dispatched and had not ended by the deadline; it goes on";
    MhsError::new(Code::OutcomeTimeout, message).reason("deadline_exceeded")
}
