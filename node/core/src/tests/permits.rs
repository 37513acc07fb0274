//! A permit acts once (P7).

use fabric_access::permit::{Permit, PermitSubject};
use fabric_proto::bench::Command;
use fabric_schemas::manifest::InterlockState;
use fabric_schemas::receipt::{ApprovalEntry, ConsentMethod};
use fabric_schemas::receipt::{Status, input_digest};
use fabric_schemas::{CommandId, PermitId, SessionId, Timestamp};
use serde_json::json;

use super::instrument::Next;
use super::rig::*;

type Edit = fn(&mut Command);

/// A dose that needs an approval, with the permit that an operator gave for it.
fn permitted(rig: &Rig, serial: u64) -> Command {
    with_permit(rig.dose(5.0), serial)
}

pub fn with_permit(mut command: Command, serial: u64) -> Command {
    let id = PermitId::generate();
    let resource = "main".parse().unwrap();
    let permit = Permit {
        serial,
        subject: PermitSubject {
            principal: command.by.principal.id.clone(),
            session_id: Some(command.by.session_id.clone()),
            device_id: command.device_id.clone(),
            capability_id: command.capability_id.clone(),
            input_digest: input_digest(&command.capability_id, Some(&resource), &command.input),
            resource: Some(resource),
            stop_epoch: 0,
        },
        expires_at: Timestamp::default(),
        approvals: vec![ApprovalEntry {
            permit_id: id.clone(),
            principal: operator().id,
            method: ConsentMethod::HumanClick,
            approved_at: Timestamp::default(),
            evidence_ref: None,
        }],
        counts_as: [(operator().id, "operator:local".to_owned())].into(),
        id,
    };
    command.permit_id = Some(permit.id.to_string());
    command.clearance.approvers = 1;
    command.clearance.permit = Some((permit, 120_000));
    command
}

fn again(command: &Command) -> Command {
    Command {
        command_id: CommandId::generate(),
        ..command.clone()
    }
}

#[test]
fn of_many_commands_with_one_permit_one_acts_and_names_the_approver() {
    let rig = Rig::new(|_| {});
    let racers: Vec<_> = std::iter::repeat_n(permitted(&rig, 7), 8)
        .map(|it| again(&it))
        .collect();
    let calls: Vec<_> = racers.iter().map(|racer| rig.post(racer)).collect();
    let receipts: Vec<_> = calls.into_iter().map(Call::wait).collect();
    let (won, lost): (Vec<_>, Vec<_>) = receipts.iter().partition(|it| verdict(it) == COMPLETED);
    assert_eq!((won.len(), rig.instrument.actuations()), (1, 1));
    assert_eq!(won[0].approvals[0].principal, operator().id);
    let people = &won[0].vendor.other["approvers_count_as"];
    assert_eq!(people[operator().id], "operator:local");
    assert!(lost.iter().all(|receipt| receipt.approvals.is_empty()));
}

#[test]
fn a_permit_is_spent_with_the_intent_so_a_power_cut_does_not_return_it() {
    let rig = Rig::new(|_| {});
    let dose = permitted(&rig, 7);
    let _running = rig.start(&dose, Next::Lingers);
    let rig = rig.after_power_cut();
    let refused = rig.send(&Command {
        by: dose.by.clone(),
        ..again(&dose)
    });
    assert_eq!(verdict(&refused), (Status::Rejected, "permit_spent"));
    assert_eq!(rig.instrument.actuations(), 1);
}

#[test]
fn a_permit_holds_for_nothing_but_what_was_approved() {
    let rig = Rig::new(|_| {});
    let edits: [(Edit, &str); 7] = [
        (|it| it.input = json!({"volume": 6}), "permit_mismatch"),
        (
            |it| it.by.principal.id = "agent:b".into(),
            "permit_mismatch",
        ),
        (
            |it| it.by.session_id = SessionId::generate(),
            "permit_mismatch",
        ),
        (|it| it.clearance.approvers = 2, "permit_unapproved"),
        (
            |it| it.clearance.permit.as_mut().unwrap().1 = 0,
            "permit_expired",
        ),
        (|it| it.clearance.permit = None, "permit_unknown"),
        (|it| it.permit_id = None, "permit_required"),
    ];
    for (edit, reason) in edits {
        let mut dose = permitted(&rig, 7);
        edit(&mut dose);
        assert_eq!(verdict(&rig.send(&dose)), (Status::Rejected, reason));
    }
    assert_eq!(rig.instrument.actuations(), 0);
}

#[test]
fn a_refusal_gives_the_permit_back_and_a_stop_voids_it() {
    let rig = Rig::new(|_| {});
    let (first, second) = (permitted(&rig, 7), permitted(&rig, 8));
    rig.instrument.panel().door = Some(InterlockState::Open);
    assert_eq!(verdict(&rig.send(&first)).1, "MHS.SAFETY.INTERLOCK_OPEN");
    rig.instrument.panel().door = Some(InterlockState::Closed);
    rig.instrument
        .next(Next::Errs(fabric_envelope::instrument::DriverError::Busy(
            "warming up".into(),
        )));
    assert_eq!(verdict(&rig.send(&again(&first))).1, "MHS.DEVICE.BUSY");
    assert_eq!(verdict(&rig.send(&again(&first))), COMPLETED);

    assert_eq!(rig.stop().vendor.other["stop_epoch"], 1);
    assert_eq!(verdict(&rig.reset()), COMPLETED);
    assert_eq!(verdict(&rig.send(&second)).1, "permit_revoked");
}

#[test]
fn permits_that_nobody_approved_never_crowd_out_one_that_someone_did() {
    let rig = Rig::new(|_| {});
    let by_rule = |serial| {
        let mut dose = permitted(&rig, serial);
        dose.clearance.approvers = 0;
        dose.clearance.permit.as_mut().unwrap().0.approvals[0].method = ConsentMethod::PolicyRule;
        dose
    };
    for serial in 10..270 {
        assert_eq!(verdict(&rig.send(&by_rule(serial))), COMPLETED);
    }
    assert_eq!(verdict(&rig.send(&permitted(&rig, 7))), COMPLETED);
    for (serial, reason) in [(8, "permit_superseded"), (269, "permit_spent")] {
        assert_eq!(verdict(&rig.send(&by_rule(serial))).1, reason);
    }
}
