//! A write or an action: admitted, executed, and recorded.

mod admission;
mod execution;
mod job;
mod needs;
mod outcome;
mod ramp;

use std::sync::Arc;

use fabric_access::permit::APPROVERS_COUNT_AS;
use fabric_envelope::contract::{BindingContract, Checked};
use fabric_proto::bench::Command;
use fabric_schemas::data::{Units, units_in};
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::{Receipt, ReceiptSubject, SENT};
use fabric_schemas::{CapabilityId, Code, MhsError, json};
use serde_json::Value;

use self::admission::{Admission, Halt};
use self::execution::Execution;
pub use self::execution::note_progress;
use self::job::{Dispatch, Job, max_duration_ms};
use self::outcome::Outcome;
pub use self::outcome::{MAX_INLINE_OUTPUT_BYTES, write_output};
use self::ramp::{RAMP_LIMIT_MS, Ramping};
use crate::context::{Context, Step};
use crate::device::{Device, FinalWrite, Operation, RAMP};
use crate::event::Arrival;
use crate::journal::Filing;
use crate::precheck::Precheck;

pub struct CommandRun {
    job: Job,
    phase: Phase,
}

enum Phase {
    /// With the contract's verdict on its input.
    Arrived(Result<Arc<Checked>, MhsError>),
    Admitting(Admission),
    Executing(Dispatch, Execution),
    Ramping(Dispatch, Box<Ramping>),
    Recording(Dispatch, Outcome),
}

/// Why a command gets no claim on its id.
pub enum Unresolved {
    /// It gets no receipt either.
    Malformed(MhsError),
    Refused(Box<Receipt>, MhsError),
}

impl CommandRun {
    /// Resolves the command's binding (CORE-060, step 3), and begins its receipt.
    pub fn new(
        device: &mut Device,
        mut command: Box<Command>,
        precheck: Precheck,
        arrival: Arrival,
        trace_id: Option<String>,
        cx: &mut Context,
    ) -> Result<(Operation, Box<Self>), Unresolved> {
        let digest = precheck.digest.map_err(Unresolved::Malformed)?;
        let subject = take_subject(device, &mut command, cx);
        let mut receipt = device.begin_hashed_receipt(subject, digest, cx);
        receipt.vendor.fabric.step = command.by.step.take();
        receipt.vendor.fabric.turn = command.by.turn.take();
        let contract = device.contract();
        let binding = match contract.resolve(&command.capability_id, command.resource.as_ref()) {
            Ok(binding) => binding.clone(),
            Err(error) if error.code.area() == "PROTOCOL" => {
                return Err(Unresolved::Malformed(error));
            }
            Err(error) => return Err(Unresolved::Refused(Box::new(receipt), error)),
        };
        (device.record).update(|ledger| ledger.standing.note_term(&command));
        cx.sessions.follow(&command.by, arrival);

        let origin = &mut receipt.vendor.fabric;
        origin.trace_id = command.trace_id.take().or_else(|| trace_id.clone());
        origin.w3c_trace_id = trace_id.filter(|id| origin.trace_id.as_ref() != Some(id));
        origin.extensions = std::mem::take(&mut command.extensions);
        if let Ok(checked) = &precheck.checked
            && !binding.guards.steps.is_empty()
            && *checked.input() != origin.input
        {
            (receipt.vendor.other).insert(SENT.to_owned(), checked.input().clone());
        }
        let job = Job::new(device, command, binding, &receipt, arrival, cx);
        note_terms(&mut receipt, device, &job.command, &job.binding);
        receipt.vendor.fabric.units = units(device, &job.binding, receipt.sent());

        let principal = job.command.by.principal.clone();
        let mut operation = Operation::new(receipt, principal, job.class, cx);
        if !job.switches_off {
            operation.gates.clone_from(&job.binding.interlocks);
        }
        let phase = Phase::Arrived(precheck.checked);
        Ok((operation, Box::new(Self { job, phase })))
    }

    pub fn step(
        &mut self,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Step<Result<FinalWrite, MhsError>>> {
        let job = &mut self.job;
        let next = match &mut self.phase {
            Phase::Arrived(checked) => {
                Admission::begin(job, checked.clone(), device, cx).map(Phase::Admitting)
            }
            Phase::Admitting(admission) => match admission.step(job, device, cx)? {
                Ok(Step::Moved) => return Some(Step::Moved),
                Ok(Step::Finished(mut dispatch)) => Ok(match dispatch.ramp.take() {
                    Some(start) => {
                        let ramping = Ramping::begin(job, start, device, cx);
                        Phase::Ramping(dispatch, Box::new(ramping))
                    }
                    None => {
                        let execution = Execution::begin(job, &dispatch.checked, device, cx);
                        Phase::Executing(dispatch, execution)
                    }
                }),
                Err(halt) => Err(halt),
            },
            Phase::Executing(dispatch, execution) => {
                match execution.poll(job, &dispatch.checked, device, cx)? {
                    Ok(ending) => {
                        let outcome = Outcome::begin(job, ending, device, cx);
                        Ok(Phase::Recording(dispatch.take(), outcome))
                    }
                    Err(refusal) => {
                        job.give_output_back(dispatch, device);
                        Err(Halt::Refused(refusal))
                    }
                }
            }
            Phase::Ramping(dispatch, ramping) => {
                let ending = ramping.poll(job, device, cx)?;
                let outcome = Outcome::begin(job, ending, device, cx);
                Ok(Phase::Recording(dispatch.take(), outcome))
            }
            Phase::Recording(dispatch, outcome) => {
                let final_write = outcome.poll(job, dispatch, device, cx)?;
                job.let_go(device, cx);
                return Some(Step::Finished(Ok(final_write)));
            }
        };
        match next {
            Ok(next) => {
                self.phase = next;
                Some(Step::Moved)
            }
            Err(halt) => {
                job.let_go(device, cx);
                Some(Step::Finished(self.halt(halt, device, cx)))
            }
        }
    }

    /// Ends a command that has actuated nothing.
    fn halt(
        &self,
        halt: Halt,
        device: &mut Device,
        cx: &mut Context,
    ) -> Result<FinalWrite, MhsError> {
        let job = &self.job;
        (device.record).update(|ledger| ledger.refund(job.id, &job.spent));
        match halt {
            Halt::Refused(mut refusal) => {
                note_refusal(job, &mut refusal, device, cx);
                // The news of a cut is given once, so a retry whose first answer was lost must get
                // it again, and not act.
                let filing = match refusal.has_reason(INTERRUPTED) {
                    true => Filing::Outcome,
                    false => Filing::Withdrawn,
                };
                let mut receipt = device.open[job.id].draft_final(cx);
                receipt.approvals.clear();
                receipt.vendor.other.remove(APPROVERS_COUNT_AS);
                receipt.vendor.other.remove(SENT);
                device.reject(&mut receipt, refusal);
                Ok(device.commit_final(receipt, filing, Vec::new(), cx))
            }
            Halt::Unrecorded(mut error) => {
                note_refusal(job, &mut error, device, cx);
                device.save_ledger(cx);
                Err(error)
            }
        }
    }
}

/// The input moves into the receipt, since a copy of a large one would hold the bench up.
pub fn take_subject(device: &Device, command: &mut Command, cx: &Context) -> ReceiptSubject {
    let (class, named) = (&command.capability_id, command.resource.as_ref());
    let bound = device.contract().resolve(class, named).ok();
    let input = command.input.take();
    ReceiptSubject {
        resource: bound.map(|it| &it.resource).or(named).cloned(),
        ..device.act(&command.by, command.command_id, class.clone(), input, cx)
    }
}

/// A receipt says its units, so that it can be read after the device or its profile has changed.
fn units(device: &Device, binding: &BindingContract, input: &Value) -> Units {
    let description = device.description();
    let is_given = |name: &str| input.get(name).is_some();
    let mut units = Units::default();
    if binding.capability_id == CapabilityId::CONFIGURE {
        if let Some(resource) = description.resource(&binding.resource) {
            units.input = units_in(&resource.state_schema, &is_given);
        }
    } else if let Some(declared) = (description.capabilities.iter())
        .find(|it| it.capability_id == binding.capability_id && it.resource == binding.resource)
    {
        let input_schema = declared.input_schema.as_ref().unwrap_or(&Value::Null);
        let output_schema = declared.output_schema.as_ref().unwrap_or(&Value::Null);
        units.input = units_in(input_schema, &is_given);
        units.output = units_in(output_schema, &|_| true);
    }
    units
}

/// Enters in a receipt what its command was allowed by, and what its reader should be told.
fn note_terms(
    receipt: &mut Receipt,
    device: &Device,
    command: &Command,
    binding: &BindingContract,
) {
    let clearance = &command.clearance;
    if let Some((permit, _)) = &clearance.permit
        && binding.purpose == Purpose::Effect
    {
        permit.note_in(receipt);
    }
    let notes = &mut receipt.vendor.other;
    if let Some(overridden) = &clearance.overridden {
        notes.insert("override".to_owned(), json::to_value(overridden));
    }
    if let Some(calibration) = device.rules().overdue_calibration(receipt.accepted_at) {
        let due = calibration.due.to_string();
        notes.insert("calibration_overdue".to_owned(), due.into());
    }
    if let Some(ramp) = &command.ramp {
        notes.insert(RAMP.to_owned(), json::to_value(ramp));
    }
    if binding.long_running || command.ramp.is_some() {
        let limit_ms = (command.ramp).map_or(max_duration_ms(binding), |_| RAMP_LIMIT_MS);
        notes.insert("long_running".to_owned(), true.into());
        notes.insert("max_duration_ms".to_owned(), limit_ms.into());
    }
}

/// A refusal may be how its caller learns of a cut. One of a command that was meant to switch off
/// must say that it did not.
fn note_refusal(job: &Job, refusal: &mut MhsError, device: &Device, cx: &mut Context) {
    let (id, by) = (device.id(), &job.command.by);
    if refusal.has_reason(INTERRUPTED) {
        let caller = by.recipient();
        (cx.cuts).mark_told(&caller, |cut| cut.is_news_to(&caller, Some(id)));
    } else if refusal.code == Code::EstopEngaged {
        (cx.cuts).mark_told(&by.recipient(), |cut| cut.by_stop && cut.device_id == *id);
    }
    let ledger = device.ledger();
    if job.sets_safe_value && ledger.output.on_since.is_some() {
        let path = id.path();
        let way_out = match ledger.standing.check_holder(by, cx.now.running_ms) {
            Ok(()) => format!("`labfabric safe {path}` (`x-fabric.devices.safe`)"),
            Err(_) => format!("its lease's holder, or `labfabric estop --device {path}`,"),
        };
        refusal.message = format!(
            "{}. Nothing was sent, so the output is still on: {way_out} switches it off",
            refusal.message
        );
        refusal.details.insert("still_on".to_owned(), true.into());
    }
}
