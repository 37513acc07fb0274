//! The stop path (CORE-074): what takes a device to its safe state, whoever asks.

use std::sync::Arc;
use std::time::Duration;

use fabric_drivers::Execution;
use fabric_schemas::contract::Purpose;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::stop_effect;
use fabric_schemas::{CapabilityId, Code, MhsError, Object, OperationId};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Device, Live, contained};
use crate::journal::Filing;
use crate::operation::Interruption;

/// A run of the stop path is given up after the device's budget and this.
const PATIENCE: Duration = Duration::from_secs(10);
const NO_STOP_PATH: &str = "no_stop_path";

/// One run of the stop path. It goes on when those who wait for it give up.
#[derive(Clone)]
pub struct Attempt {
    began: Instant,
    result: watch::Receiver<Option<Result<(), MhsError>>>,
}

impl Attempt {
    pub async fn result_by(&self, deadline: Instant) -> Result<(), MhsError> {
        let mut result = self.result.clone();
        let waited = timeout_at(deadline, result.wait_for(Option::is_some)).await;
        let result = waited.ok().and_then(|seen| seen.ok()?.clone());
        result.unwrap_or_else(|| Err(timed_out()))
    }
}

fn unreached(reason: &str, why: impl std::fmt::Display) -> MhsError {
    let message = format!("the safe state is not confirmed: {why}");
    MhsError::new(Code::SafeStateUnreached, message).reason(reason)
}

fn timed_out() -> MhsError {
    unreached("timeout", "the instrument did not answer the stop in time")
}

impl Device {
    pub fn stop_budget(&self) -> Duration {
        Duration::from_millis(self.description().safety.estop.latency_ms)
    }

    /// Cancels all effectful work and starts the stop path. No I/O comes before the
    /// cancellation, and no effectful command is admitted until the path has succeeded.
    pub fn interrupt(
        self: &Arc<Self>,
        live: &mut Live,
        why: &Interruption,
    ) -> (Attempt, Vec<OperationId>) {
        let effectful = live.open.values().filter(|open| open.nature.effectful);
        let cancelled = effectful.filter_map(|open| open.interrupt(why)).collect();
        live.ledger_mut().demand_safe_state();
        live.is_safe = false;
        (self.attempt(live), cancelled)
    }

    /// Joins the run in progress, since nothing can have acted since it began, or starts one.
    pub(super) fn attempt(self: &Arc<Self>, live: &mut Live) -> Attempt {
        if let Some(latest) = &live.latest_attempt
            && latest.result.borrow().is_none()
            && latest.began.elapsed() < self.stop_budget()
        {
            return latest.clone();
        }
        let (tell, result) = watch::channel(None);
        let began = Instant::now();
        live.running_attempts += 1;
        let device = self.clone();
        self.bench.tasks.spawn(async move {
            let result = device.stop_path().await;
            if result.is_ok() {
                device.release_instrument().await;
            }
            device.update(|live| {
                device.end_attempt(live, &result);
                tell.send_replace(Some(result));
            });
            device.refresh().await;
        });
        live.latest_attempt
            .insert(Attempt { began, result })
            .clone()
    }

    fn end_attempt(&self, live: &mut Live, result: &Result<(), MhsError>) {
        live.running_attempts -= 1;
        match result {
            Ok(()) => {
                live.ledger_mut().reached_safe_state();
                live.is_safe = true;
                live.driving = None;
            }
            // Trying again cannot help, so the device is not held for it.
            Err(error) if error.has_reason(NO_STOP_PATH) => live.ledger_mut().reached_safe_state(),
            Err(_) => return,
        }
        self.file(live, crate::journal::Entry::checkpoint());
    }

    /// The attempt that a cancelled command's receipt reports on.
    pub fn latest_attempt(&self) -> Option<Attempt> {
        self.live().latest_attempt.clone()
    }

    async fn stop_path(&self) -> Result<(), MhsError> {
        let safety = &self.description().safety;
        let (native_ended, native_end) = watch::channel(());
        let native = async {
            let result = contained(self.driver.stop()).await;
            drop(native_ended);
            result.map_err(|error| unreached("native_failed", error))
        };
        let actions = async {
            // They start within the budget even if the native stop never answers.
            let _ended_or_late = timeout(self.stop_budget(), native_end.clone().changed()).await;
            let mut result = Ok(());
            for class in &safety.safe_state.achieved_by {
                result = result.and(self.safe_state_action(class).await);
            }
            result
        };
        let both = futures::future::join(native, actions);
        let (native, actions) =
            (timeout(self.stop_budget() + PATIENCE, both).await).map_err(|_| timed_out())?;
        native.and(actions)?;

        let can_act = (self.rules.contract.bindings()).any(|b| b.purpose == Purpose::Effect);
        let has_path = safety.estop.native.is_some() || !safety.safe_state.achieved_by.is_empty();
        if self.description().mode.is_physical() && can_act && !has_path {
            return Err(unreached(
                NO_STOP_PATH,
                "the device declares no way to stop",
            ));
        }
        Ok(())
    }

    async fn safe_state_action(&self, class: &CapabilityId) -> Result<(), MhsError> {
        let failed = |why: String| unreached("action_failed", format!("{class}: {why}"));
        let bindings = self.rules.contract.bindings();
        let bindings: Vec<_> = bindings.filter(|b| b.capability_id == *class).collect();
        if bindings.is_empty() {
            return Err(unreached(
                "safe_state_unbound",
                format!("{class} is not bound"),
            ));
        }
        let mut result = Ok(());
        for binding in bindings {
            let done = match binding.check(Value::Object(Object::new())) {
                Ok(command) => contained(self.driver.execute(&command, &Execution::unattended()))
                    .await
                    .map_err(|error| failed(error.to_string())),
                Err(error) => Err(failed(error.message.clone())),
            };
            result = result.and(done.map(drop));
        }
        result
    }

    /// Takes the device to its safe state unasked, without latching it, and records why.
    pub async fn secure(self: &Arc<Self>, why: Interruption) {
        self.warn(&format!("going to the safe state: {}", why.reason));
        let mut receipt =
            self.own_receipt(CapabilityId::SAFE_STATE, json!({ "reason": why.reason }));
        let (attempt, cancelled) = self.update(|live| {
            self.advance(live, &mut receipt, true);
            self.interrupt(live, &why)
        });
        self.announce_safety("safe_state", &why.reason);
        let result = attempt.result_by(Instant::now() + self.stop_budget()).await;
        self.report_stop(&mut receipt, result, &cancelled);
        self.update(|live| {
            await_confirmation(live, &receipt, CapabilityId::SAFE_STATE);
            self.chain(live, &receipt, Filing::Note);
        });
    }

    /// Completes the receipt of a run of the stop path. It claims no more than the declared
    /// safe state (SAFE-044).
    pub(super) fn report_stop(
        &self,
        receipt: &mut Receipt,
        result: Result<(), MhsError>,
        cancelled: &[OperationId],
    ) {
        let safe_state = &self.description().safety.safe_state.description;
        receipt.output = Some(json!({
            "safe_state_achieved": result.is_ok(),
            "safe_state": safe_state,
            "cancelled_operations": cancelled,
        }));
        let (status, summary) = match &result {
            Ok(()) => (Status::Completed, format!("safe state: {safe_state}")),
            Err(error) => {
                self.warn(&error.message);
                (
                    Status::Failed,
                    "a stop was sent and not confirmed".to_owned(),
                )
            }
        };
        receipt.status = status;
        receipt.effects = vec![stop_effect(summary)];
        receipt.error = result.err();
        receipt.ended_at = Some(self.bench.now().max(receipt.accepted_at));
    }

    /// Records that the safe state, reported as unreached, has now been reached (CORE-077).
    pub(super) fn confirm_safe_state(&self, live: &mut Live) {
        let Some((failed, class)) = live.unconfirmed.take().filter(|_| live.is_safe) else {
            return;
        };
        let mut receipt = self.own_receipt(class, json!({}));
        self.advance(live, &mut receipt, true);
        self.report_stop(&mut receipt, Ok(()), &[]);
        if let Some(output) = &mut receipt.output {
            output["confirms"] = failed.to_string().into();
        }
        self.chain(live, &receipt, Filing::Note);
        self.announce_safety("safe_state_confirmed", "the stop path succeeded on a retry");
    }
}

pub(super) fn await_confirmation(live: &mut Live, receipt: &Receipt, class: &'static str) {
    live.unconfirmed = (receipt.status != Status::Completed).then_some((receipt.receipt_id, class));
}
