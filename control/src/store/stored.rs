//! Raft's state as this product stores it, so that no upgrade of openraft changes a data folder.
//!
//! Log entries are postcard in a frame, and the rest is JSON. A change to these types is a new format.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use fabric_control_core::state::NodeId;
use fabric_schemas::Timestamp;
use fabric_schemas::time::FacilityTime;
use openraft::EntryPayload;
use serde::{Deserialize, Serialize};

use super::{StoreError, framed, unframed};
use crate::raft::{self, StampedProposal};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LogId {
    pub term: u64,
    pub leader: NodeId,
    pub index: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    pub candidate: NodeId,
    pub is_committed: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Membership {
    /// One set of voters, or two while the voters change.
    pub configs: Vec<BTreeSet<NodeId>>,
    /// Of voters and learners.
    pub names: BTreeMap<NodeId, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub id: LogId,
    pub payload: Payload,
}

#[derive(Serialize, Deserialize)]
pub enum Payload {
    Blank,
    Proposal {
        leader_era: u64,
        leader_time_ms: u64,
        /// The protobuf message, exactly as it was proposed.
        encoded: Bytes,
    },
    Membership(Membership),
}

/// How far the log has been applied. It is also all that a snapshot needs to say of itself.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub applied: Option<LogId>,
    /// The entry that set `membership`.
    pub membership_id: Option<LogId>,
    pub membership: Membership,
}

impl From<raft::LogId> for LogId {
    fn from(id: raft::LogId) -> Self {
        Self {
            term: id.leader_id.term,
            leader: id.leader_id.node_id,
            index: id.index,
        }
    }
}

impl From<LogId> for raft::LogId {
    fn from(id: LogId) -> Self {
        raft::log_id(id.term, id.leader, id.index)
    }
}

impl From<raft::Vote> for Vote {
    fn from(vote: raft::Vote) -> Self {
        Self {
            term: vote.leader_id.term,
            candidate: vote.leader_id.node_id,
            is_committed: vote.committed,
        }
    }
}

impl From<Vote> for raft::Vote {
    fn from(vote: Vote) -> Self {
        raft::vote(vote.term, vote.candidate, vote.is_committed)
    }
}

impl From<&raft::Membership> for Membership {
    fn from(membership: &raft::Membership) -> Self {
        let names = membership.nodes().map(|(id, name)| (*id, name.clone()));
        Self {
            configs: membership.get_joint_config().clone(),
            names: names.collect(),
        }
    }
}

impl TryFrom<Membership> for raft::Membership {
    type Error = StoreError;

    fn try_from(membership: Membership) -> Result<Self, StoreError> {
        Self::new(membership.configs, membership.names).map_err(StoreError::of_decoder)
    }
}

impl From<&raft::SnapshotMeta> for Progress {
    fn from(meta: &raft::SnapshotMeta) -> Self {
        Self {
            applied: meta.last_log_id.map(LogId::from),
            membership_id: meta.last_membership.log_id().map(LogId::from),
            membership: meta.last_membership.membership().into(),
        }
    }
}

impl TryFrom<Progress> for raft::SnapshotMeta {
    type Error = StoreError;

    fn try_from(progress: Progress) -> Result<Self, StoreError> {
        let membership_id = progress.membership_id.map(Into::into);
        let membership = progress.membership.try_into()?;
        Ok(Self {
            last_log_id: progress.applied.map(Into::into),
            last_membership: raft::LoggedMembership::new(membership_id, membership),
        })
    }
}

impl Entry {
    pub fn encode(&self) -> Result<Vec<u8>, StoreError> {
        Ok(framed(&postcard::to_stdvec(self)?))
    }
}

pub fn write_entry(entry: &raft::Entry) -> Result<Vec<u8>, StoreError> {
    let payload = match &entry.payload {
        EntryPayload::Blank => Payload::Blank,
        EntryPayload::Normal(proposal) => Payload::Proposal {
            leader_era: proposal.leader_time.era,
            leader_time_ms: proposal.leader_time.time.as_ms(),
            encoded: proposal.encoded.clone(),
        },
        EntryPayload::Membership(membership) => Payload::Membership(membership.into()),
    };
    let id = entry.log_id.into();
    Entry { id, payload }.encode()
}

pub fn read_entry(bytes: &[u8]) -> Result<raft::Entry, StoreError> {
    let entry: Entry = postcard::from_bytes(unframed(bytes)?.0)?;
    let payload = match entry.payload {
        Payload::Blank => EntryPayload::Blank,
        Payload::Proposal {
            leader_era,
            leader_time_ms,
            encoded,
        } => EntryPayload::Normal(StampedProposal {
            leader_time: FacilityTime {
                era: leader_era,
                time: Timestamp::from_ms(leader_time_ms),
            },
            encoded,
        }),
        Payload::Membership(membership) => EntryPayload::Membership(membership.try_into()?),
    };
    let log_id = entry.id.into();
    Ok(raft::Entry { log_id, payload })
}
