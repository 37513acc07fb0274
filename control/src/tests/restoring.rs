//! Restores of a facility whose time has been wrong.

use std::io::{Cursor, Write};
use std::path::Path;
use std::time::Duration;

use fabric_control_core::acts::process;
use fabric_control_core::fixtures::name;
use fabric_control_core::state::{Change, Maintenance, Proposal, RequestId};
use fabric_proto::Role;
use fabric_schemas::Timestamp;
use fabric_schemas::time::FacilityTime;
use fabric_trust::{Authority, RootKey};

use super::facility::{Facility, eventually};
use crate::store::{backup, recovery};

const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// The backup that the member in `folder` would give once its time had been set to each of `times`.
async fn backup_after(folder: &Path, times: &[Timestamp]) -> Vec<u8> {
    // The last tasks of the member may still hold its files.
    let store = eventually(async || recovery::open_for_backup(folder).ok()).await;
    let authority = Authority::load(folder).unwrap().unwrap();
    let set = |time: &Timestamp| {
        let change = Change::Maintenance(Maintenance::SetTime(*time));
        let stamp = FacilityTime::from(Timestamp::default());
        (Proposal::new(RequestId::generate(), change), stamp)
    };
    let (logged, mut bytes) = (times.iter().map(set).collect(), Vec::<u8>::new());
    let (record, files) = (store.machine.record(), &store.file_store);
    let send = |part: Vec<u8>| bytes.write_all(&part);
    backup::write(&record, logged, files, &authority, send).unwrap();
    bytes
}

/// The facility's time after a restore from these.
async fn restore(root: &RootKey, folder: &Path, backups: &[&Vec<u8>]) -> Timestamp {
    let files: Vec<_> = backups.iter().map(|it| Cursor::new(it.to_vec())).collect();
    let by = process(Role::Control, &name("c1"));
    crate::restore(folder, files, Some(root), &name("c1"), by).unwrap();
    let restored = backup_after(folder, &[]).await;
    backup::last_change(restored.as_slice(), Some(root))
        .unwrap()
        .time
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_does_not_bring_back_a_time_that_has_been_corrected() {
    let mut lab = Facility::of(&["c1"]).await;
    assert!(lab.any().cluster.sync().await);
    let (folder, scratch) = (lab.folder("c1"), tempfile::tempdir().unwrap());
    lab.stop("c1").await;
    let (now, root) = (Timestamp::now(), &lab.root_key());
    let (soon, ahead) = (now.plus(YEAR), now.plus(5 * YEAR));
    let wrong = backup_after(&folder, &[ahead]).await;
    let corrected = backup_after(&folder, &[ahead, now]).await;
    assert!(restore(root, &scratch.path().join("merged"), &[&corrected, &wrong]).await < soon);

    // This restore is itself dated years ahead.
    let first = scratch.path().join("first");
    assert!(restore(root, &first, &[&wrong]).await >= ahead);
    let corrected = backup_after(&first, &[now]).await;
    assert!(restore(root, &scratch.path().join("second"), &[&corrected]).await < soon);
}
