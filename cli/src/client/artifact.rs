//! `labfabric artifact`.

use std::path::PathBuf;

use fabric_schemas::Digest;
use serde_json::json;

use super::directory::Directory;
use super::failure::{Exit, Outcome};
use super::staged::Staged;
use super::{Connection, output};

#[derive(clap::Args)]
pub struct Artifact {
    /// The device whose receipt names it
    device: String,
    /// Its digest, sha256:…
    digest: Digest,
    /// Where to save it, once it matches its digest
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    pub connection: Connection,
}

impl Artifact {
    pub async fn run(&self) -> Outcome {
        let client = self.connection.client()?;
        let device = Directory::fetch(&client).await?.find(&self.device)?;
        let bytes = client.artifact(&device, self.digest).await?;
        let mut file = Staged::create(&self.out)?;
        file.write(&bytes)?;
        file.commit()?;
        let (file, size) = (self.out.display().to_string(), bytes.len());
        match self.connection.json {
            true => output::json(&json!({"file": file, "digest": self.digest, "size_bytes": size})),
            false => output::line(format!("Saved {} to {file}.", output::count(size, "byte"))),
        }
        Ok(Exit::Success)
    }
}
