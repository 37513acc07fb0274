//! A bench's devices together.

mod calls;
mod damage;
mod devices;
mod endings;
mod reconfigure;
mod recovery;
mod revoked;
mod stopping;
mod unknowns;
mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_envelope::instrument::Place;
use fabric_proto::bench::OperationSummary;
use fabric_proto::witness::Witnessed;
use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::ids::IdSource;
use fabric_schemas::manifest::DeviceState;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, MhsError, SessionId, StopId, TokenId};

use self::calls::{Waiting, route};
use self::damage::Recount;
use self::devices::Devices;
use self::reconfigure::Reload;
use self::revoked::Revoked;
use self::stopping::{Reply as StopReply, Stopping};
use self::witness::Witness;
use crate::action::{Action, Answer};
use crate::config::{DeviceConfig, Identity, Installed};
use crate::context::{Caller, Context, Reply};
use crate::envelope::Ledger;
use crate::event::{CallId, Event, Now};
use crate::journal::{Continuity, Entry, Recovered, RequestId};
use crate::machine::Machine;
use crate::monitor::{Departure, Monitor, alarms};
use crate::query::summarise;
use crate::safety::estop::Origin;
use crate::work::note_progress;

const TIDY_EVERY: Duration = Duration::from_secs(1);

pub struct Bench {
    cx: Context,
    devices: Devices,
    revoked: Revoked,
    witness: Witness,
    recount: Recount,
    waiting: Vec<(CallId, Waiting)>,
    reload: Option<(CallId, Reload)>,
    stage: Stage,
    tidy_at: Instant,
    /// The earliest time that anything but a device waits for.
    wake_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Starting,
    Serving,
    Drained,
}

/// A device that is in service.
pub struct DeviceView<'a> {
    pub installed: &'a Arc<Installed>,
    pub ledger: &'a Ledger,
    pub revision: u64,
    pub open_commands: usize,
    /// By its latest read.
    pub is_unreachable: bool,
    /// The latest good values of the fields that are metrics. None until its first sample.
    pub metrics: Option<&'a DeviceState>,
}

impl Bench {
    /// Accounts for what the last run left open, and puts the devices into service.
    pub fn start(
        identity: Identity,
        ids: IdSource,
        recovered: Recovered,
        configs: Vec<DeviceConfig>,
        now: Now,
    ) -> (Self, Vec<Action>) {
        let mut cx = Context::new(identity, ids, recovered.continuity, now);
        cx.is_damaged = recovered.is_damaged;
        // An intent whose receipt is lost may have one in the facility's record.
        let intents = match recovered.is_damaged {
            true => Vec::new(),
            false => recovered.intents,
        };
        let revisions = &recovered.revisions;
        let mut devices = recovery::recover(recovered.ledgers, revisions, intents, &mut cx);
        reconfigure::configure(&mut devices, configs, &mut cx);
        let mut bench = Self {
            cx,
            devices,
            revoked: Revoked::new(recovered.revoked),
            witness: Witness::new(recovered.witnessed),
            recount: Recount::default(),
            waiting: Vec::new(),
            reload: None,
            stage: Stage::Starting,
            tidy_at: now.instant + TIDY_EVERY,
            wake_at: None,
        };
        let actions = bench.handle(Event::Tick, now);
        (bench, actions)
    }

    pub fn handle(&mut self, event: Event, now: Now) -> Vec<Action> {
        self.handle_queued(event, now.instant, now)
    }

    /// For an event that has waited for its turn since it `arrived`.
    ///
    /// A stop latches its devices and calls their drivers, and does nothing else. What follows from
    /// it is left to the next event, and an [`Event::Tick`] is due at once.
    pub fn handle_queued(&mut self, event: Event, arrived: Instant, now: Now) -> Vec<Action> {
        self.cx.now = now;
        self.cx.event_arrived = arrived;
        let is_stop = event.is_stop();
        self.take(event);
        match is_stop {
            true => self.wake_at = Some(now.instant),
            false => self.advance(),
        }
        self.cx.take_actions()
    }

    /// When [`Event::Tick`] is due.
    pub fn next_deadline(&self) -> Instant {
        let devices = self.devices.machines().filter_map(Machine::wake_at);
        devices.chain(self.wake_at).fold(self.tidy_at, Instant::min)
    }

    /// Every call but a stop must pass this before it is given to the bench.
    pub fn check_token(&self, token: &TokenId) -> Result<(), MhsError> {
        self.revoked.check(token)
    }

    pub fn devices(&self) -> impl Iterator<Item = DeviceView<'_>> {
        self.devices.serving().map(|device| DeviceView {
            installed: device.installed(),
            ledger: device.ledger(),
            revision: device.record.revision,
            open_commands: device.open.iter().count(),
            is_unreachable: device.instrument.is_unreachable(),
            metrics: (self.devices[device.instrument.slot].monitor.as_ref())
                .and_then(Monitor::metrics),
        })
    }

    /// The checkpoint of the facility chain that it keeps.
    pub fn witnessed(&self) -> Option<Witnessed> {
        self.witness.kept()
    }

    /// Those of its devices.
    pub fn alarms(&self) -> Vec<AlarmStatus> {
        self.devices.alarms(&self.cx)
    }

    /// Where the instruments of all its devices were, former ones too. See [`DeviceConfig::aliases`].
    pub fn places(&self) -> Vec<Place> {
        let places = self.devices.records().flat_map(|it| &it.ledger().place);
        places.cloned().collect()
    }

    /// The facility stops that the cluster is not known to have committed. They are offered on
    /// every new link.
    pub fn uncommitted_stops(&self) -> Vec<StopOrder> {
        let latches = self.devices.serving().flat_map(|it| &it.ledger().latch);
        let orders = latches.flat_map(|latch| &latch.uncommitted);
        let by_id = BTreeMap::from_iter(orders.map(|order| (order.id, order)));
        by_id.into_values().cloned().collect()
    }

    /// The cluster's live sessions that work, an output or a subscription depends on.
    pub fn followed_sessions(&self, now: Instant) -> Vec<SessionId> {
        let in_use = self.sessions_in_use().into_iter();
        (in_use.filter(|id| self.cx.sessions.is_live_at_cluster(id, now))).collect()
    }

    pub fn open_operations(&self, session: &SessionId) -> Vec<OperationSummary> {
        let open = self.devices.serving().flat_map(|device| device.open.iter());
        let open = open.filter(|it| it.id().is_some() && it.receipt().session_id == *session);
        open.filter_map(|it| summarise(it.receipt())).collect()
    }

    /// Notes what has happened. [`Self::advance`] draws the consequences.
    fn take(&mut self, event: Event) {
        let (devices, cx) = (&mut self.devices, &mut self.cx);
        match event {
            Event::Tick => devices.touch_due(cx.now.instant),
            Event::Driver(request, reply) => self.deliver(request, Reply::Driver(reply)),
            Event::Journal(request, reply) => self.deliver(request, Reply::Journal(reply)),
            Event::Progress(request, progress) => {
                if let Some(slot) = request.slot {
                    note_progress(&mut devices.touch(slot).device, request, progress, cx);
                }
            }
            Event::Software(id, software) => {
                if let Ok(machine) = devices.get_mut(&id, cx) {
                    machine.device.unrecorded_software = Some(software);
                }
            }
            Event::Call {
                id,
                call,
                arrival,
                prepared,
            } => {
                let caller = Caller { id, arrival };
                let (revoked, witness) = (&mut self.revoked, &mut self.witness);
                match route(devices, revoked, witness, caller, call, prepared, cx) {
                    Ok(waiting) => self.waiting.extend(waiting.map(|it| (id, it))),
                    Err(error) => self.cx.fail(id, error),
                }
            }
            Event::FacilityStop { id, order } => {
                let stopping = Stopping::of_facility(devices, order, cx);
                (self.waiting).push((id, Waiting::Stop(stopping, StopReply::Results)));
            }
            Event::BenchStop {
                id,
                order,
                deadline,
            } => {
                let slots = devices.serving_slots();
                let stopping =
                    Stopping::begin(devices, slots, order, &Origin::Direct, Some(deadline), cx);
                (self.waiting).push((id, Waiting::Stop(stopping, StopReply::Summary)));
            }
            Event::Welcome { stops, committed } => {
                for order in stops {
                    Stopping::of_facility(devices, order, cx);
                }
                note_committed(devices, &committed);
            }
            Event::JournalHealth(is_healthy) => cx.is_journal_healthy = is_healthy,
            Event::Linked(is_linked) => {
                cx.alone_since = (!is_linked).then(|| cx.alone_since.unwrap_or(cx.now.instant));
                devices.touch_all();
            }
            Event::SessionStates { asked, states } => {
                for (id, state) in states {
                    cx.sessions.correct(&id, state, asked);
                }
                devices.touch_all();
            }
            Event::Subscribed(watch, arrival) => {
                cx.sessions.follow(&watch.by, arrival);
                if cx.subscriptions.add(watch) {
                    devices.touch_all();
                }
            }
            Event::Unsubscribed(id) => cx.subscriptions.remove(&id),
            Event::Continuity(_) if cx.continuity == Continuity::Forked => {}
            Event::Continuity(continuity) => {
                cx.continuity = continuity;
                if continuity == Continuity::Forked {
                    let reason = "the bench does not continue its chain in the facility's record";
                    Stopping::unasked(devices, reason, cx);
                }
                devices.touch_all();
            }
            Event::Inherited {
                receipts,
                ended_at,
                is_first,
            } => {
                if is_first {
                    let reason = "the bench has begun a new chain; check the instrument";
                    Stopping::unasked(devices, reason, cx);
                }
                recovery::inherit(devices, &receipts, ended_at, cx);
            }
            Event::InheritedAlarms(copies) => {
                for copy in copies {
                    if let Some(device) = copy.device_id.clone() {
                        alarms::restore(devices.record_mut(&device), copy, cx);
                    }
                }
            }
            Event::Recovery(step) => self.recount.take(step, devices, cx),
            Event::Reconfigure { id, devices } => match self.begin_reload(devices) {
                Ok(reload) => self.reload = Some((id, reload)),
                Err(error) => self.cx.emit(Action::Answer(id, Err(error))),
            },
            Event::Shutdown => {
                cx.is_shutting_down = true;
                devices.touch_all();
            }
        }
    }

    fn deliver(&mut self, request: RequestId, reply: Reply) {
        self.cx.deliver(request, reply);
        if let Some(slot) = request.slot {
            self.devices.touch(slot);
        }
    }

    fn begin_reload(&mut self, configs: Vec<DeviceConfig>) -> Result<Reload, MhsError> {
        if self.reload.is_some() || self.cx.is_shutting_down {
            let message = "the bench is reloading already, or shutting down";
            return Err(MhsError::new(Code::DeviceBusy, message));
        }
        Reload::begin(&mut self.devices, configs, &mut self.cx)
    }

    /// Steps the devices that were touched, and then whatever waits for devices, until all wait.
    fn advance(&mut self) {
        loop {
            self.devices.advance_touched(&mut self.cx);
            let (devices, cx) = (&mut self.devices, &mut self.cx);
            let (revoked, witness) = (&mut self.revoked, &mut self.witness);
            (self.waiting)
                .retain_mut(|(id, it)| it.poll(*id, devices, revoked, witness, cx).is_none());
            if let Some((id, reload)) = &mut self.reload
                && let Some(changes) = reload.poll(devices, cx)
            {
                cx.emit(Action::Answer(*id, changes.map(Answer::Changes)));
                self.reload = None;
            }
            if cx.is_shutting_down && self.reload.is_none() {
                let_go_of(devices, cx);
            }
            // A command to one device can be how its caller is told of a cut on another.
            while let Some(id) = cx.cuts.unsaved().cloned() {
                devices.record_mut(&id).save(Entry::Checkpoint, cx);
            }
            cx.send_deferred_answers();
            self.wake_at = cx.take_wake_time();
            if !devices.is_any_touched() {
                break;
            }
        }
        self.advance_stage();
        if self.cx.now.instant >= self.tidy_at || self.cx.sessions.is_crowded() {
            self.tidy();
        }
    }

    fn advance_stage(&mut self) {
        match self.stage {
            Stage::Starting if self.has_started() => {
                self.stage = Stage::Serving;
                Stopping::resume(&mut self.devices, &mut self.cx);
                if self.cx.is_damaged {
                    damage::latch(&mut self.devices, &mut self.cx);
                }
                self.cx.emit(Action::Started);
            }
            Stage::Serving if self.is_drained() => {
                self.stage = Stage::Drained;
                self.cx.emit(Action::Drained);
            }
            _ => {}
        }
    }

    fn has_started(&self) -> bool {
        let mut monitors = self.devices.machines().flat_map(|it| &it.monitor);
        monitors.all(Monitor::is_ready)
    }

    fn is_drained(&self) -> bool {
        self.cx.is_shutting_down
            && self.reload.is_none()
            && self.devices.machines().all(Machine::is_drained)
    }

    fn sessions_in_use(&self) -> BTreeSet<SessionId> {
        let mut sessions = BTreeSet::from_iter(self.cx.subscriptions.sessions());
        sessions.extend(self.devices.machines().flat_map(|it| it.device.sessions()));
        sessions.into_iter().cloned().collect()
    }

    fn tidy(&mut self) {
        let now = self.cx.now.instant;
        self.tidy_at = now + TIDY_EVERY;
        let sessions = &self.cx.sessions;
        let has_ended = |session: &SessionId| sessions.check(session, now).is_err();
        for id in self.cx.subscriptions.remove_ended(has_ended) {
            self.cx.emit(Action::SubscriptionEnded(id));
        }
        let in_use = self.sessions_in_use();
        self.cx.sessions.forget_unused(&in_use, now);
        self.cx.workload.forget_old_alerts(now);
    }
}

/// At a shutdown, each device's monitor makes way for its departure.
fn let_go_of(devices: &mut Devices, cx: &mut Context) {
    let monitored = devices.machines().filter(|it| it.monitor.is_some());
    for slot in Vec::from_iter(monitored.map(|it| it.device.instrument.slot)) {
        let machine = devices.touch(slot);
        machine.monitor = None;
        machine.departure = Some(Departure::for_shutdown(&mut machine.device, cx));
    }
}

fn note_committed(devices: &mut Devices, stops: &[StopId]) {
    for slot in devices.serving_slots() {
        devices.touch(slot).device.record.update(|ledger| {
            let uncommitted = ledger.latch.as_mut().map(|it| &mut it.uncommitted);
            let taken = uncommitted.and_then(|it| it.take_if(|order| stops.contains(&order.id)));
            taken.is_some()
        });
    }
}
