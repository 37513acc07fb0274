//! Reads all that a member has stored, slowly and for ever. Damage is then found while other
//! members still have a sound copy, and not on the day that somebody needs the data.

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::MhsError;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use crate::cluster::Cluster;
use crate::store::{FileChecks, FileStore, Health, Record, StoredFile};

/// For the databases, and as much again for the other files.
const BYTES_PER_SECOND: f64 = 4.0 * 1024.0 * 1024.0;
const STEP_BYTES: u64 = 256 * 1024;
/// After a round it rests this many times as long as the round took, within the bounds below.
const REST_FACTOR: u32 = 20;
const SHORTEST_REST: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(86_400);

pub async fn pace(bytes: u64) {
    // Opening a small file costs as much as reading a larger one.
    let bytes = bytes.max(STEP_BYTES / 4);
    sleep(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)).await;
}

pub async fn rest(round_began: Instant) {
    sleep((round_began.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST)).await;
}

/// It ends at the first damage, which `health` then shows.
pub async fn keep_scrubbing_databases(health: Health) {
    // Opening has just checked them.
    sleep(SHORTEST_REST).await;
    while health.damage().is_none() {
        let began = Instant::now();
        for checker in health.checkers() {
            let mut next = Some(0);
            while let Some(offset) = next {
                let checker = checker.clone();
                let scrubbed = spawn_blocking(move || checker.scrub(offset, STEP_BYTES)).await;
                next = scrubbed.ok().and_then(Result::ok).flatten();
                pace(STEP_BYTES).await;
            }
        }
        rest(began).await;
    }
}

pub struct FileScrub {
    pub cluster: Arc<Cluster>,
    pub file_store: FileStore,
    pub checks: FileChecks,
}

impl FileScrub {
    pub async fn keep_scrubbing(self) {
        loop {
            let began = Instant::now();
            // `with_record` has logged the cause of a failure.
            let _finished_or_not = self.round().await;
            rest(began).await;
        }
    }

    async fn round(&self) -> Result<(), MhsError> {
        let file_store = self.file_store.clone();
        let list = move |record: &Record| {
            file_store.recall_losses()?;
            let noted = record.noted_archives()?;
            let present: Vec<_> = file_store.archives()?.collect::<Result<_, _>>()?;
            Ok((noted, present))
        };
        let (noted, present) = self.cluster.with_record(list).await?;
        // The first release noted none, and a repair begins with an empty database.
        let unnoted = present.into_iter().filter(|file| !noted.contains(file));
        for file in unnoted.collect::<Vec<_>>() {
            self.check(file, true).await;
        }
        for file in noted {
            self.check(file, false).await;
        }
        let mut after = None;
        while let Some(digest) = self
            .cluster
            .with_record(move |it| it.next_artifact(after))
            .await?
        {
            self.check(StoredFile::Artifact(digest), false).await;
            after = Some(digest);
        }
        Ok(())
    }

    async fn check(&self, file: StoredFile, is_unnoted: bool) {
        let checks = self.checks.clone();
        let checking = move |record: &Record| {
            if let StoredFile::Artifact(digest) = file {
                return Ok(checks.check_artifact(digest)?.unwrap_or(0));
            }
            let Some(bytes) = checks.read_whole(file)? else {
                return Ok(0);
            };
            if is_unnoted {
                record.note_archive(file, &bytes)?;
            }
            Ok(bytes.len() as u64)
        };
        pace(self.cluster.with_record(checking).await.unwrap_or(0)).await;
    }
}
