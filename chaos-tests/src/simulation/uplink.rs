//! A bench's side of its links: it dials every member, ships evidence, and asks about sessions.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fabric_control_core::state::{Change, Outcome, Proposal};
use fabric_node_core::Event;
use fabric_schemas::MhsError;
use tokio_util::sync::CancellationToken;

use super::bench::Bench;

use super::member::{Member, Members};
use super::network::{Connection, Lane};
use crate::facility::Host;

const LONGEST_REDIAL: Duration = Duration::from_millis(600);
const SHIP_EVERY: Duration = Duration::from_millis(100);
const CHECK_SESSIONS_EVERY: Duration = Duration::from_secs(1);
const ASK_WITHIN: Duration = Duration::from_secs(3);

pub struct Uplink {
    pub bench: Rc<Bench>,
    members: Members,
    links: RefCell<BTreeMap<Host, (Connection, Rc<Member>)>>,
}

impl Uplink {
    pub fn start(bench: &Rc<Bench>, members: &Members) -> Rc<Self> {
        let uplink = Rc::new(Self {
            bench: bench.clone(),
            members: members.clone(),
            links: RefCell::default(),
        });
        for member in members.keys() {
            bench.process.spawn(uplink.clone().keep_linked(*member));
        }
        bench.process.spawn(uplink.clone().ship_evidence());

        bench.process.spawn(uplink.clone().follow_sessions());
        uplink
    }

    async fn keep_linked(self: Rc<Self>, host: Host) {
        let (bench, world) = (&self.bench, &self.bench.world);
        bench.started.cancelled().await;
        loop {
            let pause = LONGEST_REDIAL.mul_f64(world.rng().f64());
            world.sleep(pause).await;
            let connection = world.connect(bench.hardware.host, host);
            let Some((connection, member)) = connection.zip(self.members[&host].member()) else {
                continue;
            };

            let welcomed = CancellationToken::new();
            member.cluster.process.spawn(member.clone().serve(
                bench.clone(),
                connection.clone(),
                welcomed.clone(),
            ));
            if welcomed
                .run_until_cancelled(connection.closed())
                .await
                .is_some()
            {
                continue;
            }
            self.links
                .borrow_mut()
                .insert(host, (connection.clone(), member));
            bench.handle(Event::Linked(true));
            connection.closed().await;
            self.links.borrow_mut().remove(&host);
            let is_linked = !self.links.borrow().is_empty();
            bench.handle(Event::Linked(is_linked));
        }
    }

    /// Has any linked member do `work`.
    pub async fn ask<T: 'static>(
        &self,
        work: impl AsyncFnOnce(Rc<Member>) -> Result<T, MhsError> + 'static,
    ) -> Option<T> {
        let world = &self.bench.world;
        let (connection, member) = world.rng().choice(self.links.borrow().values())?.clone();
        let (host, deadline) = (self.bench.hardware.host, world.now() + ASK_WITHIN);
        let work = async move { work(member).await };
        connection
            .call(host, Lane::Calls, deadline, work)
            .await
            .ok()?
            .ok()
    }

    /// It starts from the beginning of its chain, so the cluster must pass over what it has.
    async fn ship_evidence(self: Rc<Self>) {
        let (world, hardware) = (&self.bench.world, &self.bench.hardware);
        let mut recorded = hardware.genesis().head();
        loop {
            world.sleep(SHIP_EVERY).await;
            let Some(batch) = self.bench.seal_after(recorded.seq) else {
                continue;
            };
            let append = Change::append(hardware.host.name(), batch);
            let proposal = Proposal::new(world.new_id(), append.expect("its receipts are sound"));
            match self
                .ask(async move |member| member.cluster.write(&proposal).await)
                .await
            {
                Some(
                    Outcome::Recorded(head) | Outcome::Gap(head) | Outcome::Earlier { head, .. },
                ) => {
                    recorded = head;
                    self.bench.recorded.set(head);
                }
                Some(other) => panic!("a batch of {} got {other:?}", hardware.host),
                None => {}
            }
        }
    }

    async fn follow_sessions(self: Rc<Self>) {
        let (bench, world) = (&self.bench, &self.bench.world);
        loop {
            world.sleep(CHECK_SESSIONS_EVERY).await;
            let asked = world.now();
            let ids = bench.core.borrow().followed_sessions(asked);
            let states = self.ask(async move |member| {
                let cluster = &member.cluster;
                cluster.catch_up().await?;
                Ok(cluster.state().session_states(ids, cluster.time()))
            });
            if let Some(states) = states.await {
                let states = states.into_iter().collect();
                bench.handle(Event::SessionStates { asked, states });
            }
        }
    }
}
