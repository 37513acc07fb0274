//! Stops: the order that travels, and the receipt that sums up a stop of several devices.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::manifest::Mode;
use crate::principal::Principal;
use crate::receipt::{DeviceStop, Effect, Receipt, ReceiptSubject, Status, StopSummary};
use crate::secrets::redact;
use crate::time::millis;
use crate::{
    CapabilityId, Code, CommandId, DeviceId, EndpointId, Labels, MhsError, Name, SessionId, StopId,
    Timestamp,
};

/// The longest reason that a stop keeps.
pub const MAX_REASON_CHARS: usize = 500;

/// A caller's reason as the record keeps it. A stop is never refused for a bad reason, so the text
/// is repaired instead.
pub fn recordable_reason(given: &str) -> String {
    crate::json::abridge(&redact(given), MAX_REASON_CHARS - 1)
}

/// One stop. A bench latches once for each `id`, however often the order arrives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StopOrder {
    pub id: StopId,
    pub command_id: CommandId,
    pub principal: Principal,
    pub session_id: SessionId,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    pub reason: String,
    pub ordered_at: Timestamp,
    /// Set on a stop of one device that the cluster keeps, because its bench's disk did not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<DeviceId>,
}

impl StopOrder {
    /// A stop that belongs to no caller's session.
    pub fn new(principal: Principal, reason: &str, ordered_at: Timestamp) -> Self {
        Self {
            id: StopId::generate(),
            command_id: CommandId::generate(),
            principal,
            session_id: SessionId::transient(),
            reason: reason.to_owned(),
            ordered_at,
            labels: Labels::default(),
            only: None,
        }
    }

    pub fn concerns(&self, bench: &Name) -> bool {
        (self.only.as_ref()).is_none_or(|device| device.bench().as_ref() == Some(bench))
    }

    /// The act that this order is on one device.
    pub fn act(&self, endpoint_id: EndpointId, device_id: DeviceId, mode: Mode) -> ReceiptSubject {
        ReceiptSubject {
            endpoint_id,
            device_id,
            mode,
            principal: self.principal.clone(),
            session_id: self.session_id.clone(),
            labels: self.labels.clone(),
            command_id: self.command_id,
            capability_id: CapabilityId::literal(CapabilityId::ESTOP),
            resource: None,
            input: json!({ "reason": self.reason }),
        }
    }
}

/// The effect that every stop's receipt lists (SAFE-044).
pub fn stop_effect(summary: String) -> Effect {
    Effect {
        kind: "safety.estop".to_owned(),
        summary,
        reversible: false,
        severity: Default::default(),
        irreversible_reason: Some("interrupted work does not resume".to_owned()),
    }
}

/// Completes `receipt` as the summary of a stop of `devices`: `completed` only if each was.
pub fn summarise(receipt: &mut Receipt, stop_id: StopId, devices: Vec<DeviceStop>, took: Duration) {
    let failed: Vec<&str> = devices
        .iter()
        .filter(|device| device.status != Status::Completed)
        .map(|device| device.device_id.path())
        .collect();
    let stopped = devices.len() - failed.len();
    receipt.status = if failed.is_empty() {
        Status::Completed
    } else {
        Status::Failed
    };
    receipt.error = failed.first().map(|first| {
        let message = format!(
            "{} of {} devices did not confirm their safe state, first {first}",
            failed.len(),
            devices.len(),
        );
        MhsError::new(Code::SafeStateUnreached, message).reason("devices_unconfirmed")
    });
    receipt.output = Some(summary_output(&devices, failed.is_empty(), took));
    receipt.effects = vec![stop_effect(format!(
        "{stopped} of {} devices stopped",
        devices.len()
    ))];
    receipt.ended_at = Some(receipt.accepted_at.plus(took));
    receipt.vendor.fabric.stop_id = Some(stop_id);
    receipt.vendor.estop = Some(StopSummary {
        scope: "all_devices".to_owned(),
        devices,
    });
}

fn summary_output(devices: &[DeviceStop], all_safe: bool, took: Duration) -> Value {
    let is_latched = |device: &DeviceStop| device.receipt_id.is_some() || device.error.is_none();
    json!({
        "estop": "engaged",
        "latched": devices.iter().all(is_latched),
        "latency_ms": millis(took),
        "safe_state_achieved": all_safe,
    })
}
