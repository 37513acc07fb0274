//! Receipts for people: a spreadsheet, or a report for an auditor. Both are written a page of
//! receipts at a time, so a record of any length fits in memory.

pub mod csv;
mod data;
pub mod html;
mod plot;
mod row;

use fabric_evidence::Verified;
use fabric_schemas::EndpointId;

pub use self::data::DataReport;
pub use self::plot::Plot;
pub use self::row::Row;

/// What a report says about the receipts in it.
pub struct ReportHeader<'a> {
    pub endpoint_id: &'a EndpointId,
    /// How they were chosen.
    pub selection: Vec<(&'static str, String)>,
    /// Why some may be missing.
    pub gaps: &'a [String],
    /// None if nothing was verified.
    pub verified: Option<&'a Verified>,
    /// Of the run that they are from.
    pub plot: Option<&'a Plot>,
}
