//! What a link must have carried before it carries a command.
//!
//! In order: every stop that the bench may have missed, a comparison of its chain with the
//! record, and its standing orders (leases and locks). Every member sends these to every bench, on
//! each new link and after each change. So they arrive even if the member that took them dies, and
//! no command overtakes them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabric_proto::bench::{BenchCall, Lineage};
use fabric_schemas::chain::Head;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{MhsError, StopId};

use super::forks::forked;
use super::held::HeldStops;
use super::protocol::{Action, Answer, CallId, CallPurpose, LinkId, Outbox, Timer};
use super::request::Request;
use crate::Context;
use crate::state::{PublicKey, bench_offline};

const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Several times the commands that a bench holds at once.
const MAX_WAITING: usize = 4096;

/// Whether the bench continues its chain in the record.
#[derive(Clone, Copy, PartialEq)]
enum Continuity {
    Unknown,
    /// It continues this head, which a member without authority knew. The record may be longer.
    Provisional(Head),
    Confirmed,
    Forked,
}

/// The first thing that the link has yet to carry.
enum Missing {
    Stop,
    Comparison(Lineage),
    Orders,
}

struct Waiting {
    call: CallId,
    /// The version of the orders when the command arrived. It does not wait for later ones, or
    /// frequent renewals of a lease could hold it back for good.
    orders_version: u64,
}

pub(super) struct Gate {
    link: LinkId,
    key: PublicKey,
    /// The stops that are due, as far as they have been sent.
    stops: BTreeMap<StopId, Request>,
    continuity: Continuity,
    /// The newest that the link has carried.
    orders_version: u64,
    /// The comparison or the orders.
    request: Request,
    waiting: Vec<Waiting>,
}

impl Gate {
    pub fn new(link: LinkId, key: PublicKey) -> Self {
        Self {
            link,
            key,
            stops: BTreeMap::new(),
            continuity: Continuity::Unknown,
            orders_version: 0,
            request: Request::default(),
            waiting: Vec::new(),
        }
    }

    pub fn is_open(&self, held: &HeldStops, cx: Context) -> bool {
        matches!(self.missing(held, cx), Ok(None))
    }

    /// Queues a command. The next [`Self::advance`] tries at once what has failed before.
    pub fn wait(&mut self, call: CallId, cx: Context, out: &mut Outbox) {
        if self.waiting.len() >= MAX_WAITING {
            return out.push(Action::Answer(call, Err(bench_offline(&self.link.bench))));
        }
        let version = cx.state.orders_version(&self.link.bench);
        self.waiting.push(Waiting {
            call,
            orders_version: version.unwrap_or(u64::MAX),
        });
        self.request.skip_pause();
        self.stops.values_mut().for_each(Request::skip_pause);
    }

    /// The stops, committed or not, that the bench may have missed. Oldest first.
    fn due_stops<'a>(&self, held: &'a HeldStops, cx: Context<'a>) -> Vec<&'a StopOrder> {
        let name = &self.link.bench;
        let mut due = held.unconfirmed_by(name);
        due.extend(cx.state.benches.get(name).iter().flat_map(|it| &it.owed));
        due.sort_by_key(|order| (order.ordered_at, order.id));
        due.dedup_by_key(|order| order.id);
        due
    }

    fn has_carried(&self, stop: StopId) -> bool {
        self.stops.get(&stop).is_some_and(Request::is_done)
    }

    /// The stops for the link's welcome. They count as carried, because the link carries no call
    /// until the bench has acted on its welcome.
    pub fn take_stops_for_welcome(&mut self, held: &HeldStops, cx: Context) -> Vec<StopOrder> {
        let mut due = self.due_stops(held, cx);
        due.retain(|order| !self.has_carried(order.id));
        for order in &due {
            self.stops.entry(order.id).or_default().finish();
        }
        due.into_iter().cloned().collect()
    }

    pub fn send_stop(
        &mut self,
        order: &StopOrder,
        call: Option<CallId>,
        deadline: Instant,
        out: &mut Outbox,
    ) {
        self.stops.entry(order.id).or_default().note_sent();
        out.push(Action::StopBench {
            link: self.link.clone(),
            order: order.clone(),
            call,
            deadline,
        });
    }

    fn missing(&self, held: &HeldStops, cx: Context) -> Result<Option<Missing>, MhsError> {
        let due = self.due_stops(held, cx);
        if due.iter().any(|order| !self.has_carried(order.id)) {
            return Ok(Some(Missing::Stop));
        }
        let name = &self.link.bench;
        let bench = cx.state.registered(name, self.key);
        let bench = bench.map_err(|_| bench_offline(name))?;
        let chain = bench.chain.as_ref().ok_or_else(|| bench_offline(name))?;
        let is_compared = match self.continuity {
            Continuity::Unknown => false,
            Continuity::Provisional(head) => !cx.has_authority && head == chain.head,
            Continuity::Confirmed => true,
            Continuity::Forked => return Err(forked(name)),
        };
        // If the fork was found at a clone, the comparison is how this process learns of it.
        let is_forked = bench.fork.is_some();
        if !is_compared || is_forked {
            return Ok(Some(Missing::Comparison(Lineage {
                chain: chain.id,
                head: chain.head,
                is_forked,
            })));
        }
        let version = cx.state.orders_version(name)?;
        Ok((version > self.orders_version).then_some(Missing::Orders))
    }

    /// Sends what is missing, and answers the commands that need wait no longer.
    pub fn advance(&mut self, held: &HeldStops, cx: Context, out: &mut Outbox) {
        let deadline = cx.now + ANSWER_WITHIN;
        let due = self.due_stops(held, cx);
        self.stops
            .retain(|id, _| due.iter().any(|order| order.id == *id));
        for order in due {
            if self.stops.entry(order.id).or_default().may_begin(cx.now) {
                self.send_stop(order, None, deadline, out);
            }
        }
        let (purpose, call) = match self.missing(held, cx) {
            Err(error) => return self.refuse_waiting(&error, out),
            Ok(None) => return self.clear_waiting(u64::MAX, out),
            Ok(Some(Missing::Stop)) => return,
            Ok(Some(Missing::Comparison(lineage))) => {
                let purpose = CallPurpose::Comparison {
                    lineage,
                    had_authority: cx.has_authority,
                };
                (purpose, BenchCall::Compare(lineage))
            }
            Ok(Some(Missing::Orders)) => {
                self.clear_waiting(self.orders_version, out);
                let orders = cx.state.orders_for(&self.link.bench, cx.leader_time);
                let version = orders.version;
                let call = BenchCall::Orders {
                    orders,
                    durably: false,
                };
                (CallPurpose::Orders { version }, call)
            }
        };
        if self.request.begin(cx.now) {
            out.push(Action::CallBench {
                link: self.link.clone(),
                purpose,
                call: Box::new(call),
                deadline,
            });
        }
    }

    fn clear_waiting(&mut self, up_to_version: u64, out: &mut Outbox) {
        let is_served = |it: &mut Waiting| it.orders_version <= up_to_version;
        for Waiting { call, .. } in self.waiting.extract_if(.., is_served) {
            out.push(Action::Answer(call, Ok(Answer::Cleared(self.link.clone()))));
        }
    }

    pub fn refuse_waiting(&mut self, error: &MhsError, out: &mut Outbox) {
        for Waiting { call, .. } in self.waiting.drain(..) {
            out.push(Action::Answer(call, Err(error.clone())));
        }
    }

    pub fn on_stop_answered(
        &mut self,
        id: StopId,
        is_carried: bool,
        cx: Context,
        out: &mut Outbox,
    ) {
        match self.stops.get_mut(&id).filter(|stop| !stop.is_done()) {
            None => {}
            Some(stop) if is_carried => stop.finish(),
            Some(stop) => {
                stop.retry(LONGEST_PAUSE, Timer::Link(self.link.clone()), cx, out);
                self.refuse_waiting(&bench_offline(&self.link.bench), out);
            }
        }
    }

    pub fn on_compared(&mut self, lineage: Lineage, had_authority: bool, continues: bool) {
        self.request.reset();
        self.continuity = match continues && !lineage.is_forked {
            false => Continuity::Forked,
            true if had_authority => Continuity::Confirmed,
            true => Continuity::Provisional(lineage.head),
        };
    }

    pub fn on_orders_carried(&mut self, version: u64) {
        self.request.reset();
        self.orders_version = self.orders_version.max(version);
    }

    pub fn on_request_failed(&mut self, cx: Context, out: &mut Outbox) {
        let timer = Timer::Link(self.link.clone());
        self.request.retry(LONGEST_PAUSE, timer, cx, out);
        self.refuse_waiting(&bench_offline(&self.link.bench), out);
    }
}
