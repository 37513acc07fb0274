//! `labfabric history`.

use fabric_facade::IntoRequest;
use fabric_facade::client::Client;
use fabric_facade::methods::{CloseHistory, QueryHistory, VerifiedHistory, VerifyHistory};
use fabric_schemas::catalogue::UNIT;
use fabric_schemas::history::{self, MAX_POINTS};
use fabric_schemas::{Name, ResourceId, Timestamp};
use serde_json::json;

use super::directory::Directory;
use super::failure::{Exit, Outcome};
use super::output::{self, count, word};
use super::search::instant;
use super::{Connection, Failure};

/// For each call.
const DEADLINE_MS: u64 = 60_000;
/// More are better reduced, or read from the files.
const MAX_SAMPLES: usize = 1_000_000;

#[derive(clap::Args)]
#[command(
    subcommand_negates_reqs = true,
    after_help = "Example: labfabric history b1/bath temperature --since 12h --points 48"
)]
pub struct History {
    #[command(subcommand)]
    upkeep: Option<Upkeep>,
    /// The device. One that has been removed is named by its whole id
    #[arg(required = true)]
    device: Option<String>,
    /// One of its fields, as `labfabric read` shows them
    #[arg(required = true)]
    field: Option<String>,
    /// The field's resource, if several have it
    #[arg(short, long)]
    resource: Option<ResourceId>,
    /// From then: 2026-01-31T09:30:00+01:00, a day in UTC, or a time ago such as 8h
    #[arg(long, value_name = "TIME", value_parser = instant, default_value = "1h")]
    since: Timestamp,
    /// Until before then [default: now]
    #[arg(long, value_name = "TIME", value_parser = instant)]
    until: Option<Timestamp>,
    /// Give the least, the mean and the greatest of this many equal spans
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_POINTS)))]
    points: Option<u32>,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(clap::Subcommand)]
enum Upkeep {
    /// Have benches close their open files now, and wait until the member has them
    Close {
        /// [default: every bench]
        bench: Option<Name>,
    },
    /// Hold a member's files against the digests in the record, and repair those that differ
    Verify,
}

impl History {
    pub async fn run(&self) -> Outcome {
        let (client, is_json) = (self.connection.client()?, self.connection.json);
        match &self.upkeep {
            Some(Upkeep::Close { bench }) => return close(&client, bench.clone(), is_json).await,
            Some(Upkeep::Verify) => return verify(&client, is_json).await,
            None => {}
        }
        let mut history = self.fetch(&client).await?;
        if let Some(next) = history.next {
            let advice =
                format!("there are more samples; go on with --since {next}, or use --points");
            history.incomplete.push(advice);
        }
        match is_json {
            true => output::json(&history),
            false => show(&history),
        }
        for why in &history.incomplete {
            output::note(format!("warning: {why}"));
        }
        Ok(match history.incomplete.is_empty() {
            true => Exit::Success,
            false => Exit::Warned,
        })
    }

    async fn fetch(&self, client: &Client) -> Result<history::History, Failure> {
        if self.until.is_some_and(|until| until <= self.since) {
            let remedy = "Give an earlier --since. It is an hour ago if left out.";
            return Err(Failure::usage("--until is not after --since", remedy));
        }
        let device = self.device.as_deref().unwrap_or_default();
        let mut query = QueryHistory {
            device_id: match device.parse() {
                Ok(id) => id,
                Err(_) => Directory::fetch(client).await?.find(device)?,
            },
            field: self.field.clone().unwrap_or_default(),
            resource: self.resource.clone(),
            since: self.since,
            until: self.until,
            points: self.points,
            limit: None,
        };
        let mut whole = client.send(query.clone().deadline_ms(DEADLINE_MS)).await?;
        while let Some(next) = whole.next.filter(|_| whole.samples.len() < MAX_SAMPLES) {
            query.since = next;
            let page = client.send(query.clone().deadline_ms(DEADLINE_MS)).await?;
            if page.unit != whole.unit && !page.samples.is_empty() {
                let message = format!("the field's unit changes at about {next}");
                return Err(Failure::usage(message, "Ask for a time with one unit."));
            }
            whole.samples.extend(page.samples);
            whole.incomplete.extend(page.incomplete);
            whole.next = page.next;
        }
        whole.incomplete.sort();
        whole.incomplete.dedup();
        Ok(whole)
    }
}

fn show(history: &history::History) {
    let schema = json!({ UNIT: history.unit });
    if !history.buckets.is_empty() {
        let number =
            |it: Option<f64>| it.map_or("-".to_owned(), |it| output::quantity(&it.into(), &schema));
        let rows = history.buckets.iter().map(|it| {
            let mean = fabric_mcp::rounded_mean(it.min, it.mean, it.max);
            let [min, mean, max] = [it.min, mean, it.max].map(number);
            [
                it.at.to_string(),
                min,
                mean,
                max,
                it.count.to_string(),
                it.gaps.to_string(),
            ]
        });
        output::table(["FROM", "MIN", "MEAN", "MAX", "SAMPLES", "GAPS"], rows);
    } else if history.samples.is_empty() {
        output::line(format!(
            "There are no samples of {} in that time.",
            history.field
        ));
    } else {
        let rows = history.samples.iter().map(|it| {
            [
                it.at.to_string(),
                output::quantity(&it.value, &schema),
                word(&it.quality),
            ]
        });
        output::table(["AT", "VALUE", "QUALITY"], rows);
    }
}

async fn close(client: &Client, bench: Option<Name>, is_json: bool) -> Outcome {
    let closed = client
        .send(CloseHistory { bench }.deadline_ms(DEADLINE_MS))
        .await?;
    if is_json {
        output::json(&closed);
    } else if closed.pending.is_empty() {
        output::line("The member has every sample up to now, in closed files.");
    }
    for bench in &closed.pending {
        output::note(format!(
            "warning: the member lacks the newest samples of {bench}"
        ));
    }
    Ok(match closed.pending.is_empty() {
        true => Exit::Success,
        false => Exit::Warned,
    })
}

async fn verify(client: &Client, is_json: bool) -> Outcome {
    let mut whole = VerifiedHistory::default();
    loop {
        let cursor = whole.cursor;
        let part = client
            .send(VerifyHistory { cursor }.deadline_ms(DEADLINE_MS))
            .await?;
        whole.files += part.files;
        whole.samples += part.samples;
        whole.size_bytes += part.size_bytes;
        whole.repaired += part.repaired;
        whole.missing.extend(part.missing);
        whole.cursor = part.cursor;
        if whole.cursor.is_none() {
            break;
        }
    }
    if is_json {
        output::json(&whole);
    } else {
        let (files, samples) = (count(whole.files, "file"), count(whole.samples, "sample"));
        output::line(format!(
            "Verified {files} with {samples} against the record."
        ));
        if whole.repaired > 0 {
            output::line(format!(
                "Repaired {} from other copies.",
                count(whole.repaired, "file")
            ));
        }
        for it in &whole.missing {
            let (bench, first, last) = (&it.bench, it.file.first, it.file.last);
            output::line(format!(
                "MISSING: {bench} from {first} to {last}, {}",
                it.file.digest
            ));
        }
    }
    Ok(match whole.missing.is_empty() {
        true => Exit::Success,
        false => Exit::Refused,
    })
}
