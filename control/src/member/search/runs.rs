//! `x-fabric.data.list`: the labels under which there is data.

use std::collections::BTreeMap;
use std::time::Instant;

use fabric_facade::methods::{ListRuns, ListedRun, RunList, RunTally, SearchEvidence};
use fabric_facade::{AdminRequest, Handler};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{DeviceId, MhsError};

use super::{Reader, Searches, WORK_FOR_A_PAGE};
use crate::search::Search;
use crate::store::{Record, StoreError};

/// A page ends once it has this many.
const ENOUGH_RUNS: usize = 1000;

impl Handler<ListRuns> for Searches {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        asked: ListRuns,
    ) -> Result<RunList, MhsError> {
        super::check_times(asked.since, asked.until)?;
        let reader = self.reader(request.caller);
        let gaps = match asked.cursor {
            None => self.gaps(self.benches(&reader, None)).await,
            Some(_) => Vec::new(),
        };
        let top = self.top(asked.cursor)?;
        let query = SearchEvidence {
            labels: asked.labels,
            labelled: true,
            since: asked.since,
            until: asked.until,
            ..SearchEvidence::default()
        };
        let listing = self.read(move |record, search| list(record, search, &reader, &query, top));
        Ok(RunList {
            gaps,
            ..listing.await?
        })
    }
}

fn list(
    record: &Record,
    search: &Search,
    reader: &Reader,
    query: &SearchEvidence,
    top: u64,
) -> Result<RunList, StoreError> {
    let (began, mut cursor) = (Instant::now(), Some(top));
    let (mut tally, mut plan_names) = (RunTally::default(), BTreeMap::new());
    let sight = |id: &DeviceId| reader.sees(id);
    while let Some(top) = cursor
        && tally.runs().len() < ENOUGH_RUNS
        && began.elapsed() < WORK_FOR_A_PAGE
    {
        let walked = search.walk(record, query, &sight, top, &mut |_, body| {
            let Ok(receipt) = serde_json::from_str::<Receipt>(body) else {
                return;
            };
            if fabric_table::is_data(&receipt) {
                labels_of(&receipt).for_each(|run| tally.add(run));
            } else {
                plan_names.extend(plan_name(&receipt));
            }
        })?;
        cursor = walked.cursor;
    }
    let mut runs = tally.runs().to_vec();
    for run in runs.iter_mut().filter(|run| run.key == "plan") {
        run.plan_name = plan_names.remove(&run.value);
    }
    Ok(RunList {
        runs,
        cursor,
        gaps: Vec::new(),
    })
}

fn labels_of(receipt: &Receipt) -> impl Iterator<Item = ListedRun> {
    let labels = receipt.vendor.fabric.labels.iter();
    labels.map(|(key, value)| ListedRun {
        key: key.to_owned(),
        value: value.to_owned(),
        principal: (receipt.principal.as_ref()).map_or(String::new(), |it| it.id.clone()),
        plan_name: None,
        first_at: receipt.accepted_at,
        last_at: receipt.accepted_at,
        receipts: 1,
    })
}

/// A plan's id and name, from the cluster's receipt of its start or of its end.
fn plan_name(receipt: &Receipt) -> Option<(String, String)> {
    let said = (receipt.output.as_ref()).unwrap_or(&receipt.vendor.fabric.input);
    let (id, name) = (said["plan_id"].as_str()?, said["name"].as_str()?);
    (receipt.device_id.bench().is_none()).then(|| (id.to_owned(), name.to_owned()))
}
