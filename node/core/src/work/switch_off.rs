//! `x-fabric.devices.safe`: the safe state on request, with no latch.

use fabric_proto::bench::Actor;
use fabric_schemas::manifest::Mode;
use fabric_schemas::{CapabilityId, CommandId, MhsError};

use crate::context::{Context, Step};
use crate::device::{Device, FinalWrite, Interruption, Securing};
use crate::envelope::read_only;
use crate::journal::Filing;
use crate::safety::safe_state;

pub struct SwitchOff {
    id: CommandId,
    by: Actor,
    /// Present once it has been allowed.
    securing: Option<Securing>,
}

impl SwitchOff {
    pub fn new(id: CommandId, by: Actor) -> Self {
        let securing = None;
        Self { id, by, securing }
    }

    pub fn step(&mut self, device: &mut Device, cx: &mut Context) -> Option<Step<FinalWrite>> {
        let Some(securing) = &self.securing else {
            return Some(match self.check(device, cx) {
                Ok(()) => {
                    self.securing = Some(self.dispatch(device, cx));
                    Step::Moved
                }
                Err(refusal) => Step::Finished(device.commit_refusal(self.id, refusal, cx)),
            });
        };
        let result = device.stop_path.result(securing.run, cx)?;
        let mut receipt = device.open[self.id].draft_final(cx);
        securing.loss.enter_if_cut(&mut receipt);
        safe_state::report(device, &mut receipt, result, &securing.cancelled, cx);
        device
            .safety
            .await_confirmation(&receipt, CapabilityId::SAFE_STATE);
        let final_write = device.commit_final(receipt, Filing::Outcome, Vec::new(), cx);
        Some(Step::Finished(final_write))
    }

    fn check(&self, device: &Device, cx: &Context) -> Result<(), MhsError> {
        if device.description().mode == Mode::Replay {
            return Err(read_only());
        }
        let held = (device.ledger().standing).check_holder(&self.by, cx.now.running_ms);
        held.map_err(|error| {
            error.remedy("Ask its holder, or cancel the plan. An emergency stop needs no lease.")
        })
    }

    fn dispatch(&self, device: &mut Device, cx: &mut Context) -> Securing {
        let operation = &mut device.open[self.id];
        operation.dispatch(cx);
        let receipt = operation.receipt_mut();
        receipt.state_revision_before = Some(device.record.revision);
        device.record.revision += 1;
        receipt.state_revision_after = Some(device.record.revision);

        let principal = &self.by.principal;
        let reason = format!("{} asked for the safe state", principal.id);
        let why = Interruption::new(principal, reason).asked_by(Some(self.by.recipient()));
        let securing = safe_state::interrupt(device, &why, cx);
        device.announce_safety("safe_state", &why.reason, cx);
        securing
    }
}
