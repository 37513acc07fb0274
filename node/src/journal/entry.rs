//! What the journal is given to keep.

use std::sync::Arc;

use bytes::Bytes;
use fabric_drivers::Artifact;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{CommandId, DeviceId, Digest, OperationId, RawJson};
use fabric_schemas::{ReceiptId, SessionId, json};
use serde::{Deserialize, Serialize};

use super::Continuity;

/// A command that is about to actuate. Found at a restart, it becomes an `unknown` receipt.
#[derive(Serialize, Deserialize)]
pub struct Intent {
    pub receipt: Receipt,
    pub idempotent: bool,
}

/// What a receipt means for its command id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Filing {
    /// What a retry is answered with. It closes the intent.
    Outcome,
    /// A refusal of the id's own claimant. It closes any intent and leaves the id free.
    Withdrawn,
    /// A refusal that never claimed the id.
    Refusal,
    /// A stop: it is never a retry, so it takes the id only if that is free.
    Stop,
    /// Only part of the chain: an interim `unknown`, or the bench's own act.
    Note,
}

/// One record on its way to the disk, already serialised.
pub struct Entry(pub(super) Record);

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

impl Entry {
    pub fn intent(intent: &Intent) -> Self {
        let key = (intent.receipt.device_id.clone(), intent.receipt.command_id);
        Self(Record::Intent(key, text_of(intent)))
    }

    pub fn receipt(receipt: &Receipt, filing: Filing, artifacts: Vec<(Digest, Artifact)>) -> Self {
        Self(Record::Receipt(Box::new(Filed {
            filing,
            body: json::canonical(receipt).into(),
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
        })))
    }

    pub fn continuity(continuity: Continuity, inherited: Vec<(CommandKey, RawJson)>) -> Self {
        let texts = inherited.iter().map(|(key, it)| (key.clone(), text_of(it)));
        Self(Record::Continuity(continuity, texts.collect()))
    }

    pub fn forget(through: u64) -> Self {
        Self(Record::Forget(through))
    }

    pub fn latch(device: &DeviceId) -> Self {
        Self(Record::Latch(device.clone()))
    }

    pub fn checkpoint() -> Self {
        Self(Record::Checkpoint)
    }
}

pub fn text_of(document: &impl Serialize) -> String {
    Box::<str>::from(json::to_raw(document)).into()
}
