//! Retention. The leader marks which receipts are old, and each member then moves its own copy
//! of them into archive files: a signed page of evidence each, none spanning two days.
//!
//! Where a file ends follows from the record alone, so all members have the same files, and one
//! that joins late copies them.

use std::cmp::min_by_key;
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::state::{Change, Maintenance, Proposal};
use fabric_evidence::{ARCHIVED, MAX_PAGE_RECEIPTS, Marker};
use fabric_schemas::chain::Head;
use fabric_schemas::time::millis;
use fabric_schemas::{MhsError, Timestamp, json};
use fabric_trust::Identity;
use tokio::time::{Instant, sleep};

use super::pages::Pager;
use super::recorder::Recorder;
use super::transfers::Transfers;
use crate::cluster::Cluster;
use crate::store::backup::store_file;
use crate::store::{FileStore, Record, StoreError, StoredFile};

const DAY_MS: u64 = 86_400_000;
const CHECK_EVERY: Duration = Duration::from_secs(2);
const AFTER_FAILURE: Duration = Duration::from_secs(60);
const COMPARE_EVERY: Duration = Duration::from_secs(3600);
const COMPARE_AFTER_LOSS: Duration = Duration::from_secs(5);

fn midnight_before(ms: u64) -> Timestamp {
    Timestamp::from_ms(ms - ms % DAY_MS)
}

pub struct Archive {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    transfers: Transfers,
    identity: Identity,
    file_store: FileStore,
}

impl Archive {
    pub fn new(
        cluster: &Arc<Cluster>,
        transfers: &Transfers,
        identity: &Identity,
        file_store: &FileStore,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            transfers: transfers.clone(),
            identity: identity.clone(),
            file_store: file_store.clone(),
        }
    }

    pub async fn keep_archiving(self) {
        let mut compared = None;
        loop {
            sleep(CHECK_EVERY).await;
            if self.cluster.authority().is_ok()
                && let Err(error) = self.archive_and_compare(&mut compared).await
                && !error.retryable
            {
                tracing::error!(%error, "old receipts stay in the record for now");
                sleep(AFTER_FAILURE).await;
            }
        }
    }

    /// `compared` is when this member last held its files against the others', and its floor then.
    async fn archive_and_compare(
        &self,
        compared: &mut Option<(Instant, Head)>,
    ) -> Result<(), MhsError> {
        if self.cluster.leader().as_ref() == Some(&self.cluster.name) {
            self.mark_old_receipts().await?;
        }
        while self.archive_one_page().await? {}
        let floor = self.cluster.with_record(Record::floor).await?;
        let interval = match self.file_store.has_lost_an_archive() {
            true => COMPARE_AFTER_LOSS,
            false => COMPARE_EVERY,
        };
        let is_due = compared.is_none_or(|(at, then)| then != floor || at.elapsed() > interval);
        if floor.seq > 0 && is_due {
            self.copy_archives(floor).await?;
            *compared = Some((Instant::now(), floor));
        }
        Ok(())
    }

    async fn mark_old_receipts(&self) -> Result<(), MhsError> {
        let state = self.cluster.state();
        let facility = state.facility()?;
        let (archived, kept_ms) = (
            facility.archived,
            millis(facility.settings.retention_days.length()),
        );
        let now = self.cluster.now();
        let limit = midnight_before(now.as_ms().saturating_sub(kept_ms));
        let old =
            self.cluster
                .with_record(move |record| match record.run_after(None, archived.seq)? {
                    // One that is dated ahead is from before the time was set back.
                    Some(oldest) if oldest.at < limit || oldest.at > now => {
                        record.head_before(limit)
                    }
                    _ => Ok(None),
                });
        if let Some(through) = old.await? {
            let receipt = self.recorder.receipt(
                &self.recorder.own_principal(),
                ARCHIVED,
                Marker {
                    first: archived.seq + 1,
                    through,
                },
            );
            let command = Change::Maintenance(Maintenance::Archive(through));
            self.cluster
                .write(&Proposal::recorded(command, &receipt))
                .await?;
        }
        Ok(())
    }

    /// False if nothing is left to move. Runs are dropped only once their file reads back and verifies.
    async fn archive_one_page(&self) -> Result<bool, MhsError> {
        let (state, now) = (self.cluster.state(), self.cluster.wall());
        let (archived, mut pager) = (state.facility()?.archived, Pager::of(state, None)?);
        let (identity, file_store) = (self.identity.clone(), self.file_store.clone());
        let moving = move |record: &Record| {
            let oldest = record.run_after(None, 0)?;
            let Some(oldest) = oldest.filter(|run| run.end.seq <= archived.seq) else {
                return Ok(false);
            };
            let end_of_day = record.head_before(midnight_before(oldest.at.as_ms() + DAY_MS))?;
            pager.end = min_by_key(end_of_day.unwrap_or(oldest.end), archived, |head| head.seq);
            let Some(mut page) = pager.page(record, None, MAX_PAGE_RECEIPTS, now)? else {
                return Ok(false);
            };
            page.fabric.more = true;
            let (key, certificate) = identity.signer();
            page.sign(&key, &certificate, true);
            let end = Head {
                seq: oldest.after.seq + page.count as u64,
                digest: page.head_digest,
            };
            let file = StoredFile::Archive {
                first: oldest.after.seq + 1,
                last: end.seq,
            };
            file_store.put(file, format!("{}\n", json::to_raw(&page)).as_bytes())?;
            let (_, stored) = file_store.read(file, 0, u64::MAX)?.unwrap_or_default();
            file.check(&stored, identity.ca_pem())
                .map_err(|error| StoreError::Damaged(error.to_string()))?;
            tracing::info!(
                first = oldest.after.seq + 1,
                last = end.seq,
                "receipts have moved to the archive"
            );
            record.note_archive(file, &stored)?;
            record.drop_through(end).map(|()| true)
        };
        self.cluster.with_record(moving).await
    }

    async fn copy_archives(&self, floor: Head) -> Result<(), MhsError> {
        let (peers, mut outcome) = (&self.cluster.peers, Ok(()));
        let others = peers.linked().borrow().clone();
        for other in &others {
            let mut files = self.transfers.archives_of(other).await?;
            files.retain(
                |file| matches!(file, StoredFile::Archive { last, .. } if *last <= floor.seq),
            );
            for file in files.into_iter().filter(|file| !self.file_store.has(*file)) {
                let bytes = self.transfers.download(other, file).await?;
                let (file_store, ca_pem) =
                    (self.file_store.clone(), self.identity.ca_pem().to_owned());
                let keeping = move |record: &Record| match file.check(&bytes, &ca_pem) {
                    Ok(()) => store_file(record, &file_store, file, &bytes).map(Ok),
                    Err(fault) => Ok(Err(fault)),
                };
                // Another member's copy may be sound.
                outcome = outcome.and(self.cluster.with_record(keeping).await?);
            }
        }
        outcome
    }
}
