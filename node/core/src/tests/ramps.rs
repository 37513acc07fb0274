//! A write that reaches its value in steps, and everything that may end it early.

use std::time::{Duration, Instant};

use fabric_envelope::instrument::DriverError;
use fabric_proto::bench::{BenchCall, Command};
use fabric_schemas::SessionId;
use fabric_schemas::ids::IdSource;
use fabric_schemas::manifest::{InterlockState, Ramp};
use fabric_schemas::owner::{Cause, End};
use fabric_schemas::receipt::{Receipt, Status};
use serde_json::{Value, json};

use super::instrument::Next;
use super::orders::{free, leased, tell};
use super::permits::with_permit;
use super::rig::*;
use super::world::now;

const WINDOW: Duration = Duration::from_secs(1);

/// A heater whose `level` may change by 2 in a second.
fn slewed(edit: impl FnOnce(&mut Value)) -> Rig {
    Rig::new(|device| {
        as_heater(device);
        device["capabilities"][0]["x-fabric"]["slew"] =
            json!({"level": {"max_change": 2, "per_ms": 1000}});
        edit(device);
    })
}

fn ramp(rig: &Rig, level: f64) -> Command {
    Command {
        ramp: Some(Ramp::default()),
        ..rig.write(level)
    }
}

fn level(rig: &Rig) -> f64 {
    rig.instrument.panel().state["level"].as_f64().unwrap()
}

fn reached(receipt: &Receipt) -> Option<f64> {
    receipt.output.as_ref()?["reached"]["level"].as_f64()
}

fn sent(rig: &Rig) -> Vec<f64> {
    let panel = rig.instrument.panel();
    let levels = panel.actuations.iter().map(|it| it["level"].as_f64());
    levels.flatten().collect()
}

/// Lets the bench run until the instrument has `target`, and holds it to the slew by its own log.
fn watch(rig: &Rig, target: f64) {
    let mut held: Vec<(Instant, f64)> = Vec::new();
    let give_up = now() + PATIENCE;
    while level(rig) != target {
        held.push((now(), level(rig)));
        rig.pass(Duration::from_millis(5));
        held.retain(|(at, _)| now() - *at < WINDOW);
        let is_within = |(_, earlier): &(Instant, f64)| (level(rig) - earlier).abs() < 2.0 + 1e-9;
        assert!(held.iter().all(is_within), "{:?}", sent(rig));
        assert!(now() < give_up, "{:?}", sent(rig));
    }
}

/// A ramp to 50 that has passed 3.
fn under_way(rig: &Rig, command: &Command) -> Call {
    let call = rig.post(command);
    rig.eventually(|| level(rig) > 3.0);
    call
}

#[test]
fn a_ramp_keeps_the_slew_at_nearly_its_full_rate_and_leaves_one_receipt() {
    let rig = slewed(|_| {});
    let (began, before) = (now(), rig.chain().len());
    let call = rig.post(&ramp(&rig, 9.0));
    watch(&rig, 9.0);
    let receipt = call.wait();
    assert_eq!(verdict(&receipt), COMPLETED);
    assert_eq!(receipt.output.unwrap()["applied"]["level"], 9);
    assert!(receipt.vendor.fabric.steps.len() <= 8);
    assert!(now() - began < Duration::from_millis(4800));
    assert_eq!(sent(&rig)[..4], [0.2, 0.4, 0.6, 0.8]);
    assert_eq!(rig.chain().len(), before + 1);
    assert_eq!(rig.instrument.stops(), 0);
}

#[test]
fn a_ramp_waits_out_earlier_writes_and_its_own_steps_count_against_later_ones() {
    let rig = slewed(|_| {});
    assert_eq!(verdict(&rig.send(&rig.write(2.0))), COMPLETED);
    let (began, command) = (now(), ramp(&rig, 6.0));
    let running = rig.try_send(&command, within(Duration::from_millis(300)));
    assert_eq!(running.unwrap().status, Status::Running);
    rig.eventually(|| level(&rig) > 2.0);
    assert!(now() - began >= WINDOW);
    watch(&rig, 6.0);
    assert_eq!(verdict(&rig.current(&command)), COMPLETED);
    assert_eq!(rig.send(&rig.write(7.0)).status, Status::Rejected);
}

#[test]
fn a_slew_refusal_says_when_the_value_would_pass() {
    let rig = slewed(|_| {});
    rig.send(&rig.write(2.0));
    rig.pass(Duration::from_millis(300));
    let wait_of = |level| {
        let error = rig.send(&rig.write(level)).error.unwrap();
        let wait_ms = error.details.get("retry_after_ms").and_then(Value::as_u64);
        (wait_ms, error.message.clone())
    };
    let (never, message) = wait_of(9.0);
    assert!(never.is_none() && message.ends_with("a ramp takes about 3500 ms"));
    let wait_ms = wait_of(3.0).0.unwrap();
    assert!((690..=701).contains(&wait_ms), "{wait_ms}");
    rig.pass(Duration::from_millis(wait_ms - 5));
    rig.pass(Duration::from_millis(wait_of(3.0).0.unwrap()));
    assert_eq!(verdict(&rig.send(&rig.write(3.0))), COMPLETED);
}

#[test]
fn every_step_is_a_value_that_the_field_takes() {
    type Case = (fn(&mut Value), fn(f64) -> bool);
    let cases: [Case; 4] = [
        (
            |it| {
                it["resources"][0]["state_schema"]["properties"]["level"]["type"] = "integer".into()
            },
            |level| level.fract() == 0.0,
        ),
        (
            |it| it["capabilities"][0]["x-fabric"]["steps"] = json!({"level": {"size": 0.75}}),
            |level| (level / 0.75).fract() == 0.0,
        ),
        (
            |it| it["capabilities"][0]["limits"]["level"]["min"] = 1.5.into(),
            |level| level >= 1.5,
        ),
        (
            |it| {
                it["capabilities"][0]["x-fabric"]["rates"] =
                    json!([{"max_calls": 1, "per_ms": 2000}])
            },
            |level| level.fract() == 0.0,
        ),
    ];
    for (edit, is_taken) in cases {
        let rig = slewed(edit);
        let call = rig.post(&ramp(&rig, 6.0));
        watch(&rig, 6.0);
        assert_eq!(verdict(&call.wait()), COMPLETED);
        assert!(sent(&rig).into_iter().all(is_taken), "{:?}", sent(&rig));
    }
}

#[test]
fn a_ramp_takes_the_time_that_it_is_given_and_needs_one_where_there_is_no_slew() {
    let rig = Rig::new(as_heater);
    let unrampable = (Status::Rejected, "not_rampable");
    assert_eq!(verdict(&rig.send(&ramp(&rig, 5.0))), unrampable);
    let over = |over_ms, command| Command {
        ramp: Some(Ramp {
            over_ms: Some(over_ms),
        }),
        ..command
    };
    for command in [
        over(1000, rig.switch(true)),
        over(1000, rig.dose(1.0)),
        over(u64::MAX, rig.write(5.0)),
    ] {
        assert_eq!(verdict(&rig.send(&command)), unrampable);
    }
    assert_eq!(
        rig.send(&over(1000, rig.write(101.0))).status,
        Status::Rejected
    );
    assert_eq!(rig.instrument.actuations(), 0);

    let call = rig.post(&over(20_000, rig.write(10.0)));
    rig.pass(Duration::from_secs(10));
    assert!((level(&rig) - 5.0).abs() < 0.11, "{}", level(&rig));
    assert_eq!(verdict(&call.wait()), COMPLETED);
}

#[test]
fn whatever_ends_long_work_ends_a_ramp_in_the_safe_state_and_its_receipt_says_how_far_it_got() {
    type Cut = fn(&Rig, &Command);
    let cuts: [(Status, Cut); 9] = [
        (Status::Cancelled, |rig, command| {
            let running = rig.current(command);
            assert!(running.progress.unwrap().percent > Some(5.0));
            let cancel = BenchCall::CancelOperation {
                principal: agent(),
                operation_id: running.operation_id.unwrap(),
                reason: None,
            };
            rig.receipt(cancel, within(PATIENCE)).unwrap();
        }),
        (Status::Cancelled, |rig, _| drop(rig.stop())),
        (Status::Cancelled, |rig, _| {
            drop(rig.post_safe(agent()).wait())
        }),
        (Status::Cancelled, |rig, _| {
            assert_eq!(verdict(&rig.send(&rig.switch(false))), COMPLETED);
        }),
        (Status::Cancelled, |rig, _| tell(rig, free(2))),
        (Status::Cancelled, |rig, _| {
            let (session_id, end) = (rig.session.clone(), End::Abandoned(Cause::new("a crash")));
            rig.ask::<Value>(BenchCall::SessionClosed { session_id, end })
                .unwrap();
        }),
        (Status::Cancelled, |rig, _| rig.shut_down()),
        (Status::Failed, |rig, _| {
            rig.instrument.panel().door = Some(InterlockState::Open);
        }),
        (Status::Failed, |rig, _| {
            let busy = DriverError::Busy("not now".into());
            rig.instrument.next(Next::Errs(busy));
        }),
    ];
    for (case, (status, cut)) in cuts.into_iter().enumerate() {
        let rig = slewed(|_| {});
        tell(&rig, leased(&rig, 1, 3_600_000).0);
        assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);
        let command = ramp(&rig, 50.0);
        let call = under_way(&rig, &command);
        let before = level(&rig);
        cut(&rig, &command);
        let receipt = call.wait();
        assert_eq!(receipt.status, status, "case {case}");
        assert_eq!(
            (reached(&receipt), level(&rig)),
            (Some(before), before),
            "case {case}"
        );
        assert!(
            receipt.cancellation.unwrap().safe_state_achieved,
            "case {case}"
        );
        assert!(!rig.is_on(), "case {case}");
    }
}

#[test]
fn a_step_whose_answer_is_lost_is_unconfirmed_and_ends_the_ramp() {
    for (is_stopped, status) in [(false, Status::Unknown), (true, Status::Cancelled)] {
        let rig = slewed(|_| {});
        let call = under_way(&rig, &ramp(&rig, 50.0));
        let (before, acted) = (level(&rig), rig.instrument.actuations());
        rig.instrument.next(Next::ActsUnheard);
        rig.world.borrow_mut().is_disk_hanging = true;
        rig.pass(Duration::from_millis(150));
        rig.world.borrow_mut().is_disk_hanging = false;
        while rig.instrument.actuations() == acted {
            assert!(rig.world.borrow_mut().step());
        }
        if is_stopped {
            rig.stop();
        }
        let receipt = call.wait();
        assert_eq!((receipt.status, reached(&receipt)), (status, Some(before)));
        let unconfirmed = &receipt.output.unwrap()["unconfirmed"];
        assert_eq!(unconfirmed["level"].as_f64(), Some(level(&rig)));
        assert!(rig.instrument.stops() > 0);
    }
}

#[test]
fn a_ramp_does_not_feed_the_watchdog() {
    let rig = slewed(|device| device["watchdog_ms"] = 1000.into());
    let cancellation = rig.send(&ramp(&rig, 50.0)).cancellation.unwrap();
    assert!(cancellation.reason.starts_with("watchdog") && level(&rig) < 2.5);
}

#[test]
fn a_step_that_the_envelope_refuses_or_the_instrument_ignores_ends_the_ramp() {
    let ready = json!([{"field": "ready", "equals": true, "max_age_ms": 500, "description": "it is ready"}]);
    let rig = slewed(|it| it["capabilities"][0]["x-fabric"]["preconditions"] = ready);
    let call = under_way(&rig, &ramp(&rig, 50.0));
    // A reading that is only stale holds it up.
    rig.pass(Duration::from_millis(20));
    let before = level(&rig);
    rig.instrument.panel().age = WINDOW;
    rig.pass(5 * WINDOW);
    assert_eq!((level(&rig), rig.instrument.stops()), (before, 0));
    rig.instrument.panel().age = Duration::ZERO;
    rig.eventually(|| level(&rig) > before);
    let before = level(&rig);
    rig.instrument.panel().state["ready"] = false.into();
    let receipt = call.wait();
    assert_eq!(verdict(&receipt), (Status::Failed, "precondition"));
    assert_eq!((reached(&receipt), level(&rig)), (Some(before), before));

    let rig = slewed(|_| {});
    let call = under_way(&rig, &ramp(&rig, 50.0));
    rig.instrument.next(Next::Ignored);
    let receipt = call.wait();
    assert_eq!(verdict(&receipt), (Status::Failed, "readback_mismatch"));
    assert_eq!(reached(&receipt), Some(level(&rig)));
}

#[test]
fn no_other_write_gets_between_a_ramps_steps_and_a_retry_starts_no_second_ramp() {
    let rig = slewed(|_| {});
    let command = ramp(&rig, 8.0);
    let call = under_way(&rig, &command);
    let other = rig.send(&rig.write(level(&rig)));
    assert_eq!(verdict(&other), (Status::Rejected, "MHS.DEVICE.BUSY"));
    assert_eq!(rig.send(&command).status, Status::Running);
    assert_eq!(verdict(&call.wait()), COMPLETED);
    assert!(rig.send(&command).replayed);
    assert!(sent(&rig).is_sorted_by(|a, b| a < b));
}

#[test]
fn one_permit_covers_a_whole_ramp_and_is_spent_by_it() {
    let rig = slewed(|_| {});
    let mut command = with_permit(ramp(&rig, 8.0), 7);
    command.clearance.permit.as_mut().unwrap().1 = 500;
    command.expected_revision = Some(rig.ledger().1);
    assert_eq!(verdict(&rig.send(&command)), COMPLETED);
    let again = rig.send(&with_permit(ramp(&rig, 8.0), 7));
    assert_eq!(verdict(&again), (Status::Rejected, "permit_spent"));
}

#[test]
fn a_ramp_down_to_the_safe_value_keeps_the_slew_and_needs_no_permit() {
    let rig = slewed(|it| it["x-fabric"]["safe_values"]["main"]["level"] = 0.into());
    assert_eq!(verdict(&rig.send(&ramp(&rig, 5.0))), COMPLETED);
    let gated = |level| {
        let mut command = ramp(&rig, level);
        command.clearance.approvers = 1;
        command
    };
    let refused = rig.send(&gated(1.0));
    assert_eq!(verdict(&refused), (Status::Rejected, "permit_required"));
    let call = rig.post(&gated(0.0));
    watch(&rig, 0.0);
    assert_eq!(verdict(&call.wait()), COMPLETED);
    assert!(rig.status().output.is_none());
}

#[test]
fn without_a_permit_a_ramp_takes_no_output_over_and_turns_nothing_up() {
    let rig = slewed(|it| {
        it["x-fabric"]["safe_values"]["main"]["level"] = 0.into();
        it["resources"][0]["state_schema"]["properties"]["warmth"] =
            json!({"type": "number", "readOnly": true, "x-mhs-unit": "V"});
        it["capabilities"][0]["x-fabric"]["slew"]["level"]["state_field"] = "warmth".into();
    });
    rig.instrument
        .panel()
        .state
        .insert("warmth".into(), 1.5.into());
    let down = || {
        let mut command = ramp(&rig, 0.0);
        command.clearance.approvers = 1;
        command.by.session_id = SessionId::transient();
        command.ramp = Some(Ramp {
            over_ms: Some(3_600_000),
        });
        command
    };
    let refused = rig.send(&down());
    assert_eq!(verdict(&refused), (Status::Rejected, "permit_required"));
    assert_eq!(rig.instrument.actuations(), 0);

    assert_eq!(verdict(&rig.send(&rig.write(1.5))), COMPLETED);
    let running = rig.try_send(&down(), within(Duration::from_millis(300)));
    assert_eq!(running.unwrap().status, Status::Running);
    let owner = rig.status().output.unwrap().session_id;
    assert_eq!(owner.as_ref(), Some(&rig.session));
}

#[test]
fn a_trip_or_a_switch_off_at_the_panel_ends_a_ramp_but_passing_the_safe_value_does_not() {
    let heater = || {
        Rig::new(|it| {
            as_heater(it);
            it["x-fabric"]["safe_values"]["main"]["level"] = 0.into();
        })
    };
    let timed = |rig: &Rig, level| Command {
        ramp: Some(Ramp {
            over_ms: Some(5000),
        }),
        ..rig.write(level)
    };
    for (field, off) in [("on", json!(false)), ("level", json!(0))] {
        let rig = heater();
        assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);
        let call = under_way(&rig, &timed(&rig, 50.0));
        rig.pass(Duration::from_millis(20));
        let acted = sent(&rig).len();
        rig.instrument.panel().state[field] = off;
        assert_eq!(verdict(&call.wait()), (Status::Failed, "tripped"));
        assert!(sent(&rig).len() == acted && !rig.is_on());
    }
    let rig = heater();
    assert_eq!(verdict(&rig.send(&rig.switch(true))), COMPLETED);
    for level in [5.0, 0.0, 0.001] {
        assert_eq!(verdict(&rig.send(&timed(&rig, level))), COMPLETED);
    }
}

#[test]
fn after_a_power_cut_a_ramp_is_unknown_once_says_how_far_it_got_and_does_not_go_on() {
    let rig = slewed(|_| {});
    let command = ramp(&rig, 50.0);
    let _never_answered = under_way(&rig, &command);
    let rig = rig.after_power_cut();
    let last = level(&rig);
    assert_eq!(rig.send(&rig.write(last + 1.9)).status, Status::Rejected);
    rig.pass(5 * WINDOW);
    let mut receipts = rig.chain();
    receipts.retain(|it| it.command_id == command.command_id);
    assert_eq!(receipts.len(), 1);
    assert_eq!(
        verdict(&receipts[0]),
        (Status::Unknown, "endpoint_restarted")
    );
    let output = receipts[0].output.as_ref().unwrap();
    assert_eq!(output["unconfirmed"]["level"].as_f64(), Some(last));
    assert!(level(&rig) == last && rig.instrument.stops() > 0);
}

#[test]
fn whenever_a_stop_meets_a_step_nothing_acts_after_it() {
    for (seed, steps) in (0..3).flat_map(|seed| (0..12).map(move |steps| (seed, steps))) {
        let rig = slewed(|_| {});
        rig.world.borrow_mut().disorder = Some(IdSource::seeded(seed));
        let call = rig.post(&ramp(&rig, 50.0));
        rig.eventually(|| level(&rig) > 0.0);
        // The next step then stands before its intent, and is let through one message at a time.
        rig.world.borrow_mut().is_disk_hanging = true;
        rig.pass(Duration::from_millis(150));
        rig.world.borrow_mut().is_disk_hanging = false;
        for _ in 0..steps {
            rig.world.borrow_mut().step();
        }
        let (stop, acted) = (rig.post_stop(), rig.instrument.actuations());
        assert_eq!(verdict(&stop.wait()), COMPLETED);
        assert_eq!(call.wait().status, Status::Cancelled);
        rig.pass(WINDOW);
        assert_eq!(
            rig.instrument.actuations(),
            acted,
            "seed {seed}, {steps} steps"
        );
    }
}
