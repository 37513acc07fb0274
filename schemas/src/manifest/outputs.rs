//! What a description says of a device's outputs: their safe values, and what switches them off.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Binding, Description};
use crate::{CapabilityId, Object};

/// What becomes of an output whose owner has gone without leaving it on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenAbandoned {
    #[default]
    Safe,
    /// For an incubator or a freezer, where going on is what is safe.
    Hold,
}

impl WhenAbandoned {
    pub fn is_safe(&self) -> bool {
        *self == Self::Safe
    }
}

/// Equality in which 0 and 0.0 are one number.
pub fn same_value(a: &Value, b: &Value) -> bool {
    match a.as_f64().zip(b.as_f64()) {
        Some((a, b)) => a == b,
        None => a == b,
    }
}

/// The safe values of one binding's input fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SafeInputs(Object);

impl SafeInputs {
    /// Whether it sets something, and all that it sets to its safe value.
    pub fn switches_off(&self, input: &Value) -> bool {
        input.as_object().is_some_and(|fields| {
            !fields.is_empty() && self.made_safe(fields).count() == fields.len()
        })
    }

    pub fn made_safe<'a>(&'a self, input: &'a Object) -> impl Iterator<Item = &'a String> {
        self.fields(input, true)
    }

    pub fn switched_on<'a>(&'a self, input: &'a Object) -> impl Iterator<Item = &'a String> {
        self.fields(input, false)
    }

    fn fields<'a>(&'a self, input: &'a Object, is_safe: bool) -> impl Iterator<Item = &'a String> {
        let is_wanted = move |(field, sent): &(&String, &Value)| {
            (self.0.get(*field)).is_some_and(|safe| same_value(safe, sent) == is_safe)
        };
        input.iter().filter(is_wanted).map(|(field, _)| field)
    }
}

impl Description {
    /// Whether a stop does anything to it. If not, it has no output that could be left on.
    pub fn has_stop_path(&self) -> bool {
        let (estop, safe_state) = (&self.safety.estop, &self.safety.safe_state);
        !self.fabric.only_measures && (estop.native.is_some() || !safe_state.achieved_by.is_empty())
    }

    pub fn safe_inputs(&self, binding: &Binding) -> SafeInputs {
        let Some(safe) = self.fabric.safe_values.get(&binding.resource) else {
            return SafeInputs::default();
        };
        if binding.capability_id == CapabilityId::CONFIGURE {
            return SafeInputs(safe.clone());
        }
        // An action's input sets the state field that is read back for it.
        let inputs = binding.guards.readback.iter();
        let inputs = inputs.filter_map(|(input, readback)| {
            let shown = readback.state_field.as_ref().unwrap_or(input);
            Some((input.clone(), safe.get(shown)?.clone()))
        });
        SafeInputs(inputs.collect())
    }
}
