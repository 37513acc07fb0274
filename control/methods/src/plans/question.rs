//! A plan's question as an operator is shown it: what it is about, and what each answer would do.
//!
//! The command line, agents and the console all show these sentences, so none of them has to know
//! what a decision means in which phase.

use fabric_control_core::state::{
    Attempt, AttemptResult, Choice, PlanEntry, PlanProgress, QuestionKind, State, find_binding,
    step_list,
};
use fabric_facade::methods::{
    PlanAnswer, PlanDecision, PlanQuestion, PlannedCommand, SettledOutcome, StepTrouble,
};
use fabric_plan::{Plan, Position};
use fabric_schemas::CapabilityId;
use fabric_schemas::data::units_in;
use fabric_schemas::receipt::{Receipt, Status};

/// Of the undos that `compensate` would send.
const MAX_UNDOS_SHOWN: usize = 8;

const HALT: &str = "Ends the plan, after its `finally` steps. What it has on goes off, unless the \
                    device is set to hold.";

pub fn choice(decision: PlanDecision) -> Choice {
    match decision {
        PlanDecision::Continue | PlanDecision::Skip => Choice::Continue,
        PlanDecision::Retry => Choice::Retry,
        PlanDecision::Compensate => Choice::Compensate,
        PlanDecision::Halt => Choice::Halt,
    }
}

/// What a bench now says of a command whose outcome was unknown.
pub struct Settled {
    pub result: AttemptResult,
    pub message: String,
}

impl Settled {
    /// `receipt` is None if the bench has never had the command.
    pub fn by(receipt: Option<&Receipt>) -> Self {
        let result = receipt.map_or_else(AttemptResult::never_ran, AttemptResult::of);
        let resolution = receipt.and_then(|it| it.vendor.resolution.as_ref());
        let message = match (resolution, &result.error) {
            (Some(resolution), _) => resolution.to_string(),
            (None, Some(error)) => format!("its bench has since found: {}", error.message),
            (None, None) => "its bench has since found that it took effect".to_owned(),
        };
        Self { result, message }
    }
}

/// What a list of plans says of the open question.
pub fn in_brief(entry: &PlanEntry) -> Option<PlanQuestion> {
    let (kind, attempt) = entry.progress.question()?;
    Some(PlanQuestion {
        number: entry.progress.question_number(),
        step: entry.spec.plan.path(&attempt.at),
        kind: match kind {
            QuestionKind::Failed => StepTrouble::Failed,
            QuestionKind::Unknown => StepTrouble::Unknown,
        },
        undo: attempt.is_undo,
        command_id: attempt.command_id,
        command: None,
        finding: None,
        answers: Vec::new(),
    })
}

pub fn in_full(entry: &PlanEntry, state: &State, settled: Option<Settled>) -> Option<PlanQuestion> {
    let (plan, brief) = (&entry.spec.plan, in_brief(entry)?);
    // A decision takes the bench's finding over first, so the answers are worked out with it.
    let mut progress = PlanProgress::clone(&entry.progress);
    let number = progress.question()?.1.number;
    let finding = settled.and_then(|Settled { result, message }| {
        let attempt = progress
            .attempts
            .iter_mut()
            .find(|it| it.number == number)?;
        attempt.status = result.status;
        attempt.error = result.error.or(attempt.error.take());
        let status = result.status;
        Some(SettledOutcome { status, message })
    });
    let (kind, attempt) = progress.question()?;

    let command = |at: &Position, is_undo| planned_command(plan, &progress, at, is_undo, state);
    let own = command(&attempt.at, attempt.is_undo);
    let undos: Vec<_> = progress.undos_to_send(plan).collect();
    let mut answers = ways_on(kind, attempt);
    answers.push(PlanAnswer {
        decision: PlanDecision::Compensate,
        effect: compensation(plan, &progress, &undos),
        sends: (undos.iter().take(MAX_UNDOS_SHOWN))
            .filter_map(|at| command(at, true))
            .collect(),
    });
    answers.push(answer(PlanDecision::Halt, HALT));
    answers.retain(|it| {
        let allowed = progress.check_choice(brief.number, choice(it.decision));
        allowed.is_ok()
    });
    Some(PlanQuestion {
        command: own,
        finding,
        answers,
        ..brief
    })
}

fn answer(decision: PlanDecision, effect: impl Into<String>) -> PlanAnswer {
    PlanAnswer {
        decision,
        effect: effect.into(),
        sends: Vec::new(),
    }
}

/// The answers with which the plan goes on.
fn ways_on(kind: QuestionKind, attempt: &Attempt) -> Vec<PlanAnswer> {
    let (what, retry, skip) = match attempt.is_undo {
        true => (
            "undo",
            "Sends this undo. The step itself does not run again.",
            "Leaves the step as it is, not undone, and goes on with the other undos.",
        ),
        false => (
            "step",
            "Runs the step again, in full.",
            "Goes on without the step. The plan can then only end as failed.",
        ),
    };
    match (kind, attempt.status) {
        (QuestionKind::Unknown, Status::Unknown) => {
            let did = format!("You attest that the {what} took effect. The plan goes on.");
            let did_not = format!("You attest that the {what} did not take effect.");
            vec![
                answer(PlanDecision::Continue, did),
                answer(PlanDecision::Retry, format!("{did_not} {retry}")),
                answer(PlanDecision::Skip, format!("{did_not} {skip}")),
            ]
        }
        (QuestionKind::Unknown, Status::Completed) => {
            vec![answer(PlanDecision::Continue, "The plan goes on.")]
        }
        _ => vec![
            answer(PlanDecision::Retry, retry),
            answer(PlanDecision::Skip, skip),
        ],
    }
}

fn compensation(plan: &Plan, progress: &PlanProgress, undos: &[&Position]) -> String {
    let paths: Vec<_> = undos.iter().map(|at| plan.path(at)).collect();
    let undone = match paths.is_empty() {
        true => "Undoes nothing".to_owned(),
        false => format!("Undoes {}", step_list(&paths)),
    };
    let staying = progress.effects_left(plan, |at| undos.contains(&at));
    let staying = match staying.is_empty() {
        true => String::new(),
        false => format!(" It cannot undo {}.", step_list(&staying)),
    };
    format!("{undone}, and ends the plan as failed.{staying}")
}

/// None for a step that sends no command, or whose input cannot be computed.
fn planned_command(
    plan: &Plan,
    progress: &PlanProgress,
    at: &Position,
    is_undo: bool,
    state: &State,
) -> Option<PlannedCommand> {
    let step = &plan.steps[at.step];
    let (device_id, action) = (step.device()?, step.action(is_undo)?);
    let input = progress.in_scope(plan, at, is_undo, |scope| scope.input(action));
    let input = input.ok()?;
    let (class, resource) = (&action.capability_id, action.resource.as_ref());
    let schema = state.directory.get(device_id).and_then(|device| {
        if *class == CapabilityId::CONFIGURE {
            return Some(&device.description.resource(resource?)?.state_schema);
        }
        find_binding(device, class, resource)?.input_schema.as_ref()
    });
    let units = schema.map(|schema| units_in(schema, &|name| input.get(name).is_some()));
    Some(PlannedCommand {
        step: plan.path(at),
        device_id: device_id.clone(),
        capability_id: class.clone(),
        units: units.unwrap_or_default(),
        input,
    })
}
