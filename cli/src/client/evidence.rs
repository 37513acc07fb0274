//! The `labfabric evidence` commands, and `verify` itself.

mod history;
mod proofs;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use fabric_evidence::ledger::{LedgerCheck, LedgerSummary};
use fabric_evidence::signature::{CheckedSignature, SignatureAudit};
use fabric_evidence::{Bundle, End, Verified, Verifier, Witness};
use fabric_evidence::{archive_span, read_pages};
use fabric_schemas::{Code, MhsError, json};
use fabric_source::Mistake;
use serde_json::json;

use self::history::ClosedFiles;
use super::checkpoint::Take;
use super::connection::read_text;
use super::export::Export;
use super::failure::{Exit, Outcome};
use super::output::{self, count};
use super::search::Search;
use super::{Failure, progress};

#[derive(clap::Subcommand)]
pub enum Evidence {
    /// Find receipts by label, device, principal, status, command or time
    Search(Box<Search>),
    /// Save the whole history: signed, or as a spreadsheet or a report
    Export(Export),
    /// Save a signed note of where the record stands, for `verify --witness`
    Checkpoint(Take),
    /// Check an export's chains and signatures, offline
    Verify(Verify),
}

impl Evidence {
    pub fn json(&self) -> bool {
        match self {
            Self::Export(export) => export.connection.json,
            Self::Checkpoint(take) => take.connection.json,
            Self::Search(search) => search.connection.json,
            Self::Verify(verify) => verify.json,
        }
    }

    pub async fn run(&self) -> Outcome {
        match self {
            Self::Export(export) => export.run().await,
            Self::Checkpoint(take) => take.run().await,
            Self::Search(search) => search.run().await,
            Self::Verify(verify) => verify.run(),
        }
    }
}

pub(super) fn archived(first_seq: u64) -> String {
    format!("Receipts before {first_seq} have left the record for its archive")
}

#[derive(clap::Args)]
pub struct Partial {
    /// Exit 0, and not 5, when it is sound but only a part of the record
    #[arg(long)]
    partial: bool,
}

impl Partial {
    pub(super) fn is_accepted(&self) -> bool {
        self.partial
    }

    pub(super) fn exit(&self, is_partial: bool) -> Exit {
        if self.partial || !is_partial {
            return Exit::Success;
        }
        output::note("This is NOT the whole record. If a part will do, add --partial.");
        Exit::Warned
    }
}

#[derive(clap::Args)]
pub struct Verify {
    /// An export, or one saved result of mhs.evidence.export
    file: PathBuf,
    /// The facility's CA certificate, from a place that you trust
    #[arg(long, value_name = "CA_FILE")]
    trust: PathBuf,
    /// A member's archive folder. The files in it that come before the export are verified with it
    #[arg(long, value_name = "DIR")]
    archive: Option<PathBuf>,
    /// A checkpoint, a receipt or an earlier export that the file must contain; may be repeated
    #[arg(long = "witness", value_name = "FILE")]
    witnesses: Vec<PathBuf>,
    /// The root certificate of a time-stamping authority. Only its stamps count; may be repeated
    #[arg(long = "tsa-root", value_name = "FILE")]
    tsa_roots: Vec<PathBuf>,
    /// The date that the latest `ca rotate` gave. A later checkpoint as --witness says the same
    #[arg(long, value_name = "TIME")]
    revoked_before: Option<fabric_schemas::Timestamp>,
    /// The ledger of a `labfabric run`, whose receipts the file must contain
    #[arg(long, value_name = "FILE")]
    ledger: Option<PathBuf>,
    /// A folder of history, each of whose Parquet files a receipt must name by its digest
    #[arg(long, value_name = "DIR")]
    history: Option<PathBuf>,
    #[command(flatten)]
    partial: Partial,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

impl Verify {
    fn run(&self) -> Outcome {
        let ca_pem = read_text(&self.trust)?;
        let main = Verifier::new(&ca_pem);
        let mut main = main.map_err(|e| Failure::of_argument(e).about(self.trust.display()))?;
        for path in &self.tsa_roots {
            let trusted = main.trust_authorities(&read_text(path)?);
            trusted.map_err(|error| Failure::of_argument(error).about(path.display()))?;
        }
        main.revoke_before(self.revoked_before.unwrap_or_default());
        for path in &self.witnesses {
            main.witness(witness(path, &ca_pem)?);
        }
        let read_ledger = |path: &Path| {
            LedgerCheck::read(open(path)?).map_err(|why| Mistake::new(path.display(), why))
        };
        let mut audit = self.ledger.as_deref().map(read_ledger).transpose()?;
        let mut closed = ClosedFiles::default();
        let mut signatures = SignatureAudit::default();
        let mut note = |page: &Bundle| {
            signatures.find_signatures(page);
            audit.iter_mut().for_each(|audit| audit.page(page));
            closed.note(page);
        };
        for path in self.archived_files()? {
            let mut pages = read_pages(BufReader::new(open(&path)?));
            // The verifier remembers a fault in a page, and names it below.
            let read = pages
                .try_for_each(|page| page.inspect(&mut note).map(|page| drop(main.page(&page))));
            read.map_err(|error| Failure::from(error).about(path.display()))?;
        }
        let outcome =
            verify(open(&self.file)?, main, note).and_then(|verified| match verified.start.seq {
                last @ 1.. if self.archive.is_some() => {
                    let message = format!("the archive lacks receipts 1 to {last}");
                    Err(MhsError::new(Code::EvidenceTruncated, message)
                        .remedy("Name another member's archive folder."))
                }
                _ => Ok(verified),
            });
        let outcome = match (outcome, &audit) {
            (Ok(verified), Some(audit)) => {
                (audit.finish(&verified.endpoint_id)).map(|agreed| (verified, Some(agreed)))
            }
            (Err(error), Some(_)) => Err(error.detail("reasons", ["chain_invalid"])),
            (outcome, None) => outcome.map(|verified| (verified, None)),
        };
        let history = self
            .history
            .as_deref()
            .map(|folder| closed.check(folder))
            .transpose();
        let outcome = outcome.and_then(|verified| history.clone().map(|_| verified));
        let history = history.ok().flatten();
        let signatures = match &outcome {
            Ok((verified, _)) => self.check_signatures(signatures, verified),
            Err(_) => Ok(Vec::new()),
        };
        let outcome = outcome.and_then(|verified| signatures.clone().map(|_| verified));
        let signatures = signatures.unwrap_or_default();
        let is_partial = outcome.as_ref().is_ok_and(|(verified, _)| verified.partial);
        match (outcome, self.json) {
            (Ok((verified, agreed)), true) => {
                let mut result = json::to_value(&verified);
                result["valid"] = true.into();
                if let Some(agreed) = agreed {
                    result["ledger"] = json::to_value(&agreed);
                }
                if let Some((files, absent)) = history {
                    result["history"] = json!({"files": files, "absent": absent});
                }
                result["signatures"] = json::to_value(&signatures);
                output::json(&result);
            }
            (Ok((verified, agreed)), false) => {
                show(&verified, agreed);
                for it in &signatures {
                    output::line(format!("The run {} is signed: {it}.", it.signed.labels));
                }
                if let Some((files, absent)) = history {
                    let files = count(files, "file");
                    output::line(format!(
                        "Verified {files} of history. The record names {absent} more, which the folder lacks."
                    ));
                }
            }
            (Err(error), true) => {
                output::json(&json!({"valid": false, "error": Failure::from(error)}));
                return Ok(Exit::Refused);
            }
            (Err(error), false) => {
                return Err(
                    Failure::from(error).about(format!("{} does NOT verify", self.file.display()))
                );
            }
        }
        Ok(self.partial.exit(is_partial))
    }

    /// Reads the pages again if a run in them is signed, to compare it with what was signed.
    fn check_signatures(
        &self,
        mut audit: SignatureAudit,
        verified: &Verified,
    ) -> Result<Vec<CheckedSignature>, MhsError> {
        let gone = || {
            MhsError::new(
                Code::InvalidParams,
                "a file could not be read a second time",
            )
        };
        if !self.file.is_file() {
            // A pipe cannot be read again, so none of the receipts is at hand.
            return audit.finish(u64::MAX);
        }
        if audit.has_signatures() {
            let archived = self.archived_files().map_err(|_| gone())?;
            for path in archived.iter().chain([&self.file]) {
                for page in read_pages(BufReader::new(open(path).map_err(|_| gone())?)) {
                    audit.compare(&page?);
                }
            }
        }
        audit.finish(verified.start.seq + 1)
    }

    /// Those that end before the export starts, oldest first.
    fn archived_files(&self) -> Result<Vec<PathBuf>, Failure> {
        let Some(folder) = &self.archive else {
            return Ok(Vec::new());
        };
        let first_page = read_pages(BufReader::new(open(&self.file)?)).next();
        let cut = first_page.and_then(|page| page.ok()?.truncation);
        let start = cut.map_or(1, |cut| cut.first_retained_seq);
        let unreadable = |error| Mistake::new(folder.display(), format!("cannot list it: {error}"));
        let mut files = BTreeMap::new();
        for entry in folder.read_dir().map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let span = entry.file_name().to_str().and_then(archive_span);
            files.extend(
                span.filter(|(_, last)| *last < start)
                    .map(|span| (span, entry.path())),
            );
        }
        Ok(files.into_values().collect())
    }
}

fn open(path: &Path) -> Result<File, Mistake> {
    if path.is_dir() {
        return Err(Mistake::new(path.display(), "it is a folder; name a file"));
    }
    File::open(path).map_err(|e| Mistake::new(path.display(), format!("cannot read it: {e}")))
}

fn verify(
    file: File,
    mut verifier: Verifier,
    mut note: impl FnMut(&Bundle),
) -> Result<Verified, MhsError> {
    let bar = progress::of_bytes("verifying", file.metadata().map_or(0, |it| it.len()));
    for page in read_pages(BufReader::new(bar.wrap_read(file))) {
        verifier.page(&page.inspect(&mut note)?)?;
    }
    verifier.finish()
}

fn witness(path: &Path, ca_pem: &str) -> Result<Witness, Failure> {
    let subject = format!("the witness {}", path.display());
    // A checkpoint or a receipt is one small document. Anything else must be an export, of any size.
    let document = (read_text(path).ok()).and_then(|text| json::parse(text.as_bytes()).ok());
    if let Some(document) = document
        .as_ref()
        .filter(|it| it.get("checkpoint_version").is_some())
    {
        let checkpoint = serde_json::from_value(document.clone());
        let checkpoint = checkpoint.map_err(|error| Mistake::new(&subject, error))?;
        return Witness::checkpoint(&checkpoint, ca_pem)
            .map_err(|error| Failure::from(error).about(subject));
    }
    let receipt = document.and_then(|document| {
        let places = ["", "/result", "/receipts/0"].into_iter();
        let mut found = places.filter_map(|place| document.pointer(place));
        let is_export = document.get("bundle_version").is_some();
        found
            .find(|found| !is_export && found.get("receipt_id").is_some())
            .cloned()
    });
    let witness = match receipt {
        Some(receipt) => Witness::receipt(receipt),
        None => verify(open(path)?, Verifier::new(ca_pem)?, |_| {})
            .map(|earlier| Witness::export(&earlier)),
    };
    witness.map_err(|error| Failure::from(error).about(subject))
}

fn show(verified: &Verified, ledger: Option<LedgerSummary>) {
    let chain = match &verified.bench {
        Some(bench) => format!("{bench}'s chain at {}", verified.endpoint_id),
        None => verified.endpoint_id.to_string(),
    };
    let receipts = count(verified.receipts, "receipt");
    output::line(match verified.partial {
        true => format!("Verified only a part of {chain}: {receipts}."),
        false => format!("Verified {receipts} of {chain}."),
    });
    let mut facts = Vec::from_iter(verified.gaps.iter().map(|gap| ("PARTIAL", gap.clone())));
    if verified.archived && verified.bench.is_none() {
        let remedy = "to verify those files too, name their folder with --archive";
        facts.push(("ARCHIVED", remedy.to_owned()));
    }
    if !verified.sealed.is_empty() {
        let by_bench = (verified.sealed.iter()).map(|(bench, n)| format!("{n} by {bench}"));
        facts.push(("sealed", by_bench.collect::<Vec<_>>().join(", ")));
    }
    facts.push((
        "signed",
        match (&verified.signed_by, verified.unsealed) {
            (Some(name), _) => format!("all, by {name}"),
            (None, 0) => "only by the seals".to_owned(),
            (None, own) => format!(
                "no; nothing vouches for the cluster's own {}",
                count(own, "receipt")
            ),
        },
    ));
    facts.push((
        "witness",
        match (verified.witnesses, verified.end) {
            (0, End::Signed) => "none; only --witness holds against a member's own key".to_owned(),
            (0, _) => "none; only --witness can show that the end was not cut off".to_owned(),
            (found, _) => format!("{found} found unchanged"),
        },
    ));
    facts.extend(proofs::facts(verified));
    if let Some(ledger) = ledger {
        let (checked, outcome) = (count(ledger.checked, "receipt"), ledger.outcome);
        facts.push((
            "ledger",
            format!("{checked} found alike; its outcome is {outcome}"),
        ));
        if ledger.pending > 0 {
            let commands = count(ledger.pending, "command");
            facts.push((
                "UNSEEN",
                format!("the run did not see the end of {commands}"),
            ));
        }
    }
    facts.push(("head", verified.head.digest.to_string()));
    output::facts(facts);
}
