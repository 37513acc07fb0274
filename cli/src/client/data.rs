//! `labfabric data`.

mod file;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fabric_facade::client::{Client, DataPages};
use fabric_facade::methods::{GetData, ListRuns, ListSignatures, ListedRun, RunTally};
use fabric_schemas::data::{Column, ColumnRole};
use fabric_schemas::{Code, CommandId, MhsError, Timestamp, json};
use serde::Serialize;
use serde_json::Value;

use self::file::{Format, TableFile};
use super::evidence::Partial;
use super::failure::{Exit, Outcome};
use super::interrupt::Interrupts;
use super::output::{self, count, word};
use super::search::instant;
use super::{Connection, Failure, labels, progress};

const SHOWN_ROWS: usize = 50;
/// What is printed is held in memory first. A file takes any number.
const MAX_JSON_ROWS: usize = 10_000;
const MAX_CELL_CHARS: usize = 40;
/// A label such as `well` has many values, which must not bury the other labels.
const SHOWN_VALUES: usize = 20;
const MAX_LISTED: usize = 10_000;

#[derive(clap::Args)]
#[command(
    after_help = "Example: labfabric data --label run=42 --out run-42.csv\n\
                        With neither --plan nor --label, it lists the runs that there are."
)]
pub struct Data {
    /// The table of this plan
    #[arg(long, value_name = "ID", group = "run")]
    plan: Option<CommandId>,
    /// The table of what was done under this label; may be repeated, and all must fit
    #[arg(long = "label", value_name = "KEY=VALUE", group = "run")]
    labels: Vec<String>,
    /// Only calls accepted then or later: 2026-01-31T09:30:00Z, a day in UTC, or a time ago such as 8h
    #[arg(long, value_name = "TIME", value_parser = instant)]
    since: Option<Timestamp>,
    /// Only calls accepted before then
    #[arg(long, value_name = "TIME", value_parser = instant)]
    until: Option<Timestamp>,
    /// Add a field's history at the time of each row, such as b1/bath.temperature; may be repeated
    #[arg(long = "reading", value_name = "DEVICE.FIELD", requires = "run")]
    readings: Vec<String>,
    /// Save the table as .csv or .parquet, or a report with a plot as .html; a file that is there is
    /// replaced only by a whole table, or with --partial
    #[arg(short, long, value_name = "FILE", requires = "run")]
    out: Option<PathBuf>,
    /// List the labels and plans that have data, among the receipts with --label
    #[arg(long, conflicts_with_all = ["plan", "out", "readings"])]
    list: bool,
    #[command(flatten)]
    partial: Partial,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Serialize)]
struct Fetched {
    columns: Vec<Column>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rows: Option<Vec<Vec<Value>>>,
    total_rows: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    gaps: Vec<String>,
    notes: Vec<String>,
}

impl Fetched {
    fn of(pages: DataPages<'_>) -> Self {
        Self {
            columns: pages.columns,
            rows: None,
            total_rows: pages.total_rows,
            file: None,
            gaps: pages.gaps,
            notes: pages.notes,
        }
    }
}

impl Data {
    pub async fn run(&self) -> Outcome {
        let query = GetData {
            plan_id: self.plan,
            labels: labels::parse(&self.labels)?,
            since: self.since,
            until: self.until,
            readings: self.readings.clone(),
            ..GetData::default()
        };
        let client = self.connection.client()?;
        if self.list || self.plan.is_none() && query.labels.is_empty() {
            return self.list_runs(&client, query).await;
        }
        let mut interrupts = Interrupts::listen()?;
        let fetching = async {
            match &self.out {
                Some(path) => save(&client, query, path, self.partial.is_accepted()).await,
                None => self.gather(&client, query).await,
            }
        };
        let fetched = tokio::select! {
            fetched = fetching => fetched?,
            () = interrupts.next() => {
                return Err(Failure::interrupted("interrupted", "Nothing was saved."));
            }
        };
        match (&fetched.file, &fetched.rows) {
            _ if self.connection.json => output::json(&fetched),
            (Some(file), _) => {
                output::line(format!(
                    "Saved {} to {file}.",
                    count(fetched.total_rows, "row")
                ));
            }
            (None, rows) => show(&fetched, rows.as_deref().unwrap_or_default()),
        }
        for remark in fetched.notes.iter().chain(&fetched.gaps) {
            output::note(format!("note: {remark}."));
        }
        Ok(self.partial.exit(!fetched.gaps.is_empty()))
    }

    async fn gather(&self, client: &Client, mut query: GetData) -> Result<Fetched, Failure> {
        let is_json = self.connection.json;
        query.limit = (!is_json).then_some(SHOWN_ROWS);
        let mut pages = begin(client, query).await?;
        if is_json && pages.total_rows > MAX_JSON_ROWS as u64 {
            let message =
                format!("the table has more than the {MAX_JSON_ROWS} rows that are printed");
            return Err(Failure::usage(message, "Add --out FILE to save it."));
        }
        let mut rows = Vec::new();
        while (is_json || rows.is_empty())
            && let Some(page) = pages.next_rows().await?
        {
            rows.extend(page);
        }
        Ok(Fetched {
            rows: Some(rows),
            ..Fetched::of(pages)
        })
    }

    async fn list_runs(&self, client: &Client, query: GetData) -> Outcome {
        #[derive(Serialize)]
        struct Listed<'a> {
            runs: &'a [ListedRun],
            gaps: &'a [String],
        }
        let mut asked = ListRuns {
            labels: query.labels,
            since: query.since,
            until: query.until,
            cursor: None,
        };
        let (mut tally, mut gaps) = (RunTally::default(), Vec::new());
        loop {
            let page = client.send(asked.clone()).await?;
            page.runs.into_iter().for_each(|run| tally.add(run));
            gaps.extend(page.gaps);
            let is_further = |next: &u64| asked.cursor.is_none_or(|last| *next < last);
            asked.cursor = page.cursor.filter(is_further);
            if asked.cursor.is_none() {
                break;
            }
            if tally.runs().len() >= MAX_LISTED {
                gaps.push("The list stops here; --until shows older runs".to_owned());
                break;
            }
        }
        let runs = tally.runs();
        match self.connection.json {
            true => output::json(&Listed { runs, gaps: &gaps }),
            false => show_runs(runs),
        }
        for gap in &gaps {
            output::note(format!("note: {gap}."));
        }
        Ok(Exit::Success)
    }
}

/// A label that was mistyped must not replace a file with an empty table.
async fn begin(client: &Client, query: GetData) -> Result<DataPages<'_>, Failure> {
    let _spinner = progress::spinner("putting the run in order");
    let pages = client.data(query).await?;
    if pages.total_rows > 0 {
        return Ok(pages);
    }
    let remarks = pages.notes.iter().chain(&pages.gaps);
    let remarks: String = remarks.map(|it| format!(". {it}")).collect();
    let message = format!("nothing was set, measured or read in this run{remarks}");
    let error = MhsError::new(Code::OperationUnknown, message).reason("no_data");
    Err(error.remedy("`labfabric data` lists the runs.").into())
}

/// What a report says of its run's signatures, in sentences.
async fn signing(client: &Client, query: &GetData) -> Vec<String> {
    let run = ListSignatures {
        plan_id: query.plan_id,
        labels: query.labels.clone(),
    };
    let held = match client.send(run).await {
        Ok(held) => held,
        Err(error) => return vec![format!("They are NOT known: {}", error.message)],
    };
    let signed = held.signatures.iter();
    let mut sentences = Vec::from_iter(signed.map(|it| format!("Signed: {it}")));
    if sentences.is_empty() {
        sentences.push("Nobody has signed this run".to_owned());
    }
    sentences.extend(held.covers.map(|it| {
        let receipts = count(it.receipts, "receipt");
        format!("The run has {receipts}, with the digest {}", it.digest)
    }));
    sentences
}

async fn save(
    client: &Client,
    query: GetData,
    path: &Path,
    accepts_part: bool,
) -> Result<Fetched, Failure> {
    let format = Format::of(path)?;
    let title = match query.plan_id {
        Some(id) => format!("plan {id}"),
        None => query.labels.to_string(),
    };
    let signing = match format {
        Format::Html => signing(client, &query).await,
        Format::Csv | Format::Parquet => Vec::new(),
    };
    let mut pages = begin(client, query).await?;
    let mut file = TableFile::create(path, format, &pages.columns, pages.total_rows)?;
    let bar = progress::of_rows("saving", pages.total_rows);
    while let Some(rows) = pages.next_rows().await? {
        file.add(&rows)?;
        bar.inc(rows.len() as u64);
    }
    let replaced = path.exists();
    if replaced && !accepts_part && !pages.gaps.is_empty() {
        let message = format!("the table is not whole: {}", pages.gaps.join(". "));
        let remedy =
            "The older file may hold more, so it stays. Name a new file, or add --partial.";
        return Err(MhsError::new(Code::EvidenceTruncated, message)
            .remedy(remedy)
            .into());
    }
    file.finish(&title, &pages.gaps, &pages.notes, &signing)?;
    if replaced {
        output::note(format!("note: an older {} was replaced.", path.display()));
    }
    Ok(Fetched {
        file: Some(path.display().to_string()),
        ..Fetched::of(pages)
    })
}

fn show(fetched: &Fetched, rows: &[Vec<Value>]) {
    let is_shown = |(place, column): &(usize, &Column)| {
        column.role != ColumnRole::Receipts && rows.iter().any(|row| !row[*place].is_null())
    };
    let shown: Vec<_> = fetched
        .columns
        .iter()
        .enumerate()
        .filter(is_shown)
        .collect();
    let cell = |value: &Value| json::abridge(&word(value), MAX_CELL_CHARS);
    let cells =
        |row: &Vec<Value>| Vec::from_iter(shown.iter().map(|(place, _)| cell(&row[*place])));
    let header = Vec::from_iter(shown.iter().map(|(_, column)| column.name.clone()));
    let lines = output::columns([header].into_iter().chain(rows.iter().map(cells)));
    lines.into_iter().for_each(output::line);
    if fetched.total_rows > rows.len() as u64 {
        let (shown, total) = (rows.len(), fetched.total_rows);
        output::note(format!(
            "These are the first {shown} of {total} rows. --out FILE saves all."
        ));
    }
}

fn show_runs(runs: &[ListedRun]) {
    if runs.is_empty() {
        return output::line(
            "No run has data. Run a plan, or give a session or a command a label.",
        );
    }
    let mut values = BTreeMap::<&str, usize>::new();
    let mut rows = Vec::new();
    for run in runs {
        let so_far = values.entry(&run.key).or_default();
        *so_far += 1;
        if *so_far <= SHOWN_VALUES {
            rows.push([
                format!("{}={}", run.key, run.value),
                word(&run.plan_name),
                run.principal.clone(),
                word(&run.first_at),
                word(&run.last_at),
                run.receipts.to_string(),
            ]);
        }
    }
    output::table(
        ["LABEL", "PLAN", "PRINCIPAL", "FIRST", "LAST", "RECEIPTS"],
        rows,
    );
    for (key, all) in values.into_iter().filter(|(_, all)| *all > SHOWN_VALUES) {
        let older = count(all - SHOWN_VALUES, "older value");
        output::note(format!("note: `{key}` has {older}, which --json lists."));
    }
}
