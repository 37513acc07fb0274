//! A device enters service, or leaves it, and the record is told.

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::{CapabilityId, DeviceId, InstanceId, json};
use serde_json::json;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::reading::recordable;
use super::{Device, Live, Look, Seat};
use crate::context::Context;
use crate::fitting::Fitting;
use crate::journal::{Entry, Filing, Ticket};

/// An instrument that takes longer is served without having been read.
const FIRST_LOOK: Duration = Duration::from_millis(250);

impl Device {
    /// `live` is the seat's. [`Self::introduce`] must follow, ahead of any command.
    pub fn seated(
        bench: &Arc<Context>,
        fitting: Fitting,
        seat: &Arc<Seat>,
        live: &mut Live,
    ) -> Arc<Self> {
        let Fitting {
            name,
            rules,
            driver,
            configuration,
        } = fitting;
        let id = bench.endpoint_id.device(&bench.name, &name);
        let digest = rules.contract.digest();
        let known = live.ledger.instance.filter(|(served, _)| *served == digest);
        let instance = known.unwrap_or_else(|| (digest, InstanceId::generate()));
        let was_in_use = live.ledger.instance.is_some() || live.ledger.driven.is_some();
        live.ledger.limits_unchecked |= known.is_none() && was_in_use;
        if let Some(recording) = driver.recording() {
            live.revision = recording.keys().next_back().copied().unwrap_or_default();
        }
        bench
            .configurations
            .write()
            .insert(id.clone(), configuration.digest);
        let device = Arc::new(Self {
            bench: bench.clone(),
            manifest: Arc::new(rules.contract.manifest(id, instance.1)),
            seat: seat.clone(),
            retired: CancellationToken::new(),
            rules,
            driver,
            configuration,
        });
        device.resume_owner(live);
        device
    }

    /// The receipt holds the manifest and the configuration's files, if the record lacks them.
    /// It also makes the revision durable, and a replay starts from it.
    pub fn introduce(&self, live: &mut Live, look: Option<&Look>) -> Ticket {
        let mut receipt = self.own_receipt(CapabilityId::DESCRIBED, json!({}));
        let instance = (self.rules.contract.digest(), self.manifest.instance_id);
        if live.ledger_mut().instance.replace(instance) != Some(instance) {
            receipt.output = Some(json::to_value(&self.manifest));
        }
        let configuration = (self.configuration.digest, self.description().mode);
        if live.ledger.configuration.replace(configuration) != Some(configuration) {
            let files = self.configuration.files.clone();
            receipt
                .vendor
                .other
                .insert("configuration".to_owned(), files);
        }
        receipt.state_hash_after = look.and_then(|look| self.hash(look));
        receipt.vendor.fabric.state = look.and_then(recordable);
        self.advance(live, &mut receipt, false);
        self.chain(live, &receipt, Filing::Note)
    }

    /// Nobody watched the instrument while its bench was down, so a latched one is stopped again.
    /// A stop that cannot be undone is the exception: repeating it would bar the reset for good.
    fn resume_stop(self: &Arc<Self>, live: &mut Live) -> Option<JoinHandle<()>> {
        let is_repeatable = self.description().safety.estop.terminal.is_none();
        let reason = if live.ledger.owes_safe_state {
            "the bench restarted before the device was known to be safe"
        } else if live.ledger.latch.is_some() && is_repeatable {
            "the device is latched, and its stop is confirmed anew"
        } else {
            return None;
        };
        Some(self.secure_now(live, &self.unasked(reason)))
    }

    /// Finishes what was left undone and reads the instrument, but does not wait for a slow one.
    pub async fn wake(self: &Arc<Self>) {
        let (device, securing) = (self.clone(), self.update(|live| self.resume_stop(live)));
        let mut looking = tokio::spawn(async move {
            if let Some(securing) = securing {
                let _recorded = securing.await;
            }
            let revision = device.live().revision;
            let look = device.retired.run_until_cancelled(device.refresh()).await;
            look.map(|look| (revision, look))
        });
        // A state stands in the record only under the revision at which it was read.
        let record = |device: &Self, looked: Option<(u64, Look)>, is_owed: bool| {
            device.update(|live| {
                let is_idle = live.open.is_empty() && !device.retired.is_cancelled();
                let look = looked.filter(|(revision, look)| {
                    is_idle && *revision == live.revision && look.state().is_ok()
                });
                (is_owed || look.is_some())
                    .then(|| device.introduce(live, look.as_ref().map(|it| &it.1)))
            })
        };
        let ticket = match timeout(FIRST_LOOK, &mut looking).await {
            Ok(looked) => record(self, looked.ok().flatten(), true),
            Err(_) => {
                let (ticket, device) = (record(self, None, true), self.clone());
                let late =
                    async move { drop(record(&device, looking.await.ok().flatten(), false)) };
                self.bench
                    .tasks
                    .spawn(self.bench.shutdown.clone().run_until_cancelled_owned(late));
                ticket
            }
        };
        self.bench.tasks.spawn(self.clone().monitor());
        if let Some(mut ticket) = ticket {
            let _stops_are_served_even_if_not = ticket.written().await;
        }
    }
}

/// Does nothing if the record has been told already.
pub fn record_removal(bench: &Context, id: &DeviceId, live: &mut Live) -> Option<Ticket> {
    let (digest, mode) = live.ledger.configuration.take()?;
    let mut receipt = bench.own_receipt(id, mode, CapabilityId::REMOVED, json!({}));
    receipt.vendor.fabric.configuration = Some(digest);
    receipt.output = Some(
        json!({ "may_be_on": live.ledger.output.may_be_on(), "safe_state_owed": live.ledger.owes_safe_state }),
    );
    (receipt.state_revision_before, receipt.state_revision_after) =
        (Some(live.revision), Some(live.revision));
    let entry = Entry::receipt(&receipt, Filing::Note, Vec::new());
    Some(bench.journal.submit(entry, Some((id, &live.ledger))))
}
