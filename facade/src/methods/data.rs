//! A run's data as a table, and the runs that there are.

use std::collections::BTreeMap;

use fabric_schemas::data::Column;
use fabric_schemas::{CommandId, Labels, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const DEFAULT_DATA_ROWS: usize = 1000;
pub const MAX_DATA_ROWS: usize = 10_000;

/// Gives one page of the [table](data.md) of a plan, or of what was done under some labels.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GetData {
    pub plan_id: Option<CommandId>,
    pub labels: Labels,
    /// accepted then or later
    pub since: Option<Timestamp>,
    /// accepted before then
    pub until: Option<Timestamp>,
    /// from history, such as `b1/bath.temperature`
    pub readings: Vec<String>,
    /// 1,000 rows, at most 10,000
    pub limit: Option<usize>,
    pub cursor: Option<String>,
    /// gives `csv` in place of `rows`
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub csv: bool,
}

/// While a long run is still being put in order, a page has only a cursor.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct DataPage {
    /// The same on every page that has `total_rows`.
    pub columns: Vec<Column>,
    /// Each has a cell for every column.
    pub rows: Vec<Vec<Value>>,
    /// This page's part of the file that `labfabric data` saves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub csv: Option<String>,
    pub total_rows: Option<u64>,
    /// Where to go on. It means the same at every member.
    pub cursor: Option<String>,
    /// Why the table is not whole. What any page says holds for all.
    pub gaps: Vec<String>,
    /// What else its reader should know.
    pub notes: Vec<String>,
}

/// Lists the labels under which something was set, measured or read, newest first. A plan is the
/// label `plan`. A label may come again on a later page, with its older receipts.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListRuns {
    /// only receipts that have these
    pub labels: Labels,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub cursor: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RunList {
    pub runs: Vec<ListedRun>,
    pub cursor: Option<u64>,
    /// Why the list is not whole.
    pub gaps: Vec<String>,
}

/// One value of one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ListedRun {
    pub key: String,
    pub value: String,
    /// Whose its newest receipt is.
    pub principal: String,
    /// For the label `plan`, unless the plan's own receipts are out of the caller's sight.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan_name: Option<String>,
    pub first_at: Timestamp,
    pub last_at: Timestamp,
    pub receipts: u64,
}

/// Sums up labels that come newest first, and keeps that order.
#[derive(Default)]
pub struct RunTally {
    runs: Vec<ListedRun>,
    places: BTreeMap<(String, String), usize>,
}

impl RunTally {
    pub fn add(&mut self, run: ListedRun) {
        let label = (run.key.clone(), run.value.clone());
        let place = *self.places.entry(label).or_insert(self.runs.len());
        let Some(known) = self.runs.get_mut(place) else {
            return self.runs.push(run);
        };
        known.first_at = known.first_at.min(run.first_at);
        known.last_at = known.last_at.max(run.last_at);
        known.receipts += run.receipts;
        known.plan_name = known.plan_name.take().or(run.plan_name);
    }

    pub fn runs(&self) -> &[ListedRun] {
        &self.runs
    }
}
