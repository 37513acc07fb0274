//! The one sampler. It reads a device for its history, its metrics, its subscribers and its alarms.
//!
//! It has at most one read under way, which gives way as soon as a command or a stop arrives. A
//! command then reads the sample's fields along with its own, so a device that is commanded without
//! a pause is still sampled.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use fabric_envelope::instrument::{Sample, SampleRead};
use fabric_schemas::events::Stream;
use fabric_schemas::manifest::{DEFAULT_SAMPLE_MS, DeviceState, Mode};
use fabric_schemas::manifest::{Resource, SamplingMode};
use fabric_schemas::{Code, MhsError, Object, ResourceId};

use super::alarms::{self, Taken};
use crate::action::{Report, Sampled};
use crate::context::{Context, Stamp};
use crate::device::{Device, GAVE_WAY, Operation, PendingRead};
use crate::safety::trips;

const DEFAULT_PERIOD: Duration = Duration::from_millis(DEFAULT_SAMPLE_MS);
/// Work that neither ends nor reads its device keeps a sample waiting for one period, but for at
/// least this long. The sample then takes turns with it at the instrument.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// Devices begin this far apart, so that a large bench does not read them all in one moment.
const STAGGER: Duration = Duration::from_millis(37);
const MOST_STAGGER_MS: u128 = 1000;

pub struct Sampler {
    beats: Vec<Beat>,
    /// At most one for each resource, the oldest first.
    waiting: VecDeque<Due>,
    reading: Option<Reading>,
    /// Those whose latest sample failed, and has been warned of.
    unreadable: BTreeSet<ResourceId>,
    /// The good values of the fields that are metrics. None until the first sample.
    metrics: Option<DeviceState>,
    taken: Vec<Taken>,
}

/// A reason to read a resource at a steady rate.
struct Beat {
    resource: ResourceId,
    purpose: Purpose,
    period: Duration,
    next: Instant,
}

enum Purpose {
    /// With no fields, it only shows whether the instrument answers.
    History(BTreeSet<String>),
    Subscribers,
    Alarms,
}

/// A sample that has yet to be taken, for all the beats that want it.
struct Due {
    resource: ResourceId,
    fields: BTreeSet<String>,
    /// Those of them that go into the history, with their periods.
    kept: BTreeMap<String, Duration>,
    is_for_subscribers: bool,
    /// From then on it gives way no longer.
    overdue_at: Instant,
    /// Taken first: a revision older than its state can only make a stale write fail.
    revision: u64,
}

struct Reading {
    due: Due,
    read: PendingRead,
    has_given_way: bool,
}

impl Sampler {
    pub fn new(device: &Device, start_at: Instant) -> Self {
        let description = device.description();
        let stagger = STAGGER.as_millis() * device.instrument.slot as u128 % MOST_STAGGER_MS;
        let staggered = start_at + Duration::from_millis(stagger as u64);
        let beat = |resource: &Resource, purpose, period: Duration| Beat {
            resource: resource.resource_id.clone(),
            next: match purpose {
                Purpose::History(_) => staggered + period.min(DEFAULT_PERIOD),
                Purpose::Subscribers | Purpose::Alarms => start_at,
            },
            purpose,
            period,
        };
        let resources = match description.mode {
            Mode::Replay => &[][..],
            _ => &description.resources[..],
        };
        let mut beats = Vec::new();
        for resource in resources {
            for (period, fields) in description.sampled_fields(resource) {
                beats.push(beat(resource, Purpose::History(fields), period));
            }
        }
        if beats.is_empty()
            && let Some((resource, period)) =
                resources.first().zip(description.fabric.sampling.period())
        {
            beats.push(beat(resource, Purpose::History(BTreeSet::new()), period));
        }
        for resource in resources {
            let period = period_for_subscribers(resource);
            beats.extend(period.map(|period| beat(resource, Purpose::Subscribers, period)));
            beats.push(beat(resource, Purpose::Alarms, alarms::WATCH_EVERY));
        }
        Self {
            beats,
            waiting: VecDeque::new(),
            reading: None,
            unreadable: BTreeSet::new(),
            metrics: None,
            taken: Vec::new(),
        }
    }

    pub fn metrics(&self) -> Option<&DeviceState> {
        self.metrics.as_ref()
    }

    pub fn poll(&mut self, device: &mut Device, cx: &mut Context) -> Vec<Taken> {
        self.poll_read(device, cx);
        self.borrow_readings(device, cx);
        self.queue_what_is_due(device, cx);
        if self.reading.is_none() {
            self.begin_read(device, cx);
        }
        std::mem::take(&mut self.taken)
    }

    fn queue_what_is_due(&mut self, device: &mut Device, cx: &mut Context) {
        for beat in &mut self.beats {
            if !beat.is_wanted(device, cx) || !cx.is_due(beat.next) {
                continue;
            }
            // It keeps its beat, and makes up for none that it has missed.
            beat.next = match beat.next + beat.period {
                next if next > cx.now.instant => next,
                _ => cx.after(beat.period),
            };
            cx.is_due(beat.next);
            let due = beat.due(device, cx);
            match self
                .waiting
                .iter_mut()
                .find(|it| it.resource == due.resource)
            {
                Some(earlier) => earlier.join(due),
                None => {
                    (device.instrument).keep_next_reading(&due.resource, &due.fields);
                    self.waiting.push_back(due);
                }
            }
        }
    }

    /// Takes as samples what commands and callers have read meanwhile.
    fn borrow_readings(&mut self, device: &mut Device, cx: &mut Context) {
        for due in std::mem::take(&mut self.waiting) {
            let has_all =
                |sample: &Sample| due.fields.iter().all(|it| sample.state.contains_key(it));
            match device.instrument.take_kept_reading(&due.resource) {
                Some(read) if read.as_ref().map_or(true, has_all) => {
                    self.finish(due, read, device, cx);
                }
                Some(_) => {
                    (device.instrument).keep_next_reading(&due.resource, &due.fields);
                    self.waiting.push_back(due);
                }
                None => self.waiting.push_back(due),
            }
        }
    }

    fn begin_read(&mut self, device: &mut Device, cx: &mut Context) -> Option<()> {
        let overdue_at = self.waiting.iter().map(|it| it.overdue_at).min()?;
        if is_needed_for_work(device) {
            cx.wait_until(overdue_at)?;
        }
        let next = self
            .waiting
            .iter()
            .position(|it| it.overdue_at == overdue_at)?;
        let due = self.waiting.remove(next)?;
        let request = SampleRead {
            resource: due.resource.clone(),
            fields: due.fields.clone(),
            exempt: device.description().fabric.sampling.exempt.clone(),
        };
        let is_shared = !device.open.is_empty();
        self.reading = Some(Reading {
            read: device.instrument.sample(request, is_shared, cx),
            due,
            has_given_way: false,
        });
        Some(())
    }

    fn poll_read(&mut self, device: &mut Device, cx: &mut Context) -> Option<()> {
        let reading = self.reading.as_mut()?;
        let Some(read) = reading.read.poll(&mut device.instrument, cx) else {
            let is_patient = cx.now.instant < reading.due.overdue_at;
            if is_patient && !reading.has_given_way && is_needed_for_work(device) {
                reading.has_given_way = true;
                reading.read.give_way(cx);
                // That work may read the device before this read has ended.
                (device.instrument).keep_next_reading(&reading.due.resource, &reading.due.fields);
            }
            return None;
        };
        let Reading {
            due,
            read: pending,
            has_given_way,
        } = self.reading.take()?;
        match &read {
            Err(error) if error.has_reason(GAVE_WAY) => {
                if has_given_way {
                    self.wait_again(due);
                }
                return None;
            }
            Ok(sample) => notice(&due, sample, pending.began, device, cx),
            // Asking for each of the others would hold the line for another timeout.
            Err(error) if error.code == Code::DeviceOffline => {
                for other in std::mem::take(&mut self.waiting) {
                    self.finish(other, read.clone(), device, cx);
                }
            }
            Err(_) => {}
        }
        self.finish(due, read, device, cx);
        Some(())
    }

    fn wait_again(&mut self, due: Due) {
        match self
            .waiting
            .iter_mut()
            .find(|it| it.resource == due.resource)
        {
            Some(later) => later.join(due),
            None => self.waiting.push_front(due),
        }
    }

    /// Every sample ends here, whether it is good or failed.
    fn finish(
        &mut self,
        due: Due,
        read: Result<Sample, MhsError>,
        device: &mut Device,
        cx: &mut Context,
    ) {
        let resource = &due.resource;
        if self.waiting.iter().all(|it| it.resource != *resource) {
            device.instrument.keep_no_reading(resource);
        }
        match &read {
            Ok(sample) => {
                self.unreadable.remove(resource);
                if due.is_for_subscribers {
                    let (installed, at) = (device.installed(), cx.now.wall);
                    let (stream, state) = (Stream::Telemetry, completed(resource, sample, device));
                    cx.publish(installed.state_event(stream, resource, &state, due.revision, at));
                }
            }
            Err(error) if self.unreadable.is_empty() => {
                self.unreadable.insert(resource.clone());
                device.warn(&error.message, cx);
            }
            Err(_) => drop(self.unreadable.insert(resource.clone())),
        }
        if !device.ledger().alarms.is_empty() {
            self.taken.push(Taken {
                resource: resource.clone(),
                fields: due.fields.clone(),
                read: read.clone(),
            });
        }
        self.note_metrics(&due, read.as_ref().ok(), device);
        if !due.kept.is_empty() {
            cx.report(Report::Sampled(Box::new(Sampled {
                device: device.installed().clone(),
                resource: due.resource,
                at: cx.now.wall,
                periods: due.kept,
                sample: read.ok(),
            })));
        }
    }

    fn note_metrics(&mut self, due: &Due, sample: Option<&Sample>, device: &Device) {
        let metrics = self.metrics.get_or_insert_default();
        let fields = device.description().fabric.metrics.get(&due.resource);
        for field in (fields.into_iter().flatten()).filter(|it| due.kept.contains_key(*it)) {
            let values = metrics.entry(due.resource.clone()).or_default();
            let good = sample.filter(|it| !it.quality.contains_key(field));
            match good.and_then(|it| it.state.get(field)) {
                Some(value) => values.insert(field.clone(), value.clone()),
                None => values.remove(field),
            };
        }
    }
}

impl Beat {
    fn is_wanted(&self, device: &Device, cx: &Context) -> bool {
        let wants = |stream| cx.subscriptions.wants(device.id(), stream);
        match self.purpose {
            Purpose::History(_) => true,
            Purpose::Subscribers => wants(Stream::State) || wants(Stream::Telemetry),
            Purpose::Alarms => alarms::watched(device, &self.resource).next().is_some(),
        }
    }

    fn due(&self, device: &Device, cx: &Context) -> Due {
        let (description, resource) = (device.description(), &self.resource);
        let sampling = &description.fabric.sampling;
        let mut fields = match &self.purpose {
            Purpose::History(fields) => fields.clone(),
            Purpose::Subscribers => {
                let fields = description
                    .resource(resource)
                    .into_iter()
                    .flat_map(Resource::fields);
                fields.map(|(field, _)| field.clone()).collect()
            }
            Purpose::Alarms => alarms::watched(device, resource)
                .map(str::to_owned)
                .collect(),
        };
        fields.retain(|field| !sampling.is_exempt(resource, field));
        // What an alarm is judged on is kept too, so that the history shows why it was raised.
        let is_for_subscribers = matches!(self.purpose, Purpose::Subscribers);
        let kept = (fields.iter().filter(|_| !is_for_subscribers))
            .filter_map(|field| Some((field.clone(), sampling.period_of(resource, field)?)));
        Due {
            resource: resource.clone(),
            kept: kept.collect(),
            fields,
            is_for_subscribers,
            overdue_at: cx.after(self.period.clamp(LEAST_PATIENCE, DEFAULT_PERIOD)),
            revision: device.record.revision,
        }
    }
}

impl Due {
    fn join(&mut self, mut other: Self) {
        self.fields.append(&mut other.fields);
        self.kept.append(&mut other.kept);
        self.is_for_subscribers |= other.is_for_subscribers;
        self.overdue_at = self.overdue_at.min(other.overdue_at);
        self.revision = self.revision.min(other.revision);
    }
}

/// None if only commands change the resource.
fn period_for_subscribers(resource: &Resource) -> Option<Duration> {
    let sampling = (resource.sampling).filter(|it| it.mode != SamplingMode::OnChange)?;
    let rate_hz = sampling.rate_hz.unwrap_or(1.0).clamp(0.001, 100.0);
    Some(Duration::from_secs_f64(1.0 / rate_hz))
}

/// A long operation is sampled while it runs: that is when its readings matter most.
fn is_needed_for_work(device: &Device) -> bool {
    let needs_it = |it: &Operation| !(it.has_ended() || it.class.long_running && it.is_running());
    device.stop_path.is_running() || device.open.iter().any(needs_it)
}

fn notice(due: &Due, sample: &Sample, began: Stamp, device: &mut Device, cx: &mut Context) {
    if !sample.state.is_empty() {
        let resource = &due.resource;
        let state = completed(resource, sample, device);
        // A sample for an alarm may have one field, and nothing else be known since the last command.
        let declared = device.description().resource(resource).into_iter();
        let is_partial = !due.is_for_subscribers
            && (declared.flat_map(Resource::fields)).any(|(field, _)| !state.contains_key(field));
        trips::notice(device, [(resource, &state)], (began, is_partial), cx);
    }
}

/// The sample, with what is known of the fields that it left out, so that subscribers see a whole
/// state. An exempt field that drifts stays out, because nothing keeps it up to date.
fn completed(resource: &ResourceId, sample: &Sample, device: &Device) -> Object {
    let description = device.description();
    let drifts = |field: &str| {
        let declared = description.resource(resource).into_iter();
        let mut pointers = declared.flat_map(|it| &it.hash_exclusions);
        pointers.any(|it| it.strip_prefix('/') == Some(field))
    };
    let is_stale =
        |field: &str| description.fabric.sampling.is_exempt(resource, field) && drifts(field);
    let known = (device.instrument).state_since(resource, device.activity.last_change());
    let mut state = sample.state.clone();
    for (field, value) in known.into_iter().flatten() {
        if !state.contains_key(field) && !is_stale(field) {
            state.insert(field.clone(), value.clone());
        }
    }
    state
}
