//! `labfabric plan`.

mod around;
mod shown;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use fabric_access::quota::MAX_PRIORITY;
use fabric_facade::methods::{
    CancelPlan, ConfirmStep, DecidePlan, GetPlan, Hello, ListPlans, PausePlan, PlanDecision,
    PlanState, PlanView, PreflightPlan, PreflightReport, ResumePlan, RunPlan,
};
use fabric_facade::{Document, IntoRequest, parse_param};
use fabric_plan as plan;
use fabric_plan::{Plan, PlanId};
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, MhsError, Object};
use fabric_source::Source;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

pub use self::around::{show_waiting, waiting_for_people};
use self::shown::ProgressPrinter;
use super::Failure;
use super::access::Context;
use super::directory::Directory;
use super::failure::{Exit, Outcome};
use super::input::Typed;
use super::interrupt::Interrupts;
use super::labels::Labelled;
use super::output::{self};
use super::session::Session;

const ASK_EVERY: Duration = Duration::from_millis(200);
/// How long following a plan outlasts a facility that does not answer.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Subcommand)]
pub enum Plans {
    /// Check a plan against the devices as they are now; nothing acts
    Preflight(Script),
    /// Check a plan, submit it and follow it; Ctrl-C leaves it running
    Run(Run),
    /// List your plans, or everyone's for an operator
    List,
    /// Show a plan and each of its steps
    Show { id: PlanId },
    /// Print a plan's steps as they end, until the plan does
    Follow { id: PlanId },
    /// Let the present step end, and begin no other; the plan keeps its lease
    Pause(Steer),
    /// Let a paused plan go on
    Resume(Steer),
    /// End a plan: its `finally` runs, and what it has on goes to the safe state, unless that is held
    Cancel {
        #[command(flatten)]
        steer: Steer,
        /// End it at once, without its `finally` steps
        #[arg(long)]
        skip_finally: bool,
    },
    /// As an operator, say that you have done the step that a plan waits for
    Confirm(Confirm),
    /// As an operator, say how a plan goes on after a failed step or an unknown outcome
    Decide(Decide),
}

#[derive(clap::Args)]
pub struct Script {
    /// The plan, in TOML or JSON
    file: PathBuf,
    /// Values in place of the plan's default inputs
    #[arg(value_name = "INPUT=VALUE")]
    words: Vec<String>,
    /// The same as a JSON object, or @FILE
    #[arg(long, value_name = "JSON")]
    inputs: Option<String>,
    #[command(flatten)]
    labelled: Labelled,
}

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    script: Script,
    /// Among plans that wait for the same device, the highest goes first
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=MAX_PRIORITY as i64))]
    priority: u8,
    /// The plan's id; repeating a run with it never starts a second plan
    #[arg(long, value_name = "ULID")]
    command_id: Option<PlanId>,
    /// Print the plan's id and return
    #[arg(long)]
    detach: bool,
    /// Submit it even if preflight would find problems; each step is still checked when it runs
    #[arg(long)]
    no_preflight: bool,
}

#[derive(clap::Args)]
pub struct Steer {
    #[arg(value_name = "ID")]
    plan_id: PlanId,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
}

#[derive(clap::Args)]
pub struct Decide {
    #[arg(value_name = "ID")]
    plan_id: PlanId,
    decision: Decision,
    /// What you saw, for the record
    #[arg(long)]
    reason: String,
    /// Refuse unless this is still the open question [default: whichever is]
    #[arg(long, value_name = "NUMBER")]
    question: Option<u32>,
}

#[derive(clap::Args)]
pub struct Confirm {
    #[arg(value_name = "ID")]
    plan_id: PlanId,
    /// The numbers that the step asks for
    #[arg(value_name = "NAME=NUMBER", value_parser = named_number)]
    values: Vec<(String, f64)>,
    /// Refuse unless this task still waits [default: the only one that does]
    #[arg(long, value_name = "NUMBER")]
    task: Option<usize>,
    /// What you saw, for the record
    #[arg(long)]
    note: Option<String>,
}

fn named_number(word: &str) -> Result<(String, f64), &'static str> {
    let (name, number) = word.split_once('=').unwrap_or_default();
    let number = number.trim().parse().ok().filter(|it: &f64| it.is_finite());
    Ok((
        name.to_owned(),
        number.ok_or("write NAME=NUMBER, with a point and no unit")?,
    ))
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Decision {
    /// Go on: an unknown step took effect, a failed one is skipped
    Continue,
    /// Go on without it: an unknown one did not take effect
    Skip,
    /// Send the step, or the undo that is asked about, again: an unknown one did not take effect
    Retry,
    /// Undo the steps that acted, wholly or in part
    Compensate,
    /// End the plan
    Halt,
}

impl Plans {
    pub async fn run(&self, context: &Context) -> Outcome {
        let plan = match self {
            Self::Preflight(script) => {
                let (session, params) = script.open(context).await?;
                let report = context.ask(params.in_session(&session.id)).await;
                session.leave().await;
                return Ok(shown::report(&report?, context.json));
            }
            Self::Run(run) => return run.run(context).await,
            Self::List => return shown::list(context, &context.ask(ListPlans {}).await?),
            Self::Follow { id } => return follow(context, *id).await,
            Self::Show { id } => get(context, *id).await?,
            Self::Pause(steer) => {
                let (plan_id, reason) = steer.checked()?;
                context.ask(PausePlan { plan_id, reason }).await?
            }
            Self::Resume(steer) => {
                let (plan_id, reason) = steer.checked()?;
                context.ask(ResumePlan { plan_id, reason }).await?
            }
            Self::Cancel {
                steer,
                skip_finally,
            } => {
                let (plan_id, reason) = steer.checked()?;
                let skip_finally = *skip_finally;
                context
                    .ask(CancelPlan {
                        plan_id,
                        reason,
                        skip_finally,
                    })
                    .await?
            }
            Self::Confirm(confirm) => confirm.send(context).await?,
            Self::Decide(decide) => decide.send(context).await?,
        };
        shown::plan(&plan, context.json);
        if let Some(note) = shown::still_to_come(plan.plan_id, plan.state) {
            output::note(note);
        }
        around::note_held(&context.client, &plan).await;
        Ok(Exit::Success)
    }
}

async fn get(context: &Context, plan_id: PlanId) -> Result<Document<PlanView>, MhsError> {
    context.client.send(GetPlan { plan_id }.verbatim()).await
}

impl Steer {
    fn checked(&self) -> Result<(PlanId, Option<Reason>), MhsError> {
        Ok((self.plan_id, parse_param("reason", &self.reason)?))
    }
}

impl Script {
    /// A session on the plan's devices, and the params that name the plan in it.
    async fn open(&self, context: &Context) -> Result<(Session, PreflightPlan), Failure> {
        let source = Source::read(&self.file, File::open(&self.file))?;
        let (document, labels) = (plan::read(&source)?, self.labelled.checked()?);
        let inputs = self.inputs_for(&document)?;
        let endpoint = context.client.send(Hello::default()).await?.endpoint_id;
        let plan = Plan::compile(&document, &inputs, &endpoint).map_err(|mistakes| {
            let mistakes: Vec<_> = mistakes.iter().map(ToString::to_string).collect();
            source.mistake(mistakes.join("; "))
        })?;
        // The facility names a device that it lacks, together with the step.
        let mut devices = Directory::fetch(&context.client).await?.select(&[])?;
        devices.retain(|id| plan.session_devices().contains(id));
        let entered = Session::enter(&context.client, None, &devices, &labels, None).await;
        let session = entered.map_err(|error| match error.code {
            Code::ModeMismatch => error.remedy(
                "To mix simulated devices with hardware, name them in the plan: simulated = [\"BENCH/DEVICE\"].",
            ),
            _ => error,
        })?;
        let params = PreflightPlan {
            plan: document,
            inputs,
        };
        Ok((session, params))
    }

    /// A word takes the type of the input's default.
    fn inputs_for(&self, document: &Value) -> Result<Object, Failure> {
        let (stray, typed) = Typed::split(&self.words, self.inputs.as_deref())?;
        if let Some(word) = stray.first() {
            let message = format!("{word:?} is not an input");
            return Err(Failure::usage(message, "Write INPUT=VALUE."));
        }
        let defaults = document["inputs"].as_object().into_iter().flatten();
        let types = defaults.map(|(name, default)| {
            let kind = match default {
                Value::String(_) => "string",
                Value::Number(_) => "number",
                Value::Bool(_) => "boolean",
                _ => "object",
            };
            (name.clone(), json!({ "type": kind }))
        });
        typed.complete(&json!({ "properties": Object::from_iter(types) }))
    }
}

impl Run {
    async fn run(&self, context: &Context) -> Outcome {
        let id = self.command_id.unwrap_or_else(PlanId::generate);
        let (session, params) = self.script.open(context).await?;
        let submitted = self.submit(context, id, &session, params).await;
        session.leave().await;
        let receipt = match submitted? {
            Ok(receipt) => receipt,
            Err(report) => return Ok(shown::report(&report, context.json)),
        };
        // Only the record remembers a plan that ended long ago.
        let is_forgotten = |error: MhsError| error.has_reason("plan_unknown");
        if receipt.replayed && get(context, id).await.is_err_and(is_forgotten) {
            return Ok(super::receipt::show(&receipt, None, context.json));
        }
        around::note_duplicate(&context.client, id).await;
        match (self.detach, context.json) {
            (true, true) => output::json(&receipt.output),
            (true, false) => output::line(id.to_string()),
            (false, _) => {
                output::note(format!("Plan {id}. It goes on if this command ends."));
                return follow(context, id).await;
            }
        }
        Ok(Exit::Success)
    }

    /// The plan's receipt, or the report that kept it from being submitted.
    async fn submit(
        &self,
        context: &Context,
        id: PlanId,
        session: &Session,
        params: PreflightPlan,
    ) -> Result<Result<Document<Receipt>, Document<PreflightReport>>, Failure> {
        // What a plan has done already must not count against a repeat of its call.
        let is_repeat = self.command_id.is_some() && get(context, id).await.is_ok();
        if !self.no_preflight && !is_repeat {
            let report = context.ask(params.clone().in_session(&session.id)).await?;
            if !report.problems.is_empty() {
                return Ok(Err(report));
            }
        }
        let run = RunPlan {
            command_id: id,
            plan: Some(params.plan),
            composition_ref: None,
            inputs: params.inputs,
            priority: self.priority,
        };
        let request = run.in_session(&session.id).deadline_ms(1);
        let receipt = context.client.send(request.verbatim()).await;
        Ok(Ok(receipt.map_err(|error| {
            match error.details.get("command_id") {
                Some(_) => error.remedy(format!("Repeat it with --command-id {id}.")),
                None => error,
            }
        })?))
    }
}

impl Decide {
    async fn send(&self, context: &Context) -> Result<Document<PlanView>, Failure> {
        let question = match self.question {
            Some(number) => number,
            None => {
                let plan = get(context, self.plan_id).await?;
                let Some(question) = &plan.question else {
                    let message = format!("the plan is {}, and asks nothing", plan.state);
                    return Err(Failure::usage(message, ""));
                };
                question.number
            }
        };
        let decision = match self.decision {
            Decision::Continue => PlanDecision::Continue,
            Decision::Skip => PlanDecision::Skip,
            Decision::Retry => PlanDecision::Retry,
            Decision::Compensate => PlanDecision::Compensate,
            Decision::Halt => PlanDecision::Halt,
        };
        let decide = DecidePlan {
            plan_id: self.plan_id,
            question,
            decision,
            reason: parse_param("reason", &self.reason)?,
        };
        context.ask(decide).await
    }
}

impl Confirm {
    async fn send(&self, context: &Context) -> Result<Document<PlanView>, Failure> {
        let task = match self.task {
            Some(number) => number,
            None => {
                let plan = get(context, self.plan_id).await?;
                let [only] = &plan.tasks[..] else {
                    let tasks = output::count(plan.tasks.len(), "task");
                    let message =
                        format!("the plan is {}, and has {tasks} for a person", plan.state);
                    let remedy = "`labfabric plan show` lists them, each with its --task.";
                    return Err(Failure::usage(message, remedy));
                };
                only.number
            }
        };
        let confirm = ConfirmStep {
            plan_id: self.plan_id,
            task,
            values: self.values.iter().cloned().collect(),
            note: parse_param("note", &self.note)?,
        };
        context.ask(confirm).await
    }
}

/// Asks until the plan has ended. `tell` gets every answer, the last included.
async fn watch<T, F: Future<Output = Result<T, MhsError>>>(
    mut ask: impl FnMut() -> F,
    mut tell: impl FnMut(&T),
    has_ended: impl Fn(&T) -> bool,
) -> Result<T, MhsError> {
    let mut heard = Instant::now();
    loop {
        match ask().await {
            Ok(plan) => {
                heard = Instant::now();
                tell(&plan);
                if has_ended(&plan) {
                    return Ok(plan);
                }
            }
            Err(error) if error.retryable && heard.elapsed() < PATIENCE => {}
            Err(error) => return Err(error),
        }
        sleep(ASK_EVERY).await;
    }
}

async fn follow(context: &Context, id: PlanId) -> Outcome {
    let mut interrupts = Interrupts::listen()?;
    let mut commentary = ProgressPrinter::default();
    let to_its_end = watch(
        || get(context, id),
        |plan| commentary.tell(plan),
        |plan| plan.ended_at.is_some(),
    );
    let plan = tokio::select! {
        plan = to_its_end => plan?,
        () = interrupts.next() => {
            let remedy = format!("To end it, run `labfabric plan cancel {id}`.");
            return Err(Failure::interrupted("the plan goes on", remedy));
        }
    };
    shown::plan(&plan, context.json);
    around::note_held(&context.client, &plan).await;
    Ok(match plan.state == PlanState::Completed {
        true => Exit::Success,
        false => Exit::Refused,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_answer_that_ends_a_plan_is_told_too() {
        let (mut steps_done, mut told) = (0, Vec::new());
        let ask = || {
            steps_done += 1;
            std::future::ready(Ok(steps_done))
        };
        let last = watch(ask, |it: &u8| told.push(*it), |it| *it == 2).await;
        assert_eq!((last.unwrap(), told), (2, vec![1, 2]));
    }
}
