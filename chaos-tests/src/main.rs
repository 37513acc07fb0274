//! The command line of fault runs and of the benchmark.

mod simulate;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context;
use chaos_tests::check::{Observed, Verdict, judge};
use chaos_tests::tally::Tally;
use chaos_tests::trial::{SIZE, Trial};
use chaos_tests::{binary, speed, timeline, upgrade};
use clap::{Parser, value_parser};
use futures::StreamExt;
use tokio::runtime::Builder;

/// Runs a real facility under seeded faults, and checks its promises.
#[derive(Parser)]
enum Command {
    /// Run one seed or several. Exit 1 if a promise was broken
    Run(Options),
    /// Run the cores of a facility on virtual time. A seed repeats exactly
    Simulate(simulate::Options),
    /// Measure a release build beside etcd, and print a table
    Speed(speed::Options),
    /// Upgrade a loaded facility from an older build, one process at a time. Exit 1 if a command fails
    Upgrade(upgrade::Options),
}

#[derive(clap::Args)]
struct Options {
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many seeds
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..))]
    seeds: u64,
    /// How long each seed's faults last, such as 30, 30s or 5m
    #[arg(long, default_value = "30s", value_parser = duration)]
    duration: Duration,
    /// How many facilities run at once
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=64))]
    jobs: u8,
    /// A debug build of labfabric [default: the one beside this program, which `cargo run` builds]
    #[arg(long, env = "LABFABRIC", value_name = "FILE")]
    labfabric: Option<PathBuf>,
    /// Keep the folder and the timeline of seeds that pass too
    #[arg(long)]
    keep: bool,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let (number, unit_s) = match text.strip_suffix('m') {
        Some(minutes) => (minutes, 60),
        None => (text.strip_suffix('s').unwrap_or(text), 1),
    };
    let seconds = number
        .parse::<u64>()
        .ok()
        .and_then(|n| n.checked_mul(unit_s));
    let seconds = seconds.filter(|seconds| (1..=3600).contains(seconds));
    (seconds.map(Duration::from_secs)).ok_or("expected from 1s to 60m, such as 30s")
}

fn main() -> anyhow::Result<ExitCode> {
    let command = Command::parse();
    let mut runtime = match &command {
        Command::Run(_) | Command::Upgrade(_) => Builder::new_multi_thread(),
        // The load generator takes one core at most from what it measures.
        Command::Speed(_) => Builder::new_current_thread(),
        Command::Simulate(options) => return Ok(ExitCode::from(u8::from(!simulate::run(options)))),
    };
    let work = async {
        match &command {
            Command::Run(options) => run_all(options).await,
            Command::Upgrade(options) => upgrade::run(options).await,
            Command::Simulate(_) => unreachable!("it needs no runtime"),
            Command::Speed(options) => speed::run(options).await.map(|()| true),
        }
    };
    runtime.enable_all().build()?.block_on(async {
        // Returning drops every facility, which kills even the processes that are stopped.
        tokio::select! {
            passed = work => Ok(ExitCode::from(u8::from(!passed?))),
            _ = tokio::signal::ctrl_c() => Ok(ExitCode::from(130)),
        }
    })
}

async fn run_all(options: &Options) -> anyhow::Result<bool> {
    let built = (options.labfabric.clone()).map_or_else(binary::beside_this_one, Ok)?;
    binary::expect_fault_points(&built)?;
    // A copy, so that a build meanwhile cannot put two versions into one facility.
    let scratch = tempfile::tempdir()?;
    let binary = scratch.path().join("labfabric");
    fs::copy(&built, &binary).with_context(|| format!("cannot copy {}", built.display()))?;

    let (began, mut tally, mut failed) = (Instant::now(), Tally::default(), Vec::new());
    let seeds = (options.seed..=u64::MAX).take(options.seeds.try_into()?);
    let runs = futures::stream::iter(seeds).map(|seed| {
        let run = run_seed(binary.clone(), seed, options.duration, options.keep);
        async move { (seed, tokio::spawn(run).await) }
    });
    let mut runs = runs.buffer_unordered(options.jobs.into());
    while let Some((seed, outcome)) = runs.next().await {
        match outcome.unwrap_or_else(|panic| Err(panic.into())) {
            Ok((observed, verdict)) => {
                tally.add(&observed, &verdict);
                failed.extend((!verdict.breaches.is_empty()).then_some(seed));
            }
            Err(error) => {
                println!("seed {seed}: FAILED to run: {error:#}");
                failed.push(seed);
            }
        }
    }
    let (seconds, took) = (options.duration.as_secs(), began.elapsed().as_secs());
    let passed = options.seeds - failed.len() as u64;
    println!(
        "{tally}\n{passed} of {} seeds of {seconds} s passed, in {took} s.",
        options.seeds
    );
    for seed in &failed {
        println!("Again: cargo run -p chaos-tests -- run --seed {seed} --duration {seconds}s");
    }
    Ok(failed.is_empty())
}

async fn run_seed(
    binary: PathBuf,
    seed: u64,
    duration: Duration,
    keep: bool,
) -> anyhow::Result<(Observed, Verdict)> {
    let (began, prefix) = (Instant::now(), format!("chaos-{seed}-"));
    let folder = tempfile::Builder::new().prefix(&prefix).tempdir()?;
    let trial = match Trial::start(&binary, folder.path(), SIZE).await {
        Ok(trial) => trial,
        Err(error) => return Err(error.context(format!("see {}", folder.keep().display()))),
    };
    let observed = trial.run(seed, duration).await;
    let judging = tokio::task::spawn_blocking(|| (judge(&observed), observed));
    let (verdict, observed) = judging.await?;
    let (calls, took) = (observed.calls.len(), began.elapsed().as_secs());
    let is_broken = !verdict.breaches.is_empty();
    let word = if is_broken { "FAILED" } else { "passed" };
    print!("seed {seed}: {word} ({calls} calls, {took} s)\n{verdict}");
    if is_broken || keep {
        leave_timeline(&folder.keep(), seed, &observed, &verdict)?;
    }
    Ok((observed, verdict))
}

fn leave_timeline(
    folder: &Path,
    seed: u64,
    observed: &Observed,
    verdict: &Verdict,
) -> anyhow::Result<()> {
    timeline::save(folder, seed, observed, verdict)?;
    println!("  timeline: {}", folder.join(timeline::FILE).display());
    Ok(())
}
