//! Sending a device to its safe state, and recording whether it got there.

use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::stop_effect;
use fabric_schemas::{CapabilityId, CommandId, MhsError, OperationId};
use serde_json::json;

use crate::context::Context;
use crate::device::Trigger;
use crate::device::{Device, Interruption, Loss, NO_STOP_PATH, Notice, RunWait, Securing};

/// Cancels all effectful work and starts the stop path. No effectful command is admitted until
/// that has succeeded. Every way to the safe state comes through here, so none forgets the owner.
pub fn interrupt(device: &mut Device, why: &Interruption, cx: &mut Context) -> Securing {
    let mut cancelled = Vec::new();
    for operation in device.open.iter_mut().filter(|it| it.class.effectful) {
        if operation.interrupt(why, cx) {
            cancelled.extend(operation.id().cloned());
        }
    }
    device.record.ledger_mut().demand_safe_state();
    device.safety.note_demanded();
    Securing {
        run: device.stop_path.start(&device.instrument, cx),
        cancelled,
        loss: note_cut(device, why, cx),
    }
}

/// Ends one command early. If it may have acted, the whole device goes to its safe state.
pub fn cancel(device: &mut Device, command: CommandId, why: &Interruption, cx: &mut Context) {
    let operation = &mut device.open[command];
    if operation.interrupt(why, cx) && operation.class.effectful && operation.is_running() {
        let loss = interrupt(device, why, cx).loss;
        loss.enter_if_cut(device.open[command].receipt_mut());
    }
}

/// Notes that those who count on the output must be told that it is going off.
pub fn note_cut(device: &mut Device, why: &Interruption, cx: &mut Context) -> Loss {
    let id = device.id().clone();
    let ledger = device.record.ledger_mut();
    let labels = ledger.output.owner.as_ref().map(|it| it.labels.clone());
    let by_stop = why.trigger == Trigger::EmergencyStop;
    let mut cut = ledger.cut(&id, &why.reason, why.asker.as_ref(), by_stop, cx.now.wall);
    if let Some(cut) = &mut cut {
        cx.cuts.add(cut);
    }
    Loss {
        labels: labels.unwrap_or_default(),
        cut,
    }
}

/// Takes the device to its safe state unasked, without latching it, and records why.
pub fn secure(device: &mut Device, why: &Interruption, cx: &mut Context) -> RunWait {
    let securing = interrupt(device, why, cx);
    device.save_ledger(cx);
    device.warn(&format!("going to the safe state: {}", why.reason), cx);
    device.announce_safety("safe_state", &why.reason, cx);
    let mut input = json!({ "reason": why.reason });
    if why.by != cx.principal().id {
        input["by"] = why.by.as_str().into();
    }
    let mut receipt = device.own_receipt(CapabilityId::SAFE_STATE, input, cx);
    securing.loss.enter(&mut receipt);
    device.advance_revision(&mut receipt, true);
    let run = securing.run;
    device.safety.hold_report(receipt, securing);
    run
}

/// [`secure`], for a reason of the bench's own.
pub fn secure_unasked(device: &mut Device, reason: &str, cx: &mut Context) -> RunWait {
    secure(device, &Interruption::unasked(reason, cx), cx)
}

/// Steps the stop path, and chains the receipts that waited for it. True if anything moved.
pub fn advance(device: &mut Device, cx: &mut Context) -> bool {
    let mut moved = false;
    // A damaged bench may have forgotten a stop, so it never lifts an instrument's own latch.
    let is_latched = device.ledger().latch.is_some() || cx.is_damaged;
    while let Some(notice) = device.stop_path.poll(&device.instrument, is_latched, cx) {
        moved = true;
        match notice {
            Notice::RunEnded {
                result,
                is_superseded,
            } => {
                if !is_superseded {
                    end_run(device, &result, cx);
                }
                device.refreshes.add(device.instrument.scan(cx));
            }
            Notice::ReleaseFailed(error) => {
                let message = format!("the instrument's own latch stays engaged: {error}");
                device.warn(&message, cx);
            }
        }
    }
    while let Some((mut receipt, securing, result)) =
        device.safety.take_ended_report(&device.stop_path, cx)
    {
        moved = true;
        report(device, &mut receipt, result, &securing.cancelled, cx);
        device
            .safety
            .await_confirmation(&receipt, CapabilityId::SAFE_STATE);
        device.save_note(receipt, cx);
    }
    moved
}

fn end_run(device: &mut Device, result: &Result<(), MhsError>, cx: &mut Context) {
    device.activity.note_change(cx);
    match result {
        Ok(()) => {
            cx.cuts.confirm(device.id());
            let ledger = device.record.ledger_mut();
            ledger.reached_safe_state();
            if let Some(cut) = &mut ledger.last_cut {
                cut.unconfirmed = false;
            }
            device.safety.note_reached();
            device.activity.set_controller(None);
        }
        // Trying again cannot help, so the device is not held for it.
        Err(error) if error.has_reason(NO_STOP_PATH) => {
            device.record.ledger_mut().reached_safe_state();
        }
        Err(_) => return,
    }
    device.save_ledger(cx);
}

/// Completes the receipt of a run of the stop path. It claims no more than the declared
/// safe state (SAFE-044).
pub fn report(
    device: &Device,
    receipt: &mut Receipt,
    result: Result<(), MhsError>,
    cancelled: &[OperationId],
    cx: &mut Context,
) {
    let safe_state = &device.description().safety.safe_state.description;
    receipt.output = Some(json!({
        "safe_state_achieved": result.is_ok(),
        "safe_state": safe_state,
        "cancelled_operations": cancelled,
    }));
    let (status, summary) = match &result {
        Ok(()) => (Status::Completed, format!("safe state: {safe_state}")),
        Err(error) => {
            device.warn(&error.message, cx);
            let summary = "a stop was sent and not confirmed";
            (Status::Failed, summary.to_owned())
        }
    };
    if let Some(cut) = &mut receipt.vendor.cut {
        cut.unconfirmed = result.is_err();
    }
    receipt.status = status;
    receipt.effects = vec![stop_effect(summary)];
    receipt.error = result.err();
    receipt.ended_at = Some(cx.now.wall.max(receipt.accepted_at));
}

/// Records that the safe state, reported as unreached, has now been reached (CORE-077).
pub fn confirm(device: &mut Device, cx: &mut Context) {
    let Some(failed) = device.safety.take_confirmed() else {
        return;
    };
    let mut receipt = device.own_receipt(failed.class, json!({}), cx);
    receipt.vendor.fabric.labels = failed.labels;
    device.advance_revision(&mut receipt, true);
    report(device, &mut receipt, Ok(()), &[], cx);
    if let Some(output) = &mut receipt.output {
        output["confirms"] = failed.receipt_id.to_string().into();
    }
    device.save_note(receipt, cx);
    let reason = "the stop path succeeded on a retry";
    device.announce_safety("safe_state_confirmed", reason, cx);
}
