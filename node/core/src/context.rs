//! What all devices of a bench share, and their line to the runtime.

mod capacity;
mod sessions;
mod subscriptions;

use std::time::{Duration, Instant};

use fabric_proto::reply::BenchReply;
use fabric_schemas::events::Event;
use fabric_schemas::ids::{Generated, IdSource};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::{Code, MhsError, OperationId, RawJson};

use self::capacity::{Places, Workload};
use self::sessions::Sessions;
use self::subscriptions::Subscriptions;
use crate::action::{Action, Answer, Report};
use crate::config::Identity;
use crate::envelope::UntoldCuts;
use crate::event::{Arrival, CallId, DriverReply, Now};
use crate::journal::write_failed;
use crate::journal::{Continuity, Entry, JournalReply, Query, Recorded, RequestId, Write};

/// How long past its deadline a call may take to be answered. A member waits a little longer.
pub const GRACE: Duration = Duration::from_millis(700);

/// What one step of a machine did. A machine that has to wait returns `None` instead.
pub enum Step<T = ()> {
    Moved,
    Finished(T),
}

impl<T> Step<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Step<U> {
        match self {
            Self::Moved => Step::Moved,
            Self::Finished(result) => Step::Finished(convert(result)),
        }
    }
}

/// Steps each machine until it waits, and drops those that finish. True if any moved.
pub fn step_all<M>(machines: &mut Vec<M>, mut step: impl FnMut(&mut M) -> Option<Step>) -> bool {
    let mut moved = false;
    machines.retain_mut(|machine| {
        while let Some(stepped) = step(machine) {
            moved = true;
            if matches!(stepped, Step::Finished(())) {
                return false;
            }
        }
        true
    });
    moved
}

/// A point in the bench's history. Two at the same instant still have an order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    serial: u64,
    pub at: Instant,
}

/// Whom a call is answered to, and by when.
#[derive(Clone, Copy)]
pub struct Caller {
    pub id: CallId,
    pub arrival: Arrival,
}

pub enum Reply {
    Driver(DriverReply),
    Journal(JournalReply),
}

pub struct Context {
    pub now: Now,
    /// When the runtime had the event that is being handled. It may have waited for its turn.
    pub event_arrived: Instant,
    pub identity: Identity,
    pub continuity: Continuity,
    /// Its journal is damaged, and no operator has had it recover yet.
    pub is_damaged: bool,
    /// Since when no control member has been linked.
    pub alone_since: Option<Instant>,
    pub is_shutting_down: bool,
    pub is_journal_healthy: bool,
    pub sessions: Sessions,
    pub subscriptions: Subscriptions,
    pub cuts: UntoldCuts,
    /// One for each open command. Stops and retries need none.
    pub command_places: Places,
    /// One for each retry that waits, or those would fill the link.
    pub retry_places: Places,
    pub workload: Workload,
    ids: IdSource,
    serial: u64,
    /// The reply that is being handled. It is gone after this event, so whoever waits for a reply
    /// must ask for it at every step.
    reply: Option<(RequestId, Reply)>,
    /// The earliest time that a machine has waited for since [`Self::take_wake_time`].
    wake_at: Option<Instant>,
    deferred: Vec<DeferredAnswer>,
    actions: Vec<Action>,
}

impl Context {
    pub fn new(identity: Identity, ids: IdSource, continuity: Continuity, now: Now) -> Self {
        Self {
            now,
            event_arrived: now.instant,
            identity,
            continuity,
            is_damaged: false,
            alone_since: Some(now.instant),
            is_shutting_down: false,
            is_journal_healthy: true,
            sessions: Sessions::default(),
            subscriptions: Subscriptions::default(),
            cuts: UntoldCuts::default(),
            command_places: Places::default(),
            retry_places: Places::default(),
            workload: Workload::default(),
            ids,
            serial: 0,
            reply: None,
            wake_at: None,
            deferred: Vec::new(),
            actions: Vec::new(),
        }
    }

    /// Whether the journal knows all that has been done, so that the bench may act on it.
    pub fn check_journal(&self) -> Result<(), MhsError> {
        match self.is_damaged && self.continuity != Continuity::Forked {
            true => Err(crate::journal::damaged()),
            false => self.continuity.check(),
        }
    }

    /// Who acts when nobody asked.
    pub fn principal(&self) -> Principal {
        let id = format!("service:bench/{}", self.identity.name);
        Principal::new(id, PrincipalKind::Service)
    }

    pub fn check_not_shutting_down(&self) -> Result<(), MhsError> {
        if self.is_shutting_down {
            let message = "the bench is shutting down";
            return Err(MhsError::new(Code::DeviceOffline, message));
        }
        Ok(())
    }

    pub fn new_id<T: Generated>(&mut self) -> T {
        self.ids.next(self.now.wall)
    }

    pub fn new_operation_id(&mut self) -> OperationId {
        OperationId::next(&mut self.ids, &self.identity.name, self.now.wall)
    }

    pub fn new_seed(&mut self) -> u64 {
        let [a, b, c, d, e, f, g, h, ..] = self.ids.bytes();
        u64::from_le_bytes([a, b, c, d, e, f, g, h])
    }

    pub fn stamp(&mut self) -> Stamp {
        self.serial += 1;
        Stamp {
            serial: self.serial,
            at: self.now.instant,
        }
    }

    pub fn after(&self, wait: Duration) -> Instant {
        self.now.instant + wait
    }

    pub fn since(&self, earlier: Instant) -> Duration {
        self.now.instant.saturating_duration_since(earlier)
    }

    pub fn until(&self, later: Instant) -> Duration {
        later.saturating_duration_since(self.now.instant)
    }

    /// Whether that time has come. If not, the machine that asks is stepped again when it has.
    pub fn is_due(&mut self, at: Instant) -> bool {
        let is_due = self.now.instant >= at;
        if !is_due && self.wake_at.is_none_or(|earliest| at < earliest) {
            self.wake_at = Some(at);
        }
        is_due
    }

    /// [`Self::is_due`], for use with `?`.
    pub fn wait_until(&mut self, at: Instant) -> Option<()> {
        self.is_due(at).then_some(())
    }

    pub fn take_wake_time(&mut self) -> Option<Instant> {
        self.wake_at.take()
    }

    pub fn emit(&mut self, action: Action) {
        self.actions.push(action);
    }

    /// How many actions this event has led to so far.
    pub fn action_count(&self) -> usize {
        self.actions.len()
    }

    pub fn report(&mut self, report: Report) {
        self.emit(Action::Report(report));
    }

    pub fn publish(&mut self, event: Event) {
        self.emit(Action::Publish(Box::new(event)));
    }

    pub fn answer(&mut self, call: CallId, answer: Result<impl Into<BenchReply>, MhsError>) {
        let answer = answer.map(|reply| Answer::Reply(Box::new(reply.into())));
        self.emit(Action::Answer(call, answer));
    }

    pub fn fail(&mut self, call: CallId, error: MhsError) {
        self.emit(Action::Answer(call, Err(error)));
    }

    pub fn defer(&mut self, answer: DeferredAnswer) {
        self.deferred.push(answer);
    }

    pub fn send_deferred_answers(&mut self) {
        let mut deferred = std::mem::take(&mut self.deferred);
        deferred.retain_mut(|answer| answer.poll(self).is_none());
        self.deferred = deferred;
    }

    pub fn new_request(&mut self, slot: Option<usize>) -> RequestId {
        let serial = self.stamp().serial;
        RequestId { serial, slot }
    }

    /// Writes an entry that belongs to no device.
    pub fn commit(&mut self, entry: Entry) -> Ticket {
        let request = self.new_request(None);
        self.emit(Action::Write(Write {
            request: Some(request),
            entry,
            ledger: None,
        }));
        Ticket::new(request)
    }

    pub fn query(&mut self, slot: Option<usize>, query: Query) -> RequestId {
        let request = self.new_request(slot);
        self.emit(Action::Query(request, query));
        request
    }

    pub fn deliver(&mut self, request: RequestId, reply: Reply) {
        self.reply = Some((request, reply));
    }

    fn take_reply(&mut self, request: RequestId) -> Option<Reply> {
        let taken = self.reply.take_if(|(id, _)| *id == request);
        taken.map(|(_, reply)| reply)
    }

    pub fn driver_reply(&mut self, request: RequestId) -> Option<DriverReply> {
        match self.take_reply(request)? {
            Reply::Driver(reply) => Some(reply),
            Reply::Journal(_) => None,
        }
    }

    pub fn journal_reply(&mut self, request: RequestId) -> Option<JournalReply> {
        match self.take_reply(request)? {
            Reply::Journal(reply) => Some(reply),
            Reply::Driver(_) => None,
        }
    }

    /// The reply to a query for a receipt.
    pub fn found(&mut self, request: RequestId) -> Option<Result<Option<Recorded>, MhsError>> {
        match self.journal_reply(request)? {
            JournalReply::Found(found) => Some(found.map(|it| it.map(|recorded| *recorded))),
            _ => None,
        }
    }

    /// Ends the handling of an event.
    pub fn take_actions(&mut self) -> Vec<Action> {
        self.reply = None;
        std::mem::take(&mut self.actions)
    }
}

/// Follows one write to the disk. Dropping it withdraws nothing.
pub struct Ticket {
    request: RequestId,
    /// None until the first attempt has ended.
    is_durable: Option<bool>,
    chained: Option<RawJson>,
}

impl Ticket {
    pub fn new(request: RequestId) -> Self {
        Self {
            request,
            is_durable: None,
            chained: None,
        }
    }

    /// An error can still turn into success, if the entry is a receipt.
    pub fn poll(&mut self, cx: &mut Context) -> Option<Result<(), MhsError>> {
        match cx.journal_reply(self.request) {
            Some(JournalReply::Written(chained)) => {
                self.is_durable = Some(true);
                self.chained = chained;
            }
            Some(_) => self.is_durable = Some(false),
            None => {}
        }
        Some(self.is_durable?.then_some(()).ok_or_else(write_failed))
    }

    /// Like [`Self::poll`], but a disk that has not answered by `deadline` has failed.
    pub fn poll_by(&mut self, deadline: Instant, cx: &mut Context) -> Option<Result<(), MhsError>> {
        let written = self.poll(cx);
        written.or_else(|| cx.is_due(deadline).then(|| Err(write_failed())))
    }

    /// The durable receipt, with its link in the chain.
    pub fn take_chained(&mut self) -> Option<RawJson> {
        self.chained.take()
    }
}

/// An answer that waits for one write.
pub struct DeferredAnswer {
    pub call: CallId,
    pub ticket: Ticket,
    pub deadline: Option<Instant>,
    /// The answer once it is durable, if that is not the written receipt.
    pub value: Option<BenchReply>,
    /// The answer if the disk fails, or has not answered by the deadline.
    pub otherwise: Result<RawJson, MhsError>,
    /// What else is done once it is durable.
    pub then: Vec<Action>,
}

impl DeferredAnswer {
    pub fn new(call: CallId, ticket: Ticket) -> Self {
        Self {
            call,
            ticket,
            deadline: None,
            value: None,
            otherwise: Err(write_failed()),
            then: Vec::new(),
        }
    }

    fn poll(&mut self, cx: &mut Context) -> Option<()> {
        let written = match self.deadline {
            Some(deadline) => self.ticket.poll_by(deadline, cx)?,
            None => self.ticket.poll(cx)?,
        };
        let answer = self
            .value
            .take()
            .or(self.ticket.take_chained().map(Into::into));
        match answer.filter(|_| written.is_ok()) {
            Some(answer) => {
                cx.actions.append(&mut self.then);
                cx.answer(self.call, Ok(answer));
            }
            None => cx.answer(self.call, self.otherwise.clone()),
        }
        Some(())
    }
}
