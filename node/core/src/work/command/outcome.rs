//! From how a command ended to its receipt.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_envelope::contract::Checked;
use fabric_envelope::instrument::{Artifact, Blob};
use fabric_schemas::manifest::DeviceState;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::{ArtifactRef, Receipt, Status, StepKind};
use fabric_schemas::{CapabilityId, Code, Digest, MhsError, Object, json};
use serde_json::{Value, json};

use super::execution::Ending;
use super::job::{Dispatch, Job, setting_of};
use super::needs;
use crate::action::DriverCall;
use crate::context::{Context, Stamp};
use crate::device::{Device, FinalWrite, Interruption, PendingScan, RunWait, Scan};
use crate::envelope::{Aim, Disturbance, Unsettled};
use crate::event::{DriverReply, HashedOutput};
use crate::journal::{Filing, RequestId};
use crate::safety::{safe_state, trips};

/// A larger output is stored as the artifact `output.json`.
pub const MAX_INLINE_OUTPUT_BYTES: usize = 64 * 1024;
/// For all of one command's artifacts together.
const MAX_ARTIFACT_BYTES: usize = 64 * 1024 * 1024;
const MAX_ARTIFACTS: usize = 64;
/// Of a failure's message, where it is the reason for the safe state.
const MAX_CAUSE_CHARS: usize = 200;
const READ_OUTPUTS_WITHIN: Duration = Duration::from_secs(5);

type Artifacts = Vec<(Digest, Artifact)>;

pub struct Outcome {
    ending: Ending,
    /// Whether the safe state was reached, if the command's end called for it.
    is_safe: Option<bool>,
    /// What could be read of the outputs of an action that did not complete.
    outputs_so_far: Option<Value>,
    phase: Phase,
}

enum Phase {
    /// Absent if the command's end calls for no safe state.
    AwaitingStopPath(Option<RunWait>),
    ReadingOutputs(RequestId),
    /// What a write needs, beside what has been read since it was answered.
    ReadingFields(PendingScan, Stamp),
    ReadingState(PendingScan),
}

impl Outcome {
    pub fn begin(job: &Job, ending: Ending, device: &mut Device, cx: &mut Context) -> Self {
        Self {
            phase: Phase::AwaitingStopPath(leave_safe(job, &ending, device, cx)),
            ending,
            is_safe: None,
            outputs_so_far: None,
        }
    }

    pub fn poll(
        &mut self,
        job: &Job,
        dispatch: &Dispatch,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<FinalWrite> {
        loop {
            self.phase = match &mut self.phase {
                Phase::AwaitingStopPath(run) => {
                    if let Some(run) = run {
                        self.is_safe = Some(device.stop_path.result(*run, cx)?.is_ok());
                        device.open[job.id].note_step(StepKind::SafeState, cx);
                    }
                    let is_action = job.binding.capability_id != CapabilityId::CONFIGURE;
                    let is_completed = matches!(self.ending, Ending::Completed(..));
                    if job.class.effectful && is_action && !is_completed {
                        let call = DriverCall::OutputsSoFar(dispatch.checked.clone());
                        let deadline = Some(cx.after(READ_OUTPUTS_WITHIN));
                        Phase::ReadingOutputs(device.instrument.call(call, deadline, cx))
                    } else if is_completed && self.is_safe.is_none() {
                        read_fields(job, &dispatch.checked, device, cx)
                            .unwrap_or_else(|| read_state(job, device, cx))
                    } else {
                        read_state(job, device, cx)
                    }
                }
                Phase::ReadingOutputs(request) => {
                    if let DriverReply::Outputs(outputs) = cx.driver_reply(*request)? {
                        self.outputs_so_far = recordable(outputs);
                    }
                    read_state(job, device, cx)
                }
                Phase::ReadingFields(scan, answered) => {
                    let read = scan.poll(&mut device.instrument, cx)?;
                    let after = match read.is_partial && read.is_whole() {
                        true => device.instrument.recall(*answered, cx),
                        false => Some(read).filter(|it| !it.is_partial),
                    };
                    match after {
                        Some(it) => return Some(self.commit_final(job, dispatch, &it, device, cx)),
                        None => read_state(job, device, cx),
                    }
                }
                Phase::ReadingState(scan) => {
                    let after = scan.poll(&mut device.instrument, cx)?;
                    return Some(self.commit_final(job, dispatch, &after, device, cx));
                }
            };
        }
    }

    fn commit_final(
        &mut self,
        job: &Job,
        dispatch: &Dispatch,
        after: &Scan,
        device: &mut Device,
        cx: &mut Context,
    ) -> FinalWrite {
        let operation = &device.open[job.id];
        let mut receipt = operation.draft_final(cx);
        let failure = operation.interruption().and_then(Interruption::failure);
        let artifacts = self.describe(job, failure, &mut receipt);
        let may_hide_change = after.lacks_a_setting(device.contract());
        let changed = |after: Option<Digest>| match dispatch.before.zip(after) {
            _ if job.binding.purpose == Purpose::Read => false,
            Some((before, after)) => before != after || job.class.urgent || may_hide_change,
            None => true,
        };
        device.record_state(&mut receipt, after, changed, cx);
        note_output(job, dispatch, after, &mut receipt, device, cx);
        if receipt.status == Status::Completed {
            receipt.output = write_output(&receipt, after).or(receipt.output.take());
        }
        (device.record).update(|ledger| ledger.end_swings(Some(job.id), cx.now.running_ms));
        if receipt.status == Status::Unknown && job.class.effectful {
            self.list_as_unknown(job, dispatch, &receipt, device, cx);
        }
        if self.is_safe == Some(false) && !device.safety.awaits_confirmation() {
            device
                .safety
                .await_confirmation(&receipt, CapabilityId::SAFE_STATE);
        }
        device.commit_final(receipt, Filing::Outcome, artifacts, cx)
    }

    /// Enters the ending in the receipt. `failure` is that of whatever interrupted the command.
    fn describe(
        &mut self,
        job: &Job,
        failure: Option<MhsError>,
        receipt: &mut Receipt,
    ) -> Artifacts {
        let mut artifacts = Artifacts::new();
        receipt.output = self.outputs_so_far.take().or(receipt.output.take());
        (receipt.status, receipt.error) =
            match std::mem::replace(&mut self.ending, Ending::Cancelled) {
                Ending::Completed(output, verification) => {
                    receipt.vendor.fabric.verification = verification;
                    receipt.cancellation = None;
                    receipt.effects = job.binding.effects.clone();
                    match keep_output(job, output, receipt) {
                        Ok(kept) => {
                            artifacts = kept;
                            (Status::Completed, None)
                        }
                        Err(error) => (Status::Failed, Some(error)),
                    }
                }
                Ending::Cancelled => {
                    receipt.effects = job.binding.effects.clone();
                    for effect in &mut receipt.effects {
                        effect.summary = format!("cut short: {}", effect.summary);
                    }
                    receipt.cancellation.get_or_insert_default();
                    match failure {
                        Some(failure) => (Status::Failed, Some(failure)),
                        None => (Status::Cancelled, None),
                    }
                }
                Ending::Failed(error, verification) => {
                    receipt.vendor.fabric.verification = verification;
                    (Status::Failed, Some(error))
                }
                Ending::Unknown(error) => (Status::Unknown, Some(error)),
            };
        if let Some(cancellation) = &mut receipt.cancellation {
            cancellation.safe_state_achieved = self.is_safe.unwrap_or(true);
        }
        artifacts
    }

    fn list_as_unknown(
        &self,
        job: &Job,
        dispatch: &Dispatch,
        receipt: &Receipt,
        device: &mut Device,
        cx: &mut Context,
    ) {
        let was_stopped = self.is_safe.is_some()
            || device.safety.has_overtaken(job.arrival)
            || device.ledger().driven.is_none();
        let disturbance = if device.activity.dispatches() != dispatch.number {
            Disturbance::Overwritten
        } else if was_stopped {
            Disturbance::Stopped
        } else {
            Disturbance::None
        };
        let unknown = Unsettled::of(receipt, job.binding.idempotent, disturbance);
        device.record.ledger_mut().add_unknown(unknown);
        device.activity.note_unknown(cx);
        device.warn(&format!("the outcome of command {} is unknown", job.id), cx);
    }
}

/// The run of the stop path that the command's receipt must report on, if its end calls for one.
fn leave_safe(
    job: &Job,
    ending: &Ending,
    device: &mut Device,
    cx: &mut Context,
) -> Option<RunWait> {
    let reason = match ending {
        _ if !job.class.effectful => return None,
        Ending::Completed(..) => return None,
        Ending::Cancelled => Some("the instrument ended the command".to_owned()),
        // Long work that went wrong may still be going on, with nobody left to supervise it.
        Ending::Failed(error, _) if job.class.long_running => {
            let cause = json::abridge(&error.message, MAX_CAUSE_CHARS);
            Some(format!("a running command failed: {cause}"))
        }
        Ending::Unknown(_) if job.class.long_running => {
            Some("the bench lost track of a running command".to_owned())
        }
        _ => None,
    };
    if let Some(reason) = reason {
        safe_state::cancel(device, job.id, &Interruption::unasked(reason, cx), cx);
    }
    device.open[job.id].interruption()?;
    device.stop_path.wait_for_latest(device.installed(), cx)
}

/// None if the command has to read its whole device.
fn read_fields(
    job: &Job,
    checked: &Checked,
    device: &mut Device,
    cx: &mut Context,
) -> Option<Phase> {
    let answered = job.answered?;
    let mut fields = needs::after(job, checked, answered, device)?;
    let instrument = &mut device.instrument;
    instrument.add_awaited(&mut fields);
    let scan = instrument.scan_only(fields, std::iter::empty(), &BTreeSet::new(), None, cx);
    Some(Phase::ReadingFields(scan, answered))
}

fn read_state(job: &Job, device: &Device, cx: &mut Context) -> Phase {
    Phase::ReadingState(match job.binding.purpose {
        Purpose::Read => device.instrument.scan_like(&DeviceState::new(), cx),
        _ => device.instrument.scan(cx),
    })
}

/// Whether a receipt can hold an output, whose text is `bytes`, unaltered.
fn is_faithful(output: &Value, bytes: &[u8]) -> bool {
    json::parse(bytes).is_ok() && json::depth(output) <= json::MAX_INPUT_DEPTH
}

fn recordable(outputs: Object) -> Option<Value> {
    let outputs = Value::Object(Some(outputs).filter(|it| !it.is_empty())?);
    let bytes = outputs.to_string().into_bytes();
    (bytes.len() <= MAX_INLINE_OUTPUT_BYTES && is_faithful(&outputs, &bytes)).then_some(outputs)
}

/// Checks the driver's output and enters it in the receipt, or beside it if it is large.
fn keep_output(
    job: &Job,
    mut output: HashedOutput,
    receipt: &mut Receipt,
) -> Result<Artifacts, MhsError> {
    let invalid = |message: String| MhsError::new(Code::OutputInvalid, message);
    let mut artifacts = std::mem::take(&mut output.artifacts);
    if receipt.capability_id != CapabilityId::CONFIGURE {
        output.check(&job.binding).clone()?;
        let (digest, bytes) = output.text;
        if bytes.len() > MAX_INLINE_OUTPUT_BYTES {
            receipt.output = Some(json!({ "x-fabric": { "artifact": digest } }));
            let artifact = Artifact {
                name: "output.json".into(),
                media_type: "application/json".into(),
                bytes: Blob::new(digest, bytes.len(), bytes),
            };
            artifacts.push((digest, artifact));
        } else if is_faithful(&output.value, &bytes) {
            receipt.output = Some(output.value);
        } else {
            let message = "the driver's output has no faithful JSON form";
            return Err(invalid(message.to_owned()));
        }
    }
    let size: usize = artifacts.iter().map(|(_, it)| it.bytes.size()).sum();
    if size > MAX_ARTIFACT_BYTES || artifacts.len() > MAX_ARTIFACTS {
        receipt.output = None;
        return Err(invalid(format!(
            "the driver gave {} artifacts of {size} bytes; a command may keep \
             {MAX_ARTIFACTS} of {MAX_ARTIFACT_BYTES} bytes together",
            artifacts.len()
        )));
    }
    receipt.seed = output.seed.filter(|seed| *seed <= json::MAX_SAFE_INTEGER);
    if let Some(percent) = receipt.progress.as_mut().and_then(|p| p.percent.as_mut()) {
        *percent = 100.0;
    }
    let references = artifacts.iter().map(|(digest, artifact)| ArtifactRef {
        name: artifact.name.clone(),
        digest: *digest,
        media_type: artifact.media_type.clone(),
        size_bytes: artifact.bytes.size() as u64,
    });
    receipt.artifacts.extend(references);
    Ok(artifacts)
}

/// The output of a completed write (CORE-022). None for any other command.
///
/// An instrument may round what it is sent, so `applied` has each field as it was read `after`.
/// A field that was not read stands as it was sent.
pub fn write_output(receipt: &Receipt, after: &Scan) -> Option<Value> {
    if receipt.capability_id != CapabilityId::CONFIGURE {
        return None;
    }
    let mut applied = receipt.sent().as_object()?.clone();
    let reading = (receipt.resource_ids.first()).and_then(|id| after.readings.get(id));
    if let Some(Ok(sample)) = reading {
        for (field, value) in &mut applied {
            let shown = sample.state.get(field).filter(|shown| !shown.is_null());
            *value = shown.unwrap_or(value).clone();
        }
    }
    Some(json!({ "applied": applied, "revision": receipt.state_revision_after }))
}

/// Enters in the ledger what the command left on, and what it switched off.
fn note_output(
    job: &Job,
    dispatch: &Dispatch,
    after: &Scan,
    receipt: &mut Receipt,
    device: &mut Device,
    cx: &mut Context,
) {
    if !device.open[job.id].may_be_changing() {
        return;
    }
    device.activity.note_change(cx);
    let is_interrupted = device.open[job.id].interruption().is_some();
    let is_alone = (device.open.acting()).all(|it| it.receipt().command_id == job.id);
    if is_interrupted || !is_alone || !device.ledger().output.may_be_on() {
        return;
    }
    let (aim, showing) = (
        aim(job, &dispatch.checked),
        trips::showing_in(device, after),
    );
    let former = dispatch.former.as_ref();
    let was_unowned = former.is_some_and(|(output, _)| output.owner.is_none());
    let output = &mut device.record.ledger_mut().output;
    if output.after_command(&aim, was_unowned, &showing) {
        let by = &job.command.by;
        let reason = format!("{} switched it off", by.principal.id);
        let why = Interruption::new(&by.principal, reason).asked_by(Some(by.recipient()));
        safe_state::note_cut(device, &why, cx).enter_if_cut(receipt);
    }
    // What is slow to come on is not off yet.
    if aim.switched_on.is_empty() || !showing.is_safe() {
        trips::note_what_is_off(device, &showing, cx);
    }
}

fn aim(job: &Job, checked: &Checked) -> Aim {
    let (binding, sent) = (&job.binding, checked.fields());
    let shown = |input: &String| {
        let field = setting_of(binding, input).to_owned();
        (binding.resource.clone(), field)
    };
    Aim {
        switched_on: binding.safe_inputs.switched_on(sent).map(shown).collect(),
        made_safe: binding.safe_inputs.made_safe(sent).map(shown).collect(),
        is_action: binding.capability_id != CapabilityId::CONFIGURE,
        is_long_running: binding.long_running,
    }
}
