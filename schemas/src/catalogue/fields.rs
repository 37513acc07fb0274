//! The catalogue's notation for inputs and outputs, expanded to JSON Schema.
//!
//! A field is a name and a few words, with `required` in front unless it may be left out.
//! A range is `0..10`, `0..` or `..10`, includes its ends, and may be left out.
//!
//! | Words | Meaning |
//! |---|---|
//! | `number UNIT RANGE` | a quantity in a UCUM unit; the unit `1` is a pure number |
//! | `difference UNIT RANGE` | the same, measured between two values and not from zero |
//! | `integer RANGE`, `integer UNIT RANGE` | a count or an index; a whole number of a unit |
//! | `text RANGE` | a string, with the range of its length |
//! | `one of A B`, `boolean`, `digest` | a choice of strings; true or false; `sha256:…` |
//! | `list RANGE of …` | an array, with the range of its length |
//! | `object` | holds only the fields named `its_name.field` |
//! | `open object` | holds anything |
//!
//! `"*" = "patch"` stands for one or more fields that the device names.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de};
use serde_json::{Number, Value, json};

use super::{OPEN, UNIT};

type Fields = BTreeMap<String, String>;

pub(super) fn schema<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    object(&Fields::deserialize(deserializer)?).map_err(de::Error::custom)
}

/// The schema of an object with no fields.
pub(super) fn none() -> Value {
    json!({"type": "object", "properties": {}, "additionalProperties": false})
}

fn open() -> Value {
    json!({"type": "object", "properties": {}, "additionalProperties": true, OPEN: true})
}

fn object(fields: &Fields) -> Result<Value, String> {
    if fields.get("*").is_some_and(|words| words == "patch") {
        let mut patch = open();
        patch["minProperties"] = 1.into();
        return Ok(patch);
    }
    let mut schema = none();
    let mut required = Vec::new();
    for (name, words) in fields {
        if let Some((parent, _)) = name.split_once('.') {
            if !fields.get(parent).is_some_and(|it| it.ends_with("object")) {
                return Err(format!("`{name}` is in `{parent}`, which is no object"));
            }
            continue;
        }
        let mut words: Vec<_> = words.split(' ').collect();
        if words[0] == "required" {
            required.push(name.as_str());
            words.remove(0);
        }
        schema["properties"][name] =
            field(&words, &within(name, fields)).map_err(|why| format!("`{name}`: {why}"))?;
    }
    if !required.is_empty() {
        schema["required"] = required.into();
    }
    Ok(schema)
}

fn within(parent: &str, fields: &Fields) -> Fields {
    let inner = fields.iter().filter_map(|(name, words)| {
        let name = name.strip_prefix(parent)?.strip_prefix('.')?;
        Some((name.to_owned(), words.clone()))
    });
    inner.collect()
}

fn field(words: &[&str], inner: &Fields) -> Result<Value, String> {
    const VALUE: [&str; 2] = ["minimum", "maximum"];
    const LENGTH: [&str; 2] = ["minLength", "maxLength"];
    const ITEMS: [&str; 2] = ["minItems", "maxItems"];
    match words {
        ["boolean"] => Ok(json!({"type": "boolean"})),
        ["digest"] => Ok(json!({"type": "string", "pattern": "^sha256:[0-9a-f]{64}$"})),
        ["one", "of", choices @ ..] => Ok(json!({"type": "string", "enum": choices})),
        ["open", "object"] => Ok(open()),
        ["object"] => object(inner),
        ["text", range @ ..] => bound(json!({"type": "string"}), LENGTH, range),
        ["integer", unit, range] => bound(json!({"type": "integer", UNIT: unit}), VALUE, &[range]),
        ["integer", range @ ..] => bound(json!({"type": "integer"}), VALUE, range),
        ["number", unit, range @ ..] => bound(json!({"type": "number", UNIT: unit}), VALUE, range),
        ["difference", unit, range @ ..] => {
            let schema = json!({"type": "number", UNIT: unit, "x-mhs-delta": true});
            bound(schema, VALUE, range)
        }
        ["list", "of", item @ ..] => Ok(json!({"type": "array", "items": field(item, inner)?})),
        ["list", range, "of", item @ ..] => {
            let schema = json!({"type": "array", "items": field(item, inner)?});
            bound(schema, ITEMS, &[range])
        }
        _ => Err(format!("{:?} is not a type", words.join(" "))),
    }
}

fn bound(mut schema: Value, keywords: [&str; 2], range: &[&str]) -> Result<Value, String> {
    let range = range.join(" ");
    if range.is_empty() {
        return Ok(schema);
    }
    let malformed = || format!("{range:?} is not a range");
    let (low, high) = range.split_once("..").ok_or_else(malformed)?;
    for (keyword, end) in keywords.into_iter().zip([low, high]) {
        if !end.is_empty() {
            schema[keyword] = end.parse::<Number>().map_err(|_| malformed())?.into();
        }
    }
    Ok(schema)
}
