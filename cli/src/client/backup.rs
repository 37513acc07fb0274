//! `labfabric backup`.

use std::io::{self, BufReader};
use std::path::PathBuf;

use fabric_config::ControlConfig;
use fabric_control::{Contents, ControlError};
use fabric_schemas::{Code, MhsError};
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

fn failed(error: ControlError) -> Failure {
    MhsError::new(Code::Internal, error.to_string())
        .remedy("Nothing was saved.")
        .into()
}

impl Backup {
    pub async fn run(&self) -> Outcome {
        let mut interrupts = Interrupts::listen()?;
        let contents = tokio::select! {
            contents = self.save() => contents?,
            () = interrupts.next() => return Err(Failure::interrupted("interrupted", "Nothing was saved.")),
        };
        if self.connection.json {
            output::json(&contents);
        } else {
            let receipts = count(contents.head.seq, "receipt");
            output::line(format!(
                "Saved {} with {receipts} to {}.",
                contents.endpoint_id,
                self.out.display()
            ));
            output::note(
                "It holds the key of the facility's CA. Keep it secret, and off the members' machines.",
            );
        }
        if let Some(gaps) = contents.gaps() {
            output::note(format!("warning: {gaps}"));
        }
        Ok(Exit::Success)
    }

    async fn save(&self) -> Result<Contents, Failure> {
        let mut file = Staged::create_secret(&self.out)?;
        if let Some(config) = &self.config {
            let folder = ControlConfig::load(config)?.data_dir;
            let write = |part: Vec<u8>| file.write(&part).map_err(io::Error::other);
            block_in_place(|| fabric_control::back_up(&folder, write)).map_err(failed)?;
        } else {
            let mut backup = self.connection.client()?.backup().await?;
            while let Some(bytes) = backup.next_bytes().await? {
                file.write(&bytes)?;
            }
        }
        let written = BufReader::new(file.read_back()?);
        let contents = block_in_place(|| fabric_control::check_backup(written)).map_err(failed)?;
        if let Some(gaps) = contents
            .gaps()
            .filter(|_| contents.archived_missing > 0 && self.out.exists())
        {
            let remedy = "The older file may hold them, so it stays. Ask another member, or name a new file.";
            return Err(MhsError::new(Code::EvidenceTruncated, gaps)
                .remedy(remedy)
                .into());
        }
        file.commit().map(|()| contents)
    }
}
