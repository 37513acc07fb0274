//! Adds to a store that has just been restored what another backup of the facility knows.
//!
//! Two backups differ in this way when a member's disk turns up after a restore from an older one.
//! Only what cannot conflict is added: receipts, artifacts, lockouts and retirements.

use std::io::{self, BufRead};
use std::path::Path;

use fabric_control_core::state::{
    Change, ClusterReceipt, HandOver, Maintenance, Outcome, Proposal, RequestId, Run, State,
};
use fabric_evidence::SealedBatch;
use fabric_proto::FormerChain;
use fabric_schemas::time::FacilityTime;
use fabric_trust::RootKey;
use openraft::EntryPayload;

use crate::raft::{Entry, LogId, StampedProposal, encode_proposal};
use crate::store::{Store, StoreError, backup};

/// Runs are applied in groups of about this size.
const GROUP_BYTES: usize = 4 * 1024 * 1024;

pub struct Merger<'a> {
    store: &'a Store,
    last: LogId,
    now: FacilityTime,
    left_out: u64,
}

fn proposal(change: Change) -> Proposal {
    Proposal::new(RequestId::generate(), change)
}

impl<'a> Merger<'a> {
    /// `last` is the store's last entry.
    pub fn new(store: &'a Store, last: LogId, now: FacilityTime) -> Self {
        Self {
            store,
            last,
            now,
            left_out: 0,
        }
    }

    /// How many receipts could not be added.
    pub fn left_out(&self) -> u64 {
        self.left_out
    }

    /// The backup is unpacked in a folder under `scratch`, which is gone afterwards.
    pub fn merge(
        &mut self,
        file: impl BufRead,
        scratch: &Path,
        root: &RootKey,
    ) -> Result<(), StoreError> {
        let scratch = tempfile::tempdir_in(scratch)?;
        let other = Store::open(scratch.path())?;
        let (_, ca) = backup::load_into(&other, file, Some(root))?;
        if !ca.is_of(root) {
            return Err(io::Error::other("the backups are of different facilities").into());
        }
        let state = other.machine.views().borrow().state.clone();
        self.apply(changes_to_benches(&state))?;

        // What this record has archived, it cannot look up. That is before the two could differ.
        let mut seq = self.store.machine.record().floor()?.seq;
        loop {
            let runs = other.machine.record().runs_after(seq, GROUP_BYTES)?;
            let Some(last) = runs.last() else { break };
            seq = last.end.seq;
            self.add(runs)?;
        }
        let (record, files) = (self.store.machine.record(), &self.store.file_store);
        let history = record
            .history_files()?
            .into_iter()
            .map(|it| Ok(it.stored()));
        for file in other.file_store.artifacts()?.chain(history) {
            let file = file?;
            if !files.has(file)
                && let Some((_, bytes)) = other.file_store.read(file, 0, u64::MAX)?
            {
                backup::store_file(&record, files, file, &bytes)?;
            }
        }
        self.store.machine.sync()
    }

    fn add(&mut self, runs: Vec<Run>) -> Result<(), StoreError> {
        let record = self.store.machine.record();
        let (mut proposals, mut counts) = (Vec::new(), Vec::new());
        for run in runs {
            let count = run.receipts.len() as u64;
            match run.receipts.last() {
                Some((id, _)) if record.find(*id)?.is_none() => {}
                _ => continue,
            }
            match proposal_of(run) {
                Some(proposal) => {
                    proposals.push(proposal);
                    counts.push(count);
                }
                None => self.left_out += count,
            }
        }
        for (outcome, count) in self.apply(proposals)?.into_iter().zip(counts) {
            if !matches!(outcome, Outcome::Done | Outcome::Recorded(_)) {
                self.left_out += count;
            }
        }
        Ok(())
    }

    /// As the sole voter would, and it keeps no entry in the log.
    fn apply(&mut self, proposals: Vec<Proposal>) -> Result<Vec<Outcome>, StoreError> {
        if proposals.is_empty() {
            return Ok(Vec::new());
        }
        let mut entries = Vec::new();
        for proposal in proposals {
            self.last.index += 1;
            let stamped = StampedProposal {
                leader_time: self.now,
                encoded: encode_proposal(&proposal).map_err(io::Error::other)?,
            };
            entries.push(Entry {
                log_id: self.last,
                payload: EntryPayload::Normal(stamped),
            });
        }
        self.store.log.push(&entries)?;
        let outcomes = self.store.machine.apply_now(&entries)?;
        self.store.log.drop_through(self.last)?;
        Ok(outcomes)
    }
}

/// Enters every chain that `other` knows, with its locks, and retires the keys that it has retired.
fn changes_to_benches(other: &State) -> Vec<Proposal> {
    let retired = other.retired.iter();
    let retired = retired.flat_map(|(name, all)| all.iter().map(move |holder| (name, holder)));
    let mut changes = Vec::new();
    for (name, holder) in retired.chain(other.benches.iter()) {
        if other.is_revoked(name, holder.key) {
            changes.push(Maintenance::Retire(name.clone(), holder.key));
        }
        if let Some(chain) = &holder.chain {
            let former = FormerChain {
                certificate_pem: holder.certificate_pem.clone(),
                genesis: chain.genesis.clone(),
                controls: holder.custody.clone(),
            };
            changes.push(Maintenance::HandOver(Box::new(HandOver {
                bench: name.clone(),
                key: holder.key,
                former,
                is_from_journal: false,
            })));
        }
    }
    changes
        .into_iter()
        .map(Change::Maintenance)
        .map(proposal)
        .collect()
}

fn proposal_of(mut run: Run) -> Option<Proposal> {
    let Some(span) = run.bench else {
        let ((id, body), stop_id) = (run.receipts.pop()?, run.stop_id);
        return Some(Proposal {
            receipt: Some(ClusterReceipt { id, stop_id, body }),
            ..proposal(Change::Note)
        });
    };
    let batch = SealedBatch {
        chain: span.chain,
        after: span.after,
        bodies: run.receipts.into_iter().map(|(_, body)| body).collect(),
        signature: span.signature,
    };
    Change::append(span.name, batch).ok().map(proposal)
}
