//! The second pass: filling rows from their receipts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fabric_schemas::data::{Column, ColumnKind};
use fabric_schemas::display::word;
use fabric_schemas::json;
use fabric_schemas::manifest::Quality;
use fabric_schemas::receipt::{Receipt, Status};
use serde_json::Value;

use crate::TableError;
use crate::call::{Call, Nature, reason};
use crate::columns::{Columns, SUMMARY};
use crate::points::Row;

/// A page ends once its receipts and empty cells come to this.
const PAGE_BYTES: usize = 4 * 1024 * 1024;
const EMPTY_CELL_BYTES: usize = "null,".len();
const MAX_PROBLEM_CHARS: usize = 1000;
/// A row has the first of these that one of its calls has.
const WORST_FIRST: [Status; 4] = [
    Status::Unknown,
    Status::Failed,
    Status::Cancelled,
    Status::Rejected,
];

pub struct Layout {
    columns: Columns,
    rows: Vec<Row>,
    /// The receipts that only say that their row went wrong.
    hidden: BTreeSet<u64>,
    /// Some receipts are from before they said their order and units.
    pub has_unnumbered: bool,
    /// How many readings were given to the run, and are in no receipt.
    pub unkept_reads: usize,
}

impl Layout {
    pub(crate) fn new(
        columns: Columns,
        rows: Vec<Row>,
        hidden: BTreeSet<u64>,
        has_unnumbered: bool,
        unkept_reads: usize,
    ) -> Self {
        Self {
            columns,
            rows,
            hidden,
            has_unnumbered,
            unkept_reads,
        }
    }

    pub fn columns(&self) -> &[Column] {
        &self.columns.list
    }

    pub fn total_rows(&self) -> usize {
        self.rows.len()
    }

    /// Up to `limit` rows from `first` on. It has at least one, if any is left.
    pub fn page(&self, first: usize, limit: usize) -> Range<usize> {
        let mut bytes = 0;
        let rows = self.rows.iter().skip(first).take(limit);
        let fitting = rows.take_while(|row| {
            let has_room = bytes < PAGE_BYTES;
            bytes += row.bytes + self.columns.list.len() * EMPTY_CELL_BYTES;
            has_room
        });
        first..first + fitting.count()
    }

    /// The numbers of the receipts that a page is filled from.
    pub fn receipts_of(&self, page: Range<usize>) -> BTreeSet<u64> {
        let rows = self.rows.get(page).unwrap_or_default().iter();
        (rows.flat_map(|row| row.own.iter().chain(row.around.iter()).copied())).collect()
    }

    pub fn fill(
        &self,
        page: Range<usize>,
        receipts: &BTreeMap<u64, Receipt>,
    ) -> Result<Vec<Vec<Value>>, TableError> {
        let rows = self.rows.get(page).unwrap_or_default().iter();
        rows.map(|row| self.fill_row(row, receipts)).collect()
    }

    fn fill_row(
        &self,
        row: &Row,
        receipts: &BTreeMap<u64, Receipt>,
    ) -> Result<Vec<Value>, TableError> {
        let call = |seq: &u64| {
            let receipt = receipts.get(seq);
            let call = receipt.and_then(|it| Call::of(it, self.hidden.contains(seq)));
            call.ok_or(TableError::Missing(*seq))
        };
        let calls = row.around.iter().chain(&row.own).map(call);
        let calls = calls.collect::<Result<Vec<_>, _>>()?;
        let own = &calls[row.around.len()..];

        let mut cells = vec![Value::Null; self.columns.list.len() - SUMMARY.len()];
        if self.columns.counts_runs {
            cells[0] = row.run.into();
        }
        let context = own.iter().flat_map(Call::context);
        for (key, value) in context.chain(calls.iter().flat_map(Call::cells)) {
            if let Some(&place) = self.columns.places.get(&key) {
                cells[place] = conform(value, self.columns.list[place].kind);
            }
        }
        cells.extend(summary(&calls, own, row));
        Ok(cells)
    }
}

/// A column of text also takes what has no kind of its own, as JSON.
pub fn conform(value: Value, kind: ColumnKind) -> Value {
    match kind == ColumnKind::Text && !value.is_null() && !value.is_string() {
        true => value.to_string().into(),
        false => value,
    }
}

fn summary(calls: &[Call], own: &[Call], row: &Row) -> [Value; SUMMARY.len()] {
    let is_in_row = |status: &Status| calls.iter().any(|it| it.receipt.status == *status);
    let status = WORST_FIRST.into_iter().find(is_in_row);
    let mut problems = Vec::from_iter(calls.iter().flat_map(problems));
    if row.may_precede_cut {
        problems.push("this row may be from before or after that".to_owned());
    }
    let (mut quality, mut otherwise) = (quality(calls), Status::Completed);
    if row.is_open {
        problems.push("the plan may not have finished this row".to_owned());
        otherwise = Status::Running;
        if quality == Quality::Good {
            quality = Quality::Uncertain;
        }
    }
    let problems = problems.join("; ");
    let problem = (!problems.is_empty()).then(|| json::abridge(&problems, MAX_PROBLEM_CHARS));
    let modes = BTreeSet::from_iter(calls.iter().map(|it| word(&it.receipt.mode)));
    let readable = calls.iter().filter(|it| !it.is_hidden);
    let ids = readable.map(|it| it.receipt.receipt_id.to_string());
    [
        json::to_value(&quality),
        json::to_value(&status.unwrap_or(otherwise)),
        problem.into(),
        Vec::from_iter(modes).join(" ").into(),
        json::to_value(&own.first().map(Call::started_at)),
        json::to_value(&own.last().filter(|_| !row.is_open).map(Call::ended_at)),
        Vec::from_iter(ids).join(" ").into(),
    ]
}

/// The worst among the row's measurements. It is in doubt too if something else went wrong there.
fn quality(calls: &[Call]) -> Quality {
    let mut qualities = Vec::new();
    for call in calls {
        qualities.extend(call.qualities().into_iter().map(|(_, quality, _)| quality));
        qualities.push(match (call.nature, call.receipt.status) {
            (Nature::Reset, _) => Quality::Uncertain,
            (_, Status::Completed) => Quality::Good,
            (Nature::Measurement, _) => Quality::Bad,
            _ => Quality::Uncertain,
        });
    }
    let mut worst_first = [Quality::Bad, Quality::Uncertain].into_iter();
    (worst_first.find(|it| qualities.contains(it))).unwrap_or(Quality::Good)
}

fn problems(call: &Call) -> Vec<String> {
    let (name, receipt) = (call.name(), call.receipt);
    let mut problems = Vec::new();
    if call.nature == Nature::Reset {
        problems.push(format!("{name} was switched off at {}", call.ended_at()));
    } else if receipt.status != Status::Completed {
        let why = match call.is_hidden {
            true => "this token may not read why",
            false => reason(receipt).unwrap_or("no reason was given"),
        };
        problems.push(format!("{name}: {}: {why}", receipt.status));
    }
    for (field, quality, reason) in call.qualities() {
        if quality != Quality::Good {
            let reason = reason.map(|it| format!(": {it}")).unwrap_or_default();
            problems.push(format!("{name}.{field} is {}{reason}", word(&quality)));
        }
    }
    if receipt.vendor.fabric.clock_unsynchronised {
        problems.push(format!("{name}: its bench's clock was not synchronised"));
    }
    problems
}
