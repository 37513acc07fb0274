//! The receipts that the leader writes about a plan while it runs.

use std::collections::BTreeSet;
use std::sync::Arc;

use fabric_plan::Work;
use fabric_schemas::catalogue::UNIT;
use fabric_schemas::reading::Reading;
use fabric_schemas::receipt::{Cancellation, Receipt, Status};
use fabric_schemas::step::StepMark;
use fabric_schemas::{DeviceId, json};
use serde_json::{Value, json};

use super::io::Io;
use super::readings::Reader;
use crate::acts::ClusterAct;
use crate::plan_receipts::STEP_CLASS;
use crate::state::{APPROVAL_REQUESTED, Approval, Attempt, AttemptResult, PlanEntry, PlanSpec};

const STARTED: &str = "x-cap.labfabric.plan_started.v1";
pub const PLAN_WAITING: &str = "x-cap.labfabric.plan_waiting.v1";

fn receipt(spec: &PlanSpec, act: &ClusterAct, io: &mut Io) -> Receipt {
    let by = spec.session.principal.clone();
    spec.claim(io.out.receipt(act, by, io.cx), None)
}

fn step_receipt(spec: &PlanSpec, device: Option<&DeviceId>, input: Value, io: &mut Io) -> Receipt {
    let receipt = receipt(spec, &spec.act_on(STEP_CLASS, input), io);
    spec.claim(receipt, device)
}

pub(super) fn approval_requested(spec: &PlanSpec, approval: &Approval, io: &mut Io) -> Receipt {
    receipt(spec, &ClusterAct::of(APPROVAL_REQUESTED, approval), io)
}

pub(super) fn started(spec: &PlanSpec, leased: &BTreeSet<DeviceId>, io: &mut Io) -> Receipt {
    let input = json!({
        "name": spec.plan.name,
        "lease": spec.lease,
        "device_ids": leased,
        "responsible": spec.session.responsible,
    });
    receipt(spec, &spec.act_on(STARTED, input), io)
}

/// The attempt waits for a person: to do its step, or to decide about it.
pub(super) fn waiting(entry: &PlanEntry, attempt: &Attempt, io: &mut Io) -> Receipt {
    let PlanEntry { spec, progress } = entry;
    let (kind, message) = match &spec.plan.steps[attempt.at.step].work {
        Work::Person { message, .. } if attempt.is_running() => {
            let text = progress.in_scope(&spec.plan, &attempt.at, false, |it| it.text(message));
            (Value::from("person"), text.ok())
        }
        _ => (
            json::to_value(&progress.question().map(|(kind, _)| kind)),
            attempt.error.as_ref().map(|it| it.message.clone()),
        ),
    };
    let input = json!({
        "name": spec.plan.name,
        "step": spec.plan.path(&attempt.at),
        "undo": attempt.is_undo,
        "kind": kind,
        "message": message,
    });
    receipt(spec, &spec.act_on(PLAN_WAITING, input), io)
}

/// The reading that ended an `until`. Those before it are not kept.
pub(super) fn reached(
    spec: &PlanSpec,
    reader: &Reader,
    reading: &Reading,
    mark: &Arc<StepMark>,
    io: &mut Io,
) -> Receipt {
    let device = io.cx.state.directory.get(&reader.device);
    let resource = device.and_then(|it| it.description.resource(&reader.resource));
    let mut readings = json::to_value(&reading.fabric.readings);
    for (field, noted) in readings.as_object_mut().into_iter().flatten() {
        if let Some(unit) = resource.and_then(|it| it.state_schema["properties"][field].get(UNIT)) {
            noted["unit"] = unit.clone();
        }
    }
    let input = json!({"kind": "until", "device_id": reader.device, "resource": reader.resource});
    let mut receipt = step_receipt(spec, Some(&reader.device), input, io);
    receipt.output = Some(json!({
        "state": reading.state,
        "readings": readings,
        "observed_at": reading.sampled_at,
    }));
    receipt.vendor.fabric.step = Some(mark.clone());
    receipt
}

/// The cluster's receipt of an attempt that has ended, if it needs one: what went wrong is recorded
/// here unless a bench's receipt tells of it. `reached` is that of an `until` which got its reading.
pub(super) fn ended(
    entry: &PlanEntry,
    attempt: &Attempt,
    result: &AttemptResult,
    reached: Option<Receipt>,
    io: &mut Io,
) -> Option<Receipt> {
    let PlanEntry { spec, progress } = entry;
    let Some(error) = &result.error else {
        return reached;
    };
    let status = match result.status {
        // The command did its part, but one of the plan's outputs did not hold.
        Status::Completed => Status::Failed,
        _ if result.receipt_id.is_some() => return None,
        status => status,
    };
    let step = &spec.plan.steps[attempt.at.step];
    let kind = match step.work {
        Work::Command { .. } => "command",
        Work::Read { .. } => "read",
        Work::Until { .. } => "until",
        Work::DelayMs(_) => "delay",
        Work::Person { .. } => "person",
        _ => "check",
    };
    let input = json!({"kind": kind, "device_id": step.device()});
    let mut receipt = reached.unwrap_or_else(|| step_receipt(spec, step.device(), input, io));
    let mark = progress.in_scope(&spec.plan, &attempt.at, attempt.is_undo, |scope| {
        scope.mark(spec.id, attempt.number, attempt.is_undo)
    });
    receipt.vendor.fabric.step = Some(Arc::new(mark));
    receipt.status = status;
    if status == Status::Cancelled {
        receipt.cancellation = Some(Cancellation {
            requested_at: receipt.accepted_at,
            requested_by: spec.session.principal.id.clone(),
            reason: error.message.clone(),
            safe_state_achieved: false,
        });
    } else {
        receipt.error = Some(error.clone());
    }
    Some(receipt)
}
