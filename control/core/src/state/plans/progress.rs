//! How far one plan has come, and what follows from each step's end.
//!
//! A change gives the new progress, or None if it finds nothing to do.

use std::collections::BTreeSet;

use fabric_plan::{OnFailure, Plan, PlanId, Position, Work};
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, CommandId, Digest, MhsError, ReceiptId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Attempt, step_list};
use crate::state::Signoff;
use crate::state::limits::MAX_DECISIONS;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PlanProgress {
    /// The raft term of the latest leader that has advanced the plan.
    pub term: u64,
    pub consent: Consent,
    pub started_at: Option<Timestamp>,
    /// The attempts that it remembers, oldest first.
    pub attempts: Vec<Attempt>,
    /// How many attempts have begun, which is the number of the next.
    pub begun: usize,
    pub steps_done: usize,
    pub phase: Phase,
    /// The present or next step of each live branch.
    pub cursors: Vec<Position>,
    /// The steps whose undo has completed, or was passed over.
    pub undone: BTreeSet<Position>,
    pub paused: Option<Pause>,
    /// What an operator must decide, first things first. No step begins meanwhile.
    pub questions: Vec<Question>,
    pub decisions: u32,
    /// The first step that went wrong and was not put right.
    pub failure: Option<MhsError>,
    pub failed_receipt: Option<Value>,
    /// Why the plan has turned to `finally` early. It becomes the verdict.
    pub ending: Option<Verdict>,
    /// The step that was running, or next, when the plan first left its course.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_at: Option<Position>,
    /// Once it has one, no step begins.
    pub verdict: Option<Verdict>,
    pub ended_at: Option<Timestamp>,
}

/// How far the plan's own approval has come, if it needs one.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Consent {
    #[default]
    NotAsked,
    Asked,
    Given(Vec<Signoff>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Steps,
    Compensating,
    Finally,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    /// The number of the attempt that it is about.
    pub attempt: usize,
    pub kind: QuestionKind,
}

/// How an attempt ended. `Rejected` means that nothing acted, with a receipt or without. `Completed`
/// with an `error` is a command that did its part while another of the plan's outputs was cut.
#[derive(Clone, Serialize, Deserialize)]
pub struct AttemptResult {
    pub status: Status,
    pub receipt_id: Option<ReceiptId>,
    pub output: Option<Value>,
    pub error: Option<MhsError>,
    /// Of a command that did not complete.
    pub receipt: Option<Value>,
    /// It was unknown until the bench or an operator resolved it.
    pub was_unknown: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pause {
    #[serde(flatten)]
    pub tag: OperatorNote,
    pub by_operator: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QuestionKind {
    Failed,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Choice {
    Continue,
    Retry,
    Compensate,
    Halt,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Decision {
    pub question: u32,
    #[serde(rename = "ruling")]
    pub choice: Choice,
    /// What the bench now says of an outcome that was unknown.
    #[serde(rename = "settled")]
    pub resolved: Option<AttemptResult>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Completed,
    Failed(MhsError),
    Cancelled(OperatorNote),
}

fn refuse(reason: &str, message: impl Into<String>) -> MhsError {
    MhsError::new(Code::InvalidParams, message)
        .reason(reason)
        .remedy("`labfabric plan show` has the plan's present state.")
}

impl PlanProgress {
    /// The number that an answer to the present question must name.
    pub fn question_number(&self) -> u32 {
        self.decisions + 1
    }

    /// The question that is open now, with the attempt that it is about.
    pub fn question(&self) -> Option<(QuestionKind, &Attempt)> {
        let question = self.questions.first()?;
        Some((question.kind, self.attempt(question.attempt)?))
    }

    /// The step whose turn it is, if one may begin now.
    pub fn due(&self, plan: &Plan) -> Option<&Position> {
        let is_held = self.paused.is_some() || !self.questions.is_empty() || self.verdict.is_some();
        if is_held || self.running().any(|it| it.is_called_off || it.is_undo) {
            return None;
        }
        match self.phase {
            Phase::Compensating => self.undos_to_send(plan).next(),
            _ => (self.cursors.iter()).find(|at| self.running().all(|it| it.at != **at)),
        }
    }

    pub(super) fn with(&self, change: impl FnOnce(&mut Self)) -> Option<Self> {
        let mut progress = self.clone();
        change(&mut progress);
        Some(progress)
    }

    pub(super) fn begin_attempt(
        &self,
        id: PlanId,
        plan: &Plan,
        number: usize,
        now: Timestamp,
    ) -> Option<Self> {
        let at = self.due(plan).filter(|_| number == self.begun)?;
        let is_undo = self.phase == Phase::Compensating;
        // A retry of a rejected command keeps its id. If an earlier copy is still on its way, only
        // one of the two can then act.
        let earlier = self.attempts_at(at, is_undo);
        let spent = earlier.filter(|it| it.status != Status::Rejected).count();
        let command_id = CommandId::from_u128(match at.passes.is_empty() {
            true => derive_id(id, (at.step, is_undo, spent)),
            false => derive_id(id, (at.step, is_undo, spent, &at.passes)),
        });
        self.with(|progress| {
            progress.attempts.push(Attempt {
                number,
                at: at.clone(),
                is_undo,
                command_id: plan.steps[at.step].action(is_undo).map(|_| command_id),
                status: Status::Running,
                receipt_id: None,
                output: None,
                error: None,
                started_at: now,
                ended_at: None,
                is_called_off: false,
                is_announced: false,
            });
            progress.begun += 1;
            progress.forget_old_attempts(plan);
        })
    }

    pub(super) fn end_attempt(
        &self,
        plan: &Plan,
        number: usize,
        result: AttemptResult,
        now: Timestamp,
    ) -> Option<Self> {
        let attempt = self.attempt(number).filter(|it| it.is_running())?;
        let is_unknown = result.status == Status::Unknown || result.was_unknown;
        let is_stopped = (result.error.as_ref()).is_some_and(|it| it.code == Code::EstopEngaged);
        let status = match result.status {
            Status::Completed if result.error.is_some() => Status::Failed,
            status => status,
        };
        let opens_finally = plan.steps[attempt.at.step].work == Work::Finally;
        let mut progress = self.clone();
        let ended = progress.record_result(plan, number, result, now)?;
        match (status, plan.on_failure, self.phase) {
            _ if self.verdict.is_some() => {}
            _ if is_stopped => progress.set_verdict(Verdict::Failed(cause(plan, &ended))),
            // No undo goes out while nobody knows what the step did. But `finally` is not held up.
            (.., Phase::Finally) if ended.is_called_off => {}
            _ if is_unknown => progress.ask(number, QuestionKind::Unknown),
            _ if ended.is_called_off => progress.end_if_no_step_is_left(plan),
            (Status::Completed, ..) => progress.move_on(plan, &ended),
            // It has only learnt of a cut, and `finally` runs all the same.
            _ if opens_finally => progress.move_on(plan, &ended),
            (_, OnFailure::Halt, Phase::Steps)
            | (_, OnFailure::Halt | OnFailure::Compensate, Phase::Finally) => {
                progress.fail(plan, cause(plan, &ended));
            }
            // A step that was cancelled at its bench is not undone without asking: whoever
            // cancelled it may not want anything else to move.
            (Status::Failed | Status::Rejected, OnFailure::Compensate, Phase::Steps) => {
                progress.compensate(plan, &ended);
            }
            _ => progress.ask(number, QuestionKind::Failed),
        }
        Some(progress)
    }

    fn ask(&mut self, attempt: usize, kind: QuestionKind) {
        self.questions.push(Question { attempt, kind });
    }

    /// The attempt that `question` is about, if that is the open question and `choice` can answer it.
    pub fn check_choice(&self, question: u32, choice: Choice) -> Result<&Attempt, MhsError> {
        let open = self
            .question()
            .filter(|_| question == self.question_number());
        let closed = || refuse("not_asked", format!("question {question} is not open"));
        let (_, attempt) = open.ok_or_else(closed)?;
        if self.decisions >= MAX_DECISIONS && choice != Choice::Halt {
            let message = format!("after {MAX_DECISIONS} decisions a plan can only halt");
            return Err(refuse("decision_limit", message));
        }
        if choice == Choice::Retry
            && !attempt.is_undo
            && self.phase == Phase::Steps
            && let Some(cut) = attempt.cut()
        {
            let message = format!(
                "the step would run without an output that the plan had switched on ({}); \
                 halt and run the plan again, or `skip` it",
                cut.message
            );
            return Err(refuse("output_cut", message));
        }
        match choice {
            Choice::Compensate if attempt.is_undo => {
                let message = "it is compensating already; `skip` passes over this undo";
                Err(refuse("compensating", message))
            }
            Choice::Compensate if self.phase == Phase::Finally => {
                let message = "nothing is undone once `finally` has begun";
                Err(refuse("finalizing", message))
            }
            _ => Ok(attempt),
        }
    }

    pub(super) fn decide(
        &self,
        plan: &Plan,
        decision: Decision,
        now: Timestamp,
    ) -> Result<Self, MhsError> {
        let attempt = self.check_choice(decision.question, decision.choice)?;
        let status = decision
            .resolved
            .as_ref()
            .map_or(attempt.status, |it| it.status);
        match (decision.choice, status) {
            (Choice::Retry, Status::Completed) => {
                let message = "the step is known to have taken effect, so it is not repeated";
                return Err(refuse("step_completed", message));
            }
            (Choice::Retry | Choice::Continue, Status::Unknown) => {
                return Err(refuse("outcome_unresolved", "the outcome is still unknown"));
            }
            _ => {}
        }
        let mut progress = self.clone();
        progress.questions.remove(0);
        progress.decisions += 1;
        if self.failure.is_none() && decision.resolved.is_some() {
            progress.failed_receipt = None;
        }
        let resolved = decision.resolved.and_then(|mut resolved| {
            resolved.error = resolved.error.or_else(|| attempt.cut());
            progress.record_result(plan, attempt.number, resolved, now)
        });
        let attempt = resolved.as_ref().unwrap_or(attempt);
        match decision.choice {
            Choice::Retry => {
                if self.failure.is_none() && self.ending.is_none() {
                    progress.failed_receipt = None;
                }
                progress.end_if_no_step_is_left(plan);
            }
            Choice::Continue => progress.move_on(plan, attempt),
            Choice::Compensate => progress.compensate(plan, attempt),
            Choice::Halt => progress.fail(plan, cause(plan, attempt)),
        }
        Ok(progress)
    }

    /// The leader ends the step when it sees this, once it has checked the plan's outputs.
    pub(super) fn confirm(
        &self,
        plan: &Plan,
        number: usize,
        output: Value,
    ) -> Result<Self, MhsError> {
        let mut progress = self.clone();
        let is_open = self.awaiting_person(plan).any(|it| it.number == number);
        let attempt = progress.attempt_mut(number).filter(|_| is_open);
        attempt.ok_or_else(|| not_awaited(number))?.output = Some(output);
        Ok(progress)
    }

    /// The attempt that waits for a person, and of which the record does not say so yet.
    pub fn unannounced<'a>(&'a self, plan: &'a Plan) -> Option<&'a Attempt> {
        let asked = self.question().map(|(_, attempt)| attempt);
        (self.awaiting_person(plan).chain(asked)).find(|it| !it.is_announced)
    }

    pub(super) fn announce(&self, plan: &Plan, number: usize) -> Option<Self> {
        self.unannounced(plan).filter(|it| it.number == number)?;
        let mut progress = self.clone();
        progress.attempt_mut(number)?.is_announced = true;
        Some(progress)
    }

    pub(super) fn pause(&self, pause: Pause) -> Result<Option<Self>, MhsError> {
        self.check_undecided()?;
        let stands = |entry: &Pause| entry.by_operator || !pause.by_operator;
        Ok(match self.paused.as_ref().is_some_and(stands) {
            true => None,
            false => self.with(|progress| progress.paused = Some(pause)),
        })
    }

    pub(super) fn resume(&self, by_operator: bool) -> Result<Option<Self>, MhsError> {
        self.check_undecided()?;
        match &self.paused {
            None => Ok(None),
            Some(pause) if pause.by_operator && !by_operator => {
                let message = format!("the plan was paused {}", pause.tag);
                Err(MhsError::new(Code::Forbidden, message).reason("operator_required"))
            }
            Some(_) => Ok(self.with(|progress| progress.paused = None)),
        }
    }

    fn is_held_by_operator(&self) -> bool {
        self.paused.as_ref().is_some_and(|it| it.by_operator)
    }

    /// The first verdict stands. It leaves out `finally`.
    pub(super) fn with_verdict(&self, verdict: Verdict) -> Option<Self> {
        self.check_undecided().ok()?;
        self.with(|progress| progress.set_verdict(verdict))
    }

    /// Cancels the plan by way of `finally`. If that could not run now, the plan ends at once,
    /// since a cancel must not leave outputs on: nothing moves under an operator's pause.
    pub(super) fn cancel(&self, plan: &Plan, tag: OperatorNote, by_operator: bool) -> Option<Self> {
        self.check_undecided().ok()?;
        let (verdict, is_finalizing) = (Verdict::Cancelled(tag), self.phase == Phase::Finally);
        if self.is_held_by_operator() && !by_operator || is_finalizing && !self.questions.is_empty()
        {
            return self.with_verdict(self.ending.clone().unwrap_or(verdict));
        }
        if self.ending.is_some() && self.paused.is_none() {
            return None;
        }
        self.with(|progress| {
            progress.paused = None;
            match is_finalizing {
                true => drop(progress.ending.get_or_insert(verdict)),
                false => progress.wind_up(plan, verdict),
            }
        })
    }

    /// The leader has found that the plan must not go on. It found so during `finally`, or before.
    pub(super) fn break_off(&self, plan: &Plan, cause: MhsError, in_finally: bool) -> Option<Self> {
        self.check_undecided().ok()?;
        if in_finally != (self.phase == Phase::Finally) {
            return None;
        }
        match self.is_held_by_operator() {
            true => self.with_verdict(Verdict::Failed(cause)),
            false => self.with(|progress| progress.fail(plan, cause)),
        }
    }

    pub(super) fn finish(&self, at: Timestamp) -> Option<Self> {
        self.verdict
            .as_ref()
            .filter(|_| self.running().next().is_none())?;
        self.with(|progress| progress.ended_at = Some(at))
    }

    fn check_undecided(&self) -> Result<(), MhsError> {
        match self.verdict {
            Some(_) => Err(refuse("plan_ended", "the plan has ended, or is ending")),
            None => Ok(()),
        }
    }

    /// A plan that has run all its steps has no cursor left.
    fn note_stop(&mut self) {
        if self.stopped_at.is_none() {
            self.stopped_at = self.cursors.first().cloned();
        }
    }

    fn set_verdict(&mut self, verdict: Verdict) {
        self.note_stop();
        (self.verdict, self.paused) = (Some(verdict), None);
        self.questions.clear();
    }

    /// Gives the attempt as it has ended.
    fn record_result(
        &mut self,
        plan: &Plan,
        number: usize,
        result: AttemptResult,
        now: Timestamp,
    ) -> Option<Attempt> {
        if self.failure.is_none() && self.failed_receipt.is_none() {
            self.failed_receipt = result.receipt;
        }
        let attempt = self.attempt_mut(number)?;
        let counts = !attempt.is_undo && plan.steps[attempt.at.step].is_counted();
        let done = |status: Status| usize::from(counts && status == Status::Completed);
        let (before, after) = (done(attempt.status), done(result.status));
        (attempt.status, attempt.receipt_id) = (result.status, result.receipt_id);
        (attempt.output, attempt.error) = (result.output, result.error);
        (attempt.ended_at, attempt.is_announced) = (Some(now), false);
        let ended = attempt.clone();
        self.steps_done = self.steps_done + after - before;
        Some(ended)
    }

    /// Moves on to the next step, whether or not the attempt completed.
    fn move_on(&mut self, plan: &Plan, attempt: &Attempt) {
        if attempt.status != Status::Completed || attempt.error.is_some() {
            self.failure.get_or_insert_with(|| cause(plan, attempt));
        }
        if attempt.is_undo {
            self.undone.insert(attempt.at.clone());
        } else if self.phase != Phase::Compensating {
            plan.advance(&mut self.cursors, &attempt.at, attempt.holds());
            if (self.cursors.iter()).any(|at| plan.steps[at.step].work == Work::Finally) {
                self.phase = Phase::Finally;
            }
        }
        self.end_if_no_step_is_left(plan);
    }

    fn compensate(&mut self, plan: &Plan, failed: &Attempt) {
        self.failure.get_or_insert_with(|| cause(plan, failed));
        self.phase = Phase::Compensating;
        self.questions.retain(|it| it.kind == QuestionKind::Unknown);
        self.call_off();
        self.end_if_no_step_is_left(plan);
    }

    fn call_off(&mut self) {
        for attempt in self.attempts.iter_mut().filter(|it| it.is_running()) {
            attempt.is_called_off = true;
        }
    }

    fn end_if_no_step_is_left(&mut self, plan: &Plan) {
        let is_left = match self.phase {
            Phase::Compensating => {
                self.running().next().is_some()
                    || !self.questions.is_empty()
                    || self.undos_to_send(plan).next().is_some()
            }
            _ => !self.cursors.is_empty(),
        };
        if !is_left {
            if self.phase == Phase::Compensating {
                self.note_effects_left(plan);
            }
            let failed = self.failure.clone().map(Verdict::Failed);
            let verdict = self.ending.clone().or(failed);
            self.wind_up(plan, verdict.unwrap_or(Verdict::Completed));
        }
    }

    /// Nobody may take a plan that has compensated for one that left nothing behind.
    fn note_effects_left(&mut self, plan: &Plan) {
        let is_undone =
            |at: &Position| (self.attempts_at(at, true)).any(|it| it.status == Status::Completed);
        let left = self.effects_left(plan, is_undone);
        if let Some(failure) = self.failure.as_mut().filter(|_| !left.is_empty()) {
            failure.message = format!("{}; not undone: {}", failure.message, step_list(&left));
        }
    }

    /// If `finally` fails too, the plan's error tells of both.
    fn fail(&mut self, plan: &Plan, mut error: MhsError) {
        match &self.ending {
            Some(Verdict::Failed(first)) => {
                let then = std::mem::replace(&mut error, first.clone());
                error.message = format!("{}; then in `finally`, {}", first.message, then.message);
            }
            Some(Verdict::Cancelled(tag)) => {
                error.message = format!(
                    "it was cancelled {tag}; then in `finally`, {}",
                    error.message
                );
            }
            _ => {}
        }
        self.wind_up(plan, Verdict::Failed(error));
    }

    /// Ends the plan so, after `finally` if that is still to come.
    fn wind_up(&mut self, plan: &Plan, verdict: Verdict) {
        let is_to_come = self.started_at.is_some() && self.phase != Phase::Finally;
        let Some(step) = plan.finally().filter(|_| is_to_come) else {
            return self.set_verdict(verdict);
        };
        self.note_stop();
        self.call_off();
        self.questions.clear();
        self.paused.take_if(|pause| !pause.by_operator);
        (self.phase, self.ending) = (Phase::Finally, Some(verdict));
        let passes = Vec::new();
        self.cursors = vec![Position { step, passes }];
    }
}

pub fn not_awaited(number: usize) -> MhsError {
    refuse(
        "not_asked",
        format!("no step with the number {number} waits for a person"),
    )
}

/// An attempt as the cause of the plan's failure.
fn cause(plan: &Plan, attempt: &Attempt) -> MhsError {
    let name = plan.path(&attempt.at);
    let decision = || halted_by_operator(attempt.status);
    let mut error = attempt.error.clone().unwrap_or_else(decision);
    let what = if attempt.is_undo {
        "the undo of"
    } else {
        "step"
    };
    error.message = format!("{what} `{name}`: {}", error.message);
    error.retryable = false;
    error.detail("step", name)
}

fn halted_by_operator(status: Status) -> MhsError {
    let message = format!("it is {status}, and an operator decided not to go on");
    super::halted("decided", message)
}

/// An id that is the same for every leader. Its timestamp is that of the plan's id.
pub fn derive_id(plan: PlanId, what: impl Serialize) -> u128 {
    const RANDOM_BITS: u32 = 80;
    let digest = Digest::of_json(&(plan, what)).0;
    let random = (digest.iter().take(RANDOM_BITS as usize / 8))
        .fold(0, |bits, byte| bits << 8 | u128::from(*byte));
    plan.as_u128() >> RANDOM_BITS << RANDOM_BITS | random
}
