//! The tools for plans. None of them decides what a plan has asked a person.

use std::collections::BTreeSet;
use std::convert::Infallible;

use fabric_plan::{LANGUAGE, Plan};
use fabric_schemas::{Code, CommandId, Digest, MhsError, Object};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Projection;
use super::advice::describe_error;
use super::command::{ControlArguments, chosen_id};
use super::host::{Host, POLL, WaitArgument};
use super::reply::{Answer, Reply};
use super::results::keep_notable_steps;
use super::sessions::Scope;
use super::summary::summarise_arrays;
use fabric_facade::invalid_param;
use fabric_facade::methods::{
    CancelPlan, GetPlan, ListPlans, PausePlan, PlanState, PlanView, PreflightPlan, ResumePlan,
    RunPlan,
};
use fabric_facade::{Document, IntoRequest, parse_param};

#[derive(Deserialize)]
pub struct Submission {
    plan: Value,
    inputs: Option<Object>,
    priority: Option<u64>,
}

#[derive(Deserialize)]
pub struct Request {
    action: Action,
    plan_id: Option<String>,
    reason: Option<String>,
}

/// An agent may not decide what a plan has asked a person.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    List,
    Get,
    Pause,
    Resume,
    Cancel,
}

/// It would take a tenth of the tool list, so a model asks for it when it has a plan to write.
pub fn language() -> Reply {
    Reply::of(json!({ "language": LANGUAGE }))
}

fn brief(plan: &Document<PlanView>) -> Reply {
    let mut shown = plan.json.clone();
    if let Some(steps) = shown.get_mut("steps") {
        keep_notable_steps(steps);
    }
    summarise_arrays(&mut shown);
    Reply::of(shown)
}

/// A plan that has ended without completing is an error, as its receipt is.
fn shown(plan: Document<PlanView>) -> Reply {
    let reply = brief(&plan);
    let PlanView {
        state,
        steps_done: done,
        steps_total: total,
        ..
    } = plan.typed;
    if plan.ended_at.is_none() || state == PlanState::Completed {
        return reply;
    }
    let said = format!(
        "The plan did not finish: {done} of {total} steps were done. Its state is {state}."
    );
    let why = plan.error.as_ref().map(describe_error).unwrap_or_default();
    reply.and(&said).and(&why).error_if(true)
}

impl Projection {
    pub(super) async fn preflight(&self, submission: Submission) -> Answer {
        let scope = self.scope_of_plan(&submission).await?;
        let preflight = PreflightPlan {
            plan: submission.plan,
            inputs: submission.inputs.unwrap_or_default(),
        };
        let report = self.call_within(&scope, preflight.verbatim());
        report.await.map(Reply::of)
    }

    pub(super) async fn run_plan(
        &self,
        submission: Submission,
        controls: ControlArguments,
        host: &Host,
    ) -> Answer {
        let scope = self.scope_of_plan(&submission).await?;
        let scope = scope.labelled(controls.labels.clone());
        let session = self.session(&scope, false).await?;
        let inputs = submission.inputs.unwrap_or_default();
        let asked = Digest::of_json(&json!({"plan": submission.plan, "inputs": inputs}));
        let priority = parse_param("priority", submission.priority.unwrap_or_default())?;
        let attempt = self
            .begin(&session, asked, controls.chosen_id(host))
            .await?;
        let id = attempt.command_id;
        let wait_ms = attempt.deadline_ms(controls.deadline_ms.unwrap_or(self.options.wait_ms));
        let params = RunPlan {
            command_id: id,
            plan: Some(submission.plan),
            composition_ref: None,
            inputs,
            priority,
        };
        let run = async {
            host.still_waits()?;
            self.call_in(&session, params.deadline_ms(wait_ms).verbatim())
                .await
        };
        let outcome = tokio::select! {
            receipt = run => receipt,
            never = self.report_plan_progress(id, host) => match never {},
        };
        let outcome = outcome.map_err(|error| match error.code {
            Code::OutcomeUnknown => error.detail("plan_id", id),
            _ => error,
        });
        let answer = self.answer(&attempt, &outcome, None).await;
        self.finish(attempt, &outcome, host).await;
        answer
    }

    pub(super) async fn plans(
        &self,
        request: Request,
        patience: WaitArgument,
        host: &Host,
    ) -> Answer {
        let named = request.plan_id.as_deref().map(chosen_id);
        let reason = || parse_param("reason", &request.reason);
        let steering = match (request.action, named) {
            (Action::List, _) => return self.call(ListPlans {}.verbatim()).await.map(Reply::of),
            (_, None) => return Err(invalid_param("plan_id", "this action needs it")),
            (Action::Get, Some(id)) => {
                let plan = host.wait(&patience, || self.poll_plan(id, host));
                let plan = plan.await?;
                return Ok(match plan.ended_at {
                    Some(_) => self.with_table(shown(plan), id).await,
                    None => shown(plan),
                });
            }
            (Action::Pause, Some(plan_id)) => {
                let reason = reason()?;
                PausePlan { plan_id, reason }.verbatim()
            }
            (Action::Resume, Some(plan_id)) => {
                let reason = reason()?;
                ResumePlan { plan_id, reason }.verbatim()
            }
            (Action::Cancel, Some(plan_id)) => {
                let reason = reason()?;
                CancelPlan {
                    plan_id,
                    reason,
                    skip_finally: false,
                }
                .verbatim()
            }
        };
        self.call(steering).await.map(|plan| brief(&plan))
    }

    async fn report_plan_progress(&self, id: CommandId, host: &Host) -> Infallible {
        while host.wants_progress() {
            sleep(POLL).await;
            // The run's own answer reports whatever is wrong.
            drop(self.poll_plan(id, host).await);
        }
        std::future::pending().await
    }

    /// The plan, and whether it has ended.
    async fn poll_plan(
        &self,
        id: CommandId,
        host: &Host,
    ) -> Result<(Document<PlanView>, bool), MhsError> {
        let plan = self.call(GetPlan { plan_id: id }.verbatim()).await?;
        let total = Some(plan.steps_total as f64);
        host.report(plan.steps_done as f64, total, plan.state.to_string())
            .await;
        let has_ended = plan.ended_at.is_some();
        Ok((plan, has_ended))
    }

    /// The devices that the steps name, as far as the token sees them. What is wrong with the
    /// document is left to the endpoint, which lists all of it.
    async fn scope_of_plan(&self, submission: &Submission) -> Result<Scope, MhsError> {
        let inputs = submission.inputs.clone().unwrap_or_default();
        let plan = Plan::compile(&submission.plan, &inputs, &self.endpoint_id);
        let mut named: BTreeSet<_> = plan
            .iter()
            .flat_map(Plan::session_devices)
            .cloned()
            .collect();
        let known = self.device_ids().await?;
        named.retain(|id| known.contains(id));
        match named.is_empty() {
            true => self.any_scope(false).await,
            false => Ok(Scope::reserving(named)),
        }
    }
}
