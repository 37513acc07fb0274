//! Finding a facility's secrets where an adapter could otherwise read them.
//!
//! A bench names its own. But `up` puts a whole facility in any folder that its user likes, so a
//! folder that a manifest declares may hold tokens, members' data and other benches.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use fabric_confine::installation::entries;
use fabric_source::Source;
use serde_json::Value;

/// Every process's data folder has one of these.
const IN_DATA_FOLDER: [&str; 2] = ["identity.key", "identity.json"];
/// The folder of `init` or `up` has one of these.
const IN_FACILITY_FOLDER: [&str; 3] = ["operator.token", "up.toml", "control.toml"];
const SECRET_ENDINGS: [&str; 5] = ["backup", "join", "key", NOTIFIER_ENDING, "token"];
/// Of the passwords and URLs with which members notify. No file says where those are.
const NOTIFIER_ENDING: &str = "secret";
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
    let mut found = Vec::new();
    for root in open {
        search_beneath(root, &mut folders, &mut found);
    }
    for folder in folders {
        found.extend(named_in_configurations(&folder));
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
            found.extend(named_in_configurations(&path));
        } else if is_one_of(path.extension(), &SECRET_ENDINGS) {
            found.push(path);
        }
    }
    found
}

/// What a bench or a member that is configured in `folder` keeps private, wherever that lies.
fn named_in_configurations(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let paths = CONFIGURATIONS.map(|name| folder.join(name));
    for path in paths.iter().filter(|it| it.is_file()) {
        let source = Source::read(path, File::open(path));
        let file: Value = source.and_then(|it| it.parse()).unwrap_or_default();
        let devices = file["device"].as_array().into_iter().flatten();
        let of_devices = devices.map(|it| &it["credentials"]["secret_file"]);
        let own = [
            &file["data_dir"],
            &file["site_limits"],
            &file["api"]["tls"]["key"],
        ];
        let written = of_devices.chain(own).filter_map(Value::as_str);
        found.extend(written.map(|it| folder.join(it)));
    }
    found
}

/// Notes `root` and the folders beneath it, and the notifiers' secrets that are in those.
fn search_beneath(root: &Path, folders: &mut BTreeSet<PathBuf>, secrets: &mut Vec<PathBuf>) {
    let mut room = MAX_ENTRIES;
    let mut waiting = VecDeque::from([(root.to_owned(), 0)]);
    while let Some((folder, depth)) = waiting.pop_front() {
        if depth < MAX_DEPTH {
            let inside = fs::read_dir(&folder).into_iter().flatten().flatten();
            for entry in inside.take(room) {
                room -= 1;
                let path = entry.path();
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    waiting.push_back((path, depth + 1));
                } else if is_one_of(path.extension(), &[NOTIFIER_ENDING]) {
                    secrets.push(path);
                }
            }
        }
        folders.insert(folder);
    }
}

/// The keys in a manifest's folder. With the one that signed it, an adapter could sign itself anew.
pub fn keys_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(folder).filter(|path| is_one_of(path.extension(), &["key", NOTIFIER_ENDING]))
}
