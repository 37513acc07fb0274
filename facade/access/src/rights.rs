//! What a session is given, and what it may then do (CORE-024; CORE-060, step 2).
//!
//! A call needs both: the session's list, fixed when it opened, and the caller's present grants.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;
use std::sync::Arc;

use fabric_schemas::manifest::{Binding, Manifest, Mode, RiskClass, Verb};
use fabric_schemas::{CapabilityId, Code, DeviceId, MhsError, ResourceId, SessionId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::session::{MAX_TTL_S, Session};
use crate::{Caller, Credential, GrantEffect};

/// Entries of `capabilities`. Each is matched against every binding.
const MAX_SELECTORS: usize = 256;
const DEFAULT_TTL_S: u64 = 600;

/// Every device that an endpoint knows, whether or not its bench is reachable.
pub type Directory = BTreeMap<DeviceId, Arc<Manifest>>;

/// What `mhs.session.open` asks for. An empty list asks for everything.
#[derive(Default)]
pub struct SessionRequest {
    pub device_ids: BTreeSet<DeviceId>,
    pub capabilities: Vec<CapabilitySelector>,
    pub mode: Option<Mode>,
    pub ttl_s: Option<NonZeroU64>,
}

/// An entry of a session's `capabilities`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a capability id, a pattern, or {capability_id, resource}"
)]
pub enum CapabilitySelector {
    Pattern(String),
    Binding {
        capability_id: CapabilityId,
        resource: Option<ResourceId>,
    },
}

pub struct SessionScope {
    pub mode: Mode,
    pub devices: BTreeMap<DeviceId, Vec<(CapabilityId, ResourceId)>>,
    /// The R3 equipment that it may act on.
    pub hazardous: Vec<DeviceId>,
    pub ttl_s: u64,
}

impl SessionScope {
    /// The session that the caller gets. Its time starts when it is stored.
    pub fn into_session(self, id: SessionId, caller: &Caller) -> Session {
        Session {
            id,
            principal: caller.principal.clone(),
            opened_with: caller.credential().clone(),
            responsible: None,
            labels: Default::default(),
            mode: self.mode,
            ttl_s: self.ttl_s,
            expires_at: Default::default(),
            simulated: Vec::new(),
            closed_at: None,
            abandoned: None,
            client: None,
            devices: self.devices,
            subscriptions: BTreeMap::new(),
            unanswered: Default::default(),
        }
    }
}

impl CapabilitySelector {
    fn covers(&self, binding: &Binding) -> bool {
        match self {
            Self::Pattern(pattern) => binding.capability_id.matches(pattern),
            Self::Binding {
                capability_id,
                resource,
            } => is_binding(binding, capability_id, resource.as_ref()),
        }
    }
}

impl SessionRequest {
    pub fn scope(&self, caller: &Caller, directory: &Directory) -> Result<SessionScope, MhsError> {
        if self.capabilities.len() > MAX_SELECTORS {
            let cause = format!("at most {MAX_SELECTORS} entries; a pattern stands for many");
            return Err(invalid_param("capabilities", &cause));
        }
        let candidates = self.candidates(caller, directory)?;
        self.check_bound(&candidates)?;
        let mut chosen: Vec<_> = candidates
            .into_iter()
            .map(|device| (device, self.bindings(caller, device)))
            .collect();
        let narrowed = !self.capabilities.is_empty();
        if narrowed && self.device_ids.is_empty() {
            chosen.retain(|(_, bindings)| !bindings.is_empty());
        }
        // No binding stands for the safe state, so a session for that alone has none.
        let is_for_safe_state = (self.capabilities.iter())
            .any(|selector| matches!(selector, CapabilitySelector::Pattern(it) if it == CapabilityId::SAFE_STATE));
        let needs_binding = narrowed && !is_for_safe_state;
        if chosen.is_empty() || needs_binding && chosen.iter().all(|(_, given)| given.is_empty()) {
            let who = &caller.principal.id;
            let message = format!("nothing that was asked for is both bound and granted to {who}");
            return Err(MhsError::new(Code::CapabilityNotGranted, message));
        }
        let mode = self.mode(
            chosen
                .iter()
                .map(|(device, _)| device.description.mode)
                .collect(),
        )?;
        chosen.retain(|(device, _)| device.description.mode == mode);
        let (mut devices, mut hazardous) = (BTreeMap::new(), Vec::new());
        for (device, bindings) in chosen {
            hazardous.extend(is_hazardous(device, &bindings).then(|| device.device_id.clone()));
            let pair = |given: &Binding| (given.capability_id.clone(), given.resource.clone());
            devices.insert(
                device.device_id.clone(),
                bindings.into_iter().map(pair).collect(),
            );
        }
        let ttl_s = (self.ttl_s).map_or(DEFAULT_TTL_S, |asked| asked.get().min(MAX_TTL_S));
        Ok(SessionScope {
            mode,
            devices,
            hazardous,
            ttl_s,
        })
    }

    fn candidates<'a>(
        &self,
        caller: &Caller,
        directory: &'a Directory,
    ) -> Result<Vec<&'a Manifest>, MhsError> {
        if self.device_ids.is_empty() {
            let devices = directory.values().map(|device| &**device);
            return Ok(devices
                .filter(|device| caller.may_use(&device.device_id))
                .collect());
        }
        let named = |id| {
            admit(caller, || format!("anything on {id}"), |it| it.may_use(id))?;
            (directory.get(id).map(|device| &**device)).ok_or_else(|| unknown_device(id))
        };
        self.device_ids.iter().map(named).collect()
    }

    fn check_bound(&self, devices: &[&Manifest]) -> Result<(), MhsError> {
        let bound = || {
            devices
                .iter()
                .flat_map(|device| &device.description.capabilities)
        };
        for selector in &self.capabilities {
            if let CapabilitySelector::Binding {
                capability_id,
                resource: Some(resource),
            } = selector
                && !bound().any(|binding| selector.covers(binding))
            {
                let message = format!("{capability_id} is not bound to a resource `{resource}`");
                return Err(MhsError::new(Code::NotBound, message));
            }
        }
        Ok(())
    }

    fn bindings<'a>(&self, caller: &Caller, device: &'a Manifest) -> Vec<&'a Binding> {
        let is_selected = |binding: &&Binding| {
            self.capabilities.is_empty()
                || self
                    .capabilities
                    .iter()
                    .any(|selector| selector.covers(binding))
        };
        let bindings = device.description.capabilities.iter().filter(is_selected);
        bindings
            .filter(|binding| may_call(caller, device, binding))
            .collect()
    }

    /// Where no device is named, a mode selects the devices that have it.
    fn mode(&self, modes: BTreeSet<Mode>) -> Result<Mode, MhsError> {
        match (self.mode, only(&modes)) {
            (None, Some(&mode)) => return Ok(mode),
            (Some(asked), Some(&mode)) if asked == mode => return Ok(mode),
            (Some(asked), None) if self.device_ids.is_empty() && modes.contains(&asked) => {
                return Ok(asked);
            }
            _ => {}
        }
        let names: Vec<String> = modes.iter().map(Mode::to_string).collect();
        let session = self
            .mode
            .map_or("has one mode".to_owned(), |asked| format!("is {asked}"));
        let message = format!(
            "the devices are {}, and the session {session}",
            names.join(" and ")
        );
        Err(MhsError::new(Code::ModeMismatch, message).detail("modes", modes))
    }
}

/// Whether a session with these bindings needs a responsible person (SESS-003).
fn is_hazardous(device: &Manifest, bindings: &[&Binding]) -> bool {
    let description = &device.description;
    let acts = (bindings.iter()).any(|binding| binding.required_right() != Verb::Read);
    acts && description.mode.is_physical() && description.safety.risk_class == RiskClass::R3
}

/// The binding that a command may call, or None if the bench is to record that there is none.
pub fn admit_command<'a>(
    caller: &Caller,
    session: &Session,
    device: &'a Manifest,
    capability: &CapabilityId,
    resource: Option<&ResourceId>,
) -> Result<Option<&'a Binding>, MhsError> {
    let id = &device.device_id;
    let refusal = || not_granted(caller, &format!("{capability} on {id} in this session"));
    let usable =
        |binding: &Binding| is_listed(session, id, binding) && may_call(caller, device, binding);
    let of_class = |binding: &&Binding| binding.capability_id == *capability;
    let class: Vec<_> = device
        .description
        .capabilities
        .iter()
        .filter(of_class)
        .collect();
    if class.is_empty() {
        let may_act = [Verb::Invoke, Verb::Write].map(|op| caller.may(op, id, capability));
        return may_act.contains(&true).then_some(None).ok_or_else(refusal);
    }
    let is_granted = |it: &Caller| class.iter().any(|binding| may_call(it, device, binding));
    admit(caller, || format!("{capability} on {id}"), is_granted)?;
    if !class.iter().any(|binding| usable(binding)) {
        return Err(refusal());
    }
    if resource.is_none() && class.len() > 1 {
        let resources: Vec<_> = class.iter().map(|binding| &binding.resource).collect();
        let cause = format!("{capability} is bound to several resources, so name one");
        let error = invalid_param("resource", &cause).reason("resource_required");
        return Err(error.detail("resources", resources));
    }
    match class
        .into_iter()
        .find(|binding| is_binding(binding, capability, resource))
    {
        Some(binding) if !usable(binding) => Err(refusal()),
        binding => Ok(binding),
    }
}

pub fn admit_read(caller: &Caller, device: &DeviceId) -> Result<(), MhsError> {
    admit(
        caller,
        || format!("reading {device}"),
        |it| it.may_read(device),
    )
}

/// No binding stands for a reset. Whoever may act on the device may reset it, unless a grant
/// denies just that.
pub fn admit_reset(caller: &Caller, device: &DeviceId) -> Result<(), MhsError> {
    admit_actor(caller, device, CapabilityId::RESET, "resetting")
}

pub fn admit_safe(caller: &Caller, device: &DeviceId) -> Result<(), MhsError> {
    admit_actor(caller, device, CapabilityId::SAFE_STATE, "switching off")
}

pub fn admit_event(caller: &Caller, device: &DeviceId) -> Result<(), MhsError> {
    admit_actor(caller, device, CapabilityId::EVENT, "publishing events of")
}

/// For whoever may act on the device at all, unless a grant denies `class` by name.
fn admit_actor(
    caller: &Caller,
    device: &DeviceId,
    class: &'static str,
    doing: &str,
) -> Result<(), MhsError> {
    let rule = caller.rule(Verb::Invoke, device, &CapabilityId::literal(class));
    let is_denied = rule.is_some_and(|it| it.effect == GrantEffect::Deny);
    let may = |it: &Caller| it.may_act(device) && !is_denied;
    admit(caller, || format!("{doing} {device}"), may)
}

/// A restore can set any state, so it takes the free use of all that the device does.
pub fn admit_restore(
    caller: &Caller,
    session: &Session,
    device: &Manifest,
) -> Result<(), MhsError> {
    let id = &device.device_id;
    let acting = || {
        let bindings = device.description.capabilities.iter();
        bindings.filter(|binding| binding.required_right() != Verb::Read)
    };
    let is_free = |it: &Caller, binding: &Binding| {
        may_call(it, device, binding) && it.approvers(device, binding) == 0
    };
    let may = |it: &Caller| it.may_act(id) && acting().all(|binding| is_free(it, binding));
    admit(caller, || format!("restoring {id}"), may)?;
    if let Some(gated) = acting().find(|binding| binding.requires_permit) {
        let class = &gated.capability_id;
        let message = format!("{class} needs a permit, which a restore of {id} would go around");
        return Err(MhsError::new(Code::CapabilityNotGranted, message)
            .reason("permit_required")
            .remedy("Reach that state with commands, and ask for the permits that they need."));
    }
    match acting().all(|binding| is_listed(session, id, binding)) {
        true => Ok(()),
        false => Err(not_granted(
            caller,
            &format!("restoring {id} in this session"),
        )),
    }
}

fn is_listed(session: &Session, device: &DeviceId, binding: &Binding) -> bool {
    let mut listed = session.devices.get(device).into_iter().flatten();
    listed.any(|(class, resource)| is_binding(binding, class, Some(resource)))
}

pub fn is_binding(binding: &Binding, class: &CapabilityId, resource: Option<&ResourceId>) -> bool {
    binding.capability_id == *class && resource.is_none_or(|named| *named == binding.resource)
}

fn may_call(caller: &Caller, device: &Manifest, binding: &Binding) -> bool {
    caller.may(
        binding.required_right(),
        &device.device_id,
        &binding.capability_id,
    )
}

/// Tells a caller whose grants would do that it is the token that falls short.
fn admit(
    caller: &Caller,
    what: impl FnOnce() -> String,
    may: impl Fn(&Caller) -> bool,
) -> Result<(), MhsError> {
    if may(caller) {
        return Ok(());
    }
    Err(
        match may(&caller.clone().with_credential(Credential::default())) {
            true => {
                let message = format!("the scopes of this token leave out {}", what());
                MhsError::new(Code::ScopeInsufficient, message)
            }
            false => not_granted(caller, &what()),
        },
    )
}

fn not_granted(caller: &Caller, what: &str) -> MhsError {
    let message = format!("{} is not granted {what}", caller.principal.id);
    MhsError::new(Code::CapabilityNotGranted, message)
}

pub fn invalid_param(name: &str, cause: &str) -> MhsError {
    MhsError::new(Code::InvalidParams, format!("`{name}`: {cause}")).detail("param", name)
}

pub fn unknown_device(id: &DeviceId) -> MhsError {
    MhsError::new(Code::DeviceUnknown, format!("there is no device {id}")).detail("device_id", id)
}

/// The one item, if there is exactly one.
pub fn only<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}
