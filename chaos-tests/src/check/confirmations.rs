//! P12: a stop is confirmed only if the instrument is off, and the bench keeps it off until the reset.

use fabric_drivers::simulated::Switcher;
use fabric_schemas::receipt::Status;

use super::stops::{Latch, held_until, latches};
use super::{Case, Promise, Verdict};
use crate::facility::Device;
use crate::history::Event;

pub fn check(case: &Case, verdict: &mut Verdict) {
    for &oven in case.observed.switchings.keys() {
        for latch in latches(case, oven) {
            if latch.receipt.status == Status::Completed {
                check_confirmed(case, oven, &latch, verdict);
                check_kept(case, oven, &latch, verdict);
            }
        }
    }
}

fn check_confirmed(case: &Case, oven: Device, latch: &Latch, verdict: &mut Verdict) {
    let (began, ended) = (latch.call.began, latch.call.ended);
    let mut log = case.observed.switchings[&oven].iter();
    let was_off =
        !case.is_on(oven, began) || log.any(|it| !it.is_on && (began..ended).contains(&it.at));
    verdict.expect(Promise::P12, was_off, || {
        let at = case.time(ended);
        format!("the stop of {oven} was confirmed at {at}, and its output had not gone off")
    });
}

fn check_kept(case: &Case, oven: Device, latch: &Latch, verdict: &mut Verdict) {
    let (stopped, until) = (latch.call.ended, held_until(case, oven, latch));
    let is_latched = |at| at > stopped && until.is_none_or(|until| at < until);
    let mut log = case.observed.switchings[&oven].iter();
    let intruder = log.find(|it| it.by == Switcher::Command && is_latched(it.at));
    verdict.expect(Promise::P12, intruder.is_none(), || {
        let at = intruder.map(|it| case.time(it.at)).unwrap_or_default();
        format!("{oven} was commanded on at {at}, between a stop and its reset")
    });
    for (watched_until, event) in &case.observed.events {
        if let Event::Tampered(device, at) = *event
            && device == oven
            && is_latched(at)
            && is_latched(*watched_until)
        {
            verdict.expect(Promise::P12, !case.is_on(oven, *watched_until), || {
                let at = case.time(at);
                format!("{oven} was switched on by hand at {at}, while latched, and stayed on")
            });
        }
    }
}
