//! Stops that the cluster keeps, and that are not yet committed: those of the facility, and those
//! of one device whose bench could not store them.
//!
//! Such a stop is *held*: stored here, offered to the other members, and told to every bench
//! that links. Once it is committed, the state says which benches still owe it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::acts::{self, ClusterAct};
use fabric_control_core::state::{Change, Proposal};
use fabric_proto::Role;
use fabric_schemas::chain::Link;
use fabric_schemas::principal::Principal;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{MhsError, Name, ReceiptId, StopId, Timestamp};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{CATCH_UP_WITHIN, Member};
use crate::peer::{self, Request};
use crate::store::{LogStore, StoreError, blocking};

/// Past this, the oldest held stop makes way, one of a single device first. Its benches' own
/// receipts still record it.
const MAX_HELD_STOPS: usize = 256;
const OFFER_WITHIN: Duration = Duration::from_secs(2);
const SUMMARY_WITHIN: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
pub struct HeldStop {
    pub order: StopOrder,
    /// The benches that answered with a receipt for every device.
    pub confirmed: BTreeSet<Name>,
    pub receipt: Receipt,
    /// Its own member is still at work on it, and gets until then to commit the real summary.
    #[serde(default)]
    pub awaits_summary_until: Option<Timestamp>,
}

type Held = BTreeMap<ReceiptId, Arc<HeldStop>>;

pub(super) struct HeldStops {
    held: watch::Sender<Held>,
    /// Those that are on disk.
    stored: watch::Sender<BTreeSet<ReceiptId>>,
    log: LogStore,
}

impl HeldStops {
    pub fn load(log: LogStore) -> Result<Self, StoreError> {
        let stops = log.stops::<Arc<HeldStop>>()?.into_iter();
        let held: Held = stops.map(|stop| (stop.receipt.receipt_id, stop)).collect();
        Ok(Self {
            stored: watch::Sender::new(held.keys().copied().collect()),
            held: watch::Sender::new(held),
            log,
        })
    }

    pub fn watch(&self) -> watch::Receiver<Held> {
        self.held.subscribe()
    }

    pub fn unconfirmed_by(&self, bench: &Name) -> Vec<StopOrder> {
        let held = self.held.borrow();
        let unconfirmed = held
            .values()
            .filter(|it| it.order.concerns(bench) && !it.confirmed.contains(bench));
        unconfirmed.map(|stop| stop.order.clone()).collect()
    }

    pub fn hold(&self, stop: HeldStop) {
        self.held.send_if_modified(|held| {
            let id = stop.receipt.receipt_id;
            let is_relay = id == relay_id(stop.order.id);
            if held.contains_key(&id)
                || is_relay && held.values().any(|it| it.order.id == stop.order.id)
            {
                return false;
            }
            // A summary takes the place of its bare order.
            held.remove(&relay_id(stop.order.id));
            let of_device = held.iter().find(|(_, it)| it.order.only.is_some());
            let oldest = of_device.or(held.first_key_value()).map(|(id, _)| *id);
            if let Some(dropped) = oldest.filter(|_| held.len() >= MAX_HELD_STOPS) {
                held.remove(&dropped);
                tracing::warn!(%dropped, "too many stops await a quorum; one summary is dropped");
            }
            held.insert(id, Arc::new(stop));
            true
        });
    }

    /// Makes the disk follow what is held.
    pub async fn keep_stored(&self) {
        let mut changes = self.watch();
        while changes.changed().await.is_ok() {
            let held = changes.borrow_and_update().clone();
            let ids: BTreeSet<_> = held.keys().copied().collect();
            let stale: Vec<_> = ids
                .symmetric_difference(&self.stored.borrow())
                .copied()
                .collect();
            let log = self.log.clone();
            let written = blocking(move || {
                let mut stale = stale.into_iter();
                stale.try_for_each(|id| log.set_stop(id, held.get(&id)))
            });
            match written.await {
                Ok(()) => drop(self.stored.send_replace(ids)),
                Err(error) => tracing::error!(%error, "a facility stop could not be stored"),
            }
        }
    }
}

impl Member {
    /// The receipt's link once it is committed. With no quorum, None as soon as it is stored.
    pub(super) async fn settled(&self, id: ReceiptId) -> Option<Link> {
        if self.cluster.authority().is_err() {
            let mut stored = self.stops.stored.subscribe();
            drop(stored.wait_for(|stored| stored.contains(&id)).await);
            return None;
        }
        let mut held = self.stops.watch();
        drop(held.wait_for(|held| !held.contains_key(&id)).await);
        self.link_of(id).await
    }

    /// The link of one of the cluster's own receipts, if this member has applied it.
    pub(super) async fn link_of(&self, id: ReceiptId) -> Option<Link> {
        let applied = self.cluster.state().facility?.head.seq;
        let found = self
            .cluster
            .with_record(move |record| record.find(id))
            .await;
        let (run, _) = found.ok()??;
        (run.bench.is_none() && run.end.seq <= applied).then_some(Link {
            seq: run.end.seq,
            prev_digest: run.after.digest,
            digest: run.end.digest,
        })
    }

    async fn is_committed(&self, stop: StopId) -> bool {
        let found = self
            .cluster
            .with_record(move |record| record.has_stop(stop));
        found.await.unwrap_or(false)
    }

    /// Holds a stop that another member offers, unless it is in the record.
    pub(super) async fn take_offer(&self, stop: HeldStop) {
        if self.link_of(stop.receipt.receipt_id).await.is_none() {
            self.stops.hold(stop);
        }
    }

    /// Holds those of a bench's stops that no member is known to have. Returns the committed ones.
    pub(super) async fn take_stops_of_bench(
        &self,
        bench: &Name,
        orders: Vec<StopOrder>,
    ) -> Vec<StopId> {
        let mut committed = Vec::new();
        for order in orders.into_iter().rev().take(MAX_HELD_STOPS) {
            if self.is_committed(order.id).await {
                committed.push(order.id);
            } else {
                self.stops.hold(HeldStop {
                    confirmed: [bench.clone()].into(),
                    ..self.relayed(order, acts::process(Role::Bench, bench))
                });
            }
        }
        committed
    }

    /// Holds a stop and offers it to the other members before any bench has answered it. So a bench
    /// that links meanwhile gets it, and it is not lost if this member dies while it waits.
    pub(super) fn forewarn(&self, order: &StopOrder) {
        let stop = HeldStop {
            awaits_summary_until: Some(self.cluster.clock.now().plus(SUMMARY_WITHIN)),
            ..self.relayed(order.clone(), acts::process(Role::Control, self.name()))
        };
        self.stops.hold(stop.clone());
        // `offer_stops` may be waiting for a silent member.
        self.detach(|member| async move {
            let (peers, request) = (&member.cluster.peers, Request::Offer(Box::new(stop)));
            let others = peers.linked().borrow().clone();
            let offer = |other| peer::ask::<()>(peers, other, &request, OFFER_WITHIN);
            join_all(others.iter().map(offer)).await;
        });
    }

    /// Holds the stop of one device. The result is the id of the receipt that will record that.
    pub(super) fn hold_for_bench(&self, order: StopOrder) -> ReceiptId {
        let id = relay_id(order.id);
        (self.stops).hold(self.relayed(order, acts::process(Role::Control, self.name())));
        id
    }

    /// A stop without its summary.
    fn relayed(&self, order: StopOrder, by: Principal) -> HeldStop {
        let mut receipt = self.receipt(ClusterAct::StopRelayed { order: &order }, by);
        // Whichever members relay the stop, they propose one receipt.
        receipt.receipt_id = relay_id(order.id);
        receipt.vendor.fabric.stop_id = Some(order.id);
        receipt.vendor.fabric.labels = order.labels.clone();
        HeldStop {
            order,
            confirmed: BTreeSet::new(),
            receipt,
            awaits_summary_until: None,
        }
    }

    /// Offers each held stop to each member, until that member has taken it.
    pub(super) async fn offer_stops(&self) {
        let peers = &self.cluster.peers;
        let (mut held, mut linked) = (self.stops.watch(), peers.linked());
        let mut taken = BTreeSet::<(Name, ReceiptId)>::new();
        loop {
            let stops = held.borrow_and_update().clone();
            let members = linked.borrow_and_update().clone();
            taken.retain(|(member, id)| members.contains(member) && stops.contains_key(id));
            let mut offers = Vec::new();
            for (id, stop) in &stops {
                for member in &members {
                    let offer = (member.clone(), *id);
                    if !taken.contains(&offer) {
                        let request = Request::Offer(Box::new(HeldStop::clone(stop)));
                        offers.push(async move {
                            let answer = peer::ask(peers, member, &request, OFFER_WITHIN).await;
                            answer.ok().map(|()| offer)
                        });
                    }
                }
            }
            let answers = join_all(offers).await;
            let any_failed = answers.contains(&None);
            taken.extend(answers.into_iter().flatten());
            tokio::select! {
                Ok(()) = held.changed() => {}
                Ok(()) = linked.changed() => {}
                () = sleep(RETRY_AFTER), if any_failed => {}
                else => return,
            }
        }
    }

    pub(super) async fn commit_stops(&self) {
        let mut held = self.stops.watch();
        while let Ok(stops) = held
            .wait_for(|held| !held.is_empty())
            .await
            .map(|held| held.clone())
        {
            for (id, stop) in stops {
                if self.commit_stop(&stop).await == Ok(true) {
                    self.stops.held.send_modify(|held| drop(held.remove(&id)));
                }
            }
            let _changed_or_due = timeout(RETRY_AFTER, held.changed()).await;
        }
    }

    /// Whether this member's copy now has the stop. The record, unlike the memory of request ids,
    /// knows a stop that is offered again after any time.
    async fn commit_stop(&self, stop: &HeldStop) -> Result<bool, MhsError> {
        let (id, order) = (stop.receipt.receipt_id, stop.order.clone());
        let awaits_summary = stop.awaits_summary_until > Some(self.cluster.clock.now());
        if awaits_summary && !self.is_committed(order.id).await {
            return Ok(false);
        }
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let is_known = self.is_committed(order.id).await;
        if is_known && (id == relay_id(order.id) || self.link_of(id).await.is_some()) {
            return Ok(true);
        }
        // A summary that follows its relay adds a receipt, but no debt.
        let confirmed = match is_known {
            true => self.cluster.state().benches.keys().cloned().collect(),
            false => stop.confirmed.clone(),
        };
        let proposal = Proposal::recorded(Change::Stop { order, confirmed }, &stop.receipt);
        self.cluster.write(&proposal).await?;
        Ok(self.link_of(id).await.is_some())
    }
}

fn relay_id(stop: StopId) -> ReceiptId {
    ReceiptId::from_u128(stop.as_u128())
}
