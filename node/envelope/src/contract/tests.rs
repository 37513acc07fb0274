mod checks;
mod envelopes;
mod mistakes;
mod serving;

use serde::Deserialize;
use serde_json::json;

use super::*;

const MOVE: &str = "x-cap.test.move.v1";
const PUMP: &str = "cap.actuation.pump.v1";
const STOP: &str = "cap.motion.stop.v1";
const WRITE: &str = CapabilityId::CONFIGURE;

/// Changes to a description: each sets the value at a JSON pointer, or with null removes it.
type Edits = Value;

/// Compiles `tests/device.toml`, edited, under one device's site limits (or null).
fn compile(edits: &Edits, site_limits: &Value) -> Result<Contract, MhsError> {
    let mut device: Value = toml::from_str(include_str!("tests/device.toml")).unwrap();
    for (pointer, value) in edits.as_object().unwrap() {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        match device.pointer_mut(parent).expect(pointer) {
            Value::Array(items) if key == "-" => items.push(value.clone()),
            Value::Object(members) if value.is_null() => drop(members.remove(key)),
            parent => parent[key] = value.clone(),
        }
    }
    let overlay = Option::<Overlay>::deserialize(site_limits).unwrap();
    Contract::compile(
        Description::deserialize(device).unwrap(),
        &overlay.unwrap_or_default(),
    )
}

fn edited(edits: Edits) -> Contract {
    compile(&edits, &Value::Null).unwrap()
}

fn at_site(site_limits: Value) -> Result<Contract, MhsError> {
    compile(&json!({}), &site_limits)
}

fn plain() -> Contract {
    edited(json!({}))
}

/// The same device, as hardware, with further edits.
fn hardware(mut edits: Edits) -> Edits {
    edits["/mode"] = json!("hardware");
    edits["/fidelity"] = Value::Null;
    edits
}

fn binding<'a>(contract: &'a Contract, capability: &str) -> &'a BindingContract {
    contract
        .resolve(&capability.parse().unwrap(), None)
        .unwrap()
}

fn refusal(contract: &Contract, capability: &str, input: Value) -> MhsError {
    binding(contract, capability).check(input).unwrap_err()
}

fn manifest(contract: &Contract) -> Manifest {
    contract.manifest(
        DeviceId::literal("mhs://demo/b1/rig"),
        InstanceId::from_u128(1),
    )
}
