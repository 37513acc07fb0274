//! Decides which requests are admitted, and when each call starts. It does no I/O and reads no clock.
//!
//! A call is refused if its principal has no place for it, is past a limit, or has a full queue.
//! Otherwise it waits in its principal's queue until it may start:
//!
//! - At most [`TURNS`] calls run at once. A freed turn goes to the queue that holds the fewest for
//!   its weight, so a flood waits behind itself and nobody else waits behind it.
//! - A running call still waits on links, processors and disks behind all that started earlier. So
//!   while several principals are calling, each may have only a few calls that have just started.
//!
//! A call that runs long is waiting for an instrument, and stops counting for either rule.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_access::quota::{Limit, Override, Quota};
use fabric_facade::limits::{MAX_CONNECTIONS, MAX_OPEN_CALLS, MAX_STREAMS};
use fabric_facade::rpc::too_busy;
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
/// A principal that holds fewer places than this may take the last quarter of a pool.
const FEW_PLACES: usize = 16;
/// Past this many principals, those that have been idle are forgotten.
const MAX_PRINCIPALS: usize = 4096;

/// Places of which no few principals can take all.
#[derive(Clone, Copy, Debug)]
pub enum Pool {
    LimitedCalls,
    /// Apart from the others, so that a principal's flood leaves room for its own heartbeats.
    ExemptCalls,
    /// A connection counts for the first principal that uses it.
    Connections,
    EventStreams,
}

const POOLS: usize = 4;

impl Pool {
    /// `taken` is by all principals, and `held` by the one that asks.
    fn has_room(self, taken: usize, held: usize) -> bool {
        let places = match self {
            Self::LimitedCalls | Self::ExemptCalls => MAX_OPEN_CALLS,
            Self::Connections => MAX_CONNECTIONS,
            Self::EventStreams => return held < MAX_STREAMS,
        };
        let reserved = if held < FEW_PLACES { 0 } else { places / 4 };
        taken + reserved < places
    }
}

/// Each principal has a queue for each class. Stops and cancels have none: they never come here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Limited,
    /// Heartbeats, closes, switch-offs and an operator's own methods. No limit refuses them, and
    /// they are not paced.
    Exempt,
}

impl Class {
    fn pool(self) -> Pool {
        match self {
            Self::Limited => Pool::LimitedCalls,
            Self::Exempt => Pool::ExemptCalls,
        }
    }
}

/// A request, as far as the limits need to know it.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub principal: &'a str,
    pub quota: &'a Quota,
    /// The same for each repeat of the request.
    pub fingerprint: u64,
    pub overridden: Option<&'a Override>,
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
    principals: BTreeMap<Arc<str>, Principal>,
    calls: BTreeMap<CallId, Call>,
    /// The queues in which calls wait.
    backlog: BTreeSet<(Arc<str>, Class)>,
    turns_taken: usize,
    places_taken: [usize; POOLS],
    calls_admitted: u64,
    /// The last two principals to make a limited call, the latest first, each with when it did.
    latest_callers: [Option<(Arc<str>, Instant)>; 2],
}

struct Principal {
    id: Arc<str>,
    weight: usize,
    history: History,
    places: [usize; POOLS],
    /// By class.
    queues: [Queue; 2],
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
    /// Takes one of the pool's places, if there is one for this principal.
    pub fn take_place(&mut self, pool: Pool, principal: &str, now: Instant) -> bool {
        let taken = self.places_taken[pool as usize];
        let held = &mut self.principal(principal, now).places[pool as usize];
        let has_room = pool.has_room(taken, *held);
        if has_room {
            *held += 1;
            self.places_taken[pool as usize] += 1;
        }
        has_room
    }

    pub fn free_place(&mut self, pool: Pool, principal: &str) {
        if let Some(principal) = self.principals.get_mut(principal) {
            principal.places[pool as usize] -= 1;
            self.places_taken[pool as usize] -= 1;
        }
    }

    /// Counts a request against its principal's limits. The result is the soft threshold that it passes.
    pub fn count(&mut self, request: Candidate, now: Instant) -> Result<Option<Limit>, MhsError> {
        let history = &mut self.principal(request.principal, now).history;
        let counted = history.admit(request.quota, request.fingerprint, request.overridden, now);
        counted.map_err(|(limit, wait)| {
            limit.refusal(request.principal, request.quota.threshold(limit).hard, wait)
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
        let history = &mut self.principal(request.principal, now).history;
        history.observe(request.quota, request.fingerprint, refusal, now)
    }

    /// Queues a call. It must be [finished](Self::finish), whether or not it ever starts.
    pub fn admit(
        &mut self,
        request: Candidate,
        class: Class,
        now: Instant,
    ) -> Result<Admitted, MhsError> {
        if !self.take_place(class.pool(), request.principal, now) {
            return Err(too_busy());
        }
        let admitted = self.enqueue(request, class, now);
        admitted.inspect_err(|_| self.free_place(class.pool(), request.principal))
    }

    fn enqueue(
        &mut self,
        request: Candidate,
        class: Class,
        now: Instant,
    ) -> Result<Admitted, MhsError> {
        let principal = self.principal(request.principal, now);
        if principal.queues[class as usize].waiting.len() >= MAX_WAITING {
            let message = format!("this principal already has {MAX_WAITING} calls waiting");
            return Err(MhsError::new(Code::Backpressure, message).detail("retry_after_ms", 1000));
        }
        let alert = match class {
            Class::Limited => self.count(request, now)?,
            Class::Exempt => None,
        };

        self.calls_admitted += 1;
        let id = CallId(self.calls_admitted);
        let principal = self.principal(request.principal, now);
        principal.weight = request.quota.weight().max(1) as usize;
        principal.queues[class as usize].waiting.push_back(id);
        let principal = principal.id.clone();
        if class == Class::Limited {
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
            let principal = self.principals.get(id)?;
            let queue = &principal.queues[*class as usize];
            let is_paced = *class == Class::Limited && self.has_another_called(id, now);
            let must_wait = is_paced && principal.just_started >= PACED_CALLS * principal.weight;
            let share = ((queue.turns as u64) << 20) / principal.weight as u64;
            (!must_wait).then_some((share, *queue.waiting.front()?, is_paced))
        });
        let (_, id, is_paced) = heads.min()?;
        let (stage, lasts) = match is_paced {
            true => (Stage::JustStarted(now), JUST_STARTED),
            false => (Stage::Running(now), LONGEST_TURN),
        };
        self.move_to(id, stage);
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
        self.move_to(id, Stage::Slow);
        if let Some(call) = self.calls.remove(&id) {
            self.free_place(call.class.pool(), &call.principal);
        }
    }

    /// The one place where turns, queues and the pace are counted.
    fn move_to(&mut self, id: CallId, stage: Stage) -> Option<()> {
        let call = self.calls.get_mut(&id)?;
        let principal = self.principals.get_mut(&call.principal)?;
        let queue = &mut principal.queues[call.class as usize];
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
        principal.just_started = principal.just_started + paced(stage) - paced(before);
        Some(())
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

    fn principal(&mut self, id: &str, now: Instant) -> &mut Principal {
        let known = self.principals.get(id).map(|it| it.id.clone());
        if known.is_none() && self.principals.len() >= MAX_PRINCIPALS {
            let is_idle = |it: &Principal| it.places == [0; POOLS] && it.history.is_quiet(now);
            self.principals.retain(|_, principal| !is_idle(principal));
        }
        let id = known.unwrap_or_else(|| id.into());
        self.principals
            .entry(id)
            .or_insert_with_key(|id| Principal {
                id: id.clone(),
                weight: 1,
                history: History::new(now),
                places: [0; POOLS],
                queues: Default::default(),
                just_started: 0,
            })
    }
}

#[cfg(test)]
mod tests;
