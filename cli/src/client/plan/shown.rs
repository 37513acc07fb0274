//! Plans and preflight reports as a person reads them.

use std::collections::BTreeSet;

use fabric_facade::Document;
use fabric_facade::methods::{
    PersonTask, PlanList, PlanQuestion, PlanState, PlanView, PlannedCommand, PreflightReport,
    StepTrouble, StepView,
};
use fabric_plan::PlanId;
use fabric_schemas::MhsError;
use serde_json::Value;

use crate::client::access::{self, Context, paths};
use crate::client::failure::{Exit, Outcome};
use crate::client::output::{self, word};

fn error(error: Option<&MhsError>) -> String {
    error.map_or_else(String::new, |it| format!("{} ({})", it.message, it.code))
}

fn step_name(name: &str, is_undo: bool) -> String {
    let undo = if is_undo { "undo " } else { "" };
    format!("{undo}{name}")
}

fn progress(plan: &PlanView) -> String {
    format!("{} of {}", plan.steps_done, plan.steps_total)
}

/// Whom the plan waits for, and what that person can type.
pub fn waiting(plan: &PlanView) -> String {
    let tasks = plan.tasks.iter().map(|it| task(plan, it));
    let all = tasks.chain([obstacle(plan)]).filter(|it| !it.is_empty());
    all.collect::<Vec<_>>().join("; and ")
}

fn task(plan: &PlanView, task: &PersonTask) -> String {
    let PersonTask {
        number,
        step,
        message,
        enter,
    } = task;
    let values: String = enter
        .iter()
        .map(|(name, unit)| format!(" {name}=<{unit}>"))
        .collect();
    let confirm = format!(
        "labfabric plan confirm {}{values} --task {number}",
        plan.plan_id
    );
    format!("for a person to do step {step}: {message} (then `{confirm}`)")
}

fn obstacle(plan: &PlanView) -> String {
    let id = plan.plan_id;
    match (plan.state, &plan.paused, &plan.question) {
        (PlanState::Queued, ..) => "for its devices to be free and online".to_owned(),
        (PlanState::Paused, Some(tag), _) => {
            format!(
                "for `labfabric plan resume {id}`; {} paused it: {}",
                tag.by, tag.reason
            )
        }
        (PlanState::AwaitingApproval, ..) => format!(
            "for an operator's `labfabric approvals approve {}`",
            word(&plan.approval_id)
        ),
        (PlanState::AwaitingDecision, _, Some(question)) => format!(
            "for an operator's `labfabric plan decide {id} DECISION --question {} --reason …`, \
             because {}step {} {}",
            question.number,
            if question.undo { "the undo of " } else { "" },
            question.step,
            match question.kind {
                StepTrouble::Unknown => "had an unknown outcome",
                StepTrouble::Failed => "did not complete",
            }
        ),
        _ => String::new(),
    }
}

fn command(command: &PlannedCommand) -> String {
    let fields = command.input.as_object().into_iter().flatten();
    let fields = fields.map(|(name, value)| match command.units.get(name) {
        Some(unit) => format!("{name}={value} {unit}"),
        None => format!("{name}={value}"),
    });
    let (class, device) = (&command.capability_id, command.device_id.path());
    format!("{class} on {device}: {}", Vec::from_iter(fields).join(", "))
}

/// What the question is about, and what each decision would do.
fn answers(question: &PlanQuestion) -> Vec<String> {
    let about = if question.undo {
        "the undo is"
    } else {
        "the step is"
    };
    let mut rows = Vec::new();
    rows.extend((question.command.iter()).map(|it| [about.to_owned(), command(it)]));
    rows.extend((question.finding.iter()).map(|it| ["settled".to_owned(), it.message.clone()]));
    for answer in &question.answers {
        rows.push([word(&answer.decision), answer.effect.clone()]);
        rows.extend(answer.sends.iter().map(|it| [String::new(), command(it)]));
    }
    output::columns(rows)
}

pub fn plan(plan: &Document<PlanView>, json: bool) {
    if json {
        return output::json(plan);
    }
    output::line(format!("{}: {} {}", plan.state, plan.name, plan.revision));
    let facts = [
        ("plan", word(&plan.plan_id)),
        ("principal", word(&plan.principal)),
        ("steps", progress(plan)),
        ("waits", waiting(plan)),
        ("reason", error(plan.error.as_ref())),
    ];
    output::facts(facts.into_iter().filter(|(_, fact)| !fact.is_empty()));
    output::line("");
    output::table(
        ["STEP", "DEVICE", "STATE", "RESULT"],
        plan.steps.iter().map(step_row),
    );
    if let Some(question) = &plan.question {
        output::line("");
        answers(question).into_iter().for_each(output::line);
    }
}

/// For a command that returns while the plan is still tidying up.
pub fn still_to_come(id: PlanId, state: PlanState) -> Option<String> {
    (state == PlanState::Finalizing).then(|| {
        format!(
            "Its `finally` steps are still running; `labfabric plan follow {id}` waits for them."
        )
    })
}

fn step_row(step: &StepView) -> [String; 4] {
    let given = step.output.as_ref().unwrap_or(&Value::Null);
    let given = output::fields(given.get("applied").unwrap_or(given), &Value::Null);
    let mut result = vec![given, error(step.error.as_ref())];
    result.retain(|part| !part.is_empty());
    [
        step_name(&step.name, step.undo),
        paths(step.device_id.as_slice()),
        step.state.clone(),
        result.join("; "),
    ]
}

pub fn list(context: &Context, answer: &Document<PlanList>) -> Outcome {
    let header = ["PLAN", "NAME", "PRINCIPAL", "PRIORITY", "STATE", "STEPS"];
    let rows = answer.plans.iter().map(|plan| {
        [
            word(&plan.plan_id),
            word(&plan.name),
            word(&plan.principal),
            word(&plan.priority),
            word(&plan.state),
            progress(plan),
        ]
    });
    context.show(answer, |_| access::list("plans", header, rows))
}

pub fn report(report: &Document<PreflightReport>, json: bool) -> Exit {
    if json {
        output::json(report);
    } else {
        let steps = output::count(report.steps_total, "step");
        let found = output::count(report.problems.len(), "problem");
        output::line(format!(
            "Preflight found {found} in {steps}. Nothing acted."
        ));
        let problems = report.problems.iter().map(|it| {
            let is_undo = it.error.details.get("undo") == Some(&Value::Bool(true));
            let step = step_name(&word(&it.step), is_undo);
            ["  PROBLEM".to_owned(), step, error(Some(&it.error))]
        });
        let notes = report.notes.iter().map(|it| {
            let kind = format!("  {}", word(&it.kind));
            [kind, word(&it.step), it.message.clone()]
        });
        (output::columns(problems.chain(notes)).into_iter()).for_each(output::line);
        output::line(&report.disclaimer);
    }
    match report.problems.is_empty() {
        true => Exit::Success,
        false => Exit::Refused,
    }
}

/// Says on stderr, once each, what has happened to a plan that is under way.
#[derive(Default)]
pub struct ProgressPrinter {
    /// The numbers of those ended attempts that the plan still shows.
    told: BTreeSet<usize>,
    waiting: String,
}

impl ProgressPrinter {
    pub fn tell(&mut self, plan: &PlanView) {
        let ended = plan.steps.iter().filter(|step| step.ended_at.is_some());
        let told = std::mem::replace(
            &mut self.told,
            ended.clone().filter_map(|it| it.number).collect(),
        );
        for step in ended.filter(|step| step.number.is_some_and(|it| !told.contains(&it))) {
            let name = step_name(&step.name, step.undo);
            let cause = error(step.error.as_ref());
            output::note(format!("{}: {name} {cause}", step.state).trim_end());
        }
        let now = waiting(plan);
        if now != self.waiting && !now.is_empty() {
            output::note(format!("Waiting {now}"));
            plan.question
                .iter()
                .flat_map(answers)
                .for_each(output::note);
        }
        self.waiting = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_that_is_finalizing_points_to_follow() {
        let id = PlanId::from_u128(7);
        let note = still_to_come(id, PlanState::Finalizing).unwrap();
        assert!(note.contains(&format!("`labfabric plan follow {id}`")));
        assert_eq!(still_to_come(id, PlanState::Cancelled), None);
    }
}
