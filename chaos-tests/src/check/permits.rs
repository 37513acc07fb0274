//! P7, for permits: each is linearizable as a ticket that is issued once and punched once.

use std::collections::BTreeMap;

use porcupine_rs::Model;

use super::{Case, Verdict, stops};
use crate::jobs::Granted;
use crate::request::Request;

/// What one approval allows.
#[derive(Clone)]
struct Permit;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum State {
    Approved,
    Valid,
    Void,
}

#[derive(Clone, Copy, Debug)]
enum Op {
    Issued,
    Acted,
    Stopped,
}

impl Model for Permit {
    type State = State;
    type Op = Op;
    type Metadata = ();

    fn init() -> State {
        State::Approved
    }

    fn step(state: &State, op: &Op) -> (bool, State) {
        match (*state, op) {
            (State::Approved, Op::Issued) => (true, State::Valid),
            (State::Valid, Op::Acted | Op::Stopped) => (true, State::Void),
            (state, Op::Stopped) => (true, state),
            (state, Op::Issued | Op::Acted) => (false, state),
        }
    }
}

pub fn check(case: &Case, verdict: &mut Verdict) {
    // An amount is approved once, so it stands for its approval.
    let mut issues = BTreeMap::<_, Vec<_>>::new();
    for call in &case.observed.calls {
        if let (Request::Permit(device, volts), Some(Granted { .. })) =
            (&call.request, call.result())
        {
            issues
                .entry((*device, volts.to_bits()))
                .or_default()
                .push(call);
        }
    }
    for ((device, bits), issues) in issues {
        let issued = issues
            .iter()
            .map(|call| (Op::Issued, call.began, call.ended));
        let attempts = case.attempts.get(&(device, bits));
        let acted = attempts.iter().flat_map(|attempts| {
            let sent = attempts.first_sent();
            (attempts.arrivals.iter()).map(move |it| (Op::Acted, sent.unwrap_or(it.at), it.at))
        });
        let mut history: Vec<_> = issued.chain(acted).collect();
        let last = history.iter().map(|(.., ended)| *ended).max();
        for latch in stops::latches(case, device) {
            let (began, ended) = (latch.call.began, latch.call.ended);
            if latch.is_durable && ended > issues[0].began && Some(began) < last {
                history.push((Op::Stopped, began, ended));
            }
        }
        let operation = |(op, began, ended)| case.operation::<Permit>(op, began, Some(ended));
        let history: Vec<_> = history.into_iter().map(operation).collect();
        let subject = format!("the permit for {} on {device}", f64::from_bits(bits));
        verdict.expect_linearizable(&subject, &history);
    }
}

#[cfg(test)]
mod tests {
    use super::Op::{Acted, Issued, Stopped};
    use super::*;

    fn allows(ops: &[Op]) -> bool {
        let step = |state, op| {
            Some(Permit::step(&state, op))
                .filter(|it| it.0)
                .map(|it| it.1)
        };
        ops.iter().try_fold(Permit::init(), step).is_some()
    }

    #[test]
    fn a_permit_is_issued_once_and_acts_once_unless_a_stop_comes_between() {
        assert!(allows(&[Stopped, Issued, Acted, Stopped]));
        assert!(!allows(&[Acted]));
        assert!(!allows(&[Issued, Issued]));
        assert!(!allows(&[Issued, Acted, Acted]));
        assert!(!allows(&[Issued, Stopped, Acted]));
    }
}
