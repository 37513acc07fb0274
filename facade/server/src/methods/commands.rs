//! The methods that act on a device. The bench checks the rest of CORE-060 and writes the receipt.

use fabric_access::quota::Limit;
use fabric_proto::bench::{BenchCall, Clearance, Command};
use fabric_schemas::json::{self, MAX_INPUT_DEPTH};
use fabric_schemas::manifest::{Binding, Manifest, Verb};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::secrets::{holds_token, redact, redact_value};
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, Code, CommandId, DeviceId, MhsError, Object, ResourceId};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::call::{invalid_param, only, resource};
use super::{Call, InSession, Outcome, extensions};
use fabric_access::rights;

/// The longest `trace_id`, `permit_id` or `lease`.
const MAX_LABEL_BYTES: usize = 256;
const SHARED_PARAMS: &[&str] = &[
    "session_id",
    "device_id",
    "command_id",
    "deadline_ms",
    "trace_id",
];
const GUARD_PARAMS: &[&str] = &["capability_id", "expected_revision", "permit_id", "lease"];

/// What a write and an action have in common.
#[derive(Deserialize)]
struct Terms {
    command_id: CommandId,
    expected_revision: Option<u64>,
    permit_id: Option<String>,
    lease: Option<String>,
    trace_id: Option<String>,
}

/// A restore or a reset gets an id if it brings none.
#[derive(Deserialize)]
struct Key {
    #[serde(default = "CommandId::generate")]
    command_id: CommandId,
}

pub async fn command(call: &InSession<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        capability_id: CapabilityId,
        resource: Option<ResourceId>,
        input: Option<Value>,
    }
    refuse_other_params(call, &[GUARD_PARAMS, &["resource", "input"]])?;
    let params: Params = call.params()?;
    let input = params.input.unwrap_or_else(|| Object::new().into());
    send(
        call,
        &*call.device()?,
        params.capability_id,
        params.resource,
        input,
    )
    .await
}

pub async fn write(call: &InSession<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        resource_id: ResourceId,
        patch: Object,
        capability_id: Option<CapabilityId>,
    }
    refuse_other_params(call, &[GUARD_PARAMS, &["resource_id", "patch"]])?;
    let params: Params = call.params()?;
    let (device, id) = (call.device()?, params.resource_id);
    resource(&device, &id)?;
    let configure = CapabilityId::literal(CapabilityId::CONFIGURE);
    if let Some(other) = params.capability_id.filter(|named| *named != configure) {
        let message = format!("a write is a command of {configure}; use `mhs.command` for {other}");
        return Err(MhsError::new(Code::NotWritable, message).reason("write_class_not_configure"));
    }
    let mut bindings = device.description.capabilities.iter();
    if !bindings.any(|binding| rights::is_binding(binding, &configure, Some(&id))) {
        let message = format!(
            "resource `{id}` of {} has no writable field",
            device.device_id
        );
        return Err(MhsError::new(Code::NotWritable, message).reason("configure_unbound"));
    }
    send(call, &device, configure, Some(id), params.patch.into()).await
}

pub async fn restore(call: &InSession<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        snapshot: Object,
    }
    refuse_other_params(call, &[&["snapshot"]])?;
    let (Params { snapshot }, Key { command_id }) = (call.params()?, call.params()?);
    snapshot
        .values()
        .try_for_each(|member| check_depth(member, 1))?;
    let device = call.device()?;
    rights::admit_restore(call.caller, &call.session, &device)?;
    refuse_tokens(call)?;
    call.authority()?;
    let device_id = device.device_id.clone();
    let restore = BenchCall::Restore {
        device_id: device_id.clone(),
        by: call.actor()?,
        command_id,
        snapshot,
    };
    act(call, &device_id, command_id, restore).await
}

pub async fn reset(call: &InSession<'_>) -> Outcome {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Additions {
        epoch: Option<u64>,
    }
    refuse_other_params(call, &[])?;
    let (Key { command_id }, Additions { epoch }) = (call.params()?, additions(call)?);
    let device_id = call.device()?.device_id.clone();
    rights::admit_reset(call.caller, &device_id)?;
    call.authority()?;
    let reset = BenchCall::Reset {
        device_id: device_id.clone(),
        by: call.actor()?,
        command_id,
        epoch,
    };
    act(call, &device_id, command_id, reset).await
}

/// Like a stop, it needs no quorum.
pub async fn safe(call: &InSession<'_>) -> Outcome {
    refuse_other_params(call, &[])?;
    let Key { command_id } = call.params()?;
    let device_id = call.device()?.device_id.clone();
    rights::admit_safe(call.caller, &device_id)?;
    let safe = BenchCall::Safe {
        device_id: device_id.clone(),
        by: call.actor()?,
        command_id,
    };
    act(call, &device_id, command_id, safe).await
}

/// The `x-fabric` member of a call's params.
pub fn additions<T: DeserializeOwned + Default>(call: &Call<'_>) -> Result<T, MhsError> {
    #[derive(Deserialize)]
    struct Params<T> {
        #[serde(rename = "x-fabric")]
        additions: Option<T>,
    }
    Ok(call.params::<Params<T>>()?.additions.unwrap_or_default())
}

async fn send(
    call: &InSession<'_>,
    device: &Manifest,
    capability_id: CapabilityId,
    resource: Option<ResourceId>,
    input: Value,
) -> Outcome {
    let terms: Terms = call.params()?;
    check_depth(&input, 0)?;
    let named = resource.as_ref();
    let binding = rights::admit_command(call.caller, &call.session, device, &capability_id, named)?;
    let makes_safe = binding.is_some_and(|binding| is_safer(device, binding, &input));
    let only_reads = binding.is_some_and(|binding| binding.required_right() == Verb::Read);
    // A member without a quorum may still read a device, or make it safe.
    if !makes_safe && !only_reads {
        call.authority()?;
    }
    let mut clearance = clearance(call, device, binding, &terms);
    clearance.makes_safe = makes_safe;
    let uses = extensions::used_by(call);
    let (input, extensions) = match binding.is_some_and(|binding| is_stop(device, binding)) {
        true => (redact_value(input), uses.unwrap_or_default()),
        false => {
            let (uses, pins) = (refuse_tokens(call).and(uses)?, call.endpoint.extensions());
            clearance.objection = pins.admit_command(&uses, binding, &input).err();
            (input, uses)
        }
    };
    let command = Box::new(Command {
        clearance,
        extensions,
        by: call.actor()?,
        device_id: device.device_id.clone(),
        command_id: terms.command_id,
        capability_id,
        resource,
        input,
        expected_revision: terms.expected_revision,
        permit_id: label("permit_id", terms.permit_id)?,
        lease: label("lease", terms.lease)?,
        trace_id: label("trace_id", terms.trace_id)?,
        traceparent: call.span.traceparent(),
    });
    act(
        call,
        &device.device_id,
        terms.command_id,
        BenchCall::Command(command),
    )
    .await
}

/// An error names the `command_id`, which is all that a caller has to learn the outcome by.
async fn act(call: &InSession<'_>, device: &DeviceId, id: CommandId, act: BenchCall) -> Outcome {
    let outcome = call.forward(device, act).await;
    outcome.map_err(|error| error.detail("command_id", id))
}

/// What this endpoint knows of the command's grants, permit and limits, for its bench to judge.
fn clearance(
    call: &Call<'_>,
    device: &Manifest,
    binding: Option<&Binding>,
    terms: &Terms,
) -> Clearance {
    let (caller, now) = (call.caller, call.endpoint.now());
    let permit = terms.permit_id.as_deref().and_then(|named| {
        let mut permits = call.endpoint.permits(&caller.principal).into_iter();
        permits.find(|permit| permit.id == named)
    });
    Clearance {
        approvers: binding.map_or(0, |it| caller.approvers(device, it)),
        permit: permit.map(|permit| {
            let remaining_ms = millis(permit.expires_at.since(now));
            (permit, remaining_ms)
        }),
        operations: caller.quota.threshold(Limit::Operations),
        overridden: caller
            .override_for(&device.device_id, terms.command_id)
            .cloned(),
        term: call.term,
        ..Clearance::default()
    }
}

fn is_safer(device: &Manifest, binding: &Binding, input: &Value) -> bool {
    is_stop(device, binding) || device.description.safe_inputs(binding).switches_off(input)
}

fn is_stop(device: &Manifest, binding: &Binding) -> bool {
    Purpose::of(&device.description, &binding.capability_id).is_stop()
}

/// Whether a call, as yet unchecked, is a command that stops its device or switches it off.
pub fn makes_safe(method: &str, call: &Call<'_>) -> bool {
    let text = |name| call.params.get(name).and_then(Value::as_str);
    let (class, resource, input) = match (method, text("capability_id")) {
        ("mhs.command", Some(class)) => (class, text("resource"), "input"),
        ("mhs.resource.write", _) => (CapabilityId::CONFIGURE, text("resource_id"), "patch"),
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
                && is_safer(device, binding, input)
        })
    })
}

/// What is asked for is recorded whole, and the record can never be edited.
pub fn refuse_tokens(call: &Call<'_>) -> Result<(), MhsError> {
    let mut recorded = (call.params.iter()).filter(|(name, _)| !name.starts_with("x-"));
    match recorded.find(|(_, value)| holds_token(value)) {
        Some((name, _)) => {
            let cause = "it holds a token, which would stand in the record";
            Err(invalid_param(&json::abridge(name, 80), cause).reason("holds_token"))
        }
        None => Ok(()),
    }
}

/// A misspelt guard, or a `dry_run` that does not exist, must not let a command through.
fn refuse_other_params(call: &InSession<'_>, own: &[&[&str]]) -> Result<(), MhsError> {
    let known = || own.iter().copied().flatten().chain(SHARED_PARAMS).copied();
    let is_other = |name: &&String| !name.starts_with("x-") && !known().any(|known| known == *name);
    call.params.keys().find(is_other).map_or(Ok(()), |name| {
        let known = known().collect::<Vec<_>>().join(", ");
        let cause = format!("there is no such parameter; this method takes {known}");
        Err(invalid_param(&json::abridge(name, 80), &cause))
    })
}

pub fn check_depth(value: &Value, enclosing: usize) -> Result<(), MhsError> {
    if enclosing + json::depth(value) <= MAX_INPUT_DEPTH {
        return Ok(());
    }
    let message = format!("the input nests more than {MAX_INPUT_DEPTH} levels deep");
    Err(MhsError::new(Code::InputInvalid, message).reason("too_deep"))
}

fn label(name: &str, text: Option<String>) -> Result<Option<String>, MhsError> {
    if text
        .as_ref()
        .is_some_and(|text| text.len() > MAX_LABEL_BYTES)
    {
        return Err(invalid_param(
            name,
            &format!("at most {MAX_LABEL_BYTES} bytes"),
        ));
    }
    Ok(text.as_deref().map(redact))
}
