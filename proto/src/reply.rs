//! What answers a [`BenchCall`](crate::bench::BenchCall) or a [`Question`](crate::Question).
//!
//! Each kind of reply holds a type of its own. The side that answers converts with `into()`, and
//! the side that asked with `try_into()`, which fails if the reply is of another kind.

use std::marker::PhantomData;

use fabric_evidence::Checkpoint;
use fabric_schemas::alarm::{Alarm, AlarmStatus};
use fabric_schemas::chain::Head;
use fabric_schemas::events::Stream;
use fabric_schemas::owner::Cut;
use fabric_schemas::reading::{Reading, Snapshot};
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::{Code, Digest, MhsError, RawJson, json};
use serde::{Deserialize, Serialize};

use crate::LineagePage;
use crate::bench::{
    ArtifactChunk, EventBatch, HistoryPart, OperationSummary, RecoveryReport, SessionTally,
    WatchTally,
};
use crate::preflight::StepFinding;
use crate::wire::WireError;
use crate::witness::Witnessed;

/// Declares an enum, and the conversions to and from the type that each variant holds.
macro_rules! replies {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident($value:ty),)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Serialize)]
        #[serde(untagged)]
        #[allow(clippy::large_enum_variant, reason = "a reply is moved a few times, and never stored")]
        pub enum $name {
            $($(#[$variant_doc])* $variant($value),)+
        }

        $(
            impl From<$value> for $name {
                fn from(value: $value) -> Self {
                    Self::$variant(value)
                }
            }

            impl TryFrom<$name> for $value {
                type Error = MhsError;

                fn try_from(reply: $name) -> Result<Self, MhsError> {
                    match reply {
                        $name::$variant(value) => Ok(value),
                        _ => Err(wrong_kind(stringify!($variant))),
                    }
                }
            }
        )+
    };
}

replies! {
    /// A bench's reply to a [`BenchCall`](crate::bench::BenchCall), whose variants say which they get.
    BenchReply {
        /// Exactly as the bench's chain has it.
        Receipt(RawJson),
        Done(()),
        Reading(Verbatim<Reading>),
        KeptReading(KeptReading),
        Statuses(Vec<SafetyStatus>),
        StopEpoch(StopEpoch),
        /// Each with its step's place in the plan.
        Findings(Vec<StepFinding>),
        RightsVersion(RightsVersion),
        Continues(bool),
        Witnessed(Witnessed),
        Checkpoint(Box<Checkpoint>),
        Cuts(Vec<Cut>),
        Snapshot(Verbatim<Snapshot>),
        Operations(Vec<OperationSummary>),
        Receipts(Vec<RawJson>),
        SessionTally(SessionTally),
        Events(EventBatch),
        WatchTally(WatchTally),
        /// The bench's `/metrics`.
        Metrics(String),
        Artifact(ArtifactChunk),
        History(HistoryPart),
        /// The oldest files of history that no member is known to have.
        Unshipped(Vec<Digest>),
        Alarms(Vec<Alarm>),
        AlarmList(Vec<AlarmStatus>),
        OrderedAlarm(Box<AlarmStatus>),
        Recovered(RecoveryReport),
    }
}

replies! {
    /// A member's reply to a [`Question`](crate::Question), whose variants say which they get.
    MemberReply {
        /// None after the last page.
        Inherited(Option<LineagePage>),
        /// A number of receipts.
        Archived(u64),
        /// The end of a chain in the facility's record.
        Recorded(Head),
        Alarms(Vec<AlarmStatus>),
        Done(()),
    }
}

/// A `T` in the bench's own text. A member passes it on as it is, with the members that only a
/// later build knows.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Verbatim<T> {
    pub text: RawJson,
    #[serde(skip)]
    kind: PhantomData<T>,
}

impl<T> From<RawJson> for Verbatim<T> {
    fn from(text: RawJson) -> Self {
        let kind = PhantomData;
        Self { text, kind }
    }
}

/// Lets both sides name the type inside a [`Verbatim`] reply.
macro_rules! verbatim {
    ($($variant:ident),+) => {$(
        impl From<$variant> for BenchReply {
            fn from(value: $variant) -> Self {
                Self::$variant(json::to_raw(&value).into())
            }
        }

        impl TryFrom<BenchReply> for $variant {
            type Error = MhsError;

            fn try_from(reply: BenchReply) -> Result<Self, MhsError> {
                let text = Verbatim::<Self>::try_from(reply)?.text;
                Ok(serde_json::from_str(text.get()).map_err(WireError::invalid)?)
            }
        }
    )+};
}

verbatim!(Reading, Snapshot);

/// A reading, and the receipt that keeps it.
#[derive(Clone, Debug, Serialize)]
pub struct KeptReading {
    pub reading: Verbatim<Reading>,
    pub receipt: RawJson,
}

/// How often a device has been stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StopEpoch {
    pub epoch: u64,
}

/// The highest version of the grants that any member has told a bench.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RightsVersion {
    pub version: u64,
}

fn wrong_kind(expected: &str) -> MhsError {
    let message = format!("a reply on a link is not the `{expected}` that was asked for");
    MhsError::new(Code::TransportProtocol, message)
}

impl BenchReply {
    /// Whether a caller may learn from it that a receipt exists, or how a command ended.
    pub fn tells_of_receipts(&self) -> bool {
        match self {
            Self::Receipt(_) | Self::Receipts(_) | Self::Operations(_) | Self::SessionTally(_) => {
                true
            }
            Self::KeptReading(_) => true,
            Self::OrderedAlarm(_) => true,
            Self::Events(batch) => batch.events.iter().any(|it| it.stream == Stream::Events),
            Self::Done(())
            | Self::Reading(_)
            | Self::Statuses(_)
            | Self::StopEpoch(_)
            | Self::Findings(_)
            | Self::RightsVersion(_)
            | Self::Continues(_)
            | Self::Witnessed(_)
            | Self::Checkpoint(_)
            | Self::Cuts(_)
            | Self::Snapshot(_)
            | Self::WatchTally(_)
            | Self::Metrics(_)
            | Self::History(_)
            | Self::Unshipped(_)
            | Self::Alarms(_)
            | Self::AlarmList(_)
            | Self::Recovered(_)
            | Self::Artifact(_) => false,
        }
    }

    /// The reply as a caller of the API gets it. A receipt keeps its exact text.
    pub fn into_json(self) -> RawJson {
        match self {
            Self::Receipt(receipt) => receipt,
            Self::KeptReading(kept) => kept.reading.text,
            other => json::to_raw(&other),
        }
    }
}
