//! `x-fabric.plans.decide`: an operator's answer, which settles an unknown outcome at its bench.

use fabric_facade::Errand;
use fabric_plan::PlanId;
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError};
use serde::Deserialize;
use serde_json::json;

use super::ending::goes_on;
use super::step::command_of;
use super::{Answer, CATCH_UP_WITHIN, Member};
use crate::state::{Command, Decided, Doubt, Ending, PlanChange, Ruling};

const DECIDED: &str = "x-cap.labfabric.plan_decided.v1";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    plan_id: PlanId,
    question: u32,
    decision: Ruling,
    reason: Reason,
}

impl Member {
    pub(in crate::member) async fn decide_plan(&self, errand: &Errand<'_>) -> Answer {
        let (params, by) = (errand.params::<Params>()?, &errand.caller.principal);
        let (id, question, ruling) = (params.plan_id, params.question, params.decision);
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let held = self.reach_plan(errand.caller, id).await?;
        let (charter, course) = (&held.charter, &held.course);
        let turn = course.check_ruling(question, ruling)?;
        let command = command_of(charter, turn).filter(|_| course.question == Some(Doubt::Unknown));
        let settled = match command {
            Some(command) => {
                let principal = by.clone();
                let command = CommandRef {
                    principal,
                    ..command
                };
                match self.settle(command, &params).await {
                    // Whatever has become of its bench, a plan can be ended.
                    Err(_) if matches!(ruling, Ruling::Halt | Ruling::Compensate) => None,
                    settled => Some(settled?),
                }
            }
            None => None,
        };
        let input = json!({
            "question": question,
            "step": charter.plan.steps[turn.step].name,
            "command_id": turn.command_id,
            "decision": ruling,
            "reason": params.reason,
        });
        let decided = Decided {
            question,
            ruling,
            settled,
        };
        let change = Command::Plan(PlanChange::Decide(id, Box::new(decided)));
        self.enact(change, &self.on_plan(charter, by, DECIDED, input))
            .await?;
        self.show_plan(id)
    }

    /// The bench's word. Where it has none, `continue` and `retry` give it the operator's.
    async fn settle(&self, command: CommandRef, params: &Params) -> Result<Ending, MhsError> {
        let Some(receipt) = self.find_command(&command).await? else {
            return Ok(Ending::never_ran());
        };
        if goes_on(&receipt) {
            let error = MhsError::new(Code::DeviceBusy, "the step's command is still running");
            return Err(error.remedy("Decide when it has ended."));
        }
        let applied = match (receipt.status, params.decision) {
            (Status::Unknown, Ruling::Continue) => true,
            (Status::Unknown, Ruling::Retry) => false,
            _ => return Ok(Ending::of(&receipt)),
        };
        let (device, reason) = (command.device_id.clone(), params.reason.to_string());
        let resolve = BenchCall::Resolve {
            command,
            applied,
            reason,
        };
        Ok(Ending::of(&self.ask_about(&device, resolve).await?))
    }
}
