//! A dispatched command: the driver's work, under the eye of everything that may end it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use fabric_drivers::{DriverError, Execution, Output};
use fabric_envelope::contract::Checked;
use fabric_fault_points::{CrashPoint, reach};
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::owner::{Cause, End};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::{Progress, StepKind, Verification};
use fabric_schemas::{Code, MhsError, json};
use tokio::time::{sleep, timeout};

use super::readback::is_verifiable;
use super::{Job, max_duration_ms};
use crate::device::{Device, contained};
use crate::envelope::Shown;
use crate::operation::{Interruption, Operation};

/// A driver that has not returned this long after its cancellation is abandoned.
const WIND_DOWN: Duration = Duration::from_secs(5);
const MAX_PROGRESS_CHARS: usize = 200;

/// How a command that reached its instrument ended.
pub enum Ending {
    Completed(Output, Option<Verification>),
    Failed(MhsError, Option<Verification>),
    Cancelled,
    Unknown(MhsError),
}

impl Job {
    /// An error means that nothing was actuated after all.
    pub(super) async fn execute(&self, command: &Checked) -> Result<Ending, MhsError> {
        let (device, operation) = (self.device.clone(), self.operation.clone());
        let execution = Execution::new(operation.cancel.clone(), move |progress| {
            report(&device, &operation, progress);
        });
        let mut work = pin!(contained(self.device.driver.execute(command, &execution)));
        let limit = Duration::from_millis(max_duration_ms(&self.binding));
        let answer = match self.supervised(&mut work, limit).await {
            Some(answer) if !self.operation.cancel.is_cancelled() => answer,
            // What the driver reports now may be the stop's doing, so it is never a success.
            Some(answer) => answer.and(Err(DriverError::Cancelled)),
            None => match timeout(WIND_DOWN, work).await {
                Ok(answer) => answer.and(Err(DriverError::Cancelled)),
                Err(_) => return Ok(Ending::Unknown(self.abandoned())),
            },
        };
        reach(CrashPoint::AfterActuation);
        self.operation.step(StepKind::Answered);
        match answer {
            Ok(output) => Ok(self.verify(command, output).await),
            Err(DriverError::Unreachable(why)) => Err(MhsError::new(Code::DeviceOffline, why)),
            Err(DriverError::Busy(why)) => Err(MhsError::new(Code::DeviceBusy, why)),
            Err(DriverError::Invalid(why)) => Err(MhsError::new(Code::InputInvalid, why)),
            Err(DriverError::Failed(code, why)) => {
                Ok(Ending::Failed(MhsError::new(code, why), None))
            }
            Err(DriverError::Unknown(why)) => {
                Ok(Ending::Unknown(MhsError::new(Code::OutcomeUnknown, why)))
            }
            Err(DriverError::Cancelled) => Ok(Ending::Cancelled),
        }
    }

    async fn verify(&self, command: &Checked, output: Output) -> Ending {
        let (binding, sent) = (&self.binding, command.fields());
        if binding.purpose == Purpose::Read {
            return Ending::Completed(output, None);
        }
        if !sent
            .keys()
            .any(|field| binding.guards.readback.contains_key(field))
        {
            return Ending::Completed(output, Some(Verification::Unverifiable));
        }
        let readback = self.device.await_readback(binding, sent);
        let shown = self.supervised(readback, Duration::MAX).await;
        let Some(shown) = shown.filter(|_| !self.operation.cancel.is_cancelled()) else {
            return Ending::Cancelled;
        };
        self.operation.step(StepKind::ReadBack);
        match shown {
            Ok(Shown::Other(mismatch)) => Ending::Failed(mismatch, Some(Verification::Mismatch)),
            Ok(_) if is_verifiable(binding, sent) => {
                Ending::Completed(output, Some(Verification::Verified))
            }
            Ok(_) => Ending::Completed(output, Some(Verification::Unverifiable)),
            Err(unread) => {
                let message = format!("the command was sent, but {}", unread.message);
                let error = MhsError::new(Code::OutcomeUnknown, message);
                Ending::Unknown(error.reason("readback_unavailable"))
            }
        }
    }

    /// None if the command was interrupted while `work` is unfinished. Its device is then on its
    /// way to safety. An interruption can also come just as `work` ends.
    async fn supervised<T>(&self, work: impl Future<Output = T>, limit: Duration) -> Option<T> {
        let device = &self.device;
        let yields = !self.operation.nature.urgent;
        let told = |end, in_order: &str| match end {
            End::InOrder => Cause::new(in_order).by(&self.operation.principal.id),
            End::Abandoned(cause) => cause,
        };
        let cause = tokio::select! {
            biased;
            () = self.operation.cancel.cancelled() => return None,
            done = work => return Some(done),
            () = sleep(limit) => Cause::new("max_duration_ms exceeded"),
            end = self.session_ends(), if yields => told(end, "its session was closed"),
            end = self.lease_ends() => told(end, "its lease was released"),
            () = device.bench.shutdown.cancelled(), if self.binding.long_running => {
                Cause::new("the bench is shutting down")
            }
        };
        device.cancel(&self.operation, &device.because(cause));
        None
    }

    /// CORE-085, unless the link-loss policy lets the work go on.
    async fn session_ends(&self) -> End {
        let end = self.session.ended().await;
        if self.device.outlives(&self.session) {
            std::future::pending::<()>().await;
        }
        end
    }

    /// P7: nothing goes on for a lease's former holder.
    async fn lease_ends(&self) -> End {
        match &self.tenant {
            Some(tenant) => self.device.lease_ends(&tenant.lease).await,
            None => std::future::pending().await,
        }
    }

    fn abandoned(&self) -> MhsError {
        let reason = self.operation.interruption().map(|why| why.reason);
        let reason = reason.unwrap_or_default();
        let message = format!("the driver did not end the command when asked to ({reason})");
        match reason.starts_with("max_duration_ms") {
            true => MhsError::new(Code::OutcomeTimeout, message).reason("max_duration_exceeded"),
            false => MhsError::new(Code::OutcomeUnknown, message).reason("cancel_ignored"),
        }
    }
}

impl Device {
    /// Ends one command early. If it may have acted, the whole device goes to its safe state.
    pub fn cancel(self: &Arc<Self>, operation: &Operation, why: &Interruption) {
        self.update(|live| {
            let is_first = operation.interruption().is_none();
            operation.interrupt(why);
            let took = is_first && operation.interruption().is_some();
            if took && operation.nature.effectful && operation.is_acting() {
                let loss = self.interrupt(live, why).loss;
                operation.amend(|receipt| loss.enter_if_cut(receipt));
            }
        });
    }
}

fn report(device: &Device, operation: &Operation, mut progress: Progress) {
    progress.percent = (progress.percent.filter(|p| p.is_finite())).map(|p| p.clamp(0.0, 100.0));
    progress.ticks = progress.ticks.map(|t| t.min(json::MAX_SAFE_INTEGER));
    progress.message = (progress.message).map(|text| json::abridge(&text, MAX_PROGRESS_CHARS));
    if device.bench.events.wanted(device.id(), &[Stream::Progress]) {
        let receipt = operation.receipt();
        let mut payload = json::to_value(&progress);
        payload["command_id"] = json::to_value(&receipt.command_id);
        payload["operation_id"] = json::to_value(&receipt.operation_id);
        let event = Event {
            resource_id: receipt.resource_ids.first().cloned(),
            capability_id: Some(receipt.capability_id),
            ..device.event(Stream::Progress, payload)
        };
        device.bench.events.publish(event, None);
    }
    operation.report(progress);
}
