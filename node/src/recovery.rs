//! From what the journal holds to where each device stood.

use std::collections::BTreeMap;
use std::sync::Arc;

use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, DeviceId, MhsError};

use crate::context::Context;
use crate::device::Seat;
use crate::envelope::{Disturbance, Unsettled};
use crate::journal::{Entry, Filing, Intent, Recovered};

/// A crash loses the revisions of commands whose receipts were not durable yet. No more
/// than this many can be open, so no earlier revision is ever current again (CORE-173).
const REVISION_STRIDE: u64 = 1000;

/// Closes the last run's open intents. Each device that the bench ever had gets its seat.
pub fn recover(bench: &Context, mut recovered: Recovered) -> BTreeMap<DeviceId, Arc<Seat>> {
    close_intents(bench, &mut recovered);
    let seats = recovered.ledgers.into_iter().map(|(id, mut ledger)| {
        ledger.end_swings(None, bench.journal.running_ms());
        let revision = recovered
            .revisions
            .get(&id)
            .map_or(0, |r| r + REVISION_STRIDE);
        (id, Arc::new(Seat::new(ledger, revision)))
    });
    seats.collect()
}

/// An intent with no receipt is `unknown` (P3), and its device owes its safe state.
/// That holds for a device that is no longer configured too: its ledger waits for it.
fn close_intents(bench: &Context, recovered: &mut Recovered) {
    for Intent {
        mut receipt,
        idempotent,
    } in std::mem::take(&mut recovered.intents)
    {
        let message = "the bench stopped while this command was open, so it may have acted";
        receipt.error =
            Some(MhsError::new(Code::OutcomeUnknown, message).reason("endpoint_restarted"));
        receipt.status = Status::Unknown;
        receipt.ended_at = Some(bench.now().max(receipt.accepted_at));
        tracing::warn!(device = %receipt.device_id, command = %receipt.command_id, "{message}");

        let ledger = recovered
            .ledgers
            .entry(receipt.device_id.clone())
            .or_default();
        ledger.overwrite(receipt.resource_ids.first());
        ledger.unsettle(Unsettled::of(&receipt, idempotent, Disturbance::Stopped));
        ledger.demand_safe_state();
        let entry = Entry::receipt(&receipt, Filing::Outcome, Vec::new());
        bench
            .journal
            .submit(entry, Some((&receipt.device_id, ledger)));
    }
}
