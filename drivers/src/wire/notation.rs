//! How a profile writes commands and replies: plain text with `{placeholders}`.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The placeholder for a property's own value.
pub const VALUE: &str = "value";
/// The placeholder for a text that no other command has.
pub const SERIAL: &str = "#";
const MAX_CHARS: usize = 512;

#[derive(Clone, Debug)]
pub enum Piece {
    Text(String),
    /// What `{hex 02 0A}` stands for: one character for each byte.
    Bytes(String),
    Placeholder(String),
}

pub(super) fn pieces(written: &str) -> Result<Vec<Piece>, String> {
    if written.trim().is_empty() || written.chars().count() > MAX_CHARS {
        return Err(format!("write between 1 and {MAX_CHARS} characters"));
    }
    let (mut pieces, mut rest) = (Vec::new(), written);
    while let Some(at) = rest.find(['{', '}']) {
        let (text, braced) = rest.split_at(at);
        pieces.push(Piece::Text(text.into()));
        if braced.starts_with("{{") || braced.starts_with("}}") {
            pieces.push(Piece::Text(braced[..1].into()));
            rest = &braced[2..];
        } else {
            let (name, after) = (braced.strip_prefix('{'))
                .and_then(|open| open.split_once('}'))
                .ok_or("a brace has no partner; write `{{` or `}}` for the character itself")?;
            pieces.push(match name.strip_prefix("hex ") {
                Some(digits) => Piece::Bytes(
                    bytes(digits)
                        .ok_or("write two hexadecimal digits for each byte, as in `{hex 02 0A}`")?,
                ),
                None => Piece::Placeholder(name.into()),
            });
            rest = after;
        }
    }
    pieces.push(Piece::Text(rest.into()));
    Ok(pieces)
}

fn bytes(digits: &str) -> Option<String> {
    let bytes = hex::decode(digits.replace(' ', "")).ok()?;
    (!bytes.is_empty()).then(|| latin1(&bytes))
}

/// One character for each byte.
pub fn latin1(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

/// One byte for each character, if none needs more.
pub fn from_latin1(text: &str) -> Option<Vec<u8>> {
    text.chars().map(|c| u8::try_from(c).ok()).collect()
}

/// A query as it is sent. It has no placeholders, so any brace but those of `{hex …}` is itself.
pub fn with_bytes(query: &str) -> String {
    let mut parts = query.split("{hex ");
    let mut sent = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let closed = part.split_once('}');
        match closed.and_then(|(digits, rest)| Some(bytes(digits)? + rest)) {
            Some(expanded) => sent += &expanded,
            None => sent.extend(["{hex ", part]),
        }
    }
    sent
}

/// Reads a key that holds one thing, or a list of them.
pub fn one_or_more<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned,
{
    let listed = match Value::deserialize(deserializer)? {
        list @ Value::Array(_) => list,
        one => Value::Array(vec![one]),
    };
    Vec::deserialize(listed).map_err(de::Error::custom)
}

pub fn one_or_more_schema<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    let one = generator.subschema_for::<T>();
    json_schema!({"anyOf": [one, {"type": "array", "items": one}]})
}

/// A command, such as `VOLT {value}`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Template {
    pub written: String,
    pieces: Vec<Piece>,
}

fabric_schemas::schema_as!(Template, String);

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let pieces = pieces(&written)?;
        Ok(Self { written, pieces })
    }
}

impl Template {
    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Text(_) | Piece::Bytes(_) => None,
            Piece::Placeholder(name) => Some(name.as_str()),
        })
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// What stands before this placeholder, and what after it.
    pub fn around(&self, placeholder: &str) -> Option<(Self, Self)> {
        let is_it =
            |piece: &Piece| matches!(piece, Piece::Placeholder(name) if name == placeholder);
        let at = self.pieces.iter().position(is_it)?;
        let part = |pieces: &[Piece]| Self {
            written: String::new(),
            pieces: pieces.into(),
        };
        Some((part(&self.pieces[..at]), part(&self.pieces[at + 1..])))
    }

    /// The placeholder that is the whole of it.
    pub fn sole_placeholder(&self) -> Option<&str> {
        let first = self.placeholders().next();
        first.filter(|name| name.len() + 2 == self.written.len())
    }

    pub fn fill<E>(&self, spell: impl Fn(&str) -> Result<String, E>) -> Result<String, E> {
        let spelled = self.pieces.iter().map(|piece| match piece {
            Piece::Text(text) | Piece::Bytes(text) => Ok(text.clone()),
            Piece::Placeholder(name) => spell(name),
        });
        spelled.collect()
    }
}
