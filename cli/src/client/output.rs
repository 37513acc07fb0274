//! All that the client commands print. No text that passes through here can drive a terminal.

use std::fmt::Write as _;
use std::io::{self, ErrorKind, Write as _};
use std::sync::OnceLock;

use comfy_table::{Table, presets};
use fabric_schemas::NOT_CERTIFIED;
use fabric_schemas::catalogue::UNIT;
use serde::Serialize;
use serde_json::Value;

/// The first error on stdout. Printing goes on quietly, so that a command still cleans up.
static STDOUT_ERROR: OnceLock<io::Error> = OnceLock::new();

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

fn print(text: &str) {
    if let Err(error) = writeln!(io::stdout(), "{text}") {
        STDOUT_ERROR.get_or_init(|| error);
    }
}

/// One line of a result, on stdout.
pub fn line(text: impl AsRef<str>) {
    print(&plain(text.as_ref()));
}

/// One line that is not part of the result, on stderr.
pub fn note(text: impl AsRef<str>) {
    // With stderr gone there is nowhere left to complain.
    let _ = writeln!(io::stderr(), "{}", plain(text.as_ref()));
}

/// A document on one line of stdout.
pub fn json(document: &impl Serialize) {
    print(&json_text(document));
}

/// JSON leaves some unsafe characters bare. They occur only in strings, where `\u` means the same.
pub(super) fn json_text(document: &impl Serialize) -> String {
    let mut text = String::new();
    for c in fabric_schemas::json::to_raw(document).get().chars() {
        match is_unsafe(c) {
            true => drop(write!(text, "\\u{:04x}", u32::from(c))),
            false => text.push(c),
        }
    }
    text
}

/// Whether nobody reads stdout any more.
pub(super) fn is_closed() -> bool {
    STDOUT_ERROR.get().is_some()
}

/// Why output was lost, unless its reader merely had enough.
pub fn fault() -> Option<&'static io::Error> {
    (STDOUT_ERROR.get()).filter(|error| error.kind() != ErrorKind::BrokenPipe)
}

/// The lines of a table with no borders.
pub(super) fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt().lines().map(str::to_owned).collect()
}

pub(super) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) {
    let rows = std::iter::once(header.map(str::to_owned)).chain(rows);
    columns(rows).into_iter().for_each(line);
}

/// Labelled facts, indented under the line before.
pub(super) fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) {
    let rows = (facts.into_iter()).map(|(label, fact)| [label.to_owned(), fact]);
    for row in columns(rows) {
        line(format!("  {row}"));
    }
}

pub(super) fn not_certified() {
    line("");
    line(format!(
        "{NOT_CERTIFIED}: these limits and stops are software, not a safety function."
    ));
}

/// A name or a word of the wire, without the quotes of JSON.
pub(super) fn word(value: &impl Serialize) -> String {
    match fabric_schemas::json::to_value(value) {
        Value::String(text) => text,
        Value::Null => String::new(),
        Value::Array(items) => items.iter().map(word).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}

/// "1 receipt", "2 receipts".
pub(super) fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// The unit that a field's schema states, unless the field is a pure number.
pub(super) fn unit(schema: &Value) -> Option<&str> {
    let unit = schema[UNIT].as_str().or(schema["items"][UNIT].as_str());
    unit.filter(|unit| *unit != "1")
}

/// A field's value with its unit.
pub(super) fn quantity(value: &Value, schema: &Value) -> String {
    let text = value.to_string();
    let text = (text.strip_suffix(".0")).unwrap_or(&text);
    match unit(schema) {
        Some(unit) if !value.is_null() => format!("{text} {unit}"),
        _ => text.to_owned(),
    }
}

/// An object's fields on one line: `voltage 1.5 V, enabled true`.
pub(super) fn fields(object: &Value, schema: &Value) -> String {
    let Some(members) = object.as_object() else {
        return word(object);
    };
    let field = |(name, value): (&String, &Value)| {
        let quantity = quantity(value, &schema["properties"][name]);
        format!("{name} {}", fabric_schemas::json::abridge(&quantity, 200))
    };
    members.iter().map(field).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HOSTILE: &str = "µ\u{1b}[2J\u{9b}1m\r\nok\u{202e}\u{7f}";

    #[test]
    fn nobodys_text_reaches_a_terminal_as_a_command() {
        assert_eq!(plain(HOSTILE), r"µ\u{1b}[2J\u{9b}1m\r\nok\u{202e}\u{7f}");
        assert_eq!(columns([[HOSTILE.to_owned()]]), [plain(HOSTILE)]);
    }

    #[test]
    fn json_is_safe_to_show_and_still_means_the_same() {
        let text = json_text(&HOSTILE);
        assert!(!text.contains(is_unsafe));
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), HOSTILE);
    }

    #[test]
    fn a_number_is_shown_with_its_unit() {
        let schema = json!({"properties": {"v": {UNIT: "V"}, "w": {UNIT: "1"}, "x": {UNIT: "A"}}});
        let state = json!({"v": 12.0, "w": 0.5, "x": null, "y": "1.0"});
        assert_eq!(fields(&state, &schema), r#"v 12 V, w 0.5, x null, y "1.0""#);
    }
}
