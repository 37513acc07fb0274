//! All that the client commands print. No text that passes through here can drive a terminal.

use std::io::{self, ErrorKind, Write as _};
use std::sync::OnceLock;

use comfy_table::{Table, presets};
use fabric_schemas::NOT_CERTIFIED;
use fabric_schemas::catalogue::UNIT;
pub use fabric_schemas::display::{count, json_text, plain, word};
use serde::Serialize;
use serde_json::Value;

/// The first error on stdout. Printing goes on quietly, so that a command still cleans up.
static STDOUT_ERROR: OnceLock<io::Error> = OnceLock::new();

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

/// Whether nobody reads stdout any more.
pub(super) fn is_closed() -> bool {
    STDOUT_ERROR.get().is_some()
}

/// Why output was lost, unless its reader merely had enough.
pub fn fault() -> Option<&'static io::Error> {
    (STDOUT_ERROR.get()).filter(|error| error.kind() != ErrorKind::BrokenPipe)
}

/// The lines of a table with no borders.
pub(super) fn columns(
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    for row in rows {
        table.add_row(Vec::from_iter(row.into_iter().map(|cell| plain(&cell))));
    }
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

/// The unit that a field's schema states, unless the field is a pure number.
pub(super) fn unit(schema: &Value) -> Option<&str> {
    let unit = schema[UNIT].as_str().or(schema["items"][UNIT].as_str());
    unit.filter(|unit| *unit != "1")
}

/// A field's value with its unit.
pub(super) fn quantity(value: &Value, schema: &Value) -> String {
    /// A longer array would fill the screen. `--json` has all of it.
    const MAX_SHOWN: usize = 16;
    let text = match value.as_array().filter(|all| all.len() > MAX_SHOWN) {
        Some(all) => format!("[{}, {}, … {} values]", all[0], all[1], all.len()),
        None => value.to_string(),
    };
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
    fn a_number_is_shown_with_its_unit() {
        let schema = json!({"properties": {"v": {UNIT: "V"}, "w": {UNIT: "1"}, "x": {UNIT: "A"}}});
        let state = json!({"v": 12.0, "w": 0.5, "x": null, "y": "1.0"});
        assert_eq!(fields(&state, &schema), r#"v 12 V, w 0.5, x null, y "1.0""#);
    }
}
