//! The cluster's status, its conformance report and its extension profiles.

use std::time::Duration;

use fabric_access::rights;
use fabric_conformance_report::{Profile, Run};
use fabric_facade::methods::{
    ExtensionList, GetConformanceReport, GetStatus, ListExtensions, PublishEvent, RecoverBench,
    RecoveredBench,
};
use fabric_facade::{Role, invalid_param, refuse_tokens};
use fabric_proto::bench::{BenchCall, RecoveryOrder, RecoveryReport};
use fabric_schemas::extension::check_extension_refs;
use fabric_schemas::json;
use tokio::time::Instant;

use super::{Answer, Call, Serve};

const MAX_EVENT_NAME_BYTES: usize = 64;
/// Without `deadline_ms`. A recovery that takes longer goes on all the same.
const RECOVER_WITHIN: Duration = Duration::from_secs(60);

impl Serve for GetStatus {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let mut status = call.endpoint.status(call.caller).await;
        status.alarms = call.endpoint.alarms();
        (status.alarms).retain(|it| it.is_raised() && call.caller.may_see_alarm(it));
        Ok(status.into())
    }
}

impl Serve for RecoverBench {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        if let Role::Bench(own) = call.endpoint.role()
            && own != self.name
        {
            return Err(invalid_param("name", &format!("this is the bench {own}")));
        }
        refuse_tokens(&call.params)?;
        // It lifts a hold, so it needs a token that is known to be still valid.
        call.authority()?;
        let order = BenchCall::Recover(RecoveryOrder {
            by: call.caller.principal.clone(),
            reason: self.reason.to_string(),
            without_record: self.without_record,
            ordered_at: call.endpoint.now(),
        });
        let deadline = Instant::now() + call.asked_wait().unwrap_or(RECOVER_WITHIN);
        let report: RecoveryReport = call.ask(&self.name, order, deadline).await?;
        let recovered = RecoveredBench {
            name: self.name,
            was_damaged: report.was_damaged,
            restored: report.restored,
            lost: report.lost,
            moved: report.moved,
            artifacts_set_aside: report.artifacts_set_aside,
            adopted: report.adopted,
        };
        Ok(recovered.into())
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
