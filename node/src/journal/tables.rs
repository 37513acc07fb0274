//! The journal's layout in redb, and how groups are written into it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use fabric_evidence::Genesis;
use fabric_proto::bench::SessionTally;
use fabric_schemas::Digest;
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::Status;
use redb::{Database, ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::de::DeserializeOwned;

use super::history::{ARTIFACT_USES, KEPT};
use super::log::Group;
use super::{CommandKey, Filed, Filing, JournalError, Record};

/// Version 2 had fewer kinds of record in its log, and the same tables.
const FORMAT_VERSION: u64 = 3;

pub(super) type Hash = [u8; 32];
/// The previous digest, the receipt's own, and its canonical body.
pub(super) type Stored = (Hash, Hash, &'static str);
/// A device id and a command id.
pub(super) type Command = (&'static str, u128);

/// JSON values under `format`, `genesis`, `indexed`, `running_ms`, `continuity`, `ageing`, `floor`
/// and `revoked`.
pub(super) const FACTS: TableDefinition<&str, &str> = TableDefinition::new("facts");
pub(super) const RECEIPTS: TableDefinition<u64, Stored> = TableDefinition::new("receipts");
pub(super) const RECEIPT_IDS: TableDefinition<u128, u64> = TableDefinition::new("receipt_ids");
pub(super) const OUTCOMES: TableDefinition<Command, u64> = TableDefinition::new("outcomes");
pub(super) const INTENTS: TableDefinition<Command, &str> = TableDefinition::new("intents");
pub(super) const OPERATIONS: TableDefinition<&str, u64> = TableDefinition::new("operations");
pub(super) const SESSION_OPERATIONS: TableDefinition<(&str, &str), u64> =
    TableDefinition::new("session_operations");
pub(super) const TALLIES: TableDefinition<&str, &str> = TableDefinition::new("tallies");
pub(super) const LEDGERS: TableDefinition<&str, &str> = TableDefinition::new("ledgers");
pub(super) const REVISIONS: TableDefinition<&str, u64> = TableDefinition::new("revisions");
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

pub(super) fn fact<T: DeserializeOwned>(
    facts: &impl ReadableTable<&'static str, &'static str>,
    name: &'static str,
) -> Result<T, JournalError> {
    let missing = || <serde_json::Error as serde::de::Error>::missing_field(name).into();
    parse(facts, name)?.ok_or_else(missing)
}

pub(super) fn head(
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
    let found = parse(&facts, "format")?;
    match found {
        Some(FORMAT_VERSION) => return Ok(()),
        Some(newer) if newer > FORMAT_VERSION => return Err(JournalError::Newer(newer)),
        _ => drop(facts.insert("format", FORMAT_VERSION.to_string().as_str())?),
    }
    if found.is_some() {
        drop(facts);
        return Ok(transaction.commit()?);
    }
    facts.insert("genesis", serde_json::to_string(genesis)?.as_str())?;
    facts.insert("running_ms", "0")?;
    drop(facts);
    drop(Tables::open(&transaction)?);
    transaction.open_table(ARTIFACTS)?;
    transaction.open_table(ARTIFACT_OWNERS)?;
    transaction.open_table(KEPT)?;
    Ok(transaction.commit()?)
}

/// Writes those of `groups` that the database lacks, in one transaction.
pub(super) fn commit<'a>(
    database: &Database,
    groups: impl Iterator<Item = &'a Group>,
) -> Result<(), JournalError> {
    let mut transaction = database.begin_write()?;
    // Without this, reopening after a crash walks the whole file before a stop can be served.
    transaction.set_quick_repair(true);
    let mut tables = Tables::open(&transaction)?;
    let mut head = head(&tables.facts, &tables.receipts)?;
    // A commit that reported an error may have reached the disk all the same.
    let indexed: u64 = parse(&tables.facts, "indexed")?.unwrap_or(0);
    let (mut net, mut last) = (Net::default(), None);
    for group in groups.filter(|group| group.number > indexed) {
        for record in &group.records {
            match record {
                Record::Receipt(filed) => tables.file(&transaction, filed, &mut head, &mut net)?,
                Record::Intent(key, intent) => drop(net.intents.insert(key, intent)),
                Record::Continuity(continuity, inherited) => {
                    tables.go_on(&transaction, *continuity, inherited)?;
                }
                Record::Forget(through) => {
                    tables.store(std::mem::take(&mut net))?;
                    tables.forget(&transaction, *through, group.running_ms)?;
                }
                Record::Revoked(tokens) => drop(tables.facts.insert("revoked", tokens.as_str())?),
                Record::Checkpoint | Record::Latch(_) => {}
            }
        }
        let ledgers = group.ledgers.iter();
        (net.ledgers).extend(ledgers.map(|(device, text)| (device.as_str(), text.as_str())));
        last = Some(group);
    }
    let Some(last) = last else { return Ok(()) };
    tables.store(net)?;
    for (name, value) in [("indexed", last.number), ("running_ms", last.running_ms)] {
        tables.facts.insert(name, value.to_string().as_str())?;
    }
    drop(tables);
    Ok(transaction.commit()?)
}

/// Rows that change many times in one transaction, and are written once.
#[derive(Default)]
struct Net<'a> {
    intents: HashMap<&'a CommandKey, &'a str>,
    ledgers: HashMap<&'a str, &'a str>,
    revisions: HashMap<&'a str, u64>,
    tallies: HashMap<&'a str, SessionTally>,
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

    fn store(&mut self, net: Net<'_>) -> Result<(), JournalError> {
        for ((device, command), intent) in net.intents {
            (self.intents).insert((device.as_str(), command.as_u128()), intent)?;
        }
        for (device, ledger) in net.ledgers {
            self.ledgers.insert(device, ledger)?;
        }
        for (device, revision) in net.revisions {
            if self.revisions.get(device)?.map(|it| it.value()) < Some(revision) {
                self.revisions.insert(device, revision)?;
            }
        }
        for (session, tally) in net.tallies {
            (self.tallies).insert(session, serde_json::to_string(&tally)?.as_str())?;
        }
        Ok(())
    }

    fn file<'a>(
        &mut self,
        transaction: &WriteTransaction,
        filed: &'a Filed,
        head: &mut Head,
        net: &mut Net<'a>,
    ) -> Result<(), JournalError> {
        let link = head.append(&filed.body);
        let stored = (link.prev_digest.0, link.digest.0, &*filed.body);
        self.receipts.insert(link.seq, stored)?;
        (self.receipt_ids).insert(filed.receipt_id.as_u128(), link.seq)?;
        self.index(filed, link, net)?;
        let device = filed.key.0.as_str();
        if let Some(revision) = filed.revision {
            let highest = net.revisions.entry(device).or_default();
            *highest = revision.max(*highest);
        }
        for (digest, media_type, bytes) in &filed.artifacts {
            let stored = (media_type.as_str(), &**bytes);
            (transaction.open_table(ARTIFACTS)?).insert((device, digest.0), stored)?;
            let owned = (device, digest.0, filed.principal.as_str());
            (transaction.open_table(ARTIFACT_OWNERS)?).insert(owned, ())?;
            (transaction.open_table(ARTIFACT_USES)?).insert((device, digest.0), link.seq)?;
        }
        Ok(())
    }

    fn index<'a>(
        &mut self,
        filed: &'a Filed,
        link: Link,
        net: &mut Net<'a>,
    ) -> Result<(), JournalError> {
        let key = (filed.key.0.as_str(), filed.key.1.as_u128());
        let settles = match filed.filing {
            Filing::Note => return Ok(()),
            Filing::Stop if self.outcomes.get(key)?.is_some() => return Ok(()),
            Filing::Stop => return Ok(self.outcomes.insert(key, link.seq).map(drop)?),
            Filing::Outcome => self.outcomes.insert(key, link.seq)?.is_some(),
            Filing::Withdrawn | Filing::Refusal => false,
        };
        if filed.filing != Filing::Refusal {
            net.intents.remove(&filed.key);
            self.intents.remove(key)?;
        }
        let session = filed.session_id.as_str();
        if let Some(operation) = &filed.operation_id {
            self.operations.insert(operation.as_str(), link.seq)?;
            (self.session_operations).insert((session, operation.as_str()), link.seq)?;
        }
        let tally = match net.tallies.entry(session) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(new) => new.insert(parse(&self.tallies, session)?.unwrap_or_default()),
        };
        count(tally, filed.status, settles);
        tally.receipts_head = Some(link.digest);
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
