//! A plan's own receipt, and those of what is done to a plan.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_plan::{CLASS, PlanId};
use fabric_schemas::manifest::Mode;
use fabric_schemas::receipt::{Cancellation, Progress, Receipt, Status};
use fabric_schemas::{
    Code, CommandId, DeviceId, Digest, MhsError, OperationId, ReceiptId, Timestamp, json,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::acts::ClusterAct;
use crate::state::{PlanEntry, PlanSpec, Verdict, final_receipt_id};

/// The class of a step that no bench writes a receipt of: a person's, an `until`, or one that
/// went wrong elsewhere than at a bench.
pub const STEP_CLASS: &str = "x-cap.labfabric.plan_step.v1";

const MAX_STEP_NAME_CHARS: usize = 160;
const MAX_RESULTS: usize = 64;

#[derive(Serialize)]
struct Output<'a> {
    plan_id: PlanId,
    name: &'a str,
    revision: &'a str,
    composition_digest: Digest,
    state: &'a str,
    steps_done: usize,
    steps_total: usize,
    results: BTreeMap<String, Value>,
    child_receipts: Vec<Child<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waits_for: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failed_receipt: Option<&'a Value>,
}

#[derive(Serialize)]
struct Child<'a> {
    step: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    undo: bool,
    device_id: Option<&'a DeviceId>,
    command_id: CommandId,
    receipt_id: Option<ReceiptId>,
    status: Status,
}

impl PlanSpec {
    /// Something that is done to the plan. `input` is an object.
    pub fn act_on(&self, class: &'static str, mut input: Value) -> ClusterAct<'static> {
        input["plan_id"] = json!(self.id);
        ClusterAct::of(class, input)
    }

    /// Makes one of the cluster's receipts the plan's. It has the mode of the `device` that it
    /// tells of, or else the plan's.
    pub fn claim(&self, receipt: Receipt, device: Option<&DeviceId>) -> Receipt {
        let mode = match device.is_some_and(|it| self.session.simulated.contains(it)) {
            true => Mode::Simulated,
            false => self.session.mode,
        };
        Receipt {
            mode,
            ..self.session.claim(receipt)
        }
    }

    /// The run itself.
    pub fn own_act(&self) -> ClusterAct<'static> {
        ClusterAct::of(
            CLASS,
            json!({"plan": self.document, "inputs": self.plan.inputs}),
        )
    }
}

impl PlanEntry {
    /// How a plan that has its verdict ends. While a step's outcome is unknown, so is the
    /// plan's (P3).
    pub fn outcome(&self) -> Option<(Status, Option<MhsError>)> {
        let verdict = self.progress.verdict.as_ref()?;
        let mut attempts = self.progress.attempts.iter();
        if let Some(attempt) = attempts.find(|it| it.status == Status::Unknown) {
            let name = self.spec.plan.path(&attempt.at);
            let message =
                format!("the plan has ended, and the outcome of step `{name}` is unknown");
            let error = MhsError::new(Code::OutcomeUnknown, message)
                .detail("step", name)
                .detail("command_id", attempt.command_id);
            return Some((Status::Unknown, Some(error)));
        }
        Some(match verdict {
            Verdict::Completed => (Status::Completed, None),
            Verdict::Failed(cause) => (Status::Failed, Some(cause.clone())),
            Verdict::Cancelled(tag) => {
                let error = MhsError::new(Code::OutcomeAborted, format!("it was cancelled {tag}"));
                (Status::Cancelled, Some(error.reason("cancelled")))
            }
        })
    }

    /// The latest output of each step that has completed, by its name in the file.
    pub fn results(&self) -> BTreeMap<String, Value> {
        let mut results = BTreeMap::new();
        for attempt in self.progress.attempts.iter().rev() {
            let step = &self.spec.plan.steps[attempt.at.step];
            let is_result =
                step.has_output() && !attempt.is_undo && attempt.status == Status::Completed;
            if let Some(output) = attempt.output.as_ref().filter(|_| is_result)
                && results.len() < MAX_RESULTS
            {
                results
                    .entry(step.own_name().to_owned())
                    .or_insert_with(|| output.clone());
            }
        }
        results
    }

    /// The receipt of a plan that has not ended, and is in `state`. `blank` is a receipt of
    /// [`PlanSpec::own_act`].
    pub fn interim_receipt(&self, blank: Receipt, state: &str, waits_for: Option<&str>) -> Receipt {
        let Self { spec, progress } = self;
        let plan = &spec.plan;
        let output = Output {
            plan_id: spec.id,
            name: plan.name.as_str(),
            revision: &plan.revision,
            composition_digest: spec.digest,
            state,
            steps_done: progress.steps_done,
            steps_total: plan.steps_total(),
            results: self.results(),
            child_receipts: self.children(),
            waits_for,
            failed_receipt: progress.failed_receipt.as_ref(),
        };
        let message = match progress.running().next() {
            Some(attempt) => {
                let step = json::abridge(&plan.path(&attempt.at), MAX_STEP_NAME_CHARS);
                format!("{state}: {step}")
            }
            None => state.to_owned(),
        };
        let cancellation = match progress.verdict.as_ref().or(progress.ending.as_ref()) {
            Some(Verdict::Cancelled(tag)) => Some(Cancellation {
                requested_at: tag.at,
                requested_by: tag.by.clone(),
                reason: tag.reason.to_string(),
                safe_state_achieved: false,
            }),
            _ => None,
        };
        Receipt {
            command_id: spec.id,
            operation_id: Some(OperationId::of_plan(spec.id)),
            status: progress
                .started_at
                .map_or(Status::Accepted, |_| Status::Running),
            accepted_at: spec.submitted_at,
            started_at: progress.started_at,
            ended_at: None,
            output: Some(json::to_value(&output)),
            progress: Some(Progress {
                percent: Some((progress.steps_done * 100 / plan.steps_total().max(1)) as f64),
                ticks: Some(progress.steps_done as u64),
                message: Some(message),
            }),
            cancellation,
            ..spec.claim(blank, None)
        }
    }

    /// The receipt with which a plan that has its verdict ends `at` that time.
    pub fn final_receipt(&self, blank: Receipt, at: Timestamp, outputs_are_off: bool) -> Receipt {
        let (status, error) = self.outcome().unwrap_or((Status::Unknown, None));
        let mut receipt = Receipt {
            receipt_id: final_receipt_id(self.spec.id),
            status,
            error: error.filter(|_| status != Status::Cancelled),
            ended_at: Some(at),
            ..self.interim_receipt(blank, &status.to_string(), None)
        };
        let Self { spec, progress } = self;
        receipt.vendor.fabric.step = progress.stopped_at.as_ref().map(|at| {
            Arc::new(progress.in_scope(&spec.plan, at, false, |scope| {
                scope.mark(spec.id, progress.begun, false)
            }))
        });
        if let Some(cancellation) = &mut receipt.cancellation {
            let cut_short = self.progress.failed_receipt.as_ref();
            cancellation.safe_state_achieved = outputs_are_off
                && status != Status::Unknown
                && cut_short.is_none_or(|it| it["cancellation"]["safe_state_achieved"] != false);
        }
        receipt
    }

    fn children(&self) -> Vec<Child<'_>> {
        let commands = self.progress.attempts.iter().filter_map(|attempt| {
            let step = &self.spec.plan.steps[attempt.at.step];
            Some(Child {
                step: self.spec.plan.path(&attempt.at),
                undo: attempt.is_undo,
                device_id: step.device(),
                command_id: attempt.command_id?,
                receipt_id: attempt.receipt_id,
                status: attempt.status,
            })
        });
        commands.collect()
    }
}
