//! Checks placeholders against the schemas of the outputs that they take from.

use fabric_control_core::state::find_binding;
use fabric_facade::Directory;
use fabric_plan::{OutputUse, Plan, Step, Work};
use fabric_schemas::{CapabilityId, Code, MhsError, Object, json};
use fabric_source::suggest;
use serde_json::{Value, json};

/// What stands in place of an output that is too large for its receipt.
const SPILLED: &str = "x-fabric";
const READ_CLASSES: [&str; 2] = ["cap.sensing.read.v1", "x-cap.labfabric.read.v1"];

/// Refuses only a path that no output of the earlier step can have.
pub fn check_uses(plan: &Plan, step: usize, directory: &Directory) -> Result<(), MhsError> {
    for OutputUse {
        text,
        of,
        path,
        is_undo,
    } in plan.uses(step)
    {
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        let schema = output_schema(of, directory).filter(|_| !path.starts_with(&[SPILLED]));
        if let Some(why) = schema.and_then(|schema| dead_end(&schema, &path)) {
            let why = json::abridge(&why, 300);
            let message = format!("{text} is not in the output of `{}`: {why}", of.name);
            let error = MhsError::new(Code::FieldUnknown, message)
                .reason("output_unknown")
                .remedy("Name a part of that step's output.");
            return Err(if is_undo {
                error.detail("undo", true)
            } else {
                error
            });
        }
    }
    Ok(())
}

fn output_schema(step: &Step, directory: &Directory) -> Option<Value> {
    if let Work::Person { enter, .. } = &step.work {
        let numbers = enter
            .keys()
            .map(|name| (name.clone(), json!({"type": "number"})));
        return Some(closed(Object::from_iter(numbers).into()));
    }
    let device = directory.get(step.device()?)?;
    let state = |id| Some(&device.description.resource(id)?.state_schema);
    match &step.work {
        Work::Until { resource, .. } | Work::Read { resource, .. } => {
            Some(closed(state(resource.as_ref()?)?["properties"].clone()))
        }
        Work::Command { action, .. } if action.capability_id == CapabilityId::CONFIGURE => {
            let fields = &state(action.resource.as_ref()?)?["properties"];
            let written = action.input.as_object()?.keys();
            let applied: Object = written
                .map(|name| (name.clone(), fields[name].clone()))
                .collect();
            let members =
                json!({"applied": closed(applied.into()), "revision": {"type": "integer"}});
            Some(closed(members))
        }
        // Its class leaves `values` open, and they are the resource's fields.
        Work::Command { action, .. } if READ_CLASSES.contains(&action.capability_id.as_str()) => {
            let values = closed(state(action.resource.as_ref()?)?["properties"].clone());
            let binding = find_binding(device, &action.capability_id, action.resource.as_ref())?;
            let mut schema = binding.output_schema.clone()?;
            *schema.pointer_mut("/properties/values")? = values;
            Some(schema)
        }
        Work::Command { action, .. } => {
            find_binding(device, &action.capability_id, action.resource.as_ref())?
                .output_schema
                .clone()
        }
        _ => None,
    }
}

fn closed(properties: Value) -> Value {
    json!({"properties": properties, "additionalProperties": false})
}

/// Why `path` leads nowhere. None if it does lead somewhere, or the schema leaves that open.
fn dead_end(mut schema: &Value, path: &[&str]) -> Option<String> {
    for key in path {
        schema = match (schema["properties"].get(key), schema["type"].as_str()) {
            (Some(member), _) => member,
            (None, Some("array")) if key.parse::<usize>().is_ok() => &schema["items"],
            (None, Some("array")) => return Some(format!("`{key}` is no place in a list")),
            (None, Some(kind)) if kind != "object" => {
                return Some(format!("a value of type {kind} has no `{key}`"));
            }
            (None, _) if schema["additionalProperties"] == false => {
                let names = schema["properties"]
                    .as_object()
                    .into_iter()
                    .flat_map(Object::keys);
                let advice = suggest(key, names.map(String::as_str));
                return Some(format!("there is no `{key}`; {advice}"));
            }
            (None, _) => return None,
        };
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_the_schema_rules_out_is_a_dead_end() {
        let schema = closed(json!({
            "peaks": {"type": "array", "items": {"type": "number"}},
            "extra": {"type": "object"},
        }));
        let leads_on = |path: &str| dead_end(&schema, &Vec::from_iter(path.split('.'))).is_none();
        assert_eq!(["peaks", "peaks.3", "extra.a.b"].map(leads_on), [true; 3]);
        assert_eq!(
            ["peak", "peaks.first", "peaks.3.x"].map(leads_on),
            [false; 3]
        );
    }
}
