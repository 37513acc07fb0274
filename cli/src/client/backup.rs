//! `labfabric backup`.

use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;

use fabric_config::ControlConfig;
use fabric_control::Summary;
use fabric_evidence::lacking;
use fabric_schemas::{Code, Digest, Digester, MhsError};
use tokio::task::block_in_place;

use super::failure::{Exit, Outcome};
use super::interrupt::Interrupts;
use super::output::{self, count};
use super::staged::Staged;
use super::{Connection, Failure};

#[derive(clap::Args)]
pub struct Backup {
    /// Where to save it; a file that is there is replaced only by a backup that reads back whole
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
    /// Read the data folder of this stopped member, in place of asking a running cluster
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    pub connection: Connection,
}

fn failed(error: impl ToString) -> Failure {
    MhsError::new(Code::Internal, error.to_string())
        .remedy("Nothing was saved.")
        .into()
}

fn digest_of(mut file: impl BufRead) -> io::Result<Digest> {
    let mut digester = Digester::default();
    while let bytes @ [_, ..] = file.fill_buf()? {
        digester.add(bytes);
        let length = bytes.len();
        file.consume(length);
    }
    Ok(digester.finish())
}

impl Backup {
    pub async fn run(&self) -> Outcome {
        let mut interrupts = Interrupts::listen()?;
        let summary = tokio::select! {
            summary = self.save() => summary?,
            () = interrupts.next() => return Err(Failure::interrupted("interrupted", "Nothing was saved.")),
        };
        let contents = summary.contents();
        if self.connection.json {
            output::json(&contents);
        } else {
            let receipts = count(contents.head.seq, "receipt");
            output::line(format!(
                "Saved {} with {receipts} to {}.",
                contents.endpoint_id,
                self.out.display()
            ));
            if summary.is_encrypted {
                output::note("Only the facility's root.key opens it.");
            }
        }
        if !summary.is_encrypted {
            output::note(
                "warning: it is NOT encrypted, and holds the root key, because the members still do. \
                 Keep it secret. `labfabric ca rotate --take-from` ends that; see docs/keys.md",
            );
        }
        if let Some(gaps) = contents.gaps() {
            output::note(format!("warning: {gaps}"));
        }
        if !summary.pending.is_empty() {
            let more = match summary.more_pending {
                0 => String::new(),
                more => format!(", and likewise from {more} more"),
            };
            output::note(format!("warning: {}{more}", lacking(&summary.pending)));
        }
        Ok(Exit::Success)
    }

    async fn save(&self) -> Result<Summary, Failure> {
        let mut file = Staged::create_secret(&self.out)?;
        let summary = if let Some(config) = &self.config {
            let folder = ControlConfig::load(config)?.data_dir;
            let write = |part: Vec<u8>| file.write(&part).map_err(io::Error::other);
            block_in_place(|| fabric_control::back_up(&folder, write)).map_err(failed)?
        } else {
            let mut backup = self.connection.client()?.backup().await?;
            while let Some(bytes) = backup.next_bytes().await? {
                file.write(&bytes)?;
            }
            backup.summary()?
        };
        let written = BufReader::new(file.read_back()?);
        if block_in_place(|| digest_of(written)).map_err(failed)? != summary.digest {
            return Err(failed("the file does not read back as the member wrote it"));
        }
        let contents = summary.contents();
        if let Some(gaps) = contents
            .gaps()
            .filter(|_| contents.archived_missing > 0 && self.out.exists())
        {
            let remedy = "The older file may hold them, so it stays. Ask another member, or name a new file.";
            return Err(MhsError::new(Code::EvidenceTruncated, gaps)
                .remedy(remedy)
                .into());
        }
        file.commit().map(|()| summary)
    }
}
