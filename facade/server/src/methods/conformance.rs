//! The endpoint's conformance report. It never states a level that was not run (CORE-190).

use fabric_conformance_report::{Profile, Run};
use fabric_schemas::json;

use super::{Call, Outcome, delegated};

pub async fn report(call: &Call<'_>) -> Outcome {
    if let Some(recorded) = delegated::offer(call, None).await {
        return recorded;
    }
    let (endpoint, devices) = (call.endpoint, call.endpoint.devices());
    let profile = match devices.values().any(|it| it.description.mode.is_physical()) {
        true => Profile::Device,
        false => Profile::Sim,
    };
    let run = Run::not_run(endpoint.endpoint_id().to_string(), profile, endpoint.now());
    Ok(json::to_raw(&run.seal()))
}
