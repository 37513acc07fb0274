//! A step's command, from its permit to its final receipt.
//!
//! Every try has the same command id, so however many there are, the command acts at most once.

use std::sync::Arc;
use std::time::Instant;

use fabric_access::permit::Permit;
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::receipt::{Status, input_digest};
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::{ApprovalId, Code, MhsError, OperationId, PermitId};
use serde::Deserialize;

use super::io::{Exchange, Io};
use super::protocol::{ApiCall, Reply, Request, StepCommand, wrong_reply};
use super::retries::{
    APPROVAL_LAPSED, FOLLOW_EVERY, Next, Retries, Tried, called_off, outcome_unknown,
};
use crate::Context;
use crate::state::{AttemptResult, PlanSpec, approvers_needed, find_binding, is_still_running};

enum Stage {
    /// The next try begins at this time.
    Paused(Instant),
    /// Asks the bench whether an earlier copy has arrived.
    FindEarlierCopy,
    /// Asks the bench whether one of these is unspent. An earlier try or an earlier leader
    /// collected them, and no operator should be asked twice.
    FindPermit(Vec<Permit>),
    RequestPermit,
    AwaitApproval(ApprovalId),
    Send(Option<PermitId>),
    /// Asks the bench, at this time, whether a lost copy has acted in spite of this refusal.
    ConfirmRefusal(Instant, AttemptResult),
    Ended(AttemptResult),
}

pub(super) struct CommandRun {
    spec: Arc<PlanSpec>,
    command: StepCommand,
    stage: Stage,
    exchange: Exchange,
    retries: Retries,
    /// Present once the step has been called off. No further copy is sent then.
    cancel: Option<Cancel>,
}

/// Cancels the command's operation as soon as its bench shows one. A copy may still be on its way.
#[derive(Default)]
struct Cancel {
    operation: Option<OperationId>,
    exchange: Exchange,
    is_done: bool,
}

impl Cancel {
    fn poll(&mut self, command: &CommandRef, io: &mut Io) -> Option<()> {
        while !self.is_done {
            if let Some(operation_id) = self.operation.clone() {
                let cancel = || BenchCall::CancelOperation {
                    principal: command.principal.clone(),
                    operation_id,
                    reason: Some("its plan is ending".to_owned()),
                };
                let answer = self.exchange.call_bench(io, &command.device_id, cancel)?;
                self.is_done = answer.is_ok();
                self.operation = None;
            } else {
                let found = self.exchange.find_command(io, command)?;
                let running = found.ok().flatten().filter(is_still_running);
                self.operation = running.and_then(|it| it.operation_id);
            }
            if self.operation.is_none() {
                self.exchange.pause(FOLLOW_EVERY, io);
            }
        }
        Some(())
    }
}

impl CommandRun {
    /// If `is_resumed`, an earlier leader may have sent the command.
    pub fn new(spec: Arc<PlanSpec>, command: StepCommand, is_resumed: bool, io: &mut Io) -> Self {
        let mut retries = Retries::new(io);
        if is_resumed {
            retries.note_lost_copy(io.cx.now);
        }
        Self {
            spec,
            command,
            stage: Stage::Paused(io.cx.now),
            exchange: Exchange::default(),
            retries,
            cancel: None,
        }
    }

    /// The command is followed to its end all the same, so that the plan knows what it did.
    pub fn call_off(&mut self, io: &mut Io) {
        let reference = self.reference();
        self.cancel.get_or_insert_default().poll(&reference, io);
        if let Stage::FindPermit(_) | Stage::RequestPermit | Stage::AwaitApproval(_) = self.stage {
            self.exchange = Exchange::default();
            self.stage = self.begin_sending(io.cx);
        }
    }

    fn reference(&self) -> CommandRef {
        CommandRef {
            principal: self.spec.session.principal.clone(),
            device_id: self.command.device_id.clone(),
            command_id: self.command.command_id,
        }
    }

    pub fn poll(&mut self, io: &mut Io) -> Option<AttemptResult> {
        loop {
            if let Stage::Ended(result) = &self.stage {
                return Some(result.clone());
            }
            self.stage = self.next_stage(io)?;
        }
    }

    fn next_stage(&mut self, io: &mut Io) -> Option<Stage> {
        let cx = io.cx;
        let reference = self.reference();
        Some(match &self.stage {
            Stage::Paused(until) => {
                io.wait_until(*until)?;
                match self.retries.bench_may_have_it() {
                    true => Stage::FindEarlierCopy,
                    false => self.begin_sending(cx),
                }
            }
            Stage::FindEarlierCopy => match self.exchange.find_command(io, &reference)? {
                Ok(Some(receipt)) => self.after(Tried::Receipt(Box::new(receipt)), cx),
                Ok(None) => self.begin_sending(cx),
                Err(error) => self.after(Tried::Unreachable(error), cx),
            },
            Stage::FindPermit(permits) => {
                let device = &self.command.device_id;
                let reply = self
                    .exchange
                    .call_bench(io, device, || BenchCall::SafetyStatus {
                        device_ids: vec![device.clone()],
                        permits: permits.clone(),
                    })?;
                match reply.and_then(Reply::of_bench::<Vec<SafetyStatus>>) {
                    Ok(statuses) => match statuses.into_iter().flat_map(|it| it.permits).next() {
                        Some(unspent) => Stage::Send(Some(unspent.permit_id)),
                        None => Stage::RequestPermit,
                    },
                    Err(error) => self.without_permit(error, cx),
                }
            }
            Stage::RequestPermit => match self.call_api(io, ApiCall::RequestPermit)? {
                Ok(Reply::Permit(permit)) => Stage::Send(Some(permit)),
                Ok(_) => self.without_permit(wrong_reply(), cx),
                Err(error) => match awaited_approval(&error) {
                    Some(id) => Stage::AwaitApproval(id),
                    None => self.without_permit(error, cx),
                },
            },
            Stage::AwaitApproval(id) => match cx.state.approval(id, cx.leader_time) {
                Ok(approval) if approval.is_pending() => return None,
                Ok(_) => Stage::RequestPermit,
                Err(_) => {
                    let message = format!("nobody approved {id} before it lapsed");
                    let error = MhsError::new(Code::ApprovalRequired, message);
                    self.without_permit(error.reason(APPROVAL_LAPSED), cx)
                }
            },
            Stage::Send(permit) => {
                let permit = permit.clone();
                let tried = match self.call_api(io, |command| ApiCall::Send(command, permit))? {
                    Ok(Reply::Receipt(receipt)) => Tried::Receipt(receipt),
                    Ok(_) => Tried::AnswerLost(wrong_reply()),
                    Err(error) if may_have_been_sent(&error) => Tried::AnswerLost(error),
                    Err(error) => Tried::Refused(error),
                };
                self.after(tried, cx)
            }
            Stage::ConfirmRefusal(at, refusal) => {
                io.wait_until(*at)?;
                match self.exchange.find_command(io, &reference)? {
                    Ok(Some(receipt)) if receipt.status != Status::Rejected => {
                        self.after(Tried::Receipt(Box::new(receipt)), cx)
                    }
                    Ok(_) => Stage::Ended(refusal.clone()),
                    Err(error) => Stage::Ended(outcome_unknown(&error)),
                }
            }
            Stage::Ended(_) => return None,
        })
    }

    fn call_api(
        &mut self,
        io: &mut Io,
        call: impl FnOnce(StepCommand) -> ApiCall,
    ) -> Option<Result<Reply, MhsError>> {
        let request = || Request::CallApi(self.spec.clone(), call(self.command.clone()));
        self.exchange.poll(io, request)
    }

    fn begin_sending(&mut self, cx: Context) -> Stage {
        if self.cancel.is_some() {
            return self.after(Tried::Refused(called_off()), cx);
        }
        let command = &self.command;
        let caller = match cx.state.plan_caller(&self.spec, cx.leader_time) {
            Ok(caller) => caller,
            Err(error) => return self.without_permit(error, cx),
        };
        let (class, resource) = (&command.capability_id, command.resource.as_ref());
        let approvers = cx
            .state
            .directory
            .get(&command.device_id)
            .and_then(|device| {
                let binding = find_binding(device, class, resource)?;
                Some(approvers_needed(
                    &caller,
                    device,
                    binding,
                    Some(&command.input),
                ))
            });
        if approvers.unwrap_or(0) == 0 {
            return Stage::Send(None);
        }
        let session = &self.spec.session;
        let digest = input_digest(class, resource, &command.input);
        let mut permits = cx.state.permits_of(&session.principal.id, cx.leader_time);
        permits.retain(|Permit { subject, .. }| {
            subject.session_id.as_ref() == Some(&session.id)
                && subject.device_id == command.device_id
                && subject.input_digest == digest
        });
        match permits.is_empty() {
            true => Stage::RequestPermit,
            false => Stage::FindPermit(permits),
        }
    }

    /// The command was not sent. A request for a permit cannot actuate, so one whose outcome is
    /// unknown may simply be repeated.
    fn without_permit(&mut self, error: MhsError, cx: Context) -> Stage {
        let is_unknown = error.code.area() == "OUTCOME" && error.code != Code::OutcomeAborted;
        let error = if is_unknown { error.may_retry() } else { error };
        self.after(Tried::Refused(error), cx)
    }

    fn after(&mut self, tried: Tried, cx: Context) -> Stage {
        match self.retries.after(tried, cx.now) {
            Next::TryAgain(pause) => Stage::Paused(cx.now + pause),
            Next::ConfirmAt(at, refusal) => Stage::ConfirmRefusal(at, refusal),
            Next::End(result) => Stage::Ended(result),
        }
    }
}

fn may_have_been_sent(error: &MhsError) -> bool {
    matches!(
        error.code,
        Code::OutcomeUnknown | Code::OutcomeTimeout | Code::Internal
    )
}

/// The approval that a request for a permit is waiting for.
fn awaited_approval(refusal: &MhsError) -> Option<ApprovalId> {
    let id = refusal.details.get("approval_id")?;
    let id = ApprovalId::deserialize(id).ok();
    id.filter(|_| refusal.code == Code::ApprovalRequired)
}
