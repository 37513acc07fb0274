//! JSON that can be hashed: strict reading and canonical writing (RFC 8785).
//!
//! The canonical form holds every number as a double and every key once. Text that would
//! change on the way there is refused here, before anything acts on it.

mod canonical;

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::map::Entry;

pub use self::canonical::{canonical, canonical_value, canonical_without, is_canonical};
use crate::{Code, MhsError};

pub type Object = serde_json::Map<String, Value>;
/// A JSON document kept as text, so that passing it on costs no parsing.
pub type RawJson = Box<serde_json::value::RawValue>;

/// How deeply any document may nest.
pub const MAX_DEPTH: usize = 64;
/// How deeply a command's input may nest. It leaves room for the receipt and bundle around it.
pub const MAX_INPUT_DEPTH: usize = 32;
/// The largest integer that a double holds together with all below it.
pub const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;
/// serde_json replaces an object with such a key by the document in its value wherever it reads a
/// `Value`, so the object would not survive a link.
const RESERVED_KEYS: &str = "$serde_json::private::";

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("not valid JSON: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error("the JSON nests more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("the number {0} would be rounded in canonical JSON")]
    Unfaithful(String),
}

impl From<JsonError> for MhsError {
    fn from(error: JsonError) -> Self {
        let message = error.to_string();
        match error {
            JsonError::Syntax(_) => Self::new(Code::ParseError, message),
            JsonError::TooDeep => Self::new(Code::ParseError, message).reason("too_deep"),
            JsonError::Unfaithful(_) => Self::new(Code::InputInvalid, message)
                .reason("not_canonical_json")
                .remedy("Keep integers within ±(2^53 − 1) and numbers within 17 digits."),
        }
    }
}

/// Reads one JSON document, refusing repeated keys and numbers that a double would alter.
pub fn parse(text: &[u8]) -> Result<Value, JsonError> {
    let mut depth = 0usize;
    let mut unfaithful = None;
    for token in Tokens::of(text) {
        match token {
            Token::Open if depth == MAX_DEPTH => return Err(JsonError::TooDeep),
            Token::Open => depth += 1,
            Token::Close => depth = depth.saturating_sub(1),
            Token::Number(span) => {
                let number = String::from_utf8_lossy(&text[span]);
                if unfaithful.is_none() && !is_faithful(&number) {
                    unfaithful = Some(abridge(&number, 40));
                }
            }
        }
    }
    let UniqueKeys(value) = serde_json::from_slice(text)?;
    unfaithful.map_or(Ok(value), |number| Err(JsonError::Unfaithful(number)))
}

/// One of our own types as a JSON value.
pub fn to_value(document: &impl Serialize) -> Value {
    serde_json::to_value(document).expect("our types have text keys")
}

/// One of our own types as JSON text.
pub fn to_raw(document: &impl Serialize) -> RawJson {
    serde_json::value::to_raw_value(document).expect("our types have text keys")
}

/// Canonical text, respelled so that a strict reader accepts it.
///
/// RFC 8785 writes the double 1e18 as an integer, which readers refuse as beyond 2^53.
pub fn respell_large_numbers(canonical: &str) -> Cow<'_, str> {
    let mut respelled = String::new();
    let mut copied = 0;
    for token in Tokens::of(canonical.as_bytes()) {
        if let Token::Number(span) = token
            && is_unsafe_integer(&canonical[span.clone()])
        {
            respelled.push_str(&canonical[copied..span.end]);
            respelled.push_str(".0");
            copied = span.end;
        }
    }
    if copied == 0 {
        return canonical.into();
    }
    (respelled + &canonical[copied..]).into()
}

/// How many arrays and objects enclose the innermost value.
pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// At most `max_chars` of someone's text, for quoting in a message.
pub fn abridge(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

fn is_unsafe_integer(number: &str) -> bool {
    let digits = number.strip_prefix('-').unwrap_or(number);
    digits.bytes().all(|byte| byte.is_ascii_digit())
        && !digits.parse::<u64>().is_ok_and(|n| n <= MAX_SAFE_INTEGER)
}

fn is_faithful(number: &str) -> bool {
    if !number.contains(['.', 'e', 'E']) && !is_unsafe_integer(number) {
        return true;
    }
    // What does not parse, or overflows, is a syntax error that serde reports with its place.
    let Ok(double) = number.parse::<f64>() else {
        return true;
    };
    if !number.contains(['.', 'e', 'E']) {
        return false;
    }
    let digits = significant_digits(number);
    if double == 0.0 {
        return digits.is_empty();
    }
    // Here every double is an integer and is written out in full, so each digit must survive.
    if (MAX_SAFE_INTEGER as f64..1e21).contains(&double.abs()) {
        return digits == significant_digits(&format!("{double:e}"));
    }
    digits.len() <= 17
}

fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa
        .replace(['-', '.'], "")
        .trim_matches('0')
        .to_owned()
}

enum Token {
    Open,
    Close,
    Number(Range<usize>),
}

/// The brackets and numbers of a JSON text, whose spelling serde does not show.
struct Tokens<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Tokens<'a> {
    fn of(text: &'a [u8]) -> Self {
        Self { text, at: 0 }
    }

    fn skip_string(&mut self) {
        let mark = |rest| memchr::memchr2(b'"', b'\\', rest);
        while let Some(skipped) = self.text.get(self.at..).and_then(mark) {
            self.at += skipped + 1;
            if self.text[self.at - 1] == b'"' {
                return;
            }
            self.at += 1;
        }
        self.at = self.text.len();
    }
}

impl Iterator for Tokens<'_> {
    type Item = Token;

    fn next(&mut self) -> Option<Token> {
        loop {
            let start = self.at;
            let byte = *self.text.get(start)?;
            self.at += 1;
            match byte {
                b'"' => self.skip_string(),
                b'[' | b'{' => return Some(Token::Open),
                b']' | b'}' => return Some(Token::Close),
                b'-' | b'0'..=b'9' => {
                    let in_number = |byte: &u8| byte.is_ascii_digit() || b"+-.eE".contains(byte);
                    while self.text.get(self.at).is_some_and(in_number) {
                        self.at += 1;
                    }
                    return Some(Token::Number(start..self.at));
                }
                _ => {}
            }
        }
    }
}

/// A value in which no object names a key twice.
struct UniqueKeys(Value);

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(UniqueKeysVisitor).map(Self)
    }
}

struct UniqueKeysVisitor;

impl<'de> Visitor<'de> for UniqueKeysVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(UniqueKeys(item)) = seq.next_element()? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut members = Object::new();
        while let Some(key) = map.next_key::<String>()? {
            if key.starts_with(RESERVED_KEYS) {
                return Err(de::Error::custom(
                    "keys starting with `$serde_json::` are reserved",
                ));
            }
            match members.entry(key) {
                Entry::Vacant(place) => place.insert(map.next_value::<UniqueKeys>()?.0),
                Entry::Occupied(first) => {
                    let key = abridge(first.key(), 80);
                    return Err(de::Error::custom(format!("the key {key:?} appears twice")));
                }
            };
        }
        Ok(members.into())
    }
}

#[cfg(test)]
mod tests;
