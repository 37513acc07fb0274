//! The benches that are linked to this member, and what each link must hear before a command.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use fabric_control_core::state::{
    Bench, BenchDescription, Chain, Change, Proposal, PublicKey, RequestId, State,
};
use fabric_evidence::key_id;
use fabric_link::BenchLink;
use fabric_proto::bench::{BenchCall, Origin};
use fabric_proto::{Hello, Welcome};
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, Digest, MhsError, Name, RawJson, StopId};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Member;
use super::service::registered;

/// How long a new link waits for this member to catch up. Stops pass meanwhile.
const WELCOME_WITHIN: Duration = Duration::from_secs(2);
const STOP_WITHIN: Duration = Duration::from_secs(10);
pub(super) const RETRY_AFTER: Duration = Duration::from_millis(500);

pub struct Linked {
    pub link: BenchLink,
    /// The genesis digest of the chain that the bench keeps.
    pub chain: Digest,
    /// The stops, of those still due, that this link has carried.
    told: Mutex<BTreeSet<StopId>>,
    /// The newest version of the bench's standing orders that this link has carried.
    pub(super) orders_version: AtomicU64,
    /// Whether the bench continues its chain in the record, once that is certain.
    pub(super) continues: Mutex<Option<bool>>,
}

impl Linked {
    /// The record's side of the chain that this bench keeps.
    pub fn recorded<'a>(&self, state: &'a State) -> Option<&'a Chain> {
        let chain = state.benches.get(self.link.name())?.chain.as_ref();
        chain.filter(|chain| chain.id == self.chain)
    }
}

pub(super) fn offline(bench: &Name) -> MhsError {
    let message = format!("the bench {bench} is not linked to this member");
    MhsError::new(Code::DeviceOffline, message).reason("bench_unreachable")
}

fn described(bench: &Name, hello: Hello) -> BenchDescription {
    let manifests = hello.manifests.into_iter().map(Arc::new).collect();
    BenchDescription {
        custody: hello.custody,
        ..BenchDescription::new(bench.clone(), hello.genesis, manifests)
    }
}

impl Linked {
    /// A call of this member's own, which waits for nothing that the link has yet to carry.
    pub(super) async fn tell(
        &self,
        call: &BenchCall,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        let origin = Origin::unasked(Instant::now());
        self.link.call(call, origin, deadline).await
    }

    /// A stop that was answered is not told again on this link.
    pub(super) async fn stop(
        &self,
        order: &StopOrder,
        deadline: Instant,
    ) -> Result<Vec<DeviceStop>, MhsError> {
        let stopped = self.link.stop(order, deadline).await?;
        self.told.lock().insert(order.id);
        Ok(stopped)
    }

    async fn hello(&self) -> Result<Hello, MhsError> {
        self.link.hello(Instant::now() + WELCOME_WITHIN).await
    }
}

impl Member {
    pub(super) fn link_to(&self, bench: &Name) -> Option<Arc<Linked>> {
        self.links.read().get(bench).cloned()
    }

    /// The benches that this member can pass commands to.
    pub(super) fn linked_benches(&self) -> BTreeSet<Name> {
        let (state, links) = (self.cluster.state(), self.links.read());
        let links = links.iter();
        let ready =
            links.filter(|(_, linked)| linked.link.is_ready() && linked.recorded(&state).is_some());
        ready.map(|(name, _)| name.clone()).collect()
    }

    /// A call of this member's own.
    pub(super) async fn call_bench(
        &self,
        bench: &Name,
        call: &BenchCall,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        let origin = Origin::unasked(Instant::now());
        self.call_bench_for(origin, bench, call, deadline).await
    }

    pub(super) async fn call_bench_for(
        &self,
        origin: Origin,
        bench: &Name,
        call: &BenchCall,
        deadline: Instant,
    ) -> Result<RawJson, MhsError> {
        let linked = self.link_to(bench).ok_or_else(|| offline(bench))?;
        if call.may_actuate() && !call.is_urgent() {
            let told = self.tell_all(&linked, deadline).await;
            told.map_err(|error| {
                if error.has_reason("fork") {
                    error
                } else {
                    offline(bench)
                }
            })?;
        }
        linked.link.call(call, origin, deadline).await
    }

    pub(super) async fn welcome(&self, link: BenchLink, hello: Hello) -> Result<Welcome, MhsError> {
        let (name, state) = (link.name().clone(), self.cluster.state());
        if state.is_revoked(&name, PublicKey::from(&link.peer().key)) {
            // It may share its instruments with its successor, so it is told, and not just refused.
            self.detach(|_| async move {
                link.ready().await;
                link.close(&format!(
                    "{name} was retired, which revoked its certificate"
                ));
            });
            return Ok(Welcome {
                is_retired: true,
                ..Welcome::default()
            });
        }
        // A member that is behind may not know the bench yet. Its stops must reach it all the same.
        if state.benches.contains_key(&name) {
            registered(&state, &name, &link.peer().key)?;
        }
        if hello.genesis.key_id != Some(key_id(&link.peer().key)) {
            let message = format!("the chain of {name} was begun with another key");
            return Err(MhsError::new(Code::ChainBroken, message));
        }
        let linked = Arc::new(Linked {
            link,
            chain: hello.genesis.digest(),
            told: Mutex::default(),
            orders_version: AtomicU64::default(),
            continues: Mutex::default(),
        });
        if self.runs.returns(&name, hello.run) {
            self.expose_clone(&linked).await;
        }
        if let Some(former) = self.links.write().insert(name.clone(), linked.clone()) {
            former.link.close("the bench has linked again");
        }
        let (offered, description) = (hello.stops.clone(), described(&name, hello));
        let tended = linked.clone();
        self.detach(|member| async move { member.tend(&tended, description).await });

        if self.cluster.leader().is_some() {
            // If it fails, the stops that this member learns of later still precede any command.
            let _ = self.cluster.catch_up(WELCOME_WITHIN).await;
        }
        let committed = self.take_stops_of_bench(&name, offered).await;
        let stops = self.untold_stops(&linked);
        linked.told.lock().extend(stops.iter().map(|stop| stop.id));
        Ok(Welcome {
            stops,
            committed,
            is_retired: false,
        })
    }

    async fn tend(&self, linked: &Arc<Linked>, description: BenchDescription) {
        let bench = linked.link.name();
        let upkeep = async {
            tokio::join!(
                self.register(linked, description),
                self.keep_told(linked),
                self.keep_revocations_told(linked),
                self.withdraw_when_linked(linked)
            )
        };
        let (key, mut views) = (
            PublicKey::from(&linked.link.peer().key),
            self.cluster.settled_views(),
        );
        let revoked = async {
            views
                .wait_for(|view| view.state.is_revoked(bench, key))
                .await
                .is_ok()
        };
        tokio::select! {
            () = linked.link.closed() => {}
            true = revoked => linked.link.close("the bench has been retired"),
            _ = upkeep => {}
        }
        let mut links = self.links.write();
        if links
            .get(bench)
            .is_some_and(|held| Arc::ptr_eq(held, linked))
        {
            links.remove(bench);
            tracing::info!(%bench, "a bench is no longer linked");
        }
    }

    /// Keeps the cluster's device list equal to this link's. It writes only when they differ.
    async fn register(&self, linked: &Linked, mut description: BenchDescription) {
        let (name, mut views, mut is_fresh) =
            (linked.link.name(), self.cluster.settled_views(), true);
        loop {
            let state = views.borrow_and_update().state.clone();
            let bench = state.benches.get(&description.bench);
            let is_current = |held: &Arc<Bench>| {
                let genesis = held.chain.as_ref().map(|chain| &chain.genesis);
                held.described == Some(description.digest) && genesis == Some(&description.genesis)
            };
            if bench.is_none_or(is_current) {
                if views.changed().await.is_err() {
                    return;
                }
                is_fresh = false;
                continue;
            }
            // The bench may have been reloaded since. It tells of that itself, through one member,
            // and a write from here could then bring an older list back.
            if !std::mem::take(&mut is_fresh) {
                let held = |state: &State| state.benches.get(name).map(|it| it.described);
                match linked.hello().await {
                    Ok(hello) if !hello.is_untold => {
                        description = described(name, hello);
                        is_fresh = held(&state) == held(&self.cluster.state());
                    }
                    _ => sleep(RETRY_AFTER).await,
                }
                continue;
            }
            let written = self.describe(&description).await;
            if let Err(refusal) = written
                && !refusal.retryable
            {
                let bench = &description.bench;
                return tracing::error!(%bench, %refusal, "the bench's devices were not registered");
            }
            sleep(RETRY_AFTER).await;
        }
    }

    async fn describe(&self, description: &BenchDescription) -> Result<(), MhsError> {
        self.cluster.state().check_description(description)?;
        let command = Change::Describe(Box::new(description.clone()));
        let proposal = Proposal::new(RequestId::generate(), command);
        self.cluster.write_everywhere(&proposal).await.map(drop)
    }

    pub(super) async fn redescribe(&self, bench: &Name) -> Result<(), MhsError> {
        let linked = self.link_to(bench).ok_or_else(|| offline(bench))?;
        self.describe(&described(bench, linked.hello().await?))
            .await
    }

    async fn keep_told(&self, linked: &Linked) {
        let (mut views, mut held) = (self.cluster.settled_views(), self.stops.watch());
        while linked.link.ready().await {
            let deadline = Instant::now() + STOP_WITHIN;
            if self.tell_all(linked, deadline).await.is_err() {
                sleep(RETRY_AFTER).await;
                continue;
            }
            tokio::select! {
                Ok(()) = views.changed() => {}
                Ok(()) = held.changed() => {}
                else => return,
            }
        }
    }

    /// The stops, the comparison of chains and the standing orders that this link has yet to carry.
    async fn tell_all(&self, linked: &Linked, deadline: Instant) -> Result<(), MhsError> {
        for order in self.untold_stops(linked) {
            linked.stop(&order, deadline).await?;
        }
        self.compare(linked, deadline).await?;
        self.tell_orders(linked, false, deadline).await
    }

    /// The stops, committed or not, that the bench may have missed and this link has not carried.
    fn untold_stops(&self, linked: &Linked) -> Vec<StopOrder> {
        let name = linked.link.name();
        // In this order: a stop is held until the state has it, so it cannot fall between the two.
        let mut due = self.stops.unconfirmed_by(name);
        if let Some(bench) = self.cluster.state().benches.get(name) {
            due.extend(bench.owed.iter().cloned());
        }
        due.sort_by_key(|order| (order.ordered_at, order.id));
        due.dedup_by_key(|order| order.id);
        let mut told = linked.told.lock();
        told.retain(|id| due.iter().any(|order| order.id == *id));
        due.retain(|order| !told.contains(&order.id));
        due
    }
}
