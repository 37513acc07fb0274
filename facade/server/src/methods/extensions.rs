//! Extension profiles: pinning them, their events, and what a command says of them.

use fabric_extension::Profile;
use fabric_proto::bench::BenchCall;
use fabric_schemas::extension::{Use, check_uses};
use fabric_schemas::{Code, MhsError, json};
use serde::Deserialize;
use serde_json::json;

use super::call::invalid_param;
use super::commands::refuse_tokens;
use super::{Call, InSession, Outcome, delegated};
use fabric_access::rights;

const MAX_EVENT_NAME_BYTES: usize = 64;

pub async fn list(call: &Call<'_>) -> Outcome {
    let pins = call.endpoint.extensions();
    Ok(json::to_raw(&json!({"extensions": pins.all()})))
}

pub async fn pin(call: &Call<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        profile: Profile,
    }
    let (Params { profile }, offered) = (call.params()?, call.dispatcher.features());
    let mut required = profile.requires.iter();
    if let Some(lacking) = required.find(|feature| !offered.contains(&feature.as_str())) {
        let (lacking, offered) = (json::abridge(lacking, 80), offered.join(", "));
        let message = format!("it requires {lacking:?}, and this facility offers {offered}");
        return Err(MhsError::new(Code::UnsupportedFeature, message).reason("feature_missing"));
    }
    refuse_tokens(call)?;
    delegated::call(call).await
}

pub async fn publish(call: &InSession<'_>) -> Outcome {
    #[derive(Deserialize)]
    struct Params {
        event: String,
        extension: Use,
    }
    let Params { event, extension } = call.params()?;
    if !(1..=MAX_EVENT_NAME_BYTES).contains(&event.len()) {
        let cause = format!("a name has 1 to {MAX_EVENT_NAME_BYTES} bytes");
        return Err(invalid_param("event", &cause));
    }
    check_uses(std::slice::from_ref(&extension)).map_err(|why| invalid_param("extension", &why))?;
    let device_id = call.device()?.device_id.clone();
    rights::admit_event(call.caller, &device_id)?;
    refuse_tokens(call)?;
    call.authority()?;
    call.endpoint.extensions().admit_event(&extension, &event)?;
    let publish = BenchCall::Publish {
        device_id: device_id.clone(),
        by: call.actor()?,
        event,
        extension,
    };
    call.forward(&device_id, publish).await
}

/// A command's `x-extensions`.
pub fn used_by(call: &Call<'_>) -> Result<Vec<Use>, MhsError> {
    #[derive(Deserialize)]
    struct Params {
        #[serde(rename = "x-extensions", default)]
        uses: Vec<Use>,
    }
    let Params { uses } = call.params()?;
    if !uses.is_empty() {
        check_uses(&uses).map_err(|why| invalid_param("x-extensions", &why))?;
    }
    Ok(uses)
}
