//! Spare copies of key files. Nobody else holds a process's key, so only a copy can repair it.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{TrustError, key_file};

const FOLDER: &str = "spare";

/// In this form the copy has a checksum, whether or not its original has.
#[derive(Serialize, Deserialize)]
struct Spare {
    text: String,
}

/// None if there is no sound copy.
fn read(dir: &Path, name: &str) -> Option<String> {
    let spare: Spare = key_file::read_json(&dir.join(FOLDER).join(name)).ok()??;
    Some(spare.text)
}

/// Copies a file that is known to be sound. This also repairs a damaged copy.
pub fn keep(dir: &Path, name: &str) -> Result<(), TrustError> {
    match key_file::read(&dir.join(name))? {
        Some(text) if read(dir, name).as_ref() != Some(&text) => {
            key_file::write_json(&dir.join(FOLDER), name, &Spare { text })
        }
        _ => Ok(()),
    }
}

/// Puts the copy in the place of a file that is missing or differs from it, and keeps that file as
/// `NAME.damaged`. True if it did.
pub fn restore(dir: &Path, name: &str) -> Result<bool, TrustError> {
    let path = dir.join(name);
    let found = fs::read(&path).ok();
    let differs = |text: &String| found.as_deref() != Some(text.as_bytes());
    let Some(text) = read(dir, name).filter(differs) else {
        return Ok(false);
    };
    let _unless_it_is_missing = fs::rename(&path, dir.join(format!("{name}.damaged")));
    key_file::write(dir, name, &text)?;
    tracing::warn!(file = %path.display(), "a damaged file has been put back from its spare copy");
    Ok(true)
}

pub fn exists(dir: &Path, name: &str) -> bool {
    read(dir, name).is_some()
}

/// For a file that is about to be replaced on purpose.
pub fn forget(dir: &Path, name: &str) -> Result<(), TrustError> {
    match exists(dir, name) {
        true => key_file::write(&dir.join(FOLDER), name, ""),
        false => Ok(()),
    }
}
