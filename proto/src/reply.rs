//! What answers a [`BenchCall`] or a [`Question`](crate::Question).
//!
//! Each kind of reply holds a type of its own. The side that answers converts with `into()`, and
//! the side that asked with `try_into()`, which fails if the reply is of another kind.

use fabric_schemas::owner::Cut;
use fabric_schemas::reading::{Reading, Snapshot};
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::{Code, MhsError, RawJson};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Inheritance;
use crate::bench::{
    ArtifactChunk, BenchCall, EventBatch, OperationSummary, SessionTally, WatchTally,
};
use crate::rehearsal::Finding;
use crate::wire::WireError;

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
    /// A bench's reply to a [`BenchCall`], whose variants say which they get.
    BenchReply {
        /// Exactly as the bench's chain has it.
        Receipt(RawJson),
        Done(()),
        Reading(Reading),
        Statuses(Vec<SafetyStatus>),
        StopEpoch(StopEpoch),
        /// Each with its step's place in the plan.
        Findings(Vec<(usize, Finding)>),
        RightsVersion(RightsVersion),
        Continues(bool),
        Cuts(Vec<Cut>),
        Snapshot(Snapshot),
        Operations(Vec<OperationSummary>),
        Receipts(Vec<RawJson>),
        SessionTally(SessionTally),
        Events(EventBatch),
        WatchTally(WatchTally),
        /// The bench's `/metrics`.
        Metrics(String),
        Artifact(ArtifactChunk),
    }
}

replies! {
    /// A member's reply to a [`Question`](crate::Question), whose variants say which they get.
    MemberReply {
        /// None after the last page.
        Inherited(Option<Inheritance>),
        /// A number of receipts.
        Archived(u64),
        Done(()),
    }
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
    /// How to read the JSON with which a bench answers `call`.
    pub fn reader(call: &BenchCall) -> fn(RawJson) -> Result<Self, WireError> {
        fn read<T: DeserializeOwned + Into<BenchReply>>(
            json: RawJson,
        ) -> Result<BenchReply, WireError> {
            let value = serde_json::from_str::<T>(json.get());
            value.map(T::into).map_err(WireError::invalid)
        }
        match call {
            call if call.gives_receipt() => |receipt| Ok(Self::Receipt(receipt)),
            BenchCall::Read { .. } => read::<Reading>,
            BenchCall::SafetyStatus { .. } => read::<Vec<SafetyStatus>>,
            BenchCall::Preview { .. } => read::<StopEpoch>,
            BenchCall::Rehearse(_) => read::<Vec<(usize, Finding)>>,
            BenchCall::RightsVersion(_) => read::<RightsVersion>,
            BenchCall::Compare(_) => read::<bool>,
            BenchCall::UntoldCuts(_) => read::<Vec<Cut>>,
            BenchCall::Snapshot { .. } => read::<Snapshot>,
            BenchCall::ListOperations { .. } => read::<Vec<OperationSummary>>,
            BenchCall::ListUnsettled => read::<Vec<RawJson>>,
            BenchCall::SessionClosed { .. } => read::<SessionTally>,
            BenchCall::TakeEvents { .. } => read::<EventBatch>,
            BenchCall::Unwatch { .. } => read::<WatchTally>,
            BenchCall::Metrics => read::<String>,
            BenchCall::Artifact { .. } => read::<ArtifactChunk>,
            _ => |_| Ok(Self::Done(())),
        }
    }
}
