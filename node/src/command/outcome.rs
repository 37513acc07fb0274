//! From how a command ended to its receipt.

use std::time::Duration;

use fabric_drivers::{Artifact, Output};
use fabric_envelope::contract::Checked;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::{ArtifactRef, Receipt, Status, StepKind};
use fabric_schemas::{CapabilityId, Code, Digest, MhsError, json};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::execute::Ending;
use super::{Cleared, Job};
use crate::device::{Live, Look, contained};
use crate::envelope::{Disturbance, Unsettled};
use crate::journal::{Entry, Filing, Ticket};

/// A larger output is stored as the artifact `output.json`.
const MAX_INLINE_OUTPUT_BYTES: usize = 64 * 1024;
/// For all of one command's artifacts together.
const MAX_ARTIFACT_BYTES: usize = 64 * 1024 * 1024;
const MAX_ARTIFACTS: usize = 64;
const READ_OUTPUTS_WITHIN: Duration = Duration::from_secs(5);

type Artifacts = Vec<(Digest, Artifact)>;

/// The output of a completed write (CORE-022). None for any other command.
///
/// An instrument may round what it is sent, so `applied` has each field as it was read `after`.
/// A field that was not read stands as it was sent.
pub fn write_output(receipt: &Receipt, after: &Look) -> Option<Value> {
    if receipt.capability_id != CapabilityId::CONFIGURE {
        return None;
    }
    let mut applied = receipt.vendor.fabric.input.as_object()?.clone();
    let reading = (receipt.resource_ids.first()).and_then(|id| after.readings.get(id));
    if let Some(Ok(sample)) = reading {
        for (field, value) in &mut applied {
            let shown = sample.state.get(field).filter(|shown| !shown.is_null());
            *value = shown.unwrap_or(value).clone();
        }
    }
    Some(json!({ "applied": applied, "revision": receipt.state_revision_after }))
}

/// Whether a receipt can hold an output, whose text is `bytes`, unaltered.
fn is_faithful(output: &Value, bytes: &[u8]) -> bool {
    json::parse(bytes).is_ok() && json::depth(output) <= json::MAX_INPUT_DEPTH
}

impl Job {
    pub(super) async fn record(&self, ending: Ending, cleared: &Cleared) -> Ticket {
        let (device, operation) = (&self.device, &self.operation);
        let is_safe = self.leave_safe(&ending).await;
        let so_far = self.outputs_so_far(&ending, &cleared.command).await;
        let after = match self.binding.purpose {
            Purpose::Read => Look::blind(),
            _ => device.look().await,
        };
        let mut receipt = operation.end();
        let artifacts = self.describe(&mut receipt, ending, is_safe);
        receipt.output = receipt.output.take().or(so_far);
        let changed = match (device.hash(&cleared.before), device.hash(&after)) {
            _ if self.binding.purpose == Purpose::Read => false,
            (Some(before), Some(after)) => before != after || operation.nature.urgent,
            _ => true,
        };
        device.update(|live| {
            device.advance(live, &mut receipt, changed);
            device.record_state(live, &mut receipt, &after);
            self.note_output(live, &mut receipt, cleared, &after);
        });
        if receipt.status == Status::Completed {
            receipt.output = write_output(&receipt, &after).or(receipt.output.take());
        }
        let entry = Entry::receipt(&receipt, Filing::Outcome, artifacts);
        device.update(|live| {
            let now_ms = device.bench.journal.running_ms();
            live.dirty |= live.ledger.end_swings(Some(receipt.command_id), now_ms);
            if receipt.status == Status::Unknown && operation.nature.effectful {
                self.unsettle(live, &receipt, cleared, is_safe.is_some());
            }
            if is_safe == Some(false) && live.unconfirmed.is_none() {
                live.unconfirmed = Some((
                    receipt.receipt_id,
                    CapabilityId::SAFE_STATE,
                    receipt.vendor.fabric.labels.clone(),
                ));
            }
            operation.amend(|current| *current = receipt);
            device.file(live, entry)
        })
    }

    /// What can be read of the outputs of an action that did not complete.
    async fn outputs_so_far(&self, ending: &Ending, command: &Checked) -> Option<Value> {
        let is_write = self.binding.capability_id == CapabilityId::CONFIGURE;
        if matches!(ending, Ending::Completed(..)) || is_write || !self.operation.nature.effectful {
            return None;
        }
        let read = contained(async { Ok(self.device.driver.outputs_so_far(command).await) });
        let outputs = timeout(READ_OUTPUTS_WITHIN, read).await.ok()?.ok()?;
        let outputs = Value::Object(Some(outputs).filter(|it| !it.is_empty())?);
        let bytes = outputs.to_string().into_bytes();
        (bytes.len() <= MAX_INLINE_OUTPUT_BYTES && is_faithful(&outputs, &bytes)).then_some(outputs)
    }

    /// Waits for the safe state if the command's end calls for one, and says if it was reached.
    async fn leave_safe(&self, ending: &Ending) -> Option<bool> {
        let (device, operation) = (&self.device, &self.operation);
        if !operation.nature.effectful {
            return None;
        }
        // Long work that went wrong may still be going on, with nobody left to supervise it.
        let reason = match ending {
            Ending::Cancelled => Some("the instrument ended the command"),
            Ending::Completed(..) => return None,
            _ if self.binding.long_running => Some("the bench lost track of a running command"),
            _ => None,
        };
        if let Some(reason) = reason {
            device.cancel(operation, &device.unasked(reason));
        }
        operation.interruption()?;
        let deadline = Instant::now() + device.stop_budget();
        let result = device.latest_attempt()?.result_by(deadline).await;
        operation.step(StepKind::SafeState);
        Some(result.is_ok())
    }

    fn describe(&self, receipt: &mut Receipt, ending: Ending, is_safe: Option<bool>) -> Artifacts {
        let failure = self.operation.interruption().and_then(|why| why.failure);
        let mut artifacts = Artifacts::new();
        let (status, error, verification) = match ending {
            Ending::Completed(output, verification) => {
                receipt.cancellation = None;
                receipt.effects = self.binding.effects.clone();
                match self.keep_output(receipt, output) {
                    Ok(kept) => {
                        artifacts = kept;
                        (Status::Completed, None, verification)
                    }
                    Err(error) => (Status::Failed, Some(error), verification),
                }
            }
            Ending::Cancelled => {
                receipt.effects = self.binding.effects.clone();
                for effect in &mut receipt.effects {
                    effect.summary = format!("cut short: {}", effect.summary);
                }
                receipt.cancellation.get_or_insert_default();
                let status = failure
                    .as_ref()
                    .map_or(Status::Cancelled, |_| Status::Failed);
                (status, failure, None)
            }
            Ending::Failed(error, verification) => (Status::Failed, Some(error), verification),
            Ending::Unknown(error) => (Status::Unknown, Some(error), None),
        };
        if let Some(cancellation) = &mut receipt.cancellation {
            cancellation.safe_state_achieved = is_safe.unwrap_or(true);
        }
        (receipt.status, receipt.error) = (status, error);
        receipt.vendor.fabric.verification = verification;
        artifacts
    }

    /// Checks the driver's output and enters it in the receipt, or beside it if it is large.
    fn keep_output(&self, receipt: &mut Receipt, output: Output) -> Result<Artifacts, MhsError> {
        let invalid = |message: String| MhsError::new(Code::OutputInvalid, message);
        let Output {
            value,
            mut artifacts,
            seed,
        } = output;
        if receipt.capability_id != CapabilityId::CONFIGURE {
            self.binding.check_output(&value)?;
            let bytes = value.to_string().into_bytes();
            if bytes.len() > MAX_INLINE_OUTPUT_BYTES {
                let digest = Digest::of_bytes(&bytes);
                receipt.output = Some(json!({ "x-fabric": { "artifact": digest } }));
                let (name, media_type) = ("output.json".into(), "application/json".into());
                artifacts.push(Artifact {
                    name,
                    media_type,
                    bytes,
                });
            } else if !is_faithful(&value, &bytes) {
                return Err(invalid(
                    "the driver's output has no faithful JSON form".to_owned(),
                ));
            } else {
                receipt.output = Some(value);
            }
        }
        let size: usize = artifacts.iter().map(|artifact| artifact.bytes.len()).sum();
        if size > MAX_ARTIFACT_BYTES || artifacts.len() > MAX_ARTIFACTS {
            receipt.output = None;
            return Err(invalid(format!(
                "the driver gave {} artifacts of {size} bytes; a command may keep \
                 {MAX_ARTIFACTS} of {MAX_ARTIFACT_BYTES} bytes together",
                artifacts.len()
            )));
        }
        receipt.seed = seed.filter(|seed| *seed <= json::MAX_SAFE_INTEGER);
        if let Some(percent) = receipt.progress.as_mut().and_then(|p| p.percent.as_mut()) {
            *percent = 100.0;
        }
        let keep = |artifact: Artifact| {
            let digest = Digest::of_bytes(&artifact.bytes);
            receipt.artifacts.push(ArtifactRef {
                name: artifact.name.clone(),
                digest,
                media_type: artifact.media_type.clone(),
                size_bytes: artifact.bytes.len() as u64,
            });
            (digest, artifact)
        };
        Ok(artifacts.into_iter().map(keep).collect())
    }

    fn unsettle(&self, live: &mut Live, receipt: &Receipt, cleared: &Cleared, stopped: bool) {
        let disturbance = if live.dispatches != cleared.dispatches {
            Disturbance::Overwritten
        } else if stopped || live.stopped_since(self.arrival) || live.ledger.driven.is_none() {
            Disturbance::Stopped
        } else {
            Disturbance::None
        };
        let unsettled = Unsettled::of(receipt, self.binding.idempotent, disturbance);
        live.ledger_mut().unsettle(unsettled);
        live.lost_command_at = Some(Instant::now());
        self.device.warn(&format!(
            "the outcome of command {} is unknown",
            receipt.command_id
        ));
    }
}
