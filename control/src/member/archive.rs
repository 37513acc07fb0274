//! Retention. The leader marks which receipts are old, and each member then moves its own copy
//! of them into archive files: a signed page of evidence each, none spanning two days.
//!
//! Where a file ends follows from the record alone, so all members have the same files, and one
//! that joins late copies them.

use std::time::Duration;

use fabric_config::settings::Settings;
use fabric_control_core::state::{Change, Maintenance, Proposal};
use fabric_evidence::{ARCHIVED, MAX_PAGE_RECEIPTS, Marker};
use fabric_facade::methods::{GetSettings, SetSettings};
use fabric_facade::{AdminRequest, Handler};
use fabric_schemas::chain::Head;
use fabric_schemas::time::millis;
use fabric_schemas::{MhsError, Name, Timestamp, json};
use tokio::time::{Instant, sleep};

use super::Member;
use super::export::Source;
use crate::peer::{self, Holdings, Request};
use crate::store::backup::shelve;
use crate::store::{Record, Shelved, StoreError};

const SETTINGS_SET: &str = "x-cap.labfabric.settings_set.v1";

const DAY_MS: u64 = 86_400_000;
const CHECK_EVERY: Duration = Duration::from_secs(2);
const AFTER_FAILURE: Duration = Duration::from_secs(60);
const COMPARE_EVERY: Duration = Duration::from_secs(3600);
const LIST_WITHIN: Duration = Duration::from_secs(10);

fn midnight_before(ms: u64) -> Timestamp {
    Timestamp::from_ms(ms - ms % DAY_MS)
}

impl Member {
    pub(super) async fn keep_archive(&self) {
        let mut compared = None;
        loop {
            sleep(CHECK_EVERY).await;
            if self.cluster.authority().is_ok()
                && let Err(error) = self.tend_archive(&mut compared).await
                && !error.retryable
            {
                tracing::error!(%error, "old receipts stay in the record for now");
                sleep(AFTER_FAILURE).await;
            }
        }
    }

    /// `compared` is when this member last held its files against the others', and its floor then.
    async fn tend_archive(&self, compared: &mut Option<(Instant, Head)>) -> Result<(), MhsError> {
        if self.cluster.leader().as_ref() == Some(self.name()) {
            self.mark_old_receipts().await?;
        }
        while self.archive_one_page().await? {}
        let floor = self.cluster.with_record(Record::floor).await?;
        if floor.seq > 0
            && compared.is_none_or(|(at, then)| then != floor || at.elapsed() > COMPARE_EVERY)
        {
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
        let limit = midnight_before(self.cluster.now().as_ms().saturating_sub(kept_ms));
        let old =
            self.cluster
                .with_record(move |record| match record.run_after(None, archived.seq)? {
                    Some(oldest) if oldest.at < limit => record.head_before(limit),
                    _ => Ok(None),
                });
        if let Some(through) = old.await? {
            let receipt = self.account(
                &self.principal(),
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
        let (state, now) = (self.cluster.state(), self.cluster.clock.now());
        let (archived, mut source) = (state.facility()?.archived, Source::of(state, None)?);
        let (identity, shelf) = (self.identity.clone(), self.shelf.clone());
        let moving = move |record: &Record| {
            let oldest = record.run_after(None, 0)?;
            let Some(oldest) = oldest.filter(|run| run.end.seq <= archived.seq) else {
                return Ok(false);
            };
            source.end = record
                .head_before(midnight_before(oldest.at.as_ms() + DAY_MS))?
                .unwrap_or(oldest.end);
            let Some(mut page) = source.page(record, None, MAX_PAGE_RECEIPTS, now)? else {
                return Ok(false);
            };
            page.fabric.more = true;
            page.sign(identity.signing_key(), &identity.certificate_pem(), true);
            let end = Head {
                seq: oldest.after.seq + page.count as u64,
                digest: page.head_digest,
            };
            let file = Shelved::Archive {
                first: oldest.after.seq + 1,
                last: end.seq,
            };
            shelf.put(file, format!("{}\n", json::to_raw(&page)).as_bytes())?;
            let (_, stored) = shelf.read(file, 0, u64::MAX)?.unwrap_or_default();
            file.check(&stored, identity.ca_pem())
                .map_err(|error| StoreError::Damaged(error.to_string()))?;
            tracing::info!(
                first = oldest.after.seq + 1,
                last = end.seq,
                "receipts have moved to the archive"
            );
            record.drop_through(end).map(|()| true)
        };
        self.cluster.with_record(moving).await
    }

    pub(super) async fn holdings_of(&self, member: &Name) -> Result<Holdings, MhsError> {
        if member != self.name() {
            return peer::ask(&self.cluster.peers, member, &Request::Holdings, LIST_WITHIN).await;
        }
        let shelf = self.shelf.clone();
        let list = move |record: &Record| {
            Ok(Holdings {
                archives: shelf.archives()?.collect::<Result<_, _>>()?,
                artifacts_wanted: record.count_wanted()?,
            })
        };
        self.cluster.with_record(list).await
    }

    async fn copy_archives(&self, floor: Head) -> Result<(), MhsError> {
        let (peers, mut outcome) = (&self.cluster.peers, Ok(()));
        let others = peers.linked().borrow().clone();
        for other in &others {
            let mut files = self.holdings_of(other).await?.archives;
            files
                .retain(|file| matches!(file, Shelved::Archive { last, .. } if *last <= floor.seq));
            for file in files.into_iter().filter(|file| !self.shelf.has(*file)) {
                let bytes = self.download(other, file).await?;
                let (shelf, ca_pem) = (self.shelf.clone(), self.identity.ca_pem().to_owned());
                let keeping = move |record: &Record| match file.check(&bytes, &ca_pem) {
                    Ok(()) => shelve(record, &shelf, file, &bytes).map(Ok),
                    Err(fault) => Ok(Err(fault)),
                };
                // Another member's copy may be sound.
                outcome = outcome.and(self.cluster.with_record(keeping).await?);
            }
        }
        outcome
    }
}

impl Handler<GetSettings> for Member {
    async fn handle(&self, _: &AdminRequest<'_>, _: GetSettings) -> Result<Settings, MhsError> {
        Ok(self.cluster.state().facility()?.settings)
    }
}

impl Handler<SetSettings> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        SetSettings(settings): SetSettings,
    ) -> Result<Settings, MhsError> {
        let receipt = self.account(&request.caller.principal, SETTINGS_SET, settings);
        self.enact(Change::Maintenance(Maintenance::Set(settings)), &receipt)
            .await?;
        Ok(settings)
    }
}
