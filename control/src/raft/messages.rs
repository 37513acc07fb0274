//! Raft's calls and replies, and their form in `cluster.proto`.

use bytes::Bytes;
use fabric_proto::message;
use fabric_proto::pb::cluster::{self as pb, log_entry, raft_call, raft_reply};
use fabric_proto::pb::{Nothing, entry};
use fabric_proto::wire::{Wire, WireError, field};
use fabric_schemas::InstanceId;
use openraft::EntryPayload;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, TransferLeaderRequest,
    VoteRequest, VoteResponse,
};

use super::{
    Entry, LogId, LoggedMembership, Membership, SnapshotMeta, StampedProposal, Types, Vote,
};

pub enum RaftCall {
    Append(AppendEntriesRequest<Types>),
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    TransferLeader(TransferLeaderRequest<Types>),
    SnapshotChunk(SnapshotChunk),
    InstallSnapshot(InstallSnapshot),
}

pub enum RaftReply {
    Done,
    Appended(AppendResult<Types>),
    Vote(VoteResponse<Types>),
    /// With the receiver's vote.
    Installed(Vote),
}

pub struct SnapshotChunk {
    /// New for each attempt, so that the chunks of two attempts never mix.
    pub transfer: InstanceId,
    pub offset: u64,
    pub data: Bytes,
}

pub struct InstallSnapshot {
    pub transfer: InstanceId,
    pub size: u64,
    pub vote: Vote,
    pub meta: SnapshotMeta,
}

message!(SnapshotChunk => pb::SnapshotChunk { transfer, offset, data });
message!(StampedProposal => pb::StampedProposal { leader_time, encoded });

impl Wire<pb::RaftCall> for RaftCall {
    fn to_wire(&self) -> pb::RaftCall {
        use raft_call::Kind;
        let kind = match self {
            Self::Append(call) => Kind::Append(pb::AppendEntries {
                vote: Some(write_vote(&call.vote)),
                previous: call.prev_log_id.as_ref().map(write_id),
                entries: call.entries.iter().map(write_entry).collect(),
                leader_commit: call.leader_commit.as_ref().map(write_id),
            }),
            Self::PreVote(call) => Kind::PreVote(write_vote_request(call)),
            Self::Vote(call) => Kind::Vote(write_vote_request(call)),
            Self::TransferLeader(call) => Kind::TransferLeader(pb::TransferLeader {
                leader: Some(write_vote(call.from_leader())),
                successor: *call.to_node_id(),
                last: call.last_log_id().map(write_id),
            }),
            Self::SnapshotChunk(chunk) => Kind::SnapshotChunk(chunk.to_wire()),
            Self::InstallSnapshot(call) => {
                let membership = &call.meta.last_membership;
                Kind::InstallSnapshot(pb::InstallSnapshot {
                    transfer: call.transfer.to_wire(),
                    size: call.size,
                    vote: Some(write_vote(&call.vote)),
                    last: call.meta.last_log_id.as_ref().map(write_id),
                    membership_id: membership.log_id().as_ref().map(write_id),
                    membership: Some(write_membership(membership.membership())),
                })
            }
        };
        pb::RaftCall { kind: Some(kind) }
    }

    fn from_wire(wire: pb::RaftCall) -> Result<Self, WireError> {
        use raft_call::Kind;
        Ok(match wire.kind.ok_or_else(WireError::unknown_kind)? {
            Kind::Append(call) => {
                let entries = call.entries.into_iter().map(read_entry);
                Self::Append(AppendEntriesRequest {
                    vote: read_vote(required("vote", call.vote)?),
                    prev_log_id: call.previous.map(read_id),
                    entries: entries.collect::<Result<_, _>>()?,
                    leader_commit: call.leader_commit.map(read_id),
                })
            }
            Kind::PreVote(call) => Self::PreVote(read_vote_request(call)?),
            Kind::Vote(call) => Self::Vote(read_vote_request(call)?),
            Kind::TransferLeader(call) => Self::TransferLeader(TransferLeaderRequest::new(
                read_vote(required("leader", call.leader)?),
                call.successor,
                call.last.map(read_id),
            )),
            Kind::SnapshotChunk(chunk) => Self::SnapshotChunk(Wire::from_wire(chunk)?),
            Kind::InstallSnapshot(call) => {
                let membership = read_membership(required("membership", call.membership)?)?;
                let membership_id = call.membership_id.map(read_id);
                Self::InstallSnapshot(InstallSnapshot {
                    transfer: field("transfer", call.transfer)?,
                    size: call.size,
                    vote: read_vote(required("vote", call.vote)?),
                    meta: SnapshotMeta {
                        last_log_id: call.last.map(read_id),
                        last_membership: LoggedMembership::new(membership_id, membership),
                    },
                })
            }
        })
    }
}

impl Wire<pb::RaftReply> for RaftReply {
    fn to_wire(&self) -> pb::RaftReply {
        use raft_reply::Kind;
        let kind = match self {
            Self::Done => Kind::Done(Nothing {}),
            Self::Appended(Ok(last)) => Kind::Matched(pb::Matched {
                last: last.as_ref().map(write_id),
            }),
            Self::Appended(Err(AppendError::Conflict { log_id, hint })) => {
                let samples = hint.iter().flat_map(|hint| &hint.log_ids);
                Kind::Conflict(pb::Conflict {
                    previous: Some(write_id(log_id)),
                    hint: samples.map(write_id).collect(),
                })
            }
            Self::Appended(Err(AppendError::HigherVote(vote))) => {
                Kind::HigherVote(write_vote(vote))
            }
            Self::Vote(reply) => Kind::Vote(pb::VoteReply {
                vote: Some(write_vote(&reply.vote)),
                is_granted: reply.vote_granted,
                last: reply.last_log_id.as_ref().map(write_id),
            }),
            Self::Installed(vote) => Kind::Installed(write_vote(vote)),
        };
        pb::RaftReply { kind: Some(kind) }
    }

    fn from_wire(wire: pb::RaftReply) -> Result<Self, WireError> {
        use raft_reply::Kind;
        Ok(match wire.kind.ok_or_else(WireError::unknown_kind)? {
            Kind::Done(_) => Self::Done,
            Kind::Matched(reply) => Self::Appended(Ok(reply.last.map(read_id))),
            Kind::Conflict(reply) => {
                let samples: Vec<_> = reply.hint.into_iter().map(read_id).collect();
                Self::Appended(Err(AppendError::Conflict {
                    log_id: read_id(required("previous", reply.previous)?),
                    hint: (!samples.is_empty()).then(|| ConflictHint::new(samples)),
                }))
            }
            Kind::HigherVote(vote) => Self::Appended(Err(AppendError::HigherVote(read_vote(vote)))),
            Kind::Vote(reply) => Self::Vote(VoteResponse {
                vote: read_vote(required("vote", reply.vote)?),
                vote_granted: reply.is_granted,
                last_log_id: reply.last.map(read_id),
            }),
            Kind::Installed(vote) => Self::Installed(read_vote(vote)),
        })
    }
}

fn required<T>(name: &'static str, field: Option<T>) -> Result<T, WireError> {
    field.ok_or_else(|| WireError::invalid("it is missing").within(name))
}

fn write_id(id: &LogId) -> pb::LogId {
    pb::LogId {
        term: id.leader_id.term,
        leader: id.leader_id.node_id,
        index: id.index,
    }
}

fn read_id(id: pb::LogId) -> LogId {
    super::log_id(id.term, id.leader, id.index)
}

fn write_vote(vote: &Vote) -> pb::Vote {
    pb::Vote {
        term: vote.leader_id.term,
        candidate: vote.leader_id.node_id,
        is_committed: vote.committed,
    }
}

fn read_vote(vote: pb::Vote) -> Vote {
    super::vote(vote.term, vote.candidate, vote.is_committed)
}

fn write_vote_request(call: &VoteRequest<Types>) -> pb::RequestVote {
    pb::RequestVote {
        vote: Some(write_vote(&call.vote)),
        last: call.last_log_id.as_ref().map(write_id),
        handed_over_by: call.leadership_transfer_from.as_ref().map(write_vote),
    }
}

fn read_vote_request(call: pb::RequestVote) -> Result<VoteRequest<Types>, WireError> {
    Ok(VoteRequest {
        vote: read_vote(required("vote", call.vote)?),
        last_log_id: call.last.map(read_id),
        leadership_transfer_from: call.handed_over_by.map(read_vote),
    })
}

fn write_membership(membership: &Membership) -> pb::Membership {
    let configs = membership.get_joint_config().iter().map(|voters| {
        let ids = voters.iter().copied().collect();
        entry::Voters { ids }
    });
    let names = membership.nodes().map(|(id, name)| (*id, name.clone()));
    pb::Membership {
        configs: configs.collect(),
        names: names.collect(),
    }
}

fn read_membership(membership: pb::Membership) -> Result<Membership, WireError> {
    let configs = membership.configs.into_iter();
    let configs = configs.map(|voters| voters.ids.into_iter().collect());
    Membership::new(configs.collect(), membership.names).map_err(WireError::invalid)
}

fn write_entry(entry: &Entry) -> pb::LogEntry {
    use log_entry::Kind;
    let kind = match &entry.payload {
        EntryPayload::Blank => Kind::Blank(Nothing {}),
        EntryPayload::Normal(proposal) => Kind::Proposal(proposal.to_wire()),
        EntryPayload::Membership(membership) => Kind::Membership(write_membership(membership)),
    };
    pb::LogEntry {
        id: Some(write_id(&entry.log_id)),
        kind: Some(kind),
    }
}

fn read_entry(entry: pb::LogEntry) -> Result<Entry, WireError> {
    use log_entry::Kind;
    let payload = match entry.kind.ok_or_else(WireError::unknown_kind)? {
        Kind::Blank(_) => EntryPayload::Blank,
        Kind::Proposal(proposal) => EntryPayload::Normal(Wire::from_wire(proposal)?),
        Kind::Membership(membership) => EntryPayload::Membership(read_membership(membership)?),
    };
    let log_id = read_id(required("id", entry.id)?);
    Ok(Entry { log_id, payload })
}
