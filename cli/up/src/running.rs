//! Finding a bench of an `up` that is running, from where its user stands.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use fabric_config::BenchConfig;
use fabric_schemas::Name;

use crate::layout::{ADAPTER_KEY, BENCH_FILE, SIZE_FILE, bench_name};

/// The file of a bench of the `up` in `dir`. With no `dir`, it is the `up` that runs in the working
/// folder, above it, or directly inside it.
pub fn bench_file(dir: Option<&Path>, bench: Option<&Name>) -> anyhow::Result<PathBuf> {
    let dir = dir.map_or_else(nearby, |dir| Ok(dir.to_owned()))?;
    let bench = bench.map_or_else(|| bench_name(0), Name::to_string);
    let file = dir.join(&bench).join(BENCH_FILE);
    ensure!(
        file.exists(),
        "{} has no bench {bench} of `labfabric up`",
        dir.display()
    );
    Ok(file)
}

fn nearby() -> anyhow::Result<PathBuf> {
    let is_running = |dir: &PathBuf| {
        let bench = dir.join(bench_name(0)).join(BENCH_FILE);
        dir.join(SIZE_FILE).exists()
            && BenchConfig::load(&bench).map_or(true, |it| fabric_node::is_running(&it.data_dir))
    };
    let here = env::current_dir()?;
    let inside = fs::read_dir(&here).into_iter().flatten().flatten();
    let mut found = Vec::from_iter(inside.map(|it| it.path()).filter(is_running));
    found.extend(here.ancestors().map(Path::to_owned).find(is_running));
    found.sort();
    match &found[..] {
        [only] => Ok(only.clone()),
        [] => bail!(
            "no `labfabric up` is running in this folder, above it or directly inside it; name \
             its folder with `--dir`, or an installed bench's file with `--config`"
        ),
        several => bail!("`labfabric up` is running in each of {several:?}; choose with `--dir`"),
    }
}

/// Where the key is kept that signs a bench's adapters. The benches of one `up` share it, because
/// an adapter has only one signature.
pub fn adapter_key(config: &BenchConfig) -> PathBuf {
    let above = config.path.ancestors().nth(2);
    let facility = above.filter(|dir| dir.join(SIZE_FILE).exists());
    facility.unwrap_or(&config.data_dir).join(ADAPTER_KEY)
}
