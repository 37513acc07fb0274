//! `labfabric evidence search`.

mod conditions;

use std::path::{Path, PathBuf};

use fabric_evidence::lacking;
use fabric_facade::client::Client;
use fabric_facade::methods::{GetData, MAX_SEARCH_LIMIT, SearchCoverage, SearchEvidence};
use fabric_report::Plot;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{MhsError, RawJson, json};
use serde::Serialize;

pub use self::conditions::instant;
use self::conditions::{Conditions, ORDER, describe_query};
use super::evidence::{Partial, archived};
use super::failure::Outcome;
use super::interrupt::Interrupts;
use super::output::{self, count, word};
use super::report::{Format, Report, ReportHeader, Row};
use super::{Connection, Failure, progress};

const DEFAULT_SHOWN: u64 = 50;
/// What is printed is held in memory first. A file takes any number.
const MAX_SHOWN: u64 = 1000;
const MAX_REASON_CHARS: usize = 100;

#[derive(clap::Args)]
#[command(after_help = "Example: labfabric evidence search --label run=42 --out run-42.html")]
pub struct Search {
    #[command(flatten)]
    conditions: Conditions,
    /// Only the newest N [default: 50, and at most 1000; with --out, all]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// Save the receipts; a file that is there is replaced only by a complete one
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// [default: by the file's ending, else jsonl]
    #[arg(long, requires = "out")]
    format: Option<Format>,
    #[command(flatten)]
    partial: Partial,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Serialize)]
struct Searched {
    count: u64,
    order: &'static str,
    /// It stopped at the limit, and older receipts may match too.
    more: bool,
    #[serde(flatten)]
    reach: SearchCoverage,
    #[serde(skip_serializing_if = "Option::is_none")]
    receipts: Option<Vec<RawJson>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
}

impl Searched {
    /// Why a receipt that meets the conditions may not be among those found.
    fn gaps(&self) -> Vec<String> {
        let (reach, found) = (&self.reach, count(self.count, "receipt"));
        let member = &reach.member;
        let gaps = [
            (self.more).then(|| format!("The search stopped after {found}; older ones may match")),
            (reach.first_seq > 1).then(|| archived(reach.first_seq)),
            (reach.restricted).then(|| "This token may read only some of the devices".to_owned()),
            (reach.stale).then(|| format!("{member} could not reach a quorum, and may be behind")),
            (!reach.pending.is_empty()).then(|| lacking(&reach.pending)),
        ];
        gaps.into_iter().flatten().collect()
    }
}

impl Search {
    pub async fn run(&self) -> Outcome {
        let client = self.connection.client()?;
        let query = self.conditions.query(&client).await?;
        let mut interrupts = Interrupts::listen()?;
        let searching = async {
            match &self.out {
                Some(path) => self.save(&client, &query, path).await,
                None => self.gather(&client, &query).await,
            }
        };
        let searched = tokio::select! {
            searched = searching => searched?,
            () = interrupts.next() => {
                return Err(Failure::interrupted("interrupted", "Nothing was saved."));
            }
        };
        match (&searched.file, &searched.receipts) {
            _ if self.connection.json => output::json(&searched),
            (Some(file), _) => {
                let receipts = count(searched.count, "receipt");
                output::line(format!("Saved {receipts} to {file}."));
            }
            (None, receipts) => show(receipts.as_deref().unwrap_or_default())?,
        }
        for gap in searched.gaps() {
            output::note(format!("note: {gap}."));
        }
        for hint in &searched.reach.hints {
            output::note(format!("note: {hint}"));
        }
        if searched.reach.indexing {
            output::note("note: The member is still indexing. Searches are slower, but complete.");
        }
        // A saved file is read later, and without these notes.
        let may_lack = searched.reach.stale || !searched.reach.pending.is_empty();
        Ok(self.partial.exit(may_lack && searched.file.is_some()))
    }

    async fn gather(&self, client: &Client, query: &SearchEvidence) -> Result<Searched, Failure> {
        let limit = self.limit.unwrap_or(DEFAULT_SHOWN);
        if limit > MAX_SHOWN {
            let message = format!("--limit: at most {MAX_SHOWN} receipts are printed");
            return Err(Failure::usage(message, "Add --out FILE to save more."));
        }
        let mut receipts = Vec::new();
        let take = |page: Vec<RawJson>| {
            receipts.extend(page);
            Ok(())
        };
        let mut searched = page_through(client, query, limit, take).await?;
        searched.receipts = Some(receipts);
        Ok(searched)
    }

    async fn save(
        &self,
        client: &Client,
        query: &SearchEvidence,
        path: &Path,
    ) -> Result<Searched, Failure> {
        let format = Format::of(self.format, path);
        let mut report = Report::create(path, format)?;
        let take = |page: Vec<RawJson>| report.add(&page, &page);
        let limit = self.limit.unwrap_or(u64::MAX);
        let mut searched = page_through(client, query, limit, take).await?;
        let mut gaps = searched.gaps();
        let plot = match format == Format::Html && !query.labels.is_empty() {
            true => plot(client, query).await.map(Some),
            false => Ok(None),
        };
        let plot = plot.unwrap_or_else(|error| {
            gaps.push(format!("There is no plot: {}", error.message));
            None
        });
        let reach = &searched.reach;
        let (first, last, member) = (reach.first_seq, reach.last_seq, &reach.member);
        let source =
            format!("A search of receipts {first} to {last} of the facility chain, at {member}");
        report.finish(&ReportHeader {
            endpoint_id: &reach.endpoint_id,
            selection: [vec![("Source", source)], describe_query(query)].concat(),
            gaps: &gaps,
            verified: None,
            plot: plot.as_ref(),
        })?;
        searched.file = Some(path.display().to_string());
        Ok(searched)
    }
}

/// Of all that was measured under the search's labels, in its time.
async fn plot(client: &Client, search: &SearchEvidence) -> Result<Plot, MhsError> {
    let query = GetData {
        labels: search.labels.clone(),
        since: search.since,
        until: search.until,
        ..GetData::default()
    };
    let mut pages = client.data(query).await?;
    let mut plot = Plot::new(&pages.columns, pages.total_rows);
    while plot.wants_rows()
        && let Some(rows) = pages.next_rows().await?
    {
        plot.add(&rows);
    }
    Ok(plot)
}

/// Hands `take` up to `limit` receipts, newest first, one page at a time.
async fn page_through(
    client: &Client,
    query: &SearchEvidence,
    limit: u64,
    mut take: impl FnMut(Vec<RawJson>) -> Result<(), Failure>,
) -> Result<Searched, Failure> {
    let page = |cursor, taken: u64| SearchEvidence {
        cursor,
        limit: Some((limit - taken).min(MAX_SEARCH_LIMIT as u64) as usize),
        ..query.clone()
    };
    let mut found = client.search(&page(None, 0)).await?;
    let (mut reach, mut count) = (found.coverage.clone(), 0);
    let total = (reach.last_seq + 1).saturating_sub(reach.first_seq);
    let bar = progress::of_receipts("searching", Some(total));
    loop {
        count += found.receipts.len() as u64;
        // The oldest receipts may be archived while it pages.
        reach.first_seq = found.coverage.first_seq;
        take(found.receipts)?;
        let Some(cursor) = found.cursor.filter(|_| count < limit) else {
            return Ok(Searched {
                count,
                order: ORDER,
                more: found.cursor.is_some(),
                reach,
                receipts: None,
                file: None,
            });
        };
        bar.set_message(format!("{count} found"));
        bar.set_position(reach.last_seq.saturating_sub(cursor));
        found = client.search(&page(Some(cursor), count)).await?;
    }
}

/// Why the facility or an operator acted, and why the act did not complete.
fn reason(receipt: &Receipt) -> String {
    let (class, input) = (&receipt.capability_id, &receipt.vendor.fabric.input);
    // An instrument's own input may have a field of any name.
    let is_facilitys = class.matches("x-cap.labfabric.*") || class.matches("cap.internal.*");
    let motive = (input["reason"].as_str().or(input["alert"].as_str())).filter(|_| is_facilitys);
    let mishap = match (&receipt.cancellation, &receipt.vendor.resolution) {
        (_, Some(resolution)) => Some(format!("settles an unknown outcome: {resolution}")),
        (Some(it), _) if receipt.status == Status::Cancelled => {
            Some(format!("by {}: {}", it.requested_by, it.reason))
        }
        _ => receipt.error.as_ref().map(|it| it.message.clone()),
    };
    let parts = motive.into_iter().chain(mishap.as_deref());
    Vec::from_iter(parts.map(|it| json::abridge(it, MAX_REASON_CHARS))).join("; ")
}

fn show(receipts: &[RawJson]) -> Result<(), Failure> {
    if receipts.is_empty() {
        output::line("No receipt matches.");
        return Ok(());
    }
    let rows = (receipts.iter().map(Row::of)).collect::<Result<Vec<_>, _>>()?;
    let cells = |row: &Row| {
        let receipt = &row.receipt;
        [
            row.link.seq.to_string(),
            word(&receipt.accepted_at),
            receipt.device_id.path().to_owned(),
            word(&receipt.capability_id),
            word(&receipt.status),
            row.principal(),
            word(&receipt.command_id),
            json::abridge(&receipt.vendor.fabric.labels.to_string(), 80),
            reason(receipt),
        ]
    };
    let header = [
        "SEQ",
        "ACCEPTED",
        "DEVICE",
        "CAPABILITY",
        "STATUS",
        "PRINCIPAL",
        "COMMAND",
        "LABELS",
        "REASON",
    ];
    output::table(header, rows.iter().map(cells));
    output::note(format!(
        "{ORDER}: `labfabric data` gives a run in its own order."
    ));
    Ok(())
}
