//! What happens to a bench.

use std::any::Any;
use std::time::Instant;

use fabric_envelope::contract::BindingContract;
use fabric_envelope::instrument::{Artifact, DriverError, Output, Sample};
use fabric_proto::bench::{BenchCall, Watch};
use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::owner::SessionState;
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::{Progress, Receipt};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CommandId, DeviceId};
use fabric_schemas::{Digest, MhsError, Object, SessionId, StopId, SubscriptionId, Timestamp};
use serde_json::Value;

use crate::config::DeviceConfig;
use crate::envelope::Interlocks;
use crate::journal::{Continuity, Intent, JournalReply, RequestId};
use crate::precheck::Precheck;

/// The bench's clocks, read together.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For deadlines. It never falls.
    pub instant: Instant,
    /// How long the bench has run, over all its runs. Windows and leases are measured on it.
    pub running_ms: u64,
    /// For the record, and for calibration dates. No window or expiry runs on it.
    pub wall: Timestamp,
    /// Whether `wall` agrees with the facility's time.
    pub is_synchronised: bool,
    /// How far a member last said that the facility's record has come. 0 if none has.
    pub record_seq: u64,
}

/// Pairs a call with its answer. The runtime chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(pub u64);

/// Which way a call came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Cluster,
    Local,
}

/// A call's times, on this bench's clock.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub route: Route,
    /// When the facility first had the request. A stop since then has overtaken it.
    pub at_facility: Instant,
    /// When it was passed on to this bench. The remaining times in it count from here.
    pub sent: Instant,
    pub deadline: Instant,
}

/// A command's place in its caller's trace.
pub struct Trace {
    /// It is entered in the receipt.
    pub id: Option<String>,
    /// The runtime's span. It lives as long as the command, and comes back in its report.
    pub span: Box<dyn Any + Send>,
}

/// What the runtime has done for a command before it calls the bench.
#[derive(Default)]
pub struct Prepared {
    pub trace: Option<Trace>,
    pub precheck: Option<Box<Precheck>>,
}

pub enum Event {
    /// [`crate::Bench::next_deadline`] has come.
    Tick,
    /// It is answered exactly once.
    Call {
        id: CallId,
        call: BenchCall,
        arrival: Arrival,
        prepared: Prepared,
    },
    /// A stop that the cluster keeps. It is answered with each device's result.
    FacilityStop {
        id: CallId,
        order: StopOrder,
    },
    /// A stop of this bench alone. It is answered with a receipt that sums it up.
    BenchStop {
        id: CallId,
        order: StopOrder,
        deadline: Instant,
    },
    /// A member's first word on a link: the stops that the bench owes, and those that it need not
    /// offer again.
    Welcome {
        stops: Vec<StopOrder>,
        committed: Vec<StopId>,
    },
    Driver(RequestId, DriverReply),
    /// From a command that its driver is executing.
    Progress(RequestId, Progress),
    /// A device's adapter has started, or has loaded more libraries. It goes into the record.
    Software(DeviceId, Value),
    Journal(RequestId, JournalReply),
    /// Whether the disk takes writes. A status shows it.
    JournalHealth(bool),
    /// Whether any control member is linked.
    Linked(bool),
    /// The cluster's answer to a question put at `asked`. It makes up for a lost push.
    SessionStates {
        asked: Instant,
        states: Vec<(SessionId, SessionState)>,
    },
    /// The runtime queues events for this subscription, until its session ends.
    Subscribed(Watch, Arrival),
    Unsubscribed(SubscriptionId),
    /// A fork stops every device.
    Continuity(Continuity),
    /// A page of the receipts that earlier chains hold for this bench's name.
    Inherited {
        receipts: Vec<Receipt>,
        /// When the last of those chains ended.
        ended_at: Timestamp,
        is_first: bool,
    },
    /// The cluster's copy of its devices' alarms, for a journal that is new or damaged.
    InheritedAlarms(Vec<AlarmStatus>),
    Recovery(Recovery),
    /// The bench's files have been read again. It is answered with what changed.
    Reconfigure {
        id: CallId,
        devices: Vec<DeviceConfig>,
    },
    /// Work is cancelled and outputs go off. [`crate::Action::Drained`] follows.
    Shutdown,
}

/// From damage to the journal until the bench may go on, in order. After a failure it starts over
/// at `Begun`.
pub enum Recovery {
    /// It stops every device.
    Damaged,
    Begun,
    /// A page of all that is known to have been done under the bench's name, without refusals.
    Receipts {
        receipts: Vec<Receipt>,
        /// No budget's window has run since.
        ended_at: Timestamp,
    },
    /// Each ledger takes what those receipts show that it lacks.
    Recounted,
    /// Resets and commands are taken again.
    Mended(Box<Mending>),
    /// At any time: receipts of earlier chains that the record has lost become this chain's.
    Adopted(Vec<Receipt>),
}

pub struct Mending {
    /// The operator who agreed.
    pub by: Principal,
    /// The input of the receipts that record the recovery.
    pub report: Value,
    /// Unknown outcomes that a ledger lists, and the journal does not.
    pub settled: Vec<(DeviceId, CommandId)>,
    /// Those that no receipt has closed. They become unknown outcomes.
    pub intents: Vec<Intent>,
}

impl Event {
    pub(crate) fn is_stop(&self) -> bool {
        match self {
            Self::FacilityStop { .. } | Self::BenchStop { .. } => true,
            Self::Welcome { stops, .. } => !stops.is_empty(),
            Self::Call { call, .. } => call.is_stop(),
            _ => false,
        }
    }
}

#[derive(Debug)]
pub enum DriverReply {
    Sample(Result<Sample, DriverError>),
    Interlocks(Interlocks),
    Executed(Result<HashedOutput, DriverError>),
    Outputs(Object),
    Done(Result<(), DriverError>),
    /// The call was given up at its deadline.
    TimedOut,
}

/// A command's output with its text and digests. Those can take long, and no stop should wait
/// for them, so the runtime converts before it calls the bench.
#[derive(Debug)]
pub struct HashedOutput {
    pub(crate) value: Value,
    /// Of `value`.
    pub(crate) text: (Digest, Vec<u8>),
    pub(crate) artifacts: Vec<(Digest, Artifact)>,
    pub(crate) seed: Option<u64>,
    pub(crate) shown: Option<fabric_schemas::Object>,
    verdict: Option<Result<(), MhsError>>,
}

impl HashedOutput {
    /// Holds the value to the schema of its command's binding, once. That can take long too, so a
    /// runtime may call this first.
    pub fn check(&mut self, binding: &BindingContract) -> &Result<(), MhsError> {
        (self.verdict).get_or_insert_with(|| binding.check_output(&self.value))
    }
}

impl From<Output> for HashedOutput {
    fn from(output: Output) -> Self {
        let text = output.value.to_string().into_bytes();
        let hash = |artifact: Artifact| (artifact.bytes.digest(), artifact);
        Self {
            value: output.value,
            text: (Digest::of_bytes(&text), text),
            artifacts: output.artifacts.into_iter().map(hash).collect(),
            seed: output.seed,
            shown: output.shown,
            verdict: None,
        }
    }
}
