//! Migrates a journal of format 2. Its files are only read, and stay the journal until the new one
//! is durable.
//!
//! In that format, artifacts were rows of the database. A frame of the log was a little-endian
//! length and CRC-32, and then a group in postcard. The checksum also covered the chain's digest.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use fabric_evidence::Genesis;
use fabric_node_core::Filing;
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{DeviceId, Digest, OperationId, ReceiptId, SessionId};
use fabric_storage::Damage;
use redb::{Key as RedbKey, ReadTransaction, ReadableTable, Table, TableDefinition, Value};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::disk::{Disk, LOG_FILES};
use super::documents::Position;
use super::documents::{AGEING, CONTINUITY, Document, FLOOR, GENESIS, INCIDENT, Key, Kind};
use super::draft::{self, Former};
use super::entry::{Group, ReceiptRow};
use super::tables::{self, ArtifactKey, Command, Hash, STAMP, Tables};
use super::{CommandKey, Continuity, Filed, Incident, JournalError, Record, artifacts};

const LOG_BYTES: usize = 1280 * 1024;

/// The previous digest, the receipt's own, and its canonical body.
const RECEIPTS: TableDefinition<u64, (Hash, Hash, &str)> = TableDefinition::new("receipts");
const INTENTS: TableDefinition<Command, &str> = TableDefinition::new("intents");
const KEPT: TableDefinition<Command, &str> = TableDefinition::new("kept");
const LEDGERS: TableDefinition<&str, &str> = TableDefinition::new("ledgers");
/// The media type and the bytes.
const ARTIFACTS: TableDefinition<ArtifactKey, (&str, &[u8])> = TableDefinition::new("artifacts");
/// The newest receipt that names the artifact.
const ARTIFACT_USES: TableDefinition<ArtifactKey, u64> = TableDefinition::new("artifact_uses");

#[derive(Serialize, Deserialize)]
struct OldGroup {
    number: u64,
    running_ms: u64,
    records: Vec<OldRecord>,
    ledgers: Vec<(DeviceId, String)>,
}

#[derive(Serialize, Deserialize)]
enum OldRecord {
    Intent(CommandKey, String),
    Receipt(Box<OldFiled>),
    Continuity(Continuity, Vec<(CommandKey, String)>),
    Forget(u64),
    Checkpoint,
}

#[derive(Serialize, Deserialize)]
struct OldFiled {
    filing: Filing,
    body: Arc<str>,
    key: CommandKey,
    receipt_id: ReceiptId,
    session_id: SessionId,
    principal: String,
    operation_id: Option<OperationId>,
    status: Status,
    revision: Option<u64>,
    artifacts: Vec<(Digest, String, Bytes)>,
}

/// Leaves the new journal decided on, for [`draft::finish`].
pub fn migrate(disk: &dyn Disk, old: &ReadTransaction) -> Result<(), JournalError> {
    let genesis: Genesis = fact(old, GENESIS)?.ok_or(JournalError::Closed)?;
    let mut former = Former::Removed;
    draft::write(disk, &genesis, |tables| {
        let mut position = Position {
            number: fact(old, "indexed")?.unwrap_or(0),
            running_ms: fact(old, "running_ms")?.unwrap_or(0),
            head: fact(old, FLOOR)?.unwrap_or_else(|| genesis.head()),
        };
        copy_receipts(old, tables, &mut position.head)?;
        copy_documents(old, tables, position.number)?;
        copy_indexes(old, tables)?;
        copy_artifacts(old, tables, disk)?;
        if let Some(damage) = replay_log(disk, genesis.digest(), tables, &mut position)? {
            let mut incident = Incident::new(&damage, None);
            (incident.whole_until, incident.ended_at) = (genesis.created_at, incident.found_at);
            tables.put(Document::fact(INCIDENT, position.number, &incident))?;
            former = Former::SetAside;
        }
        Ok(position)
    })?;
    draft::decide(disk, former)
}

fn fact<T: DeserializeOwned>(old: &ReadTransaction, name: &str) -> Result<Option<T>, JournalError> {
    let facts = old.open_table(STAMP)?;
    let text = facts.get(name)?;
    Ok(text
        .map(|it| serde_json::from_str(it.value()))
        .transpose()?)
}

fn copy_receipts(
    old: &ReadTransaction,
    tables: &mut Tables,
    head: &mut Head,
) -> Result<(), JournalError> {
    for row in old.open_table(RECEIPTS)?.iter()? {
        let (seq, stored) = row?;
        let (previous, digest, body) = stored.value();
        (head.seq, head.digest) = (seq.value(), Digest(digest));
        let link = Link {
            seq: head.seq,
            prev_digest: Digest(previous),
            digest: head.digest,
        };
        tables.put_receipt(&ReceiptRow {
            link,
            filing: None,
            body: body.into(),
        })?;
    }
    Ok(())
}

fn copy_documents(
    old: &ReadTransaction,
    tables: &mut Tables,
    group: u64,
) -> Result<(), JournalError> {
    if let Some(continuity) = fact(old, CONTINUITY)? {
        let documents = Record::Continuity(continuity).documents(group);
        documents.into_iter().try_for_each(|it| tables.put(it))?;
    }
    let mut put = |key, json: &str| {
        let json = json.to_owned();
        tables.put(Document { key, group, json })
    };
    for name in [FLOOR, AGEING] {
        if let Some(json) = old.open_table(STAMP)?.get(name)? {
            put(Key::fact(name), json.value())?;
        }
    }
    for row in old.open_table(LEDGERS)?.iter()? {
        let (device, json) = row?;
        put(Key::new(Kind::Ledger, device.value(), 0), json.value())?;
    }
    for (kind, table) in [(Kind::Intent, INTENTS), (Kind::Kept, KEPT)] {
        for row in old.open_table(table)?.iter()? {
            let (key, json) = row?;
            put(Key::new(kind, key.value().0, key.value().1), json.value())?;
        }
    }
    Ok(())
}

/// These tables have not changed.
fn copy_indexes(old: &ReadTransaction, to: &mut Tables) -> Result<(), JournalError> {
    fn copy<K: RedbKey + 'static, V: Value + 'static>(
        old: &ReadTransaction,
        table: TableDefinition<K, V>,
        to: &mut Table<K, V>,
    ) -> Result<(), JournalError> {
        for row in old.open_table(table)?.iter()? {
            let (key, value) = row?;
            to.insert(key.value(), value.value())?;
        }
        Ok(())
    }
    copy(old, tables::RECEIPT_IDS, &mut to.receipt_ids)?;
    copy(old, tables::OUTCOMES, &mut to.outcomes)?;
    copy(old, tables::OPERATIONS, &mut to.operations)?;
    copy(old, tables::SESSION_OPERATIONS, &mut to.session_operations)?;
    copy(old, tables::TALLIES, &mut to.tallies)?;
    copy(old, tables::REVISIONS, &mut to.revisions)?;
    copy(old, tables::ARTIFACT_OWNERS, &mut to.artifact_owners)
}

fn copy_artifacts(
    old: &ReadTransaction,
    tables: &mut Tables,
    disk: &dyn Disk,
) -> Result<(), JournalError> {
    for row in old.open_table(ARTIFACTS)?.iter()? {
        let (key, stored) = row?;
        let (media_type, bytes) = stored.value();
        let (uses, receipts) = (old.open_table(ARTIFACT_USES)?, old.open_table(RECEIPTS)?);
        let seq = uses.get(key.value())?;
        let receipt_id = match receipts.get(seq.map_or(0, |it| it.value()))? {
            Some(named_by) => serde_json::from_str::<Receipt>(named_by.value().2)?.receipt_id,
            None => ReceiptId::from_u128(0),
        };
        artifacts::store(disk, receipt_id, &bytes.to_vec().into())?;
        let listed = (media_type, bytes.len() as u64, receipt_id.as_u128());
        tables.artifacts.insert(key.value(), listed)?;
    }
    Ok(())
}

/// Applies the groups that the old database lacked. Returns what shows that some are lost.
fn replay_log(
    disk: &dyn Disk,
    chain: Digest,
    tables: &mut Tables,
    position: &mut Position,
) -> Result<Option<Damage>, JournalError> {
    let (mut groups, mut damage) = (BTreeMap::new(), None);
    for name in LOG_FILES {
        let mut bytes = Vec::new();
        if let Some(file) = disk.open(name)? {
            bytes = vec![0; file.len()? as usize];
            file.read(0, &mut bytes)?;
        }
        // A journal whose first start was cut short had no log yet.
        if bytes.len() < LOG_BYTES && position.number > 0 {
            damage = Some(Damage::new(&disk.path(name), "it is missing or cut short"));
        }
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            match take_group(rest, chain) {
                Some((group, after)) => {
                    groups.insert(group.number, (name, group));
                    rest = after;
                }
                None => rest = &rest[1..],
            }
        }
    }
    for (name, group) in groups.split_off(&(position.number + 1)).into_values() {
        if group.number > position.number + 1 {
            let problem = format!("frame {} is missing from its middle", position.number + 1);
            damage = Some(Damage::new(&disk.path(name), problem));
            // These groups do not say which head they follow. A recovery gives them their places.
            position.head.append("");
        }
        *position = tables.apply(&convert(group, position.head, disk)?)?;
    }
    Ok(damage)
}

fn take_group(bytes: &[u8], chain: Digest) -> Option<(OldGroup, &[u8])> {
    let [a, b, c, d, rest @ ..] = bytes else {
        return None;
    };
    if a | b | c | d == 0 {
        return None;
    }
    let (checksum, rest) = rest.split_first_chunk()?;
    let (payload, rest) = rest.split_at_checked(u32::from_le_bytes([*a, *b, *c, *d]) as usize)?;
    // Most bytes that are no frame fail here, sooner than they would at the checksum.
    let (group, []) = postcard::take_from_bytes(payload).ok()? else {
        return None;
    };
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&chain.0);
    hasher.update(payload);
    (hasher.finalize().to_le_bytes() == *checksum).then_some((group, rest))
}

fn convert(old: OldGroup, after: Head, disk: &dyn Disk) -> Result<Group, JournalError> {
    let mut records = Vec::new();
    for record in old.records {
        match record {
            OldRecord::Intent(key, intent) => records.push(Record::Intent(key, intent)),
            OldRecord::Receipt(filed) => {
                for (_, _, bytes) in &filed.artifacts {
                    artifacts::store(disk, filed.receipt_id, &bytes.to_vec().into())?;
                }
                let receipt = serde_json::from_str(&filed.body)?;
                let filed = Filed::new(&receipt, filed.body, filed.filing);
                records.push(Record::Receipt(Box::new(filed)));
            }
            OldRecord::Continuity(next, inherited) => {
                records.extend([Record::Inherited(inherited), Record::Continuity(next)]);
            }
            // The bench asks again what it may forget.
            OldRecord::Forget(_) | OldRecord::Checkpoint => {}
        }
    }
    Ok(Group {
        number: old.number,
        running_ms: old.running_ms,
        after,
        records,
        ledgers: old.ledgers,
        links: Default::default(),
    })
}

#[cfg(test)]
mod tests;
