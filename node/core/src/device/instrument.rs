//! A device's line to its driver, and what has been read through it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_envelope::contract::{BindingContract, Checked, Contract};
use fabric_envelope::instrument::{DriverError, Sample, SampleRead};
use fabric_schemas::events::Stream;
use fabric_schemas::manifest::DeviceState;
use fabric_schemas::receipt::Carried;
use fabric_schemas::status::MainReading;
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, Code, Digest, MhsError, Object, ResourceId, json};
use serde_json::Value;

use super::known::KnownState;
use super::main_reading;
use crate::action::{Action, DriverCall, DriverRequest, StateRead};
use crate::config::{DriverId, Installed};
use crate::context::{Context, Stamp};
use crate::envelope::{Interlocks, Readings};
use crate::event::DriverReply;
use crate::journal::RequestId;

/// No read of an instrument waits longer, whatever its driver does.
const READ_LIMIT: Duration = Duration::from_secs(10);
/// For a sample that may have to wait for a command's slow reply.
const SHARED_SAMPLE_LIMIT: Duration = Duration::from_secs(9);
/// The reason of a sample's error, if its driver broke off or had nothing to ask.
pub const GAVE_WAY: &str = "gave_way";
/// An interlock that takes longer to read counts as unknown.
const INTERLOCK_LIMIT: Duration = Duration::from_secs(2);
/// A larger state is left out of receipts, which keep only its hash.
const MAX_RECORDED_STATE_BYTES: usize = 64 * 1024;

pub struct Instrument {
    pub installed: Arc<Installed>,
    /// The device's place in its bench, which replies are routed by.
    pub slot: usize,
    /// Each resource's last announced state, and when its read began.
    announced: BTreeMap<ResourceId, (Stamp, Object)>,
    is_unreachable: bool,
    /// With the beginning of its read, which is also when it had its `age_ms`.
    main_reading: Option<(Stamp, MainReading)>,
    known: KnownState,
    awaited: BTreeMap<ResourceId, AwaitedSample>,
}

/// A sample that is waiting for its turn, and that any other read of its fields can stand in for.
struct AwaitedSample {
    fields: BTreeSet<String>,
    /// A write has added them to its own read. If that did not do, the next write's would not.
    was_tried: bool,
    reading: Option<Result<Sample, MhsError>>,
}

/// Some fields of some resources.
#[derive(Default)]
pub struct Fields(BTreeMap<ResourceId, BTreeSet<String>>);

impl Fields {
    pub fn add(&mut self, resource: &ResourceId, fields: impl IntoIterator<Item: Into<String>>) {
        for field in fields {
            let named = self.0.entry(resource.clone()).or_default();
            named.insert(field.into());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Instrument {
    pub fn new(installed: Arc<Installed>, slot: usize) -> Self {
        Self {
            installed,
            slot,
            announced: BTreeMap::new(),
            is_unreachable: false,
            main_reading: None,
            known: KnownState::default(),
            awaited: BTreeMap::new(),
        }
    }

    /// At a reload.
    pub fn install(&mut self, installed: Arc<Installed>) {
        self.installed = installed;
        self.known.forget();
    }

    pub fn known(&self) -> &KnownState {
        &self.known
    }

    /// The hash of the state as it was last read, if all of that is recent.
    pub fn known_hash(&mut self, cx: &Context) -> Option<Digest> {
        self.known.hash(&self.installed.config.rules.contract, cx)
    }

    /// What has been read `since`, with the rest of the state carried. None if that is not known.
    pub fn recall(&mut self, since: Stamp, cx: &Context) -> Option<Scan> {
        let hash = self.known_hash(cx)?;
        let contract = &self.installed.config.rules.contract;
        let (read, carried) = self.known.split(contract, since);
        let readings = read.into_iter().map(|(id, it)| (id, Ok(it.into())));
        Some(Scan {
            readings: readings.collect(),
            began: since,
            aged_at: cx.now.instant,
            is_partial: true,
            carried,
            known_hash: Some(hash),
        })
    }

    /// Holds a reading to its schema, and remembers it.
    pub fn take_in(
        &mut self,
        resource: &ResourceId,
        sample: &Sample,
        (began, is_partial): (Stamp, bool),
        cx: &Context,
    ) -> Result<(), MhsError> {
        let contract = &self.installed.config.rules.contract;
        contract.check_state(resource, &sample.state)?;
        if let Some(resource) = contract.description().resource(resource) {
            self.known.enter(resource, sample, began, !is_partial, cx);
        }
        self.note_main_reading(resource, sample, began);
        Ok(())
    }

    /// By its latest read.
    pub fn is_unreachable(&self) -> bool {
        self.is_unreachable
    }

    pub fn main_reading(&self, cx: &Context) -> Option<MainReading> {
        let (began, reading) = self.main_reading.as_ref()?;
        Some(MainReading {
            age_ms: reading.age_ms.saturating_add(millis(cx.since(began.at))),
            ..reading.clone()
        })
    }

    fn note_main_reading(&mut self, resource: &ResourceId, sample: &Sample, began: Stamp) {
        let is_overtaken = self.main_reading.as_ref().is_some_and(|it| it.0 > began);
        let reading = main_reading::pick(self.installed.description(), resource, sample);
        if let Some(reading) = reading.filter(|_| !is_overtaken) {
            self.main_reading = Some((began, reading));
        }
    }

    pub fn call(&self, call: DriverCall, deadline: Option<Instant>, cx: &mut Context) -> RequestId {
        self.request(call, deadline, None, cx)
    }

    pub fn execute(
        &self,
        binding: &Arc<BindingContract>,
        checked: &Arc<Checked>,
        cx: &mut Context,
    ) -> RequestId {
        let call = DriverCall::Execute(checked.clone());
        // The bench makes a write's output itself, so the driver's is not checked.
        let is_action = binding.capability_id != CapabilityId::CONFIGURE;
        self.request(call, None, is_action.then(|| binding.clone()), cx)
    }

    fn request(
        &self,
        call: DriverCall,
        deadline: Option<Instant>,
        binding: Option<Arc<BindingContract>>,
        cx: &mut Context,
    ) -> RequestId {
        let id = cx.new_request(Some(self.slot));
        cx.emit(Action::Driver(DriverRequest {
            id,
            device: self.installed.id().clone(),
            driver: self.installed.config.driver,
            call,
            deadline,
            binding,
        }));
        id
    }

    /// For the sampler. If the line `is_shared` with running work, a timeout says nothing of the
    /// instrument.
    pub fn sample(&self, read: SampleRead, is_shared: bool, cx: &mut Context) -> PendingRead {
        let deadline = is_shared.then(|| cx.after(SHARED_SAMPLE_LIMIT));
        let resource = read.resource.clone();
        self.begin_call(resource, DriverCall::Sample(read), deadline, cx)
    }

    /// Has the result of the next read of these fields kept, unless that is the sampler's own.
    pub fn keep_next_reading(&mut self, resource: &ResourceId, fields: &BTreeSet<String>) {
        let awaited = AwaitedSample {
            fields: fields.clone(),
            was_tried: false,
            reading: None,
        };
        self.awaited.insert(resource.clone(), awaited);
    }

    pub fn keep_no_reading(&mut self, resource: &ResourceId) {
        self.awaited.remove(resource);
    }

    /// Adds to a write's read what the sampler is waiting for, since that gives way to writes.
    pub fn add_awaited(&mut self, fields: &mut Fields) {
        for (resource, awaited) in &mut self.awaited {
            if awaited.reading.is_none() && !std::mem::replace(&mut awaited.was_tried, true) {
                fields.add(resource, &awaited.fields);
            }
        }
    }

    pub fn take_kept_reading(&mut self, resource: &ResourceId) -> Option<Result<Sample, MhsError>> {
        self.awaited.get(resource)?.reading.as_ref()?;
        self.awaited.remove(resource)?.reading
    }

    /// For a caller. The read ends at its deadline, so that reads which nobody waits for do not
    /// queue up at a slow instrument.
    pub fn read_until(
        &self,
        resource: &ResourceId,
        deadline: Instant,
        cx: &mut Context,
    ) -> PendingRead {
        self.begin_read(resource, None, None, Some(deadline), cx)
    }

    /// For a check of the bench's own, which needs only these fields.
    pub fn read_for(
        &self,
        resource: &ResourceId,
        needed: BTreeSet<String>,
        deadline: Option<Instant>,
        cx: &mut Context,
    ) -> PendingRead {
        self.begin_read(resource, Some(needed), Some(BTreeSet::new()), deadline, cx)
    }

    fn begin_read(
        &self,
        resource: &ResourceId,
        needed: Option<BTreeSet<String>>,
        only: Option<BTreeSet<String>>,
        deadline: Option<Instant>,
        cx: &mut Context,
    ) -> PendingRead {
        let call = DriverCall::Read(StateRead {
            resource: resource.clone(),
            needed,
            only,
        });
        self.begin_call(resource.clone(), call, deadline, cx)
    }

    fn begin_call(
        &self,
        resource: ResourceId,
        call: DriverCall,
        deadline: Option<Instant>,
        cx: &mut Context,
    ) -> PendingRead {
        let limit = cx.after(READ_LIMIT);
        let deadline = deadline.unwrap_or(limit).min(limit);
        PendingRead {
            resource,
            began: cx.stamp(),
            is_sample: matches!(call, DriverCall::Sample(_)),
            is_partial: !matches!(&call, DriverCall::Read(read) if read.only.is_none()),
            request: self.call(call, Some(deadline), cx),
            deadline,
            driver: self.installed.config.driver,
            ends_early: deadline < limit,
        }
    }

    /// Reads every resource, as far as that takes no long wait.
    pub fn scan(&self, cx: &mut Context) -> PendingScan {
        self.scan_for(&BTreeSet::new(), None, cx)
    }

    /// The same, and the `needed` fields in any case.
    pub fn scan_for(
        &self,
        needed: &BTreeSet<String>,
        deadline: Option<Instant>,
        cx: &mut Context,
    ) -> PendingScan {
        let resources = self.installed.description().resources.iter();
        let read =
            |id, cx: &mut Context| self.begin_read(id, Some(needed.clone()), None, deadline, cx);
        PendingScan::begin(resources.map(|it| &it.resource_id), read, cx)
    }

    /// Reads the `needed` fields of the resources that `guarded` names, and `fields` as far as that
    /// takes no long wait.
    pub fn scan_only<'a>(
        &self,
        mut fields: Fields,
        guarded: impl Iterator<Item = &'a ResourceId>,
        needed: &BTreeSet<String>,
        deadline: Option<Instant>,
        cx: &mut Context,
    ) -> PendingScan {
        if self.has_subscribers(cx) {
            return self.scan_for(needed, deadline, cx);
        }
        for resource in guarded.filter(|_| !needed.is_empty()) {
            fields.0.entry(resource.clone()).or_default();
        }
        let read = |id, cx: &mut Context| {
            let only = fields.0.get(id).cloned();
            self.begin_read(id, Some(needed.clone()), only, deadline, cx)
        };
        PendingScan::begin(fields.0.keys(), read, cx).partial(true)
    }

    /// They are sent whole states, so while there are any, a scan leaves nothing out.
    fn has_subscribers(&self, cx: &Context) -> bool {
        let wants = |stream| cx.subscriptions.wants(self.installed.id(), stream);
        wants(Stream::State) || wants(Stream::Telemetry)
    }

    /// Reads every field, for a caller. See [`Self::read_until`].
    pub fn scan_until(&self, deadline: Instant, cx: &mut Context) -> PendingScan {
        let resources = self.installed.description().resources.iter();
        let read = |id, cx: &mut Context| self.read_until(id, deadline, cx);
        PendingScan::begin(resources.map(|it| &it.resource_id), read, cx)
    }

    /// Reads the fields that `state` has.
    pub fn scan_like(&self, state: &DeviceState, cx: &mut Context) -> PendingScan {
        let is_partial = !self.has_subscribers(cx);
        let needed = |id| Some(state[id].keys().cloned().collect());
        let only = || is_partial.then(BTreeSet::new);
        let read = |id, cx: &mut Context| self.begin_read(id, needed(id), only(), None, cx);
        PendingScan::begin(state.keys(), read, cx).partial(is_partial)
    }

    pub fn read_interlocks(&self, deadline: Instant, cx: &mut Context) -> PendingInterlocks {
        let is_needed = !self.installed.description().safety.interlocks.is_empty();
        let deadline = deadline.min(cx.after(INTERLOCK_LIMIT));
        PendingInterlocks {
            request: is_needed.then(|| self.call(DriverCall::Interlocks, Some(deadline), cx)),
            states: Interlocks::new(),
        }
    }

    /// A resource's latest state, unless its read began before `not_before`.
    pub fn state_since(&self, resource: &ResourceId, not_before: Option<Stamp>) -> Option<&Object> {
        let (began, state) = self.announced.get(resource)?;
        (Some(*began) >= not_before).then_some(state)
    }

    /// Tells subscribers of a state that has changed, unless a later read has overtaken this one.
    /// They are never sent a partial one.
    pub fn announce(
        &mut self,
        resource: &ResourceId,
        state: &Object,
        (began, is_partial): (Stamp, bool),
        revision: u64,
        cx: &mut Context,
    ) {
        match self.announced.get_mut(resource) {
            Some((newest, _)) if *newest > began => {}
            Some((newest, known)) if known == state => *newest = began,
            _ => {
                (self.announced).insert(resource.clone(), (began, state.clone()));
                let (device, at) = (&self.installed, cx.now.wall);
                if !is_partial && cx.subscriptions.wants(device.id(), Stream::State) {
                    cx.publish(device.state_event(Stream::State, resource, state, revision, at));
                }
            }
        }
    }
}

pub struct PendingRead {
    pub resource: ResourceId,
    pub began: Stamp,
    request: RequestId,
    deadline: Instant,
    is_sample: bool,
    /// It does not ask for every field.
    is_partial: bool,
    driver: DriverId,
    /// Its caller's deadline comes before [`READ_LIMIT`], so a timeout says nothing of the instrument.
    ends_early: bool,
}

impl PendingRead {
    /// Has a sample end after the exchange that is under way.
    pub fn give_way(&self, cx: &mut Context) {
        cx.emit(Action::Cancel {
            request: self.request,
            deadline: self.deadline,
        });
    }

    pub fn poll(
        &self,
        instrument: &mut Instrument,
        cx: &mut Context,
    ) -> Option<Result<Sample, MhsError>> {
        let reply = cx.driver_reply(self.request)?;
        if self.driver != instrument.installed.config.driver {
            let message = "the device's configuration was reloaded while it was read";
            let error = MhsError::new(Code::DeviceNotReady, message);
            return Some(Err(error.reason("reconfigured")));
        }
        let sample = match reply {
            DriverReply::Sample(Err(DriverError::Cancelled)) if self.is_sample => {
                let error = MhsError::new(Code::DeviceBusy, "the sample was not taken");
                return Some(Err(error.reason(GAVE_WAY)));
            }
            DriverReply::Sample(sample) => sample,
            _ if self.ends_early => return Some(Err(read_timed_out())),
            _ => Err(DriverError::Unreachable(format!(
                "no answer in {READ_LIMIT:?}"
            ))),
        };
        let sample = sample.map_err(|failure| self.unreadable(&failure));
        let failure = sample.as_ref().err();
        instrument.is_unreachable = failure.is_some_and(|it| it.code == Code::DeviceOffline);
        let sample = sample.and_then(|it| {
            instrument.take_in(&self.resource, &it, (self.began, self.is_partial), cx)?;
            Ok(it)
        });
        if sample.is_err() {
            instrument.known.forget();
        }
        let has = |field: &String| match &sample {
            Ok(sample) => sample.state.contains_key(field),
            Err(_) => true,
        };
        if let Some(awaited) = instrument.awaited.get_mut(&self.resource)
            && !self.is_sample
            && awaited.reading.is_none()
            && awaited.fields.iter().all(has)
        {
            awaited.reading = Some(sample.clone());
        }
        Some(sample)
    }

    fn unreadable(&self, failure: &DriverError) -> MhsError {
        let code = match failure {
            DriverError::Failed(code, _) => code.clone(),
            DriverError::Busy(_) => Code::DeviceBusy,
            _ => Code::DeviceOffline,
        };
        let message = format!("`{}` cannot be read: {failure}", self.resource);
        MhsError::new(code, message)
    }
}

pub struct PendingScan {
    pub began: Stamp,
    reads: Vec<PendingRead>,
    readings: Readings,
    is_partial: bool,
}

impl PendingScan {
    fn begin<'a>(
        resources: impl Iterator<Item = &'a ResourceId>,
        read: impl Fn(&'a ResourceId, &mut Context) -> PendingRead,
        cx: &mut Context,
    ) -> Self {
        Self {
            began: cx.stamp(),
            reads: resources.map(|id| read(id, cx)).collect(),
            readings: Readings::new(),
            is_partial: false,
        }
    }

    fn partial(self, is_partial: bool) -> Self {
        Self { is_partial, ..self }
    }

    /// It gives its readings once.
    pub fn poll(&mut self, instrument: &mut Instrument, cx: &mut Context) -> Option<Scan> {
        self.reads.retain(|read| match read.poll(instrument, cx) {
            Some(sample) => {
                self.readings.insert(read.resource.clone(), sample);
                false
            }
            None => true,
        });
        self.reads.is_empty().then(|| Scan {
            readings: std::mem::take(&mut self.readings),
            began: self.began,
            aged_at: self.began.at,
            is_partial: self.is_partial,
            carried: None,
            known_hash: None,
        })
    }
}

pub struct PendingInterlocks {
    request: Option<RequestId>,
    states: Interlocks,
}

impl PendingInterlocks {
    /// Whatever was not reported in time is missing, and so unknown.
    pub fn poll(&mut self, cx: &mut Context) -> Option<&Interlocks> {
        if let Some(request) = self.request {
            if let DriverReply::Interlocks(states) = cx.driver_reply(request)? {
                self.states = states;
            }
            self.request = None;
        }
        Some(&self.states)
    }
}

/// Several resources, read at about one time.
pub struct Scan {
    pub readings: Readings,
    pub began: Stamp,
    /// The samples' ages count up to here.
    aged_at: Instant,
    /// It did not ask for every field.
    pub is_partial: bool,
    /// From [`Instrument::recall`]: earlier readings of the settings that it left out.
    pub carried: Option<Carried>,
    /// Of `readings` and `carried` together.
    known_hash: Option<Digest>,
}

impl Scan {
    /// One that read nothing.
    pub fn empty(cx: &mut Context) -> Self {
        Self {
            readings: Readings::new(),
            began: cx.stamp(),
            aged_at: cx.now.instant,
            is_partial: false,
            carried: None,
            known_hash: None,
        }
    }

    /// Brings every sample's age up to `now`.
    pub fn age(&mut self, now: Instant) {
        for sample in self.readings.values_mut().flatten() {
            sample.age += now - self.aged_at;
        }
        self.aged_at = now;
    }

    /// The states that could be read.
    pub fn states(&self) -> impl Iterator<Item = (&ResourceId, &Object)> {
        let readings = self.readings.iter();
        readings.filter_map(|(id, sample)| Some((id, &sample.as_ref().ok()?.state)))
    }

    /// A field as it was read, or else as it is carried.
    pub fn value(&self, resource: &ResourceId, field: &str) -> Option<&Value> {
        let sample = self.readings.get(resource)?.as_ref().ok()?;
        let carried = || self.carried.as_ref()?.state.get(resource)?.get(field);
        sample.state.get(field).or_else(carried)
    }

    pub fn is_whole(&self) -> bool {
        self.readings.values().all(Result::is_ok)
    }

    /// Whether a field that can be written has no value, so that a change of it would not show.
    pub fn lacks_a_setting(&self, contract: &Contract) -> bool {
        let carried = self.carried.iter().flat_map(|it| &it.state);
        self.states().chain(carried).any(|(id, state)| {
            let mut unread = state.iter().filter(|(_, value)| value.is_null());
            let schema = contract
                .description()
                .resource(id)
                .map(|it| &it.state_schema);
            unread.any(|(field, _)| {
                schema.is_some_and(|it| it["properties"][field]["readOnly"] != true)
            })
        })
    }

    pub fn state(&self) -> Result<DeviceState, MhsError> {
        let readings = self.readings.iter();
        let states = readings.map(|(resource, reading)| match reading {
            Ok(sample) => Ok((resource.clone(), sample.state.clone())),
            Err(error) => Err(error.clone()),
        });
        states.collect()
    }

    /// None unless every field was read, or is carried.
    pub fn hash(&self, contract: &Contract) -> Option<Digest> {
        if self.is_partial {
            return self.known_hash;
        }
        let state = self.state().ok().filter(|state| !state.is_empty())?;
        Some(contract.state_hash(&state))
    }

    /// The state as a receipt may hold it.
    pub fn recordable(&self) -> Option<DeviceState> {
        self.state().ok().filter(is_recordable)
    }

    /// If the values are too many for a receipt, it still says how old they are.
    pub fn recordable_carried(&self) -> Option<Carried> {
        let mut carried = self.carried.clone()?;
        if !is_recordable(&carried.state) {
            carried.state.clear();
        }
        Some(carried)
    }
}

fn is_recordable(state: &DeviceState) -> bool {
    let text = json::to_raw(state);
    !state.is_empty()
        && text.get().len() <= MAX_RECORDED_STATE_BYTES
        && json::parse(text.get().as_bytes()).is_ok()
}

pub fn read_timed_out() -> MhsError {
    let message = "the instrument did not answer before the deadline";
    MhsError::new(Code::OutcomeTimeout, message)
        .reason("deadline_exceeded")
        .remedy("Read again, with a longer `deadline_ms`.")
        .may_retry()
}
