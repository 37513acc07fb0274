//! A test of something that the instrument says: that a reading is valid, or that an action has
//! failed.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::pattern::is_same_number;
use super::{Field, Reply, plain};
use crate::wire::Kind;

/// It holds if its source passes each test that it has. With no test, it holds if the reply fits
/// the source's pattern.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    #[serde(flatten)]
    pub source: Field,
    pub equals: Option<Value>,
    #[serde(default)]
    pub one_of: Vec<Value>,
    /// None of these bits is set.
    pub bits_clear: Option<u32>,
    /// All of these bits are set.
    pub bits_set: Option<u32>,
    /// What is wrong when a reading is not valid, or when an action has failed, in words.
    pub means: Option<String>,
}

impl Condition {
    pub fn allowed(&self) -> impl Iterator<Item = &Value> {
        self.equals.iter().chain(&self.one_of)
    }

    pub fn has_test(&self) -> bool {
        self.allowed().next().is_some() || self.bits_clear.or(self.bits_set).is_some()
    }

    /// False if the instrument says that the source has no value. An error says what was expected.
    pub fn holds(&self, reply: &Reply) -> Result<bool, String> {
        if !self.has_test() {
            return Ok(self.source.value_text(reply).is_some());
        }
        let mut is_allowed = self.allowed().next().is_none();
        for wanted in self.allowed() {
            is_allowed |= self.shows(wanted, reply)?;
        }
        if self.bits_clear.or(self.bits_set).is_none() {
            return Ok(is_allowed);
        }
        let (clear, set) = (self.bits_clear.unwrap_or(0), self.bits_set.unwrap_or(0));
        let status = self.source.value_in(Kind::Integer, reply)?.as_i64();
        let has_bits = |bits: i64| bits & i64::from(clear) == 0 && !bits & i64::from(set) == 0;
        Ok(is_allowed && status.is_some_and(has_bits))
    }

    fn shows(&self, wanted: &Value, reply: &Reply) -> Result<bool, String> {
        let kind = match wanted {
            Value::Bool(_) => Kind::Boolean,
            Value::Number(_) => Kind::Number,
            _ => Kind::String,
        };
        let shown = self.source.value_in(kind, reply)?;
        Ok(shown == *wanted || is_same_number(&plain(wanted), &plain(&shown)))
    }
}
