//! Text for a person to read, in a terminal or a report. Nothing in it is invisible, and
//! nothing can drive a terminal.

use std::fmt::Write as _;

use serde::Serialize;
use serde_json::Value;

use crate::json;

/// Control characters, and the marks that reorder or break displayed text.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, with what a terminal would obey spelt out.
pub fn plain(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        match is_unsafe(c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

/// JSON leaves some unsafe characters bare. They occur only in strings, where `\u` means the same.
pub fn json_text(document: &impl Serialize) -> String {
    let mut text = String::new();
    for c in json::to_raw(document).get().chars() {
        match is_unsafe(c) {
            true => drop(write!(text, "\\u{:04x}", u32::from(c))),
            false => text.push(c),
        }
    }
    text
}

/// A name or a word of the wire, without the quotes of JSON.
pub fn word(value: &impl Serialize) -> String {
    match json::to_value(value) {
        Value::String(text) => text,
        Value::Null => String::new(),
        Value::Array(items) => items.iter().map(word).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

/// "1 receipt", "2 receipts".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "µ\u{1b}[2J\u{9b}1m\r\nok\u{202e}\u{7f}";

    #[test]
    fn json_is_safe_to_show_and_still_means_the_same() {
        let text = json_text(&HOSTILE);
        assert!(!text.contains(is_unsafe));
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), HOSTILE);
    }
}
