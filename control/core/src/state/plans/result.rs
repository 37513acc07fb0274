//! What the cluster keeps of a step's end. All of it is bounded: the receipt has the rest.

use std::collections::BTreeSet;

use fabric_plan::Plan;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, MhsError, Object, json};
use serde_json::Value;

use super::AttemptResult;
use super::attempts::HOLDS;

const MAX_OUTPUT_BYTES: usize = 1024;
/// Of the members of an output that the plan's expressions use, beside the others.
const MAX_USED_BYTES: usize = 4096;
const MAX_RECEIPT_BYTES: usize = 16 * 1024;
const MAX_MESSAGE_CHARS: usize = 400;

/// Whether the command is still at work. One that outlasts its deadline is `unknown` meanwhile.
pub fn is_still_running(receipt: &Receipt) -> bool {
    let is_overtaken = |error: &MhsError| error.has_reason("deadline_exceeded");
    receipt.status.is_in_progress()
        || receipt.status == Status::Unknown && receipt.error.as_ref().is_some_and(is_overtaken)
}

/// The smallest members, as many as fit.
fn abridge(members: Object, max_bytes: usize) -> Object {
    let sized = members
        .into_iter()
        .map(|it| (json::canonical(&it).len(), it));
    let mut sized: Vec<_> = sized.collect();
    sized.sort_by_key(|(bytes, _)| *bytes);
    let mut total = 0;
    let fitting = sized.into_iter().take_while(|(bytes, _)| {
        total += bytes;
        total <= max_bytes
    });
    fitting.map(|(_, member)| member).collect()
}

impl AttemptResult {
    pub fn completed(output: Option<Object>) -> Self {
        Self {
            status: Status::Completed,
            receipt_id: None,
            output: output.map(Value::from),
            error: None,
            receipt: None,
            was_unknown: false,
        }
    }

    /// As it is committed for the step at this place. Of a large output it keeps what later steps
    /// use, and the smallest of the other members.
    pub fn bounded(mut self, plan: &Plan, step: usize) -> Self {
        if let Some(Value::Object(members)) = &mut self.output
            && json::canonical(members).len() > MAX_OUTPUT_BYTES
        {
            let uses = (0..plan.steps.len()).flat_map(|place| plan.uses(place));
            let uses = uses.filter(|it| it.of.own_name() == plan.steps[step].own_name());
            let names: BTreeSet<_> = uses.filter_map(|it| it.path.into_iter().next()).collect();
            let (used, others) =
                (std::mem::take(members).into_iter()).partition(|(name, _)| names.contains(name));
            *members = abridge(used, MAX_USED_BYTES);
            members.extend(abridge(others, MAX_OUTPUT_BYTES));
        }
        self
    }

    /// For the test of a condition.
    pub fn tested(holds: bool) -> Self {
        Self::completed(Some(Object::from_iter([(HOLDS.to_owned(), holds.into())])))
    }

    pub fn holds(&self) -> bool {
        self.output.as_ref().is_some_and(|it| it[HOLDS] == true)
    }

    /// For a step that has no receipt.
    pub fn by_error(status: Status, mut error: MhsError) -> Self {
        error.message = json::abridge(&error.message, MAX_MESSAGE_CHARS);
        error.details = abridge(std::mem::take(&mut error.details), MAX_OUTPUT_BYTES);
        Self {
            status,
            error: Some(error),
            ..Self::completed(None)
        }
    }

    pub fn never_ran() -> Self {
        let error = MhsError::new(Code::OutcomeAborted, "the command never reached its device");
        Self::by_error(Status::Rejected, error.reason("cancelled_before_dispatch"))
    }

    pub fn of(receipt: &Receipt) -> Self {
        let cut_short = || {
            let why = receipt.cancellation.clone().unwrap_or_default().reason;
            MhsError::new(Code::OutcomeAborted, format!("it was cut short: {why}"))
        };
        let ending = match receipt.status {
            Status::Completed => {
                Self::completed(receipt.output.as_ref().and_then(Value::as_object).cloned())
            }
            status => Self {
                receipt: Some(json::to_value(receipt))
                    .filter(|it| json::canonical(it).len() <= MAX_RECEIPT_BYTES),
                ..Self::by_error(status, receipt.error.clone().unwrap_or_else(cut_short))
            },
        };
        // A command that only outlasted its deadline was watched until it ended, so its outcome
        // was never in doubt.
        let reconciles = receipt.vendor.reconciles.as_ref();
        Self {
            receipt_id: Some(receipt.receipt_id),
            was_unknown: reconciles.is_some_and(|it| it.mhs_code != Code::OutcomeTimeout),
            ..ending
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_large_output_keeps_its_small_members_and_those_that_a_later_step_uses() {
        let steps = json!([
            {"name": "scan", "device": "b1/camera", "read": true},
            {"name": "wait", "delay_ms": "${scan.dark.3}"},
        ]);
        let document = json!({"version": 1, "name": "p", "revision": "1", "step": steps});
        let plan = Plan::compile(&document, &Object::new(), &crate::fixtures::endpoint()).unwrap();
        let mut output = json!({"counts": vec![1000; 500], "dark": vec![1000; 500], "peak": 532.1});
        let kept = AttemptResult::completed(output.as_object().cloned()).bounded(&plan, 0);
        output.as_object_mut().unwrap().remove("counts");
        assert_eq!(kept.output, Some(output));
    }
}
