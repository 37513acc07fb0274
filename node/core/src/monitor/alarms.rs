//! A device's alarms. They are kept in its ledger, and judged and acted on with no cluster.
//!
//! While the cause of a `safe` or `stop` alarm lasts, the envelope lets no command switch the device
//! on, unless that takes a setpoint back within the alarm's limits. If it comes on all the same, as
//! from its panel, the action is carried out again.

mod built_in;
mod judge;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fabric_envelope::instrument::Sample;
use fabric_schemas::alarm::{AlarmAction, AlarmChange, AlarmEvent, AlarmKind, AlarmOrder};
use fabric_schemas::alarm::{AlarmRule, AlarmState, AlarmStatus};
use fabric_schemas::alarm::{MAX_ALARMS_OF_DEVICE, unknown_alarm};
use fabric_schemas::backoff::Backoff;
use fabric_schemas::catalogue::UNIT;
use fabric_schemas::manifest::Quality;
use fabric_schemas::principal::Principal;
use fabric_schemas::stop::MAX_REASON_CHARS;
use fabric_schemas::{Code, MhsError, ResourceId, json};

use self::built_in::{BUILT_IN, Delays};
use self::judge::{Judge, Observation, Verdict};
use crate::context::Context;
use crate::device::{Device, Record};
use crate::journal::Entry;
use crate::safety::estop::{Origin, STOP_WITHIN, Stops, own_order};
use crate::safety::safe_state::secure_unasked;

/// How often a watched field is read, and rules and shelves are looked at.
pub const WATCH_EVERY: Duration = Duration::from_secs(1);
/// The pauses between actions on an output that keeps coming on. Each action is a receipt.
const ACT_AGAIN: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(120));

/// A sample of a device that has alarms, on its way to being judged.
pub struct Taken {
    pub resource: ResourceId,
    /// Those that were asked for.
    pub fields: BTreeSet<String>,
    pub read: Result<Sample, MhsError>,
}

pub struct AlarmWatch {
    /// By the alarm's id.
    judges: BTreeMap<String, Judge>,
    review_at: Instant,
    /// An alarm with an action has just been raised.
    must_act: bool,
    /// The alarms that a write may have ended, and that no sample has confirmed since.
    written_to: BTreeSet<String>,
    act_again_at: Instant,
    pauses: Backoff,
    delays: Delays,
}

impl AlarmWatch {
    pub fn new(cx: &Context) -> Self {
        Self {
            judges: BTreeMap::new(),
            review_at: cx.now.instant,
            must_act: false,
            written_to: BTreeSet::new(),
            act_again_at: cx.now.instant,
            pauses: Backoff::new(ACT_AGAIN.0, ACT_AGAIN.1, 0),
            delays: Delays::default(),
        }
    }

    pub fn observe(&mut self, device: &mut Device, taken: &Taken, cx: &mut Context) {
        for (id, judge) in &mut self.judges {
            let rule = judge.rule();
            let Some(alarm) = device.ledger().alarms.get(id) else {
                continue;
            };
            if rule.resource.as_ref() != Some(&taken.resource)
                || !taken.fields.contains(&rule.field)
                || alarm.rule.as_ref() != Some(rule)
            {
                continue;
            }
            let observation = observation_of(&rule.field, &taken.read);
            if let Some(verdict) = judge.observe(observation, alarm, cx.now.instant) {
                self.must_act |= conclude(device, alarm.clone(), verdict, cx);
            }
            if !judge.is_in_order() {
                self.written_to.remove(id);
            }
        }
        // A sample that overlaps the write may have the old value.
        self.note_writes(device);
    }

    pub fn poll(&mut self, device: &mut Device, stops: &mut Stops, cx: &mut Context) {
        self.watch_built_in(device, cx);
        let rules = &device.description().fabric.alarms;
        if rules.is_empty() && device.ledger().alarms.is_empty() {
            return self.judges.clear();
        }
        if cx.is_due(self.review_at) {
            self.review(device, cx);
            self.review_at = cx.after(WATCH_EVERY);
            cx.is_due(self.review_at);
        }
        self.act(device, stops, cx);
    }

    /// The device's alarms. A rule whose reading is missing shows that before it is raised.
    pub fn list(watch: Option<&Self>, device: &Device, cx: &Context) -> Vec<AlarmStatus> {
        let show = |alarm: &AlarmStatus| {
            let judge = watch.and_then(|it| it.judges.get(&alarm.id));
            let alarm = alarm.clone();
            match cx.check_journal() {
                Err(error) if alarm.rule.is_some() => alarm.without_data(&error.message),
                _ if !alarm.is_raised() && judge.is_some_and(Judge::lacks_data) => {
                    alarm.without_data("the latest read gave no value")
                }
                _ => alarm,
            }
        };
        device.ledger().alarms.values().map(show).collect()
    }

    fn watch_built_in(&mut self, device: &mut Device, cx: &mut Context) {
        for (built_in, since) in BUILT_IN.iter().zip(&mut self.delays) {
            let has_cause = (built_in.has_cause)(device);
            if !has_cause {
                *since = None;
            } else if (built_in.has_begun)(device) {
                since.get_or_insert(cx.now.instant);
            }
            let mut alarms = device.ledger().alarms.values();
            let raised = alarms.find(|it| it.id.ends_with(built_in.suffix) && it.is_raised());
            match (raised, *since) {
                (Some(alarm), _) if !has_cause => {
                    conclude(device, alarm.clone(), Verdict::Clear, cx);
                }
                (None, Some(at)) if cx.is_due(at + built_in.delay) => {
                    let id = format!("{}{}", device.id().path(), built_in.suffix);
                    let mut alarm = held_or_new(device, id, built_in.kind, cx);
                    alarm.guidance = built_in.guidance.to_owned();
                    let verdict = Verdict::Raise(AlarmState::Active, built_in.message.to_owned());
                    conclude(device, alarm, verdict, cx);
                }
                _ => {}
            }
        }
    }

    /// Brings the ledger into line with the profile and the time, and the judges with the ledger.
    fn review(&mut self, device: &mut Device, cx: &mut Context) {
        // A journal that is new or damaged has yet to get its alarms from the cluster. Its device
        // takes no command meanwhile, nor does that of a bench that has forked.
        if cx.check_journal().is_err() {
            return self.judges.clear();
        }
        follow_profile(device, cx);
        let mut judges = std::mem::take(&mut self.judges);
        for mut alarm in Vec::from_iter(device.ledger().alarms.values().cloned()) {
            if let Some(change) = alarm.end_shelf(cx.now.wall) {
                save(device, change, None, cx);
            }
            let Some(rule) = &alarm.rule else { continue };
            let description = device.description();
            match rule.resolve(description).and(rule.find_field(description)) {
                Ok((_, schema)) => {
                    let judge = judges.remove(&alarm.id).filter(|it| it.rule() == rule);
                    let new = || Judge::new(rule.clone(), schema[UNIT].as_str());
                    self.judges
                        .insert(alarm.id.clone(), judge.unwrap_or_else(new));
                }
                Err(_) if alarm.state == AlarmState::NoData => {}
                Err(why) => {
                    let verdict = Verdict::Raise(AlarmState::NoData, why);
                    self.must_act |= conclude(device, alarm, verdict, cx);
                }
            }
        }
    }

    /// A write counts as switching the device on. The one that corrects a setpoint must not be cut
    /// before its value has been sampled.
    fn note_writes(&mut self, device: &Device) {
        for write in device.open.acting().filter(|it| !it.class.long_running) {
            let sent = write.receipt().sent();
            let judges = self.judges.iter();
            let written = judges.filter(|(_, it)| sent.get(&it.rule().field).is_some());
            self.written_to.extend(written.map(|(id, _)| id.clone()));
        }
    }

    fn act(&mut self, device: &mut Device, stops: &mut Stops, cx: &mut Context) {
        let must_act = std::mem::take(&mut self.must_act);
        let Some(alarm) = device.ledger().acting_alarm() else {
            self.written_to.clear();
            return self.pauses.reset();
        };
        self.note_writes(device);
        let mut acting = (device.ledger().alarms.values())
            .filter(|it| it.present_action() != AlarmAction::Notify);
        let has_known_cause = acting.any(|it| !self.written_to.contains(&it.id));
        let is_due = must_act || has_known_cause && is_on(device) && cx.is_due(self.act_again_at);
        if !is_due {
            return;
        }
        self.act_again_at = cx.after(self.pauses.next_delay());
        let reason = format!("alarm `{}`: {}", alarm.id, alarm.message);
        let reason = json::abridge(&reason, MAX_REASON_CHARS - 1);
        if alarm.present_action() == AlarmAction::Stop && device.ledger().latch.is_none() {
            let order = own_order(&reason, cx);
            stops.engage(device, &order, &Origin::Direct, cx.after(STOP_WITHIN), cx);
        } else {
            secure_unasked(device, &reason, cx);
        }
    }
}

/// The fields of `resource` that must be read every [`WATCH_EVERY`].
pub fn watched<'a>(device: &'a Device, resource: &'a ResourceId) -> impl Iterator<Item = &'a str> {
    let rules = device.ledger().alarms.values().flat_map(|it| &it.rule);
    let rules = rules.filter(move |rule| rule.resource.as_ref() == Some(resource));
    let fields = rules.filter(|rule| rule.find_field(device.description()).is_ok());
    let safe_values = device.description().fabric.safe_values.get(resource);
    let kept_off = safe_values.filter(|_| device.ledger().acting_alarm().is_some());
    let kept_off = kept_off.into_iter().flat_map(|it| it.keys());
    (fields.map(|rule| &rule.field).chain(kept_off)).map(String::as_str)
}

/// It is on or at work, and nothing is switching it off yet.
fn is_on(device: &Device) -> bool {
    let ledger = device.ledger();
    let is_securing = ledger.owes_safe_state || device.stop_path.is_running();
    let is_at_work = device
        .open
        .acting()
        .any(|it| it.class.effectful && it.class.long_running);
    !is_securing && (ledger.output.may_be_on() || is_at_work)
}

fn observation_of(field: &str, sample: &Result<Sample, MhsError>) -> Observation {
    let sample = sample.as_ref().map_err(|error| error.message.clone())?;
    let value = sample.state.get(field).filter(|it| !it.is_null());
    match value.filter(|_| sample.quality.get(field) != Some(&Quality::Bad)) {
        Some(value) => Ok(value.as_f64().or(value.as_bool().map(f64::from))),
        None => {
            let why = sample.reasons.get(field).map(String::as_str);
            Err(why.unwrap_or("the instrument gave no good value").into())
        }
    }
}

/// True if the alarm has been raised, and has an action.
fn conclude(
    device: &mut Device,
    mut alarm: AlarmStatus,
    verdict: Verdict,
    cx: &mut Context,
) -> bool {
    let event = match verdict {
        Verdict::Clear => {
            alarm.clear();
            AlarmEvent::Cleared
        }
        Verdict::Raise(state, message) => {
            alarm.raise(state, &message, cx.now.wall);
            device.warn(&format!("ALARM `{}`: {}", alarm.id, alarm.message), cx);
            AlarmEvent::Raised
        }
    };
    save(device, alarm.record(event), None, cx);
    alarm.present_action() != AlarmAction::Notify
}

/// Enters a change in the ledger, and chains its receipt in the same write.
fn save(device: &mut Device, change: AlarmChange, by: Option<&Principal>, cx: &mut Context) {
    let mut receipt = device.own_receipt(AlarmChange::CLASS, json::to_value(&change), cx);
    if let Some(by) = by {
        receipt.principal = Some(by.into());
    }
    let alarms = &mut device.record.ledger_mut().alarms;
    match change.ends_alarm() {
        true => alarms.remove(&change.alarm.id),
        false => alarms.insert(change.alarm.id.clone(), change.alarm),
    };
    device.save_note(receipt, cx);
}

fn held_or_new(device: &Device, id: String, kind: AlarmKind, cx: &Context) -> AlarmStatus {
    let held = device.ledger().alarms.get(&id).cloned();
    held.unwrap_or_else(|| AlarmStatus {
        device_id: Some(device.id().clone()),
        ..AlarmStatus::new(id, kind, cx.identity.name.clone())
    })
}

/// Sets and removes the profile's rules. An operator's follow their instrument to a new name.
fn follow_profile(device: &mut Device, cx: &mut Context) {
    let installed = device.installed().clone();
    let description = installed.description();
    let resolve = |rule: &AlarmRule| {
        let id = format!("{}:{}", installed.id().path(), rule.id);
        Some((id, rule.resolve(description).ok()?))
    };
    let wanted = BTreeMap::from_iter(description.fabric.alarms.iter().filter_map(resolve));
    for mut alarm in Vec::from_iter(device.ledger().alarms.values().cloned()) {
        let is_of_profile = (alarm.rule.as_ref()).is_some_and(|rule| rule.id != &*alarm.id);
        let was_renamed = alarm.device_id.as_ref() != Some(installed.id());
        alarm.device_id = Some(installed.id().clone());
        if is_of_profile && !wanted.contains_key(&alarm.id) {
            save(device, alarm.record(AlarmEvent::Removed), None, cx);
        } else if was_renamed {
            save(device, alarm.record(AlarmEvent::Set), None, cx);
        }
    }
    for (id, rule) in wanted {
        let mut alarm = held_or_new(device, id, AlarmKind::Reading, cx);
        if let Some(change) = alarm.obey(AlarmOrder::Set(Box::new(rule)), "", cx.now.wall) {
            save(device, change, None, cx);
        }
    }
}

/// Carries out an operator's order, and gives the alarm as it then is.
pub fn obey(
    device: &mut Device,
    by: &Principal,
    id: String,
    mut order: AlarmOrder,
    cx: &mut Context,
) -> Result<AlarmStatus, MhsError> {
    cx.check_journal()?;
    let alarms = &device.ledger().alarms;
    let is_known = alarms.contains_key(&id);
    let invalid = |why: String| MhsError::new(Code::InvalidParams, why).reason("alarm_invalid");
    match &mut order {
        AlarmOrder::Set(_) if !is_known && alarms.len() >= MAX_ALARMS_OF_DEVICE => {
            let why = format!("a device has {MAX_ALARMS_OF_DEVICE} alarms at most");
            return Err(invalid(why));
        }
        AlarmOrder::Set(rule) => **rule = rule.resolve(device.description()).map_err(invalid)?,
        _ if !is_known => return Err(unknown_alarm(&id)),
        _ => {}
    }
    let mut alarm = held_or_new(device, id, AlarmKind::Reading, cx);
    if let Some(change) = alarm.obey(order, &by.id, cx.now.wall) {
        save(device, change, Some(by), cx);
    }
    Ok(alarm)
}

/// Takes from the cluster's copy what a new or damaged journal lacks.
pub fn restore(record: &mut Record, copy: AlarmStatus, cx: &mut Context) {
    let held = record.ledger().alarms.get(&copy.id);
    if held.is_none_or(|held| held.revision < copy.revision) {
        record.ledger_mut().alarms.insert(copy.id.clone(), copy);
        record.save(Entry::Checkpoint, cx);
    }
}
