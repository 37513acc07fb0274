//! The index on a real disk, against a plain reading of the same receipts.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use fabric_schemas::chain::Head;
use fabric_schemas::{CommandId, DeviceId, Digest, ReceiptId, Timestamp};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::index::MARK_KEY;
use super::walk::MAX_STEPS;
use super::*;
use crate::tests::harm::{Image, harm, seeds};

/// Runs by their last `seq`, as in the record, but the oldest can be taken away.
#[derive(Clone, Default)]
struct History(Arc<Mutex<BTreeMap<u64, Run>>>);

impl Runs for History {
    fn after(&self, seq: u64) -> Result<Option<Run>, StoreError> {
        Ok((self.0.lock().range(seq + 1..).next()).map(|(_, run)| run.clone()))
    }

    fn last_seq(&self) -> Result<u64, StoreError> {
        Ok(self.0.lock().keys().next_back().copied().unwrap_or(0))
    }
}

/// Ten a second, but for a bench that ships its receipts ten minutes late.
fn time(seq: u64) -> Timestamp {
    let late_ms = u64::from(seq % 700 == 699) * 600_000;
    Timestamp::from_ms(1_800_000_000_000 + seq * 100 - late_ms)
}

fn command(seq: u64) -> CommandId {
    CommandId::from_u128(u128::from(time(seq).as_ms()) << 80 | u128::from(seq))
}

fn device(seq: u64) -> &'static str {
    match seq {
        40 | 300 => "mhs://f/b2/rare",
        _ => ["mhs://f/b1/psu", "mhs://f/b1/pump"][seq as usize % 2],
    }
}

fn body(seq: u64) -> String {
    let status = ["failed", "unknown", "completed"][(seq as usize % 97).min(2)];
    let labels = json!({"run": (seq / 100).to_string(), "well": (seq % 7).to_string()});
    let receipt = json!({
        "device_id": device(seq), "command_id": command(seq), "accepted_at": time(seq),
        "capability_id": format!("cap.c{}.v1", seq % 3), "status": status,
        "principal": {"id": format!("agent:{}", seq % 5)},
        "x-vendor": {"fabric": {"labels": labels}},
    });
    receipt.to_string()
}

impl History {
    fn of(genesis: &str, last_seq: u64) -> Self {
        let (history, digest) = (Self::default(), Digest::of_bytes(genesis.as_bytes()));
        let mut end = Head { seq: 0, digest };
        while end.seq < last_seq {
            let (after, last) = (end, (end.seq + 1 + end.seq % 37).min(last_seq));
            let receipts = (after.seq + 1..=last).map(|seq| {
                let body = body(seq);
                end.append(&body);
                (ReceiptId::from_u128(seq.into()), body)
            });
            let receipts = receipts.collect();
            let (bench, stop_id) = (None, None);
            let run = Run {
                after,
                end,
                receipts,
                bench,
                stop_id,
                at: Default::default(),
                attachments: Vec::new(),
            };
            history.0.lock().insert(end.seq, run);
        }
        history
    }
}

/// Whether the receipt with this `seq` meets a query.
type Fits = fn(u64) -> bool;

struct Rig {
    keeper: Keeper<History>,
    search: Search,
    history: History,
}

impl Rig {
    fn new(history: &History, folder: &TempDir) -> Self {
        let (search, history) = (Search::default(), history.clone());
        let keeper = Keeper::new(search.clone(), history.clone(), folder.path());
        Self {
            keeper,
            search,
            history,
        }
    }

    /// Works until nothing is left. Returns the faults on the way.
    fn settle(&mut self) -> String {
        self.keeper.pruned_at = None;
        let steps = (0..1000).map(|_| self.keeper.step());
        let steps = steps.take_while(|step| !matches!(step, Ok(false)));
        (steps.filter_map(Result::err).map(|it| it.to_string())).collect()
    }

    /// Every match, and the steps that all pages took.
    fn find(&self, query: Value, sight: Sight<'_>) -> (Vec<u64>, usize) {
        let query = SearchEvidence::deserialize(query).unwrap();
        let (mut top, mut found, mut steps) = (self.history.last_seq().ok(), Vec::new(), 0);
        while let Some(from) = top {
            let page = self
                .search
                .page(&self.history, &query, sight, from)
                .unwrap();
            assert!(page.cursor < top && page.steps < MAX_STEPS + 64);
            for receipt in &page.receipts {
                let receipt: Value = serde_json::from_str(receipt.get()).unwrap();
                let seq = receipt["evidence"]["seq"].as_u64().unwrap();
                assert_eq!(receipt["command_id"], json!(command(seq)));
                found.push(seq);
            }
            (top, steps) = (page.cursor, steps + page.steps);
        }
        (found, steps)
    }

    #[track_caller]
    fn assert_finds_exactly(&self) {
        let first = self.history.first_seq().unwrap().unwrap();
        let all = || (first..=self.history.last_seq().unwrap()).rev();
        let cases: [(Value, Fits); 9] = [
            (json!({"limit": 1000}), |_| true),
            (json!({"labels": {"run": "7"}, "limit": 9}), |n| {
                n / 100 == 7
            }),
            (json!({"labels": {"run": "12", "well": "3"}}), |n| {
                n / 100 == 12 && n % 7 == 3
            }),
            (json!({"labels": {"run": "none"}}), |_| false),
            (json!({"device_id": device(40)}), |n| {
                device(n) == device(40)
            }),
            (
                json!({"principal": "agent:2", "capability_id": "cap.c1.v1"}),
                |n| n % 15 == 7,
            ),
            (json!({"statuses": ["failed", "unknown"]}), |n| n % 97 < 2),
            (json!({"command_id": command(1024)}), |n| n == 1024),
            (json!({"since": time(250), "until": time(1030)}), |n| {
                (time(250)..time(1030)).contains(&time(n))
            }),
        ];
        for (query, fits) in cases {
            let expected: Vec<_> = all().filter(|seq| fits(*seq)).collect();
            assert_eq!(self.find(query.clone(), &|_| true).0, expected, "{query}");
        }
        let seen: Vec<_> = all().filter(|seq| device(*seq) != device(1)).collect();
        assert_eq!(self.find(json!({}), &|id| *id != device(1)).0, seen);
    }

    fn newest(&self) -> Page {
        let (query, top) = (SearchEvidence::default(), self.history.last_seq().unwrap());
        (self.search.page(&self.history, &query, &|_| true, top)).unwrap()
    }
}

#[test]
fn a_search_finds_the_same_with_no_index_half_an_index_and_all() {
    let folder = TempDir::new().unwrap();
    let mut rig = Rig::new(&History::of("f", 4200), &folder);
    assert_eq!(rig.newest().indexed_seq, None);
    rig.assert_finds_exactly();
    (0..4).for_each(|_| assert!(rig.keeper.step().unwrap()));
    assert_eq!(rig.newest().indexed_seq, Some(768));
    rig.assert_finds_exactly();
    assert_eq!(rig.settle(), "");
    assert_eq!(rig.newest().indexed_seq, Some(4096));
    rig.assert_finds_exactly();
}

#[test]
fn a_look_up_takes_no_more_steps_in_a_longer_history() {
    let steps = |blocks: u64| {
        let folder = TempDir::new().unwrap();
        let mut rig = Rig::new(&History::of("f", blocks * 256), &folder);
        rig.settle();
        let rare: Sight = &|id: &DeviceId| *id == device(40);
        let timed = rig.find(json!({"since": time(20), "until": time(30)}), &|_| true);
        // The tree of spans is climbed, and each late receipt opens one more block.
        assert!(timed.0.len() == 10 && timed.1 < 150, "{timed:?}");
        [
            rig.find(json!({"labels": {"run": "1"}}), &|_| true),
            rig.find(json!({"device_id": device(40)}), &|_| true),
            rig.find(json!({"command_id": command(500)}), &|_| true),
            rig.find(json!({"principal": "nobody"}), &|_| true),
            rig.find(json!({}), rare),
        ]
    };
    let short = steps(16);
    assert_eq!(short, steps(64));
    assert!(short.iter().all(|(found, steps)| *steps < found.len() + 8));
}

#[test]
fn an_index_that_does_not_fit_its_record_is_rebuilt() {
    let folder = TempDir::new().unwrap();
    let reopen = |genesis, last_seq| {
        let mut rig = Rig::new(&History::of(genesis, last_seq), &folder);
        let faults = rig.settle();
        assert_eq!(rig.newest().indexed_seq, Some(last_seq / 256 * 256));
        rig.assert_finds_exactly();
        rig.keeper.close();
        faults
    };
    let path = folder.path().join("search-index");
    // sled's own threads may hold its lock for a moment after it is dropped.
    let unlocked = || fs::File::open(path.join("db")).unwrap().lock().unwrap();
    let tamper = |edit: fn(&sled::Db)| {
        unlocked();
        let tree = sled::open(&path).unwrap();
        edit(&tree);
        tree.flush().unwrap();
        drop(tree);
        unlocked();
    };
    assert_eq!(reopen("f", 600), "");
    unlocked();
    assert_eq!(reopen("f", 1100), "");
    unlocked();
    assert!(reopen("f", 800).contains("ahead of this record"));
    unlocked();
    assert!(reopen("other", 1100).contains("of another"));
    tamper(|tree| drop(tree.insert(MARK_KEY, &[99]).unwrap()));
    assert!(reopen("other", 1100).contains("another format"));
    tamper(|tree| drop(tree.pop_max().unwrap().unwrap()));
    assert!(reopen("other", 1100).contains("is damaged"));
    unlocked();
    fs::write(path.join("db"), vec![0xa5; 600_000]).unwrap();
    reopen("other", 1100);
}

#[test]
fn harm_to_the_index_changes_no_result() {
    let (history, folder) = (History::of("f", 520), TempDir::new().unwrap());
    let mut rig = Rig::new(&history, &folder);
    rig.settle();
    rig.keeper.close();
    // sled's own threads may hold its lock for a moment after it is dropped.
    let db = fs::File::open(folder.path().join("search-index/db"));
    db.unwrap().lock().unwrap();
    let image = Image::of(folder.path());

    let mut rebuilt = 0;
    for seed in seeds(8) {
        let (mut random, folder) = (fastrand::Rng::with_seed(seed), image.unpack());
        let path = folder.path().join(random.choice(image.0.keys()).unwrap());
        let mut rig = Rig::new(&history, &folder);
        if random.bool() {
            rig.settle();
        }
        if path.exists() {
            println!("seed {seed}, {path:?}: {}", harm(&path, &mut random));
        }
        rebuilt += usize::from(!rig.settle().is_empty());
        rig.assert_finds_exactly();
        assert_eq!(rig.newest().indexed_seq, Some(512));
        rig.keeper.close();
    }
    println!("{rebuilt} of {} were thrown away", seeds(8).count());
}

#[test]
fn a_fault_in_a_search_costs_only_the_index() {
    let folder = TempDir::new().unwrap();
    let mut rig = Rig::new(&History::of("f", 1100), &folder);
    rig.settle();
    let condemned = (rig.search.0.read().as_ref()).map(|it| it.fault.set("torn".to_owned()));
    assert_eq!((condemned, rig.newest().indexed_seq), (Some(Ok(())), None));
    rig.assert_finds_exactly();
    assert_eq!(rig.settle(), "torn");
    assert_eq!(rig.newest().indexed_seq, Some(1024));
}

#[test]
fn the_index_follows_the_record_as_its_oldest_runs_leave() {
    let (folder, history) = (TempDir::new().unwrap(), History::of("f", 2100));
    let mut rig = Rig::new(&history, &folder);
    rig.settle();
    history.0.lock().retain(|last, _| *last > 730);
    let first_seq = history.first_seq().unwrap();
    assert!(first_seq > Some(513) && rig.newest().first_seq == first_seq);
    rig.assert_finds_exactly();

    assert_eq!(rig.settle(), "");
    rig.assert_finds_exactly();
    let search = rig.search.0.read();
    let index = search.as_ref().unwrap();
    let rare = facts::Term::device(&DeviceId::literal(device(40)));
    assert!(index.posting(rare, 9).unwrap().is_none() && index.columns(1).unwrap().is_none());
    assert!(index.mark().first_seq == 513 && index.columns(2).unwrap().is_some());

    let elsewhere = TempDir::new().unwrap();
    let mut late_joiner = Rig::new(&history, &elsewhere);
    assert_eq!(late_joiner.settle(), "");
    assert_eq!(late_joiner.newest().indexed_seq, Some(2048));
    late_joiner.assert_finds_exactly();
}
