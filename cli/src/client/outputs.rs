//! What is on, whose it is, and until when, as a person reads it.

use fabric_schemas::owner::{Cut, OutputState, OutputStatus};
use fabric_schemas::status::SafetyStatus;

pub const SILENT: &str = "its instrument does NOT answer";

/// For a table's cell. `off` is the word for a device that is known to be off.
pub fn summary(status: &SafetyStatus, off: &'static str) -> &'static str {
    match (&status.output, status.unreachable) {
        _ if status.may_still_be_on() => "MAY BE ON",
        (Some(_), true) => "ON, NOT ANSWERING",
        (Some(_), false) => "ON",
        (None, true) => "NOT ANSWERING",
        (None, false) => off,
    }
}

/// `on since 2026-03-02T18:04:11.020Z, left on by operator:ada`
pub fn describe(output: &OutputStatus) -> String {
    let who = output.principal.as_deref().unwrap_or("nobody");
    let who = match output.is_plan {
        true => format!("a plan of {who}"),
        false => who.to_owned(),
    };
    let whose = match output.state {
        OutputState::Owned => format!("owned by {who}"),
        OutputState::LeftOn => format!("left on by {who}"),
        OutputState::Abandoned => format!("ABANDONED by {who}"),
        OutputState::SwitchingOff => {
            "and MAY STILL BE ON: its safe state was ordered, and is NOT confirmed".to_owned()
        }
        OutputState::Unowned => "not set through Labfabric".to_owned(),
    };
    format!("on since {}, {whose}", output.since)
}

pub fn describe_cut(cut: &Cut) -> String {
    let (whose, at, cause) = (&cut.principal, cut.at, &cut.cause);
    match cut.unconfirmed {
        true => format!("the output of {whose} was ordered off at {at}, NOT confirmed: {cause}"),
        false => format!("the output of {whose} was cut at {at}: {cause}"),
    }
}

pub fn is_kept_by_plan(output: &OutputStatus) -> bool {
    output.is_plan && output.state == OutputState::Owned
}

/// Until when it stays on, if anything but a person ends that.
pub fn term(output: &OutputStatus, has_watchdog: bool) -> Option<String> {
    let left = output.remaining_ms.map(|ms| match ms {
        ..10_000 => format!("{:.1} s", ms as f64 / 1000.0),
        _ => format!("{} s", ms / 1000),
    });
    // The facility renews a plan's session, so that countdown never runs out.
    if is_kept_by_plan(output) {
        let kept = "stays on at least until the plan ends, even while the plan waits";
        return Some(match left.filter(|_| has_watchdog) {
            Some(left) => {
                format!("{kept}; its watchdog switches it off in {left} unless the plan feeds it")
            }
            None => kept.to_owned(),
        });
    }
    Some(match output.state {
        OutputState::Owned => format!("goes off in {} unless its owner renews it", left?),
        _ => format!("its watchdog switches it off in {}", left?),
    })
}
