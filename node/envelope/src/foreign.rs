//! Reads a manifest that another implementation wrote.
//!
//! The specification's schemas require less than a bench needs. Whatever such a manifest leaves
//! out gets the value that claims the least. A manifest that Labfabric served is left as it is.

use fabric_schemas::CapabilityId;
use fabric_schemas::manifest::Manifest;
use serde_json::{Value, json};

/// The manifest, without the state that it may have been served with.
pub fn read_manifest(mut manifest: Value) -> Result<Manifest, String> {
    let is_simulated = manifest["mode"] == "simulated";
    let risk_class = manifest["safety"]["risk_class"].clone();
    if let Some(manifest) = manifest.as_object_mut() {
        manifest.remove("reference");
    }
    for resource in items(&mut manifest, "/resources") {
        if let Some(resource) = resource.as_object_mut() {
            resource.retain(|name, _| name != "state" && name != "revision");
        }
        if let Some(schema) = resource.get_mut("state_schema") {
            default(schema, "type", "object");
        }
        if let Some(sampling) = resource.get_mut("sampling") {
            default(sampling, "mode", "poll");
        }
    }
    for binding in items(&mut manifest, "/capabilities") {
        let id = binding["capability_id"].as_str().unwrap_or_default();
        if id.starts_with("x-cap.") {
            complete_extension(binding, &risk_class);
        }
    }
    for interlock in items(&mut manifest, "/safety/interlocks") {
        let source = if is_simulated {
            "simulated"
        } else {
            "software"
        };
        let id = interlock["id"].clone();
        default(interlock, "description", id);
        default(interlock, "source", source);
    }
    if let Some(safe_state) = manifest.pointer_mut("/safety/safe_state") {
        default(
            safe_state,
            "description",
            "As its endpoint's stop leaves it.",
        );
    }
    // The schema also allows actions in words, which only their own endpoint can take.
    if let Some(Value::Array(actions)) = manifest.pointer_mut("/safety/safe_state/achieved_by") {
        actions.retain(|it| {
            it.as_str()
                .is_some_and(|id| id.parse::<CapabilityId>().is_ok())
        });
    }
    if let Some(fidelity) = manifest.get_mut("fidelity") {
        complete_fidelity(fidelity);
    }
    serde_path_to_error::deserialize(manifest).map_err(|error| error.to_string())
}

/// It has no class to take these from. With no schema it takes no input.
fn complete_extension(binding: &mut Value, device_risk: &Value) {
    default(
        binding,
        "input_schema",
        json!({"type": "object", "properties": {}}),
    );
    default(binding, "output_schema", json!({"type": "object"}));
    if let Some(semantics) = default(binding, "semantics", json!({})) {
        default(semantics, "risk_class", device_risk.clone());
    }
}

fn complete_fidelity(fidelity: &mut Value) {
    default(fidelity, "engine", "undeclared");
    default(fidelity, "fidelity_level", "F0");
    default(fidelity, "timestep_ms", 0);
    default(fidelity, "realtime_factor", 0);
    default(fidelity, "reset", "none");
    default(fidelity, "snapshot_restore", false);
    if fidelity["fidelity_level"] != "F3" {
        default(
            fidelity,
            "gaps",
            ["Its endpoint does not say what it leaves out."].as_slice(),
        );
    }
    if let Some(determinism) = default(fidelity, "determinism", json!({"kind": "none"}))
        && determinism["kind"] == "seeded"
    {
        default(determinism, "seed_control", "none");
    }
}

fn items<'a>(
    document: &'a mut Value,
    pointer: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    let array = document.pointer_mut(pointer).and_then(Value::as_array_mut);
    array.into_iter().flatten()
}

/// The member `name` of an object, which is set to `value` if it is absent or an empty text.
fn default<'a>(
    object: &'a mut Value,
    name: &str,
    value: impl Into<Value>,
) -> Option<&'a mut Value> {
    let member = object.as_object_mut()?.entry(name).or_insert(Value::Null);
    if member.is_null() || *member == "" {
        *member = value.into();
    }
    Some(member)
}
