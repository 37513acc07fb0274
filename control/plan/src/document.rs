//! A plan as it is written.

use std::collections::BTreeMap;

use fabric_schemas::{CapabilityId, EndpointId, Name, Object, ResourceId, json};
use fabric_source::{Mistake, Source};
use serde::Deserialize;
use serde_json::Value;

use super::{Condition, OnFailure, Plan, VERSION};

/// All but its `version`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Document {
    pub name: Name,
    pub revision: String,
    #[serde(rename = "summary")]
    _summary: Option<String>,
    #[serde(default)]
    pub on_failure: OnFailure,
    #[serde(default)]
    pub inputs: Object,
    pub step: Vec<Written>,
    #[serde(default)]
    pub routine: BTreeMap<Name, Vec<Written>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Written {
    pub name: Name,
    pub device: Option<String>,
    pub resource: Option<ResourceId>,
    pub call: Option<CapabilityId>,
    pub input: Option<Object>,
    pub write: Option<Object>,
    pub undo: Option<Order>,
    pub until: Option<Condition>,
    pub delay_ms: Option<u64>,
    pub run: Option<Name>,
    pub times: Option<usize>,
}

/// The keys that make a command.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub resource: Option<ResourceId>,
    pub call: Option<CapabilityId>,
    pub input: Option<Object>,
    pub write: Option<Object>,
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
    let flaws = Plan::compile(&document, &Object::new(), &anywhere).err();
    match flaws.into_iter().flatten().next() {
        None => Ok(document),
        Some(flaw) => {
            let keys: Vec<_> = flaw.keys.iter().map(String::as_str).collect();
            Err(source.mistake_at(&keys, &flaw))
        }
    }
}
