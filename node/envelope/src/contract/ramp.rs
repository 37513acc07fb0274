//! The way from a resource's present values to those of a write, in small steps.
//!
//! This only proposes the steps. The bench holds each to the whole envelope, as it would a write.

use std::time::Duration;

use fabric_schemas::manifest::Ramp;
use fabric_schemas::{CapabilityId, Code, MhsError, Object};
use serde_json::{Value, json};

use super::allowance::number;
use super::{BindingContract, Checked};

pub const MAX_RAMP_MS: u64 = 7 * 24 * 3_600_000;
/// Each step costs a sync and a readback, so steps come no faster unless the slew's window is shorter.
const MIN_INTERVAL_MS: f64 = 100.0;
/// A step takes at most half of what the slew allows, which leaves room for a noisy reading.
const MIN_STEPS_PER_WINDOW: f64 = 2.0;
const MAX_STEPS_PER_WINDOW: f64 = 10.0;
/// For a ramp that is paced by its `over_ms`.
const MAX_TIMED_STEPS: u32 = 1000;

/// A ramp's fields, and how far each has got. They all arrive at about the same time.
#[derive(Clone, Debug)]
pub struct Course {
    legs: Vec<Leg>,
    duration: Duration,
}

#[derive(Clone, Debug)]
struct Leg {
    field: String,
    from: f64,
    to: f64,
    /// The usual change of one step, with its sign.
    stride: f64,
    /// The last value that the instrument took.
    reached: f64,
}

impl BindingContract {
    /// Whether `target` can be ramped to, whatever the present values are.
    pub fn check_ramp(&self, target: &Checked, ramp: Ramp) -> Result<(), MhsError> {
        if self.capability_id != CapabilityId::CONFIGURE || target.fields().is_empty() {
            return Err(unrampable("only a write of numbers can be a ramp".into()));
        }
        for (field, value) in target.fields() {
            if !value.is_number() {
                // Sent first, a switch would put the old setpoint to work; sent last, none of the ramp.
                let error = unrampable(format!("{field} is not a number, so it cannot be ramped"));
                return Err(error.remedy(format!("Write {field} before the ramp, or after it.")));
            }
            if ramp.over_ms.is_none() && !self.guards.slew.contains_key(field) {
                let error = unrampable(format!("{field} has no slew limit to pace a ramp"));
                return Err(error.remedy("Say how long it should take: `--over`, or `over_ms`."));
            }
        }
        check_duration(ramp.over_ms.unwrap_or(0) as f64)
    }

    /// `present` gives the value of a state field.
    pub fn plan_ramp(
        &self,
        target: &Checked,
        ramp: Ramp,
        present: impl Fn(&str) -> Result<f64, MhsError>,
    ) -> Result<Course, MhsError> {
        self.check_ramp(target, ramp)?;
        let rates = (self.guards.rates.iter())
            .filter(|it| (it.when_set.as_ref()).is_none_or(|it| target.fields().contains_key(it)));
        let interval_ms = rates
            .map(|it| it.per_ms as f64 / f64::from(it.max_calls.max(1)))
            .fold(MIN_INTERVAL_MS, f64::max);

        let mut duration_ms = ramp.over_ms.unwrap_or(0) as f64;
        let mut steps = (duration_ms / interval_ms).clamp(1.0, MAX_TIMED_STEPS.into());
        let mut legs = Vec::new();
        for (field, value) in target.fields() {
            let from = present(self.shown_as(field))?;
            let to = value.as_f64().unwrap_or(from);
            if let Some(slew) = self.guards.slew.get(field) {
                let windows = (to - from).abs() / slew.max_change;
                let per_window = (slew.per_ms as f64 / interval_ms).floor();
                let per_window = per_window.clamp(MIN_STEPS_PER_WINDOW, MAX_STEPS_PER_WINDOW);
                duration_ms = duration_ms.max(windows * slew.per_ms as f64);
                steps = steps.max(windows * per_window);
            }
            legs.push((field.clone(), from, to));
        }
        check_duration(duration_ms)?;
        let leg = |(field, from, to): (String, f64, f64)| Leg {
            field,
            from,
            to,
            stride: (to - from) / steps.ceil(),
            reached: from,
        };
        Ok(Course {
            legs: legs.into_iter().map(leg).collect(),
            duration: Duration::from_millis(duration_ms.ceil() as u64),
        })
    }

    /// The state field that shows an input field's present value.
    pub fn shown_as<'a>(&'a self, field: &'a str) -> &'a str {
        let slewed = self.guards.slew.get(field).map(|it| &it.state_field);
        let read_back = || self.guards.readback.get(field).map(|it| &it.state_field);
        let named = slewed.or_else(read_back).and_then(Option::as_deref);
        named.unwrap_or(field)
    }
}

impl Course {
    /// If the instrument keeps up.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    pub fn next_step(&self, binding: &BindingContract) -> Result<Checked, MhsError> {
        binding.check(self.values(|leg| leg.next(binding)))
    }

    /// How long after the step before it `step` is due.
    pub fn pause_before(&self, step: &Checked) -> Duration {
        let share = |leg: &Leg| Some(leg.share(step.number(&leg.field)? - leg.reached));
        let largest = self.legs.iter().filter_map(share).fold(0.0, f64::max);
        self.duration.mul_f64(largest)
    }

    /// The instrument has taken `step`.
    pub fn advance(&mut self, step: &Checked) {
        for leg in &mut self.legs {
            leg.reached = step.number(&leg.field).unwrap_or(leg.reached);
        }
    }

    pub fn has_arrived(&self) -> bool {
        self.legs.iter().all(|leg| leg.reached == leg.to)
    }

    pub fn reached(&self) -> Value {
        self.values(|leg| leg.reached)
    }

    pub fn percent(&self) -> f64 {
        let left = self.legs.iter().map(|leg| leg.share(leg.to - leg.reached));
        ((1.0 - left.fold(0.0, f64::max)) * 1000.0).round() / 10.0
    }

    /// Such as `voltage 1.4 of 5`.
    pub fn describe(&self) -> String {
        let leg = |leg: &Leg| format!("{} {} of {}", leg.field, leg.reached, leg.to);
        Vec::from_iter(self.legs.iter().map(leg)).join(", ")
    }

    fn values(&self, value: impl Fn(&Leg) -> f64) -> Value {
        let entry = |leg: &Leg| (leg.field.clone(), number(value(leg)));
        self.legs.iter().map(entry).collect::<Object>().into()
    }
}

impl Leg {
    /// From 0 to 1: how much of the whole way a change is.
    fn share(&self, change: f64) -> f64 {
        let share = (change / (self.to - self.from)).abs();
        if share.is_finite() {
            share.min(1.0)
        } else {
            0.0
        }
    }

    /// The nearest value on the way that the field takes, about one stride on. It is further if the
    /// instrument's steps are coarse, or if the field starts outside its limits.
    fn next(&self, binding: &BindingContract) -> f64 {
        let left = (self.to - self.reached) / self.stride;
        let strides = (1..=MAX_TIMED_STEPS).map(f64::from);
        // What rounding leaves over is not worth a step of its own.
        let mut strides = strides.take_while(|strides| strides + 0.25 < left);
        let found = strides.find_map(|strides| {
            let wanted = self.reached + strides * self.stride;
            let mut taken = self.spellings(wanted, binding).filter_map(|value| {
                let checked = binding.check(json!({ &self.field: number(value) }));
                checked.ok()?.number(&self.field)
            });
            taken.find(|value| (value - self.reached) * (self.to - value) > 0.0)
        });
        found.unwrap_or(self.to)
    }

    /// Numbers near `wanted` that the field may take: a short decimal, the nearest of the
    /// instrument's steps, and an integer.
    fn spellings(&self, wanted: f64, binding: &BindingContract) -> impl Iterator<Item = f64> {
        let decimals = (2.0 - self.stride.abs().log10().floor()).max(0.0) as usize;
        let decimal = format!("{wanted:.decimals$}").parse().ok();
        let distance = |value: &f64| (value - wanted).abs();
        let steps = binding.guards.steps.get(&self.field);
        let on_step = steps.and_then(|steps| match steps.fit(wanted) {
            Ok(value) => Some(value),
            Err(around) => (around.into_iter()).min_by(|a, b| distance(a).total_cmp(&distance(b))),
        });
        [decimal, on_step, Some(wanted.round())]
            .into_iter()
            .flatten()
    }
}

fn check_duration(duration_ms: f64) -> Result<(), MhsError> {
    match duration_ms <= MAX_RAMP_MS as f64 {
        true => Ok(()),
        false => Err(unrampable("a ramp may take at most 7 days".into())),
    }
}

fn unrampable(message: String) -> MhsError {
    MhsError::new(Code::InputInvalid, message).reason("not_rampable")
}
