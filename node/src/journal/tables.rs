//! The journal's layout in redb, and every read and write of it.

use std::collections::BTreeMap;

use fabric_schemas::access::Principal;
use fabric_schemas::bench::SessionTally;
use fabric_schemas::evidence::{Genesis, Head, Link};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CommandId, DeviceId, Digest, OperationId, RawJson, ReceiptId, SessionId};
use redb::{Database, ReadTransaction, ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::de::DeserializeOwned;

use super::history::{self, ARTIFACT_USES, KEPT};
use super::{Filed, Filing, JournalError, Record, Recovered};
use crate::envelope::Ledger;

const FORMAT_VERSION: u64 = 1;

pub(super) type Hash = [u8; 32];
/// The previous digest, the receipt's own, and its canonical body.
type Stored = (Hash, Hash, &'static str);
/// A device id and a command id.
pub(super) type Command = (&'static str, u128);

/// JSON values under `format`, `genesis`, `running_ms`, `continuity`, `ageing` and `floor`.
pub(super) const FACTS: TableDefinition<&str, &str> = TableDefinition::new("facts");
const RECEIPTS: TableDefinition<u64, Stored> = TableDefinition::new("receipts");
const RECEIPT_IDS: TableDefinition<u128, u64> = TableDefinition::new("receipt_ids");
const OUTCOMES: TableDefinition<Command, u64> = TableDefinition::new("outcomes");
const INTENTS: TableDefinition<Command, &str> = TableDefinition::new("intents");
const OPERATIONS: TableDefinition<&str, u64> = TableDefinition::new("operations");
const SESSION_OPERATIONS: TableDefinition<(&str, &str), u64> =
    TableDefinition::new("session_operations");
const TALLIES: TableDefinition<&str, &str> = TableDefinition::new("tallies");
const LEDGERS: TableDefinition<&str, &str> = TableDefinition::new("ledgers");
const REVISIONS: TableDefinition<&str, u64> = TableDefinition::new("revisions");
/// By device and digest: the media type and the bytes.
pub(super) const ARTIFACTS: TableDefinition<(&str, Hash), (&str, &[u8])> =
    TableDefinition::new("artifacts");
/// A device, a digest, and a principal whose command produced it.
pub(super) const ARTIFACT_OWNERS: TableDefinition<(&str, Hash, &str), ()> =
    TableDefinition::new("artifact_owners");

macro_rules! store_errors {
    ($($error:ident)*) => {$(
        impl From<redb::$error> for JournalError {
            fn from(error: redb::$error) -> Self {
                Self::Store(error.into())
            }
        }
    )*};
}
store_errors!(DatabaseError TransactionError TableError StorageError CommitError);

pub(super) fn parse<T: DeserializeOwned>(
    table: &impl ReadableTable<&'static str, &'static str>,
    key: &str,
) -> Result<Option<T>, JournalError> {
    let text = table.get(key)?;
    Ok(text.map(|t| serde_json::from_str(t.value())).transpose()?)
}

fn fact<T: DeserializeOwned>(
    facts: &impl ReadableTable<&'static str, &'static str>,
    name: &'static str,
) -> Result<T, JournalError> {
    let missing = || <serde_json::Error as serde::de::Error>::missing_field(name).into();
    parse(facts, name)?.ok_or_else(missing)
}

fn head(
    facts: &impl ReadableTable<&'static str, &'static str>,
    receipts: &impl ReadableTable<u64, Stored>,
) -> Result<Head, JournalError> {
    Ok(match receipts.last()? {
        Some((seq, stored)) => Head {
            seq: seq.value(),
            digest: Digest(stored.value().1),
        },
        None => floor(facts)?,
    })
}

/// The head that the oldest receipt follows.
pub(super) fn floor(
    facts: &impl ReadableTable<&'static str, &'static str>,
) -> Result<Head, JournalError> {
    match parse(facts, "floor")? {
        Some(floor) => Ok(floor),
        None => Ok(fact::<Genesis>(facts, "genesis")?.head()),
    }
}

/// Checks the format of an existing journal, or lays out a new one.
pub(super) fn prepare(database: &Database, genesis: &Genesis) -> Result<(), JournalError> {
    let transaction = database.begin_write()?;
    let mut facts = transaction.open_table(FACTS)?;
    match parse(&facts, "format")? {
        Some(FORMAT_VERSION) => return Ok(()),
        Some(newer) => return Err(JournalError::Newer(newer)),
        None => {}
    }
    facts.insert("format", FORMAT_VERSION.to_string().as_str())?;
    facts.insert("genesis", serde_json::to_string(genesis)?.as_str())?;
    facts.insert("running_ms", "0")?;
    drop(facts);
    drop(Tables::open(&transaction)?);
    transaction.open_table(ARTIFACTS)?;
    transaction.open_table(ARTIFACT_OWNERS)?;
    transaction.open_table(KEPT)?;
    Ok(transaction.commit()?)
}

/// Writes one group. Returns the new head, and each record's link if it is a receipt.
pub(super) fn commit<'a>(
    database: &Database,
    records: impl Iterator<Item = &'a Record>,
    ledgers: &BTreeMap<DeviceId, Ledger>,
    running_ms: u64,
) -> Result<(Head, Vec<Option<Link>>), JournalError> {
    let mut transaction = database.begin_write()?;
    // Without this, reopening after a crash walks the whole file before a stop can be served.
    transaction.set_quick_repair(true);
    let mut tables = Tables::open(&transaction)?;
    let mut head = head(&tables.facts, &tables.receipts)?;
    let mut links = Vec::new();
    for record in records {
        links.push(match record {
            Record::Receipt(filed) => Some(tables.file(&transaction, filed, &mut head)?),
            Record::Intent((device, command), intent) => {
                let key = (device.as_str(), command.as_u128());
                tables.intents.insert(key, intent.as_str())?;
                None
            }
            Record::Continuity(continuity, inherited) => {
                tables.go_on(&transaction, *continuity, inherited)?;
                None
            }
            Record::Forget(through) => {
                tables.forget(&transaction, *through, running_ms)?;
                None
            }
            Record::Checkpoint => None,
        });
    }
    for (device, ledger) in ledgers {
        let text = serde_json::to_string(ledger)?;
        tables.ledgers.insert(device.as_str(), text.as_str())?;
    }
    (tables.facts).insert("running_ms", running_ms.to_string().as_str())?;
    drop(tables);
    transaction.commit()?;
    Ok((head, links))
}

pub(super) struct Tables<'t> {
    pub facts: Table<'t, &'static str, &'static str>,
    pub receipts: Table<'t, u64, Stored>,
    pub receipt_ids: Table<'t, u128, u64>,
    pub outcomes: Table<'t, Command, u64>,
    intents: Table<'t, Command, &'static str>,
    pub operations: Table<'t, &'static str, u64>,
    pub session_operations: Table<'t, (&'static str, &'static str), u64>,
    pub tallies: Table<'t, &'static str, &'static str>,
    ledgers: Table<'t, &'static str, &'static str>,
    revisions: Table<'t, &'static str, u64>,
}

impl<'t> Tables<'t> {
    fn open(transaction: &'t WriteTransaction) -> Result<Self, JournalError> {
        Ok(Self {
            facts: transaction.open_table(FACTS)?,
            receipts: transaction.open_table(RECEIPTS)?,
            receipt_ids: transaction.open_table(RECEIPT_IDS)?,
            outcomes: transaction.open_table(OUTCOMES)?,
            intents: transaction.open_table(INTENTS)?,
            operations: transaction.open_table(OPERATIONS)?,
            session_operations: transaction.open_table(SESSION_OPERATIONS)?,
            tallies: transaction.open_table(TALLIES)?,
            ledgers: transaction.open_table(LEDGERS)?,
            revisions: transaction.open_table(REVISIONS)?,
        })
    }

    fn file(
        &mut self,
        transaction: &WriteTransaction,
        filed: &Filed,
        head: &mut Head,
    ) -> Result<Link, JournalError> {
        // A commit that reported an error may have reached the disk all the same.
        let known = self.receipt_ids.get(filed.receipt_id.as_u128())?;
        if let Some(chained) = chained(&self.receipts, known.map(|seq| seq.value()))? {
            return Ok(chained.link);
        }
        let link = head.append(&filed.body);
        let stored = (link.prev_digest.0, link.digest.0, &*filed.body);
        self.receipts.insert(link.seq, stored)?;
        (self.receipt_ids).insert(filed.receipt_id.as_u128(), link.seq)?;
        self.index(filed, link)?;
        let device = filed.key.0.as_str();
        let highest = self.revisions.get(device)?.map(|stored| stored.value());
        if let Some(revision) = filed.revision.filter(|new| Some(*new) > highest) {
            self.revisions.insert(device, revision)?;
        }
        for (digest, artifact) in &filed.artifacts {
            let stored = (artifact.media_type.as_str(), artifact.bytes.as_slice());
            (transaction.open_table(ARTIFACTS)?).insert((device, digest.0), stored)?;
            let owned = (device, digest.0, filed.principal.as_str());
            (transaction.open_table(ARTIFACT_OWNERS)?).insert(owned, ())?;
            (transaction.open_table(ARTIFACT_USES)?).insert((device, digest.0), link.seq)?;
        }
        Ok(link)
    }

    fn index(&mut self, filed: &Filed, link: Link) -> Result<(), JournalError> {
        let key = (filed.key.0.as_str(), filed.key.1.as_u128());
        let settles = match filed.filing {
            Filing::Note => return Ok(()),
            Filing::Stop if self.outcomes.get(key)?.is_some() => return Ok(()),
            Filing::Stop => return Ok(self.outcomes.insert(key, link.seq).map(drop)?),
            Filing::Outcome => self.outcomes.insert(key, link.seq)?.is_some(),
            Filing::Withdrawn | Filing::Refusal => false,
        };
        if filed.filing != Filing::Refusal {
            self.intents.remove(key)?;
        }
        let session = filed.session_id.as_str();
        if let Some(operation) = &filed.operation_id {
            self.operations.insert(operation.as_str(), link.seq)?;
            (self.session_operations).insert((session, operation.as_str()), link.seq)?;
        }
        let mut tally: SessionTally = parse(&self.tallies, session)?.unwrap_or_default();
        count(&mut tally, filed.status, settles);
        tally.receipts_head = Some(link.digest);
        let text = serde_json::to_string(&tally)?;
        self.tallies.insert(session, text.as_str())?;
        Ok(())
    }
}

fn count(tally: &mut SessionTally, status: Status, settles_unknown: bool) {
    if settles_unknown {
        tally.unknown = tally.unknown.saturating_sub(1);
    } else {
        tally.commands += 1;
    }
    *match status {
        Status::Completed => &mut tally.completed,
        Status::Rejected => &mut tally.rejected,
        Status::Failed => &mut tally.failed,
        Status::Cancelled => &mut tally.cancelled,
        Status::Unknown | Status::Accepted | Status::Running => &mut tally.unknown,
    } += 1;
}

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
}

/// A stored receipt, to decide from and to answer with.
pub struct Recorded {
    pub receipt: Receipt,
    pub raw: RawJson,
}

fn chained(
    receipts: &impl ReadableTable<u64, Stored>,
    seq: Option<u64>,
) -> Result<Option<Chained>, JournalError> {
    let Some(seq) = seq else { return Ok(None) };
    Ok((receipts.get(seq)?).map(|stored| Chained::new(seq, stored.value())))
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

    pub(super) fn head(&self) -> Result<Head, JournalError> {
        head(&self.0.open_table(FACTS)?, &self.0.open_table(RECEIPTS)?)
    }

    pub(super) fn recover(&self) -> Result<Recovered, JournalError> {
        let device = |id: &str| serde_json::from_value::<DeviceId>(id.into());
        let mut recovered = Recovered {
            continuity: history::continuity(&self.0.open_table(FACTS)?)?,
            ledgers: BTreeMap::new(),
            revisions: BTreeMap::new(),
            intents: Vec::new(),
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
        Ok(recovered)
    }

    fn receipt_at(&self, seq: Option<u64>) -> Result<Option<Recorded>, JournalError> {
        let Some(found) = chained(&self.0.open_table(RECEIPTS)?, seq)? else {
            return Ok(None);
        };
        let raw = found.raw()?;
        let receipt = serde_json::from_str(raw.get())?;
        Ok(Some(Recorded { receipt, raw }))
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

    /// Hands `read` the artifact's media type and bytes, if it is `by`'s or `by` is an operator.
    pub fn artifact<T>(
        &self,
        by: &Principal,
        device: &DeviceId,
        digest: Digest,
        read: impl FnOnce(&str, &[u8]) -> T,
    ) -> Result<Option<T>, JournalError> {
        let owners = self.0.open_table(ARTIFACT_OWNERS)?;
        if !by.is_operator()
            && owners
                .get((device.as_str(), digest.0, by.id.as_str()))?
                .is_none()
        {
            return Ok(None);
        }
        let artifacts = self.0.open_table(ARTIFACTS)?;
        let stored = artifacts.get((device.as_str(), digest.0))?;
        Ok(stored.map(|stored| read(stored.value().0, stored.value().1)))
    }
}
