//! The traits through which a bench and a member hear their links.

use std::collections::BTreeMap;
use std::ops::Range;

use async_trait::async_trait;
use ed25519_dalek::{SigningKey, VerifyingKey};
use fabric_evidence::SealedBatch;
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::pb::Admission;
use fabric_proto::pb::cluster::{PeerRequest, Reply};
use fabric_proto::reply::{BenchReply, MemberReply};
use fabric_proto::{Appended, Hello, Question, Tail, Welcome};
use fabric_schemas::chain::Head;
use fabric_schemas::owner::SessionState;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{MhsError, Name, SessionId};
use fabric_trust::{JoinRequest, Peer};
use tokio::time::Instant;

use crate::BenchLink;

/// A call's times, on the bench's clock. None is later than the truth.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// When the member sent it. The remaining times in it count from here.
    pub sent: Instant,
    pub deadline: Instant,
}

/// A bench, as its links see it. Each request has its own task, which outlives a lost link.
#[async_trait]
pub trait BenchService: Send + Sync + 'static {
    fn hello(&self) -> Hello;

    /// The link carries no call until this returns. It may carry `stop` and `head`.
    async fn welcome(&self, welcome: Welcome);

    /// `origin` is on the bench's clock too, and no later than the truth.
    async fn call(
        &self,
        call: BenchCall,
        origin: Origin,
        timing: Timing,
    ) -> Result<BenchReply, MhsError>;

    /// A stop that the cluster keeps: of every device, unless it names its `only` one.
    async fn stop(&self, order: StopOrder) -> Vec<DeviceStop>;

    /// The newest durable receipt.
    async fn head(&self) -> Head;

    /// From the last `seq` that the facility's record is known to have, to the newest durable one.
    /// It is empty if the record will take no more of this chain.
    fn unrecorded(&self) -> Range<u64>;

    /// One batch of the durable receipts that follow the `seq` `after`.
    async fn seal(&self, after: u64, key: &SigningKey) -> Result<SealedBatch, MhsError>;
}

/// A control member, as its links see it.
///
/// A `retryable` error sends a bench or a joiner to another member. A future is dropped when its
/// caller gives up, unless it serves an urgent message.
#[async_trait]
pub trait MemberService: Send + Sync + 'static {
    /// Checks the role and name against the secret's record, spends the secret and admits the
    /// joiner. A repeat by the same key must succeed, and by another must not.
    async fn join(&self, request: JoinRequest) -> Result<Admission, MhsError>;

    /// The certificate of the bench that is registered with this key: a new one, if that is due.
    async fn renew(&self, bench: &Name, key: &VerifyingKey) -> Result<String, MhsError>;

    /// Whether the roster has this key under that name, now or as retired.
    fn lists(&self, bench: &Peer) -> bool;

    async fn consult(&self, bench: &Peer, question: Question) -> Result<MemberReply, MhsError>;

    /// `hello` names only the link's own bench. The link already carries stops: one that is
    /// registered before the owed stops are listed misses none. An error closes it.
    async fn hello(&self, link: BenchLink, hello: Hello) -> Result<Welcome, MhsError>;

    /// The `seq` of the last receipt in this member's record.
    fn record_seq(&self) -> u64;

    /// The end of the bench's chain in the facility's record.
    async fn recorded(&self, bench: &Peer) -> Result<Head, MhsError>;

    async fn append(&self, bench: &Peer, batch: SealedBatch) -> Result<Appended, MhsError>;

    /// It is called before the answers that follow the tail on its lane are delivered.
    fn hold(&self, bench: &Peer, tail: Tail);

    /// How long each session has left, or how it ended.
    async fn sessions(
        &self,
        bench: &Peer,
        ids: Vec<SessionId>,
    ) -> Result<BTreeMap<SessionId, SessionState>, MhsError>;

    /// A message from another member's [`Peers`](crate::Peers).
    async fn peer(&self, from: &Peer, request: PeerRequest) -> Result<Reply, MhsError>;
}
