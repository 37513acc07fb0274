//! The emergency stop. Nothing about its request can keep it from being served (CORE-076).

use std::time::Duration;

use fabric_access::rights::only;
use fabric_access::session::Session;
use fabric_facade::limits::MAX_DEADLINE_MS;
use fabric_facade::methods::EmergencyStop;
use fabric_facade::rpc::Outcome;
use fabric_facade::{parse_params, unknown_device};
use fabric_proto::bench::BenchCall;
use fabric_schemas::stop::{MAX_REASON_CHARS, StopOrder, recordable_reason};
use fabric_schemas::{CommandId, DeviceId, MhsError, SessionId, StopId, json};
use tokio::time::Instant;

use super::{Answer, Call, Encoded, Serve};

/// The least time that a stop has to reach its bench, however short the caller's deadline.
const MIN_WAIT: Duration = Duration::from_secs(1);
/// Added to a device's own budget, for the link and the receipt.
const TRANSIT: Duration = Duration::from_secs(2);

impl Serve for EmergencyStop {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let named = self.device_id.as_ref();
        if let Some(id) = named.filter(|id| !call.endpoint.devices().contains_key(*id)) {
            return Err(unknown_device(id));
        }
        let session = call.known_session();
        let implied = session.as_ref().and_then(|it| only(it.devices.keys()));
        let device = named.or(implied);
        let receipt = engage(
            call,
            device,
            session.as_deref(),
            self.command_id,
            reason(&self),
        );
        receipt.await.map(Encoded::from_bench)
    }

    async fn refuse(fault: MhsError, call: &Call<'_>) -> MhsError {
        let outcome = serve_malformed(call, &fault).await;
        report(fault, vec![outcome])
    }
}

/// Serves a stop whose request has a `fault`. Unless it clearly names a device, it means all.
pub async fn serve_malformed(call: &Call<'_>, fault: &MhsError) -> Outcome {
    // Only its `device_id` can keep a stop's params from being read.
    let stop: EmergencyStop = call.params().unwrap_or_else(|_| {
        let mut rest = call.params.clone();
        rest.remove("device_id");
        parse_params(&rest).unwrap_or_default()
    });
    let device = (stop.device_id.as_ref()).filter(|id| call.endpoint.devices().contains_key(*id));
    let given = json::abridge(reason(&stop), MAX_REASON_CHARS / 2);
    let reason = format!("{given} (malformed request: {})", fault.message);
    engage(call, device, None, stop.command_id, &reason).await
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
    command_id: Option<CommandId>,
    reason: &str,
) -> Outcome {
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
                .await?
                .try_into()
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
    call.asked_wait()
        .map_or(longest, |asked| asked.clamp(MIN_WAIT, longest))
}

fn reason(stop: &EmergencyStop) -> &str {
    let in_input = || stop.input.as_ref()?.get("reason")?.as_str();
    let given = stop.reason.as_deref().or_else(in_input);
    given.unwrap_or("no reason given")
}
