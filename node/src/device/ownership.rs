//! An output does not outlive its owner by accident (P10).

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::manifest::{LinkLoss, WhenAbandoned};
use fabric_schemas::owner::{Cause, End, OutputState, OutputStatus, Recipient};
use fabric_schemas::time::millis;
use fabric_schemas::{LeaseId, SessionId};
use tokio::time::sleep;

use super::monitor::TICK;
use super::{Device, Live};
use crate::envelope::Left;
use crate::journal::{Entry, Filing};
use crate::operation::Interruption;
use crate::sessions::Tenure;

/// A session's end is saved again once a renewal has moved it by this much.
const SAVE_AFTER_MS: u64 = 500;

impl Live {
    /// The owner, if `principal` is it: in `session`, or in any if none is given.
    pub fn owner_if(&self, principal: &str, session: Option<&SessionId>) -> Option<Recipient> {
        let owner = self.ledger.output.owner.as_ref()?;
        let is_its = owner.left.is_some() || session.is_none_or(|id| *id == owner.session_id);
        (is_its && owner.recipient.principal == principal).then(|| owner.recipient.clone())
    }
}

impl Device {
    /// Takes up the owner that the ledger names, after a start or a reload.
    pub(super) fn resume_owner(&self, live: &mut Live) {
        let (description, now_ms) = (self.description(), self.bench.journal.running_ms());
        let has_no_readings = description.fabric.safe_values.is_empty();
        if has_no_readings && description.has_stop_path() && live.ledger.driven.is_some() {
            live.ledger.output.on_since.get_or_insert(self.bench.now());
        }
        if let (Some(owner), None) = (live.ledger.output.live_owner(), &live.owner_session) {
            let remaining_ms = match owner.is_local {
                true => 0,
                false => owner.session_ends_ms.saturating_sub(now_ms),
            };
            live.owner_session = Some(self.bench.sessions.resume(&owner.session_id, remaining_ms));
        }
    }

    pub(super) async fn guard_owner(self: &Arc<Self>) {
        loop {
            self.until(|live| live.ledger.output.live_owner().map(drop))
                .await;
            sleep(TICK).await;
            self.update(|live| self.review_owner(live));
        }
    }

    /// Acts on the owner's end, if it has come. Whoever learns of an end calls this at once, so
    /// that no other session's command takes over an output that should have gone off.
    pub fn review_owner(self: &Arc<Self>, live: &mut Live) {
        if live.ledger.owes_safe_state || self.retired.is_cancelled() {
            return;
        }
        let Some(end) = self.owner_end(live) else {
            return self.save_session_end(live);
        };
        self.end_ownership(live, end);
    }

    pub fn end_ownership(self: &Arc<Self>, live: &mut Live, end: End) {
        live.owner_session = None;
        let in_order = match end {
            End::InOrder => true,
            End::Abandoned(cause) if self.holds_when_abandoned() => {
                self.record_held(live, &cause);
                false
            }
            End::Abandoned(cause) => return self.abandon(live, cause),
        };
        let at = self.bench.now();
        live.ledger_mut().output.leave(Left { at, in_order });
        self.file(live, Entry::checkpoint());
    }

    /// The record shows how a run ended, even though its device stays on.
    fn record_held(&self, live: &mut Live, cause: &Cause) {
        let output = &live.ledger.output;
        let Some(owner) = output.on_since.and(output.owner.clone()) else {
            return;
        };
        let (who, why) = (owner.recipient.principal, &cause.reason);
        let reason = format!("{who} abandoned it, and it is held on: {why}");
        self.warn(&reason);
        let mut receipt = self.alert_receipt("output_abandoned", &reason);
        receipt.vendor.fabric.labels = owner.labels;
        self.chain(live, &receipt, Filing::Note);
    }

    pub fn holds_when_abandoned(&self) -> bool {
        self.description().fabric.when_abandoned == WhenAbandoned::Hold
    }

    fn abandon(self: &Arc<Self>, live: &mut Live, mut cause: Cause) {
        let Some(owner) = live.ledger.output.owner.clone() else {
            return;
        };
        let principal = &owner.recipient.principal;
        cause.reason = format!("{principal} abandoned it: {}", cause.reason);
        // A session that has ended takes no more commands, so there is nobody to tell.
        let is_gone = self.bench.sessions.has_ended(&owner.session_id)
            && owner.recipient.client.as_deref() == Some(owner.session_id.as_str());
        self.secure_now(live, &self.because(cause));
        if is_gone {
            live.ledger_mut().mark_told(&owner.recipient, |_| true);
        }
        // If the stop path fails and the device is reset, it is still on, and nobody's.
        let at = self.bench.now();
        live.ledger_mut().output.leave(Left {
            at,
            in_order: false,
        });
    }

    pub fn because(&self, cause: Cause) -> Interruption {
        let unasked = self.unasked(cause.reason);
        Interruption {
            by: cause.by.unwrap_or(unasked.by),
            ..unasked
        }
    }

    fn owner_end(&self, live: &Live) -> Option<End> {
        let (owner, session) = (
            live.ledger.output.live_owner()?,
            live.owner_session.as_ref()?,
        );
        if live.acting().next().is_some() && self.outlives(session) {
            return None;
        }
        let lease = owner.lease.as_ref();
        let ended_early = lease.and_then(|it| live.ledger.standing.end_of(it).cloned());
        let later_lease_lost = || {
            let end = self.lease_end(live, owner.later_lease.as_ref()?);
            end.filter(|end| *end != End::InOrder)
        };
        (ended_early.or_else(|| session.end()))
            .or_else(|| self.lease_end(live, lease?))
            .or_else(later_lease_lost)
    }

    /// An owner that leases its device afterwards loses its output with that lease too.
    pub(super) fn note_later_lease(&self, live: &mut Live) {
        let ledger = &mut live.ledger;
        if let Some(owner) = &mut ledger.output.owner {
            let held = ledger.standing.lease_of(&owner.session_id);
            owner.later_lease = held.filter(|it| Some(*it) != owner.lease.as_ref()).cloned();
        }
    }

    /// How a lease has ended, if it has.
    pub(super) fn lease_end(&self, live: &Live, lease: &LeaseId) -> Option<End> {
        let standing = &live.ledger.standing;
        if standing
            .remaining_ms(lease, self.bench.journal.running_ms())
            .is_some()
        {
            return None;
        }
        let expired = || End::Abandoned(Cause::new("its lease expired"));
        Some(standing.end_of(lease).cloned().unwrap_or_else(expired))
    }

    /// Whether the link-loss policy lets running work outlive a session that nobody could renew.
    pub fn outlives(&self, session: &Tenure) -> bool {
        self.description().fabric.link_loss == LinkLoss::Finish
            && session.has_lapsed()
            && self.bench.alone_since.borrow().is_some()
    }

    pub fn session_ends_ms(&self, session: &Tenure) -> u64 {
        self.bench.journal.running_ms() + millis(session.remaining())
    }

    fn save_session_end(&self, live: &mut Live) {
        let ends_ms = live
            .owner_session
            .as_ref()
            .map(|it| self.session_ends_ms(it));
        if let (Some(owner), Some(ends_ms)) = (&mut live.ledger.output.owner, ends_ms)
            && ends_ms > owner.session_ends_ms + SAVE_AFTER_MS
        {
            (owner.session_ends_ms, live.dirty) = (ends_ms, true);
            self.file(live, Entry::checkpoint());
        }
    }

    pub(super) fn output_status(&self, live: &Live) -> Option<OutputStatus> {
        let output = &live.ledger.output;
        let owner = output.owner.as_ref();
        let is_switching_off = live.ledger.owes_safe_state;
        let state = match owner.map(|owner| owner.left) {
            _ if is_switching_off => OutputState::SwitchingOff,
            None => OutputState::Unowned,
            Some(None) => OutputState::Owned,
            Some(Some(left)) if left.in_order => OutputState::LeftOn,
            Some(Some(_)) => OutputState::Abandoned,
        };
        let ends = [self.owner_remaining(live), self.watchdog_remaining(live)];
        Some(OutputStatus {
            state,
            since: output.on_since?,
            principal: owner.map(|it| it.recipient.principal.clone()),
            session_id: output.live_owner().map(|it| it.session_id.clone()),
            client: owner.and_then(|it| it.recipient.client.clone()),
            labels: owner.map(|it| it.labels.clone()).unwrap_or_default(),
            is_plan: owner.is_some_and(|it| it.is_plan),
            is_leased: output.live_owner().is_some_and(|it| it.lease.is_some()),
            remaining_ms: (ends.into_iter().flatten().min().map(millis))
                .filter(|_| !is_switching_off),
            left_at: owner.and_then(|it| Some(it.left?.at)),
        })
    }

    /// How long the owner keeps the output on, unless it renews its session and its lease.
    fn owner_remaining(&self, live: &Live) -> Option<Duration> {
        let owner = live.ledger.output.live_owner();
        let owner = owner.filter(|_| !self.holds_when_abandoned())?;
        let session = live.owner_session.as_ref()?.remaining();
        let now_ms = self.bench.journal.running_ms();
        let lease = owner.lease.as_ref().map(|lease| {
            let remaining_ms = live.ledger.standing.remaining_ms(lease, now_ms);
            Duration::from_millis(remaining_ms.unwrap_or_default())
        });
        Some(lease.map_or(session, |lease| lease.min(session)))
    }
}
