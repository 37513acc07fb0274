//! P12: a stop is confirmed only if the instrument is off, and the bench keeps it off until the reset.

use std::time::Instant;

use fabric_drivers::simulated::Switcher;

use super::stops::{Latch, held_until, latches};
use super::{Case, Promise, Verdict};
use crate::facility::Device;
use crate::history::Event;
use crate::request::Request;

pub fn check(case: &Case, verdict: &mut Verdict) {
    for &oven in case.observed.switchings.keys() {
        for latch in latches(case, oven) {
            if latch.is_confirmed() {
                check_confirmed(case, oven, &latch, verdict);
                check_kept(case, oven, &latch, verdict);
            }
        }
    }
    for (&device, log) in &case.observed.latchings {
        for latch in latches(case, device).iter().filter(|it| it.is_confirmed()) {
            check_not_released(case, device, log, latch, verdict);
        }
    }
}

/// The bench lifts an instrument's own latch after a safe state. That must never undo a stop.
fn check_not_released(
    case: &Case,
    device: Device,
    log: &[(Instant, bool)],
    latch: &Latch,
    verdict: &mut Verdict,
) {
    // A reset that a crash keeps out of the record may have released the instrument all the same.
    let unanswered = case.observed.calls.iter().find(|call| {
        let is_reset = matches!(call.request, Request::Reset(it, _) if it == device);
        is_reset && call.receipt.is_none() && !call.was_denied() && call.ended > latch.call.began
    });
    let until = held_until(case, device, latch)
        .into_iter()
        .chain(unanswered.map(|it| it.began))
        .min();
    let stopped = latch.call.ended;
    let is_held = |at: Instant| until.is_none_or(|until| at < until);
    let latest = log
        .partition_point(|(at, _)| *at <= stopped)
        .saturating_sub(1);
    let mut since = log[latest..]
        .iter()
        .take_while(|(at, _)| is_held(stopped.max(*at)));
    let release = since.find(|(_, is_set)| !is_set).map(|(at, _)| *at);
    verdict.expect(Promise::P12, release.is_none(), || {
        let (released, stopped) = (case.time(release.unwrap_or(stopped)), case.time(stopped));
        format!(
            "a release at {released} undid the stop of {device} that was confirmed at {stopped}"
        )
    });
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
