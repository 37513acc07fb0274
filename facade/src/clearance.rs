//! What an endpoint decides about a command before its bench sees it: the session, the device, the
//! caller's rights and the clearance that travels with it. Nothing here does I/O or reads a clock.

use std::sync::Arc;

use fabric_access::Caller;
use fabric_access::permit::Permit;
use fabric_access::quota::Limit;
use fabric_access::rights::{self, Directory, invalid_param, only, unknown_device};
use fabric_access::session::{Session, out_of_scope, unknown_session};
use fabric_extension::Pins;
use fabric_proto::bench::{Actor, Clearance, Command};
use fabric_schemas::extension::{ExtensionRef, check_extension_refs};
use fabric_schemas::json::{self, MAX_INPUT_DEPTH};
use fabric_schemas::manifest::{Binding, Manifest, Mode, Resource, Verb};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::secrets::{redact, redact_value};
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, Object, ResourceId, Timestamp};
use serde_json::Value;

use crate::methods::{SendCommand, WriteResource};
use crate::params::{parse_param, refuse_tokens};

/// The longest `trace_id`, `permit_id` or `lease`.
const MAX_LABEL_BYTES: usize = 256;

/// What the endpoint knows when a command arrives.
pub struct CommandContext<'a> {
    pub caller: &'a Caller,
    /// From [`live_session`].
    pub session: &'a Session,
    /// From [`session_device`].
    pub device: &'a Manifest,
    /// The params as they were sent. They may hold no token.
    pub params: &'a Object,
    /// The caller's permits that have not expired.
    pub permits: &'a [Permit],
    pub extensions: &'a Pins,
    /// An error if the caller's token and grants may be out of date, as they are without a quorum.
    pub authority: Result<(), MhsError>,
    pub now: Timestamp,
    /// Set for a step of a plan: the raft term of the leader that runs it.
    pub term: Option<u64>,
    pub traceparent: Option<String>,
}

/// The command to send to the bench, which checks the rest of CORE-060 and writes the receipt.
pub fn clear_command(context: &CommandContext, params: SendCommand) -> Result<Command, MhsError> {
    let CommandContext { caller, device, .. } = *context;
    let mut input = params.input.unwrap_or_else(|| Object::new().into());
    check_depth(&input, 0)?;
    let binding = rights::admit_command(
        caller,
        context.session,
        device,
        &params.capability_id,
        params.resource.as_ref(),
    )?;
    // On its way to a safe value, a ramp passes through others.
    let ramp = (params.ramp).filter(|_| !binding.is_some_and(|binding| is_stop(device, binding)));
    let makes_safe = ramp.is_none() && binding.is_some_and(|it| makes_safe(device, it, &input));
    let only_reads = binding.is_some_and(|binding| binding.required_right() == Verb::Read);
    // A member without a quorum may still read a device, or make it safe.
    if !makes_safe && !only_reads {
        context.authority.clone()?;
    }

    let mut permits = context.permits.iter();
    let permit = (params.permit_id.as_deref()).and_then(|id| permits.find(|it| it.id == id));
    let mut clearance = Clearance {
        approvers: binding.map_or(0, |binding| caller.approvers(device, binding)),
        permit: permit.map(|it| (it.clone(), millis(it.expires_at.since(context.now)))),
        operations: caller.quota.threshold(Limit::Operations),
        overridden: (caller.override_for(&device.device_id, params.command_id)).cloned(),
        term: context.term,
        makes_safe,
        ..Clearance::default()
    };

    let uses = extensions_used(params.extensions);
    let extensions = if binding.is_some_and(|binding| is_stop(device, binding)) {
        // Neither a token in its input nor a malformed extension may hold up a stop.
        input = redact_value(input);
        uses.unwrap_or_default()
    } else {
        refuse_tokens(context.params)?;
        let uses = uses?;
        clearance.objection = (context.extensions.admit_command(&uses, binding, &input)).err();
        uses
    };
    Ok(Command {
        clearance,
        extensions,
        by: actor(context.session, context.now)?,
        device_id: device.device_id.clone(),
        command_id: params.command_id,
        capability_id: params.capability_id,
        resource: params.resource,
        input,
        ramp,
        expected_revision: params.expected_revision,
        permit_id: label("permit_id", params.permit_id)?,
        lease: label("lease", params.lease)?,
        trace_id: label("trace_id", params.trace_id)?,
        traceparent: context.traceparent.clone(),
    })
}

/// A write is a command of the resource's `configure` binding.
pub fn write_as_command(device: &Manifest, write: WriteResource) -> Result<SendCommand, MhsError> {
    let id = write.resource_id;
    resource(device, &id)?;
    let configure = CapabilityId::literal(CapabilityId::CONFIGURE);
    if let Some(other) = write.capability_id.filter(|named| *named != configure) {
        let message = format!("a write is a command of {configure}; use `mhs.command` for {other}");
        return Err(MhsError::new(Code::NotWritable, message).reason("write_class_not_configure"));
    }
    let mut bindings = device.description.capabilities.iter();
    if !bindings.any(|binding| rights::is_binding(binding, &configure, Some(&id))) {
        let device = &device.device_id;
        let message = format!("resource `{id}` of {device} has no writable field");
        return Err(MhsError::new(Code::NotWritable, message).reason("configure_unbound"));
    }
    Ok(SendCommand {
        device_id: write.device_id,
        capability_id: configure,
        resource: Some(id),
        input: Some(write.patch.into()),
        ramp: write.ramp,
        command_id: write.command_id,
        expected_revision: write.expected_revision,
        permit_id: write.permit_id,
        lease: write.lease,
        trace_id: write.trace_id,
        extensions: write.extensions,
        additions: write.additions,
    })
}

/// Checks that the session that was `found` is the caller's, and live. Another principal's
/// session looks like none at all (CORE-150).
pub fn live_session(
    caller: &Caller,
    found: Option<Arc<Session>>,
    now: Timestamp,
) -> Result<Arc<Session>, MhsError> {
    let own = found.filter(|session| session.principal == caller.principal);
    let session = own.ok_or_else(unknown_session)?;
    if !caller.credential().includes(&session.opened_with) {
        return Err(out_of_scope());
    }
    session.remaining(now)?;
    Ok(session)
}

/// The device that a call names, or else the only one of its session.
pub fn session_device(
    caller: &Caller,
    session: &Session,
    directory: &Directory,
    named: Option<&DeviceId>,
) -> Result<Arc<Manifest>, MhsError> {
    let id = named.or_else(|| only(session.devices.keys()));
    let id = id.ok_or_else(device_required)?;
    if !session.devices.contains_key(id) {
        readable_device(caller, directory, id)?;
        let message = format!("the session does not cover {id}");
        return Err(MhsError::new(Code::DeviceNotGranted, message));
    }
    let device = directory.get(id).ok_or_else(|| unknown_device(id))?;
    // A bench may have restarted with a real instrument where the session met a simulated one.
    let mode = device.description.mode;
    let opened_as = match session.simulated.contains(id) {
        true => Mode::Simulated,
        false => session.mode,
    };
    if mode != opened_as {
        let message = format!("{id} is now in mode {mode}, and the session in {opened_as}");
        return Err(MhsError::new(Code::ModeMismatch, message));
    }
    Ok(device.clone())
}

/// A device that the caller may not read looks like none at all.
pub fn readable_device(
    caller: &Caller,
    directory: &Directory,
    id: &DeviceId,
) -> Result<Arc<Manifest>, MhsError> {
    let device = directory.get(id).filter(|_| caller.may_read(id));
    device.cloned().ok_or_else(|| unknown_device(id))
}

/// Who acts, as a bench is told it.
pub fn actor(session: &Session, now: Timestamp) -> Result<Actor, MhsError> {
    Ok(Actor {
        principal: session.principal.clone(),
        session_id: session.id.clone(),
        session_remaining_ms: millis(session.remaining(now)?),
        labels: session.labels.clone(),
        client: session.client.clone(),
        step: None,
        turn: None,
    })
}

pub fn resource<'a>(device: &'a Manifest, id: &ResourceId) -> Result<&'a Resource, MhsError> {
    device.description.resource(id).ok_or_else(|| {
        let resources = device.description.resources.iter();
        let known: Vec<_> = resources.map(|it| it.resource_id.as_str()).collect();
        let list = known.join(", ");
        let message = format!("{} has no resource `{id}`; it has {list}", device.device_id);
        MhsError::new(Code::ResourceUnknown, message).detail("resources", known)
    })
}

/// Whether a command stops its device or switches it off.
pub fn makes_safe(device: &Manifest, binding: &Binding, input: &Value) -> bool {
    is_stop(device, binding) || device.description.safe_inputs(binding).switches_off(input)
}

/// Whether the binding is the instrument's own stop, or its way to the safe state.
pub fn is_stop(device: &Manifest, binding: &Binding) -> bool {
    Purpose::of(&device.description, &binding.capability_id).is_stop()
}

pub fn device_required() -> MhsError {
    invalid_param("device_id", "it is needed to tell which device is meant")
        .reason("device_required")
}

/// `enclosing` is how many levels of the input stand around `value`.
pub fn check_depth(value: &Value, enclosing: usize) -> Result<(), MhsError> {
    if enclosing + json::depth(value) <= MAX_INPUT_DEPTH {
        return Ok(());
    }
    let message = format!("the input nests more than {MAX_INPUT_DEPTH} levels deep");
    Err(MhsError::new(Code::InputInvalid, message).reason("too_deep"))
}

fn extensions_used(given: Option<Value>) -> Result<Vec<ExtensionRef>, MhsError> {
    let Some(given) = given else {
        return Ok(Vec::new());
    };
    let uses: Vec<ExtensionRef> = parse_param("x-extensions", given)?;
    check_extension_refs(&uses).map_err(|why| invalid_param("x-extensions", &why))?;
    Ok(uses)
}

fn label(name: &str, text: Option<String>) -> Result<Option<String>, MhsError> {
    match text {
        Some(text) if text.len() > MAX_LABEL_BYTES => {
            let cause = format!("at most {MAX_LABEL_BYTES} bytes");
            Err(invalid_param(name, &cause))
        }
        text => Ok(text.as_deref().map(redact)),
    }
}
