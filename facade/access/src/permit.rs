//! Asking an operator, and the permit that carries the answer to a bench.

use std::collections::BTreeMap;

use fabric_schemas::catalogue::UNIT;
use fabric_schemas::chain::Link;
use fabric_schemas::manifest::{Binding, Manifest, Mode, RiskClass};
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::{ApprovalEntry, ConsentMethod, Receipt, input_digest};
use fabric_schemas::{
    CapabilityId, DeviceId, Digest, PermitId, ResourceId, SessionId, Timestamp, json,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Caller, Holder};

/// The longest life of a permit (SAFE-033).
pub const MAX_PERMIT_TTL_S: u64 = 300;
/// An operator must be able to read all that is being approved.
pub const MAX_APPROVED_INPUT_BYTES: usize = 16 * 1024;

/// The member of a receipt's `x-vendor` that holds [`Permit::counts_as`]. The specification leaves
/// no room for it in `approvals`.
pub const APPROVERS_COUNT_AS: &str = "approvers_count_as";

/// Exactly what an approval or a permit is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PermitSubject {
    pub principal: String,
    /// Absent if what is asked for is a session on R3 equipment.
    pub session_id: Option<SessionId>,
    pub device_id: DeviceId,
    pub capability_id: CapabilityId,
    pub resource: Option<ResourceId>,
    pub input_digest: Digest,
    /// How often the device had been stopped. One more stop voids it.
    pub stop_epoch: u64,
}

/// A request for a permit, with what an operator is shown of it (SAFE-037).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PermitRequest {
    #[serde(flatten)]
    pub subject: PermitSubject,
    pub input: Value,
    pub summary: String,
    pub hazards: Vec<String>,
    pub mode: Mode,
    pub risk_class: RiskClass,
    /// How many different people must approve. With none, a grant is enough.
    pub approvers: u8,
    /// The id of the grant that lets the principal ask.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grant: Option<String>,
    /// The person who asks. Absent for an agent or a service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requester: Option<Holder>,
}

impl PermitRequest {
    /// For one command of `binding`, on a device that has been stopped `stop_epoch` times.
    pub fn for_command(
        caller: &Caller,
        session: &SessionId,
        device: &Manifest,
        binding: &Binding,
        input: Value,
        stop_epoch: u64,
    ) -> Self {
        let (device_id, class) = (&device.device_id, &binding.capability_id);
        // Switching off needs no permit, so whoever asks for one anyway waits for nobody.
        let approvers = match device.description.safe_inputs(binding).switches_off(&input) {
            true => 0,
            false => (caller.approvers(device, binding)).max(binding.requires_permit.into()),
        };
        let grant = caller.rule(binding.required_right(), device_id, class);
        Self {
            subject: PermitSubject {
                principal: caller.principal.id.clone(),
                session_id: Some(session.clone()),
                device_id: device_id.clone(),
                capability_id: class.clone(),
                resource: Some(binding.resource.clone()),
                input_digest: input_digest(class, Some(&binding.resource), &input),
                stop_epoch,
            },
            summary: describe_call(&caller.principal, device, binding, &input),
            input,
            hazards: binding.semantics.hazards.clone(),
            mode: device.description.mode,
            risk_class: binding.semantics.risk_class.unwrap_or_default(),
            approvers,
            grant: grant.map(|rule| rule.id.clone()),
            requester: caller.requester(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Permit {
    pub id: PermitId,
    /// Rises across the facility. A bench spends it by this number.
    pub serial: u64,
    pub subject: PermitSubject,
    pub expires_at: Timestamp,
    pub approvals: Vec<ApprovalEntry>,
    /// For each approver whose token an operator issued, the person whom it counts as.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub counts_as: BTreeMap<String, String>,
}

impl Permit {
    /// Writes into a receipt who approved it.
    pub fn note_in(&self, receipt: &mut Receipt) {
        receipt.approvals.clone_from(&self.approvals);
        if !self.counts_as.is_empty() {
            let people = json::to_value(&self.counts_as);
            (receipt.vendor.other).insert(APPROVERS_COUNT_AS.to_owned(), people);
        }
    }

    /// How many people approved it.
    pub fn approvers(&self) -> usize {
        let approvals = self.approvals.iter();
        approvals
            .filter(|it| it.method != ConsentMethod::PolicyRule)
            .count()
    }
}

/// A permit as it was issued, with the link of its receipt (SAFE-035).
#[derive(Clone, Debug)]
pub struct IssuedPermit {
    pub permit: Permit,
    pub evidence: Option<Link>,
}

/// What a call would do, with every value of its input and that value's unit.
pub fn describe_call(
    by: &Principal,
    device: &Manifest,
    binding: &Binding,
    input: &Value,
) -> String {
    let what = (binding.semantics.summary.as_deref())
        .or(binding.title.as_deref())
        .unwrap_or(binding.capability_id.as_str());
    let mut values = Vec::new();
    let schema = binding.input_schema.as_ref().unwrap_or(&Value::Null);
    list_values("", input, schema, &mut values);
    let values = match values.is_empty() {
        true => "no input".to_owned(),
        false => values.join(", "),
    };
    format!(
        "{} asks to use `{}` of {} ({}) with {values}. {what}",
        by.id,
        binding.resource,
        device.description.display_name,
        device.device_id.path(),
    )
}

/// Text stays in JSON's quotes, so that a value cannot pass for the words around it.
fn list_values(path: &str, value: &Value, schema: &Value, values: &mut Vec<String>) {
    let is_plain = |name: &str| name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    match value {
        Value::Object(members) if path.is_empty() || !members.is_empty() => {
            for (name, member) in members {
                let shown = if is_plain(name) {
                    name.clone()
                } else {
                    json::canonical(name)
                };
                let path = if path.is_empty() {
                    shown
                } else {
                    format!("{path}.{shown}")
                };
                list_values(&path, member, &schema["properties"][name], values);
            }
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            for (index, item) in items.iter().enumerate() {
                list_values(&format!("{path}[{index}]"), item, &schema["items"], values);
            }
        }
        _ => {
            let unit = schema[UNIT].as_str().or(schema["items"][UNIT].as_str());
            let unit = unit
                .filter(|unit| *unit != "1")
                .map(|unit| format!(" {unit}"));
            let (value, unit) = (json::canonical(value), unit.unwrap_or_default());
            values.push(format!("{path} = {value}{unit}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_value_is_shown_with_its_unit_and_text_stays_in_quotes() {
        let step = json!({"properties": {"volume": {UNIT: "uL"}}});
        let schema =
            json!({"properties": {"at": {"items": {UNIT: "mm"}}, "steps": {"items": step}}});
        let input = json!({
            "at": [1, 2.5], "note": "x, power = 0 mW", "power = 0, y": 1, "steps": [{"volume": 5}],
        });
        let mut values = Vec::new();
        list_values("", &input, &schema, &mut values);
        let expected = [
            "at = [1,2.5] mm",
            r#"note = "x, power = 0 mW""#,
            r#""power = 0, y" = 1"#,
            "steps[0].volume = 5 uL",
        ];
        assert_eq!(values, expected);
    }
}
