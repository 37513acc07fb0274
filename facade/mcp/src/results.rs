//! What a command or a plan came to, where its receipt alone is too little or too much for a model.

use fabric_facade::Document;
use fabric_facade::offload::OUTSIDE_DISPATCH;
use fabric_plan::CLASS;
use fabric_schemas::json;
use fabric_schemas::receipt::{Receipt, Status};
use serde_json::Value;

use super::Projection;
use super::reply::Reply;
use super::summary::summarise_arrays;

/// The name of the artifact that a bench keeps a large output in.
const LARGE_OUTPUT: &str = "output.json";
/// A larger one is not fetched to be summarised.
const MAX_FETCHED_BYTES: usize = 8 * 1024 * 1024;
/// An output whose summary is still larger than this stays an artifact.
const MAX_SUMMARY_BYTES: usize = 16 * 1024;
/// Of a plan's steps or commands. The others that are shown are those that did not complete.
const LATEST_STEPS: usize = 10;

impl Projection {
    pub(super) async fn reply(&self, receipt: &Document<Receipt>) -> Reply {
        let mut output = receipt.output.clone();
        if receipt.capability_id == CLASS {
            if let Some(steps) = output.as_mut().and_then(|it| it.get_mut("child_receipts")) {
                keep_notable_steps(steps);
            }
            let reply = Reply::receipt_with_output(receipt, output);
            return match receipt.status.is_in_progress() || receipt.status == Status::Rejected {
                true => reply,
                false => self.with_table(reply, receipt.command_id).await,
            };
        }
        match OUTSIDE_DISPATCH
            .run(self.summarise_large_output(receipt))
            .await
        {
            Some(summary) => Reply::receipt_with_output(receipt, Some(summary))
                .and("Long arrays are summarised; the artifact output.json has them."),
            None => Reply::receipt(receipt),
        }
    }

    /// None if there is no such output, or it cannot be had. The answer still names its artifact.
    async fn summarise_large_output(&self, receipt: &Receipt) -> Option<Value> {
        let artifact = (receipt.artifacts.iter())
            .find(|it| it.name == LARGE_OUTPUT && it.size_bytes <= MAX_FETCHED_BYTES as u64)?;
        receipt.output.as_ref()?.pointer("/x-fabric/artifact")?;
        let fetch =
            (self.upstream).artifact(&receipt.device_id, artifact.digest, MAX_FETCHED_BYTES);
        let mut output = serde_json::from_slice(&fetch.await.ok()?).ok()?;
        summarise_arrays(&mut output);
        (json::to_raw(&output).get().len() <= MAX_SUMMARY_BYTES).then_some(output)
    }
}

/// Leaves out the earlier steps that completed. What they gave is in the plan's results.
pub fn keep_notable_steps(steps: &mut Value) {
    let Some(steps) = steps.as_array_mut() else {
        return;
    };
    let is_completed = |step: &Value| step["status"] == "completed" || step["state"] == "completed";
    let completed = steps.iter().filter(|it| is_completed(it)).count();
    let mut surplus = completed.saturating_sub(LATEST_STEPS);
    steps.retain(|step| {
        let is_left_out = surplus > 0 && is_completed(step);
        surplus -= usize::from(is_left_out);
        !is_left_out
    });
}
