//! The emergency stop: latch first, then the instrument, and the disk last.

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::manifest::Mode;
use fabric_schemas::receipt::{Act, DeviceStop, Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, Code, MhsError, RawJson, StopId, json};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::safe_state::{Securing, await_confirmation};
use super::{Device, Live};
use crate::context::GRACE;
use crate::journal::{Entry, Filing};
use crate::operation::Interruption;

/// How long a stop's answer waits for a slow disk. The instrument never does.
const DISK_PATIENCE: Duration = Duration::from_secs(3);
const MAX_REMEMBERED_STOPS: usize = 64;

pub struct Stopped {
    pub receipt: Receipt,
    /// Without `evidence` if the disk had not taken the receipt in time.
    pub answer: RawJson,
    is_durable: bool,
}

impl Stopped {
    /// It names the receipt only if that is on disk. Until then the bench still owes the stop.
    pub fn entry(&self) -> DeviceStop {
        DeviceStop {
            device_id: self.receipt.device_id.clone(),
            status: self.receipt.status,
            receipt_id: self.is_durable.then_some(self.receipt.receipt_id),
            safe_state_achieved: self.receipt.status == Status::Completed,
            error: self.receipt.error.clone(),
        }
    }
}

/// Where a stop's result appears.
type Stopping = watch::Receiver<Option<Arc<Stopped>>>;

async fn result_of(mut stopping: Stopping) -> Result<Arc<Stopped>, MhsError> {
    let stopped = stopping.wait_for(Option::is_some).await;
    stopped
        .ok()
        .and_then(|it| it.clone())
        .ok_or_else(stop_failed)
}

impl Device {
    /// Latches before it returns. The future only waits for the result.
    pub fn stop(
        self: &Arc<Self>,
        order: &StopOrder,
        act: Option<Act>,
        deadline: Instant,
    ) -> impl Future<Output = Result<Arc<Stopped>, MhsError>> + use<> {
        let stopping = self.update(|live| self.latch_once(live, order, act, false, deadline));
        async { result_of(stopping.ok_or_else(served_earlier)?).await }
    }

    /// Like [`Self::stop`], for the device's part in a stop of the whole facility.
    pub fn stop_with_facility(
        self: &Arc<Self>,
        order: &StopOrder,
        deadline: Instant,
    ) -> impl Future<Output = DeviceStop> + use<> {
        let stopping = self.update(|live| {
            (self.latch_once(live, order, None, true, deadline))
                .ok_or_else(|| self.earlier_stop(live))
        });
        let device = self.clone();
        async move {
            match stopping {
                Ok(stopping) => (result_of(stopping).await)
                    .map_or_else(|error| device.entry(Some(error)), |it| it.entry()),
                Err(earlier) => earlier,
            }
        }
    }

    /// An order may arrive many times, and latches for the first. None if that was before the
    /// bench last started, or so long ago that only the ledger remembers.
    fn latch_once(
        self: &Arc<Self>,
        live: &mut Live,
        order: &StopOrder,
        act: Option<Act>,
        of_facility: bool,
        deadline: Instant,
    ) -> Option<Stopping> {
        if let Some((_, stopping)) = live.stops.iter().find(|(id, _)| *id == order.id) {
            return Some(stopping.clone());
        }
        if live.ledger.has_recorded(order.id) {
            return None;
        }
        let stopping = self.latch(live, order, act, of_facility, deadline);
        if live.stops.len() == MAX_REMEMBERED_STOPS {
            live.stops.pop_front();
        }
        live.stops.push_back((order.id, stopping.clone()));
        Some(stopping)
    }

    /// The answer to a stop that was carried out before the bench last started.
    fn earlier_stop(&self, live: &Live) -> DeviceStop {
        let message = "the device was stopped, and has yet to confirm its safe state";
        let pending = || MhsError::new(Code::SafeStateUnreached, message).reason("timeout");
        self.entry(live.ledger.owes_safe_state.then(pending))
    }

    pub fn entry(&self, error: Option<MhsError>) -> DeviceStop {
        DeviceStop {
            device_id: self.id().clone(),
            status: error.as_ref().map_or(Status::Completed, |_| Status::Failed),
            receipt_id: None,
            safe_state_achieved: error.is_none(),
            error,
        }
    }

    pub fn uncommitted_stop(&self) -> Option<StopOrder> {
        self.live().ledger.latch.as_ref()?.uncommitted.clone()
    }

    pub fn note_committed(&self, stops: &[StopId]) {
        self.update(|live| {
            let uncommitted = live.ledger.latch.as_mut().map(|l| &mut l.uncommitted);
            let taken = uncommitted.and_then(|u| u.take_if(|order| stops.contains(&order.id)));
            live.dirty |= taken.is_some();
        });
    }

    fn latch(
        self: &Arc<Self>,
        live: &mut Live,
        order: &StopOrder,
        act: Option<Act>,
        of_facility: bool,
        deadline: Instant,
    ) -> Stopping {
        let began = Instant::now();
        live.latest_stop = Some(began);
        let latch = live.ledger_mut().engage(order, self.bench.now());
        if of_facility && order.only.is_none() {
            latch.uncommitted = Some(order.clone());
        }
        let reason = format!("emergency stop: {}", order.reason);
        let why = Interruption {
            asker: live.owner_if(&order.principal.id, Some(&order.session_id)),
            is_stop: true,
            ..Interruption::new(&order.principal, reason)
        };
        let Securing {
            attempt,
            cancelled,
            loss,
        } = self.interrupt(live, &why);
        let latched_after = began.elapsed();
        let mut latch_ticket = self.file(live, Entry::latch(self.id()));
        self.announce_safety("estop_engaged", &order.reason);

        let (bench, mode) = (&self.bench, self.description().mode);
        let act =
            act.unwrap_or_else(|| order.act(bench.endpoint_id.clone(), self.id().clone(), mode));
        let mut receipt = bench.begin(act);
        receipt.vendor.fabric.stop_id = Some(order.id);
        loss.enter_if_cut(&mut receipt);
        self.advance(live, &mut receipt, true);

        // From this the cluster learns which approvals the stop has voided.
        (receipt.vendor.other).insert("stop_epoch".to_owned(), live.ledger.stop_epoch.into());

        let (device, stop_id) = (self.clone(), order.id);
        let (tell, stopping) = watch::channel(None);
        self.bench.tasks.spawn(async move {
            let result = attempt
                .result_by(deadline.min(began + device.stop_budget()))
                .await;
            let took = began.elapsed();
            fabric_telemetry::metrics::stop(device.id(), took);
            let disk_deadline = (Instant::now() + DISK_PATIENCE).min(deadline + GRACE);
            let persisted = timeout_at(disk_deadline, latch_ticket.written()).await;
            device.report_stop(&mut receipt, result, &cancelled);
            if let Some(Value::Object(output)) = &mut receipt.output {
                output.extend([
                    ("estop".into(), device.stop_kind().into()),
                    ("latched".into(), true.into()),
                    ("latency_ms".into(), millis(took).into()),
                    ("latch_latency_ms".into(), millis(latched_after).into()),
                    ("latch_persisted".into(), (persisted == Ok(Ok(()))).into()),
                ]);
            }
            let mut ticket = device.update(|live| {
                live.ledger_mut().record_stop(stop_id);
                await_confirmation(live, &receipt, CapabilityId::ESTOP);
                device.chain(live, &receipt, Filing::Stop)
            });
            let chained = timeout_at(disk_deadline, ticket.chained()).await;
            let chained = chained.ok().and_then(Result::ok);
            device.announce_outcome(&receipt);
            tell.send_replace(Some(Arc::new(Stopped {
                is_durable: chained.is_some(),
                answer: chained.unwrap_or_else(|| json::to_raw(&receipt)),
                receipt,
            })));
        });
        stopping
    }

    fn stop_kind(&self) -> &'static str {
        let description = self.description();
        match (description.mode, &description.safety.estop.native) {
            (Mode::Simulated | Mode::Replay, None) => "software_only",
            _ => "engaged",
        }
    }
}

fn served_earlier() -> MhsError {
    let message = "this stop has been carried out already, and its receipt is in the bench's chain";
    MhsError::new(Code::CommandIdReuse, message).reason("stop_served")
}

fn stop_failed() -> MhsError {
    let message = "the device is latched, but the bench failed while it awaited the safe state";
    MhsError::new(Code::SafeStateUnreached, message).reason("native_failed")
}
