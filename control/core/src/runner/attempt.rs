//! One attempt at a step: its work, and then the check that the plan's outputs have held.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_access::rights::invalid_param;
use fabric_plan::Work;
use fabric_schemas::owner::Cut;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError};

use super::command::CommandRun;
use super::cuts::{ASK_EVERY, CutCheck, interruption, mention_cuts, with_error};
use super::io::{Exchange, Io};
use super::protocol::{FoundCuts, StepCommand};
use super::retries::RetryBudget;
use super::until::Until;
use crate::state::{Attempt, AttemptResult, PlanEntry, PlanSpec};

#[allow(clippy::large_enum_variant, reason = "a plan has only one")]
enum Stage {
    Command(CommandRun),
    Until(Until),
    Delay(Instant),
    /// The work has ended so, and the outputs have yet to be checked.
    Ended(AttemptResult),
}

pub(super) struct AttemptRun {
    spec: Arc<PlanSpec>,
    is_wait: bool,
    is_undo: bool,
    is_last_step: bool,
    stage: Stage,
    cuts: CutCheck,
    budget: RetryBudget,
}

impl AttemptRun {
    /// If `is_resumed`, an earlier leader may have sent the attempt's command.
    pub fn new(entry: &PlanEntry, attempt: &Attempt, is_resumed: bool, io: &mut Io) -> Self {
        let stage = first_stage(entry, attempt, is_resumed, io);
        let rejected = |error| Stage::Ended(AttemptResult::by_error(Status::Rejected, error));
        let mut cuts = CutCheck::default();
        if matches!(stage, Ok(Stage::Until(_) | Stage::Delay(_))) {
            cuts.pause(ASK_EVERY, io);
        }
        Self {
            spec: entry.spec.clone(),
            is_wait: attempt.command_id.is_none(),
            is_undo: attempt.is_undo,
            is_last_step: attempt.step + 1 == entry.spec.plan.steps.len(),
            stage: stage.unwrap_or_else(rejected),
            cuts,
            budget: RetryBudget::new(io),
        }
    }

    /// A wait ends at a cut. A command runs to its end, and then carries the cut as its error.
    /// The cuts are returned too: they count as told once the result is committed.
    pub fn poll(&mut self, io: &mut Io) -> Option<(AttemptResult, Vec<Cut>)> {
        loop {
            let result = match &mut self.stage {
                Stage::Command(command) => Some(command.poll(io)?),
                Stage::Until(until) => until.poll(io),
                Stage::Delay(until) => io
                    .wait_until(*until)
                    .map(|()| AttemptResult::completed(None)),
                Stage::Ended(result) => {
                    let result = result.clone();
                    return self.check_outputs(result, io);
                }
            };
            if let Some(result) = result {
                self.stage = Stage::Ended(result);
                // An answer that is on its way may be from before the step's end.
                self.cuts = CutCheck::default();
                continue;
            }
            let FoundCuts { cuts, .. } = self.cuts.poll(&self.spec, io)?;
            if let Some(error) = interruption(&cuts) {
                return Some((with_error(None, error), cuts));
            }
            self.cuts.pause(ASK_EVERY, io);
        }
    }

    fn check_outputs(
        &mut self,
        result: AttemptResult,
        io: &mut Io,
    ) -> Option<(AttemptResult, Vec<Cut>)> {
        if self.is_undo {
            return Some((result, Vec::new()));
        }
        let (error, cuts) = loop {
            let FoundCuts { cuts, unreachable } = self.cuts.poll(&self.spec, io)?;
            if result.status != Status::Completed {
                return Some((mention_cuts(result, &cuts), cuts));
            }
            if let Some(error) = interruption(&cuts) {
                break (error, cuts);
            }
            // If a bench cannot be asked, a later step asks it again. The last step must insist.
            let Some(mut error) = unreachable.filter(|_| self.is_last_step) else {
                return Some((result, cuts));
            };
            let Some(pause) = self.budget.next_pause() else {
                let cause = &error.message;
                error.message = format!("it is not known whether its outputs held: {cause}");
                break (error, cuts);
            };
            self.cuts.pause(pause, io);
        };
        let command = (!self.is_wait).then_some(result);
        Some((with_error(command, error), cuts))
    }
}

/// An error means that the step cannot begin.
fn first_stage(
    entry: &PlanEntry,
    attempt: &Attempt,
    is_resumed: bool,
    io: &mut Io,
) -> Result<Stage, MhsError> {
    let PlanEntry { spec, progress } = entry;
    if progress.needs_consent(&spec.plan) {
        let message = "it was not sent, because its step may have acted only in part";
        let remedy =
            "Look at the device. Then `retry` sends this undo, and `continue` passes over it.";
        let error = MhsError::new(Code::OutcomeAborted, message).reason("step_incomplete");
        return Err(error.remedy(remedy));
    }
    // A wait counts from the beginning of its step, whoever led then.
    let cx = io.cx;
    let waited = cx.leader_time.since(attempt.started_at);
    let end_of = |wait_ms| cx.now + Duration::from_millis(wait_ms).saturating_sub(waited);
    let step = &spec.plan.steps[attempt.step];
    Ok(match &step.work {
        Work::DelayMs(delay_ms) => Stage::Delay(end_of(*delay_ms)),
        Work::Until {
            device_id,
            resource,
            condition,
        } => Stage::Until(Until {
            spec: spec.clone(),
            device: device_id.clone(),
            resource: resource
                .clone()
                .ok_or_else(|| invalid_param("resource", "the step names none"))?,
            condition: condition.clone(),
            deadline: end_of(condition.timeout_ms),
            exchange: Exchange::default(),
        }),
        Work::Command { device_id, .. } => {
            let Some((action, command_id)) = step.action(attempt.is_undo).zip(attempt.command_id)
            else {
                return Ok(Stage::Ended(AttemptResult::never_ran()));
            };
            let output = |step| progress.completed(step)?.output.as_ref();
            let command = StepCommand {
                device_id: device_id.clone(),
                command_id,
                capability_id: action.capability_id.clone(),
                resource: action.resource.clone(),
                input: spec.plan.input_of(attempt.step, attempt.is_undo, output)?,
            };
            Stage::Command(CommandRun::new(spec.clone(), command, is_resumed, io))
        }
    })
}
