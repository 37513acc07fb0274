//! What an operator is shown of a plan's gated steps, to approve them all at once.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fabric_access::Caller;
use fabric_access::permit::{MAX_APPROVED_INPUT_BYTES, PermitRequest, PermitSubject};
use fabric_control_core::state::{PlanSpec, State, approvers_needed, find_binding};
use fabric_plan::{Action, Bounds, CLASS, OnFailure, Plan, Scope, Unfilled, Values, Work};
use fabric_schemas::catalogue::UNIT;
use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::receipt::input_digest;
use fabric_schemas::{CapabilityId, DeviceId, Object, ResourceId, json};
use serde::Serialize;
use serde_json::{Value, json};

/// Of all gated steps together. Past it a step is not gone through point by point, and its `within`
/// must say its range.
const MAX_POINTS: u64 = 250_000;
/// A point counts once more for each time that computing it reads this much.
const BYTES_PER_POINT: usize = 256;
/// Of the values other than numbers that one member of an input takes.
const MAX_LISTED_BYTES: usize = 2048;

/// All values that one member of a step's input can have.
#[derive(Default, Serialize)]
struct Spread {
    #[serde(flatten)]
    numbers: Option<Bounds>,
    /// As JSON, so that a value cannot pass for the words around it.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    others: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unit: Option<String>,
}

impl Spread {
    /// None once there are too many to show.
    fn add(&mut self, value: &Value) -> Option<()> {
        let Some(number) = value.as_f64() else {
            self.others.insert(json::canonical(value));
            let bytes: usize = self.others.iter().map(String::len).sum();
            return (bytes <= MAX_LISTED_BYTES).then_some(());
        };
        let bounds = self.numbers.get_or_insert(Bounds {
            min: number,
            max: number,
        });
        (bounds.min, bounds.max) = (bounds.min.min(number), bounds.max.max(number));
        Some(())
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = self.numbers.map(|Bounds { min, max }| match min == max {
            true => json::canonical(&min),
            false => format!("{} to {}", json::canonical(&min), json::canonical(&max)),
        });
        let all: Vec<_> = numbers.into_iter().chain(self.others.clone()).collect();
        let unit = self.unit.as_ref().map(|unit| format!(" {unit}"));
        write!(f, "{}{}", all.join(" or "), unit.unwrap_or_default())
    }
}

#[derive(Serialize)]
struct GatedStep {
    step: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    undo: bool,
    device_id: DeviceId,
    capability_id: CapabilityId,
    resource: ResourceId,
    /// At most.
    runs: u64,
    /// None if they cannot be shown. The step then asks for an approval each time.
    values: Option<BTreeMap<String, Spread>>,
}

impl fmt::Display for GatedStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.undo { "The undo of" } else { "Step" };
        let (step, resource, device) = (&self.step, &self.resource, self.device_id.path());
        let runs = match self.runs {
            1 => "once".to_owned(),
            runs => format!("up to {runs} times"),
        };
        write!(
            f,
            "{what} `{step}` uses `{resource}` of {device} ({}) {runs}",
            self.capability_id
        )?;
        let Some(values) = &self.values else {
            return write!(
                f,
                ", and will ask each time, since its values are not known yet."
            );
        };
        let shown = values.iter().map(|(name, spread)| {
            match name.chars().all(|c| c.is_alphanumeric() || c == '_') {
                true => format!("{name} = {spread}"),
                false => format!("{} = {spread}", json::canonical(name)),
            }
        });
        match shown.collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => write!(f, ", with no input."),
            shown => write!(f, ", with {shown}."),
        }
    }
}

/// What it costs to go through a step. Long expressions must not keep a member busy for minutes.
fn points_of(plan: &Plan, place: usize, action: &Action) -> u64 {
    let step = &plan.steps[place];
    let ranges = step
        .loops
        .iter()
        .filter_map(|it| match &plan.steps[*it].work {
            Work::Loop { variable, .. } => Some(&variable.as_ref()?.values),
            _ => None,
        });
    let ranges: Vec<_> = ranges
        .filter(|it| matches!(it, Values::Range(..)))
        .collect();
    let text = json::canonical(&(&action.input, ranges));
    let of_inputs = match text.contains("inputs.") {
        true => json::canonical(&plan.inputs).len(),
        false => 0,
    };
    let weight = (text.len() + of_inputs).div_ceil(BYTES_PER_POINT);
    plan.runs_of(step).saturating_mul(weight as u64)
}

/// One command of a plan.
struct Candidate<'a> {
    plan: &'a Plan,
    place: usize,
    action: &'a Action,
    device: &'a Manifest,
    binding: &'a Binding,
}

impl Candidate<'_> {
    /// None if they cannot be shown. `needs_approval` becomes false if every input switches off.
    fn values(
        &self,
        caller: &Caller,
        points_left: &mut u64,
        needs_approval: &mut bool,
    ) -> Option<BTreeMap<String, Spread>> {
        let (plan, action) = (self.plan, self.action);
        let points = points_of(plan, self.place, action);
        let is_walked = points <= *points_left;
        let varies = is_walked && !plan.is_fixed(&action.input);
        *points_left -= if varies { points } else { 0 };
        let (mut values, mut is_any_gated) = (BTreeMap::<String, Spread>::new(), false);
        for at in plan
            .positions(self.place)
            .take(if varies { usize::MAX } else { 1 })
        {
            let (scope, mut known) = (Scope::new(plan, &at, None), Object::new());
            for (name, template) in action.input.as_object()? {
                let spread = values.entry(name.clone()).or_default();
                let value = match is_walked || plan.is_fixed(template) {
                    true => scope.fill(template),
                    false => Err(Unfilled::Unknown(String::new())),
                };
                match value {
                    Ok(value) => {
                        spread.add(&value)?;
                        known.insert(name.clone(), value);
                    }
                    Err(_) => {
                        let Bounds { min, max } = *action.within.get(name)?;
                        spread.add(&min.into())?;
                        spread.add(&max.into())?;
                        is_any_gated = true;
                    }
                }
            }
            is_any_gated = is_any_gated
                || approvers_needed(caller, self.device, self.binding, Some(&known.into())) > 0;
        }
        *needs_approval = is_any_gated;
        let schema = self.binding.input_schema.as_ref().unwrap_or(&Value::Null);
        for (name, spread) in &mut values {
            let unit = schema["properties"][name][UNIT].as_str();
            spread.unit = unit.filter(|unit| *unit != "1").map(str::to_owned);
        }
        Some(values)
    }
}

/// Gives the plan its request for approval, if it has a gated step whose values can be shown.
pub fn add_approval(spec: &mut PlanSpec, caller: &Caller, state: &State) {
    let plan = &spec.plan;
    let (mut gated, mut covered, mut bytes) = (Vec::new(), Vec::new(), 0);
    let (mut approvers, mut hazards, mut risk_class) = (0, BTreeSet::new(), Default::default());
    let mut points_left = MAX_POINTS;
    let commands = (0..plan.steps.len()).flat_map(|place| [(place, false), (place, true)]);
    for (place, undo) in commands.filter(|(_, undo)| !undo || plan.on_failure != OnFailure::Halt) {
        let Some(candidate) = candidate(plan, place, undo, state) else {
            continue;
        };
        let Candidate {
            device, binding, ..
        } = candidate;
        let needed = approvers_needed(caller, device, binding, None);
        let mut needs_approval = needed > 0;
        let values =
            needs_approval.then(|| candidate.values(caller, &mut points_left, &mut needs_approval));
        if !needs_approval {
            continue;
        }
        let mut step = GatedStep {
            step: plan.steps[place].name.clone(),
            undo,
            device_id: device.device_id.clone(),
            capability_id: binding.capability_id.clone(),
            resource: binding.resource.clone(),
            runs: plan.runs_of(&plan.steps[place]),
            values: values.flatten(),
        };
        // An operator must be able to read all that is being approved.
        bytes += json::canonical(&step.values).len();
        step.values.take_if(|_| bytes > MAX_APPROVED_INPUT_BYTES);
        if step.values.is_some() {
            covered.push((place, undo));
            approvers = needed.max(approvers);
            hazards.extend(binding.semantics.hazards.iter().cloned());
            risk_class = binding
                .semantics
                .risk_class
                .unwrap_or_default()
                .max(risk_class);
        }
        gated.push(step);
    }
    let Some(facility) = state.facility.as_ref().filter(|_| !covered.is_empty()) else {
        return;
    };
    let (class, principal) = (CapabilityId::literal(CLASS), caller.principal.id.clone());
    let run = json!({"composition_digest": spec.digest, "inputs": plan.inputs});
    let steps: Vec<_> = gated.iter().map(GatedStep::to_string).collect();
    let (name, revision) = (&plan.name, json::canonical(&plan.revision));
    spec.approval = Some(PermitRequest {
        summary: format!(
            "{principal} asks to run the plan {name}, revision {revision}. {}",
            steps.join(" ")
        ),
        subject: PermitSubject {
            principal,
            session_id: Some(spec.session.id.clone()),
            device_id: facility.genesis.endpoint_id.control_device(),
            input_digest: input_digest(&class, None, &run),
            capability_id: class,
            resource: None,
            stop_epoch: 0,
        },
        input: json!({"plan_id": spec.id, "name": name, "composition_digest": spec.digest, "steps": gated}),
        hazards: hazards.into_iter().collect(),
        mode: spec.session.mode,
        risk_class,
        approvers,
        grant: None,
        requester: caller.requester(),
    });
    for (place, is_undo) in covered {
        if let Work::Command { action, undo, .. } = &mut spec.plan.steps[place].work
            && let Some(action) = if is_undo { undo.as_mut() } else { Some(action) }
        {
            action.is_in_approval = true;
        }
    }
}

fn candidate<'a>(
    plan: &'a Plan,
    place: usize,
    is_undo: bool,
    state: &'a State,
) -> Option<Candidate<'a>> {
    let step = &plan.steps[place];
    let (action, device) = (step.action(is_undo)?, state.directory.get(step.device()?)?);
    Some(Candidate {
        plan,
        place,
        action,
        device,
        binding: find_binding(device, &action.capability_id, action.resource.as_ref())?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_point_with_long_expressions_counts_as_many() {
        let points = |members: usize| {
            let sum = format!("${{x{}}}", " + x".repeat(8));
            let write = Object::from_iter((0..members).map(|it| (format!("f{it}"), json!(sum))));
            let sweep = json!({"name": "x", "from": 0, "to": 1, "points": 100_000});
            let step = json!({"name": "s", "device": "b1/psu", "write": write, "for": sweep});
            let document = json!({"version": 1, "name": "p", "revision": "1", "step": [step]});
            let endpoint = fabric_schemas::EndpointId::of(&"lab".parse().unwrap());
            let plan = Plan::compile(&document, &Object::new(), &endpoint).unwrap();
            points_of(&plan, 1, plan.steps[1].action(false).unwrap())
        };
        assert_eq!(points(3), 100_000);
        assert!(points(30) > MAX_POINTS);
    }
}
