//! `x-fabric.devices.safe`: the safe state on request, with no latch.

use std::sync::Arc;

use fabric_proto::bench::Actor;
use fabric_schemas::manifest::Mode;
use fabric_schemas::receipt::Act;
use fabric_schemas::{CapabilityId, CommandId, MhsError, RawJson};
use serde_json::json;
use tokio::time::Instant;

use super::safe_state::await_confirmation;
use super::{Device, Live, reject};
use crate::context::Arrival;
use crate::envelope::read_only;
use crate::journal::{Filing, Ticket};
use crate::operation::{Interruption, Nature, Operation};

impl Device {
    pub async fn switch_off(
        self: &Arc<Self>,
        by: Actor,
        command_id: CommandId,
        arrival: Arrival,
    ) -> Result<RawJson, MhsError> {
        let class = CapabilityId::literal(CapabilityId::SAFE_STATE);
        let act = Act {
            command_id,
            ..self.act(by.clone(), class, json!({}))
        };
        let nature = Nature {
            urgent: true,
            ..Nature::default()
        };
        let operation = Operation::new(&self.bench, act, nature);
        let (device, own) = (self.clone(), operation.clone());
        let work = async move { Ok(device.reach_safe_state(&own, &by).await) };
        self.once(operation, arrival, work).await
    }

    fn check_switch_off(&self, live: &Live, by: &Actor) -> Result<(), MhsError> {
        if self.description().mode == Mode::Replay {
            return Err(read_only());
        }
        let held = (live.ledger.standing).check_holder(by, self.bench.journal.running_ms());
        held.map_err(|error| {
            error.remedy("Ask its holder, or cancel the plan. An emergency stop needs no lease.")
        })
    }

    async fn reach_safe_state(self: &Arc<Self>, operation: &Operation, by: &Actor) -> Ticket {
        let reason = format!("{} asked for the safe state", by.principal.id);
        let why = Interruption::new(&by.principal, reason).asked_by(Some(by.recipient()));
        let started = self.update(|live| {
            self.check_switch_off(live, by)?;
            operation.dispatch();
            operation.amend(|receipt| self.advance(live, receipt, true));
            Ok(self.interrupt(live, &why))
        });
        let securing = match started {
            Ok(securing) => securing,
            Err(refusal) => {
                let mut receipt = operation.end();
                return self.update(|live| {
                    reject(&mut receipt, refusal, live.revision);
                    self.conclude(live, operation, receipt, Filing::Withdrawn)
                });
            }
        };
        self.announce_safety("safe_state", &why.reason);
        let deadline = Instant::now() + self.stop_budget();
        let result = securing.attempt.result_by(deadline).await;
        let mut receipt = operation.end();
        securing.loss.enter_if_cut(&mut receipt);
        self.report_stop(&mut receipt, result, &securing.cancelled);
        self.update(|live| {
            await_confirmation(live, &receipt, CapabilityId::SAFE_STATE);
            self.conclude(live, operation, receipt, Filing::Outcome)
        })
    }
}
