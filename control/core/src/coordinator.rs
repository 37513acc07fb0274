//! A member's dealings with its benches: facility stops, each link's handshake, and the receipts
//! that benches have yet to ship.
//!
//! The first two are one state machine because of the promise that joins them: from the moment that a
//! member knows of a stop, it passes no command to a bench that has not had that stop.

mod checkpoints;
mod device_stop;
mod fan_out;
mod forks;
mod gate;
mod held;
mod links;
mod protocol;
mod registration;
mod request;
mod revocations;
mod tails;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_proto::Role;
use fabric_schemas::ids::IdSource;
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{EndpointId, MhsError, Name};

pub use self::device_stop::unstored_stop;
use self::fan_out::FanOut;
pub use self::forks::propose_fork;
use self::held::HeldStops;
use self::links::Links;
use self::protocol::Outbox;
pub use self::protocol::{
    Action, Answer, CallId, CallPurpose, Event, HeldStop, LinkId, ProposalPurpose, Recorded, Timer,
};
use self::tails::Tails;
use crate::state::{Outcome, State, bench_offline};
use crate::{Context, acts};

/// How long a facility stop waits for a bench that only another member can reach.
const RELAY_WITHIN: Duration = Duration::from_secs(3);
/// How long the member that took a facility stop has to commit its summary.
const SUMMARY_WITHIN: Duration = Duration::from_secs(30);

pub struct Coordinator {
    /// This member, acting by itself.
    principal: Principal,
    peers: BTreeSet<Name>,
    held: HeldStops,
    fan_outs: BTreeMap<CallId, FanOut>,
    links: Links,
    tails: Tails,
    out: Outbox,
}

/// The parts that an event may have given something to do.
enum Affected {
    HeldStops,
    Link(Name),
    Tail(Name),
    Everything,
}

impl Coordinator {
    /// `stored` is what [`Action::Store`] left on disk. Work on it begins with the first
    /// [`Event::StateChanged`] or [`Event::PeersChanged`].
    pub fn new(
        member: &Name,
        endpoint: EndpointId,
        ids: IdSource,
        stored: Vec<Arc<HeldStop>>,
    ) -> Self {
        Self {
            principal: acts::process(Role::Control, member),
            peers: BTreeSet::new(),
            held: HeldStops::from_disk(stored),
            fan_outs: BTreeMap::new(),
            links: Links::default(),
            tails: Tails::default(),
            out: Outbox::new(endpoint, ids),
        }
    }

    /// The link for calls that cannot actuate, and for stops and other urgent calls.
    pub fn link_to(&self, bench: &Name) -> Option<&LinkId> {
        self.links.link_to(bench)
    }

    /// The link, if [`Event::Clear`] would be answered with it at once.
    pub fn cleared(&self, bench: &Name, cx: Context) -> Option<&LinkId> {
        self.links.cleared(bench, &self.held, cx)
    }

    /// The benches whose link is ready, and whose chain is the one in the record.
    pub fn ready_benches(&self, state: &State) -> BTreeSet<Name> {
        self.links.ready_benches(state)
    }

    /// Whether a bench has sent receipts that the record may lack.
    pub fn holds_tails(&self) -> bool {
        !self.tails.is_empty()
    }

    pub fn handle(&mut self, event: Event, cx: Context) -> Vec<Action> {
        let affected = self.apply(event, cx);
        let out = &mut self.out;
        match affected {
            Affected::HeldStops => self.held.advance(&self.peers, cx, out),
            Affected::Link(bench) => self.links.advance(&bench, &self.held, cx, out),
            Affected::Tail(bench) => self.tails.advance(&bench, cx, out),
            Affected::Everything => {
                self.links.advance_all(&self.held, cx, out);
                self.held.advance(&self.peers, cx, out);
                self.tails.advance_all(cx, out);
            }
        }
        out.take()
    }

    fn apply(&mut self, event: Event, cx: Context) -> Affected {
        let out = &mut self.out;
        match event {
            Event::StateChanged => Affected::Everything,
            Event::PeersChanged(peers) => {
                self.peers = peers;
                Affected::HeldStops
            }
            Event::Timer(Timer::HeldStops) => Affected::HeldStops,
            Event::Timer(Timer::Link(link)) => Affected::Link(link.bench),
            Event::Timer(Timer::Tail(bench)) => Affected::Tail(bench),

            Event::Tail { bench, key, tail } => {
                // A retired bench may have been stolen, so it adds nothing to its chain.
                if !cx.state.is_revoked(&bench, key) {
                    self.tails.hold(bench.clone(), tail, cx);
                }
                Affected::Tail(bench)
            }
            Event::RecordTails { call } => {
                self.tails.record_all(call);
                Affected::Everything
            }

            Event::Hello {
                call,
                link,
                key,
                hello,
            } => {
                self.links
                    .on_hello(call, link.clone(), key, *hello, cx, out);
                Affected::Link(link.bench)
            }
            Event::Probed { link, is_alive } => {
                self.links.on_probed(link.clone(), is_alive, cx, out);
                Affected::Link(link.bench)
            }
            Event::BenchStopsSorted {
                link,
                committed,
                uncommitted,
            } => {
                let affected = self.hold_stops_of_bench(&link.bench, uncommitted, cx);
                self.links
                    .welcome(&link, committed, &self.held, cx, &mut self.out);
                affected
            }
            Event::LinkReady(link) => {
                self.links.on_ready(&link, out);
                Affected::Link(link.bench)
            }
            Event::LinkClosed(link) => {
                self.links.on_closed(&link, out);
                self.tails.hurry(&link.bench);
                self.tails.advance(&link.bench, cx, out);
                Affected::Link(link.bench)
            }
            Event::Clear { call, bench } => {
                self.links.clear(call, &bench, cx, out);
                Affected::Link(bench)
            }
            Event::BenchAnswered {
                link,
                purpose,
                result,
            } => {
                self.links.on_answered(&link, purpose, result.ok(), cx, out);
                Affected::Link(link.bench)
            }
            Event::CheckpointLookedUp {
                link,
                checkpoint,
                digest,
            } => {
                if let Some(feed) = self.links.checkpoints(&link) {
                    feed.on_looked_up(checkpoint, digest, cx, out);
                }
                Affected::Link(link.bench)
            }
            Event::HelloRepeated { link, result } => {
                if let Some(registration) = self.links.registration(&link) {
                    registration.on_hello(result.ok().map(|hello| *hello), cx, out);
                }
                Affected::Link(link.bench)
            }

            Event::StopFacility {
                call,
                order,
                deadline,
            } => {
                self.stop_facility(call, order, deadline, cx);
                Affected::Everything
            }
            Event::RelayStop { call, bench, order } => {
                let deadline = cx.now + RELAY_WITHIN;
                if !self.links.send_stop(call, &bench, &order, deadline, out) {
                    out.push(Action::Answer(call, Err(bench_offline(&bench))));
                }
                Affected::Link(bench)
            }
            Event::BenchStopped {
                link,
                stop,
                call,
                result,
            } => {
                if let Some(gate) = self.links.gate(&link) {
                    gate.on_stop_answered(stop, result.is_ok(), cx, out);
                }
                match call {
                    Some(call) if self.fan_outs.contains_key(&call) => {
                        return self.note_stop_answer(call, link.bench, result, cx);
                    }
                    Some(call) => out.push(Action::Answer(call, result.map(Answer::Stopped))),
                    None => {}
                }
                Affected::Link(link.bench)
            }
            Event::Relayed {
                call,
                bench,
                result,
            } => {
                let result = result.map_err(|_| bench_offline(&bench));
                self.note_stop_answer(call, bench, result, cx)
            }

            Event::KeepStop { call, order } => {
                let stop = HeldStop::bare(order, self.principal.clone(), cx, out);
                self.held.hold_and_answer(call, stop, cx, out);
                Affected::Everything
            }
            Event::Offered { stop, recorded } => {
                if !stop.is_in(&recorded) {
                    self.held.hold(stop);
                }
                Affected::Everything
            }
            Event::OfferAnswered {
                member,
                id,
                is_taken,
            } => {
                self.held.on_offer_answered(&member, id, is_taken, cx, out);
                Affected::HeldStops
            }
            Event::Stored { is_durable } => {
                self.held.on_stored(is_durable, cx, out);
                Affected::HeldStops
            }
            Event::HeldStopFound {
                id,
                caught_up,
                result,
            } => {
                self.held.on_found(id, caught_up, result, cx, out);
                Affected::HeldStops
            }
            Event::Proposed { purpose, result } => self.on_proposed(purpose, result, cx),
        }
    }

    fn on_proposed(
        &mut self,
        purpose: ProposalPurpose,
        result: Result<Outcome, MhsError>,
        cx: Context,
    ) -> Affected {
        let out = &mut self.out;
        match purpose {
            ProposalPurpose::Stop(id) => {
                self.held.on_proposed(id, result.is_ok(), cx, out);
                Affected::HeldStops
            }
            ProposalPurpose::Fork(link) => {
                if let Err(error) = result {
                    tracing::error!(bench = %link.bench, %error, "a clone could not be recorded");
                }
                self.links.accept_suspect(link.clone(), cx, out);
                Affected::Link(link.bench)
            }
            ProposalPurpose::Description(link) => {
                if let Some(registration) = self.links.registration(&link) {
                    registration.on_proposed(result.err(), cx, out);
                }
                Affected::Link(link.bench)
            }
            ProposalPurpose::Tail(bench, chain) => {
                self.tails.on_proposed(&bench, chain, result, cx, out);
                Affected::Tail(bench)
            }
        }
    }

    /// The order goes straight to the benches. The disk and the cluster follow.
    fn stop_facility(
        &mut self,
        call: CallId,
        mut order: StopOrder,
        deadline: Instant,
        cx: Context,
    ) {
        let out = &mut self.out;
        order.ordered_at = order.ordered_at.max(cx.wall);

        // A frozen bench can keep the summary waiting until the deadline. The order is held from
        // now on, so that a bench which links meanwhile gets it in its welcome, and so that the
        // other members have it if this one dies.
        self.held.hold(Arc::new(HeldStop {
            awaits_summary_until: Some(cx.wall.plus(SUMMARY_WITHIN)),
            ..HeldStop::bare(order.clone(), self.principal.clone(), cx, out)
        }));

        let benches = cx.state.benches.keys().chain(self.links.benches());
        let benches: BTreeSet<Name> = benches.cloned().collect();
        let mut fan_out = FanOut::new(order.clone(), cx);
        for bench in benches {
            if self.links.send_stop(call, &bench, &order, deadline, out) {
                fan_out.add_route(&bench);
            } else if self.peers.is_empty() {
                fan_out.on_answer(bench.clone(), Err(bench_offline(&bench)));
            } else {
                for member in &self.peers {
                    fan_out.add_route(&bench);
                    out.push(Action::Relay {
                        call,
                        member: member.clone(),
                        bench: bench.clone(),
                        order: order.clone(),
                        deadline: deadline.min(cx.now + RELAY_WITHIN),
                    });
                }
            }
        }
        self.fan_outs.insert(call, fan_out);
        self.summarise_if_complete(call, cx);
    }

    fn note_stop_answer(
        &mut self,
        call: CallId,
        bench: Name,
        answer: Result<Vec<DeviceStop>, MhsError>,
        cx: Context,
    ) -> Affected {
        if let Some(fan_out) = self.fan_outs.get_mut(&call) {
            fan_out.on_answer(bench.clone(), answer);
        }
        match self.summarise_if_complete(call, cx) {
            true => Affected::Everything,
            false => Affected::Link(bench),
        }
    }

    fn summarise_if_complete(&mut self, call: CallId, cx: Context) -> bool {
        let is_complete = self.fan_outs.get(&call).is_some_and(FanOut::is_complete);
        if is_complete && let Some(fan_out) = self.fan_outs.remove(&call) {
            let summary = fan_out.summarise(cx, &mut self.out);
            self.held.hold_and_answer(call, summary, cx, &mut self.out);
        }
        is_complete
    }

    /// If the member that took a stop died at once, a bench may be the only one that knows of it.
    fn hold_stops_of_bench(
        &mut self,
        bench: &Name,
        orders: Vec<StopOrder>,
        cx: Context,
    ) -> Affected {
        if orders.is_empty() {
            return Affected::Link(bench.clone());
        }
        for order in orders {
            let by = acts::process(Role::Bench, bench);
            self.held.hold(Arc::new(HeldStop {
                confirmed: [bench.clone()].into(),
                ..HeldStop::bare(order, by, cx, &mut self.out)
            }));
        }
        Affected::Everything
    }
}
