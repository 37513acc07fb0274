//! The rules that a device's resources, safety declarations and fidelity contract must keep.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fabric_schemas::alarm::MAX_ALARMS_OF_DEVICE;
use fabric_schemas::manifest::{
    Description, DeterminismKind, EstopKind, FactSource, Fidelity, FidelityLevel, InterlockSource,
    Mode, Resource, RiskClass,
};
use fabric_schemas::purpose::TEST_HOOKS;
use fabric_schemas::{CapabilityId, Code, MhsError, Object, ResourceId, json};
use jsonschema::Validator;

use super::defaults::refuse;
use super::field::Field;
use super::path::Step;
use super::{BindingContract, Purpose, invalid, list, schema};

const MAX_RESOURCES: usize = 64;

fn require(holds: bool, reason: &str, message: &str) -> Result<(), MhsError> {
    if holds {
        Ok(())
    } else {
        Err(invalid(reason, message))
    }
}

/// Returns each resource's state validator.
pub(super) fn resources(device: &Description) -> Result<BTreeMap<ResourceId, Validator>, MhsError> {
    let counted = (1..=MAX_RESOURCES).contains(&device.resources.len());
    require(
        counted,
        "resource_invalid",
        &format!("give the device 1 to {MAX_RESOURCES} resources"),
    )?;
    let mut validators = BTreeMap::new();
    for resource in &device.resources {
        let id = &resource.resource_id;
        let refuse = |why: String| invalid("resource_invalid", format!("resource {id}: {why}"));
        let validator = schema::lint(&resource.state_schema)
            .and_then(|()| schema::validator(&resource.state_schema))
            .map_err(|why| refuse(format!("its state_schema: {why}")))?;
        hash_exclusions(resource).map_err(refuse)?;
        if validators.insert(id.clone(), validator).is_some() {
            return Err(refuse(
                "it is declared twice; rename or remove one".to_owned(),
            ));
        }
    }
    Ok(validators)
}

fn hash_exclusions(resource: &Resource) -> Result<(), String> {
    let state = Field::of(&resource.state_schema);
    for pointer in &resource.hash_exclusions {
        let field = pointer.strip_prefix('/').and_then(|names| {
            names
                .split('/')
                .try_fold(&state, |field, name| field.child(Step::Member(name)))
        });
        if field.is_none() {
            let fields = list(state.members().map(|(name, _)| format!("/{name}")));
            return Err(format!(
                "the hash exclusion {pointer:?} names no field; there are {fields}"
            ));
        }
    }
    Ok(())
}

/// `device` has its defaults filled in.
pub(super) fn device(device: &Description) -> Result<(), MhsError> {
    bindings(device)?;
    patterns(device)?;
    interlocks(device)?;
    identity(device)?;
    alarms(device)?;
    device
        .fidelity
        .iter()
        .try_for_each(|contract| fidelity(device, contract))?;
    for fact in &device.fabric.facts {
        let cites = matches!(
            fact.source,
            FactSource::VendorDoc | FactSource::UpstreamCode
        );
        if cites && fact.reference.is_none() {
            let text = json::abridge(&fact.text, 60);
            let message =
                format!("the fact {text:?} needs a `ref` that says where its source states it");
            return Err(invalid("fact_unsourced", message));
        }
    }
    Ok(())
}

/// A replay device has its recording's description, and watches nothing.
fn alarms(device: &Description) -> Result<(), MhsError> {
    let mut ids = BTreeSet::new();
    for rule in (device.fabric.alarms.iter()).filter(|_| device.mode != Mode::Replay) {
        let refuse =
            |why: &str| invalid("alarm_invalid", format!("the alarm `{}`: {why}", rule.id));
        rule.resolve(device).map_err(|why| refuse(&why))?;
        if !ids.insert(&rule.id) {
            return Err(refuse("another alarm has this id"));
        }
        if ids.len() > MAX_ALARMS_OF_DEVICE {
            let why = format!("a device has {MAX_ALARMS_OF_DEVICE} alarms at most");
            return Err(refuse(&why));
        }
    }
    Ok(())
}

fn bindings(device: &Description) -> Result<(), MhsError> {
    let advice = "the device offers nothing; give it a capability or a writable field";
    require(!device.capabilities.is_empty(), "nothing_bound", advice)?;
    let (mut seen, device_risk) = (BTreeSet::new(), device.safety.risk_class);
    for binding in &device.capabilities {
        if !seen.insert((&binding.capability_id, &binding.resource)) {
            return Err(refuse(
                binding,
                "duplicate_binding",
                "it is bound twice; remove one",
            ));
        }
        if binding.capability_id.matches(TEST_HOOKS) && device.mode != Mode::Simulated {
            let why = format!(
                "test hooks are for simulated devices, and this one is {}",
                device.mode
            );
            return Err(refuse(binding, "test_hook", why));
        }
        if let Some(risk) = binding
            .semantics
            .risk_class
            .filter(|risk| *risk > device_risk)
        {
            let why = format!(
                "its risk is {risk:?} but the device's is {device_risk:?}; raise the device's"
            );
            return Err(refuse(binding, "risk_floor", why));
        }
    }
    // An R3 device needs permits, so it must say which of its commands are R3.
    let mut risks = device
        .capabilities
        .iter()
        .map(|binding| binding.semantics.risk_class);
    let located = device_risk < RiskClass::R3 || risks.any(|risk| risk == Some(RiskClass::R3));
    require(
        located,
        "risk_floor",
        "the device is R3 but no capability is; raise the hazardous one to R3",
    )
}

/// A pattern that matches nothing gates nothing, and is most likely misspelt.
fn patterns(device: &Description) -> Result<(), MhsError> {
    let safety = &device.safety;
    let gated = safety
        .interlocks
        .iter()
        .flat_map(|interlock| &interlock.required_for);
    let patterns = (safety.envelope.keys().map(|key| ("envelope", key)))
        .chain(
            safety
                .requires_permit
                .iter()
                .map(|key| ("requires_permit", key)),
        )
        .chain(gated.map(|key| ("required_for", key)));
    let bound = || {
        device
            .capabilities
            .iter()
            .map(|binding| &binding.capability_id)
    };
    for (place, pattern) in patterns {
        let prefix = pattern.strip_suffix(".*").unwrap_or(pattern);
        if prefix.contains('*') || !prefix.contains('.') || !bound().any(|id| id.matches(pattern)) {
            let message = format!(
                "{place} names {pattern:?}; write one of the device's capabilities ({}), or a pattern such as cap.motion.*",
                list(bound())
            );
            return Err(invalid(&format!("{place}_unbound"), message));
        }
    }
    Ok(())
}

fn interlocks(device: &Description) -> Result<(), MhsError> {
    let mut seen = BTreeSet::new();
    for interlock in &device.safety.interlocks {
        let why = match (device.mode, interlock.source) {
            _ if interlock.id.is_empty() || !seen.insert(&interlock.id) => {
                "give it an id of its own"
            }
            _ if interlock.description.trim().is_empty() => {
                "describe what it means when it is closed"
            }
            (Mode::Simulated, InterlockSource::Hardware) => {
                "a simulated device has no hardware; make its source \"simulated\""
            }
            (Mode::Hardware, InterlockSource::Simulated) => {
                "a simulated interlock protects no hardware; name its real source"
            }
            _ => continue,
        };
        return Err(invalid(
            "interlock_invalid",
            format!("interlock {:?}: {why}", interlock.id),
        ));
    }
    Ok(())
}

/// A simulation or a replay must not look like the real instrument, nor the reverse (CORE-111).
fn identity(device: &Description) -> Result<(), MhsError> {
    let why = match (device.mode, &device.fidelity) {
        (Mode::Hardware, Some(_)) => {
            "a hardware device has no fidelity contract; remove it".to_owned()
        }
        (Mode::Hardware, None) if !device.models.is_empty() => {
            "a hardware device models nothing; remove `models`".to_owned()
        }
        (Mode::Hardware, None) => return Ok(()),
        (mode, None) => {
            format!("a {mode} device needs a fidelity contract that says what it leaves out")
        }
        (Mode::Replay, _) if device.models.is_empty() => {
            "name the recorded device in `models`".to_owned()
        }
        _ => return Ok(()),
    };
    Err(invalid("fidelity_invalid", why))
}

fn fidelity(device: &Description, contract: &Fidelity) -> Result<(), MhsError> {
    let require =
        |holds, why: &str| require(holds, "fidelity_invalid", &format!("fidelity: {why}"));
    if contract.fidelity_level == FidelityLevel::F3 {
        let complete = contract.validation.as_ref().is_some_and(|record| {
            let cited = record.against_device.is_some() && record.evidence_ref.is_some();
            cited && !record.metrics.is_empty() && record.validated_at.is_some()
        });
        require(
            complete,
            "F3 needs `validation` with against_device, metrics, evidence_ref and validated_at",
        )?;
    } else {
        require(
            !contract.gaps.is_empty(),
            "list in `gaps` what the model leaves out",
        )?;
    }
    let seeded = contract.determinism.kind == DeterminismKind::Seeded;
    require(
        !seeded || contract.determinism.seed_control.is_some(),
        "a seeded model needs `seed_control`",
    )?;
    if device.mode != Mode::Hybrid {
        return require(
            contract.authority.is_empty(),
            "only a hybrid device has `authority`; remove it",
        );
    }
    let resources: BTreeSet<_> = device
        .resources
        .iter()
        .map(|resource| &resource.resource_id)
        .collect();
    let why = format!(
        "`authority` must say \"hardware\" or \"model\" for exactly {}",
        list(&resources)
    );
    require(contract.authority.keys().eq(resources), &why)
}

/// What a stop and a reset will call must be callable then, and a hazard needs a way to stop it.
pub(super) fn stop_path(
    device: &Description,
    bindings: &[Arc<BindingContract>],
) -> Result<(), MhsError> {
    let (estop, achieved_by) = (&device.safety.estop, &device.safety.safe_state.achieved_by);
    let of_class = |id: &CapabilityId| -> Vec<_> {
        bindings
            .iter()
            .filter(|binding| binding.capability_id == *id)
            .collect()
    };
    for id in achieved_by {
        let stops = |binding: &Arc<BindingContract>| {
            matches!(binding.purpose, Purpose::Stop | Purpose::SafeState)
                && binding.check(Object::new().into()).is_ok()
        };
        let usable = !of_class(id).is_empty() && of_class(id).into_iter().all(stops);
        let why = format!(
            "achieved_by names {id}; name an action of this device that takes an empty input"
        );
        require(usable, "achieved_by_unbound", &why)?;
    }
    if let Some(id) = &estop.reenable {
        let usable = matches!(of_class(id)[..], [only] if only.purpose == Purpose::Effect
            && only.check(Object::new().into()).err().is_none_or(|error| error.code == Code::LimitsUnset));
        let why = format!(
            "reenable names {id}; name an action, bound once, that takes an empty input and is no stop"
        );
        require(usable, "estop_recovery_invalid", &why)?;
    }
    if estop.terminal.is_some() {
        let usable =
            estop.reenable.is_none() && (estop.native.is_some() || !achieved_by.is_empty());
        let why = "a terminal stop needs `native` or achieved_by, and has no `reenable`";
        require(usable, "estop_recovery_invalid", why)?;
    }
    require(
        estop.latching,
        "estop_invalid",
        "every stop latches until it is reset; set `latching` to true",
    )?;
    require(
        estop.latency_ms > 0,
        "estop_invalid",
        "give the stop a latency_ms of 1 or more",
    )?;
    let has_physical_stop = estop.kind != EstopKind::Software && estop.physical_ref.is_some();
    if !device.mode.is_physical() || has_physical_stop {
        return Ok(());
    }
    let advice = "declare an estop of kind \"hardware\" or \"both\" with its physical_ref";
    let why = format!(
        "hardware at R2 or above needs a way to stop (SAFE-045): {advice}, or name an action in achieved_by"
    );
    require(
        device.safety.risk_class < RiskClass::R2 || !achieved_by.is_empty(),
        "no_independent_stop",
        &why,
    )?;
    for binding in bindings
        .iter()
        .filter(|binding| binding.risk == RiskClass::R3)
    {
        let all = device.safety.interlocks.iter();
        let mut gates = all.filter(|interlock| binding.interlocks.contains(&interlock.id));
        let protected = binding.interlocks.is_empty()
            || gates.any(|gate| gate.source != InterlockSource::Software);
        let id = &binding.capability_id;
        let why = format!(
            "{id} is R3 and only software protects it (SAFE-023): add a hardware interlock, or {advice}"
        );
        require(protected, "interlock_invalid", &why)?;
    }
    Ok(())
}
