//! P2 and P3: a command acts at most once, and what is said of it is true or `unknown`.

use std::collections::BTreeSet;

use fabric_drivers::faults::Fault;
use fabric_schemas::receipt::{Receipt, Status, Verification};

use super::{Attempts, Case, Promise, Verdict};
use crate::facility::{Device, limits};

fn is_outcome(receipt: &Receipt) -> bool {
    matches!(
        receipt.status,
        Status::Completed | Status::Failed | Status::Cancelled
    )
}

fn remembered<'a>(case: &'a Case<'a>) -> impl Iterator<Item = (Device, f64, &'a Attempts<'a>)> {
    (case.attempts()).filter(|(device, _, attempts)| !case.may_forget(device.host(), attempts))
}

pub fn check_once(case: &Case, verdict: &mut Verdict) {
    for (device, amount, attempts) in remembered(case) {
        // Several ids with one amount are the racers for a permit, whom P7 holds to one arrival.
        let (ids, arrivals) = (attempts.command_ids(), attempts.arrivals.len());
        verdict.expect(Promise::P2, arrivals <= ids.len().max(1), || {
            format!("{device} got {amount} {arrivals} times")
        });
        for id in ids {
            let given = attempts
                .calls
                .iter()
                .filter_map(|call| call.receipt.as_ref());
            let all = given
                .filter(|it| it.command_id == id)
                .chain(case.recorded(id));
            let outcomes = all.filter(|it| is_outcome(it)).map(|it| it.receipt_id);
            let count = outcomes.collect::<BTreeSet<_>>().len();
            if count > 1 {
                let breach = format!("{id} on {device} has {count} different outcomes");
                verdict.breaches.push((Promise::P2, breach));
            }
        }
    }
}

pub fn check_truth(case: &Case, verdict: &mut Verdict) {
    for (device, amount, attempts) in remembered(case) {
        let untruth = untruth(case, device, amount, attempts);
        verdict.expect(Promise::P3, untruth.is_none(), || {
            format!("{amount} for {device} {}", untruth.unwrap_or_default())
        });
    }
}

fn untruth(case: &Case, device: Device, amount: f64, attempts: &Attempts) -> Option<&'static str> {
    let ids = attempts.command_ids();
    let recorded = ids.iter().flat_map(|id| case.recorded(*id));
    let recorded: Vec<_> = recorded
        .filter(|it| it.status != Status::Rejected)
        .collect();
    let given = attempts
        .calls
        .iter()
        .filter_map(|call| call.receipt.as_ref());
    // An operator's word is not the bench's.
    let claims = given.chain(recorded.iter().copied());
    let claims = claims.filter(|it| it.vendor.fabric.verification != Some(Verification::Attested));
    let claimed = |status| claims.clone().any(|it| it.status == status);

    let acted = attempts.arrivals.iter().any(|it| it.took_effect());
    let fault = attempts.arrivals.first().and_then(|it| it.fault);
    let was_unanswered = fault.is_some_and(|fault| fault != Fault::Stuck);
    // With no readback there is only the instrument's word, and a stuck one lies.
    let seemed_to_act = match device.kind.is_pump() {
        true => fault == Some(Fault::Stuck),
        false => has_shown(case, device, amount),
    };
    if claimed(Status::Completed) && !acted && !seemed_to_act {
        Some("was reported as completed, and did not act")
    } else if claimed(Status::Failed) && acted {
        Some("was reported as failed, and acted")
    } else if attempts.arrivals.is_empty() {
        None
    } else if attempts.calls.iter().all(|call| call.was_denied()) {
        Some("arrived, though every answer said that nothing was done")
    } else if recorded.is_empty() {
        Some("arrived, and the record has no outcome for it, not even `unknown`")
    } else if was_unanswered && recorded[0].status != Status::Unknown {
        Some("got no answer from the instrument, and was not recorded as `unknown`")
    } else {
        None
    }
}

/// Whether a readback could have found this voltage, because another write happened to be so near.
fn has_shown(case: &Case, device: Device, volts: f64) -> bool {
    let mut done = case.observed.logs[&device]
        .iter()
        .filter(|it| it.took_effect());
    let sent = case.attempts[&(device, volts.to_bits())].first_sent();
    let is_near = |amount: f64| (amount - volts).abs() <= limits::READING_ERROR_VOLTS;
    let present = done.clone().rfind(|it| Some(it.at) < sent);
    present.is_some_and(|it| is_near(it.amount))
        || done.any(|it| Some(it.at) >= sent && is_near(it.amount))
}
