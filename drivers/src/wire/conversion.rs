//! The keys that say what an instrument's number stands for, beyond a fixed scale and offset.

use std::collections::BTreeMap;

use fabric_schemas::manifest::{tidy, tidy_as};
use fabric_schemas::{Object, schema_as};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{Field, Pattern};

/// What an instrument gives in place of a reading.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum NoValue {
    Number(f64),
    /// It fits the value's text, or the whole reply.
    Text(Pattern),
}

schema_as!(NoValue, Value);

impl TryFrom<Value> for NoValue {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        match (written.as_f64(), written.as_str()) {
            (Some(number), _) => Ok(Self::Number(number)),
            (_, Some(text)) => text.to_owned().try_into().map(Self::Text),
            _ => Err("write a number or a text".into()),
        }
    }
}

/// The number that each of the instrument's codes stands for. In a list, the codes are 0, 1, 2…
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "write a list of numbers, or a table of codes such as `{ 17 = 0.001 }`"
)]
pub enum Table {
    Counted(Vec<f64>),
    Coded(BTreeMap<String, f64>),
}

impl Table {
    /// Each code with its number. A code is a number too, unless that would change its spelling.
    pub fn entries(&self) -> Vec<(Value, f64)> {
        let code = |written: &String| match written.parse::<i64>() {
            Ok(code) if code.to_string() == *written => code.into(),
            _ => written.as_str().into(),
        };
        match self {
            Self::Counted(numbers) => (0..).map(Value::from).zip(numbers.clone()).collect(),
            Self::Coded(codes) => codes.iter().map(|(it, n)| (code(it), *n)).collect(),
        }
    }
}

/// A part of `minus`, `times` or `add`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum Term {
    Constant(f64),
    /// The instrument gives the number, or else its power of ten.
    Read {
        source: Box<Field>,
        power_of_ten: bool,
    },
}

/// A number, or where to read one: the keys of a `wire`, and `power_of_ten`.
#[derive(JsonSchema)]
#[schemars(untagged, rename = "Term")]
#[expect(dead_code, reason = "it only gives `Term` its schema")]
enum WrittenTerm {
    Constant(f64),
    Read(Object),
}

schema_as!(Term, WrittenTerm);

impl TryFrom<Value> for Term {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        let Value::Object(mut keys) = written else {
            let advice = "write a number, or where to read one, as in `{ query = \"YMULT?\" }`";
            return written.as_f64().map(Self::Constant).ok_or(advice.into());
        };
        let power_of_ten = keys.remove("power_of_ten").unwrap_or(false.into());
        Ok(Self::Read {
            power_of_ten: (power_of_ten.as_bool()).ok_or("`power_of_ten` is true or false")?,
            source: serde_json::from_value(keys.into()).map_err(|error| error.to_string())?,
        })
    }
}

impl Term {
    pub fn source(&self) -> Option<&Field> {
        match self {
            Self::Constant(_) => None,
            Self::Read { source, .. } => Some(source),
        }
    }
}

/// A field's `minus`, `times` and `add`, as the instrument has just given them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conversion {
    pub minus: f64,
    pub times: f64,
    pub add: f64,
}

impl Conversion {
    pub const NONE: Self = Self {
        minus: 0.0,
        times: 1.0,
        add: 0.0,
    };

    pub fn apply(self, raw: f64) -> f64 {
        if self == Self::NONE {
            return raw;
        }
        let product = tidy(sum(raw, -self.minus) * self.times);
        sum(product, self.add)
    }
}

/// Without the noise of binary fractions.
pub fn sum(a: f64, b: f64) -> f64 {
    tidy_as(a + b, a.abs().max(b.abs()))
}
