//! A facility whose clocks have moved on by months and years.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use fabric_schemas::Timestamp;
use fabric_trust::Identity;

use super::{Operator, acts, count, receipts_in, write};
use crate::harness::{Lab, Running, eventually};

const DAY_MS: u64 = 86_400_000;

impl Operator {
    /// Starts a member or a bench whose host's clock is this many days ahead.
    pub(super) fn starts_later(&self, name: &str, days: u64) -> Running {
        let line = if name.starts_with('c') {
            "control --config control.toml"
        } else {
            "node --config bench.toml"
        };
        let mut command = self.command(name, line);
        command.env(
            fabric_fault_points::VARIABLE,
            format!("clock {}", days * DAY_MS),
        );
        Running::start(command.stdin(Stdio::piped()))
    }

    /// The bench's clock has not moved, so a lone member needs an operator's word.
    #[track_caller]
    pub(super) fn confirm_days_ahead(&self, days: u64) {
        eventually(|| {
            let to = Timestamp::from_ms(Timestamp::now().as_ms() + days * DAY_MS);
            let set = self.types("c1", &format!("time set --to {to} --reason days-passed"));
            (set.code == Some(0)).then_some(()).ok_or(set)
        });
    }

    #[track_caller]
    pub(super) fn until_certified(&self, name: &str, days: u64) {
        let at_least = Timestamp::from_ms(Timestamp::now().as_ms() + days * DAY_MS);
        eventually(|| {
            let expires_at = Identity::load(&self.folder(name).join("data"))
                .unwrap()
                .unwrap()
                .expires_at();
            (expires_at > at_least).then_some(()).ok_or(expires_at)
        });
    }
}

fn archive_files(data: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(data.join("archive")).into_iter().flatten();
    let files = entries.map(|entry| entry.unwrap().path());
    files
        .filter(|file| file.extension().is_some_and(|it| it == "json"))
        .collect()
}

#[test]
fn certificates_renew_even_after_years_switched_off_and_old_evidence_verifies() {
    let mut operator = Operator::at(&["--controls", "3", "--benches", "1"]);
    operator.until_voters(&["c1", "c2", "c3"]);
    fs::write(
        operator.folder("c1").join("facility.toml"),
        "version = 1\nretention_days = 36500\n",
    )
    .unwrap();
    operator.types("c1", "settings facility.toml").success();
    let first = operator.until_b1_writes();
    operator.record("c1");
    for name in ["b1", "c1", "c2", "c3"] {
        operator.lab.kill(name);
    }

    let _quorum = ["c1", "c2"].map(|name| operator.starts_later(name, 1000));
    operator.until_certified("c1", 1300);
    operator.until_certified("c2", 1300);
    // These two have expired certificates, and clocks that do not know it.
    let _late = ["c3", "b1"].map(|name| operator.lab.restart(name));
    operator.until_certified("c3", 1200);
    operator.until_certified("b1", 1300);
    operator.until_voters(&["c1", "c2", "c3"]);

    let (second, record) = (operator.until_b1_writes(), operator.record("c1"));
    assert_eq!(
        first["x-vendor"]["fabric"]["chain"],
        second["x-vendor"]["fabric"]["chain"]
    );
    assert_eq!(
        (
            count(&record, "receipt_id", &first["receipt_id"]),
            acts(&record, "certificate_renewed")
        ),
        (1, 1)
    );
}

#[test]
fn old_receipts_move_to_archive_files_that_new_members_and_backups_keep() {
    let mut operator = Operator::at(Lab::SMALL);
    let settings = operator.folder("c1").join("facility.toml");
    fs::write(&settings, "version = 1\nretention_days = 29\n").unwrap();
    operator
        .types("c1", "settings facility.toml")
        .assert_failed(2, "facility.toml:2: ");
    fs::write(
        &settings,
        "version = 1\ndurability = \"quorum\"\nretention_days = 30\n",
    )
    .unwrap();
    operator.types("c1", "settings facility.toml").success();
    let old = operator.until_b1_writes();
    (operator.types("c1", "read b1/pump --label run=long")).success();
    operator
        .types("c1", "evidence checkpoint --out monday.checkpoint")
        .success();

    operator.lab.kill("c1");
    let mut c1 = operator.starts_later("c1", 20);
    operator.confirm_days_ahead(20);
    let young = operator.until_b1_writes();
    (operator.types("c1", "read b1/pump --label run=long --label day=20")).success();
    c1.cut_power();
    let mut c1 = operator.starts_later("c1", 32);
    operator.confirm_days_ahead(32);
    let record = eventually(|| {
        Some(operator.record("c1"))
            .filter(|it| count(it, "receipt_id", &old["receipt_id"]) == 0)
            .ok_or("not archived")
    });
    assert_eq!(
        (
            count(&record, "receipt_id", &young["receipt_id"]),
            acts(&record, "archived")
        ),
        (1, 1)
    );

    // Each of those reads had a session of its own.
    let long = operator.types("c1", "data --label run=long");
    long.assert_failed(5, "first receipts have left the record");
    let late = operator.types("c1", "data --label run=long --label day=20");
    assert!(late.stdout.contains("GOOD") && !late.stderr.contains("first receipts"));
    let whole = "evidence verify record.jsonl --trust ca.pem --archive data/archive --witness monday.checkpoint";
    let verified = operator.types("c1", whole).success();
    assert!(
        !verified.contains("PARTIAL") && !verified.contains("ARCHIVED"),
        "{verified}"
    );
    let alone = operator.types("c1", "evidence verify record.jsonl --trust ca.pem");
    assert!(
        alone.code == Some(5) && alone.stdout.contains("ARCHIVED"),
        "{alone:#?}"
    );
    let files = archive_files(&operator.folder("c1").join("data"));
    let archived: Vec<_> = files.iter().flat_map(|file| receipts_in(file)).collect();
    assert_eq!(count(&archived, "receipt_id", &old["receipt_id"]), 1);
    let one = "evidence verify data/archive/000000000001-*.json --trust ca.pem --partial";
    let name = files
        .iter()
        .min()
        .unwrap()
        .file_name()
        .unwrap()
        .to_str()
        .unwrap();
    operator
        .types("c1", &one.replace("000000000001-*.json", name))
        .success();

    // Only the facility's clock says that the command is old, so the bench still knows its id.
    operator.lab.kill("b1");
    let _b1 = operator.lab.restart("b1");
    operator.until_b1_writes();
    let mut again = write(&operator.session(), 1);
    again["command_id"] = old["command_id"].clone();
    assert_eq!(
        operator.ask("mhs.resource.write", again).unwrap()["receipt_id"],
        old["receipt_id"]
    );

    operator
        .types("c1", "backup --out facility.backup")
        .success();
    c1.cut_power();
    let _restored = operator.restore("c1");
    let mut member = operator.add_member("c2");
    operator.until_voters(&["c1", "c2"]);
    let c2 = operator.folder("c2");
    eventually(|| {
        (archive_files(&c2.join("data")).len() == files.len())
            .then_some(())
            .ok_or("not copied")
    });
    operator.urls.remove(0);
    operator.until_b1_writes();
    operator.record("c2");
    fs::copy(
        operator.folder("c1").join("monday.checkpoint"),
        c2.join("monday.checkpoint"),
    )
    .unwrap();
    operator.types("c2", whole).success();

    // With a damaged archive, c2 neither verifies the history, nor lets c1 go, nor spoils a backup.
    operator
        .types("c2", "backup --out facility.backup")
        .success();
    let first = archive_files(&c2.join("data")).into_iter().min().unwrap();
    // A folder in the place of the draft keeps it from storing another copy.
    let draft = first.with_file_name(".draft");
    fs::create_dir(&draft).unwrap();
    fs::write(&first, "{").unwrap();
    operator
        .types("c2", "backup --out facility.backup")
        .assert_failed(1, "archived receipts");
    assert!(first.with_extension("damaged").exists());
    let unwitnessed = whole.strip_suffix(" --witness monday.checkpoint").unwrap();
    operator
        .types("c2", unwitnessed)
        .assert_failed(1, "lacks receipts 1 to");
    operator
        .types("c2", "member remove c1 --reason decommissioned")
        .assert_failed(1, "has the only copy of");
    member.terminate().success();
    fs::remove_dir(draft).unwrap();
    let _c2 = operator.starts("c2", "control --config control.toml");
    eventually(|| first.exists().then_some(()).ok_or("not copied again"));
    operator.types("c2", whole).success();
}
