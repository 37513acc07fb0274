//! `labfabric profile replay`: a transcript, in the place of its instrument.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use fabric_config::Source;
use fabric_drivers::transcript::{Playback, Transcript};

use crate::client::output;

#[derive(clap::Args)]
pub struct Options {
    /// A transcript, from `profile probe --save` or written by hand
    #[arg(value_name = "FILE")]
    transcript: PathBuf,
    /// Where it listens
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// Be a serial port of this name instead
    #[arg(long, value_name = "PATH", conflicts_with = "listen")]
    pty: Option<PathBuf>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (path, ended) = (&options.transcript, crate::on_signal()?);
    let transcript = Transcript::parse(&Source::read(path, File::open(path))?)?;
    let report = |request: &str| output::note(format!("the transcript has no answer to {request}"));
    let playback = match &options.pty {
        Some(link) => Playback::on_pty(transcript, link, report),
        None => Playback::on_socket(transcript, options.listen, report).await,
    };
    let playback = playback.with_context(|| format!("{} cannot be played", path.display()))?;
    output::line(playback.address.to_string());
    ended.cancelled().await;
    for command in playback.unused() {
        output::note(format!("never sent: {command}"));
    }
    let unknown = playback.unknown().len();
    ensure!(
        unknown == 0,
        "requests that the transcript lacks: {unknown}"
    );
    Ok(())
}
