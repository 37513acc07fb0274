//! What a bench does for a device when nobody is asking.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::events::Stream;
use fabric_schemas::manifest::{LinkLoss, Resource, SamplingMode};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::{Device, Live};
use crate::context::Route;
use crate::envelope::{interlock_error, not_closed};
use crate::operation::Interruption;

/// How often interlocks, the owner, the watchdog and the link are looked at while they matter.
pub(super) const TICK: Duration = Duration::from_millis(50);
/// How long a bench that lets go of a device waits to see whether it is on.
const LAST_LOOK: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);

impl Device {
    /// Runs until the bench shuts down, or the device is retired.
    pub async fn monitor(self: Arc<Self>) {
        let resources = self.description().resources.iter();
        let duties = async {
            tokio::join!(
                self.guard_interlocks(),
                self.guard_silence(),
                self.guard_owner(),
                self.guard_safe_values(),
                self.check_new_limits(),
                self.retry_stop_path(),
                self.retry_readbacks(),
                join_all(resources.map(|resource| self.keep_sampling(resource))),
            )
        };
        let in_office = self.retired.run_until_cancelled(duties);
        if self
            .bench
            .shutdown
            .run_until_cancelled(in_office)
            .await
            .is_some()
        {
            return;
        }
        if self.needs_its_bench().await {
            let reason = "the bench is shutting down, so no stop could reach the device";
            self.secure(self.unasked(reason)).await;
        }
    }

    /// Whether it must go to its safe state before its bench lets go of it. One that holds when
    /// abandoned may stay on, unless an interlock or a watchdog has to be watched for it.
    pub async fn needs_its_bench(self: &Arc<Self>) -> bool {
        if !self.holds_when_abandoned() {
            self.check_still_off(Instant::now() + LAST_LOOK).await;
        }
        let live = self.live();
        let is_guarded = self.minds_silence() || !gates(&live).is_empty();
        let must_go_off = live.ledger.output.may_be_on() && !self.holds_when_abandoned();
        must_go_off || live.ledger.driven.is_some() && is_guarded
    }

    pub fn unasked(&self, reason: impl Into<String>) -> Interruption {
        Interruption::new(&self.bench.principal(), reason)
    }

    /// SAFE-013, extended to outputs that stay on after their command has ended.
    async fn guard_interlocks(self: &Arc<Self>) {
        loop {
            let guarded = |live: &Live| Some(gates(live)).filter(|gates| !gates.is_empty());
            let before = self.until(guarded).await;
            let states = self.interlocks(Instant::now() + SLOWEST_RETRY).await;
            let still = gates(&self.live());
            let blocking = not_closed(&self.rules.contract, before.intersection(&still), &states);
            if !blocking.is_empty() {
                let error = interlock_error(blocking);
                let why = self.unasked(error.message.clone());
                self.secure(why.failing(error)).await;
            }
            sleep(TICK).await;
        }
    }

    fn minds_silence(&self) -> bool {
        let description = self.description();
        description.watchdog_ms.is_some()
            || matches!(description.fabric.link_loss, LinkLoss::StopAfterMs(_))
    }

    /// The watchdog and the link-loss policy.
    async fn guard_silence(self: &Arc<Self>) {
        let started = Instant::now();
        while self.minds_silence() {
            let driven = |live: &Live| live.ledger.driven.is_some() && !live.ledger.owes_safe_state;
            self.until(|live| driven(live).then_some(())).await;
            sleep(TICK).await;
            let silence = {
                let live = self.live();
                self.silence(&live, started).filter(|_| driven(&live))
            };
            if let Some(reason) = silence {
                self.secure(self.unasked(reason)).await;
            }
        }
    }

    /// A device that was driven before a restart counts its silence from `started`.
    fn silence(&self, live: &Live, started: Instant) -> Option<String> {
        let driving = live.driving.as_ref();
        let (route, heard) = driving.map_or((Route::Cluster, started), |it| (it.route, it.heard()));
        let longer = |since: Instant, ms| since.elapsed() >= Duration::from_millis(ms);
        let description = self.description();
        if let Some(ms) = description.watchdog_ms.filter(|ms| longer(heard, *ms)) {
            return Some(format!("watchdog: no command or heartbeat for {ms} ms"));
        }
        match (
            description.fabric.link_loss,
            *self.bench.alone_since.borrow(),
        ) {
            (LinkLoss::StopAfterMs(ms), Some(since))
                if route == Route::Cluster && longer(since, ms) =>
            {
                Some(format!("the control cluster has been away for {ms} ms"))
            }
            _ => None,
        }
    }

    /// How long the watchdog will still wait, if it is waiting.
    pub(super) fn watchdog_remaining(&self, live: &Live) -> Option<Duration> {
        let patience = Duration::from_millis(self.description().watchdog_ms?);
        let silence = live.driving.as_ref().map(|it| it.heard().elapsed());
        (live.ledger.driven.as_ref()).map(|_| patience.saturating_sub(silence.unwrap_or_default()))
    }

    /// CORE-077: a failed stop is tried again until it succeeds or the device is reset.
    async fn retry_stop_path(self: &Arc<Self>) {
        let mut pause = FIRST_RETRY;
        loop {
            let owed = |live: &Live| live.ledger.owes_safe_state && live.running_attempts == 0;
            let due = |live: &Live| {
                owed(live) || live.unconfirmed.is_some() && !live.ledger.owes_safe_state
            };
            let attempts_ended = |live: &Live| (live.running_attempts == 0).then_some(());
            if self.until(|live| due(live).then(|| owed(live))).await {
                sleep(pause).await;
                self.update(|live| owed(live).then(|| self.attempt(live)));
                self.until(attempts_ended).await;
                pause = (pause * 2).min(SLOWEST_RETRY);
            }
            self.update(|live| {
                if !live.ledger.owes_safe_state {
                    pause = FIRST_RETRY;
                    self.confirm_safe_state(live);
                }
            });
        }
    }

    /// Settles unknown outcomes by reading, as soon as the device answers again.
    async fn retry_readbacks(&self) {
        while self.refile_unknowns().await.is_err() {
            sleep(SLOWEST_RETRY).await;
        }
        let mut inconclusive = BTreeSet::new();
        let mut pause = FIRST_RETRY;
        loop {
            let untried = |live: &Live| {
                let ids = live.ledger.unsettled.iter().map(|u| u.command_id);
                let ids: Vec<_> = ids.filter(|id| !inconclusive.contains(id)).collect();
                Some(ids).filter(|ids| !ids.is_empty())
            };
            let commands = self.until(untried).await;
            sleep(pause).await;
            let mut unanswered = false;
            for command_id in commands {
                match self.settle_by_reading(command_id).await {
                    Ok(()) => drop(inconclusive.insert(command_id)),
                    Err(_) => unanswered = true,
                }
            }
            let live = self.live();
            inconclusive.retain(|id| live.ledger.unsettled.iter().any(|u| u.command_id == *id));
            pause = if unanswered {
                (pause * 2).min(SLOWEST_RETRY)
            } else {
                FIRST_RETRY
            };
        }
    }

    async fn keep_sampling(&self, resource: &Resource) {
        let Some(sampling) = resource
            .sampling
            .filter(|s| s.mode != SamplingMode::OnChange)
        else {
            return;
        };
        let (id, events) = (&resource.resource_id, &self.bench.events);
        let rate_hz = sampling.rate_hz.unwrap_or(1.0).clamp(0.001, 100.0);
        let mut ticks = tokio::time::interval(Duration::from_secs_f64(1.0 / rate_hz));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut was_readable = true;
        loop {
            ticks.tick().await;
            if !events.wanted(self.id(), &[Stream::State, Stream::Telemetry]) {
                continue;
            }
            let (began, revision) = (Instant::now(), self.live().revision);
            let sample = self.sample(id).await;
            match &sample {
                Ok(sample) => {
                    self.notice(id, &sample.state, began);
                    let event = self.state_event(Stream::Telemetry, id, &sample.state, revision);
                    events.publish(event, None);
                }
                Err(error) if was_readable => self.warn(&error.message),
                Err(_) => {}
            }
            was_readable = sample.is_ok();
        }
    }
}

/// The interlocks that must stay closed for what the device is doing.
fn gates(live: &Live) -> BTreeSet<String> {
    if live.ledger.owes_safe_state {
        return BTreeSet::new();
    }
    let running = live.acting().flat_map(|operation| &operation.nature.gates);
    let left_on = live.ledger.driven.iter().flatten();
    running.chain(left_on).cloned().collect()
}
