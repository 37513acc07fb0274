//! The `wire` keys of a value, of a list of commands and of an identity.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{Message, Pattern, plain};

/// How one value is asked for, set and spelled.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Field {
    pub query: Option<String>,
    /// Where the value is in a reply that is JSON.
    pub pointer: Option<String>,
    /// The whole reply is the value, if absent.
    pub reply: Option<Pattern>,
    pub set: Option<Message>,
    pub ack: Option<Pattern>,
    #[serde(rename = "as")]
    pub format: Option<Format>,
    /// The instrument's word, or number, for each value.
    #[schemars(extend("additionalProperties" = {"type": ["string", "number", "boolean"]}))]
    pub words: BTreeMap<String, Value>,
    pub decimals: Option<u8>,
    /// How many of the instrument's units make one of the declared unit.
    pub scale: Option<f64>,
    /// What the instrument shows for zero of the declared unit.
    pub offset: Option<f64>,
    /// Characters that a caller's text may hold besides the harmless ones.
    pub also_allow: String,
    /// The reply is binary data of this media type.
    pub block: Option<String>,
    #[serde(skip)]
    pub is_identity: bool,
}

/// What an action or the stop sends.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Commands {
    pub send: Vec<Message>,
    /// The reply to each.
    pub ack: Option<Pattern>,
}

/// A query whose answer tells the instrument from others.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    pub query: String,
    pub pointer: Option<String>,
    #[serde(rename = "as")]
    pub format: Option<Format>,
    pub contains: Option<String>,
    pub equals: Option<Value>,
}

impl Identity {
    pub fn field(&self) -> Field {
        Field {
            query: Some(self.query.clone()),
            pointer: self.pointer.clone(),
            format: self.format,
            is_identity: true,
            ..Field::default()
        }
    }

    pub fn accepts(&self, answer: &str) -> bool {
        (self.contains.iter()).all(|part| answer.contains(part))
            && self.equals.iter().all(|whole| plain(whole) == answer)
    }
}

/// A value's type in the instrument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Boolean,
    Uint8,
    Int16,
    Uint16,
    Int32,
    Uint32,
    Int64,
    Float32,
    Float64,
    String,
    /// Four hexadecimal digits of a signed number.
    Hex16,
}

impl Format {
    /// The number that `value` is, if this format holds it without rounding.
    pub fn hold(self, value: &Value) -> Result<f64, String> {
        let number = value.as_bool().map(f64::from).or(value.as_f64());
        let number = number.ok_or_else(|| format!("{value} is not a number"))?;
        let (least, most) = match self {
            Self::Boolean => (0.0, 1.0),
            Self::Uint8 => (0.0, u8::MAX.into()),
            Self::Int16 | Self::Hex16 => (i16::MIN.into(), i16::MAX.into()),
            Self::Uint16 => (0.0, u16::MAX.into()),
            Self::Int32 => (i32::MIN.into(), i32::MAX.into()),
            Self::Uint32 => (0.0, u32::MAX.into()),
            Self::Int64 => (-9e15, 9e15),
            Self::Float32 if widen(number as f32) != number => {
                return Err(format!(
                    "{number} has more digits than the instrument's float32; round it first"
                ));
            }
            Self::Float32 | Self::Float64 | Self::String => return Ok(number),
        };
        if number.fract() != 0.0 || !(least..=most).contains(&number) {
            return Err(format!(
                "the instrument would be sent {number}, and takes whole numbers from {least} to {most}"
            ));
        }
        Ok(number)
    }
}

/// The double that is written with the same digits, so that 0.1 stays 0.1.
fn widen(single: f32) -> f64 {
    single.to_string().parse().unwrap_or(f64::NAN)
}
