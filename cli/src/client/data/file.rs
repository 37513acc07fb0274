//! A table's file, written a page at a time.

use std::fs::File;
use std::path::Path;

use fabric_report::DataReport;
use fabric_schemas::data::Column;
use fabric_table::{csv, parquet};
use serde_json::Value;

use crate::client::Failure;
use crate::client::staged::Staged;

#[derive(Clone, Copy)]
pub enum Format {
    Csv,
    Parquet,
    Html,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self, Failure> {
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        match ending.to_str() {
            Some("csv") => Ok(Self::Csv),
            Some("parquet") => Ok(Self::Parquet),
            Some("html" | "htm") => Ok(Self::Html),
            _ => Err(Failure::usage(
                format!(
                    "--out: the name {} does not tell the format",
                    path.display()
                ),
                "End it with .csv, .parquet or .html.",
            )),
        }
    }
}

/// Nothing is at its path until [`Self::finish`].
pub struct TableFile {
    file: Staged,
    writer: Writer,
}

enum Writer {
    Csv,
    Parquet(Box<parquet::Writer<File>>),
    Html(DataReport),
}

impl TableFile {
    pub fn create(
        path: &Path,
        format: Format,
        columns: &[Column],
        total_rows: u64,
    ) -> Result<Self, Failure> {
        let mut file = Staged::create(path)?;
        let writer = file.write_with(|file| {
            Ok(match format {
                Format::Csv => {
                    csv::header(file, columns.iter().map(|it| it.name.as_str()))?;
                    Writer::Csv
                }
                Format::Parquet => {
                    Writer::Parquet(Box::new(parquet::Writer::new(file.try_clone()?, columns)?))
                }
                Format::Html => Writer::Html(DataReport::new(columns, total_rows)),
            })
        })?;
        Ok(Self { file, writer })
    }

    pub fn add(&mut self, rows: &[Vec<Value>]) -> Result<(), Failure> {
        self.file.write_with(|file| match &mut self.writer {
            Writer::Csv => csv::rows(file, rows),
            Writer::Parquet(writer) => writer.add(rows),
            Writer::Html(report) => {
                report.add(rows);
                Ok(())
            }
        })
    }

    pub fn finish(
        self,
        title: &str,
        gaps: &[String],
        notes: &[String],
        signing: &[String],
    ) -> Result<(), Failure> {
        let Self { mut file, writer } = self;
        file.write_with(|file| match writer {
            Writer::Csv => Ok(()),
            Writer::Parquet(writer) => writer.finish(gaps),
            Writer::Html(report) => report.write(file, title, &[gaps, notes].concat(), signing),
        })?;
        file.commit()
    }
}
