//! A data folder from the moment that its databases are found damaged until they are replaced.
//!
//! The damaged files stay where they are until the cluster has readmitted the member, since a
//! member that is alone has no other copy. Meanwhile `repair/` holds, in the order of their coming:
//!
//! 1. Empty databases, on which the member runs. They keep the stops that it takes.
//! 2. A new key. From here on the cluster may have dropped the old one, so there is no way back.
//! 3. That key's certificate, once the cluster has admitted it. The next start swaps the files.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use fabric_storage::{Damage, OpenError};
use fabric_trust::Identity;

use super::log::copy_stops;
use super::{
    LOG_FILE, Opened, STATE_FILE, Store, StoreError, create_database, create_private,
    open_database, spare,
};

/// Holds the databases that the latest repair replaced.
const DAMAGED_FOLDER: &str = "damaged";

pub fn repair_folder(folder: &Path) -> PathBuf {
    folder.join("repair")
}

/// Whether the member has made a new key.
pub fn has_begun(folder: &Path) -> bool {
    repair_folder(folder).join(Identity::KEY_FILE).exists()
}

/// The store of a member that has joined, or else an empty one whose health names the damage.
pub fn open_or_stand_in(folder: &Path) -> Result<Store, StoreError> {
    let opened = match has_begun(folder) {
        true => Err(Damage::new(folder, "its repair was interrupted").into()),
        false => reopen(folder),
    };
    match opened {
        Err(StoreError::DamagedFile(damage)) => stand_in(folder, damage),
        opened => opened,
    }
}

/// A backup needs only the state, so a damaged log costs it no more than the log's last entries.
pub fn open_for_backup(folder: &Path) -> Result<Store, StoreError> {
    match Store::reopen(folder) {
        Err(StoreError::DamagedFile(damage)) if damage.file.ends_with(LOG_FILE) => {
            tracing::warn!("{damage}; the backup may lack the last second before the member ended");
            let log = empty_database(folder, LOG_FILE)?;
            Store::of(folder, log, open_database(folder, STATE_FILE)?)
        }
        opened => opened,
    }
}

/// The files may be sound again, if an operator has put one back.
fn reopen(folder: &Path) -> Result<Store, StoreError> {
    let store = Store::reopen(folder)?;
    let repair = repair_folder(folder);
    if repair.join(LOG_FILE).exists() {
        copy_stops(&open_database(&repair, LOG_FILE)?.0, &store.log)?;
        fs::remove_dir_all(repair)?;
    }
    Ok(store)
}

fn stand_in(folder: &Path, damage: Damage) -> Result<Store, StoreError> {
    let log = empty_database(folder, LOG_FILE)?;
    let mut store = Store::of(folder, log, empty_database(folder, STATE_FILE)?)?;
    store.health.stand_in_for(damage);
    if let Ok((own_log, _)) = open_database(folder, LOG_FILE) {
        copy_stops(&own_log, &store.log)?;
    }
    match spare::last_known_state(folder) {
        Ok(state) => store.machine.show(state),
        Err(error) => tracing::error!(%error, "this member knows no token, so it passes no stop"),
    }
    Ok(store)
}

fn empty_database(folder: &Path, name: &str) -> Result<Opened, OpenError> {
    let repair = repair_folder(folder);
    create_private(&repair)?;
    match create_database(&repair, name) {
        Err(OpenError::Damaged(damage)) => {
            fs::remove_file(damage.file)?;
            create_database(&repair, name)
        }
        opened => opened,
    }
}

/// Gives a member that has been readmitted its new identity, and databases that hold only its
/// stops. After a crash, it goes on from where it was.
pub fn finish_repair(folder: &Path) -> Result<(), StoreError> {
    let repair = repair_folder(folder);
    if !repair.join(Identity::FILE).exists() {
        return Ok(());
    }
    if has_begun(folder) {
        spare::forget_identity(folder)?;
        let aside = folder.join(DAMAGED_FOLDER);
        create_private(&aside)?;
        for name in [LOG_FILE, STATE_FILE] {
            if folder.join(name).exists() {
                move_file(name, folder, &aside)?;
            }
        }
        move_file(Identity::KEY_FILE, &repair, folder)?;
    }
    let store = Store::open(folder)?;
    if let Err(error) = carry_over_stops(folder, &store) {
        tracing::error!(%error, "the stops in the former log cannot be carried over");
    }
    drop(store);
    move_file(Identity::FILE, &repair, folder)?;
    Ok(fs::remove_dir_all(repair)?)
}

/// The member has gone on taking stops since it passed its own to the others. They are in the log
/// on which it last ran: the stand-in if it had one, or else the one that was set aside.
fn carry_over_stops(folder: &Path, store: &Store) -> Result<(), StoreError> {
    let places = [repair_folder(folder), folder.join(DAMAGED_FOLDER)];
    match places.iter().find(|it| it.join(LOG_FILE).exists()) {
        Some(place) => copy_stops(&open_database(place, LOG_FILE)?.0, &store.log),
        None => Ok(()),
    }
}

fn move_file(name: &str, from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from.join(name), to.join(name))?;
    File::open(to)?.sync_all()?;
    File::open(from)?.sync_all()
}

#[cfg(test)]
mod tests {
    use fabric_schemas::ReceiptId;

    use super::*;

    #[test]
    fn a_stop_that_comes_after_the_readmission_is_in_the_new_log() {
        for has_stand_in in [false, true] {
            let temporary = tempfile::tempdir().unwrap();
            let (folder, repair) = (temporary.path(), repair_folder(temporary.path()));
            let store = match has_stand_in {
                true => stand_in(folder, Damage::new(folder, "it is missing")),
                false => Store::open(folder),
            };
            let store = store.unwrap();
            create_private(&repair).unwrap();
            for name in [Identity::KEY_FILE, Identity::FILE] {
                fs::write(repair.join(name), "new").unwrap();
            }
            let id = ReceiptId::generate();
            store.log.set_stop(id, Some(&"smoke")).unwrap();
            drop(store);

            finish_repair(folder).unwrap();
            let log = Store::reopen(folder).unwrap().log;
            assert_eq!(log.stops::<String>().unwrap(), ["smoke"]);
        }
    }
}
