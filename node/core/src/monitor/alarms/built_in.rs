//! The alarms that every device has with no set-up. Each ends with its cause.

use std::time::{Duration, Instant};

use fabric_schemas::alarm::AlarmKind;

use crate::device::Device;

pub struct BuiltIn {
    /// What follows the device's path in its id. No name of a profile's alarm has a dot.
    pub suffix: &'static str,
    pub kind: AlarmKind,
    pub has_cause: fn(&Device) -> bool,
    /// The delay begins once this holds too.
    pub has_begun: fn(&Device) -> bool,
    pub delay: Duration,
    pub message: &'static str,
    pub guidance: &'static str,
}

/// For each of [`BUILT_IN`], when its delay began.
pub type Delays = [Option<Instant>; BUILT_IN.len()];

pub const BUILT_IN: [BuiltIn; 3] = [
    BuiltIn {
        suffix: ":stop.unconfirmed",
        kind: AlarmKind::Stop,
        has_cause: |device| device.ledger().owes_safe_state,
        // A stop may take long by design, and a retry often confirms one that has failed.
        has_begun: |device| !device.stop_path.is_running(),
        delay: Duration::from_secs(5),
        message: "its safe state was ordered, and is not confirmed",
        guidance: "The instrument may still be running. Stop it by hand, and check its cable. The \
            bench keeps trying.",
    },
    BuiltIn {
        suffix: ":stop.escaped",
        kind: AlarmKind::Stop,
        has_cause: |device| (device.ledger().latch.as_ref()).is_some_and(|it| it.escapes > 0),
        has_begun: |_| true,
        delay: Duration::ZERO,
        message: "it came on while it was stopped, and was stopped again",
        guidance: "Find what switched it on before you reset it.",
    },
    // One that is off may well have been unplugged for the night. A rule can watch that too.
    BuiltIn {
        suffix: ":on.unreachable",
        kind: AlarmKind::Reading,
        has_cause: |device| {
            let ledger = device.ledger();
            device.instrument.is_unreachable()
                && ledger.output.may_be_on()
                && !ledger.owes_safe_state
        },
        has_begun: |_| true,
        delay: Duration::from_secs(30),
        message: "its output is on, and it has stopped answering",
        guidance: "No stop can reach it. Check its cable and its power.",
    },
];
