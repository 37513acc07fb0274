//! A read does not outlast the caller that it is for.

use std::time::Duration;

use fabric_schemas::receipt::Status;

use super::rig::*;

const BRIEFLY: Duration = Duration::from_millis(100);

fn with_hanging_reads() -> Rig {
    let rig = Rig::new(|_| {});
    rig.pass(BRIEFLY);
    rig.instrument.panel().read_hangs = true;
    rig
}

#[test]
fn a_read_ends_at_its_callers_deadline() {
    let rig = with_hanging_reads();
    let error = rig.post_read(within(BRIEFLY)).value().unwrap_err();
    assert!(error.has_reason("deadline_exceeded"), "{error}");
    assert_eq!(rig.world.borrow().lingering_calls(), 0);
    assert!(!rig.status().unreachable);
}

#[test]
fn a_read_that_gets_no_answer_at_all_marks_its_device_unreachable() {
    let rig = with_hanging_reads();
    assert!(rig.post_read(within(PATIENCE)).value().is_err());
    assert!(rig.status().unreachable);
}

#[test]
fn the_read_before_a_command_ends_at_the_commands_deadline() {
    let rig = with_hanging_reads();
    let refused = rig.try_send(&rig.write(1.0), within(BRIEFLY)).unwrap();
    assert_eq!(refused.status, Status::Rejected);
    assert_eq!(rig.world.borrow().lingering_calls(), 0);
    assert_eq!(rig.instrument.actuations(), 0);
}
