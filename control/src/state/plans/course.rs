//! How far one plan has come, and what follows from each step's end.
//!
//! A change gives the new course, or None if it finds nothing to do.

use fabric_plan::{OnFailure, Plan, PlanId};
use fabric_schemas::custody::Tag;
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, CommandId, Digest, MhsError, ReceiptId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_DECISIONS: u32 = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Course {
    /// The latest in which a leader has moved the plan.
    pub term: u64,
    pub started_at: Option<Timestamp>,
    /// Every attempt at a step or an undo. Only the last can be running or in question.
    pub turns: Vec<Turn>,
    /// The next step; while compensating, the steps before it have yet to be undone.
    pub cursor: usize,
    pub is_compensating: bool,
    pub paused: Option<Pause>,
    /// What an operator must decide about the last turn.
    pub question: Option<Doubt>,
    pub decisions: u32,
    /// The first step that went wrong and was not put right.
    pub failure: Option<MhsError>,
    pub failed_receipt: Option<Value>,
    /// Once it has one, no step begins.
    pub verdict: Option<Verdict>,
    pub ended_at: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Turn {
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

impl Turn {
    /// The cut that ended it, or that came to light as it failed for a reason of its own.
    fn cut(&self) -> Option<MhsError> {
        let error = self.error.as_ref()?;
        match error.has_reason(INTERRUPTED) {
            true => Some(error.clone()),
            false => MhsError::deserialize(error.details.get(INTERRUPTED)?).ok(),
        }
    }
}

/// How a turn ended. `Rejected` means that nothing acted, with a receipt or without. `Completed`
/// with an `error` is a command that did its part while another of the plan's outputs was cut.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ending {
    pub status: Status,
    pub receipt_id: Option<ReceiptId>,
    pub output: Option<Value>,
    pub error: Option<MhsError>,
    /// Of a command that did not complete.
    pub receipt: Option<Value>,
    /// It was unknown before it was settled.
    pub was_unknown: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pause {
    #[serde(flatten)]
    pub tag: Tag,
    pub by_operator: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    Failed,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ruling {
    Continue,
    Retry,
    Compensate,
    Halt,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Decided {
    pub question: u32,
    pub ruling: Ruling,
    /// What the bench now says of an outcome that was unknown.
    pub settled: Option<Ending>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Completed,
    Failed(MhsError),
    Cancelled(Tag),
}

fn refuse(reason: &str, message: impl Into<String>) -> MhsError {
    MhsError::new(Code::InvalidParams, message)
        .reason(reason)
        .remedy("`labfabric plan show` has the plan's present state.")
}

impl Course {
    pub fn running(&self) -> Option<&Turn> {
        self.turns.last().filter(|it| it.status == Status::Running)
    }

    /// The number that an answer to the present question must name.
    pub fn question_number(&self) -> u32 {
        self.decisions + 1
    }

    pub fn completed(&self, step: usize) -> Option<&Turn> {
        let mut turns = self.turns.iter();
        turns.rfind(|it| (it.step, it.is_undo, it.status) == (step, false, Status::Completed))
    }

    /// A command that failed or was cut short at its instrument may have acted in part.
    fn has_acted(&self, step: usize) -> bool {
        let mut own = self
            .turns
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
        self.running().is_some_and(|turn| {
            let undos = self
                .turns
                .iter()
                .filter(|it| it.is_undo && it.step == turn.step);
            let undo = plan.steps[turn.step].action(true).filter(|_| turn.is_undo);
            undo.is_some_and(|it| !it.is_idempotent)
                && self.completed(turn.step).is_none()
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
        let mut course = self.clone();
        change(&mut course);
        Some(course)
    }

    pub(super) fn beginning(
        &self,
        id: PlanId,
        plan: &Plan,
        turn: usize,
        now: Timestamp,
    ) -> Option<Self> {
        let step = self.due(plan).filter(|_| turn == self.turns.len())?;
        let is_undo = self.is_compensating;
        // A command that was refused keeps its id, so a copy that is still on its way is the same.
        let spent = (self.turns.iter())
            .filter(|it| (it.step, it.is_undo) == (step, is_undo) && it.status != Status::Rejected);
        let command_id = CommandId::from_u128(derive(id, (step, is_undo, spent.count())));
        self.with(|course| {
            course.turns.push(Turn {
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

    pub(super) fn ending(
        &self,
        plan: &Plan,
        turn: usize,
        ending: Ending,
        now: Timestamp,
    ) -> Option<Self> {
        self.running().filter(|_| turn + 1 == self.turns.len())?;
        let is_unknown = ending.status == Status::Unknown || ending.was_unknown;
        let is_stopped = (ending.error.as_ref()).is_some_and(|it| it.code == Code::EstopEngaged);
        let status = match ending.status {
            Status::Completed if ending.error.is_some() => Status::Failed,
            status => status,
        };
        self.with(|course| {
            course.enter(ending, now);
            match (status, plan.on_failure) {
                _ if course.verdict.is_some() => {}
                _ if is_stopped => course.halt(plan),
                _ if is_unknown => course.question = Some(Doubt::Unknown),
                (Status::Completed, _) => course.pass(plan),
                (_, OnFailure::Halt) if !course.is_compensating => course.halt(plan),
                // Whoever cut a step short may not want anything else to move.
                (Status::Failed | Status::Rejected, OnFailure::Compensate)
                    if !course.is_compensating =>
                {
                    course.compensate(plan);
                }
                _ => course.question = Some(Doubt::Failed),
            }
        })
    }

    /// The turn that `question` is about, if that is the open question and `ruling` can answer it.
    pub fn check_ruling(&self, question: u32, ruling: Ruling) -> Result<&Turn, MhsError> {
        let is_open = self.question.is_some() && question == self.question_number();
        let turn = self.turns.last().filter(|_| is_open);
        let closed = || refuse("not_asked", format!("question {question} is not open"));
        let turn = turn.ok_or_else(closed)?;
        if self.decisions >= MAX_DECISIONS && ruling != Ruling::Halt {
            let message = format!("after {MAX_DECISIONS} decisions a plan can only halt");
            return Err(refuse("decision_limit", message));
        }
        if ruling == Ruling::Retry
            && !turn.is_undo
            && let Some(cut) = turn.cut()
        {
            let message = format!(
                "the step would run without an output that the plan had switched on ({}); \
                 halt and run the plan again, or `continue` without it",
                cut.message
            );
            return Err(refuse("output_cut", message));
        }
        if self.is_compensating && ruling == Ruling::Compensate {
            let message = "it is compensating already; `continue` passes over this undo";
            return Err(refuse("compensating", message));
        }
        Ok(turn)
    }

    pub(super) fn deciding(
        &self,
        plan: &Plan,
        decided: Decided,
        now: Timestamp,
    ) -> Result<Self, MhsError> {
        let turn = self.check_ruling(decided.question, decided.ruling)?;
        let status = decided.settled.as_ref().map_or(turn.status, |it| it.status);
        match (decided.ruling, status) {
            (Ruling::Retry, Status::Completed) => {
                let message = "the step is known to have taken effect, so it is not repeated";
                return Err(refuse("step_completed", message));
            }
            (Ruling::Retry | Ruling::Continue, Status::Unknown) => {
                return Err(refuse("outcome_unresolved", "the outcome is still unknown"));
            }
            _ => {}
        }
        let mut course = self.clone();
        (course.question, course.decisions) = (None, self.decisions + 1);
        if let Some(mut settled) = decided.settled {
            settled.error = settled.error.or_else(|| turn.cut());
            course.enter(settled, now);
        }
        match decided.ruling {
            Ruling::Retry => drop(course.failed_receipt.take_if(|_| course.failure.is_none())),
            Ruling::Continue => course.pass(plan),
            Ruling::Compensate => course.compensate(plan),
            Ruling::Halt => course.halt(plan),
        }
        Ok(course)
    }

    pub(super) fn pausing(&self, pause: Pause) -> Result<Option<Self>, MhsError> {
        self.check_undecided()?;
        let stands = |held: &Pause| held.by_operator || !pause.by_operator;
        Ok(match self.paused.as_ref().is_some_and(stands) {
            true => None,
            false => self.with(|course| course.paused = Some(pause)),
        })
    }

    pub(super) fn resuming(&self, by_operator: bool) -> Result<Option<Self>, MhsError> {
        self.check_undecided()?;
        match &self.paused {
            None => Ok(None),
            Some(pause) if pause.by_operator && !by_operator => {
                let message = format!("the plan was paused {}", pause.tag);
                Err(MhsError::new(Code::Forbidden, message).reason("operator_required"))
            }
            Some(_) => Ok(self.with(|course| course.paused = None)),
        }
    }

    /// The first verdict stands.
    pub(super) fn judged(&self, verdict: Verdict) -> Option<Self> {
        self.check_undecided().ok()?;
        self.with(|course| course.judge(verdict))
    }

    pub(super) fn finishing(&self, at: Timestamp) -> Option<Self> {
        self.verdict.as_ref().filter(|_| self.running().is_none())?;
        self.with(|course| course.ended_at = Some(at))
    }

    fn check_undecided(&self) -> Result<(), MhsError> {
        match self.verdict {
            Some(_) => Err(refuse("plan_ended", "the plan has ended, or is ending")),
            None => Ok(()),
        }
    }

    fn judge(&mut self, verdict: Verdict) {
        (self.verdict, self.question, self.paused) = (Some(verdict), None, None);
    }

    fn enter(&mut self, ending: Ending, now: Timestamp) {
        if self.failure.is_none() {
            self.failed_receipt = ending.receipt;
        }
        if let Some(turn) = self.turns.last_mut() {
            (turn.status, turn.receipt_id) = (ending.status, ending.receipt_id);
            (turn.output, turn.error, turn.ended_at) = (ending.output, ending.error, Some(now));
        }
    }

    /// The last turn as the cause of the plan's failure.
    fn blame(&self, plan: &Plan) -> Option<MhsError> {
        let turn = self.turns.last()?;
        let name = &plan.steps[turn.step].name;
        let decided = || halted_by_operator(turn.status);
        let mut error = turn.error.clone().unwrap_or_else(decided);
        let what = if turn.is_undo { "the undo of" } else { "step" };
        error.message = format!("{what} `{name}`: {}", error.message);
        error.retryable = false;
        Some(error.detail("step", name))
    }

    /// Leaves the last turn behind, completed or not.
    fn pass(&mut self, plan: &Plan) {
        if let Some(turn) = self.turns.last() {
            self.cursor = turn.step + usize::from(!turn.is_undo);
            if turn.status != Status::Completed || turn.error.is_some() {
                self.failure = self.failure.take().or(self.blame(plan));
            }
        }
        self.end_if_through(plan);
    }

    fn compensate(&mut self, plan: &Plan) {
        self.failure = self.failure.take().or(self.blame(plan));
        (self.is_compensating, self.cursor) = (true, self.cursor + 1);
        self.end_if_through(plan);
    }

    fn end_if_through(&mut self, plan: &Plan) {
        if self.next_step(plan).is_none() {
            let failure = self.failure.clone();
            self.judge(failure.map_or(Verdict::Completed, Verdict::Failed));
        }
    }

    fn halt(&mut self, plan: &Plan) {
        if let Some(cause) = self.blame(plan) {
            self.judge(Verdict::Failed(cause));
        }
    }
}

fn halted_by_operator(status: Status) -> MhsError {
    let message = format!("it is {status}, and an operator decided not to go on");
    super::halted("decided", message)
}

/// An id that every leader works out alike. It keeps the time of the plan's own.
pub fn derive(plan: PlanId, what: impl Serialize) -> u128 {
    const RANDOM_BITS: u32 = 80;
    let digest = Digest::of_json(&(plan, what)).0;
    let random = (digest.iter().take(RANDOM_BITS as usize / 8))
        .fold(0, |bits, byte| bits << 8 | u128::from(*byte));
    plan.as_u128() >> RANDOM_BITS << RANDOM_BITS | random
}
