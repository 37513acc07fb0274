//! Samples in memory, by field.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_schemas::history::Selection;
use fabric_schemas::manifest::Quality;
use fabric_schemas::{Timestamp, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A longer text is cut short, so that a page of samples fits one answer.
const MAX_TEXT_CHARS: usize = 100;
/// Every whole number up to this has an exact double.
const MAX_EXACT: f64 = 9_007_199_254_740_991.0;

/// A field of a device. Files are sorted in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Series {
    pub device: String,
    pub field: String,
    pub resource: String,
    pub unit: Option<String>,
}

/// A sample's value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cell {
    Null,
    Number(f64),
    Flag(bool),
    Text(Arc<String>),
}

impl Cell {
    /// An array or an object has no cell, and is null.
    pub fn of(value: &Value) -> Self {
        match value {
            Value::Number(number) => number.as_f64().map_or(Self::Null, Self::Number),
            Value::Bool(flag) => Self::Flag(*flag),
            Value::String(text) => Self::Text(json::abridge(text, MAX_TEXT_CHARS).into()),
            Value::Null | Value::Array(_) | Value::Object(_) => Self::Null,
        }
    }

    pub fn to_json(&self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Number(whole) if whole.fract() == 0.0 && whole.abs() <= MAX_EXACT => {
                (*whole as i64).into()
            }
            Self::Number(number) => (*number).into(),
            Self::Flag(flag) => (*flag).into(),
            Self::Text(text) => text.as_str().into(),
        }
    }

    /// A flag counts as 0 or 1.
    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Flag(flag) => Some(u8::from(*flag).into()),
            Self::Null | Self::Text(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub at: Timestamp,
    /// The time of the field's previous sample, or after a gap its own. It stands for the time
    /// between the two, so a mean needs no sample of another file.
    pub since: Timestamp,
    pub cell: Cell,
    pub quality: Quality,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// Each in the order of arrival, which is not that of time if a clock was set back.
    series: BTreeMap<Series, Vec<Entry>>,
    samples: u64,
    span: Option<(Timestamp, Timestamp)>,
}

impl Table {
    pub fn extend(&mut self, series: Series, entries: impl IntoIterator<Item = Entry>) {
        let mut entries = entries.into_iter().peekable();
        if entries.peek().is_none() {
            return;
        }
        let held = self.series.entry(series).or_default();
        for entry in entries {
            let (first, last) = self.span.unwrap_or((entry.at, entry.at));
            self.span = Some((first.min(entry.at), last.max(entry.at)));
            self.samples += 1;
            held.push(entry);
        }
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// The times of its earliest and its latest sample.
    pub fn span(&self) -> Option<(Timestamp, Timestamp)> {
        self.span
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Series, &[Entry])> {
        self.series
            .iter()
            .map(|(series, entries)| (series, &entries[..]))
    }

    /// A copy of the samples that are selected.
    pub fn select(&self, selection: &Selection) -> Self {
        let mut selected = Self::default();
        for (series, entries) in self.iter().filter(|(it, _)| it.is_selected_by(selection)) {
            let is_in_time = |it: &&Entry| (selection.since..selection.until).contains(&it.at);
            selected.extend(series.clone(), entries.iter().filter(is_in_time).cloned());
        }
        selected
    }
}

impl Series {
    pub fn is_selected_by(&self, selection: &Selection) -> bool {
        self.field == selection.field
            && self.device == selection.device_id.as_str()
            && (selection.resource.as_ref()).is_none_or(|it| it.as_str() == self.resource)
    }
}
