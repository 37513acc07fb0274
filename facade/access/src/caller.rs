//! A principal with all that decides what its call may do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::glob::glob;
use fabric_schemas::manifest::{Binding, Manifest, Verb};
use fabric_schemas::principal::{Principal, PrincipalKind, person_tag};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, MhsError, Timestamp, TokenId};
use serde::{Deserialize, Serialize};

use super::{Grant, GrantEffect, Grants, Holder, Scope};
use crate::quota::{Override, Quota};

/// Stands for the capabilities of a device that binds none or is not known. Only `*` matches it.
const ANY_CAPABILITY: &str = "";

type Devices = BTreeMap<DeviceId, Arc<Manifest>>;

/// What is known of the token that a call came with, or that a session was opened with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// Absent at a bench's own endpoint.
    pub token_id: Option<TokenId>,
    pub scopes: Option<Vec<Scope>>,
    pub expires_at: Option<Timestamp>,
}

impl Credential {
    /// Whether its scopes allow all that `other`'s do.
    pub fn includes(&self, other: &Self) -> bool {
        let Some(own) = &self.scopes else {
            return true;
        };
        let everything = Verb::ALL.map(Scope::everywhere);
        let mut theirs = other.scopes.as_deref().unwrap_or(&everything).iter();
        theirs.all(|scope| own.iter().any(|wider| wider.includes(scope)))
    }

    pub fn allows(&self, op: Verb, device: &DeviceId, capability: &str) -> bool {
        let fits = |scope: &Scope| scope.covers(op, device, capability);
        (self.scopes.as_ref()).is_none_or(|scopes| scopes.iter().any(fits))
    }
}

/// How far the identity provider stands behind a caller. A token that an operator issued is always
/// `Current`.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Standing {
    #[default]
    Current,
    /// Its groups are too old to go by. It may make things safe, and must wait for all else.
    Due,
    /// Its groups are too old, and the provider does not answer. It may go on in the sessions that
    /// it has, but not open another or act as an operator.
    Unconfirmed,
    /// It may only stop devices. This is the answer to all else.
    Expired(MhsError),
}

/// What no grant allows is denied, and so is what the token's scopes leave out.
#[derive(Clone, Debug)]
pub struct Caller {
    pub principal: Principal,
    /// The person whom its token counts as.
    pub holder: Holder,
    pub quota: Quota,
    /// The overrides that name the principal and have not expired.
    pub overrides: Vec<Override>,
    pub standing: Standing,
    /// When the person last proved to the identity provider who they are, if it said so.
    pub signed_in_at: Option<Timestamp>,
    /// As grants name them.
    groups: BTreeSet<String>,
    /// All of the facility's grants, not only this principal's.
    grants: Grants,
    credential: Credential,
    /// A right to a whole device comes from the capabilities that it binds.
    devices: Arc<Devices>,
}

impl Caller {
    pub fn new(principal: Principal, grants: impl Into<Grants>, devices: Arc<Devices>) -> Self {
        Self {
            grants: grants.into(),
            holder: Holder::of(&principal),
            principal,
            quota: Quota::default(),
            overrides: Vec::new(),
            standing: Standing::Current,
            signed_in_at: None,
            groups: BTreeSet::new(),
            credential: Credential::default(),
            devices,
        }
    }

    /// Limits the caller to its token's scopes. An operator could grant itself anything, so with a
    /// scoped token it counts as an ordinary person.
    pub fn with_credential(mut self, credential: Credential) -> Self {
        if credential.scopes.is_some() && self.principal.is_operator() {
            self.principal.kind = PrincipalKind::Human;
        }
        Self { credential, ..self }
    }

    pub fn in_groups(self, groups: BTreeSet<String>) -> Self {
        Self { groups, ..self }
    }

    pub fn credential(&self) -> &Credential {
        &self.credential
    }

    /// The person who may not approve what this caller asks for. Software is nobody: an approval of
    /// its request is a person's check on it, which whoever runs it may give.
    pub fn requester(&self) -> Option<Holder> {
        self.principal.is_person().then(|| self.holder.clone())
    }

    /// The grants that name its principal, its person or one of its groups.
    pub fn grants(&self) -> Vec<&Grant> {
        let names_it = |grant: &&Grant| {
            let is_alias = |pattern| self.aliases().any(|alias| glob(pattern, alias));
            glob(&grant.principal, &self.principal.id)
                || glob(&grant.principal, self.grantee())
                || grant.alias().is_some_and(is_alias)
        };
        self.grants.iter().filter(names_it).collect()
    }

    /// The strictest grant that matches.
    pub fn rule(&self, op: Verb, device: &DeviceId, capability: &CapabilityId) -> Option<&Grant> {
        self.strictest(op, device, Some(capability.as_str()))
    }

    pub fn may(&self, op: Verb, device: &DeviceId, capability: &CapabilityId) -> bool {
        self.has(
            op,
            device,
            capability.as_str(),
            GrantEffect::RequireApproval,
        )
    }

    /// How many operators must approve the call, as far as the grants say.
    pub fn approvers(&self, device: &Manifest, binding: &Binding) -> u8 {
        let class = &binding.capability_id;
        let waits = Purpose::of(&device.description, class) == Purpose::Effect;
        let rule = self.rule(binding.required_right(), &device.device_id, class);
        rule.filter(|_| waits).map_or(0, Grant::approvers)
    }

    /// A device's state is one document. A capability that may be read opens all of it, and a
    /// measurement that is denied closes all of it.
    pub fn may_read(&self, device: &DeviceId) -> bool {
        if !self.devices.contains_key(device) && device.bench().is_some() {
            // The device is gone and its receipts remain. What it measured is no longer known, so
            // the strictest grant on any of its capabilities decides.
            let rule = self.strictest(Verb::Read, device, None);
            if rule.is_some_and(|grant| grant.effect == GrantEffect::Deny) {
                return false;
            }
        }
        let bindings = self.main_bindings(device);
        let is_withheld =
            |it: &&Binding| it.required_right() == Verb::Read && self.is_denied(device, it);
        !bindings.iter().any(is_withheld)
            && classes(&bindings)
                .any(|class| self.has(Verb::Read, device, class, GrantEffect::RequireApproval))
    }

    /// A device's alarm tells what it read.
    pub fn may_see_alarm(&self, alarm: &AlarmStatus) -> bool {
        alarm.device_id.iter().all(|device| self.may_read(device))
    }

    /// Whether it may write something on the device without asking, which allows a lease.
    pub fn may_write(&self, device: &DeviceId) -> bool {
        self.may_freely(Verb::Write, device)
    }

    /// Whether it may change something on the device without asking, which allows a reset.
    pub fn may_act(&self, device: &DeviceId) -> bool {
        self.may_write(device) || self.may_freely(Verb::Invoke, device)
    }

    /// Whether it may use the device in any way, with approval or without.
    pub fn may_use(&self, device: &DeviceId) -> bool {
        let may_call = |it: &Binding| self.may(it.required_right(), device, &it.capability_id);
        let mut bindings = (self.devices.get(device).into_iter())
            .flat_map(|known| &known.description.capabilities);
        bindings.any(may_call) || self.may_read(device) || self.may_act(device)
    }

    pub fn override_for(&self, device: &DeviceId, command: CommandId) -> Option<&Override> {
        let mut overrides = self.overrides.iter();
        overrides.find(|it| it.command_id == command && it.device_id == *device)
    }

    fn may_freely(&self, op: Verb, device: &DeviceId) -> bool {
        let has = |class: &str| self.has(op, device, class, GrantEffect::Allow);
        match &self.main_bindings(device)[..] {
            [] => has(ANY_CAPABILITY),
            bindings => (bindings.iter())
                .any(|it| has(it.capability_id.as_str()) && !self.is_denied(device, it)),
        }
    }

    /// What the device is for. A right to stop it, or to a test hook, is no right to the device.
    fn main_bindings(&self, device: &DeviceId) -> Vec<&Binding> {
        let Some(description) = self.devices.get(device).map(|it| &it.description) else {
            return Vec::new();
        };
        let is_main = |binding: &&Binding| {
            let purpose = Purpose::of(description, &binding.capability_id);
            matches!(purpose, Purpose::Read | Purpose::Effect)
        };
        description.capabilities.iter().filter(is_main).collect()
    }

    fn is_denied(&self, device: &DeviceId, binding: &Binding) -> bool {
        let rule = self.rule(binding.required_right(), device, &binding.capability_id);
        rule.is_some_and(|grant| grant.effect == GrantEffect::Deny)
    }

    /// Whether it is in scope, and granted by a rule no stricter than `tolerated`.
    fn has(&self, op: Verb, device: &DeviceId, class: &str, tolerated: GrantEffect) -> bool {
        let rule = self.strictest(op, device, Some(class));
        rule.is_some_and(|grant| grant.effect <= tolerated)
            && self.credential.allows(op, device, class)
    }

    /// An agent has the rights of the person that it acts for. A grant that names the agent itself
    /// can narrow them, and never widens them.
    fn strictest(&self, op: Verb, device: &DeviceId, class: Option<&str>) -> Option<&Grant> {
        let held = (self.grants).strictest(self.grantee(), self.aliases(), op, device, class)?;
        let as_agent = (self.principal.acts_for())
            .and_then(|_| (self.grants).strictest(&self.principal.id, None, op, device, class));
        let both = as_agent.into_iter().chain([held]);
        both.max_by_key(|grant| (grant.effect, grant.approvers()))
    }

    /// The id under which it holds rights.
    fn grantee(&self) -> &str {
        (self.principal.acts_for()).map_or(&self.principal.id, |person| &person.id)
    }

    fn aliases(&self) -> impl Iterator<Item = &str> {
        let tag = (self.principal.person.as_ref()).and_then(|person| person_tag(&person.id));
        self.groups.iter().map(String::as_str).chain(tag)
    }
}

fn classes<'a>(bindings: &'a [&'a Binding]) -> impl Iterator<Item = &'a str> {
    let bound = bindings.iter().map(|it| it.capability_id.as_str());
    bound.chain(bindings.is_empty().then_some(ANY_CAPABILITY))
}
