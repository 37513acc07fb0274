//! Clocks that are wrong, and a facility's time that is.

use fabric_schemas::Timestamp;
use fabric_trust::Identity;
use serde_json::{Value, json};

use super::{Operator, acts, write};
use crate::harness::{Lab, eventually};

const YEARS_DAYS: u64 = 5 * 365;

impl Operator {
    #[track_caller]
    fn until_clock_alarms(&self, processes: &[&str]) {
        self.until_status(|status| {
            let alarms = status["alarms"].as_array().into_iter().flatten();
            let clocks = alarms.filter(|it| it["kind"] == "clock");
            clocks.map(|it| &it["process"]).eq(processes)
        });
    }

    /// Makes a token that lasts a day, and gives a command line that uses it.
    fn daily_token(&self) -> &'static str {
        let params = json!({"principal": {"id": "agent:daily", "kind": "agent"}, "ttl_s": 86_400});
        let created = eventually(|| self.ask("x-fabric.tokens.create", params.clone()));
        let token = created["token"].as_str().unwrap();
        std::fs::write(self.folder("c1").join("daily.token"), token).unwrap();
        "devices --token-file daily.token"
    }
}

/// By how many whole days the receipt is dated ahead.
fn days_ahead(receipt: &Value) -> u64 {
    let at: Timestamp = receipt["accepted_at"].as_str().unwrap().parse().unwrap();
    (at.since(Timestamp::now()).as_secs() + 3600) / 86_400
}

#[test]
fn a_leader_and_a_bench_that_are_years_ahead_cause_nothing_but_alarms() {
    let mut operator = Operator::at(&["--controls", "2", "--benches", "1"]);
    operator.until_voters(&["c1", "c2"]);
    let (with_token, session) = (operator.daily_token(), operator.session());
    for name in ["b1", "c1", "c2"] {
        operator.lab.kill(name);
    }
    let _ahead = ["c1", "b1"].map(|name| operator.starts_later(name, YEARS_DAYS));
    // A leader that shuts down hands over to the other.
    let mut c2 = operator.lab.restart("c2");
    operator.until_voters(&["c1", "c2"]);
    eventually(|| {
        let status = operator.ask("x-fabric.status", json!({}));
        if status.as_ref().is_ok_and(|it| it["leader"] == "c2") {
            c2.terminate().success();
            c2 = operator.lab.restart("c2");
        }
        status
            .ok()
            .filter(|it| it["leader"] == "c1")
            .ok_or("c1 does not lead")
    });

    operator.until_clock_alarms(&["b1", "c1"]);
    operator.until_b1_writes();
    let receipt = operator.ask("mhs.resource.write", write(&session, 2));
    assert_eq!(days_ahead(&receipt.unwrap()), 0);
    operator.types("c1", with_token).success();
    // A bench records its start before it can have heard the facility's time.
    let mut ahead = operator.record("c1");
    ahead.retain(|it| days_ahead(it) > 0 && it["x-vendor"]["fabric"]["bench"].is_null());
    assert!(ahead.is_empty(), "{ahead:#?}");
}

#[test]
fn a_lone_member_believes_its_bench_and_an_operator_sets_the_time_back() {
    let mut operator = Operator::at(Lab::SMALL);
    let with_token = operator.daily_token();
    operator.lab.kill("c1");
    let mut c1 = operator.starts_later("c1", YEARS_DAYS);
    operator.until_clock_alarms(&["c1"]);
    operator.types("c1", with_token).success();

    // With both clocks ahead, years have passed for all that anyone can tell.
    operator.lab.kill("b1");
    let mut b1 = operator.starts_later("b1", YEARS_DAYS);
    operator.until_certified("b1", YEARS_DAYS);
    assert_eq!(days_ahead(&operator.until_b1_writes()), YEARS_DAYS);
    operator.types("c1", with_token).assert_failed(4, "expired");
    let set = "time set --reason clocks-corrected";
    operator
        .types("c1", set)
        .assert_failed(1, "the members' clocks say");

    b1.terminate().success();
    c1.terminate().success();
    let _c1 = operator.lab.restart("c1");
    operator.until_clock_alarms(&["c1"]);
    let session = operator.session();
    operator.types("c1", set).success();
    operator.types("c1", with_token).success();

    // The bench has missed the correction, and its certificate is from the future.
    let _b1 = operator.lab.restart("b1");
    operator.until_b1_writes();
    let receipt = operator.ask("mhs.resource.write", write(&session, 2));
    assert_eq!(days_ahead(&receipt.unwrap()), 0);
    operator.until_clock_alarms(&[]);
    for name in ["c1", "b1"] {
        eventually(|| {
            let identity = Identity::load(&operator.folder(name).join("data"));
            let issued_at = identity.unwrap().unwrap().issued_at();
            (issued_at <= Timestamp::now())
                .then_some(())
                .ok_or(issued_at)
        });
    }
    let export = "evidence export --partial --out record.jsonl";
    operator.types("c1", export).success();
    let record = super::receipts_in(&operator.folder("c1").join("record.jsonl"));
    assert_eq!(acts(&record, "time_set"), 1);
}
