//! The tools for plans. None of them decides what a plan has asked a person.

use std::collections::BTreeSet;
use std::convert::Infallible;

use fabric_plan::Plan;
use fabric_schemas::{Code, CommandId, MhsError, Object};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Projection;
use super::advice::in_words;
use super::command::{Controls, chosen_id};
use super::host::{Host, POLL, Patience};
use super::reply::{Answer, Reply};
use super::sessions::Scope;
use fabric_facade::invalid_param;

#[derive(Deserialize)]
pub struct Submission {
    plan: Value,
    inputs: Option<Object>,
    priority: Option<u64>,
}

#[derive(Deserialize)]
pub struct Request {
    /// The tool's schema has held it to the methods that an agent may call.
    action: String,
    plan_id: Option<String>,
    reason: Option<String>,
}

/// A plan that has ended without completing is an error, as its receipt is.
fn shown(plan: Value) -> Reply {
    let (state, reply) = (plan["state"].as_str().unwrap_or_default(), Reply::of(&plan));
    if plan["ended_at"].is_null() || state == "completed" {
        return reply;
    }
    let (done, total) = (&plan["steps_done"], &plan["steps_total"]);
    let why = MhsError::deserialize(&plan["error"]).map(|error| in_words(&error));
    reply
        .and(&format!(
            "The plan did not finish: {done} of {total} steps were done. Its state is {state}."
        ))
        .and(&why.unwrap_or_default())
        .error_if(true)
}

impl Projection {
    pub(super) async fn preflight(&self, submission: Submission) -> Answer {
        let scope = self.scope_of_plan(&submission).await?;
        let params = json!({"plan": submission.plan, "inputs": submission.inputs});
        let report = self.call_within::<Value>(&scope, "x-fabric.plans.preflight", params);
        report.await.map(Reply::of)
    }

    pub(super) async fn run_plan(
        &self,
        submission: Submission,
        controls: Controls,
        host: &Host,
    ) -> Answer {
        let scope = self.scope_of_plan(&submission).await?;
        let session = self.session(&scope, false).await?;
        let inputs = submission.inputs.unwrap_or_default();
        let mut params = json!({"plan": submission.plan, "inputs": inputs});
        let attempt = self
            .begin(&session, &params, controls.chosen_id(host))
            .await?;
        let (id, wait_ms) = (
            attempt.command_id,
            controls.deadline_ms.unwrap_or(self.options.wait_ms),
        );
        params["priority"] = json!(submission.priority);
        params["command_id"] = json!(id);
        params["deadline_ms"] = attempt.deadline_ms(wait_ms).into();
        let run = async {
            host.still_waits()?;
            self.call_in(&session, "mhs.composition.run", params).await
        };
        let outcome = tokio::select! {
            receipt = run => receipt,
            never = self.narrate(id, host) => match never {},
        };
        let outcome = outcome.map_err(|error| match error.code {
            Code::OutcomeUnknown => error.detail("plan_id", id),
            _ => error,
        });
        let answer = self.answer(&attempt, &outcome, None).await;
        self.finish(attempt, &outcome, host).await;
        answer
    }

    pub(super) async fn plans(&self, request: Request, patience: Patience, host: &Host) -> Answer {
        let method = format!("x-fabric.plans.{}", request.action);
        let result = match (
            request.action.as_str(),
            request.plan_id.as_deref().map(chosen_id),
        ) {
            ("list", _) => self.call::<Value>(&method, json!({})).await,
            (_, None) => Err(invalid_param("plan_id", "this action needs it")),
            ("get", Some(id)) => {
                return host
                    .wait(&patience, || self.look_at_plan(id, host))
                    .await
                    .map(shown);
            }
            (_, Some(id)) => {
                self.call(&method, json!({"plan_id": id, "reason": request.reason}))
                    .await
            }
        };
        result.map(Reply::of)
    }

    async fn narrate(&self, id: CommandId, host: &Host) -> Infallible {
        while host.wants_progress() {
            sleep(POLL).await;
            // The run's own answer reports whatever is wrong.
            drop(self.look_at_plan(id, host).await);
        }
        std::future::pending().await
    }

    /// The plan, and whether it has ended.
    async fn look_at_plan(&self, id: CommandId, host: &Host) -> Result<(Value, bool), MhsError> {
        let plan: Value = self
            .call("x-fabric.plans.get", json!({"plan_id": id}))
            .await?;
        if let (Some(done), Some(state)) = (plan["steps_done"].as_f64(), plan["state"].as_str()) {
            host.report(done, plan["steps_total"].as_f64(), state.to_owned())
                .await;
        }
        let has_ended = !plan["ended_at"].is_null();
        Ok((plan, has_ended))
    }

    /// The devices that the steps name, as far as the token sees them. What is wrong with the
    /// document is left to the endpoint, which lists all of it.
    async fn scope_of_plan(&self, submission: &Submission) -> Result<Scope, MhsError> {
        let inputs = submission.inputs.clone().unwrap_or_default();
        let plan = Plan::compile(&submission.plan, &inputs, &self.endpoint_id);
        let mut named: BTreeSet<_> = plan.iter().flat_map(Plan::devices).cloned().collect();
        let known = self.device_ids().await?;
        named.retain(|id| known.contains(id));
        match named.is_empty() {
            true => self.any_scope(false).await,
            false => Ok(Scope::reserving(named)),
        }
    }
}
