//! `labfabric adapter`.

use std::path::PathBuf;

use anyhow::anyhow;
use fabric_drivers::Permissions;

use crate::client::{keys, output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Sign a manifest and the files that it lists, and print the line for the bench's file
    Sign {
        #[arg(value_name = "FILE")]
        manifest: String,
        /// The secret key, from `labfabric keygen`
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let Command::Sign { manifest, key } = command;
    let signed_by = super::load(&manifest)?.sign(&keys::read(&key)?);
    let signed_by = signed_by.map_err(|why| anyhow!("{manifest}: {why}"))?;
    output::line(format!("signed_by = \"{signed_by}\""));
    Ok(())
}

pub fn show(permissions: &Permissions) {
    for (name, listed, standing) in [
        ("environment", &permissions.environment, "enforced"),
        ("network", &permissions.network, "NOT enforced"),
        ("devices", &permissions.devices, "NOT enforced"),
        ("paths", &permissions.paths, "NOT enforced"),
    ] {
        output::line(format!("  {name} ({standing}): {listed:?}"));
    }
}
