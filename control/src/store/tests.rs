use openraft::testing::{StoreBuilder, Suite};
use tempfile::TempDir;

use super::*;
use crate::raft::Types;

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
    assert!(refusal.starts_with("state.redb has format 2"), "{refusal}");
}
