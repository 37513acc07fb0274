//! The events that the coordinator takes, and the actions that it asks for.
//!
//! Where an action names an event, the runtime sends that event exactly once, whether the work
//! succeeds, fails or times out. Actions may be carried out concurrently.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use fabric_proto::bench::{BenchCall, Lineage};
use fabric_proto::reply::BenchReply;
use fabric_proto::witness::CheckpointOffer;
use fabric_proto::{Hello, Tail, Welcome};
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::receipt::{DeviceStop, Receipt};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Digest, MhsError, Name, RawJson, ReceiptId, StopId, Timestamp, TokenId};
use serde::{Deserialize, Serialize};

use crate::state::{Outcome, Proposal, PublicKey};

/// A caller that waits for an [`Action::Answer`]. The runtime chooses the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// One connection of a bench. The runtime gives each a new `serial`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    pub bench: Name,
    pub serial: u64,
}

/// A stop that a member keeps until it is committed.
#[derive(Clone, Serialize, Deserialize)]
pub struct HeldStop {
    pub order: StopOrder,
    /// The benches that answered with a receipt for every device.
    pub confirmed: BTreeSet<Name>,
    /// The summary of the benches' answers, or a receipt that only names the order.
    pub receipt: Receipt,
    /// The member that took the stop is still waiting for benches. Until this time nobody
    /// commits the bare order, so that the record normally gets only the summary.
    #[serde(default)]
    pub awaits_summary_until: Option<Timestamp>,
}

/// What the record holds of a [`HeldStop`], up to where this member's state has been applied.
#[derive(Clone, Debug, Default)]
pub struct Recorded {
    /// One of the cluster's own receipts names the stop.
    pub has_stop: bool,
    /// The place of the held stop's own receipt.
    pub link: Option<Link>,
}

pub enum Event {
    /// The member's copy of the state has changed. Evidence alone need not be announced.
    StateChanged,
    /// These are now the other members that this one is connected to.
    PeersChanged(BTreeSet<Name>),
    Timer(Timer),

    /// A bench has connected and proved that it holds `key`. Answer: [`Answer::Welcome`].
    Hello {
        call: CallId,
        link: LinkId,
        key: PublicKey,
        hello: Box<Hello>,
    },
    /// The bench has acted on its welcome.
    LinkReady(LinkId),
    LinkClosed(LinkId),
    /// A call that may actuate is about to go to `bench`. Answer: [`Answer::Cleared`].
    Clear {
        call: CallId,
        bench: Name,
    },

    /// The runtime sends it before it delivers the answer that followed the tail.
    Tail {
        bench: Name,
        key: PublicKey,
        tail: Tail,
    },
    /// Answer: [`Answer::Kept`], once the record has every tail that is held now. That takes a quorum.
    RecordTails {
        call: CallId,
    },

    /// Answer: [`Answer::Summary`].
    StopFacility {
        call: CallId,
        order: StopOrder,
        deadline: Instant,
    },
    /// Another member cannot reach `bench`, and asks this one. Answer: [`Answer::Stopped`].
    RelayStop {
        call: CallId,
        bench: Name,
        order: StopOrder,
    },
    /// A stop of one device that its bench may not have stored; see
    /// [`unstored_stop`](super::unstored_stop). Answer: [`Answer::Kept`].
    KeepStop {
        call: CallId,
        order: StopOrder,
    },
    /// Another member offers a stop. It has been taken once this event is handled.
    Offered {
        stop: Arc<HeldStop>,
        recorded: Recorded,
    },

    BenchStopped {
        link: LinkId,
        stop: StopId,
        call: Option<CallId>,
        result: Result<Vec<DeviceStop>, MhsError>,
    },
    BenchAnswered {
        link: LinkId,
        purpose: CallPurpose,
        result: Result<BenchReply, MhsError>,
    },
    Probed {
        link: LinkId,
        is_alive: bool,
    },
    HelloRepeated {
        link: LinkId,
        result: Result<Box<Hello>, MhsError>,
    },
    Relayed {
        call: CallId,
        bench: Name,
        result: Result<Vec<DeviceStop>, MhsError>,
    },
    OfferAnswered {
        member: Name,
        id: ReceiptId,
        is_taken: bool,
    },
    Stored {
        is_durable: bool,
    },
    HeldStopFound {
        id: ReceiptId,
        /// The member caught up before it looked, so a stop that it did not find may be proposed.
        caught_up: bool,
        result: Result<Recorded, MhsError>,
    },
    CheckpointLookedUp {
        link: LinkId,
        checkpoint: Head,
        /// None if this member has no receipt with that number.
        digest: Result<Option<Digest>, MhsError>,
    },
    BenchStopsSorted {
        link: LinkId,
        committed: Vec<StopId>,
        /// With those that could not be looked up.
        uncommitted: Vec<StopOrder>,
    },
    Proposed {
        purpose: ProposalPurpose,
        result: Result<Outcome, MhsError>,
    },
}

pub enum Action {
    Answer(CallId, Result<Answer, MhsError>),
    /// Send [`Event::Timer`] at this time, or later.
    SetTimer(Instant, Timer),

    /// Stop every device of the bench, even if the link is not ready. [`Event::BenchStopped`].
    StopBench {
        link: LinkId,
        order: StopOrder,
        call: Option<CallId>,
        deadline: Instant,
    },
    /// [`Event::BenchAnswered`].
    CallBench {
        link: LinkId,
        purpose: CallPurpose,
        call: Box<BenchCall>,
        deadline: Instant,
    },
    /// Ask the bench anything, to learn whether it is alive. [`Event::Probed`].
    Probe {
        link: LinkId,
        deadline: Instant,
    },
    /// Ask the bench what it says of itself now. [`Event::HelloRepeated`].
    RepeatHello {
        link: LinkId,
        deadline: Instant,
    },
    /// The coordinator has forgotten the link already.
    CloseLink {
        link: LinkId,
        reason: String,
    },

    /// Give `member` an [`Event::RelayStop`]. [`Event::Relayed`].
    Relay {
        call: CallId,
        member: Name,
        bench: Name,
        order: StopOrder,
        deadline: Instant,
    },
    /// Give `member` an [`Event::Offered`]. [`Event::OfferAnswered`].
    Offer {
        member: Name,
        stop: Arc<HeldStop>,
        deadline: Instant,
    },

    /// Write `put` to this member's disk, and then delete `remove`. [`Event::Stored`].
    Store {
        put: Vec<Arc<HeldStop>>,
        remove: Vec<ReceiptId>,
    },
    /// Look in the record, after trying to catch up with the leader if `catch_up`.
    /// [`Event::HeldStopFound`].
    FindHeldStop {
        id: ReceiptId,
        stop: StopId,
        catch_up: bool,
    },
    /// Catch up with the leader, or fail. Then find the digest that the facility chain has at the
    /// checkpoint's `seq`. [`Event::CheckpointLookedUp`].
    LookUpCheckpoint {
        link: LinkId,
        checkpoint: Head,
    },
    /// If a leader is known, try to catch up with it by `deadline`. Either way, then look for
    /// each stop in the record. [`Event::BenchStopsSorted`].
    SortBenchStops {
        link: LinkId,
        stops: Vec<StopOrder>,
        deadline: Instant,
    },
    /// [`Event::Proposed`], once this member has had time to apply it.
    Propose {
        purpose: ProposalPurpose,
        proposal: Box<Proposal>,
    },
}

impl Action {
    /// The link that it uses.
    pub fn link(&self) -> Option<&LinkId> {
        match self {
            Self::StopBench { link, .. }
            | Self::CallBench { link, .. }
            | Self::Probe { link, .. }
            | Self::RepeatHello { link, .. }
            | Self::CloseLink { link, .. } => Some(link),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub enum Answer {
    Welcome(Welcome),
    /// The call may be sent on this link.
    Cleared(LinkId),
    /// The receipt of a facility stop, with its place in the record if it has one yet.
    Summary(RawJson),
    Stopped(Vec<DeviceStop>),
    Kept,
}

/// Whose time has come. The runtime only hands it back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Timer {
    HeldStops,
    Link(LinkId),
    Tail(Name),
}

/// Why a bench was called. The runtime only hands it back.
#[derive(Clone, Debug)]
pub enum CallPurpose {
    Comparison {
        lineage: Lineage,
        had_authority: bool,
    },
    Orders {
        version: u64,
    },
    Revocations(Vec<TokenId>),
    Checkpoint(CheckpointOffer),
}

/// Why something was proposed. The runtime hands it back.
#[derive(Clone, Debug)]
pub enum ProposalPurpose {
    Stop(ReceiptId),
    Fork(LinkId),
    /// Callers should find a new device at any member, so the runtime also waits for the other
    /// members to apply this one.
    Description(LinkId),
    /// With the chain that it belongs to.
    Tail(Name, Digest),
}

pub(super) type Outbox = crate::context::Outbox<Action>;
