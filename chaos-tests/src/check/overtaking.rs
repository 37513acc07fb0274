//! P6: a stop overtakes every command that the facility already has, and every link that is made
//! while it is under way. Both rules need times from inside a process, which only a simulation has.

use std::time::Instant;

use fabric_drivers::simulated::Actuation;

use super::stops::latches;
use super::{Case, Promise, Verdict};
use crate::facility::{Change, Device, Host};
use crate::history::{Call, Event};
use crate::request::Request;

/// An actuation, with every call that may have caused it.
struct Caused<'a> {
    at: Instant,
    calls: Vec<&'a Call>,
    /// When the first of them, and the last, reached the process that it was sent to.
    arrived: (Instant, Instant),
}

impl<'a> Caused<'a> {
    fn of(case: &Case<'a>, device: Device, actuation: &Actuation) -> Option<Self> {
        let mut calls = case.attempts[&(device, actuation.amount.to_bits())]
            .calls
            .clone();
        calls.retain(|call| call.began < actuation.at);
        // A plan's step is sent long after its plan has arrived.
        let arrivals = calls.iter().map(|call| call.command().and(call.arrived));
        let arrivals: Vec<_> = arrivals.collect::<Option<_>>()?;
        Some(Self {
            at: actuation.at,
            arrived: (*arrivals.iter().min()?, *arrivals.iter().max()?),
            calls,
        })
    }
}

pub fn check(case: &Case, verdict: &mut Verdict) {
    let windows = links_during_stops(case);
    for (&device, log) in &case.observed.logs {
        let caused: Vec<_> = log
            .iter()
            .filter_map(|it| Caused::of(case, device, it))
            .collect();
        if !caused.is_empty() {
            check_waiting_commands(case, device, &caused, verdict);
            check_new_links(case, device, &caused, &windows, verdict);
        }
    }
}

/// However long a command has waited, and whether or not the device has been reset since.
fn check_waiting_commands(case: &Case, device: Device, caused: &[Caused], verdict: &mut Verdict) {
    for latch in latches(case, device).iter().filter(|it| it.is_durable) {
        let (began, ended) = (latch.call.began, latch.call.ended);
        let is_overtaken = |it: &&Caused| it.arrived.1 < began && it.at > ended;
        let intruder = caused.iter().find(is_overtaken).map(|it| it.at);
        verdict.expect(
            Promise::P6,
            intruder.is_none() || !latch.is_confirmed(),
            || {
                let (acted, stopped) = (case.time(intruder.unwrap_or(ended)), case.time(began));
                format!("{device} acted at {acted} on a command from before the stop of {stopped}")
            },
        );
    }
}

/// A bench that linked to a member while that member was at work on a facility stop.
struct Window<'a> {
    stop: &'a Call,
    bench: Host,
    linked: Instant,
    /// A member that restarts before it has stored a stop has forgotten it.
    until: Option<Instant>,
}

fn links_during_stops<'a>(case: &Case<'a>) -> Vec<Window<'a>> {
    let (calls, events) = (&case.observed.calls, &case.observed.events);
    let mut windows = Vec::new();
    for stop in calls
        .iter()
        .filter(|it| matches!(it.request, Request::Stop(None)))
    {
        let Some(arrived) = stop.arrived else {
            continue;
        };
        let later = events.iter().filter(|(at, _)| *at > arrived);
        let restart = later.clone().find(|(_, event)| {
            matches!(event, Event::Process(host, Change::Started) if *host == stop.via)
        });
        let until = restart.map(|(at, _)| *at);
        for (linked, event) in later.take_while(|(at, _)| *at < stop.ended) {
            if let Event::Linked(member, bench) = *event
                && member == stop.via
            {
                windows.push(Window {
                    stop,
                    bench,
                    linked: *linked,
                    until,
                });
            }
        }
    }
    windows
}

fn check_new_links(
    case: &Case,
    device: Device,
    caused: &[Caused],
    windows: &[Window],
    verdict: &mut Verdict,
) {
    for window in windows.iter().filter(|it| it.bench == device.host()) {
        let stop = window.stop;
        let may_reset = |call: &&Call| {
            let is_reset = matches!(call.request, Request::Reset(it, _) if it == device);
            is_reset && !call.was_denied() && (call.ended > stop.began || call.receipt.is_none())
        };
        let reset = case
            .observed
            .calls
            .iter()
            .map(|call| &**call)
            .find(may_reset);
        let until = reset
            .map(|call| call.began)
            .into_iter()
            .chain(window.until)
            .min();
        let intruder = caused.iter().find(|it| {
            it.calls.iter().all(|call| call.via == stop.via)
                && it.arrived.0 > window.linked
                && until.is_none_or(|until| it.at < until)
        });
        verdict.expect(Promise::P6, intruder.is_none(), || {
            let acted = intruder.map(|it| case.time(it.at)).unwrap_or_default();
            let (linked, stopped) = (case.time(window.linked), case.time(stop.began));
            format!("{device} acted at {acted}, though its bench linked at {linked}, during the stop of {stopped}")
        });
    }
}
