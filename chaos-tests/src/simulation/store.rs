//! What one member has applied: the real state machine, the record, and the part of them that is
//! on its disk.
//!
//! As in a real member, evidence is applied without a sync. A start reads the state back from its
//! rows, so a change that the state machine fails to report as a row is lost here too.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use fabric_control_core::state::{Outcome, Proposal, Row, RowKey, Run, State, StateMachine};
use fabric_schemas::{Digest, RawJson, Timestamp};
use tokio::sync::Notify;

use super::disk::read_back;

#[derive(Default)]
pub struct Store {
    machine: RefCell<StateMachine>,
    applied: Cell<usize>,
    record: RefCell<Vec<Run>>,
    unsynced: RefCell<BTreeSet<RowKey>>,
    synced: RefCell<Synced>,
    /// After each entry that is not evidence.
    pub changed: Notify,
}

#[derive(Default)]
struct Synced {
    rows: BTreeMap<RowKey, Row>,
    applied: usize,
    runs: usize,
}

impl Store {
    pub fn state(&self) -> State {
        self.machine.borrow().state.clone()
    }

    pub fn record(&self) -> Ref<'_, Vec<Run>> {
        self.record.borrow()
    }

    /// Those of a bench's chain, each with its link in that chain.
    pub fn receipts_of(&self, chain: Digest) -> Vec<RawJson> {
        let mut receipts = Vec::new();
        for run in self.record().iter() {
            if run.bench.as_ref().is_some_and(|span| span.chain == chain) {
                let mut head = run.start(Some(chain));
                let linked = run
                    .receipts
                    .iter()
                    .map(|(_, body)| head.append(body).attach(body));
                receipts.extend(linked.map(|it| it.expect("a canonical body is JSON")));
            }
        }
        receipts
    }

    /// That of the facility chain.
    pub fn digest_at(&self, seq: u64) -> Option<Digest> {
        let record = self.record();
        let run = record.get(record.partition_point(|run| run.end.seq < seq))?;
        let mut head = run.after;
        for (_, body) in run.receipts.iter().take((seq - head.seq) as usize) {
            head.append(body);
        }
        Some(head.digest)
    }

    /// How many of the log's entries it has.
    pub fn applied(&self) -> usize {
        self.applied.get()
    }

    pub fn apply(&self, proposal: &Proposal, time: Timestamp) -> Outcome {
        let applied = self.machine.borrow_mut().apply(proposal.clone(), time);
        self.record.borrow_mut().extend(applied.effects.runs);
        self.unsynced.borrow_mut().extend(applied.effects.changed);
        self.applied.update(|applied| applied + 1);
        if !proposal.change.is_evidence() {
            self.sync();
            self.changed.notify_one();
        }
        applied.outcome
    }

    fn sync(&self) {
        let (machine, mut synced) = (self.machine.borrow(), self.synced.borrow_mut());
        for key in self.unsynced.take() {
            match machine.row(&key) {
                Some(row) => synced.rows.insert(key, row),
                None => synced.rows.remove(&key),
            };
        }
        (synced.applied, synced.runs) = (self.applied(), self.record().len());
    }

    pub fn wipe(&self) {
        self.synced.take();
        self.reopen();
    }

    /// Goes back to what was synced.
    pub fn reopen(&self) {
        let synced = self.synced.borrow();
        self.machine
            .replace(synced.rows.values().map(read_back).collect());
        self.record.borrow_mut().truncate(synced.runs);
        self.unsynced.take();
        self.applied.set(synced.applied);
    }
}
