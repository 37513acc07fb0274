//! One step, from its beginning to what the cluster keeps of its end.

use std::time::Duration;

use fabric_access::permit::Permit;
use fabric_control_core::state::is_still_running;
use fabric_control_core::state::{Attempt, AttemptResult, PlanProgress, PlanSpec};
use fabric_facade::IntoRequest;
use fabric_facade::methods::{ReadResource, RequestPermit, SendCommand};
use fabric_facade::{Endpoint, read_answer, unknown_device};
use fabric_plan::{Action, Condition, Work};
use fabric_proto::bench::{BenchCall, CommandRef, Origin, SessionTally};
use fabric_schemas::manifest::Quality;
use fabric_schemas::owner::{Cause, End};
use fabric_schemas::reading::Reading;
use fabric_schemas::receipt::{Receipt, Status, input_digest};
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::time::millis;
use fabric_schemas::{ApprovalId, Code, DeviceId, MhsError, PermitId, ResourceId, Timestamp, json};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

use super::casting::{approvers, binding};
use super::conductor::Conductor;
use super::tries::{COMMAND_DEADLINE, FOLLOW_EVERY, LAPSED, Next, Patience, Tries, Try, unknown};
use super::{Member, after};

const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const READ_EVERY_MS: u64 = 200;

/// A step's command, with its input filled in.
struct Order<'a> {
    command: CommandRef,
    action: &'a Action,
    input: Value,
}

pub fn command_of(spec: &PlanSpec, attempt: &Attempt) -> Option<CommandRef> {
    Some(CommandRef {
        principal: spec.session.principal.clone(),
        device_id: spec.plan.steps[attempt.step].device()?.clone(),
        command_id: attempt.command_id?,
    })
}

fn unconsented() -> AttemptResult {
    let message = "it was not sent, because its step may have acted only in part";
    let error = MhsError::new(Code::OutcomeAborted, message)
        .reason("step_incomplete")
        .remedy("Look at the device. Then `retry` sends this undo, and `continue` passes over it.");
    AttemptResult::by_error(Status::Rejected, error)
}

impl Member {
    pub(super) async fn ask_about<T: DeserializeOwned>(
        &self,
        device: &DeviceId,
        call: BenchCall,
    ) -> Result<T, MhsError> {
        let bench = device.bench().ok_or_else(|| unknown_device(device))?;
        let origin = Origin::unasked(tokio::time::Instant::now());
        read_answer(&self.ask(&bench, call, origin, after(ANSWER_WITHIN)).await?)
    }

    /// It asks the bench directly: a grant that has since been removed must not hide an outcome.
    pub(super) async fn find_command(
        &self,
        command: &CommandRef,
    ) -> Result<Option<Receipt>, MhsError> {
        let call = BenchCall::GetCommand(command.clone());
        match self.ask_about(&command.device_id, call).await {
            Err(error) if error.has_reason("command_unknown") => Ok(None),
            found => found.map(Some),
        }
    }
}

impl Conductor {
    /// If `is_resumed`, an earlier leader may have sent the command.
    pub(super) async fn perform(
        &self,
        progress: &PlanProgress,
        attempt: &Attempt,
        is_resumed: bool,
    ) -> AttemptResult {
        let plan = &self.spec.plan;
        if progress.needs_consent(plan) {
            return unconsented();
        }
        let step = &plan.steps[attempt.step];
        if let Some((command, action)) =
            command_of(&self.spec, attempt).zip(step.action(attempt.is_undo))
        {
            let output = |step| progress.completed(step)?.output.as_ref();
            let order = plan.input_of(attempt.step, attempt.is_undo, output);
            return match order.map(|input| Order {
                command,
                action,
                input,
            }) {
                Ok(order) => self.carry_out(&order, is_resumed).await,
                Err(error) => AttemptResult::by_error(Status::Rejected, error),
            };
        }
        match &step.work {
            Work::Until {
                device_id,
                resource: Some(resource),
                condition,
            } => {
                self.watch(device_id, resource, condition, attempt.started_at)
                    .await
            }
            Work::DelayMs(delay_ms) => {
                sleep(self.left_of(*delay_ms, attempt.started_at)).await;
                AttemptResult::completed(None)
            }
            // Submitting a plan names the resource of each wait.
            Work::Command { .. } | Work::Until { .. } => AttemptResult::never_ran(),
        }
    }

    /// A wait counts from its step's beginning, whoever led then.
    fn left_of(&self, wait_ms: u64, began: Timestamp) -> Duration {
        Duration::from_millis(wait_ms).saturating_sub(self.member.cluster.now().since(began))
    }

    async fn watch(
        &self,
        device: &DeviceId,
        resource: &ResourceId,
        condition: &Condition,
        began: Timestamp,
    ) -> AttemptResult {
        let every = Duration::from_millis(condition.every_ms.unwrap_or(READ_EVERY_MS));
        let read = ReadResource::whole(device, resource).deadline_ms(millis(ANSWER_WITHIN));
        loop {
            let finding = match self.send(read.clone()).await {
                Ok(Reading { state, fabric, .. }) => {
                    let quality = fabric.readings.get(&condition.field).map(|it| it.quality);
                    let value = state.get(&condition.field).unwrap_or(&Value::Null);
                    match quality.unwrap_or_default() {
                        Quality::Good if condition.holds(value) => {
                            return AttemptResult::completed(Some(state));
                        }
                        Quality::Good => format!("it reads {value}"),
                        _ => format!("its reading is {}", json::to_value(&quality)),
                    }
                }
                Err(error) if error.retryable || error.code.area() == "OUTCOME" => {
                    error.message.clone()
                }
                Err(error) => return AttemptResult::by_error(Status::Failed, error),
            };
            let left = self.left_of(condition.timeout_ms, began);
            if left.is_zero() {
                let waited = condition.timeout_ms;
                let message = format!("it waited {waited} ms until {condition}, and {finding}");
                let error = MhsError::new(Code::PreconditionUnmet, message);
                return AttemptResult::by_error(Status::Failed, error.reason("until_timed_out"));
            }
            sleep(every.min(left)).await;
        }
    }

    /// Every try has the same command id, so however many there are, it acts at most once.
    async fn carry_out(&self, order: &Order<'_>, is_resumed: bool) -> AttemptResult {
        let mut tries = Tries::default();
        if is_resumed {
            tries.note_stray(Instant::now());
        }
        loop {
            let tried = self.try_once(order, tries.in_doubt).await;
            match tries.after(tried, Instant::now()) {
                Next::Again(pause) => sleep(pause).await,
                Next::End(ending) => return ending,
                Next::Confirm(at, refusal) => {
                    sleep_until(at).await;
                    match self.member.find_command(&order.command).await {
                        // The next try follows it.
                        Ok(Some(receipt)) if receipt.status != Status::Rejected => {}
                        Ok(_) => return refusal,
                        Err(error) => return unknown(&error),
                    }
                }
            }
        }
    }

    async fn try_once(&self, order: &Order<'_>, in_doubt: bool) -> Try {
        let CommandRef {
            device_id,
            command_id,
            ..
        } = &order.command;
        if in_doubt {
            match self.member.find_command(&order.command).await {
                Ok(Some(receipt)) => return Try::Receipt(Box::new(receipt)),
                Ok(None) => {}
                Err(error) => return Try::Unheard(error),
            }
        }
        let action = order.action;
        let input = order.input.clone();
        let mut params = SendCommand::new(
            device_id,
            &action.capability_id,
            action.resource.as_ref(),
            input,
            *command_id,
        );
        match self.permit(order, &params).await {
            Ok(permit) => params.permit_id = permit.map(|id| id.to_string()),
            Err(error) if error.code.area() == "OUTCOME" && error.code != Code::OutcomeAborted => {
                return Try::Refused(error.may_retry());
            }
            Err(error) => return Try::Refused(error),
        }
        let spec = &self.spec;
        params.lease = spec
            .acted_on
            .contains(device_id)
            .then(|| spec.lease.to_string());
        params.trace_id = Some(spec.id.to_string());
        match self
            .send(params.deadline_ms(millis(COMMAND_DEADLINE)))
            .await
        {
            Ok(receipt) => Try::Receipt(Box::new(receipt)),
            Err(error) => match error.code {
                Code::OutcomeUnknown | Code::OutcomeTimeout | Code::Internal => Try::Lost(error),
                _ => Try::Refused(error),
            },
        }
    }

    /// The permit for a command that needs one, once operators have approved it.
    async fn permit(
        &self,
        order: &Order<'_>,
        params: &SendCommand,
    ) -> Result<Option<PermitId>, MhsError> {
        let (caller, directory) = (self.caller()?, self.member.devices());
        let device = directory.get(&order.command.device_id);
        let needed = device.and_then(|it| {
            let bound = binding(it, order.action)?;
            Some(approvers(&caller, it, bound, Some(&order.input)))
        });
        if needed.unwrap_or(0) == 0 {
            return Ok(None);
        }
        if let Some(held) = self.unspent_permit(order).await? {
            return Ok(Some(held));
        }
        loop {
            let waiting = match self.send(RequestPermit::from(params)).await {
                Err(error) if error.code == Code::ApprovalRequired => error,
                issued => return issued.map(|it| Some(it.permit_id)),
            };
            let id = waiting.details.get("approval_id");
            let id = id.and_then(|id| ApprovalId::deserialize(id).ok());
            self.await_approval(&id.ok_or(waiting)?).await?;
        }
    }

    /// One that an earlier try or an earlier leader collected, so that nobody is asked twice.
    async fn unspent_permit(&self, order: &Order<'_>) -> Result<Option<PermitId>, MhsError> {
        let (session, device) = (&self.spec.session, &order.command.device_id);
        let (class, resource) = (&order.action.capability_id, &order.action.resource);
        let digest = input_digest(class, resource.as_ref(), &order.input);
        let mut permits = self.member.permits(&session.principal);
        permits.retain(|Permit { subject, .. }| {
            subject.session_id.as_ref() == Some(&session.id)
                && (&subject.device_id, subject.input_digest) == (device, digest)
        });
        if permits.is_empty() {
            return Ok(None);
        }
        let call = BenchCall::SafetyStatus {
            device_ids: vec![device.clone()],
            permits,
        };
        let statuses: Vec<SafetyStatus> = self.member.ask_about(device, call).await?;
        let mut unspent = statuses.into_iter().flat_map(|status| status.permits);
        Ok(unspent.next().map(|permit| permit.permit_id))
    }

    async fn await_approval(&self, id: &ApprovalId) -> Result<(), MhsError> {
        let cluster = &self.member.cluster;
        let lapsed = |_| {
            let message = format!("nobody approved {id} before it lapsed");
            MhsError::new(Code::ApprovalRequired, message).reason(LAPSED)
        };
        loop {
            let is_pending =
                (cluster.state().approval(id, cluster.now())).map(|it| it.is_pending());
            if !is_pending.map_err(lapsed)? {
                return Ok(());
            }
            sleep(FOLLOW_EVERY).await;
        }
    }

    /// What became of the turn that was running when the plan lost its session.
    pub(super) async fn abandon(&self, attempt: &Attempt) -> AttemptResult {
        let Some(command) = command_of(&self.spec, attempt) else {
            let error = MhsError::new(Code::OutcomeAborted, "the plan ended during this step");
            return AttemptResult::by_error(Status::Cancelled, error);
        };
        let mut patience = Patience::default();
        loop {
            // Once the bench has heard this, no copy of the command that has yet to act will.
            let session_id = self.spec.session.id.clone();
            let held = self
                .member
                .cluster
                .state()
                .sessions
                .get(&session_id)
                .cloned();
            let expired = || End::Abandoned(Cause::new("its plan's session expired"));
            let end =
                (held.filter(|it| it.closed_at.is_some())).map_or_else(expired, |it| it.end());
            let closed = BenchCall::SessionClosed { session_id, end };
            let found = async {
                let _: SessionTally = self.member.ask_about(&command.device_id, closed).await?;
                self.member.find_command(&command).await
            };
            let cause = match found.await {
                Ok(None) => return AttemptResult::never_ran(),
                Ok(Some(receipt)) if !is_still_running(&receipt) => {
                    return AttemptResult::of(&receipt);
                }
                Ok(Some(_)) => MhsError::new(Code::DeviceBusy, "it has not stopped"),
                Err(error) => error,
            };
            match patience.pause() {
                Some(pause) => sleep(pause).await,
                None => return unknown(&cause),
            }
        }
    }
}
