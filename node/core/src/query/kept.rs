//! A read that leaves a receipt, because its caller has labelled it.

use std::collections::BTreeSet;
use std::time::Instant;

use fabric_envelope::instrument::{Artifact, Blob};
use fabric_proto::bench::Actor;
use fabric_proto::reply::{BenchReply, KeptReading};
use fabric_schemas::data::units_in;
use fabric_schemas::reading::Reading;
use fabric_schemas::receipt::{ArtifactRef, Receipt, ReceiptSubject, Status};
use fabric_schemas::{CapabilityId, Code, Digest, MhsError, ResourceId, json};
use serde_json::{Value, json};

use super::Read;
use crate::context::{Caller, Context, Ticket};
use crate::device::Device;
use crate::journal::{Entry, Filing};
use crate::work::MAX_INLINE_OUTPUT_BYTES;

/// A longer text leaves the receipt with the arrays, when a reading is too large for it.
const SHORT_TEXT_BYTES: usize = 256;

pub struct KeptRead {
    /// All, if it is empty.
    fields: BTreeSet<String>,
    /// A plan must not go on from a step that has no receipt.
    is_step: bool,
    phase: Phase,
}

enum Phase {
    Reading(Read, Box<Receipt>),
    Writing(Box<Reading>, Ticket),
}

impl KeptRead {
    pub fn begin(
        device: &Device,
        (resource, fields): (ResourceId, BTreeSet<String>),
        by: Actor,
        caller: Caller,
        cx: &mut Context,
    ) -> Result<Self, MhsError> {
        let read = Read::begin(device, &resource, caller, cx)?;
        let input = match fields.is_empty() {
            true => json!({}),
            false => json!({ "fields": fields }),
        };
        let class = CapabilityId::literal(CapabilityId::READ);
        let subject = ReceiptSubject {
            resource: Some(resource.clone()),
            ..device.act(&by, cx.new_id(), class, input, cx)
        };
        let mut receipt = device.begin_receipt(subject, cx);
        let is_step = by.step.is_some();
        let origin = &mut receipt.vendor.fabric;
        origin.step = by.step;
        origin.turn = by.turn;
        if let Some(resource) = device.description().resource(&resource) {
            let is_wanted = |name: &str| fields.is_empty() || fields.contains(name);
            origin.units.output = units_in(&resource.state_schema, &is_wanted);
        }
        let phase = Phase::Reading(read, Box::new(receipt));
        Ok(Self {
            fields,
            is_step,
            phase,
        })
    }

    /// A reading names its receipt only once that is durable. A bench with a faulty journal must
    /// still be readable, so it gives the reading alone. A failure is given at once.
    pub fn poll(
        &mut self,
        deadline: Instant,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Result<BenchReply, MhsError>> {
        loop {
            self.phase = match &mut self.phase {
                Phase::Reading(read, receipt) => {
                    let reading = read.poll(deadline, device, cx)?;
                    let mut receipt = Receipt::clone(receipt);
                    receipt.ended_at = Some(cx.now.wall.max(receipt.accepted_at));
                    let reading = reading.map(|it| it.only(&self.fields));
                    match reading.and_then(|it| Ok((enter(&it, &mut receipt)?, it))) {
                        Ok((artifacts, mut reading)) => {
                            reading.fabric.receipt_id = Some(receipt.receipt_id);
                            let entry = Entry::Receipt {
                                receipt: receipt.into(),
                                filing: Filing::Note,
                                artifacts,
                            };
                            Phase::Writing(Box::new(reading), device.commit(entry, cx))
                        }
                        Err(error) => {
                            receipt.status = Status::Failed;
                            receipt.error = Some(error.clone());
                            device.save_note(receipt, cx);
                            return Some(Err(error));
                        }
                    }
                }
                Phase::Writing(reading, ticket) => {
                    let written = ticket.poll_by(deadline, cx)?;
                    let receipt = written.ok().and_then(|()| ticket.take_chained());
                    let is_kept = receipt.is_some() && cx.check_journal().is_ok();
                    if !is_kept && !self.is_step {
                        reading.fabric.receipt_id = None;
                        return Some(Ok(Reading::clone(reading).into()));
                    }
                    let reading = json::to_raw(reading).into();
                    let kept = receipt.map(|receipt| KeptReading { reading, receipt });
                    return Some(kept.map(Into::into).ok_or_else(not_kept));
                }
            };
        }
    }
}

/// Completes the receipt. A large reading is stored beside it, and only its short values in it.
fn enter(reading: &Reading, receipt: &mut Receipt) -> Result<Vec<(Digest, Artifact)>, MhsError> {
    let mut output = json!({
        "revision": reading.revision,
        "state": reading.state,
        "readings": reading.fabric.readings,
        "sampled_at": reading.sampled_at,
    });
    let bytes = output.to_string().into_bytes();
    let mut artifacts = Vec::new();
    if bytes.len() > MAX_INLINE_OUTPUT_BYTES {
        let bytes = Blob::from(bytes);
        let reference = ArtifactRef {
            name: "output.json".into(),
            digest: bytes.digest(),
            media_type: "application/json".into(),
            size_bytes: bytes.size() as u64,
        };
        if let Some(state) = output["state"].as_object_mut() {
            state.retain(|_, value| is_short(value));
        }
        output["x-fabric"] = json!({ "artifact": reference.digest });
        let artifact = Artifact {
            name: reference.name.clone(),
            media_type: reference.media_type.clone(),
            bytes,
        };
        artifacts.push((reference.digest, artifact));
        receipt.artifacts.push(reference);
    }
    if json::parse(output.to_string().as_bytes()).is_err()
        || json::depth(&output) > json::MAX_INPUT_DEPTH
    {
        receipt.artifacts.clear();
        let message = "the reading has no faithful JSON form, so no receipt can keep it";
        return Err(MhsError::new(Code::OutputInvalid, message));
    }
    receipt.status = Status::Completed;
    receipt.output = Some(output);
    Ok(artifacts)
}

fn is_short(value: &Value) -> bool {
    match value {
        Value::Array(_) | Value::Object(_) => false,
        Value::String(text) => text.len() <= SHORT_TEXT_BYTES,
        _ => true,
    }
}

fn not_kept() -> MhsError {
    let message = "the device was read, but the bench cannot write the reading to its journal";
    MhsError::new(Code::Internal, message)
        .reason("journal_write_failed")
        .remedy("Have an operator check the bench's disk.")
}
