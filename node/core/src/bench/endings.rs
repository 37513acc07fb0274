//! A session closes, or loses a right: its work is cancelled, and its outputs are seen to.

use std::time::Instant;

use fabric_proto::bench::{SessionTally, Withdrawal};
use fabric_schemas::owner::{Cut, End};
use fabric_schemas::{Code, CommandId, MhsError, SessionId};

use super::devices::Devices;
use crate::context::{Context, Ticket};
use crate::device::{Device, Interruption, Operation};
use crate::event::Arrival;
use crate::journal::{Entry, JournalReply, Query, RequestId};
use crate::safety::{owner, safe_state};

pub struct SessionClose {
    session: SessionId,
    deadline: Instant,
    /// The devices whose outputs it owned.
    owned: Vec<usize>,
    /// Their ledgers: the disk must know of an output that stays on.
    saved: Option<Ticket>,
    /// What the bench adds to the journal's tally.
    tally: SessionTally,
    request: Option<RequestId>,
}

impl SessionClose {
    /// Each of the session's commands sees the close, and ends itself (SESS-006).
    pub fn begin(
        devices: &mut Devices,
        session: SessionId,
        end: End,
        arrival: Arrival,
        cx: &mut Context,
    ) -> Self {
        let cuts = unheard_cuts(&session, cx);
        cx.sessions.close(&session, end, arrival);
        let is_owned = |device: &&Device| {
            let owner = device.ledger().output.owner.as_ref();
            owner.is_some_and(|it| it.session_id == session)
        };
        let owned = devices.serving().filter(is_owned);
        let owned = Vec::from_iter(owned.map(|it| it.instrument.slot));
        for slot in &owned {
            owner::review(&mut devices.touch(*slot).device, cx);
            devices.touch(*slot).device.save_ledger(cx);
        }
        devices.touch_all();
        Self {
            saved: (!owned.is_empty()).then(|| cx.commit(Entry::Checkpoint)),
            tally: SessionTally {
                cuts,
                ..SessionTally::default()
            },
            request: None,
            deadline: arrival.deadline,
            session,
            owned,
        }
    }

    pub fn poll(
        &mut self,
        devices: &Devices,
        cx: &mut Context,
    ) -> Option<Result<SessionTally, MhsError>> {
        let Some(request) = self.request else {
            self.await_end(devices, cx)?;
            self.request = Some(cx.query(None, Query::Tally(self.session.clone())));
            return None;
        };
        let JournalReply::Tally(counted) = cx.journal_reply(request)? else {
            return None;
        };
        let own = std::mem::take(&mut self.tally);
        Some(counted.map(|counted| SessionTally {
            pending: own.pending,
            unconfirmed: own.unconfirmed,
            cuts: own.cuts,
            ..counted
        }))
    }

    fn await_end(&mut self, devices: &Devices, cx: &mut Context) -> Option<()> {
        let is_saved = self.saved.as_mut().is_none_or(|it| it.poll(cx).is_some());
        let owned = self.owned.iter().map(|slot| &devices[*slot].device);
        let unconfirmed = owned.filter(|it| it.ledger().owes_safe_state);
        let work = || {
            let open = devices.serving().flat_map(|device| device.open.iter());
            open.filter(|it| it.receipt().session_id == self.session)
        };
        if !is_saved || unconfirmed.clone().next().is_some() || work().any(is_awaited) {
            cx.wait_until(self.deadline)?;
        }
        self.tally.pending = work().filter_map(Operation::id).cloned().collect();
        self.tally.unconfirmed = unconfirmed.map(|it| it.id().clone()).collect();
        Some(())
    }
}

/// Work whose receipt the disk has refused has ended, and nobody waits for the disk to recover.
fn is_awaited(operation: &Operation) -> bool {
    !operation.is_unrecorded
}

/// The cuts that only this session could still be told of. One that named a `client` has none,
/// since a later session of that client is told.
fn unheard_cuts(session: &SessionId, cx: &Context) -> Vec<Cut> {
    let client = Some(session.as_str());
    let is_its = |cut: &&Cut| cut.untold.iter().any(|it| it.client.as_deref() == client);
    let without_recipients = |cut: &Cut| Cut {
        untold: Vec::new(),
        ..cut.clone()
    };
    cx.cuts
        .iter()
        .filter(is_its)
        .map(without_recipients)
        .collect()
}

/// Ends what a session may no longer do.
pub struct Withdrawing {
    deadline: Instant,
    cancelled: Vec<(usize, CommandId)>,
    /// The devices that it had work on, or whose output it owned.
    affected: Vec<usize>,
}

impl Withdrawing {
    pub fn begin(
        devices: &mut Devices,
        lost: &Withdrawal,
        deadline: Instant,
        cx: &mut Context,
    ) -> Self {
        let (mut cancelled, mut affected) = (Vec::new(), Vec::new());
        for slot in devices.serving_slots() {
            let device = &mut devices.touch(slot).device;
            let work = lost_work(device, lost);
            for id in &work {
                let why = Interruption::because(lost.cause.clone(), cx);
                safe_state::cancel(device, *id, &why, cx);
                cancelled.push((slot, *id));
            }
            let owner = device.ledger().output.live_owner();
            let is_disowned = lost.devices.contains(device.id())
                && owner.is_some_and(|it| it.session_id == lost.session_id);
            if is_disowned && !device.ledger().owes_safe_state {
                owner::end_ownership(device, End::Abandoned(lost.cause.clone()), cx);
            }
            if is_disowned || !work.is_empty() {
                affected.push(slot);
            }
        }
        Self {
            deadline,
            cancelled,
            affected,
        }
    }

    pub fn poll(&self, devices: &Devices, cx: &mut Context) -> Option<Result<(), MhsError>> {
        let is_open = |(slot, id): &(usize, CommandId)| {
            devices[*slot].device.open.get(*id).is_some_and(is_awaited)
        };
        let is_unsafe = |slot: &usize| devices[*slot].device.ledger().owes_safe_state;
        if !self.cancelled.iter().any(is_open) && !self.affected.iter().any(is_unsafe) {
            return Some(Ok(()));
        }
        cx.wait_until(self.deadline)?;
        let message = "a device has not confirmed its safe state yet";
        Some(Err(MhsError::new(Code::SafeStateUnreached, message)))
    }
}

fn lost_work(device: &Device, lost: &Withdrawal) -> Vec<CommandId> {
    let classes = lost.capabilities.get(device.id());
    let cancellable = device.open.iter().filter(|it| !it.class.urgent);
    let receipts = cancellable.map(Operation::receipt).filter(|receipt| {
        receipt.session_id == lost.session_id
            && classes.is_some_and(|it| it.contains(&receipt.capability_id))
    });
    receipts.map(|receipt| receipt.command_id).collect()
}
