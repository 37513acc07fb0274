//! Where `chaos-tests` may crash a process, fail its disk or move its clock.
//!
//! The machinery exists only in builds with debug assertions, and sleeps there unless
//! [`VARIABLE`] is set. A cargo feature would not do: one member of the workspace that asked for
//! it would put it into a release that was built with `--workspace`.

#[cfg(debug_assertions)]
mod armed;
#[cfg(all(debug_assertions, feature = "database"))]
mod disk;
mod order;

use std::time::SystemTime;

pub use self::order::{CrashPoint, DiskState, Order};

/// Holds the first [`Order`]. The process then takes more from stdin, one a line, and ends with it.
pub const VARIABLE: &str = "LABFABRIC_FAULT_POINTS";
/// On stderr, this and an [`Order`] say that the order has had its effect.
pub const STRUCK: &str = "fault point struck: ";
/// The exit code after a power cut or a crash that was ordered.
pub const EXIT_POWER_CUT: i32 = 86;

/// Starts to take orders, if the environment asks for that. It must come before any other call.
pub fn listen() {
    #[cfg(debug_assertions)]
    armed::listen();
}

/// Marks a place at which the process can be told to lose its power.
#[cfg_attr(not(debug_assertions), expect(unused_variables))]
#[inline]
pub fn reach(point: CrashPoint) {
    #[cfg(debug_assertions)]
    armed::reach(point);
}

/// This host's wall clock.
#[inline]
pub fn wall_clock() -> SystemTime {
    let now = SystemTime::now();
    #[cfg(debug_assertions)]
    let now = armed::shift(now);
    now
}

/// A limit on a store's size. Where faults are ordered it is tiny, so that a short run passes it often.
pub fn size_limit(bytes: u64) -> u64 {
    #[cfg(debug_assertions)]
    if armed::is_listening() {
        return bytes / 256;
    }
    bytes
}

/// Opens a database's file, in which any write may need space.
#[cfg(feature = "database")]
pub fn open_sparse_file(path: &std::path::Path) -> std::io::Result<Box<dyn redb::StorageBackend>> {
    #[cfg(debug_assertions)]
    if armed::is_listening() {
        return Ok(Box::new(disk::Disk::open(path, true)?));
    }
    let file = std::fs::File::options().read(true).write(true).open(path)?;
    Ok(Box::new(redb::backends::FileBackend::new(file)))
}

/// Opens or creates a plain file, on the disk that [`open_sparse_file`] uses. Its user writes every
/// block of it in advance.
#[cfg(feature = "database")]
pub fn create_file(path: &std::path::Path) -> std::io::Result<Box<dyn redb::StorageBackend>> {
    #[cfg(debug_assertions)]
    if armed::is_listening() {
        return Ok(Box::new(disk::Disk::open(path, false)?));
    }
    let mut options = std::fs::File::options();
    let file = options.read(true).write(true).create(true).open(path)?;
    Ok(Box::new(redb::backends::FileBackend::new(file)))
}
