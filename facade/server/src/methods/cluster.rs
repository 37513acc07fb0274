//! The cluster's status, its conformance report and its extension profiles.

use fabric_access::rights;
use fabric_conformance_report::{Profile, Run};
use fabric_facade::methods::{
    ExtensionList, GetConformanceReport, GetStatus, ListExtensions, PublishEvent,
};
use fabric_facade::{invalid_param, refuse_tokens};
use fabric_proto::bench::BenchCall;
use fabric_schemas::extension::check_extension_refs;
use fabric_schemas::json;

use super::{Answer, Call, Serve};

const MAX_EVENT_NAME_BYTES: usize = 64;

impl Serve for GetStatus {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        Ok(call.endpoint.status(call.caller).await.into())
    }
}

/// It never states a level that was not run (CORE-190).
impl Serve for GetConformanceReport {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let endpoint = call.endpoint;
        if let Some(recorded) = endpoint.conformance_report() {
            return Ok(json::to_value(&recorded).into());
        }
        let devices = endpoint.devices();
        let profile = match devices.values().any(|it| it.description.mode.is_physical()) {
            true => Profile::Device,
            false => Profile::Sim,
        };
        let run = Run::not_run(endpoint.endpoint_id().to_string(), profile, endpoint.now());
        Ok(json::to_value(&run.seal()).into())
    }
}

impl Serve for ListExtensions {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let extensions = call.endpoint.extensions().all().to_vec();
        Ok(ExtensionList { extensions }.into())
    }
}

impl Serve for PublishEvent {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let call = &call.in_session()?;
        let Self {
            device_id,
            event,
            extension,
        } = self;
        if !(1..=MAX_EVENT_NAME_BYTES).contains(&event.len()) {
            let cause = format!("a name has 1 to {MAX_EVENT_NAME_BYTES} bytes");
            return Err(invalid_param("event", &cause));
        }
        check_extension_refs(std::slice::from_ref(&extension))
            .map_err(|why| invalid_param("extension", &why))?;
        let device = call.device(device_id.as_ref())?;
        rights::admit_event(call.caller, &device.device_id)?;
        refuse_tokens(&call.params)?;
        call.authority()?;
        call.endpoint.extensions().admit_event(&extension, &event)?;
        let publish = BenchCall::Publish {
            device_id: device.device_id.clone(),
            by: call.actor()?,
            event,
            extension,
        };
        call.forward(&device.device_id, publish).await
    }
}
