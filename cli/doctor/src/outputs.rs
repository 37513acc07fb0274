//! Outputs that their benches cannot vouch for.

use fabric_facade::client::Client;
use fabric_schemas::status::SafetyStatus;

use crate::finding::{Check, Finding};

/// A bench that does not answer is a finding of the quorum's check.
pub async fn check(client: &Client) -> Vec<Finding> {
    let statuses = client.survey().await;
    statuses.values().filter_map(judge).collect()
}

fn judge(status: &SafetyStatus) -> Option<Finding> {
    let device = status.device_id.path();
    if status.may_still_be_on() {
        return Some(Check::Outputs.problem(
            format!("{device} has not confirmed its safe state, and may still be on"),
            "Switch it off at the instrument, and check its connection. Its bench keeps trying.",
        ));
    }
    (status.output.is_some() && status.unreachable).then(|| {
        Check::Outputs.warning(
            format!("{device} is on, and its instrument does not answer"),
            "Check its power and its connection. Until it answers, a stop may not reach it.",
        )
    })
}
