//! Checks a plan against the facility's devices and its caller's rights, and fills in the resource
//! of each step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fabric_access::Caller;
use fabric_access::rights::{SessionRequest, admit_command, admit_read};
use fabric_access::session::Session;
use fabric_control_core::state::{PlanSpec, State};
use fabric_facade::methods::PlanProblem;
use fabric_facade::{invalid_param, unknown_device};
use fabric_plan::{Action, Guard, Plan, PlanId, Step, Work};
use fabric_schemas::ids::IdSource;
use fabric_schemas::manifest::{Manifest, Mode, Verb};
use fabric_schemas::{
    CapabilityId, Code, DeviceId, Digest, Labels, MhsError, Object, ResourceId, Timestamp, json,
};
use fabric_source::suggest;
use serde_json::Value;

use super::placeholders::check_uses;

/// Without a leader to renew its session, a plan's work goes to its safe state after this long.
const SESSION_TTL_S: u64 = 120;

/// A plan in which each step without a problem names its resource.
pub struct ResolvedPlan {
    pub plan: Plan,
    /// By the step's place.
    pub problems: BTreeMap<usize, MhsError>,
    pub acted_on: BTreeSet<DeviceId>,
    /// The names of the steps that do more than read.
    acting: BTreeSet<String>,
    bindings: BTreeMap<DeviceId, BTreeSet<(CapabilityId, ResourceId)>>,
    /// The caller's, and beside its devices those that the plan names as simulated.
    session: Session,
}

/// The first problem, with all of them in its details.
pub fn refusal(problems: Vec<PlanProblem>) -> MhsError {
    let Some(PlanProblem { step, error }) = problems.first() else {
        return invalid_param("plan", "it cannot be run");
    };
    let mut error = error.clone();
    if let Some(step) = step {
        error.message = format!("step `{step}`: {}", error.message);
    }
    error.detail("problems", problems)
}

impl ResolvedPlan {
    /// Fails if the document has mistakes by itself.
    pub fn of(
        document: &Value,
        inputs: &Object,
        caller: &Caller,
        session: &Session,
        state: &State,
        now: Timestamp,
    ) -> Result<Self, Vec<PlanProblem>> {
        let whole = |error| vec![PlanProblem { step: None, error }];
        let endpoint = &state.facility().map_err(whole)?.genesis.endpoint_id;
        let plan = Plan::compile(document, inputs, endpoint).map_err(|mistakes| {
            let problems = mistakes.into_iter().map(|mistake| PlanProblem {
                step: mistake.step.map(|name| name.to_string()),
                error: MhsError::new(Code::InvalidParams, mistake.message)
                    .reason("plan_invalid")
                    .remedy("Correct the plan. `mhs.schema.get` has its schema, as `plan`."),
            });
            problems.collect::<Vec<_>>()
        })?;
        if session.mode == Mode::Replay {
            let message = "a replay serves a plan's recorded receipts, and runs no plan";
            return Err(whole(MhsError::new(Code::ReadOnly, message)));
        }
        check_token_lasts(&plan, caller, now).map_err(whole)?;
        let session = with_simulated(session, &plan, caller, state).map_err(whole)?;
        let mut resolved = Self {
            plan,
            problems: BTreeMap::new(),
            acted_on: BTreeSet::new(),
            acting: BTreeSet::new(),
            bindings: BTreeMap::new(),
            session,
        };
        let mut steps = std::mem::take(&mut resolved.plan.steps);
        for (place, step) in steps.iter_mut().enumerate() {
            if let Err(error) = resolved.resolve_step(step, caller, state) {
                resolved.problems.insert(place, error);
            }
        }
        resolved.plan.steps = steps;
        let mut guards = std::mem::take(&mut resolved.plan.guards);
        for guard in &mut guards {
            if let Err(mut error) = resolved.resolve_guard(guard, caller, state) {
                error.message = format!("a guard: {}", error.message);
                resolved.problems.entry(guard.steps.start).or_insert(error);
            }
        }
        resolved.plan.guards = guards;
        for place in 0..resolved.plan.steps.len() {
            let checked = check_uses(&resolved.plan, place, &state.directory)
                .and_then(|()| resolved.check_branches(place));
            if let Err(error) = checked {
                resolved.problems.entry(place).or_insert(error);
            }
        }
        Ok(resolved)
    }

    pub fn without_problems(self) -> Result<Self, Vec<PlanProblem>> {
        if self.problems.is_empty() {
            return Ok(self);
        }
        let problems = self.problems.into_iter().map(|(place, error)| PlanProblem {
            step: Some(self.plan.steps[place].name.clone()),
            error,
        });
        Err(problems.collect())
    }

    /// Two branches that set one resource would leave its state to chance.
    fn check_branches(&self, place: usize) -> Result<(), MhsError> {
        let plan = &self.plan;
        let target = |place: usize| {
            let step = &plan.steps[place];
            Some((step.device()?, &step.action(false)?.resource))
                .filter(|_| self.acting.contains(&step.name))
        };
        let own = target(place);
        let mut earlier = (0..place).filter(|other| own.is_some() && target(*other) == own);
        let Some(other) = earlier.find(|other| plan.are_concurrent(*other, place)) else {
            return Ok(());
        };
        let other = &plan.steps[other].name;
        let message =
            format!("`{other}` acts on the same resource, in a branch that runs at the same time");
        let error = MhsError::new(Code::InvalidParams, message).reason("plan_invalid");
        Err(error.remedy("Put the two steps in one branch."))
    }

    fn device<'s>(
        &mut self,
        id: &DeviceId,
        caller: &Caller,
        state: &'s State,
    ) -> Result<&'s Manifest, MhsError> {
        let device = state.directory.get(id).filter(|_| caller.may_use(id));
        let device = device.ok_or_else(|| unknown_device(id))?;
        let (mode, own) = (device.description.mode, self.session.mode);
        if mode != own && !self.session.simulated.contains(id) {
            let message = format!("{} is {mode}, and the plan's session is {own}", id.path());
            let remedy = "To mix simulated devices with hardware, list them in the plan's \
                          `simulated`, and open the session on the hardware.";
            return Err(MhsError::new(Code::ModeMismatch, message).remedy(remedy));
        }
        if !self.session.devices.contains_key(id) {
            let message = format!("the session does not cover {id}");
            return Err(MhsError::new(Code::DeviceNotGranted, message));
        }
        self.bindings.entry(id.clone()).or_default();
        Ok(device)
    }

    fn resolve_guard(
        &mut self,
        guard: &mut Guard,
        caller: &Caller,
        state: &State,
    ) -> Result<(), MhsError> {
        let device = self.device(&guard.device_id, caller, state)?;
        admit_read(caller, &device.device_id)?;
        let field = &guard.condition.field;
        guard.resource = Some(resource_with_field(device, guard.resource.as_ref(), field)?);
        Ok(())
    }

    fn resolve_step(
        &mut self,
        step: &mut Step,
        caller: &Caller,
        state: &State,
    ) -> Result<(), MhsError> {
        let Some(id) = step.device() else {
            return Ok(());
        };
        let device = self.device(id, caller, state)?;
        match &mut step.work {
            Work::Command { action, undo, .. } => {
                if self.resolve_action(action, device, caller)? {
                    self.acting.insert(step.name.clone());
                }
                if let Some(undo) = undo {
                    self.resolve_action(undo, device, caller)?;
                }
            }
            Work::Until {
                resource,
                condition,
                ..
            } => {
                admit_read(caller, &device.device_id)?;
                *resource = Some(resource_with_field(
                    device,
                    resource.as_ref(),
                    &condition.field,
                )?);
            }
            Work::Read { resource, .. } => {
                admit_read(caller, &device.device_id)?;
                *resource = Some(resource_to_read(device, resource.as_ref())?);
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether it does more than read.
    fn resolve_action(
        &mut self,
        action: &mut Action,
        device: &Manifest,
        caller: &Caller,
    ) -> Result<bool, MhsError> {
        if let Some(name) = action.short_name.take() {
            action.capability_id = capability_called(device, &name, action.resource.as_ref())?;
        }
        let (id, class) = (&device.device_id, &action.capability_id);
        let named = action.resource.as_ref();
        let binding = admit_command(caller, &self.session, device, class, named)?;
        let binding = binding.ok_or_else(|| {
            let bound = device.description.capabilities.iter();
            let bound: Vec<_> = bound
                .map(|it| format!("{} on `{}`", it.capability_id, it.resource))
                .collect();
            let on = named.map(|it| format!(" on `{it}`")).unwrap_or_default();
            let (device, bound) = (id.path(), json::abridge(&bound.join(", "), 600));
            let message = format!("{device} does not bind {class}{on}; it binds {bound}");
            MhsError::new(Code::NotBound, message)
        })?;
        let acts = binding.required_right() != Verb::Read;
        if acts {
            if !caller.may_write(id) {
                let message = format!("the plan's lease on {id} needs the right to write to it");
                return Err(MhsError::new(Code::CapabilityNotGranted, message));
            }
            self.acted_on.insert(id.clone());
        }
        let used = self.bindings.entry(id.clone()).or_default();
        used.insert((class.clone(), binding.resource.clone()));
        action.resource = Some(binding.resource.clone());
        action.is_idempotent = binding.guards.idempotent == Some(true);
        action.only_reads = !acts;
        Ok(acts)
    }

    /// The plan's session has no more than its caller's (COMP-001).
    pub fn spec(
        self,
        id: PlanId,
        document: &Value,
        caller: &Caller,
        now: Timestamp,
        ids: &mut IdSource,
    ) -> PlanSpec {
        let bindings = self.bindings.into_iter();
        let session = Session {
            id: ids.next(now),
            opened_with: caller.credential().clone(),
            labels: labelled(&self.session.labels, id),
            client: None,
            ttl_s: SESSION_TTL_S,
            devices: (bindings.map(|(id, used)| (id, Vec::from_iter(used)))).collect(),
            subscriptions: BTreeMap::new(),
            unanswered: Default::default(),
            ..self.session.clone()
        };
        PlanSpec {
            id,
            document: document.clone(),
            digest: Digest::of_json(document),
            plan: self.plan,
            priority: 0,
            session,
            lease: ids.next(now),
            acted_on: self.acted_on,
            submitted_at: now,
            serial: 0,
            approval: None,
        }
    }
}

/// A plan ends with its token, so one that is sure to outlast that does not start.
fn check_token_lasts(plan: &Plan, caller: &Caller, now: Timestamp) -> Result<(), MhsError> {
    let least = Duration::from_millis(plan.least_ms(0..plan.steps.len()));
    let Some(expires_at) = caller
        .credential()
        .expires_at
        .filter(|at| *at <= now.plus(least))
    else {
        return Ok(());
    };
    let message = format!(
        "the plan's waits take {} s, and its token expires at {expires_at}",
        least.as_secs()
    );
    let error = MhsError::new(Code::InvalidParams, message).reason("token_too_short");
    Err(error.remedy("Submit it with a token that lasts longer."))
}

/// A session has one mode, so the caller's cannot cover the simulated devices of a plan that also
/// uses hardware. The plan gets what a second session of the caller's would have of them.
fn with_simulated(
    session: &Session,
    plan: &Plan,
    caller: &Caller,
    state: &State,
) -> Result<Session, MhsError> {
    let mut session = session.clone();
    for id in &plan.simulated {
        let device = state.directory.get(id).filter(|_| caller.may_use(id));
        let mode = device.ok_or_else(|| unknown_device(id))?.description.mode;
        if mode != Mode::Simulated {
            let message = format!(
                "the plan names {} as simulated, and it is {mode}",
                id.path()
            );
            return Err(MhsError::new(Code::ModeMismatch, message));
        }
    }
    if session.mode != Mode::Simulated && !plan.simulated.is_empty() {
        let request = SessionRequest {
            device_ids: plan.simulated.clone(),
            ..SessionRequest::default()
        };
        session
            .devices
            .extend(request.scope(caller, &state.directory)?.devices);
        session.simulated = plan.simulated.iter().cloned().collect();
    }
    Ok(session)
}

/// The one class of the device that has this short name.
fn capability_called(
    device: &Manifest,
    name: &str,
    resource: Option<&ResourceId>,
) -> Result<CapabilityId, MhsError> {
    let bindings = device.description.capabilities.iter();
    let bindings = bindings.filter(|it| resource.is_none_or(|named| it.resource == *named));
    let bound = BTreeSet::from_iter(bindings.map(|it| &it.capability_id));
    let fitting = Vec::from_iter(bound.iter().copied().filter(|it| it.is_called(name)));
    let (path, shown) = (device.device_id.path(), json::abridge(name, 80));
    match fitting[..] {
        [only] => Ok(only.clone()),
        [] => {
            let advice = suggest(name, bound.iter().map(|it| it.short_name()));
            let message = format!("{path} has no capability `{shown}`; {advice}");
            Err(MhsError::new(Code::NotBound, message))
        }
        _ => {
            let ids = Vec::from_iter(fitting.iter().map(|it| it.as_str())).join(", ");
            let cause = format!("`{shown}` means several things on {path}; write one of {ids}");
            Err(invalid_param("call", &cause))
        }
    }
}

fn resource_to_read(device: &Manifest, named: Option<&ResourceId>) -> Result<ResourceId, MhsError> {
    match (named, &device.description.resources[..]) {
        (Some(id), _) => Ok(fabric_facade::clearance::resource(device, id)?
            .resource_id
            .clone()),
        (None, [only]) => Ok(only.resource_id.clone()),
        (None, all) => {
            let names: Vec<_> = all.iter().map(|it| it.resource_id.as_str()).collect();
            let cause = format!(
                "name one of those of {}: {}",
                device.device_id.path(),
                names.join(", ")
            );
            Err(invalid_param("resource", &cause).reason("resource_required"))
        }
    }
}

/// The caller's labels and, if there is room, the plan's id.
fn labelled(own: &Labels, id: PlanId) -> Labels {
    let mut pairs = BTreeMap::from([("plan".to_owned(), id.to_string())]);
    pairs.extend(own.iter().map(|(key, value)| (key.into(), value.into())));
    pairs.try_into().unwrap_or_else(|_| own.clone())
}

/// The resource that has this field.
fn resource_with_field(
    device: &Manifest,
    named: Option<&ResourceId>,
    field: &str,
) -> Result<ResourceId, MhsError> {
    let path = device.device_id.path();
    let resources = device.description.resources.iter();
    let resources = resources.filter(|it| named.is_none_or(|id| *id == it.resource_id));
    let fields: Vec<_> = resources
        .flat_map(|resource| {
            let fields = resource.state_schema["properties"].as_object();
            let names = fields.into_iter().flat_map(Object::keys);
            names.map(|name| (name.as_str(), &resource.resource_id))
        })
        .collect();
    let mut having = fields.iter().filter(|(name, _)| *name == field);
    match (having.next(), having.next(), named) {
        (Some((_, only)), None, _) => Ok(ResourceId::clone(only)),
        (Some(_), Some(_), _) => {
            let cause = format!("several resources of {path} have `{field}`, so name one");
            Err(invalid_param("resource", &cause).reason("resource_required"))
        }
        (None, _, Some(id)) if device.description.resource(id).is_none() => {
            let message = format!("{path} has no resource `{id}`");
            Err(MhsError::new(Code::ResourceUnknown, message))
        }
        (None, ..) => {
            let advice = suggest(field, fields.iter().map(|(name, _)| *name));
            let field = json::abridge(field, 80);
            let message = format!("{path} has no field `{field}`; {advice}");
            Err(MhsError::new(Code::FieldUnknown, message))
        }
    }
}
