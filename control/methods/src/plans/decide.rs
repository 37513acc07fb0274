//! What a plan asks of a person: a decision, which may resolve an unknown outcome at its bench, or
//! to do a step.

use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::STEP_CLASS;
use fabric_control_core::runner::found_command;
use fabric_control_core::state::{
    Change, Choice, Decision, PlanChange, PlanEntry, QuestionKind, is_still_running, not_awaited,
};
use fabric_facade::methods::{ConfirmStep, DecidePlan, GetPlan, PlanDecision, PlanView};
use fabric_facade::{AdminRequest, Handler, invalid_param, owner, read_answer};
use fabric_plan::Work;
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, MhsError, Object, json};
use serde_json::json;

use super::question::{Settled, choice};
use super::view::{find_plan, show_plan, with_steps};
use crate::recorder::Recorder;
use crate::runtime::{BenchLinks, Replica, Runtime};

const DECIDED: &str = "x-cap.labfabric.plan_decided.v1";

const ASK_BENCH_WITHIN: Duration = Duration::from_secs(10);
/// A plan is shown without its bench's finding if that takes longer.
const SHOW_WITHIN: Duration = Duration::from_secs(2);

/// `continue` says that the step took effect, and `skip` that it did not. Neither may pass for the
/// other because somebody settled the outcome in the meantime.
fn check_against_finding(decision: PlanDecision, settled: &Settled) -> Result<(), MhsError> {
    let is_completed = settled.result.status == Status::Completed;
    let (reason, remedy) = match decision {
        PlanDecision::Continue if !is_completed => (
            "step_not_completed",
            "`retry` sends it again, and `skip` goes on without it.",
        ),
        PlanDecision::Skip if is_completed => ("step_completed", "`continue` goes on."),
        _ => return Ok(()),
    };
    let message = format!("the outcome is no longer unknown: {}", settled.message);
    Err(MhsError::new(Code::InvalidParams, message)
        .reason(reason)
        .remedy(remedy))
}

/// The command that the open question is about, if its outcome was unknown.
fn unknown_command(entry: &PlanEntry) -> Option<CommandRef> {
    match entry.progress.question()? {
        (QuestionKind::Unknown, attempt) => entry.spec.command_of(attempt),
        (QuestionKind::Failed, _) => None,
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

    /// None if the bench has never had the command.
    async fn ask_bench(
        &self,
        command: &CommandRef,
        within: Duration,
    ) -> Result<Option<Receipt>, MhsError> {
        let (bench, get) = (
            owner(&command.device_id)?,
            BenchCall::GetCommand(command.clone()),
        );
        let found = self.benches.call(&bench, get, within).await;
        found_command(found.and_then(TryInto::try_into))
    }

    /// How the outcome that the plan asks about has been settled, if its bench says that it has.
    async fn settled(&self, entry: &PlanEntry) -> Option<Settled> {
        let found = self
            .ask_bench(&unknown_command(entry)?, SHOW_WITHIN)
            .await
            .ok()?;
        let is_open = |it: &Receipt| it.status == Status::Unknown || it.status.is_in_progress();
        (!found.as_ref().is_some_and(is_open)).then(|| Settled::by(found.as_ref()))
    }

    /// Asks the bench what became of the command. If the bench does not know either, `continue`
    /// attests that it took effect, and `retry` and `skip` that it did not.
    async fn resolve_unknown(
        &self,
        command: CommandRef,
        params: &DecidePlan,
    ) -> Result<Settled, MhsError> {
        let bench = owner(&command.device_id)?;
        let Some(receipt) = self.ask_bench(&command, ASK_BENCH_WITHIN).await? else {
            return Ok(Settled::by(None));
        };
        if is_still_running(&receipt) {
            let error = MhsError::new(Code::DeviceBusy, "the step's command is still running");
            return Err(error.remedy("Decide when it has ended."));
        }
        let applied = match (receipt.status, params.decision) {
            (Status::Unknown, PlanDecision::Continue) => true,
            (Status::Unknown, PlanDecision::Retry | PlanDecision::Skip) => false,
            _ => return Ok(Settled::by(Some(&receipt))),
        };

        let resolve = BenchCall::Resolve {
            command,
            applied,
            reason: params.reason.to_string(),
        };
        let resolved = self.benches.call(&bench, resolve, ASK_BENCH_WITHIN).await?;
        let receipt: Receipt = read_answer(&resolved.try_into()?)?;
        Ok(Settled::by(Some(&receipt)))
    }
}

impl Handler<GetPlan> for Decisions {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: GetPlan,
    ) -> Result<PlanView, MhsError> {
        let entry = find_plan(&self.cluster, request.caller, params.plan_id).await?;
        let settled = self.settled(&entry).await;
        Ok(with_steps(
            &entry,
            &self.cluster.state(),
            settled,
            self.cluster.now(),
        ))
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
        let resolved = match unknown_command(&entry) {
            Some(command) => {
                let principal = by.clone();
                let command = CommandRef {
                    principal,
                    ..command
                };
                match self.resolve_unknown(command, &params).await {
                    // Whatever has become of its bench, a plan can be ended.
                    Err(_) if matches!(choice, Choice::Halt | Choice::Compensate) => None,
                    settled => {
                        let settled = settled?;
                        check_against_finding(params.decision, &settled)?;
                        Some(settled.result.bounded(&spec.plan, attempt.at.step))
                    }
                }
            }
            None => None,
        };
        let input = json!({
            "question": question,
            "step": spec.plan.path(&attempt.at),
            "command_id": attempt.command_id,
            "name": spec.plan.name,
            "undo": attempt.is_undo,
            "decision": params.decision,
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
