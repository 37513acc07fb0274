//! Noticing when this machine is too busy to run the facility.
//!
//! It takes the kernel's word, so nothing that the facility does wrong can pass for a stall.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::facility::Facility;
use crate::history::{Event, History};

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
/// All the time that raft gives a vote.
const STALL: Duration = Duration::from_millis(500);

pub async fn watch(facility: Arc<Facility>, history: Arc<History>) {
    let mut before = waits(&facility);
    loop {
        let since = Instant::now();
        tokio::time::sleep(SAMPLE_EVERY).await;
        let now = waits(&facility);
        let waited = |(thread, total): (_, &Duration)| {
            total.saturating_sub(before.get(thread).copied().unwrap_or_default())
        };
        let overslept = since.elapsed().saturating_sub(SAMPLE_EVERY);
        if now.iter().map(waited).fold(overslept, Duration::max) > STALL {
            history.note(Instant::now(), Event::Stalled(since));
        }
        before = now;
    }
}

/// How long each of the facility's threads has been ready to run, and had no core.
fn waits(facility: &Facility) -> BTreeMap<PathBuf, Duration> {
    let hosts = facility.size.hosts().into_iter();
    let pids = hosts.filter_map(|host| facility.process(host).pid());
    let threads = pids.flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
    let wait = |thread: fs::DirEntry| {
        let counters = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        let ns = counters.split(' ').nth(1)?.parse().ok()?;
        Some((thread.path(), Duration::from_nanos(ns)))
    };
    threads.flatten().flatten().filter_map(wait).collect()
}
