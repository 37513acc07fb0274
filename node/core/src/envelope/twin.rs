//! A copy of a device's ledger and readings, taken through a plan's steps. It models no physics.

use std::collections::BTreeSet;

use fabric_envelope::contract::{BindingContract, Checked};
use fabric_plan::Condition;
use fabric_proto::bench::{Actor, Clearance, Command};
use fabric_proto::preflight::{Finding, NoteKind, Preflight, PreflightAction, PreflightStep};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Digest, MhsError, ResourceId, Timestamp};
use serde_json::Value;

use super::{
    Interlocks, Ledger, Moment, Occupancy, Readings, Request, Rules, UntoldCuts, guards, meter,
    settings,
};

pub struct Twin<'a> {
    rules: &'a Rules,
    ledger: Ledger,
    readings: Readings,
    interlocks: Interlocks,
    /// On the bench's running-time clock.
    began_ms: u64,
    date: Timestamp,
    /// Resources that a step has set to values which are not known yet.
    blind: BTreeSet<ResourceId>,
    /// An action has run, and may have changed any reading.
    has_acted: bool,
    found: Vec<Finding>,
}

impl<'a> Twin<'a> {
    pub fn new(
        rules: &'a Rules,
        mut ledger: Ledger,
        readings: Readings,
        interlocks: Interlocks,
        began_ms: u64,
        date: Timestamp,
    ) -> Self {
        ledger.end_swings(None, began_ms);
        Self {
            rules,
            ledger,
            readings,
            interlocks,
            began_ms,
            date,
            blind: BTreeSet::new(),
            has_acted: false,
            found: Vec::new(),
        }
    }

    /// Unlike the envelope, it goes on after a refusal. Each finding comes with its step.
    pub fn preflight(mut self, preflight: Preflight) -> Vec<(usize, Finding)> {
        let (rules, mut findings) = (self.rules, Vec::new());
        for planned in &preflight.steps {
            let binding = |class| rules.contract.resolve(class, Some(&planned.resource));
            let outcome = match &planned.action {
                PreflightAction::Command(class, input) => binding(class).and_then(|binding| {
                    let command = blank(&preflight.by, &preflight.device_id, binding);
                    self.command(planned, binding, &command, input.as_ref())
                }),
                PreflightAction::Undo(class, input) => binding(class)
                    .and_then(|binding| binding.check(input.clone()).map(drop))
                    .map_err(|error| error.detail("undo", true)),
                PreflightAction::Until(condition) => self.until(&planned.resource, condition),
            };
            self.judge(outcome);
            findings.extend(self.found.drain(..).map(|found| (planned.step, found)));
        }
        findings
    }

    fn judge<T>(&mut self, outcome: Result<T, MhsError>) -> Option<T> {
        outcome
            .map_err(|error| self.found.push(Finding::Problem(error)))
            .ok()
    }

    fn leave_unchecked(&mut self, why: String) {
        self.found.push(Finding::Note(NoteKind::Unchecked, why));
    }

    fn command(
        &mut self,
        planned: &PreflightStep,
        binding: &BindingContract,
        command: &Command,
        input: Option<&Value>,
    ) -> Result<(), MhsError> {
        let request = Request {
            binding,
            command,
            input_digest: Digest::of_json(&input),
            part: super::Part::Whole,
            lease: None,
            cuts: &UntoldCuts::default(),
            age_ms: 0,
            sent_before_stop: false,
            switches_off: input.is_some_and(|it| binding.safe_inputs.switches_off(it)),
            date: self.date,
        };
        let (rules, ledger) = (self.rules, &self.ledger);
        let mut standing = vec![
            super::check_latch(ledger.latch.as_ref(), request),
            super::check_mode(rules, ledger, binding),
            super::check_calibration(rules, request),
        ];
        if !request.switches_off {
            standing.push(super::check_interlocks(rules, binding, &self.interlocks));
            standing.push(super::check_hold(ledger, binding));
        }
        for outcome in standing {
            self.judge(outcome);
        }
        let Some(input) = input else {
            self.blind.insert(planned.resource.clone());
            return Ok(());
        };
        let checked = binding.check(input.clone())?;
        if !request.switches_off {
            self.admit(request, &checked, self.began_ms + planned.at_ms);
        }
        self.take_effect(binding, &checked);
        Ok(())
    }

    fn admit(&mut self, request: Request, checked: &Checked, now_ms: u64) {
        let (binding, ledger) = (request.binding, &self.ledger);
        let moment = Moment {
            now_ms,
            revision: 0,
            readings: &self.readings,
            interlocks: &self.interlocks,
            occupancy: &Occupancy::Free,
            overdue: false,
        };
        let slew = guards::check_slew(ledger, binding, checked, moment);
        let rates = guards::check_rates(ledger, binding, checked, now_ms);
        let budgets = meter::check_budgets(&self.rules.contract, ledger, request, checked, now_ms);
        let preconditions = guards::check_preconditions(binding, checked, &self.readings);
        let settings = settings::check(&self.rules.contract, binding, checked, &self.readings);

        if self.blind.is_empty() && !self.has_acted {
            self.judge(settings);
        }
        let is_blind = self.blind.contains(&binding.resource);
        let mut slewed = binding.guards.slew.keys();
        let swings = if is_blind && slewed.any(|field| checked.number(field).is_some()) {
            self.leave_unchecked("its slew depends on a value from an earlier output".into());
            None
        } else {
            self.judge(slew)
        };
        match preconditions {
            Err(error) if (is_blind || self.has_acted) && error.has_reason("precondition") => {
                let unmet = &error.message;
                self.leave_unchecked(format!("{unmet} now; an earlier step may change that"));
            }
            other => drop(self.judge(other)),
        }
        let draws = [self.judge(rates), self.judge(budgets)];
        let draws = draws.into_iter().flatten().flatten().collect();
        (self.ledger).spend(request, None, swings.unwrap_or_default(), draws, now_ms);
        self.ledger.end_swings(None, now_ms);
    }

    /// A written field takes its value, and so does the field that shows an action's input.
    fn take_effect(&mut self, binding: &BindingContract, checked: &Checked) {
        let is_write = binding.capability_id == CapabilityId::CONFIGURE;
        self.has_acted |= !is_write && binding.purpose != Purpose::Read;
        for (field, value) in checked.fields() {
            let (readback, slew) = (&binding.guards.readback, &binding.guards.slew);
            let shown = (readback.get(field).map(|it| &it.state_field))
                .or(slew.get(field).map(|it| &it.state_field))
                .or(is_write.then_some(&None));
            if let Some(shown) = shown {
                let shown = shown.as_ref().unwrap_or(field);
                self.set(&binding.resource, shown, value.clone());
            }
        }
    }

    fn set(&mut self, resource: &ResourceId, field: &str, value: Value) {
        if let Some(Ok(sample)) = self.readings.get_mut(resource) {
            sample.quality.remove(field);
            sample.state.insert(field.to_owned(), value);
        }
    }

    /// The reading goes to the nearest value that meets the condition.
    fn until(&mut self, resource: &ResourceId, condition: &Condition) -> Result<(), MhsError> {
        let sample = guards::sample(&self.readings, resource)?;
        let present = guards::good(sample, &condition.field).cloned();
        let present = present.unwrap_or_default();
        if condition.holds(&present) {
            return Ok(());
        }
        let is_above = |max: &f64| present.as_f64().is_some_and(|it| it > *max);
        let bound = (condition.max.filter(is_above)).or(condition.min);
        let assumed = (condition.equals.clone()).or(bound.or(condition.max).map(Value::from));
        self.set(resource, &condition.field, assumed.unwrap_or_default());
        let message = format!("it waits until {condition}, and the twin reads {present}");
        self.found.push(Finding::Note(NoteKind::Assumed, message));
        Ok(())
    }
}

/// A command of the plan, as far as the checks look at it.
fn blank(by: &Actor, device_id: &DeviceId, binding: &BindingContract) -> Command {
    Command {
        by: by.clone(),
        device_id: device_id.clone(),
        command_id: CommandId::from_u128(0),
        capability_id: binding.capability_id.clone(),
        resource: Some(binding.resource.clone()),
        input: Value::Null,
        ramp: None,
        expected_revision: None,
        permit_id: None,
        lease: None,
        trace_id: None,
        traceparent: None,
        extensions: Vec::new(),
        clearance: Clearance::default(),
    }
}
