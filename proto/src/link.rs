//! A link's handshake, and what a bench asks of its member.

use std::collections::BTreeMap;

use fabric_evidence::{Genesis, SealedBatch};
use fabric_schemas::chain::Head;
use fabric_schemas::custody::DeviceControls;
use fabric_schemas::manifest::Manifest;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{DeviceId, InstanceId, RawJson, StopId, Timestamp};
use serde::{Deserialize, Serialize};

/// A bench's first word on a link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// The [`CLUSTER_VERSION`](crate::CLUSTER_VERSION) of the bench's build.
    pub version: u32,
    pub genesis: Genesis,
    pub manifests: Vec<Manifest>,
    /// Facility stops that the bench has not seen committed.
    pub stops: Vec<StopOrder>,
    /// What operators have said of its devices. A cluster that was restored has forgotten some.
    pub custody: BTreeMap<DeviceId, DeviceControls>,
    /// Random for each start of the process. Two that answer at once are clones.
    pub run: InstanceId,
    /// A reload has changed `manifests`, and the bench is about to ask [`Question::Redescribe`].
    pub is_untold: bool,
}

/// The member's answer to [`Hello`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// The stops that the bench owes.
    pub stops: Vec<StopOrder>,
    /// Those of [`Hello::stops`] that the bench need not offer again.
    pub committed: Vec<StopId>,
    /// Its key has been revoked. It must latch for good, and the link then closes.
    pub is_retired: bool,
}

/// Receipts that the facility's record may lack. They reach a member ahead of the answer that
/// tells of them, so the member can record them if the bench's disk is lost.
#[derive(Clone, Debug, PartialEq)]
pub struct Tail {
    /// It follows the lane's previous tail, or a receipt that the record has.
    pub batch: SealedBatch,
    /// The bench knows that the record has its receipts up to this `seq`.
    pub recorded: u64,
}

/// What became of a batch. Each holds the end of the bench's chain in the facility's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Appended {
    Recorded(Head),
    /// The batch does not start where the record ends.
    Gap(Head),
    /// The batch contradicts the record.
    Fork(Head),
}

/// What a bench seldom asks of the cluster. Each variant names its
/// [`MemberReply`](crate::reply::MemberReply).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// The next page of what earlier holders of its name have left. Reply: `Inherited`.
    Inherit(LineageCursor),
    /// As `Inherit`, with the bench's own chain last. A damaged bench asks it.
    Recall(LineageCursor),
    /// How many receipts of the bench's chain have moved to the archive. Reply: `Archived`.
    Archived,
    /// The bench does not continue its chain, for this reason. Reply: `Done`, once that is recorded.
    Forked(String),
    /// The bench's devices have changed. Reply: `Done`, once the cluster holds its new [`Hello`].
    Redescribe,
    /// The bench has the journal of an earlier holder of its name, and will ship what the record
    /// lacks of it. Reply: `Recorded`, once the cluster has that chain and its locks.
    HandOver(Box<FormerChain>),
    /// Its devices' alarms, as the record last had them. Reply: `Alarms`.
    Alarms,
}

/// What an earlier holder of a bench's name has left.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormerChain {
    pub certificate_pem: String,
    pub genesis: Genesis,
    pub controls: BTreeMap<DeviceId, DeviceControls>,
}

/// A place in the chains that earlier holders of a bench's name have left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LineageCursor {
    /// Counted from the first holder.
    pub holder: usize,
    pub seq: u64,
}

/// One page of the receipts that earlier holders of a bench's name have left.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LineagePage {
    /// As their callers were given them.
    pub receipts: Vec<RawJson>,
    /// When the last holder was last heard of. No budget's window has run since.
    pub ended_at: Timestamp,
    pub next: LineageCursor,
}
