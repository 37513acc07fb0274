//! Holding what an instrument shows against what its bench believes of it: that a stopped one
//! stays stopped (P12), that an output which is on is still on, and that it is within its limits.

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::CapabilityId;
use fabric_schemas::receipt::Receipt;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Device, Live};
use crate::envelope::{Showing, excess};
use crate::journal::{Entry, Filing};

const CHECK_STOPPED_EVERY: Duration = Duration::from_secs(1);
/// Slower, because these reads share the line with commands.
const CHECK_ON_EVERY: Duration = Duration::from_secs(5);
/// How long a slow instrument may take to show what a command switched on.
const FOLLOWS_WITHIN: Duration = Duration::from_secs(15);
const GLANCE: Duration = Duration::from_secs(1);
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
        let is_recent =
            |at: Option<Instant>| at.is_some_and(|at| at.elapsed() < LATE_COMMAND_WITHIN);
        let awaits_late_command = ledger.driven.is_none()
            && (!ledger.unsettled.is_empty() || is_recent(self.lost_command_at))
            && is_recent(self.touched);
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
        let showing = self.showing(live);
        let has_risen = live.ledger.output.note_risen(&showing);
        live.dirty |= has_risen;
        if showing.finding.is_some() && live.ledger.output.on_since.is_none() {
            let follows_command = live.touched.is_some_and(|at| at.elapsed() < FOLLOWS_WITHIN);
            let output = &mut live.ledger_mut().output;
            output.note_on(&showing, follows_command, self.bench.now());
        } else if !self.note_what_is_off(live, &showing) && !has_risen {
            return false;
        }
        self.file(live, Entry::checkpoint());
        true
    }

    /// Records a trip, and that the output is off if all of it is. True if either is news.
    pub fn note_what_is_off(&self, live: &mut Live, showing: &Showing) -> bool {
        let tripped = live.ledger.output.take_tripped(showing);
        if let Some((_, field)) = tripped.first() {
            self.record_trip(live, field, showing.is_safe());
        }
        let is_off = showing.is_safe() && live.ledger.output.on_since.is_some();
        if is_off {
            live.ledger_mut().output.note_off();
        }
        is_off || !tripped.is_empty()
    }

    /// If the rest of the device is still on, the receipt must not claim its safe state.
    fn record_trip(&self, live: &mut Live, field: &str, is_safe: bool) {
        let why = self.unasked(format!(
            "the instrument switched `{field}` off by itself, or somebody did at its panel"
        ));
        self.warn(&why.reason);
        let mut receipt = match is_safe {
            true => self.own_receipt(CapabilityId::SAFE_STATE, json!({ "reason": why.reason })),
            false => self.alert_receipt("output_cut", &why.reason),
        };
        self.note_cut(live, &why).enter(&mut receipt);
        if is_safe {
            self.advance(live, &mut receipt, true);
            self.report_stop(&mut receipt, Ok(()), &[]);
        }
        self.chain(live, &receipt, Filing::Note);
        self.announce_safety(
            if is_safe { "safe_state" } else { "output_cut" },
            &why.reason,
        );
    }

    pub(super) fn alert_receipt(&self, alert: &str, reason: &str) -> Receipt {
        self.own_receipt(
            CapabilityId::ALERT,
            json!({ "alert": alert, "reason": reason }),
        )
    }

    async fn read_safe_values(&self) {
        for resource in self.description().fabric.safe_values.keys() {
            let began = Instant::now();
            if let Ok(sample) = self.sample(resource).await {
                self.notice(resource, &sample.state, began);
            }
        }
    }

    /// Nothing reads a device that is off, so somebody may have switched it on at its panel.
    /// The read goes on after `deadline`, and tells whoever asks next.
    pub async fn check_still_off(self: &Arc<Self>, deadline: Instant) {
        let is_idle = |live: &Live| live.ledger.output.on_since.is_none() && live.is_at_rest();
        if !self.description().fabric.safe_values.is_empty() && is_idle(&self.live()) {
            let device = self.clone();
            let read = tokio::spawn(async move { device.read_safe_values().await });
            let _read_or_late = timeout_at(deadline, read).await;
        }
    }

    /// The same for a status, which may be asked for often, and must not wait long.
    pub(super) async fn glance(self: &Arc<Self>, deadline: Instant) {
        let now = Instant::now();
        let is_due = self.update(|live| {
            let latest = live.glanced.max(live.touched);
            let is_due = latest.is_none_or(|at| now - at >= CHECK_ON_EVERY);
            live.glanced = if is_due { Some(now) } else { live.glanced };
            is_due
        });
        if is_due {
            let patience = GLANCE.min(deadline.saturating_duration_since(now) / 2);
            self.check_still_off(now + patience).await;
        }
    }

    pub(super) async fn guard_safe_values(self: &Arc<Self>) {
        if self.description().fabric.safe_values.is_empty() {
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
            self.read_safe_values().await;
            self.update(|live| {
                if let Some(finding) = self.showing(live).finding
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
        self.chain(
            live,
            &self.alert_receipt("stop_escaped", &reason),
            Filing::Note,
        );
        self.announce_safety("stop_escaped", &reason);
    }

    /// After a change of the description, an output that is beyond the new limits goes off.
    pub(super) async fn check_new_limits(self: &Arc<Self>) {
        while self.live().ledger.limits_unchecked {
            let look = self.look().await;
            let showing = self.showing_in(&look);
            let may_be_on = !showing.is_safe() && self.live().ledger.output.may_be_on();
            let is_on = showing.finding.is_some() || may_be_on;
            let excess = excess(&self.rules.contract, &look.readings, |_, _| true);
            if let Some(finding) = excess.filter(|_| is_on) {
                let reason = format!("a limit was tightened: {finding}");
                self.update(|live| live.was_beyond_limits = true);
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

    /// For a reload's answer. One whose instrument is slow to answer is checked all the same.
    pub async fn was_beyond_limits(&self) -> bool {
        let is_checked = |live: &Live| live.was_beyond_limits || !live.ledger.limits_unchecked;
        if self.live().ledger.output.may_be_on() {
            let checked = self.until(|live| is_checked(live).then_some(()));
            let _checked_or_late = timeout(CHECK_ON_EVERY, checked).await;
        }
        self.update(|live| std::mem::take(&mut live.was_beyond_limits))
    }

    pub fn showing_in(&self, look: &super::Look) -> Showing {
        Showing::of(self.description(), |resource| {
            Some(&look.readings.get(resource)?.as_ref().ok()?.state)
        })
    }
}
