//! The JSON Schemas (2020-12) of what Labfabric sends and reads, from the files in `json/`.
//!
//! The files that transcribe the OpenMHS specification are kept by hand, as a check on our types.
//! Those of our own formats are written by the crate in `generator/`.

#[cfg(test)]
mod tests;

use std::sync::OnceLock;

use jsonschema::Validator;
use serde_json::Value;

use crate::{Object, json};

const MAX_MESSAGE_CHARS: usize = 300;

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        [$(File {
            name: $name,
            text: include_str!(concat!("../json/", $name, ".schema.json")),
            schema: OnceLock::new(),
            validator: OnceLock::new(),
        }),*]
    };
}

/// Only other schemas refer to it, so it is not published by itself.
const DEFINITIONS: &str = "definitions";

static FILES: [File; 21] = files![
    "bench-config",
    "capability",
    "conformance-report",
    "control-config",
    "definitions",
    "device",
    "endpoint-descriptor",
    "error",
    "event",
    "evidence-bundle",
    "extension",
    "permit",
    "plan",
    "profile",
    "receipt",
    "reference",
    "registry-record",
    "settings",
    "site-limits",
    "snapshot",
    "topology",
];

struct File {
    name: &'static str,
    text: &'static str,
    schema: OnceLock<Value>,
    validator: OnceLock<Validator>,
}

pub fn names() -> impl Iterator<Item = &'static str> {
    published().map(|file| file.name)
}

/// The schema with all that it refers to under its own `$defs`, so that a client needs no other.
pub fn schema(name: &str) -> Option<&'static Value> {
    published().find(|file| file.name == name).map(File::schema)
}

/// The error names the first place where `document` departs from the schema, and how.
pub fn validate(name: &str, document: &Value) -> Result<(), String> {
    let Some(file) = published().find(|file| file.name == name) else {
        let known = names().collect::<Vec<_>>().join(", ");
        let name = json::abridge(name, 80);
        return Err(format!("no schema is named {name:?}; there are {known}"));
    };
    // Most documents are valid, and `is_valid` is faster because it does not track where it is.
    if file.validator().is_valid(document) {
        return Ok(());
    }
    file.validator().validate(document).map_err(|error| {
        let place = json::abridge(error.instance_path().as_str(), MAX_MESSAGE_CHARS);
        let value = json::abridge(&error.instance().to_string(), 60);
        let what = json::abridge(&error.masked_with(value).to_string(), MAX_MESSAGE_CHARS);
        format!("{name}{place}: {what}").replace(char::is_control, "\u{fffd}")
    })
}

/// The `$ref` by which a generated schema uses one of the definitions that all schemas share.
pub fn definition(name: &str) -> String {
    format!("{DEFINITIONS}.schema.json#/$defs/{name}")
}

fn published() -> impl Iterator<Item = &'static File> {
    FILES.iter().filter(|file| file.name != DEFINITIONS)
}

impl File {
    fn schema(&self) -> &Value {
        self.schema.get_or_init(|| {
            let mut schema = part(self.name, "");
            let mut definitions = Object::new();
            gather(&mut schema, self.name, &mut definitions);
            schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
            schema["$id"] = format!("urn:labfabric:schema:{}", self.name).into();
            schema["$defs"] = definitions.into();
            schema
        })
    }

    fn validator(&self) -> &Validator {
        self.validator.get_or_init(|| {
            let options = jsonschema::options().offline();
            let built = options.should_validate_formats(true).build(self.schema());
            built.expect("a built-in schema compiles")
        })
    }
}

/// One of a file's definitions or, for an empty name, its main schema.
fn part(file: &str, definition: &str) -> Value {
    let file = FILES.iter().find(|known| known.name == file);
    let text = file.expect("a built-in schema refers to another").text;
    let mut main: Object = serde_json::from_str(text).expect("a built-in schema is JSON");
    main.remove("$schema");
    let mut definitions = main.remove("$defs").unwrap_or_default();
    match definition {
        "" => main.into(),
        name => definitions[name].take(),
    }
}

/// Points each `$ref` of `schema`, which is from `file`, at a copy of its target in `definitions`.
fn gather(schema: &mut Value, file: &str, definitions: &mut Object) {
    let inner: Vec<_> = match schema {
        Value::Object(members) => members.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => return,
    };
    for schema in inner {
        gather(schema, file, definitions);
    }
    let Some(Value::String(target)) = schema.get_mut("$ref") else {
        return;
    };
    let (other, definition) = target.split_once("#/$defs/").unwrap_or((target, ""));
    let file = other.strip_suffix(".schema.json").unwrap_or(file);
    let key = match (file, definition) {
        (_, "") => file.to_owned(),
        (DEFINITIONS, _) => definition.to_owned(),
        _ => format!("{file}.{definition}"),
    };
    if !definitions.contains_key(&key) {
        // The key is taken first, so that a schema that refers to itself is copied once.
        definitions.insert(key.clone(), Value::Null);
        let mut copy = part(file, definition);
        gather(&mut copy, file, definitions);
        definitions.insert(key.clone(), copy);
    }
    *target = format!("#/$defs/{key}");
}
