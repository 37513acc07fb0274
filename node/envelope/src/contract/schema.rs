//! The part of JSON Schema that inputs and states are written in.
//!
//! Every field has one type and one place, so a limit path means exactly one thing. A keyword
//! outside this part is refused: a validator would ignore in silence a misspelt `maximun`, or a
//! `maximum` on an array.

use fabric_schemas::catalogue;
use fabric_schemas::catalogue::{OPEN, UNIT};
use fabric_schemas::{Object, json};
use jsonschema::{Draft, Validator};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::allowance::same;
use super::path::{self, Path, Step};

/// A schema spends two levels on each level of the document that it describes.
const MAX_SCHEMA_DEPTH: usize = 24;

/// Keywords that test nothing, so a binding may set them freely.
const NOTES: &str = "title description default examples readOnly $schema $comment";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Number,
    Integer,
    Boolean,
    String,
    Array,
    Object,
    Null,
}

impl Kind {
    /// A scalar may also be nullable: `["number", "null"]`.
    pub fn of(schema: &Value) -> Option<Self> {
        let named = |name: &Value| Self::deserialize(name).ok();
        match schema["type"].as_array().map(Vec::as_slice) {
            None => named(&schema["type"]),
            Some([name, null] | [null, name]) if null == "null" => {
                named(name).filter(|kind| !matches!(kind, Self::Array | Self::Object))
            }
            Some(_) => None,
        }
    }

    pub fn is_numeric(self) -> bool {
        matches!(self, Self::Number | Self::Integer)
    }

    /// The keywords that mean something for a field of this kind.
    fn keywords(self) -> impl Iterator<Item = &'static str> {
        let own = match self {
            Self::Number | Self::Integer => {
                "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"
            }
            Self::String => "minLength maxLength pattern",
            Self::Array => "items minItems maxItems uniqueItems",
            Self::Object => "properties required additionalProperties minProperties maxProperties",
            Self::Boolean | Self::Null => "",
        };
        ["type enum const", own, NOTES]
            .into_iter()
            .flat_map(str::split_whitespace)
    }

    /// Whether `value` is a scalar of this kind.
    pub fn admits(self, value: &Value) -> bool {
        match self {
            Self::Number => value.is_number(),
            Self::Integer => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            Self::Boolean => value.is_boolean(),
            Self::String => value.is_string(),
            Self::Array | Self::Object | Self::Null => false,
        }
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

pub(crate) fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

pub(crate) fn required(schema: &Value) -> impl Iterator<Item = &str> {
    let names = schema["required"].as_array().into_iter().flatten();
    names.filter_map(Value::as_str)
}

pub fn validator(schema: &Value) -> Result<Validator, String> {
    let options = jsonschema::options().with_draft(Draft::Draft202012);
    let built = options.offline().build(schema);
    built.map_err(|error| format!("at {:?}: {error}", error.instance_path().as_str()))
}

/// Holds a schema to the rules of this module.
pub fn lint(schema: &Value) -> Result<(), String> {
    if json::depth(schema) > MAX_SCHEMA_DEPTH {
        return Err(format!("it nests more than {MAX_SCHEMA_DEPTH} levels deep"));
    }
    if schema["type"] != "object" {
        return Err("its `type` must be \"object\"".to_owned());
    }
    lint_field(schema, &Path::default(), false)
}

fn lint_field<'a>(schema: &'a Value, path: &Path<'a>, has_unit: bool) -> Result<(), String> {
    let mistake = |what: String| Err(at(path, &what));
    let Some(kind) = Kind::of(schema) else {
        let kinds = "number, integer, boolean, string, array or object";
        return mistake(format!("give it one `type`: {kinds}"));
    };
    let is_known = |key: &str| key.starts_with("x-") || kind.keywords().any(|known| known == key);
    let mut used = schema.as_object().into_iter().flat_map(Object::keys);
    if let Some(other) = used.find(|key| !is_known(key)) {
        let known = super::list(kind.keywords());
        return mistake(format!(
            "the keyword {other:?} is not for the type {kind}; use {known}"
        ));
    }
    if let Some(unit) = schema.get(UNIT) {
        let code = unit.as_str().unwrap_or_default();
        catalogue::check_unit(code).or_else(mistake)?;
    }
    let has_unit = has_unit || schema.get(UNIT).is_some();
    if kind == Kind::Number && !has_unit {
        return mistake(format!(
            "a number needs `{UNIT}`; write \"1\" if it has none"
        ));
    }
    if schema["additionalProperties"].is_object() {
        return mistake("`additionalProperties` must be true or false".to_owned());
    }
    if let Some(missing) = required(schema).find(|name| schema["properties"].get(name).is_none()) {
        return mistake(format!(
            "{missing:?} is required but is not among the properties"
        ));
    }
    if kind == Kind::Array {
        lint_field(&schema["items"], &path.with(Step::Every), has_unit)?;
    }
    for (name, member) in properties(schema) {
        let path = path.with(Step::Member(name));
        if !path::is_name(name) {
            let rule = "name it with up to 64 letters, digits and `_`, and no leading digit";
            return Err(at(&path, rule));
        }
        lint_field(member, &path, false)?;
    }
    Ok(())
}

fn at(path: &Path<'_>, what: &str) -> String {
    if path.0.is_empty() {
        return what.to_owned();
    }
    format!("field {path}: {what}")
}

/// Closes every object that does not say that it is open.
pub(crate) fn close(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else {
        return;
    };
    if keywords.get("type").is_some_and(|kind| kind == "object") {
        keywords
            .entry("additionalProperties")
            .or_insert(false.into());
    }
    keywords.get_mut("items").into_iter().for_each(close);
    let members = keywords
        .get_mut("properties")
        .and_then(Value::as_object_mut);
    members
        .into_iter()
        .flat_map(Object::values_mut)
        .for_each(close);
}

/// What both a class and its binding accept. A binding may only narrow its class (CAP-016).
pub(crate) fn intersect(class: &Value, binding: &Value) -> Result<Value, String> {
    if json::depth(binding) > MAX_SCHEMA_DEPTH {
        return Err(format!("it nests more than {MAX_SCHEMA_DEPTH} levels deep"));
    }
    intersect_at(class, binding, &Path::default())
}

fn intersect_at<'a>(class: &Value, binding: &'a Value, path: &Path<'a>) -> Result<Value, String> {
    let (Some(inherited), Some(own)) = (class.as_object(), binding.as_object()) else {
        return Err(at(path, "a schema must be an object"));
    };
    let mut both = inherited.clone();
    if binding["additionalProperties"] == false {
        both.remove("properties");
    }
    for (keyword, value) in own {
        let narrowed = match (keyword.as_str(), inherited.get(keyword)) {
            ("properties", _) => continue,
            (_, None) => value.clone(),
            ("items", Some(items)) => intersect_at(items, value, &path.with(Step::Every))?,
            ("required", _) => {
                let added =
                    required(binding).filter(|name| required(class).all(|had| had != *name));
                required(class).chain(added).collect()
            }
            (_, Some(wider)) if narrows(keyword, value, wider) => value.clone(),
            (_, Some(wider)) => {
                let what = format!("`{keyword}` is {value} but the class has {wider}");
                return Err(at(
                    path,
                    &format!("{what}; a binding may only narrow its class"),
                ));
            }
        };
        both.insert(keyword.clone(), narrowed);
    }
    for (name, member) in properties(binding) {
        let path = path.with(Step::Member(name));
        let narrowed = match class["properties"].get(name) {
            Some(wider) => intersect_at(wider, member, &path)?,
            None if class["additionalProperties"] == true => member.clone(),
            None => {
                let fields = super::list(properties(class).map(|(name, _)| name));
                return Err(at(
                    &path,
                    &format!("the class has no such field; it has {fields}"),
                ));
            }
        };
        both.entry("properties").or_insert(Value::Null)[name] = narrowed;
    }
    Ok(both.into())
}

fn narrows(keyword: &str, value: &Value, wider: &Value) -> bool {
    match keyword {
        _ if same(value, wider) || NOTES.split(' ').any(|note| note == keyword) => true,
        "minimum" | "exclusiveMinimum" | "minLength" | "minItems" | "minProperties" => {
            value.as_f64() > wider.as_f64()
        }
        "maximum" | "exclusiveMaximum" | "maxLength" | "maxItems" | "maxProperties" => {
            value.as_f64() < wider.as_f64()
        }
        "type" => value == "integer" && wider == "number",
        "additionalProperties" | OPEN => value == false,
        "enum" => value
            .as_array()
            .zip(wider.as_array())
            .is_some_and(|(some, all)| {
                some.iter()
                    .all(|one| all.iter().any(|other| same(one, other)))
            }),
        _ => false,
    }
}

/// The input of a resource's configure binding: its writable fields (CORE-022).
pub(crate) fn patch(state_schema: &Value) -> Option<Value> {
    let fields = writable(state_schema)?.get("properties")?.clone();
    let mut patch = serde_json::json!({"type": "object", "properties": fields, "minProperties": 1});
    close(&mut patch);
    Some(patch).filter(|patch| properties(patch).next().is_some())
}

fn writable(schema: &Value) -> Option<Value> {
    let mut kept = schema
        .as_object()
        .filter(|_| schema["readOnly"] != true)?
        .clone();
    // What a patch leaves out stays as it is.
    kept.remove("default");
    if let Some(items) = schema.get("items") {
        kept.insert("items".to_owned(), writable(items)?);
    }
    if properties(schema).next().is_some() {
        let members: Object = properties(schema)
            .filter_map(|(name, member)| Some((name.clone(), writable(member)?)))
            .collect();
        if members.is_empty() {
            return None;
        }
        let needed = required(schema).filter(|name| members.contains_key(*name));
        kept.insert("required".to_owned(), needed.collect());
        kept.insert("properties".to_owned(), members.into());
    }
    Some(kept.into())
}
