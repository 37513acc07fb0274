//! Reading state.

use std::time::Instant;

use fabric_schemas::Digest;
use serde_json::{Value, json};

use crate::Suite;
use crate::verdict::{NotPassed, Outcome, ensure};
use crate::wire::{greeting, list, text};

const SAMPLES: usize = 100;
const MAX_REREADS: usize = 20;

fn lacks_a_value(reading: &Value) -> bool {
    let mut fields = reading["state"].as_object().into_iter().flatten();
    fields.any(|(field, value)| {
        value.is_null() && reading["x-fabric"]["readings"][field]["quality"] == "BAD"
    })
}

pub async fn state(suite: &Suite<'_>) -> Outcome {
    let mut count = 0;
    for device in &suite.devices {
        let session = suite.open_session(device).await?;
        let before = session.revision().await?;
        for resource in device.resources() {
            let (id, name) = (&device.id, text(&resource["resource_id"]));
            // A sensor with no value cannot be checked against its schema, so it is read again. One
            // that never has a value fails.
            let mut reading = session.read(name).await?;
            for _ in 0..MAX_REREADS {
                if !lacks_a_value(&reading) {
                    break;
                }
                reading = session.read(name).await?;
            }
            let validator = jsonschema::options()
                .offline()
                .build(&resource["state_schema"]);
            let fits = validator.is_ok_and(|it| it.is_valid(&reading["state"]));
            ensure!(fits, "{id}: the state of {name} does not fit its schema");
            ensure!(
                reading["revision"] == before,
                "{id}: the revision moved while it was only read"
            );
            let mut hashed = reading["state"].take();
            for pointer in list(&resource["hash_exclusions"]) {
                let (parent, member) = text(pointer).rsplit_once('/').unwrap_or_default();
                let parent = hashed.pointer_mut(parent).and_then(Value::as_object_mut);
                parent.map(|members| members.remove(member));
            }
            ensure!(
                reading["state_hash"] == json!(Digest::of_json(&hashed)),
                "{id}: `state_hash` is not that of {name}"
            );
            count += 1;
        }
    }
    Ok(format!("{count} resources"))
}

/// The targets are those of CON-033, for loopback. Missing one is a warning, and blocks no level.
pub async fn latency(suite: &Suite<'_>) -> Outcome {
    let session = suite.open_session(&suite.devices[0]).await?;
    let resource = session.device.resources().first().unwrap_or(&Value::Null);
    let read = session.about(json!({"resource_id": resource["resource_id"]}));
    let (mut figures, mut is_prompt) = (Vec::new(), true);
    for (method, params, targets) in [
        ("mhs.hello", greeting(), (50.0, 250.0)),
        ("mhs.resource.read", read, (20.0, 100.0)),
        ("mhs.safety.status", session.about(json!({})), (20.0, 100.0)),
    ] {
        let mut times = Vec::new();
        for _ in 0..SAMPLES {
            let began = Instant::now();
            suite.wire.result(method, params.clone()).await?;
            times.push(began.elapsed().as_secs_f64() * 1000.0);
        }
        times.sort_by(f64::total_cmp);
        let (p50, p99) = (times[SAMPLES / 2], times[SAMPLES * 99 / 100 - 1]);
        is_prompt &= p50 <= targets.0 && p99 <= targets.1;
        figures.push(format!("{method} p50 {p50:.1} ms, p99 {p99:.1} ms"));
    }
    let figures = figures.join("; ");
    if is_prompt {
        Ok(figures)
    } else {
        Err(NotPassed::Slow(figures))
    }
}
