//! From what the journal holds to where each device stood.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::time::millis;
use fabric_schemas::{Code, DeviceId, MhsError, Timestamp};

use super::devices::Devices;
use crate::action::Report;
use crate::context::Context;
use crate::device::Record;
use crate::envelope::{Disturbance, Ledger, Unsettled};
use crate::journal::{Entry, Filing, Intent};

/// A crash loses the revisions of commands whose receipts were not durable yet. No more
/// than this many can be open, so no earlier revision is ever current again (CORE-173).
pub const REVISION_STRIDE: u64 = 1000;

pub fn recover(
    ledgers: BTreeMap<DeviceId, Ledger>,
    revisions: &BTreeMap<DeviceId, u64>,
    intents: Vec<Intent>,
    cx: &mut Context,
) -> Devices {
    let mut devices = Devices::default();
    for (id, mut ledger) in ledgers {
        ledger.end_swings(None, cx.now.running_ms);
        let revision = revisions.get(&id).map_or(0, |it| it + REVISION_STRIDE);
        devices.add_dormant(Record::new(id, ledger, revision));
    }
    for intent in intents {
        close_intent(devices.record_mut(&intent.receipt.device_id), intent, cx);
    }
    devices
}

/// An intent with no receipt is `unknown` (P3), and its device owes its safe state.
/// That holds for a device that is no longer configured too: its ledger waits for it.
pub fn close_intent(record: &mut Record, intent: Intent, cx: &mut Context) {
    let mut receipt = Arc::unwrap_or_clone(intent.receipt);
    let message = "the bench stopped while this command was open, so it may have acted";
    receipt.error = Some(MhsError::new(Code::OutcomeUnknown, message).reason("endpoint_restarted"));
    receipt.status = Status::Unknown;
    receipt.ended_at = Some(cx.now.wall.max(receipt.accepted_at));
    let warning = format!("{}: {message}", receipt.command_id);
    cx.report(Report::Warning(record.id().clone(), warning));

    let ledger = record.ledger_mut();
    ledger.overwrite(receipt.resource_ids.first());
    ledger.add_unknown(Unsettled::of(
        &receipt,
        intent.idempotent,
        Disturbance::Stopped,
    ));
    ledger.demand_safe_state();
    record.save(Entry::receipt(receipt, Filing::Outcome), cx);
}

/// Takes over the unknown outcomes and the budget use in receipts of earlier chains.
pub fn inherit(devices: &mut Devices, receipts: &[Receipt], ended_at: Timestamp, cx: &mut Context) {
    for receipt in receipts {
        let Ok(machine) = devices.get_mut(&receipt.device_id, cx) else {
            continue;
        };
        let age_ms = age_ms(receipt, ended_at, cx);
        let rules = machine.device.rules().clone();
        let ledger = machine.device.record.ledger_mut();
        ledger.inherit(&rules.contract, receipt, age_ms, cx.now.running_ms);
    }
    for slot in devices.serving_slots() {
        devices.touch(slot).device.save_ledger(cx);
    }
}

/// How much of its budgets' windows had run when its chain ended. That was no later than now,
/// even if a wrong clock has dated some of its receipts ahead.
pub fn age_ms(receipt: &Receipt, ended_at: Timestamp, cx: &Context) -> u64 {
    match receipt.vendor.fabric.clock_unsynchronised {
        true => 0,
        false => millis(ended_at.min(cx.now.wall).since(receipt.accepted_at)),
    }
}
