//! P1: what is outside the envelope never reaches the instrument, and its refusal changes nothing.

use std::time::Duration;

use fabric_envelope::instrument::DriverError;
use fabric_schemas::CapabilityId;
use fabric_schemas::manifest::{InterlockState, Quality};
use fabric_schemas::receipt::{Status, StepKind, Verification};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::instrument::Next;
use super::rig::*;

/// Numbers at and around the bounds, and things that are not numbers.
fn values() -> impl Strategy<Value = Value> {
    prop_oneof![
        8 => (-12..=12).prop_map(|n| json!(n)),
        4 => (-12..=12, any::<bool>()).prop_map(|(n, up): (i32, bool)| {
            json!(if up { f64::from(n).next_up() } else { f64::from(n).next_down() })
        }),
        1 => prop::sample::select(vec![json!(1e300), json!(-1e300), json!("5"), json!(null), json!([5]), json!(true)]),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(60), failure_persistence: None, ..Config::default() })]

    #[test]
    fn only_what_is_inside_a_generated_envelope_reaches_the_driver(
        own in (-10..=0i32, 0..=10i32),
        device_wide in (-10..=0i32, 0..=10i32),
        budget in 1..=40i32,
        volumes in prop::collection::vec(values(), 16),
    ) {
        let (min, max) = (f64::from(own.0.max(device_wide.0)), f64::from(own.1.min(device_wide.1)));
        let rig = Rig::new(|device| {
            device["capabilities"][1]["limits"]["volume"] = json!({ "min": own.0, "max": own.1 });
            device["safety"]["envelope"] = json!({
                "x-cap.test.*": { "volume": { "min": device_wide.0, "max": device_wide.1 } },
                DOSE: { "volume": { "max": budget, "per": "rolling_24h" } },
            });
        });
        let (mut allowed, mut used) = (Vec::new(), 0.0);
        for volume in volumes {
            let (before, input) = (rig.ledger(), json!({ "volume": volume }));
            let receipt = rig.send(&rig.command(DOSE, input.clone()));
            let fits = |v: &f64| (min..=max).contains(v) && used + v.abs() <= f64::from(budget) + 1e-10;
            if let Some(volume) = volume.as_f64().filter(fits) {
                assert_eq!(verdict(&receipt), COMPLETED, "{input}");
                used += volume.abs();
                allowed.push(input);
            } else {
                assert_eq!(receipt.status, Status::Rejected, "{input}");
                assert_eq!(rig.ledger(), before, "{input}");
            }
            assert_eq!(rig.instrument.panel().actuations, allowed);
        }
    }
}

#[test]
fn a_write_is_read_back_and_its_receipt_lists_its_steps() {
    let rig = Rig::new(|_| {});
    let receipt = rig.send(&rig.write(1.5));
    assert_eq!(
        receipt.output,
        Some(json!({ "applied": { "level": 1.5 }, "revision": 1 }))
    );
    let origin = &receipt.vendor.fabric;
    assert_eq!(origin.verification, Some(Verification::Verified));
    use StepKind::*;
    let steps: Vec<_> = origin.steps.iter().map(|step| step.step).collect();
    assert_eq!(steps, [Checked, Journalled, Dispatched, Answered, ReadBack]);
    assert!(origin.steps.is_sorted_by_key(|step| step.at_us));

    let unchanged = rig.send(&rig.write(1.5));
    assert_eq!(
        (
            unchanged.state_revision_before,
            unchanged.state_revision_after
        ),
        (Some(1), Some(1))
    );
    let dose = rig.send(&rig.dose(1.0));
    assert_eq!(
        dose.vendor.fabric.verification,
        Some(Verification::Unverifiable)
    );
}

#[test]
fn a_write_that_is_acknowledged_and_ignored_fails() {
    let rig = Rig::new(|_| {});
    rig.instrument.next(Next::Ignored);
    let receipt = rig.send(&rig.write(40.0));
    assert_eq!(verdict(&receipt), (Status::Failed, "readback_mismatch"));
    assert_eq!(receipt.state_revision_after, Some(0));
}

#[test]
fn a_bad_or_old_reading_confirms_no_write() {
    let rig = Rig::new(|_| {});
    rig.instrument
        .panel()
        .quality
        .insert("level".into(), Quality::Bad);
    assert_eq!(
        verdict(&rig.send(&rig.write(1.0))),
        (Status::Unknown, "readback_unavailable")
    );
    let rig = Rig::new(|_| {});
    rig.instrument.panel().age = Duration::from_secs(3600);
    assert_eq!(
        verdict(&rig.send(&rig.write(1.0))),
        (Status::Unknown, "readback_unavailable")
    );
}

#[test]
fn a_slow_read_does_not_make_a_state_from_before_the_command_confirm_it() {
    let (rig, age) = (Rig::new(|_| {}), Duration::from_millis(100));
    rig.instrument.panel().age = age;
    let call = rig.post(&rig.write(1.0));
    while rig.instrument.actuations() == 0 {
        assert!(rig.world.borrow_mut().step());
    }
    rig.instrument.panel().needs.clear();
    while rig.instrument.panel().needs.is_empty() {
        assert!(rig.world.borrow_mut().step());
    }
    // The reading is on its way back, and no later one is of any use.
    rig.instrument.panel().age = Duration::from_secs(3600);
    rig.world.borrow_mut().handle_after(2 * age, Event::Tick);
    assert_eq!(
        verdict(&call.wait()),
        (Status::Unknown, "readback_unavailable")
    );
}

#[test]
fn a_state_from_between_a_command_and_its_acknowledgement_confirms_it() {
    let (rig, age) = (Rig::new(|_| {}), Duration::from_millis(100));
    let call = rig.start(&rig.write(1.0), Next::Lingers);
    rig.pass(2 * age);
    rig.instrument.panel().age = age;
    rig.instrument.finish();
    assert_eq!(verdict(&call.wait()), COMPLETED);
}

#[test]
fn what_the_instrument_never_got_is_given_back_and_frees_its_id() {
    let rig = Rig::new(|device| {
        device["safety"]["envelope"][DOSE] =
            json!({ "volume": { "max": 10, "per": "rolling_1h" } });
    });
    let dose = rig.dose(10.0);
    rig.instrument
        .next(Next::Errs(DriverError::Unreachable("no port".into())));
    assert_eq!(
        verdict(&rig.send(&dose)),
        (Status::Rejected, "MHS.DEVICE.OFFLINE")
    );
    assert_eq!(rig.after_power_cut().status().cumulative[0].used, 0.0);
    let again = rig.send(&dose);
    assert_eq!((verdict(&again), again.replayed), (COMPLETED, false));
}

#[test]
fn an_unreadable_interlock_refuses_like_an_open_one() {
    let rig = Rig::new(|_| {});
    rig.instrument.panel().door = None;
    let error = rig.send(&rig.dose(1.0)).error.unwrap();
    assert_eq!(error.interlocks[0].state, InterlockState::Unknown);
    assert_eq!(rig.instrument.actuations(), 0);
}

#[test]
fn a_command_that_arrives_after_its_deadline_is_not_dispatched() {
    let rig = Rig::new(|_| {});
    let late = rig.try_send(&rig.write(1.0), within(Duration::ZERO));
    assert_eq!(late.unwrap().status, Status::Rejected);
    let recorded = rig.recorded(CapabilityId::CONFIGURE);
    assert_eq!(
        verdict(&recorded[0]),
        (Status::Rejected, "deadline_exceeded_before_dispatch")
    );
    assert_eq!(rig.instrument.actuations(), 0);
}

#[test]
fn of_racing_writes_that_expect_one_revision_one_wins() {
    let rig = Rig::new(|_| {});
    let racers: Vec<_> = (1..=16)
        .map(|level| fabric_proto::bench::Command {
            expected_revision: Some(0),
            ..rig.write(level.into())
        })
        .collect();
    let calls: Vec<_> = racers.iter().map(|racer| rig.post(racer)).collect();
    let receipts: Vec<_> = calls.into_iter().map(Call::wait).collect();
    let lost = receipts
        .iter()
        .filter(|r| verdict(r) == (Status::Rejected, "MHS.CONFLICT.REVISION"));
    assert_eq!((lost.count(), rig.instrument.actuations()), (15, 1));
}

#[test]
fn a_hybrid_device_takes_commands_only_where_the_model_is_the_authority() {
    for (authority, status) in [("model", Status::Completed), ("hardware", Status::Rejected)] {
        let rig = Rig::new(|device| {
            device["mode"] = "hybrid".into();
            device["fidelity"]["authority"] = json!({ "main": authority });
        });
        assert_eq!(rig.send(&rig.write(1.0)).status, status);
    }
}
