//! Settings that an instrument holds beyond today's limits, as after a limit was tightened, or
//! beyond those of an alarm.

use fabric_envelope::contract::{BindingContract, Checked, Contract};
use fabric_schemas::alarm::{AlarmAction, AlarmState, AlarmStatus};
use fabric_schemas::manifest::{Description, same_value};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{CapabilityId, Code, MhsError, ResourceId};
use serde_json::Value;

use super::guards::good;
use super::showing::is_measured;
use super::{Ledger, Readings};

/// What a 32-bit float may add to a value that was sent at its limit.
const ROUNDING: f64 = 1e-6;

/// The first field that a command can set, and that reads beyond that command's limits.
pub fn excess(
    contract: &Contract,
    readings: &Readings,
    counts: impl Fn(&BindingContract, &str) -> bool,
) -> Option<String> {
    let acting = contract
        .bindings()
        .filter(|it| it.purpose == Purpose::Effect);
    acting.into_iter().find_map(|binding| {
        let sample = readings.get(&binding.resource)?.as_ref().ok()?;
        let safe = contract
            .description()
            .fabric
            .safe_values
            .get(&binding.resource);
        let readback = &binding.guards.readback;
        let inputs: Vec<_> = match binding.capability_id == CapabilityId::CONFIGURE {
            true => sample.state.keys().collect(),
            false => readback.keys().collect(),
        };
        let mut inputs = inputs.into_iter().filter(|input| counts(binding, input));
        inputs.find_map(|input| {
            let readback = readback.get(input);
            let shown = readback
                .and_then(|it| it.state_field.as_ref())
                .unwrap_or(input);
            let value = good(sample, shown)?;
            if (safe.and_then(|it| it.get(shown))).is_some_and(|safe| same_value(safe, value)) {
                return None;
            }
            let tolerance = readback.map_or(0.0, |it| it.tolerance);
            let finding = breach(binding, input, value, tolerance)?;
            // The channels of a supply have fields of the same names.
            Some(match contract.description().resources.len() {
                1 => finding,
                _ => format!("{finding}, on `{}`", binding.resource),
            })
        })
    })
}

/// A reading that is within its tolerance of the limit is no breach.
fn breach(binding: &BindingContract, input: &str, value: &Value, tolerance: f64) -> Option<String> {
    let finding = binding.breach(input, value)?;
    let is_near = value.as_f64().is_some_and(|number| {
        let slack = tolerance.max(number.abs() * ROUNDING);
        let passes = |near: f64| binding.breach(input, &near.into()).is_none();
        passes(number - slack) || passes(number + slack)
    });
    (!is_near).then_some(finding)
}

fn may_switch_on(binding: &BindingContract, command: &Checked) -> bool {
    let is_action = binding.capability_id != CapabilityId::CONFIGURE;
    let mut switches = binding.safe_inputs.switched_on(command.fields());
    binding.purpose == Purpose::Effect && (is_action || switches.next().is_some())
}

/// Whether `field` is a setting of `stored` that the command leaves as it is.
fn stays(
    stored: &BindingContract,
    field: &str,
    binding: &BindingContract,
    command: &Checked,
) -> bool {
    let is_replaced = stored.resource == binding.resource && command.fields().contains_key(field);
    stored.capability_id == CapabilityId::CONFIGURE && !is_replaced
}

/// The state fields that [`check`] needs a reading of.
pub fn settings_put_to_work<'a>(
    contract: &'a Contract,
    binding: &BindingContract,
    command: &Checked,
) -> Vec<(&'a ResourceId, &'a String)> {
    let mut fields = Vec::new();
    if !may_switch_on(binding, command) {
        return fields;
    }
    for stored in contract.bindings() {
        let resource = contract.description().resource(&stored.resource);
        for (field, _) in resource.into_iter().flat_map(|it| it.fields()) {
            if stays(stored, field, binding, command) && stored.is_limited(field) {
                let readback = stored.guards.readback.get(field);
                let shown = readback.and_then(|it| it.state_field.as_ref());
                fields.push((&stored.resource, field));
                fields.extend(shown.map(|shown| (&stored.resource, shown)));
            }
        }
    }
    fields
}

/// Switching an output on would put its stored settings to work, so they must be within limits too.
pub(super) fn check(
    contract: &Contract,
    binding: &BindingContract,
    command: &Checked,
    readings: &Readings,
) -> Result<(), MhsError> {
    if !may_switch_on(binding, command) {
        return Ok(());
    }
    let stays = |stored: &BindingContract, field: &str| stays(stored, field, binding, command);
    excess(contract, readings, stays).map_or(Ok(()), |finding| {
        let message = format!("the instrument holds a setting beyond its limit: {finding}");
        Err(MhsError::new(Code::EnvelopeViolation, message)
            .detail("kind", "setting")
            .remedy("Write a value within the limit first, or in the same write."))
    })
}

/// Whether a write only takes setpoints back within the limits of the alarms that keep the device
/// off. Nothing else would end such an alarm. It may switch something on only if it ends them all.
pub(super) fn ends_alarm(
    device: &Description,
    ledger: &Ledger,
    binding: &BindingContract,
    command: &Checked,
) -> bool {
    let sent = command.fields();
    let corrected_field = |alarm: &AlarmStatus| {
        let rule = alarm.rule.as_ref()?;
        let value = sent.get(&rule.field)?;
        let value = value.as_f64().or(value.as_bool().map(f64::from))?;
        let is_corrected = alarm.state != AlarmState::NoData
            && rule.resource.as_ref() == Some(&binding.resource)
            && !is_measured(device, &binding.resource, &rule.field)
            && rule.min.or(rule.max).is_some()
            && rule.min.is_none_or(|min| value >= min + rule.hysteresis)
            && rule.max.is_none_or(|max| value <= max - rule.hysteresis);
        is_corrected.then(|| rule.field.clone())
    };
    let acting = (ledger.alarms.values()).filter(|it| it.present_action() != AlarmAction::Notify);
    let corrected = Vec::from_iter(acting.map(corrected_field));
    let is_harmless = |field: &String| {
        corrected.iter().flatten().any(|it| it == field)
            || binding.safe_inputs.made_safe(sent).any(|it| it == field)
    };
    let switches_on = binding.safe_inputs.switched_on(sent).next().is_some();
    binding.capability_id == CapabilityId::CONFIGURE
        && sent.keys().all(is_harmless)
        && (!switches_on || corrected.iter().all(Option::is_some))
}
