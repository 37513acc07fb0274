//! What the journal keeps, in the form in which it is stored.

use std::sync::Arc;

use bytes::Bytes;
use fabric_node_core::{Entry, Filing};
use fabric_schemas::receipt::Status;
use fabric_schemas::{CommandId, DeviceId, Digest, OperationId, ReceiptId, SessionId, json};
use serde::{Deserialize, Serialize};

use super::Continuity;

/// The log holds these by position: a change to them needs a new format version.
#[derive(Serialize, Deserialize)]
pub enum Record {
    Intent(CommandKey, String),
    Receipt(Box<Filed>),
    /// With the receipts, by command, that it takes over from earlier chains.
    Continuity(Continuity, Vec<(CommandKey, String)>),
    /// Drops some of the receipts up to this `seq`.
    Forget(u64),
    /// Nothing but the ledgers and the clock, which every commit carries.
    Checkpoint,
    /// A checkpoint for a stop of this device, which may use the log's reserve.
    Latch(DeviceId),
    /// Every revoked token that the bench keeps, as JSON.
    Revoked(String),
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
}

pub type CommandKey = (DeviceId, CommandId);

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
    /// Each with its media type.
    pub artifacts: Vec<(Digest, String, Bytes)>,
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
                filing,
                body: json::canonical(&receipt).into(),
                key: (receipt.device_id.clone(), receipt.command_id),
                receipt_id: receipt.receipt_id,
                session_id: receipt.session_id.clone(),
                principal: (receipt.principal.as_ref())
                    .map(|it| it.id.clone())
                    .unwrap_or_default(),
                operation_id: receipt.operation_id.clone(),
                status: receipt.status,
                revision: receipt.state_revision_after,
                artifacts: (artifacts.into_iter())
                    .map(|(digest, it)| (digest, it.media_type, it.bytes.into()))
                    .collect(),
            })),
            Entry::Checkpoint => Self::Checkpoint,
            Entry::Latch(device) => Self::Latch(device),
            Entry::Revoked(tokens) => Self::Revoked(text_of(&tokens)),
        }
    }
}

pub fn text_of(document: &impl Serialize) -> String {
    Box::<str>::from(json::to_raw(document)).into()
}
