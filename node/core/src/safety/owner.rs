//! An output does not outlive its owner by accident (P10).

use std::time::Duration;

use fabric_proto::orders::Orders;
use fabric_schemas::manifest::LinkLoss;
use fabric_schemas::owner::{Cause, End, Recipient};
use fabric_schemas::principal::Principal;
use fabric_schemas::time::millis;
use fabric_schemas::{LeaseId, SessionId};

use super::safe_state;
use crate::context::Context;
use crate::device::{Device, Interruption};
use crate::envelope::Left;
use crate::event::Arrival;

/// A session's end is saved again once a renewal has moved it by this much.
const SAVE_AFTER_MS: u64 = 500;

/// The owner, if that is who asks for the output to go off, and so need not be told.
pub fn asker(device: &Device, principal: &Principal, session: &SessionId) -> Option<Recipient> {
    let owner = device.ledger().output.owner.as_ref()?;
    let is_its = owner.left.is_some() || *session == owner.session_id;
    (is_its && owner.recipient.principal == principal.id).then(|| owner.recipient.clone())
}

/// Takes up the owner that the ledger names, after a start or a reload.
pub fn resume(device: &mut Device, is_first_in_run: bool, cx: &mut Context) {
    let description = device.description();
    let has_no_readings = description.fabric.safe_values.is_empty();
    if has_no_readings && description.has_stop_path() && device.ledger().driven.is_some() {
        let output = &mut device.record.ledger_mut().output;
        output.on_since.get_or_insert(cx.now.wall);
    }
    if let Some(owner) = device.ledger().output.live_owner()
        && (is_first_in_run || !cx.sessions.knows(&owner.session_id))
    {
        let remaining_ms = match owner.is_local {
            true => 0,
            false => owner.session_ends_ms.saturating_sub(cx.now.running_ms),
        };
        (cx.sessions).resume(&owner.session_id, remaining_ms, cx.now.instant);
    }
}

/// Acts on the owner's end, if it has come. True if it had.
pub fn review(device: &mut Device, cx: &mut Context) -> bool {
    if device.ledger().owes_safe_state {
        return false;
    }
    let Some(end) = owner_end(device, cx) else {
        save_session_end(device, cx);
        return false;
    };
    end_ownership(device, end, cx);
    true
}

fn owner_end(device: &Device, cx: &mut Context) -> Option<End> {
    let owner = device.ledger().output.live_owner()?;
    if outlives(device, &owner.session_id, cx) && device.open.is_any_acting() {
        return None;
    }
    let lease = owner.lease.as_ref();
    let ended_early = lease.and_then(|it| device.ledger().standing.end_of(it).cloned());
    ended_early
        .or_else(|| session_end(&owner.session_id, cx))
        .or_else(|| lease_end(device, lease?, cx))
        .or_else(|| {
            let end = lease_end(device, owner.later_lease.as_ref()?, cx);
            end.filter(|end| *end != End::InOrder)
        })
}

pub fn end_ownership(device: &mut Device, end: End, cx: &mut Context) {
    let in_order = end == End::InOrder;
    match end {
        End::InOrder => {}
        End::Abandoned(cause) if device.installed().config.holds_when_abandoned() => {
            record_held(device, &cause, cx);
        }
        End::Abandoned(cause) => switch_off_abandoned(device, cause, cx),
    }
    // Also for one that is going off: if the stop path fails and the device is reset, it is
    // still on, and nobody's.
    let at = cx.now.wall;
    let output = &mut device.record.ledger_mut().output;
    output.leave(Left { at, in_order });
    device.save_ledger(cx);
}

/// The record shows how a run ended, even though its device stays on.
fn record_held(device: &mut Device, cause: &Cause, cx: &mut Context) {
    let output = &device.ledger().output;
    let Some(owner) = output.on_since.and(output.owner.clone()) else {
        return;
    };
    let (who, why) = (owner.recipient.principal, &cause.reason);
    let reason = format!("{who} abandoned it, and it is held on: {why}");
    device.warn(&reason, cx);
    let mut receipt = device.alert_receipt("output_abandoned", &reason, cx);
    receipt.vendor.fabric.labels = owner.labels;
    device.save_note(receipt, cx);
}

fn switch_off_abandoned(device: &mut Device, mut cause: Cause, cx: &mut Context) {
    let Some(owner) = device.ledger().output.owner.clone() else {
        return;
    };
    let principal = &owner.recipient.principal;
    cause.reason = format!("{principal} abandoned it: {}", cause.reason);
    safe_state::secure(device, &Interruption::because(cause, cx), cx);
    // A session that has ended takes no more commands, so there is nobody to tell.
    let has_ended = (cx.sessions.check(&owner.session_id, cx.now.instant)).is_err();
    if has_ended && owner.recipient.client.as_deref() == Some(owner.session_id.as_str()) {
        (cx.cuts).mark_told(&owner.recipient, |cut| cut.device_id == *device.id());
    }
}

/// How a session has ended. Until it has, this waits for its expiry.
pub fn session_end(session: &SessionId, cx: &mut Context) -> Option<End> {
    let end = cx.sessions.end(session, cx.now.instant);
    end.map_err(|expires| cx.is_due(expires)).ok()
}

/// How a lease has ended. Until it has, this waits for its expiry.
pub fn lease_end(device: &Device, lease: &LeaseId, cx: &mut Context) -> Option<End> {
    let standing = &device.ledger().standing;
    if let Some(remaining_ms) = standing.remaining_ms(lease, cx.now.running_ms) {
        cx.is_due(cx.after(Duration::from_millis(remaining_ms)));
        return None;
    }
    let expired = || End::Abandoned(Cause::new("its lease expired"));
    Some(standing.end_of(lease).cloned().unwrap_or_else(expired))
}

/// Whether the link-loss policy lets running work outlive a session that nobody could renew.
pub fn outlives(device: &Device, session: &SessionId, cx: &Context) -> bool {
    device.description().fabric.link_loss == LinkLoss::Finish
        && cx.alone_since.is_some()
        && cx.sessions.has_lapsed(session, cx.now.instant)
}

/// When a session ends, on the running-time clock.
pub fn session_ends_ms(session: &SessionId, cx: &Context) -> u64 {
    cx.now.running_ms + millis(cx.sessions.remaining(session, cx.now.instant))
}

fn save_session_end(device: &mut Device, cx: &mut Context) {
    let Some(owner) = device.ledger().output.live_owner() else {
        return;
    };
    let ends_ms = session_ends_ms(&owner.session_id, cx);
    if ends_ms > owner.session_ends_ms + SAVE_AFTER_MS
        && let Some(owner) = &mut device.record.ledger_mut().output.owner
    {
        owner.session_ends_ms = ends_ms;
        device.save_ledger(cx);
    }
}

/// Takes the cluster's standing orders: leases, lockouts and arming.
pub fn obey(device: &mut Device, orders: &Orders, arrival: Arrival, cx: &mut Context) {
    let sent_ms = (cx.now.running_ms).saturating_sub(millis(cx.since(arrival.sent)));
    let id = device.id().clone();
    let was_free = device.ledger().check_custody(device.rules()).is_ok();
    (device.record).update(|ledger| ledger.standing.obey(&id, orders, sent_ms));
    // Whoever locks a device out may be about to reach into it.
    if let Err(barred) = device.ledger().check_custody(device.rules())
        && was_free
        && (device.ledger().driven.is_some() || device.open.is_any_acting())
    {
        safe_state::secure_unasked(device, &barred.message, cx);
    }
    review(device, cx);
    // An owner that leases its device afterwards loses its output with that lease too.
    device.record.update(|ledger| {
        let Some(owner) = &mut ledger.output.owner else {
            return false;
        };
        let held = ledger.standing.lease_of(&owner.session_id);
        let later = held.filter(|it| Some(*it) != owner.lease.as_ref()).cloned();
        std::mem::replace(&mut owner.later_lease, later) != owner.later_lease
    });
    device.save_ledger(cx);
}
