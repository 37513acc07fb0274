//! What the bench needs of its disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_envelope::instrument::Artifact;
use fabric_proto::bench::{Revocations, SessionTally};
use fabric_proto::witness::Witnessed;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{
    Code, CommandId, DeviceId, Digest, MhsError, OperationId, RawJson, SessionId,
};
use serde::{Deserialize, Serialize};

use crate::envelope::Ledger;

/// Pairs a request to a driver or to the journal with its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId {
    pub(crate) serial: u64,
    /// The slot of the device that waits for the reply.
    pub(crate) slot: Option<usize>,
}

/// Writes must become durable in their order, and a `ledger` no later than its entry.
///
/// If the disk refuses one, a receipt and a ledger keep their place and are tried again. Any other
/// entry is dropped.
#[derive(Debug)]
pub struct Write {
    /// Absent if nobody waits for it.
    pub request: Option<RequestId>,
    pub entry: Entry,
    /// It replaces the device's saved ledger.
    pub ledger: Option<(DeviceId, Box<Ledger>)>,
}

#[derive(Clone, Debug)]
pub enum Entry {
    Intent(Intent),
    /// It is appended to the bench's chain.
    Receipt {
        receipt: Arc<Receipt>,
        filing: Filing,
        artifacts: Vec<(Digest, Artifact)>,
    },
    /// Nothing but its ledger. Once it is durable, so is every earlier ledger and receipt.
    Checkpoint,
    /// A checkpoint for a stop of this device, which may use the disk's reserve.
    Latch(DeviceId),
    /// Every revoked token that the bench keeps.
    Revoked(Revocations),
    /// The checkpoint of the facility chain that the bench keeps.
    Witnessed(Witnessed),
}

impl Entry {
    /// A receipt that has no artifacts.
    pub fn receipt(receipt: impl Into<Arc<Receipt>>, filing: Filing) -> Self {
        Self::Receipt {
            receipt: receipt.into(),
            filing,
            artifacts: Vec::new(),
        }
    }
}

/// A command that is about to actuate. Found at a restart, it becomes an `unknown` receipt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Intent {
    pub receipt: Arc<Receipt>,
    pub idempotent: bool,
}

/// What a receipt means for its command id. The journal stores the variants by position.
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

impl Filing {
    pub fn closes_intent(self) -> bool {
        matches!(self, Self::Outcome | Self::Withdrawn)
    }
}

/// It must see every write that has been reported as durable.
#[derive(Clone, Debug)]
pub enum Query {
    /// The receipt that a retry is answered with, under the first of these names that has one.
    Outcome {
        devices: Vec<DeviceId>,
        command: CommandId,
    },
    /// An operation's final receipt.
    Operation(OperationId),
    Tally(SessionId),
}

#[derive(Debug)]
pub enum JournalReply {
    /// The write is durable. A receipt comes back with its link in the chain.
    Written(Option<RawJson>),
    /// For a receipt that is tried again, `Written` can still follow.
    WriteFailed,
    Found(Result<Option<Box<Recorded>>, MhsError>),
    Tally(Result<SessionTally, MhsError>),
}

/// A stored receipt, to decide from and to answer with.
#[derive(Clone, Debug)]
pub struct Recorded {
    pub receipt: Receipt,
    pub raw: RawJson,
}

pub fn write_failed() -> MhsError {
    MhsError::new(Code::Internal, "the bench cannot write its journal")
        .reason("journal_write_failed")
        .remedy("Have an operator check the bench's disk. Stops still work.")
}

pub fn damaged() -> MhsError {
    let message = "the bench's journal is damaged, so it takes only reads and stops";
    MhsError::new(Code::DeviceOffline, message)
        .reason(MhsError::DAMAGED)
        .remedy("An operator must check its disk, and run `labfabric bench recover`.")
}

/// Whether the journal knows all that has been done under the bench's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Continuity {
    /// It is new, and is still reading the facility's record.
    Inheriting,
    #[default]
    Whole,
    /// The facility holds receipts that it lacks. This never ends.
    Forked,
}

impl Continuity {
    pub const WHY_FORKED: &str = "it was retired, or its disk was wiped, restored or cloned, so its journal does not continue the record";

    /// A journal that has forgotten command ids would let a retry act again.
    pub fn check(self) -> Result<(), MhsError> {
        match self {
            Self::Whole => Ok(()),
            Self::Forked => {
                let message = format!("the bench is refused: {}", Self::WHY_FORKED);
                let remedy =
                    "An operator must start a new chain for it with `labfabric bench replace`.";
                Err(MhsError::new(Code::DeviceOffline, message)
                    .reason("fork")
                    .remedy(remedy))
            }
            Self::Inheriting => {
                let message =
                    "the bench's journal is new, and has yet to read the facility's record";
                Err(MhsError::new(Code::DeviceNotReady, message).reason("inheriting"))
            }
        }
    }
}

/// What a bench starts from: the sum of its durable writes.
#[derive(Clone, Debug, Default)]
pub struct Recovered {
    pub continuity: Continuity,
    /// The rest is then only what could be saved.
    pub is_damaged: bool,
    pub ledgers: BTreeMap<DeviceId, Ledger>,
    /// The highest in each device's receipts.
    pub revisions: BTreeMap<DeviceId, u64>,
    /// Those that no receipt has closed.
    pub intents: Vec<Intent>,
    pub revoked: Revocations,
    pub witnessed: Option<Witnessed>,
}

impl Recovered {
    /// Adds a write that has become durable.
    pub fn apply(&mut self, write: &Write) {
        match &write.entry {
            Entry::Intent(intent) => self.apply_intent(intent.clone()),
            Entry::Receipt {
                receipt, filing, ..
            } => {
                let revision = receipt.state_revision_after;
                self.apply_receipt(&receipt.device_id, receipt.command_id, *filing, revision);
            }
            Entry::Revoked(tokens) => self.revoked.clone_from(tokens),
            Entry::Witnessed(kept) => self.witnessed = Some(*kept),
            Entry::Checkpoint | Entry::Latch(_) => {}
        }
        if let Some((device, ledger)) = &write.ledger {
            self.ledgers.insert(device.clone(), (**ledger).clone());
        }
    }

    /// A ramp writes its intent again at each step.
    pub fn apply_intent(&mut self, intent: Intent) {
        let new = &intent.receipt;
        self.intents.retain(|it| {
            (&it.receipt.device_id, it.receipt.command_id) != (&new.device_id, new.command_id)
        });
        self.intents.push(intent);
    }

    pub fn apply_receipt(
        &mut self,
        device: &DeviceId,
        command: CommandId,
        filing: Filing,
        revision: Option<u64>,
    ) {
        if filing.closes_intent() {
            self.intents
                .retain(|it| (&it.receipt.device_id, it.receipt.command_id) != (device, command));
        }
        if let Some(revision) = revision {
            let highest = self.revisions.entry(device.clone()).or_default();
            *highest = revision.max(*highest);
        }
    }
}
