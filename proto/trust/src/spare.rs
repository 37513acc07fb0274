//! Second copies of key files, in `spare/`. Nobody else holds a process's key, so only a copy can
//! repair it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::TrustError;

pub fn spare_folder(folder: &Path) -> PathBuf {
    folder.join("spare")
}

/// Loads a key from the data folder, or else from its spare copy.
pub fn load_key<T>(
    folder: &Path,
    load: fn(&Path) -> Result<Option<T>, TrustError>,
) -> Result<Option<T>, TrustError> {
    match load(folder) {
        Ok(Some(key)) => Ok(Some(key)),
        own @ Err(TrustError::Newer { .. }) => own,
        own => load(&spare_folder(folder))
            .ok()
            .flatten()
            .map_or(own, |key| Ok(Some(key))),
    }
}

/// Unless both copies of `files` are there and equal, has `save` write both again from memory.
pub fn mend_key<T>(
    folder: &Path,
    files: &[&str],
    load: fn(&Path) -> Result<Option<T>, TrustError>,
    save: impl Fn(&Path) -> Result<(), TrustError>,
) -> Result<(), TrustError> {
    let spare = spare_folder(folder);
    let is_equal = |name| match (fs::read(folder.join(name)), fs::read(spare.join(name))) {
        (Ok(own), Ok(copy)) => own == copy,
        _ => false,
    };
    if files.iter().all(is_equal) {
        return Ok(());
    }
    match load(folder) {
        Ok(Some(_)) => {}
        Ok(None) => tracing::error!(?files, "a key file was missing, and is written again"),
        Err(error) => tracing::error!(%error, "a key file is written again"),
    }
    save(folder)?;
    save(&spare)
}
