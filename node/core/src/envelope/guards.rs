//! The checks beyond the specification: slew, rate, preconditions and readback.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fabric_envelope::contract::{BindingContract, Checked};
use fabric_envelope::instrument::Sample;
use fabric_schemas::manifest::{Precondition, Quality, Slew};
use fabric_schemas::time::millis;
use fabric_schemas::{Code, CommandId, MhsError, Object, ResourceId, json};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::meter::Draw;
use super::{Ledger, Moment};

const SLEW: &str = "slew";

/// Each resource's sample, its `age` counted up to now, or why it could not be read.
pub type Readings = BTreeMap<ResourceId, Result<Sample, MhsError>>;

/// Whether `value` is above `bound` by more than binary rounding: 2.1 - 0.1 is not above 2.
pub(super) fn exceeds(value: f64, bound: f64) -> bool {
    value > bound + bound.abs() * 1e-9
}

/// A computed amount for a message, without the digits that rounding added.
pub(super) fn quantity(amount: f64, unit: Option<&str>) -> String {
    let rounded: f64 = format!("{amount:.11e}").parse().unwrap_or(amount);
    match unit {
        Some(unit) if unit != "1" => format!("{rounded} {unit}"),
        _ => rounded.to_string(),
    }
}

pub(super) fn good<'a>(sample: &'a Sample, field: &str) -> Option<&'a Value> {
    let quality = sample.quality.get(field).copied().unwrap_or_default();
    let value = sample.state.get(field);
    value.filter(|value| quality == Quality::Good && !value.is_null())
}

/// The sample of `resource`. A check that needs it cannot pass without it.
pub(super) fn sample<'a>(
    readings: &'a Readings,
    resource: &ResourceId,
) -> Result<&'a Sample, MhsError> {
    match readings.get(resource) {
        Some(Ok(sample)) => Ok(sample),
        Some(Err(error)) => Err(error.clone()),
        None => Err(MhsError::new(
            Code::DeviceNotReady,
            format!("`{resource}` has not been read"),
        )),
    }
}

/// The driver's words for why a field has no good value, to end a sentence with.
pub fn why_not_good(sample: &Sample, field: &str) -> String {
    let reason = sample.reasons.get(field);
    reason.map(|why| format!(": {why}")).unwrap_or_default()
}

/// The state fields against which this command's slew and preconditions are checked.
pub fn guarded_fields(binding: &BindingContract, command: &Checked) -> BTreeSet<String> {
    let guards = &binding.guards;
    let slews = (guards.slew.iter()).filter(|(field, _)| command.number(field).is_some());
    let slewed = slews.map(|(field, slew)| slew.state_field.as_ref().unwrap_or(field));
    let conditions =
        (guards.preconditions.iter()).filter(|it| applies(it.when_set.as_ref(), command));
    slewed
        .chain(conditions.map(|it| &it.field))
        .cloned()
        .collect()
}

fn no_good_reading(sample: &Sample, field: &str) -> MhsError {
    let why = why_not_good(sample, field);
    let message = format!("there is no GOOD reading of {field} to check the command against{why}");
    MhsError::new(Code::PreconditionUnmet, message)
        .reason("reading_unusable")
        .detail("field", field)
        .remedy("Check the instrument and its sensor, and try again.")
}

/// The values that a field passed through during one command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Swing {
    low: f64,
    high: f64,
    window_ms: u64,
    /// Present while the command runs. The window starts when it ends.
    pub command_id: Option<CommandId>,
    pub ended_ms: u64,
}

impl Swing {
    pub fn counts_at(&self, now_ms: u64) -> bool {
        self.command_id.is_some() || now_ms <= self.ended_ms.saturating_add(self.window_ms)
    }

    /// The furthest that `value` lies from any of its values.
    fn distance_to(&self, value: f64) -> f64 {
        (value - self.low).max(self.high - value)
    }

    /// Until it no longer counts. For a command that still runs, that is the least it can be.
    fn remaining_ms(&self, now_ms: u64) -> u64 {
        let ended_ms = self.command_id.map_or(self.ended_ms, |_| now_ms);
        (ended_ms.saturating_add(self.window_ms).saturating_add(1)).saturating_sub(now_ms)
    }

    /// Keeps a history short by joining its oldest swings, which only makes the limit stricter.
    pub fn merge_oldest(history: &mut Vec<Self>, max_len: usize) {
        let mut ended = (0..history.len()).filter(|at| history[*at].command_id.is_none());
        if history.len() > max_len
            && let (Some(first), Some(second)) = (ended.next(), ended.next())
        {
            let gone = history.remove(second);
            let kept = &mut history[first];
            kept.low = kept.low.min(gone.low);
            kept.high = kept.high.max(gone.high);
            kept.ended_ms = kept.ended_ms.max(gone.ended_ms);
        }
    }
}

/// A new value must lie within `max_change` of every value that the field had in the window.
pub(super) fn check_slew(
    ledger: &Ledger,
    binding: &BindingContract,
    command: &Checked,
    moment: Moment,
) -> Result<Vec<(String, Swing)>, MhsError> {
    let mut swings = Vec::new();
    for (field, slew) in &binding.guards.slew {
        let Some(value) = command.number(field) else {
            continue;
        };
        let shown = slew.state_field.as_ref().unwrap_or(field);
        let present = present_number(moment.readings, &binding.resource, shown)?;
        let name = format!("{} {shown}", binding.resource);
        let history = ledger.swings.get(&name).map_or(&[][..], Vec::as_slice);
        check_change(field, slew, (present, value), history, moment.now_ms)?;
        let swing = Swing {
            low: present.min(value),
            high: present.max(value),
            window_ms: slew.per_ms,
            command_id: None,
            ended_ms: moment.now_ms,
        };
        swings.push((name, swing));
    }
    Ok(swings)
}

/// The refusal says when the value would pass, or that waiting will not help.
fn check_change(
    field: &str,
    slew: &Slew,
    (present, value): (f64, f64),
    history: &[Swing],
    now_ms: u64,
) -> Result<(), MhsError> {
    let (limit, per_ms) = (slew.max_change, slew.per_ms);
    let blocking = (history.iter())
        .filter(|swing| swing.counts_at(now_ms) && exceeds(swing.distance_to(value), limit));
    let step = (value - present).abs();
    let change = (blocking.clone().map(|it| it.distance_to(value))).fold(step, f64::max);
    if !exceeds(change, limit) {
        return Ok(());
    }
    let wait_ms = blocking.map(|swing| swing.remaining_ms(now_ms)).max();
    let wait_ms = wait_ms.filter(|_| !exceeds(step, limit));
    let when = match wait_ms {
        Some(wait_ms) => format!("it would pass in {wait_ms} ms"),
        None => format!(
            "from {present} it never passes in one step, and a ramp takes about {} ms",
            (step / limit * per_ms as f64).ceil()
        ),
    };
    let message = format!(
        "{field} {value} would be a change of {} within {per_ms} ms; the limit is {limit}; {when}",
        quantity(change, None),
    );
    let error = MhsError::new(Code::EnvelopeViolation, message)
        .detail("path", field)
        .detail("kind", SLEW)
        .detail("bound", limit)
        .detail("value", value)
        .detail("per_ms", per_ms)
        .detail("present", present)
        .remedy(format!(
            "Write it as a ramp (`--ramp`, or `ramp`), or move in steps of at most {limit}, more \
             than {per_ms} ms apart."
        ));
    Err(match wait_ms {
        Some(wait_ms) => error.detail("retry_after_ms", wait_ms),
        None => error,
    })
}

pub fn is_slew(refusal: &MhsError) -> bool {
    refusal.details.get("kind").is_some_and(|kind| kind == SLEW)
}

/// How long a command that its slew or its rate refused has to wait.
pub fn passes_after(refusal: &MhsError) -> Option<Duration> {
    let wait_ms = refusal.details.get("retry_after_ms")?.as_u64()?;
    (is_slew(refusal) || refusal.code == Code::RateExceeded).then(|| Duration::from_millis(wait_ms))
}

/// A field's `GOOD` reading.
pub fn present_number(
    readings: &Readings,
    resource: &ResourceId,
    field: &str,
) -> Result<f64, MhsError> {
    let sample = sample(readings, resource)?;
    let number = good(sample, field).and_then(Value::as_f64);
    number.ok_or_else(|| no_good_reading(sample, field))
}

fn applies(when_set: Option<&String>, command: &Checked) -> bool {
    when_set.is_none_or(|field| command.fields().contains_key(field))
}

pub(super) fn check_rates(
    ledger: &Ledger,
    binding: &BindingContract,
    command: &Checked,
    now_ms: u64,
) -> Result<Vec<Draw>, MhsError> {
    let mut draws: Vec<Draw> = Vec::new();
    for rate in &binding.guards.rates {
        if !applies(rate.when_set.as_ref(), command) {
            continue;
        }
        let field = rate.when_set.as_deref().unwrap_or("*");
        let (class, resource) = (&binding.capability_id, &binding.resource);
        let draw = Draw {
            meter: format!("{class} {resource} {field} calls/{}", rate.per_ms),
            amount: 1.0,
            window_ms: Some(rate.per_ms),
        };
        if let Some(wait_ms) = (ledger.meters).shortfall(&draw, rate.max_calls.into(), now_ms) {
            let message = format!(
                "the device takes at most {} such commands in {} ms",
                rate.max_calls, rate.per_ms
            );
            return Err(MhsError::new(Code::RateExceeded, message)
                .detail("kind", "rate")
                .detail("bound", rate.max_calls)
                .detail("per_ms", rate.per_ms)
                .detail("retry_after_ms", wait_ms.unwrap_or(rate.per_ms)));
        }
        if draws.iter().all(|other| other.meter != draw.meter) {
            draws.push(draw);
        }
    }
    Ok(draws)
}

pub(super) fn check_preconditions(
    binding: &BindingContract,
    command: &Checked,
    readings: &Readings,
) -> Result<(), MhsError> {
    for condition in &binding.guards.preconditions {
        if applies(condition.when_set.as_ref(), command) {
            let resource = condition.resource.as_ref().unwrap_or(&binding.resource);
            check_precondition(condition, sample(readings, resource)?)?;
        }
    }
    Ok(())
}

fn check_precondition(condition: &Precondition, sample: &Sample) -> Result<(), MhsError> {
    let field = &condition.field;
    let value = good(sample, field).ok_or_else(|| no_good_reading(sample, field))?;
    let unmet = |finding: String, reason| {
        let message = format!(
            "the command needs that {}, but {finding}",
            condition.description
        );
        let error = MhsError::new(Code::PreconditionUnmet, message);
        Err(error.reason(reason).detail("field", field))
    };
    let age_ms = millis(sample.age);
    if age_ms > condition.max_age_ms {
        let allowed = condition.max_age_ms;
        let finding = format!("the reading of {field} is {age_ms} ms old (at most {allowed})");
        return unmet(finding, "reading_stale");
    }
    let number = value.as_f64();
    let holds = (condition.equals.as_ref()).is_none_or(|wanted| agrees(wanted, value, 0.0))
        && (condition.min).is_none_or(|min| number.is_some_and(|number| number >= min))
        && (condition.max).is_none_or(|max| number.is_some_and(|number| number <= max));
    if holds {
        return Ok(());
    }
    unmet(format!("{field} reads {}", quote(value)), "precondition")
}

fn quote(value: &Value) -> String {
    json::abridge(&value.to_string(), 80)
}

fn agrees(wanted: &Value, read: &Value, tolerance: f64) -> bool {
    match (wanted, read) {
        (Value::Number(wanted), Value::Number(read)) => (wanted.as_f64().zip(read.as_f64()))
            .is_some_and(|(wanted, read)| !exceeds((wanted - read).abs(), tolerance)),
        (Value::Array(wanted), Value::Array(read)) => {
            wanted.len() == read.len()
                && (wanted.iter().zip(read)).all(|(wanted, read)| agrees(wanted, read, tolerance))
        }
        _ => wanted == read,
    }
}

/// Whether an instrument that was `sent` a value for this input may show it as `read`.
pub fn may_show(binding: &BindingContract, input: &str, sent: &Value, read: &Value) -> bool {
    let readback = binding.guards.readback.get(input);
    agrees(sent, read, readback.map_or(0.0, |it| it.tolerance))
}

/// What a sample says about the fields that a command sent and that declare a readback.
#[derive(Debug, PartialEq)]
pub enum Shown {
    Sent,
    Other(MhsError),
    /// This field has no `GOOD` reading.
    Nothing(String),
}

pub fn read_back(binding: &BindingContract, sent: &Object, sample: &Sample) -> Shown {
    let mut shown = Shown::Sent;
    for (field, readback) in &binding.guards.readback {
        let Some(wanted) = sent.get(field) else {
            continue;
        };
        let state_field = readback.state_field.as_ref().unwrap_or(field);
        match good(sample, state_field) {
            Some(read) if agrees(wanted, read, readback.tolerance) => {}
            Some(read) => {
                let (asked, got) = (quote(wanted), quote(read));
                let message = format!("{field} was set to {asked}, but {state_field} reads {got}");
                let error = MhsError::new(Code::DeviceFailed, message)
                    .reason("readback_mismatch")
                    .detail("field", field)
                    .detail("expected", wanted)
                    .detail("observed", read)
                    .detail("tolerance", readback.tolerance);
                return Shown::Other(error);
            }
            None => shown = Shown::Nothing(state_field.clone()),
        }
    }
    shown
}
