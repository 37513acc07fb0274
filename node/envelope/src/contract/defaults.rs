//! Making a description effective: each binding takes from its class what it does not say.
//!
//! Doing this twice changes nothing, so a served manifest can be compiled again.

use std::fmt::Display;

use fabric_schemas::catalogue;
use fabric_schemas::catalogue::Class;
use fabric_schemas::manifest::{
    Binding, Concurrency, Description, Mode, Resource, RiskClass, Verb,
};
use fabric_schemas::{CapabilityId, Digest, MhsError};
use serde_json::json;

use super::{Purpose, invalid, list, schema};

const MAX_BINDINGS: usize = 256;
const MODE_NOTE: &str = "Mode: ";

pub(super) fn fill(device: &mut Description) -> Result<(), MhsError> {
    if device.capabilities.len() > MAX_BINDINGS {
        let message = format!("a device may declare at most {MAX_BINDINGS} capabilities; split it");
        return Err(invalid("too_large", message));
    }
    let mut bindings = std::mem::take(&mut device.capabilities);
    for resource in &device.resources {
        let id = &resource.resource_id;
        let mut own = bindings.iter().filter(|binding| binding.resource == *id);
        let declared = own.any(|binding| binding.capability_id == CapabilityId::CONFIGURE);
        if !declared && schema::patch(&resource.state_schema).is_some() {
            bindings.push(Binding::new(
                CapabilityId::literal(CapabilityId::CONFIGURE),
                id.clone(),
            ));
        }
    }
    for binding in &mut bindings {
        fill_binding(device, binding)?;
    }
    device.capabilities = bindings;
    note_mode(device);
    Ok(())
}

/// Fills in only what limits are held against.
pub(super) fn fill_schemas(device: &mut Description) -> Result<(), MhsError> {
    for binding in &mut device.capabilities {
        let mut resources = device.resources.iter();
        let resource = resources.find(|it| it.resource_id == binding.resource);
        if let Some((resource, class)) = resource.zip(catalogue::class(&binding.capability_id)) {
            check_verb(binding, class)?;
            // A binding whose schemas depart from its class's keeps its own.
            take_schemas(resource, binding, class).ok();
        }
    }
    Ok(())
}

pub(super) fn refuse(binding: &Binding, reason: &str, why: impl Display) -> MhsError {
    let Binding {
        capability_id,
        resource,
        ..
    } = binding;
    invalid(reason, format!("{capability_id} on {resource}: {why}"))
}

fn fill_binding(device: &Description, binding: &mut Binding) -> Result<(), MhsError> {
    let Some(resource) = device.resource(&binding.resource) else {
        let resources = list(
            device
                .resources
                .iter()
                .map(|resource| &resource.resource_id),
        );
        let why = format!("the device has no such resource; it has {resources}");
        return Err(refuse(binding, "unknown_resource", why));
    };
    let class = catalogue::class(&binding.capability_id);
    match class {
        Some(class) => {
            check_against_class(device, resource, binding, class)?;
            take_schemas(resource, binding, class)?;
            take_meaning(device, binding, class);
        }
        None => fill_extension(binding)?,
    }
    if let Some(input) = &binding.input_schema {
        schema::lint(input).map_err(|why| {
            refuse(
                binding,
                "schema_invalid",
                format!("its input_schema: {why}"),
            )
        })?;
    }
    let purpose = Purpose::of(device, &binding.capability_id);
    fill_constraints(device.mode, purpose, binding, class)?;
    let is_write = class.is_some_and(|class| class.verb == Verb::Write);
    binding
        .guards
        .idempotent
        .get_or_insert(is_write || purpose == Purpose::Read || purpose.is_stop());
    let mut patterns = device.safety.requires_permit.iter();
    let gated = binding.requires_permit
        || class.is_some_and(|class| class.requires_permit)
        || patterns.any(|pattern| binding.capability_id.matches(pattern))
        // SAFE-009
        || device.mode.is_physical() && binding.semantics.risk_class == Some(RiskClass::R3);
    binding.requires_permit = gated && !purpose.is_stop() && purpose != Purpose::TestHook;
    Ok(())
}

fn check_against_class(
    device: &Description,
    resource: &Resource,
    binding: &Binding,
    class: &Class,
) -> Result<(), MhsError> {
    if !class.binds_to(&resource.kind) {
        let (kind, kinds) = (&resource.kind, list(&class.resource_kinds));
        let why = format!("the resource's kind is {kind:?}, and this class needs one of {kinds}");
        return Err(refuse(binding, "kind_mismatch", why));
    }
    // A replay device lists what was recorded, and refuses all of it.
    if device.mode != Mode::Replay && !class.modes.contains(&device.mode) {
        let why = format!("this class is only for the modes {}", list(&class.modes));
        return Err(refuse(binding, "mode_unsupported", why));
    }
    check_verb(binding, class)?;
    if let Some(risk) = binding
        .semantics
        .risk_class
        .filter(|risk| *risk < class.risk_floor)
    {
        let floor = class.risk_floor;
        let why = format!(
            "its risk {risk:?} is below its class's; raise it to {floor:?} or leave it out"
        );
        return Err(refuse(binding, "risk_floor", why));
    }
    Ok(())
}

fn check_verb(binding: &Binding, class: &Class) -> Result<(), MhsError> {
    if binding.verb.is_some_and(|verb| verb != class.verb) {
        let why = "its verb is not its class's; leave `verb` out";
        return Err(refuse(binding, "verb_differs", why));
    }
    Ok(())
}

fn take_schemas(resource: &Resource, binding: &mut Binding, class: &Class) -> Result<(), MhsError> {
    let drift =
        |name: &str, why: String| refuse(binding, "schema_drift", format!("its {name}: {why}"));
    let narrowed = |name, class, own: &Option<_>| match own {
        Some(own) => schema::intersect(class, own).map_err(|why| drift(name, why)),
        None => Ok(class.clone()),
    };
    let mut input = if class.id == CapabilityId::CONFIGURE {
        let Some(patch) = schema::patch(&resource.state_schema) else {
            let why = "the resource has no writable field; remove this binding, or a `readOnly`";
            return Err(refuse(binding, "nothing_writable", why));
        };
        if binding
            .input_schema
            .as_ref()
            .is_some_and(|own| *own != patch)
        {
            return Err(drift(
                "input_schema",
                "it follows from the state schema; leave it out".into(),
            ));
        }
        patch
    } else {
        narrowed("input_schema", &class.input_schema, &binding.input_schema)?
    };
    schema::close(&mut input);
    let output = narrowed(
        "output_schema",
        &class.output_schema,
        &binding.output_schema,
    )?;
    (binding.input_schema, binding.output_schema) = (Some(input), Some(output));
    Ok(())
}

fn take_meaning(device: &Description, binding: &mut Binding, class: &Class) {
    binding.verb = Some(class.verb);
    binding.title.get_or_insert_with(|| class.title.clone());
    let semantics = &mut binding.semantics;
    semantics
        .summary
        .get_or_insert_with(|| class.summary.clone());
    // Unless a write is said to be safer, it is taken to be what makes its device hazardous.
    let is_configure = class.id == CapabilityId::CONFIGURE;
    let presumed = if is_configure {
        device.safety.risk_class
    } else {
        RiskClass::R0
    };
    semantics
        .risk_class
        .get_or_insert(class.risk_floor.max(presumed));
    for (own, inherited) in [
        (&mut semantics.tags, &class.tags),
        (&mut semantics.effects, &class.effects),
        (&mut semantics.hazards, &class.hazards),
    ] {
        let missing: Vec<_> = inherited
            .iter()
            .filter(|one| !own.contains(one))
            .cloned()
            .collect();
        own.extend(missing);
    }
}

fn fill_extension(binding: &mut Binding) -> Result<(), MhsError> {
    let id = binding.capability_id.as_str();
    if !id.starts_with("x-cap.") {
        let ids = catalogue::classes().iter().map(|class| class.id.as_str());
        let nearest = ids
            .min_by_key(|known| strsim::levenshtein(known, id))
            .unwrap_or_default();
        let why = format!(
            "the catalogue has no such class; the nearest is {nearest}, and one of your own is \
             named x-cap.<owner>.<name>.v1"
        );
        return Err(refuse(binding, "unknown_capability", why));
    }
    let reserved = [
        CapabilityId::DESCRIBED,
        CapabilityId::RECOVERED,
        CapabilityId::SAFE_STATE,
        CapabilityId::ALERT,
        CapabilityId::EVENT,
        CapabilityId::SUPERVISE,
    ];
    if reserved.contains(&id) {
        return Err(refuse(
            binding,
            "reserved_id",
            "the facility's own records use this id; choose another",
        ));
    }
    let (Some(input), Some(output), Some(_)) = (
        &mut binding.input_schema,
        &binding.output_schema,
        binding.semantics.risk_class,
    ) else {
        let why = "an extension has no class, so give it an input_schema, an output_schema and a risk_class";
        return Err(refuse(binding, "extension_incomplete", why));
    };
    schema::close(input);
    let schemas = json!({"input_schema": input, "output_schema": output});
    binding.schema_digest = Some(Digest::of_json(&schemas));
    binding.verb.get_or_insert(Verb::Invoke);
    Ok(())
}

fn fill_constraints(
    mode: Mode,
    purpose: Purpose,
    binding: &mut Binding,
    class: Option<&Class>,
) -> Result<(), MhsError> {
    let own = &mut binding.constraints;
    let usual = class.map_or(Concurrency::Exclusive, |class| class.concurrency);
    own.concurrency = Some(match own.concurrency {
        _ if purpose.is_stop() || purpose == Purpose::TestHook => Concurrency::Shared,
        // CORE-061
        Some(declared) if mode.is_physical() && class.is_some() => declared.max(usual),
        declared => declared.unwrap_or(usual),
    });
    let cancellable = own.cancellable.or(class.map(|class| class.cancellable));
    // CORE-078
    own.cancellable = Some(cancellable == Some(true) && !purpose.is_stop());
    own.max_duration_ms = own
        .max_duration_ms
        .or(class.map(|class| class.max_duration_ms));
    let long_running = *own.long_running.get_or_insert(false);
    if own.max_duration_ms == Some(0) || long_running && own.max_duration_ms.is_none() {
        let why = "give it a max_duration_ms of 1 or more, so that it cannot run for ever";
        return Err(refuse(binding, "constraints_invalid", why));
    }
    Ok(())
}

/// MODE-004
fn note_mode(device: &mut Description) {
    let meaning = match device.mode {
        Mode::Hardware => "Commands act on a real instrument.",
        Mode::Simulated => "Nothing physical happens.",
        Mode::Hybrid => "Commands may act on a real instrument.",
        Mode::Replay => "It shows a recording and takes no command.",
    };
    let notes = &mut device.profile.operating_notes;
    notes.retain(|note| !note.starts_with(MODE_NOTE));
    notes.insert(0, format!("{MODE_NOTE}{}. {meaning}", device.mode));
}
