//! A run's receipts as a table, with one row for each point.
//!
//! The record holds receipts in the order in which benches shipped them, so a table takes two
//! passes. A [`Survey`] sees each receipt once, in any order, and keeps a few numbers of it. It
//! ends as a [`Layout`], which knows the columns and the receipts of each row. Any page of rows
//! can then be filled from those receipts alone.
//!
//! `call` reads one receipt, `points` puts calls into rows, and `columns` names the columns.

mod call;
mod columns;
pub mod csv;
mod layout;
pub mod parquet;
mod points;
mod survey;
#[cfg(test)]
mod tests;

pub use self::call::{UNKEPT_READ, ending, is_data, subject};
pub use self::layout::{Layout, conform};
pub use self::survey::{Selection, Survey};

pub const MAX_RECEIPTS: usize = 2_000_000;
pub const MAX_COLUMNS: usize = 2_000;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TableError {
    #[error("the table would have more than {MAX_RECEIPTS} receipts")]
    TooLong,
    #[error("the table would have more than {MAX_COLUMNS} columns")]
    TooWide,
    #[error("receipt {0} of the table is no longer in the record")]
    Missing(u64),
}
