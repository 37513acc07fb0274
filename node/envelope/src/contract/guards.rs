//! Every guard must name fields that exist and ask something that can be true of them.

use fabric_schemas::manifest::{Binding, Description, Precondition, Readback, Slew, Steps};
use fabric_schemas::{MhsError, ResourceId};

use super::defaults::refuse;
use super::field::Field;
use super::path::Step;
use super::{Purpose, list};

/// A bench remembers each call of a window, so these bound its memory.
const MAX_WINDOW_MS: u64 = 24 * 3_600_000;
const MAX_RATE_CALLS: u32 = 100_000;

pub(super) fn lint(device: &Description, binding: &Binding, input: &Field) -> Result<(), MhsError> {
    let scope = Scope {
        device,
        binding,
        input,
    };
    scope
        .lint()
        .map_err(|why| refuse(binding, "guard_invalid", why))
}

struct Scope<'a> {
    device: &'a Description,
    binding: &'a Binding,
    input: &'a Field,
}

impl Scope<'_> {
    fn lint(&self) -> Result<(), String> {
        let guards = &self.binding.guards;
        let may_refuse =
            !(guards.slew.is_empty() && guards.rates.is_empty() && guards.preconditions.is_empty());
        if may_refuse && Purpose::of(self.device, &self.binding.capability_id).is_stop() {
            return Err(
                "nothing may hold up a stop; remove its slew, rate and precondition guards".into(),
            );
        }
        for (name, slew) in &guards.slew {
            self.slew(name, slew)
                .map_err(|why| format!("the slew limit on {name:?}: {why}"))?;
        }
        for (name, readback) in &guards.readback {
            self.readback(name, readback)
                .map_err(|why| format!("the readback of {name:?}: {why}"))?;
        }
        for (name, steps) in &guards.steps {
            self.steps(name, steps)
                .map_err(|why| format!("the steps of {name:?}: {why}"))?;
        }
        for rate in &guards.rates {
            let refuse = |why| format!("a rate limit: {why}");
            if !(1..=MAX_RATE_CALLS).contains(&rate.max_calls) {
                return Err(refuse(format!(
                    "max_calls must be from 1 to {MAX_RATE_CALLS}"
                )));
            }
            window(rate.per_ms)
                .and(self.when_set(&rate.when_set))
                .map_err(refuse)?;
        }
        for precondition in &guards.preconditions {
            let name = &precondition.field;
            self.precondition(precondition)
                .map_err(|why| format!("the precondition on {name:?}: {why}"))?;
        }
        Ok(())
    }

    fn slew(&self, name: &str, slew: &Slew) -> Result<(), String> {
        if !self.mirrored(name, &slew.state_field)?.kind.is_numeric() {
            return Err("only a number has a rate of change".into());
        }
        if !(slew.max_change.is_finite() && slew.max_change > 0.0) {
            return Err("max_change must be above 0".into());
        }
        window(slew.per_ms)
    }

    fn steps(&self, name: &str, steps: &Steps) -> Result<(), String> {
        if !member(self.input, name, "the input")?.kind.is_numeric() {
            return Err("only a number has steps".into());
        }
        let has_no_size = steps.size.is_some_and(|size| size <= 0.0) || steps.digits == Some(0);
        if has_no_size || steps.scale == Some(0.0) {
            return Err("`size` and `digits` must be above 0, and `scale` not 0".into());
        }
        Ok(())
    }

    fn readback(&self, name: &str, readback: &Readback) -> Result<(), String> {
        self.mirrored(name, &readback.state_field)?;
        if !(readback.tolerance.is_finite() && readback.tolerance >= 0.0) {
            return Err("tolerance must be 0 or more".into());
        }
        if !(readback.settle_ms..=MAX_WINDOW_MS).contains(&readback.timeout_ms) {
            return Err(format!(
                "timeout_ms must be from settle_ms to {MAX_WINDOW_MS}"
            ));
        }
        Ok(())
    }

    fn precondition(&self, precondition: &Precondition) -> Result<(), String> {
        let Precondition {
            resource,
            field,
            equals,
            min,
            max,
            ..
        } = precondition;
        self.when_set(&precondition.when_set)?;
        let kind = self
            .state_field(resource.as_ref().unwrap_or(&self.binding.resource), field)?
            .kind;
        let has_range = min.is_some() || max.is_some();
        if equals.is_none() && !has_range {
            return Err("it tests nothing; give it `equals`, `min` or `max`".into());
        }
        if equals.as_ref().is_some_and(|value| !kind.admits(value))
            || has_range && !kind.is_numeric()
        {
            return Err(format!(
                "the field has the type {kind}, so this test can never hold"
            ));
        }
        let (min, max) = (min.unwrap_or(f64::MIN), max.unwrap_or(f64::MAX));
        if !(min.is_finite() && max.is_finite() && min <= max) {
            return Err("`min` and `max` must be finite, and `min` no more than `max`".into());
        }
        Ok(())
    }

    /// An input field, if the state has a field that shows the same quantity.
    fn mirrored(&self, name: &str, state_field: &Option<String>) -> Result<&Field, String> {
        let sent = member(self.input, name, "the input")?;
        let shown = self.state_field(
            &self.binding.resource,
            state_field.as_deref().unwrap_or(name),
        )?;
        let alike = sent.kind == shown.kind || sent.kind.is_numeric() && shown.kind.is_numeric();
        if !alike || sent.unit != shown.unit {
            let describe = |field: &Field| match &field.unit {
                Some(unit) => format!("{} in {unit}", field.kind),
                None => field.kind.to_string(),
            };
            let (sent, shown) = (describe(sent), describe(&shown));
            return Err(format!(
                "the input is {sent} but the state is {shown}; they must agree"
            ));
        }
        Ok(sent)
    }

    fn state_field(&self, resource: &ResourceId, name: &str) -> Result<Field, String> {
        let Some(found) = self.device.resource(resource) else {
            let resources = list(self.device.resources.iter().map(|one| &one.resource_id));
            return Err(format!(
                "the device has no resource {resource}; it has {resources}"
            ));
        };
        member(
            &Field::of(&found.state_schema),
            name,
            &format!("the state of {resource}"),
        )
        .cloned()
    }

    fn when_set(&self, name: &Option<String>) -> Result<(), String> {
        name.iter()
            .try_for_each(|name| member(self.input, name, "the input").map(drop))
    }
}

fn member<'a>(object: &'a Field, name: &str, called: &str) -> Result<&'a Field, String> {
    object.child(Step::Member(name)).ok_or_else(|| {
        let fields = list(object.members().map(|(name, _)| name));
        format!("{called} has no field {name:?}; it has {fields}")
    })
}

fn window(per_ms: u64) -> Result<(), String> {
    if !(1..=MAX_WINDOW_MS).contains(&per_ms) {
        return Err(format!("per_ms must be from 1 to {MAX_WINDOW_MS}"));
    }
    Ok(())
}
