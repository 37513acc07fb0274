//! Carries out the state machine's decisions: one transaction for each group of entries.
//!
//! A group of nothing but evidence shares a later sync. Until then it is the raft log that keeps
//! it: a crash undoes the transaction whole, and the entries are applied again. Only a snapshot
//! lets the log go, and a snapshot syncs first.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use fabric_control_core::heads::Fingerprint;
use fabric_control_core::state::{Outcome, Proposal, Row, RowKey, State, StateMachine, Versions};
use fabric_proto::CLUSTER_VERSION;
use fabric_telemetry::metrics;
use futures::{Stream, TryStreamExt};
use openraft::EntryPayload;
use openraft::storage::{EntryResponder, RaftStateMachine};
use parking_lot::Mutex;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use tokio::sync::watch;

use super::fingerprints::Fingerprints;
use super::snapshot::{Frozen, Snapshots, read_rows};
use super::stored::{self, Progress};
use super::{Commit, Recent, Record, StoreError, blocking, get, put, record, write, write_as};
use crate::raft::{Entry, LogId, LoggedMembership, Snapshot, SnapshotMeta, StampedProposal, Types};

/// Each [`Row`] under its key, both as JSON.
pub(super) const ROWS: TableDefinition<&str, &str> = TableDefinition::new("rows");
pub(super) const PROGRESS: &str = "progress";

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
    synced: watch::Sender<View>,
    snapshots: Arc<Snapshots>,
    recent: Arc<Recent>,
    fingerprints: Fingerprints,
}

fn view_of((machine, progress): &(StateMachine, Progress)) -> View {
    View {
        applied: progress.applied.map_or(0, |applied| applied.index),
        state: machine.state.clone(),
    }
}

pub(super) fn open_proposal(id: LogId, stamped: &StampedProposal) -> Result<Proposal, StoreError> {
    let index = id.index;
    Proposal::decode(stamped.encoded.clone())
        .map_err(|cause| StoreError::NotUnderstood { index, cause })
}

/// Under a later cluster version, the same entries may have other effects.
fn check_version(versions: &Versions) -> Result<(), StoreError> {
    match versions.cluster() {
        ..=CLUSTER_VERSION => Ok(()),
        needed => Err(StoreError::TooOld { needed }),
    }
}

pub(super) fn load(
    rows: &impl ReadableTable<&'static str, &'static str>,
) -> Result<StateMachine, StoreError> {
    // This comes first, because the other rows of a later version may not be readable.
    if let Some(row) = rows.get(&*serde_json::to_string(&RowKey::Versions)?)?
        && let Row::Versions(versions) = serde_json::from_str(row.value())?
    {
        check_version(&versions)?;
    }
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
            synced: watch::Sender::new(view_of(&working)),
            working: Mutex::new(working),
            snapshots: Arc::new(Snapshots::in_folder(snapshots)?),
            recent: Arc::default(),
            fingerprints: Fingerprints::default(),
        })))
    }

    pub fn views(&self) -> watch::Receiver<View> {
        self.0.views.subscribe()
    }

    /// As [`Self::views`], but evidence shows only once it has been [synced](Self::sync).
    pub fn synced_views(&self) -> watch::Receiver<View> {
        self.0.synced.subscribe()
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
        if commit == Commit::TwoPhase {
            self.0.synced.send_replace(view);
        }
    }

    pub(super) fn applied(&self) -> Option<stored::LogId> {
        self.0.working.lock().1.applied
    }

    /// Shows a state that is not in the database, for a store that stands in for a damaged one.
    pub(super) fn show(&self, state: State) {
        self.publish(View { applied: 0, state }, Commit::TwoPhase);
    }

    /// Syncs what was deferred.
    pub fn sync(&self) -> Result<(), StoreError> {
        let _no_entry_is_applied = self.0.working.lock();
        self.sync_published()
    }

    fn sync_published(&self) -> Result<(), StoreError> {
        let view = self.0.views.borrow().clone();
        if view.applied != self.0.synced.borrow().applied {
            self.commit(Commit::TwoPhase, |_| Ok(()))?;
            self.0.synced.send_replace(view);
        }
        Ok(())
    }

    pub fn recent(&self) -> Arc<Recent> {
        self.0.recent.clone()
    }

    pub fn fingerprints(&self) -> Vec<Fingerprint> {
        let view = self.0.views.borrow().clone();
        self.0.fingerprints.up_to(&view)
    }

    pub fn record(&self) -> Record {
        Record(self.0.database.clone())
    }

    /// An unnamed file beside the snapshots, for one that is arriving.
    pub fn scratch_file(&self) -> Result<File, StoreError> {
        self.0.snapshots.scratch_file()
    }

    /// An error ends raft, so the state in memory is never used once it is ahead of the disk.
    pub fn apply_now(&self, entries: &[Entry]) -> Result<Vec<Outcome>, StoreError> {
        // All are read first, so that one which is not understood leaves the state as it was.
        let mut proposals = Vec::new();
        for entry in entries {
            proposals.push(match &entry.payload {
                EntryPayload::Normal(stamped) => {
                    Some((open_proposal(entry.log_id, stamped)?, stamped.leader_time))
                }
                EntryPayload::Blank | EntryPayload::Membership(_) => None,
            });
        }
        let is_all_evidence = proposals.iter().all(
            |proposal| matches!(proposal, Some((proposal, _)) if proposal.change.is_evidence()),
        );

        let mut working = self.0.working.lock();
        let (machine, progress) = &mut *working;
        let mut outcomes = Vec::new();
        let mut changed = BTreeSet::new();
        let mut runs = Vec::new();
        for (entry, proposal) in entries.iter().zip(proposals) {
            progress.applied = Some(entry.log_id.into());
            if let EntryPayload::Membership(membership) = &entry.payload {
                progress.membership_id = progress.applied;
                progress.membership = membership.into();
            }
            let Some((proposal, leader_time)) = proposal else {
                outcomes.push(Outcome::Done);
                continue;
            };
            let applied = machine.apply(proposal, leader_time);
            check_version(&machine.state.versions)?;
            self.0
                .fingerprints
                .after_entry(entry.log_id.index, &machine.state);
            changed.extend(applied.effects.changed);
            runs.extend(applied.effects.runs);
            outcomes.push(applied.outcome);
        }
        let commit = if is_all_evidence {
            Commit::Deferred
        } else {
            Commit::TwoPhase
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
        self.publish(view_of(&working), Commit::TwoPhase);
        Ok(())
    }

    fn install(&self, meta: SnapshotMeta, file: File) -> Result<(), StoreError> {
        let mut working = self.0.working.lock();
        let progress = Progress::from(&meta);
        let machine = write(&self.0.database, |transaction| {
            transaction.delete_table(ROWS)?;
            let mut rows = transaction.open_table(ROWS)?;
            read_rows(&file, |key, row| Ok(rows.insert(key, row).map(drop)?))?;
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
        self.publish(view_of(&working), Commit::TwoPhase);
        tracing::info!("caught up from the leader's snapshot");
        let frozen = self.0.database.begin_read()?;
        self.0.snapshots.save(meta, &frozen).map(drop)
    }

    fn current_snapshot(&self) -> Result<Option<Snapshot>, StoreError> {
        self.0.snapshots.current().or_else(|error| {
            tracing::error!(%error, "the snapshot cannot be read, and is made again");
            let (meta, view) = self.freeze()?;
            self.0.snapshots.save(meta, &view).map(Some)
        })
    }

    fn freeze(&self) -> Result<(SnapshotMeta, redb::ReadTransaction), StoreError> {
        let working = self.0.working.lock();
        self.sync_published()?;
        let meta = working.1.clone().try_into()?;
        Ok((meta, self.0.database.begin_read()?))
    }
}

impl RaftStateMachine<Types> for MachineStore {
    type SnapshotData = File;
    type SnapshotBuilder = Frozen;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, LoggedMembership)> {
        let progress = self.0.working.lock().1.clone();
        let meta = SnapshotMeta::try_from(progress)?;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (entries, responders): (Vec<_>, Vec<_>) = entries.try_collect().await?;
        let store = self.clone();
        let outcomes = blocking(move || store.apply_now(&entries)).await?;
        for (responder, outcome) in responders.into_iter().zip(outcomes) {
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Frozen {
        let store = self.clone();
        Frozen::new(
            self.0.snapshots.clone(),
            blocking(move || store.freeze()).await,
        )
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, file: File) -> io::Result<()> {
        let (store, meta) = (self.clone(), meta.clone());
        Ok(blocking(move || store.install(meta, file)).await?)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let store = self.clone();
        Ok(blocking(move || store.current_snapshot()).await?)
    }
}
