//! Simulated devices that live inside the bench's process.
//!
//! Each is a model in Rust beside its description in TOML. A model changes only under its one
//! lock, and looks at cancellation while it holds it, so no actuation can follow a stop.

mod laser;
mod register;
mod stage;
#[cfg(test)]
mod tests;
mod thermo;
mod world;

use std::sync::Arc;
use std::time::Duration;

use fabric_envelope::contract::Checked;
use fabric_schemas::manifest::{Description, Provenance};
use fabric_schemas::{Code, ResourceId, json};
use serde::Serialize;
use serde_json::Value;

use crate::faults::{Fault, Injection};
use crate::{Driver, DriverError, Execution, Sample};

pub const KINDS: &[&str] = &["register", "fuse", "laser", "stage", "thermo", "world"];

/// How long a device whose reply was lost is waited for.
const REPLY_TIMEOUT: Duration = Duration::from_millis(500);

/// A new device of one of the [`KINDS`].
pub fn build(kind: &str) -> Option<Arc<dyn Driver>> {
    Some(match kind {
        "register" => Arc::new(register::Register::new()),
        "fuse" => Arc::new(register::Register::fused()),
        "laser" => Arc::new(laser::Laser::new()),
        "stage" => Arc::new(stage::Stage::new()),
        "thermo" => Arc::new(thermo::Thermo::new()),
        "world" => Arc::new(world::World::new()),
        _ => return None,
    })
}

fn describe(toml: &str) -> Description {
    let mut description: Description = toml::from_str(toml).expect("a built-in description parses");
    description.provenance = Some(Provenance {
        adapter_id: Some("labfabric.virtual_lab".to_owned()),
        generated_by: Some("labfabric".to_owned()),
        evidence: Vec::new(),
    });
    description
}

fn with_fault_hook(mut description: Description) -> Description {
    let resources = description.resources.iter();
    let hooks = resources.map(|resource| Injection::binding(resource.resource_id.clone()));
    description.capabilities.extend(hooks);
    description
}

/// The reading of a device that has one resource.
fn sample(
    device: &Description,
    resource: &ResourceId,
    state: &impl Serialize,
) -> Result<Sample, DriverError> {
    match json::to_value(state) {
        Value::Object(state) if device.resource(resource).is_some() => Ok(state.into()),
        _ => Err(DriverError::Failed(
            Code::ResourceUnknown,
            format!("the device has no resource {resource}"),
        )),
    }
}

/// To be asked under the model's lock, just before acting.
fn may_act(execution: &Execution) -> Result<(), DriverError> {
    if execution.is_cancelled() {
        return Err(DriverError::Cancelled);
    }
    Ok(())
}

/// For a command that was checked against some other device's contract.
fn foreign(command: &Checked) -> DriverError {
    DriverError::Invalid(format!(
        "this device cannot carry out that {}",
        command.capability_id()
    ))
}

/// What a fault makes of the reply to a command that has been sent.
async fn await_reply(fault: Option<Fault>, execution: &Execution) -> Result<(), DriverError> {
    match fault {
        None | Some(Fault::Stuck) => Ok(()),
        Some(Fault::GarbledReply) => Err(DriverError::Unknown(
            "the device's reply made no sense".to_owned(),
        )),
        Some(Fault::LostReceipt | Fault::LostCommand | Fault::LateReply) => {
            let waited = tokio::time::timeout(REPLY_TIMEOUT, execution.cancelled()).await;
            Err(DriverError::Unknown(match waited {
                Ok(()) => "it was cancelled before the device replied".to_owned(),
                Err(_) => format!(
                    "the device did not reply within {} ms",
                    REPLY_TIMEOUT.as_millis()
                ),
            }))
        }
    }
}
