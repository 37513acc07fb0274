//! A rolling upgrade between two real builds, under load.
//!
//! A facility starts on the old build, and its processes are replaced one at a time, as the runbook
//! says. Every command must complete, and the [checker](crate::check) must find no breach.

mod feature;
mod load;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use futures::future::join;

use self::load::Load;
use crate::check::judge;
use crate::facility::Host;
use crate::recovery::await_whole;
use crate::trial::{SIZE, Trial};
use crate::{binary, persist, timeline};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The git revision to upgrade from, which is built first
    #[arg(long, value_name = "REVISION", required_unless_present = "old_binary")]
    from: Option<String>,
    /// A labfabric to upgrade from, in place of a revision
    #[arg(long, value_name = "FILE", conflicts_with = "from")]
    old_binary: Option<PathBuf>,
    /// The labfabric to upgrade to [default: the one beside this program, which `cargo run` builds]
    #[arg(long, env = "LABFABRIC", value_name = "FILE")]
    labfabric: Option<PathBuf>,
    /// Decides the order of the processes, and the callers' commands
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Keep the folder and the timeline of a run that passes too
    #[arg(long)]
    keep: bool,
}

/// False if the upgrade failed.
pub async fn run(options: &Options) -> anyhow::Result<bool> {
    let old = match (&options.from, &options.old_binary) {
        (Some(revision), _) => binary::of_revision(revision)?,
        (None, given) => given.clone().context("give --from or --old-binary")?,
    };
    let new = (options.labfabric.clone()).map_or_else(binary::beside_this_one, Ok)?;
    // Copies, so that a build meanwhile cannot bring in a third version.
    let binaries = tempfile::tempdir()?;
    let copy = |from: &Path, name: &str| {
        let to = binaries.path().join(name);
        fs::copy(from, &to).with_context(|| format!("cannot copy {}", from.display()))?;
        anyhow::Ok(to)
    };
    let old = copy(&old, "old")?;
    let new = copy(&new, "new")?;

    let folder = tempfile::Builder::new().prefix("upgrade-").tempdir()?;
    let trial = match Trial::start(&old, folder.path(), SIZE).await {
        Ok(trial) => trial,
        Err(error) => return Err(error.context(format!("see {}", folder.keep().display()))),
    };
    let mut rng = fastrand::Rng::with_seed(options.seed);
    let mut order = SIZE.hosts();
    rng.shuffle(&mut order);
    let load = Load::new(&trial);
    let upgrade = async {
        let upgraded = upgrade_all(&trial, &load, &order, &new).await;
        load.stop();
        upgraded
    };
    let (upgraded, report) = join(upgrade, load.run(rng)).await;
    let observed = trial.conclude().await;
    let verdict = judge(&observed);

    print!("{report}{verdict}");
    println!("{} receipts are in the record", verdict.receipts);
    if let Err(error) = &upgraded {
        println!("the upgrade stopped: {error:#}");
    }
    let passed = upgraded.is_ok() && report.failures.is_empty() && verdict.breaches.is_empty();
    if !passed || options.keep {
        let folder = folder.keep();
        timeline::save(&folder, options.seed, &observed, &verdict)?;
        println!("timeline: {}", folder.join(timeline::FILE).display());
    }
    println!("{}", if passed { "passed" } else { "FAILED" });
    Ok(passed)
}

async fn upgrade_all(
    trial: &Trial,
    load: &Load<'_>,
    order: &[Host],
    new: &Path,
) -> anyhow::Result<()> {
    let facility = &*trial.facility;
    let before = feature::cluster_version(facility).await?;
    load.await_progress().await?;
    for (done, host) in order.iter().enumerate() {
        let restarted = restart(trial, load, *host, new).await;
        restarted.with_context(|| format!("after {host} was restarted"))?;
        println!("{host} runs the new build");
        load.await_progress().await?;
        if done + 1 < order.len() {
            feature::expect_held_back(facility, before, &order[..=done]).await?;
        }
    }
    feature::expect_active(facility, before).await?;
    load.await_progress().await
}

async fn restart(trial: &Trial, load: &Load<'_>, host: Host, new: &Path) -> anyhow::Result<()> {
    // A bench that stops cancels its doses, and switches off a supply that is being written to. So
    // the runbook has it stopped while it is idle. Its callers go on as soon as it is gone.
    let idle = load.keep_idle(host).await;
    let process = trial.facility.process(host);
    let old_pid = process.pid();
    process.restart_as(new);
    persist(|| async {
        ensure!(process.pid() != old_pid, "the old process has not ended");
        Ok(())
    })
    .await?;
    drop(idle);
    await_whole(trial).await.map(drop)
}
