//! One device at run time: its driver, its ledger and its open commands.

mod introduction;
mod monitor;
mod orders;
mod ownership;
mod publish;
mod reading;
mod reset;
mod safe_state;
mod safe_values;
mod settle;
mod snapshot;
mod stop;
mod switch_off;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fabric_access::permit::Permit;
use fabric_drivers::{Driver, DriverError};
use fabric_proto::bench::Actor;
use fabric_schemas::custody::Custody;
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::manifest::{Description, Manifest, Mode};
use fabric_schemas::receipt::{Act, Receipt, Status};
use fabric_schemas::status::{EstopStatus, InterlockStatus, PermitStatus, SafetyStatus};
use fabric_schemas::{
    CapabilityId, Code, CommandId, DeviceId, Labels, MhsError, Object, ReceiptId,
};
use fabric_schemas::{ResourceId, StopId};
use futures::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::introduction::record_removal;
pub use self::reading::Look;
pub use self::safe_state::Attempt;
use crate::context::{Arrival, Context, Route};
use crate::envelope::{Latch, Ledger, Occupancy, Rules};
use crate::fitting::Configuration;
use crate::journal::{Entry, Filing, Ticket};
use crate::operation::Operation;
use crate::sessions::Tenure;

/// A device under one configuration. A reload makes another, with the same [`Seat`].
pub struct Device {
    pub bench: Arc<Context>,
    pub manifest: Arc<Manifest>,
    pub rules: Rules,
    pub driver: Arc<dyn Driver>,
    pub configuration: Configuration,
    pub seat: Arc<Seat>,
    /// Cancelled, with the seat's `live` locked, when a reload replaces or removes it.
    pub retired: CancellationToken,
}

/// What outlasts a device's configurations. So a stop that meets a reload is never lost.
#[derive(Default)]
pub struct Seat {
    /// The device lock of CORE-061.
    pub lock: tokio::sync::Mutex<()>,
    /// Short `shared` commands write their intents together, then actuate one at a time,
    /// so that each revision belongs to one command.
    pub turn: tokio::sync::Mutex<()>,
    settling: tokio::sync::Mutex<()>,
    /// Never held across an `await`, and taken before an operation's own lock.
    live: Mutex<Live>,
    changed: watch::Sender<()>,
    is_unreachable: AtomicBool,
}

impl Seat {
    pub fn new(ledger: Ledger, revision: u64) -> Self {
        let live = Live {
            stopped_before: (ledger.stop_epoch > 0).then(Instant::now),
            ledger,
            dirty: true,
            revision,
            ..Live::default()
        };
        Self {
            live: Mutex::new(live),
            ..Self::default()
        }
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Live) -> T) -> T {
        let result = change(&mut self.live.lock());
        self.changed.send_replace(());
        result
    }
}

#[derive(Default)]
pub struct Live {
    pub ledger: Ledger,
    /// The ledger has changed since it was last given to the journal.
    pub dirty: bool,
    pub revision: u64,
    /// A command is here from its arrival until its receipt is durable.
    pub open: HashMap<CommandId, Arc<Operation>>,
    /// A reload is about to replace or remove the device.
    pub is_refitting: bool,
    /// How many effectful commands have been dispatched.
    pub dispatches: u64,
    pub driving: Option<Driving>,
    /// That of the ledger's owner, until it ends.
    pub owner_session: Option<Tenure>,
    /// When a command or the stop path last ended. Earlier readings say nothing of the present.
    pub touched: Option<Instant>,
    /// Its output was cut for new limits, and no reload has reported that.
    pub was_beyond_limits: bool,
    /// When a status last had the device read.
    pub glanced: Option<Instant>,
    /// When a command last ended `unknown`. It may yet arrive, even if a reading has settled it.
    pub lost_command_at: Option<Instant>,
    /// The receipt that reported a safe state as unreached, and the class and labels to confirm it under.
    pub unconfirmed: Option<(ReceiptId, &'static str, Labels)>,
    latest_stop: Option<Instant>,
    /// The bench's start, if an earlier run stopped the device. Nothing says how long before.
    stopped_before: Option<Instant>,
    latest_attempt: Option<Attempt>,
    running_attempts: usize,
    /// Calls of the driver's `release` that are under way.
    releases: usize,
    /// The stop path has succeeded since it was last demanded.
    is_safe: bool,
    /// The latest stops of this run, each with its result once that is known.
    stops: VecDeque<(StopId, watch::Receiver<Option<Arc<stop::Stopped>>>)>,
    /// Each resource's last announced state, and when its read began.
    announced: BTreeMap<ResourceId, (Instant, Object)>,
}

/// The latest effectful command: whom the watchdog and the link-loss policy wait to hear from.
pub struct Driving {
    pub session: Tenure,
    pub route: Route,
    pub since: Instant,
}

impl Driving {
    /// When its session last sent a command or a heartbeat.
    fn heard(&self) -> Instant {
        self.session
            .renewed()
            .map_or(self.since, |at| at.max(self.since))
    }
}

impl Live {
    pub fn ledger_mut(&mut self) -> &mut Ledger {
        self.dirty = true;
        &mut self.ledger
    }

    pub fn stopped_since(&self, arrival: Arrival) -> bool {
        let latest = self.latest_stop.or(self.stopped_before);
        latest.is_some_and(|stop| arrival.at_facility <= stop)
    }

    /// Effectful commands that have been dispatched and have not ended.
    pub fn acting(&self) -> impl Iterator<Item = &Arc<Operation>> {
        let open = self.open.values();
        open.filter(|operation| operation.nature.effectful && operation.is_acting())
    }

    pub fn occupancy(&self, has_its_lock: bool) -> Occupancy {
        if !has_its_lock {
            Occupancy::Busy(self.acting().find_map(|operation| operation.id()))
        } else if self.ledger.owes_safe_state || self.running_attempts > 0 {
            Occupancy::Securing
        } else {
            Occupancy::Free
        }
    }
}

impl Device {
    pub fn id(&self) -> &DeviceId {
        &self.manifest.device_id
    }

    pub fn description(&self) -> &Description {
        self.rules.contract.description()
    }

    /// To look. Changes go through [`Self::update`], which tells those who wait.
    pub fn live(&self) -> impl std::ops::Deref<Target = Live> {
        MutexGuard::map(self.seat.live.lock(), |live| live)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Live) -> T) -> T {
        self.seat.update(change)
    }

    /// Waits until `probe` finds something.
    pub async fn until<T>(&self, probe: impl Fn(&Live) -> Option<T>) -> T {
        let mut changed = self.seat.changed.subscribe();
        loop {
            if let Some(found) = probe(&self.seat.live.lock()) {
                return found;
            }
            let _sender_outlives_this_call = changed.changed().await;
        }
    }

    /// Gives the journal an entry, with the ledger if it changed. `live` is locked meanwhile,
    /// so ledgers reach the disk in the order in which they were.
    pub fn file(&self, live: &mut Live, entry: Entry) -> Ticket {
        let ledger = std::mem::take(&mut live.dirty).then_some((self.id(), &live.ledger));
        self.bench.journal.submit(entry, ledger)
    }

    /// Chains a receipt that has no artifacts.
    pub fn chain(&self, live: &mut Live, receipt: &Receipt, filing: Filing) -> Ticket {
        self.file(live, Entry::receipt(receipt, filing, Vec::new()))
    }

    /// Moves to the next revision if the state `changed`, and says so in the receipt.
    pub fn advance(&self, live: &mut Live, receipt: &mut Receipt, changed: bool) {
        receipt.state_revision_before = Some(live.revision);
        live.revision += u64::from(changed && self.description().mode != Mode::Replay);
        receipt.state_revision_after = Some(live.revision);
    }

    pub fn act(&self, by: Actor, class: CapabilityId, input: Value) -> Act {
        Act {
            endpoint_id: self.bench.endpoint_id.clone(),
            device_id: self.id().clone(),
            mode: self.description().mode,
            principal: by.principal,
            session_id: by.session_id,
            labels: by.labels,
            command_id: CommandId::generate(),
            capability_id: class,
            resource: None,
            input,
        }
    }

    /// A `completed` receipt for something that the bench does unasked.
    pub fn own_receipt(&self, class: &'static str, input: Value) -> Receipt {
        (self.bench).own_receipt(self.id(), self.description().mode, class, input)
    }

    /// Refuses work that was addressed to a configuration which is being replaced, or has been.
    /// The work is open by now, so a reload that comes later finds the device busy.
    pub fn check_current(&self) -> Result<(), MhsError> {
        if !self.live().is_refitting && !self.retired.is_cancelled() {
            return Ok(());
        }
        let message = "the device's configuration is being reloaded; nothing was sent";
        Err(MhsError::new(Code::DeviceNotReady, message).reason("reconfigured"))
    }

    pub fn event(&self, stream: Stream, payload: Value) -> Event {
        Event {
            ts: self.bench.now(),
            stream,
            kind: None,
            device_id: self.id().clone(),
            resource_id: None,
            capability_id: None,
            revision: None,
            state_hash: None,
            payload,
        }
    }

    /// Tells every subscriber of the device, on the `control` stream.
    fn announce_safety(&self, what: &str, reason: &str) {
        let payload = json!({ "event": what, "reason": reason });
        let mut event = self.event(Stream::Control, payload);
        event.kind = Some("safety".to_owned());
        self.bench.events.publish(event, None);
    }

    /// Tells the metrics and the `events` stream how a command ended. The input stays with its caller.
    pub fn announce_outcome(&self, receipt: &Receipt) {
        fabric_telemetry::metrics::outcome(receipt);
        if !self.bench.events.wanted(self.id(), &[Stream::Events]) {
            return;
        }
        let mut payload = json!({
            "command_id": receipt.command_id,
            "receipt_id": receipt.receipt_id,
            "status": receipt.status,
        });
        if let Some(error) = &receipt.error {
            payload["mhs_code"] = error.code.as_str().into();
        }
        let event = Event {
            resource_id: receipt.resource_ids.first().cloned(),
            capability_id: Some(receipt.capability_id.clone()),
            revision: receipt.state_revision_after,
            state_hash: receipt.state_hash_after,
            ..self.event(Stream::Events, payload)
        };
        self.bench.events.publish(event, None);
    }

    /// Says something that an operator should know, in the process's log and the `log` stream.
    pub fn warn(&self, message: &str) {
        tracing::warn!(device = %self.id(), message = ?message);
        let payload = json!({ "level": "warning", "message": message });
        (self.bench.events).publish(self.event(Stream::Log, payload), None);
    }

    /// It lists those of `permits` that could still be used here.
    pub async fn status(self: &Arc<Self>, permits: &[Permit], deadline: Instant) -> SafetyStatus {
        let (states, ()) = tokio::join!(self.interlocks(deadline), self.glance(deadline));
        let (safety, live) = (&self.description().safety, self.live());
        let latch = live.ledger.latch.as_ref();
        let interlocks = safety.interlocks.iter().map(|interlock| InterlockStatus {
            id: interlock.id.clone(),
            state: states.get(&interlock.id).copied().unwrap_or_default(),
            description: interlock.description.clone(),
            source: interlock.source,
        });
        let estop = EstopStatus {
            engaged: latch.is_some(),
            latching: true,
            kind: safety.estop.kind,
            latency_ms: safety.estop.latency_ms,
            confirmed: latch.is_some() && live.is_safe,
            persisted: self.bench.journal.is_healthy(),
            restored: latch.is_some() && live.latest_stop.is_none(),
            terminated: safety.estop.terminal.is_some() && live.latest_attempt.is_some(),
            epoch: live.ledger.stop_epoch,
            reason: latch.map(|latch| latch.first.reason.clone()),
            engaged_by: latch.map(|latch| latch.first.engaged_by.clone()),
            engaged_at: latch.map(|latch| latch.first.engaged_at),
            stops: latch.map(Latch::stops).unwrap_or_default(),
            escapes: latch.map_or(0, |latch| latch.escapes),
        };
        let now_ms = self.bench.journal.running_ms();
        let usable = permits.iter().filter(|permit| {
            permit.subject.device_id == *self.id() && live.ledger.check_unspent(permit).is_ok()
        });
        let permits = usable.map(|permit| PermitStatus {
            permit_id: permit.id.clone(),
            capability_id: permit.subject.capability_id.clone(),
            expires_at: permit.expires_at,
        });
        let overdue = self.rules.overdue_calibration(self.bench.now());
        SafetyStatus {
            unreachable: self.seat.is_unreachable.load(Ordering::Relaxed),
            device_id: self.id().clone(),
            mode: self.description().mode,
            risk_class: safety.risk_class,
            armed: live.ledger.is_armed(&self.rules),
            custody: Custody {
                handover: None,
                ..live.ledger.standing.custody.clone()
            },
            output: self.output_status(&live),
            last_cut: live.ledger.last_cut.clone(),
            lease: live.ledger.standing.lease_status(now_ms),
            calibration_overdue: overdue.map(|calibration| calibration.due.to_string()),
            estop,
            interlocks: interlocks.collect(),
            permits: permits.collect(),
            safe_state: safety.safe_state.clone(),
            cumulative: live.ledger.budgets(&self.rules.contract, now_ms),
            unsettled: live.ledger.unsettled.iter().map(|u| u.command_id).collect(),
        }
    }
}

/// Runs a driver's future. A panic in it leaves open what the instrument did.
pub async fn contained<T>(
    call: impl Future<Output = Result<T, DriverError>>,
) -> Result<T, DriverError> {
    let crashed = |_| Err(DriverError::Unknown("the driver crashed".to_owned()));
    (AssertUnwindSafe(call).catch_unwind().await).unwrap_or_else(crashed)
}

/// Completes `receipt` as a refusal, which changes nothing.
pub fn reject(receipt: &mut Receipt, error: MhsError, revision: u64) {
    receipt.status = Status::Rejected;
    receipt.error = Some(error);
    receipt.state_revision_before = Some(revision);
    receipt.state_revision_after = Some(revision);
    receipt.ended_at.get_or_insert(receipt.accepted_at);
}
