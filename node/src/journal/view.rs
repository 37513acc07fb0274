//! Every read of the journal's database.

use std::ops::{Bound, Range};
use std::time::Duration;

use fabric_evidence::Genesis;
use fabric_proto::bench::SessionTally;
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CommandId, DeviceId, Digest, OperationId, RawJson};
use fabric_schemas::{ReceiptId, SessionId, Timestamp};
use redb::{ReadOnlyTable, ReadTransaction, ReadableTable};

use super::artifacts::Listed;
use super::backlog::Gaps;
use super::documents::{CONSENT, CONTINUITY, DOCUMENTS, Documents, FORKED, GENESIS, INCIDENT};
use super::documents::{Document, Key, Kind, POSITION, Position, REVOKED, RowKey, WITNESSED};
use super::entry::ReceiptRow;
use super::tables::{self, ARTIFACT_OWNERS, ARTIFACTS, OPERATIONS, OUTCOMES};
use super::tables::{RECEIPT_IDS, RECEIPTS, REVISIONS, SESSION_OPERATIONS, TALLIES};
use super::{Continuity, Incident, JournalError, Recorded, Recovered, frames, history};
use crate::stranded::RecordedEnds;

/// Callers' clocks may be this far ahead before their command ids cost a look-up.
const CLOCKS_AGREE_WITHIN: Duration = Duration::from_secs(60);

/// A receipt as it stands in the chain.
pub struct Chained {
    pub link: Link,
    pub body: String,
}

impl Chained {
    pub(super) fn decode(row: &[u8]) -> Result<Self, JournalError> {
        let ReceiptRow { link, body, .. } = frames::decode(row)?;
        let body = body.to_string();
        Ok(Self { link, body })
    }

    pub fn raw(&self) -> Result<RawJson, JournalError> {
        Ok(self.link.attach(&self.body)?)
    }

    pub fn recorded(&self) -> Result<Recorded, JournalError> {
        let raw = self.raw()?;
        let receipt = serde_json::from_str(raw.get())?;
        Ok(Recorded { receipt, raw })
    }
}

/// One consistent view of the journal.
pub struct View(pub(super) ReadTransaction);

impl View {
    pub(super) fn new(transaction: ReadTransaction) -> Self {
        Self(transaction)
    }

    fn documents(&self) -> Result<ReadOnlyTable<RowKey, &'static [u8]>, JournalError> {
        Ok(self.0.open_table(DOCUMENTS)?)
    }

    pub(super) fn genesis(&self) -> Result<Genesis, JournalError> {
        self.documents()?.required(GENESIS)
    }

    /// After the newest group that it holds.
    pub(super) fn position(&self) -> Result<Position, JournalError> {
        self.documents()?.required(POSITION)
    }

    /// The head that the oldest receipt follows.
    pub fn floor(&self) -> Result<Head, JournalError> {
        history::floor(&self.documents()?)
    }

    pub(super) fn incident(&self) -> Result<Option<Incident>, JournalError> {
        let mut incident: Option<Incident> = self.documents()?.fact(INCIDENT)?;
        if let (Some(incident), Some(consent)) = (&mut incident, self.documents()?.fact(CONSENT)?) {
            incident.accept(consent);
        }
        Ok(incident)
    }

    /// The clock only chooses which gap to name. Each is truly empty, whatever the time.
    pub(super) fn gaps(&self) -> Result<Gaps, JournalError> {
        let soon = u128::from(Timestamp::now().plus(CLOCKS_AGREE_WITHIN).as_ms()) << 80;
        let mut gaps = Gaps::new();
        for ledger in self.documents()?.all_of(Kind::Ledger)? {
            gaps.insert(ledger.key.device()?, self.gap(&ledger.key.name, soon)?);
        }
        Ok(gaps)
    }

    /// The ids between the device's last known command before `id` and its first from `id` on.
    fn gap(&self, device: &str, id: u128) -> Result<Range<u128>, JournalError> {
        let (outcomes, documents) = (self.0.open_table(OUTCOMES)?, self.documents()?);
        let kept = |id| (Kind::Kept as u8, device, id);
        let mut gap = 0..u128::MAX;
        if let Some(row) = outcomes.range((device, 0)..(device, id))?.next_back() {
            gap.start = row?.0.value().1 + 1;
        }
        if let Some(row) = outcomes.range((device, id)..=(device, u128::MAX))?.next() {
            gap.end = row?.0.value().1;
        }
        if let Some(row) = documents.range(kept(0)..kept(id))?.next_back() {
            gap.start = gap.start.max(row?.0.value().2 + 1);
        }
        if let Some(row) = documents.range(kept(id)..=kept(u128::MAX))?.next() {
            gap.end = gap.end.min(row?.0.value().2);
        }
        Ok(gap)
    }

    pub fn recover(&self) -> Result<Recovered, JournalError> {
        let documents = self.documents()?;
        let mut recovered = fabric_node_core::Recovered {
            revoked: documents.fact(REVOKED)?.unwrap_or_default(),
            witnessed: documents.fact(WITNESSED)?,
            ..Default::default()
        };
        for ledger in documents.all_of(Kind::Ledger)? {
            (recovered.ledgers).insert(ledger.key.device()?, ledger.parse()?);
        }
        for row in self.0.open_table(REVISIONS)?.range(..)? {
            let (device, revision) = row?;
            let device = serde_json::from_value(device.value().into())?;
            recovered.revisions.insert(device, revision.value());
        }
        for intent in documents.all_of(Kind::Intent)? {
            recovered.intents.push(intent.parse()?);
        }
        let continuity = match documents.fact(FORKED)? {
            Some(true) => Continuity::Forked,
            _ => {
                (documents.fact(CONTINUITY)?).unwrap_or(Continuity::Inheriting(Default::default()))
            }
        };
        Ok(Recovered {
            continuity,
            bench: recovered,
        })
    }

    fn chained(&self, seq: u64) -> Result<Option<Chained>, JournalError> {
        let receipts = self.0.open_table(RECEIPTS)?;
        let row = receipts.get(seq)?;
        row.map(|it| Chained::decode(it.value())).transpose()
    }

    fn receipt_at(&self, seq: Option<u64>) -> Result<Option<Recorded>, JournalError> {
        let Some(seq) = seq else { return Ok(None) };
        (self.chained(seq)?.map(|found| found.recorded())).transpose()
    }

    /// Whether this very receipt stands at its place in the chain.
    pub(super) fn holds(&self, link: Link) -> Result<bool, JournalError> {
        Ok(self.chained(link.seq)?.is_some_and(|it| it.link == link))
    }

    /// The receipt that a retry of this command is answered with.
    pub fn outcome(
        &self,
        device: &DeviceId,
        command: CommandId,
    ) -> Result<Option<Recorded>, JournalError> {
        let outcomes = self.0.open_table(OUTCOMES)?;
        let key = (device.as_str(), command.as_u128());
        match outcomes.get(key)? {
            Some(seq) => self.receipt_at(Some(seq.value())),
            None => self.kept(&Key::new(Kind::Kept, key.0, key.1)),
        }
    }

    fn kept(&self, key: &Key) -> Result<Option<Recorded>, JournalError> {
        let Some(raw) = self.documents()?.document::<RawJson>(key)? else {
            return Ok(None);
        };
        let receipt = serde_json::from_str(raw.get())?;
        Ok(Some(Recorded { receipt, raw }))
    }

    /// Counts the inherited receipts that lie past `ends` and have no outcome in the chain `own`.
    /// It also gives the first `limit` of them.
    pub fn stranded(
        &self,
        own: Digest,
        ends: &RecordedEnds,
        limit: usize,
    ) -> Result<(u64, Vec<Receipt>), JournalError> {
        let (documents, outcomes) = (self.documents()?, self.0.open_table(OUTCOMES)?);
        let (kind, mut count, mut first) = (Kind::Kept as u8, 0, Vec::new());
        for row in documents.range((kind, "", 0)..(kind + 1, "", 0))? {
            let document: Document = frames::decode(row?.1.value())?;
            let receipt: Receipt = document.parse()?;
            let key = (receipt.device_id.as_str(), receipt.command_id.as_u128());
            let is_inherited = receipt.vendor.fabric.chain != Some(own);
            if is_inherited && ends.lacks(&receipt) && outcomes.get(key)?.is_none() {
                count += 1;
                if first.len() < limit {
                    first.push(receipt);
                }
            }
        }
        Ok((count, first))
    }

    pub fn operation(&self, id: &OperationId) -> Result<Option<Recorded>, JournalError> {
        let operations = self.0.open_table(OPERATIONS)?;
        let seq = operations.get(id.as_str())?;
        self.receipt_at(seq.map(|seq| seq.value()))
    }

    /// Visits a session's newest ended operations, at most `limit`.
    pub fn operations_of<T>(
        &self,
        session: &SessionId,
        limit: usize,
        summarise: impl Fn(&Receipt) -> Option<T>,
    ) -> Result<Vec<T>, JournalError> {
        let table = self.0.open_table(SESSION_OPERATIONS)?;
        let rows = table.range((session.as_str(), "")..(session.as_str(), "~"))?;
        let mut summaries = Vec::new();
        for row in rows.rev().take(limit) {
            let found = self.receipt_at(Some(row?.1.value()))?;
            summaries.extend(found.and_then(|found| summarise(&found.receipt)));
        }
        Ok(summaries)
    }

    pub fn tally(&self, session: &SessionId) -> Result<SessionTally, JournalError> {
        tables::tally(&self.0.open_table(TALLIES)?, session.as_str())
    }

    pub fn seq_of(&self, id: ReceiptId) -> Result<Option<u64>, JournalError> {
        let ids = self.0.open_table(RECEIPT_IDS)?;
        Ok(ids.get(id.as_u128())?.map(|seq| seq.value()))
    }

    /// The chain's head when it had `seq` receipts, if the journal reaches that far either way.
    pub fn head_at(&self, seq: u64) -> Result<Option<Head>, JournalError> {
        let floor = self.floor()?;
        if seq == floor.seq {
            return Ok(Some(floor));
        }
        let digest = self.chained(seq)?.map(|it| it.link.digest);
        Ok(digest.map(|digest| Head { seq, digest }))
    }

    /// The receipts after `seq`: at most `limit`, and no further one past `max_bytes`.
    pub fn after(
        &self,
        seq: u64,
        limit: usize,
        max_bytes: usize,
    ) -> Result<Vec<Chained>, JournalError> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for row in self.0.open_table(RECEIPTS)?.range(seq + 1..)?.take(limit) {
            let chained = Chained::decode(row?.1.value())?;
            bytes += chained.body.len();
            page.push(chained);
            if bytes >= max_bytes {
                break;
            }
        }
        Ok(page)
    }

    /// None too if an `owner` is named whose it is not.
    pub(super) fn artifact(
        &self,
        owner: Option<&str>,
        device: &DeviceId,
        digest: Digest,
    ) -> Result<Option<Listed>, JournalError> {
        let owners = self.0.open_table(ARTIFACT_OWNERS)?;
        if let Some(owner) = owner
            && owners.get((device.as_str(), digest.0, owner))?.is_none()
        {
            return Ok(None);
        }
        let artifacts = self.0.open_table(ARTIFACTS)?;
        let row = artifacts.get((device.as_str(), digest.0))?;
        Ok(row.map(|it| listed(digest, it.value())))
    }

    /// Walks all artifacts.
    pub(super) fn next_artifact(
        &self,
        after: Option<(DeviceId, Digest)>,
    ) -> Result<Option<(DeviceId, Listed)>, JournalError> {
        let from = match &after {
            Some((device, digest)) => Bound::Excluded((device.as_str(), digest.0)),
            None => Bound::Unbounded,
        };
        let artifacts = self.0.open_table(ARTIFACTS)?;
        let Some(row) = artifacts.range((from, Bound::Unbounded))?.next() else {
            return Ok(None);
        };
        let (key, row) = row?;
        let (device, digest) = key.value();
        let device = serde_json::from_value(device.into())?;
        Ok(Some((device, listed(Digest(digest), row.value()))))
    }
}

fn listed(digest: Digest, (media_type, size_bytes, receipt): (&str, u64, u128)) -> Listed {
    Listed {
        digest,
        media_type: media_type.to_owned(),
        size_bytes,
        receipt: ReceiptId::from_u128(receipt),
    }
}
