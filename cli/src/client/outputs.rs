//! What is on, whose it is, and until when, as a person reads it.

use std::collections::BTreeMap;

use fabric_facade::client::Client;
use fabric_schemas::DeviceId;
use fabric_schemas::owner::{OutputState, OutputStatus};
use serde::Deserialize;
use serde_json::{Value, json};

/// A listing does not wait longer for a silent bench.
const SURVEY_DEADLINE_MS: u64 = 2000;

/// The output of each device whose bench answers. None is a device that is off.
pub async fn survey(client: &Client) -> BTreeMap<DeviceId, Option<OutputStatus>> {
    #[derive(Deserialize)]
    struct Entry {
        device_id: DeviceId,
        output: Option<OutputStatus>,
    }
    let params = json!({ "deadline_ms": SURVEY_DEADLINE_MS });
    let answer = (client.call("mhs.safety.status", params).await).unwrap_or_default();
    // The status of an only device comes by itself.
    let statuses = match &answer["devices"] {
        Value::Array(statuses) => &statuses[..],
        _ => std::slice::from_ref(&answer),
    };
    let entries = statuses.iter().filter_map(|it| Entry::deserialize(it).ok());
    entries.map(|it| (it.device_id, it.output)).collect()
}

/// `on since 2026-03-02T18:04:11.020Z, left on by operator:ada`
pub fn in_words(output: &OutputStatus) -> String {
    let who = output.principal.as_deref().unwrap_or("nobody");
    let who = match output.is_plan {
        true => format!("a plan of {who}"),
        false => who.to_owned(),
    };
    let whose = match output.state {
        OutputState::Owned => format!("owned by {who}"),
        OutputState::LeftOn => format!("left on by {who}"),
        OutputState::Abandoned => format!("ABANDONED by {who}"),
        OutputState::Unowned => "not set through Labfabric".to_owned(),
    };
    format!("on since {}, {whose}", output.since)
}

/// When it goes off by itself, if it does.
pub fn time_left(output: &OutputStatus) -> Option<String> {
    let left = match output.remaining_ms? {
        ms @ ..10_000 => format!("{:.1} s", ms as f64 / 1000.0),
        ms => format!("{} s", ms / 1000),
    };
    Some(match output.state {
        OutputState::Owned => format!("goes off in {left} unless its owner renews it"),
        _ => format!("its watchdog switches it off in {left}"),
    })
}
