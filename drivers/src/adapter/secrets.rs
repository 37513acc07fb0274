//! Finding a facility's secrets where an adapter could otherwise read them.
//!
//! A bench names its own. But `up` puts a whole facility in any folder that its user likes, so a
//! folder that a manifest declares may hold tokens, members' data and other benches.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use fabric_confine::installation::entries;

/// Every process's data folder has one of these.
const IN_DATA_FOLDER: [&str; 2] = ["identity.key", "identity.json"];
/// The folder of `init` or `up` has one of these.
const IN_FACILITY_FOLDER: [&str; 3] = ["operator.token", "up.toml", "control.toml"];
const SECRET_ENDINGS: [&str; 4] = ["backup", "join", "key", "token"];
const CONFIGURATIONS: [&str; 2] = ["bench.toml", "control.toml"];
/// Beside a configuration. A process that is about to join has nothing in its `data` yet.
const OF_A_PROCESS: [&str; 5] = ["bench.toml", "control.toml", "data", "log", "log.previous"];
/// How far a facility's folder may be from a path, upwards or downwards.
const MAX_DEPTH: usize = 3;
/// For each search downwards. The nearest entries come first.
const MAX_ENTRIES: usize = 10_000;

fn has_any(folder: &Path, names: &[&str]) -> bool {
    names.iter().any(|name| folder.join(name).exists())
}

fn is_one_of(name: Option<&OsStr>, names: &[&str]) -> bool {
    name.is_some_and(|name| names.iter().any(|it| name == *it))
}

/// The secrets of facilities that are above one of `paths`, or beneath one of `open`.
pub fn find(paths: &[PathBuf], open: &[PathBuf]) -> Vec<PathBuf> {
    let above = paths
        .iter()
        .flat_map(|it| it.ancestors().take(MAX_DEPTH + 1));
    let mut folders: BTreeSet<_> = above.map(Path::to_owned).collect();
    folders.extend(open.iter().flat_map(|it| folders_beneath(it)));
    let mut found = Vec::new();
    for folder in folders {
        if has_any(&folder, &IN_DATA_FOLDER) {
            found.push(folder);
        } else if has_any(&folder, &IN_FACILITY_FOLDER) {
            found.extend(of_facility(&folder));
        }
    }
    found
}

fn of_facility(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in entries(folder).chain([folder.to_owned()]) {
        if has_any(&path, &CONFIGURATIONS) {
            found.extend(OF_A_PROCESS.map(|name| path.join(name)));
        } else if is_one_of(path.extension(), &SECRET_ENDINGS) {
            found.push(path);
        }
    }
    found
}

/// With `root` itself.
fn folders_beneath(root: &Path) -> Vec<PathBuf> {
    let (mut found, mut room) = (Vec::new(), MAX_ENTRIES);
    let mut waiting = VecDeque::from([(root.to_owned(), 0)]);
    while let Some((folder, depth)) = waiting.pop_front() {
        if depth < MAX_DEPTH {
            let inside = fs::read_dir(&folder).into_iter().flatten().flatten();
            for entry in inside.take(room) {
                room -= 1;
                let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
                waiting.extend(is_folder.then(|| (entry.path(), depth + 1)));
            }
        }
        found.push(folder);
    }
    found
}

/// The keys in a manifest's folder. With the one that signed it, an adapter could sign itself anew.
pub fn keys_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(folder).filter(|path| is_one_of(path.extension(), &["key"]))
}
