//! Between an instrument's numbers and those in a profile's units.

#[cfg(test)]
mod tests;

use std::borrow::Cow;

use serde_json::Value;

use super::decimal::{Decimal, divide, subtract};
use super::extraction::is_whole;
use super::{Encoded, Field, Reply};
use crate::profile::Kind;

/// A text without its quotes, and anything else as JSON.
pub fn plain(value: &Value) -> Cow<'_, str> {
    value
        .as_str()
        .map_or_else(|| value.to_string().into(), Cow::from)
}

impl Field {
    /// The value in a reply; null if the instrument says that it has none.
    /// An error says what was expected.
    pub fn interpret(&self, kind: Kind, reply: &str) -> Result<Value, String> {
        let value = self.extract(kind, &Reply::from(reply.to_owned()))?;
        let Some(native) = value.as_f64() else {
            return Ok(value);
        };
        let native = self
            .offset
            .map_or(native, |offset| subtract(native, offset));
        let number = self.scale.map_or(native, |scale| divide(native, scale));
        match kind {
            Kind::Integer if is_whole(number) => Ok((number as i64).into()),
            Kind::Integer => Err("a whole number".into()),
            _ => Ok(number.into()),
        }
    }

    /// What stands for `value` in a command. An error says why there is nothing.
    pub fn spell(&self, value: &Value) -> Result<Encoded, String> {
        let Some(number) = value.as_f64() else {
            return self.write_word(value);
        };
        let mut native = Decimal::of(number).times(Decimal::of(self.scale.unwrap_or(1.0)));
        if let Some(offset) = self.offset {
            let sum = native.plus(Decimal::of(offset));
            native = sum.ok_or(format!("{number:e} has too many digits; round it first"))?;
        }
        self.write_number(native)
            .map_err(|why| format!("{value} {why}"))
    }
}
