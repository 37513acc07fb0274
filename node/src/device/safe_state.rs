//! The stop path (CORE-074): what takes a device to its safe state, whoever asks.

use std::sync::Arc;
use std::time::Duration;

use fabric_drivers::Execution;
use fabric_schemas::owner::Cut;
use fabric_schemas::purpose::Purpose;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::stop_effect;
use fabric_schemas::{CapabilityId, Code, Labels, MhsError, Object, OperationId};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Device, Live, contained};
use crate::journal::{Entry, Filing};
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

/// A device on its way to its safe state.
pub struct Securing {
    pub attempt: Attempt,
    pub cancelled: Vec<OperationId>,
    pub loss: Loss,
}

/// What an output's owner lost when it was switched off.
pub struct Loss {
    cut: Option<Cut>,
    labels: Labels,
}

impl Loss {
    /// With the owner's labels, a search for its work finds the receipt that ended it.
    pub fn enter(&self, receipt: &mut Receipt) {
        receipt.vendor.cut = self.cut.clone().map(|cut| Cut {
            // That is for the receipt's outcome to say.
            unconfirmed: false,
            ..cut
        });
        let labels = &mut receipt.vendor.fabric.labels;
        *labels = self.labels.and(labels);
    }

    /// For an act that is its caller's own business, unless it cut somebody else's output.
    pub fn enter_if_cut(&self, receipt: &mut Receipt) {
        if self.cut.is_some() {
            self.enter(receipt);
        }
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
    pub fn interrupt(self: &Arc<Self>, live: &mut Live, why: &Interruption) -> Securing {
        let effectful = live.open.values().filter(|open| open.nature.effectful);
        let cancelled = effectful.filter_map(|open| open.interrupt(why)).collect();
        live.ledger_mut().demand_safe_state();
        live.is_safe = false;
        Securing {
            attempt: self.attempt(live),
            cancelled,
            loss: self.note_cut(live, why),
        }
    }

    /// Notes that those who count on the output must be told that it is going off.
    pub fn note_cut(&self, live: &mut Live, why: &Interruption) -> Loss {
        let (ledger, now) = (live.ledger_mut(), self.bench.now());
        let labels = ledger.output.owner.as_ref().map(|it| it.labels.clone());
        let cut = ledger.cut(self.id(), &why.reason, why.asker.as_ref(), why.is_stop, now);
        Loss {
            labels: labels.unwrap_or_default(),
            cut,
        }
    }

    /// Joins the run in progress, since nothing can have acted since it began, or starts one.
    pub(super) fn attempt(self: &Arc<Self>, live: &mut Live) -> Attempt {
        // A release that is on its way to the instrument undoes any stop that gets there first.
        let meets_release = live.releases > 0;
        if let Some(latest) = &live.latest_attempt
            && latest.result.borrow().is_none()
            && latest.began.elapsed() < self.stop_budget()
            && !meets_release
        {
            return latest.clone();
        }
        let (tell, result) = watch::channel(None);
        let began = Instant::now();
        live.running_attempts += 1;
        let device = self.clone();
        self.bench.tasks.spawn(async move {
            let mut result = device.stop_path().await;
            if meets_release {
                device
                    .until(|live| (live.releases == 0).then_some(()))
                    .await;
                result = device.stop_path().await;
            }
            let is_released = result.is_ok() && device.release_instrument().await;
            device.update(|live| {
                live.releases -= usize::from(is_released);
                live.running_attempts -= 1;
                // If a stop came during the release, the run that it started has the last word.
                if !is_released || live.ledger.latch.is_none() {
                    device.end_attempt(live, &result);
                }
                tell.send_replace(Some(result));
            });
            device.refresh().await;
        });
        live.latest_attempt
            .insert(Attempt { began, result })
            .clone()
    }

    fn end_attempt(&self, live: &mut Live, result: &Result<(), MhsError>) {
        live.touched = Some(Instant::now());
        match result {
            Ok(()) => {
                live.ledger_mut().reached_safe_state();
                live.ledger.confirm_cuts();
                live.is_safe = true;
                (live.driving, live.owner_session) = (None, None);
            }
            // Trying again cannot help, so the device is not held for it.
            Err(error) if error.has_reason(NO_STOP_PATH) => live.ledger_mut().reached_safe_state(),
            Err(_) => return,
        }
        self.file(live, Entry::checkpoint());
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
        let description = self.description();
        if description.mode.is_physical() && can_act && !description.has_stop_path() {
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
        let _recorded = self.update(|live| self.secure_now(live, &why)).await;
    }

    /// Like [`Self::secure`], for a caller that holds the lock. The task ends with the receipt.
    pub fn secure_now(self: &Arc<Self>, live: &mut Live, why: &Interruption) -> JoinHandle<()> {
        let securing = self.interrupt(live, why);
        self.file(live, Entry::checkpoint());
        self.warn(&format!("going to the safe state: {}", why.reason));
        self.announce_safety("safe_state", &why.reason);
        let mut input = json!({ "reason": why.reason });
        if why.by != self.bench.principal().id {
            input["by"] = why.by.as_str().into();
        }
        let mut receipt = self.own_receipt(CapabilityId::SAFE_STATE, input);
        securing.loss.enter(&mut receipt);
        self.advance(live, &mut receipt, true);
        let device = self.clone();
        self.bench.tasks.spawn(async move {
            let deadline = Instant::now() + device.stop_budget();
            let result = securing.attempt.result_by(deadline).await;
            device.report_stop(&mut receipt, result, &securing.cancelled);
            device.update(|live| {
                await_confirmation(live, &receipt, CapabilityId::SAFE_STATE);
                device.chain(live, &receipt, Filing::Note);
            });
            device.bench.ship_now.notify_one();
        })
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
        if let Some(cut) = &mut receipt.vendor.cut {
            cut.unconfirmed = result.is_err();
        }
        receipt.status = status;
        receipt.effects = vec![stop_effect(summary)];
        receipt.error = result.err();
        receipt.ended_at = Some(self.bench.now().max(receipt.accepted_at));
    }

    /// Records that the safe state, reported as unreached, has now been reached (CORE-077).
    pub(super) fn confirm_safe_state(&self, live: &mut Live) {
        let Some((failed, class, labels)) = live.unconfirmed.take().filter(|_| live.is_safe) else {
            return;
        };
        let mut receipt = self.own_receipt(class, json!({}));
        receipt.vendor.fabric.labels = labels;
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
    let labels = &receipt.vendor.fabric.labels;
    live.unconfirmed =
        (receipt.status != Status::Completed).then(|| (receipt.receipt_id, class, labels.clone()));
}
