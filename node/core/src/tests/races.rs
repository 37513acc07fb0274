//! A stop comes at every step of a command and of a release, with replies in many orders.

use std::time::Duration;

use fabric_schemas::ids::IdSource;
use fabric_schemas::receipt::Status;

use super::rig::*;

const SEEDS: u64 = 8;

/// Runs `race` with each seed and each number of steps, until those outlast what it races with.
fn at_every_step(race: impl Fn(&Rig, &dyn Fn() -> bool) -> bool) {
    for seed in 0..SEEDS {
        let is_exhausted = (0..100).any(|steps| {
            let rig = Rig::new(as_heater);
            rig.world.borrow_mut().disorder = Some(IdSource::seeded(seed));
            !race(&rig, &|| (0..steps).all(|_| rig.world.borrow_mut().step()))
        });
        assert!(is_exhausted, "seed {seed}: it never came to rest");
    }
}

#[test]
fn whenever_a_stop_meets_a_command_nothing_acts_after_it() {
    at_every_step(|rig, run_steps| {
        let command = rig.post(&rig.switch(true));
        let was_under_way = run_steps();
        let (stop, acted) = (rig.post_stop(), rig.instrument.actuations());
        let reset = rig.post_reset(operator(), within(PATIENCE));
        assert_eq!(verdict(&stop.wait()), COMPLETED);
        assert_eq!(verdict(&reset.wait()), COMPLETED);
        let status = command.wait().status;
        assert_eq!(rig.instrument.actuations(), acted);
        assert!(!rig.is_on());
        match acted {
            0 => assert!(matches!(status, Status::Rejected | Status::Cancelled)),
            _ => assert!(matches!(status, Status::Completed | Status::Cancelled)),
        }
        was_under_way
    });
}

#[test]
fn a_command_whose_intent_waits_for_the_disk_does_not_act_after_a_stop_and_its_reset() {
    let rig = Rig::new(as_heater);
    rig.world.borrow_mut().is_disk_hanging = true;
    let command = rig.post(&rig.switch(true));
    rig.pass(Duration::from_millis(10));
    assert_eq!(verdict(&rig.stop()), COMPLETED);
    let reset = rig.post_reset(operator(), within(PATIENCE));
    rig.eventually(|| rig.ledger().0.latch.is_none());

    rig.world.borrow_mut().is_disk_hanging = false;
    assert_eq!(verdict(&reset.wait()), COMPLETED);
    assert_eq!(
        verdict(&command.wait()),
        (Status::Rejected, "sent_before_stop")
    );
    assert_eq!(rig.instrument.actuations(), 0);
}

#[test]
fn whenever_a_stop_meets_a_release_the_instrument_ends_up_latched() {
    for follows_reset in [false, true] {
        at_every_step(|rig, run_steps| {
            let releasing = match follows_reset {
                true => {
                    rig.stop();
                    rig.post_reset(operator(), within(PATIENCE))
                }
                false => rig.post_safe(agent()),
            };
            let was_under_way = run_steps();
            assert_eq!(verdict(&rig.stop()), COMPLETED);
            releasing.wait();
            assert!(rig.instrument.panel().is_latched);
            assert!(rig.status().estop.confirmed);
            was_under_way
        });
    }
}
