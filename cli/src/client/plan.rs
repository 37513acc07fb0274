//! `labfabric plan`.

mod around;
mod shown;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use fabric_access::quota::MAX_PRIORITY;
use fabric_plan as plan;
use fabric_plan::{Plan, PlanId};
use fabric_schemas::{EndpointId, MhsError, Object};
use fabric_source::Source;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

pub use self::around::{show_waiting, waiting_for_people};
use self::shown::Commentary;
use super::Failure;
use super::access::{Desk, items};
use super::directory::Directory;
use super::failure::{Exit, Outcome};
use super::input::Typed;
use super::interrupt::Interrupts;
use super::labels::Labelled;
use super::output::{self, word};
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
    /// End a plan: what it has on goes to the safe state, unless that is held; nothing is undone
    Cancel(Steer),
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

#[derive(clap::Args, Serialize)]
pub struct Steer {
    #[arg(value_name = "ID")]
    plan_id: PlanId,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
}

#[derive(clap::Args, Serialize)]
pub struct Decide {
    #[arg(value_name = "ID")]
    plan_id: PlanId,
    decision: Decision,
    /// What you saw, for the record
    #[arg(long)]
    reason: String,
    /// Refuse unless this is still the open question [default: whichever is]
    #[arg(long, value_name = "NUMBER")]
    question: Option<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
enum Decision {
    /// Go on: an unknown step took effect, a failed one is skipped
    Continue,
    /// Run the step again: an unknown one did not take effect
    Retry,
    /// Undo the steps that acted, wholly or in part
    Compensate,
    /// End the plan
    Halt,
}

impl Plans {
    pub async fn run(&self, desk: &Desk) -> Outcome {
        let plan = match self {
            Self::Preflight(script) => {
                let (session, params) = script.open(desk).await?;
                let report = desk.ask("plans.preflight", params).await;
                session.leave().await;
                return Ok(shown::report(&report?, desk.json));
            }
            Self::Run(run) => return run.run(desk).await,
            Self::List => return shown::list(desk, &desk.ask("plans.list", json!({})).await?),
            Self::Follow { id } => return follow(desk, *id).await,
            Self::Show { id } => get(desk, *id).await?,
            Self::Pause(steer) => desk.ask("plans.pause", steer).await?,
            Self::Resume(steer) => desk.ask("plans.resume", steer).await?,
            Self::Cancel(steer) => desk.ask("plans.cancel", steer).await?,
            Self::Decide(decide) => decide.send(desk).await?,
        };
        shown::plan(&plan, desk.json);
        around::note_held(&desk.client, &plan).await;
        Ok(Exit::Success)
    }
}

async fn get(desk: &Desk, id: PlanId) -> Result<Value, MhsError> {
    (desk
        .client
        .call("x-fabric.plans.get", json!({ "plan_id": id })))
    .await
}

impl Script {
    /// A session on the plan's devices, and the params that name the plan in it.
    async fn open(&self, desk: &Desk) -> Result<(Session, Value), Failure> {
        let source = Source::read(&self.file, File::open(&self.file))?;
        let (document, labels) = (plan::read(&source)?, self.labelled.checked()?);
        let inputs = self.inputs_for(&document)?;
        let hello = desk.client.call("mhs.hello", json!({})).await?;
        let endpoint: EndpointId = fabric_facade::decode(&hello["endpoint_id"])?;
        let plan = Plan::compile(&document, &inputs, &endpoint).map_err(|flaws| {
            let flaws: Vec<_> = flaws.iter().map(ToString::to_string).collect();
            source.mistake(flaws.join("; "))
        })?;
        // The facility names a device that it lacks, together with the step.
        let mut devices = Directory::fetch(&desk.client).await?.select(&[])?;
        devices.retain(|id| plan.devices().contains(id));
        let session = Session::enter(&desk.client, None, &devices, &labels, None).await?;
        let params = json!({"session_id": session.id, "plan": document, "inputs": inputs});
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
    async fn run(&self, desk: &Desk) -> Outcome {
        let id = self.command_id.unwrap_or_else(PlanId::generate);
        let (session, params) = self.script.open(desk).await?;
        let submitted = self.submit(desk, id, params).await;
        session.leave().await;
        let receipt = match submitted? {
            Ok(receipt) => receipt,
            Err(report) => return Ok(shown::report(&report, desk.json)),
        };
        // Only the record remembers a plan that ended long ago.
        let is_forgotten = |error: MhsError| error.has_reason("plan_unknown");
        if receipt["replayed"] == true && get(desk, id).await.is_err_and(is_forgotten) {
            return super::receipt::show(&receipt, None, desk.json);
        }
        around::note_twin(&desk.client, id).await;
        match (self.detach, desk.json) {
            (true, true) => output::json(&receipt["output"]),
            (true, false) => output::line(id.to_string()),
            (false, _) => {
                output::note(format!("Plan {id}. It goes on if this command ends."));
                return follow(desk, id).await;
            }
        }
        Ok(Exit::Success)
    }

    /// The plan's receipt, or the report that kept it from being submitted.
    async fn submit(
        &self,
        desk: &Desk,
        id: PlanId,
        mut params: Value,
    ) -> Result<Result<Value, Value>, Failure> {
        // What a plan has done already must not count against a repeat of its call.
        let is_repeat = self.command_id.is_some() && get(desk, id).await.is_ok();
        if !self.no_preflight && !is_repeat {
            let report = desk.ask("plans.preflight", &params).await?;
            if !items(&report["problems"]).is_empty() {
                return Ok(Err(report));
            }
        }
        params["command_id"] = json!(id);
        params["priority"] = self.priority.into();
        params["deadline_ms"] = 1.into();
        let receipt = desk.client.call("mhs.composition.run", params).await;
        Ok(Ok(receipt.map_err(|error| {
            match error.details.get("command_id") {
                Some(_) => error.remedy(format!("Repeat it with --command-id {id}.")),
                None => error,
            }
        })?))
    }
}

impl Decide {
    async fn send(&self, desk: &Desk) -> Result<Value, Failure> {
        let mut params = json!(self);
        if self.question.is_none() {
            let plan = get(desk, self.plan_id).await?;
            params["question"] = plan["question"]["number"].clone();
            if params["question"].is_null() {
                let message = format!("the plan is {}, and asks nothing", word(&plan["state"]));
                return Err(Failure::usage(message, ""));
            }
        }
        desk.ask("plans.decide", params).await
    }
}

async fn follow(desk: &Desk, id: PlanId) -> Outcome {
    let mut interrupts = Interrupts::listen()?;
    let (mut commentary, mut heard) = (Commentary::default(), Instant::now());
    let to_its_end = async {
        loop {
            match get(desk, id).await {
                Ok(plan) if plan["ended_at"].is_string() => return Ok(plan),
                Ok(plan) => {
                    heard = Instant::now();
                    commentary.tell(&plan);
                }
                Err(error) if error.retryable && heard.elapsed() < PATIENCE => {}
                Err(error) => return Err(error),
            }
            sleep(ASK_EVERY).await;
        }
    };
    let plan = tokio::select! {
        plan = to_its_end => plan?,
        () = interrupts.next() => {
            let remedy = format!("To end it, run `labfabric plan cancel {id}`.");
            return Err(Failure::interrupted("the plan goes on", remedy));
        }
    };
    shown::plan(&plan, desk.json);
    around::note_held(&desk.client, &plan).await;
    Ok(match plan["state"] == "completed" {
        true => Exit::Success,
        false => Exit::Refused,
    })
}
