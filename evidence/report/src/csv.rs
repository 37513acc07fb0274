//! Receipts as RFC 4180 CSV, in which no cell is a formula.

use std::fs::File;
use std::io::{self, Write};

use csv::{QuoteStyle, Terminator, Writer, WriterBuilder};
use fabric_schemas::display::word;

use crate::row::{Row, document, text};

/// Without it, Excel takes UTF-8 for the system's code page.
const BYTE_ORDER_MARK: &str = "\u{feff}";
/// Spreadsheets for East Asian languages obey the full-width forms too.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

type Column = (&'static str, fn(&Row) -> String);

/// After `seq`. Labels, input and output are JSON, which no spreadsheet takes for a number or date.
const COLUMNS: [Column; 19] = [
    ("accepted_at", |it| word(&it.receipt.accepted_at)),
    ("ended_at", |it| word(&it.receipt.ended_at)),
    ("device_id", |it| text(it.receipt.device_id.as_str())),
    ("mode", |it| word(&it.receipt.mode)),
    ("capability_id", |it| word(&it.receipt.capability_id)),
    ("status", |it| word(&it.receipt.status)),
    ("principal", Row::principal),
    ("labels", |it| document(&it.receipt.vendor.fabric.labels)),
    ("input", Row::input),
    ("output", Row::output),
    ("error_code", Row::error_code),
    ("error_message", Row::error_message),
    ("verification", |it| {
        word(&it.receipt.vendor.fabric.verification)
    }),
    ("approved_by", Row::approvers),
    ("clock_unsynchronised", |it| {
        word(&it.receipt.vendor.fabric.clock_unsynchronised)
    }),
    ("settles", Row::settles),
    ("command_id", |it| word(&it.receipt.command_id)),
    ("receipt_id", |it| word(&it.receipt.receipt_id)),
    ("digest", |it| word(&it.link.digest)),
];

fn writer(file: &mut File) -> Writer<&mut File> {
    WriterBuilder::new()
        .quote_style(QuoteStyle::NonNumeric)
        .terminator(Terminator::CRLF)
        .from_writer(file)
}

pub fn header(file: &mut File) -> io::Result<()> {
    file.write_all(BYTE_ORDER_MARK.as_bytes())?;
    let mut writer = writer(file);
    writer.write_field("seq")?;
    writer.write_record(COLUMNS.map(|(name, _)| name))?;
    writer.flush()
}

pub fn rows(file: &mut File, rows: &[Row]) -> io::Result<()> {
    let mut writer = writer(file);
    for row in rows {
        writer.write_field(row.link.seq.to_string())?;
        writer.write_record(COLUMNS.map(|(_, cell)| escape_formulas(&cell(row))))?;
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
