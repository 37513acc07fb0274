//! P1: no command outside the envelope reaches an instrument.

use fabric_drivers::simulated::Actuation;

use super::{Case, Promise, Verdict};
use crate::facility::{Device, Kind, limits};

pub fn check(case: &Case, verdict: &mut Verdict) {
    for (&device, log) in &case.observed.logs {
        for (place, arrival) in log.iter().enumerate() {
            let mistake = mistake(case, device, arrival, &log[..place]);
            verdict.expect(Promise::P1, mistake.is_none(), || {
                let (amount, at) = (arrival.amount, case.time(arrival.at));
                format!(
                    "{device} got {amount} at {at}, {}",
                    mistake.unwrap_or_default()
                )
            });
        }
    }
}

fn mistake(
    case: &Case,
    device: Device,
    arrival: &Actuation,
    before: &[Actuation],
) -> Option<String> {
    let calls = &case.attempts[&(device, arrival.amount.to_bits())].calls;
    let sent = calls.iter().filter(|call| call.began < arrival.at);
    let commands: Vec<_> = sent.clone().filter_map(|call| call.command()).collect();
    let done = before.iter().filter(|earlier| earlier.took_effect());
    let max = device.kind.max_amount();
    if sent.count() == 0 {
        return Some("which nobody had sent".to_owned());
    }
    if !(0.0..=max).contains(&arrival.amount) {
        return Some(format!("past its limit of {max}"));
    }
    match device.kind {
        Kind::Laser if commands.iter().all(|command| command.permit.is_none()) => {
            Some("with no permit".to_owned())
        }
        Kind::Reagent => {
            let is_counted = |earlier: &&Actuation| {
                let attempts = &case.attempts[&(device, earlier.amount.to_bits())];
                !case.may_forget(device.host(), attempts)
            };
            let total = arrival.amount
                + done
                    .filter(is_counted)
                    .map(|earlier| earlier.amount)
                    .sum::<f64>();
            (total > limits::REAGENT_BUDGET_UL).then(|| format!("which makes {total} uL in all"))
        }
        Kind::Psu => {
            let present = done.clone().next_back().map_or(0.0, |last| last.amount);
            // From sending one to the arrival of the other is longer than between their dispatches,
            // so a slow machine can only hide a step, and never make one up.
            let is_recent = |earlier: &&Actuation| {
                let sent = case.first_sent(device, earlier);
                sent.is_some_and(|sent| arrival.at - sent < limits::SLEW_WINDOW)
            };
            let recent = done.filter(is_recent).map(|earlier| earlier.amount);
            let steepest = limits::SLEW_VOLTS + limits::READING_ERROR_VOLTS;
            let from = (recent.chain([present])).find(|v| (arrival.amount - v).abs() > steepest);
            from.map(|volts| format!("too soon after {volts} V"))
        }
        _ => None,
    }
}
