//! Receipts as a spreadsheet.

use std::fs::File;
use std::io;

use fabric_schemas::display::word;
use fabric_table::csv;
use serde_json::Value;

use crate::row::{Row, document, text};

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

pub fn header(file: &mut File) -> io::Result<()> {
    let names = COLUMNS.into_iter().map(|(name, _)| name);
    csv::header(file, ["seq"].into_iter().chain(names))
}

pub fn rows(file: &mut File, rows: &[Row]) -> io::Result<()> {
    let cells = |row: &Row| {
        let texts = COLUMNS.into_iter().map(|(_, cell)| Value::from(cell(row)));
        Vec::from_iter([Value::from(row.link.seq)].into_iter().chain(texts))
    };
    csv::rows(file, &Vec::from_iter(rows.iter().map(cells)))
}
