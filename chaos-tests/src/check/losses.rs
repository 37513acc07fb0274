//! What a bench may have forgotten with its disk. The other rules ask here before they blame it.
//!
//! A bench that lost its disk, or raised an alarm for it, keeps only what had reached a member. That
//! includes every receipt that a member gave, unless that member's memory was lost too (P4).

use std::time::Instant;

use fabric_config::settings::Durability;
use fabric_fault_points::Order;
use fabric_schemas::receipt::Status;

use super::{Attempts, Case, Observed};
use crate::facility::Host;
use crate::faults::Step;
use crate::history::{Call, Event};
use crate::incidents::Incident;
use crate::request::Request;

pub struct DiskLoss {
    pub bench: Host,
    pub began: Instant,
    /// Nothing that the bench did after this is in doubt. Damage may go unnoticed for a while.
    pub noticed: Instant,
    pub mended: Instant,
    /// It has begun a new chain, so it may let a forgotten command act again.
    pub is_replaced: bool,
}

pub fn of(observed: &Observed) -> Vec<DiskLoss> {
    let loss = |(mended, event): &(Instant, Event)| {
        let Event::Mended(harm) = event else {
            return None;
        };
        let is_replaced = harm.incident == Incident::LostDisk;
        let noticed = if is_replaced {
            harm.began
        } else {
            harm.alarmed?
        };
        (!harm.victim.is_member()).then_some(DiskLoss {
            bench: harm.victim,
            began: harm.began,
            noticed,
            mended: *mended,
            is_replaced,
        })
    };
    observed.events.iter().filter_map(loss).collect()
}

impl Case<'_> {
    /// The losses of a bench's disk that were not yet mended at `since`.
    pub(super) fn losses_after(
        &self,
        bench: Host,
        since: Instant,
    ) -> impl Iterator<Item = &DiskLoss> {
        (self.losses.iter()).filter(move |it| it.bench == bench && it.mended > since)
    }

    /// The loss that may have taken the receipt which the call was given.
    pub(super) fn loss_of_receipt(&self, call: &Call) -> Option<&DiskLoss> {
        let name = call.receipt.as_ref()?.vendor.fabric.bench.as_ref()?;
        let mut losses = self.losses.iter();
        let loss = losses.find(|it| it.bench.name() == *name && call.began < it.last_doubt())?;
        let waited_for_quorum = !matches!(call.request, Request::Stop(_) | Request::Safe(_))
            && self.durability() == Durability::Quorum;
        let is_kept = call.via.is_member()
            && (waited_for_quorum || !self.has_ended(call.via, call.began, loss.mended));
        (!is_kept).then_some(loss)
    }

    /// Whether a bench may have lost the outcome of a command, so that the record lacks it or a
    /// retry got another.
    pub(super) fn may_forget(&self, bench: Host, attempts: &Attempts) -> bool {
        let Some(sent) = attempts.first_sent() else {
            return false;
        };
        let mut losses = self
            .losses_after(bench, sent)
            .filter(|it| sent < it.last_doubt());
        losses.any(|loss| {
            let is_settled =
                |status: Status| status != Status::Rejected && !status.is_in_progress();
            let is_owed = attempts.calls.iter().any(|call| {
                call.ended < loss.began
                    && call
                        .status()
                        .is_some_and(|it| is_settled(it) && it != Status::Unknown)
                    && self.loss_of_receipt(call).is_none()
            });
            let is_retried = attempts.calls.iter().any(|call| call.ended > loss.began);
            let ids = attempts.command_ids().into_iter();
            let mut recorded = ids.flat_map(|id| self.recorded(id));
            !is_owed && (is_retried || !recorded.any(|it| is_settled(it.status)))
        })
    }

    fn durability(&self) -> Durability {
        let chosen = self
            .observed
            .events
            .iter()
            .find_map(|(_, event)| match event {
                Event::Durability(durability) => Some(*durability),
                _ => None,
            });
        chosen.unwrap_or_default()
    }

    /// Whether a member's process ended between two moments, or its part in raft did.
    fn has_ended(&self, member: Host, from: Instant, to: Instant) -> bool {
        let ends = |event: &Event| match *event {
            Event::Step(Step::Kill(host) | Step::CutPower(host) | Step::Wipe(host))
            | Event::Step(Step::Tell(host, Order::Disk(_)))
            | Event::Process(host, _) => host == member,
            _ => false,
        };
        let mut events = self.observed.events.iter();
        events.any(|(at, event)| (from..=to).contains(at) && ends(event))
    }
}

impl DiskLoss {
    /// A damaged bench goes on stopping devices, and those receipts move when it recovers.
    fn last_doubt(&self) -> Instant {
        if self.is_replaced {
            self.noticed
        } else {
            self.mended
        }
    }
}
