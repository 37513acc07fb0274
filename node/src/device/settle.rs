//! Settling an unknown outcome: by a reading, or by an operator's word. Never by resending.

use fabric_proto::bench::CommandRef;
use fabric_schemas::receipt::{Receipt, Reconciles, Status, Verification};
use fabric_schemas::{Code, CommandId, MhsError, Object, RawJson, ReceiptId, json};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::{Device, Live, Look};
use crate::envelope::{Disturbance, Shown};
use crate::journal::{Filing, Recorded, Ticket};
use crate::operation::belongs_to;

/// `x-vendor.resolution`: who settled an outcome by their word, and why.
#[derive(Serialize)]
struct Resolution<'a> {
    by: &'a str,
    applied: bool,
    reason: &'a str,
}

impl Device {
    pub async fn outcome(&self, command_id: CommandId) -> Result<Option<Recorded>, MhsError> {
        let former_ids = self.live().ledger.former_ids.clone();
        for id in [self.id()].into_iter().chain(&former_ids) {
            if let Some(found) = self.bench.journal.outcome(id, command_id).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The command's current receipt, for its own principal or an operator.
    pub async fn command(&self, asked: &CommandRef) -> Result<Recorded, MhsError> {
        // Looked up first: a command leaves `open` only once the journal has it.
        let open = self.live().open.get(&asked.command_id).cloned();
        let running = open.as_ref().and_then(|it| it.snapshot(&self.bench));
        let found = self.outcome(asked.command_id).await?.or_else(|| {
            let raw = json::to_raw(running.as_ref()?);
            running.map(|receipt| Recorded { receipt, raw })
        });
        let found = found.filter(|found| belongs_to(&found.receipt, &asked.principal));
        found.ok_or_else(|| {
            // It has acted, and its receipt is on the way to the disk.
            let has_acted =
                |it: Receipt| it.started_at.is_some() && belongs_to(&it, &asked.principal);
            if open.is_some_and(|operation| has_acted(operation.receipt())) {
                return still_open();
            }
            let message = format!("{} has run no command {}", self.id(), asked.command_id);
            MhsError::new(Code::EvidenceUnknown, message)
                .reason("command_unknown")
                .remedy("Check the id and the device. Sending it again with this id is safe.")
        })
    }

    pub async fn reconcile(
        &self,
        asked: &CommandRef,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        let found = self.command(asked).await?;
        if found.receipt.status != Status::Unknown {
            return Ok(found.raw);
        }
        let _settled_or_not = timeout_at(deadline, self.settle_by_reading(asked.command_id)).await;
        Ok(self.command(asked).await?.raw)
    }

    /// Ok if the outcome is settled or no reading can settle it; an error if one still might.
    pub(super) async fn settle_by_reading(&self, command_id: CommandId) -> Result<(), MhsError> {
        let unknown = self
            .outcome(command_id)
            .await?
            .ok_or_else(still_open)?
            .receipt;
        let resource = unknown.resource_ids.first();
        let binding = self
            .rules
            .contract
            .resolve(&unknown.capability_id, resource);
        let (Ok(binding), Some(sent)) = (binding, unknown.vendor.fabric.input.as_object()) else {
            return Ok(());
        };
        let provable = |live: &Live| disturbance(live, command_id) < Disturbance::Overwritten;
        if !crate::command::is_verifiable(binding, sent) || !provable(&self.live()) {
            return Ok(());
        }
        let shown = self.await_readback(binding, sent).await?;
        let after = self.look().await;

        let _settling = self.seat.settling.lock().await;
        let ticket = self.update(|live| {
            let error = match (shown, disturbance(live, command_id)) {
                (Shown::Sent, Disturbance::None | Disturbance::Stopped) => None,
                (Shown::Other(mismatch), Disturbance::None) => Some(mismatch),
                _ => return None,
            };
            let how = error
                .as_ref()
                .map_or(Verification::Verified, |_| Verification::Mismatch);
            Some(self.settle(live, &unknown, error, how, &after, Object::new()))
        });
        match ticket {
            Some(mut ticket) => ticket.written().await,
            None => Ok(()),
        }
    }

    pub async fn resolve(
        &self,
        asked: &CommandRef,
        applied: bool,
        reason: &str,
    ) -> Result<RawJson, MhsError> {
        if !asked.principal.is_operator() {
            let message = "only an operator may resolve an unknown outcome";
            return Err(MhsError::new(Code::Forbidden, message).reason("operator_required"));
        }
        let _settling = self.seat.settling.lock().await;
        // Whatever an earlier settlement queued is read back below, or this call fails.
        let mut queued = self.update(|live| self.file(live, crate::journal::Entry::checkpoint()));
        queued.written().await?;
        let Recorded { receipt, raw } = self.command(asked).await?;
        let agreed = if applied {
            Status::Completed
        } else {
            Status::Failed
        };
        match receipt.status {
            Status::Unknown => {}
            status if status == agreed && receipt.vendor.reconciles.is_some() => return Ok(raw),
            status => {
                let message = format!("the command is {status}, not unknown");
                return Err(MhsError::new(Code::InvalidParams, message)
                    .reason("not_unknown")
                    .remedy("Only an unknown outcome can be resolved."));
            }
        }
        let by = &asked.principal.id;
        let error = (!applied).then(|| {
            let message = format!("{by} found that the command did not take effect: {reason}");
            MhsError::new(Code::DeviceFailed, message).reason("resolved_not_applied")
        });
        let resolution = json::to_value(&Resolution {
            by,
            applied,
            reason,
        });
        let notes = Object::from_iter([("resolution".to_owned(), resolution)]);
        let (how, unread) = (Verification::Attested, Look::blind());
        let mut ticket =
            self.update(|live| self.settle(live, &receipt, error, how, &unread, notes));
        ticket.chained().await
    }

    /// An unknown outcome from before the instrument was renamed is listed and settled under its
    /// new name, so it gets a receipt there.
    pub(super) async fn refile_unknowns(&self) -> Result<(), MhsError> {
        let _settling = self.seat.settling.lock().await;
        let unsettled = self.live().ledger.unsettled.clone();
        for command in unsettled {
            let found = self.outcome(command.command_id).await?;
            let Some(Recorded { mut receipt, .. }) = found else {
                continue;
            };
            if receipt.device_id != *self.id() && receipt.status == Status::Unknown {
                let former =
                    json!({"device_id": receipt.device_id, "receipt_id": receipt.receipt_id});
                receipt.vendor.other.insert("formerly".to_owned(), former);
                (receipt.receipt_id, receipt.evidence) = (ReceiptId::generate(), None);
                receipt.device_id = self.id().clone();
                let mut ticket = self.update(|live| {
                    self.advance(live, &mut receipt, false);
                    self.chain(live, &receipt, Filing::Outcome)
                });
                ticket.written().await?;
            }
        }
        Ok(())
    }

    /// Chains the final receipt of an `unknown` one, and lifts its hold.
    fn settle(
        &self,
        live: &mut Live,
        unknown: &Receipt,
        error: Option<MhsError>,
        how: Verification,
        after: &Look,
        notes: Object,
    ) -> Ticket {
        let mut receipt = unknown.clone();
        receipt.receipt_id = ReceiptId::generate();
        receipt.evidence = None;
        receipt.ended_at = Some(self.bench.now().max(unknown.accepted_at));
        receipt.vendor.reconciles = Some(Reconciles::of(unknown));
        receipt.vendor.other.extend(notes);
        receipt.vendor.fabric.verification = Some(how);
        receipt.vendor.fabric.state = None;
        self.advance(live, &mut receipt, false);
        self.record_state(live, &mut receipt, after);
        receipt.status = error.as_ref().map_or(Status::Completed, |_| Status::Failed);
        if error.is_none() {
            let resource = receipt.resource_ids.first();
            let binding = self
                .rules
                .contract
                .resolve(&receipt.capability_id, resource);
            receipt.effects = binding.map(|b| b.effects.clone()).unwrap_or_default();
            receipt.output =
                crate::command::write_output(&receipt, after).or(Some(Object::new().into()));
        }
        receipt.error = error;
        live.ledger_mut().settle(receipt.command_id);
        self.announce_outcome(&receipt);
        self.chain(live, &receipt, Filing::Outcome)
    }
}

/// A command that is no longer listed has been settled or forgotten: no reading applies to it.
fn disturbance(live: &Live, command_id: CommandId) -> Disturbance {
    let mut unsettled = live.ledger.unsettled.iter();
    let found = unsettled.find(|unsettled| unsettled.command_id == command_id);
    found.map_or(Disturbance::Overwritten, |found| found.disturbance)
}

fn still_open() -> MhsError {
    MhsError::new(
        Code::DeviceNotReady,
        "the command's receipt is not durable yet",
    )
}
