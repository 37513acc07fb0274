//! Second copies, in `spare/`, of what a member needs to pass stops and to ask for its repair:
//! its keys, and a recent state. No other member could give it those in time.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use fabric_control_core::state::State;
use fabric_trust::Identity;
pub use fabric_trust::spare::load_key;
use fabric_trust::spare::spare_folder;
use redb::ReadableDatabase;

use super::machine::{ROWS, load};
use super::snapshot::{read_state, write_rows};
use super::{Record, STATE_FILE, StoreError, create_private, open_database};

const STATE_COPY: &str = "state";

pub(super) fn forget_identity(folder: &Path) -> io::Result<()> {
    match fs::remove_file(spare_folder(folder).join(Identity::FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

pub fn save_state(folder: &Path, record: &Record) -> Result<(), StoreError> {
    let spare = spare_folder(folder);
    create_private(&spare)?;
    let draft = spare.join(STATE_COPY).with_extension("new");
    let file = File::create(&draft)?;
    write_rows(&file, &record.0.begin_read()?)?;
    file.sync_all()?;
    fs::rename(draft, spare.join(STATE_COPY))?;
    Ok(File::open(spare)?.sync_all()?)
}

pub fn saved_state(folder: &Path) -> Result<State, StoreError> {
    read_state(&File::open(spare_folder(folder).join(STATE_COPY))?)
}

/// From the state's database if that is sound, and otherwise from the spare copy.
pub(super) fn last_known_state(folder: &Path) -> Result<State, StoreError> {
    match open_database(folder, STATE_FILE) {
        Ok((database, _)) => Ok(load(&database.begin_read()?.open_table(ROWS)?)?.state),
        Err(_) => saved_state(folder),
    }
}
