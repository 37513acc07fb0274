//! A device's alarm, through the loss of its bench and of the cluster.

use std::fs;

use serde_json::{Value, json};

use super::{Operator, acts};
use crate::harness::{Lab, eventually, rpc};

impl Operator {
    /// The list has exactly these alarms, each as `ID STATE`.
    #[track_caller]
    pub(super) fn until_listed(&self, expected: &[&str]) {
        eventually(|| {
            let list = self.ask("x-fabric.alarms.list", json!({}));
            let alarms = list.iter().flat_map(|it| it["alarms"].as_array().unwrap());
            let word = |value: &Value| value.as_str().unwrap().to_owned();
            let listed =
                Vec::from_iter(alarms.map(|it| word(&it["id"]) + " " + &word(&it["state"])));
            (listed == expected).then_some(()).ok_or(listed)
        });
    }
}

#[test]
fn an_alarm_outlives_its_benchs_disk_and_is_served_with_no_cluster() {
    let mut operator = Operator::at(Lab::SMALL);
    operator.until_b1_writes();
    (operator.types("c1", "alarm set odd b1/register value --min 5 --max 9")).success();
    operator.until_listed(&["odd active"]);
    (operator.types("c1", "write b1/register value=7")).success();
    operator.until_status(|status| status["alarms"][0]["state"] == "unacknowledged");
    let taken = operator.types("c1", "alarm set odd b1/psu voltage --max 1");
    assert!(
        taken.stderr.contains("on b1/register has this id"),
        "{taken:?}"
    );

    operator.lab.kill("b1");
    operator.until_listed(&["odd no_data", "b1:offline active"]);
    (operator.types("c1", "alarm shelve b1:offline --for 1h --reason new-disk")).success();
    assert!(operator.types("c1", "status").stdout.contains("new-disk"));
    (operator.types("c1", "alarm shelve b1:offline --for 0 --reason done")).success();

    // The new register starts below the rule's `min`.
    fs::remove_dir_all(operator.folder("b1").join("data")).unwrap();
    let _bench = operator.replace_b1();
    operator.until_listed(&["odd active"]);
    assert!(acts(&operator.record("c1"), "alarm") >= 7);

    operator.lab.kill("c1");
    let params = json!({"id": "odd", "reason": "seen at the bench"});
    let alarm = rpc(&operator.local(), "x-fabric.alarms.acknowledge", params).unwrap();
    assert_eq!(alarm["state"], "acknowledged");
}
