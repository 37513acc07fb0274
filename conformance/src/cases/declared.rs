//! What the endpoint says of itself and its devices. Nothing here needs a session.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_conformance_report::Report;
use fabric_schemas::{Digest, NOT_CERTIFIED, published};
use serde_json::{Value, json};

use crate::Suite;
use crate::verdict::{NotPassed, Outcome, Step, ensure, no_subject};
use crate::wire::{DEADLINE_MS, code, list, text};

pub fn fits(schema: &str, document: &Value, whose: &str) -> Step {
    published::validate(schema, document).map_err(|why| NotPassed::Fail(format!("{whose}: {why}")))
}

pub async fn manifests(suite: &Suite<'_>) -> Outcome {
    for device in &suite.devices {
        fits("device", &device.manifest, &device.id)?;
    }
    Ok(format!("{} manifests", suite.devices.len()))
}

pub async fn classes(suite: &Suite<'_>) -> Outcome {
    let actions = Vec::from_iter(suite.devices.iter().flat_map(|device| &device.actions));
    for action in &actions {
        ensure!(
            !action.class.is_null(),
            "{} is not served",
            action.capability
        );
        fits("capability", &action.class, &action.capability)?;
    }
    Ok(format!("{} bindings", actions.len()))
}

pub async fn fidelity(suite: &Suite<'_>) -> Outcome {
    for device in &suite.devices {
        let (id, fidelity) = (&device.id, &device.manifest["fidelity"]);
        match device.mode() {
            "hardware" => ensure!(
                fidelity.is_null(),
                "{id} is hardware, and states a fidelity"
            ),
            "replay" => {}
            _ => ensure!(
                fidelity["determinism"]["kind"].is_string(),
                "{id} states no determinism"
            ),
        }
    }
    Ok(String::new())
}

pub async fn directory(suite: &Suite<'_>) -> Outcome {
    let ids = |of: &Value| {
        BTreeSet::from_iter(
            list(&of["devices"])
                .iter()
                .map(|it| text(&it["device_id"]).to_owned()),
        )
    };
    let (listed, ours) = (
        suite.wire.result("mhs.devices.list", json!({})).await?,
        &suite.hello["endpoint_id"],
    );
    ensure!(
        ids(&listed) == ids(&suite.hello),
        "hello and the list name different devices"
    );
    let below = format!("{}/", text(ours));
    ensure!(
        ids(&listed).iter().all(|id| id.starts_with(&below)),
        "a device's id is not below {ours}"
    );
    let descriptor = suite
        .wire
        .client
        .descriptor(Duration::from_millis(DEADLINE_MS))
        .await;
    let descriptor =
        descriptor.map_err(|error| NotPassed::Fail(format!("no descriptor: {}", error.message)))?;
    fits("endpoint-descriptor", &descriptor, "the descriptor")?;
    ensure!(
        descriptor["endpoint_id"] == *ours,
        "the descriptor names another endpoint"
    );
    Ok(String::new())
}

pub async fn schemas(suite: &Suite<'_>) -> Outcome {
    let served = suite
        .wire
        .result("mhs.schema.get", json!({"ref": "receipt.schema.json"}))
        .await?;
    ensure!(
        served["digest"] == json!(Digest::of_json(&served["schema"])),
        "the digest is not the schema's"
    );
    let path = json!({"ref": "../no-such.schema.json"});
    suite
        .wire
        .error("mhs.schema.get", path, "MHS.PROTOCOL.INVALID_PARAMS")
        .await?;
    Ok(String::new())
}

pub async fn modes(suite: &Suite<'_>) -> Outcome {
    for device in &suite.devices {
        let status = suite
            .wire
            .result("mhs.safety.status", json!({"device_id": device.id}))
            .await?;
        let mut summaries = list(&suite.hello["devices"]).iter();
        let agrees =
            summaries.any(|it| it["device_id"] == device.id && it["mode"] == device.mode());
        ensure!(
            agrees && status["mode"] == device.mode(),
            "{} shows more than one mode",
            device.id
        );
    }
    Ok(String::new())
}

pub async fn report(suite: &Suite<'_>) -> Outcome {
    let answer = suite.wire.ask("mhs.conformance.report", json!({})).await?;
    if code(&answer) == "MHS.PROTOCOL.METHOD_NOT_FOUND" {
        return Err(no_subject("it serves no report"));
    }
    let report = Report::check(&answer.unwrap_or_default()).map_err(NotPassed::Fail)?;
    Ok(format!("it stated {}", report.level_achieved))
}

pub async fn disclosure(suite: &Suite<'_>) -> Outcome {
    let says_so = list(&suite.hello["features"]).contains(&NOT_CERTIFIED.into());
    ensure!(
        says_so && suite.hello["safety"]["certified"] != true,
        "hello does not say {NOT_CERTIFIED}"
    );
    Ok(String::new())
}

pub async fn safety_status(suite: &Suite<'_>) -> Outcome {
    let ids = |of: &Value| {
        BTreeSet::from_iter(
            list(&of["interlocks"])
                .iter()
                .map(|it| it["id"].to_string()),
        )
    };
    for device in &suite.devices {
        let (id, declared) = (&device.id, &device.manifest["safety"]);
        let status = suite
            .wire
            .result("mhs.safety.status", json!({"device_id": id}))
            .await?;
        ensure!(
            ids(&status) == ids(declared),
            "{id}: the status and the manifest list different interlocks"
        );
        ensure!(
            status["risk_class"] == declared["risk_class"],
            "{id}: the status shows another risk class"
        );
        ensure!(
            status["estop"]["engaged"].is_boolean(),
            "{id}: the status does not say whether it is stopped"
        );
    }
    Ok(String::new())
}

pub async fn independent_stop(suite: &Suite<'_>) -> Outcome {
    let mut hazardous = 0;
    for device in suite.devices.iter().filter(|device| device.is_physical()) {
        let (safety, estop) = (&device.manifest["safety"], device.estop());
        if matches!(text(&safety["risk_class"]), "R2" | "R3") {
            let is_wired = estop["kind"] != "software" && estop["physical_ref"].is_string();
            let has_actions = !list(&safety["safe_state"]["achieved_by"]).is_empty();
            ensure!(
                is_wired || has_actions,
                "{} declares only a software stop",
                device.id
            );
            hazardous += 1;
        }
    }
    Ok(format!("{hazardous} devices are hardware of R2 or R3"))
}
