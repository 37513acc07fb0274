//! The simulation repeats itself, and a few of its seeds keep every promise.

use std::time::Duration;

use chaos_tests::check::{Promise, judge};
use chaos_tests::simulation;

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
