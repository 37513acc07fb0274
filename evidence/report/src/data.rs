//! A run's table as one HTML file: its plots, and its first rows.

use std::io::{self, Write};

use fabric_schemas::data::{Column, ColumnRole};
use fabric_schemas::display::{count, word};
use fabric_schemas::json::abridge;
use maud::{PreEscaped, html};
use serde_json::Value;

use crate::Plot;
use crate::html::opening;
use crate::row::text;

const MAX_ROWS: usize = 1000;
const MAX_CELL_CHARS: usize = 200;

pub struct DataReport {
    columns: Vec<Column>,
    rows: Vec<Vec<String>>,
    total_rows: u64,
    plot: Plot,
}

impl DataReport {
    pub fn new(columns: &[Column], total_rows: u64) -> Self {
        Self {
            columns: columns.to_vec(),
            rows: Vec::new(),
            total_rows,
            plot: Plot::new(columns, total_rows),
        }
    }

    pub fn add(&mut self, rows: &[Vec<Value>]) {
        self.plot.add(rows);
        let cell = |value: &Value| text(&abridge(&word(value), MAX_CELL_CHARS));
        let rows = rows.iter().take(MAX_ROWS - self.rows.len());
        self.rows
            .extend(rows.map(|row| row.iter().map(cell).collect()));
    }

    /// `remarks` say what may be missing, and `signing` who has signed the run, in sentences.
    pub fn write(
        self,
        mut file: impl Write,
        run: &str,
        remarks: &[String],
        signing: &[String],
    ) -> io::Result<()> {
        let is_ids = |column: &Column| column.role == ColumnRole::Receipts;
        let page = html! {
            (opening(&format!("Data of {}", text(run))))
            @if !remarks.is_empty() {
                h2 { "What may be missing" }
                ul { @for remark in remarks { li { (text(remark)) "." } } }
            }
            h2 { "Signatures" }
            ul { @for it in signing { li { (text(it)) "." } } }
            (self.plot.render())
            h2 { "Points" }
            p.aside {
                "The run has " (count(self.total_rows, "row")) ". "
                @if self.total_rows > self.rows.len() as u64 { "These are the first " (self.rows.len()) ". " }
                "Times are UTC. This file is not signed: the evidence is the receipts that each row names."
            }
            table.data {
                thead { tr { @for column in &self.columns { th { (text(&column.name)) } } } }
                tbody {
                    @for row in &self.rows {
                        tr { @for (column, cell) in self.columns.iter().zip(row) { td.ids[is_ids(column)] { (cell) } } }
                    }
                }
            }
            (PreEscaped("</body></html>\n"))
        };
        file.write_all(page.0.as_bytes())
    }
}
