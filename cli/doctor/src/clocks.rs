//! This machine's clock against the facility's.

use std::time::Duration;

use fabric_schemas::Timestamp;
use fabric_schemas::time::CLOCK_TOLERANCE;
use fabric_trust::Identity;

use crate::finding::{Check, Finding};

const SET_IT: &str = "Synchronise the clocks of this machine and of the members, such as with \
                      `timedatectl set-ntp true`.";

/// The facility's time, and this machine's before asking for it and after the answer.
#[derive(Clone, Copy)]
pub struct Reading {
    pub asked: Timestamp,
    pub facility: Timestamp,
    pub answered: Timestamp,
}

pub fn check(identity: Option<&Identity>, reading: Option<Reading>) -> Finding {
    let Some(reading) = reading else {
        return check_alone(identity);
    };
    // Whatever a slow answer can explain is not held against the clock.
    let behind = reading.facility.since(reading.answered);
    let ahead = reading.asked.since(reading.facility);
    let off = |by: Duration, side| {
        let seconds = by.as_secs();
        format!("this machine's clock is {seconds} s {side} the facility's")
    };
    if behind > CLOCK_TOLERANCE {
        Check::Clocks.warning(off(behind, "behind"), SET_IT)
    } else if ahead <= CLOCK_TOLERANCE {
        Check::Clocks.ok("this machine's clock agrees with the facility's")
    } else if identity.is_some_and(|it| it.role() == fabric_proto::Role::Control) {
        let harm = "if most members' clocks are, the facility's time follows them";
        Check::Clocks.problem(format!("{}; {harm}", off(ahead, "ahead of")), SET_IT)
    } else {
        Check::Clocks.warning(off(ahead, "ahead of"), SET_IT)
    }
}

fn check_alone(identity: Option<&Identity>) -> Finding {
    let now = Timestamp::now();
    if identity.is_some_and(|it| it.issued_at().since(now) > CLOCK_TOLERANCE) {
        let message = format!("this machine's clock says {now}, before its certificate was issued");
        return Check::Clocks.warning(message, SET_IT);
    }
    Check::Clocks.unchecked(
        format!("this machine's clock says {now}, and no member gave its time"),
        "Name a member with --endpoint, and give a token.",
    )
}
