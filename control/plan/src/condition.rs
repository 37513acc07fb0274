//! What a reading must show, for an `until` or a guard.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

/// A number, or "${...}" with an expression that gives one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number, or \"${...}\"")]
pub enum Quantity {
    Number(Number),
    Expression(String),
}

impl Quantity {
    pub(super) fn template(&self) -> Value {
        match self {
            Self::Number(number) => number.clone().into(),
            Self::Expression(text) => text.as_str().into(),
        }
    }

    /// None if it has yet to be computed.
    pub(super) fn plain(&self) -> Option<f64> {
        self.template().as_f64()
    }
}

/// A reading that equals a value, or lies within `min` and `max`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Condition<N = f64> {
    pub field: String,
    pub equals: Option<Value>,
    pub min: Option<N>,
    pub max: Option<N>,
    pub timeout_ms: u64,
    pub every_ms: Option<u64>,
    /// Every reading must show it for this long.
    pub for_ms: Option<u64>,
}

impl Condition {
    pub fn holds(&self, value: &Value) -> bool {
        let number = value.as_f64();
        let is_same = |wanted: &Value| match wanted.as_f64() {
            Some(wanted) => number == Some(wanted),
            None => wanted == value,
        };
        self.equals.as_ref().is_none_or(is_same)
            && self.min.is_none_or(|min| number.is_some_and(|n| n >= min))
            && self.max.is_none_or(|max| number.is_some_and(|n| n <= max))
    }
}

impl Condition<Quantity> {
    pub(super) fn templates(&self) -> Vec<Value> {
        let bounds = self.min.iter().chain(&self.max).map(Quantity::template);
        bounds.chain(self.equals.clone()).collect()
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bounds = [
            self.equals.as_ref().map(|wanted| format!("is {wanted}")),
            self.min.map(|min| format!("is at least {min}")),
            self.max.map(|max| format!("is at most {max}")),
        ];
        let bounds: Vec<_> = bounds.into_iter().flatten().collect();
        write!(f, "{} {}", self.field, bounds.join(" and "))
    }
}
