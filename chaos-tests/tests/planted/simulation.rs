//! The simulation repeats itself, and a few of its seeds keep every promise.

use std::time::Duration;

use chaos_tests::check::{Promise, judge};
use chaos_tests::history::Event;
use chaos_tests::simulation;
use fabric_proto::witness::{Contradiction, Witnessed};
use fabric_schemas::chain::Head;
use fabric_schemas::{Digest, Name};

const DURATION: Duration = Duration::from_secs(10);

#[test]
fn a_seed_gives_one_history_and_another_seed_another() {
    let digest = |seed| simulation::digest(&simulation::run(seed, DURATION).unwrap());
    let first = digest(2);
    assert_eq!(first, digest(2));
    assert_ne!(first, digest(4));
}

#[test]
fn a_seed_gives_every_rule_something_to_judge() {
    use Promise::*;
    let verdict = judge(&simulation::run(1, DURATION).unwrap());
    assert_eq!(verdict.breaches, []);
    let judged = Vec::from_iter(verdict.judged.into_keys());
    assert_eq!(
        judged,
        [
            P1, P2, P3, P4, P5, P6, P7, P8, P9, P10, P11, P12, P13, Time, Plans
        ]
    );
}

#[test]
fn a_bench_that_finds_its_checkpoint_contradicted_fails_the_run() {
    let mut observed = simulation::run(3, Duration::from_secs(2)).unwrap();
    let digest = Digest::of_bytes(b"lost");
    let kept = Witnessed {
        chain: digest,
        head: Head { seq: 7, digest },
        at: observed.ended_at,
        contradiction: Some(Contradiction::Shortened),
    };
    let alarm = kept.alarm(&Name::literal("b1")).unwrap();
    let expected = (Promise::P5, alarm.to_string());
    observed.events.push((observed.began, Event::Alarm(alarm)));
    assert_eq!(judge(&observed).breaches, [expected]);
}
