//! What a model is told to do next. It names only tools, since a model can call nothing else.

use std::collections::BTreeMap;

use fabric_facade::methods::{MethodId, PlanState};
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, CommandId, DeviceId, MhsError};
use schemars::JsonSchema;
use serde::Deserialize;

/// For each method or command that a remedy may name, the tool that does the same.
const TOOLS_FOR_METHODS: [(&str, &str); 15] = [
    (MethodId::MakeSafe.name(), "mhs__safe"),
    ("labfabric safe", "mhs__safe"),
    (MethodId::ListDevices.name(), "mhs__devices"),
    (MethodId::GetDevice.name(), "mhs__inspect"),
    (MethodId::GetSchema.name(), "mhs__inspect"),
    (MethodId::ReadResource.name(), "mhs__read"),
    (MethodId::GetSafetyStatus.name(), "mhs__safety"),
    (MethodId::RequestPermit.name(), "mhs__approval"),
    (MethodId::EmergencyStop.name(), "mhs__estop"),
    (MethodId::GetOperation.name(), "mhs__operations"),
    (MethodId::ListOperations.name(), "mhs__operations"),
    (MethodId::GetCommand.name(), "mhs__outcome"),
    (MethodId::ReconcileCommand.name(), "mhs__outcome"),
    ("labfabric plan list", "mhs__plans"),
    ("labfabric plan show", "mhs__plans"),
];

/// The `output` of a plan's receipt.
#[derive(Deserialize, JsonSchema)]
pub struct Plan {
    name: String,
    state: PlanState,
    waits_for: Option<String>,
    child_receipts: Vec<Child>,
}

#[derive(Deserialize, JsonSchema)]
struct Child {
    step: String,
    device_id: DeviceId,
    command_id: CommandId,
    status: Status,
}

impl Plan {
    /// The id of the last command that completed on each device.
    pub fn last_commands(&self) -> BTreeMap<&DeviceId, CommandId> {
        let steps = self.child_receipts.iter();
        let done = steps.filter(|it| it.status == Status::Completed);
        done.map(|it| (&it.device_id, it.command_id)).collect()
    }

    pub fn heading(&self, status: Status) -> String {
        let state = format!("{}: the plan {}.", self.state, self.name);
        if status == Status::Completed || status.is_in_progress() {
            return state;
        }
        let steps = self.child_receipts.iter();
        let (done, other): (Vec<_>, Vec<_>) = steps.partition(|it| it.status == Status::Completed);
        let last = other
            .last()
            .map(|it| format!(", and step `{}` is {}", it.step, it.status));
        format!(
            "The plan did not finish: {} of its commands completed{}. {state}",
            done.len(),
            last.unwrap_or_default()
        )
    }

    /// None if there is no more to say than the plan's error does.
    pub fn next(&self) -> Option<String> {
        Some(match self.state {
            PlanState::Queued => format!(
                "It has not begun: {}. It waits for a lease of your own too, until mhs__lease releases that.",
                self.waits_for.as_ref()?
            ),
            PlanState::AwaitingApproval => "A person must approve it, so tell one.".into(),
            PlanState::AwaitingDecision => {
                "A person must decide how it goes on, so tell one.".into()
            }
            PlanState::AwaitingPerson => {
                "A person must do a step and confirm it, so tell one.".into()
            }
            PlanState::Paused => "It goes on once it is resumed.".into(),
            PlanState::Unknown => {
                let step = (self.child_receipts.iter()).find(|it| it.status == Status::Unknown)?;
                format!(
                    "{}: it has ended, and step `{}` may have acted. mhs__outcome finds out, \
                     with the device_id {} and the command_id {}.",
                    Code::OutcomeUnknown,
                    step.step,
                    step.device_id.path(),
                    step.command_id
                )
            }
            _ => return None,
        })
    }
}

/// The code first (TPT-039), and last the way forward.
pub fn describe_error(error: &MhsError) -> String {
    if error.has_reason(INTERRUPTED) {
        return interruption(error);
    }
    let next = match error.code {
        Code::ApprovalRequired | Code::PermitInvalid => {
            "Switching off needs no approval: use mhs__safe."
        }
        Code::OutcomeUnknown if error.details.contains_key("plan_id") => {
            "mhs__plans shows whether it was submitted, by the plan_id."
        }
        Code::OutcomeUnknown => "mhs__outcome finds out, by the command_id.",
        Code::EstopEngaged => "Only a person can reset a stop; mhs__safety shows if one holds.",
        Code::DeviceBusy => "If the work is yours, mhs__operations follows it.",
        Code::LeaseConflict if error.has_reason("lease_ended") => {
            "Commands carry the old lease until mhs__lease acquires another or releases it."
        }
        _ => "",
    };
    let message = format!("{}: {}.", error.code, error.message.trim_end_matches('.'));
    let remedy = remedy(error);
    let parts = [message.as_str(), &remedy, next].into_iter();
    Vec::from_iter(parts.filter(|part| !part.is_empty())).join(" ")
}

/// The refusal is not about the command that gets it, which a model would otherwise try to mend.
fn interruption(error: &MhsError) -> String {
    format!(
        "{}: an output of yours was cut. {}. What relied on it may be spoiled, so tell a person. \
         This refusal only brings that news, once: check the device, then call again.",
        error.code,
        error.message.trim_end_matches('.')
    )
}

/// Empty if it asks for a method that no tool stands for.
fn remedy(error: &MhsError) -> String {
    if error.has_reason("plan_invalid") {
        return "Correct the plan. mhs__plan_preflight with no plan gives its language.".into();
    }
    if error.code == Code::OutcomeUnknown && error.details.contains_key("plan_id") {
        return "A repeat with the same command_id never starts a second plan.".into();
    }
    let mut remedy = error.remediation.clone();
    for (method, tool) in TOOLS_FOR_METHODS {
        remedy = remedy.replace(method, tool);
    }
    if MethodId::ALL.iter().any(|it| remedy.contains(it.name())) {
        remedy.clear();
    }
    remedy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_remedy_asks_a_model_to_call_a_method() {
        for code in Code::KNOWN {
            let said = describe_error(&MhsError::new(code.clone(), "no"));
            assert!(
                !said.contains("`mhs.") && !said.contains("`x-fabric."),
                "{said}"
            );
        }
    }
}
