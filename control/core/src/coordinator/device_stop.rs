//! Stops of one device that the cluster must keep for their bench.

use fabric_proto::bench::BenchCall;
use fabric_proto::reply::BenchReply;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::stop::{MAX_REASON_CHARS, StopOrder};
use fabric_schemas::{Code, MhsError, json};

/// The order that repeats the stop `call`, if its `answer` shows that the latch may be only in
/// the bench's memory. A restart of the bench would lose that, so the cluster keeps the order, as
/// it does a facility stop, until the bench's receipt is in the record.
pub fn unstored_stop(call: &BenchCall, answer: &Result<BenchReply, MhsError>) -> Option<StopOrder> {
    let receipt = match answer {
        Ok(BenchReply::Receipt(answer)) => {
            let receipt: Receipt = serde_json::from_str(answer.get()).ok()?;
            if receipt.evidence.is_some() {
                return None;
            }
            Some(receipt)
        }
        Err(error) if error.code == Code::OutcomeUnknown => None,
        Ok(_) | Err(_) => return None,
    };
    match call {
        BenchCall::Stop { device_id, order } => Some(StopOrder {
            only: Some(device_id.clone()),
            ..order.clone()
        }),
        // For a stop that was sent as a command, the bench made the order. Its receipt names it.
        BenchCall::Command(command) => {
            let receipt = receipt?;
            let notes = receipt.vendor.fabric;
            let reason = notes.input["reason"].as_str().unwrap_or("no reason given");
            let by = command.by.clone();
            Some(StopOrder {
                id: notes.stop_id?,
                command_id: command.command_id,
                principal: by.principal,
                session_id: by.session_id,
                labels: by.labels,
                reason: json::abridge(reason, MAX_REASON_CHARS),
                ordered_at: receipt.accepted_at,
                only: Some(command.device_id.clone()),
            })
        }
        _ => None,
    }
}
