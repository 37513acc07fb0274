//! Stops that are not yet committed: those of the facility, and those of one device whose bench
//! could not store them.
//!
//! A stop needs no quorum, so until one has committed it, every member that knows of it *holds*
//! it: it stores the stop on its own disk, offers it to the other members, tells it to every
//! bench that links, and keeps proposing it. Once it is committed, the state says which benches
//! still owe it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_proto::message;
use fabric_proto::pb::cluster;
use fabric_schemas::chain::{Head, Link};
use fabric_schemas::principal::Principal;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, MhsError, Name, ReceiptId, StopId, Timestamp, json};

use super::protocol::{Action, Answer, CallId, HeldStop, Outbox, ProposalPurpose, Recorded, Timer};
use super::request::Request;
use crate::Context;
use crate::acts::{ClusterAct, correct_dates};
use crate::state::{Change, Proposal};

/// Past this, the oldest held stop is dropped, one of a single device first. Its benches' own
/// receipts still record it.
pub(super) const MAX_HELD_STOPS: usize = 256;
/// How long the answer to a stop waits for its receipt to be committed.
const COMMIT_WAIT: Duration = Duration::from_secs(1);
const OFFER_WITHIN: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const STORE_AGAIN_WITHIN: Duration = Duration::from_secs(5);

/// Whichever members record a stop without its summary, they propose the same receipt id, and so
/// the record gets one receipt.
fn bare_id(stop: StopId) -> ReceiptId {
    ReceiptId::from_u128(stop.as_u128())
}

message!(HeldStop => cluster::HeldStop { order, confirmed, receipt, awaits_summary_until });

impl HeldStop {
    /// A time that is too far ahead came from a wrong clock, and must not hold the stop back.
    fn awaits_summary(&self, now: Timestamp) -> bool {
        let latest = now.plus(2 * super::SUMMARY_WITHIN);
        (self.awaits_summary_until).is_some_and(|until| now < until && until <= latest)
    }

    /// A stop without a summary of the benches' answers.
    pub(super) fn bare(order: StopOrder, by: Principal, cx: Context, out: &mut Outbox) -> Self {
        let mut receipt = out.receipt(&ClusterAct::StopRelayed { order: &order }, by, cx);
        receipt.receipt_id = bare_id(order.id);
        receipt.vendor.fabric.stop_id = Some(order.id);
        receipt.vendor.fabric.labels = order.labels.clone();
        Self {
            order,
            confirmed: BTreeSet::new(),
            receipt,
            awaits_summary_until: None,
        }
    }

    pub fn id(&self) -> ReceiptId {
        self.receipt.receipt_id
    }

    fn is_bare(&self) -> bool {
        self.id() == bare_id(self.order.id)
    }

    /// Any receipt of the stop makes its bare order needless. A summary is recorded in any case.
    pub(super) fn is_in(&self, record: &Recorded) -> bool {
        record.has_stop && (self.is_bare() || record.link.is_some())
    }
}

struct Entry {
    stop: Arc<HeldStop>,
    offers: BTreeMap<Name, Request>,
    commit: Request,
}

/// The caller of a stop, whose answer waits a moment for the stop to become durable.
struct Waiter {
    call: CallId,
    stop: Arc<HeldStop>,
    until: Instant,
}

impl Waiter {
    fn answer(self, link: Option<Link>, out: &mut Outbox) {
        let receipt = &self.stop.receipt;
        let body = json::canonical(receipt);
        // If its dates had to be corrected, the record's link is not that of this copy.
        let is_its = |link: &Link| {
            let (seq, digest) = (link.seq.saturating_sub(1), link.prev_digest);
            Head { seq, digest }.append(&body) == *link
        };
        let answer = match link.filter(is_its) {
            _ if self.stop.is_bare() => Ok(Answer::Kept),
            None => Ok(Answer::Summary(json::to_raw(receipt))),
            Some(link) => match link.attach(&body) {
                Ok(linked) => Ok(Answer::Summary(linked)),
                Err(error) => {
                    let message = format!("the stop's receipt is malformed: {error}");
                    Err(MhsError::new(Code::Internal, message))
                }
            },
        };
        out.push(Action::Answer(self.call, answer));
    }
}

#[derive(Default)]
pub(super) struct HeldStops {
    held: BTreeMap<ReceiptId, Entry>,
    on_disk: BTreeSet<ReceiptId>,
    /// What will be on disk once the write in flight has succeeded.
    being_written: BTreeSet<ReceiptId>,
    write: Request,
    waiters: Vec<Waiter>,
}

impl HeldStops {
    pub fn from_disk(stops: Vec<Arc<HeldStop>>) -> Self {
        let mut held = Self {
            on_disk: stops.iter().map(|stop| stop.id()).collect(),
            ..Self::default()
        };
        for stop in stops {
            held.hold(stop);
        }
        held
    }

    pub fn unconfirmed_by(&self, bench: &Name) -> Vec<&StopOrder> {
        let stops = self.held.values().map(|entry| &entry.stop);
        stops
            .filter(|stop| stop.order.concerns(bench) && !stop.confirmed.contains(bench))
            .map(|stop| &stop.order)
            .collect()
    }

    pub fn hold(&mut self, stop: Arc<HeldStop>) {
        let is_same_stop = |entry: &Entry| entry.stop.order.id == stop.order.id;
        if self.held.contains_key(&stop.id())
            || stop.is_bare() && self.held.values().any(is_same_stop)
        {
            return;
        }
        // A summary takes the place of its bare order.
        self.held.remove(&bare_id(stop.order.id));
        if self.held.len() >= MAX_HELD_STOPS {
            self.drop_oldest();
        }
        let entry = Entry {
            stop,
            offers: BTreeMap::new(),
            commit: Request::default(),
        };
        self.held.insert(entry.stop.id(), entry);
        self.write.skip_pause();
    }

    fn drop_oldest(&mut self) {
        let mut entries = self.held.iter();
        let of_device = entries.find(|(_, entry)| entry.stop.order.only.is_some());
        if let Some((&dropped, _)) = of_device.or(self.held.first_key_value()) {
            self.held.remove(&dropped);
            tracing::warn!(%dropped, "too many stops await a quorum; one summary is dropped");
        }
    }

    /// Holds the stop, and answers `call` once it is committed. With no quorum, this member's
    /// disk is enough. If either takes too long, the caller is answered without it.
    pub fn hold_and_answer(&mut self, call: CallId, stop: HeldStop, cx: Context, out: &mut Outbox) {
        let stop = Arc::new(stop);
        self.hold(stop.clone());
        let until = cx.now + COMMIT_WAIT;
        self.waiters.push(Waiter { call, stop, until });
        out.push(Action::SetTimer(until, Timer::HeldStops));
    }

    /// Begins whatever is due.
    pub fn advance(&mut self, peers: &BTreeSet<Name>, cx: Context, out: &mut Outbox) {
        self.store(cx, out);
        for (&id, entry) in &mut self.held {
            // A member that returns may have lost its disk, so it is offered everything again.
            entry.offers.retain(|member, _| peers.contains(member));
            for member in peers {
                let offer = entry.offers.entry(member.clone()).or_default();
                if offer.begin(cx.now) {
                    out.push(Action::Offer {
                        member: member.clone(),
                        stop: entry.stop.clone(),
                        deadline: cx.now + OFFER_WITHIN,
                    });
                }
            }
            // The cluster remembers a request id for minutes only, and a stop may be offered
            // after any time. So the record is asked before each proposal.
            if entry.commit.begin(cx.now) {
                out.push(Action::FindHeldStop {
                    id,
                    stop: entry.stop.order.id,
                    catch_up: !entry.stop.awaits_summary(cx.wall),
                });
            }
        }
        let has_waited_enough = |waiter: &mut Waiter| {
            let id = waiter.stop.id();
            waiter.until <= cx.now
                || !self.held.contains_key(&id)
                || !cx.has_authority && self.on_disk.contains(&id)
        };
        for waiter in self.waiters.extract_if(.., has_waited_enough) {
            waiter.answer(None, out);
        }
    }

    fn store(&mut self, cx: Context, out: &mut Outbox) {
        if self.held.keys().eq(&self.on_disk) || !self.write.begin(cx.now) {
            return;
        }
        self.being_written = self.held.keys().copied().collect();
        let new = self.being_written.difference(&self.on_disk);
        let gone = self.on_disk.difference(&self.being_written);
        out.push(Action::Store {
            put: new.map(|id| self.held[id].stop.clone()).collect(),
            remove: gone.copied().collect(),
        });
    }

    pub fn on_stored(&mut self, is_durable: bool, cx: Context, out: &mut Outbox) {
        if is_durable {
            self.on_disk = std::mem::take(&mut self.being_written);
            self.write.reset();
        } else {
            self.write
                .retry(STORE_AGAIN_WITHIN, Timer::HeldStops, cx, out);
        }
    }

    pub fn on_offer_answered(
        &mut self,
        member: &Name,
        id: ReceiptId,
        is_taken: bool,
        cx: Context,
        out: &mut Outbox,
    ) {
        let entry = self.held.get_mut(&id);
        match entry.and_then(|entry| entry.offers.get_mut(member)) {
            Some(offer) if is_taken => offer.finish(),
            Some(offer) => offer.retry(LONGEST_PAUSE, Timer::HeldStops, cx, out),
            None => {}
        }
    }

    pub fn on_found(
        &mut self,
        id: ReceiptId,
        caught_up: bool,
        result: Result<Recorded, MhsError>,
        cx: Context,
        out: &mut Outbox,
    ) {
        let Some(Entry { stop, commit, .. }) = self.held.get_mut(&id) else {
            return;
        };
        match result {
            Ok(record) if stop.is_in(&record) => {
                self.held.remove(&id);
                for waiter in self.waiters.extract_if(.., |it| it.stop.id() == id) {
                    waiter.answer(record.link, out);
                }
            }
            Ok(record) if caught_up => {
                // If the bare order was committed first, the benches owe the stop already, and
                // some may have served it and been reset. The summary must not make them owe it
                // a second time.
                let confirmed = match record.has_stop {
                    true => cx.state.benches.keys().cloned().collect(),
                    false => stop.confirmed.clone(),
                };
                let (mut order, mut receipt) = (stop.order.clone(), stop.receipt.clone());
                if correct_dates(&mut receipt, cx.wall) {
                    order.ordered_at = order.ordered_at.min(cx.wall);
                }
                let change = Change::Stop { order, confirmed };
                out.push(Action::Propose {
                    purpose: ProposalPurpose::Stop(id),
                    proposal: Box::new(Proposal::recorded(change, &receipt)),
                });
            }
            _ => commit.retry(LONGEST_PAUSE, Timer::HeldStops, cx, out),
        }
    }

    /// A committed stop stays held until this member's own state has it. Otherwise a bench that
    /// linked in between would hear of it from neither.
    pub fn on_proposed(
        &mut self,
        id: ReceiptId,
        is_committed: bool,
        cx: Context,
        out: &mut Outbox,
    ) {
        match self.held.get_mut(&id) {
            Some(entry) if is_committed => out.push(Action::FindHeldStop {
                id,
                stop: entry.stop.order.id,
                catch_up: false,
            }),
            Some(Entry { commit, .. }) => {
                commit.retry(LONGEST_PAUSE, Timer::HeldStops, cx, out);
            }
            None => {}
        }
    }
}
