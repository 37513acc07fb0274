//! The safety state of one device, or of several taken together.

use std::sync::Arc;

use fabric_access::rights::only;
use fabric_access::session::Session;
use fabric_facade::methods::{
    DeviceInterlock, GetSafetyStatus, LatchSummary, SafetyContext, SafetyOverview, SafetyReport,
};
use fabric_proto::bench::BenchCall;
use fabric_schemas::manifest::{EstopKind, InterlockState, Manifest, SafeState};
use fabric_schemas::status::{InterlockStatus, SafetyStatus};
use fabric_schemas::{Code, MhsError, Name};
use tokio::time::Instant;

use super::call::{Answers, benches};
use super::{Answer, Call, Serve};

impl Serve for GetSafetyStatus {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let devices = match self.device_id {
            Some(id) => vec![call.readable_device(&id)?],
            None => match call.named_session().await? {
                Some(session) => devices_of(call, &session),
                None => call.readable_devices(),
            },
        };
        if devices.len() == 1 {
            let answers = ask(call, &devices, call.deadline).await.some()?;
            let status = only(answers.given.into_values().flatten()).ok_or_else(no_status)?;
            return Ok(SafetyReport::One(Box::new(status)).into());
        }
        let answers = ask(call, &devices, call.deadline.min(call.brief_deadline()))
            .await
            .some()?;
        let overview = SafetyOverview {
            context: worst_case(&devices, &answers),
            safe_state: SafeState {
                description: "Each entry of `devices` has its own.".to_owned(),
                achieved_by: Vec::new(),
            },
            devices: answers.given.into_values().flatten().collect(),
        };
        Ok(SafetyReport::Several(overview).into())
    }
}

pub async fn context(call: &Call<'_>, session: &Session) -> SafetyContext {
    let devices = devices_of(call, session);
    worst_case(&devices, &ask(call, &devices, call.brief_deadline()).await)
}

fn worst_case(devices: &[Arc<Manifest>], answers: &Answers<Vec<SafetyStatus>>) -> SafetyContext {
    let declared = || devices.iter().map(|device| &device.description.safety);
    let known = || answers.given.values().flatten();
    let latched = known().any(|status| status.estop.engaged);
    let kind = declared().map(|safety| safety.estop.kind);
    let weakest = |a, b| if a == b { a } else { EstopKind::Software };
    SafetyContext {
        risk_class: declared()
            .map(|safety| safety.risk_class)
            .max()
            .unwrap_or_default(),
        estop: LatchSummary {
            engaged: (latched || answers.missing.is_empty()).then_some(latched),
            latching: declared().all(|safety| safety.estop.latching),
            kind: kind.reduce(weakest).unwrap_or(EstopKind::Software),
            latency_ms: declared()
                .map(|safety| safety.estop.latency_ms)
                .max()
                .unwrap_or(0),
        },
        interlocks: devices
            .iter()
            .flat_map(|device| {
                let status = known().find(|status| status.device_id == device.device_id);
                interlocks(device, status)
            })
            .collect(),
        permits: known().flat_map(|status| status.permits.clone()).collect(),
        coverage: answers.coverage(),
    }
}

/// Without a `status`, every declared interlock is `unknown`.
fn interlocks(device: &Manifest, status: Option<&SafetyStatus>) -> Vec<DeviceInterlock> {
    let read = status.map_or(&[][..], |status| &status.interlocks);
    let declared = device.description.safety.interlocks.iter();
    declared
        .map(|interlock| DeviceInterlock {
            device_id: device.device_id.clone(),
            status: InterlockStatus {
                id: interlock.id.clone(),
                state: read
                    .iter()
                    .find(|reading| reading.id == interlock.id)
                    .map_or(InterlockState::Unknown, |reading| reading.state),
                description: interlock.description.clone(),
                source: interlock.source,
            },
        })
        .collect()
}

fn devices_of(call: &Call<'_>, session: &Session) -> Vec<Arc<Manifest>> {
    let directory = call.endpoint.devices();
    let ids = session.devices.keys().filter(|id| call.caller.may_read(id));
    ids.filter_map(|id| directory.get(id).cloned()).collect()
}

async fn ask(
    call: &Call<'_>,
    devices: &[Arc<Manifest>],
    deadline: Instant,
) -> Answers<Vec<SafetyStatus>> {
    let ids = || devices.iter().map(|device| &device.device_id);
    let permits = call.endpoint.permits(&call.caller.principal);
    let question = |bench: &Name| BenchCall::SafetyStatus {
        permits: (permits.iter())
            .filter(|permit| permit.subject.device_id.bench().as_ref() == Some(bench))
            .cloned()
            .collect(),
        device_ids: ids()
            .filter(|id| id.bench().as_ref() == Some(bench))
            .cloned()
            .collect(),
    };
    let mut answers: Answers<Vec<SafetyStatus>> =
        call.ask_each(benches(ids()), deadline, question).await;
    // An operation is its principal's (CORE-151).
    let asker = &call.caller.principal;
    for status in answers.given.values_mut().flatten() {
        (status.running).retain(|it| asker.is_operator() || it.principal == asker.id);
    }
    answers
}

fn no_status() -> MhsError {
    MhsError::new(Code::Internal, "the bench did not answer with one status")
}
