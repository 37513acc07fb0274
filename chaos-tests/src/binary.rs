//! Finding or building the `labfabric` binary to test.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, ensure};
use fabric_fault_points::{EXIT_POWER_CUT, Order, VARIABLE};
use serde::Deserialize;

const WORK_TREE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const BUILD: [&str; 3] = ["build", "--package", "labfabric"];

/// The debug build beside this program. Under `cargo run` it is first brought up to date.
pub fn beside_this_one() -> anyhow::Result<PathBuf> {
    if env::var_os("CARGO").is_some() {
        output_of(cargo(Path::new(WORK_TREE)).args(BUILD))?;
    }
    Ok(env::current_exe()?.with_file_name("labfabric"))
}

/// A debug build of a git revision. It is kept in the target folder, so each is built once.
pub fn of_revision(revision: &str) -> anyhow::Result<PathBuf> {
    #[derive(Deserialize)]
    struct Folders {
        target_directory: PathBuf,
        build_directory: PathBuf,
    }
    let commit = format!("{revision}^{{commit}}");
    let commit = output_of(git().args(["rev-parse", "--verify", "--end-of-options", &commit]));
    let commit = commit.with_context(|| format!("`{revision}` names no commit"))?;
    let metadata = ["metadata", "--no-deps", "--format-version=1"];
    let metadata = output_of(cargo(Path::new(WORK_TREE)).args(metadata))?;
    let folders: Folders = serde_json::from_str(&metadata)?;
    let revisions = folders.target_directory.join("revisions");
    let binary = revisions.join(format!("labfabric-{commit}"));
    if binary.exists() {
        return Ok(binary);
    }

    fs::create_dir_all(&revisions)?;
    let source = tempfile::Builder::new()
        .prefix("source-")
        .tempdir_in(&revisions)?;
    let archive = source.path().join("source.tar");
    output_of(git().args(["archive", &commit, "--output"]).arg(&archive))?;
    // `-m` dates the files now. With the commit's date, cargo could take another revision's
    // crates for up to date.
    output_of(
        Command::new("tar")
            .arg("-xmf")
            .arg(&archive)
            .current_dir(&source),
    )?;
    // The shared build folder has the dependencies built already. A wrapper, even one that does
    // nothing, gives the revision's own crates other file names there than the work tree's.
    let target = source.path().join("target");
    output_of(
        cargo(source.path())
            .args(BUILD)
            .arg("--locked")
            .env("CARGO_BUILD_BUILD_DIR", folders.build_directory)
            .env("CARGO_TARGET_DIR", &target)
            .env("RUSTC_WORKSPACE_WRAPPER", "env"),
    )?;
    fs::rename(target.join("debug/labfabric"), &binary)?;
    Ok(binary)
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(WORK_TREE);
    git
}

fn cargo(workspace: &Path) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(workspace);
    // Build scripts watch what cargo sets for this package, and would all run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// Runs a command to its end. Its progress and its complaints go to this program's stderr.
fn output_of(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let ended = command.stderr(Stdio::inherit()).output();
    let ended = ended.with_context(|| format!("cannot run {program}"))?;
    ensure!(ended.status.success(), "{program} failed: {}", ended.status);
    Ok(String::from_utf8(ended.stdout)?.trim().to_owned())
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
