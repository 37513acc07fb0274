//! Finding a facility's secrets where an adapter could otherwise read them.
//!
//! A bench names its own. But `up` puts a whole facility in any folder that its user likes, so a
//! folder that a manifest declares may hold tokens, members' data and other benches.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use fabric_confine::installation::entries;

/// Every process's data folder has one of these.
const IN_DATA_FOLDER: [&str; 2] = ["identity.key", "identity.json"];
/// The folder of `init` or `up` has one of these.
const IN_FACILITY_FOLDER: [&str; 3] = ["operator.token", "up.toml", "control.toml"];
const SECRET_ENDINGS: [&str; 4] = ["backup", "join", "key", "token"];
const CONFIGURATIONS: [&str; 3] = ["bench.toml", "control.toml", "facility.json"];
/// Enough for `PROJECT/lab/b1/data`.
const MAX_DEPTH: usize = 3;
/// For each folder that is searched. The nearest entries come first.
const MAX_ENTRIES: usize = 10_000;

fn has_any(folder: &Path, names: &[&str]) -> bool {
    names.iter().any(|name| folder.join(name).exists())
}

fn is_one_of(name: Option<&OsStr>, names: &[&str]) -> bool {
    name.is_some_and(|name| names.iter().any(|it| name == *it))
}

/// The secrets of the facility whose folder `path` is in, if there is one.
pub fn around(path: &Path) -> Vec<PathBuf> {
    let above = path.ancestors().take(MAX_DEPTH + 1);
    let facilities = above.filter(|it| has_any(it, &IN_FACILITY_FOLDER));
    let mut found: Vec<_> = facilities.flat_map(beneath).collect();
    let data = path.ancestors().filter(|it| has_any(it, &IN_DATA_FOLDER));
    found.extend(data.map(Path::to_owned));
    found
}

pub fn beneath(root: &Path) -> Vec<PathBuf> {
    let (mut found, mut room) = (Vec::new(), MAX_ENTRIES);
    let mut folders = VecDeque::from([(root.to_owned(), 0)]);
    while let Some((folder, depth)) = folders.pop_front() {
        if has_any(&folder, &IN_DATA_FOLDER) {
            found.push(folder);
            continue;
        }
        let is_facility = has_any(&folder, &IN_FACILITY_FOLDER);
        for entry in fs::read_dir(&folder)
            .into_iter()
            .flatten()
            .flatten()
            .take(room)
        {
            room -= 1;
            let path = entry.path();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.extend((depth < MAX_DEPTH).then_some((path, depth + 1)));
            } else if is_one_of(path.file_name(), &CONFIGURATIONS)
                || is_facility && is_one_of(path.extension(), &SECRET_ENDINGS)
            {
                found.push(path);
            }
        }
    }
    found
}

/// The keys in a manifest's folder. With the one that signed it, an adapter could sign itself anew.
pub fn keys_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(folder).filter(|path| is_one_of(path.extension(), &["key"]))
}
