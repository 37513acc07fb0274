//! The history of readings at a member: its queries, and the methods that close and verify files.

mod keeper;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use fabric_facade::methods::{CloseHistory, ClosedHistory, MissingHistory};
use fabric_facade::methods::{VerifiedHistory, VerifyHistory};
use fabric_facade::{AdminRequest, Handler, owner};
use fabric_history::Collector as Answer;
use fabric_proto::bench::{BenchCall, HistoryPart, Origin};
use fabric_schemas::history::{History, Selection};
use fabric_schemas::time::CLOCK_TOLERANCE;
use fabric_schemas::{Code, Digest, MhsError, Name, Timestamp};
use futures::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout_at};

use self::keeper::Fetched;
pub use self::keeper::Keeper;
use super::benches::Benches;
use super::collector::Collector;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::store::{FileChecks, ListedFile, Record};

const QUERIES_AT_ONCE: usize = 4;
/// How long one call verifies files.
const VERIFY_FOR: Duration = Duration::from_secs(2);
/// Only a bench that is linked and slow takes this long.
const CLOSE_WITHIN: Duration = Duration::from_secs(50);
const COLLECT_AGAIN_AFTER: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Histories {
    cluster: Arc<Cluster>,
    benches: Benches,
    collector: Collector,
    checks: FileChecks,
    keeper: Arc<Keeper>,
    slots: Arc<Semaphore>,
}

impl Histories {
    pub fn new(
        cluster: &Arc<Cluster>,
        benches: &Benches,
        collector: &Collector,
        checks: &FileChecks,
        keeper: &Arc<Keeper>,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
            collector: collector.clone(),
            checks: checks.clone(),
            keeper: keeper.clone(),
            slots: Arc::new(Semaphore::new(QUERIES_AT_ONCE)),
        }
    }

    /// Each sample is counted once, whether it is open, in a file at its bench, or here.
    pub async fn query(
        &self,
        selection: Selection,
        origin: Origin,
        deadline: Instant,
    ) -> Result<History, MhsError> {
        let bench = owner(&selection.device_id)?;
        let ask = || self.ask_and_scan(&bench, selection.clone(), origin.clone(), deadline);
        let asked_at = self.cluster.now().minus(CLOCK_TOLERANCE);
        let (mut scan, mut silence) = ask().await?;
        // So new a file may hold samples that were still open when the bench answered with them.
        if silence.is_none() && scan.last_recorded >= Some(asked_at) {
            (scan, silence) = ask().await?;
        }
        for listed in std::mem::take(&mut scan.unread) {
            self.add_after_repair(listed, &mut scan.answer, deadline)
                .await?;
        }
        let is_in_service = self.cluster.state().benches.contains_key(&bench);
        if let Some(error) = silence.filter(|_| is_in_service && !scan.has_later_files) {
            let why = format!("the newest samples are only at {bench}: {}", error.message);
            scan.answer.note_incomplete(why);
        }
        Ok(scan.answer.finish())
    }

    /// The bench says which files its answer stands for, and the others are read here. Also gives
    /// the reason, if the bench did not answer.
    async fn ask_and_scan(
        &self,
        bench: &Name,
        selection: Selection,
        origin: Origin,
        deadline: Instant,
    ) -> Result<(Scan, Option<MhsError>), MhsError> {
        let mut answer = Answer::new(selection.clone());
        // A bench that hangs must leave time for the files that are here.
        let halfway = Instant::now() + deadline.saturating_duration_since(Instant::now()) / 2;
        let call = BenchCall::QueryHistory(selection);
        let part = self.benches.call_for(origin, bench, &call, halfway).await;
        let (covered, silence) = match part.and_then(HistoryPart::try_from) {
            Ok(part) => {
                answer.merge(part.history)?;
                (BTreeSet::from_iter(part.files), None)
            }
            Err(error) if matches!(error.code, Code::Unauthenticated | Code::InvalidParams) => {
                return Err(error);
            }
            Err(error) => (BTreeSet::new(), Some(error)),
        };
        // The bench leaves out the files that any member has. The record that lists them here must
        // therefore be newer than its answer.
        let within = CATCH_UP_WITHIN.min(deadline.saturating_duration_since(Instant::now()) / 2);
        if self.cluster.authority().is_err() || self.cluster.catch_up(within).await.is_err() {
            let why = "this member is behind the others or cut off, and may lack recent files";
            answer.note_incomplete(why.to_owned());
        }
        Ok((self.scan(bench, answer, covered, deadline).await?, silence))
    }

    async fn scan(
        &self,
        bench: &Name,
        answer: Answer,
        covered: BTreeSet<Digest>,
        deadline: Instant,
    ) -> Result<Scan, MhsError> {
        let slot = timeout_at(deadline, self.slots.clone().acquire_owned()).await;
        let busy = || MhsError::new(Code::Overloaded, "the member is busy with other queries");
        let slot = slot.ok().and_then(Result::ok).ok_or_else(busy)?;
        let (bench, checks, since) = (bench.clone(), self.checks.clone(), answer.selection().since);
        let scanning = move |record: &Record| {
            // The slot lasts as long as the work, even if the caller has gone.
            let _slot = slot;
            let mut scan = Scan {
                answer,
                unread: Vec::new(),
                has_later_files: false,
                last_recorded: None,
            };
            let mut outcome = Ok(());
            record.visit_history(&bench, since, |listed| {
                let until = scan.answer.selection().until;
                scan.has_later_files |= listed.file.last >= until;
                if listed.file.first >= until {
                    return ControlFlow::Break(());
                }
                if !covered.contains(&listed.file.digest) {
                    outcome = scan.add(listed, &checks, deadline);
                }
                match outcome {
                    Ok(()) => ControlFlow::Continue(()),
                    Err(_) => ControlFlow::Break(()),
                }
            })?;
            Ok(outcome.map(|()| scan))
        };
        self.cluster.with_record(scanning).await?
    }

    async fn add_after_repair(
        &self,
        listed: ListedFile,
        answer: &mut Answer,
        deadline: Instant,
    ) -> Result<(), MhsError> {
        if !answer.wants(listed.file.first, listed.file.last) {
            return Ok(());
        }
        let fetched = timeout_at(deadline, self.keeper.fetch(&listed)).await;
        let why = match fetched.map_err(|_| too_long())?? {
            Fetched::Held => {
                let (checks, selection) = (self.checks.clone(), answer.selection().clone());
                let reading = move |_: &Record| checks.read_history(&listed, &selection);
                match self.cluster.with_record(reading).await? {
                    Some(table) => return answer.add(&table),
                    None => "a file of this time is damaged at this member",
                }
            }
            Fetched::BeyondBudget => "files of this time were dropped for this member's budget",
            Fetched::Lost => "files of this time are lost; `labfabric history verify` lists them",
            Fetched::Unreachable | Fetched::NoRoom => "this member lacks files of this time",
        };
        answer.note_incomplete(why.to_owned());
        Ok(())
    }

    /// Copies the files that the record lists and this member lacks, as far as they can be had.
    pub async fn copy_missing(&self) {
        let _its_own_alarm = self.keeper.round().await;
    }

    /// Has these benches close their files, and copies those. Returns the benches for which that
    /// was not done by the deadline.
    pub async fn close(&self, benches: Vec<Name>, deadline: Instant) -> Vec<Name> {
        let closing = async {
            let close = async |bench: &Name| {
                let closed = self
                    .benches
                    .call(bench, &BenchCall::CloseHistory, deadline)
                    .await;
                while closed.is_ok() && self.benches.link_to(bench).is_ok() {
                    if self.collector.collect(bench).await {
                        return true;
                    }
                    sleep(COLLECT_AGAIN_AFTER).await;
                }
                false
            };
            let closed = join_all(benches.iter().map(close)).await;
            let behind = self.keeper.round().await.ok()?.behind;
            let pending = benches.iter().zip(closed);
            let pending =
                pending.filter(|(bench, is_closed)| !is_closed || behind.contains(*bench));
            Some(Vec::from_iter(pending.map(|(bench, _)| bench.clone())))
        };
        let pending = timeout_at(deadline, closing).await.ok().flatten();
        pending.unwrap_or(benches)
    }
}

struct Scan {
    answer: Answer,
    /// This member has no sound copy of these.
    unread: Vec<ListedFile>,
    /// The bench has closed files beyond the end of the answer, so it has nothing to add.
    has_later_files: bool,
    /// When the newest of the files that the bench did not answer for came into the record.
    last_recorded: Option<Timestamp>,
}

impl Scan {
    fn add(
        &mut self,
        listed: ListedFile,
        checks: &FileChecks,
        deadline: Instant,
    ) -> Result<(), MhsError> {
        if Instant::now() >= deadline {
            return Err(too_long());
        }
        self.last_recorded = self.last_recorded.max(Some(listed.recorded_at));
        match checks.read_history(&listed, self.answer.selection()) {
            Ok(Some(table)) => self.answer.add(&table)?,
            // The second attempt reports an error of the disk.
            Ok(None) | Err(_) => self.unread.push(listed),
        }
        Ok(())
    }
}

fn too_long() -> MhsError {
    MhsError::new(
        Code::OutcomeTimeout,
        "the history was not read within `deadline_ms`",
    )
    .reason("deadline_exceeded")
    .remedy("Ask for a shorter time, or allow longer.")
}

impl Handler<CloseHistory> for Histories {
    async fn handle(
        &self,
        _: &AdminRequest<'_>,
        params: CloseHistory,
    ) -> Result<ClosedHistory, MhsError> {
        let state = self.cluster.state();
        let benches = match params.bench {
            Some(bench) => {
                state.bench(&bench)?;
                vec![bench]
            }
            None => state.benches.keys().cloned().collect(),
        };
        let pending = self.close(benches, Instant::now() + CLOSE_WITHIN).await;
        Ok(ClosedHistory { pending })
    }
}

impl Handler<VerifyHistory> for Histories {
    async fn handle(
        &self,
        _: &AdminRequest<'_>,
        params: VerifyHistory,
    ) -> Result<VerifiedHistory, MhsError> {
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let from = Timestamp::from_ms(params.cursor.unwrap_or(0));
        let files = self.cluster.with_record(Record::history_files).await?;
        let (mut report, mut latest) = (VerifiedHistory::default(), None);
        let give_up = Instant::now() + VERIFY_FOR;
        for listed in files.into_iter().filter(|it| it.file.first >= from) {
            let file = listed.file;
            if latest.is_some_and(|it| it < file.first) && Instant::now() >= give_up {
                report.cursor = Some(file.first.as_ms());
                break;
            }
            latest = Some(file.first);
            if !self.keeper.is_sound(&listed).await? {
                match self.keeper.fetch(&listed).await? {
                    Fetched::Held => report.repaired += 1,
                    Fetched::BeyondBudget => continue,
                    Fetched::Lost | Fetched::Unreachable | Fetched::NoRoom => {
                        let bench = listed.bench;
                        report.missing.push(MissingHistory { bench, file });
                        continue;
                    }
                }
            }
            report.files += 1;
            report.samples += file.samples;
            report.size_bytes += file.size_bytes;
        }
        Ok(report)
    }
}
