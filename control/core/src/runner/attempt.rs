//! One attempt at a step: its work, and then the check that the plan's outputs have held.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_plan::{Scope, Work};
use fabric_schemas::owner::Cut;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::step::StepMark;
use fabric_schemas::{Code, MhsError};

use super::announcements;
use super::command::CommandRun;
use super::cuts::{ASK_EVERY, CutCheck, interruption, mention_cuts, with_error};
use super::io::Io;
use super::protocol::{FoundCuts, StepCommand};
use super::readings::{Read, Reader, Until, Watch};
use super::retries::{RetryBudget, called_off};
use crate::state::{Attempt, AttemptResult, PlanEntry};

#[allow(clippy::large_enum_variant, reason = "a branch has only one")]
enum Stage {
    Command(CommandRun),
    Read(Read),
    Until(Until, Arc<StepMark>),
    Delay(Instant),
    /// With the time by which the person must have confirmed it.
    Person(Option<Instant>),
    /// The work has ended so, and the outputs have yet to be checked.
    Ended(AttemptResult),
}

/// What the leader commits when an attempt is over.
pub(super) struct AttemptEnd {
    pub result: AttemptResult,
    /// They count as told once the result is committed.
    pub cuts: Vec<Cut>,
    /// For a step of which no bench writes one.
    pub receipt: Option<Box<Receipt>>,
}

impl From<AttemptResult> for AttemptEnd {
    fn from(result: AttemptResult) -> Self {
        Self {
            result,
            cuts: Vec::new(),
            receipt: None,
        }
    }
}

pub(super) struct AttemptRun {
    stage: Stage,
    cuts: CutCheck,
    budget: RetryBudget,
    receipt: Option<Box<Receipt>>,
}

impl AttemptRun {
    /// If `is_resumed`, an earlier leader may have sent the attempt's command.
    pub fn new(entry: &PlanEntry, attempt: &Attempt, is_resumed: bool, io: &mut Io) -> Self {
        let PlanEntry { spec, progress } = entry;
        let stage = progress.in_scope(&spec.plan, &attempt.at, attempt.is_undo, |scope| {
            first_stage(entry, attempt, scope, is_resumed, io)
        });
        let rejected = |error| Stage::Ended(AttemptResult::by_error(Status::Rejected, error));
        let stage = stage.unwrap_or_else(rejected);
        let mut cuts = CutCheck::default();
        if !matches!(stage, Stage::Ended(_)) {
            cuts.pause(ASK_EVERY, io);
        }
        Self {
            stage,
            cuts,
            budget: RetryBudget::new(io),
            receipt: None,
        }
    }

    /// A wait ends at a cut. A command runs to its end, and then carries the cut as its error.
    pub fn poll(
        &mut self,
        entry: &PlanEntry,
        attempt: &Attempt,
        io: &mut Io,
    ) -> Option<AttemptEnd> {
        loop {
            let result = match &mut self.stage {
                Stage::Ended(result) => {
                    let result = result.clone();
                    let (result, cuts) = self.check_outputs(entry, attempt, result, io)?;
                    let receipt = self.receipt.take();
                    return Some(AttemptEnd {
                        result,
                        cuts,
                        receipt,
                    });
                }
                Stage::Command(command) => {
                    if attempt.is_called_off {
                        command.call_off(io);
                    }
                    Some(command.poll(io)?)
                }
                _ if attempt.is_called_off => {
                    Some(AttemptResult::by_error(Status::Cancelled, called_off()))
                }
                Stage::Read(read) => read.poll(io),
                Stage::Until(until, mark) => until.poll(io).map(|(result, reading)| {
                    let (spec, reader) = (&entry.spec, &until.watch.reader);
                    let reached =
                        reading.map(|it| announcements::reached(spec, reader, &it, mark, io));
                    self.receipt = reached.map(Box::new);
                    result
                }),
                Stage::Delay(until) => io
                    .wait_until(*until)
                    .map(|()| AttemptResult::completed(None)),
                Stage::Person(deadline) => match &attempt.output {
                    Some(entered) => Some(AttemptResult::completed(entered.as_object().cloned())),
                    None => deadline
                        .and_then(|at| io.wait_until(at))
                        .map(|()| unconfirmed()),
                },
            };
            if let Some(result) = result {
                self.stage = Stage::Ended(result);
                // An answer that is on its way may be from before the step's end.
                self.cuts = CutCheck::default();
                continue;
            }
            let FoundCuts { cuts, .. } = self.cuts.poll(&entry.spec, io)?;
            if let Some(error) = interruption(&cuts) {
                let ended = with_error(None, error).into();
                return Some(AttemptEnd { cuts, ..ended });
            }
            self.cuts.pause(ASK_EVERY, io);
        }
    }

    fn check_outputs(
        &mut self,
        entry: &PlanEntry,
        attempt: &Attempt,
        result: AttemptResult,
        io: &mut Io,
    ) -> Option<(AttemptResult, Vec<Cut>)> {
        if attempt.is_undo {
            return Some((result, Vec::new()));
        }
        let (error, cuts) = loop {
            let FoundCuts { cuts, unreachable } = self.cuts.poll(&entry.spec, io)?;
            if result.status != Status::Completed {
                return Some((mention_cuts(result, &cuts), cuts));
            }
            if let Some(error) = interruption(&cuts) {
                break (error, cuts);
            }
            // If a bench cannot be asked, a later step asks it again. The last step must insist.
            let Some(mut error) = unreachable.filter(|_| may_be_last(entry, attempt, &result))
            else {
                return Some((result, cuts));
            };
            let Some(pause) = self.budget.next_pause() else {
                let cause = &error.message;
                error.message = format!("it is not known whether its outputs held: {cause}");
                break (error, cuts);
            };
            self.cuts.pause(pause, io);
        };
        // If an operator lets the plan go on, it must go where its condition said.
        let is_test = !entry.spec.plan.steps[attempt.at.step].is_counted();
        let finding = result.output.clone().filter(|_| is_test);
        let mut ended = with_error(attempt.command_id.map(|_| result), error);
        ended.output = ended.output.or(finding);
        Some((ended, cuts))
    }
}

/// Whether no step would follow it, if the other branches ended first.
fn may_be_last(entry: &PlanEntry, attempt: &Attempt, result: &AttemptResult) -> bool {
    let mut following = Vec::new();
    (entry.spec.plan).advance(&mut following, &attempt.at, result.holds());
    following.is_empty()
}

fn unconfirmed() -> AttemptResult {
    let error = MhsError::new(Code::PreconditionUnmet, "nobody confirmed it in time");
    AttemptResult::by_error(Status::Failed, error.reason("person_timed_out"))
}

/// An error means that the step cannot begin.
fn first_stage(
    entry: &PlanEntry,
    attempt: &Attempt,
    scope: &Scope,
    is_resumed: bool,
    io: &mut Io,
) -> Result<Stage, MhsError> {
    let PlanEntry { spec, progress } = entry;
    if progress.needs_consent(&spec.plan, attempt) {
        let message = "it was not sent, because its step may have acted only in part";
        let remedy = "Look at the device. Then `retry` sends this undo, and `skip` passes over it.";
        let error = MhsError::new(Code::OutcomeAborted, message).reason("step_incomplete");
        return Err(error.remedy(remedy));
    }
    // A wait counts from the beginning of its step, whoever led then.
    let cx = io.cx;
    let waited = cx.leader_time.since(attempt.started_at);
    let end_of = |wait_ms| cx.now + Duration::from_millis(wait_ms).saturating_sub(waited);
    let mark = || Arc::new(scope.mark(spec.id, attempt.number, attempt.is_undo));
    let step = &spec.plan.steps[attempt.at.step];
    Ok(match &step.work {
        Work::DelayMs(delay) => Stage::Delay(end_of(scope.delay_ms(delay)?)),
        Work::Read {
            device_id,
            resource,
        } => Stage::Read(Read {
            reader: Reader::new(spec, device_id, resource.as_ref())?,
            mark: mark(),
            budget: RetryBudget::new(io),
        }),
        Work::Until {
            device_id,
            resource,
            condition,
        } => {
            let reader = Reader::new(spec, device_id, resource.as_ref())?;
            let watch = Watch::new(reader, scope.condition(condition)?, io);
            Stage::Until(Until::new(watch, end_of(condition.timeout_ms)), mark())
        }
        Work::Person {
            message,
            timeout_ms,
            ..
        } => {
            scope.text(message)?;
            Stage::Person(timeout_ms.map(end_of))
        }
        Work::Command { device_id, .. } => {
            let Some((action, command_id)) = step.action(attempt.is_undo).zip(attempt.command_id)
            else {
                return Ok(Stage::Ended(AttemptResult::never_ran()));
            };
            let command = StepCommand {
                device_id: device_id.clone(),
                command_id,
                capability_id: action.capability_id.clone(),
                resource: action.resource.clone(),
                input: scope.input(action)?,
                ramp: action.ramp,
                mark: mark(),
            };
            Stage::Command(CommandRun::new(spec.clone(), command, is_resumed, io))
        }
        Work::If { condition, .. } => Stage::Ended(AttemptResult::tested(scope.holds(condition)?)),
        Work::Next {
            start,
            until: Some(until),
        } => {
            let (holds, passes) = (scope.holds(until)?, spec.plan.passes_of(*start));
            if !holds && attempt.at.passes.last() == Some(&passes) {
                let message = format!("after {passes} passes, {until} is still false");
                return Err(
                    MhsError::new(Code::PreconditionUnmet, message).reason("repeat_exhausted")
                );
            }
            Stage::Ended(AttemptResult::tested(holds))
        }
        // `finally` opens with the check of the outputs alone. A bench would refuse the first of
        // its commands otherwise, to tell of a cut.
        _ => Stage::Ended(AttemptResult::completed(None)),
    })
}
