//! What a plan's steps need of their devices.

use fabric_access::Caller;
use fabric_proto::bench::CommandRef;
use fabric_schemas::manifest::{Binding, Manifest};
use fabric_schemas::owner::Recipient;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::{CapabilityId, DeviceId, ResourceId};
use serde_json::Value;

use super::{Attempt, PlanSpec, State};

pub fn find_binding<'a>(
    device: &'a Manifest,
    class: &CapabilityId,
    resource: Option<&ResourceId>,
) -> Option<&'a Binding> {
    let mut bindings = device.description.capabilities.iter();
    bindings.find(|it| it.capability_id == *class && Some(&it.resource) == resource)
}

/// How many operators must approve a command. Switching off needs nobody.
pub fn approvers_needed(
    caller: &Caller,
    device: &Manifest,
    binding: &Binding,
    input: Option<&Value>,
) -> u8 {
    let description = &device.description;
    if input.is_some_and(|it| description.safe_inputs(binding).switches_off(it)) {
        return 0;
    }
    let has_effect = Purpose::of(description, &binding.capability_id) == Purpose::Effect;
    let by_device = u8::from(has_effect && binding.requires_permit);
    caller.approvers(device, binding).max(by_device)
}

impl PlanSpec {
    /// None for a wait.
    pub fn command_of(&self, attempt: &Attempt) -> Option<CommandRef> {
        Some(CommandRef {
            principal: self.session.principal.clone(),
            device_id: self.plan.steps[attempt.at.step].device()?.clone(),
            command_id: attempt.command_id?,
        })
    }

    /// The plan, as the owner of the outputs that it switches on.
    pub(crate) fn as_owner(&self) -> Recipient {
        Recipient {
            principal: self.session.principal.id.clone(),
            client: Some(self.session.id.to_string()),
        }
    }

    /// The devices on which it may have left something on.
    pub(crate) fn devices_with_outputs(&self, state: &State) -> impl Iterator<Item = &DeviceId> {
        self.acted_on.iter().filter(|id| {
            let device = state.directory.get(*id);
            device.is_none_or(|it| it.description.has_stop_path())
        })
    }
}
