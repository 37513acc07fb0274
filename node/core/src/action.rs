//! What a bench wants done.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_envelope::contract::{BindingContract, Checked};
use fabric_envelope::instrument::{Sample, SampleRead};
use fabric_proto::reply::BenchReply;
use fabric_schemas::events::Event;
use fabric_schemas::manifest::DeviceState;
use fabric_schemas::receipt::{DeviceStop, Receipt};
use fabric_schemas::{DeviceId, MhsError, ResourceId, SubscriptionId, Timestamp};

use crate::config::{DriverId, Installed};
use crate::envelope::Twin;
use crate::event::{CallId, Trace};
use crate::journal::{Query, RequestId, Write};

/// The runtime takes them in their order.
pub enum Action {
    Answer(CallId, Result<Answer, MhsError>),
    Driver(DriverRequest),
    /// From now on this [`DriverCall::Execute`] must not actuate, and this
    /// [`DriverCall::Sample`] asks nothing more. It is given up at `deadline`.
    Cancel {
        request: RequestId,
        deadline: Instant,
    },
    /// No further call will name this driver.
    DropDriver(DriverId),
    /// A reload has changed what [`crate::Bench::devices`] gives.
    DevicesChanged,
    Write(Write),
    Query(RequestId, Query),
    /// For subscribers.
    Publish(Box<Event>),
    /// Its session has ended.
    SubscriptionEnded(SubscriptionId),
    Report(Report),
    /// Every device has been introduced to the record, so calls may come.
    Started,
    /// After [`crate::Event::Shutdown`]: all work has ended, and its receipts have been written.
    Drained,
}

#[derive(Debug)]
pub enum Answer {
    /// To a [`crate::Event::Call`] or a [`crate::Event::BenchStop`].
    Reply(Box<BenchReply>),
    /// To a [`crate::Event::FacilityStop`].
    Stopped(Vec<DeviceStop>),
    /// To a [`crate::Event::Reconfigure`].
    Changes(Changes),
    /// To the call for a preflight. The runtime has the twin go through the plan, which may take long.
    Twin(Box<Twin>),
}

/// What a reload did.
#[derive(Debug, Default)]
pub struct Changes {
    pub added: Vec<DeviceId>,
    pub changed: Vec<DeviceId>,
    pub removed: Vec<DeviceId>,
    /// Of the changed and the removed. The record says whether each reached it.
    pub sent_to_safe_state: Vec<DeviceId>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.changed.is_empty() && self.removed.is_empty()
    }
}

/// It must be answered exactly once: at `deadline`, if not before, with
/// [`crate::DriverReply::TimedOut`].
pub struct DriverRequest {
    pub id: RequestId,
    pub device: DeviceId,
    pub driver: DriverId,
    pub call: DriverCall,
    /// Only an `Execute` has none, until it is cancelled.
    pub deadline: Option<Instant>,
    /// Of an action's `Execute`, for [`crate::HashedOutput::check`].
    pub binding: Option<Arc<BindingContract>>,
}

#[derive(Debug)]
pub struct StateRead {
    pub resource: ResourceId,
    /// Present if the bench reads for its own checks: the fields that it cannot do without. The
    /// driver need not wait for another that is slow or silent.
    pub needed: Option<BTreeSet<String>>,
    /// Present if, beside those, it has a use for these fields only.
    pub only: Option<BTreeSet<String>>,
}

impl StateRead {
    pub fn asks_for(&self, field: &str) -> bool {
        self.only.as_ref().is_none_or(|it| it.contains(field))
            || self.needed.as_ref().is_some_and(|it| it.contains(field))
    }
}

#[derive(Debug)]
pub enum DriverCall {
    /// Reply: `Sample`.
    Read(StateRead),
    /// A read that nobody waits for. Reply: `Sample`, which is `Cancelled` if it gave way.
    Sample(SampleRead),
    /// Reply: `Interlocks`.
    Interlocks,
    /// Reply: `Executed`.
    Execute(Arc<Checked>),
    /// Reply: `Outputs`.
    OutputsSoFar(Arc<Checked>),
    /// The native stop. Reply: `Done`.
    Stop,
    /// One of `safe_state.achieved_by`, which nothing cancels. Reply: `Done`.
    SafeStateAction(Checked),
    /// Lifts the instrument's own latch. Reply: `Done`.
    Release,
    /// Reply: `Done`.
    Restore(DeviceState),
}

/// For logs, metrics, traces and the history. No decision depends on them.
pub enum Report {
    Warning(DeviceId, String),
    /// A stopped instrument was found out of its safe state.
    StopEscaped(DeviceId, String),
    /// From the latch until the safe state was confirmed, or given up on.
    StopLatency(DeviceId, Duration),
    /// How a command, a stop or a refusal ended.
    Outcome(Arc<Receipt>),
    /// A command's receipt has become durable, and its caller is answered next.
    Command(CommandReport),
    Sampled(Box<Sampled>),
}

/// One reading of a resource, for the history.
pub struct Sampled {
    pub device: Arc<Installed>,
    pub resource: ResourceId,
    pub at: Timestamp,
    /// The fields to keep, each with the time until its next sample.
    pub periods: BTreeMap<String, Duration>,
    /// None if it could not be read.
    pub sample: Option<Sample>,
}

pub struct CommandReport {
    pub receipt: Arc<Receipt>,
    pub is_long_running: bool,
    /// From its arrival until its receipt went to the journal.
    pub ended_after: Duration,
    pub durable_after: Duration,
    pub trace: Option<Trace>,
}
