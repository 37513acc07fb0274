//! How this product uses openraft: its types, its timing, and the form of a log entry.

mod messages;

use std::fmt;
use std::fs::File;

use bytes::Bytes;
use fabric_control_core::state::{NodeId, Outcome, Proposal};
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Code, MhsError};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias;
use openraft::{Config, SnapshotPolicy};

pub use self::messages::{InstallSnapshot, RaftCall, RaftReply, SnapshotChunk};

openraft::declare_raft_types!(
    /// A node's data is its member's name. Addresses change, so the links look them up.
    pub Types: D = StampedProposal, R = Outcome, NodeId = NodeId, Node = String
);

pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type Membership = openraft::Membership<NodeId, String>;
/// A membership, with the id of the entry that set it.
pub type LoggedMembership = alias::StoredMembershipOf<Types>;
pub type Metrics = openraft::RaftMetrics<Types>;
pub type Snapshot = alias::SnapshotOf<Types, File>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;

/// Leaves room, within one message between members, for the entries sent along with it.
const MAX_PROPOSAL_BYTES: usize = fabric_link::MAX_MESSAGE_BYTES - 1024 * 1024;

/// A follower stands for election after the longest timeout plus its own: 1.4 to 1.8 s, or at
/// least four heartbeats in a row.
pub fn config() -> Config {
    Config {
        heartbeat_interval: 300,
        election_timeout_min: 500,
        election_timeout_max: 900,
        enable_pre_vote: Some(true),
        // Otherwise a former leader skips the pre-vote when it restarts, and deposes its successor.
        enable_leader_restore: Some(false),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(4096),
        max_in_snapshot_log_to_keep: 1024,
        ..Config::default()
    }
}

pub fn log_id(term: u64, leader: NodeId, index: u64) -> LogId {
    let leader = LeaderId {
        term,
        node_id: leader,
    };
    LogId::new(leader, index)
}

pub fn vote(term: u64, candidate: NodeId, is_committed: bool) -> Vote {
    match is_committed {
        true => Vote::new_committed(term, candidate),
        false => Vote::new(term, candidate),
    }
}

/// A proposal as it stands in the log. It stays encoded until it is applied, so that storing and
/// sending it cost a copy and no more.
#[derive(Clone, Debug)]
pub struct StampedProposal {
    pub leader_time: FacilityTime,
    pub encoded: Bytes,
}

impl fmt::Display for StampedProposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} bytes at {}",
            self.encoded.len(),
            self.leader_time.time
        )
    }
}

/// Encodes a proposal for the log, unless members could not pass it on or read it back. An entry
/// that no member can read would stop them all.
pub fn encode_proposal(proposal: &Proposal) -> Result<Bytes, MhsError> {
    let encoded = proposal.encode();
    if encoded.len() > MAX_PROPOSAL_BYTES {
        let message = format!("the cluster takes at most {MAX_PROPOSAL_BYTES} bytes at once");
        return Err(MhsError::new(Code::PayloadTooLarge, message));
    }
    // Evidence was read from this same form when it arrived from its bench.
    if !proposal.change.is_evidence() {
        Proposal::decode(encoded.clone()).map_err(|error| {
            let message = format!("the cluster cannot store this change: {error}");
            MhsError::new(Code::InvalidParams, message)
        })?;
    }
    Ok(encoded)
}
