//! The `simulate` command: many seeds of the simulation, judged and counted.

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use chaos_tests::check::judge;
use chaos_tests::tally::Tally;
use chaos_tests::{simulation, timeline};
use clap::value_parser;
use fabric_schemas::Digest;
use parking_lot::Mutex;

#[derive(clap::Args)]
pub struct Options {
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many seeds
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..=1_000_000))]
    seeds: u64,
    /// How long each seed's faults last in virtual time, such as 30, 30s or 5m
    #[arg(long, default_value = "40s", value_parser = crate::duration)]
    duration: Duration,
    /// How many seeds run at once
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=64))]
    jobs: u8,
    /// Print the history of seeds that pass too
    #[arg(long)]
    history: bool,
}

#[derive(Default)]
struct Results {
    tally: Tally,
    digests: Vec<(u64, Digest)>,
    failed: Vec<u64>,
}

/// Whether every seed passed. No further seed begins after one has failed.
pub fn run(options: &Options) -> bool {
    let began = Instant::now();
    let (taken, results) = (AtomicU64::new(0), Mutex::new(Results::default()));
    let work = || {
        let places = std::iter::repeat_with(|| taken.fetch_add(1, Ordering::Relaxed));
        for place in places.take_while(|it| *it < options.seeds && results.lock().failed.is_empty())
        {
            run_seed(options.seed.wrapping_add(place), options, &results);
        }
    };
    std::thread::scope(|scope| (0..options.jobs).for_each(|_| drop(scope.spawn(work))));

    let Results {
        tally,
        mut digests,
        failed,
    } = results.into_inner();
    let seconds = options.duration.as_secs();
    let (commands, faults) = (tally.commands(), tally.faults());
    println!(
        "{tally}\n{} seeds of {seconds} s had {commands} commands under {faults} faults.",
        digests.len()
    );
    // Not on stdout, which a seed repeats exactly.
    eprintln!("That took {} s.", began.elapsed().as_secs());
    for seed in &failed {
        println!("Again: cargo run -p chaos-tests -- simulate --seed {seed} --duration {seconds}s");
    }
    digests.sort();
    match digests[..] {
        [(_, only)] => println!("{only}"),
        _ => println!(
            "{}",
            Digest::of_json(&Vec::from_iter(digests.iter().map(|it| it.1)))
        ),
    }
    failed.is_empty()
}

fn run_seed(seed: u64, options: &Options, results: &Mutex<Results>) {
    let ran = catch_unwind(|| simulation::run(seed, options.duration));
    let observed = match ran.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
        Ok(observed) => observed,
        Err(error) => {
            println!("seed {seed}: FAILED to run: {error:#}");
            return results.lock().failed.push(seed);
        }
    };
    let (verdict, digest) = (judge(&observed), simulation::digest(&observed));
    let is_broken = !verdict.breaches.is_empty();
    let mut results = results.lock();
    if is_broken || options.history {
        print!("{}", timeline::text(&observed));
    }
    let word = if is_broken { "FAILED" } else { "passed" };
    print!(
        "seed {seed}: {word} ({} calls)\n{verdict}",
        observed.calls.len()
    );
    results.tally.add(&observed, &verdict);
    results.digests.push((seed, digest));
    results.failed.extend(is_broken.then_some(seed));
}
