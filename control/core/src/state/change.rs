//! What can be proposed to the cluster, and what it answers.

use std::collections::BTreeSet;
use std::sync::Arc;

use fabric_access::session::{Session, SessionChange};
use fabric_evidence::{Genesis, SealedBatch};
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CommandId, Digest, MhsError, Name, ReceiptId, StopId, json};
use serde::{Deserialize, Serialize};

use super::{
    Access, AccessChange, Admission, ApprovalChange, BenchDescription, Invitation, Maintenance,
    NodeId, OrderChange, PlanChange, PublicKey, ReceiptSummary, Restoration,
};
use super::{AlarmUpdate, ReceiverChange};

/// Stays the same when a write is sent again, so that it is applied once.
pub type RequestId = CommandId;

#[derive(Clone, Serialize, Deserialize)]
pub struct Proposal {
    pub id: RequestId,
    #[serde(rename = "command")]
    pub change: Change,
    /// It is recorded only if the change takes effect.
    pub receipt: Option<ClusterReceipt>,
    /// It comes from a log of format 2, and has only the effects that it had there.
    #[serde(skip)]
    pub is_migrated: bool,
}

impl Proposal {
    pub fn new(id: RequestId, change: Change) -> Self {
        Self {
            id,
            change,
            receipt: None,
            is_migrated: false,
        }
    }

    /// A change with its receipt, whose id is the request's: offered twice, it is recorded once.
    pub fn recorded(change: Change, receipt: &Receipt) -> Self {
        Self {
            id: RequestId::from_u128(receipt.receipt_id.as_u128()),
            change,
            receipt: Some(ClusterReceipt {
                id: receipt.receipt_id,
                stop_id: receipt.vendor.fabric.stop_id,
                body: json::canonical(receipt),
            }),
            is_migrated: false,
        }
    }
}

/// A receipt of the cluster's own. Its proposer writes the body, so that members of different
/// versions still hash the same bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClusterReceipt {
    pub id: ReceiptId,
    pub stop_id: Option<StopId>,
    pub body: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Found(Box<Foundation>),
    /// Stores a join token under the hash of its secret.
    Invite(Digest, Invitation),
    Admit(Admission),
    /// Records that raft's voters have become these.
    NoteVoters(BTreeSet<NodeId>),
    Describe(Box<BenchDescription>),
    /// Made by [`Change::append`].
    Append {
        bench: Name,
        batch: SealedBatch,
        /// One for each receipt. Only a log of format 2 holds batches as JSON, and it had none.
        #[serde(skip)]
        summaries: Vec<ReceiptSummary>,
    },
    Session(SessionChange),
    Access(AccessChange),
    Approval(ApprovalChange),
    Orders(OrderChange),
    #[serde(rename = "upkeep")]
    Maintenance(Maintenance),
    Restore(Box<Restoration>),
    /// Changes nothing but the record.
    Note,
    /// Every bench that it concerns, outside `confirmed`, owes this stop from now on.
    Stop {
        order: StopOrder,
        confirmed: BTreeSet<Name>,
    },
    Plan(PlanChange),
    Alarm(AlarmUpdate),
    Receiver(ReceiverChange),
    SetApiUrls {
        member: PublicKey,
        urls: Vec<String>,
    },
    ReportVersion {
        process: Name,
        key: PublicKey,
        version: u32,
    },
}

impl Change {
    /// Checks and reads a batch's receipts, so that no member's parser has a say in applying it.
    pub fn append(bench: Name, batch: SealedBatch) -> Result<Self, MhsError> {
        let summaries = ReceiptSummary::of_batch(&bench, &batch)?;
        Ok(Self::Append {
            bench,
            batch,
            summaries,
        })
    }

    pub fn is_evidence(&self) -> bool {
        matches!(self, Self::Append { .. })
    }

    /// Whether applying it again is harmless, so that its request id need not be kept.
    pub(super) fn is_idempotent(&self) -> bool {
        self.is_evidence()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Foundation {
    pub genesis: Genesis,
    pub member: Name,
    pub key: PublicKey,
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done,
    /// It was so already.
    Unchanged,
    Refused(MhsError),
    Session(Arc<Session>),
    /// The bench's chain in the record now ends here, with the batch.
    Recorded(Head),
    /// The batch starts after this end of the bench's chain.
    Gap(Head),
    /// The batch contradicts the chain that ends here.
    Fork(Head),
    /// The batch ends at `end`, before the chain's `head`. Only the record itself can say
    /// whether it is a late copy or a fork.
    Earlier {
        end: Head,
        head: Head,
    },
}
