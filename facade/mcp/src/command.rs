//! The tools that command a device. Each call acts at most once (TPT-036).

use std::convert::Infallible;

use fabric_envelope::contract::check_structure;
use fabric_schemas::labels::Labels;
use fabric_schemas::manifest::{Binding, Manifest, Ramp};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CapabilityId, Code, CommandId, Digest, MhsError, Object, SessionId, json};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::catalogue::bindings;
use super::describe::acts;
use super::host::{Host, POLL, WaitArgument};
use super::repeats::Attempt;
use super::reply::{Answer, Reply};
use super::sessions::{Scope, has_lapsed};
use super::{Projection, fixed};
use fabric_facade::decode;
use fabric_facade::invalid_param;
use fabric_facade::methods::{
    CancelOperation, CommandAdditions, EmergencyStop, GetCommand, RequestPermit, SendCommand,
};
use fabric_facade::parse_params;
use fabric_facade::{Document, IntoRequest, clearance};

#[derive(Deserialize)]
pub struct ControlArguments {
    session_id: Option<String>,
    command_id: Option<String>,
    expected_revision: Option<u64>,
    permit_id: Option<String>,
    pub deadline_ms: Option<u64>,
    #[serde(default)]
    pub labels: Labels,
}

#[derive(Deserialize)]
pub struct Act {
    device_id: String,
    capability_id: CapabilityId,
    resource: Option<String>,
    #[serde(default)]
    input: Object,
    #[serde(skip)]
    ramp: Option<Ramp>,
}

#[derive(Deserialize)]
struct Write {
    device_id: String,
    resource_id: Option<String>,
    patch: Object,
    #[serde(default)]
    ramp: bool,
    over_ms: Option<u64>,
}

/// A binding, and an input for it.
struct BoundCall {
    device: Manifest,
    binding: Binding,
    input: Value,
    ramp: Option<Ramp>,
}

/// A command's or a plan's id as a model writes it. Text that is no ULID stands for one, whatever
/// tool carries it: a repeat through another tool must not act again.
pub fn chosen_id(text: &str) -> CommandId {
    text.parse().unwrap_or_else(|_| {
        let Digest(hash) = Digest::of_bytes(text.as_bytes());
        CommandId::from_u128(u128::from_be_bytes(std::array::from_fn(|at| hash[at])))
    })
}

impl ControlArguments {
    pub fn chosen_id(&self, host: &Host) -> Option<CommandId> {
        let given = self.command_id.as_ref().filter(|text| !text.is_empty());
        let text = given.or(host.retry_token.as_ref());
        text.map(|text| chosen_id(text))
    }
}

impl BoundCall {
    fn check(&self) -> Result<(), MhsError> {
        let schema = self.binding.input_schema.as_ref();
        schema.map_or(Ok(()), |schema| check_structure(schema, &self.input))
    }

    fn command(&self, command_id: CommandId) -> SendCommand {
        let binding = &self.binding;
        let input = self.input.clone();
        SendCommand::new(
            &self.device.device_id,
            &binding.capability_id,
            Some(&binding.resource),
            input,
            command_id,
        )
    }

    /// What is asked for. Every repeat of the call has the same digest.
    fn digest(&self) -> Digest {
        Digest::of_json(&json!({
            "device_id": self.device.device_id,
            "capability_id": self.binding.capability_id,
            "resource": self.binding.resource,
            "input": self.input,
        }))
    }

    /// Whether it is the instrument's own stop, its way to the safe state, or a switch-off.
    fn makes_safe(&self) -> bool {
        self.ramp.is_none() && clearance::makes_safe(&self.device, &self.binding, &self.input)
    }
}

impl Projection {
    /// No argument keeps it from being served. One that names no device clearly stops them all.
    pub(super) async fn stop(&self, arguments: &Object) -> Answer {
        let named = arguments.get("device_id");
        let id = named.and_then(|name| self.device_id(name.as_str()?).ok());
        let device = id.map(|id| json::to_value(&id)).or(named.cloned());
        // The endpoint judges both values, so that a malformed one still stops everything.
        let stop = EmergencyStop::default()
            .with_param("device_id", device)
            .with_param("reason", arguments.get("reason"));
        let error = match self.call(stop.verbatim()).await {
            Ok(receipt) => return Ok(Reply::receipt(&receipt)),
            Err(error) => error,
        };
        match error.details.get("receipt") {
            Some(receipt) => Ok(Reply::receipt(&decode(receipt)?)),
            None if error.code == Code::DeviceUnknown => {
                Err(error.remedy("NOTHING WAS STOPPED. Leave device_id out to stop every device."))
            }
            None => Err(error),
        }
    }

    /// The command that a tool's call stands for. Every tool comes to the same for one command.
    async fn bind_tool(
        &self,
        tool: &str,
        mut arguments: Object,
    ) -> Result<(BoundCall, ControlArguments), MhsError> {
        let act = match tool {
            "mhs__call" => parse_params(&arguments)?,
            "mhs__write" => {
                let write: Write = parse_params(&arguments)?;
                let over_ms = write.over_ms;
                Act {
                    ramp: (write.ramp || over_ms.is_some()).then_some(Ramp { over_ms }),
                    device_id: write.device_id,
                    capability_id: CapabilityId::literal(CapabilityId::CONFIGURE),
                    resource: write.resource_id,
                    input: write.patch,
                }
            }
            _ => {
                let (device, binding) = self.resolve(tool).await?;
                let fields = binding
                    .input_schema
                    .as_ref()
                    .map(|schema| &schema["properties"]);
                let names = fixed::controls().keys();
                let controls = (names
                    .filter(|name| fields.is_none_or(|it| it.get(name).is_none())))
                .filter_map(|name| arguments.remove_entry(name))
                .collect();
                let input = arguments.into();
                return Ok((
                    BoundCall {
                        device,
                        binding,
                        input,
                        ramp: None,
                    },
                    parse_params(&controls)?,
                ));
            }
        };
        Ok((self.bind(act).await?, parse_params(&arguments)?))
    }

    pub(super) async fn makes_safe(&self, tool: &str, arguments: &Object) -> bool {
        let mut arguments = arguments.clone();
        arguments.retain(|_, value| !value.is_null());
        tool == fixed::SAFE
            || fixed::commands(tool)
                && (self.bind_tool(tool, arguments).await).is_ok_and(|(call, _)| call.makes_safe())
    }

    /// It asks in the session that the command will be sent in, which a permit is bound to.
    pub(super) async fn approval(&self, act: Act, patience: WaitArgument, host: &Host) -> Answer {
        let call = self.bind(act).await?;
        call.check()?;
        if call.makes_safe() {
            let next = "Switching off needs no approval. Send the command with no permit_id.";
            return Ok(Reply::of(json!({"state": "not_needed", "next": next})));
        }
        let scope = self.scope_of(&call);
        let request = RequestPermit::from(&call.command(CommandId::generate())).verbatim();
        let ask = || async {
            let error = match self.call_within(&scope, request.clone()).await {
                Ok(Document {
                    json: mut permit, ..
                }) => {
                    permit["state"] = "granted".into();
                    permit["next"] = "Send the command with this permit_id. It acts once.".into();
                    return Ok((permit, true));
                }
                Err(error) => error,
            };
            let id = error
                .details
                .get("approval_id")
                .filter(|_| error.code == Code::ApprovalRequired);
            let next = "A person must decide. Call mhs__approval again with the same arguments.";
            match id {
                Some(id) => Ok((
                    json!({"state": "pending", "approval_id": id, "next": next}),
                    false,
                )),
                None => Err(error),
            }
        };
        host.wait(&patience, ask).await.map(Reply::of)
    }

    async fn bind(&self, act: Act) -> Result<BoundCall, MhsError> {
        let (device, class) = (self.manifest(&act.device_id).await?, &act.capability_id);
        let is_meant = |it: &&Binding| {
            it.capability_id == *class && act.resource.as_deref().is_none_or(|id| it.resource == id)
        };
        let meant: Vec<_> = bindings(&device).filter(is_meant).collect();
        let shown = |it: &Binding| format!("{} on `{}`", it.capability_id, it.resource);
        let offered: Vec<_> = bindings(&device).map(shown).collect();
        let remedy = format!("It has {}.", json::abridge(&offered.join(", "), 2000));
        let binding = match meant[..] {
            [only] => only.clone(),
            [] => {
                let message = format!("{} has no such binding of {class}", device.device_id.path());
                return Err(MhsError::new(Code::NotBound, message).remedy(remedy));
            }
            _ => {
                let cause = format!("{class} is bound to several resources, so name one");
                return Err(invalid_param("resource", &cause).remedy(remedy));
            }
        };
        let input = act.input.into();
        Ok(BoundCall {
            device,
            binding,
            input,
            ramp: act.ramp,
        })
    }

    fn scope_of(&self, call: &BoundCall) -> Scope {
        Scope::commanding(&call.device, &call.binding, self.memory.presence)
    }

    pub(super) async fn command(&self, tool: &str, arguments: Object, host: &Host) -> Answer {
        let (call, controls) = self.bind_tool(tool, arguments).await?;
        let chosen = controls.chosen_id(host);
        if call.binding.capability_id == CapabilityId::MOTION_ESTOP {
            let stop = EmergencyStop {
                device_id: Some(call.device.device_id),
                reason: None,
                command_id: Some(Attempt::harmless(chosen).command_id),
                input: Some(call.input),
            };
            return Ok(Reply::receipt(&self.call(stop.verbatim()).await?));
        }
        call.check()?;
        let scope = self.scope_of(&call);
        let is_harmless = !acts(&call.binding) || call.makes_safe();
        let session = match &controls.session_id {
            Some(named) => self.memory.sessions.own(named)?,
            None => self.session(&scope, is_harmless).await?,
        };
        let attempt = match is_harmless {
            true => Attempt::harmless(chosen),
            false => self.begin(&session, call.digest(), chosen).await?,
        };
        let mut outcome = self.send(&call, &controls, &attempt, &session, host).await;
        if call.makes_safe() && outcome.as_ref().is_err_and(has_lapsed) {
            let session = self.session(&scope, is_harmless).await?;
            outcome = self.send(&call, &controls, &attempt, &session, host).await;
        }
        let mut answer = self.answer(&attempt, &outcome, Some(&call.device)).await;
        let has_acted = |receipt: &Document<Receipt>| receipt.status != Status::Rejected;
        if acts(&call.binding)
            && outcome.as_ref().is_ok_and(has_acted)
            && let Ok(reply) = answer
        {
            answer = Ok(self.with_term(reply, &call.device).await);
        }
        self.finish(attempt, &outcome, host).await;
        answer
    }

    async fn send(
        &self,
        call: &BoundCall,
        controls: &ControlArguments,
        attempt: &Attempt,
        session: &SessionId,
        host: &Host,
    ) -> Result<Document<Receipt>, MhsError> {
        host.still_waits()?;
        let device_id = &call.device.device_id;
        let which = GetCommand {
            device_id: device_id.clone(),
            command_id: attempt.command_id,
        };
        let command = SendCommand {
            ramp: call.ramp,
            additions: CommandAdditions::labelled(controls.labels.clone()),
            expected_revision: controls.expected_revision,
            permit_id: controls.permit_id.clone(),
            trace_id: host.traceparent.clone(),
            lease: self.memory.leases.on(device_id).map(|id| id.to_string()),
            ..call.command(attempt.command_id)
        };
        let deadline_ms = attempt.deadline_ms(controls.deadline_ms.unwrap_or(self.options.wait_ms));
        let receipt = tokio::select! {
            receipt = self.deliver(call, session, command, deadline_ms) => receipt?,
            never = self.watch_for_cancel(session, which, host) => match never {},
            never = self.feed_watchdog(&call.device, session) => match never {},
        };
        match host.cancelled.is_cancelled() {
            true => Ok(self.cancel(session, &receipt).await.unwrap_or(receipt)),
            false => Ok(receipt),
        }
    }

    /// A lease that has ended refuses its former holder's commands, but must not keep an output on.
    async fn deliver(
        &self,
        call: &BoundCall,
        session: &SessionId,
        command: SendCommand,
        deadline_ms: u64,
    ) -> Result<Document<Receipt>, MhsError> {
        let send = |command: SendCommand| {
            self.call_in(session, command.deadline_ms(deadline_ms).verbatim())
        };
        let receipt = send(command.clone()).await?;
        let met_old_lease = receipt.status == Status::Rejected
            && receipt
                .error
                .as_ref()
                .is_some_and(|it| it.has_reason("lease_ended"));
        match met_old_lease && call.makes_safe() {
            true => {
                send(SendCommand {
                    lease: None,
                    ..command
                })
                .await
            }
            false => Ok(receipt),
        }
    }

    /// Asks after the command by its id while its call is open, so that neither progress nor a
    /// cancel waits for a first answer (TPT-040, TPT-041).
    async fn watch_for_cancel(
        &self,
        session: &SessionId,
        which: GetCommand,
        host: &Host,
    ) -> Infallible {
        let mut is_cancelling = false;
        loop {
            match (is_cancelling, host.wants_progress()) {
                (true, _) => sleep(POLL).await,
                (false, true) => drop(host.cancelled.run_until_cancelled(sleep(POLL)).await),
                (false, false) => host.cancelled.cancelled().await,
            }
            is_cancelling = host.cancelled.is_cancelled();
            let Ok(receipt) = self.call(which.clone().verbatim()).await else {
                continue;
            };
            if !is_cancelling {
                host.report_receipt(&receipt).await;
            } else if (self.cancel(session, &receipt).await)
                .is_err_and(|it| it.code == Code::NotCancellable)
            {
                return std::future::pending().await;
            }
        }
    }

    async fn cancel(
        &self,
        session: &SessionId,
        receipt: &Document<Receipt>,
    ) -> Result<Document<Receipt>, MhsError> {
        let Some(id) = receipt
            .operation_id
            .as_ref()
            .filter(|_| receipt.status.is_in_progress())
        else {
            return Ok(receipt.clone());
        };
        let reason = "the MCP host cancelled the call, or timed out";
        let cancel = CancelOperation::new(id.as_str(), Some(reason));
        self.call_in(session, cancel.verbatim()).await
    }
}
