//! P7, for leases: each device is linearizable as a lock whose holder alone can act.
//!
//! Leases are known by their epochs. An acquire that failed or went unanswered is left out: its
//! caller cannot use the lease, and a member may refuse one from a copy that is behind.

use std::collections::BTreeMap;
use std::time::Instant;

use fabric_schemas::{Code, LeaseId};
use porcupine_rs::{Model, Operation};
use serde::Deserialize;

use super::{Case, Verdict};
use crate::facility::{Device, Kind};

use crate::history::Call;
use crate::jobs::{Leased, SHORT_LEASE_S};
use crate::request::Request;

#[derive(Clone)]
struct Lock;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    /// Of the latest lease.
    epoch: u64,
    is_held: bool,
    is_short: bool,
}

#[derive(Clone, Copy, Debug)]
enum Op {
    Acquired {
        epoch: u64,
        is_short: bool,
    },
    Ended(u64),
    /// Its bench was replaced, which ends any lease.
    Voided,
    /// Under this lease, or under none.
    Acted(Option<u64>),
    /// The bench said that this lease had ended.
    Refused(u64),
}

impl Model for Lock {
    type State = State;
    type Op = Op;
    type Metadata = ();

    fn init() -> State {
        State::default()
    }

    /// When a short lease expires is not modelled. Once anything shows that it has, it stays so.
    fn step(state: &State, op: &Op) -> (bool, State) {
        let may_be_free = !state.is_held || state.is_short;
        let holds = |epoch| state.is_held && state.epoch == epoch;
        let free = State {
            is_held: false,
            ..*state
        };
        match *op {
            Op::Acquired { epoch, is_short } => {
                let held = State {
                    epoch,
                    is_held: true,
                    is_short,
                };
                (may_be_free && epoch > state.epoch, held)
            }
            Op::Acted(Some(epoch)) => (holds(epoch), *state),
            Op::Acted(None) => (may_be_free, free),
            Op::Voided => (true, free),
            Op::Ended(epoch) if holds(epoch) => (true, free),
            Op::Refused(epoch) if holds(epoch) => (may_be_free, free),
            Op::Ended(_) | Op::Refused(_) => (true, *state),
        }
    }
}

pub fn check(case: &Case, verdict: &mut Verdict) {
    let devices = case.observed.logs.keys();
    for &device in devices.filter(|device| device.kind == Kind::Heater) {
        let history = history(case, device);
        verdict.expect_linearizable(&format!("{device}'s leases"), &history);
    }
}

fn history(case: &Case, device: Device) -> Vec<Operation<Lock>> {
    let calls = &case.observed.calls;
    let mut history = Vec::new();
    let mut epochs = BTreeMap::new();
    for call in calls {
        if let Request::Acquire(leased, ttl_s) = call.request
            && leased == device
            && let Some(Leased { lease, epoch, .. }) = call.result()
        {
            let is_short = ttl_s == SHORT_LEASE_S;
            history.push((
                Op::Acquired { epoch, is_short },
                call.began,
                Some(call.ended),
            ));
            let end = end_of(case, &lease);
            history.extend(end.map(|(began, ended)| (Op::Ended(epoch), began, ended)));
            epochs.insert(lease, epoch);
        }
    }
    let epoch_of = |call: &Call| epochs.get(call.command()?.lease.as_ref()?).copied();
    for (_, _, attempts) in case.attempts().filter(|(of, ..)| *of == device) {
        let Some(first) = attempts.calls.first() else {
            continue;
        };
        for arrival in &attempts.arrivals {
            history.push((Op::Acted(epoch_of(first)), first.began, Some(arrival.at)));
        }
        for call in &attempts.calls {
            let is_refused = call.was_denied() && call.failed_with(Code::LeaseConflict);
            let refused = epoch_of(call).filter(|_| is_refused);
            history.extend(refused.map(|epoch| (Op::Refused(epoch), call.began, Some(call.ended))));
        }
    }
    let losses = case.losses_after(device.host(), case.observed.began);
    let replacements = losses.filter(|it| it.is_replaced);
    history.extend(replacements.map(|it| (Op::Voided, it.began, Some(it.mended))));
    history.sort_by_key(|(_, began, _)| *began);
    let operation = |(op, began, ended)| case.operation(op, began, ended);
    history.into_iter().map(operation).collect()
}

/// From the first attempt to end a lease, to the first that its bench confirmed.
fn end_of(case: &Case, lease: &LeaseId) -> Option<(Instant, Option<Instant>)> {
    #[derive(Deserialize)]
    struct Ended {
        pending: Vec<String>,
    }
    let attempts = case.observed.calls.iter().filter(
        |call| matches!(&call.request, Request::Release(it) | Request::Break(it) if it == lease),
    );
    let began = attempts.clone().next()?.began;
    let confirmed =
        attempts.filter(|call| call.result().is_some_and(|it: Ended| it.pending.is_empty()));
    Some((began, confirmed.map(|call| call.ended).min()))
}

#[cfg(test)]
mod tests {
    use super::Op::{Acted, Ended, Refused};
    use super::*;

    fn long(epoch: u64) -> Op {
        Op::Acquired {
            epoch,
            is_short: false,
        }
    }

    fn short(epoch: u64) -> Op {
        Op::Acquired {
            epoch,
            is_short: true,
        }
    }

    /// Each operation with when it began and ended.
    fn allows(history: &[(Op, i64, i64)]) -> bool {
        let operation = |&(op, call_time, return_time): &(Op, i64, i64)| Operation::<Lock> {
            client_id: None,
            call_time,
            return_time,
            op,
            metadata: None,
        };
        porcupine_rs::check_operations(&history.iter().map(operation).collect::<Vec<_>>())
    }

    #[test]
    fn a_holder_may_act_while_its_lease_is_ending_and_not_after() {
        let acting_from = |began| {
            allows(&[
                (long(1), 0, 1),
                (Ended(1), 2, 5),
                (Acted(Some(1)), began, 9),
            ])
        };
        assert!(acting_from(4));
        assert!(!acting_from(6));
    }

    #[test]
    fn an_unconfirmed_end_takes_effect_by_the_next_acquire() {
        let handover = [(long(1), 0, 1), (Ended(1), 2, i64::MAX), (long(2), 5, 6)];
        assert!(allows(&[&handover[..], &[(Acted(Some(1)), 3, 4)]].concat()));
        assert!(!allows(
            &[&handover[..], &[(Acted(Some(1)), 7, 8)]].concat()
        ));
    }

    #[test]
    fn a_long_lease_shuts_out_others_and_is_never_refused() {
        for intrusion in [long(2), Acted(None), Refused(1)] {
            assert!(!allows(&[(long(1), 0, 1), (intrusion, 2, 3)]));
            assert!(allows(&[(short(1), 0, 1), (intrusion, 2, 3)]));
        }
    }

    #[test]
    fn an_expired_lease_does_not_come_back_and_epochs_rise() {
        assert!(!allows(&[
            (short(1), 0, 1),
            (Refused(1), 2, 3),
            (Acted(Some(1)), 4, 5)
        ]));
        assert!(!allows(&[(short(2), 0, 1), (short(1), 2, 3)]));
    }
}
