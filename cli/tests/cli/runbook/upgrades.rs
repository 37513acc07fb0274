//! Upgrading one process at a time. A debug build can speak as a later release would.

use nix::sys::signal::Signal;

use super::{Operator, count};
use crate::harness::Running;

fn as_release(operator: &Operator, name: &str, versions: &str) -> Running {
    (operator.lab).restart_with(name, &[("LABFABRIC_LINK_VERSIONS", versions)])
}

fn until_it_logs(process: &mut Running, text: &str) {
    process.until(|it| it.stderr().contains(text).then_some(()).ok_or(text));
}

fn stop(operator: &mut Operator, name: &str) {
    operator.lab.signal(name, Signal::SIGTERM);
    operator.lab.until_it_ends(name);
}

#[test]
fn a_facility_upgrades_one_process_at_a_time_and_a_release_too_far_is_told_why() {
    let mut operator = Operator::at(&["--controls", "3", "--benches", "1"]);
    let (mut upgraded, mut receipts) = (Vec::new(), Vec::new());

    stop(&mut operator, "b1");
    let mut hasty = as_release(&operator, "b1", "3-4");
    until_it_logs(&mut hasty, "does not speak link version 3 or 4");
    hasty.terminate().success();
    let mut earlier = as_release(&operator, "b1", "1-1");
    until_it_logs(&mut earlier, "does not speak link version 1;");
    earlier.terminate().success();
    let mut bench = as_release(&operator, "b1", "2-3");
    until_it_logs(&mut bench, "version=2");

    for member in ["c1", "c2", "c3"] {
        operator.until_voters(&["c1", "c2", "c3"]);
        stop(&mut operator, member);
        receipts.push(operator.until_b1_writes());
        upgraded.push(as_release(&operator, member, "2-3"));
    }
    operator.until_voters(&["c1", "c2", "c3"]);
    until_it_logs(&mut upgraded[0], "version=2");
    until_it_logs(&mut upgraded[0], "version=3");
    until_it_logs(&mut bench, "version=3");

    receipts.push(operator.until_b1_writes());
    let record = operator.record("c1");
    for receipt in receipts {
        assert_eq!(count(&record, "receipt_id", &receipt["receipt_id"]), 1);
    }
}
