//! A stop of one device or of all, and its answer.

use std::time::Instant;

use fabric_schemas::receipt::{DeviceStop, Status};
use fabric_schemas::stop::{StopOrder, summarise};
use fabric_schemas::{Code, MhsError, json};

use super::devices::Devices;
use crate::action::{Action, Answer};
use crate::context::{Context, DeferredAnswer, GRACE};
use crate::event::CallId;
use crate::journal::{Entry, Filing};
use crate::safety::estop::{Origin, STOP_WITHIN, Stopped, own_order};

/// What the stop's caller is answered with.
pub enum Reply {
    /// The receipt of the one device.
    Receipt,
    /// Each device's result, for the cluster to sum up.
    Results,
    /// A receipt that sums them up.
    Summary,
}

/// Its devices are latched as soon as it exists.
pub struct Stopping {
    order: StopOrder,
    began: Instant,
    devices: Vec<(usize, Option<Stopped>)>,
}

impl Stopping {
    pub fn begin(
        devices: &mut Devices,
        slots: Vec<usize>,
        order: StopOrder,
        origin: &Origin,
        deadline: Option<Instant>,
        cx: &mut Context,
    ) -> Self {
        let deadline = deadline.unwrap_or(cx.after(STOP_WITHIN));
        for slot in &slots {
            let machine = devices.touch(*slot);
            (machine.stops).engage(&mut machine.device, &order, origin, deadline, cx);
        }
        Self {
            order,
            began: cx.now.instant,
            devices: slots.into_iter().map(|slot| (slot, None)).collect(),
        }
    }

    /// A stop that the cluster keeps. A device that it names and the bench no longer has may be
    /// here under another name, so then every device is stopped.
    pub fn of_facility(devices: &mut Devices, order: StopOrder, cx: &mut Context) -> Self {
        let named = order.only.as_ref().and_then(|id| devices.slot(id, cx).ok());
        let slots = named.map_or_else(|| devices.serving_slots(), |slot| vec![slot]);
        Self::begin(devices, slots, order, &Origin::Facility, None, cx)
    }

    /// Repeats the stops that a crash cut off between a device's latch and its receipt. The cluster
    /// may not offer them again: it takes the receipt of any one device as the whole bench's.
    pub fn resume(devices: &mut Devices, cx: &mut Context) {
        for slot in devices.serving_slots() {
            for order in devices[slot].device.ledger().unrecorded_stops() {
                Self::begin(devices, vec![slot], order, &Origin::Facility, None, cx);
            }
        }
    }

    /// The bench's own stop of every device.
    pub fn unasked(devices: &mut Devices, reason: &str, cx: &mut Context) {
        let order = own_order(reason, cx);
        let slots = devices.serving_slots();
        Self::begin(devices, slots, order, &Origin::Direct, None, cx);
    }

    /// Answers `call` once every device has a result.
    pub fn poll(
        &mut self,
        call: CallId,
        reply: &Reply,
        devices: &Devices,
        cx: &mut Context,
    ) -> Option<()> {
        for (slot, stopped) in self.devices.iter_mut().filter(|(_, it)| it.is_none()) {
            let machine = &devices[*slot];
            *stopped = machine.stops.result(&machine.device, self.order.id);
        }
        let stopped = self.devices.iter().map(|(_, stopped)| stopped.as_ref());
        let stopped: Vec<&Stopped> = stopped.collect::<Option<_>>()?;
        let results = stopped.iter().map(|it| it.summary.clone()).collect();
        match reply {
            Reply::Receipt => cx.answer(call, stopped.first()?.answer()),
            Reply::Results => cx.emit(Action::Answer(call, Ok(Answer::Stopped(results)))),
            Reply::Summary => self.record_summary(call, results, devices, cx),
        }
        Some(())
    }

    /// It stands under the first device that did not confirm, or else the first (CORE-076).
    fn record_summary(
        &self,
        call: CallId,
        results: Vec<DeviceStop>,
        devices: &Devices,
        cx: &mut Context,
    ) {
        let failed = results.iter().position(|it| it.status != Status::Completed);
        let Some((slot, _)) = self.devices.get(failed.unwrap_or(0)) else {
            let error = MhsError::new(Code::DeviceUnknown, "the bench has no devices");
            return cx.fail(call, error);
        };
        let device = &devices[*slot].device;
        let endpoint = cx.identity.endpoint_id.clone();
        let act = (self.order).act(endpoint, device.id().clone(), device.description().mode);
        let mut receipt = device.begin_receipt(act, cx);
        summarise(&mut receipt, self.order.id, results, cx.since(self.began));
        let unchained = json::to_raw(&receipt);
        let ticket = cx.commit(Entry::receipt(receipt, Filing::Note));
        cx.defer(DeferredAnswer {
            deadline: Some(cx.after(GRACE)),
            otherwise: Ok(unchained),
            ..DeferredAnswer::new(call, ticket)
        });
    }
}
