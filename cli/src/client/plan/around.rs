//! What a person should know beside a plan: its twin, what it leaves on, and the plans that wait.

use fabric_facade::client::Client;
use fabric_facade::decode;
use fabric_plan::PlanId;
use fabric_schemas::manifest::WhenAbandoned;
use fabric_schemas::owner::OutputState;
use fabric_schemas::{Code, DeviceId, MhsError};
use serde_json::{Value, json};

use super::shown;
use crate::client::access::items;
use crate::client::directory;
use crate::client::output::{self, word};

/// Those that the caller may see, newest first.
async fn under_way(client: &Client) -> Result<Vec<Value>, MhsError> {
    let answer = client.call("x-fabric.plans.list", json!({})).await?;
    let plans = items(&answer["plans"]).iter();
    Ok((plans.filter(|it| it["ended_at"].is_null()).cloned()).collect())
}

/// The plans that go on only once a person acts: all, or those that use one of `devices`.
pub async fn waiting_for_people(
    client: &Client,
    devices: Option<&[DeviceId]>,
) -> Result<Vec<Value>, MhsError> {
    let mut plans = match under_way(client).await {
        // A bench's own endpoint has no plans, and some tokens may see none.
        Err(error) if error.code == Code::MethodNotFound || error.code.area() == "AUTH" => {
            Vec::new()
        }
        plans => plans?,
    };
    plans.retain(|plan| {
        let is_used = |id: &DeviceId| items(&plan["device_ids"]).contains(&json!(id));
        let state = plan["state"].as_str();
        matches!(
            state,
            Some("paused" | "awaiting_approval" | "awaiting_decision")
        ) && devices.is_none_or(|devices| devices.iter().any(is_used))
    });
    Ok(plans)
}

pub fn show_waiting(plans: &[Value]) {
    if plans.is_empty() {
        return;
    }
    output::line("");
    let row = |plan: &Value| {
        let [id, name, principal, state] =
            ["plan_id", "name", "principal", "state"].map(|key| word(&plan[key]));
        [id, name, principal, state, shown::waiting(plan)]
    };
    let header = ["PLAN", "NAME", "PRINCIPAL", "STATE", "WAITS"];
    output::table(header, plans.iter().map(row));
}

/// Warns of an earlier run of the same document by the same principal that has not ended.
pub async fn note_twin(client: &Client, id: PlanId) {
    let plans = under_way(client).await.unwrap_or_default();
    let mut from_this = plans.iter().skip_while(|it| it["plan_id"] != json!(id));
    let Some(this) = from_this.next() else {
        return;
    };
    let is_same = |it: &&Value| {
        ["composition_digest", "principal"]
            .iter()
            .all(|key| it[key] == this[key])
    };
    if let Some(twin) = from_this.filter(is_same).last() {
        let other = word(&twin["plan_id"]);
        let state = if twin["state"] == "queued" {
            "queued"
        } else {
            "running"
        };
        output::note(format!(
            "warning: the same plan is already {state} as {other}. This is another \
             run of it; `labfabric plan cancel {id}` cancels this one."
        ));
    }
}

/// Names the outputs that stay on although their plan has been cut short.
pub async fn note_held(client: &Client, plan: &Value) {
    let state = plan["state"].as_str();
    if !matches!(state, Some("ending" | "cancelled" | "failed" | "unknown")) {
        return;
    }
    let devices: Vec<DeviceId> = decode(&plan["device_ids"]).unwrap_or_default();
    let statuses = client.survey().await;
    for device in &devices {
        let on = statuses.get(device).and_then(|it| it.output.as_ref());
        let is_its_own = on.is_some_and(|on| {
            on.state != OutputState::SwitchingOff && json!(on.labels)["plan"] == plan["plan_id"]
        });
        if is_its_own
            && let Ok(manifest) = directory::manifest(client, device).await
            && manifest.description.fabric.when_abandoned == WhenAbandoned::Hold
        {
            let device = device.path();
            let until = (manifest.description.watchdog_ms)
                .map(|ms| format!(" until its {ms} ms watchdog runs out"))
                .unwrap_or_default();
            output::note(format!(
                "{device} STAYS ON{until}, because it has `when_abandoned = \"hold\"`; \
                 `labfabric safe {device}` switches it off."
            ));
        }
    }
}
