//! Releasing a latch. Nothing resumes: the device waits for a new command.

use std::sync::Arc;
use std::time::Duration;

use fabric_proto::bench::Actor;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::owner::Recipient;
use fabric_schemas::receipt::{Act, Effect, Status};
use fabric_schemas::status::Engagement;
use fabric_schemas::{CapabilityId, CommandId, MhsError, RawJson};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Device, Live, contained, reject};
use crate::context::Arrival;
use crate::envelope::{Interlocks, Release, check_release};
use crate::journal::{Filing, Ticket};
use crate::operation::{Nature, Operation};

/// A reset that follows its stop at once waits this long for cancelled work to end.
const WIND_DOWN: Duration = Duration::from_secs(2);

impl Device {
    pub async fn reset(
        self: &Arc<Self>,
        by: Actor,
        command_id: CommandId,
        epoch: Option<u64>,
        arrival: Arrival,
    ) -> Result<RawJson, MhsError> {
        let class = CapabilityId::literal(CapabilityId::RESET);
        let caller = by.recipient();
        let act = Act {
            command_id,
            ..self.act(by, class, json!({}))
        };
        let operation = Operation::new(&self.bench, act, Nature::default());
        let (device, own) = (self.clone(), operation.clone());
        let work = async move {
            let ticket = device.release(&own, &caller, epoch, arrival).await;
            if device.release_instrument().await {
                device.update(|live| live.releases -= 1);
            }
            Ok(ticket)
        };
        self.once(operation, arrival, work).await
    }

    /// An instrument with a latch of its own stays latched for as long as the device does.
    /// True if it was released. The caller then takes that off `releases`, with whatever else
    /// must not be seen before.
    pub(super) async fn release_instrument(&self) -> bool {
        let is_due = self.update(|live| {
            live.releases += usize::from(live.ledger.latch.is_none());
            live.ledger.latch.is_none()
        });
        if is_due && let Ok(Err(error)) = timeout(WIND_DOWN, contained(self.driver.release())).await
        {
            self.warn(&format!(
                "the instrument's own latch stays engaged: {error}"
            ));
        }
        is_due
    }

    async fn release(
        &self,
        operation: &Operation,
        caller: &Recipient,
        epoch: Option<u64>,
        arrival: Arrival,
    ) -> Ticket {
        let quiet = |live: &Live| live.running_attempts == 0 && live.acting().next().is_none();
        let ready = |live: &Live| (live.ledger.latch.is_none() || quiet(live)).then_some(());
        let patience = WIND_DOWN.min((arrival.deadline - tokio::time::Instant::now()) / 2);
        let _quiet_or_not = timeout(patience, self.until(ready)).await;
        let interlocks = self.interlocks(arrival.deadline).await;
        let current = self.check_current();
        self.update(|live| {
            let release = Release {
                by: &operation.principal,
                interlocks: &interlocks,
                stop_path_started: live.latest_attempt.is_some(),
                stop_path_running: live.running_attempts > 0,
                operation_running: live.acting().next().is_some(),
                sent_before_stop: live.stopped_since(arrival),
                epoch,
                overdue: arrival.is_overdue(),
            };
            let verdict =
                current.and_then(|()| check_release(&self.rules.contract, &live.ledger, release));
            let mut receipt = operation.end();
            if let Err(refusal) = verdict {
                reject(&mut receipt, refusal, live.revision);
                return self.conclude(live, operation, receipt, Filing::Withdrawn);
            }
            self.confirm_safe_state(live);
            let ledger = live.ledger_mut();
            let released = ledger.latch.take().map(|latch| latch.stops());
            ledger.mark_told(caller, |cut| cut.by_stop);
            ledger.owes_safe_state = false;
            self.advance(live, &mut receipt, true);
            receipt.status = Status::Completed;
            receipt.output = Some(self.reset_output(&interlocks, released));
            receipt.effects = vec![Effect {
                kind: "safety.reset".to_owned(),
                summary: "the latch was released; nothing resumed".to_owned(),
                reversible: true,
                severity: Default::default(),
                irreversible_reason: None,
            }];
            self.announce_safety("reset", &format!("by {}", operation.principal.id));
            self.conclude(live, operation, receipt, Filing::Outcome)
        })
    }

    fn reset_output(&self, interlocks: &Interlocks, released: Option<Vec<Engagement>>) -> Value {
        let closed = (interlocks.iter()).filter(|(_, state)| **state == InterlockState::Closed);
        let mut output = json!({
            "reset": true,
            "estop": "released",
            "latched": false,
            "cleared_interlocks": closed.map(|(id, _)| id).collect::<Vec<_>>(),
            "resumed": false,
            "released": released,
        });
        if let Some(class) = &self.description().safety.estop.reenable {
            output["reenable"] = class.as_str().into();
        }
        output
    }
}
