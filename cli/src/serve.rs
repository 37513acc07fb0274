//! `labfabric control` and `labfabric node`: one process of a facility.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;
use fabric_config::{BenchConfig, ControlConfig, Source};
use fabric_schemas::SAFETY_NOTICE;
use fabric_telemetry::{Process, Telemetry};
use fabric_trust::spare::load_key;
use fabric_trust::{Identity, JoinToken};
use fabric_up::{AddressInUse, JOIN_TOKEN_VARIABLE};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use crate::shell;

#[derive(clap::Args)]
pub struct Options {
    /// The configuration file. `labfabric validate` checks one and starts nothing
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// To join: a file with a token from `join-token` or `bench replace`. Or set LABFABRIC_JOIN_TOKEN
    #[arg(long, value_name = "FILE")]
    join_token_file: Option<PathBuf>,
}

pub async fn control(options: Options, cancel: CancellationToken) -> anyhow::Result<()> {
    let config = ControlConfig::load(&options.config)?;
    let token = options.join_token(&config.data_dir)?;
    shell::remark(SAFETY_NOTICE);
    let telemetry = observe("labfabric-control", &config.data_dir, token.as_ref())?;
    let outcome = fabric_control::run(config, token, cancel).await;
    block_in_place(|| telemetry.finish());
    outcome.map_err(|error| failure(error.is_address_in_use(), &error))
}

pub async fn node(options: Options, cancel: CancellationToken) -> anyhow::Result<()> {
    let config = BenchConfig::load(&options.config)?;
    let token = options.join_token(&config.data_dir)?;
    shell::remark(SAFETY_NOTICE);
    let (reload, reloads) = mpsc::channel(1);
    let mut hangup = signal(SignalKind::hangup())?;
    tokio::spawn(
        async move { while hangup.recv().await.is_some() && reload.send(()).await.is_ok() {} },
    );
    let telemetry = observe("labfabric-node", &config.data_dir, token.as_ref())?;
    let outcome = fabric_node::run(config, token, reloads, cancel).await;
    block_in_place(|| telemetry.finish());
    outcome.map_err(|error| failure(error.is_address_in_use(), &error))
}

/// A process that has no name is about to say why it cannot start.
fn observe(
    service: &'static str,
    data_dir: &Path,
    token: Option<&JoinToken>,
) -> anyhow::Result<Telemetry> {
    let joined = load_key(data_dir, Identity::load).ok().flatten();
    let (facility, name) = match (&joined, token) {
        (Some(identity), _) => (identity.facility().as_str(), identity.name().as_str()),
        (None, Some(token)) => (token.facility.as_str(), token.name.as_str()),
        (None, None) => ("", ""),
    };
    Ok(Telemetry::start(&Process {
        service,
        facility,
        name,
    })?)
}

fn failure(is_address_in_use: bool, error: &dyn std::error::Error) -> anyhow::Error {
    match is_address_in_use {
        true => AddressInUse(error.to_string()).into(),
        false => anyhow::Error::msg(error.to_string()),
    }
}

impl Options {
    fn join_token(&self, data_dir: &Path) -> anyhow::Result<Option<JoinToken>> {
        let source = match (&self.join_token_file, env::var(JOIN_TOKEN_VARIABLE)) {
            // A spent token's file may be deleted while a service's command line still names it.
            (Some(path), _) if !path.exists() && load_key(data_dir, Identity::load)?.is_some() => {
                return Ok(None);
            }
            (Some(path), _) => Source::read(path, File::open(path))?,
            (None, Ok(text)) if !text.is_empty() => Source::new(JOIN_TOKEN_VARIABLE, &text),
            (None, _) => return Ok(None),
        };
        Ok(Some(source.text.trim().parse().context(source.name)?))
    }
}
