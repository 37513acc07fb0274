//! One binding, with its class's defaults, its limits and its validators resolved.

use fabric_schemas::manifest::{Binding, Concurrency, Description, Guards, RiskClass, SafeInputs};
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::Effect;
use fabric_schemas::{CapabilityId, MhsError, ResourceId, catalogue};
use jsonschema::Validator;
use serde_json::Value;

use super::field::Field;
use super::limits::{Budget, Envelope};
use super::{defaults, schema};

#[derive(Debug)]
pub struct BindingContract {
    pub capability_id: CapabilityId,
    pub resource: ResourceId,
    pub purpose: Purpose,
    pub risk: RiskClass,
    pub concurrency: Concurrency,
    pub long_running: bool,
    pub cancellable: bool,
    pub max_duration_ms: Option<u64>,
    pub idempotent: bool,
    pub requires_permit: bool,
    /// The ids of the interlocks that gate it.
    pub interlocks: Vec<String>,
    pub guards: Guards,
    pub safe_inputs: SafeInputs,
    pub effects: Vec<Effect>,
    pub budgets: Vec<Budget>,
    pub(crate) envelope: Envelope,
    pub(super) input_schema: Validator,
    pub(super) output_schema: Validator,
    /// For a configure binding, the state that its input patches.
    pub(super) patches: Option<Field>,
    pub(super) needs_limit_on_every_number: bool,
}

impl BindingContract {
    /// `binding` is one of `device`'s, with its defaults filled in.
    pub(super) fn new(
        device: &Description,
        binding: &Binding,
        envelope: Envelope,
    ) -> Result<Self, MhsError> {
        let id = &binding.capability_id;
        let purpose = Purpose::of(device, id);
        let risk = binding.semantics.risk_class.unwrap_or_default();
        let compile = |name: &str, schema: &Option<Value>| {
            schema::validator(schema.as_ref().unwrap_or(&Value::Null)).map_err(|why| {
                defaults::refuse(binding, "schema_invalid", format!("its {name} {why}"))
            })
        };
        let is_configure = *id == CapabilityId::CONFIGURE;
        let patched = device.resource(&binding.resource).filter(|_| is_configure);
        let gates = device.safety.interlocks.iter().filter(|interlock| {
            !matches!(purpose, Purpose::TestHook | Purpose::EmergencyStop)
                && interlock
                    .required_for
                    .iter()
                    .any(|pattern| id.matches(pattern))
        });
        let effects = binding.semantics.effects.iter();
        Ok(Self {
            capability_id: id.clone(),
            resource: binding.resource.clone(),
            purpose,
            risk,
            concurrency: binding
                .constraints
                .concurrency
                .unwrap_or(Concurrency::Exclusive),
            long_running: binding.constraints.long_running == Some(true),
            cancellable: binding.constraints.cancellable == Some(true),
            max_duration_ms: binding.constraints.max_duration_ms,
            idempotent: binding.guards.idempotent == Some(true),
            requires_permit: binding.requires_permit,
            interlocks: gates.map(|interlock| interlock.id.clone()).collect(),
            guards: binding.guards.clone(),
            safe_inputs: device.safe_inputs(binding),
            effects: effects.map(|kind| catalogue::effect(kind, risk)).collect(),
            budgets: if purpose.is_stop() {
                Vec::new()
            } else {
                envelope.budgets.clone()
            },
            envelope,
            input_schema: compile("input_schema", &binding.input_schema)?,
            output_schema: compile("output_schema", &binding.output_schema)?,
            patches: patched.map(|resource| Field::of(&resource.state_schema)),
            needs_limit_on_every_number: device.mode.is_physical() && risk >= RiskClass::R1,
        })
    }
}
