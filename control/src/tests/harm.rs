//! What bad disks do to files, chosen by a seed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

const SECTOR_BYTES: usize = 512;

/// `DAMAGE_TRIALS` sets how many there are, and `DAMAGE_SEED` the first.
pub fn seeds(by_default: u64) -> Range<u64> {
    let setting = |name| Some(std::env::var(name).ok()?.parse::<u64>().unwrap());
    let first = setting("DAMAGE_SEED").unwrap_or(0);
    first..first + setting("DAMAGE_TRIALS").unwrap_or(by_default)
}

/// Flips a bit, zeroes a sector, cuts the file short or deletes it. Says which.
pub fn harm(path: &Path, random: &mut Rng) -> String {
    let bytes = fs::read(path).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    // Most of a database's file was never written, and harm there would prove little.
    let sectors = bytes.chunks(SECTOR_BYTES).enumerate();
    let written = sectors.filter(|(_, sector)| **sector != [0; SECTOR_BYTES][..sector.len()]);
    let (number, sector) = random.choice(written.collect::<Vec<_>>()).unwrap();
    let start = number * SECTOR_BYTES;
    let at = start + random.usize(..sector.len());
    match random.u8(..10) {
        0..6 => {
            let flipped = bytes[at] ^ (1 << random.u8(..8));
            file.write_all_at(&[flipped], at as u64).unwrap();
            format!("a bit flipped at {at}")
        }
        6..8 => {
            file.write_all_at(&vec![0; sector.len()], start as u64)
                .unwrap();
            format!("a sector zeroed at {start}")
        }
        8 => {
            let length = [0, start / 4096 * 4096, at][random.usize(..3)];
            file.set_len(length as u64).unwrap();
            format!("cut to {length} bytes")
        }
        _ => {
            fs::remove_file(path).unwrap();
            "deleted".to_owned()
        }
    }
}

/// Flips a bit in every copy of `text`.
pub fn flip_in(path: &Path, text: &str) {
    let bytes = fs::read(path).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    let copies = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(text.as_bytes()));
    let flipped = copies.map(|at| file.write_all_at(&[bytes[at] ^ 1], at as u64).unwrap());
    assert!(flipped.count() > 0, "{} lacks {text}", path.display());
}

/// A folder's files that are not empty, by their paths within it.
pub struct Image(pub BTreeMap<PathBuf, Vec<u8>>);

impl Image {
    pub fn of(folder: &Path) -> Self {
        let (mut files, mut folders) = (BTreeMap::new(), vec![folder.to_owned()]);
        while let Some(next) = folders.pop() {
            for path in fs::read_dir(next).unwrap().map(|it| it.unwrap().path()) {
                if path.is_dir() {
                    folders.push(path);
                } else {
                    let name = path.strip_prefix(folder).unwrap().to_owned();
                    files.insert(name, fs::read(path).unwrap());
                }
            }
        }
        files.retain(|_, bytes| !bytes.is_empty());
        Self(files)
    }

    pub fn unpack(&self) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in &self.0 {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        folder
    }
}
