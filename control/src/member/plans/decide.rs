//! `x-fabric.plans.decide`: an operator's answer, which settles an unknown outcome at its bench.

use fabric_control_core::state::is_still_running;
use fabric_control_core::state::{
    AttemptResult, Change, Choice, Decision, PlanChange, QuestionKind,
};
use fabric_facade::methods::{DecidePlan, PlanDecision, PlanView};
use fabric_facade::{AdminRequest, Handler};
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError};
use serde_json::json;

use super::step::command_of;
use super::{CATCH_UP_WITHIN, Member};

const DECIDED: &str = "x-cap.labfabric.plan_decided.v1";

fn choice(decision: PlanDecision) -> Choice {
    match decision {
        PlanDecision::Continue => Choice::Continue,
        PlanDecision::Retry => Choice::Retry,
        PlanDecision::Compensate => Choice::Compensate,
        PlanDecision::Halt => Choice::Halt,
    }
}

impl Member {
    /// The bench's word. Where it has none, `continue` and `retry` give it the operator's.
    async fn settle(
        &self,
        command: CommandRef,
        params: &DecidePlan,
    ) -> Result<AttemptResult, MhsError> {
        let Some(receipt) = self.find_command(&command).await? else {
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
        let (device, reason) = (command.device_id.clone(), params.reason.to_string());
        let resolve = BenchCall::Resolve {
            command,
            applied,
            reason,
        };
        Ok(AttemptResult::of(&self.ask_about(&device, resolve).await?))
    }
}

impl Handler<DecidePlan> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: DecidePlan,
    ) -> Result<PlanView, MhsError> {
        let by = &request.caller.principal;
        let (id, question, choice) = (params.plan_id, params.question, choice(params.decision));
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let held = self.reach_plan(request.caller, id).await?;
        let (spec, progress) = (&held.spec, &held.progress);
        let attempt = progress.check_choice(question, choice)?;
        let command =
            command_of(spec, attempt).filter(|_| progress.question == Some(QuestionKind::Unknown));
        let resolved = match command {
            Some(command) => {
                let principal = by.clone();
                let command = CommandRef {
                    principal,
                    ..command
                };
                match self.settle(command, &params).await {
                    // Whatever has become of its bench, a plan can be ended.
                    Err(_) if matches!(choice, Choice::Halt | Choice::Compensate) => None,
                    resolved => Some(resolved?),
                }
            }
            None => None,
        };
        let input = json!({
            "question": question,
            "step": spec.plan.steps[attempt.step].name,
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
        self.enact(change, &self.on_plan(spec, by, DECIDED, input))
            .await?;
        self.show_plan(id)
    }
}
