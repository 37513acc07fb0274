//! What the journal is given to keep, in the form in which it is stored.

use std::sync::{Arc, OnceLock};

use fabric_envelope::instrument::Blob;
use fabric_node_core::{Entry, Filing};
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CommandId, DeviceId, Digest, OperationId, ReceiptId, SessionId, json};
use serde::{Deserialize, Serialize};

use super::Continuity;
use super::documents::WITNESSED;
use super::documents::{CONSENT, CONTINUITY, Document, FORKED, Key, Kind, Position, REVOKED};
use super::frames::Framed;

/// What one sync makes durable.
#[derive(Serialize, Deserialize)]
pub struct Group {
    /// From 1, through all of the journal's runs.
    pub number: u64,
    pub running_ms: u64,
    /// The head that its first receipt follows. So it keeps its place if an earlier group is lost.
    pub after: Head,
    pub records: Vec<Record>,
    /// As JSON.
    pub ledgers: Vec<(DeviceId, String)>,
    /// See [`Self::links`]. The log's writer computes them, and the database's uses them again.
    #[serde(skip)]
    pub links: OnceLock<(Vec<Option<Link>>, Head)>,
}

impl Framed for Group {
    const KIND: u8 = b'G';
}

impl Group {
    /// A link for each record that is a receipt, and the head after them.
    pub fn links(&self) -> (Vec<Option<Link>>, Head) {
        let chained = self.links.get_or_init(|| {
            let mut head = self.after;
            let links = self.records.iter().map(|record| match record {
                Record::Receipt(filed) => Some(head.append(&filed.body)),
                _ => None,
            });
            (links.collect(), head)
        });
        chained.clone()
    }

    /// `head` is the one after its receipts.
    pub fn position(&self, head: Head) -> Position {
        Position {
            number: self.number,
            running_ms: self.running_ms,
            head,
        }
    }

    pub fn ledger_documents(&self) -> impl Iterator<Item = Document> {
        self.ledgers.iter().map(|(device, json)| Document {
            key: Key::new(Kind::Ledger, device.as_str(), 0),
            group: self.number,
            json: json.clone(),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub enum Record {
    Intent(CommandKey, String),
    Receipt(Box<Filed>),
    Continuity(Continuity),
    /// Receipts of earlier chains, by command.
    Inherited(Vec<(CommandKey, String)>),
    /// Drops some of the receipts up to this `seq`.
    Forget(u64),
    /// Nothing but the ledgers and the clock, which every commit carries.
    Checkpoint,
    /// A checkpoint for a stop of this device, which may use the log's reserve.
    Latch(DeviceId),
    /// Every revoked token that the bench keeps, as JSON.
    Revoked(String),
    /// An operator's [`super::Consent`], as JSON.
    Consent(String),
    /// The checkpoint of the facility chain that the bench keeps, as JSON.
    Witnessed(String),
}

impl Record {
    /// The device whose stop it keeps.
    pub(super) fn stopped(&self) -> Option<&DeviceId> {
        match self {
            Self::Latch(device) => Some(device),
            Self::Receipt(filed) if filed.filing == Filing::Stop => Some(&filed.key.0),
            _ => None,
        }
    }

    /// The documents that it writes, as part of the group with this number.
    pub(super) fn documents(&self, group: u64) -> Vec<Document> {
        let document = |key, json: &String| Document {
            key,
            group,
            json: json.clone(),
        };
        match self {
            Self::Intent(key, json) => vec![document(Key::of_command(Kind::Intent, key), json)],
            Self::Inherited(receipts) => (receipts.iter())
                .map(|(key, json)| document(Key::of_command(Kind::Kept, key), json))
                .collect(),
            Self::Continuity(Continuity::Forked) => vec![Document::fact(FORKED, group, &true)],
            Self::Continuity(next) => vec![Document::fact(CONTINUITY, group, next)],
            Self::Revoked(json) => vec![document(Key::fact(REVOKED), json)],
            Self::Witnessed(json) => vec![document(Key::fact(WITNESSED), json)],
            Self::Consent(json) => vec![document(Key::fact(CONSENT), json)],
            Self::Receipt(_) | Self::Forget(_) | Self::Checkpoint | Self::Latch(_) => Vec::new(),
        }
    }
}

pub type CommandKey = (DeviceId, CommandId);

/// A receipt's body, with what the indexes need of it.
#[derive(Serialize, Deserialize)]
pub struct Filed {
    pub filing: Filing,
    pub body: Arc<str>,
    pub key: CommandKey,
    pub receipt_id: ReceiptId,
    pub session_id: SessionId,
    /// Whose its artifacts are.
    pub principal: String,
    pub operation_id: Option<OperationId>,
    pub status: Status,
    pub revision: Option<u64>,
    /// Each with its media type and size.
    pub artifacts: Vec<(Digest, String, u64)>,
    /// The bytes of those that have no file yet. It is logged only once they all have.
    #[serde(skip)]
    pub unstored: Vec<Blob>,
}

impl Filed {
    pub fn new(receipt: &Receipt, body: Arc<str>, filing: Filing) -> Self {
        let artifacts = receipt.artifacts.iter();
        Self {
            filing,
            body,
            key: (receipt.device_id.clone(), receipt.command_id),
            receipt_id: receipt.receipt_id,
            session_id: receipt.session_id.clone(),
            principal: (receipt.principal.as_ref())
                .map(|it| it.id.clone())
                .unwrap_or_default(),
            operation_id: receipt.operation_id.clone(),
            status: receipt.status,
            revision: receipt.state_revision_after,
            artifacts: artifacts
                .map(|it| (it.digest, it.media_type.clone(), it.size_bytes))
                .collect(),
            unstored: Vec::new(),
        }
    }
}

/// A receipt in the database.
#[derive(Serialize, Deserialize)]
pub struct ReceiptRow {
    pub link: Link,
    /// Absent if it came from the facility's record, or from a format that did not keep this.
    pub filing: Option<Filing>,
    pub body: Arc<str>,
}

impl Framed for ReceiptRow {
    const KIND: u8 = b'R';
}

impl From<Entry> for Record {
    fn from(entry: Entry) -> Self {
        match entry {
            Entry::Intent(intent) => {
                let key = (intent.receipt.device_id.clone(), intent.receipt.command_id);
                Self::Intent(key, text_of(&intent))
            }
            Entry::Receipt {
                receipt,
                filing,
                artifacts,
            } => Self::Receipt(Box::new(Filed {
                unstored: artifacts.into_iter().map(|(_, it)| it.bytes).collect(),
                ..Filed::new(&receipt, json::canonical(&receipt).into(), filing)
            })),
            Entry::Checkpoint => Self::Checkpoint,
            Entry::Latch(device) => Self::Latch(device),
            Entry::Revoked(tokens) => Self::Revoked(text_of(&tokens)),
            Entry::Witnessed(kept) => Self::Witnessed(text_of(&kept)),
        }
    }
}

pub fn text_of(document: &impl Serialize) -> String {
    Box::<str>::from(json::to_raw(document)).into()
}
