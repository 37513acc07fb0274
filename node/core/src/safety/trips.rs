//! Holding what an instrument shows against what its bench believes of it. Every read comes
//! through here, so an output that trips, or is switched at its panel, is noticed by the next one.

use std::time::{Duration, Instant};

use fabric_schemas::{CapabilityId, Object, ResourceId};
use serde_json::json;

use super::safe_state;
use crate::context::{Context, Stamp};
use crate::device::{Device, Interruption, Scan, Service};
use crate::envelope::Showing;

/// How long a slow instrument may take to show what a command switched on.
const FOLLOWS_WITHIN: Duration = Duration::from_secs(15);
/// For how long after a safe state a command of unknown outcome is looked out for.
const LATE_COMMAND_WITHIN: Duration = Duration::from_secs(300);

/// Nothing is changing the device, so what it shows is its own doing.
pub fn is_at_rest(device: &Device) -> bool {
    !device.ledger().owes_safe_state
        && !device.stop_path.is_running()
        && !device.open.iter().any(|it| it.may_be_changing())
}

/// It has confirmed its safe state and is latched, or a lost command may yet arrive (P12).
pub fn must_stay_safe(device: &Device, cx: &Context) -> bool {
    let (ledger, activity) = (device.ledger(), &device.activity);
    let is_recent = |at: Option<Instant>| at.is_some_and(|at| cx.since(at) < LATE_COMMAND_WITHIN);
    let awaits_late_command = ledger.driven.is_none()
        && (!ledger.unsettled.is_empty() || is_recent(activity.last_unknown()))
        && is_recent(activity.last_change().map(|it| it.at));
    device.safety.is_confirmed() && (ledger.latch.is_some() || awaits_late_command)
}

/// By the readings that began after the latest command or stop.
pub fn showing(device: &Device) -> Showing {
    device.rules().safe_fields.showing(|resource, field| {
        let state = (device.instrument).state_since(resource, device.activity.last_change());
        state?.get(field)
    })
}

pub fn showing_in(device: &Device, scan: &Scan) -> Showing {
    device
        .rules()
        .safe_fields
        .showing(|resource, field| scan.value(resource, field))
}

/// Takes in a reading that no receipt will record. `read` says when it began, and whether it is
/// partial.
pub fn notice<'a>(
    device: &mut Device,
    states: impl IntoIterator<Item = (&'a ResourceId, &'a Object)>,
    read: (Stamp, bool),
    cx: &mut Context,
) {
    // While a short command acts, that command announces the change, with the revision that it makes.
    if device.open.acting().all(|it| it.class.long_running) {
        for (resource, state) in states {
            let revision = device.record.revision;
            (device.instrument).announce(resource, state, read, revision, cx);
        }
    }
    let has_safe_values = !device.description().fabric.safe_values.is_empty();
    let is_served = device.service != Service::Removed;
    if has_safe_values && is_served && is_at_rest(device) && !must_stay_safe(device, cx) {
        follow_output(device, cx);
    }
}

pub fn notice_scan(device: &mut Device, scan: &Scan, cx: &mut Context) {
    if scan.states().next().is_some() {
        notice(device, scan.states(), (scan.began, scan.is_partial), cx);
    }
}

/// Enters in the ledger a change that no command made.
fn follow_output(device: &mut Device, cx: &mut Context) {
    let showing = showing(device);
    let has_risen = (device.record).update(|ledger| ledger.output.note_risen(&showing));
    if showing.is_on() && device.ledger().output.on_since.is_none() {
        let touched = device.activity.last_change();
        let follows_command = touched.is_some_and(|it| cx.since(it.at) < FOLLOWS_WITHIN);
        let output = &mut device.record.ledger_mut().output;
        output.note_on(&showing, follows_command, cx.now.wall);
    } else if !note_what_is_off(device, &showing, cx) && !has_risen {
        return;
    }
    device.save_ledger(cx);
}

/// Records a trip, and that the output is off if all of it is. True if either is news.
pub fn note_what_is_off(device: &mut Device, showing: &Showing, cx: &mut Context) -> bool {
    let mut tripped = None;
    device.record.update(|ledger| {
        tripped = ledger.output.take_tripped(showing);
        tripped.is_some()
    });
    if let Some((_, field)) = &tripped {
        record_trip(device, field, showing.is_safe(), cx);
    }
    let is_off = showing.is_safe() && device.ledger().output.on_since.is_some();
    if is_off {
        device.record.ledger_mut().output.note_off();
    }
    is_off || tripped.is_some()
}

/// A trip of `field`, in words.
pub fn describe(field: &str) -> String {
    format!("the instrument switched `{field}` off by itself, or somebody did at its panel")
}

/// If the rest of the device is still on, the receipt must not claim its safe state.
fn record_trip(device: &mut Device, field: &str, is_safe: bool, cx: &mut Context) {
    let reason = describe(field);
    device.warn(&reason, cx);
    let mut receipt = match is_safe {
        true => device.own_receipt(CapabilityId::SAFE_STATE, json!({ "reason": reason }), cx),
        false => device.alert_receipt("output_cut", &reason, cx),
    };
    let why = Interruption::unasked(&reason, cx);
    safe_state::note_cut(device, &why, cx).enter(&mut receipt);
    if is_safe {
        device.advance_revision(&mut receipt, true);
        safe_state::report(device, &mut receipt, Ok(()), &[], cx);
    }
    device.save_note(receipt, cx);
    let what = if is_safe { "safe_state" } else { "output_cut" };
    device.announce_safety(what, &reason, cx);
}

/// Takes in the reads that nobody waits for. True if one has ended.
pub fn advance_refreshes(device: &mut Device, cx: &mut Context) -> bool {
    let scan = device.refreshes.poll(&mut device.instrument, cx);
    scan.map(|scan| notice_scan(device, &scan, cx)).is_some()
}

/// A read of the safe values that somebody waits for, for a while.
#[derive(Clone, Copy)]
pub struct SafeValuesRead {
    began: Stamp,
    give_up: Option<Instant>,
}

impl SafeValuesRead {
    pub fn begin(device: &mut Device, give_up: Option<Instant>, cx: &mut Context) -> Self {
        let safe_values = &device.description().fabric.safe_values;
        let scan = device.instrument.scan_like(safe_values, cx);
        let began = scan.began;
        device.refreshes.add(scan);
        Self { began, give_up }
    }

    /// Nothing reads a device that is off, so somebody may have switched it on at its panel.
    /// None if it is not off, or cannot show that.
    pub fn if_off(device: &mut Device, give_up: Instant, cx: &mut Context) -> Option<Self> {
        let can_show = !device.description().fabric.safe_values.is_empty();
        let is_off = device.ledger().output.on_since.is_none() && is_at_rest(device);
        (can_show && is_off).then(|| Self::begin(device, Some(give_up), cx))
    }

    /// The read goes on after it is given up, and tells whoever asks next.
    pub fn poll(self, device: &Device, cx: &mut Context) -> Option<()> {
        if device.refreshes.is_running(self.began) {
            cx.wait_until(self.give_up?)?;
        }
        Some(())
    }
}
