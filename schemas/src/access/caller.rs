//! A principal with all that decides what its call may do.

use super::{Grant, GrantEffect, Principal, PrincipalKind, Scope, glob};
use crate::manifest::Verb;
use crate::quota::{Override, Quota};
use crate::{CapabilityId, CommandId, DeviceId};

/// What no grant allows is denied, and so is what the token's scopes leave out.
#[derive(Clone, Debug)]
pub struct Caller {
    pub principal: Principal,
    pub quota: Quota,
    /// Those that name the principal and have not expired.
    pub overrides: Vec<Override>,
    grants: Vec<Grant>,
    scopes: Option<Vec<Scope>>,
}

impl Caller {
    pub fn new<'a>(principal: Principal, grants: impl IntoIterator<Item = &'a Grant>) -> Self {
        let names_it = |grant: &&Grant| glob(&grant.principal, &principal.id);
        Self {
            grants: grants.into_iter().filter(names_it).cloned().collect(),
            principal,
            quota: Quota::default(),
            overrides: Vec::new(),
            scopes: None,
        }
    }

    /// An operator can grant itself anything, so under a ceiling it is only a person.
    pub fn within(mut self, scopes: Option<Vec<Scope>>) -> Self {
        if scopes.is_some() && self.principal.is_operator() {
            self.principal.kind = PrincipalKind::Human;
        }
        Self { scopes, ..self }
    }

    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    /// The strictest grant that matches.
    pub fn rule(&self, op: Verb, device: &DeviceId, capability: &CapabilityId) -> Option<&Grant> {
        let matching = (self.grants.iter()).filter(|grant| grant.covers(op, device, capability));
        matching.max_by_key(|grant| (grant.effect, grant.approvers()))
    }

    pub fn may(&self, op: Verb, device: &DeviceId, capability: &CapabilityId) -> bool {
        let rule = self.rule(op, device, capability);
        rule.is_some_and(|grant| grant.effect != GrantEffect::Deny)
            && self.in_scope(|scope| scope.covers(op, device, capability))
    }

    /// How many operators must approve the call, as far as the grants say.
    pub fn approvers(&self, op: Verb, device: &DeviceId, capability: &CapabilityId) -> u8 {
        let rule = self.rule(op, device, capability);
        rule.filter(|_| op != Verb::Read)
            .map_or(0, Grant::approvers)
    }

    /// A device's state is one document, so any capability that may be read opens all of it.
    pub fn may_read(&self, device: &DeviceId) -> bool {
        self.has_any(Verb::Read, device, GrantEffect::RequireApproval)
    }

    /// Whether it may write something on the device without asking, which allows a lease.
    pub fn may_write(&self, device: &DeviceId) -> bool {
        self.has_any(Verb::Write, device, GrantEffect::Allow)
    }

    /// Whether it may change something on the device without asking, which allows a reset.
    pub fn may_act(&self, device: &DeviceId) -> bool {
        self.may_write(device) || self.has_any(Verb::Invoke, device, GrantEffect::Allow)
    }

    /// Whether it may use the device in any way, with approval or without.
    pub fn may_use(&self, device: &DeviceId) -> bool {
        let mut ops = Verb::ALL.into_iter();
        ops.any(|op| self.has_any(op, device, GrantEffect::RequireApproval))
    }

    pub fn override_for(&self, device: &DeviceId, command: CommandId) -> Option<&Override> {
        let mut overrides = self.overrides.iter();
        overrides.find(|it| it.command_id == command && it.device_id == *device)
    }

    /// Whether some grant no stricter than `tolerated` is not wholly shadowed by one that is.
    fn has_any(&self, op: Verb, device: &DeviceId, tolerated: GrantEffect) -> bool {
        let rules = || self.grants.iter().filter(|grant| grant.is_for(op, device));
        let is_shadowed = |lax: &Grant| {
            rules()
                .any(|other| other.effect > tolerated && glob(&other.capability, &lax.capability))
        };
        rules().any(|grant| grant.effect <= tolerated && !is_shadowed(grant))
            && self.in_scope(|scope| scope.is_for(op, device))
    }

    fn in_scope(&self, fits: impl Fn(&Scope) -> bool) -> bool {
        (self.scopes.as_ref()).is_none_or(|scopes| scopes.iter().any(fits))
    }
}
