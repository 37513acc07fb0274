//! `labfabric evidence export` and `labfabric evidence verify`.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use fabric_schemas::evidence::{Verified, Verifier, Witness, read_pages};
use fabric_schemas::source::Mistake;
use fabric_schemas::{Digest, MhsError, Name, json};
use serde::Serialize;
use serde_json::json;

use super::connection::read_text;
use super::directory::Directory;
use super::failure::{Exit, Outcome};
use super::interrupt::Interrupts;
use super::output::{self, count, word};
use super::staged::Staged;
use super::{Connection, Failure};

#[derive(clap::Subcommand)]
pub enum Evidence {
    /// Save the whole history, signed, one page of JSON to a line
    Export(Export),
    /// Check an export's chains and signatures, offline
    Verify(Verify),
}

impl Evidence {
    pub fn json(&self) -> bool {
        match self {
            Self::Export(export) => export.connection.json,
            Self::Verify(verify) => verify.json,
        }
    }

    pub async fn run(&self) -> Outcome {
        match self {
            Self::Export(export) => export.run().await,
            Self::Verify(verify) => verify.run(),
        }
    }
}

#[derive(clap::Args)]
pub struct Export {
    /// Where to save it; a file that is there is replaced only by a complete export
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
    /// Export the chain that this device's bench keeps, in place of the facility's
    #[arg(short, long)]
    device: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Default, Serialize)]
struct Exported {
    file: String,
    pages: u64,
    receipts: usize,
    head_digest: Option<Digest>,
    pending: Vec<Name>,
}

impl Export {
    async fn run(&self) -> Outcome {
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
            output::line(format!("Saved {receipts} to {}.", exported.file));
            output::facts([("head", word(&exported.head_digest))]);
        }
        if !exported.pending.is_empty() {
            output::note(format!("warning: {}", lacking(&exported.pending)));
        }
        Ok(Exit::Success)
    }

    async fn save(&self) -> Result<Exported, Failure> {
        let client = self.connection.client()?;
        let mut file = Staged::create(&self.out)?;
        let device = match &self.device {
            Some(name) => Some(Directory::fetch(&client).await?.find(name)?),
            None => None,
        };
        let mut exported = Exported {
            file: self.out.display().to_string(),
            ..Exported::default()
        };
        let mut export = client.export(device);
        while let Some(page) = export.next_page().await? {
            // In JSON a bare line break is only layout.
            file.write((page.text.get().replace(['\r', '\n'], " ") + "\n").as_bytes())?;
            exported.pages += 1;
            exported.receipts += page.bundle.receipts.len();
            exported.head_digest = Some(page.bundle.head_digest);
            exported.pending = page.bundle.fabric.pending;
        }
        file.commit()?;
        Ok(exported)
    }
}

fn lacking(pending: &[Name]) -> String {
    let benches = word(&pending);
    format!("{benches} could not be asked, so the newest receipts from there may be missing")
}

#[derive(clap::Args)]
pub struct Verify {
    /// An export, or one saved result of mhs.evidence.export
    file: PathBuf,
    /// The facility's CA certificate, from a place that you trust
    #[arg(long, value_name = "CA_FILE")]
    trust: PathBuf,
    /// A receipt or an earlier export that the file must contain; may be repeated
    #[arg(long = "witness", value_name = "FILE")]
    witnesses: Vec<PathBuf>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

impl Verify {
    fn run(&self) -> Outcome {
        let ca_pem = read_text(&self.trust)?;
        let verifier = || {
            Verifier::new(&ca_pem).map_err(|e| Failure::of_argument(e).about(self.trust.display()))
        };
        let mut main = verifier()?;
        for path in &self.witnesses {
            main.witness(witness(path, verifier()?)?);
        }
        match (verify(open(&self.file)?, main), self.json) {
            (Ok(verified), true) => {
                let mut result = json::to_value(&verified);
                result["valid"] = true.into();
                output::json(&result);
            }
            (Ok(verified), false) => show(&verified),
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
        Ok(Exit::Success)
    }
}

fn open(path: &Path) -> Result<File, Mistake> {
    if path.is_dir() {
        return Err(Mistake::new(path.display(), "it is a folder; name a file"));
    }
    File::open(path).map_err(|e| Mistake::new(path.display(), format!("cannot read it: {e}")))
}

fn verify(file: File, mut verifier: Verifier) -> Result<Verified, MhsError> {
    for page in read_pages(BufReader::new(file)) {
        verifier.page(&page?)?;
    }
    verifier.finish()
}

fn witness(path: &Path, verifier: Verifier) -> Result<Witness, Failure> {
    let subject = format!("the witness {}", path.display());
    // A receipt is one small document. Anything else must be an export, of any size.
    let document = (read_text(path).ok()).and_then(|text| json::parse(text.as_bytes()).ok());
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
        None => verify(open(path)?, verifier).map(|earlier| Witness::export(&earlier)),
    };
    witness.map_err(|error| Failure::from(error).about(subject))
}

fn show(verified: &Verified) {
    let chain = match &verified.bench {
        Some(bench) => format!("{bench}'s chain at {}", verified.endpoint_id),
        None => verified.endpoint_id.to_string(),
    };
    let receipts = count(verified.receipts, "receipt");
    output::line(format!("Verified {receipts} of {chain}."));
    let mut facts = Vec::new();
    if verified.partial {
        let (first, last) = (verified.start.seq + 1, verified.head.seq);
        let rest = if verified.more {
            ", and more followed"
        } else {
            ""
        };
        facts.push((
            "PARTIAL",
            format!("it holds only receipts {first} to {last}{rest}"),
        ));
    }
    if !verified.pending.is_empty() {
        facts.push(("PENDING", lacking(&verified.pending)));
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
        match verified.witnesses {
            0 => "none; only --witness can show that the end was not cut off".to_owned(),
            found => format!("{found} found unchanged"),
        },
    ));
    facts.push(("head", verified.head.digest.to_string()));
    output::facts(facts);
}
