//! The events that the plan runner takes, and the actions that it asks for.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use fabric_plan::PlanId;
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::BenchReply;
use fabric_schemas::manifest::Ramp;
use fabric_schemas::owner::{Cut, Recipient};
use fabric_schemas::reading::Reading;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::step::StepMark;
use fabric_schemas::{
    CapabilityId, Code, CommandId, DeviceId, MhsError, Name, PermitId, ResourceId,
};
use serde_json::Value;

use crate::state::{Outcome, PlanSpec, Proposal};

/// Names one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub plan: PlanId,
    pub(super) number: u64,
}

#[allow(
    clippy::large_enum_variant,
    reason = "an event is handled at once, and never stored"
)]
pub enum Event {
    /// The plans in the member's copy of the state have changed.
    PlansChanged,
    Timer(PlanId),
    Reply(Ticket, Result<Reply, MhsError>),
}

pub enum Action {
    /// Send [`Event::Timer`] at this time, or later.
    SetTimer(Instant, PlanId),
    /// Send [`Event::Reply`] exactly once, whether this succeeds, fails or times out.
    Request(Ticket, Box<Request>),
}

/// Each variant names the [`Reply`] that it gets.
pub enum Request {
    /// `Outcome`, once this member has had time to apply it.
    Propose(Proposal),
    /// `Benches`: those that this member can pass commands to.
    ReadyBenches,
    /// `Bench`. The member asks in its own name, so that a grant which has since been removed
    /// cannot hide an outcome.
    CallBench {
        bench: Name,
        call: BenchCall,
        deadline: Instant,
    },
    /// A call of the API by the plan's principal, in the plan's session. It meets the same checks
    /// as any caller's.
    CallApi(Arc<PlanSpec>, ApiCall),
    /// `Cuts`: the outputs of `owner` at these benches that were cut without its knowledge.
    UntoldCuts {
        owner: Recipient,
        benches: BTreeSet<Name>,
    },
    /// `Done`.
    MarkCutsTold { owner: Recipient, cuts: Vec<Cut> },
}

pub enum ApiCall {
    /// `Done`.
    Heartbeat,
    /// `Reading`. Its bench keeps it in the record only if it has a mark.
    Read(DeviceId, ResourceId, Option<Arc<StepMark>>),
    /// `Permit`.
    RequestPermit(StepCommand),
    /// `Receipt`. It must be sent with [`COMMAND_DEADLINE`](super::COMMAND_DEADLINE).
    Send(StepCommand, Option<PermitId>),
}

/// A step's command, with its input filled in.
#[derive(Clone, Debug)]
pub struct StepCommand {
    pub device_id: DeviceId,
    pub command_id: CommandId,
    pub capability_id: CapabilityId,
    pub resource: Option<ResourceId>,
    pub input: Value,
    pub ramp: Option<Ramp>,
    pub mark: Arc<StepMark>,
}

#[allow(
    clippy::large_enum_variant,
    reason = "a reply is handled at once, and never stored"
)]
pub enum Reply {
    Done,
    Outcome(Outcome),
    Benches(BTreeSet<Name>),
    Bench(BenchReply),
    Reading(Reading),
    Permit(PermitId),
    Receipt(Box<Receipt>),
    Cuts(FoundCuts),
}

#[derive(Default)]
pub struct FoundCuts {
    pub cuts: Vec<Cut>,
    /// Why a bench could not be asked.
    pub unreachable: Option<MhsError>,
}

pub(super) fn wrong_reply() -> MhsError {
    MhsError::new(Code::Internal, "a request got the reply of another kind")
}

impl Reply {
    pub(super) fn of_bench<T: TryFrom<BenchReply, Error = MhsError>>(self) -> Result<T, MhsError> {
        match self {
            Self::Bench(reply) => reply.try_into(),
            _ => Err(wrong_reply()),
        }
    }
}
