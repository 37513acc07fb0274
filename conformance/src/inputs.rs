//! Inputs from a binding's schema and limits: the gentlest that fit, and those just past each limit.

#[cfg(test)]
mod tests;

use fabric_schemas::catalogue::UNIT;
use fabric_schemas::{CapabilityId, Object};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::wire::{list, text};

/// An array that the suite makes up has at most this many elements.
const MAX_ITEMS: u64 = 256;
/// How far long work goes, in steps.
const SLOW_STEPS: f64 = 10.0;

/// Inputs that a person supplies, where the suite's own would not do.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fixture {
    pub device: String,
    pub capability: String,
    /// Two that differ, and are safe to send again and again.
    pub inputs: Option<Vec<Object>>,
    /// One that keeps the device at work for some seconds.
    pub slow_input: Option<Object>,
}

pub struct Inputs {
    pub gentle: Vec<Value>,
    pub slow: Option<Value>,
    /// For a write: the patch that puts back what the gentle ones change.
    pub original: Option<Value>,
    /// Each past one limit, with that limit's path. None if no input reaches it.
    pub beyond: Vec<(String, Option<Value>)>,
}

struct InputBuilder<'a> {
    schema: &'a Value,
    limits: Object,
    state: &'a Value,
}

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    /// So many steps from where the device is.
    Gentle(f64),
    Slow,
}

impl Inputs {
    pub fn of(binding: &Value, class: &Value, resource: &Value, fixture: Option<&Fixture>) -> Self {
        let is_write = binding["capability_id"] == CapabilityId::CONFIGURE;
        let sources = [
            &class["limits"],
            &binding["limits"],
            &binding["x-mhs-effective-limits"]["limits"],
        ];
        let limits = sources.into_iter().filter_map(Value::as_object).flatten();
        let limits = limits.filter(|(_, rule)| rule.is_object() && rule.get("per").is_none());
        let maker = InputBuilder {
            schema: match is_write {
                true => &resource["state_schema"],
                false => binding
                    .get("input_schema")
                    .unwrap_or(&class["input_schema"]),
            },
            limits: limits
                .map(|(path, rule)| (path.clone(), rule.clone()))
                .collect(),
            state: &resource["state"],
        };
        let make = |pace| match is_write {
            true => maker.patch(pace),
            false => maker.value(maker.schema, "", pace),
        };
        let mut gentle = match fixture.and_then(|it| it.inputs.clone()) {
            Some(given) => given.into_iter().map(Value::from).collect(),
            None => Vec::from_iter([1.0, 2.0].into_iter().filter_map(|n| make(Pace::Gentle(n)))),
        };
        gentle.dedup();
        let base = if is_write {
            Some(json!({}))
        } else {
            gentle.first().cloned()
        };
        let written = gentle
            .iter()
            .filter_map(Value::as_object)
            .flat_map(Object::keys);
        let original = written.map(|name| Some((name.clone(), maker.state.get(name)?.clone())));
        Self {
            slow: (fixture
                .and_then(|it| it.slow_input.clone())
                .map(Value::from))
            .or_else(|| make(Pace::Slow)),
            original: original
                .collect::<Option<Object>>()
                .filter(|_| is_write)
                .map(Value::from),
            beyond: maker.beyond(base.as_ref()),
            gentle,
        }
    }
}

impl InputBuilder<'_> {
    /// Sets one field, and a number if there is one. It never switches anything on.
    fn patch(&self, pace: Pace) -> Option<Value> {
        ["number", "integer", "string"]
            .into_iter()
            .find_map(|wanted| {
                let mut fields = properties(self.schema);
                let (name, field) =
                    fields.find(|(_, it)| kind(it) == wanted && it["readOnly"] != true)?;
                Some(json!({name: self.value(field, name, pace)?}))
            })
    }

    fn value(&self, schema: &Value, path: &str, pace: Pace) -> Option<Value> {
        let rule = self.rule(path);
        let choices = [&rule["allowed"], &schema["enum"]].map(list);
        if let Some(fixed) = schema
            .get("const")
            .or(choices[0].first())
            .or(choices[1].first())
        {
            return Some(fixed.clone());
        }
        Some(match kind(schema) {
            "number" | "integer" => self.number(schema, path, pace),
            "boolean" => false.into(),
            "string" if schema.get("pattern").is_none() => match pace {
                Pace::Gentle(steps) => format!("conformance {steps}").into(),
                Pace::Slow => "conformance".into(),
            },
            "array" => {
                let count = schema["minItems"].as_u64().unwrap_or(1).clamp(1, MAX_ITEMS);
                let item = |index| self.value(&schema["items"], &format!("{path}[{index}]"), pace);
                (0..count).map(item).collect::<Option<_>>()?
            }
            "object" => {
                let is_needed = |(name, field): &(&String, &Value)| {
                    list(&schema["required"]).iter().any(|it| it == *name)
                        || pace == Pace::Slow && is_rate(field)
                };
                let member = |(name, field): (&String, &Value)| {
                    let path = format!("{path}.{name}");
                    Some((
                        name.clone(),
                        self.value(field, path.trim_start_matches('.'), pace)?,
                    ))
                };
                properties(schema)
                    .filter(is_needed)
                    .map(member)
                    .collect::<Option<Object>>()?
                    .into()
            }
            _ => schema.get("default")?.clone(),
        })
    }

    /// The rule at a concrete path, with a per-element bound narrowed to its element.
    fn rule(&self, path: &str) -> Value {
        let element = path.strip_suffix(']').and_then(|it| it.rsplit_once('['));
        let (array, index) = element.unwrap_or((path, ""));
        let keys = [path.to_owned(), format!("{array}[*]"), array.to_owned()];
        let mut rule = keys
            .iter()
            .find_map(|key| self.limits.get(key))
            .cloned()
            .unwrap_or_default();
        for side in ["min", "max"] {
            if let Some(bound) = index
                .parse()
                .ok()
                .and_then(|n: usize| rule[side].get(n).cloned())
            {
                rule[side] = bound;
            }
        }
        rule
    }

    /// A step is a power of ten, near a hundredth of the range and at most 1 (CON-032).
    fn number(&self, schema: &Value, path: &str, pace: Pace) -> Value {
        let rule = self.rule(path);
        let bounds = |ours: &str, theirs: [&str; 2]| {
            [&rule[ours], &schema[theirs[0]], &schema[theirs[1]]].map(Value::as_f64)
        };
        let low = bounds("min", ["minimum", "exclusiveMinimum"])
            .into_iter()
            .flatten()
            .fold(-1e9, f64::max);
        let high = bounds("max", ["maximum", "exclusiveMaximum"])
            .into_iter()
            .flatten()
            .fold(1e9, f64::min)
            .max(low);
        let decimals = match kind(schema) {
            "integer" => 0.0,
            _ => (-((high - low) / 100.0).log10().floor()).clamp(0.0, 12.0),
        };
        let scale = 10_f64.powf(decimals);
        let here = self.state[path].as_f64().unwrap_or(0.0).clamp(low, high);
        let from_here = |steps: f64| {
            let has_room = here + SLOW_STEPS / scale <= high || high - here >= here - low;
            ((here * scale).round() + if has_room { steps } else { -steps }) / scale
        };
        let number = match pace {
            Pace::Slow if is_rate(schema) => low.max(0.0) + 1.0 / scale,
            Pace::Slow => from_here(SLOW_STEPS),
            Pace::Gentle(_) if is_rate(schema) && self.state.get(path).is_none() => {
                schema["default"].as_f64().unwrap_or((high / 10.0).round())
            }
            Pace::Gentle(steps) => from_here(steps),
        };
        plain(number.clamp(low, high))
    }

    /// SAFE-014: each side of each limit, at the first and last element or at every bounded one.
    fn beyond(&self, base: Option<&Value>) -> Vec<(String, Option<Value>)> {
        let mut probes = Vec::new();
        for (path, rule) in &self.limits {
            let name = path.split(['.', '[']).next().unwrap_or_default();
            let field = &self.schema["properties"][name];
            if field["readOnly"] == true
                || field.is_null() && self.schema["additionalProperties"] == false
            {
                continue;
            }
            let input = base.cloned().and_then(|mut input| {
                if input.get(name).is_none() {
                    input[name] = self.value(field, name, Pace::Gentle(1.0))?;
                }
                Some(input)
            });
            let places = input.iter().flat_map(|input| places(input, path, rule));
            let before = probes.len();
            for (pointer, concrete) in places {
                for value in outside(&self.rule(&concrete)) {
                    let mut probe = input.clone().unwrap_or_default();
                    if let Some(place) = probe.pointer_mut(&pointer) {
                        *place = value;
                        probes.push((concrete.clone(), Some(probe)));
                    }
                }
            }
            if probes.len() == before && !outside(rule).is_empty() {
                probes.push((path.clone(), None));
            }
        }
        probes
    }
}

/// The scalars that a limit's path reaches in `input`: each as a JSON pointer, and as a path.
fn places(input: &Value, path: &str, rule: &Value) -> Vec<(String, String)> {
    let is_per_element = rule["min"].is_array() || rule["max"].is_array();
    let mut found = vec![(String::new(), String::new())];
    let mut steps = Vec::from_iter(path.split(['.', '[']));
    steps.push("");
    for step in steps {
        let descend = |(pointer, path): (String, String)| {
            let count = input
                .pointer(&pointer)
                .and_then(Value::as_array)
                .map(Vec::len);
            let at = |index: usize| (format!("{pointer}/{index}"), format!("{path}[{index}]"));
            match (step.strip_suffix(']'), count) {
                (Some("*"), Some(count)) | (None, Some(count)) => (0..count)
                    .filter(|n| is_per_element || *n == 0 || n + 1 == count)
                    .map(at)
                    .collect(),
                (Some(index), _) => index.parse().map(at).into_iter().collect(),
                (None, None) if step.is_empty() => vec![(pointer, path)],
                (None, None) => {
                    let path = format!("{path}.{step}").trim_start_matches('.').to_owned();
                    vec![(format!("{pointer}/{step}"), path)]
                }
            }
        };
        found = found.into_iter().flat_map(descend).collect();
    }
    found
}

fn outside(rule: &Value) -> Vec<Value> {
    let allowed = list(&rule["allowed"]);
    let mut members = Vec::from_iter(allowed.iter().filter_map(Value::as_f64));
    members.sort_by(f64::total_cmp);
    let past = |bound: Option<f64>, side: f64| {
        bound.map(|it| it + side * (it.abs() / 1000.0).ceil().max(1.0))
    };
    // Between whole members, only a whole number is sure to fit the field's type.
    let between = members
        .windows(2)
        .map(|pair| match pair.iter().all(|it| it.fract() == 0.0) {
            true => Some(pair[0] + 1.0).filter(|next| *next < pair[1]),
            false => Some(f64::midpoint(pair[0], pair[1])),
        });
    let low = past(rule["min"].as_f64().or(members.first().copied()), -1.0);
    let high = past(rule["max"].as_f64().or(members.last().copied()), 1.0);
    let mut values = Vec::from_iter([low, high].into_iter().chain(between).flatten().map(plain));
    match allowed {
        [Value::Bool(only)] => values.push((!only).into()),
        [Value::String(_), ..] => values.push("no member of the set".into()),
        _ => {}
    }
    values
}

/// A whole number is written as one, for endpoints that tell the two apart.
fn plain(number: f64) -> Value {
    match number.fract() == 0.0 && number.abs() < 1e15 {
        true => (number as i64).into(),
        false => number.into(),
    }
}

pub fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

fn kind(schema: &Value) -> &str {
    let mut named = list(&schema["type"]).iter().filter(|name| *name != "null");
    text(named.next().unwrap_or(&schema["type"]))
}

fn is_rate(schema: &Value) -> bool {
    ["/s", "/min", "/h"]
        .iter()
        .any(|per| text(&schema[UNIT]).ends_with(per))
}
