//! A model of raft: one log that every member agrees on, and the real state machine over it.
//!
//! An entry is committed at the moment that a leader with a majority appends it. What is left to
//! go wrong is what raft's users must cope with: lost answers, entries that are in the log twice,
//! members that lag, and leaders that do not know that they have been deposed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fabric_control_core::state::{Outcome, Proposal};
use fabric_schemas::Timestamp;

use super::store::Store;
use super::world::World;
use crate::facility::Host;
use crate::schedule::pick;

const CHECK_EVERY: Duration = Duration::from_millis(100);
const ELECTION_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Log {
    world: Rc<World>,
    entries: RefCell<Vec<(Proposal, Timestamp)>>,
    stores: BTreeMap<Host, Store>,
    /// With its term.
    leader: Cell<(Host, u64)>,
    /// How far some leader's clock has moved the facility's time, which never falls.
    ahead: Cell<Duration>,
}

impl Log {
    pub fn new(world: &Rc<World>) -> Rc<Self> {
        let members = world.size.members().into_iter();
        Rc::new(Self {
            world: world.clone(),
            entries: RefCell::default(),
            stores: members.map(|it| (it, Store::default())).collect(),
            leader: Cell::new((Host::Member(1), 1)),
            ahead: Cell::default(),
        })
    }

    pub fn store(&self, member: Host) -> &Store {
        &self.stores[&member]
    }

    pub fn leader(&self) -> (Host, u64) {
        self.leader.get()
    }

    pub fn len(&self) -> usize {
        self.entries.borrow().len()
    }

    /// Raft ends in a process whose disk has failed.
    pub fn takes_part(&self, member: Host) -> bool {
        let machine = self.world.machine(member);
        machine.process().is_running() && !machine.has_had_bad_disk.get()
    }

    fn has_majority(&self, candidate: Host) -> bool {
        let follows = |member: &&Host| {
            self.takes_part(**member) && self.world.network.carries_both_ways(candidate, **member)
        };
        let followers = self.stores.keys().filter(follows).count();
        self.takes_part(candidate) && 2 * followers > self.stores.len()
    }

    /// How far the facility's time is ahead of the true time, if `member` leads a majority.
    pub fn confirm(&self, member: Host) -> Option<Duration> {
        (self.leader().0 == member && self.has_majority(member)).then(|| {
            let own = self.world.time_at(member).since(self.world.true_time());
            self.ahead.update(|ahead| ahead.max(own));
            self.ahead.get()
        })
    }

    /// Commits the proposal, and applies it at `leader`.
    pub fn append(&self, leader: Host, proposal: Proposal) -> Outcome {
        let time = self.world.true_time().plus(self.ahead.get());
        self.entries.borrow_mut().push((proposal, time));
        let outcome = self.apply(leader, self.len());
        outcome.expect("the new entry had not been applied")
    }

    /// Has `member` apply the first `count` entries. The result is that of the last new one.
    pub fn apply(&self, member: Host, count: usize) -> Option<Outcome> {
        let (store, entries) = (self.store(member), self.entries.borrow());
        let mut outcome = None;
        for (proposal, time) in entries.iter().take(count).skip(store.applied()) {
            outcome = Some(store.apply(proposal, *time));
        }
        outcome
    }

    pub async fn hold_elections(self: Rc<Self>) {
        let mut last_followed = self.world.now();
        loop {
            self.world.sleep(CHECK_EVERY).await;
            let (leader, term) = self.leader();
            if self.has_majority(leader) {
                last_followed = self.world.now();
            } else if self.world.now() - last_followed > ELECTION_TIMEOUT {
                let mut candidates = self.world.size.members();
                candidates.retain(|member| self.has_majority(*member));
                if !candidates.is_empty() {
                    let winner = pick(&mut self.world.rng(), &candidates);
                    self.leader.set((winner, term + 1));
                }
            }
        }
    }
}
