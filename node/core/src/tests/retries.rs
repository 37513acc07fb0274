//! Who may repeat a command id, and what a bench's places are spent on.

use fabric_proto::bench::{Command, MAX_OPEN_COMMANDS};
use fabric_schemas::Code;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::Status;

use super::instrument::Next;
use super::rig::*;

fn sent_by(rig: &Rig, principal: Principal, command: &Command) -> Command {
    Command {
        by: rig.actor(principal),
        ..command.clone()
    }
}

fn stranger() -> Principal {
    Principal::new("agent:b", PrincipalKind::Agent)
}

#[test]
fn another_principals_command_id_neither_acts_nor_shows_its_receipt() {
    let rig = Rig::new(|_| {});
    let dose = rig.dose(5.0);
    let foreign = sent_by(&rig, stranger(), &dose);
    let refused = (Status::Rejected, "MHS.CONFLICT.COMMAND_ID_REUSE");
    let running = rig.start(&dose, Next::Lingers);
    assert_eq!(verdict(&rig.send(&foreign)), refused);
    rig.instrument.finish();
    let first = running.wait();
    assert_eq!(verdict(&rig.send(&foreign)), refused);
    for principal in [agent(), operator()] {
        let again = rig.send(&sent_by(&rig, principal, &dose));
        assert_eq!(again.receipt_id, first.receipt_id);
    }
    assert_eq!(rig.instrument.actuations(), 1);
}

#[test]
fn a_retry_takes_no_place_and_busy_principals_leave_some_to_others() {
    let rig =
        Rig::new(|d| d["capabilities"][0]["constraints"]["concurrency"] = "serialized".into());
    let dose = rig.dose(5.0);
    let _running = rig.start(&dose, Next::Lingers);
    for principal in [agent(), Principal::new("agent:c", PrincipalKind::Agent)] {
        for _ in 0..MAX_OPEN_COMMANDS {
            let mut waiting = sent_by(&rig, principal.clone(), &rig.write(1.0));
            waiting.clearance.operations.hard = u32::MAX;
            rig.post(&waiting);
        }
    }
    let more = rig.write(1.0);
    let refused = rig.try_send(&more, within(PATIENCE));
    assert_eq!(refused.unwrap_err().code, Code::Overloaded);
    assert!(rig.send(&dose).replayed);
    let others = rig.post(&sent_by(&rig, stranger(), &rig.write(1.0)));
    rig.instrument.finish();
    assert_eq!(verdict(&others.wait()), COMPLETED);
}
