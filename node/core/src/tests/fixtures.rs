//! The test device, its callers and their commands. The runtime's tests use this file too.

use std::time::Duration;

use fabric_envelope::contract::Contract;
use fabric_envelope::site_limits::Overlay;
use fabric_proto::bench::{Actor, Command};
use fabric_schemas::manifest::Description;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, SessionId, StopId, Timestamp};
use serde_json::{Value, json};

use super::Rules;

pub const DEVICE: &str = "mhs://lab/b1/device";
pub const DOSE: &str = "x-cap.test.dose.v1";
/// Far longer than anything should take.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The test device, after `edit`. Its binding 0 writes `level`; its binding 1 doses.
pub fn describe(edit: impl FnOnce(&mut Value)) -> Description {
    let mut device: Value = serde_json::from_str(include_str!("device.json")).unwrap();
    edit(&mut device);
    serde_json::from_value(device).unwrap()
}

pub fn as_hardware(device: &mut Value) {
    device["mode"] = "hardware".into();
    device["fidelity"] = Value::Null;
}

/// Adds the switch `on`, which is off in the safe state, and has the door guard every write.
pub fn as_heater(device: &mut Value) {
    device["resources"][0]["state_schema"]["properties"]["on"] = json!({ "type": "boolean" });
    device["capabilities"][0]["x-fabric"]["readback"]["on"] = json!({});
    device["safety"]["interlocks"][0]["required_for"] = json!([DOSE, CapabilityId::CONFIGURE]);
    device["x-fabric"]["safe_values"] = json!({ "main": { "on": false } });
}

pub fn rules(description: Description, armed: bool) -> Rules {
    let contract = Contract::compile(description, &Overlay::default()).unwrap();
    Rules::new(contract, armed)
}

pub fn agent() -> Principal {
    Principal::new("agent:a", PrincipalKind::Agent)
}

pub fn operator() -> Principal {
    Principal::new("operator:o", PrincipalKind::Operator)
}

pub fn order() -> StopOrder {
    StopOrder {
        id: StopId::generate(),
        command_id: CommandId::generate(),
        principal: agent(),
        session_id: SessionId::transient(),
        labels: Default::default(),
        reason: "a test".into(),
        ordered_at: Timestamp::default(),
        only: None,
    }
}

pub fn command_of(by: Actor, class: &'static str, input: Value) -> Command {
    Command {
        by,
        device_id: DeviceId::literal(DEVICE),
        command_id: CommandId::generate(),
        capability_id: CapabilityId::literal(class),
        resource: None,
        input,
        ramp: None,
        expected_revision: None,
        permit_id: None,
        lease: None,
        trace_id: None,
        traceparent: None,
        extensions: Vec::new(),
        clearance: Default::default(),
    }
}

/// The status, and `details.reason` if there is one, or else the code.
pub fn verdict(receipt: &Receipt) -> (Status, &str) {
    let cause = receipt.error.as_ref().map_or("", |error| {
        let reason = error.details.get("reason").and_then(Value::as_str);
        reason.unwrap_or(error.code.as_str())
    });
    (receipt.status, cause)
}

pub fn reason(safe_state: &Receipt) -> &str {
    safe_state.vendor.fabric.input["reason"].as_str().unwrap()
}

pub const INTERRUPTED: (Status, &str) = (Status::Rejected, "interrupted");
pub const COMPLETED: (Status, &str) = (Status::Completed, "");
