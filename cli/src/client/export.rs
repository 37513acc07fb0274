//! `labfabric evidence export`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::slice;

use fabric_evidence::{Bundle, Verified, Verifier, lacking};
use fabric_facade::client::Client;
use fabric_facade::methods::SearchEvidence;
use fabric_schemas::{Digest, MhsError, Name};
use serde::Serialize;

use super::connection::read_text;
use super::directory::Directory;
use super::evidence::{Partial, archived};
use super::failure::Outcome;
use super::interrupt::Interrupts;
use super::output::{self, count, word};
use super::report::{Format, Report, ReportHeader};
use super::{Connection, Failure, progress};

#[derive(clap::Args)]
pub struct Export {
    /// Where to save it; a file that is there is replaced only once the last page has come
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
    /// Only jsonl can be verified later [default: by the file's ending, else jsonl]
    #[arg(long)]
    format: Option<Format>,
    /// Verify it against this CA certificate while it is saved; a report then says so
    #[arg(long, value_name = "CA_FILE")]
    trust: Option<PathBuf>,
    /// Export the chain that this device's bench keeps, in place of the facility's
    #[arg(short, long)]
    device: Option<String>,
    #[command(flatten)]
    partial: Partial,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Default, Serialize)]
struct Exported {
    file: String,
    pages: u64,
    receipts: usize,
    head_digest: Option<Digest>,
    /// Those before it have been archived.
    first_seq: u64,
    pending: Vec<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    verified: Option<Verified>,
}

impl Exported {
    fn gaps(&self) -> Vec<String> {
        let gaps = [
            (self.first_seq > 1).then(|| archived(self.first_seq)),
            (!self.pending.is_empty()).then(|| lacking(&self.pending)),
        ];
        gaps.into_iter().flatten().collect()
    }
}

impl Export {
    pub async fn run(&self) -> Outcome {
        let mut interrupts = Interrupts::listen()?;
        let exported = tokio::select! {
            exported = self.save() => exported?,
            () = interrupts.next() => {
                return Err(Failure::interrupted("interrupted", "Nothing was saved."));
            }
        };
        if self.connection.json {
            output::json(&exported);
        } else {
            let receipts = count(exported.receipts, "receipt");
            let done = (exported.verified.as_ref()).map_or("Saved", |_| "Verified and saved");
            output::line(format!("{done} {receipts} to {}.", exported.file));
            output::facts([("head", word(&exported.head_digest))]);
        }
        for gap in exported.gaps() {
            output::note(format!("note: {gap}."));
        }
        // What has been archived is no longer the record's to give.
        Ok(self.partial.exit(!exported.pending.is_empty()))
    }

    async fn save(&self) -> Result<Exported, Failure> {
        let (client, mut verifier) = (self.connection.client()?, self.verifier()?);
        let mut report = Report::create(&self.out, Format::of(self.format, &self.out))?;
        let device = match &self.device {
            Some(name) => Some(Directory::fetch(&client).await?.find(name)?),
            None => None,
        };
        let mut exported = Exported {
            file: self.out.display().to_string(),
            ..Exported::default()
        };
        let bar = progress::of_receipts("exporting", self.length(&client).await);
        let (mut export, mut first) = (client.export(device), None);
        while let Some(mut page) = export.next_page().await? {
            if let Some(verifier) = &mut verifier {
                verifier.page(&page.bundle).map_err(unverified)?;
            }
            let receipts = std::mem::take(&mut page.bundle.receipts);
            report.add(&receipts, slice::from_ref(&page.text))?;
            bar.inc(receipts.len() as u64);
            exported.pages += 1;
            exported.receipts += receipts.len();
            exported.head_digest = Some(page.bundle.head_digest);
            exported.pending = page.bundle.fabric.pending.clone();
            first.get_or_insert(page.bundle);
        }
        exported.verified = (verifier.map(Verifier::finish).transpose()).map_err(unverified)?;
        let first = first.expect("an export has a first page");
        exported.first_seq = (first.truncation.as_ref()).map_or(1, |cut| cut.first_retained_seq);
        finish(report, &first, &exported)?;
        Ok(exported)
    }

    fn verifier(&self) -> Result<Option<Verifier>, Failure> {
        let Some(path) = &self.trust else {
            return Ok(None);
        };
        let unfit = |error| Failure::of_argument(error).about(path.display());
        Verifier::new(&read_text(path)?).map(Some).map_err(unfit)
    }

    /// For the bar. A page does not tell how long the facility's chain is, but a search does.
    async fn length(&self, client: &Client) -> Option<u64> {
        if self.device.is_some() || !io::stderr().is_terminal() {
            return None;
        }
        let nothing = SearchEvidence {
            cursor: Some(0),
            ..SearchEvidence::default()
        };
        let reach = client.search(&nothing).await.ok()?.coverage;
        Some((reach.last_seq + 1).saturating_sub(reach.first_seq))
    }
}

fn unverified(error: MhsError) -> Failure {
    Failure::from(error).about("nothing was saved, because the record does NOT verify")
}

fn finish(report: Report, first: &Bundle, exported: &Exported) -> Result<(), Failure> {
    let genesis = &first.genesis.genesis_document;
    let source = match &genesis.bench {
        Some(bench) => format!("An export of the chain of the bench {bench}"),
        None => "An export of the facility chain".to_owned(),
    };
    report.finish(&ReportHeader {
        plot: None,
        endpoint_id: &genesis.endpoint_id,
        selection: vec![("Source", source), ("Order", "Oldest first".to_owned())],
        gaps: &exported.gaps(),
        verified: exported.verified.as_ref(),
    })
}
