//! What the cluster keeps of a step's end. All of it is bounded: the receipt has the rest.

use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, MhsError, Object, json};
use serde_json::Value;

use super::AttemptResult;
use super::attempts::HOLDS;

const MAX_OUTPUT_BYTES: usize = 1024;
const MAX_RECEIPT_BYTES: usize = 16 * 1024;
const MAX_MESSAGE_CHARS: usize = 400;

/// Whether the command is still at work. One that outlasts its deadline is `unknown` meanwhile.
pub fn is_still_running(receipt: &Receipt) -> bool {
    let is_overtaken = |error: &MhsError| error.has_reason("deadline_exceeded");
    receipt.status.is_in_progress()
        || receipt.status == Status::Unknown && receipt.error.as_ref().is_some_and(is_overtaken)
}

/// The smallest members, as many as fit.
fn abridge(members: Object) -> Object {
    let sized = members
        .into_iter()
        .map(|it| (json::canonical(&it).len(), it));
    let mut sized: Vec<_> = sized.collect();
    sized.sort_by_key(|(bytes, _)| *bytes);
    let mut total = 0;
    let fitting = sized.into_iter().take_while(|(bytes, _)| {
        total += bytes;
        total <= MAX_OUTPUT_BYTES
    });
    fitting.map(|(_, member)| member).collect()
}

impl AttemptResult {
    pub fn completed(output: Option<Object>) -> Self {
        Self {
            status: Status::Completed,
            receipt_id: None,
            output: output.map(|members| abridge(members).into()),
            error: None,
            receipt: None,
            was_unknown: false,
        }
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
        error.details = abridge(std::mem::take(&mut error.details));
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
    fn a_large_output_keeps_its_small_members() {
        let output = json!({"counts": vec![1000; 500], "peak": 532.1, "unit": "nm"});
        let kept = AttemptResult::completed(output.as_object().cloned()).output;
        assert_eq!(kept, Some(json!({"peak": 532.1, "unit": "nm"})));
    }
}
