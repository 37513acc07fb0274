//! How this product uses openraft: its types, its timing, and the form of a log entry.

mod network;

use bytes::Bytes;
use fabric_control_core::state::{NodeId, Outcome, Proposal};
use fabric_schemas::{Code, MhsError, Timestamp};
use openraft::{Config, SnapshotPolicy};
use serde::{Deserialize, Serialize};

pub use self::network::{Network, RaftCall};
use crate::store::{FORMAT, StoreError, check_format};

openraft::declare_raft_types!(
    /// A node's data is its member's name. Addresses change, so the links look them up.
    pub Types: D = Stamped, R = Outcome, NodeId = NodeId, Node = String,
        SnapshotData = tokio::fs::File
);

pub type Raft = openraft::Raft<Types>;
pub type Entry = openraft::Entry<Types>;
pub type LogId = openraft::LogId<NodeId>;
pub type Vote = openraft::Vote<NodeId>;
pub type Membership = openraft::StoredMembership<NodeId, String>;
pub type Metrics = openraft::RaftMetrics<NodeId, String>;
pub type SnapshotMeta = openraft::SnapshotMeta<NodeId, String>;
pub type StorageError = openraft::StorageError<NodeId>;

/// Leaves room, within one message between members, for the entries sent along with it.
const MAX_PROPOSAL_BYTES: usize = fabric_link::MAX_MESSAGE_BYTES - 1024 * 1024;

/// openraft sends a heartbeat every 1.5 intervals. A follower stands for election after the
/// longest timeout plus its own: 1.4 to 1.8 s, or at least four heartbeats in a row.
pub fn config() -> Config {
    Config {
        heartbeat_interval: 200,
        election_timeout_min: 500,
        election_timeout_max: 900,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(4096),
        max_in_snapshot_log_to_keep: 1024,
        snapshot_max_chunk_size: 256 * 1024,
        install_snapshot_timeout: 60_000,
        ..Config::default()
    }
}

/// A proposal as it stands in the log. It stays encoded until it is applied, so that storing and
/// sending it cost a copy and no more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stamped {
    format: u32,
    leader_time_ms: u64,
    proposal_json: Bytes,
}

impl Stamped {
    pub fn new(proposal: &Proposal) -> Result<Self, MhsError> {
        let json: Box<str> = fabric_schemas::json::to_raw(proposal).into();
        if json.len() > MAX_PROPOSAL_BYTES {
            let message = format!("the cluster takes at most {MAX_PROPOSAL_BYTES} bytes at once");
            return Err(MhsError::new(Code::PayloadTooLarge, message));
        }
        Ok(Self {
            format: FORMAT,
            leader_time_ms: 0,
            proposal_json: json.into_boxed_bytes().into(),
        })
    }

    pub fn at(self, leader_time: Timestamp) -> Self {
        Self {
            leader_time_ms: leader_time.as_ms(),
            ..self
        }
    }

    pub fn open(&self) -> Result<(Proposal, Timestamp), StoreError> {
        check_format("an entry of the log", self.format)?;
        let proposal = serde_json::from_slice(&self.proposal_json)?;
        Ok((proposal, Timestamp::from_ms(self.leader_time_ms)))
    }
}
