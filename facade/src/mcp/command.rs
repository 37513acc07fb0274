//! The tools that command a device. Each call is at most one `mhs.command` (TPT-036).

use std::convert::Infallible;
use std::time::Duration;

use fabric_schemas::contract::check_structure;
use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::{CapabilityId, Code, CommandId, Digest, MhsError, Object, SessionId, json};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::catalogue::bindings;
use super::describe::stops;
use super::host::{Host, POLL, Patience};
use super::reply::{Answer, Gist, Reply};
use super::sessions::Scope;
use super::{ASK_MS, Projection, fixed};
use crate::client::decode;
use crate::endpoint::parse_params;
use crate::invalid_param;
use crate::rpc::STOP_METHOD;

/// A heartbeat is a write to the cluster.
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(50);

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
pub struct Write {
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
    pub fn command_id(&self, host: &Host) -> CommandId {
        let given = self.command_id.as_ref().filter(|text| !text.is_empty());
        let text = given.or(host.retry_token.as_ref());
        text.map_or_else(CommandId::generate, |text| chosen_id(text))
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

    fn scope(&self) -> Scope {
        Scope::commanding(&self.device, &self.binding)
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

    pub(super) async fn use_capability(
        &self,
        tool: &str,
        mut input: Object,
        host: &Host,
    ) -> Answer {
        let (device, binding) = self.resolve(tool).await?;
        let fields = binding
            .input_schema
            .as_ref()
            .map(|schema| &schema["properties"]);
        let names = fixed::controls().keys();
        let controls = (names.filter(|name| fields.is_none_or(|it| it.get(name).is_none())))
            .filter_map(|name| input.remove_entry(name))
            .collect();
        let (controls, input) = (parse_params(&controls)?, input.into());
        let order = Order {
            device,
            binding,
            input,
        };
        self.command(order, controls, host).await
    }

    /// Whether the call is of an instrument's own stop, or of its way to the safe state.
    pub(super) async fn makes_safe(&self, tool: &str, arguments: &Object) -> bool {
        let meant = async {
            if tool != "mhs__call" {
                return self.resolve(tool).await;
            }
            let mut arguments = arguments.clone();
            arguments.retain(|_, value| !value.is_null());
            let order = self.order(parse_params(&arguments)?).await?;
            Ok((order.device, order.binding))
        };
        (tool == "mhs__call" || !fixed::tools(true).any(|it| it.name == tool))
            && (meant.await).is_ok_and(|(device, binding)| stops(&device, &binding))
    }

    pub(super) async fn call_capability(
        &self,
        act: Act,
        controls: Controls,
        host: &Host,
    ) -> Answer {
        self.command(self.order(act).await?, controls, host).await
    }

    pub(super) async fn write(&self, write: Write, controls: Controls, host: &Host) -> Answer {
        let act = Act {
            device_id: write.device_id,
            capability_id: CapabilityId::literal(CapabilityId::CONFIGURE),
            resource: write.resource_id,
            input: write.patch,
        };
        self.command(self.order(act).await?, controls, host).await
    }

    /// It asks in the session that the command will be sent in, which a permit is bound to.
    pub(super) async fn approval(&self, act: Act, patience: Patience, host: &Host) -> Answer {
        let order = self.order(act).await?;
        order.check()?;
        let (scope, params) = (order.scope(), order.params());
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

    async fn command(&self, order: Order, controls: Controls, host: &Host) -> Answer {
        let mut params = order.params();
        params["command_id"] = json!(controls.command_id(host));
        if order.binding.capability_id == CapabilityId::MOTION_ESTOP {
            return Reply::receipt(self.call(STOP_METHOD, params).await?);
        }
        order.check()?;
        let session = match &controls.session_id {
            Some(named) => self.memory.sessions.own(named)?,
            None => self.session(&order.scope()).await?,
        };
        host.still_waits()?;
        let which = json!({"device_id": params["device_id"], "command_id": params["command_id"]});
        params["deadline_ms"] = controls.deadline_ms.unwrap_or(self.options.wait_ms).into();
        params["expected_revision"] = controls.expected_revision.into();
        params["permit_id"] = controls.permit_id.into();
        params["trace_id"] = json!(host.traceparent);
        params["lease"] = json!(self.memory.leases.on(&order.device.device_id));
        let receipt = tokio::select! {
            receipt = self.call_in(&session, "mhs.command", params) => receipt?,
            never = self.attend(&session, which, host) => match never {},
            never = self.feed_watchdog(&order.device, &session) => match never {},
        };
        match host.cancelled.is_cancelled() {
            true => Reply::receipt(self.cancel(&session, &receipt).await.unwrap_or(receipt)),
            false => Reply::receipt(receipt),
        }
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
        let params = json!({"operation_id": id, "deadline_ms": ASK_MS});
        self.call_in(session, "mhs.operations.cancel", params).await
    }

    /// A watchdog is fed only while the host waits for the work, so it notices a host that has gone.
    pub(super) async fn feed_watchdog(&self, device: &Manifest, session: &SessionId) -> Infallible {
        let Some(watchdog_ms) = device.description.watchdog_ms else {
            return std::future::pending().await;
        };
        let pause = Duration::from_millis(watchdog_ms / 3).max(SHORTEST_HEARTBEAT);
        loop {
            let beat = self.call_in::<Value>(session, "mhs.session.heartbeat", json!({}));
            // If it fails, the watchdog does what it is for.
            drop(tokio::join!(beat, sleep(pause)));
        }
    }
}
