//! Connections between processes. They behave as TCP does: in order, and late rather than lost,
//! until they break.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::future::select;
use tokio_util::sync::CancellationToken;

use super::executor::{Executor, Process};
use crate::facility::{Flow, Host};

const LATENCY: Duration = Duration::from_millis(1);
const CHECK_EVERY: Duration = Duration::from_millis(250);
const RESEND_EVERY: Duration = Duration::from_millis(20);
/// A connection that has been silent for this long fails its pings.
const PING_LIMIT: Duration = Duration::from_secs(6);

pub struct Network {
    executor: Rc<Executor>,
    /// Carries what has left a process, so it outlives them all.
    wires: Process,
    flows: RefCell<BTreeMap<(Host, Host), Flow>>,
    /// For each pair of hosts, the parent of its connections' tokens.
    cuts: RefCell<BTreeMap<(Host, Host), CancellationToken>>,
}

impl Network {
    pub fn new(executor: &Rc<Executor>) -> Rc<Self> {
        Rc::new(Self {
            executor: executor.clone(),
            wires: Process::new(executor, "the network"),
            flows: RefCell::default(),
            cuts: RefCell::default(),
        })
    }

    pub fn set(&self, from: Host, to: Host, flow: Flow) {
        self.flows.borrow_mut().insert((from, to), flow);
    }

    pub fn cut(&self, one: Host, other: Host) {
        let pair = (one.min(other), one.max(other));
        let connections = self.cuts.borrow_mut().remove(&pair);
        connections.iter().for_each(CancellationToken::cancel);
    }

    fn flow(&self, from: Host, to: Host) -> Flow {
        let flows = self.flows.borrow();
        flows.get(&(from, to)).copied().unwrap_or(Flow::Open)
    }

    pub fn carries_both_ways(&self, one: Host, other: Host) -> bool {
        self.flow(one, other) != Flow::Held && self.flow(other, one) != Flow::Held
    }

    /// None unless both ends can answer each other now.
    pub fn connect(self: &Rc<Self>, ends: [(Host, Process); 2]) -> Option<Connection> {
        let (one, other) = (ends[0].0, ends[1].0);
        let mut cuts = self.cuts.borrow_mut();
        let cut = cuts.entry((one.min(other), one.max(other))).or_default();
        let connection = Connection(Rc::new(Shared {
            network: self.clone(),
            closed: cut.child_token(),
            tails: RefCell::default(),
            ends,
        }));
        connection.answers_pings().then(|| {
            self.wires.spawn(connection.clone().watch());
            connection
        })
    }
}

/// Messages keep their order within a lane, and may overtake those of the other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Calls,
    Stops,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lost {
    Unsent,
    Unanswered,
}

#[derive(Clone)]
pub struct Connection(Rc<Shared>);

struct Shared {
    network: Rc<Network>,
    ends: [(Host, Process); 2],
    closed: CancellationToken,
    /// By sender and lane. Each ends when the latest message there has arrived.
    tails: RefCell<BTreeMap<(Host, Lane), oneshot::Receiver<()>>>,
}

impl Connection {
    pub fn close(&self) {
        self.0.closed.cancel();
    }

    pub fn is_closed(&self) -> bool {
        self.0.closed.is_cancelled()
    }

    pub async fn closed(&self) {
        self.0.closed.cancelled().await;
    }

    /// Has the process at the other end do `work`, which goes on even if nobody waits any longer.
    pub async fn call<T: 'static>(
        &self,
        from: Host,
        lane: Lane,
        deadline: Instant,
        work: impl Future<Output = T> + 'static,
    ) -> Result<T, Lost> {
        if self.is_closed() {
            return Err(Lost::Unsent);
        }
        let (to, callee) = &self.0.ends[usize::from(self.0.ends[0].0 == from)];
        let (to, connection) = (*to, self.clone());
        let (reply, replied) = oneshot::channel();
        let request = self.carry(from, to, lane);
        callee.spawn(async move {
            if !request.await {
                return;
            }
            let result = work.await;
            let answer = connection.carry(to, from, lane);
            connection.0.network.wires.spawn(async move {
                if answer.await {
                    let _caller_may_have_left = reply.send(result);
                }
            });
        });
        let replied = self.0.closed.run_until_cancelled(replied);
        let answer = self.0.network.executor.timeout_at(deadline, replied).await;
        answer
            .flatten()
            .and_then(Result::ok)
            .ok_or(Lost::Unanswered)
    }

    /// The message takes its place in the lane at once. The result is whether it arrived.
    fn carry(&self, from: Host, to: Host, lane: Lane) -> impl Future<Output = bool> + use<> {
        let shared = self.0.clone();
        let (holds_up_next, tail) = oneshot::channel();
        let previous = shared.tails.borrow_mut().insert((from, lane), tail);
        let executor = shared.network.executor.clone();
        let mut due = executor.now() + executor.latency(LATENCY);
        if let Flow::Delayed(delay) = shared.network.flow(from, to) {
            due += delay;
        }
        async move {
            let travel = async {
                if let Some(previous) = previous {
                    let _ends_by_being_dropped = previous.await;
                }
                executor.sleep_until(due).await;
                while shared.network.flow(from, to) == Flow::Held {
                    executor.sleep(RESEND_EVERY).await;
                }
            };
            shared.closed.run_until_cancelled(travel).await;
            drop(holds_up_next);
            !shared.closed.is_cancelled()
        }
    }

    pub fn is_sound(&self) -> bool {
        !self.is_closed() && self.answers_pings()
    }

    fn answers_pings(&self) -> bool {
        let [(one, first), (other, second)] = &self.0.ends;
        first.is_running() && second.is_running() && self.0.network.carries_both_ways(*one, *other)
    }

    async fn watch(self) {
        let executor = &self.0.network.executor;
        let pings = async {
            let mut heard = executor.now();
            while executor.now() - heard < PING_LIMIT && !self.is_closed() {
                executor.sleep(CHECK_EVERY).await;
                if self.answers_pings() {
                    heard = executor.now();
                }
            }
        };
        let [(_, first), (_, second)] = &self.0.ends;
        select(
            pin!(pings),
            select(pin!(first.ended()), pin!(second.ended())),
        )
        .await;
        self.close();
    }
}
