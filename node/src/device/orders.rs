//! A device under its standing orders, and asked ahead about a permit or a plan.

use std::sync::Arc;
use std::time::Duration;

use fabric_proto::orders::Orders;
use fabric_proto::rehearsal::{Finding, Rehearsal};
use fabric_schemas::owner::End;
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, LeaseId, MhsError, ResourceId};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::Device;
use crate::context::Arrival;
use crate::envelope::{self, Twin};
use crate::journal::{Entry, Ticket};

impl Device {
    /// The orders hold on return. The ticket says when they, or newer ones, are on disk.
    pub fn obey(self: &Arc<Self>, orders: &Orders, arrival: Arrival) -> Ticket {
        let now_ms = self.bench.journal.running_ms();
        let sent_ms = now_ms.saturating_sub(millis(arrival.sent.elapsed()));
        self.update(|live| {
            let was_free = live.ledger.check_custody(&self.rules).is_ok();
            live.dirty |= live.ledger.standing.obey(self.id(), orders, sent_ms);
            // Whoever locks a device out may be about to reach into it.
            if let Err(barred) = live.ledger.check_custody(&self.rules)
                && was_free
                && (live.ledger.driven.is_some() || live.acting().next().is_some())
            {
                self.secure_now(live, &self.unasked(&barred.message));
            }
            self.review_owner(live);
            self.note_later_lease(live);
            self.file(live, Entry::checkpoint())
        })
    }

    /// Waits until the lease runs out or is ended, and says how it did.
    pub async fn lease_ends(&self, lease: &LeaseId) -> End {
        let mut changed = self.seat.changed.subscribe();
        loop {
            let remaining_ms = {
                let live = self.live();
                if let Some(end) = self.lease_end(&live, lease) {
                    return end;
                }
                let now_ms = self.bench.journal.running_ms();
                (live.ledger.standing.remaining_ms(lease, now_ms)).unwrap_or_default()
            };
            let _changed_or_due =
                timeout(Duration::from_millis(remaining_ms), changed.changed()).await;
        }
    }

    /// The stop epoch that a permit for this input would hold for, or why none could be used.
    pub fn preview(
        &self,
        capability: &CapabilityId,
        resource: &ResourceId,
        input: Value,
    ) -> Result<u64, MhsError> {
        let binding = self.rules.contract.resolve(capability, Some(resource))?;
        let epoch = {
            let ledger = &self.live().ledger;
            envelope::preview(&self.rules, ledger, binding)?;
            ledger.stop_epoch
        };
        binding.check(input).map(|_| epoch)
    }

    pub async fn rehearse(&self, rehearsal: Rehearsal, deadline: Instant) -> Vec<(usize, Finding)> {
        let (look, interlocks) = tokio::join!(self.look(), self.interlocks(deadline));
        let ledger = self.live().ledger.clone();
        let (now_ms, date) = (self.bench.journal.running_ms(), self.bench.now());
        Twin::new(&self.rules, ledger, look.readings, interlocks, now_ms, date).rehearse(rehearsal)
    }
}
