//! Plans and preflight reports as a person reads them.

use serde_json::Value;

use crate::client::access::{Desk, items, paths};
use crate::client::failure::{Exit, Outcome};
use crate::client::output::{self, word};

fn error(error: &Value) -> String {
    match error.is_null() {
        true => String::new(),
        false => format!("{} ({})", word(&error["message"]), word(&error["mhs_code"])),
    }
}

fn step_name(step: &Value) -> String {
    let undo = if step["undo"] == true { "undo " } else { "" };
    format!("{undo}{}", word(&step["name"]))
}

fn progress(plan: &Value) -> String {
    format!("{} of {}", plan["steps_done"], plan["steps_total"])
}

/// Whom the plan waits for, and what that person can type.
pub fn waiting(plan: &Value) -> String {
    let (id, question) = (word(&plan["plan_id"]), &plan["question"]);
    match word(&plan["state"]).as_str() {
        "queued" => "for its devices to be free and online".to_owned(),
        "paused" => {
            let (by, reason) = (word(&plan["paused"]["by"]), word(&plan["paused"]["reason"]));
            format!("for `labfabric plan resume {id}`; {by} paused it: {reason}")
        }
        "awaiting_approval" => format!(
            "for an operator's `labfabric approvals approve {}`",
            word(&plan["approval_id"])
        ),
        "awaiting_decision" => format!(
            "for an operator's `labfabric plan decide {id} DECISION --question {} --reason …`, \
             because step {} {}",
            question["number"],
            word(&question["step"]),
            match question["kind"] == "unknown" {
                true => "had an unknown outcome",
                false => "did not complete",
            }
        ),
        _ => String::new(),
    }
}

pub fn plan(plan: &Value, json: bool) {
    if json {
        return output::json(plan);
    }
    let field = |name: &str| word(&plan[name]);
    let (name, revision) = (field("name"), field("revision"));
    output::line(format!("{}: {name} {revision}", field("state")));
    let facts = [
        ("plan", field("plan_id")),
        ("principal", field("principal")),
        ("steps", progress(plan)),
        ("waits", waiting(plan)),
        ("reason", error(&plan["error"])),
    ];
    output::facts(facts.into_iter().filter(|(_, fact)| !fact.is_empty()));
    output::line("");
    let row = |step: &Value| {
        let result = step["output"].get("applied").unwrap_or(&step["output"]);
        let mut result = vec![output::fields(result, &Value::Null), error(&step["error"])];
        result.retain(|part| !part.is_empty());
        let result = result.join("; ");
        let device = paths(&step["device_id"]);
        [step_name(step), device, word(&step["state"]), result]
    };
    let rows = items(&plan["steps"]).iter().map(row);
    output::table(["STEP", "DEVICE", "STATE", "RESULT"], rows);
}

pub fn list(desk: &Desk, answer: &Value) -> Outcome {
    let header = ["PLAN", "NAME", "PRINCIPAL", "PRIORITY", "STATE", "STEPS"];
    desk.show_list(answer, "plans", header, |plan| {
        let [id, name, principal, priority, state] =
            ["plan_id", "name", "principal", "priority", "state"].map(|key| word(&plan[key]));
        [id, name, principal, priority, state, progress(plan)]
    })
}

pub fn report(report: &Value, json: bool) -> Exit {
    let (problems, notes) = (items(&report["problems"]), items(&report["notes"]));
    if json {
        output::json(report);
    } else {
        let steps = output::count(report["steps_total"].as_u64().unwrap_or(0), "step");
        let found = output::count(problems.len(), "problem");
        output::line(format!(
            "Preflight found {found} in {steps}. Nothing acted."
        ));
        let row = |of: &Value, kind: String, text: String| {
            let of_undo = of["error"]["details"]["undo"] == true;
            let undo = if of_undo { "undo " } else { "" };
            [
                format!("  {kind}"),
                format!("{undo}{}", word(&of["step"])),
                text,
            ]
        };
        let problems = (problems.iter()).map(|it| row(it, "PROBLEM".into(), error(&it["error"])));
        let notes = (notes.iter()).map(|it| row(it, word(&it["kind"]), word(&it["message"])));
        (output::columns(problems.chain(notes)).into_iter()).for_each(output::line);
        output::line(word(&report["disclaimer"]));
    }
    match problems {
        [] => Exit::Success,
        _ => Exit::Refused,
    }
}

/// Says on stderr, once each, what has happened to a plan that is under way.
#[derive(Default)]
pub struct Commentary {
    steps_told: usize,
    waiting: String,
}

impl Commentary {
    pub fn tell(&mut self, plan: &Value) {
        let untold = items(&plan["steps"]).iter().skip(self.steps_told);
        for step in untold.take_while(|step| step["ended_at"].is_string()) {
            let (state, cause) = (word(&step["state"]), error(&step["error"]));
            output::note(format!("{state}: {} {cause}", step_name(step)).trim_end());
            self.steps_told += 1;
        }
        let now = waiting(plan);
        if now != self.waiting && !now.is_empty() {
            output::note(format!("Waiting {now}"));
        }
        self.waiting = now;
    }
}
