//! Finding the `labfabric` binary to test.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use fabric_fault_points::{EXIT_POWER_CUT, Order, VARIABLE};

/// The debug build beside this program. Under `cargo run` it is first brought up to date.
pub fn beside_this_one() -> anyhow::Result<PathBuf> {
    if let Some(cargo) = env::var_os("CARGO") {
        let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/../Cargo.toml");
        let mut build = Command::new(cargo);
        build.args([
            "build",
            "--package",
            "labfabric",
            "--manifest-path",
            manifest,
        ]);
        // Build scripts watch what cargo sets for this package, and would all run again.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                build.env_remove(&name);
            }
        }
        ensure!(build.status()?.success(), "labfabric did not build");
    }
    Ok(env::current_exe()?.with_file_name("labfabric"))
}

/// Without them, a run would pass with half of its faults missing.
pub fn expect_fault_points(binary: &Path) -> anyhow::Result<()> {
    let shown = binary.display();
    let ended = Command::new(binary)
        .arg("--version")
        .env(VARIABLE, Order::PowerCut.to_string())
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {shown}; `cargo build` makes it"))?;
    ensure!(
        ended.status.code() == Some(EXIT_POWER_CUT),
        "{shown} has no fault points; only a build with debug assertions does"
    );
    Ok(())
}
