//! Decides which requests are admitted, and when each call starts. It does no I/O and reads no clock.
//!
//! A call is refused if the endpoint is shutting down, or if its principal has used up its share of
//! a [`Resource`], is past a limit, or has a full queue. Otherwise it waits in its principal's queue
//! until it may start:
//!
//! - At most [`TURNS`] calls run at once. A freed turn goes to the queue that holds the fewest for
//!   its weight, so a flood waits behind itself and nobody else waits behind it.
//! - A running call still waits on links, processors and disks behind all that started earlier. So
//!   while several principals are calling, each may have only a few calls that have just started.
//!
//! A call that runs long is waiting for an instrument, and stops counting for either rule. An export
//! or a search also waits for one of a few slots, which it keeps to its end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_access::quota::{Limit, Override, Quota};
use fabric_access::share::{Holdings, Pool};
use fabric_facade::limits::{BULK_CALLS, CONNECTIONS, EVENT_STREAMS, MEMORY, OPEN_CALLS};
use fabric_facade::rpc::{out_of_memory, too_busy};
use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, MhsError};

use super::history::History;

const TURNS: usize = 128;
const LONGEST_TURN: Duration = Duration::from_millis(250);
/// In one queue. It leaves the other principals most of the endpoint's open calls.
const MAX_WAITING: usize = 512;
/// How many calls of a paced principal may have just started, for each unit of its weight.
const PACED_CALLS: usize = 4;
const JUST_STARTED: Duration = Duration::from_millis(10);
/// A principal is paced for this long after another one's call.
const PACED_FOR: Duration = Duration::from_secs(1);
/// Past this many principals, those that have been idle are forgotten.
const MAX_PRINCIPALS: usize = 4096;

/// What principals share at one endpoint.
#[derive(Clone, Copy, Debug)]
pub enum Resource {
    LimitedCalls,
    /// Apart from the others, so that a principal's flood leaves room for its own heartbeats.
    ExemptCalls,
    Connections,
    EventStreams,
    Memory,
    Exports,
    Searches,
}

const RESOURCES: usize = 7;

impl Resource {
    fn pool(self) -> &'static Pool {
        match self {
            Self::LimitedCalls | Self::ExemptCalls => &OPEN_CALLS,
            Self::Connections => &CONNECTIONS,
            Self::EventStreams => &EVENT_STREAMS,
            Self::Memory => &MEMORY,
            Self::Exports | Self::Searches => &BULK_CALLS,
        }
    }
}

/// Each principal has a queue for each class. Stops and cancels have none: they never come here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Limited,
    /// Heartbeats, closes, switch-offs and an operator's own methods. No limit refuses them, and
    /// they are not paced.
    Exempt,
    /// Exports and verifications. Like searches, they are limited and also wait for a slot.
    Export,
    Search,
}

const CLASSES: usize = 4;

impl Class {
    /// What a call holds from its admission to its end.
    fn place(self) -> Resource {
        match self {
            Self::Exempt => Resource::ExemptCalls,
            _ => Resource::LimitedCalls,
        }
    }

    /// What a call holds from its start to its end.
    pub fn slot(self) -> Option<Resource> {
        match self {
            Self::Export => Some(Resource::Exports),
            Self::Search => Some(Resource::Searches),
            Self::Limited | Self::Exempt => None,
        }
    }
}

/// A request, as far as the limits need to know it.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub principal: &'a Principal,
    pub quota: &'a Quota,
    /// The same for each repeat of the request.
    pub fingerprint: u64,
    pub overridden: Option<&'a Override>,
    pub arrived: Instant,
    /// Its principal had no room for the connection that it came on.
    pub overflow: bool,
    /// What its own message holds of [`Resource::Memory`]. That does not count against it.
    pub own_memory: usize,
}

/// Ids rise in the order of admission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(u64);

#[derive(Debug)]
pub struct Admitted {
    pub id: CallId,
    /// The soft threshold that this call has passed.
    pub alert: Option<Limit>,
}

#[derive(Debug)]
pub struct Started {
    pub id: CallId,
    /// If the call is still running then, [`Scheduler::age`] must be told.
    pub ages_at: Instant,
}

#[derive(Default)]
pub struct Scheduler {
    accounts: BTreeMap<Arc<str>, Account>,
    calls: BTreeMap<CallId, Call>,
    /// The queues in which calls wait.
    backlog: BTreeSet<(Arc<str>, Class)>,
    turns_taken: usize,
    /// By resource.
    holdings: [Holdings; RESOURCES],
    draining_since: Option<Instant>,
    calls_admitted: u64,
    /// The last two principals to make a limited call, the latest first, each with when it did.
    latest_callers: [Option<(Arc<str>, Instant)>; 2],
}

/// What is kept of one principal.
struct Account {
    id: Arc<str>,
    principal: Principal,
    weight: usize,
    history: History,
    /// By class.
    queues: [Queue; CLASSES],
    /// Its paced calls that have just started.
    just_started: usize,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<CallId>,
    turns: usize,
}

struct Call {
    principal: Arc<str>,
    class: Class,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Waiting,
    /// Since then it has a turn, and counts against its principal's pace.
    JustStarted(Instant),
    /// Since then it has a turn.
    Running(Instant),
    /// It has given up its turn, and keeps only its place.
    Slow,
}

impl Scheduler {
    /// Whether `principal` could take more of `resource`, if it did not hold `own` of it.
    pub fn has_room(&self, resource: Resource, principal: &Principal, own: usize) -> bool {
        let holdings = &self.holdings[resource as usize];
        let held = holdings.of(&principal.id);
        // Another task may have freed some of `own` since it was read.
        let own = own.min(held);
        (resource.pool()).admits(principal, holdings.total() - own, held - own)
    }

    /// Notes that something of `principal` that held `from` of `resource` now holds `to`.
    pub fn resize(&mut self, resource: Resource, principal: &str, from: usize, to: usize) {
        let holdings = &mut self.holdings[resource as usize];
        holdings.add(principal, to);
        holdings.remove(principal, from);
    }

    /// From now on, new requests are sent elsewhere.
    pub fn drain(&mut self, now: Instant) {
        self.draining_since.get_or_insert(now);
    }

    /// Refuses what arrived after the drain began.
    pub fn check_open(&self, arrived: Instant) -> Result<(), MhsError> {
        if self.draining_since.is_none_or(|began| arrived < began) {
            return Ok(());
        }
        let error = MhsError::new(Code::Unavailable, "this endpoint is shutting down");
        Err(error
            .reason("shutting_down")
            .remedy("Try another member, or this one once it has restarted."))
    }

    /// Admits a request that takes no turn. The result is the soft threshold that it passes.
    pub fn count(&mut self, request: Candidate, now: Instant) -> Result<Option<Limit>, MhsError> {
        self.check_open(request.arrived)?;
        // An operator must be able to look before it acts on a flood.
        if !request.principal.is_operator() {
            if request.overflow {
                return Err(too_busy());
            }
            if !self.has_room(Resource::Memory, request.principal, request.own_memory) {
                return Err(out_of_memory());
            }
        }
        let history = &mut self.account(request.principal, now).history;
        let counted = history.admit(request.quota, request.fingerprint, request.overridden, now);
        counted.map_err(|(limit, wait)| {
            limit.refusal(
                &request.principal.id,
                request.quota.threshold(limit).hard,
                wait,
            )
        })
    }

    /// Notes whether a request was refused, to notice one that is refused again and again. The
    /// result is the soft threshold that this passes.
    pub fn observe(
        &mut self,
        request: Candidate,
        refusal: Option<Code>,
        now: Instant,
    ) -> Option<Limit> {
        let history = &mut self.account(request.principal, now).history;
        history.observe(request.quota, request.fingerprint, refusal, now)
    }

    /// Queues a call. It must be [finished](Self::finish), whether or not it ever starts.
    pub fn admit(
        &mut self,
        request: Candidate,
        class: Class,
        now: Instant,
    ) -> Result<Admitted, MhsError> {
        self.check_open(request.arrived)?;
        if !self.has_room(class.place(), request.principal, 0) {
            return Err(too_busy());
        }
        let account = self.account(request.principal, now);
        if account.queues[class as usize].waiting.len() >= MAX_WAITING {
            let message = format!("this principal already has {MAX_WAITING} calls waiting");
            return Err(MhsError::new(Code::Backpressure, message).detail("retry_after_ms", 1000));
        }
        let alert = match class {
            Class::Exempt => None,
            _ => self.count(request, now)?,
        };

        self.resize(class.place(), &request.principal.id, 0, 1);
        self.calls_admitted += 1;
        let id = CallId(self.calls_admitted);
        let account = self.account(request.principal, now);
        account.principal.kind = request.principal.kind;
        account.weight = request.quota.weight().max(1) as usize;
        account.queues[class as usize].waiting.push_back(id);
        let principal = account.id.clone();
        if class != Class::Exempt {
            self.note_caller(&principal, now);
        }
        self.backlog.insert((principal.clone(), class));
        let stage = Stage::Waiting;
        self.calls.insert(
            id,
            Call {
                principal,
                class,
                stage,
            },
        );
        Ok(Admitted { id, alert })
    }

    /// Starts the call whose turn it is. Ask until there is none after each `admit`, `age` and `finish`.
    pub fn start_next(&mut self, now: Instant) -> Option<Started> {
        if self.turns_taken >= TURNS {
            return None;
        }
        let heads = self.backlog.iter().filter_map(|(id, class)| {
            let account = self.accounts.get(id)?;
            let queue = &account.queues[*class as usize];
            let is_paced = *class != Class::Exempt && self.has_another_called(id, now);
            let is_full = |slot| !self.has_room(slot, &account.principal, 0);
            let must_wait = class.slot().is_some_and(is_full)
                || is_paced && account.just_started >= PACED_CALLS * account.weight;
            let share = ((queue.turns as u64) << 20) / account.weight as u64;
            (!must_wait).then_some((share, *queue.waiting.front()?, is_paced))
        });
        let (_, id, is_paced) = heads.min()?;
        let (stage, lasts) = match is_paced {
            true => (Stage::JustStarted(now), JUST_STARTED),
            false => (Stage::Running(now), LONGEST_TURN),
        };
        self.move_to(id, stage);
        let call = self.calls.get(&id)?;
        if let Some(slot) = call.class.slot() {
            self.holdings[slot as usize].add(&call.principal, 1);
        }
        let ages_at = now + lasts;
        Some(Started { id, ages_at })
    }

    /// Takes from a running call what it has held too long. The result is when to ask again.
    pub fn age(&mut self, id: CallId, now: Instant) -> Option<Instant> {
        let (stage, again) = match self.calls.get(&id)?.stage {
            Stage::JustStarted(at) if now < at + JUST_STARTED => return Some(at + JUST_STARTED),
            Stage::JustStarted(at) | Stage::Running(at) if now < at + LONGEST_TURN => {
                (Stage::Running(at), Some(at + LONGEST_TURN))
            }
            Stage::JustStarted(_) | Stage::Running(_) => (Stage::Slow, None),
            Stage::Waiting | Stage::Slow => return None,
        };
        self.move_to(id, stage);
        again
    }

    /// Frees all that a call holds: it has ended, or its caller has left the queue.
    pub fn finish(&mut self, id: CallId) {
        let before = self.move_to(id, Stage::Slow);
        if let Some(call) = self.calls.remove(&id) {
            let has_started = !matches!(before, Some(Stage::Waiting));
            if let Some(slot) = call.class.slot().filter(|_| has_started) {
                self.resize(slot, &call.principal, 1, 0);
            }
            self.resize(call.class.place(), &call.principal, 1, 0);
        }
    }

    /// The one place where turns, queues and the pace are counted. The result is the stage before.
    fn move_to(&mut self, id: CallId, stage: Stage) -> Option<Stage> {
        let call = self.calls.get_mut(&id)?;
        let account = self.accounts.get_mut(&call.principal)?;
        let queue = &mut account.queues[call.class as usize];
        let before = std::mem::replace(&mut call.stage, stage);
        if let Stage::Waiting = before {
            let place = queue.waiting.iter().position(|waiting| *waiting == id)?;
            queue.waiting.remove(place);
            if queue.waiting.is_empty() {
                self.backlog.remove(&(call.principal.clone(), call.class));
            }
        }
        let turns = |stage| usize::from(matches!(stage, Stage::JustStarted(_) | Stage::Running(_)));
        let paced = |stage| usize::from(matches!(stage, Stage::JustStarted(_)));
        queue.turns = queue.turns + turns(stage) - turns(before);
        self.turns_taken = self.turns_taken + turns(stage) - turns(before);
        account.just_started = account.just_started + paced(stage) - paced(before);
        Some(before)
    }

    fn note_caller(&mut self, principal: &Arc<str>, now: Instant) {
        let [latest, earlier] = &mut self.latest_callers;
        if let Some(other) = latest.take_if(|(id, _)| id != principal) {
            *earlier = Some(other);
        }
        *latest = Some((principal.clone(), now));
    }

    fn has_another_called(&self, principal: &str, now: Instant) -> bool {
        let mut callers = self.latest_callers.iter().flatten();
        callers.any(|(id, at)| **id != *principal && now < *at + PACED_FOR)
    }

    fn account(&mut self, principal: &Principal, now: Instant) -> &mut Account {
        let id = principal.id.as_str();
        let known = self.accounts.get(id).map(|it| it.id.clone());
        if known.is_none() && self.accounts.len() >= MAX_PRINCIPALS {
            let calling = BTreeSet::from_iter(self.calls.values().map(|call| &call.principal));
            (self.accounts).retain(|id, it| calling.contains(id) || !it.history.is_quiet(now));
        }
        let id = known.unwrap_or_else(|| id.into());
        self.accounts.entry(id).or_insert_with_key(|id| Account {
            id: id.clone(),
            principal: principal.clone(),
            weight: 1,
            history: History::new(now),
            queues: Default::default(),
            just_started: 0,
        })
    }
}

#[cfg(test)]
mod tests;
