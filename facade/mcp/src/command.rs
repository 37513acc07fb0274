//! The tools that command a device. Each call acts at most once (TPT-036).

use std::convert::Infallible;

use fabric_envelope::contract::check_structure;
use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::receipt::Status;
use fabric_schemas::{CapabilityId, Code, CommandId, Digest, MhsError, Object, SessionId, json};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::catalogue::bindings;
use super::describe::{acts, stops};
use super::host::{Host, POLL, Patience};
use super::repeats::Attempt;
use super::reply::{Answer, Gist, Reply};
use super::sessions::{Scope, has_lapsed};
use super::{ASK_MS, Projection, fixed};
use fabric_facade::decode;
use fabric_facade::invalid_param;
use fabric_facade::parse_params;
use fabric_facade::rpc::STOP_METHOD;

#[derive(Deserialize)]
pub struct Controls {
    session_id: Option<String>,
    command_id: Option<String>,
    expected_revision: Option<u64>,
    permit_id: Option<String>,
    pub deadline_ms: Option<u64>,
}

#[derive(Deserialize)]
pub struct Act {
    device_id: String,
    capability_id: CapabilityId,
    resource: Option<String>,
    #[serde(default)]
    input: Object,
}

#[derive(Deserialize)]
struct Write {
    device_id: String,
    resource_id: Option<String>,
    patch: Object,
}

/// A binding, and an input for it.
struct Order {
    device: Manifest,
    binding: Binding,
    input: Value,
}

/// A command's or a plan's id as a model writes it. Text that is no ULID stands for one, whatever
/// tool carries it: a repeat through another tool must not act again.
pub fn chosen_id(text: &str) -> CommandId {
    text.parse().unwrap_or_else(|_| {
        let Digest(hash) = Digest::of_bytes(text.as_bytes());
        CommandId::from_u128(u128::from_be_bytes(std::array::from_fn(|at| hash[at])))
    })
}

impl Controls {
    pub fn chosen_id(&self, host: &Host) -> Option<CommandId> {
        let given = self.command_id.as_ref().filter(|text| !text.is_empty());
        let text = given.or(host.retry_token.as_ref());
        text.map(|text| chosen_id(text))
    }
}

impl Order {
    fn check(&self) -> Result<(), MhsError> {
        let schema = self.binding.input_schema.as_ref();
        schema.map_or(Ok(()), |schema| check_structure(schema, &self.input))
    }

    fn params(&self) -> Value {
        json!({
            "device_id": self.device.device_id,
            "capability_id": self.binding.capability_id,
            "resource": self.binding.resource,
            "input": self.input,
        })
    }

    /// Whether it is the instrument's own stop, its way to the safe state, or a switch-off.
    fn makes_safe(&self) -> bool {
        let safe_inputs = self.device.description.safe_inputs(&self.binding);
        stops(&self.device, &self.binding) || safe_inputs.switches_off(&self.input)
    }
}

impl Projection {
    /// No argument keeps it from being served. One that names no device clearly stops them all.
    pub(super) async fn stop(&self, arguments: &Object) -> Answer {
        let named = arguments.get("device_id");
        let id = named.and_then(|name| self.device_id(name.as_str()?).ok());
        let device = id.map(|id| json::to_value(&id)).or(named.cloned());
        let params = json!({"device_id": device, "reason": arguments.get("reason")});
        let error = match self.call(STOP_METHOD, params).await {
            Ok(receipt) => return Reply::receipt(receipt),
            Err(error) => error,
        };
        match error.details.get("receipt") {
            Some(receipt) => Reply::receipt(receipt.clone()),
            None if error.code == Code::DeviceUnknown => {
                Err(error.remedy("NOTHING WAS STOPPED. Leave device_id out to stop every device."))
            }
            None => Err(error),
        }
    }

    /// The command that a tool's call stands for. Every tool comes to the same for one command.
    async fn order_of(
        &self,
        tool: &str,
        mut arguments: Object,
    ) -> Result<(Order, Controls), MhsError> {
        let act = match tool {
            "mhs__call" => parse_params(&arguments)?,
            "mhs__write" => {
                let write: Write = parse_params(&arguments)?;
                Act {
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
                    Order {
                        device,
                        binding,
                        input,
                    },
                    parse_params(&controls)?,
                ));
            }
        };
        Ok((self.order(act).await?, parse_params(&arguments)?))
    }

    pub(super) async fn makes_safe(&self, tool: &str, arguments: &Object) -> bool {
        let mut arguments = arguments.clone();
        arguments.retain(|_, value| !value.is_null());
        tool == fixed::SAFE
            || fixed::commands(tool)
                && (self.order_of(tool, arguments).await).is_ok_and(|(order, _)| order.makes_safe())
    }

    /// It asks in the session that the command will be sent in, which a permit is bound to.
    pub(super) async fn approval(&self, act: Act, patience: Patience, host: &Host) -> Answer {
        let order = self.order(act).await?;
        order.check()?;
        if order.makes_safe() {
            let next = "Switching off needs no approval. Send the command with no permit_id.";
            return Ok(Reply::of(json!({"state": "not_needed", "next": next})));
        }
        let (scope, params) = (self.scope_of(&order), order.params());
        let ask = || async {
            let error = match self
                .call_within::<Value>(&scope, "mhs.safety.permit", params.clone())
                .await
            {
                Ok(mut permit) => {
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

    async fn order(&self, act: Act) -> Result<Order, MhsError> {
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
        Ok(Order {
            device,
            binding,
            input,
        })
    }

    fn scope_of(&self, order: &Order) -> Scope {
        Scope::commanding(&order.device, &order.binding, self.memory.presence)
    }

    pub(super) async fn command(&self, tool: &str, arguments: Object, host: &Host) -> Answer {
        let (order, controls) = self.order_of(tool, arguments).await?;
        let chosen = controls.chosen_id(host);
        if order.binding.capability_id == CapabilityId::MOTION_ESTOP {
            let mut params = order.params();
            params["command_id"] = json!(Attempt::harmless(chosen).command_id);
            return Reply::receipt(self.call(STOP_METHOD, params).await?);
        }
        order.check()?;
        let (scope, is_harmless) = (
            self.scope_of(&order),
            !acts(&order.binding) || order.makes_safe(),
        );
        let session = match &controls.session_id {
            Some(named) => self.memory.sessions.own(named)?,
            None => self.session(&scope, is_harmless).await?,
        };
        let attempt = match is_harmless {
            true => Attempt::harmless(chosen),
            false => self.begin(&session, &order.params(), chosen).await?,
        };
        let mut outcome = self.send(&order, &controls, &attempt, &session, host).await;
        if order.makes_safe() && outcome.as_ref().is_err_and(has_lapsed) {
            let session = self.session(&scope, is_harmless).await?;
            outcome = self.send(&order, &controls, &attempt, &session, host).await;
        }
        let mut answer = self.answer(&attempt, &outcome, Some(&order.device)).await;
        let has_acted =
            |receipt: &Value| decode::<Gist>(receipt).is_ok_and(|it| it.status != Status::Rejected);
        if acts(&order.binding)
            && outcome.as_ref().is_ok_and(has_acted)
            && let Ok(reply) = answer
        {
            answer = Ok(self.with_term(reply, &order.device).await);
        }
        self.finish(attempt, &outcome, host).await;
        answer
    }

    async fn send(
        &self,
        order: &Order,
        controls: &Controls,
        attempt: &Attempt,
        session: &SessionId,
        host: &Host,
    ) -> Result<Value, MhsError> {
        host.still_waits()?;
        let which = json!({"device_id": order.device.device_id, "command_id": attempt.command_id});
        let mut params = order.params();
        params["command_id"] = json!(attempt.command_id);
        params["deadline_ms"] = attempt
            .deadline_ms(controls.deadline_ms.unwrap_or(self.options.wait_ms))
            .into();
        params["expected_revision"] = controls.expected_revision.into();
        params["permit_id"] = json!(controls.permit_id);
        params["trace_id"] = json!(host.traceparent);
        params["lease"] = json!(self.memory.leases.on(&order.device.device_id));
        let receipt = tokio::select! {
            receipt = self.deliver(order, session, params) => receipt?,
            never = self.attend(session, which, host) => match never {},
            never = self.feed_watchdog(&order.device, session) => match never {},
        };
        match host.cancelled.is_cancelled() {
            true => Ok(self.cancel(session, &receipt).await.unwrap_or(receipt)),
            false => Ok(receipt),
        }
    }

    /// A lease that has ended refuses its former holder's commands, but must not keep an output on.
    async fn deliver(
        &self,
        order: &Order,
        session: &SessionId,
        mut params: Value,
    ) -> Result<Value, MhsError> {
        let receipt = self.call_in(session, "mhs.command", params.clone()).await?;
        let gist: Gist = decode(&receipt)?;
        let met_old_lease = gist.status == Status::Rejected
            && gist.error.is_some_and(|it| it.has_reason("lease_ended"));
        if !(met_old_lease && order.makes_safe()) {
            return Ok(receipt);
        }
        params["lease"] = Value::Null;
        self.call_in(session, "mhs.command", params).await
    }

    /// Asks after the command by its id while its call is open, so that neither progress nor a
    /// cancel waits for a first answer (TPT-040, TPT-041).
    async fn attend(&self, session: &SessionId, which: Value, host: &Host) -> Infallible {
        let mut is_cancelling = false;
        loop {
            match (is_cancelling, host.wants_progress()) {
                (true, _) => sleep(POLL).await,
                (false, true) => drop(host.cancelled.run_until_cancelled(sleep(POLL)).await),
                (false, false) => host.cancelled.cancelled().await,
            }
            is_cancelling = host.cancelled.is_cancelled();
            let Ok(receipt) = self.call("x-fabric.commands.get", which.clone()).await else {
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

    async fn cancel(&self, session: &SessionId, receipt: &Value) -> Result<Value, MhsError> {
        let gist: Gist = decode(receipt)?;
        let Some(id) = gist.operation_id.filter(|_| gist.status.is_in_progress()) else {
            return Ok(receipt.clone());
        };
        let params = json!({
            "operation_id": id,
            "deadline_ms": ASK_MS,
            "x-fabric": {"reason": "the MCP host cancelled the call, or timed out"},
        });
        self.call_in(session, "mhs.operations.cancel", params).await
    }
}
