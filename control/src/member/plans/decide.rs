//! `x-fabric.plans.decide`: an operator's answer, which settles an unknown outcome at its bench.

use fabric_control_core::state::is_still_running;
use fabric_control_core::state::{
    AttemptResult, Change, Choice, Decision, PlanChange, QuestionKind,
};
use fabric_facade::Errand;
use fabric_plan::PlanId;
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError};
use serde::Deserialize;
use serde_json::json;

use super::step::command_of;
use super::{Answer, CATCH_UP_WITHIN, Member};

const DECIDED: &str = "x-cap.labfabric.plan_decided.v1";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    plan_id: PlanId,
    question: u32,
    decision: Choice,
    reason: Reason,
}

impl Member {
    pub(in crate::member) async fn decide_plan(&self, errand: &Errand<'_>) -> Answer {
        let (params, by) = (errand.params::<Params>()?, &errand.caller.principal);
        let (id, question, choice) = (params.plan_id, params.question, params.decision);
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let held = self.reach_plan(errand.caller, id).await?;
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

    /// The bench's word. Where it has none, `continue` and `retry` give it the operator's.
    async fn settle(
        &self,
        command: CommandRef,
        params: &Params,
    ) -> Result<AttemptResult, MhsError> {
        let Some(receipt) = self.find_command(&command).await? else {
            return Ok(AttemptResult::never_ran());
        };
        if is_still_running(&receipt) {
            let error = MhsError::new(Code::DeviceBusy, "the step's command is still running");
            return Err(error.remedy("Decide when it has ended."));
        }
        let applied = match (receipt.status, params.decision) {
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
