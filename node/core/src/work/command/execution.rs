//! A dispatched command: the driver's work and the readback, and everything that may end them early.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_envelope::contract::Checked;
use fabric_envelope::instrument::{DriverError, Sample};
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::owner::{Cause, End};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::{Progress, StepKind, Verification};
use fabric_schemas::{Code, CommandId, MhsError, json};

use super::job::{Job, max_duration_ms};
use crate::context::Context;
use crate::device::{Device, Interruption, Trigger};
use crate::envelope::Shown;
use crate::event::{DriverReply, HashedOutput};
use crate::journal::RequestId;
use crate::safety::{owner, safe_state};
use crate::work::readback::{Readback, is_verifiable};

const MAX_PROGRESS_CHARS: usize = 200;

/// How a command that reached its instrument ended.
pub enum Ending {
    Completed(HashedOutput, Option<Verification>),
    Failed(MhsError, Option<Verification>),
    Cancelled,
    Unknown(MhsError),
}

#[expect(
    clippy::large_enum_variant,
    reason = "a command has one, and a box would cost each readback an allocation"
)]
pub enum Execution {
    Driving {
        request: RequestId,
        began: Instant,
        /// The end of its `max_duration_ms`.
        limit: Instant,
    },
    ReadingBack(Readback, Option<HashedOutput>),
}

impl Execution {
    pub fn begin(job: &Job, checked: &Arc<Checked>, device: &mut Device, cx: &mut Context) -> Self {
        let request = device.instrument.execute(&job.binding, checked, cx);
        device.open[job.id].execution = Some(request);
        let limit = cx.after(Duration::from_millis(max_duration_ms(&job.binding)));
        Self::Driving {
            request,
            began: cx.now.instant,
            limit,
        }
    }

    /// An error means that nothing was actuated after all.
    pub fn poll(
        &mut self,
        job: &mut Job,
        checked: &Checked,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Result<Ending, MhsError>> {
        let sent = checked.fields();
        match self {
            Self::Driving {
                request,
                began,
                limit,
            } => {
                let Some(reply) = cx.driver_reply(*request) else {
                    supervise(job, Some(*limit), device, cx);
                    return None;
                };
                let mut output = match judge_reply(job, reply, device, cx) {
                    Ok(Ending::Completed(output, _)) if job.binding.purpose != Purpose::Read => {
                        output
                    }
                    other => return Some(other),
                };
                let answered = *job.answered.insert(cx.stamp());
                let shown = output.shown.take().map(Sample::from).filter(|shown| {
                    let (resource, read) = (&job.binding.resource, (answered, true));
                    (device.instrument.take_in(resource, shown, read, cx)).is_ok()
                });
                let declared = &job.binding.guards.readback;
                if !sent.keys().any(|field| declared.contains_key(field)) {
                    let verification = Some(Verification::Unverifiable);
                    return Some(Ok(Ending::Completed(output, verification)));
                }
                let readback = Readback::begin(job.binding.clone(), sent, *began, None, cx);
                *self = Self::ReadingBack(readback.beginning_with(shown), Some(output));
                self.poll(job, checked, device, cx)
            }
            Self::ReadingBack(..) if device.open[job.id].interruption().is_some() => {
                Some(Ok(Ending::Cancelled))
            }
            Self::ReadingBack(readback, output) => {
                let Some(shown) = readback.poll(sent, &mut device.instrument, cx) else {
                    return supervise(job, None, device, cx).then_some(Ok(Ending::Cancelled));
                };
                device.open[job.id].note_step(StepKind::ReadBack, cx);
                let verification = match is_verifiable(&job.binding, sent) {
                    true => Verification::Verified,
                    false => Verification::Unverifiable,
                };
                Some(Ok(match shown {
                    Ok(Shown::Other(error)) => Ending::Failed(error, Some(Verification::Mismatch)),
                    Ok(_) => Ending::Completed(output.take()?, Some(verification)),
                    Err(unread) => {
                        let message = format!("the command was sent, but {}", unread.message);
                        let error = MhsError::new(Code::OutcomeUnknown, message);
                        Ending::Unknown(error.reason("readback_unavailable"))
                    }
                }))
            }
        }
    }
}

fn judge_reply(
    job: &Job,
    reply: DriverReply,
    device: &mut Device,
    cx: &Context,
) -> Result<Ending, MhsError> {
    let operation = &mut device.open[job.id];
    operation.execution = None;
    let DriverReply::Executed(answer) = reply else {
        return Ok(Ending::Unknown(given_up(operation.interruption())));
    };
    operation.note_step(StepKind::Answered, cx);
    match answer {
        // What the driver reports now may be the stop's doing, so it is never a success.
        Ok(_) if operation.interruption().is_some() => Ok(Ending::Cancelled),
        Ok(output) => Ok(Ending::Completed(output, None)),
        Err(DriverError::Unreachable(why)) => Err(MhsError::new(Code::DeviceOffline, why)),
        Err(DriverError::Busy(why)) => Err(MhsError::new(Code::DeviceBusy, why)),
        Err(DriverError::Invalid(why)) => Err(MhsError::new(Code::InputInvalid, why)),
        Err(DriverError::Failed(code, why)) => Ok(Ending::Failed(MhsError::new(code, why), None)),
        Err(DriverError::Unknown(why)) => {
            Ok(Ending::Unknown(MhsError::new(Code::OutcomeUnknown, why)))
        }
        Err(DriverError::Cancelled) => Ok(Ending::Cancelled),
    }
}

fn given_up(why: Option<&Interruption>) -> MhsError {
    let reason = why.map_or("", |why| &why.reason);
    let message = format!("the driver did not end the command when asked to ({reason})");
    match why.is_some_and(|why| why.trigger == Trigger::MaxDuration) {
        true => MhsError::new(Code::OutcomeTimeout, message).reason("max_duration_exceeded"),
        false => MhsError::new(Code::OutcomeUnknown, message).reason("cancel_ignored"),
    }
}

/// Cancels the command if its time, its session, its lease or its bench has ended. True if it did.
pub fn supervise(
    job: &mut Job,
    limit: Option<Instant>,
    device: &mut Device,
    cx: &mut Context,
) -> bool {
    if device.open[job.id].interruption().is_some() {
        return false;
    }
    let why = if limit.is_some_and(|limit| cx.is_due(limit)) {
        Interruption::unasked("max_duration_ms exceeded", cx).triggered_by(Trigger::MaxDuration)
    } else if let Some(cause) = lost_support(job, device, cx) {
        Interruption::because(cause, cx)
    } else {
        return false;
    };
    safe_state::cancel(device, job.id, &why, cx);
    true
}

fn lost_support(job: &mut Job, device: &Device, cx: &mut Context) -> Option<Cause> {
    let by = &job.command.by;
    job.outlives_session |= owner::outlives(device, &by.session_id, cx);
    let cause = |end, in_order: &str| match end {
        End::InOrder => Cause::new(in_order).by(&by.principal.id),
        End::Abandoned(cause) => cause,
    };
    // CORE-085, unless the link-loss policy lets the work go on.
    if !job.class.urgent
        && !job.outlives_session
        && let Some(end) = owner::session_end(&by.session_id, cx)
    {
        return Some(cause(end, "its session was closed"));
    }
    // P7: nothing goes on for a lease's former holder.
    if let Some(holder) = &job.lease_holder
        && let Some(end) = owner::lease_end(device, &holder.lease, cx)
    {
        return Some(cause(end, "its lease was released"));
    }
    let is_cut_short = cx.is_shutting_down && job.class.long_running;
    is_cut_short.then(|| Cause::new("the bench is shutting down"))
}

/// Takes what a driver reports of the command that it is executing.
pub fn note_progress(
    device: &mut Device,
    request: RequestId,
    progress: Progress,
    cx: &mut Context,
) {
    let executing = (device.open.iter()).find(|it| it.execution == Some(request) && !it.is_ramp());
    if let Some(id) = executing.map(|it| it.receipt().command_id) {
        report_progress(device, id, progress, cx);
    }
}

pub fn report_progress(
    device: &mut Device,
    id: CommandId,
    mut progress: Progress,
    cx: &mut Context,
) {
    let installed = device.installed().clone();
    let operation = &mut device.open[id];
    progress.percent = (progress.percent.filter(|p| p.is_finite())).map(|p| p.clamp(0.0, 100.0));
    progress.ticks = progress.ticks.map(|t| t.min(json::MAX_SAFE_INTEGER));
    progress.message = (progress.message).map(|text| json::abridge(&text, MAX_PROGRESS_CHARS));
    let receipt = operation.receipt_mut();
    if cx.subscriptions.wants(installed.id(), Stream::Progress) {
        let mut payload = json::to_value(&progress);
        payload["command_id"] = json::to_value(&receipt.command_id);
        payload["operation_id"] = json::to_value(&receipt.operation_id);
        cx.publish(Event {
            resource_id: receipt.resource_ids.first().cloned(),
            capability_id: Some(receipt.capability_id.clone()),
            ..installed.event(Stream::Progress, payload, cx.now.wall)
        });
    }
    receipt.progress = Some(progress);
}
