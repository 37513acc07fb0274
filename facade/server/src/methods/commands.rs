//! The methods that act on a device. The bench checks the rest of CORE-060 and writes the receipt.

use fabric_access::rights::{self, only};
use fabric_facade::clearance::{self, CommandContext, check_depth};
use fabric_facade::methods::{
    MakeSafe, MethodId, ResetStop, RestoreSnapshot, SendCommand, WriteResource,
};
use fabric_facade::refuse_tokens;
use fabric_proto::bench::BenchCall;
use fabric_schemas::manifest::Manifest;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, MhsError};
use serde_json::Value;

use super::{Answer, Call, Encoded, InSession, Serve};

impl Serve for SendCommand {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let device = call.device(self.device_id.as_ref())?;
        send(call, &device, self).await
    }
}

impl Serve for WriteResource {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let device = call.device(self.device_id.as_ref())?;
        send(call, &device, clearance::write_as_command(&device, self)?).await
    }
}

impl Serve for RestoreSnapshot {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        for member in self.snapshot.values() {
            check_depth(member, 1)?;
        }
        let device = call.device(self.device_id.as_ref())?;
        rights::admit_restore(call.caller, call.session, &device)?;
        refuse_tokens(&call.params)?;
        call.authority()?;
        let command_id = self.command_id.unwrap_or_else(CommandId::generate);
        let restore = BenchCall::Restore {
            device_id: device.device_id.clone(),
            by: call.actor()?,
            command_id,
            snapshot: self.snapshot,
        };
        act(call, &device.device_id, command_id, restore).await
    }
}

impl Serve for ResetStop {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let device = call.device(self.device_id.as_ref())?;
        rights::admit_reset(call.caller, &device.device_id)?;
        call.authority()?;
        let command_id = self.command_id.unwrap_or_else(CommandId::generate);
        let reset = BenchCall::Reset {
            device_id: device.device_id.clone(),
            by: call.actor()?,
            command_id,
            epoch: self.additions.and_then(|it| it.epoch),
        };
        act(call, &device.device_id, command_id, reset).await
    }
}

/// Like a stop, it needs no quorum.
impl Serve for MakeSafe {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let device = call.device(self.device_id.as_ref())?;
        rights::admit_safe(call.caller, &device.device_id)?;
        let command_id = self.command_id.unwrap_or_else(CommandId::generate);
        let safe = BenchCall::Safe {
            device_id: device.device_id.clone(),
            by: call.labelled_actor(self.additions, true)?,
            command_id,
        };
        act(call, &device.device_id, command_id, safe).await
    }
}

async fn send(call: &InSession<'_>, device: &Manifest, params: SendCommand) -> Answer<SendCommand> {
    let permits = match params.permit_id {
        Some(_) => call.endpoint.permits(&call.caller.principal),
        None => Vec::new(),
    };
    let context = CommandContext {
        caller: call.caller,
        session: call.session,
        device,
        params: &call.params,
        permits: &permits,
        extensions: &call.endpoint.extensions(),
        authority: call.authority(),
        now: call.endpoint.now(),
        term: call.term,
        traceparent: call.span.traceparent(),
    };
    let own = params.additions.clone();
    let mut command = Box::new(clearance::clear_command(&context, params)?);
    command.by = call.labelled_actor(own, command.clearance.makes_safe)?;
    act(
        call,
        &device.device_id,
        command.command_id,
        BenchCall::Command(command),
    )
    .await
}

/// An error names the `command_id`, which is all that a caller has to learn the outcome by.
async fn act(
    call: &Call<'_>,
    device: &DeviceId,
    id: CommandId,
    act: BenchCall,
) -> Result<Encoded<Receipt>, MhsError> {
    let outcome = call.forward(device, act).await;
    outcome.map_err(|error| error.detail("command_id", id))
}

/// Whether a call, as yet unchecked, is a command that stops its device or switches it off.
pub fn makes_safe(method: MethodId, call: &Call<'_>) -> bool {
    let text = |name| call.params.get(name).and_then(Value::as_str);
    let (class, resource, input) = match (method, text("capability_id")) {
        _ if call.params.get("ramp").is_some_and(|it| !it.is_null()) => return false,
        (MethodId::SendCommand, Some(class)) => (class, text("resource"), "input"),
        (MethodId::WriteResource, _) => (CapabilityId::CONFIGURE, text("resource_id"), "patch"),
        _ => return false,
    };
    let input = call.params.get(input).unwrap_or(&Value::Null);
    let devices = call.endpoint.devices();
    let device = match text("device_id") {
        Some(id) => devices.get(id),
        None => (call.known_session()).and_then(|it| devices.get(only(it.devices.keys())?)),
    };
    device.is_some_and(|device| {
        device.description.capabilities.iter().any(|binding| {
            binding.capability_id == class
                && resource.is_none_or(|named| binding.resource.as_str() == named)
                && clearance::makes_safe(device, binding, input)
        })
    })
}
