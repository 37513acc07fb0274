use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use redb::{Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition};
use tempfile::TempDir;

use super::*;
use crate::frame::FrameError;
use crate::header::{HEADER_BYTES, NOTE_BYTES, NOTE_OFFSET};

const ROWS: TableDefinition<&str, u64> = TableDefinition::new("rows");
/// So that every read reaches the file.
const NO_CACHE: usize = 0;

fn insert(database: &Database, key: &str) {
    let transaction = database.begin_write().unwrap();
    let mut rows = transaction.open_table(ROWS).unwrap();
    rows.insert(key, 1).unwrap();
    drop(rows);
    transaction.commit().unwrap();
}

fn has(database: &Database, key: &str) -> Result<bool, redb::Error> {
    let rows = database.begin_read()?.open_table(ROWS)?;
    Ok(rows.get(key)?.is_some())
}

/// An open database of two commits.
fn database() -> (TempDir, PathBuf, Database, Checker) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("test.redb");
    let (database, checker) = create_database(NO_CACHE, &path).unwrap();
    insert(&database, "older");
    insert(&database, "newest");
    (folder, path, database, checker)
}

fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(bytes, offset).unwrap();
}

fn flip_in_key(path: &Path, key: &str) {
    let bytes = fs::read(path).unwrap();
    let at = bytes.windows(key.len()).position(|it| it == key.as_bytes());
    let at = at.unwrap();
    overwrite(path, at as u64, &[bytes[at] ^ 1]);
}

fn scrub(checker: &Checker) -> Result<(), Damage> {
    let mut next = Some(0);
    while let Some(offset) = next {
        next = checker.scrub(offset, 8192)?;
    }
    Ok(())
}

#[test]
fn a_row_cannot_vanish_from_an_open_database() {
    let (_folder, path, database, checker) = database();
    flip_in_key(&path, "newest");
    assert!(has(&database, "newest").is_err());
    assert_eq!(checker.damage().unwrap().file, path);
}

#[test]
fn a_scrub_finds_a_flipped_bit_a_short_file_and_a_deleted_one() {
    let harms: [fn(&Path); 4] = [
        |path| flip_in_key(path, "newest"),
        |path| overwrite(path, 0, &[0; 512]),
        |path| fs::write(path, &fs::read(path).unwrap()[..4096]).unwrap(),
        |path| fs::remove_file(path).unwrap(),
    ];
    for harm in harms {
        let (_folder, path, _database, checker) = database();
        assert_eq!(scrub(&checker), Ok(()));
        harm(&path);
        assert_eq!(scrub(&checker).unwrap_err().file, path);
    }
}

#[test]
fn a_scrub_takes_no_write_for_damage() {
    let (_folder, _, database, checker) = database();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..100).for_each(|n| insert(&database, &"k".repeat(n * 99))));
        while !writer.is_finished() {
            assert_eq!(scrub(&checker), Ok(()));
        }
    });
}

#[test]
fn damage_to_the_newest_commit_is_told_from_a_torn_write() {
    let folder = TempDir::new().unwrap();
    let [path, copy] = ["test.redb", "copy.redb"].map(|name| folder.path().join(name));
    // With a cache, nothing is written after a commit, so the pages of the one before survive.
    let (crashed, _) = create_database(1 << 20, &path).unwrap();
    insert(&crashed, "older");
    insert(&crashed, "newest");
    flip_in_key(&path, "newest");
    fs::copy(&path, &copy).unwrap();
    for _each_start in 0..2 {
        let opened = open_database(NO_CACHE, &copy);
        assert!(matches!(opened, Err(OpenError::Damaged(_))));
    }

    // A commit that was torn was never synced, and so never noted.
    fs::copy(&path, &copy).unwrap();
    overwrite(&copy, NOTE_OFFSET, &[0; NOTE_BYTES]);
    let (database, _) = open_database(NO_CACHE, &copy).unwrap();
    assert!(has(&database, "older").unwrap() && !has(&database, "newest").unwrap());
}

#[test]
fn no_flip_in_the_header_undoes_a_commit() {
    let (folder, path, _crashed, _) = database();
    let (copy, sound) = (folder.path().join("copy.redb"), fs::read(path).unwrap());
    let flags = (0..8).map(|bit| (9, bit));
    for (byte, bit) in flags.chain((0..HEADER_BYTES).step_by(4).map(|byte| (byte, 0))) {
        fs::write(&copy, &sound).unwrap();
        overwrite(&copy, byte as u64, &[sound[byte] ^ (1 << bit)]);
        match open_database(NO_CACHE, &copy) {
            Ok((database, _)) => assert!(has(&database, "newest").unwrap(), "byte {byte}"),
            Err(error) => assert!(matches!(error, OpenError::Damaged(_)), "{byte}: {error}"),
        }
    }
}

#[test]
fn a_missing_or_empty_file_is_damage_and_one_in_use_is_not() {
    let (folder, path, _database, _) = database();
    let in_use = open_database(NO_CACHE, &path).unwrap_err();
    assert!(matches!(
        in_use,
        OpenError::Database(DatabaseError::DatabaseAlreadyOpen)
    ));
    let other = folder.path().join("other.redb");
    let missing = open_database(NO_CACHE, &other);
    assert!(matches!(missing, Err(OpenError::Damaged(_))));
    fs::write(&other, "").unwrap();
    let empty = create_database(NO_CACHE, &other);
    assert!(matches!(empty, Err(OpenError::Damaged(_))));
}

#[test]
fn a_frame_tells_every_flip_from_every_cut() {
    let sound = frame::encode(7, b"payload");
    let followed = [&sound[..], b"next"].concat();
    let (read, rest) = frame::decode(&followed).unwrap();
    assert_eq!((read.version, read.payload), (7, &b"payload"[..]));
    assert_eq!(rest, b"next");
    for length in 0..sound.len() {
        assert_eq!(frame::decode(&sound[..length]), Err(FrameError::CutShort));
    }
    for bit in 0..sound.len() * 8 {
        let mut flipped = sound.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert_ne!(frame::decode(&flipped).unwrap_err(), FrameError::CutShort);
    }
    assert_eq!(frame::decode(&[0; 64]), Err(FrameError::BadHeader));
}
