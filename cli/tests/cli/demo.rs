use std::fs;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::harness::{Running, Turn, labfabric, run};

#[test]
fn the_demo_does_what_it_says_and_leaves_nothing() {
    let (_turn, temporary) = (Turn::take(), TempDir::new().unwrap());
    let said = run(labfabric(&["demo"]).env("TMPDIR", temporary.path())).success();
    for shown in [
        "MHS.SAFETY.NOT_CERTIFIED",
        "b3 found the members by mDNS",
        "MHS.SAFETY.ENVELOPE_VIOLATION",
        "is the new leader",
        "MHS.SAFETY.ESTOP_ENGAGED",
        "Caught: ",
    ] {
        assert!(said.contains(shown), "{shown}: {said}");
    }
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);
}

#[test]
fn an_interrupted_demo_leaves_nothing() {
    let (_turn, temporary) = (Turn::take(), TempDir::new().unwrap());
    let mut demo = Running::start(labfabric(&["demo"]).env("TMPDIR", temporary.path()));
    demo.until_it_says("\n1. ");
    demo.signal(Signal::SIGINT);
    demo.finish().assert_failed(130, "interrupted");
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);
}
