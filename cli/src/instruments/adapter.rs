//! `labfabric adapter`.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use fabric_config::Source;
use fabric_drivers::{Permissions, generate_key};

use crate::client::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an Ed25519 key, in a file that does not exist yet
    Keygen { file: PathBuf },
    /// Sign a manifest and the files that it lists, and print the line for the bench's file
    Sign {
        #[arg(value_name = "FILE")]
        manifest: String,
        /// The private key, as PKCS #8 in PEM
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Keygen { file } => {
            let key = generate_key().map_err(anyhow::Error::msg)?;
            let created = OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&file);
            let written = created.and_then(|mut it| it.write_all(key.as_bytes()));
            written.with_context(|| format!("cannot create {}", file.display()))?;
            output::note("Keep this key away from the benches: they run whatever it signs.");
        }
        Command::Sign { manifest, key } => {
            let key = Source::read(&key, File::open(&key))?;
            let signed_by = super::load(&manifest)?.sign(&key.text);
            let signed_by = signed_by.map_err(|why| anyhow!("{manifest}: {why}"))?;
            output::line(format!("signed_by = \"{signed_by}\""));
        }
    }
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
