//! How far one plan has come, and what follows from each step's end.
//!
//! A change gives the new progress, or None if it finds nothing to do.

use fabric_plan::{OnFailure, Plan, PlanId};
use fabric_schemas::custody::OperatorNote;
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, CommandId, Digest, MhsError, ReceiptId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::state::limits::MAX_DECISIONS;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PlanProgress {
    /// The raft term of the latest leader that has advanced the plan.
    pub term: u64,
    pub started_at: Option<Timestamp>,
    /// Every attempt at a step or an undo. Only the last can be running or in question.
    #[serde(rename = "turns")]
    pub attempts: Vec<Attempt>,
    /// The next step; while compensating, the steps before it have yet to be undone.
    pub cursor: usize,
    pub is_compensating: bool,
    pub paused: Option<Pause>,
    /// What an operator must decide about the last attempt.
    pub question: Option<QuestionKind>,
    pub decisions: u32,
    /// The first step that went wrong and was not put right.
    pub failure: Option<MhsError>,
    pub failed_receipt: Option<Value>,
    /// Once it has one, no step begins.
    pub verdict: Option<Verdict>,
    pub ended_at: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    pub step: usize,
    pub is_undo: bool,
    pub command_id: Option<CommandId>,
    pub status: Status,
    pub receipt_id: Option<ReceiptId>,
    pub output: Option<Value>,
    pub error: Option<MhsError>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
}

impl Attempt {
    /// The cut that ended it, or that came to light as it failed for a reason of its own.
    fn cut(&self) -> Option<MhsError> {
        let error = self.error.as_ref()?;
        match error.has_reason(INTERRUPTED) {
            true => Some(error.clone()),
            false => MhsError::deserialize(error.details.get(INTERRUPTED)?).ok(),
        }
    }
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
    pub fn running(&self) -> Option<&Attempt> {
        self.attempts
            .last()
            .filter(|it| it.status == Status::Running)
    }

    /// The number that an answer to the present question must name.
    pub fn question_number(&self) -> u32 {
        self.decisions + 1
    }

    pub fn completed(&self, step: usize) -> Option<&Attempt> {
        let mut attempts = self.attempts.iter();
        attempts.rfind(|it| (it.step, it.is_undo, it.status) == (step, false, Status::Completed))
    }

    /// A command that failed or was cut short at its instrument may have acted in part.
    fn has_acted(&self, step: usize) -> bool {
        let mut own = self
            .attempts
            .iter()
            .filter(|it| (it.step, it.is_undo) == (step, false));
        own.any(|it| {
            matches!(
                it.status,
                Status::Completed | Status::Failed | Status::Cancelled
            )
        })
    }

    /// Whether a person must first agree to the undo that is running. One that counts on its
    /// step's whole effect, such as a dose in reverse, could overshoot a step that did not complete.
    pub fn needs_consent(&self, plan: &Plan) -> bool {
        self.running().is_some_and(|attempt| {
            let undos = self
                .attempts
                .iter()
                .filter(|it| it.is_undo && it.step == attempt.step);
            let undo = plan.steps[attempt.step]
                .action(true)
                .filter(|_| attempt.is_undo);
            undo.is_some_and(|it| !it.is_idempotent)
                && self.completed(attempt.step).is_none()
                && undos.count() == 1
        })
    }

    /// The step whose turn it is, if one may begin now.
    pub fn due(&self, plan: &Plan) -> Option<usize> {
        let is_held = self.paused.is_some() || self.question.is_some() || self.verdict.is_some();
        let is_ready = self.started_at.is_some() && self.running().is_none() && !is_held;
        self.next_step(plan).filter(|_| is_ready)
    }

    fn next_step(&self, plan: &Plan) -> Option<usize> {
        if !self.is_compensating {
            return Some(self.cursor).filter(|step| *step < plan.steps.len());
        }
        (0..self.cursor)
            .rfind(|step| plan.steps[*step].action(true).is_some() && self.has_acted(*step))
    }

    fn with(&self, change: impl FnOnce(&mut Self)) -> Option<Self> {
        let mut progress = self.clone();
        change(&mut progress);
        Some(progress)
    }

    pub(super) fn begin_attempt(
        &self,
        id: PlanId,
        plan: &Plan,
        attempt: usize,
        now: Timestamp,
    ) -> Option<Self> {
        let step = self.due(plan).filter(|_| attempt == self.attempts.len())?;
        let is_undo = self.is_compensating;
        // A retry of a rejected command keeps its id. If an earlier copy is still on its way, only
        // one of the two can then act.
        let spent = (self.attempts.iter())
            .filter(|it| (it.step, it.is_undo) == (step, is_undo) && it.status != Status::Rejected);
        let command_id = CommandId::from_u128(derive_id(id, (step, is_undo, spent.count())));
        self.with(|progress| {
            progress.attempts.push(Attempt {
                step,
                is_undo,
                command_id: plan.steps[step].action(is_undo).map(|_| command_id),
                status: Status::Running,
                receipt_id: None,
                output: None,
                error: None,
                started_at: now,
                ended_at: None,
            });
        })
    }

    pub(super) fn end_attempt(
        &self,
        plan: &Plan,
        attempt: usize,
        result: AttemptResult,
        now: Timestamp,
    ) -> Option<Self> {
        self.running()
            .filter(|_| attempt + 1 == self.attempts.len())?;
        let is_unknown = result.status == Status::Unknown || result.was_unknown;
        let is_stopped = (result.error.as_ref()).is_some_and(|it| it.code == Code::EstopEngaged);
        let status = match result.status {
            Status::Completed if result.error.is_some() => Status::Failed,
            status => status,
        };
        self.with(|progress| {
            progress.record_result(result, now);
            match (status, plan.on_failure) {
                _ if progress.verdict.is_some() => {}
                _ if is_stopped => progress.halt(plan),
                _ if is_unknown => progress.question = Some(QuestionKind::Unknown),
                (Status::Completed, _) => progress.move_on(plan),
                (_, OnFailure::Halt) if !progress.is_compensating => progress.halt(plan),
                // A step that was cancelled at its bench is not undone without asking: whoever
                // cancelled it may not want anything else to move.
                (Status::Failed | Status::Rejected, OnFailure::Compensate)
                    if !progress.is_compensating =>
                {
                    progress.compensate(plan);
                }
                _ => progress.question = Some(QuestionKind::Failed),
            }
        })
    }

    /// The attempt that `question` is about, if that is the open question and `choice` can answer it.
    pub fn check_choice(&self, question: u32, choice: Choice) -> Result<&Attempt, MhsError> {
        let is_open = self.question.is_some() && question == self.question_number();
        let attempt = self.attempts.last().filter(|_| is_open);
        let closed = || refuse("not_asked", format!("question {question} is not open"));
        let attempt = attempt.ok_or_else(closed)?;
        if self.decisions >= MAX_DECISIONS && choice != Choice::Halt {
            let message = format!("after {MAX_DECISIONS} decisions a plan can only halt");
            return Err(refuse("decision_limit", message));
        }
        if choice == Choice::Retry
            && !attempt.is_undo
            && let Some(cut) = attempt.cut()
        {
            let message = format!(
                "the step would run without an output that the plan had switched on ({}); \
                 halt and run the plan again, or `continue` without it",
                cut.message
            );
            return Err(refuse("output_cut", message));
        }
        if self.is_compensating && choice == Choice::Compensate {
            let message = "it is compensating already; `continue` passes over this undo";
            return Err(refuse("compensating", message));
        }
        Ok(attempt)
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
        (progress.question, progress.decisions) = (None, self.decisions + 1);
        if let Some(mut resolved) = decision.resolved {
            resolved.error = resolved.error.or_else(|| attempt.cut());
            progress.record_result(resolved, now);
        }
        match decision.choice {
            Choice::Retry => drop(
                progress
                    .failed_receipt
                    .take_if(|_| progress.failure.is_none()),
            ),
            Choice::Continue => progress.move_on(plan),
            Choice::Compensate => progress.compensate(plan),
            Choice::Halt => progress.halt(plan),
        }
        Ok(progress)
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

    /// The first verdict stands.
    pub(super) fn with_verdict(&self, verdict: Verdict) -> Option<Self> {
        self.check_undecided().ok()?;
        self.with(|progress| progress.set_verdict(verdict))
    }

    pub(super) fn finish(&self, at: Timestamp) -> Option<Self> {
        self.verdict.as_ref().filter(|_| self.running().is_none())?;
        self.with(|progress| progress.ended_at = Some(at))
    }

    fn check_undecided(&self) -> Result<(), MhsError> {
        match self.verdict {
            Some(_) => Err(refuse("plan_ended", "the plan has ended, or is ending")),
            None => Ok(()),
        }
    }

    fn set_verdict(&mut self, verdict: Verdict) {
        (self.verdict, self.question, self.paused) = (Some(verdict), None, None);
    }

    fn record_result(&mut self, result: AttemptResult, now: Timestamp) {
        if self.failure.is_none() {
            self.failed_receipt = result.receipt;
        }
        if let Some(attempt) = self.attempts.last_mut() {
            (attempt.status, attempt.receipt_id) = (result.status, result.receipt_id);
            (attempt.output, attempt.error, attempt.ended_at) =
                (result.output, result.error, Some(now));
        }
    }

    /// The last attempt as the cause of the plan's failure.
    fn cause_of_failure(&self, plan: &Plan) -> Option<MhsError> {
        let attempt = self.attempts.last()?;
        let name = &plan.steps[attempt.step].name;
        let decision = || halted_by_operator(attempt.status);
        let mut error = attempt.error.clone().unwrap_or_else(decision);
        let what = if attempt.is_undo {
            "the undo of"
        } else {
            "step"
        };
        error.message = format!("{what} `{name}`: {}", error.message);
        error.retryable = false;
        Some(error.detail("step", name))
    }

    /// Moves on to the next step, whether or not the last attempt completed.
    fn move_on(&mut self, plan: &Plan) {
        if let Some(attempt) = self.attempts.last() {
            self.cursor = attempt.step + usize::from(!attempt.is_undo);
            if attempt.status != Status::Completed || attempt.error.is_some() {
                self.failure = self.failure.take().or(self.cause_of_failure(plan));
            }
        }
        self.end_if_no_step_is_left(plan);
    }

    fn compensate(&mut self, plan: &Plan) {
        self.failure = self.failure.take().or(self.cause_of_failure(plan));
        (self.is_compensating, self.cursor) = (true, self.cursor + 1);
        self.end_if_no_step_is_left(plan);
    }

    fn end_if_no_step_is_left(&mut self, plan: &Plan) {
        if self.next_step(plan).is_none() {
            let failure = self.failure.clone();
            self.set_verdict(failure.map_or(Verdict::Completed, Verdict::Failed));
        }
    }

    fn halt(&mut self, plan: &Plan) {
        if let Some(cause) = self.cause_of_failure(plan) {
            self.set_verdict(Verdict::Failed(cause));
        }
    }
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
