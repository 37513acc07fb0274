//! P13: damaged data is never acted on or served. It is repaired, or it raises an alarm.
//!
//! Damage that raised no alarm excuses nothing in the other rules either.

use fabric_schemas::receipt::{Receipt, Status};

use super::{Attempts, Case, Promise, Verdict};
use crate::history::{Call, Event};
use crate::incidents::{Harm, Incident};

const REPAIRED: &str = "x-cap.labfabric.member_repaired.v1";

pub fn check(case: &Case, verdict: &mut Verdict) {
    let mut harmed_members = 0;
    for (_, event) in &case.observed.events {
        let Event::Mended(harm) = event else {
            continue;
        };
        match (harm.incident, harm.victim.is_member()) {
            (Incident::FlippedBits { .. }, true) => harmed_members += 1,
            (Incident::FlippedBits { .. }, false) => {
                check_remembered(case, harm, verdict);
                check_idle(case, harm, verdict);
            }
            _ => {}
        }
    }
    // A member repairs itself unasked, so only the record shows a torn write that it took for damage.
    let repairs = case.record.iter().filter(|it| it.capability_id == REPAIRED);
    let repairs = repairs.count();
    verdict.repairs = repairs;
    verdict.expect(Promise::P13, repairs <= harmed_members, || {
        format!("members repaired themselves {repairs} times, after {harmed_members} harms")
    });
}

/// A command that had completed never acts again, and its retry gets no other outcome.
fn check_remembered(case: &Case, harm: &Harm, verdict: &mut Verdict) {
    let (victim, since) = (harm.victim, case.time(harm.began));
    for ((device, bits), attempts) in &case.attempts {
        let given = completed_before(case, attempts, harm).filter(|_| device.host() == victim);
        let Some(given) = given else {
            continue;
        };
        let amount = f64::from_bits(*bits);
        let retries = attempts.calls.iter().filter(|call| {
            call.began > harm.began && call.command().is_some_and(|it| it.id == given.command_id)
        });
        // A later loss of the whole disk is another matter.
        let mut later = case.losses_after(victim, harm.began);
        let until = later.find(|it| it.is_replaced).map(|it| it.began);
        for retry in retries.filter(|it| until.is_none_or(|until| it.ended < until)) {
            let is_true = |it: &Receipt| {
                it.status == Status::Rejected
                    || (it.receipt_id, &it.output) == (given.receipt_id, &given.output)
            };
            let has_acted =
                (attempts.arrivals.iter()).any(|it| (retry.began..retry.ended).contains(&it.at));
            let is_sound = !has_acted && retry.receipt.as_ref().is_none_or(is_true);
            verdict.expect(Promise::P13, is_sound, || {
                let outcome = retry.outcome();
                format!("{victim} was damaged at {since}, and took the retry of {amount} for {device} as new: {outcome}")
            });
        }
    }
}

/// The receipt that the bench had when it was harmed. One that may have gone with an earlier disk
/// does not count.
fn completed_before<'a>(case: &Case, attempts: &Attempts<'a>, harm: &Harm) -> Option<&'a Receipt> {
    let went_with_a_disk = |call: &Call| {
        let mut losses = case.losses_after(harm.victim, call.began);
        case.loss_of_receipt(call).is_some()
            && losses.any(|it| it.is_replaced && it.began < harm.began)
    };
    let earlier = attempts.calls.iter().filter(|call| {
        call.ended < harm.began && call.command().is_some() && !went_with_a_disk(call)
    });
    let mut receipts = earlier.filter_map(|call| call.receipt.as_ref());
    receipts.find(|it| it.status == Status::Completed)
}

/// From its alarm until an operator agrees to a recovery, a bench takes no command.
fn check_idle(case: &Case, harm: &Harm, verdict: &mut Verdict) {
    let Some((alarmed, recovering)) = harm.alarmed.zip(harm.recovering) else {
        return;
    };
    let logs = case.observed.logs.iter();
    for (device, log) in logs.filter(|(device, _)| device.host() == harm.victim) {
        let intruder = log.iter().find(|it| (alarmed..recovering).contains(&it.at));
        verdict.expect(Promise::P13, intruder.is_none(), || {
            let at = intruder.map(|it| case.time(it.at)).unwrap_or_default();
            format!("{device} acted at {at}, while its bench had an alarm for damage")
        });
    }
}
