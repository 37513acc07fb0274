//! Migrates the benches' folders that the release itself wrote.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use redb::ReadableDatabase;
use tempfile::TempDir;

use super::*;
use crate::journal::test_disk::TestDisk;
use crate::journal::{DATABASE, Journal};

/// The first bench of each archive of format 2.
fn released_journals() -> Vec<TestDisk> {
    let archives = Path::new(env!("CARGO_MANIFEST_DIR")).join("../cli/tests/formats");
    let mut disks = Vec::new();
    for archive in fs::read_dir(archives).unwrap().map(Result::unwrap) {
        let name = archive.file_name().into_string().unwrap();
        if !name.starts_with('2') {
            continue;
        }
        let (scratch, disk) = (TempDir::new().unwrap(), TestDisk::default());
        let mut tar = Command::new("tar");
        tar.arg("-xf").arg(archive.path()).arg("lab/b1/data");
        assert!(tar.current_dir(&scratch).status().unwrap().success());
        for name in [DATABASE, LOG_FILES[0], LOG_FILES[1]] {
            let bytes = fs::read(scratch.path().join("lab/b1/data").join(name)).unwrap();
            disk.create(name).unwrap();
            disk.edit(name, |file| *file = bytes);
        }
        disks.push(disk);
    }
    assert!(!disks.is_empty());
    disks
}

fn old_fact<T: DeserializeOwned>(disk: &TestDisk, name: &str) -> Option<T> {
    let (database, _) = disk.after_power_cut().open_database().unwrap();
    fact(&database.begin_read().unwrap(), name).unwrap()
}

/// Logs three more groups as the release would have, each with a ledger of its own. Returns where
/// they begin.
fn log_more(disk: &TestDisk) -> Vec<usize> {
    let chain = old_fact::<Genesis>(disk, GENESIS).unwrap().digest();
    let (mut newest, mut places) = (old_fact(disk, "indexed").unwrap_or(0), Vec::new());
    disk.edit(LOG_FILES[0], |log| {
        let mut end = 0;
        while let Some((group, rest)) = take_group(&log[end..], chain) {
            (newest, end) = (group.number.max(newest), log.len() - rest.len());
        }
        for n in 1..=3 {
            let device = format!("mhs://demo/b1/former{n}").parse().unwrap();
            let group = OldGroup {
                number: newest + n,
                running_ms: 1 << 30,
                records: vec![OldRecord::Checkpoint],
                ledgers: vec![(device, "{}".to_owned())],
            };
            let payload = postcard::to_stdvec(&group).unwrap();
            let checksum = crc32fast::hash(&[&chain.0[..], &payload].concat());
            let header = [payload.len() as u32, checksum].map(u32::to_le_bytes);
            let frame = [&header.concat()[..], &payload].concat();
            log[end..][..frame.len()].copy_from_slice(&frame);
            places.push(end);
            end += frame.len();
        }
    });
    places
}

/// All that a bench would start from, once every byte of it has been checked.
async fn contents(disk: &TestDisk, genesis: &Genesis) -> (String, Vec<String>) {
    let (journal, recovered) = Journal::open(disk.opener(), genesis.clone()).unwrap();
    journal.scrub(Duration::ZERO).await.unwrap();
    assert_eq!(
        (journal.incident(), journal.damaged_artifacts()),
        (None, vec![])
    );
    assert!(
        recovered
            .bench
            .ledgers
            .contains_key("mhs://demo/b1/former3")
    );
    let chain = journal.read(|view| view.after(0, usize::MAX, usize::MAX));
    let (mut head, mut receipts) = (genesis.head(), Vec::new());
    for chained in chain.await.unwrap() {
        assert_eq!(head.append(&chained.body), chained.link);
        let receipt = chained.recorded().unwrap().receipt;
        let outcome = journal.outcome(&receipt.device_id, receipt.command_id);
        receipts.push(format!("{:?}", outcome.await.unwrap().map(|it| it.raw)));
    }
    assert_eq!(
        (head, receipts.is_empty()),
        (*journal.head().borrow(), false)
    );
    (
        format!("{:?} {:?}", recovered.continuity, recovered.bench),
        receipts,
    )
}

#[tokio::test]
async fn a_power_cut_at_any_step_of_the_migration_loses_nothing() {
    for disk in released_journals() {
        log_more(&disk);
        let (old, genesis) = (
            disk.after_power_cut(),
            old_fact::<Genesis>(&disk, GENESIS).unwrap(),
        );
        let cuts = disk.power_cuts_during(|| drop(Journal::open(disk.opener(), genesis.clone())));
        let whole = contents(&old.after_power_cut(), &genesis).await;
        assert!(cuts.len() > 10);
        for cut in cuts {
            // For as long as the release would take the stamp, it finds its own log beside it.
            if old_fact(&cut, "format") == Some(2) {
                assert!(LOG_FILES.iter().all(|it| cut.bytes(it) == old.bytes(it)));
            }
            assert_eq!(contents(&cut, &genesis).await, whole);
        }
    }
}

#[test]
fn damage_inside_an_old_log_is_found_and_later_frames_are_kept() {
    let disk = released_journals().remove(0);
    let (places, genesis) = (log_more(&disk), old_fact(&disk, GENESIS).unwrap());
    disk.edit(LOG_FILES[0], |log| log[places[1]] ^= 4);
    let (journal, recovered) = Journal::open(disk.opener(), genesis).unwrap();
    assert!(
        journal
            .incident()
            .unwrap()
            .message
            .starts_with(LOG_FILES[0])
    );
    assert!(recovered.bench.is_damaged);
    assert!(
        recovered
            .bench
            .ledgers
            .contains_key("mhs://demo/b1/former3")
    );
}
