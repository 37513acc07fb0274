//! `labfabric artifact`.

use std::path::PathBuf;

use fabric_facade::client::Client;
use fabric_facade::methods::Hello;
use fabric_schemas::{DeviceId, Digest};
use serde_json::json;

use super::directory::Directory;
use super::failure::{Exit, Outcome};
use super::staged::Staged;
use super::{Connection, Failure, output};

#[derive(clap::Args)]
pub struct Artifact {
    /// The device whose receipt names it. One that has left is named as BENCH/DEVICE or by its id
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
        let device = self.device(&client).await?;
        let staged = Staged::create(&self.out)?;
        let saved = client.save_artifact(&device, self.digest, || staged.start_over());
        let size = saved.await?.metadata().map_or(0, |it| it.len() as usize);
        staged.commit()?;
        let file = self.out.display().to_string();
        match self.connection.json {
            true => output::json(&json!({"file": file, "digest": self.digest, "size_bytes": size})),
            false => output::line(format!("Saved {} to {file}.", output::count(size, "byte"))),
        }
        Ok(Exit::Success)
    }

    /// An artifact outlasts its device, so only a bare name needs the device to be there.
    async fn device(&self, client: &Client) -> Result<DeviceId, Failure> {
        if let Ok(id) = self.device.parse() {
            return Ok(id);
        }
        let endpoint = client.send(Hello::default()).await?.endpoint_id;
        match format!("{endpoint}/{}", self.device).parse::<DeviceId>() {
            Ok(id) if self.device.contains('/') => Ok(id),
            _ => Directory::fetch(client).await?.find(&self.device),
        }
    }
}
