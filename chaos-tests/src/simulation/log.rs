//! A model of raft: one log that every member agrees on, and the real state machine over it.
//!
//! An entry is committed at the moment that a leader with a majority appends it. What is left to
//! go wrong is what raft's users must cope with: lost answers, entries that are in the log twice,
//! members that lag, and leaders that do not know that they have been deposed. A change of
//! the voters takes one step.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use fabric_control_core::clocks::{Carried, Clocks};
use fabric_control_core::state::{Change, NodeId, Outcome, Proposal};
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
    voters: RefCell<BTreeSet<NodeId>>,
    /// With its term.
    leader: Cell<(Host, u64)>,
    /// How far the clocks have moved the facility's time, which never falls.
    ahead: Cell<Duration>,
    clocks: RefCell<Clocks>,
}

impl Log {
    pub fn new(world: &Rc<World>) -> Rc<Self> {
        let members = world.size.members().into_iter();
        Rc::new(Self {
            world: world.clone(),
            entries: RefCell::default(),
            stores: members.clone().map(|it| (it, Store::default())).collect(),
            voters: RefCell::new(
                members
                    .map(|it| world.machine(it).public_key().node_id())
                    .collect(),
            ),
            leader: Cell::new((Host::Member(1), 1)),
            ahead: Cell::default(),
            clocks: RefCell::new(Clocks::new(world.now())),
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

    /// Raft ends in a process whose disk has failed, or whose copy is damaged.
    pub fn takes_part(&self, member: Host) -> bool {
        let machine = self.world.machine(member);
        machine.process().is_running()
            && !machine.has_had_bad_disk.get()
            && !machine.is_damaged.get()
    }

    pub fn votes(&self, member: Host) -> bool {
        let id = self.world.machine(member).public_key().node_id();
        self.voters.borrow().contains(&id)
    }

    fn follows(&self, member: Host, leader: Host) -> bool {
        self.takes_part(member) && self.world.network.carries_both_ways(leader, member)
    }

    fn has_majority(&self, candidate: Host) -> bool {
        let backs = |member: Host| self.votes(member) && self.follows(member, candidate);
        let backers = self.stores.keys().filter(|it| backs(**it)).count();
        backs(candidate) && 2 * backers > self.voters.borrow().len()
    }

    /// Drops the voters that have left the roster, and adds its members once they have caught up.
    fn reconcile_voters(&self, leader: Host) {
        self.apply(leader, self.len());
        let roster = self.store(leader).state().roster;
        let voters = self.stores.iter().filter_map(|(&member, store)| {
            let id = roster.members.get(&member.name())?.node_id();
            let is_close_behind = self.follows(member, leader) && store.applied() > 0;
            (self.voters.borrow().contains(&id) || is_close_behind).then_some(id)
        });
        let voters: BTreeSet<_> = voters.collect();
        if voters != roster.noted_voters {
            self.voters.replace(voters.clone());
            self.append(
                leader,
                Proposal::new(self.world.new_id(), Change::NoteVoters(voters)),
            );
        }
    }

    /// How far the facility's time is ahead of the true time, if `member` leads a majority.
    pub fn confirm(&self, member: Host) -> Option<Duration> {
        (self.leader().0 == member && self.has_majority(member)).then(|| self.ahead.get())
    }

    /// The leader reads the clocks that it can reach, and takes the time that they agree on.
    fn judge_time(&self, leader: Host) {
        let (world, mut clocks) = (&self.world, self.clocks.borrow_mut());
        for host in world.size.hosts() {
            if world.machine(host).process().is_running()
                && world.network.carries_both_ways(leader, host)
            {
                clocks.note(host.name(), world.time_at(host), world.now(), world.now());
            }
        }
        let carried = Carried::Agreed(world.true_time().plus(self.ahead.get()));
        if let Some(agreed) = clocks.judge(&self.store(leader).state(), carried, world.now()) {
            self.ahead
                .update(|ahead| ahead.max(agreed.since(world.true_time())));
        }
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
                self.reconcile_voters(leader);
                self.judge_time(leader);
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
