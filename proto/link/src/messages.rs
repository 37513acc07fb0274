//! What benches and members say to each other, and the traits through which they hear it.

use std::collections::BTreeMap;

use async_trait::async_trait;
use bytes::Bytes;
use ed25519_dalek::VerifyingKey;
use fabric_evidence::{Genesis, SealedBatch};
use fabric_proto::bench::{BenchCall, Origin};
use fabric_schemas::chain::Head;
use fabric_schemas::custody::Custody;
use fabric_schemas::manifest::Manifest;
use fabric_schemas::owner::SessionState;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{DeviceId, Digest, InstanceId, MhsError, Name, RawJson, SessionId};
use fabric_schemas::{StopId, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{BenchLink, Peer, Role};

/// A bench's first word on a link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub genesis: Genesis,
    pub manifests: Vec<Manifest>,
    /// Facility stops that the bench has not seen committed.
    pub stops: Vec<StopOrder>,
    /// What operators have said of its devices. A cluster that was restored has forgotten some.
    pub custody: BTreeMap<DeviceId, Custody>,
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

/// What a bench seldom asks of the cluster. Each variant names the JSON that answers it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// Answer: [`Inheritance`], or null if there is no more.
    Inherit(Bookmark),
    /// Answer: how many receipts of the bench's chain have moved to the archive.
    Archived,
    /// The bench does not continue its chain, for this reason. Answer: null, once that is recorded.
    Forked(String),
    /// The bench's devices have changed. Answer: null, once the cluster holds its new [`Hello`].
    Redescribe,
}

/// A place in the chains that earlier holders of a bench's name have left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bookmark {
    /// Counted from the first holder.
    pub holder: usize,
    pub seq: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Inheritance {
    /// As their callers were given them.
    pub receipts: Vec<RawJson>,
    /// When the last holder was last heard of. No budget's window has run since.
    pub ended_at: Timestamp,
    pub next: Bookmark,
}

/// A call's times, on the bench's clock. None is later than the truth.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// When the member sent it. The remaining times in it count from here.
    pub sent: Instant,
    pub deadline: Instant,
}

/// The joiner has proved that it holds `key`. Its role and name are only claims.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinRequest {
    pub role: Role,
    pub name: Name,
    pub secret_digest: Digest,
    pub key: VerifyingKey,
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
    ) -> Result<RawJson, MhsError>;

    /// A stop that the cluster keeps: of every device, unless it names its `only` one.
    async fn stop(&self, order: StopOrder) -> Vec<DeviceStop>;

    /// The newest durable receipt.
    async fn head(&self) -> Head;
}

/// A control member, as its links see it.
///
/// A `retryable` error sends a bench or a joiner to another member. A future is dropped when its
/// caller gives up, unless it serves an urgent message.
#[async_trait]
pub trait MemberService: Send + Sync + 'static {
    /// Checks the role and name against the secret's record, spends the secret and returns the
    /// certificate as PEM. A repeat by the same key must succeed, and by another must not.
    async fn join(&self, request: JoinRequest) -> Result<String, MhsError>;

    /// The certificate of the bench that is registered with this key: a new one, if that is due.
    async fn renew(&self, bench: &Name, key: &VerifyingKey) -> Result<String, MhsError>;

    async fn consult(&self, bench: &Peer, question: Question) -> Result<RawJson, MhsError>;

    /// `hello` names only the link's own bench. The link already carries stops: one that is
    /// registered before the owed stops are listed misses none. An error closes it.
    async fn hello(&self, link: BenchLink, hello: Hello) -> Result<Welcome, MhsError>;

    /// The end of the bench's chain in the facility's record.
    async fn recorded(&self, bench: &Peer) -> Result<Head, MhsError>;

    async fn append(&self, bench: &Peer, batch: SealedBatch) -> Result<Appended, MhsError>;

    /// How long each session has left, or how it ended.
    async fn sessions(
        &self,
        bench: &Peer,
        ids: Vec<SessionId>,
    ) -> Result<BTreeMap<SessionId, SessionState>, MhsError>;

    /// A message from another member's [`Peers`](crate::Peers).
    async fn peer(&self, from: &Peer, message: Bytes) -> Result<Bytes, MhsError>;
}
