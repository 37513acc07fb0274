//! Holding what an instrument shows against what its bench believes of it: that a stopped one
//! stays stopped (P12), that an output which is on is still on, and that it is within its limits.

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::CapabilityId;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::{Device, Live};
use crate::envelope::{Showing, excess};
use crate::journal::{Entry, Filing};

const CHECK_STOPPED_EVERY: Duration = Duration::from_secs(1);
/// Slower, because these reads share the line with commands.
const CHECK_ON_EVERY: Duration = Duration::from_secs(5);
/// For how long after a safe state a command of unknown outcome is looked out for.
const LATE_COMMAND_WITHIN: Duration = Duration::from_secs(300);

impl Live {
    /// Nothing is changing the device, so what it shows is its own doing.
    fn is_at_rest(&self) -> bool {
        let is_commanded = self.open.values().any(|it| it.may_be_changing());
        !is_commanded && self.running_attempts == 0 && !self.ledger.owes_safe_state
    }

    /// It has confirmed its safe state and is latched, or a lost command may yet arrive.
    fn must_stay_safe(&self) -> bool {
        let ledger = &self.ledger;
        let awaits_late_command = ledger.driven.is_none()
            && !ledger.unsettled.is_empty()
            && self
                .touched
                .is_some_and(|at| at.elapsed() < LATE_COMMAND_WITHIN);
        self.is_safe && (ledger.latch.is_some() || awaits_late_command)
    }
}

impl Device {
    /// By the readings that began after the latest command or stop.
    fn showing(&self, live: &Live) -> Showing {
        Showing::of(self.description(), |resource| {
            let (began, state) = live.announced.get(resource)?;
            (Some(*began) >= live.touched).then_some(state)
        })
    }

    /// Follows a change that no command made. Every read comes through here. True if it is news.
    pub(super) fn note_showing(&self, live: &mut Live) -> bool {
        if !live.is_at_rest() || live.must_stay_safe() || self.retired.is_cancelled() {
            return false;
        }
        match (self.showing(live), live.ledger.output.on_since) {
            (Showing::Away { .. }, None) => {
                live.ledger_mut().output.on_since = Some(self.bench.now());
            }
            (Showing::Safe, Some(_)) => {
                if live.ledger.output.must_stay_on() {
                    self.record_trip(live);
                }
                live.ledger_mut().output.note_off();
            }
            _ => return false,
        }
        self.file(live, Entry::checkpoint());
        true
    }

    fn record_trip(&self, live: &mut Live) {
        let why =
            self.unasked("the instrument switched it off by itself, or somebody did at its panel");
        self.warn(&format!("the output is off: {}", why.reason));
        let input = json!({ "reason": why.reason });
        let mut receipt = self.own_receipt(CapabilityId::SAFE_STATE, input);
        self.note_cut(live, &why).enter(&mut receipt);
        self.advance(live, &mut receipt, true);
        self.report_stop(&mut receipt, Ok(()), &[]);
        self.chain(live, &receipt, Filing::Note);
        self.announce_safety("safe_state", &why.reason);
    }

    pub(super) async fn guard_safe_values(self: &Arc<Self>) {
        let declared = &self.description().fabric.safe_values;
        if declared.is_empty() {
            return;
        }
        fabric_telemetry::metrics::escapes(self.id(), 0);
        let is_watched = |live: &Live| {
            let output = &live.ledger.output;
            live.must_stay_safe() || output.on_since.is_some() || output.live_owner().is_some()
        };
        loop {
            self.until(|live| is_watched(live).then_some(())).await;
            let stopped = self.until(|live| live.must_stay_safe().then_some(()));
            if timeout(CHECK_ON_EVERY, stopped).await.is_ok() {
                sleep(CHECK_STOPPED_EVERY).await;
            }
            let is_due = |live: &Live| is_watched(live) && live.is_at_rest();
            if !is_due(&self.live()) {
                continue;
            }
            for resource in declared.keys() {
                let began = Instant::now();
                if let Ok(sample) = self.sample(resource).await {
                    self.notice(resource, &sample.state, began);
                }
            }
            self.update(|live| {
                if let Showing::Away { finding, .. } = self.showing(live)
                    && live.is_at_rest()
                    && live.must_stay_safe()
                {
                    self.stop_again(live, &finding);
                }
            });
        }
    }

    fn stop_again(self: &Arc<Self>, live: &mut Live, finding: &str) {
        let reason = format!("the instrument left its safe state after a stop: {finding}");
        self.secure_now(live, &self.unasked(&reason));
        if let Some(latch) = &mut live.ledger_mut().latch {
            latch.escapes += 1;
        }
        tracing::error!(device = %self.id(), "ALARM: {reason}");
        fabric_telemetry::metrics::escapes(self.id(), 1);
        let input = json!({ "alert": "stop_escaped", "reason": reason });
        self.chain(
            live,
            &self.own_receipt(CapabilityId::ALERT, input),
            Filing::Note,
        );
        self.announce_safety("stop_escaped", &reason);
    }

    /// After a change of the description, an output that is beyond the new limits goes off.
    pub(super) async fn check_new_limits(self: &Arc<Self>) {
        while self.live().ledger.limits_unchecked {
            let look = self.look().await;
            let is_on = match self.showing_in(&look) {
                Showing::Safe => false,
                Showing::Away { .. } => true,
                Showing::Unknown => self.live().ledger.output.may_be_on(),
            };
            let excess = excess(&self.rules.contract, &look.readings, |_, _| true);
            if let Some(finding) = excess.filter(|_| is_on) {
                let reason = format!("a limit was tightened: {finding}");
                self.secure(self.unasked(reason)).await;
            } else if look.state().is_err() {
                sleep(CHECK_ON_EVERY).await;
                continue;
            }
            self.update(|live| {
                live.ledger_mut().limits_unchecked = false;
                self.file(live, Entry::checkpoint());
            });
        }
    }

    pub fn showing_in(&self, look: &super::Look) -> Showing {
        Showing::of(self.description(), |resource| {
            Some(&look.readings.get(resource)?.as_ref().ok()?.state)
        })
    }
}
