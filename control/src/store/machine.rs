//! Carries out the state machine's decisions: one transaction for each group of entries.
//!
//! A group of nothing but evidence shares a later sync. Until then it is the raft log that keeps
//! it: a crash undoes the transaction whole, and the entries are applied again. Only a snapshot
//! lets the log go, and a snapshot settles first.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use fabric_control_core::state::{Outcome, Row, State, StateMachine};
use fabric_telemetry::metrics;
use openraft::storage::RaftStateMachine;
use openraft::{EntryPayload, Snapshot};
use parking_lot::Mutex;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::snapshot::{Frozen, Snapshots, read_rows};
use super::{Commit, Recent, Record, StoreError, blocking, get, put, record, write, write_as};
use crate::raft::{Entry, LogId, Membership, SnapshotMeta, StorageError, Types};

/// Each [`Row`] under its key, both as JSON.
pub(super) const ROWS: TableDefinition<&str, &str> = TableDefinition::new("rows");
const PROGRESS: &str = "progress";

/// How far the log has been applied.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Progress {
    applied: Option<LogId>,
    membership: Membership,
}

/// The state as it is in the database, after the entry with index `applied`.
#[derive(Clone)]
pub struct View {
    pub applied: u64,
    pub state: State,
}

#[derive(Clone)]
pub struct MachineStore(Arc<Shared>);

struct Shared {
    database: Arc<Database>,
    working: Mutex<(StateMachine, Progress)>,
    views: watch::Sender<View>,
    /// The latest view that would outlast a crash.
    settled: watch::Sender<View>,
    snapshots: Arc<Snapshots>,
    recent: Arc<Recent>,
}

fn view_of((machine, progress): &(StateMachine, Progress)) -> View {
    View {
        applied: progress.applied.map_or(0, |applied| applied.index),
        state: machine.state.clone(),
    }
}

pub(super) fn load(
    rows: &impl ReadableTable<&'static str, &'static str>,
) -> Result<StateMachine, StoreError> {
    rows.iter()?
        .map(|row| Ok(serde_json::from_str::<Row>(row?.1.value())?))
        .collect()
}

impl MachineStore {
    pub(super) fn open(database: Arc<Database>, snapshots: PathBuf) -> Result<Self, StoreError> {
        let machine = write(&database, |transaction| {
            record::extend(transaction, &[])?;
            load(&transaction.open_table(ROWS)?)
        })?;
        let working = (machine, get(&database, PROGRESS)?.unwrap_or_default());
        Ok(Self(Arc::new(Shared {
            database,
            views: watch::Sender::new(view_of(&working)),
            settled: watch::Sender::new(view_of(&working)),
            working: Mutex::new(working),
            snapshots: Arc::new(Snapshots::in_folder(snapshots)?),
            recent: Arc::default(),
        })))
    }

    pub fn views(&self) -> watch::Receiver<View> {
        self.0.views.subscribe()
    }

    /// As [`Self::views`], but evidence shows only once it has been [settled](Self::settle).
    pub fn settled_views(&self) -> watch::Receiver<View> {
        self.0.settled.subscribe()
    }

    fn commit(
        &self,
        commit: Commit,
        work: impl FnOnce(&WriteTransaction) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let write = || write_as(commit, &self.0.database, work);
        match commit {
            Commit::Deferred => write(),
            _ => metrics::sync("state", write),
        }
    }

    fn publish(&self, view: View, commit: Commit) {
        self.0.views.send_replace(view.clone());
        if commit == Commit::Settled {
            self.0.settled.send_replace(view);
        }
    }

    /// Syncs what was deferred.
    pub fn settle(&self) -> Result<(), StoreError> {
        self.settle_at(&self.0.working.lock())
    }

    fn settle_at(&self, working: &(StateMachine, Progress)) -> Result<(), StoreError> {
        let view = view_of(working);
        if view.applied != self.0.settled.borrow().applied {
            self.commit(Commit::Settled, |_| Ok(()))?;
            self.0.settled.send_replace(view);
        }
        Ok(())
    }

    pub fn recent(&self) -> Arc<Recent> {
        self.0.recent.clone()
    }

    pub fn record(&self) -> Record {
        Record(self.0.database.clone())
    }

    /// An error ends raft, so the state in memory is never used once it is ahead of the disk.
    pub fn apply_now(&self, entries: Vec<Entry>) -> Result<Vec<Outcome>, StoreError> {
        let mut working = self.0.working.lock();
        let (machine, progress) = &mut *working;
        let (mut outcomes, mut changed, mut runs) = (Vec::new(), BTreeSet::new(), Vec::new());
        let (count, mut batches) = (entries.len(), 0);
        for entry in entries {
            progress.applied = Some(entry.log_id);
            outcomes.push(match entry.payload {
                EntryPayload::Blank => Outcome::Done,
                EntryPayload::Membership(membership) => {
                    progress.membership = Membership::new(progress.applied, membership);
                    Outcome::Done
                }
                EntryPayload::Normal(stamped) => {
                    let (proposal, leader_time) = stamped.open()?;
                    batches += usize::from(proposal.change.is_evidence());
                    let decision = machine.apply(proposal, leader_time);
                    changed.extend(decision.effects.changed);
                    runs.extend(decision.effects.runs);
                    decision.outcome
                }
            });
        }
        let commit = if batches == count {
            Commit::Deferred
        } else {
            Commit::Settled
        };
        self.commit(commit, |transaction| {
            let mut rows = transaction.open_table(ROWS)?;
            for key in &changed {
                let name = serde_json::to_string(key)?;
                match machine.row(key) {
                    Some(row) => rows.insert(&*name, &*serde_json::to_string(&row)?)?,
                    None => rows.remove(&*name)?,
                };
            }
            let last = record::extend(transaction, &runs)?;
            if runs.last().is_some_and(|run| run.end.seq > last) {
                return Err(StoreError::Damaged(format!(
                    "the record stops after receipt {last}"
                )));
            }
            put(transaction, PROGRESS, progress)
        })?;
        if machine.state.awaits_quorum() {
            runs.iter().for_each(|run| self.0.recent.note(run));
        }
        self.publish(view_of(&working), commit);
        Ok(outcomes)
    }

    /// Gives a new store the rows of a backup.
    pub(super) fn adopt(&self, backed_up: &[(String, String)]) -> Result<(), StoreError> {
        let mut working = self.0.working.lock();
        working.0 = write(&self.0.database, |transaction| {
            let mut rows = transaction.open_table(ROWS)?;
            for (key, row) in backed_up {
                rows.insert(key.as_str(), row.as_str())?;
            }
            load(&rows)
        })?;
        self.publish(view_of(&working), Commit::Settled);
        Ok(())
    }

    fn install(&self, meta: SnapshotMeta, file: std::fs::File) -> Result<(), StoreError> {
        let mut working = self.0.working.lock();
        let progress = Progress {
            applied: meta.last_log_id,
            membership: meta.last_membership.clone(),
        };
        let machine = write(&self.0.database, |transaction| {
            transaction.delete_table(ROWS)?;
            let mut rows = transaction.open_table(ROWS)?;
            read_rows(file, |key, row| Ok(rows.insert(key, row).map(drop)?))?;
            let machine = load(&rows)?;
            if let Some(facility) = &machine.state.facility
                && facility.head.seq > self.record().floor()?.seq
                && !self.record().passes(None, facility.head)?
            {
                let problem = "the record does not lead to the head that the snapshot names";
                return Err(StoreError::Damaged(problem.to_owned()));
            }
            put(transaction, PROGRESS, &progress)?;
            Ok(machine)
        })?;
        *working = (machine, progress);
        self.publish(view_of(&working), Commit::Settled);
        tracing::info!("caught up from the leader's snapshot");
        let frozen = self.0.database.begin_read()?;
        self.0.snapshots.save(meta, &frozen).map(drop)
    }

    fn freeze(&self) -> Result<(SnapshotMeta, redb::ReadTransaction), StoreError> {
        let working = self.0.working.lock();
        self.settle_at(&working)?;
        let Progress {
            applied,
            membership,
        } = working.1.clone();
        let meta = SnapshotMeta {
            last_log_id: applied,
            last_membership: membership,
            snapshot_id: fabric_schemas::InstanceId::generate().to_string(),
        };
        Ok((meta, self.0.database.begin_read()?))
    }
}

impl RaftStateMachine<Types> for MachineStore {
    type SnapshotBuilder = Frozen;

    async fn applied_state(&mut self) -> Result<(Option<LogId>, Membership), StorageError> {
        let progress = self.0.working.lock().1.clone();
        Ok((progress.applied, progress.membership))
    }

    async fn apply<I>(&mut self, entries: I) -> Result<Vec<Outcome>, StorageError>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let (store, entries) = (self.clone(), entries.into_iter().collect());
        Ok(blocking(move || store.apply_now(entries)).await?)
    }

    async fn get_snapshot_builder(&mut self) -> Frozen {
        let store = self.clone();
        Frozen::new(
            self.0.snapshots.clone(),
            blocking(move || store.freeze()).await,
        )
    }

    async fn begin_receiving_snapshot(&mut self) -> Result<Box<tokio::fs::File>, StorageError> {
        let snapshots = self.0.snapshots.clone();
        Ok(Box::new(blocking(move || snapshots.blank()).await?.into()))
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta,
        file: Box<tokio::fs::File>,
    ) -> Result<(), StorageError> {
        let (store, meta, file) = (self.clone(), meta.clone(), file.into_std().await);
        Ok(blocking(move || store.install(meta, file)).await?)
    }

    async fn get_current_snapshot(&mut self) -> Result<Option<Snapshot<Types>>, StorageError> {
        let snapshots = self.0.snapshots.clone();
        Ok(blocking(move || snapshots.current()).await?)
    }
}
