//! At most once (P2): claiming a command id, answering its retries, and answering on time.
//!
//! A claim stands from a command's arrival until its receipt is durable. Before that the journal
//! could not answer a retry, and the retry would act again.

mod command;
mod readback;
mod reset;
mod restore;
mod switch_off;
mod waiter;

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_proto::bench::{Actor, Command, MAX_OPEN_COMMANDS};
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CapabilityId, Code, CommandId, MhsError, Object, RawJson};
use serde_json::{Value, json};

use self::command::{CommandRun, Unresolved};
pub use self::command::{MAX_INLINE_OUTPUT_BYTES, note_progress, take_subject, write_output};
pub use self::readback::{Readback, is_verifiable};
use self::reset::Reset;
use self::restore::Restore;
pub use self::restore::{check_takes_snapshots, snapshot_of};
use self::switch_off::SwitchOff;
use self::waiter::{Waiter, replayed, unrecorded};
use crate::action::{CommandReport, Report};
use crate::context::{Caller, Context, DeferredAnswer, Step, Ticket, step_all};
use crate::device::{Class, Device, FinalWrite, Operation, belongs_to};
use crate::event::{CallId, Prepared, Trace};
use crate::journal::{Continuity, Entry, Filing, Recorded, RequestId, write_failed};
use crate::precheck::Precheck;

/// How long a command that makes its device safer waits to learn from the disk whether it is a retry.
const URGENT_LOOKUP: Duration = Duration::from_millis(100);

/// What is done under a claim. It ends by giving the journal its receipt, or with the error of a
/// disk that did not take its intent.
enum Work {
    Command(Box<CommandRun>),
    Reset(Box<Reset>),
    SwitchOff(Box<SwitchOff>),
    Restore(Box<Restore>),
}

impl Work {
    fn step(
        &mut self,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Step<Result<FinalWrite, MhsError>>> {
        match self {
            Self::Command(work) => work.step(device, cx),
            Self::Reset(work) => Some(work.step(device, cx)?.map(Ok)),
            Self::SwitchOff(work) => Some(work.step(device, cx)?.map(Ok)),
            Self::Restore(work) => work.step(device, cx),
        }
    }
}

/// Work whose id has yet to be claimed.
struct Submission {
    caller: Caller,
    operation: Operation,
    work: Work,
    trace: Option<Trace>,
}

/// A device's work, from its arrival to its answer.
#[derive(Default)]
pub struct Claims {
    /// These wait for a new journal to learn which ids its predecessors have seen.
    parked: Vec<Submission>,
    claims: Vec<Claim>,
}

impl Claims {
    pub fn command(
        &mut self,
        device: &mut Device,
        caller: Caller,
        command: Box<Command>,
        Prepared { trace, precheck }: Prepared,
        cx: &mut Context,
    ) {
        let trace_id = trace.as_ref().and_then(|it| it.id.clone());
        let precheck = (precheck.filter(|it| it.is_for(device.installed())))
            .unwrap_or_else(|| Box::new(Precheck::new(&command, device.installed())));
        match CommandRun::new(device, command, *precheck, caller.arrival, trace_id, cx) {
            Ok((operation, run)) => {
                let submission = Submission {
                    caller,
                    operation,
                    work: Work::Command(run),
                    trace,
                };
                self.submit(device, submission, cx);
            }
            Err(Unresolved::Malformed(error)) => cx.fail(caller.id, error),
            Err(Unresolved::Refused(receipt, error)) => {
                refuse(device, caller.id, *receipt, error, cx);
            }
        }
    }

    pub fn reset(
        &mut self,
        device: &mut Device,
        caller: Caller,
        (by, id): (Actor, CommandId),
        epoch: Option<u64>,
        cx: &mut Context,
    ) {
        let operation = own_operation(device, (&by, id), CapabilityId::RESET, json!({}), cx);
        let work = Work::Reset(Box::new(Reset::new(device, id, by, epoch, caller.arrival)));
        self.submit(device, Submission::new(caller, operation, work), cx);
    }

    pub fn switch_off(
        &mut self,
        device: &mut Device,
        caller: Caller,
        (by, id): (Actor, CommandId),
        cx: &mut Context,
    ) {
        let class = CapabilityId::SAFE_STATE;
        let mut operation = own_operation(device, (&by, id), class, json!({}), cx);
        operation.class.urgent = true;
        operation.receipt_mut().vendor.fabric.turn = by.turn.clone();
        let work = Work::SwitchOff(Box::new(SwitchOff::new(id, by)));
        self.submit(device, Submission::new(caller, operation, work), cx);
    }

    pub fn restore(
        &mut self,
        device: &mut Device,
        caller: Caller,
        (by, id): (Actor, CommandId),
        snapshot: Object,
        cx: &mut Context,
    ) {
        let restore = Restore::new(device, id, by.clone(), &snapshot, caller.arrival, cx);
        let class = CapabilityId::RESTORE;
        let mut operation = own_operation(device, (&by, id), class, snapshot.into(), cx);
        operation.class.effectful = true;
        let work = Work::Restore(Box::new(restore));
        self.submit(device, Submission::new(caller, operation, work), cx);
    }

    /// Answers `call` with an open command's receipt: the final one, or else the present one at
    /// `deadline`.
    pub fn observe(&mut self, id: CommandId, call: CallId, deadline: Instant) {
        self.join(id, Waiter::observer(call, deadline));
    }

    fn join(&mut self, id: CommandId, waiter: Waiter) {
        if let Some(claim) = self.claims.iter_mut().find(|claim| claim.id == id) {
            claim.waiters.push(waiter);
        }
    }

    /// Starts the work, unless its command id is open already (CORE-060, step 4).
    fn submit(&mut self, device: &mut Device, submission: Submission, cx: &mut Context) {
        let (caller, operation) = (submission.caller, &submission.operation);
        let is_urgent = operation.class.urgent;
        if !is_urgent {
            if cx.continuity == Continuity::Inheriting && !cx.is_due(caller.arrival.deadline) {
                return self.parked.push(submission);
            }
            if let Err(error) = check_accepting(cx) {
                return cx.fail(caller.id, error);
            }
        }
        let (id, principal) = (operation.receipt().command_id, &operation.principal);
        match device.open.get(id) {
            Some(first) if !is_retry(operation, first.receipt()) => {
                refuse(device, caller.id, operation.draft_final(cx), reuse(), cx);
            }
            Some(_) if cx.retry_places.take(principal) => {
                self.join(id, Waiter::retry(caller, principal.id.clone()));
            }
            Some(_) => cx.fail(caller.id, unrecorded()),
            None if is_urgent || cx.command_places.take(principal) => {
                self.claims.push(Claim {
                    id,
                    phase: Phase::LookingUp {
                        request: device.look_up(id, cx),
                        give_up: is_urgent.then(|| cx.after(URGENT_LOOKUP)),
                    },
                    work: submission.work,
                    waiters: vec![Waiter::sender(caller)],
                    trace: submission.trace,
                });
                device.open.insert(submission.operation);
            }
            None => cx.fail(caller.id, full()),
        }
    }

    pub fn advance(&mut self, device: &mut Device, cx: &mut Context) -> bool {
        for submission in std::mem::take(&mut self.parked) {
            self.submit(device, submission, cx);
        }
        step_all(&mut self.claims, |claim| claim.step(device, cx))
    }
}

impl Submission {
    fn new(caller: Caller, operation: Operation, work: Work) -> Self {
        Self {
            caller,
            operation,
            work,
            trace: None,
        }
    }
}

/// For a call that is not one of the device's own capabilities.
fn own_operation(
    device: &Device,
    (by, id): (&Actor, CommandId),
    class: &'static str,
    input: Value,
    cx: &mut Context,
) -> Operation {
    let act = device.act(by, id, CapabilityId::literal(class), input, cx);
    let receipt = device.begin_receipt(act, cx);
    Operation::new(receipt, by.principal.clone(), Class::default(), cx)
}

struct Claim {
    id: CommandId,
    work: Work,
    phase: Phase,
    /// The work goes on whatever becomes of them.
    waiters: Vec<Waiter>,
    trace: Option<Trace>,
}

enum Phase {
    /// Has an earlier command had this id?
    LookingUp {
        request: RequestId,
        give_up: Option<Instant>,
    },
    Working,
    Recording {
        ticket: Ticket,
        since: Instant,
    },
}

impl Claim {
    fn step(&mut self, device: &mut Device, cx: &mut Context) -> Option<Step> {
        match self.step_phase(device, cx) {
            Some(Step::Moved) => Some(Step::Moved),
            Some(Step::Finished(answer)) => {
                self.answer_all(&answer, cx);
                let operation = device.open.remove(self.id);
                if let Some(operation) = operation.filter(|it| !it.class.urgent) {
                    cx.command_places.give_back(&operation.principal.id);
                }
                Some(Step::Finished(()))
            }
            None => {
                (self.waiters).retain_mut(|waiter| waiter.poll(self.id, device, cx).is_none());
                None
            }
        }
    }

    fn answer_all(&mut self, answer: &Result<RawJson, MhsError>, cx: &mut Context) {
        let mut for_retries = None;
        for waiter in self.waiters.drain(..) {
            let answer = match waiter.is_retry() {
                true => &*for_retries.get_or_insert_with(|| answer.clone().map(replayed)),
                false => answer,
            };
            let call = waiter.leave(cx);
            cx.answer(call, answer.clone());
        }
    }

    fn step_phase(
        &mut self,
        device: &mut Device,
        cx: &mut Context,
    ) -> Option<Step<Result<RawJson, MhsError>>> {
        self.phase = match &mut self.phase {
            Phase::LookingUp { request, give_up } => {
                let found = match (cx.found(*request), *give_up) {
                    (Some(found), None) => found,
                    (Some(found), Some(_)) => Ok(found.ok().flatten()),
                    (None, give_up) => cx.wait_until(give_up?).map(|()| Ok(None))?,
                };
                let operation = &device.open[self.id];
                match found {
                    Ok(None) => Phase::Working,
                    Ok(Some(Recorded { receipt, raw })) if is_retry(operation, &receipt) => {
                        return Some(Step::Finished(Ok(replayed(raw))));
                    }
                    Ok(Some(_)) => {
                        let receipt = operation.draft_final(cx);
                        for waiter in std::mem::take(&mut self.waiters) {
                            let mut receipt = receipt.clone();
                            receipt.receipt_id = cx.new_id();
                            refuse(device, waiter.leave(cx), receipt, reuse(), cx);
                        }
                        return Some(Step::Finished(Err(reuse())));
                    }
                    Err(error) => return Some(Step::Finished(Err(error))),
                }
            }
            Phase::Working => match self.work.step(device, cx)? {
                Step::Moved => Phase::Working,
                Step::Finished(Ok(FinalWrite { ticket, at })) => {
                    Phase::Recording { ticket, since: at }
                }
                Step::Finished(Err(error)) => return Some(Step::Finished(Err(error))),
            },
            Phase::Recording { ticket, since } => {
                let written = ticket.poll(cx)?;
                let operation = &device.open[self.id];
                let receipt = operation.receipt();
                if let Err(error) = written {
                    // The journal tries again, and the claim stands until it succeeds.
                    let error = match (receipt.status, &receipt.error) {
                        // The news of a cut is given once, so it must not be lost with the receipt.
                        (Status::Rejected, Some(refusal)) if reports_cut(refusal) => {
                            refusal.clone().detail("receipt_recorded", false)
                        }
                        (Status::Rejected, _) => error,
                        _ => unrecorded().reason("journal_write_failed"),
                    };
                    device.open[self.id].is_unrecorded = true;
                    self.answer_all(&Err(error), cx);
                    return None;
                }
                cx.report(Report::Command(CommandReport {
                    receipt: receipt.clone(),
                    is_long_running: operation.class.long_running,
                    ended_after: *since - operation.began,
                    durable_after: cx.since(operation.began),
                    trace: self.trace.take(),
                }));
                device.announce_outcome(receipt, cx);
                let chained = ticket.take_chained().ok_or_else(write_failed);
                return Some(Step::Finished(chained));
            }
        };
        Some(Step::Moved)
    }
}

fn reports_cut(refusal: &MhsError) -> bool {
    refusal.has_reason(INTERRUPTED) || refusal.code == Code::EstopEngaged
}

/// Chains a refusal that has no claim on its command id.
fn refuse(
    device: &mut Device,
    call: CallId,
    mut receipt: Receipt,
    error: MhsError,
    cx: &mut Context,
) {
    device.reject(&mut receipt, error);
    let receipt = Arc::new(receipt);
    let then = device.outcome_news(&receipt, cx).collect();
    let ticket = cx.commit(Entry::receipt(receipt, Filing::Refusal));
    cx.defer(DeferredAnswer {
        then,
        ..DeferredAnswer::new(call, ticket)
    });
}

fn check_accepting(cx: &Context) -> Result<(), MhsError> {
    cx.check_journal()?;
    cx.check_not_shutting_down()
}

/// A retry is answered with the receipt, so it must come from someone who may see that.
fn is_retry(operation: &Operation, first: &Receipt) -> bool {
    first.input_digest == operation.receipt().input_digest
        && belongs_to(first, &operation.principal)
}

fn full() -> MhsError {
    let message = format!("none of the bench's {MAX_OPEN_COMMANDS} places is free for this caller");
    MhsError::new(Code::Overloaded, message)
}

fn reuse() -> MhsError {
    let message =
        "this `command_id` belongs to a command with another principal, capability or input";
    MhsError::new(Code::CommandIdReuse, message)
}
