//! P3: what the bench does not know, it says so, and it never finds out by sending again.

use fabric_envelope::instrument::DriverError;
use fabric_proto::bench::{BenchCall, Command};
use fabric_schemas::receipt::{Receipt, Status, Verification};
use fabric_schemas::{Code, Digest};

use super::instrument::Next;
use super::rig::*;

fn resolve(
    rig: &Rig,
    command: &Command,
    applied: bool,
) -> Result<Receipt, fabric_schemas::MhsError> {
    let (command, reason) = (rig.about(command, operator()), "looked".to_owned());
    rig.receipt(
        BenchCall::Resolve {
            command,
            applied,
            reason,
        },
        within(PATIENCE),
    )
}

fn reconcile(rig: &Rig, command: &Command) -> Receipt {
    let call = BenchCall::Reconcile(rig.about(command, agent()));
    rig.receipt(call, within(PATIENCE)).unwrap()
}

#[test]
fn an_unknown_dose_holds_its_capability_until_an_operator_resolves_it() {
    let rig = Rig::new(|_| {});
    let dose = rig.dose(1.0);
    rig.instrument.next(Next::ActsUnheard);
    let lost = rig.send(&dose);
    assert_eq!(verdict(&lost), (Status::Unknown, "MHS.OUTCOME.UNKNOWN"));
    assert_eq!(reconcile(&rig, &dose), lost);
    assert_eq!(verdict(&rig.send(&rig.dose(1.0))).1, "outcome_unresolved");
    assert_eq!(verdict(&rig.send(&rig.write(1.0))), COMPLETED);
    assert_eq!(
        rig.ask::<Vec<Receipt>>(BenchCall::ListUnsettled).unwrap(),
        std::slice::from_ref(&lost)
    );

    let settled = resolve(&rig, &dose, true).unwrap();
    assert_eq!(
        settled.vendor.reconciles.as_ref().unwrap().receipt_id,
        lost.receipt_id
    );
    assert_eq!(settled.vendor.resolution.as_ref().unwrap().by, "operator:o");
    assert_eq!(resolve(&rig, &dose, true).unwrap(), settled);
    assert_eq!(
        resolve(&rig, &dose, false).unwrap_err().code,
        Code::InvalidParams
    );

    let rig = rig.after_power_cut();
    assert_eq!(rig.send(&dose).receipt_id, settled.receipt_id);
    assert_eq!(verdict(&rig.send(&rig.dose(1.0))), COMPLETED);
}

#[test]
fn an_unknown_write_is_settled_by_reading_when_the_device_answers_again() {
    let rig = Rig::new(|_| {});
    let write = rig.write(7.0);
    rig.instrument.next(Next::ActsAndVanishes);
    assert_eq!(rig.send(&write).status, Status::Unknown);
    assert_eq!(reconcile(&rig, &write).status, Status::Unknown);
    rig.instrument.panel().offline = false;
    rig.eventually(|| rig.current(&write).status == Status::Completed);
    assert_eq!(
        rig.current(&write).vendor.fabric.verification,
        Some(Verification::Verified)
    );
    assert_eq!(
        (rig.instrument.actuations(), rig.status().unsettled.len()),
        (1, 0)
    );
}

#[test]
fn a_write_that_was_lost_on_the_way_is_found_to_have_failed() {
    let rig = Rig::new(|_| {});
    let write = rig.write(7.0);
    rig.instrument
        .next(Next::Errs(DriverError::Unknown("no reply".into())));
    rig.send(&write);
    assert_eq!(
        verdict(&reconcile(&rig, &write)),
        (Status::Failed, "readback_mismatch")
    );
}

#[test]
fn a_reading_settles_nothing_that_a_later_act_may_explain() {
    for stops in [false, true] {
        let rig = Rig::new(|_| {});
        let write = rig.write(7.0);
        rig.instrument.panel().age = PATIENCE;
        rig.instrument
            .next(Next::Errs(DriverError::Unknown("no reply".into())));
        rig.send(&write);
        match stops {
            true => rig.stop(),
            false => rig.send(&rig.write(7.0)),
        };
        rig.instrument.panel().age = Default::default();
        assert_eq!(
            reconcile(&rig, &write).status,
            Status::Unknown,
            "stops: {stops}"
        );
    }
}

#[test]
fn an_unknown_outcome_of_an_earlier_chain_is_resolved_in_the_present_one() {
    let rig = Rig::new(|_| {});
    let dose = rig.dose(1.0);
    rig.instrument.next(Next::ActsUnheard);
    let present = rig.send(&dose).vendor.fabric.chain;
    for (_, stored) in &mut rig.world.borrow_mut().disk.chain {
        stored.receipt.vendor.fabric.chain = Some(Digest::of_bytes(b"an earlier genesis"));
    }
    let settled = resolve(&rig, &dose, true).unwrap();
    assert_eq!(settled.vendor.fabric.chain, present);
}
