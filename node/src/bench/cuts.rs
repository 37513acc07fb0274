//! Telling an owner that its output was cut, whichever of the bench's devices it commands next.

use fabric_proto::bench::Command;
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

    fn cuts_where(&self, is_wanted: impl Fn(&Cut) -> bool) -> Vec<Cut> {
        let (fitted, mut found) = (self.fitted.read().clone(), Vec::new());
        for device in fitted.devices.values() {
            let live = device.live();
            found.extend(live.ledger.cuts.iter().filter(|it| is_wanted(it)).cloned());
        }
        found
    }

    pub(super) fn untold_cuts(&self, owner: &Recipient) -> Vec<Cut> {
        self.cuts_where(|cut| cut.is_news_to(owner, None))
    }

    /// The cuts that only this session could still be told of. One that named a `client` has
    /// none, since a later session of that client is told.
    pub(super) fn cuts_unheard_by(&self, session: &SessionId) -> Vec<Cut> {
        let client = Some(session.to_string());
        let mut unheard = self.cuts_where(|cut| cut.untold.iter().any(|it| it.client == client));
        unheard.iter_mut().for_each(|cut| cut.untold.clear());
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
