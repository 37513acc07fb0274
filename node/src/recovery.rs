//! From what the journal holds to devices that can be served.

use std::sync::Arc;

use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, InstanceId, MhsError};

use crate::context::Context;
use crate::device::Device;
use crate::envelope::{Disturbance, Unsettled};
use crate::fitting::Fitting;
use crate::journal::{Entry, Filing, Intent, Recovered};

/// A crash loses the revisions of commands whose receipts were not durable yet. No more
/// than this many can be open, so no earlier revision is ever current again (CORE-173).
const REVISION_STRIDE: u64 = 1000;

/// Closes the last run's open intents, and takes each device to where it can take commands.
pub async fn recover(
    bench: &Arc<Context>,
    mut recovered: Recovered,
    fittings: Vec<Fitting>,
) -> Vec<Arc<Device>> {
    close_intents(bench, &mut recovered);
    let waking = fittings.into_iter().map(
        |Fitting {
             name,
             rules,
             driver,
         }| {
            let id = bench.endpoint_id.device(&bench.name, &name);
            let mut ledger = recovered.ledgers.remove(&id).unwrap_or_default();
            ledger.end_swings(None, bench.journal.running_ms());
            let digest = rules.contract.digest();
            let known = ledger.instance.filter(|(served, _)| *served == digest);
            let (_, instance_id) = *(ledger.instance)
                .insert(known.unwrap_or_else(|| (digest, InstanceId::generate())));
            let revision = match driver.recording() {
                Some(recording) => recording.keys().next_back().copied(),
                None => recovered.revisions.get(&id).map(|r| r + REVISION_STRIDE),
            };
            let manifest = rules.contract.manifest(id, instance_id);
            let revision = revision.unwrap_or_default();
            let device = Arc::new(Device::new(
                bench.clone(),
                manifest,
                rules,
                driver,
                ledger,
                revision,
            ));
            async move {
                device.wake(known.is_none()).await;
                bench.tasks.spawn(device.clone().monitor());
                device
            }
        },
    );
    futures::future::join_all(waking).await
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
