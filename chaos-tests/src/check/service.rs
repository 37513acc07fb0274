//! P6, P8 and P9: the calls that a drill's loss of members must not fail.

use std::time::Duration;

use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, MhsError};

use super::{Case, Promise, Verdict};
use crate::history::{Call, Event, Loss};
use crate::request::{PATIENT_MS, Request};

/// How long a member serves after it last heard from a quorum.
const AUTHORITY: Duration = Duration::from_secs(10);
/// A stop's budget, and a driver's wait for its instrument.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);

pub fn check(case: &Case, verdict: &mut Verdict) {
    for (until, event) in &case.observed.events {
        let Event::Drilled(loss, since) = event else {
            continue;
        };
        let calls = case.observed.calls.iter();
        for call in calls.filter(|call| *since <= call.began && call.ended <= *until) {
            let Some(promise) = owed(*loss, call) else {
                continue;
            };
            if !is_served(call) && is_excused(case, call) {
                verdict.excused += 1;
                continue;
            }
            verdict.expect(promise, is_served(call), || {
                let (at, via, outcome) = (case.time(call.began), call.via, call.outcome());
                format!("with {loss:?} lost, the call to {via} at {at} got {outcome}")
            });
        }
    }
}

/// The promise by which the call had to be served.
fn owed(loss: Loss, call: &Call) -> Option<Promise> {
    let is_stop = matches!(call.request, Request::Stop(_));
    let is_command = (call.command()).is_some_and(|it| it.deadline_ms == PATIENT_MS);
    let is_reset = matches!(call.request, Request::Reset(..));
    match loss {
        Loss::Minority { lost } if call.via.is_member() && call.via != lost => {
            (is_command.then_some(Promise::P8)).or(is_stop.then_some(Promise::P6))
        }
        Loss::Majority { survivor } if call.via == survivor => is_stop.then_some(Promise::P6),
        Loss::Cluster if !call.via.is_member() => {
            (is_command || is_stop || is_reset).then_some(Promise::P9)
        }
        _ => None,
    }
}

/// A stop must be confirmed. Anything else must get the bench's own decision, on its merits.
/// That includes dropping a waiting command because its device was sent to its safe state.
fn is_served(call: &Call) -> bool {
    let Some(receipt) = &call.receipt else {
        return false;
    };
    if matches!(call.request, Request::Stop(_)) {
        return receipt.status == Status::Completed;
    }
    let is_on_merits = |error: &MhsError| match error.code {
        Code::OutcomeAborted => error.has_reason("cancelled_before_dispatch"),
        Code::DeviceBusy | Code::DeviceNotReady | Code::LeaseConflict | Code::PreconditionUnmet => {
            true
        }
        _ => error.code.area() == "SAFETY",
    };
    match receipt.status {
        Status::Rejected => call.error().is_some_and(is_on_merits),
        // As when a lease ends, or a stop comes, while the command runs.
        _ => true,
    }
}

/// The promises do not hold of processes that get no core. That explains only a call that ran out of
/// time, or a member whose authority did.
fn is_excused(case: &Case, call: &Call) -> bool {
    let matters_for = match call.error() {
        Some(error) if error.has_reason("no_quorum") => AUTHORITY,
        _ if call.ended - call.began >= SHORTEST_TIMEOUT => Duration::ZERO,
        _ => return false,
    };
    case.observed.events.iter().any(|(until, event)| {
        let has_begun = matches!(event, Event::Stalled(since) if *since < call.ended);
        has_begun && call.began < *until + matters_for
    })
}
