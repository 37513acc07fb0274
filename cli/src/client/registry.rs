//! `labfabric registry`.

mod search;

use std::path::{Path, PathBuf};

use fabric_drivers::Profile;
use fabric_evidence::signer::Signer;
use fabric_registry::{Index, Record, Tested};
use fabric_source::Mistake;
use serde_json::json;

use super::failure::{Exit, Outcome};
use super::staged::Staged;
use super::{keys, output};

#[derive(clap::Args)]
pub struct Registry {
    #[command(subcommand)]
    verb: Verb,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// File a conformance report in a registry's folder, and write the records that follow from it
    Add {
        folder: PathBuf,
        report: PathBuf,
        /// The profile or adapter that the report is about: it gets a device and an adapter record
        #[arg(long, value_name = "FILE")]
        profile: Option<String>,
        /// Its licence
        #[arg(long, default_value = "unknown", requires = "profile")]
        license: String,
    },
    /// Add your detached signature to records
    Sign {
        #[arg(value_name = "FILE", required = true)]
        records: Vec<PathBuf>,
        /// The secret key, from `labfabric keygen`
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// Check a folder's records, and write its shards and index
    Build {
        folder: PathBuf,
        /// Sign the index with this secret key
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
        /// Why records are gone, for their tombstones
        #[arg(long)]
        reason: Option<String>,
    },
    /// Find records in one index or several
    Search(Box<search::Search>),
    /// Check every digest, signature and report of one index or several
    Verify {
        /// A folder or a URL
        #[arg(value_name = "INDEX", required = true)]
        indexes: Vec<String>,
        /// Accept only an index that this public key signed. Repeatable
        #[arg(long, value_name = "KEY")]
        signed_by: Vec<Signer>,
    },
    /// Print what was tested against what, in Markdown
    Matrix { index: String },
}

impl Registry {
    pub async fn run(&self) -> Outcome {
        match &self.verb {
            Verb::Add {
                folder,
                report,
                profile,
                license,
            } => {
                let profile = profile
                    .as_ref()
                    .map(|it| Profile::load(it, Path::new("")))
                    .transpose()?;
                let tested = profile.map(|it| {
                    it.description(it.physical_mode())
                        .map(|description| Tested {
                            digest: it.digest(),
                            family: it.protocol(),
                            description,
                            license,
                        })
                });
                let files = fabric_registry::add(folder, report, tested.transpose()?)?;
                self.say(
                    json!({"records": files}),
                    files.iter().map(|it| it.display().to_string()),
                );
            }
            Verb::Sign { records, key } => {
                let key = keys::read(key)?;
                for path in records {
                    let (mut record, mut staged) = (Record::read(path)?, Staged::create(path)?);
                    record.sign(&key);
                    staged.write(format!("{:#}\n", json!(record)).as_bytes())?;
                    staged.commit()?;
                }
                let signer = Signer(key.verifying_key());
                self.say(
                    json!({"signed_by": signer}),
                    [format!("signed by {signer}")],
                );
            }
            Verb::Build {
                folder,
                key,
                reason,
            } => {
                let key = key.as_deref().map(keys::read).transpose()?;
                let index = fabric_registry::build(folder, key.as_ref(), reason.as_deref()).await?;
                let (count, digest) = (index.records.len(), index.digest());
                let built = format!("built {digest}, with {}", output::count(count, "record"));
                self.say(json!({"index_digest": digest, "records": count}), [built]);
            }
            Verb::Search(search) => return search.run(self.json).await,
            Verb::Verify { indexes, signed_by } => return self.verify(indexes, signed_by).await,
            Verb::Matrix { index } => {
                let page = fabric_registry::matrix(&Index::open(index, &[]).await?, index).await?;
                page.lines().for_each(output::line);
            }
        }
        Ok(Exit::Success)
    }

    fn say(&self, document: serde_json::Value, lines: impl IntoIterator<Item = String>) {
        match self.json {
            true => output::json(&document),
            false => lines.into_iter().for_each(output::line),
        }
    }

    async fn verify(&self, indexes: &[String], signers: &[Signer]) -> Outcome {
        let (mut verdicts, mut lines) = (Vec::new(), Vec::new());
        let mut exit = Exit::Success;
        for named in indexes {
            let check = async {
                let index = Index::open(named, signers).await?;
                let (count, trust) = (
                    output::count(index.records.len(), "record"),
                    index.trust(&index.own).await,
                );
                let summary = format!(
                    "{named}: {count} of {} hold; the index is {trust}, {}",
                    index.own.id(),
                    index.digest()
                );
                Ok::<_, Mistake>((index.faults().await, summary, Some(trust)))
            };
            let (faults, summary, trust) = check
                .await
                .unwrap_or_else(|it| (vec![it.to_string()], String::new(), None));
            if faults.is_empty() {
                lines.push(summary);
            } else {
                lines.extend(faults.iter().map(|fault| format!("INVALID {fault}")));
                exit = Exit::Refused;
            }
            verdicts.push(json!({"index": named, "valid": faults.is_empty(), "trust": trust, "faults": faults}));
        }
        self.say(json!({"indexes": verdicts}), lines);
        Ok(exit)
    }
}
