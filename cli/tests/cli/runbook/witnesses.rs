//! Benches keep a checkpoint of the record, and say when the record contradicts it.

use std::fs;

use serde_json::{Value, json};

use super::{Operator, acts, copy_folder};
use crate::harness::{Lab, eventually};

const OF_BENCH: &str = "evidence checkpoint -e http://127.0.0.1:7410 --token-file data/local.token --out b1.checkpoint";
const ACKNOWLEDGE: &str = "alarm acknowledge b1:witness:3fa9c01d --reason restored-from-backup";
const VERIFY: &str = "evidence verify record.jsonl --trust ca.pem";

impl Operator {
    /// Waits until `b1` keeps a checkpoint of all that the record has now, and saves it in its folder.
    #[track_caller]
    fn until_witnessed(&self) {
        let record = self.record("b1");
        let newest = record.last().unwrap()["evidence"]["seq"].as_u64();
        let line = OF_BENCH.replace("http://127.0.0.1:7410", self.lab.url("b1"));
        eventually(|| {
            let saved = self.types("b1", &format!("{line} --json"));
            let taken: Value = serde_json::from_str(&saved.stdout).unwrap_or_default();
            let kept = taken["checkpoint"]["head"]["seq"].as_u64();
            (kept >= newest).then_some(()).ok_or(saved)
        });
    }

    fn witness_alarms(&self) -> Vec<Value> {
        let listed = eventually(|| self.ask("x-fabric.alarms.list", json!({})));
        let alarms = listed["alarms"].as_array().unwrap().iter();
        alarms
            .filter(|it| it["kind"] == "witness")
            .cloned()
            .collect()
    }
}

#[test]
fn a_members_folder_that_is_put_back_is_an_alarm_until_an_operator_acknowledges_it() {
    let mut operator = Operator::at(Lab::SMALL);
    let (data, copy) = (
        operator.folder("c1").join("data"),
        operator.lab.dir.join("copy"),
    );
    operator.until_b1_writes();
    operator.lab.kill("c1");
    copy_folder(&data, &copy);
    let mut c1 = operator.lab.restart("c1");
    operator.until_b1_writes();
    let lockout = operator.types("c1", "lockout b1/psu --reason to-be-hidden");
    lockout.success();
    operator.until_witnessed();
    operator.record("b1");
    let witnessed = format!("{VERIFY} --witness b1.checkpoint");
    let said = operator.types("b1", &witnessed).success();
    assert!(said.contains("by the facility's own bench b1"), "{said}");
    assert!(said.contains("by the checkpoint of b1 that you gave"));
    assert_eq!(operator.witness_alarms(), [] as [Value; 0]);

    operator.lab.kill("b1");
    c1.terminate().success();
    fs::remove_dir_all(&data).unwrap();
    fs::rename(copy, data).unwrap();
    let (_c1, mut b1) = (operator.lab.restart("c1"), operator.lab.restart("b1"));
    let alarm = eventually(|| operator.witness_alarms().pop().ok_or("no alarm"));
    b1.until(|b1| {
        b1.stderr()
            .find("ALARM: b1: the record")
            .ok_or("not logged")
    });
    operator.until_b1_writes();
    operator.record("b1");
    let said = operator.types("b1", VERIFY).success();
    assert!(said.contains("at no time"), "{said}");
    operator.types("b1", &witnessed).assert_failed(1, "witness");

    let line = ACKNOWLEDGE.replace("b1:witness:3fa9c01d", alarm["id"].as_str().unwrap());
    operator.types("c1", &line).success();
    eventually(|| operator.witness_alarms().pop().map_or(Ok(()), Err));
    let acknowledged = operator.record("b1").into_iter().find_map(|receipt| {
        let input = &receipt["x-vendor"]["fabric"]["input"];
        (input["event"] == "acknowledged").then(|| input["alarm"]["message"].clone())
    });
    assert_eq!(acknowledged.as_ref(), Some(&alarm["message"]));
    let said = operator.types("b1", VERIFY).success();
    assert!(said.contains("by the facility's own bench b1"), "{said}");
    assert!(said.contains("an alarm of the witness b1"), "{said}");
    assert!(said.contains("restored-from-backup"), "{said}");
}

#[test]
fn a_bench_that_was_away_through_retention_and_a_restore_that_lost_nothing_raises_no_alarm() {
    let mut operator = Operator::at(Lab::SMALL);
    let settings = operator.folder("c1").join("facility.toml");
    fs::write(settings, "version = 1\nretention_days = 30\n").unwrap();
    operator.until_b1_writes();
    operator.lab.kill("b1");
    let saved = operator.types("c1", "backup --out facility.backup");
    assert!(saved.stderr.contains("b1 could not be asked"), "{saved:?}");
    operator.types("c1", "settings facility.toml").success();
    operator.lab.kill("c1");

    let mut c1 = operator.starts_later("c1", 32);
    operator.confirm_days_ahead(32);
    c1.until(|c1| c1.stderr().find("moved to the archive").ok_or("not yet"));
    c1.terminate().success();
    let backup = "backup --config control.toml --out facility.backup";
    operator.types("c1", backup).success();
    let _restored = operator.restore("c1");
    let _b1 = operator.lab.restart("b1");
    operator.until_b1_writes();
    operator.until_witnessed();
    assert_eq!(operator.witness_alarms(), [] as [Value; 0]);
    assert_eq!(acts(&operator.record("b1"), "archived"), 1);
}
