//! Writes the JSON Schemas of our own file formats from the types that parse them.
//!
//! The results are checked in under `schemas/json/`, and a test fails when one is stale.
//! `RENEW=1 cargo test -p fabric-schema-generator` writes them anew.

#[cfg(test)]
mod tests;

use fabric_config::settings::{self, Settings};
use fabric_config::topology::{self, Topology};
use fabric_config::{BenchConfig, ControlConfig};
use fabric_drivers::Profile;
use fabric_envelope::site_limits::SiteLimits;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{Schema, schema_for};
use serde_json::{Value, json};

/// Types that are also part of a manifest, and their place in the hand-kept schemas. A generated
/// schema refers to those, so a profile and a manifest are held to the same rules.
const HAND_KEPT: [(&str, &str); 10] = [
    ("Calibration", "device.schema.json#/$defs/calibration"),
    ("DeclaredLimit", "definitions.schema.json#/$defs/limit"),
    ("Fact", "definitions.schema.json#/$defs/fact"),
    ("LimitRule", "definitions.schema.json#/$defs/rule"),
    ("LinkLoss", "device.schema.json#/$defs/link_loss"),
    ("Precondition", "device.schema.json#/$defs/precondition"),
    ("Rate", "device.schema.json#/$defs/rate"),
    ("Readback", "device.schema.json#/$defs/readback"),
    ("Slew", "device.schema.json#/$defs/slew"),
    (
        "ExtensionRef",
        "definitions.schema.json#/$defs/extension_use",
    ),
];

/// Each format's published name, and its schema.
pub fn schemas() -> [(&'static str, Schema); 8] {
    let config_version = fabric_config::VERSION;
    let by_name = [
        (
            "bench-config",
            versioned(BenchConfig::schema(), config_version),
        ),
        (
            "control-config",
            versioned(ControlConfig::schema(), config_version),
        ),
        ("extension", schema_for!(fabric_extension::Profile)),
        (
            "plan",
            versioned(fabric_plan::schema(), fabric_plan::VERSION),
        ),
        ("profile", versioned(Profile::schema(), Profile::VERSION)),
        (
            "settings",
            versioned(schema_for!(Settings), settings::VERSION),
        ),
        ("site-limits", site_limits()),
        (
            "topology",
            versioned(schema_for!(Topology), topology::VERSION),
        ),
    ];
    by_name.map(|(name, schema)| (name, finish(schema)))
}

/// Adds the `version` key, which `Source::parse_versioned` takes off before the type sees it.
fn versioned(mut schema: Schema, version: u32) -> Schema {
    let keywords = schema.ensure_object();
    keywords["properties"]["version"] = json!({"description": "Of the format.", "const": version});
    if let Value::Array(required) = keywords.entry("required").or_insert(json!([])) {
        required.insert(0, "version".into());
    }
    schema
}

fn site_limits() -> Schema {
    let mut schema = schema_for!(SiteLimits);
    schema.ensure_object()["properties"]["version"] = json!({
        "description": "Required in a TOML file. A JSON file has none.",
        "const": fabric_config::VERSION,
    });
    schema
}

fn finish(mut schema: Schema) -> Schema {
    let passes: [fn(&mut Schema); 4] = [refuse_null, drop_noise, unwrap_lines, refer_to_hand_kept];
    for pass in passes {
        RecursiveTransform(pass).transform(&mut schema);
    }
    drop_unused_definitions(&mut schema);
    let origin = "Generated from Rust types by schemas/generator. Do not edit.";
    schema.insert("$comment".to_owned(), origin.into());
    schema
}

/// schemars lets an `Option` be null. In our files an optional key is left out instead.
fn refuse_null(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = &mut types[..] {
            let only = only.take();
            schema.insert("type".to_owned(), only);
        }
    }
    if let Some(Value::Array(choices)) = schema.get("anyOf")
        && let [Value::Object(inner), null] = &choices[..]
        && null["type"] == "null"
    {
        let inner = inner.clone();
        schema.remove("anyOf");
        schema.ensure_object().extend(inner);
    }
}

/// Removes what describes Rust and not the file: a number's width, that a set has no
/// duplicates once it is read, and that an absent key is `None`.
fn drop_noise(schema: &mut Schema) {
    if schema.get("type").is_some_and(|name| name != "string") {
        schema.remove("format");
    }
    schema.remove("uniqueItems");
    if schema.get("default").is_some_and(Value::is_null) {
        schema.remove("default");
    }
}

/// A description comes from a doc comment, whose line breaks mean nothing.
fn unwrap_lines(schema: &mut Schema) {
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}

fn refer_to_hand_kept(schema: &mut Schema) {
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && let Some(name) = target.strip_prefix("#/$defs/")
        && let Some((_, place)) = HAND_KEPT.iter().find(|(known, _)| *known == name)
    {
        *target = (*place).to_owned();
    }
}

/// Drops the types of [`HAND_KEPT`], and then those that only they referred to.
fn drop_unused_definitions(schema: &mut Schema) {
    let text = schema.as_value().to_string();
    let Some(Value::Object(definitions)) = schema.get_mut("$defs") else {
        return;
    };
    let before = definitions.len();
    definitions.retain(|name, _| text.contains(&format!("\"#/$defs/{name}\"")));
    if definitions.len() < before {
        drop_unused_definitions(schema);
    }
}
