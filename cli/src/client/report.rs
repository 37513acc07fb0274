//! Receipts saved for a person: a spreadsheet or a report, written a page at a time.

use std::path::Path;

pub use fabric_report::{ReportHeader, Row};
use fabric_report::{csv, html};
use fabric_schemas::RawJson;

use super::Failure;
use super::staged::Staged;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// JSON Lines
    Jsonl,
    /// One row for each receipt, for a spreadsheet
    Csv,
    /// A report for an auditor, in one file
    Html,
}

impl Format {
    /// The format that was asked for, or else the one that the file's name suggests.
    pub fn of(asked: Option<Self>, file: &Path) -> Self {
        let ending = file.extension().unwrap_or_default().to_ascii_lowercase();
        asked.unwrap_or(match ending.to_str() {
            Some("csv") => Self::Csv,
            Some("html" | "htm") => Self::Html,
            _ => Self::Jsonl,
        })
    }
}

/// Nothing is at its path until [`Self::finish`].
pub struct Report {
    file: Staged,
    layout: Layout,
}

enum Layout {
    Lines,
    Csv,
    Html(html::Table),
}

impl Report {
    pub fn create(path: &Path, format: Format) -> Result<Self, Failure> {
        let mut file = Staged::create(path)?;
        let layout = match format {
            Format::Jsonl => Layout::Lines,
            Format::Csv => file.write_with(csv::header).map(|()| Layout::Csv)?,
            Format::Html => Layout::Html(html::Table::new(file.scratch()?)),
        };
        Ok(Self { file, layout })
    }

    /// Takes `receipts`. As JSON Lines, it takes the `documents` that they came in.
    pub fn add(&mut self, receipts: &[RawJson], documents: &[RawJson]) -> Result<(), Failure> {
        let rows = || receipts.iter().map(Row::of).collect::<Result<Vec<_>, _>>();
        match &mut self.layout {
            Layout::Lines => {
                // In JSON a bare line break is only layout.
                let line = |it: &RawJson| it.get().replace(['\r', '\n'], " ") + "\n";
                let lines: String = documents.iter().map(line).collect();
                self.file.write(lines.as_bytes())
            }
            Layout::Csv => {
                let rows = rows()?;
                self.file.write_with(|file| csv::rows(file, &rows))
            }
            Layout::Html(table) => {
                let rows = rows()?;
                self.file.write_with(|_| table.add(&rows))
            }
        }
    }

    pub fn finish(mut self, account: &ReportHeader<'_>) -> Result<(), Failure> {
        if let Layout::Html(table) = self.layout {
            self.file.write_with(|file| table.write(file, account))?;
        }
        self.file.commit()
    }
}
