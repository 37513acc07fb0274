use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use fabric_schemas::Timestamp;
use fabric_schemas::history::{DAY_MS, History, Selection};
use fabric_schemas::manifest::Quality;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::*;

const DEVICE: &str = "mhs://lab/b1/oven";
const START_MS: u64 = 1_800_000_000_000;
const LIMITS: Limits = Limits {
    keep_for: Duration::from_millis(30 * DAY_MS),
    max_bytes: 1 << 30,
    close_after: Duration::from_secs(3600),
    room_in: |folder| u64::from(!folder.join("_full").exists()),
};

fn at(seconds: u64) -> Timestamp {
    Timestamp::from_ms(START_MS + seconds * 1000)
}

fn row(seconds: u64, value: impl Into<Value>) -> Row {
    Row {
        device: DEVICE.into(),
        resource: "chamber".into(),
        at: at(seconds),
        fields: vec![Field {
            name: "temperature".into(),
            unit: Some("Cel".into()),
            period_ms: 5000,
            cell: Cell::of(&value.into()),
            quality: Quality::Good,
        }],
    }
}

fn selection(field: &str, count: u32) -> Selection {
    Selection {
        device_id: DEVICE.parse().unwrap(),
        field: field.into(),
        resource: None,
        since: at(0),
        until: at(100 * 86_400),
        count,
        is_reduced: false,
    }
}

fn open(folder: &TempDir, seconds: u64) -> Store {
    Store::open(folder.path().to_owned(), LIMITS, at(seconds))
}

fn ask(store: &Store, selection: Selection) -> History {
    store
        .snapshot(selection, true)
        .collect()
        .unwrap()
        .0
        .finish()
}

/// Each sample as its second and its value.
fn samples(store: &Store) -> Value {
    let points = ask(store, selection("temperature", 10_000))
        .samples
        .into_iter();
    points
        .map(|it| json!([(it.at.as_ms() - START_MS) / 1000, it.value]))
        .collect()
}

fn only_file(folder: &Path) -> PathBuf {
    fs::read_dir(folder)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path()
}

fn flip(path: &Path, at: impl FnOnce(usize) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let at = at(bytes.len());
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn series(field: &str, resource: &str) -> Series {
    Series {
        device: DEVICE.into(),
        field: field.into(),
        resource: resource.into(),
        unit: (resource == "a").then(|| "V".into()),
    }
}

#[test]
fn every_field_comes_back_from_a_file_as_it_went_in() {
    let (mut random, mut table) = (fastrand::Rng::with_seed(1), Table::default());
    // The second ends with its row group, and the third spans two.
    let lengths = [100, 3996, 5000, 1];
    for (index, length) in lengths.into_iter().enumerate() {
        for resource in ["a", "b"] {
            let entry = |second: u64| Entry {
                at: at(second),
                since: at(second.saturating_sub(random.u64(..3))),
                cell: match random.u8(..4) {
                    0 => Cell::Null,
                    1 => Cell::Flag(random.bool()),
                    2 => Cell::of(&json!(["", "true", "größer"][random.usize(..3)])),
                    _ => Cell::Number(random.f64() - 0.5),
                },
                quality: [Quality::Good, Quality::Uncertain, Quality::Bad][random.usize(..3)],
            };
            table.extend(
                series(&format!("f{index}"), resource),
                (0..length).map(entry),
            );
        }
    }
    let bytes = file::encode(&table).unwrap();
    let described = file::describe(&bytes).unwrap();
    assert_eq!(described.samples, table.samples());
    assert_eq!(Some((described.first, described.last)), table.span());
    for field in ["a", "f0", "f1", "f11", "f2", "f3", "z"] {
        let selection = selection(field, 1);
        let read = file::read(&bytes, &described, &selection).unwrap();
        assert!(read == table.select(&selection), "{field}");
    }
}

#[test]
fn no_flipped_byte_of_a_file_changes_an_answer() {
    let mut table = Table::default();
    let entry = |second| Entry {
        at: at(second),
        since: at(0),
        cell: Cell::Number(second as f64 / 7.0),
        quality: Quality::Good,
    };
    table.extend(series("f", "a"), (0..20).map(entry));
    let sound = file::encode(&table).unwrap();
    let described = file::describe(&sound).unwrap();
    // The magic at its start is not read.
    for place in 4..sound.len() {
        let mut bytes = sound.to_vec();
        bytes[place] ^= 0x10;
        let read = file::read(&Bytes::from(bytes), &described, &selection("f", 1));
        assert!(read.is_err(), "byte {place}");
    }
}

#[test]
fn samples_survive_a_crash_and_the_outage_is_a_gap() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    store.record(row(5, 20.5));
    store.record(row(10, 21.5));
    store.record(row(15, 22.5));
    drop(store);
    let log = fs::File::options()
        .write(true)
        .open(folder.path().join("_open"))
        .unwrap();
    log.set_len(log.metadata().unwrap().len() - 3).unwrap();
    let mut store = open(&folder, 60);
    store.record(row(65, 23.5));
    assert_eq!(
        samples(&store),
        json!([[5, 20.5], [10, 21.5], [15, null], [65, 23.5]])
    );
    assert_eq!(store.recent_loss(), None);
    assert_eq!(store.unrecorded(), []);
}

#[test]
fn an_outage_is_a_gap_even_just_after_a_file_was_closed() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    store.record(row(5, 1));
    store.close().unwrap();
    let mut store = open(&folder, 7 * 86_400);
    store.record(row(7 * 86_400 + 5, 2));
    assert_eq!(samples(&store), json!([[5, 1], [10, null], [604_805, 2]]));
}

#[test]
fn a_field_that_is_no_longer_sampled_ends_in_one_gap() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    store.record(row(5, 1));
    (6..100).for_each(|second| store.tend(at(second)));
    assert_eq!(samples(&store), json!([[5, 1], [10, null]]));
}

#[test]
fn two_samples_of_one_millisecond_are_both_kept_and_in_order() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    store.record(row(5, 1));
    store.record(row(5, 2));
    let kept = ask(&store, selection("temperature", 10)).samples;
    let kept = Vec::from_iter(kept.into_iter().map(|it| (it.at, it.value)));
    let next = at(5).plus(Duration::from_millis(1));
    assert_eq!(kept, [(at(5), json!(1)), (next, json!(2))]);
}

#[test]
fn a_crash_while_a_file_is_closed_doubles_no_sample() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    store.record(row(5, 1));
    let log = fs::read(folder.path().join("_open")).unwrap();
    store.close().unwrap();
    fs::write(folder.path().join("_open"), log).unwrap();
    assert_eq!(samples(&open(&folder, 20)), json!([[5, 1], [10, null]]));
}

#[test]
fn a_damaged_log_loses_only_what_is_damaged_and_says_so() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    (1..=9).for_each(|index| store.record(row(index * 5, index)));
    flip(&folder.path().join("_open"), |length| length / 2);
    for _ in 0..2 {
        let store = open(&folder, 100);
        assert_eq!(samples(&store).as_array().unwrap().len(), 8 + 1);
        assert!(store.recent_loss().unwrap().contains("was damaged"));
    }
    assert_eq!(open(&folder, 2 * 86_400).recent_loss(), None);
}

#[test]
fn a_damaged_file_is_never_served() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    store.record(row(5, 1));
    store.close().unwrap();
    flip(&only_file(&folder.path().join("closed")), |_| 20);
    let digest = store.unrecorded()[0];
    let snapshot = store.snapshot(selection("temperature", 10), true);
    let (answer, covered, unread) = snapshot.collect().unwrap();
    assert_eq!(
        (answer.finish().samples, covered, unread),
        (vec![], vec![], vec![digest])
    );
    assert!(store.read(digest).unwrap().is_none());
    assert!(store.recent_loss().unwrap().contains("damaged"));
}

#[test]
fn a_week_with_no_cluster_is_kept_in_a_file_for_each_hour_and_paged_whole() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    for index in 0..7 * 24 * 2 {
        let mut row = row(index * 1800, index);
        row.fields[0].period_ms = 1_800_000;
        store.record(row);
    }
    assert_eq!(store.unrecorded().len(), 7 * 24 - 1);
    let (mut values, mut page) = (Vec::new(), selection("temperature", 25));
    loop {
        let history = ask(&store, page.clone());
        values.extend(history.samples.into_iter().map(|it| it.value));
        let Some(next) = history.next else { break };
        page.since = next;
    }
    assert_eq!(values, Vec::from_iter((0..7 * 24 * 2).map(Value::from)));
}

#[test]
fn a_spike_outlasts_reduction_however_the_parts_are_merged() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    for index in 0..20 {
        store.record(match index {
            3 => row(index * 5, 120),
            17 => row(index * 5, Value::Null),
            _ => row(index * 5, 20),
        });
        if index == 4 {
            store.close().unwrap();
        }
    }
    let digest = store.unrecorded()[0];
    store.note_recorded(digest);
    store.note_shipped(digest);
    let reduced = Selection {
        until: at(100),
        is_reduced: true,
        ..selection("temperature", 2)
    };
    let mut member = Collector::new(reduced.clone());
    let of_bench = store.snapshot(reduced.clone(), false).collect().unwrap().0;
    member.merge(of_bench.finish()).unwrap();
    let (described, bytes) = store.read(digest).unwrap().unwrap();
    member
        .add(&file::read(&bytes, &described, &reduced).unwrap())
        .unwrap();
    for history in [member.finish(), ask(&store, reduced)] {
        let [first, second] = &history.buckets[..] else {
            panic!("{history:?}")
        };
        assert_eq!(
            (first.min, first.max, first.count),
            (Some(20.0), Some(120.0), 10)
        );
        assert!((first.mean.unwrap() - (20.0 + 100.0 / 9.0)).abs() < 1e-3);
        assert_eq!(
            (second.at, second.mean, second.count, second.gaps),
            (at(50), Some(20.0), 9, 1)
        );
        assert_eq!(history.unit.as_deref(), Some("Cel"));
    }
}

#[test]
fn a_mean_is_over_time_whatever_the_rate_and_wherever_a_file_ends() {
    // 20 for 100 s, then 80 for 100 s under an alarm's faster sampling, an outage, and 50 for 50 s.
    let slow = (0..=100).step_by(5).map(|second| (second, 20));
    let fast = (101..=200).map(|second| (second, 80));
    let later = (900..=950).step_by(5).map(|second| (second, 50));
    let course = Vec::from_iter(slow.chain(fast).chain(later));
    for samples_in_a_file in [1, 7, 1000] {
        let folder = TempDir::new().unwrap();
        let mut store = open(&folder, 0);
        for file in course.chunks(samples_in_a_file) {
            store.close().unwrap();
            for (second, value) in file {
                store.record(row(*second, *value));
            }
        }
        let reduced = Selection {
            is_reduced: true,
            ..selection("temperature", 1)
        };
        let bucket = ask(&store, reduced).buckets.remove(0);
        assert!((bucket.mean.unwrap() - 50.0).abs() < 1e-3, "{bucket:?}");
        assert_eq!((bucket.covered_ms / 1000, bucket.gaps), (250, 1));
    }
}

#[test]
fn a_page_has_a_next_only_if_more_follows_wherever_that_is() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    (1..=3).for_each(|index| store.record(row(index * 5, index)));
    for (limit, next) in [(2, Some(at(10).plus(Duration::from_millis(1)))), (3, None)] {
        let mut member = Collector::new(selection("temperature", limit));
        member
            .merge(ask(&store, selection("temperature", limit)))
            .unwrap();
        let page = member.finish();
        assert_eq!((page.samples.len(), page.next), (limit as usize, next));
    }
}

#[test]
fn samples_in_two_units_are_never_mixed() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    let mut in_kelvin = row(10, 293);
    in_kelvin.fields[0].unit = Some("K".into());
    store.record(row(5, 20));
    store.record(in_kelvin);
    let refused = store.snapshot(selection("temperature", 10), true).collect();
    assert!(refused.err().unwrap().message.contains("one unit"));
}

#[test]
fn a_clock_that_is_set_back_loses_nothing() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 90 * 86_400);
    store.record(row(90 * 86_400, 1));
    store.record(row(5, 2));
    assert_eq!(
        samples(&store),
        json!([[5, 2], [7_776_000, 1], [7_776_000, null]])
    );
    assert_eq!(store.unrecorded().len(), 1);
}

#[test]
fn copies_go_first_and_dropping_anything_else_is_an_alarm() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    for index in 1..=3 {
        store.record(row(index * 5, index));
        store.close().unwrap();
    }
    let files = store.unrecorded();
    files.iter().for_each(|it| store.note_recorded(*it));
    store.note_shipped(files[1]);
    let size = store.read(files[0]).unwrap().unwrap().0.size_bytes;
    let within = |max_bytes| {
        Store::open(
            folder.path().into(),
            Limits {
                max_bytes,
                ..LIMITS
            },
            at(20),
        )
    };
    let store = within(size * 5 / 2);
    assert_eq!(samples(&store), json!([[5, 1], [15, 3], [20, null]]));
    assert_eq!(store.recent_loss(), None);
    let store = within(size * 3 / 2);
    assert_eq!(store.unshipped(), [files[2]]);
    assert!(
        store
            .recent_loss()
            .unwrap()
            .contains("before a member had them")
    );
}

#[test]
fn only_what_a_member_has_expires() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    for index in 1..=2 {
        store.record(row(index * 5, index));
        store.close().unwrap();
    }
    let newer = store.unrecorded()[1];
    store.note_recorded(newer);
    store.note_shipped(newer);
    store.tend(at(31 * 86_400));
    assert_eq!(samples(&store), json!([[5, 1], [15, null]]));
}

#[test]
fn history_leaves_the_last_of_a_disk_to_the_journal() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    store.record(row(5, 1));
    fs::write(folder.path().join("_full"), "").unwrap();
    (2..10).for_each(|index| store.record(row(index * 5, index)));
    assert!(store.recent_loss().unwrap().contains("nearly full"));
    fs::remove_file(folder.path().join("_full")).unwrap();
    store.record(row(50, 10));
    assert_eq!(samples(&store), json!([[5, 1], [10, null], [50, 10]]));
}

#[test]
fn a_file_that_cannot_be_moved_gets_one_receipt_and_still_expires() {
    let folder = TempDir::new().unwrap();
    let mut store = open(&folder, 0);
    store.record(row(1, 20));
    store.close().unwrap();
    for stage in ["recorded", "shipped"] {
        fs::write(folder.path().join(stage), "not a folder").unwrap();
    }
    let digest = store.unrecorded()[0];
    store.note_recorded(digest);
    assert_eq!(
        (store.unrecorded().len(), store.unshipped()),
        (0, vec![digest])
    );
    assert_eq!(samples(&store), json!([[1, 20]]));
    let file = only_file(&folder.path().join("closed"));
    store.note_shipped(digest);
    store.tend(at(31 * 86_400));
    assert!(!file.exists());
}

#[test]
fn an_answer_says_that_samples_of_its_time_were_deleted() {
    let folder = TempDir::new().unwrap();
    let is_whole = |store: &Store, since, with_shipped| {
        let selection = Selection {
            since: at(since),
            ..selection("temperature", 10)
        };
        let snapshot = store.snapshot(selection, with_shipped);
        snapshot.collect().unwrap().0.finish().incomplete.is_empty()
    };
    let mut store = open(&folder, 0);
    store.record(row(1, Value::Null));
    store.close().unwrap();
    let digest = store.unrecorded()[0];
    store.note_recorded(digest);
    store.note_shipped(digest);
    assert!(is_whole(&store, 0, true));

    // A member has what expires.
    let later = 31 * 86_400;
    store.record(row(later, Value::Null));
    store.close().unwrap();
    let store = open(&folder, later);
    assert!(!is_whole(&store, 0, true));
    assert!(is_whole(&store, 2, true) && is_whole(&store, 0, false));

    // None knows of a file that goes before it has a receipt.
    let limits = Limits {
        max_bytes: 1,
        ..LIMITS
    };
    let store = Store::open(folder.path().to_owned(), limits, at(later));
    assert!(!is_whole(&store, 2, false));
    assert!(is_whole(&store, later + 1, false));
}
