//! A plan as it is written.

use std::collections::BTreeMap;

use fabric_schemas::{CapabilityId, EndpointId, Name, Object, ResourceId, json};
use fabric_source::{Mistake, Source};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema, schema_for};
use serde::Deserialize;
use serde_json::Value;

use super::{Condition, MAX_STEPS, MAX_WAIT_MS, OnFailure, Plan, VERSION};

/// Steps that the cluster runs under one lease: a TOML file, or the `plan` of
/// `mhs.composition.run`. In an input or a write, "${inputs.NAME}" stands for an input and
/// "${STEP.FIELD}" for a part of an earlier step's output.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Plan")]
pub struct Document {
    pub name: Name,
    /// Your own version of the plan.
    #[schemars(length(min = 1, max = 64))]
    pub revision: String,
    #[serde(rename = "summary")]
    _summary: Option<String>,
    #[serde(default)]
    pub on_failure: OnFailure,
    /// Defaults, which a run may replace.
    #[serde(default)]
    pub inputs: Object,
    #[schemars(length(min = 1, max = MAX_STEPS))]
    pub step: Vec<StepTable>,
    /// Lists of steps that a step can run.
    #[serde(default)]
    #[schemars(schema_with = "routines_schema")]
    pub routine: BTreeMap<Name, Vec<StepTable>>,
}

/// A step has exactly one of `call`, `write`, `until`, `delay_ms` and `run`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StepTable {
    pub name: Name,
    /// `bench/device`, or a whole id.
    pub device: Option<String>,
    pub resource: Option<ResourceId>,
    pub call: Option<CapabilityId>,
    pub input: Option<Object>,
    /// Writable fields and their new values.
    pub write: Option<Object>,
    /// Sent to the same device if the plan compensates.
    pub undo: Option<CommandKeys>,
    pub until: Option<Condition>,
    #[schemars(range(min = 1, max = MAX_WAIT_MS))]
    pub delay_ms: Option<u64>,
    pub run: Option<Name>,
    #[schemars(range(min = 1, max = MAX_STEPS))]
    pub times: Option<usize>,
}

/// A call or a write.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommandKeys {
    pub resource: Option<ResourceId>,
    pub call: Option<CapabilityId>,
    pub input: Option<Object>,
    pub write: Option<Object>,
}

/// The JSON Schema of a plan, without the `version` key.
pub fn schema() -> Schema {
    schema_for!(Document)
}

fn routines_schema(generator: &mut SchemaGenerator) -> Schema {
    let step = generator.subschema_for::<StepTable>();
    json_schema!({
        "type": "object",
        "propertyNames": generator.subschema_for::<Name>(),
        "additionalProperties": {"type": "array", "minItems": 1, "maxItems": MAX_STEPS, "items": step},
    })
}

/// The document in a TOML or JSON file, if it has no mistake that shows without a facility.
pub fn read(source: &Source) -> Result<Value, Mistake> {
    let is_json = source.text.trim_start().starts_with('{');
    let text = if is_json {
        source.text.clone()
    } else {
        source.parse_versioned::<Document>(VERSION)?;
        source.parse::<Value>()?.to_string()
    };
    let document = json::parse(text.as_bytes()).map_err(|error| source.mistake(error))?;
    let anywhere = EndpointId::literal("mhs://facility");
    let mistakes = Plan::compile(&document, &Object::new(), &anywhere).err();
    match mistakes.into_iter().flatten().next() {
        None => Ok(document),
        Some(mistake) => {
            let keys: Vec<_> = mistake.keys.iter().map(String::as_str).collect();
            Err(source.mistake_at(&keys, &mistake))
        }
    }
}
