//! The methods for plans, and the command that a step becomes.

mod decide;
mod gates;
mod placeholders;
mod question;
mod resolve;
mod steering;
mod view;

use fabric_control_core::runner::StepCommand;
use fabric_control_core::state::PlanSpec;
use fabric_facade::methods::SendCommand;
use fabric_schemas::PermitId;

pub use self::decide::Decisions;
pub use self::gates::add_approval;
pub use self::resolve::ResolvedPlan;
pub use self::steering::Plans;
pub(crate) use self::view::may_see;

/// A step as its plan's caller would have sent it, under the plan's lease if it needs that.
pub fn step_as_command(
    spec: &PlanSpec,
    step: StepCommand,
    permit: Option<PermitId>,
) -> SendCommand {
    let (device, class) = (&step.device_id, &step.capability_id);
    let resource = step.resource.as_ref();
    SendCommand {
        permit_id: permit.map(|id| id.to_string()),
        lease: (spec.acted_on.contains(device)).then(|| spec.lease.to_string()),
        ramp: step.ramp,
        trace_id: Some(spec.id.to_string()),
        ..SendCommand::new(device, class, resource, step.input, step.command_id)
    }
}
