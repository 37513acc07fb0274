//! Leases and lockouts, as the bench enforces them.

use fabric_proto::bench::{BenchCall, Command};
use fabric_proto::orders::{LeaseHolder, Orders};
use fabric_schemas::custody::{DeviceControls, OperatorNote};
use fabric_schemas::receipt::Status;
use fabric_schemas::{LeaseId, Timestamp};

use super::instrument::Next;
use super::rig::*;

const HOUR_MS: u64 = 3_600_000;

pub fn tell(rig: &Rig, orders: Orders) {
    let durably = true;
    rig.ask::<()>(BenchCall::Orders { orders, durably })
        .unwrap();
}

/// The orders that lease the device to the rig's session, and the lease's id.
pub fn leased(rig: &Rig, version: u64, remaining_ms: u64) -> (Orders, Option<String>) {
    let holder = LeaseHolder {
        lease: LeaseId::generate(),
        epoch: version,
        principal: agent().id,
        session_id: rig.session.clone(),
        is_plan: false,
    };
    let lease = Some(holder.lease.to_string());
    let leases = [(rig.device_id(), (holder, remaining_ms))].into();
    (
        Orders {
            leases,
            ..free(version)
        },
        lease,
    )
}

pub fn free(version: u64) -> Orders {
    Orders {
        version,
        ..Orders::default()
    }
}

#[test]
fn a_lease_keeps_others_out_across_a_power_cut_and_lets_a_stop_in() {
    let rig = Rig::new(|_| {});
    let (orders, lease) = leased(&rig, 1, HOUR_MS);
    tell(&rig, orders);
    let rig = rig.after_power_cut();
    let intruder = Command {
        by: rig.actor(operator()),
        ..rig.write(1.0)
    };
    assert_eq!(verdict(&rig.send(&intruder)), (Status::Rejected, "leased"));
    assert_eq!(
        verdict(&rig.send(&Command {
            lease,
            ..rig.write(2.0)
        })),
        COMPLETED
    );
    assert_eq!(verdict(&rig.stop()), COMPLETED);
}

#[test]
fn late_orders_do_not_bring_an_ended_lease_back() {
    let rig = Rig::new(|_| {});
    let (orders, lease) = leased(&rig, 1, HOUR_MS);
    for orders in [orders.clone(), free(2), orders] {
        tell(&rig, orders);
    }
    let stale = rig.send(&Command {
        lease,
        ..rig.write(1.0)
    });
    assert_eq!(verdict(&stale), (Status::Rejected, "lease_ended"));
    assert_eq!(rig.instrument.actuations(), 0);
}

#[test]
fn a_member_that_is_behind_the_time_does_not_revive_an_expired_lease() {
    let rig = Rig::new(|_| {});
    let (overstated, lease) = leased(&rig, 1, HOUR_MS);
    let mut expired = overstated.clone();
    (expired.leases.values_mut()).for_each(|(_, remaining_ms)| *remaining_ms = 0);
    for orders in [expired, overstated] {
        tell(&rig, orders);
    }
    let stale = Command {
        lease,
        ..rig.write(1.0)
    };
    assert_eq!(
        verdict(&rig.send(&stale)),
        (Status::Rejected, "lease_ended")
    );
}

#[test]
fn work_ends_with_its_lease_whether_that_is_broken_or_runs_out() {
    for is_broken in [true, false] {
        let rig = Rig::new(|_| {});
        let (mut orders, lease) = leased(&rig, 1, HOUR_MS);
        tell(&rig, orders.clone());
        let stops = rig.instrument.stops();
        let running = rig.start(
            &Command {
                lease,
                ..rig.dose(5.0)
            },
            Next::Lingers,
        );
        orders
            .leases
            .values_mut()
            .for_each(|(_, remaining_ms)| *remaining_ms = 20);
        tell(&rig, if is_broken { free(2) } else { orders });
        assert_eq!(running.wait().status, Status::Cancelled);
        rig.eventually(|| rig.instrument.stops() > stops);
    }
}

#[test]
fn a_lockout_ends_work_names_its_reason_and_outlasts_a_reset_and_a_power_cut() {
    let rig = Rig::new(|_| {});
    let running = rig.start(&rig.dose(5.0), Next::Lingers);
    let tag = OperatorNote {
        by: operator().id,
        at: Timestamp::default(),
        reason: serde_json::from_value("a leak".into()).unwrap(),
    };
    let custody = DeviceControls {
        lockouts: vec![tag],
        ..DeviceControls::default()
    };
    let custody = [(rig.device_id(), custody)].into();
    tell(&rig, Orders { custody, ..free(1) });
    assert_eq!(running.wait().status, Status::Cancelled);
    rig.stop();
    rig.reset();

    let rig = rig.after_power_cut();
    let refusal = rig.send(&rig.write(1.0)).error.unwrap();
    assert!(refusal.has_reason("locked_out"), "{refusal}");
    assert!(refusal.message.contains("operator:o") && refusal.message.contains("a leak"));
}

/// A write that the leader of `term` sends as a step of a plan.
fn step(rig: &Rig, lease: &Option<String>, term: u64) -> Command {
    let mut command = rig.write(1.0);
    (command.lease, command.clearance.term) = (lease.clone(), Some(term));
    command
}

#[test]
fn a_former_leaders_step_does_not_act_even_if_its_successors_was_refused() {
    let rig = Rig::new(|_| {});
    let (orders, lease) = leased(&rig, 1, HOUR_MS);
    tell(&rig, orders);
    let refused = Command {
        expected_revision: Some(1 << 40),
        ..step(&rig, &lease, 6)
    };
    assert_eq!(rig.send(&refused).status, Status::Rejected);
    let rig = rig.after_power_cut();
    let late = rig.send(&step(&rig, &lease, 5));
    assert_eq!(verdict(&late), (Status::Rejected, "term_superseded"));
    assert_eq!(rig.instrument.actuations(), 0);

    // A restored cluster counts its terms afresh, under other leases.
    let (orders, lease) = leased(&rig, 2, HOUR_MS);
    tell(&rig, orders);
    assert_eq!(verdict(&rig.send(&step(&rig, &lease, 1))), COMPLETED);
}

#[test]
fn a_reset_lets_a_leases_holder_go_on_but_not_its_plan() {
    let rig = Rig::new(|_| {});
    let (orders, lease) = leased(&rig, 1, HOUR_MS);
    tell(&rig, orders);
    rig.stop();
    assert_eq!(verdict(&rig.reset()), COMPLETED);
    let resumed = rig.send(&step(&rig, &lease, 5));
    assert_eq!(verdict(&resumed), (Status::Rejected, "stopped_during_plan"));
    assert_eq!(verdict(&rig.send(&rig.write(1.0))), COMPLETED);
}
