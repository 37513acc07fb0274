//! A runtime for tests: a clock that jumps, a disk in memory, and one step at a time.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use fabric_schemas::chain::Head;
use fabric_schemas::ids::IdSource;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::time::millis;
use fabric_schemas::{Digest, EndpointId, MhsError, Name, RawJson, Timestamp, json};

use super::instrument::{Instrument, Lingering};
use crate::*;

thread_local! {
    static BEGAN: Instant = Instant::now();
    static ELAPSED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The test's clock. Each reading is a microsecond after the last.
pub fn now() -> Instant {
    ELAPSED.set(ELAPSED.get() + Duration::from_micros(1));
    BEGAN.with(|began| *began + ELAPSED.get())
}

fn read_clocks() -> Now {
    Now {
        instant: now(),
        running_ms: millis(ELAPSED.get()),
        wall: Timestamp::from_ms(1_800_000_000_000).plus(ELAPSED.get()),
        is_synchronised: true,
        record_seq: 0,
    }
}

/// What survives a power cut.
#[derive(Clone, Default)]
pub struct Disk {
    recovered: Recovered,
    head: Option<Head>,
    pub chain: Vec<(Filing, Recorded)>,
}

impl Disk {
    /// Damage leaves ledgers from before the latest stop, when a safe state was under way.
    pub fn lose_latches(&mut self) {
        self.recovered.is_damaged = true;
        for ledger in self.recovered.ledgers.values_mut() {
            ledger.latch = None;
            ledger.owes_safe_state = true;
        }
    }

    fn write(&mut self, write: &Write) -> Option<RawJson> {
        if let Some((_, ledger)) = &write.ledger {
            let stored: Ledger = serde_json::from_str(json::to_raw(ledger).get()).unwrap();
            assert_eq!(stored, **ledger, "the journal stores it as JSON");
        }
        self.recovered.apply(write);
        let Entry::Receipt {
            receipt, filing, ..
        } = &write.entry
        else {
            return None;
        };
        let body = json::canonical(receipt);
        let digest = Digest::of_bytes(b"genesis");
        let link = (self.head.get_or_insert(Head { seq: 0, digest })).append(&body);
        let raw = link.attach(&body).unwrap();
        let recorded = Recorded {
            receipt: serde_json::from_str(raw.get()).unwrap(),
            raw: raw.clone(),
        };
        self.chain.push((*filing, recorded));
        Some(raw)
    }

    fn outcome(&self, is_it: impl Fn(&Receipt) -> bool) -> Option<Box<Recorded>> {
        let mut newest_first = self.chain.iter().rev();
        let found =
            newest_first.find(|(filing, it)| *filing == Filing::Outcome && is_it(&it.receipt));
        found.map(|(_, it)| Box::new(it.clone()))
    }

    fn answer(&self, query: Query) -> JournalReply {
        JournalReply::Found(Ok(match query {
            Query::Outcome { devices, command } => devices.iter().find_map(|device| {
                self.outcome(|it| it.device_id == *device && it.command_id == command)
            }),
            Query::Operation(id) => self.outcome(|it| it.operation_id.as_ref() == Some(&id)),
            Query::Tally(_) => return JournalReply::Tally(Ok(Default::default())),
        }))
    }
}

/// Something that has left the bench, or is on its way back.
enum InFlight {
    Request(DriverRequest),
    Query(RequestId, Query),
    /// The disk takes the oldest write.
    Sync,
    Event(Box<Event>),
}

pub struct World {
    pub bench: Bench,
    pub disk: Disk,
    pub instruments: BTreeMap<DriverId, Rc<Instrument>>,
    pub answers: BTreeMap<CallId, Result<Answer, MhsError>>,
    pub has_started: bool,
    pub is_drained: bool,
    pub is_disk_hanging: bool,
    /// Every write is refused, and lost.
    pub is_disk_failing: bool,
    pub are_queries_hanging: bool,
    /// With one, whatever is in flight arrives in a random order.
    pub disorder: Option<IdSource>,
    in_flight: VecDeque<InFlight>,
    writes: VecDeque<Write>,
    lingering: Vec<(DriverRequest, Lingering)>,
    pub sampled: Vec<crate::Sampled>,
    cancelled: BTreeMap<RequestId, Instant>,
}

impl World {
    pub fn start(disk: Disk, config: DeviceConfig, instrument: Rc<Instrument>) -> Self {
        let identity = Identity {
            name: Name::literal("b1"),
            endpoint_id: EndpointId::literal("mhs://lab"),
            chain: Digest::of_bytes(b"genesis"),
        };
        let instruments = [(config.driver, instrument)].into();
        let (ids, recovered) = (
            IdSource::seeded(disk.chain.len() as u64),
            disk.recovered.clone(),
        );
        let (bench, actions) = Bench::start(identity, ids, recovered, vec![config], read_clocks());
        let mut world = Self {
            bench,
            disk,
            instruments,
            answers: BTreeMap::new(),
            has_started: false,
            is_drained: false,
            is_disk_hanging: false,
            is_disk_failing: false,
            are_queries_hanging: false,
            disorder: None,
            in_flight: VecDeque::new(),
            writes: VecDeque::new(),
            lingering: Vec::new(),
            sampled: Vec::new(),
            cancelled: BTreeMap::new(),
        };
        world.perform(actions);
        world
    }

    pub fn handle(&mut self, event: Event) {
        let actions = self.bench.handle(event, read_clocks());
        self.perform(actions);
    }

    /// For an event that has waited this long for the bench.
    pub fn handle_after(&mut self, wait: Duration, event: Event) {
        let arrived = now();
        ELAPSED.set(ELAPSED.get() + wait);
        let actions = self.bench.handle_queued(event, arrived, read_clocks());
        self.perform(actions);
    }

    /// How many calls the instruments are still working on.
    pub fn lingering_calls(&self) -> usize {
        self.lingering.len()
    }

    fn perform(&mut self, actions: Vec<Action>) {
        for action in actions {
            match action {
                Action::Answer(call, answer) => {
                    assert!(
                        self.answers.insert(call, answer).is_none(),
                        "answered twice"
                    );
                }
                Action::Driver(request) => self.in_flight.push_back(InFlight::Request(request)),
                Action::Cancel { request, deadline } => {
                    self.cancelled.insert(request, deadline);
                }
                Action::Write(write) => {
                    self.writes.push_back(write);
                    self.in_flight.push_back(InFlight::Sync);
                }
                Action::Query(id, query) => self.in_flight.push_back(InFlight::Query(id, query)),
                Action::Report(crate::Report::Sampled(sampled)) => self.sampled.push(*sampled),
                Action::Started => self.has_started = true,
                Action::Drained => self.is_drained = true,
                _ => {}
            }
        }
    }

    /// Lets one thing arrive. False if nothing can until time passes.
    pub fn step(&mut self) -> bool {
        let can_arrive = |it: &InFlight| match it {
            InFlight::Sync => !self.is_disk_hanging,
            InFlight::Query(..) => !self.are_queries_hanging,
            _ => true,
        };
        let ready = (0..self.in_flight.len()).filter(|at| can_arrive(&self.in_flight[*at]));
        let ready: Vec<usize> = ready.collect();
        let choice = self
            .disorder
            .as_mut()
            .map_or(0, |it| usize::from(it.bytes()[0]));
        let Some(at) = ready.get(choice % ready.len().max(1)) else {
            return self.end_lingering();
        };
        let reply = match self.in_flight.remove(*at).unwrap() {
            InFlight::Event(event) => {
                self.handle(*event);
                None
            }
            InFlight::Query(id, query) => Some(Event::Journal(id, self.disk.answer(query))),
            InFlight::Sync => {
                let write = self.writes.pop_front().unwrap();
                let written = match self.is_disk_failing {
                    true => JournalReply::WriteFailed,
                    false => JournalReply::Written(self.disk.write(&write)),
                };
                write.request.map(|id| Event::Journal(id, written))
            }
            InFlight::Request(request) => self.reach_instrument(request),
        };
        self.in_flight
            .extend(reply.map(Box::new).map(InFlight::Event));
        true
    }

    fn reach_instrument(&mut self, request: DriverRequest) -> Option<Event> {
        let (id, is_cancelled) = (request.id, self.cancelled.contains_key(&request.id));
        match self.instruments[&request.driver].take(&request.call, is_cancelled) {
            Ok(reply) => Some(Event::Driver(id, reply)),
            Err(lingering) => {
                self.lingering.push((request, lingering));
                None
            }
        }
    }

    fn deadline_of(&self, request: &DriverRequest) -> Option<Instant> {
        self.cancelled
            .get(&request.id)
            .copied()
            .or(request.deadline)
    }

    fn end_lingering(&mut self) -> bool {
        for (at, (request, lingering)) in self.lingering.iter().enumerate() {
            let is_cancelled = self.cancelled.contains_key(&request.id);
            let reply = self.instruments[&request.driver].end(*lingering, is_cancelled);
            let is_late = self.deadline_of(request).is_some_and(|it| it <= now());
            if let Some(reply) = reply.or(is_late.then_some(DriverReply::TimedOut)) {
                let (request, _) = self.lingering.remove(at);
                self.handle(Event::Driver(request.id, reply));
                return true;
            }
        }
        false
    }

    /// Runs until `is_done`, and lets at most `limit` pass. False if that was not enough.
    pub fn run_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let give_up = now() + limit;
        loop {
            while self.step() {}
            if is_done(self) || now() >= give_up {
                return is_done(self);
            }
            let deadlines = self
                .lingering
                .iter()
                .flat_map(|(it, _)| self.deadline_of(it));
            let next = deadlines.fold(self.bench.next_deadline().min(give_up), Instant::min);
            let wait = next.saturating_duration_since(now());
            ELAPSED.set(ELAPSED.get() + wait);
            self.handle(Event::Tick);
        }
    }
}
