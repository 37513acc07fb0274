//! What a plan asks of a person: a decision, which may resolve an unknown outcome at its bench, or
//! to do a step.

use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::STEP_CLASS;
use fabric_control_core::runner::found_command;
use fabric_control_core::state::{
    AttemptResult, Change, Choice, Decision, PlanChange, QuestionKind, is_still_running,
    not_awaited,
};
use fabric_facade::methods::{ConfirmStep, DecidePlan, PlanDecision, PlanView};
use fabric_facade::{AdminRequest, Handler, invalid_param, owner, read_answer};
use fabric_plan::Work;
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError, Object, json};
use serde_json::json;

use super::view::{find_plan, show_plan};
use crate::recorder::Recorder;
use crate::runtime::{BenchLinks, Replica, Runtime};

const DECIDED: &str = "x-cap.labfabric.plan_decided.v1";

const ASK_BENCH_WITHIN: Duration = Duration::from_secs(10);

fn choice(decision: PlanDecision) -> Choice {
    match decision {
        PlanDecision::Continue => Choice::Continue,
        PlanDecision::Retry => Choice::Retry,
        PlanDecision::Compensate => Choice::Compensate,
        PlanDecision::Halt => Choice::Halt,
    }
}

pub struct Decisions {
    cluster: Arc<dyn Replica>,
    recorder: Recorder,
    benches: Arc<dyn BenchLinks>,
}

impl Decisions {
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            cluster: runtime.cluster.clone(),
            recorder: Recorder::new(runtime.cluster.clone()),
            benches: runtime.benches.clone(),
        }
    }

    /// Asks the bench what became of the command. If the bench does not know either, `continue`
    /// attests that it took effect, and `retry` that it did not.
    async fn resolve_unknown(
        &self,
        command: CommandRef,
        params: &DecidePlan,
    ) -> Result<AttemptResult, MhsError> {
        let bench = owner(&command.device_id)?;
        let get = BenchCall::GetCommand(command.clone());
        let found = self.benches.call(&bench, get, ASK_BENCH_WITHIN);
        let Some(receipt) = found_command(found.await.and_then(TryInto::try_into))? else {
            return Ok(AttemptResult::never_ran());
        };
        if is_still_running(&receipt) {
            let error = MhsError::new(Code::DeviceBusy, "the step's command is still running");
            return Err(error.remedy("Decide when it has ended."));
        }
        let applied = match (receipt.status, choice(params.decision)) {
            (Status::Unknown, Choice::Continue) => true,
            (Status::Unknown, Choice::Retry) => false,
            _ => return Ok(AttemptResult::of(&receipt)),
        };

        let resolve = BenchCall::Resolve {
            command,
            applied,
            reason: params.reason.to_string(),
        };
        let resolved = self.benches.call(&bench, resolve, ASK_BENCH_WITHIN).await?;
        Ok(AttemptResult::of(&read_answer(&resolved.try_into()?)?))
    }
}

impl Handler<DecidePlan> for Decisions {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: DecidePlan,
    ) -> Result<PlanView, MhsError> {
        let by = &request.caller.principal;
        let (id, question, choice) = (params.plan_id, params.question, choice(params.decision));
        self.cluster.catch_up().await?;
        let entry = find_plan(&self.cluster, request.caller, id).await?;
        let (spec, progress) = (&entry.spec, &entry.progress);
        let attempt = progress.check_choice(question, choice)?;
        let command = spec
            .command_of(attempt)
            .filter(|_| matches!(progress.question(), Some((QuestionKind::Unknown, _))));
        let resolved = match command {
            Some(command) => {
                let principal = by.clone();
                let command = CommandRef {
                    principal,
                    ..command
                };
                match self.resolve_unknown(command, &params).await {
                    // Whatever has become of its bench, a plan can be ended.
                    Err(_) if matches!(choice, Choice::Halt | Choice::Compensate) => None,
                    resolved => Some(resolved?.bounded(&spec.plan, attempt.at.step)),
                }
            }
            None => None,
        };
        let input = json!({
            "question": question,
            "step": spec.plan.path(&attempt.at),
            "command_id": attempt.command_id,
            "decision": choice,
            "reason": params.reason,
        });
        let decision = Decision {
            question,
            choice,
            resolved,
        };
        let change = Change::Plan(PlanChange::Decide(id, Box::new(decision)));
        self.recorder
            .commit(
                change,
                &self.recorder.receipt_on_plan(spec, by, DECIDED, input),
            )
            .await?;
        show_plan(&self.cluster, id)
    }
}

impl Handler<ConfirmStep> for Decisions {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: ConfirmStep,
    ) -> Result<PlanView, MhsError> {
        let ConfirmStep {
            plan_id,
            task,
            values,
            note,
        } = params;
        self.cluster.catch_up().await?;
        let entry = find_plan(&self.cluster, request.caller, plan_id).await?;
        let (spec, progress, plan) = (&entry.spec, &entry.progress, &entry.spec.plan);
        let attempt = progress.awaiting_person(plan).find(|it| it.number == task);
        let attempt = attempt.ok_or_else(|| not_awaited(task))?;
        let Work::Person { message, enter, .. } = &plan.steps[attempt.at.step].work else {
            return Err(not_awaited(task));
        };
        if !values.keys().eq(enter.keys()) {
            let wanted = enter
                .iter()
                .map(|(name, unit)| format!("`{name}` in {unit}"));
            let cause = match wanted.collect::<Vec<_>>().join(", ") {
                none if none.is_empty() => "the step asks for none".to_owned(),
                wanted => format!("the step asks for exactly {wanted}"),
            };
            return Err(invalid_param("values", &cause));
        }
        let (message, mark) = progress.in_scope(plan, &attempt.at, false, |scope| {
            (scope.text(message).ok(), scope.mark(plan_id, task, false))
        });
        let by = &request.caller.principal;
        let input = json!({"kind": "person", "message": message});
        let mut receipt = self.recorder.receipt_on_plan(spec, by, STEP_CLASS, input);
        let units = enter
            .iter()
            .map(|(name, unit)| (name.clone(), json!({ "unit": unit })));
        let readings = Object::from_iter(units);
        receipt.output =
            Some(json!({"state": values, "readings": readings, "by": by.id, "note": note}));
        receipt.vendor.fabric.step = Some(Arc::new(mark));
        let confirm = PlanChange::Confirm {
            plan: plan_id,
            attempt: task,
            output: json::to_value(&values),
        };
        self.recorder
            .commit(Change::Plan(confirm), &receipt)
            .await?;
        show_plan(&self.cluster, plan_id)
    }
}
