//! Whether the data folder takes writes, has room, and keeps what is synced.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::statvfs::statvfs;

use crate::finding::{Check, Finding, Level};

const MIB: u64 = 1 << 20;
/// The stores grow in steps, and a step that fails refuses commands.
const LEAST_ROOM_BYTES: u64 = 64 * MIB;
const AMPLE_ROOM_BYTES: u64 = 1024 * MIB;
/// Every command waits for two syncs.
const SLOW_SYNC: Duration = Duration::from_millis(250);
const SYNCS: usize = 3;

pub fn check(data_dir: &Path) -> Vec<Finding> {
    // The first start creates the folder, in the nearest one that exists.
    let folder = data_dir.ancestors().find(|folder| folder.exists());
    let folder = folder.unwrap_or(data_dir);
    let written = match fastest_sync(folder) {
        Ok(took) => judge_sync(folder, took),
        Err(error) => Check::Disks.problem(
            format!("cannot write in {}: {}", folder.display(), error.kind()),
            "Make `data_dir` a folder that the process's user owns, on a writable disk with room.",
        ),
    };
    let others = [check_room(folder), check_kind(folder)];
    [written]
        .into_iter()
        .chain(others.into_iter().flatten())
        .collect()
}

/// The file has no name, so nothing is left behind.
fn fastest_sync(folder: &Path) -> io::Result<Duration> {
    let (mut file, mut fastest) = (tempfile::tempfile_in(folder)?, Duration::MAX);
    for _ in 0..SYNCS {
        let began = Instant::now();
        file.write_all(&[0; 4096])?;
        file.sync_data()?;
        fastest = fastest.min(began.elapsed());
    }
    Ok(fastest)
}

fn judge_sync(folder: &Path, took: Duration) -> Finding {
    let message = format!("a write to {} is synced in {took:.1?}", folder.display());
    match took < SLOW_SYNC {
        true => Check::Disks.ok(message),
        false => Check::Disks.warning(message, "Commands wait for it. Use a faster or idler disk."),
    }
}

fn check_room(folder: &Path) -> Option<Finding> {
    let disk = statvfs(folder).ok()?;
    #[allow(
        clippy::useless_conversion,
        reason = "both are 32 bits wide on some hosts"
    )]
    let free = u64::from(disk.blocks_available()).saturating_mul(disk.fragment_size().into());
    let message = format!("{} MiB are free on its disk", free / MIB);
    let level = match free {
        AMPLE_ROOM_BYTES.. => return Some(Check::Disks.ok(message)),
        LEAST_ROOM_BYTES.. => Level::Warning,
        _ => Level::Problem,
    };
    let remedy =
        "Free some room, but delete nothing in the data folder. A full disk stops commands.";
    Some(Check::Disks.found(level, message, remedy))
}

#[cfg(target_os = "linux")]
fn check_kind(folder: &Path) -> Option<Finding> {
    use nix::sys::statfs::{NFS_SUPER_MAGIC, TMPFS_MAGIC, statfs};

    let harm = match statfs(folder).ok()?.filesystem_type() {
        TMPFS_MAGIC => "is in memory (tmpfs), so a restart of the machine loses it",
        NFS_SUPER_MAGIC => "is on NFS, so nothing is recorded while the network is down",
        _ => return None,
    };
    let remedy = "Stop the process, move the folder to a local disk, and change `data_dir`.";
    Some(Check::Disks.warning(format!("{} {harm}", folder.display()), remedy))
}

#[cfg(not(target_os = "linux"))]
fn check_kind(_: &Path) -> Option<Finding> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_sync_is_a_warning() {
        let level = |ms| judge_sync(Path::new("data"), Duration::from_millis(ms)).level;
        assert_eq!((level(20), level(400)), (Level::Ok, Level::Warning));
    }
}
