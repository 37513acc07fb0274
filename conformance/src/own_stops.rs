//! The suite resets only the stops that it made, and none that anybody has repeated since.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::verdict::{NotPassed, Step};
use crate::wire::{Answer, DEADLINE_MS, Wire, text};

/// For each device, what its status said of the suite's latest stop.
#[derive(Default)]
pub struct OwnStops(Mutex<HashMap<String, Value>>);

impl OwnStops {
    /// Sends a stop with `params`, unless their device is stopped already.
    pub async fn stop(&self, wire: &Wire, params: Value) -> Step<Answer> {
        let device = params["device_id"].clone();
        let before = latch(wire, &device).await?;
        if before["engaged"] == true {
            return Err(foreign(&device));
        }
        let answer = wire.ask_verbatim("mhs.safety.estop", params).await?;
        let after = latch(wire, &device).await?;
        // Where an endpoint counts stops, the count shows whether another came in between.
        if after["epoch"].as_u64() == before["epoch"].as_u64().map(|epoch| epoch + 1) {
            self.0.lock().insert(text(&device).to_owned(), mark(&after));
        }
        Ok(answer)
    }

    pub async fn allow_reset(&self, wire: &Wire, device: &Value) -> Step {
        let now = latch(wire, device).await?;
        match now["engaged"] == false || self.0.lock().get(text(device)) == Some(&mark(&now)) {
            true => Ok(()),
            false => Err(foreign(device)),
        }
    }
}

async fn latch(wire: &Wire, device: &Value) -> Step<Value> {
    let params = json!({"device_id": device, "deadline_ms": DEADLINE_MS});
    let status = wire.ask_verbatim("mhs.safety.status", params).await?;
    let status = status.map_err(|_| NotPassed::Blocked(format!("{device} gave no safety status")));
    Ok(status?["estop"].take())
}

fn mark(latch: &Value) -> Value {
    json!([latch["epoch"], latch["engaged_at"], latch["reason"]])
}

fn foreign(device: &Value) -> NotPassed {
    let device = text(device);
    NotPassed::Blocked(format!(
        "somebody else has stopped {device}, and the suite resets only its own stops"
    ))
}
