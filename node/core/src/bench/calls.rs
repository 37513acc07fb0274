//! Routing a call to its device, and serving the calls that span devices.

use fabric_access::permit::Permit;
use fabric_proto::bench::{Actor, BenchCall, Command};
use fabric_proto::reply::{BenchReply, RightsVersion};
use fabric_proto::witness::Witnessed;
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::principal::Principal;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::Status;
use fabric_schemas::secrets::redact_value;
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::stop::{MAX_REASON_CHARS, StopOrder};
use fabric_schemas::{CapabilityId, Code, CommandId, MhsError, OperationId, json};
use serde_json::{Value, json};

use super::devices::Devices;
use super::endings::{SessionClose, Withdrawing};
use super::revoked::Revoked;
use super::stopping::{Reply, Stopping};
use super::unknowns::UnknownList;
use super::witness::Witness;
use crate::action::Action;
use crate::context::{Caller, Context, DeferredAnswer, Ticket};
use crate::device::{Device, Interruption, Operation, belongs_to};
use crate::event::{CallId, Prepared};
use crate::journal::{self, Entry, Filing, RequestId};
use crate::monitor::alarms;
use crate::query::{self, CommandLookup, KeptRead, Query, Read, Reconcile, Resolve, StatusRead};
use crate::safety::estop::Origin;
use crate::safety::{owner, safe_state};
use crate::work::take_subject;

/// A call that no single device answers.
pub enum Waiting {
    Stop(Stopping, Reply),
    SessionClose(Box<SessionClose>),
    Withdraw(Withdrawing),
    Status {
        reads: Vec<(usize, StatusRead, Option<SafetyStatus>)>,
        permits: Vec<Permit>,
    },
    /// The journal is asked for an operation that is not open.
    Operation(RequestId, Principal, OperationId),
    Unknowns(UnknownList),
    Revoke {
        ticket: Ticket,
        version: u64,
    },
    Witness(Ticket, Witnessed),
}

/// Hands a call to whatever serves it. The caller answers an error, and keeps a [`Waiting`].
pub fn route(
    devices: &mut Devices,
    revoked: &mut Revoked,
    witness: &mut Witness,
    caller: Caller,
    call: BenchCall,
    prepared: Prepared,
    cx: &mut Context,
) -> Result<Option<Waiting>, MhsError> {
    let (id, arrival) = (caller.id, caller.arrival);
    match call {
        BenchCall::Command(command) => {
            let slot = devices.slot(&command.device_id, cx)?;
            if is_emergency_stop(&devices[slot].device, &command) {
                return Ok(Some(stop_by_command(devices, slot, command, caller, cx)));
            }
            let machine = devices.touch(slot);
            (machine.claims).command(&mut machine.device, caller, command, prepared, cx);
        }
        BenchCall::Stop { device_id, order } => {
            let (slots, deadline) = (vec![devices.slot(&device_id, cx)?], arrival.deadline);
            let stop = Stopping::begin(devices, slots, order, &Origin::Direct, Some(deadline), cx);
            return Ok(Some(Waiting::Stop(stop, Reply::Receipt)));
        }
        BenchCall::Reset {
            device_id,
            by,
            command_id,
            epoch,
        } => {
            let machine = devices.get_mut(&device_id, cx)?;
            (machine.claims).reset(&mut machine.device, caller, (by, command_id), epoch, cx);
        }
        BenchCall::Safe {
            device_id,
            by,
            command_id,
        } => {
            let machine = devices.get_mut(&device_id, cx)?;
            (machine.claims).switch_off(&mut machine.device, caller, (by, command_id), cx);
        }
        BenchCall::Restore {
            device_id,
            by,
            command_id,
            snapshot,
        } => {
            let machine = devices.get_mut(&device_id, cx)?;
            let device = &mut machine.device;
            (machine.claims).restore(device, caller, (by, command_id), snapshot, cx);
        }
        BenchCall::Read {
            device_id,
            resource,
            revision: None,
        } => {
            let machine = devices.get_mut(&device_id, cx)?;
            let read = Read::begin(&machine.device, &resource, caller, cx)?;
            machine.queries.push((caller, Query::Read(read)));
        }
        BenchCall::KeepRead {
            device_id,
            resource,
            fields,
            by,
        } => {
            let machine = devices.get_mut(&device_id, cx)?;
            let read = KeptRead::begin(&machine.device, (resource, fields), by, caller, cx)?;
            (machine.queries).push((caller, Query::KeptRead(Box::new(read))));
        }
        BenchCall::Snapshot { device_id } => {
            let machine = devices.get_mut(&device_id, cx)?;
            let query = Query::snapshot(&mut machine.device, cx)?;
            machine.queries.push((caller, query));
        }
        BenchCall::Preflight(preflight) => {
            let machine = devices.get_mut(&preflight.device_id, cx)?;
            let query = Query::preflight(&machine.device, *preflight, caller, cx);
            machine.queries.push((caller, query));
        }
        BenchCall::GetCommand(asked) => {
            let machine = devices.get_mut(&asked.device_id, cx)?;
            let lookup = Box::new(CommandLookup::begin(&mut machine.device, asked, cx));
            machine.queries.push((caller, Query::Command(lookup)));
        }
        BenchCall::Reconcile(asked) => {
            let machine = devices.get_mut(&asked.device_id, cx)?;
            let reconcile = Box::new(Reconcile::begin(&mut machine.device, asked, cx));
            machine.queries.push((caller, Query::Reconcile(reconcile)));
        }
        BenchCall::Resolve {
            command,
            applied,
            reason,
        } => {
            let machine = devices.get_mut(&command.device_id, cx)?;
            let resolve = Resolve::begin(&mut machine.device, command, applied, reason, cx)?;
            (machine.queries).push((caller, Query::Resolve(Box::new(resolve))));
        }
        BenchCall::Preview {
            device_id,
            capability_id,
            resource,
            input,
        } => {
            let device = &devices[devices.slot(&device_id, cx)?].device;
            cx.answer(id, query::preview(device, &capability_id, &resource, input));
        }
        BenchCall::Publish {
            device_id,
            by,
            event,
            extension,
        } => {
            let device = &mut devices.get_mut(&device_id, cx)?.device;
            let payload = json!({"event": event, "extension": extension});
            publish(device, caller, &by, payload, cx);
        }
        BenchCall::SafetyStatus {
            device_ids,
            permits,
        } => {
            let slots = device_ids.iter().map(|id| devices.slot(id, cx));
            let slots: Vec<usize> = slots.collect::<Result<_, _>>()?;
            let mut reads = Vec::new();
            for slot in slots {
                let read = StatusRead::begin(&mut devices.touch(slot).device, arrival.deadline, cx);
                reads.push((slot, read, None));
            }
            return Ok(Some(Waiting::Status { reads, permits }));
        }
        BenchCall::GetOperation {
            principal,
            operation_id,
        } => return Ok(operation(devices, id, principal, operation_id, cx)),
        BenchCall::CancelOperation {
            principal,
            operation_id,
            reason,
        } => {
            if !cancel(devices, caller, &principal, &operation_id, reason, cx)? {
                return Ok(operation(devices, id, principal, operation_id, cx));
            }
        }
        BenchCall::ListAlarms => cx.answer(id, Ok(devices.alarms(cx))),
        BenchCall::OrderAlarm {
            device_id,
            by,
            id,
            order,
        } => {
            let device = &mut devices.get_mut(&device_id, cx)?.device;
            let alarm = alarms::obey(device, &by, id, order, cx)?;
            answer_if_saved(caller, true, Box::new(alarm).into(), cx);
        }
        BenchCall::ListUnsettled => {
            return Ok(Some(Waiting::Unknowns(UnknownList::of(
                devices,
                arrival.deadline,
            ))));
        }
        BenchCall::UntoldCuts(owner) => {
            let untold = cx.cuts.iter().filter(|cut| cut.is_news_to(&owner, None));
            let untold = Vec::from_iter(untold.cloned());
            cx.answer(id, Ok(untold));
        }
        BenchCall::CutsTold(owner, told) => {
            (cx.cuts).mark_told(&owner, |cut| told.iter().any(|it| cut.is_same(it)));
            cx.answer(id, Ok(()));
        }
        BenchCall::Orders { orders, durably } => {
            for slot in devices.serving_slots() {
                owner::obey(&mut devices.touch(slot).device, &orders, arrival, cx);
            }
            answer_if_saved(caller, durably, ().into(), cx);
        }
        BenchCall::RightsVersion(told) => note_rights_version(devices, caller, told, cx),
        BenchCall::Revoke(tokens) => match revoked.add(tokens) {
            Some((entry, version)) => {
                let ticket = cx.commit(entry);
                return Ok(Some(Waiting::Revoke { ticket, version }));
            }
            None => cx.answer(id, Ok(())),
        },
        BenchCall::Witness(offer) => {
            let kept = witness.consider(offer, cx.now.wall);
            if !witness.is_saved() {
                let ticket = cx.commit(Entry::Witnessed(kept));
                return Ok(Some(Waiting::Witness(ticket, kept)));
            }
            cx.answer(id, Ok(kept));
        }
        BenchCall::Withdraw(lost) => {
            let withdrawing = Withdrawing::begin(devices, &lost, arrival.deadline, cx);
            return Ok(Some(Waiting::Withdraw(withdrawing)));
        }
        BenchCall::SessionRenewed {
            session_id,
            remaining_ms,
        } => {
            cx.sessions.renew(&session_id, remaining_ms, arrival);
            devices.touch_dependents(&session_id);
            cx.answer(id, Ok(()));
        }
        BenchCall::SessionClosed { session_id, end } => {
            let close = SessionClose::begin(devices, session_id, end, arrival, cx);
            return Ok(Some(Waiting::SessionClose(Box::new(close))));
        }
        BenchCall::Read { .. }
        | BenchCall::Compare(_)
        | BenchCall::SignCheckpoint
        | BenchCall::ListOperations { .. }
        | BenchCall::Watch(_)
        | BenchCall::TakeEvents { .. }
        | BenchCall::Unwatch { .. }
        | BenchCall::Metrics
        | BenchCall::QueryHistory(_)
        | BenchCall::CloseHistory
        | BenchCall::ReadHistory { .. }
        | BenchCall::HistoryKept(_)
        | BenchCall::Alarms
        | BenchCall::Recover(_)
        | BenchCall::Artifact { .. } => {
            let message = "this call decides nothing, so the bench's runtime serves it";
            return Err(MhsError::new(Code::Internal, message));
        }
    }
    Ok(None)
}

impl Waiting {
    /// Answers `call` when it can.
    pub fn poll(
        &mut self,
        call: CallId,
        devices: &Devices,
        revoked: &mut Revoked,
        witness: &mut Witness,
        cx: &mut Context,
    ) -> Option<()> {
        let answer = match self {
            Self::Stop(stopping, reply) => return stopping.poll(call, reply, devices, cx),
            Self::SessionClose(close) => close.poll(devices, cx)?.map(BenchReply::from),
            Self::Withdraw(withdrawing) => withdrawing.poll(devices, cx)?.map(BenchReply::from),
            Self::Status { reads, permits } => {
                for (slot, read, status) in reads.iter_mut().filter(|it| it.2.is_none()) {
                    *status = read.poll(&devices[*slot].device, permits, cx);
                }
                reads.iter().all(|it| it.2.is_some()).then_some(())?;
                Ok(Vec::from_iter(reads.drain(..).flat_map(|it| it.2)).into())
            }
            Self::Operation(request, by, id) => cx.found(*request)?.and_then(|found| {
                let found = found.filter(|it| belongs_to(&it.receipt, by));
                found.map(|it| it.raw.into()).ok_or_else(|| {
                    let message = format!("this principal has no operation {id}");
                    MhsError::new(Code::OperationUnknown, message)
                })
            }),
            Self::Unknowns(list) => list.poll(devices, cx)?.map(BenchReply::from),
            Self::Revoke { ticket, version } => {
                let saved = ticket.poll(cx)?.map(|()| revoked.note_saved(*version));
                saved.map(BenchReply::from)
            }
            Self::Witness(ticket, kept) => ticket.poll(cx)?.map(|()| {
                witness.note_saved(*kept);
                BenchReply::from(*kept)
            }),
        };
        cx.answer(call, answer);
        Some(())
    }
}

/// Answers at once, or if `must_be_saved`, when the disk has all that was written so far.
fn answer_if_saved(caller: Caller, must_be_saved: bool, value: BenchReply, cx: &mut Context) {
    if !must_be_saved {
        return cx.answer(caller.id, Ok(value));
    }
    let ticket = cx.commit(Entry::Checkpoint);
    cx.defer(DeferredAnswer {
        deadline: Some(caller.arrival.deadline),
        value: Some(value),
        ..DeferredAnswer::new(caller.id, ticket)
    });
}

/// The answer is the highest version that any member has told.
fn note_rights_version(devices: &mut Devices, caller: Caller, told: u64, cx: &mut Context) {
    let (mut highest, mut is_news) = (told, false);
    for slot in devices.serving_slots() {
        let known = devices[slot].device.ledger().rights_version;
        highest = highest.max(known);
        if known < told {
            let device = &mut devices.touch(slot).device;
            device.record.ledger_mut().rights_version = told;
            device.save_ledger(cx);
            is_news = true;
        }
    }
    let highest = RightsVersion { version: highest };
    answer_if_saved(caller, is_news, highest.into(), cx);
}

fn is_emergency_stop(device: &Device, command: &Command) -> bool {
    let mut bindings = device.contract().bindings();
    bindings
        .any(|it| it.purpose == Purpose::EmergencyStop && it.capability_id == command.capability_id)
}

/// `cap.motion.estop.v1` is the emergency stop itself, whatever its input (CORE-074).
fn stop_by_command(
    devices: &mut Devices,
    slot: usize,
    mut command: Box<Command>,
    caller: Caller,
    cx: &mut Context,
) -> Waiting {
    let mut act = take_subject(&devices[slot].device, &mut command, cx);
    act.input = redact_value(act.input);
    let reason = act.input["reason"].as_str().unwrap_or("no reason given");
    let order = StopOrder {
        id: cx.new_id(),
        command_id: act.command_id,
        principal: act.principal.clone(),
        session_id: act.session_id.clone(),
        labels: act.labels.clone(),
        reason: json::abridge(reason, MAX_REASON_CHARS),
        ordered_at: cx.now.wall,
        only: None,
    };
    let (origin, deadline) = (Origin::Command(Box::new(act)), caller.arrival.deadline);
    let stopping = Stopping::begin(devices, vec![slot], order, &origin, Some(deadline), cx);
    Waiting::Stop(stopping, Reply::Receipt)
}

/// An extension profile's event. It is told only once it is on record, and touches no instrument.
fn publish(device: &mut Device, caller: Caller, by: &Actor, mut payload: Value, cx: &mut Context) {
    let class = CapabilityId::literal(CapabilityId::EVENT);
    let act = device.act(by, cx.new_id(), class.clone(), payload.clone(), cx);
    let mut receipt = device.begin_receipt(act, cx);
    receipt.status = Status::Completed;
    receipt.ended_at = Some(receipt.accepted_at);
    payload["receipt_id"] = json!(receipt.receipt_id);
    let event = Event {
        capability_id: Some(class),
        ..device.event(Stream::Events, payload, cx)
    };
    let ticket = device.commit(Entry::receipt(receipt, Filing::Note), cx);
    cx.defer(DeferredAnswer {
        deadline: Some(caller.arrival.deadline),
        then: vec![Action::Publish(Box::new(event))],
        ..DeferredAnswer::new(caller.id, ticket)
    });
}

/// An open operation that this principal may see.
fn find(devices: &Devices, by: &Principal, id: &OperationId) -> Option<(usize, CommandId)> {
    let is_it = |it: &&Operation| it.id() == Some(id) && (by.is_operator() || it.principal == *by);
    devices.serving().find_map(|device| {
        let found = device.open.iter().find(is_it)?;
        Some((device.instrument.slot, found.receipt().command_id))
    })
}

fn operation(
    devices: &mut Devices,
    call: CallId,
    by: Principal,
    id: OperationId,
    cx: &mut Context,
) -> Option<Waiting> {
    if let Some((slot, command)) = find(devices, &by, &id) {
        devices
            .touch(slot)
            .claims
            .observe(command, call, cx.now.instant);
        return None;
    }
    let request = cx.query(None, journal::Query::Operation(id.clone()));
    Some(Waiting::Operation(request, by, id))
}

/// False if no such operation is running, and the call has yet to be answered.
fn cancel(
    devices: &mut Devices,
    caller: Caller,
    by: &Principal,
    id: &OperationId,
    reason: Option<String>,
    cx: &mut Context,
) -> Result<bool, MhsError> {
    let Some((slot, command)) = find(devices, by, id) else {
        return Ok(false);
    };
    let machine = devices.touch(slot);
    let operation = &machine.device.open[command];
    if !operation.is_running() {
        return Ok(false);
    }
    if !operation.class.cancellable || operation.class.urgent {
        let message = format!("the operation {id} cannot be cancelled");
        return Err(MhsError::new(Code::NotCancellable, message));
    }
    let asker = owner::asker(&machine.device, by, &operation.receipt().session_id);
    let why = Interruption::new(by, reason.as_deref().unwrap_or("cancelled on request"));
    safe_state::cancel(&mut machine.device, command, &why.asked_by(asker), cx);
    (machine.claims).observe(command, caller.id, caller.arrival.deadline);
    Ok(true)
}
