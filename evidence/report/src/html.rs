//! Receipts as one HTML file for an auditor. It runs nothing and fetches nothing.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, Write};

use fabric_evidence::Verified;
use fabric_evidence::signature::PersonalSignature;
use fabric_schemas::display::{count, word};
use fabric_schemas::{NOT_CERTIFIED, Timestamp};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::ReportHeader;
use crate::row::{MAX_CELL_CHARS, Row, text};

const STYLE: &str = include_str!("report.css");
/// Should escaping ever fail, the browser still runs and fetches nothing.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; form-action 'none'";
const MAX_UNFOLDED_BYTES: usize = 400;

/// The summary belongs on top but is known last, so the rows wait in a file of their own.
pub struct Table {
    rows: File,
    by_status: BTreeMap<String, u64>,
    times: Option<(Timestamp, Timestamp)>,
}

impl Table {
    pub fn new(rows: File) -> Self {
        Self {
            rows,
            by_status: BTreeMap::new(),
            times: None,
        }
    }

    pub fn add(&mut self, rows: &[Row]) -> io::Result<()> {
        for Row { receipt, .. } in rows {
            *self.by_status.entry(word(&receipt.status)).or_default() += 1;
            let at = receipt.accepted_at;
            let (first, last) = self.times.unwrap_or((at, at));
            self.times = Some((first.min(at), last.max(at)));
        }
        let rows = html! { @for it in rows { (row(it)) "\n" } };
        self.rows.write_all(rows.0.as_bytes())
    }

    pub fn write(mut self, file: &mut File, account: &ReportHeader<'_>) -> io::Result<()> {
        let title = format!("Evidence report for {}", text(account.endpoint_id.as_str()));
        let top = html! {
            (opening(&title))
            (self.summary(account))
            @if let Some(plot) = account.plot { (plot.render()) }
            (assurance(account))
            h2 { "Receipts" }
            p.aside {
                "Times are UTC. An outcome that is " em { "unknown" } " may have acted, and one that "
                "is " em { "rejected" } " did not. Labels, inputs and reasons are the callers' own "
                "words. Text past " (MAX_CELL_CHARS) " characters is cut off with “…”."
            }
            (PreEscaped("<table>"))
            thead { tr {
                th.seq { "No." } th.time { "Accepted" } th.who { "Principal and labels" }
                th { "Device and request" } th { "Outcome" } th.ids { "Identifiers" }
            } }
            (PreEscaped("<tbody>\n"))
        };
        file.write_all(top.0.as_bytes())?;
        self.rows.rewind()?;
        io::copy(&mut self.rows, file)?;
        let end = html! { p.aside { "End of the report: " (count(self.total(), "receipt")) "." } };
        writeln!(file, "</tbody></table>{}</body></html>", end.0)
    }

    fn total(&self) -> u64 {
        self.by_status.values().sum()
    }

    fn summary(&self, account: &ReportHeader<'_>) -> Markup {
        html! {
            h2 { "Contents" }
            dl {
                @for (name, value) in &account.selection { dt { (name) } dd { (text(value)) } }
                dt { "Receipts" }
                dd {
                    (self.total()) " in all "
                    @for (status, n) in &self.by_status { span.status.(status) { (n) " " (status) } " " }
                }
                @if let Some((first, last)) = self.times {
                    dt { "Accepted" } dd { (first) " to " (last) }
                }
                dt { "Written" } dd { (Timestamp::now()) " by labfabric " (env!("CARGO_PKG_VERSION")) }
            }
            @if !account.gaps.is_empty() {
                h2 { "What may be missing" }
                ul { @for gap in account.gaps { li { (text(gap)) "." } } }
            }
        }
    }
}

/// A report up to its notice. Its `body` and `html` stay open.
pub(crate) fn opening(title: &str) -> Markup {
    html! {
        (DOCTYPE) (PreEscaped("<html lang=\"en\">"))
        head {
            meta charset="utf-8";
            meta http-equiv="Content-Security-Policy" content=(POLICY);
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { (title) }
            style { (PreEscaped(STYLE)) }
        }
        (PreEscaped("<body>"))
        h1 { (title) }
        p.notice {
            code { (NOT_CERTIFIED) } ": Labfabric is not a certified safety system. This is a "
            "record of what its software was asked and reported."
        }
    }
}

fn assurance(account: &ReportHeader<'_>) -> Markup {
    html! {
        @if let Some(verified) = account.verified {
            h2 { "What was verified" }
            (checks(verified))
        }
        h2 { "What was not verified" }
        ul {
            @if account.verified.is_none() {
                li {
                    strong { "No hash chain and no signature was checked." }
                    " These receipts, and that there are no others, are the endpoint's word. "
                    code { "labfabric evidence export --trust CA_FILE" }
                    " checks a whole chain, in which each of them must stand with the same digest."
                }
            }
            li {
                "That the holder of a member's key or the CA's did not cut the record short or "
                "rewrite it. That takes a witness: "
                code { "labfabric evidence verify --witness" } "."
            }
            li { "That an instrument did what its bench reported, or that a bench's clock was right." }
            li { "This file. It is not signed, and anyone can edit it. The evidence is the export in JSON Lines." }
        }
    }
}

fn checks(verified: &Verified) -> Markup {
    let (first, last) = (verified.start.seq + 1, verified.head.seq);
    html! {
        ul {
            @if verified.partial {
                li { strong { "Only a part of the record was verified." } " See what may be missing, above." }
            }
            li {
                "Receipts " (first) " to " (last) " form one unbroken hash chain, which ends at "
                code { (verified.head.digest) } "."
            }
            @for warning in &verified.warnings {
                li { strong { "Warning: " } (warning.message) "." }
            }
            @for (bench, sealed) in &verified.sealed {
                li { "The bench " (bench) " sealed " (count(*sealed, "receipt")) ", with a key that the trusted CA certified." }
            }
            @if let Some(signer) = &verified.signed_by {
                li {
                    (signer) " signed the end of the chain. "
                    @if verified.unsealed > 0 {
                        "Only that vouches for the cluster's own " (count(verified.unsealed, "receipt")) "."
                    }
                }
            }
        }
    }
}

/// A long document, such as a device's description, is folded away.
fn json(value: String) -> Markup {
    html! {
        @if value.len() > MAX_UNFOLDED_BYTES {
            details { summary { (count(value.chars().count(), "character")) } code { (value) } }
        } @else if !matches!(value.as_str(), "" | "{}") {
            div { code { (value) } }
        }
    }
}

fn row(row: &Row) -> Markup {
    let (receipt, origin) = (&row.receipt, &row.receipt.vendor.fabric);
    let accepted_at = receipt.accepted_at.to_string();
    let (day, time) = accepted_at.split_once('T').unwrap_or_default();
    let note = |name: &str, value: String| {
        html! { @if !value.is_empty() { div.aside { (name) " " (value) } } }
    };
    html! {
        tr {
            td { (row.link.seq) }
            td {
                div { (day) } div { (time.trim_end_matches('Z')) }
                @if origin.clock_unsynchronised { div.aside { "clock not synchronised" } }
            }
            td {
                div { (row.principal()) }
                @for (key, value) in origin.labels.iter() { div.label { (key) "=" bdi { (text(value)) } } }
                (note("approved by", row.approvers()))
                @if let Some(it) = PersonalSignature::of(receipt) { div { strong { "Signed: " (text(&it.to_string())) } } }
                (note("", row.intervention()))
            }
            td {
                div { strong { (text(receipt.device_id.path())) } " " span.aside { (word(&receipt.mode)) } }
                div { (receipt.capability_id) }
                (json(row.input()))
            }
            td {
                div { span.status.(receipt.status) { (receipt.status) } " " (row.error_code()) }
                div { (row.error_message()) }
                (json(row.output()))
                (note("readback:", word(&origin.verification)))
                (note("settles the unknown receipt", row.settles()))
            }
            td.ids {
                div { "command " (receipt.command_id) }
                div { "receipt " (receipt.receipt_id) }
                div { (row.link.digest) }
            }
        }
    }
}
