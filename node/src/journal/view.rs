//! Every read of the journal's database.

use std::ops::Range;
use std::time::Duration;

use fabric_evidence::Genesis;
use fabric_proto::bench::SessionTally;
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CommandId, DeviceId, Digest, OperationId, RawJson};
use fabric_schemas::{ReceiptId, SessionId, Timestamp};
use redb::{ReadTransaction, ReadableTable};

use super::backlog::Gaps;
use super::history::{self, KEPT};
use super::tables::{ARTIFACT_OWNERS, ARTIFACTS, FACTS, INTENTS, LEDGERS, OPERATIONS, OUTCOMES};
use super::tables::{Command, Hash, Stored, fact, head, parse};
use super::tables::{RECEIPT_IDS, RECEIPTS, REVISIONS, SESSION_OPERATIONS, TALLIES};
use super::{JournalError, Recorded, Recovered};

/// Callers' clocks may be this far ahead before their command ids cost a look-up.
const CLOCKS_AGREE_WITHIN: Duration = Duration::from_secs(60);

/// A receipt as it stands in the chain.
pub struct Chained {
    pub link: Link,
    pub body: String,
}

impl Chained {
    pub(super) fn new(seq: u64, (previous, digest, body): (Hash, Hash, &str)) -> Self {
        let link = Link {
            seq,
            prev_digest: Digest(previous),
            digest: Digest(digest),
        };
        let body = body.to_owned();
        Self { link, body }
    }

    pub fn raw(&self) -> Result<RawJson, JournalError> {
        Ok(self.link.attach(&self.body)?)
    }

    pub(super) fn recorded(&self) -> Result<Recorded, JournalError> {
        let raw = self.raw()?;
        let receipt = serde_json::from_str(raw.get())?;
        Ok(Recorded { receipt, raw })
    }
}

fn chained(
    receipts: &impl ReadableTable<u64, Stored>,
    seq: Option<u64>,
) -> Result<Option<Chained>, JournalError> {
    let Some(seq) = seq else { return Ok(None) };
    Ok((receipts.get(seq)?).map(|stored| Chained::new(seq, stored.value())))
}

/// The ids between the device's last row before `id` and its first from `id` on.
fn gap<V: redb::Value + 'static>(
    table: &impl ReadableTable<Command, V>,
    device: &str,
    id: u128,
) -> Result<Range<u128>, JournalError> {
    let before = table.range((device, 0)..(device, id))?.next_back();
    let after = table.range((device, id)..=(device, u128::MAX))?.next();
    let start = before.transpose()?.map_or(0, |(key, _)| key.value().1 + 1);
    Ok(start
        ..after
            .transpose()?
            .map_or(u128::MAX, |(key, _)| key.value().1))
}

/// One consistent view of the journal.
pub struct View(pub(super) ReadTransaction);

impl View {
    pub(super) fn new(transaction: ReadTransaction) -> Self {
        Self(transaction)
    }

    pub(super) fn genesis(&self) -> Result<Genesis, JournalError> {
        fact(&self.0.open_table(FACTS)?, "genesis")
    }

    pub(super) fn running_ms(&self) -> Result<u64, JournalError> {
        fact(&self.0.open_table(FACTS)?, "running_ms")
    }

    /// The number of the newest group that it holds.
    pub(super) fn indexed(&self) -> Result<u64, JournalError> {
        Ok(parse(&self.0.open_table(FACTS)?, "indexed")?.unwrap_or(0))
    }

    /// The clock only chooses which gap to name. Each is truly empty, whatever the time.
    pub(super) fn gaps(&self) -> Result<Gaps, JournalError> {
        let soon = u128::from(Timestamp::now().plus(CLOCKS_AGREE_WITHIN).as_ms()) << 80;
        let (outcomes, kept) = (self.0.open_table(OUTCOMES)?, self.0.open_table(KEPT)?);
        let mut gaps = Gaps::new();
        for row in self.0.open_table(LEDGERS)?.range(..)? {
            let (device, _) = row?;
            let device = device.value();
            let (one, other) = (gap(&outcomes, device, soon)?, gap(&kept, device, soon)?);
            let both = one.start.max(other.start)..one.end.min(other.end);
            gaps.insert(serde_json::from_value(device.into())?, both);
        }
        Ok(gaps)
    }

    pub(super) fn head(&self) -> Result<Head, JournalError> {
        head(&self.0.open_table(FACTS)?, &self.0.open_table(RECEIPTS)?)
    }

    pub(super) fn recover(&self) -> Result<Recovered, JournalError> {
        let device = |id: &str| serde_json::from_value::<DeviceId>(id.into());
        let facts = self.0.open_table(FACTS)?;
        let mut recovered = fabric_node_core::Recovered {
            revoked: parse(&facts, "revoked")?.unwrap_or_default(),
            ..Default::default()
        };
        for row in self.0.open_table(LEDGERS)?.range(..)? {
            let (id, ledger) = row?;
            let ledger = serde_json::from_str(ledger.value())?;
            recovered.ledgers.insert(device(id.value())?, ledger);
        }
        for row in self.0.open_table(REVISIONS)?.range(..)? {
            let (id, revision) = row?;
            (recovered.revisions).insert(device(id.value())?, revision.value());
        }
        for row in self.0.open_table(INTENTS)?.range(..)? {
            (recovered.intents).push(serde_json::from_str(row?.1.value())?);
        }
        Ok(Recovered {
            continuity: history::continuity(&facts)?,
            bench: recovered,
        })
    }

    fn receipt_at(&self, seq: Option<u64>) -> Result<Option<Recorded>, JournalError> {
        let found = chained(&self.0.open_table(RECEIPTS)?, seq)?;
        found.map(|found| found.recorded()).transpose()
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
            None => self.kept(key),
        }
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
        Ok(parse(&self.0.open_table(TALLIES)?, session.as_str())?.unwrap_or_default())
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
        let receipts = self.0.open_table(RECEIPTS)?;
        let digest = receipts.get(seq)?.map(|stored| Digest(stored.value().1));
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
            let (seq, stored) = row?;
            bytes += stored.value().2.len();
            page.push(Chained::new(seq.value(), stored.value()));
            if bytes >= max_bytes {
                break;
            }
        }
        Ok(page)
    }

    /// Hands `read` the artifact's media type and bytes, unless an `owner` is named whose it is not.
    pub fn artifact<T>(
        &self,
        owner: Option<String>,
        device: &DeviceId,
        digest: Digest,
        read: impl FnOnce(&str, &[u8]) -> T,
    ) -> Result<Option<T>, JournalError> {
        let owners = self.0.open_table(ARTIFACT_OWNERS)?;
        if let Some(owner) = owner
            && owners
                .get((device.as_str(), digest.0, owner.as_str()))?
                .is_none()
        {
            return Ok(None);
        }
        let artifacts = self.0.open_table(ARTIFACTS)?;
        let stored = artifacts.get((device.as_str(), digest.0))?;
        Ok(stored.map(|stored| read(stored.value().0, stored.value().1)))
    }
}
