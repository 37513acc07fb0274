mod migration;

use std::process::Command;

use ed25519_dalek::SigningKey;
use fabric_control_core::state::{Change, Proposal, RequestId};
use fabric_evidence::{SealedBatch, Signature};
use fabric_schemas::chain::Head;
use fabric_schemas::{Digest, Timestamp};
use openraft::storage::{RaftLogStorage, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, RaftLogReader, StorageError};
use tempfile::TempDir;

use super::*;
use crate::raft::{Entry, StampedProposal, Types, log_id};

struct OnDisk;

impl StoreBuilder<Types, LogStore, MachineStore, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, LogStore, MachineStore), StorageError<Types>> {
        let folder = TempDir::new().unwrap();
        let Store { log, machine, .. } = Store::open(folder.path()).unwrap();
        Ok((folder, log, machine))
    }
}

fn entry(index: u64, change: Change) -> Entry {
    let proposal = StampedProposal {
        leader_time: Timestamp::default().into(),
        encoded: Proposal::new(RequestId::generate(), change).encode(),
    };
    Entry {
        log_id: log_id(1, 1, index),
        payload: EntryPayload::Normal(proposal),
    }
}

/// Edits the text of one row, as a failing disk or a faulty build might.
pub fn damage_row(store: Store, key: &str, from: &str, to: &str) {
    let database = store.machine.record().0;
    write(&database, |transaction| {
        let mut rows = transaction.open_table(machine::ROWS)?;
        let row = rows.get(key)?.unwrap().value().to_owned();
        assert!(row.contains(from), "{row}");
        rows.insert(key, &*row.replace(from, to))?;
        Ok(())
    })
    .unwrap();
}

/// The member's data folder in the archive that the first release wrote.
fn folder_of_format_2() -> TempDir {
    let folder = TempDir::new().unwrap();
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/../cli/tests/formats/2.tar.gz");
    let mut tar = Command::new("tar");
    tar.args(["-xzf", archive, "--strip-components=3", "lab/c1/data"]);
    assert!(tar.current_dir(&folder).status().unwrap().success());
    folder
}

#[tokio::test(flavor = "multi_thread")]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(OnDisk).await.unwrap();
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
fn a_newer_or_an_unreleased_format_is_refused_by_name() {
    for (format, advice) in [(FORMAT + 1, "upgrade it"), (1, "no release wrote")] {
        let folder = TempDir::new().unwrap();
        let database = create_database(folder.path(), STATE_FILE).unwrap().0;
        write(&database, |transaction| {
            put(transaction, FORMAT_KEY, &format)
        })
        .unwrap();
        drop(database);
        let refusal = Store::open(folder.path()).err().unwrap().to_string();
        let named = format!("state.redb has format {format}");
        assert!(
            refusal.starts_with(&named) && refusal.contains(advice),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn a_log_of_format_2_that_was_never_applied_gives_the_state_that_the_release_had() {
    let whole = folder_of_format_2();
    let mut released = Store::open(whole.path()).unwrap();
    let (applied, membership) = released.machine.applied_state().await.unwrap();
    let vote = released.log.vote().unwrap().unwrap();
    assert!(vote.committed && membership.voter_ids().eq([vote.leader_id.node_id]));
    let log_state = released.log.get_log_state().await.unwrap();
    assert_eq!(log_state.last_log_id, applied);

    let log_alone = folder_of_format_2();
    std::fs::remove_file(log_alone.path().join(STATE_FILE)).unwrap();
    // The second opening finds the log migrated.
    drop(Store::open(log_alone.path()).unwrap());
    let mut replayed = Store::open(log_alone.path()).unwrap();
    let entries = replayed.log.try_get_log_entries(..).await.unwrap();
    replayed.machine.apply_now(&entries).unwrap();
    let progress = replayed.machine.applied_state().await.unwrap();
    assert_eq!(progress, (applied, membership));

    let [released, replayed] = [released, replayed].map(|store| {
        let state = store.machine.views().borrow().state.clone();
        let runs = store.machine.record().runs_after(0, usize::MAX).unwrap();
        assert!(runs.len() > 10 && !state.leases.is_empty());
        let facts = serde_json::json!({
            "facility": state.facility,
            "members": state.roster.members,
            "tokens": state.access.tokens,
            "grants": state.access.grants,
            "quotas": state.access.quotas,
            "sessions": state.sessions.iter().collect::<Vec<_>>(),
            "leases": state.leases,
            "devices": state.directory,
            "rights_version": state.access.rights_version,
            "cuts": state.cuts,
            "ended_leases": state.benches["b1"].ended_leases,
            "custody": state.benches["b1"].custody,
            "chain": state.benches["b1"].chain,
        });
        (facts, runs)
    });
    assert_eq!(released, replayed);
}

#[test]
fn a_folder_of_format_2_keeps_its_format_unless_both_files_can_be_read() {
    for damaged in [STATE_FILE, LOG_FILE] {
        let folder = folder_of_format_2();
        let open = |file| open_database(folder.path(), file).unwrap().0;
        write(&open(damaged), |transaction| {
            if damaged == STATE_FILE {
                transaction
                    .open_table(machine::ROWS)?
                    .insert(r#""access""#, "{}")?;
            } else {
                transaction
                    .open_table(log::ENTRIES)?
                    .insert(1, &[0xff][..])?;
            }
            Ok(())
        })
        .unwrap();
        let refusal = Store::open(folder.path());
        assert!(matches!(refusal, Err(StoreError::Damaged(_))));
        for file in [STATE_FILE, LOG_FILE] {
            assert_eq!(get::<u32>(&open(file), FORMAT_KEY).unwrap(), Some(2));
        }
    }
}

#[test]
fn a_member_that_is_too_old_for_the_cluster_neither_applies_nor_opens() {
    let folder = folder_of_format_2();
    let machine = Store::open(folder.path()).unwrap().machine;
    let View { applied, state } = machine.views().borrow().clone();
    let later = CLUSTER_VERSION + 1;
    let benches = state.benches.iter().map(|(name, bench)| (name, &bench.key));
    let processes = state.roster.members.iter().chain(benches);
    let reports = (applied + 1..).zip(processes).map(|(index, (name, key))| {
        let report = Change::ReportVersion {
            process: name.clone(),
            key: *key,
            version: later,
        };
        entry(index, report)
    });
    let refusal = machine.apply_now(&reports.collect::<Vec<_>>());
    assert!(matches!(refusal, Err(StoreError::TooOld { needed }) if needed == later));
    machine.sync().unwrap();
    assert_eq!(machine.synced_views().borrow().applied, applied);

    // The row as a later build would have left it.
    let row = format!(r#"{{"versions":{{"cluster":{later},"processes":{{}}}}}}"#);
    write(&machine.record().0, |transaction| {
        let mut rows = transaction.open_table(machine::ROWS)?;
        rows.insert(r#""versions""#, &*row)?;
        Ok(())
    })
    .unwrap();
    drop(machine);
    let refusal = Store::open(folder.path()).err().unwrap().to_string();
    assert!(refusal.ends_with(&format!("the cluster needs {later}; upgrade it")));
}

#[test]
fn an_entry_that_is_not_understood_is_not_applied() {
    let folder = TempDir::new().unwrap();
    let machine = Store::open(folder.path()).unwrap().machine;
    let mut later = entry(2, Change::Note);
    let EntryPayload::Normal(proposal) = &mut later.payload else {
        panic!("no proposal");
    };
    // Field 15, with the value 1.
    proposal.encoded = [&proposal.encoded[..], &[15 << 3, 1]].concat().into();
    let refusal = machine.apply_now(&[entry(1, Change::Note), later]);
    assert!(matches!(
        refusal,
        Err(StoreError::NotUnderstood { index: 2, .. })
    ));
    machine.sync().unwrap();
    assert_eq!(machine.synced_views().borrow().applied, 0);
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
        summaries: Vec::new(),
        batch: SealedBatch {
            chain: head.digest,
            after: head,
            bodies: Vec::new(),
            signature: Signature::sign(&SigningKey::from_bytes(&[1; 32]), &head.digest),
        },
    };
    let store = machine.clone();
    let apply = |index, change| drop(store.apply_now(&[entry(index, change)]).unwrap());
    // How far a copy of the open file has applied, and how far the store says that is.
    let after_a_crash = || {
        let copy = TempDir::new().unwrap();
        std::fs::copy(folder.path().join(STATE_FILE), copy.path().join(STATE_FILE)).unwrap();
        let reopened = Store::open(copy.path()).unwrap().machine.views();
        [reopened, store.synced_views()].map(|views| views.borrow().applied)
    };

    apply(1, Change::Note);
    apply(2, evidence());
    assert_eq!(store.views().borrow().applied, 2);
    assert_eq!(after_a_crash(), [1, 1]);
    apply(3, Change::Note);
    assert_eq!(after_a_crash(), [3, 3]);
    apply(4, evidence());
    store.sync().unwrap();
    assert_eq!(after_a_crash(), [4, 4]);
    apply(5, evidence());
    drop(machine.get_snapshot_builder().await);
    assert_eq!(after_a_crash(), [5, 5]);
}
