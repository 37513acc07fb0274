//! `labfabric reload`: through the bench's own endpoint, so it needs no cluster.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use fabric_config::{BenchConfig, Source};
use fabric_facade::client::Client;
use fabric_facade::methods::{ReloadBench, ReloadedBench};
use fabric_facade::{Document, IntoRequest};
use fabric_node::LOCAL_TOKEN_FILE;
use fabric_schemas::MhsError;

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

pub fn refused(error: MhsError) -> anyhow::Error {
    anyhow!("{}\n{}", error.message, error.remediation)
}

/// A client of the running bench's own endpoint.
pub fn connect(config: &BenchConfig) -> anyhow::Result<Client> {
    let path = config.data_dir.join(LOCAL_TOKEN_FILE);
    let token = Source::read(&path, File::open(&path))?.text;
    ensure!(
        fabric_node::is_running(&config.data_dir),
        "no bench is running on this file's `data_dir`"
    );
    let address = format!("http://{}", config.listen);
    Client::new(&[address], Some(token.trim()), None).map_err(refused)
}

pub async fn reload(bench: &Client) -> anyhow::Result<Document<ReloadedBench>> {
    let request = ReloadBench {}.deadline_ms(DEADLINE_MS).verbatim();
    bench.send(request).await.map_err(refused)
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let reloaded = reload(&connect(&BenchConfig::load(&options.config)?)?).await?;
    show(&reloaded, options.json);
    Ok(())
}

pub fn show(reloaded: &Document<ReloadedBench>, as_json: bool) {
    if as_json {
        return output::json(reloaded);
    }
    let lists = [
        ("added", &reloaded.added),
        ("changed", &reloaded.changed),
        ("removed", &reloaded.removed),
        ("sent to safe state", &reloaded.sent_to_safe_state),
    ];
    let changes = lists.into_iter().flat_map(|(verb, devices)| {
        devices
            .iter()
            .map(move |device| format!("{verb}: {device}"))
    });
    let changes: Vec<_> = changes.collect();
    changes.iter().for_each(output::line);
    if changes.is_empty() {
        output::line("nothing has changed");
    }
    if !reloaded.cluster_knows {
        output::note(
            "warning: the cluster will list the changes once it is in touch and has a quorum",
        );
    }
}
