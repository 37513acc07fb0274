//! A plan's own receipt, and those of what is done to a plan.

use fabric_control_core::state::{PlanEntry, PlanProgress, PlanSpec, Verdict, derive};
use fabric_plan::{CLASS, PlanId};
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::{Cancellation, Progress, Receipt, Status};
use fabric_schemas::{Code, CommandId, DeviceId, MhsError, OperationId, ReceiptId};
use fabric_schemas::{Timestamp, json};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Member, view};

#[derive(Serialize)]
struct Child<'a> {
    step: &'a str,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    undo: bool,
    device_id: Option<&'a DeviceId>,
    command_id: CommandId,
    receipt_id: Option<ReceiptId>,
    status: Status,
}

/// So the record answers for a plan that the state has forgotten.
fn final_id(plan: PlanId) -> ReceiptId {
    ReceiptId::from_u128(derive(plan, "receipt"))
}

fn children(held: &PlanEntry) -> Vec<Child<'_>> {
    let commands = held.progress.attempts.iter().filter_map(|attempt| {
        let step = &held.spec.plan.steps[attempt.step];
        Some(Child {
            step: &step.name,
            undo: attempt.is_undo,
            device_id: step.device(),
            command_id: attempt.command_id?,
            receipt_id: attempt.receipt_id,
            status: attempt.status,
        })
    });
    commands.collect()
}

/// Whether no step that was cut short left its device in doubt.
fn is_safe(progress: &PlanProgress) -> bool {
    let is_known = progress
        .attempts
        .iter()
        .all(|it| it.status != Status::Unknown);
    let cut_short = progress.failed_receipt.as_ref();
    is_known && cut_short.is_none_or(|it| it["cancellation"]["safe_state_achieved"] != false)
}

impl Member {
    pub(in crate::member) fn on_plan(
        &self,
        spec: &PlanSpec,
        by: &Principal,
        class: &'static str,
        mut input: Value,
    ) -> Receipt {
        input["plan_id"] = json!(spec.id);
        let mut receipt = self.account(by, class, input);
        receipt.vendor.fabric.labels = spec.session.labels.clone();
        receipt
    }

    /// None if there has been no plan with this id, as far back as the record goes.
    pub(super) async fn plan_receipt(&self, id: PlanId) -> Result<Option<Receipt>, MhsError> {
        let held = self.cluster.state().plans.get(&id).cloned();
        let drawn_up = held.as_ref().map(|held| self.receipt_of(held));
        if held.is_some_and(|held| held.is_live()) {
            return Ok(drawn_up);
        }
        let receipt_id = final_id(id);
        let found = self.cluster.with_record(move |it| it.find(receipt_id));
        let Some((run, place)) = found.await?.filter(|(run, _)| run.bench.is_none()) else {
            return Ok(drawn_up);
        };
        let receipt = serde_json::from_str(&run.receipts[place].1).map_err(|error| {
            let message = format!("the receipt of plan {id} cannot be read: {error}");
            MhsError::new(Code::Internal, message)
        })?;
        Ok(Some(Receipt {
            evidence: self.recorder.link_of(receipt_id).await,
            ..receipt
        }))
    }

    /// The final receipt of a plan that has its verdict, were it to end `at`.
    pub(super) fn closing_of(&self, held: &PlanEntry, at: Timestamp) -> Receipt {
        let mut ended = held.clone();
        std::sync::Arc::make_mut(&mut ended.progress).ended_at = Some(at);
        self.receipt_of(&ended)
    }

    fn receipt_of(&self, held: &PlanEntry) -> Receipt {
        let (spec, progress, state) = (&held.spec, &held.progress, self.cluster.state());
        let (plan, session) = (&spec.plan, &spec.session);
        let shown = view::of(held, &state, self.cluster.now());
        let input = json!({"plan": spec.document, "inputs": plan.inputs});
        let mut output = json!({
            "plan_id": spec.id,
            "name": plan.name,
            "revision": plan.revision,
            "composition_digest": spec.digest,
            "state": shown.state,
            "child_receipts": children(held),
        });
        if let Some(cause) = &shown.waits_for {
            output["waits_for"] = cause.as_str().into();
        }
        if let Some(failed) = &progress.failed_receipt {
            output["failed_receipt"] = failed.clone();
        }
        let step = progress
            .running()
            .map(|attempt| &plan.steps[attempt.step].name);
        let step = step.map(|name| format!(": {}", json::abridge(name, 160)));
        let mut receipt = Receipt {
            command_id: spec.id,
            operation_id: Some(OperationId::of_plan(spec.id)),
            mode: session.mode,
            status: progress
                .started_at
                .map_or(Status::Accepted, |_| Status::Running),
            accepted_at: spec.submitted_at,
            started_at: progress.started_at,
            ended_at: progress.ended_at,
            output: Some(output),
            progress: Some(Progress {
                percent: Some((shown.steps_done * 100 / shown.steps_total) as f64),
                ticks: Some(shown.steps_done as u64),
                message: Some(shown.state.to_string() + &step.unwrap_or_default()),
            }),
            ..session.claim(self.account(&session.principal, CLASS, input))
        };
        if let Some((status, error)) = view::outcome(held).filter(|_| !held.is_live()) {
            (receipt.receipt_id, receipt.status) = (final_id(spec.id), status);
            receipt.error = error.filter(|_| status != Status::Cancelled);
        }
        if let Some(Verdict::Cancelled(tag)) = &progress.verdict {
            receipt.cancellation = Some(Cancellation {
                requested_at: tag.at,
                requested_by: tag.by.clone(),
                reason: tag.reason.to_string(),
                safe_state_achieved: !held.is_live() && is_safe(progress),
            });
        }
        receipt
    }
}
