//! P6: a stop stays latched until it is reset. That it needs no quorum is judged in `service`.

use std::time::Instant;

use fabric_schemas::receipt::{Receipt, Status};

use super::{Case, Promise, Verdict};
use crate::facility::{Change, Device};
use crate::history::{Call, Event};
use crate::request::Request;

/// A caller's knowledge that a device was latched.
pub struct Latch<'a> {
    pub call: &'a Call,
    pub receipt: &'a Receipt,
    /// If not, the caller was told that a restart could lose it.
    pub is_durable: bool,
}

impl Latch<'_> {
    /// Otherwise a command that was dispatched before it may still be on its way.
    pub fn is_confirmed(&self) -> bool {
        self.receipt.status == Status::Completed
    }
}

pub fn latches<'a>(case: &'a Case, device: Device) -> Vec<Latch<'a>> {
    let id = device.id();
    let latch = |call: &'a Call| {
        let given = call.receipt.as_ref()?;
        let (receipt, is_durable) = match call.request {
            Request::Stop(Some(stopped)) if stopped == device => (given, given.evidence.is_some()),
            Request::Stop(None) => {
                let mut entries = given.vendor.estop.as_ref()?.devices.iter();
                let own = entries.find(|it| it.device_id.as_str() == id)?.receipt_id?;
                (case.record.iter().find(|it| it.receipt_id == own)?, true)
            }
            _ => return None,
        };
        Some(Latch {
            call,
            receipt,
            is_durable,
        })
    };
    case.observed
        .calls
        .iter()
        .filter_map(|call| latch(call))
        .collect()
}

pub fn check(case: &Case, verdict: &mut Verdict) {
    for (&device, log) in &case.observed.logs {
        for latch in latches(case, device) {
            let (stopped, until) = (latch.call.ended, held_until(case, device, &latch));
            let intruder = log.iter().find(|arrival| {
                let is_later =
                    latch.is_confirmed() || case.first_sent(device, arrival) > Some(stopped);
                is_later && arrival.at > stopped && until.is_none_or(|until| arrival.at < until)
            });
            verdict.expect(Promise::P6, intruder.is_none(), || {
                let acted = intruder.map(|it| case.time(it.at)).unwrap_or_default();
                let stopped = case.time(stopped);
                format!("{device} was stopped by {stopped}, and acted at {acted} with no reset")
            });
        }
        check_kept_stops(case, device, verdict);
    }
}

/// The first moment at which the latch may rightly have been gone.
pub fn held_until(case: &Case, device: Device, latch: &Latch) -> Option<Instant> {
    let resets = case
        .observed
        .calls
        .iter()
        .filter(|call| match call.request {
            // The answer to a reset may be lost, or cross the stop's. The record has their order.
            Request::Reset(reset, id) if reset == device => {
                let was_over = call.receipt.is_some() && call.ended < latch.call.began;
                let releases = |it: &Receipt| {
                    it.status == Status::Completed
                        && it.state_revision_after > latch.receipt.state_revision_after
                };
                // Revisions do not compare across the loss of a disk, which may take the reset's receipt too.
                let is_unsure = !call.was_denied()
                    && case.losses_after(device.host(), latch.call.began).count() > 0;
                !was_over && (is_unsure || case.recorded(id).any(releases))
            }
            _ => false,
        });
    let restarts = case.observed.events.iter().filter(|(at, event)| {
        let is_start =
            matches!(event, Event::Process(host, Change::Started) if *host == device.host());
        is_start && !latch.is_durable && *at > latch.call.began
    });
    let restarts = restarts.map(|(at, _)| *at);
    resets.map(|call| call.began).chain(restarts).min()
}

/// A stop that the cluster has committed reaches its devices in the end: one of the facility, even
/// a device that was away, and one of a device whose disk did not take it.
fn check_kept_stops(case: &Case, device: Device, verdict: &mut Verdict) {
    let id = device.id();
    for call in &case.observed.calls {
        let is_hit =
            matches!(call.request, Request::Stop(scope) if scope.is_none_or(|it| it == device));
        let given = (call.receipt.as_ref()).filter(|_| is_hit && call.via.is_member());
        let committed = given.filter(|given| {
            let is_of_it = |it: &Receipt| it.vendor.fabric.stop_id == given.vendor.fabric.stop_id;
            given.evidence.is_some() || case.record.iter().any(is_of_it)
        });
        let Some(stop) = committed.and_then(|it| it.vendor.fabric.stop_id) else {
            continue;
        };
        if case.losses_after(device.host(), call.began).count() > 0 {
            continue;
        }
        let is_own =
            |it: &Receipt| it.vendor.fabric.stop_id == Some(stop) && it.device_id.as_str() == id;
        verdict.expect(Promise::P6, case.record.iter().any(is_own), || {
            let at = case.time(call.began);
            format!("{device} never recorded the stop of {at}")
        });
    }
}
