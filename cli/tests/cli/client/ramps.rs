//! `labfabric write --ramp`, and how it ends when the command line or the bench does.

use fabric_schemas::CommandId;
use nix::sys::signal::Signal;

use super::{agent, assert_shows, printed, state, typed};
use crate::harness::{Lab, Running, eventually};

fn volts(lab: &Lab) -> f64 {
    state(lab, "b1/psu")["voltage"].as_f64().unwrap()
}

/// Switches the supply on, and returns once a ramp that takes minutes has made some steps.
fn slow_ramp(lab: &Lab, options: &str) -> Running {
    agent(lab, "write b1/psu enabled=true").success();
    let line = format!("write b1/psu voltage=12 --over 4m {options}");
    let start = volts(lab);
    let running = Running::start(&mut typed(lab, "agent", &line));
    eventually(|| {
        Some(volts(lab))
            .filter(|it| *it > start + 0.03)
            .ok_or("not yet")
    });
    running
}

#[test]
fn a_ramp_arrives_or_says_how_far_it_got() {
    let mut lab = Lab::start(Lab::SMALL);
    let steep = agent(&lab, "write b1/psu voltage=2.5");
    assert_shows(steep, 1, &["a ramp takes about 1250 ms", "--ramp"]);
    let mixed = agent(&lab, "write b1/psu voltage=2.5 enabled=true --ramp");
    assert_shows(mixed, 1, &["Write enabled before the ramp, or after it."]);
    let ramp = agent(&lab, "write b1/psu voltage=2.5 --ramp --deadline-ms 1000");
    assert_shows(ramp, 0, &["completed:", "applied voltage 2.5 V"]);

    let mut ramp = slow_ramp(&lab, "--label ending=interrupt");
    ramp.signal(Signal::SIGINT);
    let shown = ["cancelled:", "reached voltage", "safe state reached"];
    assert_shows(ramp.finish(), 130, &shown);
    assert_eq!(state(&lab, "b1/psu")["enabled"], false);

    let id = CommandId::generate();
    let mut ramp = slow_ramp(&lab, &format!("--json --command-id {id}"));
    lab.kill("b1");
    let _bench = lab.restart("b1");
    assert_ne!(ramp.finish().code, Some(0));
    let receipt = eventually(
        || match agent(&lab, &format!("commands get b1/psu {id} --json")) {
            found if found.stdout.contains("endpoint_restarted") => Ok(printed(found, 1)),
            other => Err(other),
        },
    );
    eventually(|| {
        Some(state(&lab, "b1/psu"))
            .filter(|it| it["enabled"] == false)
            .ok_or("on")
    });
    let got_to = |name: &str| receipt["output"][name]["voltage"].as_f64().unwrap();
    let last_step = got_to("reached") - 0.005..=got_to("unconfirmed") + 0.005;
    assert!(last_step.contains(&volts(&lab)), "{receipt}");
}
