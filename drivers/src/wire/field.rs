//! The `wire` keys of a value, of a list of commands and of an identity.

use std::collections::BTreeMap;

use fabric_schemas::manifest::widen;
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{Condition, Message, NoValue, Pattern, Table, Term};
use super::{one_or_more, one_or_more_schema, plain};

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
    /// The instrument's word, or number, for each value. Of a list, all are read and the first is
    /// sent.
    #[schemars(extend("additionalProperties" = {"type": ["string", "number", "boolean", "array"]}))]
    pub words: BTreeMap<String, Value>,
    pub decimals: Option<u8>,
    /// How many of the instrument's units make one of the declared unit.
    pub scale: Option<f64>,
    /// What the instrument shows for zero of the declared unit.
    pub offset: Option<f64>,
    /// Characters that a caller's text may hold besides the harmless ones.
    pub also_allow: String,
    /// The words that are sent, where they differ from those that are read.
    #[schemars(extend("additionalProperties" = {"type": ["string", "number", "boolean"]}))]
    pub set_words: BTreeMap<String, Value>,
    /// For each unit that a reply may name, how many of the declared unit it is.
    pub units: BTreeMap<String, f64>,
    /// The value is a list of numbers with this between them. A blank stands for any blanks.
    pub list: Option<String>,
    /// Only these bits of the number are read.
    pub bits: Option<u32>,
    /// The most significant digits that the instrument takes.
    pub digits: Option<u8>,
    /// A number is sent with exactly this many characters.
    pub width: Option<u8>,
    /// What fills that width: `0`, if absent, or a blank.
    pub pad: Option<char>,
    /// A positive number is sent with its sign.
    pub plus: bool,
    /// A number is sent with a power of ten, as in `1.5E-03`.
    pub exponent: bool,
    pub decimal_comma: bool,
    /// A number, or each of its bytes, is written in hexadecimal digits.
    pub hex: bool,
    /// A number is given as the bytes of this type.
    #[serde(deserialize_with = "binary_format")]
    pub binary: Option<Format>,
    pub byte_order: Option<ByteOrder>,
    /// Commands that go ahead of its query and of its `set`. They must actuate nothing.
    pub before: Vec<Message>,
    /// The wait for its replies, if they are slower than the instrument's others.
    pub timeout_ms: Option<u32>,
    /// The reply is binary data of this media type.
    pub block: Option<String>,
    /// What the instrument gives when it has no reading: numbers, before any scale, and patterns.
    pub no_value: Vec<NoValue>,
    /// A reading is good only if all of these hold.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(schema_with = "one_or_more_schema::<Condition>")]
    pub valid: Vec<Condition>,
    /// A value that the instrument gives as uncertain, such as a PV's in alarm, counts as good.
    pub accept_uncertain: bool,
    /// The instrument's number, less `minus`, times `times`, plus `add`, is the value.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(schema_with = "one_or_more_schema::<Term>")]
    pub minus: Vec<Term>,
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(schema_with = "one_or_more_schema::<Term>")]
    pub times: Vec<Term>,
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(schema_with = "one_or_more_schema::<Term>")]
    pub add: Vec<Term>,
    pub table: Option<Table>,
    /// Only multiples of this are sent. It is in the declared unit.
    pub step: Option<f64>,
    /// A value between two steps is rounded, and not refused.
    pub round: bool,
    /// An array is this column, from 1, of a reply that has rows of `columns` numbers.
    pub column: Option<u8>,
    pub columns: Option<u8>,
    /// The type in which its command carries it, if that has types.
    #[serde(skip)]
    pub sent_as: Option<Format>,
    /// Its value is an array, though no key may say so.
    #[serde(skip)]
    pub holds_array: bool,
    #[serde(skip)]
    pub is_identity: bool,
    /// Its query names a command that is being followed, and asks how far that is.
    #[serde(skip)]
    pub is_progress: bool,
}

impl Field {
    /// Fields whose requests are equal are read from one reply.
    pub fn request(&self) -> (String, Option<Format>, Vec<String>) {
        let before = self.before.iter().map(|step| step.to.written.clone());
        // Other formats say how many registers are asked for. This one only says how to read text.
        let format = self.format.filter(|format| *format != Format::Hex16);
        let query = self.query.clone().unwrap_or_default();
        (query, format, before.collect())
    }

    /// Whether its reply may be of many megabytes, so that a timeout is for each piece of it.
    pub fn is_large(&self) -> bool {
        self.holds_array || self.list.is_some() || self.is_binary()
    }

    /// Whether its keys say that its value is a list or a block of numbers.
    pub fn is_array(&self) -> bool {
        self.list.is_some() || self.reply.as_ref().is_some_and(Pattern::is_of_a_block)
    }

    /// Whether its reply holds blocks of binary data.
    pub fn is_binary(&self) -> bool {
        self.block.is_some() || self.reply.as_ref().is_some_and(Pattern::has_blocks)
    }
}

/// What an action or the stop sends.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Commands {
    pub send: Vec<Message>,
    /// The reply to each.
    pub ack: Option<Pattern>,
    /// The wait for that reply, if it is slower than the instrument's others.
    pub timeout_ms: Option<u32>,
}

impl Commands {
    /// The indices of those that have this placeholder.
    pub fn carriers(&self, placeholder: &str) -> Vec<usize> {
        let carries = |at: &usize| self.send[*at].placeholders().any(|it| it == placeholder);
        (0..self.send.len()).filter(carries).collect()
    }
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
    Int8,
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

/// Takes only a format that is a number's bytes, and offers only those.
fn binary_format<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Format>, D::Error> {
    const NAMES: &[&str] = &[
        "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float32", "float64",
    ];
    let name = String::deserialize(from)?;
    match serde_json::from_value::<Format>(name.as_str().into()) {
        Ok(format) if format.size().is_some() => Ok(Some(format)),
        _ => Err(D::Error::unknown_variant(&name, NAMES)),
    }
}

/// Which end of a number's bytes comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ByteOrder {
    #[default]
    Big,
    Little,
}

impl ByteOrder {
    /// The lowest `size` bytes of `bits`. `size` is at most 8.
    pub fn bytes(self, bits: u64, size: usize) -> Vec<u8> {
        match self {
            Self::Big => bits.to_be_bytes()[8 - size..].to_vec(),
            Self::Little => bits.to_le_bytes()[..size].to_vec(),
        }
    }

    fn bits(self, bytes: &[u8]) -> u64 {
        let append = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        match self {
            Self::Big => bytes.iter().fold(0, append),
            Self::Little => bytes.iter().rev().fold(0, append),
        }
    }
}

impl Format {
    /// How many bytes a number of this type has.
    pub fn size(self) -> Option<usize> {
        match self {
            Self::Int8 | Self::Uint8 => Some(1),
            Self::Int16 | Self::Uint16 => Some(2),
            Self::Int32 | Self::Uint32 | Self::Float32 => Some(4),
            Self::Int64 | Self::Float64 => Some(8),
            Self::Boolean | Self::String | Self::Hex16 => None,
        }
    }

    /// None unless these are as many bytes as the type has.
    pub fn read_bytes(self, bytes: &[u8], order: ByteOrder) -> Option<f64> {
        let bits = (self.size() == Some(bytes.len())).then(|| order.bits(bytes))?;
        Some(match self {
            Self::Int8 => (bits as i8).into(),
            Self::Int16 => (bits as i16).into(),
            Self::Int32 => (bits as i32).into(),
            Self::Int64 => bits as i64 as f64,
            Self::Float32 => widen(f32::from_bits(bits as u32)),
            Self::Float64 => f64::from_bits(bits),
            _ => bits as f64,
        })
    }

    pub fn to_bytes(self, number: f64, order: ByteOrder) -> Result<Vec<u8>, String> {
        let number = self.hold(&number.into())?;
        let bits = match self {
            Self::Float32 => (number as f32).to_bits().into(),
            Self::Float64 => number.to_bits(),
            _ => number as i64 as u64,
        };
        Ok(order.bytes(bits, self.size().ok_or("has no bytes")?))
    }

    /// The number that `value` is, if this format holds it without rounding.
    pub fn hold(self, value: &Value) -> Result<f64, String> {
        let number = value.as_bool().map(f64::from).or(value.as_f64());
        let number = number.ok_or_else(|| format!("{value} is not a number"))?;
        let (least, most) = match self {
            Self::Boolean => (0.0, 1.0),
            Self::Int8 => (i8::MIN.into(), i8::MAX.into()),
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
