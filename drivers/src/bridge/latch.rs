//! The other endpoint's emergency stop, which is a bridged device's safe state.

use std::sync::atomic::Ordering;

use fabric_facade::methods::MethodId;
use fabric_schemas::Code;
use serde::Deserialize;
use serde_json::json;

use super::{Bridge, read_receipt};
use crate::DriverError;

/// The reason is the only thing that the specification keeps with a latch, so it is what marks a
/// stop as a bridge's, also after the bench has restarted. Latches hold it, so it never changes.
const STOP_REASON: &str = "stopped by the Labfabric bench that bridges this device";

#[derive(Default)]
pub struct Latch {
    /// The bench asked for a release after the latest stop, and it has not succeeded.
    is_release_pending: bool,
    /// A reset was sent and not answered, so it may yet undo a stop.
    is_reset_in_flight: bool,
}

/// `estop` in the other endpoint's status.
#[derive(Default, Deserialize)]
#[serde(default)]
struct RemoteLatch {
    engaged: bool,
    reason: Option<String>,
    /// Only Labfabric lists each stop, and counts them.
    stops: Option<Vec<RemoteStop>>,
    epoch: Option<u64>,
}

#[derive(Deserialize)]
struct RemoteStop {
    reason: String,
    engaged_by: Option<String>,
}

impl RemoteLatch {
    /// Whether it is engaged, and nobody else has added a stop: no person, and no other bench's
    /// bridge. `principal` is this bridge's, if the other endpoint names it.
    fn is_only_ours(&self, principal: Option<&str>) -> bool {
        let is_ours = |stop: &RemoteStop| {
            let ids = stop.engaged_by.as_deref().zip(principal);
            stop.reason == STOP_REASON && ids.is_none_or(|(theirs, ours)| theirs == ours)
        };
        self.engaged
            && self.reason.as_deref() == Some(STOP_REASON)
            && self.stops.iter().flatten().all(is_ours)
    }
}

impl Bridge {
    pub(super) async fn engage_latch(&self) -> Result<(), DriverError> {
        let (mut latch, _priority) = self.latch.take_for_stop().await;
        latch.is_release_pending = false;
        let stopped = self.send_stop().await;
        if !latch.is_reset_in_flight {
            return stopped;
        }
        // The reset may have overtaken that stop, or still be on its way. Once its session is
        // closed it can do nothing more, so the stop after that holds.
        let closed = self.close_session().await;
        latch.is_reset_in_flight = closed.is_err();
        self.send_stop().await.and(closed)
    }

    /// A stop needs no session, and is sent even if the device no longer matches its pinned
    /// manifest.
    async fn send_stop(&self) -> Result<(), DriverError> {
        let deadline_ms = self.description.safety.estop.latency_ms;
        let params =
            json!({"device_id": self.device_id, "reason": STOP_REASON, "deadline_ms": deadline_ms});
        let answer = self.remote.act(MethodId::EmergencyStop, params).await?;
        let output = read_receipt(&answer, &self.remote)?.outcome(&self.remote)?;
        if output.value["safe_state_achieved"] == false {
            let message = "the other endpoint is latched, and has not reached its safe state";
            return Err(DriverError::Failed(
                Code::SafeStateUnreached,
                message.into(),
            ));
        }
        Ok(())
    }

    /// Resets the remote latch. A stop that comes meanwhile cancels this at any point.
    pub(super) async fn release_latch(&self) -> Result<(), DriverError> {
        let work = async {
            let mut latch = self.latch.take().await;
            latch.is_release_pending = true;
            self.send_reset(&mut latch).await
        };
        let released = self.latch.until_stop(self.latch.epoch(), work).await;
        released.unwrap_or(Ok(()))
    }

    /// Tries again a release that failed, as while an interlock was open there. If it fails
    /// again, the other endpoint refuses the command that follows.
    pub(super) async fn finish_release(&self) {
        let work = async {
            let mut latch = self.latch.take().await;
            if latch.is_release_pending
                && let Err(error) = self.send_reset(&mut latch).await
            {
                tracing::warn!(%error, "the other endpoint's latch stays engaged");
            }
        };
        self.latch.until_stop(self.latch.epoch(), work).await;
    }

    async fn send_reset(&self, latch: &mut Latch) -> Result<(), DriverError> {
        let status = self.status().await?;
        let estop = RemoteLatch::deserialize(&status["estop"]).map_err(|error| {
            let error = self.remote.redact(&error.to_string());
            DriverError::Unreachable(format!(
                "the other endpoint's latch cannot be read: {error}"
            ))
        })?;
        if estop.is_only_ours(self.remote.principal().as_deref()) {
            let _idle = self.acting.write().await;
            // A delayed command or reset could still arrive, and would act once the latch is reset.
            // Closing its session first makes the other endpoint refuse it.
            if latch.is_reset_in_flight || self.commands_in_flight.load(Ordering::Relaxed) > 0 {
                self.close_session().await?;
                self.commands_in_flight.store(0, Ordering::Relaxed);
            }
            let mut params = self.in_session(json!({})).await?;
            // Labfabric then refuses the reset if anyone has stopped the device since.
            if let (Some(_), Some(epoch)) = (&estop.stops, estop.epoch) {
                params["x-fabric"] = json!({"epoch": epoch});
            }
            latch.is_reset_in_flight = true;
            let answer = self.remote.act(MethodId::ResetStop, params).await;
            let receipt = answer.and_then(|answer| read_receipt(&answer, &self.remote));
            let reset = receipt.and_then(|receipt| receipt.outcome(&self.remote));
            latch.is_reset_in_flight = matches!(reset, Err(DriverError::Unknown(_)));
            reset?;
        }
        latch.is_release_pending = false;
        Ok(())
    }

    async fn close_session(&self) -> Result<(), DriverError> {
        let mut session = self.session.lock().await;
        if let Some(former) = session.as_ref().filter(|it| !it.renewing.is_finished()) {
            let params = json!({"session_id": former.id});
            self.remote.ask(MethodId::CloseSession, params).await?;
        }
        *session = None;
        Ok(())
    }
}
