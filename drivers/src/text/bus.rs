//! Taking turns at a port. Units of an RS-485 line share one, and so do the instruments behind a
//! GPIB adapter. Any other instrument has a bus to itself, and never waits here.
//!
//! A turn is one request with its reply. Stops go first, and take the turn from whoever waits for
//! a reply that does not come. A reply that is outstanding when a turn ends may still arrive. So
//! the next turn begins only after a silence, or that reply could pass for another instrument's.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Mutex as Queue, OwnedMutexGuard, watch};
use tokio::time::{Instant, sleep_until};

use super::link::OpenPort;
use crate::port::{self, SerialSettings};
use crate::wire::{BRIEF_WAIT_MS, millis};
use crate::{Address, Tap};

/// What a stop allows for a silent neighbour: its request, its own stop, and the silence after each.
pub const SHARED_PORT_WAIT_MS: u32 = 4 * BRIEF_WAIT_MS;
/// A stop is several turns. After each, other stops leave it this long to take its next.
const STOP_KEEPS_BUS: Duration = Duration::from_millis(20);
/// The same for ordinary work, which also stays out while a stop polls its safe values.
const STOP_KEEPS_BUS_FROM_WORK: Duration = Duration::from_millis(100);
/// How often a late reply is thrown away while the bus waits for silence.
const DISCARD_EVERY: Duration = Duration::from_millis(10);
/// The longest wait for an instrument to stop talking, beyond the silence itself.
const MAX_TALK: Duration = Duration::from_secs(10);

/// The shared buses of this process.
static SHARED: Mutex<Vec<Weak<Bus>>> = Mutex::new(Vec::new());
static NEXT_USER: AtomicU64 = AtomicU64::new(0);

struct Bus {
    address: Address,
    serial: SerialSettings,
    /// Ordinary work queues here first, so that it is served in order and a stop can pass it.
    work: Arc<Queue<()>>,
    turn: Arc<Queue<()>>,
    /// How many stops wait for a turn.
    stops: watch::Sender<usize>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: Weak<Mutex<OpenPort>>,
    last_user: Option<u64>,
    outstanding: Option<Outstanding>,
    /// Whose stop last had a turn that went well, and when that ended.
    last_stop: Option<(u64, Instant)>,
}

/// A reply that may still come.
#[derive(Clone, Copy)]
struct Outstanding {
    /// None if several instruments may still reply.
    from: Option<u64>,
    until: Instant,
    silence: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Work,
    Stop,
    /// A stop's commands, sent for their effect. They wait for no silence.
    StopNow,
}

/// One instrument's use of a bus.
#[derive(Clone)]
pub struct BusUser {
    bus: Arc<Bus>,
    id: u64,
    tap: Tap,
    /// How long a silence shows that this instrument's late reply can do no more harm. None if it
    /// has the bus to itself.
    silence: Option<Duration>,
}

/// If it is dropped before [`Turn::finish`], a reply counts as outstanding.
pub struct Turn {
    user: BusUser,
    urgency: Urgency,
    began_at: Instant,
    /// Another instrument's reply was outstanding, and what arrives now could be that.
    pub follows_another: bool,
    is_answered: bool,
    _queues: (Option<OwnedMutexGuard<()>>, OwnedMutexGuard<()>),
}

struct WaitingStop<'a>(&'a watch::Sender<usize>);

impl<'a> WaitingStop<'a> {
    fn new(stops: &'a watch::Sender<usize>) -> Self {
        stops.send_modify(|stops| *stops += 1);
        Self(stops)
    }
}

impl Drop for WaitingStop<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|stops| *stops -= 1);
    }
}

impl Bus {
    async fn when_stops(&self, condition: impl FnMut(&usize) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.stops.subscribe().wait_for(condition).await;
    }

    fn asked_at(&self) -> Option<Instant> {
        Some(self.state.lock().open.upgrade()?.lock().asked_at)
    }

    fn written_at(&self) -> Option<Instant> {
        Some(self.state.lock().open.upgrade()?.lock().written_at)
    }
}

impl BusUser {
    /// With a `silence`, it shares the bus with all others at this address that have one.
    pub fn new(
        address: Address,
        serial: SerialSettings,
        tap: Tap,
        silence: Option<Duration>,
    ) -> Self {
        let mut shared = SHARED.lock();
        shared.retain(|bus| bus.strong_count() > 0);
        let is_it =
            |bus: &Arc<Bus>| silence.is_some() && bus.address == address && bus.serial == serial;
        let found = shared.iter().filter_map(Weak::upgrade).find(is_it);
        let bus = found.unwrap_or_else(|| {
            let bus = Arc::new(Bus {
                address,
                serial,
                work: Arc::default(),
                turn: Arc::default(),
                stops: watch::Sender::new(0),
                state: Mutex::default(),
            });
            shared.extend(silence.map(|_| Arc::downgrade(&bus)));
            bus
        });
        Self {
            id: NEXT_USER.fetch_add(1, Ordering::Relaxed),
            bus,
            tap,
            silence,
        }
    }

    pub fn is_shared(&self) -> bool {
        self.silence.is_some()
    }

    pub fn address(&self) -> &Address {
        &self.bus.address
    }

    /// Opens the port, unless another instrument has it open. To be called during a turn.
    pub async fn open(&self, time_limit: Duration) -> io::Result<Arc<Mutex<OpenPort>>> {
        let open = self.bus.state.lock().open.upgrade();
        if let Some(open) = open.filter(|open| !open.lock().is_closed()) {
            return Ok(open);
        }
        let port = port::open(&self.bus.address, &self.bus.serial, time_limit).await?;
        let open = Arc::new(Mutex::new(OpenPort::new(port)));
        self.bus.state.lock().open = Arc::downgrade(&open);
        Ok(open)
    }

    pub async fn take_turn(&self, urgency: Urgency) -> Turn {
        let (work, _waiting) = match urgency {
            Urgency::Work => (Some(self.bus.work.clone().lock_owned().await), None),
            _ => (None, Some(WaitingStop::new(&self.bus.stops))),
        };
        let talk_ends_at = Instant::now() + MAX_TALK;
        let turn = loop {
            if urgency == Urgency::Work {
                self.bus.when_stops(|stops| *stops == 0).await;
            }
            let turn = self.bus.turn.clone().lock_owned().await;
            let Some(free_at) = self.busy_until(urgency, talk_ends_at) else {
                break turn;
            };
            drop(turn);
            sleep_until(free_at.min(Instant::now() + DISCARD_EVERY)).await;
        };
        let mut state = self.bus.state.lock();
        state.last_user = Some(self.id);
        let follows_another = (state.outstanding).is_some_and(|it| it.from != Some(self.id));
        state.outstanding.take_if(|it| it.until <= Instant::now());
        Turn {
            user: self.clone(),
            began_at: Instant::now(),
            is_answered: false,
            _queues: (work, turn),
            follows_another,
            urgency,
        }
    }

    /// Throws away what has come for others, and says until when this turn must wait, if it must.
    fn busy_until(&self, urgency: Urgency, talk_ends_at: Instant) -> Option<Instant> {
        let (mut state, now) = (self.bus.state.lock(), Instant::now());
        let is_anothers = |user: Option<u64>| self.is_shared() && user != Some(self.id);
        let is_for_others = is_anothers(state.last_user)
            || state.outstanding.is_some_and(|it| is_anothers(it.from));
        let open = state.open.upgrade().filter(|_| is_for_others);
        if open.is_some_and(|open| open.lock().discard_arrivals(&self.tap))
            && let Some(outstanding) = &mut state.outstanding
            && now < talk_ends_at
        {
            let rest_may_take = outstanding.silence.min(millis(BRIEF_WAIT_MS));
            outstanding.until = outstanding.until.max(now + rest_may_take);
        }
        let other_stop = state.last_stop.filter(|(user, _)| is_anothers(Some(*user)));
        let other_stop_at = other_stop.map(|(_, at)| at);
        let free_at = match urgency {
            Urgency::StopNow => None,
            Urgency::Stop => {
                let outstanding = state.outstanding.filter(|it| is_anothers(it.from));
                (outstanding.map(|it| it.until)).max(other_stop_at.map(|at| at + STOP_KEEPS_BUS))
            }
            Urgency::Work if *self.bus.stops.borrow() > 0 => Some(now + DISCARD_EVERY),
            Urgency::Work => (state.outstanding.map(|it| it.until))
                .max(other_stop_at.map(|at| at + STOP_KEEPS_BUS_FROM_WORK)),
        };
        free_at.filter(|at| *at > now)
    }
}

impl Turn {
    /// Drops `work`, and gives None, if it still runs after `grace` and a stop waits for the bus.
    /// A stop's own turn has that grace for each of its requests.
    pub async fn unless_preempted<T>(
        &self,
        grace: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let bus = &self.user.bus;
        let preempted = async {
            loop {
                bus.when_stops(|stops| *stops > 0).await;
                let written_at = bus.asked_at().filter(|_| self.urgency != Urgency::Work);
                let over_at = self.began_at.max(written_at.unwrap_or(self.began_at)) + grace;
                if over_at <= Instant::now() {
                    return;
                }
                sleep_until(over_at).await;
            }
        };
        tokio::select! {
            biased;
            done = work => Some(done),
            () = preempted => None,
        }
    }

    /// Ends a turn whose work came to its own end, with all replies in or given up on.
    pub fn finish(mut self, is_answered: bool) {
        self.is_answered = is_answered;
        // The silence counts from now, since this instrument's own timeout has just passed.
        self.began_at = Instant::now();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let BusUser {
            bus, id, silence, ..
        } = &self.user;
        let Some(silence) = *silence else {
            return;
        };
        let written_at = bus.written_at().unwrap_or(self.began_at);
        let mut state = bus.state.lock();
        if self.is_answered {
            state.outstanding.take_if(|it| it.from == Some(*id));
            if self.urgency == Urgency::Stop {
                state.last_stop = Some((*id, Instant::now()));
            }
            return;
        }
        let (earlier, until) = (state.outstanding, self.began_at.max(written_at) + silence);
        state.outstanding = Some(Outstanding {
            from: earlier.is_none_or(|it| it.from == Some(*id)).then_some(*id),
            until: earlier.map_or(until, |it| it.until.max(until)),
            silence,
        });
    }
}
