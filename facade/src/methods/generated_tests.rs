//! The files that follow from the list of methods. Each test fails if its file is stale, and
//! rewrites it instead if `RENEW` is set.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use schemars::Schema;
use schemars::generate::SchemaSettings;
use serde_json::Value;

use super::{Deadline, MethodId, MethodInfo, Retry, Rights};

const RENEW: &str = "RENEW=1 cargo test -p fabric-facade generated";

fn path_of(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file)
}

fn check(file: &str, expected: &str) {
    if env::var_os("RENEW").is_some() {
        fs::write(path_of(file), expected).unwrap();
    }
    let found = fs::read_to_string(path_of(file)).unwrap();
    assert!(found == expected, "{file} is stale. Run: {RENEW}");
}

struct Shapes {
    /// Each method, with the schemas of its params and its result. Those of params are inline.
    methods: Vec<(MethodInfo, Value, Value)>,
    /// The named types of results.
    types: serde_json::Map<String, Value>,
}

impl Shapes {
    fn new() -> Self {
        let inline = SchemaSettings::default().with(|it| it.inline_subschemas = true);
        let mut params = inline.for_deserialize().into_generator();
        let mut results = SchemaSettings::default().for_serialize().into_generator();
        // Named here, because no typed result holds it: a manifest has it inside plain JSON.
        results.subschema_for::<fabric_schemas::manifest::LimitRule>();
        let methods = MethodId::ALL.iter().map(|id| {
            let [params, result] = id.schemas(&mut params, &mut results).map(Schema::to_value);
            (id.info(), params, result)
        });
        Self {
            methods: methods.collect(),
            types: results.take_definitions(false),
        }
    }
}

fn type_name(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str()?.rsplit('/').next()
}

/// An object's members, with whether each must be there. Those that must come first.
fn members(schema: &Value) -> Vec<(&str, &Value, bool)> {
    let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
    let properties = schema["properties"].as_object().into_iter().flatten();
    let mut members: Vec<_> = properties
        .map(|(name, schema)| (name.as_str(), schema, required.iter().any(|it| it == name)))
        .collect();
    members.sort_by_key(|(name, _, is_required)| {
        (!is_required, required.iter().position(|it| it == name))
    });
    members
}

fn alternatives(schema: &Value) -> Option<&Vec<Value>> {
    schema["anyOf"].as_array().or(schema["oneOf"].as_array())
}

fn description(schema: &Value) -> String {
    let text = schema["description"].as_str().unwrap_or_default();
    text.replace('\n', " ")
}

/// The words that a string may be, if they are listed.
fn choices(schema: &Value) -> Vec<&str> {
    let listed = schema["enum"].as_array().into_iter().flatten();
    let mut words: Vec<_> = (listed.chain([&schema["const"]]).filter_map(Value::as_str)).collect();
    words.extend(alternatives(schema).into_iter().flatten().flat_map(choices));
    words
}

fn optional(name: &str, is_required: bool) -> String {
    format!("{name}{}", if is_required { "" } else { "?" })
}

fn params_cell(params: &Value) -> String {
    let param = |(name, schema, is_required)| {
        let name = optional(name, is_required);
        let inner = members(schema).into_iter();
        let inner: Vec<_> = inner.map(|(name, _, must)| optional(name, must)).collect();
        let head = match inner.is_empty() {
            true => format!("`{name}`"),
            false => format!("`{name}: {{{}}}`", inner.join(", ")),
        };
        // A parameter's own note starts in lower case. One that does not is its type's comment.
        let note =
            Some(description(schema)).filter(|it| it.starts_with(|c: char| !c.is_uppercase()));
        let words = Some(choices(schema)).filter(|words| !words.is_empty());
        match note.or(words.map(|words| format!("`{}`", words.join("`, `")))) {
            Some(note) => format!("{head} ({note})"),
            None => head,
        }
    };
    let params: Vec<_> = members(params).into_iter().map(param).collect();
    params.join(", ")
}

fn result_cell(result: &Value, shapes: &Shapes) -> String {
    let schema = match type_name(result) {
        Some("Receipt") => return "A receipt".to_owned(),
        Some("PlanView") => return "The [plan](plans.md#a-plans-state)".to_owned(),
        Some(name) => &shapes.types[name],
        None => return "The document".to_owned(),
    };
    if let Some(alternatives) = alternatives(schema).filter(|_| schema["properties"].is_null()) {
        let cells = alternatives.iter().map(|it| result_cell(it, shapes));
        return cells.collect::<Vec<_>>().join("; or ");
    }
    let names = members(schema).into_iter();
    let names = names.map(|(name, _, is_required)| format!("`{}`", optional(name, is_required)));
    names.collect::<Vec<_>>().join(", ")
}

fn table(area: &str, shapes: &Shapes) -> String {
    let mut table = "| Method | Who | D | Retry | What it does | Params | Result |\n".to_owned();
    table += "|---|---|---|---|---|---|---|\n";
    for (info, params, result) in shapes.methods.iter().filter(|it| it.0.area == area) {
        let who = match info.rights {
            Rights::Anyone => "any",
            Rights::Session => "session",
            Rights::Operator => "operator",
        };
        let deadline = match info.deadline {
            Deadline::Required => "✓",
            Deadline::Optional => "",
        };
        let retry = match info.retry {
            Retry::Harmless => "harmless",
            Retry::Replays => "replays",
            Retry::ReplaysById => "by id",
            Retry::Never => "never",
        };
        let (name, does) = (info.name, description(params));
        assert!(!does.is_empty(), "the type of {name} needs a doc comment");
        let (params, result) = (params_cell(params), result_cell(result, shapes));
        let row =
            format!("| `{name}` | {who} | {deadline} | {retry} | {does} | {params} | {result} |");
        writeln!(table, "{}", row.replace("|  |", "| |")).unwrap();
    }
    table
}

#[test]
fn the_reference_has_a_current_table_for_each_area() {
    let (file, shapes) = ("docs/api.md", Shapes::new());
    let mut page = fs::read_to_string(path_of(file)).unwrap();
    let areas: BTreeSet<_> = MethodId::ALL.iter().map(|id| id.info().area).collect();
    for area in areas {
        let marker = format!("<!-- generated: {area} -->\n");
        let start = page.find(&marker).expect(&marker) + marker.len();
        let end = start + page[start..].find("<!-- end -->").unwrap();
        page.replace_range(start..end, &format!("\n{}\n", table(area, &shapes)));
    }
    check(file, &page);
}

#[test]
fn the_python_client_has_each_methods_retry_class() {
    let mut text = format!(
        "\"\"\"Each method's retry class. Generated from `facade/src/methods.rs`; to renew it, run\n\n\
         {RENEW}\n\"\"\"\n\nRETRY: dict[str, str] = {{\n"
    );
    for MethodInfo { name, retry, .. } in MethodId::ALL.iter().map(|id| id.info()) {
        writeln!(text, "    \"{name}\": \"{retry:?}\",").unwrap();
    }
    check("sdk/python/src/labfabric/methods.py", &(text + "}\n"));
}

fn typescript(schema: &Value) -> String {
    if let Some(name) = type_name(schema) {
        return name.to_owned();
    }
    let union = |parts: Vec<String>| parts.join(" | ");
    let listed = schema["enum"].as_array().cloned();
    if let Some(values) = listed.or(schema.get("const").map(|it| vec![it.clone()])) {
        return union(values.iter().map(Value::to_string).collect());
    }
    let own = match &schema["type"] {
        Value::Array(kinds) => Some(union(kinds.iter().map(|it| of_kind(it, schema)).collect())),
        Value::Null => None,
        kind => Some(of_kind(kind, schema)),
    };
    let either = alternatives(schema).map(|all| union(all.iter().map(typescript).collect()));
    match (own, either) {
        (Some(own), Some(either)) => format!("{own} & ({either})"),
        (own, either) => own.or(either).unwrap_or("any".to_owned()),
    }
}

fn of_kind(kind: &Value, schema: &Value) -> String {
    match (kind.as_str().unwrap(), members(schema)) {
        ("integer", _) => "number".to_owned(),
        ("array", _) => format!("Array<{}>", typescript(&schema["items"])),
        ("object", members) if members.is_empty() => {
            format!(
                "Record<string, {}>",
                typescript(&schema["additionalProperties"])
            )
        }
        ("object", members) => {
            let member = |(name, schema, is_required): (&str, &Value, bool)| {
                let key = match name.contains(['-', '$']) {
                    true => format!("{name:?}"),
                    false => name.to_owned(),
                };
                format!("{}: {}", optional(&key, is_required), typescript(schema))
            };
            let members: Vec<_> = members.into_iter().map(member).collect();
            format!("{{ {} }}", members.join("; "))
        }
        (kind, _) => kind.to_owned(),
    }
}

/// In a result, an optional member is left out where it would be null.
fn never_null_if_optional(schema: &Value) -> Value {
    let mut narrowed = schema.clone();
    for (name, _, _) in members(schema)
        .into_iter()
        .filter(|(.., is_required)| !is_required)
    {
        for list in ["type", "anyOf"] {
            if let Some(Value::Array(kinds)) = narrowed["properties"][name].get_mut(list) {
                kinds.retain(|kind| *kind != "null" && kind["type"] != "null");
            }
        }
    }
    narrowed
}

#[test]
fn the_console_has_each_methods_types() {
    let shapes = Shapes::new();
    let mut text =
        format!("// Generated from facade/src/methods.rs. To renew it, run\n// {RENEW}\n\n");
    text += "declare namespace Api {\n  interface Methods {\n";
    for (info, params, result) in &shapes.methods {
        let (params, result) = (typescript(params), typescript(result));
        writeln!(
            text,
            "    {:?}: {{ params: {params}; result: {result} }};",
            info.name
        )
        .unwrap();
    }
    text += "  }\n\n";
    for (name, schema) in &shapes.types {
        writeln!(
            text,
            "  type {name} = {};",
            typescript(&never_null_if_optional(schema))
        )
        .unwrap();
    }
    check("facade/console/web/methods.d.ts", &(text + "}\n"));
}
