//! `labfabric evidence checkpoint`.

use std::path::PathBuf;

use fabric_evidence::lacking;
use fabric_facade::methods::TakeCheckpoint;
use fabric_schemas::json;

use super::Connection;
use super::failure::{Exit, Outcome};
use super::output::{self, count};
use super::staged::Staged;

#[derive(clap::Args)]
pub struct Take {
    /// Where to save it. Keep it out of the facility's reach
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    pub connection: Connection,
}

impl Take {
    pub async fn run(&self) -> Outcome {
        let (client, mut file) = (self.connection.client()?, Staged::create(&self.out)?);
        let taken = client.send(TakeCheckpoint {}).await?;
        file.write(format!("{}\n", json::to_raw(&taken.checkpoint)).as_bytes())?;
        file.commit()?;
        if self.connection.json {
            output::json(&taken);
        } else {
            let head = taken.checkpoint.statement.head;
            output::line(format!(
                "Saved a checkpoint after {} to {}.",
                count(head.seq, "receipt"),
                self.out.display()
            ));
            output::facts([("head", head.digest.to_string())]);
        }
        if !taken.pending.is_empty() {
            output::note(format!("warning: {}", lacking(&taken.pending)));
        }
        Ok(Exit::Success)
    }
}
