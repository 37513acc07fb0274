//! What members ask of each other. `cluster.proto` defines each request and names its reply.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use fabric_control_core::coordinator::HeldStop;
use fabric_control_core::heads::Fingerprint;
use fabric_control_core::state::{NodeId, Outcome, PublicKey, Run};
use fabric_link::{PeerError, Peers};
use fabric_proto::pb::cluster as pb;
use fabric_proto::wire::Wire;
use fabric_proto::{CLUSTER_VERSION, message, oneof};
use fabric_schemas::alarm::Alarm;
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Code, MhsError, Name, Timestamp};

use crate::raft::{RaftCall, RaftReply};
use crate::store::StoredFile;

pub enum Request {
    Raft {
        to: NodeId,
        call: RaftCall,
    },
    Backfill(Head, Vec<Run>),
    Propose(Bytes),
    Confirm,
    AwaitApplied(u64),
    Offer(Box<HeldStop>),
    StopBench(Name, StopOrder),
    RecordTails,
    Clock,
    Benches,
    Archives,
    Files {
        after: Option<StoredFile>,
    },
    Read(StoredFile, u64),
    Fingerprints,
    Condition,
    Readmit {
        key: PublicKey,
        cause: String,
    },
    TakeKey {
        certificate_pem: String,
        key_pem: String,
    },
    Revoke(Timestamp),
}

pub enum Reply {
    Done,
    Raft(RaftReply),
    RecordEnd(u64),
    Committed(Committed),
    Confirmed(Confirmed),
    Clock(ClockReport),
    Stopped(Vec<DeviceStop>),
    Benches(BTreeSet<Name>),
    Files(BTreeSet<StoredFile>),
    Chunk(Option<Chunk>),
    Fingerprints(Vec<Fingerprint>),
    Condition(Condition),
}

/// The leader's answer to a write.
pub struct Committed {
    pub index: u64,
    pub outcome: Outcome,
}

/// The leader's answer when a quorum has shown that it still leads.
pub struct Confirmed {
    /// Everything committed so far is at or before this index.
    pub index: u64,
    pub leader_time: FacilityTime,
    /// If not, the time is only known to have passed.
    pub is_time_agreed: bool,
}

pub struct ClockReport {
    pub host_time: Timestamp,
    /// None while the member does not know it.
    pub facility_time: Option<FacilityTime>,
}

/// What a member says of itself.
pub struct Condition {
    pub has_authority: bool,
    pub alarms: Vec<Alarm>,
}

/// A part of a file.
pub struct Chunk {
    /// Of the whole file.
    pub size: u64,
    pub data: Bytes,
}

oneof!(Request => pb::Request, pb::request::Kind {
    Raft { to, call } = pb::AddressedRaftCall,
    Backfill(floor, runs) = pb::Backfill,
    Propose(encoded),
    Confirm,
    AwaitApplied(index),
    Offer(stop),
    StopBench(bench, order) = pb::StopBench,
    RecordTails,
    Clock,
    Benches,
    Archives,
    Files { after } = pb::ListFiles,
    Read(file, offset) = pb::ReadFile,
    Fingerprints,
    Condition,
    Readmit { key, cause } = pb::Readmit,
    TakeKey { certificate_pem, key_pem } = pb::IssuingKey,
    Revoke(before),
});
oneof!(Reply => pb::Reply, pb::reply::Kind {
    Done,
    Raft(reply),
    RecordEnd(seq),
    Committed(committed),
    Confirmed(confirmed),
    Clock(report),
    Stopped(devices) = pb::StoppedDevices,
    Benches(names) = pb::LinkedBenches,
    Files(files) = pb::Files,
    Chunk(chunk) = pb::ChunkIfHeld,
    Fingerprints(recent) = pb::Fingerprints,
    Condition(condition),
});
oneof!(StoredFile => pb::File, pb::file::Kind {
    Archive { first, last } = pb::ArchiveFile,
    Artifact(digest),
    History { first, digest } = pb::HistoryFile,
});
message!(Committed => pb::Committed { index, outcome });
message!(Confirmed => pb::Confirmed { index, leader_time, is_time_agreed });
message!(ClockReport => pb::ClockReport { host_time, facility_time });
message!(Condition => pb::Condition { has_authority, alarms });
message!(Chunk => pb::Chunk { size, data });

/// Lets the caller of [`ask`] name the content of the reply that it expects.
macro_rules! reply_contents {
    ($($content:ty: $reply:pat => $value:expr,)+) => {$(
        impl TryFrom<Reply> for $content {
            type Error = Reply;

            fn try_from(reply: Reply) -> Result<Self, Reply> {
                match reply {
                    $reply => Ok($value),
                    other => Err(other),
                }
            }
        }
    )+};
}

reply_contents! {
    (): Reply::Done => (),
    RaftReply: Reply::Raft(reply) => reply,
    u64: Reply::RecordEnd(seq) => seq,
    Committed: Reply::Committed(committed) => committed,
    Confirmed: Reply::Confirmed(confirmed) => confirmed,
    ClockReport: Reply::Clock(report) => report,
    Vec<DeviceStop>: Reply::Stopped(devices) => devices,
    BTreeSet<Name>: Reply::Benches(names) => names,
    BTreeSet<StoredFile>: Reply::Files(files) => files,
    Option<Chunk>: Reply::Chunk(chunk) => chunk,
    Vec<Fingerprint>: Reply::Fingerprints(recent) => recent,
    Condition: Reply::Condition(condition) => condition,
}

impl Request {
    /// Stops travel on a connection of their own, which no other message can block.
    pub fn is_stop(&self) -> bool {
        matches!(self, Self::Offer(_) | Self::StopBench(..))
    }
}

pub async fn ask<T: TryFrom<Reply>>(
    peers: &Peers,
    to: &Name,
    request: &Request,
    within: Duration,
) -> Result<T, MhsError> {
    let message = pb::PeerRequest {
        request: Some(request.to_wire()),
        version: CLUSTER_VERSION,
    };
    let reply = match request.is_stop() {
        true => peers.urgent(to, message, within).await,
        false => peers.call(to, message, within).await,
    };
    match reply {
        Ok(reply) => T::try_from(Reply::from_wire(reply)?).map_err(|_| unexpected_reply()),
        Err(PeerError::Refused(refusal)) => Err(refusal),
        Err(error) => Err(MhsError::new(Code::Unavailable, format!("{to}: {error}"))),
    }
}

pub fn unexpected_reply() -> MhsError {
    let message = "a member answered with the reply to another kind of request";
    MhsError::new(Code::TransportProtocol, message)
}
