//! A ramp that has been dispatched. Each of its steps is admitted and executed as a write is.
//!
//! The ramp holds the device and its permit from start to end, and has one receipt. Each step
//! rewrites its intent, so after a crash that receipt still says how far it got.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_envelope::contract::{Checked, Course, MAX_RAMP_MS};
use fabric_schemas::receipt::Progress;
use fabric_schemas::{Code, MhsError, Object};
use serde_json::{Value, json};

use super::admission::{Admission, Halt};
use super::execution::{Ending, Execution, report_progress, supervise};
use super::job::{Job, max_duration_ms, setting_of};
use crate::context::{Context, Step};
use crate::device::{Device, Scan};
use crate::envelope::{self, Part, Shown, Spent};
use crate::safety::trips;

/// A ramp's `max_duration_ms`. Steps come a little late, so the longest ramp needs time to spare.
pub const RAMP_LIMIT_MS: u64 = 2 * MAX_RAMP_MS;
/// For reading the device and writing the intent of one step.
const ADMIT_WITHIN: Duration = Duration::from_secs(30);
/// How often a step is tried while the slew's reading lags too far behind it, or a reading is stale.
const LAG_POLL: Duration = Duration::from_millis(250);

pub struct Ramping {
    course: Course,
    /// The step that is awaited, or under way.
    step: Arc<Checked>,
    steps_taken: u64,
    /// When the latest step was dispatched, or else the ramp.
    last_sent: Instant,
    /// The end of its `max_duration_ms`.
    limit: Instant,
    /// How many of the receipt's `steps` are from its start. Those of the latest step follow them.
    noted_at_start: usize,
    phase: Phase,
}

enum Phase {
    Waiting { until: Instant },
    Admitting(Box<Admission>),
    Executing(Box<Execution>),
}

impl Ramping {
    pub fn begin(
        job: &mut Job,
        (course, first): (Course, Arc<Checked>),
        device: &mut Device,
        cx: &mut Context,
    ) -> Self {
        // What the start has spent, which is its permit, is never given back.
        job.spent = Spent::default();
        job.part = Part::RampStep;
        let ramping = Self {
            phase: Phase::Waiting {
                until: cx.after(course.pause_before(&first)),
            },
            course,
            step: first,
            steps_taken: 0,
            last_sent: cx.now.instant,
            limit: cx.after(Duration::from_millis(RAMP_LIMIT_MS)),
            noted_at_start: device.open[job.id].receipt().vendor.fabric.steps.len(),
        };
        ramping.report(job, device, cx);
        ramping
    }

    pub fn poll(&mut self, job: &mut Job, device: &mut Device, cx: &mut Context) -> Option<Ending> {
        loop {
            supervise(job, Some(self.limit), device, cx);
            let next = match &mut self.phase {
                Phase::Waiting { .. } if device.open[job.id].interruption().is_some() => {
                    Break(Ending::Cancelled)
                }
                Phase::Waiting { until } => {
                    cx.wait_until(*until)?;
                    Continue(self.begin_step(job, device, cx))
                }
                Phase::Admitting(admission) => {
                    let verdict = match admission.step(job, device, cx)? {
                        Ok(Step::Moved) => continue,
                        Ok(Step::Finished(_)) => Ok(()),
                        Err(Halt::Refused(error) | Halt::Unrecorded(error)) => Err(error),
                    };
                    let sent = (self.steps_taken > 0).then(|| self.course.reached());
                    let scan = admission.scan();
                    match check_untripped(scan, &self.step, sent, job, device).and(verdict) {
                        Ok(()) => {
                            self.last_sent = cx.now.instant;
                            let execution = Execution::begin(job, &self.step, device, cx);
                            Continue(Phase::Executing(Box::new(execution)))
                        }
                        Err(refusal) => self.after_refusal(refusal, job, device, cx),
                    }
                }
                Phase::Executing(execution) => match execution.poll(job, &self.step, device, cx)? {
                    Ok(done @ Ending::Completed(..)) => self.after_step(done, job, device, cx),
                    Ok(Ending::Unknown(error)) => Break(after_lost_step(error, job, device, cx)),
                    Ok(other) => Break(other),
                    Err(refusal) => self.after_refusal(refusal, job, device, cx),
                },
            };
            match next {
                Continue(next) => self.phase = next,
                Break(ending) => return Some(ending),
            }
        }
    }

    fn begin_step(&self, job: &mut Job, device: &mut Device, cx: &mut Context) -> Phase {
        let receipt = device.open[job.id].receipt_mut();
        receipt.vendor.fabric.steps.truncate(self.noted_at_start);
        let (reached, unconfirmed) = (self.course.reached(), self.step.input());
        receipt.output = Some(json!({ "reached": reached, "unconfirmed": unconfirmed }));
        job.arrival.deadline = cx.after(ADMIT_WITHIN);
        let admission = Admission::of_step(job, self.step.clone(), device, cx);
        Phase::Admitting(Box::new(admission))
    }

    fn after_step(
        &mut self,
        done: Ending,
        job: &mut Job,
        device: &mut Device,
        cx: &mut Context,
    ) -> ControlFlow<Ending, Phase> {
        job.spent = Spent::default();
        (device.record).update(|ledger| ledger.end_swings(Some(job.id), cx.now.running_ms));
        self.course.advance(&self.step);
        self.steps_taken += 1;
        self.report(job, device, cx);
        if self.course.has_arrived() {
            return Break(done);
        }
        self.step = match self.course.next_step(&job.binding) {
            Ok(next) => Arc::new(next),
            Err(refusal) => return Break(Ending::Failed(refusal, None)),
        };
        let until = self.last_sent + self.course.pause_before(&self.step);
        Continue(Phase::Waiting { until })
    }

    /// The step was not sent. It waits if time will let it pass, and otherwise the ramp ends.
    fn after_refusal(
        &self,
        mut refusal: MhsError,
        job: &mut Job,
        device: &mut Device,
        cx: &mut Context,
    ) -> ControlFlow<Ending, Phase> {
        let spent = std::mem::take(&mut job.spent);
        (device.record).update(|ledger| ledger.refund(job.id, &spent));
        device.open[job.id].receipt_mut().output = Some(json!({"reached": self.course.reached()}));
        if device.open[job.id].interruption().is_some() {
            return Break(Ending::Cancelled);
        }
        let patience = if envelope::is_slew(&refusal) {
            Duration::from_millis(max_duration_ms(&job.binding))
        } else if refusal.has_reason("reading_stale") {
            ADMIT_WITHIN
        } else {
            Duration::ZERO
        };
        let late = (cx.since(self.last_sent)).saturating_sub(self.course.pause_before(&self.step));
        let may_catch_up = late < patience;
        if let Some(wait) = envelope::passes_after(&refusal).or(may_catch_up.then_some(LAG_POLL)) {
            let until = cx.after(wait);
            return Continue(Phase::Waiting { until });
        }
        let reached = self.course.describe();
        refusal.message = format!("the ramp got to {reached}; then {}", refusal.message);
        Break(Ending::Failed(refusal, None))
    }

    fn report(&self, job: &Job, device: &mut Device, cx: &mut Context) {
        let output = json!({ "reached": self.course.reached() });
        device.open[job.id].receipt_mut().output = Some(output);
        let progress = Progress {
            percent: Some(self.course.percent()),
            ticks: Some(self.steps_taken),
            message: Some(self.course.describe()),
        };
        report_progress(device, job.id, progress, cx);
    }
}

/// A device that is at work is not watched for trips, so a ramp looks before each step. It must
/// neither go on with its output off, nor undo a switch-off at the panel. `sent` is its last step.
fn check_untripped(
    scan: &Scan,
    step: &Checked,
    sent: Option<Value>,
    job: &Job,
    device: &Device,
) -> Result<(), MhsError> {
    let binding = &job.binding;
    // A ramped field may show its safe value because the ramp is passing through that.
    let has_left_ramp = |input: &String| match (&sent, scan.readings.get(&binding.resource)) {
        (Some(sent), Some(Ok(sample))) => {
            let sent = Object::from_iter([(input.clone(), sent[input.as_str()].clone())]);
            matches!(envelope::read_back(binding, &sent, sample), Shown::Other(_))
        }
        _ => false,
    };
    let showing = trips::showing_in(device, scan);
    for field in showing.safe() {
        let (resource, name) = field;
        let mut inputs = step.fields().keys();
        let ramped = inputs
            .find(|it| *resource == binding.resource && setting_of(binding, it) == name.as_str());
        let has_tripped = match ramped {
            Some(input) => has_left_ramp(input),
            None => device.ledger().output.is_switched_on(field),
        };
        if has_tripped {
            let message = trips::describe(name);
            return Err(MhsError::new(Code::DeviceFailed, message).reason("tripped"));
        }
    }
    Ok(())
}

/// A cancel often meets a step on its way, whose answer the driver then gives up. The ramp is
/// cancelled all the same, and its receipt has that step as `unconfirmed`.
fn after_lost_step(error: MhsError, job: &Job, device: &mut Device, cx: &Context) -> Ending {
    let has_driver_returned =
        error.code == Code::OutcomeUnknown && !error.has_reason("cancel_ignored");
    if device.open[job.id].interruption().is_none() || !has_driver_returned {
        return Ending::Unknown(error);
    }
    // The step may still arrive, so the bench watches that the device stays safe.
    device.activity.note_unknown(cx);
    Ending::Cancelled
}
