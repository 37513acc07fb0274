//! The history of readings: Parquet files, a bench's store of them, and the queries over both.
//!
//! A bench appends samples to a log in its [`Store`], and from time to time closes them as one
//! [`file`]. Members copy those. A [`Collector`] puts one field's answer together, from however many
//! files and stores. Everything here blocks, and takes the time as an argument.

mod collector;
pub mod file;
mod store;
mod table;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use self::collector::Collector;
pub use self::store::{Field, Limits, Row, Snapshot, Store};
pub use self::table::{Cell, Entry, Series, Table};

/// History leaves a tenth of a disk to the journal or the record, but no more than this.
const MOST_RESERVE_BYTES: u64 = 1024 * 1024 * 1024;

/// How many bytes history may still take on the disk of this folder.
pub fn room_in(folder: &Path) -> u64 {
    let Ok(disk) = nix::sys::statvfs::statvfs(folder) else {
        // The write will fail by itself, and name the cause.
        return u64::MAX;
    };
    let bytes = |blocks| u128::from(blocks) * u128::from(disk.fragment_size());
    let reserve = (bytes(disk.blocks()) / 10).min(MOST_RESERVE_BYTES.into());
    u64::try_from(bytes(disk.blocks_available()).saturating_sub(reserve)).unwrap_or(u64::MAX)
}
