//! One member's coordinator on virtual time, with a log, a disk and benches that a test steers.

mod checkpoints;
mod handshake;
mod stops;
mod tails;

use fabric_proto::bench::BenchCall;
use fabric_proto::reply::BenchReply;
use fabric_proto::{Hello, Welcome};
use fabric_schemas::chain::Link;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, ReceiptId, StopId};

use super::*;
use crate::fixtures::{Facility, Journal, endpoint, name, stop_order};
use crate::state::{Change, PublicKey};

const SECOND: Duration = Duration::from_secs(1);

/// What a bench has been sent.
#[derive(Debug, PartialEq)]
enum Heard {
    Stop(StopId),
    Compare,
    Orders(u64),
    Revoked(usize),
}

struct Bench {
    journal: Journal,
    hello: Hello,
    heard: Vec<Heard>,
    is_frozen: bool,
    continues_chain: bool,
}

struct Rig {
    lab: Facility,
    coordinator: Coordinator,
    has_quorum: bool,
    /// How far the member's own clock is ahead.
    clock_error: Duration,
    disk: BTreeMap<ReceiptId, Arc<HeldStop>>,
    disk_is_full: bool,
    benches: BTreeMap<Name, Bench>,
    /// Events that arrive later: timers, and the timeouts of calls that nobody answers.
    later: Vec<(Instant, Event)>,
    /// The actions for other members, and the links that were closed.
    outside: Vec<Action>,
    /// Those of the rounds of checkpoints, which the test answers itself.
    of_checkpoints: Vec<Action>,
    answers: BTreeMap<CallId, Result<Answer, MhsError>>,
    last_number: u64,
}

fn no_answer<T>() -> Result<T, MhsError> {
    Err(MhsError::new(Code::Unavailable, "no answer"))
}

fn stopped(journal: &Journal) -> Vec<DeviceStop> {
    vec![DeviceStop {
        device_id: journal.manifest.device_id.clone(),
        status: Status::Completed,
        receipt_id: Some(ReceiptId::generate()),
        safe_state_achieved: true,
        error: None,
    }]
}

impl Rig {
    /// The member `c1` and the benches `b1` and `b2`, of which neither is linked.
    fn new() -> Self {
        let mut lab = Facility::founded();
        let benches = [("b1", 2), ("b2", 3)].map(|(text, seed)| {
            let journal = lab.add_bench(text, seed);
            let bench = Bench {
                hello: journal.hello(),
                journal,
                heard: Vec::new(),
                is_frozen: false,
                continues_chain: true,
            };
            (name(text), bench)
        });
        Self {
            lab,
            coordinator: Coordinator::new(&name("c1"), endpoint(), IdSource::seeded(1), Vec::new()),
            has_quorum: true,
            clock_error: Duration::ZERO,
            disk: BTreeMap::new(),
            disk_is_full: false,
            benches: benches.into(),
            later: Vec::new(),
            outside: Vec::new(),
            of_checkpoints: Vec::new(),
            answers: BTreeMap::new(),
            last_number: 0,
        }
    }

    fn restart(&mut self) {
        let stored = self.disk.values().cloned().collect();
        self.coordinator = Coordinator::new(&name("c1"), endpoint(), IdSource::seeded(2), stored);
        self.later.clear();
        self.send(Event::StateChanged);
    }

    fn bench(&mut self, bench: &str) -> &mut Bench {
        self.benches.get_mut(bench).unwrap()
    }

    /// Handles the event, and all that follows from it at once.
    fn send(&mut self, event: Event) {
        let cx = Context {
            has_authority: self.has_quorum,
            wall: self.lab.wall().plus(self.clock_error),
            ..self.lab.context()
        };
        for action in self.coordinator.handle(event, cx) {
            if let Some(event) = self.perform(action) {
                self.send(event);
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        let end = self.lab.now() + time;
        loop {
            self.later.sort_by_key(|(at, _)| *at);
            if self.later.first().is_none_or(|(at, _)| *at > end) {
                return self.lab.advance_to(end);
            }
            let (at, event) = self.later.remove(0);
            self.lab.advance_to(at);
            self.send(event);
        }
    }

    fn ask(&mut self, event: impl FnOnce(CallId) -> Event) -> CallId {
        self.last_number += 1;
        let call = CallId(self.last_number);
        self.send(event(call));
        call
    }

    fn change(&mut self, change: Change) {
        self.lab.apply(change);
        self.send(Event::StateChanged);
    }

    fn greet(&mut self, bench: &str) -> (LinkId, Result<Welcome, MhsError>) {
        let link = LinkId {
            bench: name(bench),
            serial: self.last_number,
        };
        let key = PublicKey::from(&self.bench(bench).journal.key.verifying_key());
        let hello = Box::new(self.bench(bench).hello.clone());
        let call = self.ask(|call| Event::Hello {
            call,
            link: link.clone(),
            key,
            hello,
        });
        let welcome = self
            .answers
            .remove(&call)
            .unwrap()
            .map(|answer| match answer {
                Answer::Welcome(welcome) => welcome,
                other => panic!("{other:?}"),
            });
        (link, welcome)
    }

    fn link(&mut self, bench: &str) -> (LinkId, Welcome) {
        let (link, welcome) = self.greet(bench);
        self.send(Event::LinkReady(link.clone()));
        (link, welcome.unwrap())
    }

    fn clear(&mut self, bench: &str) -> CallId {
        let bench = name(bench);
        self.ask(|call| Event::Clear { call, bench })
    }

    fn takes_commands(&mut self, bench: &str) -> bool {
        let call = self.clear(bench);
        matches!(self.answers.get(&call), Some(Ok(Answer::Cleared(_))))
    }

    fn refusal(&self, call: CallId) -> &MhsError {
        self.answers[&call].as_ref().unwrap_err()
    }

    fn stop_facility(&mut self) -> (CallId, StopId) {
        let order = stop_order();
        let (id, deadline) = (order.id, self.lab.now() + 20 * SECOND);
        let call = self.ask(|call| Event::StopFacility {
            call,
            order,
            deadline,
        });
        (call, id)
    }

    fn summary(&self, call: CallId) -> Receipt {
        match &self.answers[&call] {
            Ok(Answer::Summary(receipt)) => serde_json::from_str(receipt.get()).unwrap(),
            other => panic!("{other:?}"),
        }
    }

    /// The ids of the cluster's receipts of a stop.
    fn records_of(&self, stop: StopId) -> Vec<ReceiptId> {
        let runs = self.lab.runs.iter().filter(|run| run.stop_id == Some(stop));
        runs.map(|run| run.receipts[0].0).collect()
    }

    fn recorded(&self, id: ReceiptId, stop: StopId) -> Recorded {
        let run = self.lab.runs.iter().find(|run| run.receipts[0].0 == id);
        Recorded {
            has_stop: !self.records_of(stop).is_empty(),
            link: run.map(|run| Link {
                seq: run.end.seq,
                prev_digest: run.after.digest,
                digest: run.end.digest,
            }),
        }
    }

    /// A frozen bench hears the call, and the call then times out.
    fn call_bench<T>(
        &mut self,
        link: &LinkId,
        heard: Heard,
        deadline: Instant,
        answer: T,
        event: impl FnOnce(Result<T, MhsError>) -> Event,
    ) -> Option<Event> {
        let bench = self.bench(link.bench.as_str());
        bench.heard.push(heard);
        if bench.is_frozen {
            self.later.push((deadline, event(no_answer())));
            return None;
        }
        Some(event(Ok(answer)))
    }

    fn perform(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Answer(call, answer) => assert!(self.answers.insert(call, answer).is_none()),
            Action::SetTimer(at, timer) => self.later.push((at, Event::Timer(timer))),
            Action::StopBench {
                link,
                order,
                call,
                deadline,
            } => {
                let (stop, devices) = (order.id, stopped(&self.benches[&link.bench].journal));
                return self.call_bench(
                    &link.clone(),
                    Heard::Stop(stop),
                    deadline,
                    devices,
                    |result| Event::BenchStopped {
                        link,
                        stop,
                        call,
                        result,
                    },
                );
            }
            Action::CallBench {
                purpose: CallPurpose::Checkpoint(_),
                ..
            }
            | Action::LookUpCheckpoint { .. } => self.of_checkpoints.push(action),
            Action::CallBench {
                link,
                purpose,
                call,
                deadline,
            } => {
                let heard = match *call {
                    BenchCall::Compare(_) => Heard::Compare,
                    BenchCall::Orders { orders, .. } => Heard::Orders(orders.version),
                    BenchCall::Revoke(tokens) => Heard::Revoked(tokens.len()),
                    other => panic!("{other:?}"),
                };
                let answer = match heard {
                    Heard::Compare => self.benches[&link.bench].continues_chain.into(),
                    _ => BenchReply::Done(()),
                };
                return self.call_bench(&link.clone(), heard, deadline, answer, |result| {
                    Event::BenchAnswered {
                        link,
                        purpose,
                        result,
                    }
                });
            }
            Action::Probe { link, .. } => {
                let is_alive = !self.benches[&link.bench].is_frozen;
                return Some(Event::Probed { link, is_alive });
            }
            Action::RepeatHello { link, .. } => {
                let result = Ok(Box::new(self.benches[&link.bench].hello.clone()));
                return Some(Event::HelloRepeated { link, result });
            }
            Action::Store { .. } if self.disk_is_full => {
                return Some(Event::Stored { is_durable: false });
            }
            Action::Store { put, remove } => {
                self.disk.extend(put.into_iter().map(|it| (it.id(), it)));
                self.disk.retain(|id, _| !remove.contains(id));
                return Some(Event::Stored { is_durable: true });
            }
            Action::FindHeldStop { id, stop, catch_up } => {
                return Some(Event::HeldStopFound {
                    id,
                    caught_up: catch_up && self.has_quorum,
                    result: Ok(self.recorded(id, stop)),
                });
            }
            Action::SortBenchStops { link, stops, .. } => {
                let (uncommitted, committed): (Vec<_>, Vec<_>) =
                    (stops.into_iter()).partition(|it| self.records_of(it.id).is_empty());
                let committed = committed.iter().map(|it| it.id).collect();
                return Some(Event::BenchStopsSorted {
                    link,
                    committed,
                    uncommitted,
                });
            }
            Action::Propose { purpose, proposal } => {
                let result = match self.has_quorum {
                    true => self.lab.propose(*proposal),
                    false => no_answer(),
                };
                self.send(Event::StateChanged);
                return Some(Event::Proposed { purpose, result });
            }
            Action::CloseLink { .. } | Action::Relay { .. } | Action::Offer { .. } => {
                self.outside.push(action);
            }
        }
        None
    }
}
