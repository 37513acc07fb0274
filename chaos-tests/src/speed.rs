//! The benchmark: a facility and etcd in turn, under one load generator.

mod cost;
mod crowd;
mod etcd;
mod floor;
mod history;
mod lab;
mod load;
mod program;
mod race;
mod readings;
mod scale;
mod steps;
mod table;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, ensure};
use clap::{ValueEnum, value_parser};

#[derive(clap::Args)]
pub struct Options {
    /// Where the data goes, for the length of the run. It needs about 20 GB on a real disk
    #[arg(long, default_value = "target")]
    dir: PathBuf,
    /// Which parts to run [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// How often each comparison is made
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    /// How long each side of a round lasts
    #[arg(long, default_value_t = 3000, value_parser = value_parser!(u64).range(100..=600_000))]
    round_ms: u64,
    /// The length of the long history. The short one is a tenth of it
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(100..))]
    receipts: u64,
    /// How many fields one bench samples each second
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u16).range(1..=10_000))]
    fields: u16,
    /// How many days of readings the larger store has
    #[arg(long, default_value_t = 365, value_parser = value_parser!(u64).range(31..=390))]
    days: u64,
    /// The late step of the long plan
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(3000..=4_000_000))]
    steps: u64,
    /// The size of the large facility
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u8).range(3..=250))]
    benches: u8,
    /// The build to measure [default: the one beside this program]
    #[arg(long, env = "LABFABRIC", value_name = "FILE")]
    labfabric: Option<PathBuf>,
    /// Another build, whose processor time is measured in alternate rounds
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Latency, throughput and a leader's death, beside etcd
    Race,
    /// The processor time of a command
    Cost,
    /// A stop and a modest client beside a flood, and a dead collector
    Crowd,
    /// Memory, disk, restarts, look-ups and verifying as the record grows
    History,
    /// The history of 10,000 fields, and a query in a year of it
    Readings,
    /// A plan's step late in a long run, against an early one
    Steps,
    /// Many benches
    Scale,
}

/// What every part is given.
struct Setting {
    binary: PathBuf,
    folder: tempfile::TempDir,
    rounds: u8,
    round: Duration,
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let beside = env::current_exe()?.with_file_name("labfabric");
    let folder = tempfile::Builder::new()
        .prefix("speed-")
        .tempdir_in(&options.dir);
    let setting = Setting {
        binary: options.labfabric.clone().unwrap_or(beside),
        folder: folder.with_context(|| format!("cannot write in {}", options.dir.display()))?,
        rounds: options.rounds,
        round: Duration::from_millis(options.round_ms),
    };
    introduce(&setting)?;
    table::begin();
    for part in Part::value_variants() {
        match part {
            _ if !options.only.is_empty() && !options.only.contains(part) => {}
            Part::Race => race::run(&setting).await?,
            Part::Cost => cost::run(&setting, options.baseline.as_deref()).await?,
            Part::Crowd => crowd::run(&setting).await?,
            Part::History => history::run(&setting, options.receipts).await?,
            Part::Readings => readings::run(&setting, options.fields, options.days).await?,
            Part::Steps => steps::run(&setting, options.steps).await?,
            Part::Scale => scale::run(&setting, options.benches).await?,
        }
    }
    Ok(())
}

fn introduce(setting: &Setting) -> anyhow::Result<()> {
    let (binary, folder) = (setting.binary.display(), setting.folder.path());
    let advice = "`cargo build --release --workspace` makes it";
    ensure!(setting.binary.exists(), "there is no {binary}; {advice}");
    if crate::binary::expect_fault_points(&setting.binary).is_ok() {
        println!("{binary} is a debug build: these figures mean nothing.");
    }
    let mut findmnt = Command::new("findmnt");
    let mount = findmnt.args(["-no", "FSTYPE,SOURCE", "-T"]).arg(folder);
    let mount = String::from_utf8(mount.output().context("cannot run findmnt")?.stdout)?;
    ensure!(
        !mount.contains("tmpfs"),
        "tmpfs syncs nothing; choose another --dir"
    );
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find(|it| it.starts_with("model name"));
    let model = model.and_then(|it| it.split_once(": ")).unwrap_or_default();
    let (cores, mount) = (thread::available_parallelism()?, mount.trim());
    println!("{cores} cores, {}; data on {mount}", model.1);
    println!("Each figure is the median of its rounds, with the least and the most.\n");
    Ok(())
}
