//! Keeps this member's files of history equal to the record's list of them: it copies what is
//! missing, replaces what is damaged, and deletes what is too old or beyond the budget.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_config::HistoryLimits;
use fabric_proto::bench::BenchCall;
use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::{Digest, MhsError, Name, Timestamp};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::cluster::Cluster;
use crate::member::benches::Benches;
use crate::member::copier::{Copied, Copier};
use crate::member::scrub::{pace, rest};
use crate::member::transfers::Transfers;
use crate::store::{FileChecks, FileStore, ListedFile, Record, StoreError};

/// After a round it rests this many times as long as the round took, within the bounds below.
const REST_FACTOR: u32 = 100;
const SHORTEST_REST: Duration = Duration::from_secs(3);
const LONGEST_REST: Duration = Duration::from_secs(60);
const TELL_WITHIN: Duration = Duration::from_secs(2);
/// Nothing may bring a lost file back, so its alarm ends by itself. Queries go on telling of it.
const ALARM_FOR: Duration = Duration::from_secs(86_400);

/// As [`Copied`], or why no copy was tried.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fetched {
    Held,
    Unreachable,
    Lost,
    NoRoom,
    BeyondBudget,
}

#[derive(Default)]
pub struct Round {
    has_copied: bool,
    /// The benches that have files which this member could yet get, and has not.
    pub behind: BTreeSet<Name>,
}

pub struct Keeper {
    cluster: Arc<Cluster>,
    benches: Benches,
    copier: Copier,
    file_store: FileStore,
    checks: FileChecks,
    limits: HistoryLimits,
    /// Files that begin at this time or before it do not fit the budget.
    dropped_through: Mutex<Option<Timestamp>>,
}

impl Keeper {
    pub fn new(
        cluster: &Arc<Cluster>,
        benches: &Benches,
        transfers: &Transfers,
        file_store: &FileStore,
        checks: &FileChecks,
        limits: HistoryLimits,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
            copier: Copier::new(cluster, benches, transfers, file_store),
            file_store: file_store.clone(),
            checks: checks.clone(),
            limits,
            dropped_through: Mutex::default(),
        }
    }

    pub async fn keep_copying(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            let round = match self.cluster.check_copy() {
                // `with_record` has logged the cause of a failure.
                Ok(()) => self.round().await.unwrap_or_default(),
                Err(_) => Round::default(),
            };
            // A bench that was away for long may still be recording its files.
            let factor = if round.has_copied { 0 } else { REST_FACTOR };
            sleep((began.elapsed() * factor).clamp(SHORTEST_REST, LONGEST_REST)).await;
        }
    }

    pub async fn keep_scrubbing(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            let files = self.cluster.with_record(Record::history_files).await;
            for listed in files.unwrap_or_default() {
                let _set_aside_if_damaged = self.is_sound(&listed).await;
                pace(listed.file.size_bytes).await;
            }
            rest(began).await;
        }
    }

    /// Reads the whole file. A damaged one is set aside.
    pub async fn is_sound(&self, listed: &ListedFile) -> Result<bool, MhsError> {
        let (checks, file) = (self.checks.clone(), listed.stored());
        self.cluster
            .with_record(move |_| Ok(checks.read_whole(file)?.is_some()))
            .await
    }

    pub async fn round(&self) -> Result<Round, MhsError> {
        // A member that is cut off may be wrong about the time, so nothing expires then.
        let now = self.cluster.authority().is_ok().then(|| self.cluster.now());
        let (file_store, limits) = (self.file_store.clone(), self.limits);
        let survey = move |record: &Record| {
            let survey = Survey::take(record.history_files()?, &file_store, limits, now)?;
            if !survey.expired.is_empty() {
                record.forget_history(&survey.expired)?;
            }
            Ok(survey)
        };
        let mut survey = self.cluster.with_record(survey).await?;
        *self.dropped_through.lock() = survey.dropped_through;
        let (mut round, mut lost, mut has_room) = (Round::default(), Vec::new(), true);
        for listed in survey.missing {
            let fetched = self.fetch(&listed).await?;
            has_room &= fetched != Fetched::NoRoom;
            if fetched == Fetched::Held {
                round.has_copied = true;
                survey
                    .held
                    .entry(listed.bench)
                    .or_default()
                    .insert(listed.file.digest);
                continue;
            }
            if fetched != Fetched::Lost {
                round.behind.insert(listed.bench.clone());
            }
            if (self.file_store.lost_for(listed.stored())).is_some_and(|it| it < ALARM_FOR) {
                lost.push(listed);
            }
        }
        self.cluster
            .note_alarm(AlarmKind::History, self.alarm(&lost, has_room));
        join_all(
            survey
                .held
                .iter()
                .map(|(bench, held)| self.tell(bench, held)),
        )
        .await;
        Ok(round)
    }

    fn alarm(&self, lost: &[ListedFile], has_room: bool) -> Option<Alarm> {
        let (part, message, remedy) = match lost.first() {
            _ if !has_room => (
                "room",
                "the disk is nearly full, so history is no longer copied".to_owned(),
                "Make room, or lower `max_mb` in the member's `[history]`. Benches keep their files meanwhile.",
            ),
            Some(ListedFile { bench, file, .. }) => (
                "",
                format!(
                    "no sound copy can be had of the history of {bench} from {} to {} (files in all: {})",
                    file.first,
                    file.last,
                    lost.len()
                ),
                "Start the bench and every member. `labfabric history verify` lists the files. The alarm ends after a day.",
            ),
            None => return None,
        };
        Some(Alarm {
            kind: AlarmKind::History,
            part: part.to_owned(),
            process: self.cluster.name.clone(),
            message,
            remedy: remedy.to_owned(),
        })
    }

    /// Tells a bench which of its unshipped files are here, so that it may let go of them.
    async fn tell(&self, bench: &Name, held: &BTreeSet<Digest>) -> Result<(), MhsError> {
        let tell = async |files| {
            let (call, deadline) = (BenchCall::HistoryKept(files), Instant::now() + TELL_WITHIN);
            Vec::<Digest>::try_from(self.benches.call(bench, &call, deadline).await?)
        };
        let mut unshipped = tell(Vec::new()).await?;
        unshipped.retain(|it| held.contains(it));
        if !unshipped.is_empty() {
            tell(unshipped).await?;
        }
        Ok(())
    }

    /// Copies the file, if it is not here and there is room for it.
    pub async fn fetch(&self, listed: &ListedFile) -> Result<Fetched, MhsError> {
        let (file, digest) = (listed.stored(), listed.file.digest);
        if self.file_store.has(file) {
            return Ok(Fetched::Held);
        }
        if Some(listed.file.first) <= *self.dropped_through.lock() {
            return Ok(Fetched::BeyondBudget);
        }
        if fabric_history::room_in(self.file_store.folder()) < listed.file.size_bytes {
            return Ok(Fetched::NoRoom);
        }
        let call_at = |offset| BenchCall::ReadHistory { digest, offset };
        match self
            .copier
            .copy(file, Some(&listed.bench), &call_at)
            .await?
        {
            Copied::Held => Ok(Fetched::Held),
            Copied::Unreachable => Ok(Fetched::Unreachable),
            Copied::Lost => {
                let file_store = self.file_store.clone();
                let marking = move |_: &Record| Ok(file_store.mark_lost(file)?);
                self.cluster.with_record(marking).await?;
                Ok(Fetched::Lost)
            }
        }
    }
}

/// The record's list against the disk, after what must go has gone.
#[derive(Default)]
struct Survey {
    held: BTreeMap<Name, BTreeSet<Digest>>,
    /// Newest first.
    missing: Vec<ListedFile>,
    expired: Vec<ListedFile>,
    dropped_through: Option<Timestamp>,
}

impl Survey {
    /// `files` are oldest first.
    fn take(
        files: Vec<ListedFile>,
        file_store: &FileStore,
        limits: HistoryLimits,
        now: Option<Timestamp>,
    ) -> Result<Self, StoreError> {
        let (mut survey, mut bytes) = (Self::default(), 0);
        for listed in files.into_iter().rev() {
            if now.is_some_and(|now| now.since(listed.recorded_at) > limits.keep_for) {
                file_store.remove(listed.stored())?;
                survey.expired.push(listed);
                continue;
            }
            bytes += listed.file.size_bytes;
            if bytes > limits.max_bytes {
                survey.dropped_through.get_or_insert(listed.file.first);
                file_store.remove(listed.stored())?;
            } else if file_store.has(listed.stored()) {
                survey
                    .held
                    .entry(listed.bench)
                    .or_default()
                    .insert(listed.file.digest);
            } else {
                survey.missing.push(listed);
            }
        }
        Ok(survey)
    }
}

#[cfg(test)]
mod tests {
    use fabric_schemas::history::{DAY_MS, HistoryFile};

    use super::*;
    use crate::store::Store;

    #[test]
    fn the_oldest_files_go_for_their_age_and_for_the_budget() {
        let folder = tempfile::tempdir().unwrap();
        let file_store = Store::open(folder.path()).unwrap().file_store;
        let day = |number: u8| Timestamp::from_ms(u64::from(number) * DAY_MS);
        let listed = |number: u8| ListedFile {
            bench: Name::literal("b1"),
            recorded_at: day(number),
            file: HistoryFile {
                first: day(number),
                last: day(number),
                samples: 1,
                size_bytes: 10,
                digest: Digest([number; 32]),
                footer_digest: Digest([0; 32]),
            },
        };
        for number in 1..=4 {
            file_store.put(listed(number).stored(), b"samples").unwrap();
        }
        let survey = |max_bytes, now| {
            let keep_for = Duration::from_millis(3 * DAY_MS);
            let limits = HistoryLimits {
                keep_for,
                max_bytes,
            };
            Survey::take((1..=5).map(listed).collect(), &file_store, limits, now).unwrap()
        };
        let held = || Vec::from_iter((1..=5).filter(|it| file_store.has(listed(*it).stored())));

        let cut_off = survey(100, None);
        assert_eq!((held(), cut_off.missing.len()), (vec![1, 2, 3, 4], 1));
        let aged = survey(100, Some(day(5)));
        assert_eq!((held(), aged.expired.len()), (vec![2, 3, 4], 1));
        let crowded = survey(25, Some(day(5)));
        assert_eq!((held(), crowded.dropped_through), (vec![4], Some(day(3))));
    }
}
