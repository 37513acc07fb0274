//! The attempts that a plan remembers, and the outputs that later steps take from them.

use std::collections::BTreeSet;

use fabric_plan::{Outputs, Plan, Position, Scope, Work};
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::{NOT_APPLIED, Status};
use fabric_schemas::{CommandId, MhsError, ReceiptId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::PlanProgress;
use crate::state::limits::RECENT_ATTEMPTS;

/// The member of a condition's output that says whether it held.
pub(super) const HOLDS: &str = "holds";

/// The first few of some steps' names, for a message.
pub fn step_list(names: &[String]) -> String {
    const MAX_NAMED: usize = 8;
    let named = names.iter().take(MAX_NAMED).map(|name| format!("`{name}`"));
    let named = Vec::from_iter(named).join(", ");
    match names.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// One try at a step, or at its undo.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    /// How many of the plan's attempts began before it.
    pub number: usize,
    pub at: Position,
    pub is_undo: bool,
    pub command_id: Option<CommandId>,
    pub status: Status,
    pub receipt_id: Option<ReceiptId>,
    /// While a person's step runs, this is the person's confirmation.
    pub output: Option<Value>,
    pub error: Option<MhsError>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// The plan has turned to its undos or to `finally`, so the leader cuts it short.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_called_off: bool,
    /// The record says that it waits for a person.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_announced: bool,
}

impl Attempt {
    pub fn is_running(&self) -> bool {
        self.status == Status::Running
    }

    /// For the test of a condition.
    pub fn holds(&self) -> bool {
        self.output.as_ref().is_some_and(|it| it[HOLDS] == true)
    }

    /// A command that failed or was cut short at its instrument may have acted in part, unless an
    /// operator has found that it did nothing.
    pub(super) fn has_acted(&self) -> bool {
        use Status::{Cancelled, Completed, Failed};

        let did_nothing = (self.error.as_ref()).is_some_and(|it| it.has_reason(NOT_APPLIED));
        !self.is_undo && !did_nothing && matches!(self.status, Completed | Failed | Cancelled)
    }

    /// The cut that ended it, or that came to light as it failed for a reason of its own.
    pub(super) fn cut(&self) -> Option<MhsError> {
        let error = self.error.as_ref()?;
        match error.has_reason(INTERRUPTED) {
            true => Some(error.clone()),
            false => MhsError::deserialize(error.details.get(INTERRUPTED)?).ok(),
        }
    }
}

/// The outputs that one position of a run can see.
struct OutputsBefore<'a> {
    plan: &'a Plan,
    attempts: Vec<&'a Attempt>,
}

impl Outputs for OutputsBefore<'_> {
    /// A step that failed or was passed over has none: an earlier pass's must not stand in for it.
    fn output(&self, name: &str) -> Option<&Value> {
        let steps = &self.plan.steps;
        let is_named = |place: usize| steps[place].has_output() && steps[place].own_name() == name;
        let latest = self
            .attempts
            .iter()
            .rfind(|it| match steps[it.at.step].work {
                Work::If { end, .. } => !it.holds() && (it.at.step..end).any(is_named),
                _ => is_named(it.at.step),
            })?;
        let has_output = is_named(latest.at.step) && latest.status == Status::Completed;
        latest.output.as_ref().filter(|_| has_output)
    }
}

impl PlanProgress {
    pub fn attempt(&self, number: usize) -> Option<&Attempt> {
        self.attempts.iter().rfind(|it| it.number == number)
    }

    pub(super) fn attempt_mut(&mut self, number: usize) -> Option<&mut Attempt> {
        self.attempts.iter_mut().rfind(|it| it.number == number)
    }

    /// At most one for each branch.
    pub fn running(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|it| it.is_running())
    }

    /// The people's steps that nobody has confirmed yet.
    pub fn awaiting_person<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = &'a Attempt> {
        self.running().filter(move |it| {
            matches!(plan.steps[it.at.step].work, Work::Person { .. })
                && it.output.is_none()
                && !it.is_called_off
                && self.verdict.is_none()
        })
    }

    pub(super) fn attempts_at<'a>(
        &'a self,
        at: &'a Position,
        is_undo: bool,
    ) -> impl Iterator<Item = &'a Attempt> {
        (self.attempts.iter()).filter(move |it| it.at == *at && it.is_undo == is_undo)
    }

    /// Computes the expressions of the step at `at`. An undo sees the outputs as its step left them.
    pub fn in_scope<T>(
        &self,
        plan: &Plan,
        at: &Position,
        is_undo: bool,
        compute: impl FnOnce(&Scope) -> T,
    ) -> T {
        let own = self.attempts_at(at, false).last().map(|it| it.number);
        let is_seen = |it: &&Attempt| match is_undo {
            true => !it.is_undo && Some(it.number) <= own,
            false => !it.is_undo && it.at != *at && !it.is_running(),
        };
        let attempts = self.attempts.iter().filter(is_seen).collect();
        let outputs = OutputsBefore { plan, attempts };
        compute(&Scope::new(plan, at, Some(&outputs)))
    }

    /// The steps whose undo is still to be sent if the plan compensates, newest first.
    pub fn undos_to_send<'a>(&'a self, plan: &Plan) -> impl Iterator<Item = &'a Position> {
        let mut seen = BTreeSet::new();
        let acted = self.attempts.iter().rev().filter(|it| it.has_acted());
        acted.map(|it| &it.at).filter(move |at| {
            let has_undo = plan.steps[at.step].action(true).is_some();
            has_undo && !self.undone.contains(*at) && seen.insert(*at)
        })
    }

    /// The names of the steps that changed something, or may have, apart from those that are undone.
    pub fn effects_left(&self, plan: &Plan, is_undone: impl Fn(&Position) -> bool) -> Vec<String> {
        let may_have_acted =
            |it: &&Attempt| it.has_acted() || !it.is_undo && it.status == Status::Unknown;
        let left = (self.attempts.iter().filter(may_have_acted)).filter(|it| !is_undone(&it.at));
        let places: BTreeSet<_> = left.map(|it| it.at.step).collect();
        let steps = places.into_iter().map(|place| &plan.steps[place]);
        let changing = steps.filter(|step| step.action(false).is_some_and(|it| !it.only_reads));
        changing.map(|step| step.name.clone()).collect()
    }

    /// Whether a person must first agree to this undo. One that counts on its step's whole effect,
    /// such as a dose in reverse, could overshoot a step that did not complete.
    pub fn needs_consent(&self, plan: &Plan, attempt: &Attempt) -> bool {
        let undo = plan.steps[attempt.at.step].action(true);
        attempt.is_undo
            && undo.is_some_and(|it| !it.is_idempotent)
            && (self.attempts_at(&attempt.at, false)).all(|it| it.status != Status::Completed)
            && self.attempts_at(&attempt.at, true).count() == 1
    }

    /// A long plan keeps its latest attempts, the latest of each step, and those that it may have
    /// to undo or to answer for. The record has all the others, so the state does not grow.
    pub(super) fn forget_old_attempts(&mut self, plan: &Plan) {
        if plan.is_short() {
            return;
        }
        let (mut steps_seen, mut kept) = (BTreeSet::new(), Vec::new());
        for attempt in std::mem::take(&mut self.attempts).into_iter().rev() {
            let is_needed = self.cursors.contains(&attempt.at)
                || steps_seen.insert(attempt.at.step)
                || attempt.number + RECENT_ATTEMPTS >= self.begun
                || matches!(attempt.status, Status::Running | Status::Unknown)
                || plan.steps[attempt.at.step].action(true).is_some();
            kept.extend(is_needed.then_some(attempt));
        }
        kept.reverse();
        self.attempts = kept;
    }
}
