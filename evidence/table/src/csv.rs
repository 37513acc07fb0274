//! RFC 4180 CSV in which no cell is a formula.

use std::io::{self, Write};

use csv::{QuoteStyle, Terminator, Writer, WriterBuilder};
use fabric_schemas::display::plain;
use serde_json::Value;

/// Without it, Excel takes UTF-8 for the system's code page.
const BYTE_ORDER_MARK: &str = "\u{feff}";
/// Spreadsheets for East Asian languages obey the full-width forms too.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

fn writer<W: Write>(file: W) -> Writer<W> {
    WriterBuilder::new()
        .quote_style(QuoteStyle::NonNumeric)
        .terminator(Terminator::CRLF)
        .from_writer(file)
}

/// Begins a file with the names of its columns.
pub fn header<'a>(mut file: impl Write, names: impl Iterator<Item = &'a str>) -> io::Result<()> {
    file.write_all(BYTE_ORDER_MARK.as_bytes())?;
    rows(file, &[names.map(Value::from).collect()])
}

/// Numbers keep every digit. An array is JSON.
pub fn rows(file: impl Write, rows: &[Vec<Value>]) -> io::Result<()> {
    let text = |cell: &Value| match cell {
        Value::Null => String::new(),
        Value::String(text) => escape_formulas(&plain(text)),
        other => other.to_string(),
    };
    let mut writer = writer(file);
    for row in rows {
        writer.write_record(row.iter().map(text))?;
    }
    writer.flush()
}

/// Puts `'` before what a spreadsheet would compute or round. Where `;` separates cells, as in
/// much of Europe, a spreadsheet starts a new cell at one, whatever the quotes say.
fn escape_formulas(cell: &str) -> String {
    if cell.trim().parse::<f64>().is_ok() {
        return format!("'{cell}");
    }
    let guard = |piece: &str| {
        let start = piece.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        let mark = start.starts_with(FORMULA_STARTS).then_some("'");
        format!("{}{piece}", mark.unwrap_or_default())
    };
    cell.split(';').map(guard).collect::<Vec<_>>().join(";")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_spreadsheet_would_compute_is_marked() {
        for risky in ["=1+1", " @SUM(A1)", "-2+3", "＋1", "\"=1", "007", "1E5"] {
            assert_eq!(escape_formulas(risky), format!("'{risky}"));
        }
        assert_eq!(escape_formulas("a;=b; c"), "a;'=b; c");
        for harmless in ["", "a=b", r#"{"v":-1}"#, "2026-01-31T09:30:00.000Z"] {
            assert_eq!(escape_formulas(harmless), harmless);
        }
    }
}
