//! P5: no bench says that the record contradicts its checkpoint. No run rewrites or restores the
//! record, so that would be a false alarm, or else a committed receipt has been lost.

use fabric_schemas::alarm::{AlarmChange, AlarmKind};
use serde::Deserialize;

use super::{Case, Promise, Verdict};
use crate::history::Event;

pub fn check(case: &Case, verdict: &mut Verdict) {
    // A real leader records every alarm. A simulated bench tells the history itself.
    let recorded = (case.record.iter())
        .filter(|receipt| receipt.capability_id == AlarmChange::CLASS)
        .filter_map(|receipt| AlarmChange::deserialize(&receipt.vendor.fabric.input).ok())
        .map(|change| (change.alarm.kind, change.alarm.to_string()));
    let seen = (case.observed.events.iter()).filter_map(|(_, event)| match event {
        Event::Alarm(alarm) => Some((alarm.kind, alarm.to_string())),
        _ => None,
    });
    let mut alarms = recorded.chain(seen);
    let first = alarms.find_map(|(kind, text)| (kind == AlarmKind::Witness).then_some(text));
    verdict.expect(Promise::P5, first.is_none(), || first.unwrap_or_default());
}
