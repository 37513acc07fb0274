//! The emergency stop. Nothing about its request can keep it from being served (CORE-076).

use std::time::Duration;

use fabric_access::session::Session;
use fabric_proto::bench::BenchCall;
use fabric_schemas::stop::{MAX_REASON_CHARS, StopOrder, recordable_reason};
use fabric_schemas::{CommandId, DeviceId, MhsError, SessionId, StopId, json};
use serde_json::Value;
use tokio::time::Instant;

use super::call::only;
use super::{Call, Outcome};
use fabric_facade::limits::MAX_DEADLINE_MS;
use fabric_facade::unknown_device;

/// The least time that a stop has to reach its bench, however short the caller's deadline.
const MIN_WAIT: Duration = Duration::from_secs(1);
/// Added to a device's own budget, for the link and the receipt.
const TRANSIT: Duration = Duration::from_secs(2);

pub async fn estop(call: &Call<'_>) -> Outcome {
    match call.named_device() {
        Ok(Some(id)) if !call.endpoint.devices().contains_key(&id) => Err(unknown_device(&id)),
        Ok(named) => {
            let session = call.known_session();
            let implied = session.as_ref().and_then(|it| only(it.devices.keys()));
            engage(
                call,
                named.as_ref().or(implied),
                session.as_deref(),
                reason(call),
            )
            .await
        }
        Err(fault) => {
            let outcome = in_spite_of(call, &fault).await;
            Err(report(fault, vec![outcome]))
        }
    }
}

/// Serves a stop whose request has a `fault`. Unless it clearly names a device, it means all.
pub async fn in_spite_of(call: &Call<'_>, fault: &MhsError) -> Outcome {
    let named = call.named_device().ok().flatten();
    let device = named.filter(|id| call.endpoint.devices().contains_key(id));
    let given = json::abridge(reason(call), MAX_REASON_CHARS / 2);
    let reason = format!("{given} (malformed request: {})", fault.message);
    engage(call, device.as_ref(), None, &reason).await
}

/// The answer to a faulty request is its fault, with what became of its stops.
pub fn report(fault: MhsError, outcomes: Vec<Outcome>) -> MhsError {
    let served = outcomes.iter().all(Result::is_ok);
    let mut report = fault.detail("estop_served", served);
    if let Some(receipt) = outcomes.iter().flatten().next() {
        report = report.detail("receipt", receipt);
    }
    match outcomes.into_iter().find_map(Result::err) {
        Some(error) => report.detail("estop_error", error),
        None => report,
    }
}

async fn engage(
    call: &Call<'_>,
    device: Option<&DeviceId>,
    session: Option<&Session>,
    reason: &str,
) -> Outcome {
    let command_id = text(call, "command_id").and_then(|id| id.parse().ok());
    let order = StopOrder {
        id: StopId::generate(),
        command_id: command_id.unwrap_or_else(CommandId::generate),
        principal: call.caller.principal.clone(),
        session_id: session.map_or_else(SessionId::transient, |session| session.id.clone()),
        labels: session.map(|it| it.labels.clone()).unwrap_or_default(),
        reason: recordable_reason(reason),
        ordered_at: call.endpoint.now(),
        only: None,
    };
    let deadline = Instant::now() + wait(call, device);
    match device.and_then(|id| Some((id.bench()?, id.clone()))) {
        Some((bench, device_id)) => {
            let stop = BenchCall::Stop { device_id, order };
            call.endpoint
                .ask(&bench, stop, call.origin(), deadline)
                .await
        }
        None => call.endpoint.stop_all(order, deadline).await,
    }
}

fn wait(call: &Call<'_>, device: Option<&DeviceId>) -> Duration {
    let directory = call.endpoint.devices();
    let budget_ms = directory
        .values()
        .filter(|manifest| device.is_none_or(|id| *id == manifest.device_id))
        .map(|manifest| manifest.description.safety.estop.latency_ms)
        .max();
    let budget_ms = budget_ms.unwrap_or_default().min(MAX_DEADLINE_MS);
    let longest = Duration::from_millis(budget_ms) + TRANSIT;
    call.patience()
        .map_or(longest, |asked| asked.clamp(MIN_WAIT, longest))
}

fn reason<'a>(call: &'a Call<'_>) -> &'a str {
    let in_input = || call.params.get("input")?.get("reason")?.as_str();
    text(call, "reason")
        .or_else(in_input)
        .unwrap_or("no reason given")
}

fn text<'a>(call: &'a Call<'_>, name: &str) -> Option<&'a str> {
    call.params.get(name).and_then(Value::as_str)
}
