//! What the journal keeps as JSON beside its receipts: facts, ledgers, intents and kept receipts.

use fabric_schemas::DeviceId;
use fabric_schemas::chain::Head;
use redb::{ReadableTable, TableDefinition};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::frames::{self, Framed};
use super::{CommandKey, JournalError, text_of};

/// A [`Key`] in the database.
pub type RowKey = (u8, &'static str, u128);
pub const DOCUMENTS: TableDefinition<RowKey, &[u8]> = TableDefinition::new("documents");

// The names of the facts.
pub const GENESIS: &str = "genesis";
pub const POSITION: &str = "position";
/// The head that the oldest receipt follows.
pub const FLOOR: &str = "floor";
pub const AGEING: &str = "ageing";
pub const CONTINUITY: &str = "continuity";
/// Apart from [`CONTINUITY`], so that nothing later can undo it.
pub const FORKED: &str = "forked";
pub const REVOKED: &str = "revoked";
pub const WITNESSED: &str = "witnessed";
pub const INCIDENT: &str = "incident";
pub const CONSENT: &str = "consent";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Fact,
    Ledger,
    Intent,
    /// A receipt that answers a retry and is not in the chain: one of an earlier chain, or an
    /// unknown outcome that is older than the chain's oldest receipt.
    Kept,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub kind: Kind,
    /// A fact's name, or a device's id.
    pub name: String,
    /// A command's id, or 0.
    pub command: u128,
}

impl Key {
    pub fn new(kind: Kind, name: &str, command: u128) -> Self {
        Self {
            kind,
            name: name.to_owned(),
            command,
        }
    }

    pub fn fact(name: &str) -> Self {
        Self::new(Kind::Fact, name, 0)
    }

    pub fn of_command(kind: Kind, (device, command): &CommandKey) -> Self {
        Self::new(kind, device.as_str(), command.as_u128())
    }

    pub fn device(&self) -> Result<DeviceId, JournalError> {
        Ok(serde_json::from_value(self.name.as_str().into())?)
    }

    pub fn row(&self) -> (u8, &str, u128) {
        (self.kind as u8, &self.name, self.command)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Document {
    pub key: Key,
    /// The number of the group that wrote it. It tells the newest of the copies in a damaged file.
    pub group: u64,
    pub json: String,
}

impl Framed for Document {
    const KIND: u8 = b'D';
}

impl Document {
    pub fn fact(name: &str, group: u64, value: &impl Serialize) -> Self {
        Self {
            key: Key::fact(name),
            group,
            json: text_of(value),
        }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, JournalError> {
        Ok(serde_json::from_str(&self.json)?)
    }
}

/// Where the journal stands after a group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The group's.
    pub number: u64,
    pub running_ms: u64,
    pub head: Head,
}

impl Position {
    pub fn document(&self) -> Document {
        Document::fact(POSITION, self.number, self)
    }
}

/// Reading the table of documents, in either kind of transaction.
pub trait Documents: ReadableTable<RowKey, &'static [u8]> {
    fn document<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>, JournalError> {
        let row = self.get(key.row())?;
        row.map(|it| frames::decode::<Document>(it.value())?.parse())
            .transpose()
    }

    fn fact<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, JournalError> {
        self.document(&Key::fact(name))
    }

    /// One that every journal has.
    fn required<T: DeserializeOwned>(&self, name: &'static str) -> Result<T, JournalError> {
        let missing = || <serde_json::Error as serde::de::Error>::missing_field(name).into();
        self.fact(name)?.ok_or_else(missing)
    }

    fn all_of(&self, kind: Kind) -> Result<Vec<Document>, JournalError> {
        let rows = self.range((kind as u8, "", 0)..(kind as u8 + 1, "", 0))?;
        rows.map(|row| frames::decode(row?.1.value())).collect()
    }
}

impl<T: ReadableTable<RowKey, &'static [u8]>> Documents for T {}
