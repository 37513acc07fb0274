//! `labfabric adapter`.

use std::path::{Path, PathBuf};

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

pub fn show(permissions: &Permissions, manifest: &str) {
    for (name, listed) in [
        ("environment", &permissions.environment),
        ("network", &permissions.network),
        ("devices", &permissions.devices),
        ("paths", &permissions.paths),
    ] {
        output::line(format!("  permissions.{name}: {listed:?}"));
    }
    warn_of_idle_entries(permissions, manifest);
}

pub fn warn_of_idle_entries(permissions: &Permissions, manifest: &str) {
    let folder = Path::new(".").join(manifest).with_file_name("");
    for entry in permissions.idle_entries(&folder) {
        output::note(format!("warning: in `permissions`, {entry}"));
    }
}
