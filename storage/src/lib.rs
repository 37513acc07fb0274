//! Databases and frames that are checked before they are used. Members and benches share them.
//!
//! redb trusts its file. A flipped bit in a key or a branch page makes a row vanish, so a checksum
//! in each value would not be enough. Three checks cover the whole file, and so cover absence too:
//!
//! - Opening verifies redb's own tree of checksums, from the root to every leaf.
//! - From then on, each page that is read must match the checksum that it had then, or had when
//!   it was last written. See `pages`.
//! - Opening never falls back behind a commit that was synced. See `header`.

mod checker;
mod database;
pub mod frame;
mod header;
mod pages;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

pub use self::checker::{Checker, is_bad_sector};
pub use self::database::{OpenError, create_database, open_backend, open_database};

/// A file failed its check, or is missing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is damaged: {problem}", file.display())]
pub struct Damage {
    pub file: PathBuf,
    pub problem: String,
}

impl Damage {
    pub fn new(file: &Path, problem: impl ToString) -> Self {
        Self {
            file: file.to_owned(),
            problem: problem.to_string(),
        }
    }
}
