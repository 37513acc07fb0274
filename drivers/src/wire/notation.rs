//! How a profile writes commands and replies: plain text with `{placeholders}`.

use regex::Regex;
use serde::Deserialize;

/// The placeholder for a property's own value.
pub const VALUE: &str = "value";
/// The placeholder for a text that no other command has.
pub const SERIAL: &str = "#";
const ANYTHING: &str = "*";
const MAX_CHARS: usize = 512;

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Placeholder(String),
}

fn pieces(written: &str) -> Result<Vec<Piece>, String> {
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
            pieces.push(Piece::Placeholder(name.into()));
            rest = after;
        }
    }
    pieces.push(Piece::Text(rest.into()));
    Ok(pieces)
}

/// A command, such as `VOLT {value}`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Template {
    pub written: String,
    pieces: Vec<Piece>,
}

fabric_schemas::schema_as!(Template, String);
fabric_schemas::schema_as!(Pattern, String);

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
            Piece::Text(_) => None,
            Piece::Placeholder(name) => Some(name.as_str()),
        })
    }

    /// The placeholder that is the whole of it.
    pub fn sole_placeholder(&self) -> Option<&str> {
        let first = self.placeholders().next();
        first.filter(|name| name.len() + 2 == self.written.len())
    }

    pub fn fill<E>(&self, spell: impl Fn(&str) -> Result<String, E>) -> Result<String, E> {
        let spelled = self.pieces.iter().map(|piece| match piece {
            Piece::Text(text) => Ok(text.clone()),
            Piece::Placeholder(name) => spell(name),
        });
        spelled.collect()
    }
}

/// A whole reply, such as `P={value} mW`. `{*}` stands for any text.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    pub written: String,
    regex: Regex,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let mut expression = String::new();
        for piece in pieces(written.trim())? {
            match piece {
                Piece::Text(text) => {
                    // Instruments pad their columns, so a space stands for any run of blanks.
                    for c in text.chars() {
                        if !c.is_whitespace() {
                            expression += &regex::escape(c.encode_utf8(&mut [0; 4]));
                        } else if !expression.ends_with(r"\s+") {
                            expression += r"\s+";
                        }
                    }
                }
                Piece::Placeholder(name) if name == VALUE => expression += "(.*?)",
                Piece::Placeholder(name) if name == ANYTHING => expression += ".*?",
                Piece::Placeholder(name) => {
                    let width = name
                        .strip_prefix("value:")
                        .and_then(|n| n.parse::<u8>().ok());
                    let width = width.ok_or(format!(
                        "a reply knows `{{value}}`, `{{value:WIDTH}}` and `{{*}}`, not `{{{name}}}`"
                    ))?;
                    expression += &format!("(.{{{width}}})");
                }
            }
        }
        let regex = Regex::new(&format!("(?s)^{expression}$")).map_err(|e| e.to_string())?;
        if regex.captures_len() > 2 {
            return Err("write `{value}` once, and `{*}` for the other parts".into());
        }
        Ok(Self { written, regex })
    }
}

impl Pattern {
    pub fn has_value(&self) -> bool {
        self.regex.captures_len() == 2
    }

    pub fn matches(&self, reply: &str) -> bool {
        self.regex.is_match(reply)
    }

    /// Whether an acknowledgement that fits says more than an echo, or an empty reply, would.
    pub fn is_more_than_an_echo_of(&self, command: &str) -> bool {
        !self.matches(command.trim()) && !self.matches("")
    }

    pub fn value<'a>(&self, reply: &'a str) -> Option<&'a str> {
        Some(self.regex.captures(reply)?.get(1)?.as_str().trim())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_must_fit_the_whole_reply() {
        for (pattern, reply, value) in [
            ("P= {value} mW", "P=   12.5 mW", Some("12.5")),
            ("P={value} mW", "P=12.5 mW overload", None),
            ("{*};{value};{*}", "1.5;0;1", Some("0")),
            ("*{{{value}}}", "*{7}", Some("7")),
            ("{*}{value:4}", "\u{1}\u{fffd}00f0", Some("00f0")),
            ("T.{value}", "Tx1", None),
        ] {
            let pattern = Pattern::try_from(pattern.to_owned()).unwrap();
            assert_eq!(pattern.value(reply), value, "{reply}");
        }
    }
}
