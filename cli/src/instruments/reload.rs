//! `labfabric reload`: through the bench's own endpoint, so it needs no cluster.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use fabric_config::{BenchConfig, Source};
use fabric_facade::client::Client;
use fabric_node::LOCAL_TOKEN_FILE;
use fabric_schemas::MhsError;
use serde_json::json;

use crate::client::output;

/// Room for a slow stop of a device that is removed.
const DEADLINE_MS: u64 = 60_000;

#[derive(clap::Args)]
pub struct Options {
    /// The file that the bench was started with
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let config = BenchConfig::load(&options.config)?;
    let path = config.data_dir.join(LOCAL_TOKEN_FILE);
    let token = Source::read(&path, File::open(&path))?.text;
    ensure!(
        fabric_node::is_running(&config.data_dir),
        "no bench is running on this file's `data_dir`"
    );
    let refused = |error: MhsError| anyhow!("{}\n{}", error.message, error.remediation);
    let address = format!("http://{}", config.listen);
    let client = Client::new(&[address], Some(token.trim()), None).map_err(refused)?;
    let reloaded = client
        .call("x-fabric.bench.reload", json!({"deadline_ms": DEADLINE_MS}))
        .await;
    let reloaded = reloaded.map_err(refused)?;
    if options.json {
        output::json(&reloaded);
        return Ok(());
    }
    let changes = ["added", "changed", "removed", "sent_to_safe_state"]
        .into_iter()
        .flat_map(|verb| {
            let devices = reloaded[verb].as_array().into_iter().flatten();
            let verb = verb.replace('_', " ");
            devices.map(move |device| format!("{verb}: {}", device.as_str().unwrap_or_default()))
        });
    let changes: Vec<_> = changes.collect();
    changes.iter().for_each(output::line);
    if changes.is_empty() {
        output::line("nothing has changed");
    }
    if reloaded["cluster_knows"] == false {
        output::note(
            "warning: the cluster will list the changes once it is in touch and has a quorum",
        );
    }
    Ok(())
}
