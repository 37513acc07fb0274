use ed25519_dalek::SigningKey;
use fabric_control_core::state::{Change, Proposal, RequestId};
use fabric_evidence::{SealedBatch, Signature};
use fabric_schemas::Digest;
use fabric_schemas::chain::Head;
use openraft::EntryPayload;
use openraft::storage::{RaftLogStorage, RaftStateMachine};
use openraft::testing::{StoreBuilder, Suite};
use tempfile::TempDir;

use super::*;
use crate::raft::{Entry, Stamped, Types};

struct OnDisk;

impl StoreBuilder<Types, LogStore, MachineStore, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, LogStore, MachineStore), StorageError> {
        let folder = TempDir::new().unwrap();
        let Store { log, machine, .. } = Store::open(folder.path())?;
        Ok((folder, log, machine))
    }
}

#[test]
fn the_store_passes_openrafts_suite() {
    Suite::test_all(OnDisk).unwrap();
}

#[test]
fn a_folder_has_one_user_at_a_time() {
    let folder = TempDir::new().unwrap();
    let first = Store::open(folder.path()).unwrap();
    assert!(matches!(Store::open(folder.path()), Err(StoreError::InUse)));
    drop(first);
    Store::open(folder.path()).unwrap();
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    let database = open_database(folder.path(), STATE_FILE).unwrap();
    write(&database, |transaction| {
        put(transaction, FORMAT_KEY, &(FORMAT + 1))
    })
    .unwrap();
    drop(database);
    let refusal = Store::open(folder.path()).err().unwrap().to_string();
    let named = format!("state.redb has format {}", FORMAT + 1);
    assert!(refusal.starts_with(&named), "{refusal}");
}

#[tokio::test]
async fn evidence_may_wait_for_its_sync_but_not_past_a_snapshot_or_any_other_change() {
    let folder = TempDir::new().unwrap();
    let mut machine = Store::open(folder.path()).unwrap().machine;
    let head = Head {
        seq: 0,
        digest: Digest([0; 32]),
    };
    let evidence = || Change::Append {
        bench: "b1".parse().unwrap(),
        batch: SealedBatch {
            chain: head.digest,
            after: head,
            bodies: Vec::new(),
            signature: Signature::sign(&SigningKey::from_bytes(&[1; 32]), &head.digest),
        },
    };
    let store = machine.clone();
    let apply = |index, command| {
        let payload = EntryPayload::Normal(
            Stamped::new(&Proposal::new(RequestId::generate(), command)).unwrap(),
        );
        let log_id = openraft::testing::log_id(1, 1, index);
        store.apply_now(vec![Entry { log_id, payload }]).unwrap();
    };
    // How far a copy of the open file has applied, and how far the store says that is.
    let after_a_crash = || {
        let copy = TempDir::new().unwrap();
        std::fs::copy(folder.path().join(STATE_FILE), copy.path().join(STATE_FILE)).unwrap();
        let reopened = Store::open(copy.path()).unwrap().machine.views();
        [reopened, store.settled_views()].map(|views| views.borrow().applied)
    };

    apply(1, Change::Note);
    apply(2, evidence());
    assert_eq!(store.views().borrow().applied, 2);
    assert_eq!(after_a_crash(), [1, 1]);
    apply(3, Change::Note);
    assert_eq!(after_a_crash(), [3, 3]);
    apply(4, evidence());
    store.settle().unwrap();
    assert_eq!(after_a_crash(), [4, 4]);
    apply(5, evidence());
    drop(machine.get_snapshot_builder().await);
    assert_eq!(after_a_crash(), [5, 5]);
}

#[tokio::test]
async fn the_log_keeps_entries_until_the_state_has_them() {
    let folder = TempDir::new().unwrap();
    let Store { log, machine, .. } = Store::open(folder.path()).unwrap();
    let (mut log, log_id) = (
        log.behind(machine.settled_views()),
        openraft::testing::log_id(1, 1, 7),
    );
    let mut purging = std::pin::pin!(log.purge(log_id));
    let early = tokio::time::timeout(std::time::Duration::from_millis(100), &mut purging);
    assert!(early.await.is_err());
    let payload = EntryPayload::Blank;
    machine.apply_now(vec![Entry { log_id, payload }]).unwrap();
    purging.await.unwrap();
}
