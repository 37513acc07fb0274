//! A copy of a device's ledger and readings, taken through a plan's steps. It models no physics.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use fabric_envelope::contract::{BindingContract, Checked};
use fabric_plan::{Action, Condition, Guard, Plan, Position, Scope, Unfilled, Visit, Work};
use fabric_proto::bench::{Actor, Clearance, Command};
use fabric_proto::preflight::{Finding, Findings, NoteKind, Preflight, StepFinding, is_too_soon};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{
    CapabilityId, Code, CommandId, DeviceId, Digest, MhsError, Object, ResourceId, Timestamp,
};
use serde_json::Value;

use super::{
    Interlocks, Ledger, Moment, Occupancy, Readings, Request, Rules, UntoldCuts, guards, meter,
    settings,
};

/// It shares nothing with its device, so a long plan is gone through outside the bench's lock.
pub struct Twin {
    preflight: Arc<Preflight>,
    rules: Arc<Rules>,
    ledger: Ledger,
    readings: Readings,
    interlocks: Interlocks,
    /// On the bench's running-time clock.
    began_ms: u64,
    now_ms: u64,
    date: Timestamp,
    /// Resources that a step has set to values which are not known yet.
    blind: BTreeSet<ResourceId>,
    /// An action has run, and may have changed any reading.
    has_acted: bool,
    /// A command has been counted that the run may leave out.
    is_unsure: bool,
    found: Vec<Finding>,
}

impl std::fmt::Debug for Twin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the twin of {}", self.preflight.device_id)
    }
}

impl Twin {
    pub fn new(
        preflight: Preflight,
        rules: Arc<Rules>,
        mut ledger: Ledger,
        readings: Readings,
        interlocks: Interlocks,
        began_ms: u64,
        date: Timestamp,
    ) -> Self {
        ledger.end_swings(None, began_ms);
        Self {
            preflight: Arc::new(preflight),
            rules,
            ledger,
            readings,
            interlocks,
            began_ms,
            now_ms: began_ms,
            date,
            blind: BTreeSet::new(),
            has_acted: false,
            is_unsure: false,
            found: Vec::new(),
        }
    }

    /// Unlike the envelope, it goes on after a refusal. It stops, and says so, once it `is_late`.
    pub fn preflight(mut self, is_late: impl Fn() -> bool) -> Vec<StepFinding> {
        let preflight = self.preflight.clone();
        let (plan, mut findings, mut is_first) = (&preflight.plan, Findings::default(), true);
        let own = |guard: &&Guard| guard.device_id == preflight.device_id;
        let guards: Vec<_> = plan.guards.iter().filter(own).collect();
        plan.walk(&preflight.pace, &mut |visit| {
            let at = visit.at;
            if is_late() {
                let message =
                    "the plan is too long to check in time: its steps from here on were not";
                findings.add(
                    plan,
                    at,
                    Finding::Note(NoteKind::Unchecked, message.to_owned()),
                );
                return ControlFlow::Break(());
            }
            let in_force = || guards.iter().filter(|it| it.steps.contains(&at.step));
            for guard in in_force() {
                self.meet_guard(plan, guard, at, is_first, false);
            }
            is_first = false;
            let is_own = plan.steps[at.step].device() == Some(&preflight.device_id);
            if is_own && !preflight.left_out.contains(&at.step) {
                self.take_step(plan, &visit);
                for guard in in_force() {
                    self.meet_guard(plan, guard, at, false, true);
                }
            }
            self.found
                .drain(..)
                .for_each(|found| findings.add(plan, at, found));
            ControlFlow::Continue(())
        });
        findings.all
    }

    fn take_step(&mut self, plan: &Plan, visit: &Visit) {
        // Branches are walked one after another, and the twin's time must not go back.
        self.now_ms = self.now_ms.max(self.began_ms.saturating_add(visit.at_ms));
        let scope = Scope::new(plan, visit.at, None);
        match &plan.steps[visit.at.step].work {
            Work::Command { action, undo, .. } => {
                self.is_unsure |= !visit.is_certain;
                let outcome = self.act(action, &scope);
                self.judge(outcome);
                if let Some(undo) = undo {
                    let outcome = self.check_undo(undo, &scope);
                    self.judge(outcome.map_err(|error| error.detail("undo", true)));
                }
            }
            Work::Until {
                resource: Some(resource),
                condition,
                ..
            } => {
                let known = self.known("its condition", scope.condition(condition));
                let outcome =
                    known.and_then(|it| it.map_or(Ok(()), |it| self.until(resource, &it)));
                self.judge(outcome);
            }
            _ => {}
        }
    }

    /// None, with a note, if only the run can compute it.
    fn known<T>(
        &mut self,
        what: &str,
        computed: Result<T, Unfilled>,
    ) -> Result<Option<T>, MhsError> {
        match computed {
            Err(Unfilled::Unknown(text)) => {
                self.leave_unchecked(format!("{what} is not checked: {text} has no value yet"));
                Ok(None)
            }
            computed => Ok(Some(computed?)),
        }
    }

    fn act(&mut self, action: &Action, scope: &Scope) -> Result<(), MhsError> {
        let (rules, preflight) = (self.rules.clone(), self.preflight.clone());
        let binding = (rules.contract).resolve(&action.capability_id, action.resource.as_ref())?;
        let input = self.known("its input", scope.input(action))?;
        if input.is_none() {
            self.judge(check_known_part(binding, action, scope));
        }
        let command = Command {
            ramp: action.ramp,
            ..blank(&preflight.by, &preflight.device_id, binding)
        };
        self.command(binding, &command, input.as_ref())
    }

    /// Nobody knows in what state it would find the device, so only its input is checked.
    fn check_undo(&mut self, undo: &Action, scope: &Scope) -> Result<(), MhsError> {
        let rules = self.rules.clone();
        let binding = (rules.contract).resolve(&undo.capability_id, undo.resource.as_ref())?;
        match self.known("its undo's input", scope.input(undo))? {
            Some(input) => binding.check(input).map(drop),
            None => check_known_part(binding, undo, scope),
        }
    }

    /// A guard is sure to break if it does not hold as the plan starts, or if a step of the plan
    /// has just set its field. Otherwise an earlier step may bring its reading about.
    fn meet_guard(
        &mut self,
        plan: &Plan,
        guard: &Guard,
        at: &Position,
        is_first: bool,
        has_stepped: bool,
    ) {
        let start = plan.start_of(guard, at);
        let condition = Scope::new(plan, &start, None).condition(&guard.condition);
        let condition = self.known("a guard", condition);
        let (Some(Some(condition)), Some(resource)) = (self.judge(condition), &guard.resource)
        else {
            return;
        };
        let Some(Some(present)) = self.judge(self.unmet(resource, &condition)) else {
            return;
        };
        self.assume(resource, &condition, &present);
        let message = format!("a guard wants that {condition}, and the twin reads {present}");
        self.found.push(
            match (is_first || has_stepped) && condition.for_ms.is_none() {
                true => Finding::Problem(
                    MhsError::new(Code::PreconditionUnmet, message).reason("guard_broken"),
                ),
                false => Finding::Note(NoteKind::Assumed, message),
            },
        );
    }

    fn judge<T>(&mut self, outcome: Result<T, MhsError>) -> Option<T> {
        outcome
            .map_err(|error| self.found.push(Finding::Problem(error)))
            .ok()
    }

    /// For a check that counts earlier commands, some of which the run may leave out.
    fn judge_use<T>(&mut self, outcome: Result<T, MhsError>) -> Option<T> {
        match outcome {
            Err(error)
                if self.is_unsure
                    && (is_too_soon(&error) || error.code == Code::CumulativeLimit) =>
            {
                self.leave_unchecked(format!(
                    "if no condition cuts the run short, {}",
                    error.message
                ));
                None
            }
            outcome => self.judge(outcome),
        }
    }

    fn leave_unchecked(&mut self, why: String) {
        self.found.push(Finding::Note(NoteKind::Unchecked, why));
    }

    fn command(
        &mut self,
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
        let (rules, ledger) = (&*self.rules, &self.ledger);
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
            self.blind.insert(binding.resource.clone());
            return Ok(());
        };
        let checked = binding.check(input.clone())?;
        if let Some(ramp) = command.ramp {
            binding.check_ramp(&checked, ramp)?;
        }
        if !request.switches_off {
            self.admit(request, &checked, self.now_ms);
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
        let swings = if request.command.ramp.is_some() {
            None
        } else if is_blind && slewed.any(|field| checked.number(field).is_some()) {
            self.leave_unchecked("its slew depends on a value from an earlier output".into());
            None
        } else {
            self.judge_use(slew)
        };
        match preconditions {
            Err(error) if (is_blind || self.has_acted) && error.has_reason("precondition") => {
                let unmet = &error.message;
                self.leave_unchecked(format!("{unmet} now; an earlier step may change that"));
            }
            other => drop(self.judge(other)),
        }
        let draws = [self.judge_use(rates), self.judge_use(budgets)];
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

    /// The present reading, if it does not meet the condition.
    fn unmet(
        &self,
        resource: &ResourceId,
        condition: &Condition,
    ) -> Result<Option<Value>, MhsError> {
        let sample = guards::sample(&self.readings, resource)?;
        let present = guards::good(sample, &condition.field).cloned();
        Ok(Some(present.unwrap_or_default()).filter(|it| !condition.holds(it)))
    }

    /// The reading goes to the nearest value that meets the condition.
    fn assume(&mut self, resource: &ResourceId, condition: &Condition, present: &Value) {
        let is_above = |max: &f64| present.as_f64().is_some_and(|it| it > *max);
        let bound = (condition.max.filter(is_above)).or(condition.min);
        let assumed = (condition.equals.clone()).or(bound.or(condition.max).map(Value::from));
        self.set(resource, &condition.field, assumed.unwrap_or_default());
    }

    fn until(&mut self, resource: &ResourceId, condition: &Condition) -> Result<(), MhsError> {
        if let Some(present) = self.unmet(resource, condition)? {
            self.assume(resource, condition, &present);
            let message = format!("it waits until {condition}, and the twin reads {present}");
            self.found.push(Finding::Note(NoteKind::Assumed, message));
        }
        Ok(())
    }
}

/// Holds to the limits what is known of an input: its other members, and both ends of `within`.
fn check_known_part(
    binding: &BindingContract,
    action: &Action,
    scope: &Scope,
) -> Result<(), MhsError> {
    for is_upper in [false, true] {
        let members = action.input.as_object().into_iter().flatten();
        let known = members.filter_map(|(name, template)| {
            let end = action
                .within
                .get(name)
                .map(|it| if is_upper { it.max } else { it.min });
            let value = scope.fill(template).ok().or(end.map(Value::from))?;
            Some((name.clone(), value))
        });
        if let Err(error) = binding.check(Object::from_iter(known).into())
            && error.code == Code::EnvelopeViolation
        {
            return Err(error);
        }
        if action.within.is_empty() {
            break;
        }
    }
    Ok(())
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
