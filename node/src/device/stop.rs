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
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::safe_state::await_confirmation;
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

impl Device {
    /// Latches before it returns. The future only waits for the result.
    pub fn stop(
        self: &Arc<Self>,
        order: &StopOrder,
        act: Option<Act>,
        deadline: Instant,
    ) -> impl Future<Output = Result<Stopped, MhsError>> + use<> {
        let stopping = self.update(|live| self.latch(live, order, act, false, deadline));
        async { stopping.await.map_err(|_| stop_failed()) }
    }

    /// Like [`Self::stop`], for an order that may arrive many times. It latches for the first.
    pub fn stop_with_facility(
        self: &Arc<Self>,
        order: &StopOrder,
        deadline: Instant,
    ) -> impl Future<Output = DeviceStop> + use<> {
        let mut result = self.update(|live| {
            if let Some((_, result)) = live.facility_stops.iter().find(|(id, _)| *id == order.id) {
                return result.clone();
            }
            if live.ledger.has_recorded(order.id) {
                return watch::channel(Some(self.earlier_stop(live))).1;
            }
            let stopping = self.latch(live, order, None, true, deadline);
            let (tell, result) = watch::channel(None);
            self.bench.tasks.spawn(async move {
                tell.send_replace(stopping.await.ok().map(|stopped| stopped.entry()));
            });
            if live.facility_stops.len() == MAX_REMEMBERED_STOPS {
                live.facility_stops.pop_front();
            }
            live.facility_stops.push_back((order.id, result.clone()));
            result
        });
        let device = self.clone();
        async move {
            let entry = result.wait_for(Option::is_some).await;
            let entry = entry.ok().and_then(|entry| entry.clone());
            entry.unwrap_or_else(|| device.entry(Some(stop_failed())))
        }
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
    ) -> JoinHandle<Stopped> {
        let began = Instant::now();
        live.latest_stop = Some(began);
        let latch = live.ledger_mut().engage(order, self.bench.now());
        if of_facility {
            latch.uncommitted = Some(order.clone());
        }
        let reason = format!("emergency stop: {}", order.reason);
        let why = Interruption::new(&order.principal, reason);
        let (attempt, cancelled) = self.interrupt(live, &why);
        let latched_after = began.elapsed();
        let mut latch_ticket = self.file(live, Entry::checkpoint());
        self.announce_safety("estop_engaged", &order.reason);

        let (bench, mode) = (&self.bench, self.description().mode);
        let act =
            act.unwrap_or_else(|| order.act(bench.endpoint_id.clone(), self.id().clone(), mode));
        let mut receipt = bench.begin(act);
        receipt.vendor.fabric.stop_id = Some(order.id);
        self.advance(live, &mut receipt, true);

        // From this the cluster learns which approvals the stop has voided.
        (receipt.vendor.other).insert("stop_epoch".to_owned(), live.ledger.stop_epoch.into());

        let (device, stop_id) = (self.clone(), order.id);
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
                if of_facility {
                    live.ledger_mut().record_stop(stop_id);
                }
                await_confirmation(live, &receipt, CapabilityId::ESTOP);
                device.chain(live, &receipt, Filing::Stop)
            });
            let chained = timeout_at(disk_deadline, ticket.chained()).await;
            let chained = chained.ok().and_then(Result::ok);
            device.announce_outcome(&receipt);
            Stopped {
                is_durable: chained.is_some(),
                answer: chained.unwrap_or_else(|| json::to_raw(&receipt)),
                receipt,
            }
        })
    }

    fn stop_kind(&self) -> &'static str {
        let description = self.description();
        match (description.mode, &description.safety.estop.native) {
            (Mode::Simulated | Mode::Replay, None) => "software_only",
            _ => "engaged",
        }
    }
}

fn stop_failed() -> MhsError {
    let message = "the device is latched, but the bench failed while it awaited the safe state";
    MhsError::new(Code::SafeStateUnreached, message).reason("native_failed")
}
