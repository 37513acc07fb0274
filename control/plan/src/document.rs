//! A plan as it is written.

use std::collections::BTreeMap;

use fabric_schemas::manifest::Ramp;
use fabric_schemas::{EndpointId, Name, Object, ResourceId, json};
use fabric_source::{Mistake, Source};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema, schema_for};
use serde::Deserialize;
use serde_json::Value;

use super::{Bounds, MAX_STEPS, OnFailure, Plan, Quantity, VERSION};

/// Steps that the cluster runs under one lease: a TOML file, or the `plan` of
/// `mhs.composition.run`. "${...}" holds an expression, in which `inputs.NAME` stands for an input,
/// `STEP.FIELD` for a part of an earlier step's output, and `NAME` for a loop's variable.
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
    /// Steps that run however the others end, unless a stop ended them.
    #[serde(default)]
    pub finally: Vec<StepTable>,
    /// Conditions that must hold from the first step to the last, but not during `finally`.
    #[serde(default)]
    pub guard: Vec<GuardTable>,
    /// The devices that are simulated. A plan that also uses hardware must name them all.
    #[serde(default)]
    pub simulated: Vec<String>,
}

/// A step has exactly one of `call`, `write`, `read`, `until`, `delay_ms`, `person`, `run` and
/// `parallel`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StepTable {
    pub name: Name,
    /// `bench/device`, or a whole id.
    pub device: Option<String>,
    pub resource: Option<ResourceId>,
    /// A capability's id, or its short name, such as `pump`.
    pub call: Option<String>,
    pub input: Option<Object>,
    /// Writable fields and their new values.
    pub write: Option<Object>,
    pub ramp: Option<RampKey>,
    /// The range that each of these computed values must lie in.
    pub within: Option<BTreeMap<String, Bounds>>,
    /// Sent to the same device if the plan compensates.
    pub undo: Option<CommandKeys>,
    /// Reads the resource, and keeps the reading in the record.
    pub read: Option<bool>,
    pub until: Option<UntilTable>,
    pub delay_ms: Option<Quantity>,
    /// What a person must do, and then confirm.
    pub person: Option<String>,
    /// The numbers that the person enters, each with its unit.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub enter: Option<BTreeMap<Name, String>>,
    /// How long the person has.
    pub timeout_ms: Option<Quantity>,
    pub run: Option<Name>,
    /// Routines that run side by side.
    pub parallel: Option<Vec<Name>>,
    pub times: Option<Quantity>,
    #[serde(rename = "for")]
    pub each: Option<ForTable>,
    pub repeat: Option<RepeatTable>,
    /// The step is passed over unless this expression is true.
    #[serde(rename = "if")]
    pub only_if: Option<String>,
    /// Conditions that must hold throughout the step.
    #[serde(default)]
    pub guard: Vec<GuardTable>,
}

/// A call or a write.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommandKeys {
    pub resource: Option<ResourceId>,
    /// A capability's id, or its short name, such as `pump`.
    pub call: Option<String>,
    pub input: Option<Object>,
    pub write: Option<Object>,
    pub ramp: Option<RampKey>,
    pub within: Option<BTreeMap<String, Bounds>>,
}

/// The write reaches its values within the slew limit, and no sooner than `over_ms`.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, or { over_ms = ... }")]
pub enum RampKey {
    Flag(bool),
    Table(Ramp),
}

/// Runs the step once for each of `points` even values `from` one `to` another, or of `values`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForTable {
    pub name: Name,
    pub from: Option<Quantity>,
    pub to: Option<Quantity>,
    pub points: Option<Quantity>,
    /// A list, or "${inputs.NAME}".
    pub values: Option<Value>,
}

/// Runs the step again and again, until the expression is true after a pass.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RepeatTable {
    pub until: String,
    /// The step fails if this many passes were not enough.
    pub max: Quantity,
}

/// A reading to wait for: one that equals a value, or lies within `min` and `max`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UntilTable {
    pub field: String,
    pub equals: Option<Value>,
    pub min: Option<Quantity>,
    pub max: Option<Quantity>,
    pub timeout_ms: Quantity,
    /// By default 200.
    pub every_ms: Option<Quantity>,
    /// Every reading must meet the condition for this long.
    pub for_ms: Option<Quantity>,
}

/// A reading that must equal a value, or lie within `min` and `max`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GuardTable {
    pub device: String,
    pub resource: Option<ResourceId>,
    pub field: String,
    pub equals: Option<Value>,
    pub min: Option<Quantity>,
    pub max: Option<Quantity>,
    pub every_ms: Option<Quantity>,
    /// How long the reading may be wrong before the guard is broken.
    pub for_ms: Option<Quantity>,
    /// How long there may be no good reading before the guard is broken.
    pub timeout_ms: Option<Quantity>,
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
