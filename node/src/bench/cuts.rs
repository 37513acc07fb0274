//! Telling an owner that its output was cut, whichever of the bench's devices it commands next.

use fabric_schemas::bench::Command;
use fabric_schemas::owner::{Cut, Recipient, tells_of_cuts};
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{MhsError, RawJson, SessionId};

use super::Bench;
use crate::context::Arrival;
use crate::journal::Entry;

impl Bench {
    pub(super) async fn command(
        &self,
        mut command: Command,
        arrival: Arrival,
    ) -> Result<RawJson, MhsError> {
        let (device, caller) = (self.device(&command.device_id)?, command.by.recipient());
        // The device looks at its own cuts just before it acts.
        let mut others = self.untold_cuts(&caller);
        others.retain(|cut| cut.device_id != command.device_id);
        command.clearance.cuts.extend(others.iter().cloned());
        let answer = device.submit(command, arrival).await?;
        let receipt = || serde_json::from_str::<Receipt>(answer.get());
        if !others.is_empty() && receipt().is_ok_and(|it| tells_of_cuts(&it)) {
            self.mark_told(&caller, &others);
        }
        Ok(answer)
    }

    pub(super) fn untold_cuts(&self, owner: &Recipient) -> Vec<Cut> {
        let (fitted, mut untold) = (self.fitted.read().clone(), Vec::new());
        for device in fitted.devices.values() {
            let live = device.live();
            let cuts = live.ledger.cuts.iter();
            untold.extend(cuts.filter(|cut| cut.is_news_to(owner, None)).cloned());
        }
        untold
    }

    /// The cuts that only this session could still be told of. One that named a `client` has
    /// none, since a later session of that client is told.
    pub(super) fn cuts_unheard_by(&self, session: &SessionId) -> Vec<Cut> {
        let (client, mut unheard) = (Some(session.to_string()), Vec::new());
        let is_unheard = |cut: &&Cut| cut.untold.iter().any(|it| it.client == client);
        for device in self.devices() {
            let live = device.live();
            unheard.extend(live.ledger.cuts.iter().filter(is_unheard).map(|cut| Cut {
                untold: Vec::new(),
                ..cut.clone()
            }));
        }
        unheard
    }

    pub(super) fn mark_told(&self, owner: &Recipient, cuts: &[Cut]) {
        for told in cuts {
            if let Ok(device) = self.device(&told.device_id) {
                device.update(|live| {
                    live.dirty |= live.ledger.mark_told(owner, |cut| cut.is_same(told));
                    device.file(live, Entry::checkpoint());
                });
            }
        }
    }
}
