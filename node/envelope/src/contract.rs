//! A device's description, compiled into the checks that its bench runs.
//!
//! Everything here depends on the description and the input alone. What depends on state or
//! time (latch, budgets, slew, interlocks) is the bench's to check.

mod allowance;
mod binding;
mod check;
mod defaults;
pub(crate) mod field;
mod guards;
mod limits;
mod lint;
pub(crate) mod path;
mod ramp;
mod rule;
pub mod schema;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;

use fabric_schemas::catalogue;
use fabric_schemas::catalogue::Status;
use fabric_schemas::manifest::{Description, DeviceState, Manifest};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{
    CapabilityId, Code, DeviceId, Digest, InstanceId, MHS_VERSION, MhsError, Object, ResourceId,
    json, published,
};
use jsonschema::Validator;
use serde_json::Value;

pub(crate) use self::allowance::quantity;
pub use self::binding::BindingContract;
pub use self::check::{Checked, check_structure};
pub use self::limits::{Budget, EffectiveLimits};
pub use self::ramp::{Course, MAX_RAMP_MS};
use crate::reference::Reference;
use crate::site_limits::Overlay;

#[derive(Debug)]
pub struct Contract {
    description: Description,
    /// One for each of the description's `capabilities`, in order.
    bindings: Vec<Arc<BindingContract>>,
    state_schemas: BTreeMap<ResourceId, Validator>,
    digest: Digest,
    overlay_digest: Option<Digest>,
}

impl Contract {
    /// Refuses a description, or site limits, that could not be enforced as written.
    pub fn compile(mut description: Description, overlay: &Overlay) -> Result<Self, MhsError> {
        let state_schemas = lint::resources(&description)?;
        defaults::fill(&mut description)?;
        lint::device(&description)?;
        let envelopes = limits::intersect(&description, overlay)?;
        for (binding, envelope) in description.capabilities.iter_mut().zip(&envelopes) {
            binding.effective_limits = Some(json::to_value(&envelope.effective()));
        }
        let mut bindings = Vec::new();
        for (binding, envelope) in description.capabilities.iter().zip(envelopes) {
            guards::lint(&description, binding, &envelope.input)?;
            bindings.push(Arc::new(BindingContract::new(
                &description,
                binding,
                envelope,
            )?));
        }
        lint::stop_path(&description, &bindings)?;
        let contract = Self {
            digest: Digest::of_json(&description),
            overlay_digest: (!overlay.rules.is_empty()).then(|| Digest::of_json(overlay)),
            description,
            bindings,
            state_schemas,
        };
        let any_id = DeviceId::literal("mhs://facility/bench/device");
        let manifest = contract.manifest(any_id, InstanceId::from_u128(0));
        published::validate("device", &json::to_value(&manifest))
            .map_err(|why| invalid("manifest_schema", format!("the device's manifest: {why}")))?;
        Ok(contract)
    }

    /// With class defaults, configure bindings and effective limits filled in.
    pub fn description(&self) -> &Description {
        &self.description
    }

    pub fn manifest(&self, device_id: DeviceId, instance_id: InstanceId) -> Manifest {
        let mut classes = self
            .bindings()
            .filter_map(|binding| catalogue::class(&binding.capability_id));
        let reference = Reference::of(self, &device_id, self.overlay_digest);
        Manifest {
            mhs_version: MHS_VERSION.to_owned(),
            device_id,
            instance_id,
            experimental: classes.any(|class| class.status == Status::Experimental),
            shared_state: true,
            description: self.description.clone(),
            reference: Some(json::to_value(&reference)),
        }
    }

    /// Changes exactly when the effective description does.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn bindings(&self) -> impl Iterator<Item = &Arc<BindingContract>> {
        self.bindings.iter()
    }

    /// Step 3 of CORE-060. It never falls back to another binding.
    pub fn resolve(
        &self,
        capability: &CapabilityId,
        resource: Option<&ResourceId>,
    ) -> Result<&Arc<BindingContract>, MhsError> {
        let of_class = || {
            self.bindings()
                .filter(|binding| binding.capability_id == *capability)
        };
        let mut found =
            of_class().filter(|binding| resource.is_none_or(|id| binding.resource == *id));
        let first = found.next();
        if let (Some(only), None) = (first, found.next()) {
            return Ok(only);
        }
        let resources: Vec<_> = of_class().map(|binding| &binding.resource).collect();
        let bound_to = format!("{capability} is bound to {}", list(&resources));
        Err(match resource {
            _ if resources.is_empty() => {
                let offered = list(self.bindings().map(|binding| &binding.capability_id));
                let message =
                    format!("the device does not offer {capability}; it offers {offered}");
                MhsError::new(Code::CapabilityUnknown, message)
            }
            Some(other) => MhsError::new(Code::NotBound, format!("{bound_to}, not to {other}"))
                .detail("bound_resources", resources),
            None => MhsError::new(
                Code::InvalidParams,
                format!("{bound_to}; name one in `resource`"),
            )
            .reason("resource_required")
            .detail("resources", resources),
        })
    }

    /// The hash of one resource's state, without its `hash_exclusions` (PROTO-023).
    pub fn resource_hash(&self, resource: &ResourceId, state: &Object) -> Digest {
        Digest::of_json(&self.hashed(resource, state))
    }

    /// The hash of every resource's state by id, without their `hash_exclusions`.
    pub fn state_hash(&self, state: &DeviceState) -> Digest {
        let hashed = state.iter().map(|(id, state)| (id, self.hashed(id, state)));
        Digest::of_json(&hashed.collect::<BTreeMap<_, _>>())
    }

    fn hashed<'a>(&self, resource: &ResourceId, state: &'a Object) -> Cow<'a, Object> {
        let mut state = Cow::Borrowed(state);
        let resource = self.description.resource(resource);
        for pointer in resource
            .iter()
            .flat_map(|resource| &resource.hash_exclusions)
        {
            exclude(state.to_mut(), pointer.trim_start_matches('/'));
        }
        state
    }

    /// Holds a reading to its resource's schema. A null (a `BAD` reading) passes. So does a
    /// number out of bounds: a knob turned too far is what a reader most needs to see.
    pub fn check_state(&self, resource: &ResourceId, state: &Object) -> Result<(), MhsError> {
        let Some(schema) = self.state_schemas.get(resource) else {
            let resources = list(self.state_schemas.keys());
            let message = format!("the device has no resource {resource}; it has {resources}");
            return Err(MhsError::new(Code::ResourceUnknown, message));
        };
        let state = Value::Object(state.clone());
        if schema.is_valid(&state) {
            return Ok(());
        }
        let errors = schema.iter_errors(&state);
        let errors =
            errors.filter(|error| !error.instance().is_null() && !check::is_numeric_bound(error));
        check::schema_refusal(
            Code::StateInvalid,
            &format!("the state of {resource}"),
            errors,
        )
        .map_or(Ok(()), Err)
    }
}

/// The rules for any endpoint's device that its JSON Schema cannot state: a binding has its class's
/// verb, and each limit names a field, in that field's unit and shape. A bench asks for more.
pub fn check_bindings(mut description: Description) -> Result<(), MhsError> {
    defaults::fill_schemas(&mut description)?;
    limits::intersect(&description, &Overlay::default()).map(drop)
}

fn exclude(state: &mut Object, pointer: &str) {
    match pointer.split_once('/') {
        None => drop(state.remove(pointer)),
        Some((name, rest)) => {
            if let Some(Value::Object(inner)) = state.get_mut(name) {
                exclude(inner, rest);
            }
        }
    }
}

/// A fault in a description. The message names the fix, because it may be all that is shown.
fn invalid(reason: &str, message: impl Into<String>) -> MhsError {
    MhsError::new(Code::ManifestInvalid, message).reason(reason)
}

/// Names for a message: sorted, each once, and not too many.
fn list(names: impl IntoIterator<Item = impl Display>) -> String {
    let names: BTreeSet<String> = names.into_iter().map(|name| name.to_string()).collect();
    if names.is_empty() {
        return "none".to_owned();
    }
    json::abridge(&Vec::from_iter(names).join(", "), 600)
}
