//! The labels under which archived receipts set, measured or read something. A table has only what
//! is still in the record, and must say when that is not the whole run.

use std::collections::BTreeMap;

use fabric_schemas::receipt::Receipt;
use fabric_schemas::{DeviceId, Timestamp};
use redb::{ReadableDatabase, ReadableTable, TableDefinition, TableError, WriteTransaction};

use super::Record;
use crate::store::{META, StoreError, get_from, put};

/// The times of the first and the last such receipt, by the label's key and value, and the device.
const LABELS: TableDefinition<(&str, &str, &str), (u64, u64)> =
    TableDefinition::new("archived_labels");
/// The highest `seq` of the archive files that have been noted.
const NOTED_THROUGH: &str = "archived_labels_through";

/// Takes the receipts of an archive file that ends with `last_seq`.
pub(super) fn note<'a>(
    transaction: &WriteTransaction,
    bodies: impl Iterator<Item = &'a str>,
    last_seq: u64,
) -> Result<(), StoreError> {
    let widen = |a: (u64, u64), b: (u64, u64)| (a.0.min(b.0), a.1.max(b.1));
    let labelled = bodies.filter(|body| body.contains(r#""labels":"#));
    let receipts = labelled.filter_map(|body| serde_json::from_str::<Receipt>(body).ok());
    let mut spans = BTreeMap::new();
    for receipt in receipts.filter(fabric_table::is_data) {
        let (device, at) = (fabric_table::subject(&receipt), receipt.accepted_at.as_ms());
        for (key, value) in receipt.vendor.fabric.labels.iter() {
            let label = (key.to_owned(), value.to_owned(), device.clone());
            let span = spans.entry(label).or_insert((at, at));
            *span = widen(*span, (at, at));
        }
    }
    let mut table = transaction.open_table(LABELS)?;
    for ((key, value, device), span) in &spans {
        let label = (key.as_str(), value.as_str(), device.as_str());
        let known = table.get(label)?.map_or(*span, |it| it.value());
        table.insert(label, widen(known, *span))?;
    }
    let earlier: Option<u64> = get_from(&transaction.open_table(META)?, NOTED_THROUGH)?;
    put(
        transaction,
        NOTED_THROUGH,
        &last_seq.max(earlier.unwrap_or(0)),
    )
}

/// When the archive's receipts with one label were accepted at one device.
pub struct ArchivedSpan {
    pub device: DeviceId,
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Record {
    /// False while a member that joined late has yet to copy the archive.
    pub fn knows_archived_labels(&self) -> Result<bool, StoreError> {
        let meta = self.0.begin_read()?.open_table(META)?;
        let through: Option<u64> = get_from(&meta, NOTED_THROUGH)?;
        Ok(through.unwrap_or(0) >= super::retention::floor_in(&meta)?.seq)
    }

    pub fn archived_under(&self, key: &str, value: &str) -> Result<Vec<ArchivedSpan>, StoreError> {
        let table = match self.0.begin_read()?.open_table(LABELS) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
            table => table?,
        };
        // No device's id sorts after this.
        let last_device = char::MAX.to_string();
        let mut spans = Vec::new();
        for row in table.range((key, value, "")..(key, value, last_device.as_str()))? {
            let (label, span) = row?;
            let (first, last) = span.value();
            spans.push(ArchivedSpan {
                device: label.value().2.parse().map_err(StoreError::of_decoder)?,
                first: Timestamp::from_ms(first),
                last: Timestamp::from_ms(last),
            });
        }
        Ok(spans)
    }
}
